"""The lowering passes for a GPU, in order."""

from tilewright.ir.accesses import contexts, program_context
from tilewright.ir.inits import separate_inits
from tilewright.ir.program import Program
from tilewright.ir.substitute import Names
from tilewright.lower.gpu.barriers import synchronized
from tilewright.lower.gpu.launches import check_launches, is_kernel, map_kernels, with_kernels
from tilewright.lower.gpu.reductions import with_shuffles
from tilewright.lower.gpu.registers import with_registers
from tilewright.lower.gpu.vectors import with_vectors
from tilewright.lower.pipeline import lower


def lower_for_gpu(program: Program) -> Program:
    """Afterwards each outermost bound loop is a kernel, and all else is control flow for the host."""
    program = with_kernels(separate_inits(program, Names(program), keep_intrinsics=True))
    check_launches(program)
    program = with_shuffles(program)
    for step in with_registers, synchronized:
        found = contexts(program.body, program_context(program))
        places = {id(node): context for node, context in found if is_kernel(node)}
        program = map_kernels(program, lambda kernel: step(kernel, places[id(kernel)]))  # noqa: B023
    return with_vectors(lower(program))
