"""Defines the steps that draw a decision at random, which the trace records."""

import random
from collections.abc import Sequence
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.ir.index import evaluate, has_data, product
from tilewright.ir.program import Program
from tilewright.schedule.handles import find_loop, integer
from tilewright.schedule.producers import ROOT, compute_locations
from tilewright.schedule.steps import ScheduleState, sampler


def sample_tile_sizes(
    program: Program, generator: random.Random, loop: str, count: int = 1, largest: int = 512, decision: Any = None
) -> tuple[Any, tuple[int, ...]]:
    """Draws `count` sizes for `split`, whose product is at most `largest` and the loop's extent.

    Each is a divisor of what is left of the extent, or a power of two.

    Before:
        for i in range(12):
            Y[i] = 0

    After s.split("i", *s.sample_tile_sizes("i", 2, decision=[2, 3])):
        for i_outer_outer in range(2):
            for i_outer_inner in range(2):
                for i_inner in range(3):
                    Y[6 * i_outer_outer + 3 * i_outer_inner + i_inner] = 0.0  # Y
    """
    extent = product(axis.extent for axis in find_loop(program, loop).node.axes)
    count, room = integer(count, "the number of sizes", 1), integer(largest, "the largest tile", 1)
    if decision is None:
        known = extent.variables <= program.hints.keys() and not has_data(extent)
        left = max(evaluate(extent, program.hints), 1) if known else room
        decision = []
        for _ in range(count):
            size = generator.choice([n for n in range(1, min(left, room) + 1) if left % n == 0 or n & (n - 1) == 0])
            left = -(-left // size)
            room = room // size
            decision = [size, *decision]
    if not isinstance(decision, list) or len(decision) != count:
        raise ScheduleError(f"the decision must be a list of {count} sizes, but it is {decision!r}")
    return decision, tuple(integer(size, "a tile size", 1) for size in decision)


def sample_choice(
    program: Program,
    generator: random.Random,
    options: Sequence[Any],
    weights: Sequence[float] | None = None,
    decision: Any = None,
) -> tuple[Any, Any]:
    """Draws one of some integers or names, with the given weights. The decision is its position.

    Before:
        for i in range(8):
            Y[i] = X[i]

    After s.split("i", s.sample_choice([2, 4, 8], decision=1)):
        for i_outer in range(2):
            for i_inner in range(4):
                Y[4 * i_outer + i_inner] = X[4 * i_outer + i_inner]  # Y
    """
    if not isinstance(options, list) or not options or not all(isinstance(option, int | str) for option in options):
        raise ScheduleError(f"the options must be a list of integers or names, but they are {options!r}")
    try:
        drawn = generator.choices(range(len(options)), weights)[0]
    except (TypeError, ValueError) as error:
        raise ScheduleError(f"cannot draw with the weights {weights!r}: {error}") from None
    if decision is not None and integer(decision, "the decision", 0) >= len(options):
        raise ScheduleError(f"the decision must be below {len(options)}, but it is {decision}")
    decision = drawn if decision is None else decision
    return decision, options[decision]


def sample_compute_location(
    program: Program, generator: random.Random, block: str, decision: Any = None
) -> tuple[Any, str]:
    """Draws a loop for `compute_at`. The decision counts inwards from 0, which leaves the block where it is.

    Before:
        T = np.empty(8, np.float32)
        for i in range(8):
            T[i] = X[i] * X[i]
        for j in range(8):
            Y[j] = T[j] + 1

    After s.compute_at("T", s.sample_compute_location("T", decision=1)):
        for j in range(8):
            T = tw.alloc((8,), "float32")
            for i_1 in range(1):
                T[i_1 + j] = X[i_1 + j] * X[i_1 + j]  # T
            Y[j] = T[j] + 1.0  # Y
    """
    return sample_choice(program, generator, [ROOT, *compute_locations(program, block)], decision=decision)


class SamplingSteps(ScheduleState):
    """The methods of `Schedule` that draw decisions at random."""

    sample_tile_sizes = sampler(sample_tile_sizes)
    sample_choice = sampler(sample_choice)
    sample_compute_location = sampler(sample_compute_location)
