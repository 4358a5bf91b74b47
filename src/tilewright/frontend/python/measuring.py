"""Turns integers that depend on data into sizes, which later statements use like any other symbol."""

from tilewright.frontend.python.builder import Builder, OpenBody
from tilewright.ir.bounds import simplify, symbolic_bound
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Within, at_least
from tilewright.ir.index import ZERO, Index, data_index, evaluate, greatest, has_data, index, least
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import Measure

_MAX_ROOM = 1 << 24
"""An extent that only its type limits gets room for the worst case up to this."""
_HINT = 1 << 18
_HINT_IN_LOOP = 256
"""What a size without a limit is expected to be. A parallel loop that turns out to be short starts no threads."""


def room_for(builder: Builder, extent: Index) -> Index | None:
    """Returns a limit on an extent in terms of the sizes, if there is a reasonable one."""
    known = {*builder.measured, *(size.name for size in builder.sizes)}
    sizes = {name: bounds for name, bounds in builder.ranges.items() if name in known}
    loops = {name: bounds for name, bounds in builder.ranges.items() if name not in known}
    most = symbolic_bound(extent, loops, sizes, True)
    if most is None or has_data(most) or (most != extent and most.offset > _MAX_ROOM and has_data(extent)):
        return None
    return extent if most == extent else simplify(greatest(most, 0), sizes)


def hint_for(builder: Builder, extent: Index | None = None) -> int:
    """Guesses a size, given an extent that it does not exceed."""
    if extent is None or (limit := room_for(builder, extent)) is None:
        return _HINT_IN_LOOP if builder.trip_counts else _HINT
    hints = {**{size.name: size.hint for size in builder.sizes}, **builder.measured}
    return min(max(evaluate(limit, hints), 0), MAX_SIZE)


def new_size(builder: Builder, stem: str, hint: int, scope: OpenBody | None = None) -> Index:
    """Declares a size, which has no value until `resize` gives it one."""
    name = builder.allocate(stem, INT64, scope=scope).name
    builder.measured[name] = hint
    return index(name)


def resize(builder: Builder, size: Index, value: Index) -> None:
    """Gives a size a value that is not negative. The arrays that have it in their shapes change with it."""
    builder.emit(Measure(str(size.name), value, hint=builder.measured[str(size.name)]))


def measure(builder: Builder, extent: Index, stem: str = "size") -> Index:
    """Returns a new size with the value that an extent has here. That must not be negative."""
    limit = room_for(builder, extent)
    size = new_size(builder, stem, hint_for(builder, extent))
    if has_data(extent) or not builder.proves(at_least(extent, 0)):
        extent = data_index(Within(extent, ZERO, index(MAX_SIZE), builder.failure("memory", "this array is too large")))
        if limit is not None:
            extent = least(extent, limit)
            builder.limits.append(at_least(limit, size))
    resize(builder, size, extent)
    return size
