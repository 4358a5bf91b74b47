"""Lists the lowering passes in order: from a scheduled block program to flat loops and vectors.

Accelerators have passes of their own, in `accelerator/pipeline.py`. For a CPU, `emit` in `codegen/c/module.py` goes on
to divide the result into C functions, with `weights.py` and `outlining.py`.
"""

from collections.abc import Callable
from typing import Concatenate, ParamSpec

from tilewright.ir.inits import separate_inits
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Loop
from tilewright.lower.branch_free import without_cheap_branches
from tilewright.lower.compensation import compensate_sums
from tilewright.lower.filters import filter_in_vectors
from tilewright.lower.flatten import flatten, without_missing_intrinsics
from tilewright.lower.gpu.atomics import with_atomics, without_atomics
from tilewright.lower.gpu.barriers import synchronized
from tilewright.lower.gpu.bulk_copies import with_bulk_copies
from tilewright.lower.gpu.copies import align_copies, with_zero_fill
from tilewright.lower.gpu.edge_tiles import separate_edge_tiles
from tilewright.lower.gpu.guards import with_uniform_guards
from tilewright.lower.gpu.launches import check_launches, in_each_kernel, with_kernels
from tilewright.lower.gpu.producers import with_producers
from tilewright.lower.gpu.reductions import with_shuffles
from tilewright.lower.gpu.registers import with_registers
from tilewright.lower.gpu.scans import with_warp_scans
from tilewright.lower.grains import group_iterations
from tilewright.lower.heap import reserve_memory
from tilewright.lower.inspection import inspect_segments
from tilewright.lower.multiply_add import mark_fused_products
from tilewright.lower.partial_tiles import separate_partial_tiles
from tilewright.lower.prefetching import prefetch_operands
from tilewright.lower.recurrences import shorten_recurrences
from tilewright.lower.setups import hoist_setups
from tilewright.lower.smaller_tiles import use_smaller_tiles
from tilewright.lower.storage import physical, plan_storage
from tilewright.lower.sum_forms import expose_sums, forward_sums, sum_each_lane
from tilewright.lower.tighten import tighten
from tilewright.lower.unroll import unroll
from tilewright.lower.vectorize.lanes import write_out_lanes
from tilewright.lower.vectorize.loops import vectorize
from tilewright.lower.vectorize.narrowing import narrow_variables
from tilewright.lower.vectorize.obstacles import loop_obstacle
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu

P = ParamSpec("P")


def lower(program: Program, target: Target) -> Program:
    """Lowers a program for a CPU or a GPU. Afterwards no block has iterators, and every buffer has strides.

    For a GPU, each outermost bound loop is then a kernel, and all else is control flow for the host.
    """
    return list(after_each_pass(program, target).values())[-1]


def after_each_pass(program: Program, target: Target) -> dict[str, Program]:
    """Runs the passes in order, and returns the program after each one, by the name of the pass."""
    after: dict[str, Program] = {}

    def run(lowering_pass: Callable[Concatenate[Program, P], Program], *args: P.args, **kwargs: P.kwargs) -> None:
        nonlocal program
        after.pop(lowering_pass.__name__, None)  # a pass that runs again moves to the end
        program = after[lowering_pass.__name__] = lowering_pass(program, *args, **kwargs)

    run(without_missing_intrinsics, target)  # An intrinsic that the target lacks runs as its own loops.
    run(separate_inits, Names(program), keep_intrinsics=True)  # A reduction's init becomes a block.
    if isinstance(target, Gpu):
        run(with_kernels)  # All work goes into loops that are bound to blocks of threads.
        check_launches(program)
        run(with_producers, target)  # Temporaries with stages are left to a warpgroup of their own.
        run(with_warp_scans)  # Shuffles give each lane the running totals of those before it.
        run(in_each_kernel(with_uniform_guards))  # A reduction that no thread has a term for is skipped whole.
        run(with_shuffles)  # Shuffles combine the partial results of threads.
        run(with_atomics)  # The other updates on which threads meet become atomic.
        run(in_each_kernel(with_registers))  # A temporary of which each thread has a copy goes into registers.
        run(in_each_kernel(synchronized))  # Barriers and waits order the accesses of threads.
    else:
        run(without_atomics)  # A bound loop whose iterations meet on an element runs in order.
        run(inspect_segments)  # So does a parallel one whose segments turn out to overlap.
    storage = plan_storage(program)
    if isinstance(target, Gpu):
        run(with_bulk_copies, storage)  # The blocks that the copy engine runs get their tensor maps.
        run(with_zero_fill)  # An asynchronous copy learns how much of its run to read.
    run(flatten)  # Blocks become guarded statements and calls of intrinsics.
    run(expose_sums)  # An addition inside a select becomes a statement.
    run(mark_fused_products)  # The terms of a sum may become multiply-adds.
    run(physical, storage)  # Indices refer to the storage, with its layout.
    run(tighten)  # Guards become loop bounds.
    run(align_copies)  # Asynchronous copies get the widest accesses that are aligned.
    run(forward_sums)  # A sum that passes through a temporary updates its target directly.
    run(sum_each_lane)  # A lane that adds many terms to a total gets a sum of its own.
    run(compensate_sums, target)  # Long sums keep their low bits.
    if target.has_vector_arithmetic:
        run(prefetch_operands)  # Instructions ask early for what they will read.
        run(use_smaller_tiles)  # A partial register tile runs on a smaller instruction.
    run(separate_partial_tiles, target)  # Full register tiles get code without guards.
    if isinstance(target, Gpu):
        run(separate_edge_tiles)  # So do a GPU's, and those that no mask cuts.
    if not target.has_vector_arithmetic:
        run(write_out_lanes, target)  # Vector loops become scalar statements, early loads and wide moves.
    run(unroll)  # Unrolled loops are expanded, and indices are simplified.
    if target.has_vector_arithmetic:
        run(hoist_setups)  # An intrinsic's configuration is set before the loops in which it stays the same.
        run(shorten_recurrences)  # A scalar recurrence keeps its last element in a variable.
        run(without_cheap_branches)  # A scalar loop selects where a branch would be hard to predict.
        run(filter_in_vectors, target)  # Vectors test the condition of a branch that a scalar loop keeps.
        run(narrow_variables)  # Small Python integers take narrow lanes.
        run(vectorize, target)  # Vector loops become the nodes of `vectorize/nodes.py`.
        run(group_iterations, target.threads)  # A parallel loop with a grain gets its tasks.
        run(reserve_memory)  # Buffers whose shapes depend on data get room before they are used.
    return after


def scalar_loop_notes(program: Program, target: Target) -> list[str]:
    """Says, for the report, why each loop that a schedule has vectorized stays scalar."""
    if isinstance(target, Accelerator) or not any(loop.kind == "vector" for loop in find(Loop, program)):
        return []
    loops = (loop for loop in find(Loop, after_each_pass(program, target)["unroll"]) if loop.kind == "vector")
    reasons = {loop.name: reason for loop in loops if (reason := loop_obstacle(loop, target))}
    return [f"Loop {name} stays scalar, since {reason}." for name, reason in reasons.items()]
