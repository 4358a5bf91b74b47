"""The state of a translation: the program so far, and what is known at the current point in it."""

import ast
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce

from tilewright.analysis.messages import message
from tilewright.analysis.proofs import counterexample, range_conditions
from tilewright.errors import Error
from tilewright.frontend.python.source import Raises, Refusal
from tilewright.frontend.python.values import Type, Value, Variant, View
from tilewright.ir.accesses import Context
from tilewright.ir.bounds import Interval, Ranges, content_of, value_interval
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import holds_at, is_on_sizes
from tilewright.ir.dtypes import INT64, DType, limits
from tilewright.ir.expr import FALSE, TRUE, Failure, Load, equal, is_affine, less, negation
from tilewright.ir.expr_printer import expr_text
from tilewright.ir.failures import FailureKind
from tilewright.ir.index import ZERO, Expr, Index, evaluate, has_data, index
from tilewright.ir.names import Namespace
from tilewright.ir.node import find
from tilewright.ir.program import MAX_SIZE, Requirement, Size
from tilewright.ir.stmt import Fail, If, Origin, Stmt, Store, variables_of
from tilewright.ir.substitute import substitute
from tilewright.limits import MAX_LOOP_DEPTH, MAX_STATEMENTS, TOO_LONG
from tilewright.polyhedra.sets import project


class Restart(Exception):
    """Starts the translation again, because it has added a fact to its `Findings` that earlier code needed."""


@dataclass
class SlotTypes:
    """Records the types that are assigned to a slot: a list's items, or a variable with several assignments."""

    storage: Type
    """The type in which the slot is stored."""
    types: set[Type] = field(default_factory=set)
    variants: dict[Variant, bool] = field(default_factory=dict)
    """If there are several types: each case that occurs, and whether the storage type holds it exactly."""
    repeated: dict[Hashable, set[Variant]] = field(default_factory=dict)
    """For each loop, the cases that the slot can have at the end of an iteration."""

    def forget_cases(self) -> None:
        """Forgets the cases that have Python's types, since the next attempt may find them to be constants."""
        self.storage = reduce(Type.join, sorted(self.types, key=lambda own: (own.python, str(own))) or [self.storage])
        self.variants = {variant: True for variant in self.variants if not variant.type.python}
        self.repeated = {loop: variants & self.variants.keys() for loop, variants in self.repeated.items()}


@dataclass
class Findings:
    """Keeps what earlier attempts at a translation have learned, for the next attempt."""

    contents: dict[Hashable, SlotTypes] = field(default_factory=dict)
    has_new_types: bool = False
    """Whether the last attempt found a new type or constant, so that the cases it found may be too general."""
    indexing: set[str] = field(default_factory=set)
    """The scalar parameters that indices or bounds depend on, or that select code which is refused otherwise."""
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each Python integer parameter that shares a variable with a narrower type, the range of that type."""
    bodies: dict[ast.AST, list[ast.stmt]] = field(default_factory=dict)
    """The statements that a lambda, or a call such as `sum(term for ...)`, stands for."""
    sizes: dict[str, Index] = field(default_factory=dict)
    """The symbolic sizes that broadcasting requires to equal others, each in terms of those others."""
    arrays: dict[Hashable, dict[str, tuple[tuple[Index | None, ...], DType | Type]]] = field(default_factory=dict)
    """For each loop, the variables that it assigns another array, with its shape and type (a `Type` for a list)."""
    periods: dict[Hashable, int] = field(default_factory=dict)
    """For each loop that swaps arrays, after how many iterations every variable has its own array again."""
    ends_anywhere: set[Hashable] = field(default_factory=set)
    """Those of them that may end after any iteration, so that their variables then hold a `Choice`."""
    unrolled: set[Hashable] = field(default_factory=set)
    """The short loops that are unrolled, so that the shapes in them are constants."""
    recursions: dict[ast.stmt, list[ast.stmt]] = field(default_factory=dict)
    """For the first statement of a function whose recursion depends on data, the loop that replaces its body."""
    choices: set[Hashable] = field(default_factory=set)
    """The branches whose arrays cannot be copied into one, so that their variables hold a `Choice`."""
    set_inside: dict[Hashable, Value] = field(default_factory=dict)
    """For a loop and a variable that it reads before it first assigns it, the number or the tuple that it assigns."""
    optional: dict[Hashable, Value] = field(default_factory=dict)
    """For the home of a variable that a loop changes to or from None, a number or a tuple that it holds otherwise."""
    set_late: set[Hashable] = field(default_factory=set)
    """The loops and variables for which the first iteration may end without a value."""
    varying: dict[Hashable, set[int]] = field(default_factory=dict)
    """For a loop and a variable, the axes along which its arrays have different extents."""
    growing: set[Hashable] = field(default_factory=set)
    """The places at which a `GrowingList` is made."""
    items: dict[Hashable, Value] = field(default_factory=dict)
    """For such a list, a model of its items."""
    changing: set[Hashable] = field(default_factory=set)
    """The lists whose length changes during a loop over them."""
    compacts: bool = False
    """Whether a variable that holds what a mask selects needs it as an array of its own."""


@dataclass
class AccumulatorBounds:
    """Bounds a running total that started as a Python integer, in a variable or in the items of a list."""

    reach: Interval
    """The bounds of its value, with what has been added to it so far."""
    depth: int
    """The number of loops around its first assignment."""


@dataclass
class OpenBody:
    """Collects the statements of the body that is being translated, and the temporaries of its enclosing loop."""

    body: list[Stmt] = field(default_factory=list)
    temporaries: list[Buffer] = field(default_factory=list)
    branch_depth: int = 0
    """The number of loops and branches around it."""
    measured: dict[Index, Index] = field(default_factory=dict)
    """The size that each unchanging value has been measured as, on every path to this point."""


class Builder:
    """Builds the IR for one attempt at a translation, and proves conditions at the current point.

    A size's *hint* is its value in the call that is being compiled. A builder that *speculates* answers each question
    about symbolic sizes as for their hints, and makes that answer a requirement of the program.
    """

    def __init__(self, findings: Findings, origin: Origin, strict: bool, speculates: bool = False) -> None:
        self.strict = strict
        self.speculates = speculates
        self.findings = findings
        if findings.has_new_types:
            for contents in findings.contents.values():
                contents.forget_cases()
        findings.has_new_types = False
        self.is_outdated = False
        """Whether this attempt found a type or a case too late. It then goes on only to find more, and restarts."""
        self.origin = origin
        self.scope = self.outermost = OpenBody()
        self.context = Context()
        self.statements = 0
        self.names = Namespace()
        self.naming = "array"
        """The variable that the current statement assigns, after which a new array is named."""
        self.scalars: set[str] = set()
        """The temporaries that hold variables."""
        self.optional: set[str] = set()
        """The temporaries that tell the cases of a number apart. They are removed if nothing reads them."""
        self.flags: set[str] = set()
        """The optional temporaries that hold 1 if a variable has a certain case, set before its loop or branch."""
        self._companions: dict[tuple[Buffer, Hashable, str], Buffer] = {}
        self._declarations: dict[str, list[Buffer]] = {}
        self.in_loops: set[str] = set()
        """The temporaries that are declared inside a loop."""
        self.arrays: set[str] = set()
        """The temporaries that hold arrays."""
        self.aliases: set[Buffer] = set()
        """The buffers that show the memory of another in a second type, as `z.real` does. They have its name."""
        self.lists: dict[str, Hashable] = {}
        """The temporaries that hold lists, each with its key in `Findings.contents`."""
        self.sites: dict[str, Hashable] = {}
        """Where the list in each such temporary is made."""
        self.iterated: dict[str, str] = {}
        """For a size that bounds a loop over a growing list, the name of that list."""
        self.is_visible: Callable[[Hashable], bool] = bool
        """Tells whether a variable may refer to a temporary, or a written list's site, after the current statement."""
        self.loops: list[tuple[int, frozenset[str]]] = []
        """For each of the user's loops around this point, the length of `updated` and the arrays at its start."""
        self.from_lists: set[str] = set()
        """The arrays that take their type from a growing list, and so are float64 vectors in NumPy if that is empty."""
        self.pools: set[str] = set()
        """The temporaries that hold the arrays and lists inside lists."""
        self.copied: set[Hashable] = set()
        """The arrays and lists that have been copied into a list."""
        self.certain_types: dict[str, set[DType]] = {}
        """For a list that nothing can change, the types that some item certainly has."""
        self.unordered: set[str] = set()
        """The arrays that NumPy might not store in row-major order."""
        self.updated: list[str] = []
        """The name of the buffer of each of the user's own stores so far, in order."""
        self.sealed: dict[str, Refusal] = {}
        """The buffers that were copied where NumPy would share memory, each with the error for a later store to it."""
        self.copying_branches: dict[Refusal, Hashable] = {}
        """For such an error, the branch that made the copy, if one did."""
        self.calls: list[tuple[ast.stmt, Hashable]] = []
        """The calls around this point, as each function's first statement and what is known of its arguments."""
        self.maybe_unset: set[str] = set()
        """The variables that were read where they might have no value."""
        self.tests: list[Expr] = []
        """The conditions of the user's branches so far."""
        self.integers: set[str] = set()
        """The sizes that are parameters of their own."""
        self.sizes: list[Size] = []
        self.measured: dict[str, int] = {}
        """The hint of each size that depends on data."""
        self.limits: list[Expr] = []
        """What is known of the measured sizes."""
        self.holds_selections = False
        """Whether what a mask selects has been stored in place, with gaps."""
        self.requirements: dict[Expr, Requirement] = {}
        self.assumptions: list[Expr] = []
        """Without speculation: the conditions on the sizes under which each question is answered as at the hints."""
        self.may_have_left = False
        """Whether a jump may have skipped this point, which `context` cannot tell."""
        self.definitions: dict[str, list[Expr]] = {}
        """The values stored in each scalar temporary."""
        self._bounds: dict[str, tuple[Index, Index]] = {}
        """The bounds of the parameters that are checked against `Findings.bounds`, and of values computed from them."""
        self.totals: dict[Hashable, AccumulatorBounds] = {}
        self.used_bits = math.inf
        """How many low bits of the result are used, for the call of `sum` that is being translated."""
        self.loop_keys: dict[str, Hashable] = {}
        """For the variable of each of the user's plain loops, the key under which `Findings` has that loop."""
        self.trip_counts: list[float] = []
        """The greatest number of iterations of each of the user's loops around this point."""
        self.singles: dict[Expr, Expr] = {}
        """For a variable that holds a Python float, one with its value computed in float32, dropped if unused."""
        self.draw_order: Buffer | None = None
        """The variable that keeps the draws of random numbers in order, once there is one."""
        self.sources: dict[str, frozenset[str]] = {}
        """For each scalar that is assigned only once, the integer parameters that it is computed from."""

    @property
    def ranges(self) -> Ranges:
        """Returns the range of each size and each enclosing loop."""
        return {**self._size_ranges, **dict.fromkeys(self.measured, (ZERO, index(MAX_SIZE))), **self.context.ranges}

    @property
    def _size_ranges(self) -> Ranges:
        return {size.name: (ZERO, index(MAX_SIZE)) for size in self.sizes}

    def list_type(self, value: Value) -> Type | None:
        """Returns the storage type of the items of a list in a buffer, or None for any other value."""
        is_list = isinstance(value, View) and value.is_stored and value.buffer.name in self.lists
        return self.findings.contents[self.lists[value.buffer.name]].storage if is_list else None

    def name(self, stem: str) -> str:
        """Returns an unused name that starts with `stem`."""
        return self.names.new(stem)

    def count_statement(self) -> None:
        """Counts one translation of a user's statement, and enforces the limits on size and loop depth."""
        self.statements += 1
        if self.statements > MAX_STATEMENTS:
            raise Refusal(f"{TOO_LONG}, with its helpers inlined", "Use loops, or split it into several kernels.")
        if len(self.context.axes) > MAX_LOOP_DEPTH:
            raise Refusal(f"this lies inside more than {MAX_LOOP_DEPTH} loops")

    def emit(self, statement: Stmt) -> None:
        """Appends a statement to the current body, with the current line as its origin unless it has one."""
        self.scope.body.append(statement if statement.origin else replace(statement, origin=self.origin))

    def store(self, target: Load, value: Expr, is_array_sum: bool = False) -> None:
        """Emits a store of `value` to the element `target`."""
        if not target.indices:
            self.definitions.setdefault(target.buffer.name, []).append(value)
        self.emit(Store(target.buffer, target.indices, value, is_array_sum=is_array_sum))

    def allocate(
        self, stem: str, dtype: DType, shape: tuple[Index, ...] | None = None, scope: OpenBody | None = None
    ) -> Buffer:
        """Declares a temporary in the innermost loop, or in that of `scope`. Without a shape it holds a variable."""
        buffer = Buffer(self.name(stem.rstrip("'")), dtype, shape or ())
        temporaries = (scope or self.scope).temporaries
        temporaries.append(buffer)
        self._declarations[buffer.name] = temporaries
        (self.scalars if shape is None else self.arrays).add(buffer.name)
        if temporaries is not self.outermost.temporaries:
            self.in_loops.add(buffer.name)
        return buffer

    def move_declaration(self, name: str, scope: OpenBody) -> None:
        """Declares a temporary of an open loop in the loop of an outer scope instead."""
        if (old := self._declarations.get(name, scope.temporaries)) is not scope.temporaries:
            old.remove(buffer := next(each for each in old if each.name == name))
            scope.temporaries.append(buffer)
            self._declarations[name] = scope.temporaries
            if scope.temporaries is self.outermost.temporaries:
                self.in_loops.discard(name)
            for companion in [each for (owner, *_), each in self._companions.items() if owner == buffer]:
                self.move_declaration(companion.name, scope)

    def keep(self, stem: str, value: Expr) -> Load:
        """Evaluates an expression here, into a temporary that nothing else writes."""
        self.store(target := Load(self.allocate(stem, value.dtype), ()), value)
        self.sources[target.buffer.name] = parameters = self.parameters_in(value)
        if value.dtype == INT64 and any(content_of(name) in self._bounds for name in parameters):
            self.bound(target.buffer, self.interval(value))
        return target

    def keep_optional(self, value: Expr) -> Load:
        """Evaluates an expression here, into a temporary that is removed if nothing reads it."""
        kept = self.keep("case_part", value)
        self.optional.add(kept.buffer.name)
        return kept

    def companion(self, buffer: Buffer, key: Hashable, role: str, dtype: DType) -> Buffer:
        """Returns an optional temporary with the shape and the scope of `buffer`, one for each key and role."""
        if (buffer, key, role) not in self._companions:
            new = self._companions[buffer, key, role] = Buffer(self.name(f"{buffer.name}_{role}"), dtype, buffer.shape)
            self._declarations[new.name] = self._declarations[buffer.name]
            self._declarations[new.name].append(new)
            self.optional.add(new.name)
        return self._companions[buffer, key, role]

    def restart_if_outdated(self) -> None:
        """Restarts an outdated attempt. Call it before refusing something, since the next attempt may accept it."""
        if self.is_outdated:
            raise Restart

    def update(self, buffer: Buffer) -> None:
        """Records a store that the user has written, and refuses it if the buffer is sealed."""
        if buffer.name in self.sealed:
            raise self.sealed[buffer.name]
        self.updated.append(buffer.name)

    def seal(self, buffers: Iterable[Buffer], refusal: Refusal, since: int | None = None) -> None:
        """Forbids later stores to some buffers.

        In a loop, `since` is the length of `updated` at the loop's start. Stores after that point are refused too,
        because the next iteration repeats them.
        """
        for buffer in buffers:
            if since is not None and buffer.name in self.updated[since:]:
                raise refusal
            self.sealed[buffer.name] = refusal

    def hint(self, value: Index) -> int | None:
        """Evaluates an index at the hints of the sizes. Returns None if it depends on anything else."""
        hints = {size.name: size.hint for size in self.sizes}
        return evaluate(value, hints) if value.variables <= hints.keys() and not has_data(value) else None

    def tie(self, first: Index, second: Index) -> None:
        """Restarts with one symbolic size eliminated, if that makes two extents equal that are equal at the hints."""
        gap = first - second
        free = [
            size.name for size in self.sizes if size.name not in self.integers and gap.coefficient(size.name) in (1, -1)
        ]
        if free and self.hint(gap) == 0:
            values = {free[-1]: index(free[-1]) - gap * (gap.coefficient(free[-1]) or 0)}
            self.findings.items.clear()
            self.findings.sizes = {name: substitute(n, values) for name, n in self.findings.sizes.items()} | values
            self.findings.arrays.clear()
            raise Restart

    def check(self, claim: Expr, kind: FailureKind, problem: str) -> None:
        """Enforces a condition: when compiling or before the kernel runs if possible, and otherwise at this point."""
        if not (self.demand(claim, kind, problem) if is_affine(claim) else self._speculates_on(claim)):
            fail = Fail(self.failure(kind, problem), origin=self.origin)
            self.emit(fail if claim == FALSE else If(negation(claim), (fail,)))

    def fail(self, error: Raises) -> None:
        """Emits an error that CPython raises at this point, which some calls may not reach."""
        self.emit(Fail(self.failure(error.failure, error.problem)))

    def parameters_in(self, value: Expr) -> frozenset[str]:
        """Returns the integer parameters that a value is computed from."""
        return frozenset().union(*(self.sources.get(load.buffer.name, ()) for load in find(Load, value)))

    def bound(self, buffer: Buffer, bounds: Interval) -> None:
        """Records the bounds of an int64 temporary that is assigned only once."""
        low, high = (index(int(min(max(bound, limits(INT64)[0]), limits(INT64)[1]))) for bound in bounds)
        self._bounds[content_of(buffer.name)] = low, high

    def narrow(self, value: Expr, dtype: DType) -> None:
        """Restarts, specialized for calls in which the integer parameters that `value` is computed from fit a type."""
        if not all(self.sources.get(load.buffer.name) for load in find(Load, value)):
            return
        found = self.findings.bounds
        low, high = limits(dtype)
        before = dict(found)
        for name in self.parameters_in(value):
            old = found.get(name, limits(INT64))
            found[name] = max(low, old[0]), min(high, old[1])
        if found != before:
            self.findings.has_new_types = True
            self.findings.arrays.clear()
            raise Restart

    def specialize(self, value: Expr) -> None:
        """Restarts with the integer parameters that `value` depends on as constants or sizes, if any is not yet."""
        self.compile_in(self.parameters_in(value))

    def compile_in(self, parameters: Set[str]) -> None:
        """Restarts with some scalar parameters as constants or sizes, if any is not yet."""
        if new := parameters - self.findings.indexing:
            self.findings.indexing |= new
            self.findings.has_new_types = True
            self.findings.arrays.clear()
            raise Restart

    @contextmanager
    def nested(self, context: Context, own_temporaries: bool = False, branch: bool = False) -> Iterator[OpenBody]:
        """Collects the statements of an inner body."""
        outer = self.scope, self.context
        temporaries = [] if own_temporaries else self.scope.temporaries
        self.scope = OpenBody([], temporaries, self.scope.branch_depth + branch, dict(self.scope.measured))
        self.context = context
        try:
            yield self.scope
        finally:
            self.scope, self.context = outer

    def interval(self, value: Expr) -> Interval:
        """Returns the least and the greatest value that an expression can have here."""
        return value_interval(value, {**self.ranges, **self._bounds} if self._bounds else self.ranges)

    def counterexample(self, claim: Expr) -> dict[str, int] | None:
        """Returns values of the loops and sizes for which a claim may be false here, or None if it is proven."""
        given = (*self.context.conditions, *self.requirements, *self.limits)
        return None if claim == TRUE else counterexample(claim, self.ranges, given)

    def proves(self, claim: Expr) -> bool:
        """Tells whether a claim certainly holds here. Under speculation this may add a requirement on the sizes."""
        return self.counterexample(claim) is None or self._speculates_on(claim)

    def decided(self, condition: Expr) -> Expr:
        """Simplifies a branch's condition. Under speculation, a condition on the sizes alone becomes a constant."""
        if not self.is_on_sizes(condition):
            return condition
        holds = self._outcome(condition)
        return (TRUE if holds else FALSE) if self.speculates else condition

    def is_on_sizes(self, condition: Expr) -> bool:
        """Tells whether a condition depends on nothing but the sizes."""
        return is_on_sizes(condition, [size.name for size in self.sizes])

    def assume(self, condition: Expr) -> None:
        """Records a condition on the sizes, without which the program may differ from one for known sizes."""
        if not self.speculates:
            self.assumptions.append(condition)
            return
        problem = f"this kernel is compiled for sizes with {expr_text(condition)}"
        if not holds_at(condition, {size.name: size.hint for size in self.sizes}):
            raise Refusal(problem)
        if counterexample(condition, self._size_ranges, self.requirements) is not None:
            self.requirements.setdefault(condition, Requirement(condition, self.failure("range", problem)))

    def _outcome(self, condition: Expr) -> bool:
        """Tells whether a condition on the sizes holds at their hints, and assumes that answer from now on."""
        holds = holds_at(condition, {size.name: size.hint for size in self.sizes})
        self.assume(condition if holds else negation(condition))
        return holds

    def can_know(self, count: Index) -> bool:
        """Tells whether a count is a constant, or depends only on sizes about which facts may be assumed."""
        return not count.terms or (self.speculates and self.is_on_sizes(less(ZERO, count)))

    def divide(self, count: Index, period: int) -> tuple[Index, int]:
        """Returns the whole periods in a count that it `can_know`, and the rest, which it assumes to stay the same."""
        known = evaluate(count, {size.name: size.hint for size in self.sizes})
        rest = max(known, 0) % period
        if not count.terms:
            return index(known // period), rest
        if self._outcome(less(count, period)):
            self.assume(equal(count, rest) if rest else less(count, 1))
            return ZERO, rest
        self.assume(equal(count % period, rest))
        return count // period, rest

    def _speculates_on(self, claim: Expr) -> bool:
        """Tells whether a claim that cannot be proven for all sizes may be relied on, because it holds at the hints."""
        if self.is_on_sizes(claim):
            return self._outcome(claim) and self.speculates
        if not (self.speculates and self.sizes and is_affine(claim)) or self._depends_on_measures(claim):
            return False
        return self._outcome(negation(self._sizes_that_break(claim)))

    def _depends_on_measures(self, claim: Expr) -> bool:
        return not variables_of((claim, *self.context.constraints)).isdisjoint(self.measured)

    def _sizes_that_break(self, claim: Expr) -> Expr:
        limits = range_conditions(self._size_ranges)
        return project((negation(claim), *self.context.constraints, *limits), list(self._size_ranges), limits)

    def failure(self, kind: FailureKind, problem: str) -> Failure:
        """Returns a run-time error that quotes the current line."""
        return Failure(kind, message(problem, self.origin))

    def refusal(self, problem: str, kind: type[Error]) -> Refusal:
        """Returns the exception with which an array operator rejects the current statement."""
        return Refusal(problem, kind=kind)

    def demand(self, claim: Expr, kind: FailureKind, problem: str) -> bool:
        """Tries to enforce a claim before the kernel runs, by a proof or by a requirement on the sizes.

        Returns False if that could reject a valid call, so that the claim must be checked at run time. Refuses a claim
        that fails for all sizes.
        """
        if (example := self.counterexample(claim)) is None:
            return True
        if self.may_have_left or not self.context.certain or not is_affine(claim) or self._depends_on_measures(claim):
            return self._speculates_on(claim)
        bad = self._sizes_that_break(claim) if self.sizes else TRUE
        if bad == TRUE:
            values = [f"{name}={example[name]}" for name in self.context.names if name in claim.variables]
            where = f" at {', '.join(values)}" if values else ""
            raise Refusal(problem + where, kind=type(Failure(kind, "").exception()))
        self.requirements.setdefault(negation(bad), Requirement(negation(bad), self.failure(kind, problem)))
        return True
