"""Kernels for an accelerator, which are started from Python."""

from collections.abc import Mapping, Sequence

from tilewright.ir.calls import Array
from tilewright.ir.evaluator import value_at
from tilewright.ir.program import Program
from tilewright.targets.accelerator import Accelerator


class AcceleratorKernel:
    """It is called like a native library. `program` is lowered."""

    def __init__(self, program: Program, target: Accelerator) -> None:
        self.program, self.target = program, target
        self._frozen: Sequence[Array | None] = ()

    def compute(self, arrays: Mapping[str, Array]) -> None:
        """Updates the arrays that the program writes."""
        raise NotImplementedError

    def pack(self, frozen: Sequence[Array | None], sizes: Sequence[int]) -> None:
        self._frozen = frozen

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        memory = self.target.memories[0]
        return sum(memory.room([n.offset for n in b.shape], b.dtype.itemsize) for b in self.program.temporaries)

    def run(self, arrays: Sequence[Array], sizes: Sequence[int]) -> None:
        for requirement in self.program.requirements:
            if not value_at(requirement.condition, {}):
                raise requirement.failure.exception()
        given = zip(self.program.arguments, arrays, self._frozen, strict=True)
        self.compute({buffer.name: array if own is None else own for buffer, array, own in given})
