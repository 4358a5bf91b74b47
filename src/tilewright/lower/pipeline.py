"""The lowering passes, in order: from a scheduled block program to flat loops over physical storage."""

from tilewright.ir.inits import separate_inits
from tilewright.ir.program import Program
from tilewright.ir.substitute import Names
from tilewright.lower.compensation import VectorRun, compensate_sums
from tilewright.lower.flatten import flatten
from tilewright.lower.multiply_add import mark_fused_products
from tilewright.lower.storage import physical, plan_storage
from tilewright.lower.sum_forms import expose_sums, forward_sums
from tilewright.lower.tighten import tighten
from tilewright.lower.unroll import unroll


def lower(program: Program, vector_run: VectorRun = lambda _: None) -> Program:
    """Afterwards no block has iterators, and every buffer has strides and no layout."""
    program = separate_inits(program, Names(program), keep_intrinsics=True)
    storage = plan_storage(program)
    program = flatten(program)
    program = expose_sums(program)
    program = mark_fused_products(program)
    program = physical(program, storage)
    program = tighten(program)
    program = forward_sums(program)
    program = compensate_sums(program, vector_run)
    return unroll(program)
