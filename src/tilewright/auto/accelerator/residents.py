"""Keeps the buffers that several blocks of a tile use in the vector unit's memory."""

from collections.abc import Collection, Sequence

from tilewright.auto.accelerator.measures import Allowance, accelerator_of, box_bytes
from tilewright.auto.accelerator.routes import route_new
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.steps import loop_around
from tilewright.ir.accesses import by_buffer
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.stmt import touched_by
from tilewright.lower.accelerator.instructions import scalars_of


def keep_shared(
    planner: Planner,
    blocks: Sequence[str],
    depth: int,
    allowance: Allowance,
    everything: bool = False,
    uncopied: Collection[str] = (),
) -> float:
    """Keeps what several blocks use in the vector unit's memory, the smallest first. Returns the share that is left.

    A buffer that also exists outside their loops gets a copy of the box that they use, unless it is `uncopied`.
    """
    s = planner.schedule
    target = accelerator_of(planner)
    scalars = scalars_of(planner.program)
    memory = target.memory(target.vector.memory)
    around = planner.block(blocks[0]).loops[:depth]
    at = loop_around(planner, blocks[0], len(s.loops(blocks[0])) - depth)
    axes = sum(len(loop.axes) for loop in around)
    groups = by_buffer([access for name in blocks for access in planner.block(name).accesses])
    users = {name: [b for b in blocks if name in touched_by(planner.block(b).node)] for name in groups}
    wanted = [n for n, own in groups.items() if (everything or len(users[n]) > 1) and own[0].buffer not in scalars]
    sizes = {n: box_bytes(planner, groups[n], max(axes, len(groups[n][0].private_axes)), memory.name) for n in wanted}
    free = allowance.room(memory)
    reserve = 0 if everything else free / 4
    for name in sorted(wanted, key=sizes.__getitem__):
        if free - sizes[name] < reserve or planner.program.buffers[name].memory != GLOBAL:
            continue
        is_inside = len(groups[name][0].private_axes) >= max(axes, 1)
        with planner.attempt() as outcome:
            if not is_inside:
                if not at:
                    raise Declined("no loop lies around all its users.")
                s.privatize(name, at)
            s.set_scope(name, memory.name)
        if outcome.refusal and name not in uncopied:
            with planner.attempt() as outcome:
                known = s.blocks()
                s.cache(name, memory.name, users[name][0], users[name][-1], at=at, clipped=True)
                route_new(planner, known, allowance)
        elif not outcome.refusal:
            planner.note(f"{name} stays in {memory.name}.")
        if not outcome.refusal:
            free -= sizes[name]
    return allowance.share * free / allowance.room(memory)
