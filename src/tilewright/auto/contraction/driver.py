"""Schedules contractions on every target: from a block and its loops to tiles that run on an instruction.

`tensorize` tries each kind of instruction in turn. For one kind, `_schedule` isolates and normalizes the nest,
enumerates its mappings, and tries the best few plans. `_run_in_tiles` takes the steps of a plan. All that differs
between targets is behind `Tensorizer` and `TilePlan` of `hooks.py`, which each target's `contractions.py` implements.
"""

from collections.abc import Callable, Iterator, Sequence

from tilewright.analysis.matching import Mismatch, match
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.direct import DirectPlan, run_directly
from tilewright.auto.contraction.factoring import factor_sum
from tilewright.auto.contraction.hooks import Tensorizer, TiledNest, TilePlan
from tilewright.auto.contraction.isolation import convert_branch, hides_product, isolate
from tilewright.auto.contraction.mappings import LoopMapping, MappedOperand, companions, mappings, workload
from tilewright.auto.contraction.normalization import guard_subnormals, idealized, normalize
from tilewright.auto.contraction.steps import current_value, loops_in_branch, order_loops, stage_input
from tilewright.auto.fusion.epilogues import next_consumer
from tilewright.ir.expr import Load
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block
from tilewright.schedule.blocks import blockize
from tilewright.schedule.handles import find_block

_ATTEMPTS = 3
"""How many plans are tried before a block is left to the other rules."""
_ATTEMPTS_WITH_EPILOGUE = 8
"""An epilogue may tell rows from columns, which only shows once a plan is tried."""


def open_blocks(planner: Planner, within: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yields each block that no rule has finished, perhaps only `within` a loop, and its loops inside all tiles."""
    for name in [site.node.name for site in sites(planner.program, Block) if site.loops]:
        if not planner.is_finished(name) and name in planner.schedule.blocks():
            loops = planner.schedule.loops(name)
            start = max((n + 1 for n, loop in enumerate(loops) if planner.counts_tiles(loop)), default=0)
            if not within or within in loops:
                yield name, loops[start:]


def tensorize(planner: Planner, block: str, loops: Sequence[str], tensorizers: Sequence[Tensorizer]) -> bool:
    """Runs a block's innermost loops, at most `loops`, on the first kind of instruction that can take them."""

    def on_any(block: str, loops: Sequence[str]) -> bool:
        return any(_try_tensorizer(planner, block, loops, each) or factored(block, loops, each) for each in tensorizers)

    def factored(block: str, loops: Sequence[str], tensorizer: Tensorizer) -> bool:
        if not tensorizer.factors_sums or any(find_mappings(planner, block, loops, tensorizer, is_normalized=False)):
            return False
        with planner.attempt() as outcome:
            own = factor_sum(planner, block, loops, tensorizer)
            if not own or not _try_tensorizer(planner, block, own, tensorizer):
                raise Declined("factoring does not help")
        return not outcome.refusal

    return through_branch(planner, block, loops, tensorizers[-1], on_any)


def through_branch(
    planner: Planner, block: str, loops: Sequence[str], tensorizer: Tensorizer, take: Callable[[str, list[str]], bool]
) -> bool:
    """Calls `take` on a block and its loops, or on the blocks that come of converting it, if it is a branch.

    The conversion is undone unless `take` succeeds for one of these.
    """
    if not hides_product(planner, block):
        return take(block, list(loops))
    with planner.attempt(f"Converting the branch in {block}") as outcome:
        converted = convert_branch(planner, block, loops, tensorizer.keeps_sparse_branches)
        if not sum(take(name, own) for name, own in converted.items() if name in planner.schedule.blocks()):
            raise Declined("no instruction can take the product in it.")
    return not outcome.refusal


def find_mappings(
    planner: Planner, block: str, loops: Sequence[str], tensorizer: Tensorizer, is_normalized: bool = True
) -> Iterator[LoopMapping]:
    """Yields the mappings of some loops of a block that a tensorizer accepts, as if the block had them to itself.

    Unless the block `is_normalized`, they only show what to expect afterwards.
    """
    site = planner.block(block)
    axes = [axis for loop in site.loops if loop.name in loops for axis in loop.axes]
    if not axes or not (tensorizer.takes_any_blocks or (site.node.store and reduction_of(site.node.store))):
        return
    together = companions(site) if tensorizer.takes_any_blocks else []
    for nest in filter(None, (workload(group, axes) for group in (together, [site]) if group)):
        variants = [nest] if is_normalized else dict.fromkeys([idealized(planner, nest), nest])
        found = (
            mapping
            for variant in variants
            for family in tensorizer.families(variant)
            for mapping in mappings(planner, variant, family)
            if tensorizer.accepts(mapping)
        )
        if first := next(found, None):
            yield first
            yield from found
            return


def _try_tensorizer(planner: Planner, block: str, loops: Sequence[str], tensorizer: Tensorizer) -> bool:
    first = next(find_mappings(planner, block, loops, tensorizer, tensorizer.is_normalized), None)
    if not first or (tensorizer.knob and not planner.agrees(block, tensorizer.knob, True, structural=True)):
        return False
    is_shared = len(first.workload.stores) > 1
    blocks = [site.node.name for site in companions(planner.block(block))] if is_shared else [block]
    with planner.attempt() as outcome:
        _schedule(planner, blocks, loops, tensorizer)
    if outcome.refusal:
        planner.note(f"{block} does not run {tensorizer.where} as a whole: {outcome.refusal}")
    return not outcome.refusal


def _schedule(planner: Planner, blocks: Sequence[str], candidates: Sequence[str], tensorizer: Tensorizer) -> None:
    block = blocks[0]
    borders: list[str] = []
    loops = isolate(planner, blocks, candidates)
    if loops != candidates and not any(find_mappings(planner, block, loops, tensorizer, tensorizer.is_normalized)):
        raise Declined("its rows, columns and reduction depend on each other or on other statements.")
    if len(blocks) == 1 and not tensorizer.is_normalized:
        loops = normalize(planner, block, loops, tensorizer)
        borders = tensorizer.add_borders(block, loops)
        block, loops = tensorizer.prepare(block, loops)
    found = [mapping for mapping in find_mappings(planner, block, loops, tensorizer) if mapping.has_regular_tiles]
    if not found:
        raise Declined("its results take different steps of the reduction, or its subscripts are not linear.")
    plans = tensorizer.plans(block, found)
    verdicts: dict[str, float | str] = {plan.label: plan.cycles for plan in plans}
    refusal = "no tile is full, or none fits the memories."
    for plan in plans[: _ATTEMPTS_WITH_EPILOGUE if found[0].has_epilogue else _ATTEMPTS]:
        with planner.attempt() as outcome:
            if isinstance(plan, DirectPlan):
                _run_directly(planner, blocks, loops, plan)
            else:
                _run_in_tiles(planner, block, loops, borders, plan)
        if not outcome.refusal:
            planner.compare(f"the instruction and the tile of {block}", (plan.label, plan.cycles), verdicts.items())
            return
        verdicts[plan.label] = refusal = outcome.refusal
    raise Declined(refusal)


def _run_directly(planner: Planner, blocks: Sequence[str], loops: Sequence[str], plan: DirectPlan) -> None:
    mapping = plan.mapping
    steps = [axis.name for axis in mapping.reducing]
    run_directly(planner, blocks, [*(name for name in loops if name not in steps), *steps], mapping, plan.bind)
    along = "; ".join(f"{name} over {', '.join(axis.name for axis in group)}" for name, group in mapping.groups.items())
    planner.note(f"The full tiles of {' and '.join(blocks)} run on {mapping.family.sample.name}, with {along}.")


def _run_in_tiles(planner: Planner, block: str, loops: Sequence[str], borders: Sequence[str], plan: TilePlan) -> None:
    s, mapping = planner.schedule, plan.mapping
    if mapping.family.sample.flushes and not planner.program.flushes:
        guard_subnormals(planner, block, loops, mapping)
    known = set(s.blocks())
    mapped = {axis.name for axis in mapping.axes}
    nest = TiledNest(block, len(s.loops(block)) - len(loops), borders)
    nest.outer = loops_in_branch(planner, block)[: -len(loops)]
    nest.tasks = [name for name in loops if name not in mapped]
    plan.split(nest)
    levels = nest.outer, nest.tasks, nest.passes, nest.tiles, nest.steps, nest.points.values()
    order_loops(planner, block, [name for level in levels for name in level])
    plan.before_staging(nest)
    if not mapping.has_epilogue:
        _stage_results(planner, nest, plan)
    _stage_inputs(planner, nest, plan, [operand for operand in mapping.inputs if operand not in plan.in_place()])
    _pad(planner, nest, plan)
    if mapping.has_epilogue:
        plan.before_epilogue(nest)
        _take_epilogue(planner, nest, mapping)
    else:
        plan.fuse_epilogue(nest)
    plan.compute(nest)
    plan.schedule_copies(nest)
    plan.parallelize(nest)
    planner.finish(block, *(set(s.blocks()) - known))
    planner.note(_summary(block, plan))


def _stage_results(planner: Planner, nest: TiledNest, plan: TilePlan) -> None:
    s, results = planner.schedule, plan.mapping.target
    target = current_value(planner, nest.block, plan.mapping, results)
    staging = plan.staging(nest, results)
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
    for operand in inputs:
        staging = plan.staging(nest, operand)
        copy = stage_input(planner, nest.block, plan.mapping, operand, staging.at, staging.axes, staging.memory)
        nest.copies[operand] = copy


def _pad(planner: Planner, nest: TiledNest, plan: TilePlan) -> None:
    """Rounds partial tiles up to full ones. If spare instances might read outside an input, that gets a copy too."""
    mapping = plan.mapping
    results = mapping.target.axes if mapping.has_epilogue else ()
    points = {name: loop for name, loop in nest.points.items() if not mapping.is_exact(name) and name not in results}
    if not points:
        return
    if plan.in_place():
        loops = [loop for name, loop in points.items() if name not in plan.unpadded()]
        if planner.succeeds(planner.schedule.pad, nest.block, *loops):
            return
        _stage_inputs(planner, nest, plan, plan.in_place())
    planner.schedule.pad(nest.block, *points.values())


def _take_epilogue(planner: Planner, nest: TiledNest, mapping: LoopMapping) -> None:
    """Moves the consumers of a reduction into its tiles, one by one, until a tile does what the instruction does."""
    s, program = planner.schedule, planner.program
    nest.epilogue = nest.block
    while True:
        tile = find_block(*blockize(planner.program, nest.steps[0], nest.epilogue)).node
        if not isinstance(found := match(tile, mapping.family.sample, program.strict, program.fastmath), Mismatch):
            return
        consumer = next_consumer(planner, nest.epilogue, nest.depth)
        if not consumer or not (loop := nest.innermost(nest.tiles)):
            raise Declined(found.reason)
        s.reverse_compute_at(consumer, loop)
        planner.finish(consumer)
        nest.epilogue = consumer


def _summary(block: str, plan: TilePlan) -> str:
    mapping = plan.mapping
    instruction, details = plan.describe()
    groups = mapping.rows, mapping.columns, mapping.reducing
    rows, columns, steps = (", ".join(axis.name for axis in group) or "nothing" for group in groups)
    loops = f"rows over {rows}, columns over {columns} and the reduction over {steps}"
    return f"{block} runs on {instruction}, with {loops}. {details}"
