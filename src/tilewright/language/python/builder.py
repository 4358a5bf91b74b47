"""The program that a translation is building, and what is known at the point that it has reached."""

import ast
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tilewright.analysis.proofs import counterexample, range_conditions
from tilewright.ir.accesses import Context
from tilewright.ir.bounds import Interval, Ranges, value_interval
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Failure, FailureKind, Load, is_affine, negation
from tilewright.ir.index import ZERO, Expr, Index, index
from tilewright.ir.node import find
from tilewright.ir.program import MAX_SIZE, Requirement, Size
from tilewright.ir.stmt import Origin, Stmt, Store
from tilewright.ir.substitute import fresh
from tilewright.language.python.source import Refusal, located
from tilewright.language.python.values import Type
from tilewright.polyhedra.sets import project


class Restart(Exception):
    """The translation has learned something that it should have known earlier."""


@dataclass
class Findings:
    """What earlier attempts have learned."""

    types: dict[Hashable, Type] = field(default_factory=dict)
    """The type of each variable that is assigned in several places."""
    indexing: set[str] = field(default_factory=set)
    """The integer parameters that indices or bounds depend on."""
    sums: dict[ast.AST, list[ast.stmt]] = field(default_factory=dict)
    """The loops that each `sum` stands for."""


@dataclass
class Scope:
    """The statements of a body so far, and the temporaries of the loop that it is in."""

    body: list[Stmt] = field(default_factory=list)
    temporaries: list[Buffer] = field(default_factory=list)
    branch_depth: int = 0
    """How many loops and branches lie around it."""


class Builder:
    def __init__(self, findings: Findings, origin: Origin, strict: bool) -> None:
        self.strict = strict
        self.findings = findings
        self.origin = origin
        self.scope = self.outermost = Scope()
        self.context = Context()
        self.names: set[str] = set()
        self.naming = "array"
        """The variable that the current statement assigns, after which a new array is named."""
        self.scalars: set[str] = set()
        """The temporaries that hold variables."""
        self.in_loops: set[str] = set()
        self.sizes: list[Size] = []
        self.requirements: dict[Expr, Requirement] = {}
        self.may_have_left = False
        """Whether a jump may have skipped this point, which `context` cannot tell."""
        self.definitions: dict[str, list[Expr]] = {}
        """The values stored in each scalar temporary."""
        self.singles: dict[Expr, Expr] = {}
        """For a variable with a Python float, one with the same computed in float32. An unused one is dropped."""
        self.sources: dict[str, frozenset[str]] = {}
        """The integer parameters that each scalar is computed from, as long as nothing else goes into it."""

    @property
    def ranges(self) -> Ranges:
        return {**{size.name: (ZERO, index(MAX_SIZE)) for size in self.sizes}, **self.context.ranges}

    def name(self, stem: str) -> str:
        self.names.add(name := fresh(stem, self.names))
        return name

    def emit(self, statement: Stmt) -> None:
        self.scope.body.append(statement if statement.origin else replace(statement, origin=self.origin))

    def store(self, target: Load, value: Expr) -> None:
        if not target.indices:
            self.definitions.setdefault(target.buffer.name, []).append(value)
        self.emit(Store(target.buffer, target.indices, value))

    def allocate(
        self, stem: str, dtype: DType, shape: tuple[Index, ...] | None = None, scope: Scope | None = None
    ) -> Buffer:
        """A temporary of the innermost loop, or of `scope`'s. Without a shape it holds a variable."""
        buffer = Buffer(self.name(stem.rstrip("'")), dtype, shape or ())
        temporaries = (scope or self.scope).temporaries
        temporaries.append(buffer)
        if shape is None:
            self.scalars.add(buffer.name)
        if temporaries is not self.outermost.temporaries:
            self.in_loops.add(buffer.name)
        return buffer

    def keep(self, stem: str, value: Expr) -> Load:
        """Evaluates an expression here, into a temporary that nothing else writes."""
        self.store(target := Load(self.allocate(stem, value.dtype), ()), value)
        self.sources[target.buffer.name] = self.parameters_in(value)
        return target

    def parameters_in(self, value: Expr) -> frozenset[str]:
        return frozenset().union(*(self.sources.get(load.buffer.name, ()) for load in find(Load, value)))

    def specialize(self, value: Expr) -> None:
        """Starts again, with the integer parameters that `value` depends on as constants or sizes."""
        if new := self.parameters_in(value) - self.findings.indexing:
            self.findings.indexing |= new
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
        return value_interval(value, self.ranges)

    def counterexample(self, claim: Expr) -> dict[str, int] | None:
        given = (*self.context.conditions, *self.requirements)
        return None if claim == TRUE else counterexample(claim, self.ranges, given)

    def proves(self, claim: Expr) -> bool:
        return self.counterexample(claim) is None

    def failure(self, kind: FailureKind, problem: str) -> Failure:
        return Failure(kind, located(problem, self.origin))

    def demand(self, claim: Expr, kind: FailureKind, problem: str) -> bool:
        """Makes sure of a condition before the kernel runs, if that is possible without refusing a good call."""
        if (example := self.counterexample(claim)) is None:
            return True
        if self.may_have_left or not self.context.certain or not is_affine(claim):
            return False
        sizes = [size.name for size in self.sizes]
        limits = range_conditions({name: self.ranges[name] for name in sizes})
        bad = project((negation(claim), *self.context.constraints, *limits), sizes, limits) if sizes else TRUE
        if bad == TRUE:
            values = [f"{name}={example[name]}" for name in self.context.names if name in claim.variables]
            where = f" at {', '.join(values)}" if values else ""
            raise Refusal(problem + where, kind=type(Failure(kind, "").exception()))
        self.requirements.setdefault(negation(bad), Requirement(negation(bad), self.failure(kind, problem)))
        return True
