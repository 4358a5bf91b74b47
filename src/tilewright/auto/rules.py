"""Lists the scheduling rules of each kind of target in order, and applies them to get a default schedule."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tilewright.auto.accelerator.branches import open_branches
from tilewright.auto.accelerator.chains import place_chains
from tilewright.auto.accelerator.contractions import normalize_contractions
from tilewright.auto.accelerator.indices import narrow_positions
from tilewright.auto.accelerator.placement import place_nests
from tilewright.auto.accelerator.whole_products import place_whole_products
from tilewright.auto.affine.borders import peel_borders
from tilewright.auto.affine.folding import fold_stencils
from tilewright.auto.affine.full_tiles import separate_full_tiles
from tilewright.auto.affine.splitting import split_index_sets
from tilewright.auto.choices import Choice
from tilewright.auto.context import Planner
from tilewright.auto.contraction.unused import explain_unused
from tilewright.auto.cpu.as_written import unless_slower
from tilewright.auto.cpu.bands import tile_bands
from tilewright.auto.cpu.blocked import prepare_matrix_updates
from tilewright.auto.cpu.checks import drop_proven_checks
from tilewright.auto.cpu.contractions import tensorize_blocks
from tilewright.auto.cpu.delays import recompute_delayed_values
from tilewright.auto.cpu.extremes import narrow_long_searches
from tilewright.auto.cpu.histograms import schedule_histograms
from tilewright.auto.cpu.irregular import vectorize_irregular_loops
from tilewright.auto.cpu.layers import fuse_layers
from tilewright.auto.cpu.outline import schedule_outline
from tilewright.auto.cpu.points import choose_inner_loops
from tilewright.auto.cpu.recurrences import split_recurrences
from tilewright.auto.cpu.regions import plan_regions
from tilewright.auto.cpu.searches import speed_up_searches
from tilewright.auto.cpu.strides import follow_strides
from tilewright.auto.cpu.threads import parallelize_loops
from tilewright.auto.fusion.inlining import inline_cheap_producers, inline_costly_producers, inline_producers
from tilewright.auto.fusion.masks import inline_index_masks
from tilewright.auto.fusion.merging import merge_elementwise, merge_rows, merge_siblings
from tilewright.auto.fusion.passes import share_passes
from tilewright.auto.fusion.producers import fuse_after_tiling
from tilewright.auto.fusion.strips import fuse_strips
from tilewright.auto.fusion.temporaries import narrow_temporaries, room_for, shrink_temporaries
from tilewright.auto.gpu.chains import map_chains
from tilewright.auto.gpu.contractions import map_products
from tilewright.auto.gpu.nests import join_single_rows, map_nests
from tilewright.auto.gpu.ragged import map_ragged_rows
from tilewright.auto.gpu.rows import split_groups
from tilewright.auto.gpu.scans import find_reductions, map_scans
from tilewright.auto.gpu.scatters import map_scatters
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

Rule = Callable[[Planner], None]
"""Looks through the whole program, and takes the steps that pay. It sees what the rules before it have done."""

RULES: dict[type[Target], tuple[Rule, ...]] = {
    Cpu: (
        drop_proven_checks,  # Removes the checks for overflow that cannot fail, as of a count.
        recompute_delayed_values,  # Reads X[i - 1] again where only a variable that held it links the iterations.
        inline_producers,  # Removes a temporary that costs less to compute again than to store.
        speed_up_searches,  # Stops `any`, `argmax` and the like at their first hit, and tests in vectors.
        schedule_histograms,  # Gives threads their own bins, and computes the indices in vectors.
        fuse_layers,  # Runs convolutions that pass large values on a strip of rows at a time.
        lay_out_temporaries,  # Orders the axes of each temporary to suit the nests that use it.
        fuse_strips,  # Runs a chain of reductions, such as attention, on a strip of rows at a time.
        vectorize_irregular_loops,  # Runs iterations that hold a while, a jump or a recurrence in lanes.
        narrow_long_searches,  # Finds a running minimum and its position by two reductions.
        split_recurrences,  # Runs the math functions beside a recurrence in vectors, a strip at a time.
        tensorize_blocks,  # Runs contractions on intrinsics or in register tiles, with packing and epilogues.
        peel_borders,  # Gives the ends of a loop, where indices are clamped or wrap, loops of their own.
        merge_rows,  # Fuses passes over the same rows, such as those of a softmax.
        share_passes,  # Makes one pass over a large array that several nests reduce.
        fuse_after_tiling,  # Tiles a consumer, and computes its producers in each tile.
        unless_slower(  # A nest that these would slow down keeps its loops as they are written.
            fold_stencils,  # Tiles stencils over time whose rows wrap around.
            prepare_matrix_updates,  # Blocks Floyd-Warshall's pivots, and makes back substitutions tileable.
            split_index_sets,  # Splits a loop at the one iteration that all its dependences pass through.
            plan_regions,  # Has isl interchange, skew and fuse the remaining affine nests.
            merge_elementwise,  # Fuses the elementwise nests that inlining cannot, such as updates in place.
            follow_strides,  # Orders loops as their arrays lie in memory, and joins short rows.
            tile_bands,  # Tiles for the caches or for wavefronts, and tensorizes the full tiles of factorizations.
            shrink_temporaries,  # Declares each temporary in the innermost loop and memory that can hold it.
            choose_inner_loops,  # Moves each block's best loop innermost, and vectorizes it.
            shrink_temporaries,  # Runs again, since loops have moved.
            separate_full_tiles,  # Gives full tiles loops of their own, if `tw.Tiles(bounds=...)` asks for that.
            parallelize_loops,  # Runs the outermost parallel loops on threads, if they have enough work.
        ),
    ),
    Gpu: (
        inline_index_masks,  # Turns an array that only compares indices into a condition.
        inline_cheap_producers,  # Removes a temporary that costs less to compute again than to store.
        lay_out_temporaries,  # Orders the axes of each temporary to suit the nests that use it.
        map_chains,  # Makes one kernel of a chain of reductions, such as attention.
        narrow_temporaries,  # Stores values that are only widened in their narrow type.
        map_products,  # Runs contractions on Tensor Cores, or in a register tile for each thread.
        find_reductions,  # Turns searches, such as for the position of a maximum, and counts into plain reductions.
        map_scatters,  # Runs scatters and histograms on atomic updates of integers.
        map_scans,  # Runs cumulative sums and the like on warps, blocks or the whole GPU.
        map_ragged_rows,  # Gives a warp or a block to each row whose length depends on data.
        split_groups,  # Gives the groups of a divided subscript a loop of their own, as in a group normalization.
        merge_rows,  # Fuses passes over the same rows, such as those of a softmax.
        inline_costly_producers,  # Computes a math function again where its values would go through global memory.
        split_index_sets,  # Splits a loop at the one iteration that all its dependences pass through.
        merge_elementwise,  # Fuses the elementwise nests that inlining cannot, such as updates in place.
        merge_siblings,  # Fuses the elementwise nests that only read the same arrays.
        join_single_rows,  # Puts the passes over a single short row into one kernel.
        shrink_temporaries,  # Declares each temporary in the innermost loop and memory that can hold it.
        map_nests,  # Binds the loops of all remaining nests to blocks and threads.
    ),
    Accelerator: (
        inline_producers,  # Removes a temporary that costs less to compute again than to store.
        narrow_positions,  # Keeps the indices of an argmax in int32 for a vector unit that lacks int64.
        open_branches,  # Leaves a branch around whole nests to the control core.
        place_chains,  # Keeps a chain of reductions, such as attention, on the chip.
        normalize_contractions,  # Brings products into the form that a matrix unit takes, which may add nests.
        place_whole_products,  # Gives a product and its epilogue to an instruction that does both.
        merge_rows,  # Fuses passes over the same rows, such as those of a softmax.
        place_nests,  # Tiles each nest, and gives it to the matrix and vector units or to the scalar unit.
    ),
}

_SPARE_BYTES = 128 << 20
"""A temporary may always grow to this size, however small the program's own arrays are."""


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


def default_schedule(
    program: Program, target: Target, frozen: Collection[str] = (), options: Options = DEFAULTS
) -> Plan:
    """Schedules a normalized program for a target, with the default answer to every decision."""
    return apply_rules(Planner(Schedule(program), target, frozenset(frozen), options))


def apply_rules(planner: Planner) -> Plan:
    """Applies the rules, and starts again with a limit if they expanded temporaries far beyond the program's memory."""
    original = planner.program
    again = planner.copy()
    plan = _make_plan(planner)
    limit = max(_SPARE_BYTES, 4 * sum(map(planner.bytes, original.buffers.values())))
    grown = (b for name, b in plan.program.buffers.items() if name in original.buffers and planner.bytes(b) > limit)
    if any(room_for(planner, buffer.name) > limit for buffer in grown):
        return _make_plan(replace(again, expansion_limit=limit))
    return plan


def _apply_each(planner: Planner) -> None:
    for rule in RULES[type(planner.target)]:
        try:
            rule(planner)
        except MalformedStep as error:  # not a tw.Error, which would pass for a refusal of the user's program
            raise RuntimeError(f"the scheduling rule {rule.__name__} has a bug: {error}") from error


def _schedule(planner: Planner) -> None:
    if not planner.options.as_written:
        in_sections(planner, _apply_each)


def _make_plan(planner: Planner) -> Plan:
    original = planner.program
    if original.measured:
        schedule_outline(planner, _schedule)
    else:
        _schedule(planner)
    for reason in explain_unused(planner, original):
        planner.note(reason)
    progress = planner.progress
    notes, alternatives = (tuple(dict.fromkeys(lines)) for lines in (progress.notes, progress.alternatives))
    return Plan(planner.program, planner.schedule.trace, notes, progress.choices, alternatives)
