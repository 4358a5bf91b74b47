"""Counts at run time how many lanes of a vector loop are busy, and runs scalar code where too few are.

Only data tells whether lanes stay together. If most leave an inner loop at once and a few stay long, as in a search for
primes, vectors would lose. After each such stretch, twice as many vectors as the last time run as scalar iterations.
"""

from dataclasses import dataclass
from typing import Self

from tilewright.ir.dtypes import DTYPES, INT64
from tilewright.ir.expr import Load, Op, at_least, cast_to, const, equal, less
from tilewright.ir.index import ZERO, Expr, data_index
from tilewright.ir.names import Names
from tilewright.ir.stmt import Block, Body, If
from tilewright.lower.carries import assign, new_scalar
from tilewright.lower.vectorize.nodes import (
    Assign,
    Define,
    HorizontalReduction,
    LikelyIf,
    VectorShape,
    VectorVariable,
    broadcast,
)

_STRETCH = 64
"""The iterations of inner loops after which the lanes are counted."""
_BUSY_HALVES = 3
"""A register pays if on average at least half this many of its lanes are busy."""


@dataclass(frozen=True)
class Occupancy:
    """Holds the counters of one vector loop."""

    busy: VectorVariable
    """For each lane, in how many of the `steps` it has run."""
    steps: Load
    """The iterations of inner loops in the present stretch."""
    pause: Load
    """How many more vectors run as scalar iterations."""
    next_pause: Load

    @classmethod
    def for_shape(cls, shape: VectorShape, names: Names) -> Self:
        """Makes new counters."""
        busy = VectorVariable(shape, DTYPES[f"int{8 * shape.lane_bytes}"], names.value("busy"))
        return cls(busy, *(new_scalar(names, stem, INT64) for stem in ("steps", "pause", "next_pause")))

    def step(self, mask: Expr) -> Body:
        """Returns the statements that count one iteration of an inner loop."""
        counted = Op("add", (self.busy, cast_to(self.busy.dtype, mask)))
        return Assign(self.busy, counted), assign(self.steps, data_index(self.steps) + 1)

    def either(self, vector: Body, scalar: Body) -> Body:
        """Returns the statements that run one of two forms of the same iterations."""
        steps, pause, next_pause = map(data_index, (self.steps, self.pause, self.next_pause))
        busy = data_index(cast_to(INT64, HorizontalReduction("add", self.busy)))
        longer = assign(self.pause, next_pause), assign(self.next_pause, 2 * next_pause + 1)
        verdict = If(
            less(2 * busy, _BUSY_HALVES * self.busy.shape.count * steps), longer, (assign(self.next_pause, ZERO),)
        )
        check = LikelyIf(
            at_least(_STRETCH, steps), (), (verdict, Assign(self.busy, self._zeros), assign(self.steps, ZERO))
        )
        return (LikelyIf(equal(pause, 0), (*vector, check), (assign(self.pause, pause - 1), *scalar)),)

    def around(self, body: Body, names: Names) -> Block:
        """Declares the counters for some statements."""
        scalars = self.steps, self.pause, self.next_pause
        start = Define(self.busy, self._zeros), *(assign(each, ZERO) for each in scalars)
        return Block(names.block("occupancy"), (), (*start, *body), temporaries=tuple(each.buffer for each in scalars))

    @property
    def _zeros(self) -> Expr:
        return broadcast(const(0, self.busy.dtype), self.busy.shape)
