"""Programs on complex numbers, in loops and in array code, against CPython."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend.translate import translate
from tilewright.ir.interpreter import interpret

from oracle import assert_same, check, complexes, define, floats, reference, same

EXPRESSIONS = """
A + 2 * v, A * x, x * 1j, np.float32(x) * 1j, c * np.float64(2), c * 2.5j, -A / B.T, A**2, A**0.5, 2**v, +v, A**-1
A == B.T, A != 0, v < v[::-1], np.isnan(A), np.where(x > 0, v, 0), np.where(v, 1j, x), np.logical_not(v), abs(c)
A.real + 1, np.imag(A * A), x.real * x.imag, A.conj(), np.conj(c), np.angle(A, True), np.angle(x), np.round(A, 1)
A.astype(np.complex64), x.astype(complex), np.complex64(x), v.astype(bool), np.iscomplex(v), np.iscomplexobj(x)
A.view(float) + 1, x.view(complex) * 1, (A + 1)[1:, 1:].view(np.float64) * 1, x[2:].view(complex).imag + 1
A.sum(), A.sum(0), c.mean(), A.var(), A.std(1, ddof=1), A.prod(1), A.cumsum(1), np.cumprod(c), np.diff(A), sum(v)
np.linalg.norm(A), np.linalg.norm(c, 1), A.any(), np.count_nonzero(v), v[x > 0].sum(), np.add.reduce(A), np.trace(A)
A @ B, A @ v, v @ B, v @ c, A.conj() @ B.real, np.vdot(v, c), np.outer(v, x), np.einsum("ij,jk,j->ki", A, B, x)
np.convolve(v, c[:3]), np.cross(v[:3], c[3:]), np.tensordot(A, B, 1), np.multiply.outer(v, c), np.dot(2j, x)
A.T.reshape(-1) * 1, np.concatenate([v, x]), np.pad(A, 1), np.roll(v, 2), np.triu(A), np.diag(v), A[[2, 0], ::-2]
np.zeros(2, complex), np.ones_like(c), np.full(2, 1j), np.eye(2, dtype=complex), np.array([1, 2j, v[0]])
v[0], c[0] * 2, v[1].item(), complex(x[0], 2), complex(v[0]), complex(v[0], v[1]), 1j * x[0], x[0] * 1j
np.linspace(0, 1j, 3), np.complex64(1, x[0]), np.positive(v), np.sign(x), np.square(c), np.power(v, x)
"""

PROGRAMS = {
    "total that starts real": """
        total = 0.0
        for i in range(len(v)):
            total += c[i] * x[i]
        return total, total.real, abs(total)
    """,
    "number of two types": """
        root = 1
        for value in x:
            root = np.sqrt(value) if value > 0 else np.sqrt(-value) * 1j + root
            v[0] += root * root
        return root, sum(z * 2 for z in v)
    """,
    "escape time": """
        counts = np.zeros(len(v), int)
        for i, start in enumerate(v):
            z = 0j
            while counts[i] < 9 and abs(z * z / 3) < 2:
                z = z * z + start
                counts[i] += 1
        return counts
    """,
    "views of the parts": """
        A.real[0] = x
        A.imag += A.real[::-1]
        v.real, v.imag = x, 2
        B *= B.real[::-1]
        own = v * 2
        part = own.imag
        own[1:] += 1j
        own.view(float)[::3] = 5
        A.reshape(-1).view(float)[13] = 7
        x.view(complex)[:] *= x[:3]
        return part, own
    """,
    "updates in place": """
        v[1:] *= v[:-1]
        A[A.real > 0] **= 2
        v[0], v[1] = v[1], v[0] * v[0]
        for k in range(3):
            for i in range(4):
                for j in range(4):
                    A[i, j] -= A[i, k] * A[k, j]
        np.multiply(c, c, c)
        return v
    """,
    "carried arrays and lists": """
        z = v
        for _ in range(3):
            z = z * c + 1
        items = [0j] * 3
        for i in range(3):
            items[i] += z[i]
        return z, np.array(items), (1j, 2.0)[len(v) % 2]
    """,
    "sizes that depend on data": """
        kept = v[x > 0] * 2
        out = np.zeros(int(abs(v[0]) * 3) + 2, np.complex64)
        out[1:] = kept.sum()
        return kept, out, out[1:], A.T[1:], np.nonzero(c * (x > 0))[0], (A @ B)[A[:, 0].real > 0]
    """,
    "calls": """
        spectrum = np.fft.fft(x * v)
        return np.fft.ifft(spectrum * spectrum.conj()).real, np.linalg.solve(A @ B, A) * 2
    """,
    "guarded elements": """
        for i in range(len(v)):
            c[i] = 1 / (v[i + 2] * v[i]) if i + 2 < len(v) and abs(v[i + 2] / 2) > 0.2 else 0
    """,
}


def operands(rows=4):
    arrays = complexes(rows, 6), complexes(6, rows), complexes(6), complexes(6, dtype=np.complex64)
    return *arrays, floats(6, dtype=np.float64)


def function_of(body):
    return define(f"def f(A, B, v, c, x):{body}")


def check_interpreted(function, **options):
    args = operands()
    program = translate(function, args, {}, **options).program
    after, expected = reference(function, *args)
    got = interpret(program, *args)
    for mine, theirs in zip(
        (*args, *(got if type(got) is tuple else [got])),
        (*after, *(expected if type(got) is tuple else [expected])),
        strict=True,
    ):
        assert type(mine) is type(theirs)
        if theirs is not None:
            assert (np.shape(mine), np.result_type(mine)) == (np.shape(theirs), np.result_type(theirs))
            np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines())
def test_array_code(line):
    check_interpreted(function_of(f" return {line}"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_statements(name):
    check_interpreted(function_of(PROGRAMS[name]))


def scaled(a, b, alpha, beta):
    a *= alpha
    return a, b * beta + weights[1], a[0, 0] * beta, alpha * 2


weights = complexes(3)


@pytest.mark.parametrize("name", ["views of the parts", "sizes that depend on data", "calls"])
def test_compiled(name):
    function = function_of(PROGRAMS[name])
    compiled = tw.jit(function)
    for _ in range(2):
        check(compiled, function, *operands(5))


def in_loops(a, b):
    c = np.empty((len(a), len(b)), a.dtype)
    for i in range(len(a)):
        for j in range(len(b)):
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * b[j, k].conjugate()
            c[i, j] = total
    return c


@pytest.mark.parametrize("function", [in_loops, lambda a, b: a @ b.T])
def test_a_matrix_product_is_one_real_product(function):
    kernel = same(function, complexes(13, 20), complexes(19, 20))
    assert str(kernel.report).count("register tiles of") == 1


def test_pairs_move_in_whole_vectors():
    kernel = same(lambda a, b: a * b, complexes(101, dtype=np.complex64), complexes(101))
    assert "store_pairs" in kernel.source and "strided" not in kernel.source


def test_arguments_and_results():
    compiled = tw.jit(scaled, dynamic=True)
    for rows in 3, 40, 41:  # the later calls take the launcher
        a, b = complexes(rows, 10)[::-1, ::2], complexes(4, rows, dtype=np.complex64).T
        check(compiled, scaled, a, b, 2 - 1j, np.complex64(3j))
        got = compiled(a, b, 1j, np.complex64(1))
        assert got[0] is a and got[1].flags.f_contiguous
        assert list(map(type, got[2:])) == [np.complex128, complex]
    frozen = tw.jit(scaled).freeze(b=b)
    assert_same(frozen(a.copy(), 1j, 2), scaled(a.copy(), b, 1j, 2))


def test_the_dialect_has_them():
    args = complexes(3, 10)[:, ::2], complexes(0), 1j, np.complex64(2)
    program = same(scaled, *args).program
    assert "complex=True" in str(program)
    assert str(tw.parse(str(program))) == str(program)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[0] = v[0]", "lose its imaginary part"),
        ("x += v", "does not put"),
        ("return float(v[0])", "lose its imaginary part"),
        ("return math.sqrt(v[0])", "lose its imaginary part"),
        ("return v.astype(float)", "lose its imaginary part"),
        ("return v.max()", "max is not supported for complex"),
        ("return max(v[0], 1)", "max is not supported for complex"),
        ("return np.maximum.reduce(v)", "cannot reduce"),
        ("return v // 2", "NumPy has no floor_divide"),
        ("return complex(v[0]) < 1", "no order"),
        ("return A.T.view(float)", "must be contiguous"),
        ("return x[1:5].view(complex) * 1", "even positions"),
        ("x.imag = 1", "read-only"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(tw.Error, match=message):
        translate(function_of(f" {body}"), operands(), {})
