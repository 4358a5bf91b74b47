"""Products in triangles and bands, under masks and with divided indices reach the tiles, and skip what they skipped."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, define, floats, generator, integers, same

ROWS, STEPS, COLUMNS = 53, 51, 9
TERM = "np.float32(A[i, k]) * np.float32(B[k, j])"

BODIES = {
    "to diagonal": f"for j in range(n):\n for k in range(min(i + 1, depth)):\n  C[i, j] += {TERM}",
    "from diagonal": f"for j in range(n):\n t = np.float32(0)\n for k in range(i, depth):\n  t += {TERM}\n C[i, j] = t",
    "band by a test": f"for j, k in np.ndindex(n, depth):\n if abs(i - k) <= 13:\n  C[i, j] -= {TERM}",
    "band by a range": f"for k in range(max(i - 12, 0), min(i + 13, depth)):\n for j in range(n):\n  C[i, j] += {TERM}",
    "masked factor": f"for j, k in np.ndindex(n, depth):\n if M[i, k]:\n  C[i, j] += {TERM}",
    "skipped row": f"for k in range(depth):\n if A[i, k] > 0:\n  for j in range(n):\n   C[i, j] += {TERM}",
    "masked step": f"for j, k in np.ndindex(n, depth):\n if M[0, k]:\n  C[i, j] += {TERM}",
    "masked term": f"for j, k in np.ndindex(n, depth):\n C[i, j] += {TERM} if M[j, k] else 0",
    "masked result": f"for j, k in np.ndindex(n, depth):\n if M[i, j]:\n  C[i, j] += {TERM}",
    "two results": (
        f"for j in range(n):\n if M[i, j]:\n  t = np.float32(0)\n  for k in range(depth):\n   t += {TERM}\n"
        "  C[i, j] = t / 2\n else:\n  C[i, j] = -1"
    ),
    "two masks": f"for j, k in np.ndindex(n, depth):\n if M[i, j] and not M[i, k]:\n  C[i, j] += {TERM}",
}


def product(body):
    lines = "\n".join("        " + line for line in body.splitlines())
    return define(f"def product(A, B, C, M):\n    depth, n = B.shape\n    for i in range(len(A)):\n{lines}")


def operands(density=0.5, dtype=np.float32):
    a, b = floats(ROWS, STEPS, dtype=dtype), floats(STEPS, COLUMNS, dtype=dtype)
    a[generator.random(a.shape) > 2 * density] = 0
    return a, b, floats(ROWS, COLUMNS), generator.random(a.shape) < density


@pytest.mark.parametrize("name", BODIES)
def test_skipped_terms_stay_skipped(name):
    function = product(BODIES[name])
    kernel = same(function, *operands())
    assert kernel.report.intrinsics
    check(kernel, function, *operands(density=0.004))
    for position, value in (0, np.nan), (1, np.inf):
        args = operands()
        args[position][[0, 30, -1], [-1, 2, 0]] = value
        check(kernel, function, *args)


@pytest.mark.parametrize("target", ["cuda", "davinci"])
@pytest.mark.parametrize("name", ["from diagonal", "masked factor", "masked result"])
def test_matrix_units_take_them_too(name, target):
    kernel = same(product(BODIES[name]), *operands(dtype=np.float16), target=target, simulate=True)
    assert any("mma" in intrinsic for intrinsic in kernel.report.intrinsics)


@pytest.mark.parametrize("name", ["to diagonal", "masked factor", "masked result"])
def test_strict_sums_keep_every_bit(name):
    a, b, c, mask = operands()
    c[:] = -0.0
    same(product(BODIES[name]), a, b, c, mask, strict=True, exact=True)


@pytest.mark.parametrize("name", ["from diagonal", "skipped row"])
def test_symbolic_sizes(name):
    function = product(BODIES[name])
    compiled = tw.jit(function, dynamic=True)
    a, b, c, mask = operands()
    check(compiled, function, a, b, c, mask)
    check(compiled, function, a[:7, :11].copy(), b[:11, :5].copy(), c[:7, :5].copy(), mask[:7, :11].copy())


def test_symbolic_sizes_need_no_checks_under_a_mask():
    function = product(BODIES["masked factor"])
    compiled = tw.jit(function, dynamic=True)
    a, b, c, mask = operands()
    check(compiled, function, a, b, c, mask)
    assert compiled.compile(a, b, c, mask).report.intrinsics
    mask[40:] = False
    check(compiled, function, a, b, c[:40].copy(), mask)
    mask[45] = True
    with pytest.raises(IndexError):
        compiled(a, b, c[:40].copy(), mask)


@pytest.mark.parametrize("name", ["to diagonal", "masked factor"])
def test_factors_that_are_not_finite_still_get_vectors(name):
    function = product(BODIES[name])
    a, b, c, mask = floats(ROWS, STEPS), floats(STEPS, 64), floats(ROWS, 64), floats(ROWS, STEPS) > 0
    b[40, 3] = np.nan
    notes = same(function, a, b, c, mask).report.notes
    assert any("unusual" in note and "is vectorized" in note for note in notes)


def test_masked_terms_are_not_packed_one_by_one():
    function = product(BODIES["skipped row"])
    arguments = tw.Tensor((200, 200)), tw.Tensor((200, 200)), tw.Tensor((200, 200)), tw.Tensor((200, 200), "bool")
    assert "packed" not in " ".join(tw.jit(function, strict=True).compile(*arguments).report.notes)


def test_a_masked_minimum_ignores_what_is_not_finite():
    function = product("for j, k in np.ndindex(n, depth):\n if M[i, k]:\n  C[i, j] = min(C[i, j], A[i, k] + B[k, j])")
    a, b, c, mask = operands()
    a[3, 4], b[5, 6], b[7, 1], c[2, 2] = -np.inf, -np.inf, np.nan, np.nan
    assert "register tiles" in " ".join(same(function, a, b, c, mask, exact=True).report.notes)


def test_a_mask_of_integers_from_lengths():
    def padded(A, B, C, lengths):
        for i, j, k in np.ndindex(*C.shape, len(B)):
            if k < lengths[i]:
                C[i, j] += A[i, k] * B[k, j]

    a, b, c = (integers(np.int32, *shape, low=-9, high=9) for shape in ((13, 17), (17, 19), (13, 19)))
    assert same(padded, a, b, c, integers(np.int64, 13, low=0, high=17)).report.intrinsics


def test_a_mask_that_the_product_changes_stays_a_branch():
    function = product("for j, k in np.ndindex(n, depth):\n if C[i, j] < 3:\n  C[i, j] += A[i, k] * B[k, j]")
    assert not same(function, *operands(), strict=True).report.intrinsics


def test_heads_that_share_their_keys_are_rows_of_one_product():
    def scores(Q, K, S):
        for head, j, d in np.ndindex(*S.shape, Q.shape[1]):
            S[head, j] += Q[head, d] * K[head // 4, j, d]

    assert "head_inner" in " ".join(same(scores, floats(8, 16), floats(2, 33, 16), floats(8, 33)).report.notes)


def test_a_band_that_is_stored_by_diagonals():
    def local(Q, K, P, Y):
        for i, r, d in np.ndindex(*P.shape, Q.shape[1]):
            P[i, r] += Q[i, d] * K[i + r, d]
        for i, d, r in np.ndindex(*Y.shape, P.shape[1]):
            Y[i, d] += P[i, r] * K[i + r, d]

    kernel = same(local, floats(55, 9), floats(79, 9), floats(55, 25), floats(55, 9))
    assert " ".join(kernel.report.notes).count("tiles of outer") == 2


def test_a_batch_along_the_last_axis_moves_outward():
    def batched(A, B, C):
        for i, j, k, b in np.ndindex(*C.shape[:2], *B.shape[::2]):
            C[i, j, b] += A[i, k, b] * B[k, j, b]

    a, b, c = floats(33, 35, 9), floats(35, 34, 9), floats(33, 34, 9)
    kernel, expected = tw.jit(batched).compile(a, b, c), c + np.einsum("ikb,kjb->ijb", a, b)
    kernel(a, b, c)
    np.testing.assert_allclose(c, expected, atol=1e-4)
    assert kernel.report.intrinsics
