"""Frees the loops whose iterations depend on each other only through a variable such as `previous = X[i]`."""

from tilewright.analysis.bands import is_recurrence
from tilewright.auto import cost
from tilewright.auto.context import Declined, Planner
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop
from tilewright.schedule.delays import is_delay


def recompute_delayed_values(planner: Planner) -> None:
    """Computes cheap values of the previous iteration again, if no recurrence is then left in their loop."""
    for site in sites(planner.program, Loop):
        name = site.node.name
        if not _delays(planner, name):
            continue
        with planner.attempt():
            while delays := _delays(planner, name):
                planner.schedule.recompute_previous(delays[0])
            if is_recurrence(planner.loop(name).accesses, name, planner.program.strict):
                raise Declined("its iterations still depend on each other.")
            planner.note(f"Loop {name} computes values of the previous iteration again, instead of waiting for them.")


def _delays(planner: Planner, name: str) -> list[str]:
    """Lists the blocks that set a cheap value for the next iteration of a loop with other work."""
    loop, target = planner.loop(name).node, planner.target
    blocks = (node for node in loop.body if isinstance(node, Block) and len(loop.body) > 1 and is_delay(node, loop))
    return [block.name for block in blocks if cost.arithmetic_cycles(target, block) <= target.core.latency]
