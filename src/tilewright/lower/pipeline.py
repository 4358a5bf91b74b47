"""Lists the lowering passes in order: from a scheduled block program to flat loops and vectors."""

from tilewright.ir.inits import separate_inits
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Loop
from tilewright.lower.compensation import compensate_sums
from tilewright.lower.flatten import flatten, without_missing_intrinsics
from tilewright.lower.gpu.barriers import synchronized
from tilewright.lower.gpu.launches import check_launches, map_kernels_in_context, with_kernels
from tilewright.lower.gpu.reductions import with_shuffles
from tilewright.lower.gpu.registers import with_registers
from tilewright.lower.multiply_add import mark_fused_products
from tilewright.lower.partial_tiles import separate_partial_tiles
from tilewright.lower.storage import physical, plan_storage
from tilewright.lower.sum_forms import expose_sums, forward_sums
from tilewright.lower.tighten import tighten
from tilewright.lower.unroll import unroll
from tilewright.lower.vectorize.loops import vectorize
from tilewright.lower.vectorize.obstacles import loop_obstacle
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu


def lower(program: Program, target: Target) -> Program:
    """Lowers a program for a CPU or a GPU. Afterwards no block has iterators, and every buffer has strides.

    For a GPU, each outermost bound loop is then a kernel, and all else is control flow for the host.
    """
    return vectorize(_scalar_loops(program, target), target)


def _scalar_loops(program: Program, target: Target) -> Program:
    program = without_missing_intrinsics(program, target)
    program = separate_inits(program, Names(program), keep_intrinsics=True)
    if isinstance(target, Gpu):
        program = with_kernels(program)
        check_launches(program)
        program = with_shuffles(program)
        program = map_kernels_in_context(program, with_registers)
        program = map_kernels_in_context(program, synchronized)
    storage = plan_storage(program)
    program = flatten(program)
    program = expose_sums(program)
    program = mark_fused_products(program)
    program = physical(program, storage)
    program = tighten(program)
    program = forward_sums(program)
    program = compensate_sums(program, target)
    program = separate_partial_tiles(program, target)
    return unroll(program)


def scalar_loop_notes(program: Program, target: Target) -> list[str]:
    """Says, for the report, why each loop that a schedule has vectorized stays scalar."""
    if isinstance(target, Accelerator) or not any(loop.kind == "vector" for loop in find(Loop, program)):
        return []
    loops = (loop for loop in find(Loop, _scalar_loops(program, target)) if loop.kind == "vector")
    reasons = {loop.name: reason for loop in loops if (reason := loop_obstacle(loop, target))}
    return [f"Loop {name} stays scalar, since {reason}." for name, reason in reasons.items()]
