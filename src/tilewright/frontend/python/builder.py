"""The program that a translation is building, and what is known at the point that it has reached."""

import ast
import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce

from tilewright.analysis.proofs import counterexample, range_conditions
from tilewright.frontend.python.source import Refusal, located
from tilewright.frontend.python.values import Type, Value, Variant, View
from tilewright.ir.accesses import Context
from tilewright.ir.bounds import Interval, Ranges, content_of, value_interval
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import holds_at, is_on_sizes
from tilewright.ir.dtypes import INT64, DType, limits
from tilewright.ir.expr import FALSE, TRUE, Failure, FailureKind, Load, is_affine, negation
from tilewright.ir.index import ZERO, Expr, Index, evaluate, has_data, index
from tilewright.ir.node import find
from tilewright.ir.notation import expr_text
from tilewright.ir.program import MAX_SIZE, Requirement, Size
from tilewright.ir.stmt import Fail, If, Origin, Stmt, Store
from tilewright.ir.substitute import Namespace, substitute
from tilewright.limits import MAX_LOOP_DEPTH, MAX_STATEMENTS, TOO_LONG
from tilewright.polyhedra.sets import project


class Restart(Exception):
    """The translation has learned something that it should have known earlier."""


@dataclass
class Contents:
    """What a list, or a variable that is assigned in several places, gets."""

    storage: Type
    types: set[Type] = field(default_factory=set)
    variants: dict[Variant, bool] = field(default_factory=dict)
    """If there are several types: the cases, and whether the storage type holds each exactly."""
    repeated: dict[Hashable, set[Variant]] = field(default_factory=dict)
    """Those with which an iteration of each loop can end."""

    def forget_cases(self) -> None:
        """Forgets those of Python's types, which may turn out to be constants."""
        self.storage = reduce(Type.join, sorted(self.types, key=lambda own: (own.python, str(own))) or [self.storage])
        self.variants = {variant: True for variant in self.variants if not variant.type.python}
        self.repeated = {loop: variants & self.variants.keys() for loop, variants in self.repeated.items()}


@dataclass
class Findings:
    """What earlier attempts have learned."""

    contents: dict[Hashable, Contents] = field(default_factory=dict)
    has_new_types: bool = False
    """Whether the last attempt found some, or a new constant, so that the cases that it found may be too general."""
    indexing: set[str] = field(default_factory=set)
    """The integer parameters that indices or bounds depend on."""
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For the Python integer parameters that meet narrower types in a variable, the range of those types."""
    bodies: dict[ast.AST, list[ast.stmt]] = field(default_factory=dict)
    """The statements that a lambda, or a call such as `sum(term for ...)`, stands for."""
    sizes: dict[str, Index] = field(default_factory=dict)
    """The symbolic extents that broadcasting ties to others."""
    arrays: dict[Hashable, dict[str, tuple[tuple[Index, ...], DType | Type]]] = field(default_factory=dict)
    """The variables that each loop gives a new array, with its shape and type. A `Type` is that of a list."""
    periods: dict[Hashable, int] = field(default_factory=dict)
    """After how many iterations a loop that swaps arrays is back where it started."""


@dataclass
class Total:
    """A variable, or the items of a list, that started as a Python integer."""

    reach: Interval
    """The bounds of its value, with what has been added to it so far."""
    depth: int
    """How many loops lie around its start."""


@dataclass
class Scope:
    """The statements of a body so far, and the temporaries of the loop that it is in."""

    body: list[Stmt] = field(default_factory=list)
    temporaries: list[Buffer] = field(default_factory=list)
    branch_depth: int = 0
    """How many loops and branches lie around it."""


class Builder:
    def __init__(self, findings: Findings, origin: Origin, strict: bool, speculates: bool = False) -> None:
        self.strict = strict
        self.speculates = speculates
        """Whether it decides every question about the sizes as for their hints, and requires the same of each call."""
        self.findings = findings
        for contents in findings.contents.values() if findings.has_new_types else ():
            contents.forget_cases()
        findings.has_new_types = False
        self.is_outdated = False
        """Whether this attempt has learned too late of a type or a case. It goes on only to learn more."""
        self.origin = origin
        self.scope = self.outermost = Scope()
        self.context = Context()
        self.statements = 0
        self.names = Namespace()
        self.naming = "array"
        """The variable that the current statement assigns, after which a new array is named."""
        self.scalars: set[str] = set()
        """The temporaries that hold variables."""
        self.optional: set[str] = set()
        """Those that tell the cases of a number apart, and are removed unless that is needed."""
        self.flags: set[str] = set()
        """The optional ones that say whether a variable has a certain case, and are set before it is carried."""
        self._companions: dict[Hashable, Buffer] = {}
        self._declarations: dict[str, list[Buffer]] = {}
        self.in_loops: set[str] = set()
        self.arrays: set[str] = set()
        """The temporaries that hold arrays."""
        self.lists: dict[str, Hashable] = {}
        """Those of them that hold lists, with the key of each one's contents."""
        self.certain_types: dict[str, set[DType]] = {}
        """For a list that nothing can change, the types that some item certainly has."""
        self.unordered: set[str] = set()
        """Those that NumPy might not store row by row."""
        self.updated: list[str] = []
        """The buffer of each of the user's own stores so far."""
        self.sealed: dict[str, Refusal] = {}
        """The buffers that have a copy where NumPy would share them, so that no store to either may follow."""
        self.integers: set[str] = set()
        """The sizes that are parameters of their own."""
        self.sizes: list[Size] = []
        self.requirements: dict[Expr, Requirement] = {}
        self.assumptions: list[Expr] = []
        """Without speculation, the conditions under which known sizes would decide every question as the hints do."""
        self.may_have_left = False
        """Whether a jump may have skipped this point, which `context` cannot tell."""
        self.definitions: dict[str, list[Expr]] = {}
        """The values stored in each scalar temporary."""
        self._bounds: dict[str, tuple[Index, Index]] = {}
        """Of the parameters that are checked against their `Findings.bounds`, and of what is computed from them."""
        self.totals: dict[Hashable, Total] = {}
        self.used_bits = math.inf
        """How many low bits are used of the call of `sum` that is being translated."""
        self.trip_counts: list[float] = []
        """How often each of the user's loops around this point can repeat."""
        self.singles: dict[Expr, Expr] = {}
        """For a variable with a Python float, one with the same computed in float32. An unused one is dropped."""
        self.sources: dict[str, frozenset[str]] = {}
        """For each scalar that is assigned only once, the integer parameters that it is computed from."""

    @property
    def ranges(self) -> Ranges:
        return {**self._size_ranges, **self.context.ranges}

    @property
    def _size_ranges(self) -> Ranges:
        return {size.name: (ZERO, index(MAX_SIZE)) for size in self.sizes}

    def list_type(self, value: Value) -> Type | None:
        """Of the items, if it is a list in a buffer."""
        is_list = isinstance(value, View) and value.is_stored and value.buffer.name in self.lists
        return self.findings.contents[self.lists[value.buffer.name]].storage if is_list else None

    def name(self, stem: str) -> str:
        return self.names.new(stem)

    def count_statement(self) -> None:
        """For each of the user's, every time that it is translated."""
        self.statements += 1
        if self.statements > MAX_STATEMENTS:
            raise Refusal(f"{TOO_LONG}, with its helpers inlined", "Use loops, or split it into several kernels.")
        if len(self.context.axes) > MAX_LOOP_DEPTH:
            raise Refusal(f"this lies inside more than {MAX_LOOP_DEPTH} loops")

    def emit(self, statement: Stmt) -> None:
        self.scope.body.append(statement if statement.origin else replace(statement, origin=self.origin))

    def store(self, target: Load, value: Expr, is_array_sum: bool = False) -> None:
        if not target.indices:
            self.definitions.setdefault(target.buffer.name, []).append(value)
        self.emit(Store(target.buffer, target.indices, value, is_array_sum=is_array_sum))

    def allocate(
        self, stem: str, dtype: DType, shape: tuple[Index, ...] | None = None, scope: Scope | None = None
    ) -> Buffer:
        """A temporary of the innermost loop, or of `scope`'s. Without a shape it holds a variable."""
        buffer = Buffer(self.name(stem.rstrip("'")), dtype, shape or ())
        temporaries = (scope or self.scope).temporaries
        temporaries.append(buffer)
        self._declarations[buffer.name] = temporaries
        (self.scalars if shape is None else self.arrays).add(buffer.name)
        if temporaries is not self.outermost.temporaries:
            self.in_loops.add(buffer.name)
        return buffer

    def keep(self, stem: str, value: Expr) -> Load:
        """Evaluates an expression here, into a temporary that nothing else writes."""
        self.store(target := Load(self.allocate(stem, value.dtype), ()), value)
        self.sources[target.buffer.name] = parameters = self.parameters_in(value)
        if value.dtype == INT64 and any(content_of(name) in self._bounds for name in parameters):
            self.bound(target.buffer, self.interval(value))
        return target

    def keep_optional(self, value: Expr) -> Load:
        kept = self.keep("case_part", value)
        self.optional.add(kept.buffer.name)
        return kept

    def companion(self, buffer: Buffer, key: Hashable, role: str, dtype: DType) -> Buffer:
        """An optional temporary with the shape and the scope of another."""
        if (buffer, key, role) not in self._companions:
            new = self._companions[buffer, key, role] = Buffer(self.name(f"{buffer.name}_{role}"), dtype, buffer.shape)
            self._declarations[buffer.name].append(new)
            self.optional.add(new.name)
        return self._companions[buffer, key, role]

    def restart_if_outdated(self) -> None:
        if self.is_outdated:
            raise Restart

    def update(self, buffer: Buffer) -> None:
        """Comes before each store that the user has written."""
        if buffer.name in self.sealed:
            raise self.sealed[buffer.name]
        self.updated.append(buffer.name)

    def seal(self, buffers: Iterable[Buffer], refusal: Refusal, since: int | None = None) -> None:
        """In a loop, the stores `since` its start also follow."""
        for buffer in buffers:
            if since is not None and buffer.name in self.updated[since:]:
                raise refusal
            self.sealed[buffer.name] = refusal

    def hint(self, value: Index) -> int | None:
        """At the sizes of the first call, if it depends on nothing else."""
        hints = {size.name: size.hint for size in self.sizes}
        return evaluate(value, hints) if value.variables <= hints.keys() and not has_data(value) else None

    def tie(self, first: Index, second: Index) -> None:
        """Starts again with one symbolic extent less, if that makes two equal that are so in the first call."""
        gap = first - second
        free = [
            size.name for size in self.sizes if size.name not in self.integers and gap.coefficient(size.name) in (1, -1)
        ]
        if free and self.hint(gap) == 0:
            values = {free[-1]: index(free[-1]) - gap * (gap.coefficient(free[-1]) or 0)}
            self.findings.sizes = {name: substitute(n, values) for name, n in self.findings.sizes.items()} | values
            self.findings.arrays.clear()
            raise Restart

    def check(self, claim: Expr, kind: FailureKind, problem: str) -> None:
        """Makes sure of a condition, as early as possible."""
        if not (self.demand(claim, kind, problem) if is_affine(claim) else self._speculates_on(claim)):
            fail = Fail(self.failure(kind, problem), origin=self.origin)
            self.emit(fail if claim == FALSE else If(negation(claim), (fail,)))

    def parameters_in(self, value: Expr) -> frozenset[str]:
        return frozenset().union(*(self.sources.get(load.buffer.name, ()) for load in find(Load, value)))

    def bound(self, buffer: Buffer, bounds: Interval) -> None:
        """Notes the bounds of an int64 that is assigned only once."""
        low, high = (index(int(min(max(bound, limits(INT64)[0]), limits(INT64)[1]))) for bound in bounds)
        self._bounds[content_of(buffer.name)] = low, high

    def narrow(self, value: Expr, dtype: DType) -> None:
        """Starts again, for the calls in which the integer parameters that `value` is made of fit a type."""
        if not all(self.sources.get(load.buffer.name) for load in find(Load, value)):
            return
        found, (low, high) = self.findings.bounds, limits(dtype)
        before = dict(found)
        for name in self.parameters_in(value):
            old = found.get(name, limits(INT64))
            found[name] = max(low, old[0]), min(high, old[1])
        if found != before:
            self.findings.has_new_types = True
            self.findings.arrays.clear()
            raise Restart

    def specialize(self, value: Expr) -> None:
        """Starts again, with the integer parameters that `value` depends on as constants or sizes."""
        if new := self.parameters_in(value) - self.findings.indexing:
            self.findings.indexing |= new
            self.findings.has_new_types = True
            self.findings.arrays.clear()
            raise Restart

    @contextmanager
    def nested(self, context: Context, own_temporaries: bool = False, branch: bool = False) -> Iterator[Scope]:
        """Collects the statements of an inner body."""
        outer = self.scope, self.context
        temporaries = [] if own_temporaries else self.scope.temporaries
        self.scope, self.context = Scope([], temporaries, self.scope.branch_depth + branch), context
        try:
            yield self.scope
        finally:
            self.scope, self.context = outer

    def interval(self, value: Expr) -> Interval:
        return value_interval(value, {**self.ranges, **self._bounds} if self._bounds else self.ranges)

    def counterexample(self, claim: Expr) -> dict[str, int] | None:
        given = (*self.context.conditions, *self.requirements)
        return None if claim == TRUE else counterexample(claim, self.ranges, given)

    def proves(self, claim: Expr) -> bool:
        return self.counterexample(claim) is None or self._speculates_on(claim)

    def decided(self, condition: Expr) -> Expr:
        """The condition of a branch. Under speculation, one on the sizes alone is a constant."""
        if not self.is_on_sizes(condition):
            return condition
        holds = self._outcome(condition)
        return (TRUE if holds else FALSE) if self.speculates else condition

    def is_on_sizes(self, condition: Expr) -> bool:
        return is_on_sizes(condition, [size.name for size in self.sizes])

    def assume(self, condition: Expr) -> None:
        """Notes a condition on the sizes, outside which the program may differ from one for known sizes."""
        if not self.speculates:
            self.assumptions.append(condition)
            return
        problem = f"this kernel is compiled for sizes with {expr_text(condition)}"
        if not holds_at(condition, {size.name: size.hint for size in self.sizes}):
            raise Refusal(problem)
        if counterexample(condition, self._size_ranges, self.requirements) is not None:
            self.requirements.setdefault(condition, Requirement(condition, self.failure("range", problem)))

    def _outcome(self, condition: Expr) -> bool:
        """Whether a condition on the sizes holds at their hints. The answer is assumed from now on."""
        holds = holds_at(condition, {size.name: size.hint for size in self.sizes})
        self.assume(condition if holds else negation(condition))
        return holds

    def _speculates_on(self, claim: Expr) -> bool:
        """Whether a claim that cannot be proven for all sizes may be relied on, because it holds at their hints."""
        if self.is_on_sizes(claim):
            return self._outcome(claim) and self.speculates
        if not (self.speculates and self.sizes and is_affine(claim)):
            return False
        return self._outcome(negation(self._sizes_that_break(claim)))

    def _sizes_that_break(self, claim: Expr) -> Expr:
        limits = range_conditions(self._size_ranges)
        return project((negation(claim), *self.context.constraints, *limits), list(self._size_ranges), limits)

    def failure(self, kind: FailureKind, problem: str) -> Failure:
        return Failure(kind, located(problem, self.origin))

    def demand(self, claim: Expr, kind: FailureKind, problem: str) -> bool:
        """Makes sure of a condition before the kernel runs, if that is possible without refusing a good call."""
        if (example := self.counterexample(claim)) is None:
            return True
        if self.may_have_left or not self.context.certain or not is_affine(claim):
            return self._speculates_on(claim)
        bad = self._sizes_that_break(claim) if self.sizes else TRUE
        if bad == TRUE:
            values = [f"{name}={example[name]}" for name in self.context.names if name in claim.variables]
            where = f" at {', '.join(values)}" if values else ""
            raise Refusal(problem + where, kind=type(Failure(kind, "").exception()))
        self.requirements.setdefault(negation(bad), Requirement(negation(bad), self.failure(kind, problem)))
        return True
