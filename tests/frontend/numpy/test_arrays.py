"""NumPy's array code, against NumPy."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, define, floats, integers, same

EXPRESSIONS = """
A + 2 * v, A - A.mean(), -A / B.T, A // 0.5, A % 2, +v
A ** 2, abs(A) ** 0.5, A ** 3, 2 ** v, A ** -1, N ** 2
(A > 0) & (B.T < 0), ~(A > 0), (N == 1) | (N > 3), (A > 0) + (A > 1), A * (A > 0)
N + A, N / 2, N // 3, N << 1, N * np.float64(2), N.astype(np.int8) + 1, np.float32(N)
v[:, None] * v[None, :], A[..., None] + T[0, 0], A[None, 1:, ::-2] * 1, A[1:-1, -2:].copy() + v[9:].sum()
np.exp(A), np.maximum(A, v), np.arctan2(A, v), np.sign(N), np.square(N), np.logical_not(A), np.fabs(N)
np.where(A > 0, A, 0), np.where(N, 1.5, v), np.clip(A, -1, v), A.clip(max=0), np.round(A, 1), np.logaddexp(A, v)
A.sum(), A.sum(0), np.sum(T, axis=(0, 2), keepdims=True), N.sum(-1), (A > 0).sum(), A.sum(dtype=np.float64)
A.max(), A.min(axis=1, keepdims=True), np.max(N, 0), N.prod(1), np.nanmax(A, 0), max(v), min(N[0]), sum(A)
A.mean(0), np.mean(N), A.var(), A.std(axis=1, ddof=1), np.var(N, 0), np.linalg.norm(A), np.linalg.norm(A, 1, 0)
(A > 2).any(), np.all(N, axis=0), np.count_nonzero(N), A.argmax(), np.argmin(N, 1), T.argmax(0, keepdims=True)
A.cumsum(), np.cumsum(N, 0), np.cumprod(A, 1), np.maximum.accumulate(A), np.add.reduce(N), np.diff(A, 2)
A @ B, A @ v, v @ B, v @ v, T @ B, A @ T.mT, N @ N.T, (A > 0) @ (B > 0), (2 * A) @ np.tanh(B), N @ B
np.dot(A, B), A.dot(v), np.dot(T, B), np.dot(2, v), np.inner(A, A), np.vdot(A, N), np.outer(v, A[0])
np.tensordot(T, A), np.tensordot(T, B, ([2, 1], [0, 1])), np.trace(A, 1), np.subtract.outer(v, A)
np.einsum("bij,jk,ik->b", T, B, A @ B), np.einsum("ii", A @ B), np.einsum("...j,j", T, v), tw.einsum("ij->j", N)
np.einsum(A, [0, 1], B, [1, 2]), np.einsum("ij->ji", A) + 1, np.einsum("i,j", v, N[0])
A.reshape(-1) * 1, A.T.reshape(2, -1) + 0, T.reshape(-1, len(v)) @ B, A.flatten(), (A + 1).ravel()[3]
T.transpose(1, 0, 2) * 1, np.swapaxes(T, 0, 2) * 1, np.moveaxis(T, 0, -1) * 1, np.flip(A, 1) * 1, A[:1].squeeze(0) * 1
np.concatenate([A, N]), np.concatenate((A, B.T), axis=-1), np.stack([v, v + 1], 1), np.vstack([v, A]), np.hstack([v, 1])
np.pad(A, 1), np.pad(N, ((0, 2), (1, 0)), constant_values=7), np.pad(v, (9, 3), "reflect"), np.pad(A, 2, "edge")
np.pad(v, 8, "wrap"), np.pad(v, 8, mode="symmetric"), np.roll(A, 2), np.roll(A, (1, -2), (0, 1))
np.tile(v, (2, 2)), np.repeat(A, 2, 0), np.triu(A, 1), np.tril(N), np.diag(v, -1), np.diag(A) * 1
np.zeros(3) + 1, np.ones_like(N), np.full(A.shape, v), np.eye(3, 4, 1), np.identity(len(v), A.dtype)
np.mgrid[: len(v), 5:1:-2], np.mgrid[0 : v[0] : 4j, 1:2:0.3], np.mgrid[1:2:3j], np.ogrid[:2, :3, 0:1:1j][1] * 1
np.arange(len(v)), np.arange(9, 2, -2), np.arange(0, 1, 0.3), np.linspace(0, v[0], 5), np.linspace(1, 2, len(v), False)
np.array([[1, 2.5], [v[0], 3]]), np.asarray(N, float), np.array([v, v]), np.meshgrid(v, A[:, 0])[1], v + (1,)
v[N % 3], A[N[0] % 2], A[:, [2, -1]], T[N[0] % 2, :, N[1] % 3], T[1, :, [0, 1]], np.take(A, N % 2, 1)
A[A > 0].sum(), A[N > 2].mean(), (2 * A[A < 0]).max(), A[N[:, 0] > 0].std()
np.lib.stride_tricks.sliding_window_view(A, (2, 3)).sum((2, 3)), np.broadcast_to(v, T.shape) * 1, A[0, 0].item()
np.take_along_axis(A, N % 3 - 1, 1), np.take_along_axis(T, N[None, :2] % 3, 1), np.take_along_axis(A, N[0] % 5, None)
np.append(A, v), np.append(A, N, 0), np.ptp(A, 0), np.tri(len(v), 4, 1), np.rot90(T, -1, (2, 1)) * 1
np.split(T, 3)[1] * 1, np.split(A, [1, -2], 1)[1] * 1, np.sign(A), np.logaddexp(N, 1), np.sign(np.arange(-2, 3))
np.float16(A) @ np.float16(B), np.float16(A).sum(0), np.float16(A).mean(), np.float16(A) * 2
np.logaddexp.accumulate(100 * T, -1), np.logaddexp.accumulate(np.where(N > 0, A, -np.inf))
"""


def operands(rows=4, columns=6):
    shapes = (rows, columns), (columns, rows), (3, rows, columns), (columns,)
    return *(floats(*shape) for shape in shapes), integers(np.int32, rows, columns, low=-3, high=5)


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines())
def test_an_expression(line):
    same(define(f"def kernel(A, B, T, v, N):\n    return {line}"), *operands())


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines()[::3])
def test_an_expression_for_any_size(line):
    compiled = tw.jit(function := define(f"def kernel(A, B, T, v, N):\n    return {line}"), dynamic=True)
    for sizes in (4, 6), (6, 7):
        check(compiled, function, *operands(*sizes))
    assert len(compiled._variants.loaded) == 1


STATEMENTS = [
    "v[1:] = v[:-1]; v[:-1] += v[1:]; v[::-1] = v",
    "A[1:] -= A[0]; A -= A[1]; A[2] /= A[2, 2]; A[:, :4] = A[:, :4].T",
    "A *= 2; row = A[1]; row += v; N[...] = A; A[:, 0] = 1; B[:] = v[:, None]",
    "old = A + 0; A[0] = 0; B[:] = old.T",
    "A[A < 0] = 0; A[N > 2] *= 2; m = N < 0; A[m] = A[m] ** 2 + T[0][m]; A[v[:4] > 0] = 9",
    "picked = A[A > 0]; A[:] = 0; v[0] = picked.sum()",
    "v[N[0] % 3] = A[0]; v[N[1] % 3] += 1; A[[0, 2]] = A[[2, 0]]; N[0][N[0] % 6] = 7",
    "A.reshape(-1)[7] = 1; A.T.reshape(-1)[2] = 5; A[:, ::2].reshape(-1)[4] = 3",
    "left, right = np.split(A, 2, 1); left[:] = right; np.rot90(B)[0] = 1; np.atleast_2d(v)[0, 1] = 2",
    "A[:] = np.take_along_axis(A, N % 6, 1); N[:] = np.take_along_axis(N, N % 4, 0)",
    "A.ravel()[::5] = 2; A[:, 0].ravel()[1] = 4",
    "np.add(A, v, out=A); np.matmul(A, B, out=B[:4]); np.exp(v, v); A[0].fill(3); np.fill_diagonal(B, 0)",
    "A[0], A[1] = A[1].copy(), A[0] * 1; A[2], A[3] = A[3], A[2]",
    "for i in range(4): A[i, :i] = A[i, :i] @ B[:i, :i] + np.flip(v[:i]).sum()",
    "for i in range(6): v[: i - 2] += v[-i:].sum() / 8",
    "for i in range(4): v[i] = A[i, N[i, 0] : N[i, 1]].sum() + v[N[i, 2] :] @ A[0, N[i, 2] :]",
    "x = v\nfor _ in range(3): x = np.tanh(x @ B @ A)\nT[0, 0] = x",
    "x = v * 1\nfor _ in range(3):\n    previous = x\n    x = x / 2\n    A[0] += x - previous\nx[0] = 1; A[1] = x",
    "x, y = v * 1, v * 2\nfor _ in range(5): x, y = y, x + y\nA[0] = x; A[1] = y",
    "x, y = A[0], A[1]\nfor _ in range(5):\n    y[1:] = x[:-1] + 1\n    x, y = y, x\nx[0] = 9",
    "x = v * v + 1\nwhile x.max() > 1.5:\n    x = np.sqrt(x)\n    if x[0] < 1.1: break\nA[0] = x",
    "total = 0\nfor row in A: total += row * row\nv[:] = total",
    "if v[0] > 0: x = A + 1\nelse: x = A * A\nx[0] = 0; T[0] = x",
]


@pytest.mark.parametrize("text", STATEMENTS)
def test_a_statement(text):
    same(define("def kernel(A, B, T, v, N):\n    " + text.replace("\n", "\n    ")), *operands())


REFUSED = {
    "return A + B": "cannot be broadcast together",
    "return A @ A": "do not suit this product",
    "N += A": "does not put a result of type float64",
    "return A.reshape(5, -1)": "cannot take the shape",
    "return A[:0].max()": "no elements",
    "return np.split(v, 4)[0] * 1": "do not add up",
    "return np.take_along_axis(A, A, 1)": "indices must be integers",
    "return A.sum(2)": "no axis 2",
    "if A > 0: v[0] = 1": "any\\(\\), all\\(\\)",
    "A.diagonal()[0] = 1": "read-only",
    "return (np.int8(N) * np.int8(N)).sum()": "would wrap around",
    "x = v\n    for _ in range(3):\n        x[0] = 0\n        x = x + 1": "has another name and is changed",
    "x = A.T * 2\n    y = x.reshape(-1)\n    x[0] = 0\n    return y": "may or may not have copied",
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_refusal(text):
    function = define(f"def kernel(A, B, T, v, N):\n    {text}")
    with pytest.raises(tw.Error, match=REFUSED[text]) as caught:
        tw.jit(function)(*operands())
    assert function.__code__.co_filename in str(caught.value)


def test_a_size_that_is_sometimes_broadcast():
    function = define("def kernel(A, B):\n    return A + B")
    compiled = tw.jit(function, dynamic=True)
    for first, second in (3, 3), (3, 1), (1, 4), (1, 1), (5, 5), (0, 0), (0, 1):
        check(compiled, function, floats(first, 2), floats(second, 2))
    with pytest.raises(ValueError, match="broadcast"):
        compiled(floats(3, 2), floats(4, 2))


def test_nan_and_stray_indices():
    function = define("def kernel(v):\n    return v.max(), v.argmax(), v.argmin(), max(v), np.nanmin(v)")
    for values in [1, np.nan, 3, np.nan], [np.nan, 2, 1, 0]:
        same(function, np.float32(values))
    with pytest.raises(IndexError):
        tw.jit(lambda v, at: v[at])(floats(3), np.array([0, 3]))
    with pytest.raises(IndexError):
        tw.jit(lambda v, at: np.take_along_axis(v, at, 0))(floats(3), np.array([0, -4]))


def test_array_statements_are_fused_and_tensorized():
    def layer(x, w, b):
        return np.maximum(x @ w + b, 0)

    report = same(layer, floats(64, 48), floats(48, 80), floats(80)).report
    assert report.intrinsics and any("as soon as that is finished" in note for note in report.notes)


@pytest.mark.parametrize("target", ["cpu", "cuda", "davinci"])
def test_a_true_element_may_be_any_byte(target):
    def uses(mask, other, x):
        other &= mask
        return (mask * x).sum(), np.where(mask == other, x, 0), ~mask, mask ^ (x > 0)

    mask, other = (integers(np.uint8, 70) * (floats(70) > 0) for _ in range(2))
    same(uses, mask.view(bool), other.view(bool), floats(70), target=target, simulate=True)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_products_of_floats_keep_their_order(target):
    def products(x):
        return x.prod(), x.prod(axis=1), x.reshape(-1, 3).prod(axis=0)

    same(products, np.tile(np.float32([2.0**100, 2.0**-100]), (300, 300)), exact=True, target=target, simulate=True)


def test_a_loop_with_extents_that_double_is_unrolled():
    def haar(x, levels):
        for level in range(levels):
            width = 1 << level
            pairs = x.reshape(-1, 2, width)
            pairs[:] = pairs[:, ::-1] - pairs * np.arange(width)

    assert "<<" not in str(same(haar, floats(16), 3).program)
