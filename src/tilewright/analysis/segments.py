"""Finds the arrays of which each iteration of a loop uses one segment, as a row of a sparse matrix does.

A segment is `A[P[n] : P[n + 1]]`. Different ones share no element if the table `P` is sorted, which a kernel can test.
"""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

from tilewright.analysis.proofs import holds
from tilewright.ir.accesses import Access, Context, accesses_of, by_buffer, contexts_of
from tilewright.ir.bounds import fits_type, interval
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import INT64, is_integer
from tilewright.ir.expr import Cast, Exact, Load, Op, Select, Within, at_least, conjunction, in_range, is_affine
from tilewright.ir.index import Compound, Expr, Index, data_index, has_data, index
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import find
from tilewright.ir.stmt import Loop, Store, written_by


@dataclass(frozen=True)
class Segment:
    """Says in which segment an access lies."""

    table: Buffer
    number: Index
    axis: int
    """The axis of the array that the table divides."""
    access: Access

    @property
    def as_element(self) -> Access:
        """The access as if the whole segment were one element."""
        indices = self.access.indices
        return replace(self.access, indices=(*indices[: self.axis], self.number, *indices[self.axis + 1 :]))


def written_segments(loop: Loop, context: Context) -> dict[str, list[Segment]]:
    """Lists the accesses to each array that a loop writes, and only ever uses by the segments of one table."""
    if not any(map(has_data_bounds, find(Loop, *loop.body))):
        return {}
    variables = _set_once(loop, context)
    written = written_by(loop)
    found = {}
    for name, group in by_buffer(
        access for access in accesses_of(loop, context) if access.buffer.name in written
    ).items():
        segments = [segment for access in group if (segment := _segment(access, variables))]
        divisions = {(segment.table, segment.axis) for segment in segments}
        if len(segments) == len(group) and len(divisions) == 1 and segments[0].table.name not in written:
            found[name] = segments
    return found


def _set_once(loop: Loop, context: Context) -> dict[Expr, Expr]:
    """Returns the values of the variables that are set just once after each declaration."""
    counts = Counter(store.buffer.name for store in find(Store, loop))
    return {
        node.target: where.resolve(node.value)
        for node, where in contexts_of(loop, context)
        if isinstance(node, Store) and not node.indices and counts[node.buffer.name] == 1
        if where.private_depth(node.buffer.name) == len(where.axes)
    }


def _segment(access: Access, variables: Mapping[Expr, Expr]) -> Segment | None:
    """Proves that an index lies between two neighbouring entries of a table, neither of which is negative."""
    for position, value in enumerate(access.indices):
        entries = _Entries(variables, access.context)
        place = entries.affine(_unchecked(value))
        axes = [axis for axis in access.context.axes if place is not None and axis.name in place.variables]
        bounds = [(index(axis.name), entries.affine(axis.start), entries.affine(axis.stop)) for axis in axes]
        if place is None or len(entries.names) != 2:
            continue
        (first, start), (second, stop) = sorted(entries.names.items(), key=lambda entry: entry[0].indices[0].offset)
        given = [at_least(start, 0), at_least(stop, 0)]
        given += (
            c for at, low, high in bounds if low is not None and high is not None for c in in_range(at, low, high)
        )
        is_next = second == Load(first.buffer, (first.indices[0] + 1,))
        if is_next and all(map(is_affine, given)) and holds(conjunction(in_range(place, start, stop)), {}, given):
            return Segment(first.buffer, first.indices[0], position, access)
    return None


class _Entries:
    """Gives names to the entries of tables that some indices read, and takes these not to be negative."""

    def __init__(self, variables: Mapping[Expr, Expr], context: Context) -> None:
        self.variables = dict(variables)
        self.context = context
        self.names: dict[Load, Index] = {}

    def affine(self, value: Expr) -> Index | None:
        """Returns an integer in terms of loop variables and entries, or None if it depends on other data."""
        match value:
            case Index():
                changed = value.map(lambda part: self.affine(part) or part)
                return None if has_data(changed) else changed
            case Load(table, [at]) if is_integer(table.dtype) and fits_type(value, INT64):
                number = _unchecked(at)
                if is_affine(number) and interval(number, self.context.ranges)[0] >= 0:
                    return self.names.setdefault(Load(table, (number,)), index(f"entry{len(self.names)}'"))
            case Load() if value in self.variables:
                return self._without(value).affine(self.variables[value])
            case Cast(dtype, inner) if dtype == INT64 and is_integer(inner.dtype):
                return self.affine(inner)
            case Op("add" | "sub" as name, operands) | Exact("add" | "sub" as name, operands):
                first, second = map(self.affine, operands)
                if value.dtype == INT64 and first is not None and second is not None:
                    return first + second if name == "add" else first - second
            case Select(Op("lt", (tested, Index((), 0))), _, otherwise) if self.affine(tested) in self.names.values():
                return self.affine(otherwise)
        return None

    def _without(self, variable: Load) -> Self:
        inner = copy(self)
        inner.variables = {other: value for other, value in self.variables.items() if other != variable}
        return inner


def _unchecked(value: Index) -> Index:
    """Takes the check off an index. That changes nothing if the index is not negative."""
    match value:
        case Index([(Compound("data", [Op("wrap", (Within(inner), _))]), 1)], 0):
            return data_index(inner)
    return value
