"""The functions of `np.linalg`, as kernels around NumPy's own loops for LAPACK. Their products and sums are ours."""

from string import ascii_letters
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.linalg._linalg import EighResult, EigResult, QRResult, SlogdetResult, SVDResult

from tilewright.frontend.numpy.calls import call_out, refuse
from tilewright.frontend.python.arrays import as_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.registry import FUNCTIONS, INLINED_FUNCTIONS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value


def _matrices(a: Any) -> Any:
    """Converts a stack of matrices to double precision, in which NumPy factorizes all."""
    given = np.asarray(a)
    if given.ndim < 2:
        raise LinAlgError("the array must be at least two-dimensional")
    return _double(given, _result_type(given))


def _squares(a: Any) -> Any:
    matrices = _matrices(a)
    if matrices.shape[-1] != matrices.shape[-2]:
        raise LinAlgError("the last 2 dimensions of the array must be square")
    return matrices


def _double(a: Any, dtype: Any) -> Any:
    return np.asarray(a, np.result_type(dtype, np.float64))


def _result_type(a: Any, b: Any = None) -> Any:
    dtype = np.asarray(a).dtype
    if dtype.kind not in ("b", "i", "u") and dtype.itemsize < 4:
        refuse("np.linalg does not take floats of 16 bits", "Convert the array with astype(np.float32).")
    own = dtype if dtype.kind in ("f", "c") else np.dtype(np.float64)
    return own if b is None else np.result_type(own, _result_type(b))


def _real_type(a: Any) -> Any:
    return np.finfo(_result_type(a)).dtype


def _results(function: str, a: Any, *kinds: Any) -> Any:
    """Calls a function on each matrix. Each of up to three results is given as its shape for one, and its type."""
    stack = a.shape[:-2]
    results = [np.empty((*stack, *shape), np.result_type(dtype, np.float64)) for shape, dtype in kinds]
    for at in np.ndindex(stack):
        call_out(function, a[at], writes=[result[(*at, ...)] for result in results])
    return [result.astype(kind[1], copy=False) for result, kind in zip(results, kinds)]  # noqa: B905


def _unwrapped(a: Any) -> Any:
    return a if a.ndim else a[()]


def solve(a: Any, b: Any) -> Any:
    """Stands in for `np.linalg.solve`."""
    dtype = _result_type(a, b)
    matrices, sides = _double(_squares(a), dtype), _double(b, dtype)
    own = sides.shape[-2:]
    if not len(own) or own[0] != matrices.shape[-1]:
        raise ValueError("the right side of np.linalg.solve must have as many rows as the matrix")
    stack = (matrices[..., 0:0, 0:0].sum((-2, -1)) + sides[..., 0:0].sum((-2, -1)[-len(own) :])).shape
    matrices = np.broadcast_to(matrices, (*stack, *matrices.shape[-2:]))
    sides = np.broadcast_to(sides, (*stack, *own))
    x = np.empty(sides.shape, sides.dtype)
    for at in np.ndindex(stack):
        call_out("linalg.solve1" if len(own) == 1 else "linalg.solve", matrices[at], sides[at], writes=(x[at],))
    return x.astype(dtype, copy=False)


def inv(a: Any) -> Any:
    """Stands in for `np.linalg.inv`."""
    matrices = _squares(a)
    return _results("linalg.inv", matrices, (matrices.shape[-2:], _result_type(a)))[0]


def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    """Stands in for `np.linalg.cholesky`."""
    matrices = _squares(a)
    function = "linalg.cholesky_up" if upper else "linalg.cholesky_lo"
    return _results(function, matrices, (matrices.shape[-2:], _result_type(a)))[0]


def det(a: Any) -> Any:
    """Stands in for `np.linalg.det`."""
    return _unwrapped(_results("linalg.det", _squares(a), ((), _result_type(a)))[0])


def slogdet(a: Any) -> Any:
    """Stands in for `np.linalg.slogdet`."""
    sign, logarithm = _results("linalg.slogdet", _squares(a), ((), _result_type(a)), ((), _real_type(a)))
    return SlogdetResult(_unwrapped(sign), _unwrapped(logarithm))


def _is_lower(triangle: Any) -> Any:
    if triangle not in ("L", "l", "U", "u"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return triangle in ("L", "l")


def eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    """Stands in for `np.linalg.eigvalsh`."""
    matrices = _squares(a)
    function = "linalg.eigvalsh_lo" if _is_lower(UPLO) else "linalg.eigvalsh_up"
    return _results(function, matrices, (matrices.shape[-1:], _real_type(a)))[0]


def eigh(a: Any, UPLO: Any = "L") -> Any:
    """Stands in for `np.linalg.eigh`."""
    matrices = _squares(a)
    function = "linalg.eigh_lo" if _is_lower(UPLO) else "linalg.eigh_up"
    kinds = (matrices.shape[-1:], _real_type(a)), (matrices.shape[-2:], _result_type(a))
    return EighResult(*_results(function, matrices, *kinds))


def _eigen(function: str, a: Any, *ranks: int) -> Any:
    """Computes eigenvalues, and perhaps vectors. For a real matrix NumPy makes them real if it can, so they must be."""
    matrices = _squares(a)
    if not np.isfinite(matrices).all():
        raise LinAlgError("Array must not contain infs or NaNs")
    dtype = np.result_type(_result_type(a), np.complex64)
    results = _results(function, matrices, *[(matrices.shape[-rank:], dtype) for rank in ranks])
    if matrices.dtype.kind == "c":
        return results
    if np.any(results[0].imag):
        raise ValueError("in a kernel, a real matrix must have real eigenvalues. Convert it with astype(complex).")
    return [result.real.copy() for result in results]


def eigvals(a: Any) -> Any:
    """Stands in for `np.linalg.eigvals`."""
    return _eigen("linalg.eigvals", a, 1)[0]


def eig(a: Any) -> Any:
    """Stands in for `np.linalg.eig`."""
    return EigResult(*_eigen("linalg.eig", a, 1, 2))


def svdvals(x: Any, /) -> Any:
    """Stands in for `np.linalg.svdvals`."""
    matrices = _matrices(x)
    return _results("linalg.svd", matrices, ((min(matrices.shape[-2:]),), _real_type(x)))[0]


def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Any:
    """Stands in for `np.linalg.svd`."""
    if not compute_uv:
        return svdvals(a)
    matrices, dtype = _matrices(a), _result_type(a)
    m, n = matrices.shape[-2:]
    kinds = ((m, m if full_matrices else min(m, n)), dtype), ((n if full_matrices else min(m, n), n), dtype)
    function = "linalg.svd_f" if full_matrices else "linalg.svd_s"
    return SVDResult(*_results(function, matrices, kinds[0], ((min(m, n),), _real_type(a)), kinds[1]))


def qr(a: Any, mode: Any = "reduced") -> Any:
    """Stands in for `np.linalg.qr`."""
    if mode not in ("reduced", "complete", "r"):
        refuse("the mode of np.linalg.qr must be 'reduced', 'complete' or 'r'")
    packed, dtype = _matrices(a).copy(), _result_type(a)
    stack = packed.shape[:-2]
    m, n = packed.shape[-2:]
    width = m if mode == "complete" else min(m, n)
    q = np.empty((*stack, m, width), packed.dtype)
    for at in np.ndindex(stack):
        scales = np.empty(min(m, n), packed.dtype)
        call_out("linalg.qr_r_raw", updates=packed[at], writes=(scales,))
        if mode == "complete" and m > n:
            call_out("linalg.qr_complete", packed[at], scales, writes=(q[at],))
        elif mode != "r":
            call_out("linalg.qr_reduced", packed[at], scales, writes=(q[at],))
    r = np.triu(packed[..., :width, :]).astype(dtype, copy=False)
    return r if mode == "r" else QRResult(q.astype(dtype, copy=False), r)


def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    """Stands in for `np.linalg.lstsq`."""
    dtype = _result_type(a, b)
    real = np.finfo(dtype).dtype
    matrix, given = _double(a, dtype), _double(b, dtype)
    sides = given[:, None] if given.ndim == 1 else given
    if matrix.ndim != 2 or sides.ndim != 2 or len(matrix) != len(sides):
        raise LinAlgError("Incompatible dimensions")
    m, n = matrix.shape
    if not sides.shape[1]:
        raise ValueError("in a kernel, np.linalg.lstsq needs at least one right side")
    x = np.empty((n, *given.shape[1:]), sides.dtype)
    residuals, rank, s = np.empty(sides.shape[1]), np.empty((), np.int32), np.empty(min(m, n))
    limit = np.float64(np.finfo(np.float64).eps * max(m, n) if rcond is None else rcond)
    call_out("linalg.lstsq", matrix, sides, limit, writes=(x[:, None] if given.ndim == 1 else x, residuals, rank, s))
    if not m:
        x[...] = 0
    kept = len(residuals) if rank[()] == n and m > n else 0
    return x.astype(dtype, copy=False), residuals[:kept].astype(real), rank[()], s.astype(real, copy=False)


def _largest(s: Any) -> Any:
    """Returns the first of each row of singular values, or 0 for an empty row."""
    return s[..., :1].sum(-1, keepdims=True)


def pinv(a: Any, rcond: Any = 1e-15) -> Any:
    """Stands in for `np.linalg.pinv`."""
    u, s, vh = svd(np.conj(a), False)
    is_large = s > np.asarray(1e-15 if rcond is None else rcond)[..., None] * _largest(s)
    return vh.mT @ (np.where(is_large, 1 / s, 0)[..., None] * u.mT)


def matrix_rank(A: Any, tol: Any = None) -> Any:
    """Stands in for `np.linalg.matrix_rank`."""
    if np.ndim(A) < 2:
        return int(np.any(A))
    s = svdvals(A)
    if tol is None:
        return np.count_nonzero(s > _largest(s) * (max(np.shape(A)[-2:]) * np.finfo(s.dtype).eps), axis=-1)
    return np.count_nonzero(s > np.asarray(tol)[..., None], axis=-1)


def cond(x: Any, p: Any = None) -> Any:
    """Stands in for `np.linalg.cond`."""
    if p not in (None, 2, -2):
        refuse(
            "np.linalg.cond is supported for the orders 2 and -2", "Multiply the norms of the matrix and its inverse."
        )
    if not np.size(x):
        raise LinAlgError("cond is not defined on empty arrays")
    s = svdvals(x)
    ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return _unwrapped(np.asarray(np.where(np.isnan(ratio) & ~np.isnan(x).any((-2, -1)), np.inf, ratio)))


def vector_norm(sizes: Any, order: Any, axis: Any, keepdims: Any) -> Any:
    """Computes a norm of any order from the absolute values of vectors."""
    if order == np.inf or order == -np.inf:
        return sizes.max(axis, keepdims=keepdims) if order > 0 else sizes.min(axis, keepdims=keepdims)
    if order == 0:
        return np.count_nonzero(sizes, axis, keepdims=keepdims).astype(sizes.dtype)
    own = sizes.dtype.type(order)
    return (sizes**own).sum(axis, keepdims=keepdims) ** (1 / own)


def matrix_norm(x: Any, order: Any, axes: Any, keepdims: Any) -> Any:
    """Computes a norm of matrices other than the Frobenius norm."""
    matrices = np.moveaxis(x, axes, (-2, -1))
    parts = svdvals(matrices) if order in (2, -2, "nuc") else np.abs(matrices).sum(-2 if order in (1, -1) else -1)
    result = parts.sum(-1) if order == "nuc" else parts.max(-1) if order > 0 else parts.min(-1)
    return np.expand_dims(result, axes) if keepdims else result


@handles(np.linalg.multi_dot)
def _multi_dot(builder: Builder, arrays: Value) -> Value:
    """Translates `np.linalg.multi_dot` as an `einsum`, which finds the cheapest order too."""
    ranks = [as_array(builder, each).rank for each in arrays] if isinstance(arrays, tuple) else []
    if not 2 <= len(ranks) < len(ascii_letters) or set(ranks[1:-1]) - {2} or set(ranks) - {1, 2}:
        raise Refusal("np.linalg.multi_dot takes a list of matrices, of which the first and the last may be vectors")
    terms = [ascii_letters[n : n + 2] for n in range(len(ranks))]
    terms[0], terms[-1] = terms[0][-ranks[0] :], terms[-1][: ranks[-1]]
    return FUNCTIONS[np.einsum](builder, ",".join(terms) + "->" + terms[0][:-1] + terms[-1][1:], *arrays)


def matrix_power(a: Any, n: Any) -> Any:
    """Stands in for `np.linalg.matrix_power`, and multiplies in the same order."""
    given = np.asarray(a)
    if given.ndim < 2 or given.shape[-1] != given.shape[-2]:
        raise LinAlgError("the last 2 dimensions of the array must be square")
    square = given.copy()
    if n < 0 and given.dtype.kind not in ("f", "c"):
        raise ValueError("in a kernel, a negative power needs a matrix of floats. Convert it with astype(float).")
    if n < 0:
        square[...] = inv(given)
    result = np.broadcast_to(np.eye(given.shape[-1], dtype=given.dtype), given.shape).copy()
    rest, is_first = abs(n), True
    while rest:
        if rest & 1 and is_first:
            result[...] = square
            is_first = False
        elif rest & 1:
            result[...] = result @ square
        rest >>= 1
        if rest:
            square[...] = square @ square
    return result


INLINED_FUNCTIONS.update(
    (getattr(np.linalg, ours.__name__), ours)
    for group in (
        (solve, inv, cholesky, det, slogdet, eigvalsh, eigh, eigvals, eig, svdvals, svd, qr),
        (lstsq, pinv, matrix_rank, cond, matrix_power),
    )
    for ours in group
)
