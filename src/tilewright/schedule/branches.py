"""Defines `open_branch`, which takes a branch on data out of its block."""

from tilewright.ir.expr import can_fail
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds, own_iterators
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, If, Loop, Stmt, Store, jumps_out, map_bodies
from tilewright.ir.substitute import bound_conditions
from tilewright.schedule.edits import bind_all_to_loops, bind_to_loops
from tilewright.schedule.handles import refusal
from tilewright.schedule.steps import ScheduleState, primitive


def open_branch(program: Program, block: str) -> tuple[Program, None]:
    """Replaces a block that is just a branch by that branch, so that the nests in its sides lie in no block.

    Any other statement there becomes a block. An accelerator's control core decides such a branch between two tasks.

    Before:
        if X[0] > 0:
            Z[0] = 1
            for i in range(8):
                Y[i] = 0

    After s.open_branch("if_block"):
        if X[0] > 0.0:
            with tw.block("Z"):
                tw.writes(Z[0])
                Z[0] = 1.0
            for i in range(8):
                ...Y[i] = 0.0
    """
    action = f"open the branch in block {block}"
    site = bind_to_loops(program, block)
    node = site.node
    branch, *others = node.body
    if others or not isinstance(branch, If) or can_fail(branch.condition) or jumps_out(branch):
        raise refusal(
            action, site, "It must be just a branch, without a run-time check in its test or jumps out of it."
        )
    if node.init or node.temporaries or bound_conditions(node) or len(site.path) > len(site.scope):
        raise refusal(action, site, "It must lie in no other block, and have no init, temporaries or conditions.")
    names = Names(program)

    def in_block(inner: Stmt) -> Stmt:
        if isinstance(inner, Block) or (isinstance(inner, Loop) and not has_data_bounds(inner) and _has_blocks(inner)):
            bound: Stmt = bind_all_to_loops(inner, site.axes)
            return bound
        stem = inner.buffer.name if isinstance(inner, Store) else f"{type(inner).__name__.lower()}_block"
        return Block(names.block(stem), own_iterators(site.axes), (inner,), origin=inner.origin)

    return site.replaced(map_bodies(branch, lambda side: tuple(map(in_block, side)))), None


def _has_blocks(loop: Loop) -> bool:
    """Says whether a nest holds only loops and blocks."""
    return all(isinstance(node, Block) or (isinstance(node, Loop) and _has_blocks(node)) for node in loop.body)


class BranchSteps(ScheduleState):
    """The methods of `Schedule` that change the blocks around branches."""

    open_branch = primitive(open_branch)
