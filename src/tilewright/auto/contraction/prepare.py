"""Brings the nest of a contraction into the form that instructions can be mapped onto."""

from collections.abc import Sequence

from tilewright.analysis.dependences import carried
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping, residues, workload
from tilewright.auto.contraction.steps import loop_around
from tilewright.ir.expr import Load
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.node import find
from tilewright.ir.stmt import written_by
from tilewright.schedule.versions import skipped_terms


def isolate(planner: Planner, blocks: Sequence[str], candidates: Sequence[str]) -> list[str]:
    """Gives some blocks a perfect nest, as far out as only a reduction links their instances. Returns its loops."""
    for position, name in enumerate(candidates):
        found, root = [planner.block(block) for block in blocks], planner.loop(name)
        accesses = [access for site in found for access in site.accesses if not access.context.init]
        if carried(accesses, len(root.context.axes), candidates[position:], lambda pair: pair.commutes(False)):
            continue
        is_perfect = perfect_nest(root.node)[1] == tuple(site.node for site in found)
        if is_perfect or (len(blocks) == 1 and _distribute(planner, blocks[0], name)):
            return [loop.name for loop in perfect_nest(planner.loop(name).node)[0]]
    return []


def _distribute(planner: Planner, block: str, loop: str) -> bool:
    with planner.attempt() as outcome:
        planner.schedule.fission(loop, around=block)
    if written_by(planner.block(block).node).isdisjoint(buffer.name for buffer in planner.program.arguments):
        with planner.attempt():  # A scalar accumulator has become an array, with a nest that sets it.
            planner.schedule.compose_reduction(block)
    return not outcome.refusal


def normalize(planner: Planner, block: str, loops: Sequence[str]) -> list[str]:
    """Removes what hides a plain contraction in a perfect nest. Returns the nest's loops afterwards."""
    site = planner.block(block)
    depth = len(site.loops) - len(loops)
    for load in [load for load in find(Load, *site.node.body) if skipped_terms(site, load)]:
        with planner.attempt():
            other = planner.schedule.fill_skipped(block, load.buffer.name, loop_around(planner, block, len(loops)))
            _note_fallback(planner, other, "finite")
    site = planner.block(block)
    if nest := workload([site], axes_of(site.loops[-len(loops) :])):
        for name, divisor in residues(nest).items():
            planner.schedule.split(name, divisor)
    return planner.schedule.loops(block)[depth:]


def guard_subnormals(planner: Planner, block: str, loops: Sequence[str], mapping: LoopMapping) -> None:
    """Keeps a version of a nest for inputs with tiny numbers, which the mapping's instruction would take for zero."""
    arrays = list(dict.fromkeys(load.buffer.name for use in mapping.inputs for load in use.loads))
    other = planner.schedule.version(block, arrays, "normal", loop_around(planner, block, len(loops)))
    _note_fallback(planner, other, "normal")


def _note_fallback(planner: Planner, block: str | None, test: str) -> None:
    if block:
        planner.finish(block)
        planner.note(f"{block} runs as plain loops instead, if a factor has numbers that are not {test}.")
