"""Sorting and partitioning. A few numbers in a loop go through a network, a GPU merges, and NumPy sorts the rest."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.arrays.sorting import is_before, is_for_gpu, merged_in_parallel
from tilewright.frontend.numpy.calls import call_out, refuse
from tilewright.frontend.python.arrays import as_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.list_methods import tuple_length
from tilewright.frontend.python.registry import INLINED_FUNCTIONS, INLINED_METHODS, for_kernels, handles
from tilewright.frontend.python.values import Scalar, Value, View, number
from tilewright.ir.bounds import simplify
from tilewright.ir.dtypes import FLOAT32, DType, is_storage_only
from tilewright.ir.expr import Op, Select, cast_to, const
from tilewright.ir.index import Expr, index
from tilewright.targets.host import host_target

_SHORT = 16
"""In a loop, a network sorts so many numbers at most. It takes long to compile, but its iterations share vectors."""
_LONG = 1 << 15
"""Threads pay for a sort of so many numbers."""

handles(is_for_gpu)(lambda _: is_for_gpu())


@for_kernels
def _is_short(builder: Builder, length: Value, dtype: DType, most: int = _SHORT) -> bool:
    count = simplify(as_index(builder, length), builder.ranges).constant
    return 0 < (count or 0) <= most and dtype.kind in "iuf"


@for_kernels
def suits_network(builder: Builder, a: Value, most: int = _SHORT) -> bool:
    """Tells whether a kernel should sort an array by `sorted_items`."""
    view = as_array(builder, a)
    pays = bool(builder.context.axes) or is_for_gpu()
    return pays and bool(_is_short(builder, number(view.size), view.dtype, most))


@for_kernels
def _suits_halves(builder: Builder, row: View) -> bool:
    """Tells whether two threads should each sort a half. That takes a quick partition, as NumPy has with AVX2."""
    target = host_target()
    is_quick = "avx2" in target.features and row.dtype.kind in "iuf" and row.dtype.itemsize >= 4
    return is_quick and target.threads > 1 and not builder.context.axes and (builder.hint(row.size) or 0) >= _LONG


@for_kernels
def sorted_items(builder: Builder, a: Value) -> tuple[Scalar, ...]:
    """Returns the sorted elements of a small array as a tuple. What the kernel does not use of them costs nothing.

    They go through a network of minima and maxima. A NaN does so as infinity, and is put back afterwards.
    """
    view = as_array(builder, a)
    dtype = FLOAT32 if is_storage_only(view.dtype) else view.dtype
    shape = [simplify(extent, builder.ranges).offset for extent in view.shape]
    keys = [cast_to(dtype, view.element([index(n) for n in at])) for at in np.ndindex(*shape)]
    numbers: Expr = const(len(keys), dtype)
    if dtype.kind == "f":
        for key in keys:
            numbers = Op("sub", (numbers, Select(Op("ne", (key, key)), const(1, dtype), const(0, dtype))))
        numbers = builder.keep_optional(numbers)
        keys = [builder.keep_optional(Op("min", (const(np.inf, dtype), key))) for key in keys]
    for low, high in _comparators(len(keys)):
        pair = keys[low], keys[high]
        keys[low], keys[high] = builder.keep_optional(Op("min", pair)), builder.keep_optional(Op("max", pair[::-1]))
    if dtype.kind == "f":
        keys = [Select(Op("gt", (numbers, const(n, dtype))), key, const(np.nan, dtype)) for n, key in enumerate(keys)]
    return tuple(Scalar(builder.keep_optional(cast_to(view.dtype, key)), False) for key in keys)


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of Batcher's odd-even merge sort."""
    for run in (1 << n for n in range((count - 1).bit_length())):
        for gap in (run >> n for n in range(run.bit_length())):
            for low in range(count - gap):
                if (low - gap % run) // gap % 2 == 0 and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap


def _kind(kind: Any, stable: Any) -> Any:
    """Returns the one name of a kind of sort, which is None for the default."""
    if kind is not None and stable is not None:
        raise ValueError("`kind` and `stable` parameters can't be provided at the same time.")
    if stable or kind in ("stable", "mergesort"):
        return "stable"
    if kind not in (None, "quicksort", "heapsort"):
        refuse("the kind of a sort must be 'quicksort', 'mergesort', 'heapsort' or 'stable'")
    return None if kind == "quicksort" else kind


def writable_copy(a: Any, axis: Any) -> Any:
    """Copies an array, flat if `axis` is None. The copy has one type, even if the array's depends on the path taken."""
    result = np.asarray(a).flatten() if axis is None else np.array(a)
    return result.astype(result.dtype, copy=False)


def _merged(rows: Any) -> Any:
    """Returns the sorted rows and their order, on a GPU."""
    if rows.dtype.kind == "c":
        refuse("a GPU cannot sort complex numbers", "Sort by .real, by .imag or by abs(...).")
    return merged_in_parallel(rows, is_before, rows.shape[-1])


def sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    """Stands in for `a.sort()`. Only floats can show whether it is stable, by the signs of their zeros."""
    rows = np.moveaxis(a, axis, -1)
    own = _kind(kind, stable)
    is_stable = own == "stable" and rows.dtype.kind not in ("b", "i", "u")
    if is_for_gpu() and (is_stable or not _is_short(rows.shape[-1], rows.dtype)):
        rows[...] = _merged(rows)[0]
        return
    for at in np.ndindex(rows.shape[:-1]):
        row = rows[at]
        if not is_stable and suits_network(row):
            for place, key in enumerate(sorted_items(row)):
                row[place] = key
        elif not is_stable and _suits_halves(row) and len(row) >= _LONG:
            half = len(row) // 2
            call_out("partition", half, updates=row)
            for n in range(2):  # The middle element of an odd number is in its place.
                call_out("sort", updates=row[n * (len(row) - half) :][:half])
        else:
            call_out("sort", updates=row, kind=own if is_stable else None)


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Stands in for `np.sort`."""
    result = writable_copy(a, axis)
    sort_in_place(result, axis or 0, kind, stable=stable)
    return result


def _rows(a: Any, axis: Any) -> Any:
    return np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)


def _positions(a: Any, axis: Any) -> Any:
    return np.empty(np.size(a) if axis is None else np.shape(a), np.int64)


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Stands in for `np.argsort`."""
    rows, result = _rows(a, axis), _positions(a, axis)
    order = _rows(result, axis)
    if is_for_gpu():
        order[...] = _merged(rows)[1]
    else:
        for at in np.ndindex(rows.shape[:-1]):
            call_out("argsort", rows[at], writes=(order[at],), kind=_kind(kind, stable))
    return result


def partition_in_place(a: Any, kth: Any, axis: Any = -1) -> None:
    """Stands in for `a.partition(kth)`."""
    if is_for_gpu():
        sort_in_place(a, axis)
    else:
        call_out("partition", kth, updates=np.moveaxis(a, axis, -1))


def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    """Stands in for `np.partition`."""
    result = writable_copy(a, axis)
    partition_in_place(result, kth, axis or 0)
    return result


def argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    """Stands in for `np.argpartition`."""
    if is_for_gpu():
        return argsort(a, axis)
    result = _positions(a, axis)
    call_out("argpartition", _rows(a, axis), kth, writes=(_rows(result, axis),))
    return result


def lexsort(keys: Any, axis: Any = -1) -> Any:
    """Stands in for `np.lexsort`."""
    result = np.empty(np.shape(keys[0]), np.int64)
    call_out("lexsort", *keys, writes=(result,), axis=axis)
    return result


def sorted_list(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    """Stands in for `sorted`. Where Python puts a NaN depends on its algorithm, so that is an error."""
    given = list(items)
    return [given[place] for place in _order_of(given if key is None else [key(item) for item in given], reverse)]


def _order_of(items: Any, reverse: Any) -> Any:
    """Returns the positions of some numbers or tuples in the order in which `sorted` puts them."""
    if tuple_length(items):
        if tuple_length(items) == 1:
            return _order_of([item[0] for item in items], reverse)
        by_rest = _order_of([item[1:] for item in items], reverse)
        return by_rest[_order_of([items[place][0] for place in by_rest], reverse)]
    keys = np.array(items)
    if keys.ndim != 1:
        refuse("sorted compares only numbers and tuples in a kernel", "Use np.lexsort.")
    if np.any(keys != keys):
        raise ValueError("in a kernel, sorted takes no NaN. Use np.sort, which puts it last.")
    return len(keys) - 1 - argsort(keys[::-1], stable=True)[::-1] if reverse else argsort(keys, stable=True)


INLINED_FUNCTIONS.update(
    {getattr(np, ours.__name__): ours for ours in (sort, argsort, partition, argpartition, lexsort)}
)
INLINED_FUNCTIONS[sorted] = sorted_list
INLINED_METHODS.update(sort=sort_in_place, argsort=argsort, partition=partition_in_place, argpartition=argpartition)
