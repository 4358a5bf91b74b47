"""Copies the arrays of a nest to a scalar unit that cannot reach the main memory."""

from tilewright.auto.accelerator.fitting import outer_blocks
from tilewright.auto.accelerator.measures import Allowance, accelerator_of, box_bytes
from tilewright.auto.accelerator.routes import route_new
from tilewright.auto.context import Declined, Planner
from tilewright.ir.accesses import by_buffer
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.nests import perfect_nest
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Stmt, touched_by
from tilewright.lower.accelerator.instructions import operands_of, scalars_of


def stage_for_scalar_unit(planner: Planner, site: Site[Stmt], allowance: Allowance) -> None:
    """Copies what a nest uses to the scalar unit's largest memory, inside as few of its loops as make that fit."""
    s, target = planner.schedule, accelerator_of(planner)
    assert target.scalar
    linked = [name for name in target.scalar.memories if target.route(GLOBAL, name) and target.route(name, GLOBAL)]
    if not linked:
        raise Declined("no links lead to its memories and back.")
    memory = max(map(target.memory, linked), key=lambda each: each.capacity)
    used = [buffer.name for buffer in operands_of(site.node, scalars_of(planner.program))]
    outside = touched_by(site.replaced()).union(buffer.name for buffer in planner.program.arguments)
    arrays = [name for name in used if name in outside]
    groups = by_buffer(site.accesses)
    places = [None, *(loop.name for loop in perfect_nest(site.node)[0])]
    depths = range(len(site.axes), len(site.axes) + len(places))
    sizes = {name: [box_bytes(planner, groups[name], depth, memory.name) for depth in depths] for name in arrays}
    totals = (sum(each[level] for each in sizes.values()) for level in range(len(places)))
    level = next((level for level, total in enumerate(totals) if total <= 2 * allowance.room(memory)), -1)
    blocks, known = outer_blocks(site), s.blocks()
    for name in used:
        if name not in outside:
            planner.succeeds(s.set_scope, name, memory.name)
    for name in arrays:
        at = places[sizes[name].index(sizes[name][level])]
        users = [block for block in blocks if block in (*s.blocks(reads=name), *s.blocks(writes=name))]
        s.cache(name, memory.name, users[0], users[-1], at=at)
    route_new(planner, known, allowance)
    planner.finish(*blocks)
