"""Finding the reductions whose operands are reused along rows and columns, and the best mapping for each."""

from collections.abc import Iterator, Sequence
from functools import partial

from tilewright.analysis.matching import FlatNest
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.derived import outer_families
from tilewright.auto.contraction.mappings import LoopMapping, family_of, mappings, workload
from tilewright.auto.contraction.tensorize import loop_around, own_loops
from tilewright.auto.gpu.measures import gpu_of, length, run_length, scatter
from tilewright.auto.gpu.shapes import best_shape
from tilewright.auto.gpu.tiles import problem_of, run_in_blocks, steps_of
from tilewright.ir.expr import Load
from tilewright.ir.nests import axes_of
from tilewright.ir.node import find
from tilewright.ir.reductions import LONG_TILE_SUM, keeps_order, reduction_of
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Loop
from tilewright.schedule.versions import skipped_terms
from tilewright.targets.intrinsics.families import Family
from tilewright.targets.intrinsics.tensor_cores import products

_ATTEMPTS = 2
_MIN_SIDE = 8
"""A thinner product is bound by memory, so plain loops do as well."""
_FEW_RESULTS = 128 * 128
"""A long sum with no more would keep few blocks busy. Plain loops share it among all threads, and keep it accurate."""


def map_products(planner: Planner) -> None:
    for block in [site.node.name for site in sites(planner.program, Block) if site.node.store and site.loops]:
        if planner.is_finished(block) or block not in planner.schedule.blocks():
            continue
        for has_cores in True, False:
            loops = planner.block(block).loops
            if not _candidates(planner, block, loops, has_cores):
                continue
            if planner.agrees(block, "tensor cores" if has_cores else "register tiles", True, structural=True):
                with planner.attempt() as outcome:
                    _map(planner, block, own_loops(planner, [block], [loop.name for loop in loops]), has_cores)
                if not outcome.refusal:
                    break
                where = "on Tensor Cores" if has_cores else "in register tiles"
                planner.note(f"{block} does not run {where}: {outcome.refusal}")


def gpu_cycles(planner: Planner, site: Site[Block]) -> float:
    """A rough estimate for a block, by how well its operands can be fetched."""
    loops, multiprocessors = [loop.name for loop in site.loops], gpu_of(planner).multiprocessors
    for has_cores in True, False:
        for mapping in _candidates(planner, site.node.name, site.loops, has_cores)[:1]:
            last = [group[-1].name for group in (*mapping.groups.values(), steps_of(mapping))]
            runs = [
                max(run_length(site, use.loads, name) for name in last if name in use.value.variables)
                for use in mapping.uses
            ]
            return best_shape(problem_of(planner, mapping)).cycles * (1 + runs.count(1) / 2)
    return min(scatter(planner, loops[0], [name]) for name in loops) / 16 / multiprocessors


def _families(planner: Planner, nest: FlatNest, has_cores: bool) -> Iterator[Family]:
    reduction = reduction_of(nest.stores[0])
    if not reduction or keeps_order(nest.stores[0], planner.program.strict):
        return
    if has_cores:
        yield from map(family_of, products(planner.target, {load.dtype for load in find(Load, reduction.term)}))
    elif reduction.term.dtype.itemsize >= 4:
        yield from outer_families(nest)


def _candidates(planner: Planner, block: str, loops: Sequence[Loop], has_cores: bool) -> list[LoopMapping]:
    """The best first."""
    if not loops or not (nest := workload([planner.block(block)], axes_of(loops))):
        return []
    found = [mapping for family in _families(planner, nest, has_cores) for mapping in mappings(planner, nest, family)]

    def is_usable(mapping: LoopMapping) -> bool:
        if mapping.is_free_sum and planner.extent(*mapping.reducing) > LONG_TILE_SUM:
            results = planner.extent(*mapping.batch, *mapping.groups["i"], *mapping.groups["j"])
            if results <= _FEW_RESULTS:
                return False
        groups, steps = (
            (mapping.groups["i"], mapping.groups["j"], steps_of(mapping)),
            {a.name for a in steps_of(mapping)},
        )
        has_symbols = any(len(group) > 1 and any(axis.extent.terms for axis in group) for group in groups)
        is_thick = min(length(planner, *(axis.name for axis in group)) for group in groups) >= _MIN_SIDE
        return (
            mapping.is_plain and not has_symbols and is_thick and all(u.value.variables & steps for u in mapping.inputs)
        )

    return sorted(filter(is_usable, found), key=partial(_cost, planner))


def _cost(planner: Planner, mapping: LoopMapping) -> tuple[float, int]:
    outer = length(planner, *(axis.name for axis in mapping.reducing if axis not in steps_of(mapping)))
    step = planner.stride(mapping.target.loads[0], mapping.groups["j"][-1].name)
    return best_shape(problem_of(planner, mapping)).cycles * outer * (1 if step == 1 else 1.2), step


def _map(planner: Planner, block: str, loops: Sequence[Loop], has_cores: bool) -> None:
    site, refusal = planner.block(block), "its rows, columns and reduction depend on each other or on other statements."
    for load in (load for load in find(Load, *site.node.body) if loops and skipped_terms(site, load)):
        with planner.attempt():
            if other := planner.schedule.fill_skipped(block, load.buffer.name, loop_around(planner, block, len(loops))):
                planner.note(f"{other} runs instead, if a factor has numbers that are not finite.")
    found = [(m, m.label(), _cost(planner, m)[0]) for m in _candidates(planner, block, loops, has_cores)]
    verdicts: dict[str, float | str] = {label: cycles for _, label, cycles in found}
    for mapping, label, cycles in found[:_ATTEMPTS]:
        with planner.attempt() as outcome:
            run_in_blocks(planner, block, [loop.name for loop in loops], mapping)
        if not outcome.refusal:
            planner.compare(f"the mapping of {block}", (label, cycles), verdicts.items())
            return
        verdicts[label] = refusal = outcome.refusal
    raise Declined(refusal)
