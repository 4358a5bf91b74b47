"""Schedules contractions on every target: from a block and its loops to tiles that run on an instruction.

`tensorize` isolates and normalizes the nest, enumerates its mappings, and tries the best few plans. `_run_in_tiles`
takes the steps of a plan. All that differs between targets is behind the two classes of `hooks`.
"""

from collections.abc import Iterator, Sequence

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.direct import DirectPlan, run_directly
from tilewright.auto.contraction.hooks import Tensorizer, TiledNest, TilePlan
from tilewright.auto.contraction.mappings import LoopMapping, MappedOperand, companions, mappings, workload
from tilewright.auto.contraction.prepare import guard_subnormals, isolate, normalize
from tilewright.auto.contraction.steps import current_value, order_loops, stage_input
from tilewright.ir.expr import Load
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block

_ATTEMPTS = 3
"""How many plans are tried before a block is left to the other rules."""


def open_blocks(planner: Planner) -> Iterator[tuple[str, list[str]]]:
    """Yields each block that no rule has finished, with those of its loops that lie inside all tiles."""
    for name in [site.node.name for site in sites(planner.program, Block) if site.loops]:
        if not planner.is_finished(name) and name in planner.schedule.blocks():
            loops = planner.schedule.loops(name)
            start = max((n + 1 for n, loop in enumerate(loops) if planner.counts_tiles(loop)), default=0)
            yield name, loops[start:]


def tensorize(planner: Planner, block: str, loops: Sequence[str], tensorizers: Sequence[Tensorizer]) -> bool:
    """Runs a block's innermost loops, at most `loops`, on the first kind of instruction that can take them."""
    for tensorizer in tensorizers:
        first = next(find_mappings(planner, block, loops, tensorizer), None)
        if first is None:
            continue
        if tensorizer.knob and not planner.agrees(block, tensorizer.knob, True, structural=True):
            continue
        is_shared = len(first.workload.stores) > 1
        blocks = [site.node.name for site in companions(planner.block(block))] if is_shared else [block]
        with planner.attempt() as outcome:
            _schedule(planner, blocks, loops, tensorizer)
        if not outcome.refusal:
            return True
        planner.note(f"{block} does not run {tensorizer.where}: {outcome.refusal}")
    return False


def find_mappings(planner: Planner, block: str, loops: Sequence[str], tensorizer: Tensorizer) -> Iterator[LoopMapping]:
    """Yields the mappings of some loops of a block that a tensorizer accepts, as if the block had them to itself."""
    site = planner.block(block)
    axes = [axis for loop in site.loops if loop.name in loops for axis in loop.axes]
    if tensorizer.takes_any_blocks:
        groups = [group for group in (companions(site), [site]) if group]
    else:
        groups = [[site]] if site.node.store and reduction_of(site.node.store) else []
    for group in groups if axes else ():
        if nest := workload(group, axes):
            found = (mapping for family in tensorizer.families(nest) for mapping in mappings(planner, nest, family))
            accepted = filter(tensorizer.accepts, found)
            if first := next(accepted, None):
                yield first
                yield from accepted
                return


def _schedule(planner: Planner, blocks: Sequence[str], candidates: Sequence[str], tensorizer: Tensorizer) -> None:
    block = blocks[0]
    loops = isolate(planner, blocks, candidates)
    if not any(find_mappings(planner, block, loops, tensorizer)):
        raise Declined("its rows, columns and reduction depend on each other or on other statements.")
    borders: list[str] = []
    if len(blocks) == 1 and not tensorizer.is_normalized:
        loops = normalize(planner, block, loops)
        borders = tensorizer.add_borders(block, loops)
    plans = tensorizer.plans(block, list(find_mappings(planner, block, loops, tensorizer)))
    verdicts: dict[str, float | str] = {plan.label: plan.cycles for plan in plans}
    refusal = "no tile is full, or none fits the memories."
    for plan in plans[:_ATTEMPTS]:
        with planner.attempt() as outcome:
            if isinstance(plan, DirectPlan):
                _run_directly(planner, blocks, loops, plan.mapping)
            else:
                _run_in_tiles(planner, block, loops, borders, plan)
        if not outcome.refusal:
            planner.compare(f"the instruction and the tile of {block}", (plan.label, plan.cycles), verdicts.items())
            return
        verdicts[plan.label] = refusal = outcome.refusal
    raise Declined(refusal)


def _run_directly(planner: Planner, blocks: Sequence[str], loops: Sequence[str], mapping: LoopMapping) -> None:
    steps = [axis.name for axis in mapping.reducing]
    run_directly(planner, blocks, [*(name for name in loops if name not in steps), *steps], mapping)
    along = "; ".join(f"{name} over {', '.join(axis.name for axis in group)}" for name, group in mapping.groups.items())
    planner.note(f"The full tiles of {' and '.join(blocks)} run on {mapping.family.sample.name}, with {along}.")


def _run_in_tiles(planner: Planner, block: str, loops: Sequence[str], borders: Sequence[str], plan: TilePlan) -> None:
    s, mapping = planner.schedule, plan.mapping
    if mapping.family.sample.flushes:
        guard_subnormals(planner, block, loops, mapping)
    known = set(s.blocks())
    context = s.loops(block)[: -len(loops)]
    mapped = {axis.name for axis in mapping.axes}
    nest = TiledNest(block, len(context), borders, outer=[*context, *(name for name in loops if name not in mapped)])
    plan.split(nest)
    order_loops(
        planner, block, [*nest.outer, *nest.tasks, *nest.passes, *nest.tiles, *nest.steps, *nest.points.values()]
    )
    plan.before_staging(nest)
    _stage_results(planner, nest, plan)
    _stage_inputs(planner, nest, plan, [use for use in mapping.inputs if use not in plan.in_place()])
    _pad(planner, nest, plan)
    plan.fuse_epilogue(nest)
    plan.compute(nest)
    plan.schedule_copies(nest)
    plan.parallelize(nest)
    planner.finish(block, *(set(s.blocks()) - known))
    planner.note(_summary(block, plan))


def _stage_results(planner: Planner, nest: TiledNest, plan: TilePlan) -> None:
    s, results = planner.schedule, plan.mapping.target
    target, staging = current_value(planner, nest.block, plan.mapping, results), plan.staging(nest, results)
    assert isinstance(target, Load)
    known = s.blocks(writes=target.buffer.name)
    nest.copies[results] = s.reindex(
        nest.block,
        target.buffer.name,
        at=staging.at,
        axes=staging.axes,
        memory=staging.memory,
        partial=staging.is_partial,
    )
    nest.store = [name for name in s.blocks(writes=target.buffer.name) if name not in known][-1]


def _stage_inputs(planner: Planner, nest: TiledNest, plan: TilePlan, inputs: Sequence[MappedOperand]) -> None:
    for use in inputs:
        staging = plan.staging(nest, use)
        nest.copies[use] = stage_input(planner, nest.block, plan.mapping, use, staging.at, staging.axes, staging.memory)


def _pad(planner: Planner, nest: TiledNest, plan: TilePlan) -> None:
    """Rounds partial tiles up to full ones. If spare instances might read outside an input, that gets a copy too."""
    if plan.in_place():
        with planner.attempt() as outcome:
            planner.schedule.pad(nest.block, *(loop for n, loop in nest.points.items() if n not in plan.unpadded()))
        if not outcome.refusal:
            return
        _stage_inputs(planner, nest, plan, plan.in_place())
    planner.schedule.pad(nest.block, *nest.points.values())


def _summary(block: str, plan: TilePlan) -> str:
    mapping, (instruction, details) = plan.mapping, plan.describe()
    groups = mapping.rows, mapping.columns, mapping.reducing
    rows, columns, steps = (", ".join(axis.name for axis in group) or "nothing" for group in groups)
    loops = f"rows over {rows}, columns over {columns} and the reduction over {steps}"
    return f"{block} runs on {instruction}, with {loops}. {details}"
