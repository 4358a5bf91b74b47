"""The lowering passes, in order: from a scheduled block program to flat loops over physical storage."""

from tilewright.ir.inits import separate_inits
from tilewright.ir.program import Program
from tilewright.ir.substitute import Names
from tilewright.lower.flatten import flatten
from tilewright.lower.storage import physical, plan_storage
from tilewright.lower.tighten import tighten
from tilewright.lower.unroll import unroll


def lower(program: Program) -> Program:
    """Afterwards no block has iterators, and every buffer has strides and no layout."""
    program = separate_inits(program, Names(program), keep_intrinsics=True)
    storage = plan_storage(program)
    program = flatten(program)
    program = physical(program, storage)
    program = tighten(program)
    return unroll(program)
