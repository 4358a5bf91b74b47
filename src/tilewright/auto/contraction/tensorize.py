"""Automatic tensorization: finding the blocks that an instruction can compute, and the best way for each."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright.analysis.dependences import carried
from tilewright.analysis.matching import FlatNest, formula
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.derived import derived_families
from tilewright.auto.contraction.direct import direct_cycles, run_directly
from tilewright.auto.contraction.mappings import (
    LoopMapping,
    MappedOperand,
    family_of,
    mappings,
    meaning_of,
    mismatch,
    residues,
    workload,
)
from tilewright.auto.cpu.movement import schedule_copy
from tilewright.auto.cpu.packing import run_in_tiles
from tilewright.auto.cpu.register_tiles import is_reused
from tilewright.auto.cpu.tiling import Tiling, best_tilings
from tilewright.ir.expr import Load
from tilewright.ir.index import of_atom
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Loop, written_by
from tilewright.schedule.caching import padded_reads
from tilewright.schedule.versions import skipped_terms
from tilewright.targets.intrinsics.catalog import reduction_families

_ATTEMPTS = 3
_LONG = 16
_MIN_STEPS = 4
"""A shorter reduction does not repay a tile that is derived from it."""


def tensorize_blocks(planner: Planner) -> None:
    """Takes each block that can have its loops to itself."""
    for name in [site.node.name for site in sites(planner.program, Block) if site.node.store and site.loops]:
        if not planner.is_finished(name):
            loops = planner.schedule.loops(name)
            free = loops[max((n + 1 for n, loop in enumerate(loops) if planner.counts_tiles(loop)), default=0) :]
            tensorize(planner, name, free, planner.target.threads if free == loops else 1)


def tensorize(planner: Planner, block: str, candidates: Sequence[str], threads: int) -> None:
    """Maps a block's innermost loops, at most the `candidates`, onto the user's instructions or else a built-in one."""
    for declared in (True, False) if planner.target.intrinsics else (False,):
        loops = [loop for loop in planner.block(block).loops if loop.name in candidates]
        found = _candidates(planner, block, loops, declared) if loops else []
        if found and (declared or planner.agrees(block, "tensorize", True, structural=True)):
            is_shared = len(found[0].meaning.stores) > 1
            blocks = [site.node.name for site in _companions(planner.block(block))] if is_shared else [block]
            with planner.attempt() as outcome:
                _map(planner, blocks, own_loops(planner, blocks, candidates), threads, declared)
            if not outcome.refusal:
                return
            how = "with a declared intrinsic" if declared else "as a whole"
            planner.note(f"{block} is not tensorized {how}: {outcome.refusal}")


def tensorized_cycles(planner: Planner, site: Site[Block]) -> float | None:
    """An estimate for a block with all its loops to itself, if a built-in instruction suits it."""
    found = _candidates(planner, site.node.name, site.loops, False)
    return next((t.blocking.cycles for t in best_tilings(planner, site.node.name, found, planner.target.threads)), None)


def _companions(site: Site[Block]) -> list[Site[Block]]:
    """All that the innermost loop holds, if that is several blocks."""
    blocks = site.parent.below(Block) if site.parent and isinstance(site.parent.node, Loop) else []
    return blocks if len(blocks) == len(site.siblings) > 1 and all(b.parent is site.parent for b in blocks) else []


def _candidates(planner: Planner, block: str, loops: Sequence[Loop], declared: bool) -> list[LoopMapping]:
    site, axes = planner.block(block), axes_of(loops)
    if not declared and not (site.node.store and reduction_of(site.node.store)):
        return []
    nest = workload([site], axes)
    if declared:
        families = [family_of(intrinsic) for intrinsic in planner.target.intrinsics]
        for blocks in filter(None, [workload(group, axes) if (group := _companions(site)) else None, nest]):
            if found := [mapping for family in families for mapping in mappings(planner, blocks, family)]:
                return found
        return []
    if not nest or not (reduction := reduction_of(nest.stores[0])):
        return []
    types = {load.dtype for load in find(Load, reduction.term)}
    families = reduction_families(planner.target, reduction.combiner, reduction.term.dtype, types)
    if planner.extent(*(axis for axis in axes if axis.name not in nest.stores[0].target.variables)) >= _MIN_STEPS:
        families = [*families, *derived_families(planner, nest)]
    return [mapping for family in families for mapping in mappings(planner, nest, family) if _pays(planner, mapping)]


def _pays(planner: Planner, mapping: LoopMapping) -> bool:
    """Tiles gain by using the vectors that they load more than once."""
    columns = {axis.name for axis in mapping.groups[str(mapping.target.axes[-1])] if axis.extent.constant != 1}
    wide = [use for use in mapping.inputs if use.value.variables & columns]
    if any(_is_gathered(mapping, use, columns) for use in wide):
        return False
    return mapping.is_plain and bool(wide) and all(is_reused(planner, mapping, use) for use in wide)


def _is_gathered(mapping: LoopMapping, use: MappedOperand, columns: set[str]) -> bool:
    """Whether each instance would need its own copy of an element, since the index is clamped or wraps."""
    moving = {a.name for group in (*mapping.groups.values(), mapping.reducing) for a in group if a.extent.constant != 1}
    atoms = (atom for load in use.loads for value in load.indices for atom in value.compounds)
    return moving <= use.value.variables and any(of_atom(atom).variables & columns for atom in atoms)


def own_loops(planner: Planner, blocks: Sequence[str], candidates: Sequence[str]) -> list[Loop]:
    """Gives the blocks a perfect nest, from as far out as their instances are independent but for the reduction."""
    for position, name in enumerate(candidates):
        found, root = [planner.block(block) for block in blocks], planner.loop(name)
        accesses = [access for site in found for access in site.accesses if not access.context.init]
        if carried(accesses, len(root.context.axes), candidates[position:], lambda pair: pair.commutes(False)):
            continue
        is_perfect = perfect_nest(root.node)[1] == tuple(site.node for site in found)
        with planner.attempt() as outcome:
            if not is_perfect and len(blocks) == 1:
                planner.schedule.fission(name, around=blocks[0])
        if not is_perfect and written_by(found[0].node).isdisjoint(buffer.name for buffer in planner.program.arguments):
            with planner.attempt():  # a scalar accumulator has become an array, with a nest that sets it
                planner.schedule.compose_reduction(blocks[0])
        if not outcome.refusal and (is_perfect or len(blocks) == 1):
            return perfect_nest(planner.loop(name).node)[0]
    return []


def _map(planner: Planner, blocks: Sequence[str], loops: Sequence[Loop], threads: int, declared: bool) -> None:
    block = blocks[0]
    if not _candidates(planner, block, loops, declared):
        raise Declined("its rows, columns and reduction depend on each other or on other statements.")
    borders = [] if len(blocks) > 1 else _pad_borders(planner, block, loops)
    if nest := workload([planner.block(block)], axes_of(loops)):
        depth = len(planner.block(block).loops) - len(loops)
        for name, divisor in residues(nest).items():
            planner.schedule.split(name, divisor)
        loops = planner.block(block).loops[depth:]
    found, names = _candidates(planner, block, loops, declared), [loop.name for loop in loops]
    tiled = [m for m in found if m.is_plain and any(is_reused(planner, m, use) for use in m.inputs)]
    direct = [(direct_cycles(planner, mapping), mapping) for mapping in found if declared and mapping not in tiled]
    tiled = tiled if any(math.isfinite(cycles) for cycles, _ in direct) else [m for m in found if m.is_plain]
    ways: list[tuple[float, str, Callable[[], None]]] = [
        *(
            (
                t.blocking.cycles,
                t.tile.mapping.label(t.tile.member),
                partial(_in_tiles, planner, block, names, t, borders),
            )
            for t in best_tilings(planner, block, tiled, threads)
        ),
        *(
            (cycles, f"{m.label(m.members[0])} in place", partial(_directly, planner, blocks, names, m, borders))
            for cycles, m in direct
            if math.isfinite(cycles)
        ),
    ]
    ways.sort(key=lambda way: way[0])
    refusal, verdicts = "no tile is full, or none fits the caches.", dict[str, float | str]((w[1], w[0]) for w in ways)
    for cycles, label, way in ways[:_ATTEMPTS]:
        with planner.attempt() as outcome:
            way()
        if not outcome.refusal:
            planner.compare(f"the instruction and the tile of {block}", (label, cycles), verdicts.items())
            return
        verdicts[label] = refusal = outcome.refusal
    raise Declined(refusal)


def loop_around(planner: Planner, block: str, count: int) -> str | None:
    """The loop around a block's innermost loops."""
    site = planner.block(block)
    outer = site.path[-count - 2].node if len(site.path) > count + 1 else None
    return outer.name if isinstance(outer, Loop) else None


def _pad_borders(planner: Planner, block: str, loops: Sequence[Loop]) -> list[str]:
    """Gives each input that a window slides off a copy with a border. Returns the copies."""
    s, site, borders = planner.schedule, planner.block(block), []
    for load in (load for load in find(Load, *site.node.body) if skipped_terms(site, load)):
        with planner.attempt():
            _set_aside(
                planner, s.fill_skipped(block, load.buffer.name, loop_around(planner, block, len(loops))), "finite"
            )
    store = planner.block(block).node.store
    assert store
    for _, load, _, _ in padded_reads(store):
        # Since it is copied anyway, it may as well be consecutive along a long reduction.
        moving = [it.name for it in site.node.iterators if it.extent.constant != 1]
        steps = [it.name for it in site.node.iterators if it.kind == "reduce" and planner.number(it.extent) >= _LONG]
        last = max(
            (
                axis
                for axis, value in enumerate(load.indices)
                if any(value.coefficient(n) == 1 and value.part([n]) == value.part(moving) for n in steps)
            ),
            default=-1,
        )
        with planner.attempt():
            borders.append(
                s.cache_padded(block, load.buffer.name, at=loop_around(planner, block, len(loops)), last=last)
            )
    return borders


def _set_aside(planner: Planner, block: str | None, test: str) -> None:
    if block:
        planner.finish(block)
        planner.note(f"{block} runs as plain loops instead, if a factor has numbers that are not {test}.")


def _in_tiles(planner: Planner, block: str, names: Sequence[str], tiling: Tiling, borders: Sequence[str]) -> None:
    mapping = tiling.tile.mapping
    if mapping.family.sample.flushes:
        arrays = list(dict.fromkeys(load.buffer.name for use in mapping.inputs for load in use.loads))
        _set_aside(
            planner,
            planner.schedule.version(block, arrays, "normal", loop_around(planner, block, len(names))),
            "normal",
        )
    run_in_tiles(planner, block, names, tiling, borders)


def _directly(
    planner: Planner, blocks: Sequence[str], names: Sequence[str], mapping: LoopMapping, borders: Sequence[str]
) -> None:
    steps = [axis.name for axis in mapping.reducing]
    run_directly(planner, blocks, [*(name for name in names if name not in steps), *steps], mapping)
    for name in borders:
        schedule_copy(planner, name)
    along = "; ".join(f"{axis} over {', '.join(a.name for a in group)}" for axis, group in mapping.groups.items())
    planner.note(f"The full tiles of {' and '.join(blocks)} run on {mapping.family.sample.name}, with {along}.")


def explain_unused(planner: Planner, original: Program) -> Iterator[str]:
    """Why each of the user's intrinsics that no block runs on is left out."""
    used = {site.node.intrinsic for site in sites(planner.program, Block)}
    blocks = [site for site in sites(original, Block) if site.node.store and site.loops]
    for intrinsic in (intrinsic for intrinsic in planner.target.intrinsics if intrinsic not in used):
        meaning, reasons = meaning_of(intrinsic), []
        for site in blocks:
            group = _companions(site) if len(meaning.stores) > 1 and _companions(site) else [site]
            nest: FlatNest | None = workload(group, site.axes)
            reason = (
                mismatch(planner, nest, intrinsic) if nest else "has run-time checks or indices that depend on data"
            )
            where = f" ({site.node.origin})" if site.node.origin else ""
            reasons.append(
                f"{group[0].node.name}{where} {reason or 'matches, but is refused or better served, as said above'}."
            )
        yield " ".join([f"{intrinsic.name} is not used. It computes {formula(meaning)}.", *dict.fromkeys(reasons)])
