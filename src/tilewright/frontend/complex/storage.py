"""Decides where the two parts of each complex buffer are stored."""

from collections.abc import Sequence

from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import Operand
from tilewright.ir.dtypes import is_complex, part_type
from tilewright.ir.expr import Load
from tilewright.ir.index import Index
from tilewright.ir.interleaved import interleaved
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Store, read_by


def aliased_elements(program: Program) -> list[Load]:
    """Lists the accesses that take a part of a complex buffer's element as a real number."""
    targets = (store.target for store in find(Store, program))
    return [each for each in (*find(Load, *program.body), *targets) if each.buffer.is_complex]


class PartStorage:
    """Maps the elements of complex buffers, and of aliases in another type, to those of real buffers.

    An argument is interleaved, as in NumPy. A temporary becomes two buffers, whose vectors need no permutes, unless an
    alias gets at its parts by a computed index, a call takes it, or it holds sums, whose parts should share a pass.
    """

    def __init__(self, program: Program, names: Names) -> None:
        self._declared = program.buffers
        together = {each.buffer.name for each in aliased_elements(program) if each.indices[-1].terms}
        together.update(store.buffer.name for store in find(Store, program) if store.is_array_sum and store.indices)
        together.update(buffer.name for buffer in program.arguments)
        together.update(read_by(*(each for each in find(Operand, program) if is_complex(each.element.dtype))))
        self._planes = {
            name: [Buffer(names.value(f"{name}_{part}"), part_type(own.dtype), own.shape) for part in ("real", "imag")]
            for name, own in program.buffers.items()
            if is_complex(own.dtype) and name not in together
        }

    def buffers(self, declared: Sequence[Buffer]) -> tuple[Buffer, ...]:
        """Returns the real buffers to declare in place of some."""
        return tuple(new for old in declared for new in self._planes.get(old.name) or [interleaved(old)])

    def part(self, name: str, at: Sequence[Index], part: Index) -> Load:
        """Returns the real (0) or the imaginary (1) part of an element."""
        if name in self._planes:
            assert not part.terms
            return Load(self._planes[name][part.offset], tuple(at))
        if is_complex(self._declared[name].dtype):
            return Load(interleaved(self._declared[name]), (*at, part))
        return Load(self._declared[name], (*at[:-1], at[-1] * 2 + part))
