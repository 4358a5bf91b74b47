"""The symbolic sizes of a graph, and the conditions on them under which the graph is valid."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.analysis.proofs import counterexample, range_conditions
from tilewright.arrays.shapes import shape_text
from tilewright.errors import Error
from tilewright.ir.bounds import Ranges, ranges_of, symbolic_bound
from tilewright.ir.conditions import holds_at
from tilewright.ir.expr import (
    TRUE,
    Const,
    Constraint,
    Failure,
    Load,
    Select,
    at_least,
    conjunction,
    conjuncts,
    equal,
    in_range,
    is_affine,
    less,
    negation,
)
from tilewright.ir.failures import FailureKind
from tilewright.ir.index import ONE, ZERO, Expr, Index, evaluate, has_data, index
from tilewright.ir.node import N, Node
from tilewright.ir.program import MAX_SIZE, Program, Requirement, Size, SizeParameter
from tilewright.ir.stmt import Axis, read_by, variables_of
from tilewright.ir.substitute import substitute

_MEASURED = re.compile(r"\bm\d+(?:_\d+)+\b")
_TYPICAL_MEASURED = 128
_OTHER_SIZES = "this graph is compiled for other sizes"


def measured_name(position: int, number: int) -> str:
    """Names a size that depends on data, after the position of the node that needs it."""
    return f"m{position}_{number}"


class SizesTied(Exception):
    """Starts building a graph again, because one of its sizes has turned out to follow from others."""


class GraphSizes:
    """Answers each question about symbolic sizes as for their hints, and records what the answer requires.

    It is the graph's `SizeContext`. A run with sizes that break a requirement needs another graph.
    """

    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        """The value of each size in the call that is being compiled."""
        self.typical: dict[str, int] = {}
        """The values that kernels are scheduled for, where they are not the hints. `expect` sets them."""
        self.requirements: dict[Expr, Requirement] = {}
        self.measured: dict[str, Any] = {}
        """The sizes that a run reads from data, each with the value that holds it, an int64 scalar.

        Those that a loop sets have None.
        """
        self.varying: set[str] = set()
        """Those of them that a loop sets for each iteration."""
        self.ended: set[str] = set()
        """The sizes of the loops that are complete. What is required of them says nothing outside those."""
        self._tied: dict[str, Index] = {}
        """The sizes that have been eliminated, each in terms of the others."""

    def new(self, name: str, hint: int) -> Index:
        """Declares a size. Its name must differ from those that kernels give to loops and buffers, such as `i0`."""
        if name in self._tied:
            return self._tied[name]
        self.hints[name] = hint
        return index(name)

    def measure(self, name: str, hint: int, scalar: Any) -> Index:
        """Declares a size that a run reads from a value. One that has been tied to others is only checked."""
        self.hints[name] = hint
        self.measured[name] = scalar
        tied = self._tied.get(name)
        if tied is None or not tied.variables <= self.hints.keys() or self.hint(tied) != hint:
            return index(name)
        self._require(equal(index(name), tied), "range", _OTHER_SIZES)
        return tied

    def are_measured(self, extent: Index) -> bool:
        """Returns whether an extent depends on data."""
        return not extent.variables.isdisjoint(self.measured)

    def vary(self, name: str, hint: int) -> Index:
        """Declares a size that a loop sets for each iteration. The hint is its value in the first."""
        self.hints[name] = hint
        self.measured[name] = None
        self.varying.add(name)
        return index(name)

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that takes back all later sizes and requirements."""
        saved = dict(self.hints), dict(self.measured), dict(self.requirements)

        def undo() -> None:
            self.hints, self.measured, self.requirements = (dict(saved[0]), dict(saved[1]), dict(saved[2]))

        return undo

    @property
    def given(self) -> tuple[str, ...]:
        """The sizes that a run is given."""
        return tuple(name for name in self.hints if name not in self.measured)

    @property
    def ranges(self) -> Ranges:
        """The bounds of each size."""
        return dict.fromkeys(self.hints, (ZERO, index(MAX_SIZE)))

    def hint(self, value: Index) -> int:
        """Evaluates an extent at the hints."""
        return evaluate(value, self.hints)

    def typical_value(self, value: Index) -> int:
        """Evaluates an extent at the typical sizes."""
        return evaluate(value, self.hints | self.typical) if value.terms else value.offset

    def expect(self, typical: Mapping[str, int]) -> None:
        """Takes those of some values as typical that meet the requirements. The graph must be complete."""
        wanted = {name: value for name, value in typical.items() if name in self.hints}
        for values in wanted, *({name: value} for name, value in wanted.items()):
            self.typical = self._completed(self.typical | values) or self.typical
        self.typical = self._completed(self.typical) or self.typical

    def _completed(self, typical: Mapping[str, int]) -> dict[str, int] | None:
        """Adds a value for each measured size to some of the given ones. Returns None if a requirement fails then.

        That is a power of two where possible, so that other data lead to the same kernels.
        """
        sizes = {name: typical.get(name, self.hints[name]) for name in self.given}

        def meets(claims: Iterable[Expr], more: dict[str, int]) -> bool:
            known = sizes | more
            return all(holds_at(claim, known) for claim in claims if claim.variables <= known.keys())

        for name in self.measured:
            claims = [claim for claim in self.requirements if name in claim.variables]
            top = max(self.hints[name] - 1, _TYPICAL_MEASURED - 1).bit_length()
            tied = self._tied.get(name, index(name))
            exact = evaluate(tied, sizes) if tied.variables <= sizes.keys() else self.hints[name]
            candidates = (1 << bits for bits in range(top, -1, -1))
            sizes[name] = next((value for value in candidates if meets(claims, {name: value})), exact)
        return sizes if meets(self.requirements, {}) else None

    def counterexample(
        self, claim: Expr, loops: Ranges | None = None, given: Sequence[Expr] = ()
    ) -> dict[str, int] | None:
        """Returns sizes that meet the requirements and may break a claim, or None if there are none.

        The claim may be made inside some loops and conditions. The solver sees only the sizes that bear on it.
        """
        if isinstance(claim, Const):
            return None if claim.value else {}
        ends = (end for pair in (loops or {}).values() for end in pair)
        names = set(variables_of((claim, *given, *ends)))
        in_force = [each for each in self.requirements if each.variables.isdisjoint(self.ended)]
        related: dict[Expr, None] = {}
        while more := [each for each in in_force if each not in related and each.variables & names]:
            related |= dict.fromkeys(more)
            names |= variables_of(more)
        ranges = {name: bounds for name, bounds in self.ranges.items() if name in names}
        return counterexample(claim, {**ranges, **(loops or {})}, (*given, *related))

    def proves(self, claim: Expr) -> bool:
        """Returns whether a claim follows from the requirements."""
        return self.counterexample(claim) is None

    def check(self, claim: Expr, kind: FailureKind, problem: str) -> None:
        """Requires a claim of every run, and raises now if it fails at the hints."""
        for part in conjuncts(claim):
            if not holds_at(part, self.hints):
                raise Failure(kind, _MEASURED.sub(lambda name: str(self.hints.get(name[0])), problem)).exception()
            if not self.proves(part):
                if isinstance(part, Constraint) and part.equality:
                    self.tie(part.index, ZERO)
                self._require(part, kind, problem)

    def _require(self, claim: Expr, kind: FailureKind, problem: str) -> None:
        self.requirements[claim] = Requirement(claim, self.failure(kind, problem))

    def assume(self, condition: Expr) -> None:
        """Requires a condition that holds at the hints."""
        self.check(condition, "range", _OTHER_SIZES)

    def tie(self, first: Index, second: Index) -> None:
        """Restarts with fewer sizes, if that makes two extents the same that are equal at the hints."""
        gap = first - second
        if not gap.terms or self.hint(gap):
            return
        gap //= math.gcd(*(factor for _, factor in gap.terms))
        names = [name for name in self.hints if name in gap.variables]
        if names[-1] in self.varying:
            return
        if names[-1] in self.measured:  # the others are known before it
            names = names[-1:]
        free = [name for name in names if gap.coefficient(name) in (1, -1)]
        free.sort(key=lambda name: [gap.coefficient(other) for other in names].count(gap.coefficient(name)) == 1)
        if free:  # the last is best a total, whose value has no subtraction
            values = {free[-1]: index(free[-1]) - gap * (gap.coefficient(free[-1]) or 0)}
        elif second == ONE:  # only an extent that is written as 1 can be broadcast
            values = {name: index(self.hints[name]) for name in gap.variables}
        else:
            return
        self._tied = {name: substitute(value, values) for name, value in self._tied.items()} | values
        self.hints = {name: self.hints[name] for name in self.given if name not in values}
        self.measured = {}
        self.varying = set()
        self.ended = set()
        self.requirements = {}
        raise SizesTied

    def failure(self, kind: FailureKind, problem: str) -> Failure:
        """Returns an error for a kernel to report. It leaves out the names of measured sizes, which say nothing."""
        return Failure(kind, _MEASURED.sub("?", problem))

    def refusal(self, problem: str, kind: type[Error]) -> Exception:
        """Returns the exception that rejects a model."""
        return kind(problem)

    def at_hints(self, node: N) -> N:
        """Replaces the sizes in an expression by their hints."""
        return substitute(node, {name: index(self.hints[name]) for name in node.variables & self.hints.keys()})

    def specialized(self, node: N) -> N:
        """Replaces the sizes in an expression by their hints, and requires these values."""
        if not self.hints:
            return node
        names = sorted(node.variables & self.hints.keys())
        self.assume(conjunction(equal(index(name), self.hints[name]) for name in names))
        return self.at_hints(node)

    def check_loads(self, formula: Expr, loops: dict[str, Index]) -> None:
        """Makes sure that a formula reads inside its operands, whatever an operator forgets to ask of them.

        An index that multiplies or divides by a size, as a reshape's does, can be checked only at the hints.
        """
        axes = [Axis(name, ZERO, extent) for name, extent in loops.items()]
        own = ranges_of(axes)
        for load, conditions in _conditional_loads(formula, ()):
            for value, extent in zip(load.indices, load.buffer.shape, strict=True):
                claim = conjunction(in_range(value, 0, extent))
                if claim == TRUE or has_data(value) or self.counterexample(claim, own, conditions) is None:
                    continue
                problem = f"an operand of shape {shape_text(load.buffer.shape)} is too small"
                low, high = (symbolic_bound(value, own, self.ranges, upper) for upper in (False, True))
                enough = None if low is None or high is None else conjunction([at_least(low, 0), less(high, extent)])
                if is_affine(value) and enough is not None and holds_at(enough, self.hints):
                    self.check(enough, "range", problem)
                    continue
                self._check_at_hints(claim, axes, conditions, problem)
                if is_affine(value):
                    self.specialized(conjunction([claim, *conditions, *range_conditions(own)]))

    def _check_at_hints(self, claim: Expr, axes: list[Axis], given: tuple[Expr, ...], problem: str) -> None:
        hinted = self.at_hints
        if counterexample(hinted(claim), ranges_of(map(hinted, axes)), map(hinted, given)) is not None:
            raise Error(problem)

    def declared_in(self, program: Program) -> Program:
        """Gives a kernel's program the sizes that it uses, as its last parameters, and the requirements on them."""
        extents = (extent for buffer in program.buffers.values() for extent in buffer.shape)
        used = frozenset().union(*(node.variables for node in (*program.body, *extents)))
        if not (names := [name for name in self.hints if name in used]):
            return program
        return replace(
            program,
            parameters=(*program.parameters, *map(SizeParameter, names)),
            sizes=tuple(Size(name, self.typical_value(index(name))) for name in names),
            requirements=tuple(each for claim, each in self.requirements.items() if claim.variables <= used),
        )


def _conditional_loads(node: Node, conditions: tuple[Expr, ...]) -> Iterator[tuple[Load, tuple[Expr, ...]]]:
    """Yields each load with the conditions on indices around it. Unlike in `loads`, these may multiply sizes."""

    def under(condition: Expr) -> tuple[Expr, ...]:
        return *conditions, *(part for part in conjuncts(condition) if not read_by(part))

    if not read_by(node):
        return
    if isinstance(node, Select):
        yield from _conditional_loads(node.condition, conditions)
        yield from _conditional_loads(node.then, under(node.condition))
        yield from _conditional_loads(node.otherwise, under(negation(node.condition)))
        return
    if isinstance(node, Load):
        yield node, conditions
    for child in node.children():
        yield from _conditional_loads(child, conditions)
