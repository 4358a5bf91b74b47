"""Reading and writing at positions that are data. Each is checked, and may count from the end."""

import math

import numpy as np

from tilewright.arrays.shapes import changed, full, linear_position, reshape, sliced
from tilewright.arrays.terms import Term
from tilewright.errors import require
from tilewright.graph.values import Indices, Value, compute, current_graph, looped
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import INT64, is_float


def _checked(indices: Value, length: int) -> Value:
    """As a value of their own, they are checked just once for each row that they pick."""
    return compute(indices.shape, lambda at: Term(indices[at].position(length)))


def gather(x: Value, indices: Value, axis: int) -> Value:
    if indices.is_constant and indices.size:
        known = current_graph().elements(_checked(indices, x.shape[axis])).ravel()
        if (step := int(known[-1] - known[0]) // max(len(known) - 1, 1) or 1) and np.all(np.diff(known) == step):
            part = sliced(x, axis, range(int(known[0]), int(known[-1]) + step, step))
            return reshape(part, changed(x.shape, axis, *indices.shape))
    places, stop = _checked(indices, x.shape[axis]), axis + indices.rank
    shape = changed(x.shape, axis, *indices.shape)
    return compute(shape, lambda at: x[(*at[:axis], places[at[axis:stop]].as_index(), *at[stop:])])


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return compute(indices.shape, lambda at: x[changed(at, axis, indices[at].position(x.shape[axis]))])


def gather_tuples(x: Value, indices: Value, shared: int) -> Value:
    """The last axis of `indices` holds coordinates, for the axes of `x` after those that both share."""
    outer, count = indices.rank - 1, indices.shape[-1]
    require(0 <= shared <= outer and shared + count <= x.rank, f"indices {indices.shape} do not suit {x.shape}")

    def element(at: Indices) -> Term:
        places = (indices[(*at[:outer], n)].position(x.shape[shared + n]) for n in range(count))
        return x[(*at[:shared], *places, *at[outer:])]

    return compute((*indices.shape[:-1], *x.shape[shared + count :]), element)


def scatter_rows(x: Value, rows: Value, updates: Value, combiner: str | None) -> Value:
    """Updates the rows of a matrix one after another. `combiner` is "add", "mul", "max", "min" or "mean"."""
    require(x.dtype == updates.dtype, f"its data are {x.dtype}, and its updates {updates.dtype}")
    if combiner == "mean":
        wide = x.widened().dtype if is_float(x.dtype) else INT64
        total = scatter_rows(x.astype(wide), rows, updates.astype(wide), "add")
        count = scatter_rows(full((x.shape[0], 1), 1, wide), rows, full((rows.size, 1), 1, wide), "add")
        return total.apply("div" if is_float(wide) else "floordiv", count).astype(x.dtype)
    function = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(combiner or "")

    def scatter(X: Array, at: Array, U: Array, Y: Array) -> None:
        for i, j in np.ndindex(X.shape):
            Y[i, j] = X[i, j]
        for n, j in np.ndindex(U.shape):
            Y[at[n], j] = U[n, j] if function is None else function(Y[at[n], j], U[n, j])

    return looped(scatter, [x, rows, updates], (x.shape, x.dtype))[0]


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, combiner: str | None) -> Value:
    fits = indices.shape == updates.shape and indices.rank == x.rank
    fits = fits and all(n <= m for n, m in zip(changed(indices.shape, axis), changed(x.shape, axis), strict=True))
    require(fits, f"indices {indices.shape} and updates {updates.shape} do not suit {x.shape}")

    def place(at: Indices) -> Term:
        return Term(linear_position(changed(at, axis, indices[at].position(x.shape[axis])), x.shape))

    rows, flat = reshape(compute(indices.shape, place), [indices.size]), reshape(updates, [updates.size, 1])
    return reshape(scatter_rows(reshape(x, [x.size, 1]), rows, flat, combiner), x.shape)


def scatter_tuples(x: Value, indices: Value, updates: Value, combiner: str | None) -> Value:
    outer, count = indices.shape[:-1], indices.shape[-1]
    fits = count <= x.rank and updates.shape == (*outer, *x.shape[count:])
    require(fits, f"indices {indices.shape} and updates {updates.shape} do not suit {x.shape}")

    def place(at: Indices) -> Term:
        return Term(linear_position([indices[(*at, n)].position(x.shape[n]) for n in range(count)], x.shape[:count]))

    width = math.prod(x.shape[count:])
    rows, flat = reshape(compute(outer, place), [math.prod(outer)]), reshape(updates, [math.prod(outer), width])
    return reshape(scatter_rows(reshape(x, [math.prod(x.shape[:count]), width]), rows, flat, combiner), x.shape)
