"""Weighted averages, covariances, and the reductions that pass over NaN, as kernels."""

from typing import Any

import numpy as np

from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.python.arithmetic import ufunc
from tilewright.frontend.python.arrays import as_array
from tilewright.frontend.python.broadcasting import lifted
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index, truth
from tilewright.frontend.python.registry import for_kernels, inlined_for
from tilewright.frontend.python.values import Scalar, Value, scalar
from tilewright.ir.expr import TRUE, const, equal, negation, select


@for_kernels
def _unless_nan(builder: Builder, a: Value, filling: float, values: Value = None) -> Value:
    """Replaces the elements of `values`, by default of `a` itself, where `a` is NaN. The result is not stored."""

    def element(tested: Value, value: Value) -> Value:
        own = scalar(value)
        return Scalar(select(truth(ufunc(builder, "isnan", tested)), const(filling, own.dtype), own.expr), False)

    view = as_array(builder, a)
    return lifted(builder, element, view, view if values is None else values)


@inlined_for(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(_unless_nan(a, 0), axis, dtype, keepdims=keepdims)


@inlined_for(np.nanprod)
def _nanprod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return np.prod(_unless_nan(a, 1), axis, dtype, keepdims=keepdims)


@inlined_for(np.nancumsum)
def _nancumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumsum(_unless_nan(a, 0), axis, dtype)


@inlined_for(np.nancumprod)
def _nancumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumprod(_unless_nan(a, 1), axis, dtype)


@inlined_for(np.nanmean)
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    if values.dtype.kind in ("b", "i", "u"):
        return np.mean(values, axis, dtype, keepdims=keepdims)
    total = np.nansum(values, axis, dtype, keepdims=keepdims)
    return (total / np.sum(values == values, axis, keepdims=keepdims)).astype(total.dtype)


@inlined_for(np.nanvar)
def _nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    if values.dtype.kind in ("b", "i", "u"):
        return np.var(values, axis, dtype, ddof=ddof, keepdims=keepdims)
    count = np.sum(values == values, axis, keepdims=True)
    total = np.nansum(values, axis, dtype, keepdims=True)
    mean = (total / count).astype(total.dtype)
    squares = np.sum(_unless_nan(values, 0, (values - mean).astype(values.dtype) ** 2), axis, dtype, keepdims=keepdims)
    freedom = count.reshape(np.shape(squares)) - ddof
    return (squares / np.where(freedom > 0, freedom, np.nan)).astype(squares.dtype)


@inlined_for(np.nanstd)
def _nanstd(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return np.sqrt(np.nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _position(function: Any, worst: float) -> Any:
    def position(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        if np.any(np.sum(~np.isnan(a), axis) == 0):
            raise ValueError("All-NaN slice encountered")
        return function(_unless_nan(a, worst), axis, keepdims=keepdims)

    return position


inlined_for(np.nanargmax)(_position(np.argmax, -np.inf))
inlined_for(np.nanargmin)(_position(np.argmin, np.inf))


@inlined_for(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    if weights is None:
        return np.mean(values, axis, keepdims=keepdims)
    given = np.asarray(weights)
    dtype = np.result_type(values, given, np.float64 if values.dtype.kind in ("b", "i", "u") else values.dtype)
    if given.ndim != values.ndim and (given.ndim != 1 or axis is None or np.ndim(axis)):
        refuse("the weights of np.average must have the array's shape, or be a vector along one axis")
    if given.shape != (values.shape if given.ndim == values.ndim else (values.shape[axis],)):
        raise ValueError("the weights of np.average do not have the array's shape")
    aligned = given if given.ndim == values.ndim else np.moveaxis(given[(None,) * (values.ndim - 1)], -1, axis)
    scale = np.sum(aligned, axis, dtype, keepdims=keepdims)
    if np.any(scale == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return np.sum(values.astype(dtype) * aligned.astype(dtype), axis, keepdims=keepdims) / scale


@for_kernels
def _is_one(builder: Builder, count: Value) -> bool:
    """Tells whether there is one variable, for which NumPy gives a number. A symbolic count must then not be 1."""
    is_one = builder.decided(equal(as_index(builder, count), 1))
    if is_one != TRUE:
        builder.check(negation(is_one), "range", "with symbolic sizes, pass a single variable as a vector")
    return is_one == TRUE


def _variables(given: Any, rowvar: Any) -> Any:
    """Returns a matrix with a row for each variable."""
    if np.ndim(given) > 2:
        refuse("a covariance takes vectors or matrices")
    return np.atleast_2d(given) if rowvar or np.ndim(given) < 2 else np.asarray(given).T


def _covariances(m: Any, y: Any, rowvar: Any, ddof: Any) -> Any:
    first = _variables(m, rowvar)
    rows = first if y is None else np.concatenate((first, _variables(y, rowvar or _is_one(len(np.atleast_2d(y))))))
    gaps = rows - np.mean(rows, 1, np.result_type(rows, np.float64), keepdims=True)
    return gaps @ gaps.T * (1 / np.float64(max(rows.shape[1] - ddof, 0)))


@inlined_for(np.cov)
def _cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None) -> Any:
    result = _covariances(m, y, rowvar, (0 if bias else 1) if ddof is None else ddof)
    return result[0, 0] if _is_one(len(result)) else result


@inlined_for(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    covariances = _covariances(x, y, rowvar, 1)
    if _is_one(len(covariances)):
        return covariances[0, 0] / covariances[0, 0]
    deviations = np.sqrt(np.diag(covariances))
    return np.clip(covariances / deviations[:, None] / deviations, -1, 1)
