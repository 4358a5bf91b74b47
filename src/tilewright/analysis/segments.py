"""Finds the arrays of which each iteration of a loop uses one segment, as a row of a sparse matrix does.

A segment is `A[P[n] : P[n + 1]]`. Different ones share no element if the table `P` is sorted, which a kernel can test.
"""

from collections import Counter
from dataclasses import dataclass, replace

from tilewright.ir.accesses import Access, Context, accesses_of, by_buffer, contexts_of
from tilewright.ir.bounds import interval
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Cast, Load, Op, Within, is_affine
from tilewright.ir.index import Compound, Expr, Index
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


def _segment(access: Access, variables: dict[Expr, Expr]) -> Segment | None:
    axes = {axis.name: axis for axis in access.context.axes}
    for position, value in enumerate(access.indices):
        counter = _plain(value, {})
        if not isinstance(counter, Index) or not (axis := axes.get(counter.name or "")):
            continue
        match _plain(axis.start, variables), _plain(axis.stop, variables):
            case Load(table, [first]), Load(other, [second]) if table == other:
                number, following = _plain(first, {}), _plain(second, {})
                if not isinstance(number, Index) or not is_affine(number) or following != number + 1:
                    continue
                if interval(number, access.context.ranges)[0] >= 0:
                    return Segment(table, number, position, access)
    return None


def _plain(value: Expr, variables: dict[Expr, Expr]) -> Expr:
    """Looks through variables, conversions and checks, none of which changes an integer that is not negative."""
    match value:
        case Index([(Compound("data", [inner]), 1)], 0) | Op("wrap", (Within(inner), _)):
            return _plain(inner, variables)
        case Cast(dtype, inner) if dtype == INT64 and inner.dtype.kind in "iu" and inner.dtype.itemsize < 8:
            return _plain(inner, variables)
    if value in variables:
        return _plain(variables[value], {name: each for name, each in variables.items() if name != value})
    return value
