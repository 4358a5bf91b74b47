"""The schedule that a kernel gets without hints or tuning."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from tilewright.auto.accelerator import chains as accelerator_chains
from tilewright.auto.accelerator import nests as units
from tilewright.auto.accelerator.contractions import normalize_contractions
from tilewright.auto.affine.borders import peel_borders
from tilewright.auto.affine.full_tiles import separate_full_tiles
from tilewright.auto.affine.splitting import split_index_sets
from tilewright.auto.choices import Choice
from tilewright.auto.context import Planner
from tilewright.auto.contraction.unused import explain_unused
from tilewright.auto.cpu.bands import tile_bands
from tilewright.auto.cpu.blocked import prepare_updates
from tilewright.auto.cpu.contractions import tensorize_blocks
from tilewright.auto.cpu.points import shape_points
from tilewright.auto.cpu.regions import plan_regions
from tilewright.auto.cpu.threads import share_loops
from tilewright.auto.fusion.inlining import inline_producers
from tilewright.auto.fusion.merging import merge_elementwise, merge_rows
from tilewright.auto.fusion.producers import fuse_after_tiling
from tilewright.auto.fusion.strips import fuse_strips
from tilewright.auto.fusion.temporaries import room_for, shrink_temporaries
from tilewright.auto.gpu import chains as gpu_chains
from tilewright.auto.gpu.contractions import map_products
from tilewright.auto.gpu.nests import join_single_rows, map_nests
from tilewright.auto.layouts import lay_out_temporaries
from tilewright.auto.options import DEFAULTS, Options
from tilewright.auto.sections import in_sections
from tilewright.ir.program import Program
from tilewright.schedule.handles import MalformedStep
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Trace
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu
from tilewright.targets.gpu import Gpu


@dataclass(frozen=True)
class Plan:
    """Holds a scheduled program, with the steps that led to it and the reasons for them."""

    program: Program
    trace: Trace
    notes: tuple[str, ...]
    """The decisions and their reasons."""
    choices: tuple[Choice, ...] = ()
    """The decisions that the tuner may make differently."""
    alternatives: tuple[str, ...] = ()
    """Why some other options were rejected."""


_SPARE_BYTES = 128 << 20

RULES = (
    inline_producers,
    lay_out_temporaries,
    fuse_strips,
    tensorize_blocks,
    peel_borders,
    merge_rows,
    fuse_after_tiling,
    prepare_updates,
    split_index_sets,
    plan_regions,
    merge_elementwise,
    tile_bands,
    shrink_temporaries,
    shape_points,
    shrink_temporaries,
    separate_full_tiles,
    share_loops,
)


GPU_RULES = (
    inline_producers,
    lay_out_temporaries,
    gpu_chains.map_chains,
    map_products,
    merge_rows,
    split_index_sets,
    merge_elementwise,
    join_single_rows,
    shrink_temporaries,
    map_nests,
)

ACCELERATOR_RULES = (
    inline_producers,
    accelerator_chains.map_chains,
    normalize_contractions,
    merge_rows,
    units.map_nests,
)

_RULES = {Cpu: RULES, Gpu: GPU_RULES, Accelerator: ACCELERATOR_RULES}


def default_schedule(
    program: Program, target: Target, frozen: Collection[str] = (), options: Options = DEFAULTS
) -> Plan:
    """Schedules a normalized program for a target, with the default answer to every decision."""
    return apply_rules(Planner(Schedule(program), target, frozenset(frozen), options))


def apply_rules(planner: Planner) -> Plan:
    """Applies the rules, and starts again with a limit if they expanded temporaries far beyond the program's memory."""
    original = planner.program
    again = replace(planner, schedule=planner.schedule.copy())
    plan = _applied(planner)
    limit = max(_SPARE_BYTES, 4 * sum(map(planner.bytes, original.buffers.values())))
    grown = (b for name, b in plan.program.buffers.items() if name in original.buffers and planner.bytes(b) > limit)
    if any(room_for(planner, buffer.name) > limit for buffer in grown):
        return _applied(replace(again, expansion_limit=limit))
    return plan


def _apply_each(planner: Planner) -> None:
    for rule in _RULES[type(planner.target)]:
        try:
            rule(planner)
        except MalformedStep as error:  # not a tw.Error, which would pass for a refusal of the user's program
            raise RuntimeError(f"the scheduling rule {rule.__name__} has a bug: {error}") from error


def _applied(planner: Planner) -> Plan:
    original = planner.program
    if not planner.options.as_written:
        in_sections(planner, _apply_each)
    if not isinstance(planner.target, Accelerator):
        for reason in explain_unused(planner, original):
            planner.note(reason)
    progress = planner.progress
    notes, alternatives = (tuple(dict.fromkeys(lines)) for lines in (progress.notes, progress.alternatives))
    return Plan(planner.program, planner.schedule.trace, notes, progress.choices, alternatives)
