"""Python as people write it when they are not thinking of a compiler."""

import numpy as np
import pytest

import tilewright as tw

from oracle import define, floats, integers, same

BODIES = {
    "strides": """
        column = X[:, 1]
        windows = np.lib.stride_tricks.as_strided(column, (len(X) - 2, 3), column.strides * 2)
        return windows.sum(1), X.T.strides, X.nbytes, X.T.flags.f_contiguous, column.flags.c_contiguous
    """,
    "ranges, keys and single elements": """
        steps = range(1, len(K), 3)
        a, b = X[K[0] : K[0] + 2, 0]
        best = max(steps, key=lambda i: X[i, 0]), min((K[0], 1), (K[1], 0)), max(steps[::-2])
        return best, len(steps), steps[K[1] - 4], (a, b)[len(K) > 3], 1 if K[:1] > 2 else float(np.array(2.5))
    """,
    "flat and enumerated": """
        A = X.T
        A.flat[K[0] % 3] += 1
        head, total = A.flat[:2], 0.0
        A.flat[-1] = A.flat[0] = 5
        for (i, j), v in np.ndenumerate(A):
            total += v * i - j
        for v, w in np.nditer((X, X[0])):
            total += v.item() * w
        return head, total, sum(v * n for n, v in enumerate(A.flat))
    """,
    "questions about types and members": """
        v = max(X[0, 0], 0)
        kinds = isinstance(v, int), isinstance(X, np.ndarray), type(K[0]) is K.dtype.type, np.isscalar(v)
        members = K[1] in K, 7 not in range(len(K)), K[0] in {1, 2}, "a" in "Ab".lower(), v == "v"
        order = (K[0], 1) < (K[0], 2), (len(K) > K[0] + 0.5) is True, np.issubdtype(K.dtype, np.integer)
        return kinds, members, order, (0,) * X.ndim + tuple(X[0, :2]), X[slice(1, None)].sum()
    """,
    "a list by rows": """
        before = list(range(len(K) + 1))
        for i, a in enumerate(K[::-1], 1):
            row = [i] + [0] * len(K)
            for j, b in enumerate(K, 1):
                row[j] = min(before[j] + 1, row[j - 1] + 1, before[j - 1] + (a != b))
            before = row
        return np.array(before)
    """,
    "a list of lists": """
        table = [[0] * (len(K) + 1) for _ in range(len(K) + 1)]
        for i in range(1, len(K) + 1):
            for j in range(1, len(K) + 1):
                table[i][j] = table[i - 1][j - 1] + 1 if K[i - 1] == K[-j] else max(table[i - 1][j], table[i][j - 1])
        return table[-1][-1], sum(table[-1]), max(table[3]), np.array(table)
    """,
    "lists are shared, and their slices and copies are not": """
        a, grid = [1, 2, 3], [[1.0, 2.0], [3.0, 4.0]]
        b, c, d, e, row = a, a[:], list(a), np.asarray(a), grid[1]
        f = a.copy()
        a[0] += 10
        grid[1][0] = 7.5
        return b[0], c[0], d[0], e, f[0], row[0], (1, 2) == [1, 2]
    """,
    "a list widens": """
        totals = [0] * 20
        for i in range(20):
            totals[i] += X[i % len(X), 0]
        return np.array(totals) * [2, 1][1]
    """,
    "lists swap": """
        old, new = [1] * 12, [0] * 12
        for _ in range(5):
            for i in range(12):
                new[i] = old[i - 1] + old[i] * i
            old, new = new, old
        return np.array(old + [3, 4] * 5)
    """,
    "written-out lists": """
        moves, total = [(0, 1), (1, 0), (-1, -1)], 0
        for down, right in moves:
            total += X[1 + down, 1 + right]
        down, right = moves[K[0] % 3]
        return total, down - right, X[[0, 2]] + [1] * X.shape[1], X[range(3), K[:3] % 3]
    """,
    "comprehensions": """
        x = 5
        rows = np.array([row * 2 for row in X])
        sizes = [n + 1 for n in X.shape]
        return rows, np.zeros(sizes), max(abs(x) for x in X[0]), x, min([k * k for k in K])
    """,
    "any and all stop early": """
        return any(K[i] >= 0 for i in range(1000)), all(K[i] < 0 for i in range(1000)), any(K), all([1, K[0]])
    """,
    "inner functions see the latest values": """
        def scaled(value, shift=1):
            return value * scale + shift
        twice = lambda v: scaled(scaled(v))
        scale = 1
        for i in range(len(X)):
            X[i, 0] = twice(X[i, 0])
            if K[i] > 2:
                scale = i
        return sum(scaled(1, shift=scale) for scale in range(3))
    """,
    "steps that are known only at run time": """
        marks = np.zeros(60, int)
        for i in range(1, 9):
            marks[i * i :: i] += 1
            marks[:: -i] += 100
            for j in range(50, i, -K[i] - 1):
                marks[j] += 10
            for j in range(i, 50, K[i] - 20):
                marks[j] = -1
        return marks
    """,
    "sorting": """
        X[1, 2] = np.nan
        X[2].sort()
        order = np.argsort(K, kind="stable")
        return np.sort(X, axis=0), np.sort(X, axis=None), order, np.median(X, axis=1), np.median(K), np.median(X[2:5])
    """,
    "searching and counting": """
        keys = np.sort(K)
        places = np.searchsorted(keys, K), keys.searchsorted(3, side="right")
        return *places, np.bincount(K, minlength=9), np.bincount(K, X[:, 0], minlength=9)
    """,
    "vectors": """
        a, b = X[:, 0], X[0, :4]
        ways = np.convolve(a, b), np.convolve(b, a, "same"), np.convolve(a, b, mode="valid")
        return *ways, np.cross(X[:, :3], X[0, 1:4])
    """,
}


@pytest.mark.parametrize("name", BODIES)
def test_it_does_what_python_does(name):
    same(define(f"def kernel(X, K):{BODIES[name]}"), floats(21, 5, dtype=float), integers(np.int64, 21, low=0, high=7))


@pytest.mark.parametrize("power", [0.5, 1.5, -0.5, -1.5, 2.5, 3, -2, -3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_powers_keep_the_special_cases_of_pow(power, dtype):
    def raised(X, Y):
        for i in range(len(X)):
            Y[i] = X[i] ** power

    info = np.finfo(dtype)
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, -2, 3.7, info.max, info.tiny, 1e-9, 1e9] * 3, dtype)
    tw.jit(raised)(x, y := np.empty_like(x))
    with np.errstate(all="ignore"):
        expected = np.array([each**power for each in x])
    np.testing.assert_allclose(y, expected, rtol=4 * info.eps, atol=4 * info.smallest_subnormal)
    assert (np.signbit(y) == np.signbit(expected))[~np.isnan(y)].all()


def test_an_error_inside_one_of_our_functions_names_the_users_line():
    function = define("def kernel(K):\n    return np.bincount(K, minlength=3)")
    with pytest.raises(ValueError, match=r"no negative numbers.*\n.*np\.bincount\(K"):
        tw.jit(function)(np.array([1, -5]))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "column", ["(j + d) % m", "min(max(j + d, 0), m - 1)", "j - abs(d)", "min(2 * j + d + 1, m - 1)"]
)
def test_the_inside_of_a_row_has_no_clamp_or_remainder(column, dynamic):
    taps = " + ".join(f"X[(i + 1) % n, {column.replace('d', str(d))}]" for d in (-1, 0, 1))
    function = define(f"""
        def kernel(X, Y):
            n, m = X.shape
            for i in range(n):
                for j in range(m):
                    Y[i, j] = {taps}
    """)
    kernel = same(function, floats(90, 100), floats(90, 100), dynamic=dynamic)
    assert dynamic or "2 *" in column or "are peeled" in str(kernel.report)
    for width in (1, 2, 3, 17) * dynamic:
        x, expected, got = floats(3, width), floats(3, width), floats(3, width)
        function(x, expected)
        kernel(x, got)
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("length", [5, 64, 203])
def test_range_checks_run_in_vectors_and_only_where_python_makes_them(length):
    def quantize(X, Y):
        for i in range(len(X)):
            Y[i] = round(X[i] * 10) if X[i] < 1000 else 0

    x = floats(length)
    x[-2] = 1e9
    kernel = same(quantize, x, y := np.zeros(length, np.int8))
    assert "Loop i is vectorized." in kernel.report.notes
    for place in 0, -1:
        with pytest.raises(OverflowError, match="does not fit int8"):
            kernel(np.where(np.arange(length) == place % length, np.float32(13), x), y)


def test_sums_with_variables_of_their_own_are_shared_among_threads(monkeypatch):
    def energies(P):
        near = far = 0.0
        for i in range(len(P)):
            for j in range(i):
                square = (P[i] - P[j]) ** 2 + 1
                far += 1 / square
                if square < 2:
                    near += square * square
        return near, far

    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    assert "partial result for each task" in str(same(energies, floats(500, dtype=float)).report)


def test_a_window_with_clipped_bounds_is_tensorized():
    def convolve(X, W, Y):
        for f, i, j, c in np.ndindex(*Y.shape, len(X)):
            for a in range(max(0, i - 1), min(Y.shape[1], i + 2)):
                for b in range(max(0, j - 1), min(Y.shape[2], j + 2)):
                    Y[f, i, j] += X[c, a, b] * W[f, c, a - i + 1, b - j + 1]

    assert same(convolve, floats(16, 9, 10), floats(32, 16, 3, 3), floats(32, 9, 10)).report.intrinsics


def test_a_loop_of_one_less_than_a_symbolic_size_can_give_a_tile_its_rows():
    def gram(X, C):
        for a in range(len(C)):
            for b in range(a + 1, len(C)):
                C[a, b] = sum(X[i, a] * X[i, b] for i in range(len(X)))

    assert "over nothing" not in same(gram, floats(40, 70), floats(70, 70), dynamic=True).report.summary


def test_a_long_sum_with_a_variable_needs_no_array_for_it():
    def squares(X):
        total = 0.0
        for x in X:
            gap = np.sqrt(x) - 1
            total += gap * gap
        return total

    assert tw.jit(squares).compile(tw.Tensor(1 << 22)).report.workspace_bytes < 1 << 16


def test_a_loop_over_particles_is_vectorized_rather_than_their_coordinates():
    def forces(P, F):
        for i in range(len(P)):
            for j in range(i + 1, len(P)):
                gap = P[j] - P[i]
                force = gap / np.linalg.norm(gap) ** 3
                F[i] += force
                F[j] -= force

    kernel = same(forces, floats(150, 3, dtype=float), np.zeros((150, 3)))
    assert "Loop j is vectorized." in kernel.report.notes
