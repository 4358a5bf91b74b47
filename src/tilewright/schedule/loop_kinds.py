"""Defines the primitives that say how a loop's iterations run. What a kind promises is checked after every step."""

from dataclasses import replace

from tilewright.ir.buffer import GLOBAL
from tilewright.ir.program import Program
from tilewright.ir.stmt import LoopKind
from tilewright.schedule.handles import find_buffer, find_loop, integer, refusal
from tilewright.schedule.steps import ScheduleState, primitive


def _marked(
    program: Program, loop: str, kind: LoopKind, thread: str | None = None, grain: int = 1
) -> tuple[Program, None]:
    site = find_loop(program, loop)
    return site.replaced(replace(site.node, kind=kind, thread=thread, grain=grain)), None


def parallel(program: Program, loop: str, grain: int = 1) -> tuple[Program, None]:
    """Shares a loop's iterations among the threads. Inside another parallel loop, it runs serially.

    With a `grain`, a task takes up to so many values of the loop's first variable, for one value of each other one.
    These runs are made equally long at run time. A loop that comes to one task starts no threads.

    Iterations may write the segments `A[P[i] : P[i + 1]]` of an array. Unless `P` is sorted, they run in turn.

    Before:
        for i in range(8):
            Y[i] = X[i]

    After s.parallel("i"):
        for i in tw.parallel(8):
            Y[i] = X[i]  # Y
    """
    return _marked(program, loop, "parallel", grain=integer(grain, "the grain of a parallel loop", 1))


def vectorize(program: Program, loop: str) -> tuple[Program, None]:
    """Runs a loop's iterations in the lanes of vectors. The extent may be anything, and the loop may reduce.

    Indices may be data. The lanes of such a store write in the order of the iterations, so it may repeat an element if
    the loop uses that array nowhere else. Inner loops, branches and jumps run under masks. If the loop has no vector
    code, the report says why.

    Before:
        for i in range(8):
            Y[i] = X[i]

    After s.vectorize("i"):
        for i in tw.vectorized(8):
            Y[i] = X[i]  # Y
    """
    return _marked(program, loop, "vector")


def unroll(program: Program, loop: str) -> tuple[Program, None]:
    """Writes out each iteration of a loop of constant extent.

    Before:
        for i in range(4):
            Y[i] = X[i]

    After s.unroll("i"):
        for i in tw.unrolled(4):
            Y[i] = X[i]  # Y
    """
    return _marked(program, loop, "unrolled")


def bind(program: Program, loop: str, thread: str) -> tuple[Program, None]:
    """Binds a loop to a hardware axis, from "blockIdx.x" to "threadIdx.z", or to an accelerator's "core".

    Only threads may reduce. On a CPU, blocks and cores run in parallel and the threads of each block in turn.

    Before:
        for i in range(8):
            Y[i] = X[i]

    After s.bind("i", "threadIdx.x"):
        for i in tw.thread("threadIdx.x", 8):
            Y[i] = X[i]  # Y
    """
    return _marked(program, loop, "thread", thread)


def prefetch(program: Program, loop: str, buffer: str, distance: int = 1) -> tuple[Program, None]:
    """Asks the processor for the whole vectors that will be read of a buffer `distance` iterations of a loop later.

    Before:
        for i in range(4):
            for j in range(8):
                Y[i, j] = X[i, j]

    After s.vectorize("j"); s.prefetch("i", "X", 2):
        for i in range(4):
            tw.prefetch(X, 2)
            for j in tw.vectorized(8):
                Y[i, j] = X[i, j]  # Y
    """
    site = find_loop(program, loop)
    array = find_buffer(program, buffer)
    if array not in (*program.arguments, *program.temporaries) or array.memory != GLOBAL:
        reason = "Only an array in global memory that no loop declares can be prefetched."
        raise refusal(f"prefetch {buffer} in loop {loop}", site, reason)
    hints = {**dict(site.node.prefetches), buffer: integer(distance, "the distance of a prefetch", 1)}
    return site.replaced(replace(site.node, prefetches=tuple(hints.items()))), None


class LoopKindSteps(ScheduleState):
    """The methods of `Schedule` that say how a loop's iterations run."""

    parallel = primitive(parallel)
    vectorize = primitive(vectorize)
    unroll = primitive(unroll)
    bind = primitive(bind)
    prefetch = primitive(prefetch)
