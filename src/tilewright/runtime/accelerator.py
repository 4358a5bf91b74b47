"""Gives the kernels of an accelerator, which are started from Python, the methods of a native library."""

from collections.abc import Mapping, Sequence

from tilewright.ir.arguments import Array
from tilewright.ir.evaluator import value_at
from tilewright.ir.program import Program
from tilewright.lower.accelerator.packing import Tilings
from tilewright.targets.accelerator import Accelerator


class AcceleratorKernel:
    """Runs a lowered program on an accelerator or its simulator. A subclass says how to compute."""

    def __init__(self, program: Program, target: Accelerator, tilings: Tilings) -> None:
        self.program = program
        self.target = target
        self.tilings = tilings
        self.frozen: Sequence[Array | None] = ()
        """For each argument, its array in the chip's layout if it is frozen."""

    def compute(self, arrays: Mapping[str, Array]) -> None:
        """Updates the arrays that the program writes."""
        raise NotImplementedError

    def pack(self, frozen: Sequence[Array | None], sizes: Sequence[int]) -> None:
        """Packs the frozen arrays, and keeps them for all later runs."""
        pairs = zip((self.tilings.get(buffer.name) for buffer in self.program.arguments), frozen, strict=True)
        self.frozen = [array if tiling is None or array is None else tiling.pack(array) for tiling, array in pairs]

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        """Returns the room that the temporaries take in the main memory."""
        memory = self.target.memories[0]
        return sum(memory.room([n.offset for n in b.shape], b.dtype.itemsize) for b in self.program.temporaries)

    def run(self, arrays: Sequence[Array], sizes: Sequence[int]) -> None:
        """Checks the program's requirements, and runs it on an array for each of its arguments."""
        for requirement in self.program.requirements:
            if not value_at(requirement.condition, {}):
                raise requirement.failure.exception()
        given = zip(self.program.arguments, arrays, self.frozen, strict=True)
        self.compute({buffer.name: array if own is None else own for buffer, array, own in given})
