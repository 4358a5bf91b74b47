"""Lists that are arguments. A kernel reads them in the arrays that `runtime/list_arguments.py` copies them into."""

from dataclasses import dataclass, replace
from typing import NoReturn

from tilewright.arrays.shapes import raveled
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.growing import StoredList, inside
from tilewright.frontend.python.measuring import measure
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, like, positions
from tilewright.ir.index import ZERO, Index, data_index
from tilewright.runtime.list_arguments import Arrays, Lists, Numbers, PackedList, Tuples
from tilewright.runtime.tuples import is_named


def unpacked(builder: Builder, name: str, value: Value) -> Value:
    """Replaces the packed lists in an argument by lists."""
    if isinstance(value, PackedList):
        return _GivenList(_GivenColumn(builder, name, value), ZERO, _length(value))
    is_tuple = type(value) is tuple or is_named(value)
    return like(value, (unpacked(builder, name, item) for item in value)) if is_tuple else value


def _length(packed: PackedList) -> Index:
    if isinstance(packed, Tuples):
        return _length(packed.columns[0])
    length: Index = packed.numbers.shape[0] if isinstance(packed, Numbers) else packed.starts.shape[0] - 1
    return length


@dataclass(frozen=True)
class _GivenColumn:
    builder: Builder
    name: str
    packed: PackedList

    @property
    def refusal(self) -> Refusal:
        advice = f"Change a copy and return that, or pass {self.name} as an array or a tuple of arrays."
        return Refusal(f"the argument {self.name} is a list, which a kernel cannot change", advice)

    def _integer(self, vector: View, place: Index) -> Index:
        return data_index(self.builder.keep("place", vector.element([inside(self.builder, place, vector.size)])))

    def read(self, place: Index) -> Value:
        builder = self.builder
        match self.packed:
            case Numbers(numbers, module):
                return Scalar(numbers.element([inside(builder, place, numbers.size)]), module == "builtins")
            case Tuples(columns):
                return like(columns, (replace(self, packed=each).read(place) for each in columns))
            case Arrays(pool, starts, extents):
                shape = [measure(builder, self._integer(each, place)) for each in extents]
                at = self._integer(starts, place) + raveled(positions(len(shape)), tuple(shape))
                builder.seal([pool.buffer], self.refusal)
                return replace(pool.mapped(shape, [inside(builder, at, pool.size)]), label=f"an item of {self.name}")
            case Lists(items, starts):
                start, stop = (self._integer(starts, place + n) for n in range(2))
                return _GivenList(replace(self, packed=items), start, stop - start)

    def write(self, place: Index, value: Value) -> NoReturn:
        raise self.refusal


class _GivenList(StoredList):
    """Holds a run of a column's items."""

    def __init__(self, column: _GivenColumn, start: Index, size: Index) -> None:
        is_empty = isinstance(column.packed, Numbers) and not column.packed.module
        super().__init__(column.builder, column, column.name, None if is_empty else column)
        self._start, self._size, self._refusal = start, size, column.refusal

    @property
    def size(self) -> Index:
        return self._size

    def place(self, position: Index) -> Index:
        return self._start + position

    def set_size(self, size: Index) -> NoReturn:
        raise self._refusal

    def write(self, place: Index, value: Value) -> NoReturn:
        raise self._refusal
