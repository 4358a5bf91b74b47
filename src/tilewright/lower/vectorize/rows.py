"""Stages the rows that the lanes of a vector loop walk along, so that they load vectors and not single elements.

Each lane copies a strip of its row to an array of its own. Such arrays are stored with the lanes side by side, so the
copy is a transposition, which runs on squares in registers. A short row that is read many times is copied whole.

    for t in range(n):                    for strip in range(0, n, 32):
        s = f(s, X[lane, t])                  X_strip[:] = X[lane, strip : strip + 32]
        Y[lane, t] = s                        for t in range(32):
                                                  s = f(s, X_strip[t])
                                                  Y_strip[t] = s
                                              Y[lane, strip : strip + 32] = Y_strip[:]
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.ir.bounds import Ranges, interval, ranges_of
from tilewright.ir.buffer import LOCAL, Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, Index, ceil_div, greatest, has_data, index, least
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import N, Node, find
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Stmt, Store, header, jumps_out, map_bodies, written_by
from tilewright.lower.recurrences import certain_loads
from tilewright.lower.storage import offset_of
from tilewright.lower.vectorize.lockstep import ENDLESS
from tilewright.lower.vectorize.obstacles import MAX_LANE_ARRAY

_STRIP = 32
"""The iterations in a strip. The strips of a few arrays then share the first-level cache."""
_SHORTEST = 8
"""A shorter loop reads its elements where they are."""
_MAX_SPREAD = 8
"""Accesses that lie at most so many elements apart share a strip."""


@dataclass(frozen=True)
class _Row:
    """Stands for the consecutive elements along one axis of an array, of which each lane has its own."""

    buffer: Buffer
    axis: int
    indices: tuple[Index, ...]
    """Those of its first element."""

    def at(self, column: Index) -> Load:
        return Load(self.buffer, (*self.indices[: self.axis], column, *self.indices[self.axis + 1 :]))

    @property
    def length(self) -> Index:
        return self.buffer.shape[self.axis]


def with_staged_rows(loop: Loop, ranges: Ranges, names: Names, private: Collection[str]) -> Body:
    """Returns the body of a vector loop with its rows staged. `private` names its temporaries."""
    return _Staging(loop, names, private).body(loop.body, {**ranges, **ranges_of(loop.axes)})


class _Staging:
    """Stages the rows of one vector loop."""

    def __init__(self, loop: Loop, names: Names, private: Collection[str]) -> None:
        self.lane = loop.name
        self.names = names
        self.private = private

    def body(self, body: Body, ranges: Ranges) -> Body:
        return tuple(self._statement(node, ranges) for node in body)

    def _statement(self, node: Stmt, ranges: Ranges) -> Stmt:
        if not isinstance(node, Loop):
            return map_bodies(node, lambda body: self.body(body, ranges))
        rows = self._rows(node, ranges)
        if reused := [row for row, elements in rows.items() if _is_reused(row, elements, node)]:
            copy = self._new_array(reused[0], reused[0].length)
            moved = {element: Load(copy, (element.indices[reused[0].axis],)) for element in rows[reused[0]]}
            steps = (
                self._copy(reused[0], copy, ZERO, ZERO, reused[0].length),
                self._statement(_moved(node, moved), ranges),
            )
            return Block(self.names.block(copy.name), (), steps, temporaries=(copy,))
        inside = ranges if has_data_bounds(node) else {**ranges, **ranges_of(node.axes)}
        node = replace(node, body=self.body(node.body, inside))
        (axis,) = node.axes
        is_long = axis.stop != ENDLESS and interval(axis.extent, ranges)[1] >= _SHORTEST
        return self._in_strips(node, self._rows(node, ranges)) if is_long and not has_data_bounds(node) else node

    def _rows(self, loop: Loop, ranges: Ranges) -> dict[_Row, list[Load]]:
        """Groups a loop's accesses by their row, if that stays the same throughout and is sure to exist."""
        rows: dict[_Row, list[Load]] = {}
        for element in _elements(loop):
            strides = element.buffer.strides or ()
            if element.buffer.name in self.private or ONE not in strides or any(map(has_data, element.indices)):
                continue
            axis = len(strides) - 1 - strides[::-1].index(ONE)
            row = _Row(element.buffer, axis, element.indices)
            row = replace(row, indices=row.at(ZERO).indices)
            others = (pair for n, pair in enumerate(zip(row.indices, row.buffer.shape, strict=True)) if n != axis)
            exists = all(interval(n, ranges)[0] >= 0 and interval(size - n, ranges)[0] > 0 for n, size in others)
            steps = [value.coefficient(self.lane) for value in row.indices]
            is_own = None not in steps and any(steps) and self.lane not in element.indices[axis].variables
            if exists and is_own and offset_of(row.at(ZERO)).variables <= ranges.keys():
                rows.setdefault(row, []).append(element)
        return rows

    def _in_strips(self, loop: Loop, rows: dict[_Row, list[Load]]) -> Stmt:
        (axis,) = loop.axes
        strips = Axis(self.names.value(f"{axis.name}_strip"), ZERO, ceil_div(axis.extent, _STRIP))
        start = axis.start + index(strips.name) * _STRIP
        strip = Axis(axis.name, start, least(start + _STRIP, axis.stop))
        moved: dict[Load, Load] = {}
        loads: list[Stmt] = []
        stores: list[Stmt] = []
        for row, elements in rows.items():
            written = {store.target for store in find(Store, loop) if store.buffer == row.buffer}
            for group in _neighbours(row, elements, loop):
                if written and not _may_write_back(loop, group, written):
                    continue
                spans = [_span(element.indices[row.axis], strip) for element in group]
                low, high = spans[0][0], spans[-1][1]
                length = _STRIP + spans[-1][0] - low
                is_forward = group[0].indices[row.axis].coefficient(axis.name) == 1
                copy, corner = self._new_array(row, length), low if is_forward else high - length
                moved |= {each: Load(copy, (each.indices[row.axis] - corner,)) for each in group}
                for element in written:
                    first, stop = spans[group.index(element)]
                    stores.append(self._copy(row, copy, corner, first, stop, is_back=True))
                    # A recurrence needs only the elements before the strip, since it writes the others first.
                    is_ahead = element is group[-1 if is_forward else 0]
                    if is_ahead and element in _stored(loop.body) and element not in find(Load, loop):
                        low, high = (low, first) if is_forward else (stop, high)
                if low != high:
                    loads.append(self._copy(row, copy, corner, greatest(low, 0), least(high, row.length)))
        if not moved:
            return loop
        copies = tuple(dict.fromkeys(element.buffer for element in moved.values()))
        return Loop((strips,), (*loads, replace(_moved(loop, moved), axes=(strip,)), *stores), temporaries=copies)

    def _new_array(self, row: _Row, length: Index) -> Buffer:
        return Buffer(self.names.value(f"{row.buffer.name}_row"), row.buffer.dtype, (length,), LOCAL, strides=(ONE,))

    def _copy(self, row: _Row, copy: Buffer, corner: Index, start: Index, stop: Index, is_back: bool = False) -> Loop:
        """Returns the loop that copies some columns of a row, of which `corner` is the first that `copy` holds."""
        name = self.names.value("column")
        source, target = row.at(index(name)), Load(copy, (index(name) - corner,))
        if is_back:
            source, target = target, source
        return Loop((Axis(name, start, stop),), (Store(target.buffer, target.indices, source),))


def _elements(root: Node) -> list[Load]:
    return list(dict.fromkeys((*find(Load, root), *(store.target for store in find(Store, root)))))


def _is_reused(row: _Row, elements: Sequence[Load], loop: Loop) -> bool:
    """Tells whether a loop reads a short row again in each of its iterations."""
    is_short = (row.length.constant or 0) <= MAX_LANE_ARRAY and row.buffer.name not in written_by(loop)
    inner = {axis.name for axis in find(Axis, *loop.body)}
    return is_short and any(element.indices[row.axis].variables & inner for element in elements)


def _neighbours(row: _Row, elements: Sequence[Load], loop: Loop) -> Iterator[list[Load]]:
    """Groups the elements that move along a row with a loop, and lie close together. Each group is in order."""
    inner = {axis.name for axis in find(Axis, *loop.body)}
    groups: dict[object, list[Load]] = {}
    for element in sorted(elements, key=lambda element: element.indices[row.axis].offset):
        column = element.indices[row.axis]
        if column.coefficient(loop.name) in (1, -1) and column.variables.isdisjoint(inner):
            group = groups.setdefault(column.terms, [])
            if group and column.offset - group[0].indices[row.axis].offset > _MAX_SPREAD:
                yield group[:]
                group.clear()
            group.append(element)
    yield from groups.values()


def _span(column: Index, axis: Axis) -> tuple[Index, Index]:
    """Returns the first column that a loop visits, and the one after the last."""
    rest = column - column.part([axis.name])
    if column.coefficient(axis.name) == 1:
        return rest + axis.start, rest + axis.stop
    return rest + 1 - axis.stop, rest + 1 - axis.start


def _may_write_back(loop: Loop, group: Sequence[Load], written: set[Load]) -> bool:
    """Tells whether a group is all that a loop uses of an array, and each iteration owns the element that it writes."""
    is_all = all(element in group for element in _elements(loop) if element.buffer == group[0].buffer)
    heads = (header(node) for node in loop.body if isinstance(node, Store | If))
    certain = _stored(loop.body).union(*map(certain_loads, heads))
    return is_all and len(written) == 1 and written <= certain and not any(map(jumps_out, loop.body))


def _stored(body: Body) -> set[Load]:
    """Returns the elements that some statements without jumps write on every path."""
    branches = (_stored(node.then) & _stored(node.otherwise) for node in body if isinstance(node, If))
    return {node.target for node in body if isinstance(node, Store)}.union(*branches)


def _moved(root: N, places: dict[Load, Load]) -> N:
    """Sends the loads and the stores of some elements to other places."""

    def visit(node: Any) -> Any:
        if isinstance(node, Load) and node in places:
            return places[node]
        if isinstance(node, Store) and (place := places.get(node.target)):
            return replace(node, buffer=place.buffer, indices=place.indices, value=visit(node.value))
        return node.map(visit)

    return visit(root)  # type: ignore[no-any-return]
