"""The local variables of one call.

Each assignment gets a temporary of its own, unless its value is pure. Inside a loop or a branch that carries
a variable to later code, the variable is *pinned* instead: all its assignments go to one temporary, its home.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product

from tilewright.frontend.python.arrays import in_memory
from tilewright.frontend.python.builder import Builder, OpenBody, Restart
from tilewright.frontend.python.choices import resolved
from tilewright.frontend.python.definite_assignment import MaybeUnset, PathFacts, check_set, on_all_paths, unbound
from tilewright.frontend.python.mixed_types import snapshot_cases
from tilewright.frontend.python.single_precision import float32_version
from tilewright.frontend.python.slots import Slot, record_types
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Choice,
    Iteration,
    Method,
    Scalar,
    Type,
    Value,
    View,
    is_known,
    is_number,
    like,
)
from tilewright.ir.dtypes import BOOL, FLOAT64
from tilewright.ir.expr import FALSE, TRUE, Load, Op, const, disjunction, negation
from tilewright.ir.index import Expr
from tilewright.ir.stmt import Store, variables_of
from tilewright.runtime.tuples import items_in

Bindings = dict[str, Value]
_FACTS = "facts'"
"""The key of the `PathFacts` among the bindings."""


@dataclass(frozen=True)
class UnusableVariable:
    """Marks a variable that has no single value here, with the error for reading it."""

    problem: str
    advice: str


@dataclass
class VariableHome:
    """Stores a pinned variable. Its temporary is declared at the first assignment, in the scope that pins it."""

    builder: Builder
    scope: OpenBody
    stem: str
    key: Hashable
    slot: Slot | None = None
    items: dict[int, "VariableHome"] = field(default_factory=dict)
    """The homes of a tuple's items."""
    is_set: Load | None = None
    """For a variable that may have no value when it is pinned, the flag that says whether it has one now."""
    is_none: Load | None = None
    """For a variable that a loop changes to or from None, the flag that says whether it is None now."""
    blanked: Load | None = None
    start: int = 0
    """How many statements its scope had when the variable was pinned."""

    def blank(self, model: Value) -> Value:
        """Gives the slots for the numbers in `model` defined contents from the start, and returns those contents."""
        if isinstance(model, tuple):
            return like(model, (self._item(n).blank(item) for n, item in enumerate(model)))
        contents = self.builder.findings.contents.get(self.key)
        if contents is None or not is_number(model):
            return model
        place = self._slot(contents.storage).place
        if self.blanked is not place:
            self.blanked = place
            self.scope.body.insert(
                self.start, Store(place.buffer, (), const(0, place.dtype), origin=self.builder.origin)
            )
        return Scalar(place, contents.storage.python)

    def holds(self, value: Value) -> bool:
        """Tells whether a value consists of the numbers in this home."""
        if isinstance(value, tuple):
            return all(self._item(n).holds(item) for n, item in enumerate(value))
        return isinstance(value, Scalar) and self.slot is not None and value.expr == self.slot.place

    def _item(self, n: int) -> "VariableHome":
        return self.items.setdefault(
            n, VariableHome(self.builder, self.scope, self.stem, (self.key, n), start=self.start)
        )

    def _slot(self, storage: Type) -> Slot:
        if self.slot is None or self.slot.place.dtype != storage.dtype:
            place = Load(self.builder.allocate(self.stem, storage.dtype, scope=self.scope), ())
            self.slot = Slot(self.builder, self.key, place)
        return self.slot

    def put(self, value: Value) -> Value:
        """Stores the numbers in a value, and returns the value with those numbers read back from the home."""
        if self.is_none and not isinstance(value, Choice):
            self.builder.store(self.is_none, const(value is None, BOOL))
        if isinstance(value, tuple):
            return like(value, (self._item(n).put(item) for n, item in enumerate(value)))
        if not is_number(value):
            return value
        builder = self.builder
        slot = self._slot(record_types(builder, self.key, value))
        slot.write(value)
        if builder.scope is self.scope and not builder.is_outdated:
            builder.flags.update(slot.flags)
        return slot.read(slot.variants_of(value))

    def revised(self, values: Sequence[Value], revise: Callable[[Slot, Sequence[Value]], Value]) -> list[Value]:
        """Takes the variable's value on each of several paths, and replaces each number in them.

        `revise` gets the slot and that number on all paths, and returns the replacement.
        """
        if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
            columns = [
                self.items[n].revised(column, revise) if n in self.items else column
                for n, column in enumerate(zip(*values, strict=True))
            ]
            return [like(value, (column[path] for column in columns)) for path, value in enumerate(values)]
        if self.slot is None or not all(isinstance(value, Scalar) for value in values):
            return list(values)
        return [revise(self.slot, values)] * len(values)

    def joined(self, values: Sequence[Value]) -> list[Value]:
        """Merges the variable's values where paths meet, so that each number has the cases of all paths."""

        def revise(slot: Slot, numbers: Sequence[Value]) -> Value:
            conditions = variables_of(case.condition for case in numbers[0].cases)
            if all(each is numbers[0] for each in numbers) and conditions <= self.builder.ranges.keys():
                return numbers[0]
            return slot.read(slot.variants_of(*numbers))

        return self.revised(values, revise)


def snapshot(builder: Builder, stem: str, value: Value) -> Value:
    """Evaluates a value now, into temporaries if necessary, so that later stores cannot change its numbers."""
    if isinstance(value, tuple) and not is_known(value):
        return like(value, (snapshot(builder, stem, item) for item in value))
    if isinstance(value, slice):
        return slice(*snapshot(builder, stem, (value.start, value.stop, value.step)))
    if isinstance(value, Method):
        return Method(snapshot(builder, stem, value.owner), value.name)
    if isinstance(value, Iteration) and not value.reusable:
        raise Refusal("an iterator cannot be kept in a variable", "Write it in the for statement.")
    if isinstance(value, View):
        return in_memory(builder, value, stem)
    if not isinstance(value, Scalar):
        return value
    kept = Scalar(value.expr if value.pure else builder.keep(stem, value.expr), value.python)
    is_python_float = value.type == Type(FLOAT64, True) and isinstance(value.expr, Op)
    if is_python_float and (single := float32_version(builder, value.expr)):
        builder.singles[kept.expr] = builder.keep(stem, single)
    return snapshot_cases(builder, value, kept) if value.cases else kept


@dataclass(frozen=True)
class Fork:
    """Describes the branch whose two sides are joined, or the loop whose exits are."""

    live: Collection[str]
    """The variables that it assigns, and that are read afterwards."""
    tests: Callable[[], Sequence[Expr]]
    """Returns the condition of each path, in a form that later stores cannot change. The last is for all others."""
    condition: Expr | None = None
    """That of a branch."""


class Variables:
    """Holds the values of one frame's local variables at the current point."""

    def __init__(self, builder: Builder, bindings: Bindings) -> None:
        self.builder = builder
        self.bindings = bindings
        self._homes: dict[str, VariableHome] = {}

    @property
    def _facts(self) -> PathFacts:
        return _facts_of(self.bindings)

    def peek(self, name: str) -> Value:
        """Returns what a variable holds on this path if it has a value, without checking that it has."""
        return resolved(self.builder, self.bindings.get(name), self._facts.conditions)

    def may_be_unset(self, name: str) -> bool:
        """Tells whether a variable has a value on only some of the paths that lead here."""
        return name in self._facts.unset

    def read(self, name: str) -> Value:
        """Returns a variable's value, and checks that it has one."""
        if name not in self.bindings or self.may_be_unset(name):
            self.builder.maybe_unset.add(name)
            if name not in self.bindings:
                raise unbound(name)
            check_set(self.builder, name, self._facts.unset[name])
        if isinstance(value := self.peek(name), UnusableVariable):
            raise Refusal(f"the variable {name} {value.problem}", value.advice)
        return value

    def assign(self, name: str, value: Value) -> None:
        """Assigns a variable, in its home if it is pinned."""
        home = self._homes.get(name)
        if not home or _is_compound(value):
            value = snapshot(self.builder, name, value)
        was_set = name in self.bindings and not self.may_be_unset(name)
        self.bindings[name] = home.put(value) if home else value
        if home and home.is_none:
            self._forget(home.is_none)
        if not was_set:
            self._note(name, None)
            if home and home.is_set:
                self.builder.store(home.is_set, TRUE)

    def delete(self, name: str) -> None:
        """Translates `del name`."""
        self.bindings[name] = UnusableVariable("has been deleted", "")

    def assume(self, condition: Expr, assigned: Collection[str]) -> None:
        """Takes one side of the choices on a condition. The `assigned` variables stop being choices."""
        self.bindings[_FACTS] = replace(self._facts, conditions=self._facts.conditions | {condition})
        for name in sorted(assigned):
            if isinstance(self.bindings.get(name), Choice):
                self.bindings[name] = self._homes[name].put(self.peek(name))

    def _forget(self, flag: Expr) -> None:
        self.bindings[_FACTS] = replace(self._facts, conditions=self._facts.conditions - {flag, negation(flag)})

    def is_changing(self, condition: Expr) -> bool:
        """Tells whether the condition of a choice is a flag that an assignment may change."""
        return any(home.is_none == condition for home in self._homes.values())

    def _note(self, name: str, state: MaybeUnset | None) -> None:
        self.bindings[_FACTS] = self._facts.with_variable(name, state)

    def is_pinned(self, name: str) -> bool:
        """Tells whether all assignments to a variable currently go to one temporary."""
        return name in self._homes

    @contextmanager
    def pinning(self, names: Iterable[str], key: Hashable) -> Iterator[None]:
        """Pins some variables while a loop or a branch is translated."""
        builder = self.builder
        new = sorted(set(names).difference(self._homes))
        for name in new:
            home = self._homes[name] = VariableHome(
                builder, builder.scope, name, (key, name), start=len(builder.scope.body)
            )
            state = self._facts.unset.get(name)
            if home.key in builder.findings.optional:
                home.is_none = Load(builder.allocate(f"{name}_is_none", BOOL), ())
                builder.store(home.is_none, TRUE)
            if name in self.bindings:
                self.bindings[name] = home.put(self.bindings[name])
            if state or name not in self.bindings:
                home.is_set = Load(builder.allocate(f"has_{name}", BOOL), ())
                builder.optional.add(home.is_set.buffer.name)
                builder.store(home.is_set, state.flag if state else FALSE)
                self._note(name, state and replace(state, flag=home.is_set))
        try:
            yield
        finally:
            for name in new:
                del self._homes[name]

    def join(self, paths: Sequence[Bindings], branch: Fork | None = None) -> None:
        """Sets the variables to their merged values at the point where these paths meet."""
        facts = [_facts_of(path) for path in paths]
        conditions = frozenset.intersection(*(each.conditions for each in facts)) if paths else frozenset()
        self.bindings = {_FACTS: PathFacts(conditions)}
        for name in sorted({name for path in paths for name in path} - {_FACTS}):
            values = [path[name] for path in paths if name in path]
            state = next((each.unset[name] for each in facts if name in each.unset), None)
            if len(values) < len(paths):
                home = self._homes.get(name)
                if not home or not home.is_set:  # nothing reads it
                    continue
                if not state:
                    home.blank(values[0])
                state = MaybeUnset(home.is_set)
            if state:
                claims = [each.certainly_set(name, path) for each, path in zip(facts, paths, strict=True)]
                certainly = on_all_paths(self.builder, claims, branch.condition if branch else None)
                self._note(name, replace(state, certainly=certainly))
            self.bindings[name] = self._joined(name, values, branch if len(values) == len(paths) else None)

    def _joined(self, name: str, values: Sequence[Value], branch: Fork | None) -> Value:
        home = self._homes.get(name)
        if home and home.is_none and (numbers := _beside_none(values)) and all(map(home.holds, numbers)):
            return Choice(home.is_none, None, home.joined(numbers)[0])
        first, *others = home.joined(values) if home else values
        if all(same_value(first, other) for other in others):
            return first
        if unusable := [value for value in (first, *others) if isinstance(value, UnusableVariable)]:
            return unusable[0]
        if branch and name in branch.live:
            tests, sides = branch.tests(), [first, *others]
            if all(same_value(side, sides[-1]) for side in sides[len(tests) - 1 :]):
                return _any_of(tests, sides[: len(tests)])
        advice = "Give the arrays one shape and type, or index one array with a variable."
        return UnusableVariable("holds different arrays or objects depending on the path taken", advice)

    # The variables that a loop carries

    def start_iteration(
        self, loop: Hashable, names: Collection[str], arrays: Mapping[str, Value], is_later: Expr
    ) -> None:
        """Gives each variable the cases that it has before a loop, and those that an iteration can leave it with.

        One that only the loop assigns gets its home, among the `arrays` or its own. It is taken to have a value
        wherever the iteration `is_later` than the first, until `end_iteration` finds otherwise.
        """
        findings = self.builder.findings

        def revise(slot: Slot, numbers: Sequence[Value]) -> Value:
            return slot.read(slot.variants_of(*numbers) | slot.repeated(loop))

        for name in sorted(names):
            home = self._homes[name]
            if name not in self.bindings and home.is_set and (name in arrays or (loop, name) in findings.set_inside):
                self.bindings[name] = arrays.get(name) or home.blank(findings.set_inside[loop, name])
                self._note(name, MaybeUnset(home.is_set))
            if (state := self._facts.unset.get(name)) and (loop, name) not in findings.set_late:
                self._note(name, replace(state, certainly=disjunction([state.certainly, is_later])))
            if name in self.bindings and home.is_none:
                value = home.blank(findings.optional[home.key]) if self.bindings[name] is None else self.bindings[name]
                self.bindings[name] = Choice(home.is_none, None, *home.revised([value], revise))
                self._forget(home.is_none)
            elif name in self.bindings:
                (self.bindings[name],) = home.revised([self.bindings[name]], revise)

    def end_iteration(self, loop: Hashable, names: Collection[str], start: Bindings, paths: Sequence[Bindings]) -> None:
        """Records what an iteration leaves in each variable. Anything that its `start` lacked outdates this attempt."""
        builder, findings = self.builder, self.builder.findings

        def note(slot: Slot, numbers: Sequence[Value]) -> None:
            builder.is_outdated |= not slot.variants_of(*numbers) <= slot.repeated(loop)
            slot.repeated(loop).update(slot.variants_of(*numbers))

        for name, path in product(sorted(names), paths):
            for value in _sides([path.get(name)]):
                self._homes[name].revised([value], note)
            if name not in builder.maybe_unset:
                continue
            if name not in start and is_numbers(path.get(name)) and (loop, name) not in findings.set_inside:
                findings.set_inside[loop, name] = path[name]
                builder.is_outdated = True
            is_guessed = name in _facts_of(start).unset and (loop, name) not in findings.set_late
            if is_guessed and builder.counterexample(_facts_of(path).certainly_set(name, path)) is not None:
                findings.set_late.add((loop, name))
                builder.is_outdated = True

    def optional(self, names: Collection[str], paths: Sequence[Bindings]) -> set[str]:
        """Returns the variables that are None on some of a loop's paths, and numbers on the others.

        Restarts if one has no flag for that yet.
        """
        sides = {name: _beside_none([path[name] for path in paths if name in path]) for name in names}
        found = {name: numbers for name, numbers in sides.items() if numbers}
        if new := {home.key: found[name][0] for name in found if not (home := self._homes[name]).is_none}:
            self.builder.findings.optional |= new
            raise Restart
        return set(found)

    def end_loop(self, loop: Hashable, names: Iterable[str], before: Bindings, is_skipped: Expr) -> None:
        """Simplifies the conditions of cases after a loop without `break`.

        If every iteration replaces a variable's starting case, that case holds exactly when the loop `is_skipped`.
        """

        def revise(slot: Slot, numbers: Sequence[Value]) -> Value:
            start = slot.variants_of(numbers[1])
            if len(start) > 1 or start <= slot.repeated(loop):
                return numbers[0]
            return slot.read(slot.variants_of(numbers[0]), dict.fromkeys(start, is_skipped))

        for name in (self.bindings.keys() & before.keys()).intersection(names):
            self.bindings[name], _ = self._homes[name].revised([self.bindings[name], before[name]], revise)


def _any_of(tests: Sequence[Expr], values: Sequence[Value]) -> Value:
    """Returns the choice of the value whose test holds, with one side for all that are the same."""
    rest = [(test, value) for test, value in zip(tests, values, strict=False) if not same_value(value, values[-1])]
    if not rest:
        return values[-1]
    same = [test for test, value in rest if same_value(value, rest[0][1])]
    others = [pair for pair in rest if not same_value(pair[1], rest[0][1])]
    return Choice(disjunction(same), rest[0][1], _any_of(*zip(*others, (TRUE, values[-1]), strict=True)))


def _facts_of(bindings: Bindings) -> PathFacts:
    return bindings.get(_FACTS) or PathFacts()


def is_numbers(value: Value) -> bool:
    """Tells whether a pinned variable's value is a number, or a tuple of nothing else."""
    return all(map(is_numbers, value)) if isinstance(value, tuple) else isinstance(value, Scalar)


def _sides(values: Sequence[Value]) -> list[Value]:
    return [
        side for own in values for side in (_sides([own.then, own.otherwise]) if isinstance(own, Choice) else [own])
    ]


def _beside_none(values: Sequence[Value]) -> list[Value]:
    """Returns the other sides of some values, if one side is None and the others are numbers or tuples of one form."""
    sides = _sides(values)
    others = [side for side in sides if side is not None]
    forms = {tuple(path for path, _ in items_in(side)) for side in others}
    return others if len(others) < len(sides) and len(forms) == 1 and all(map(is_numbers, others)) else []


def _is_compound(value: Value) -> bool:
    return isinstance(value, tuple | Iteration | Method | View)


def same_value(first: Value, second: Value) -> bool:
    """Tells whether two values are certainly the same object or the same symbolic value."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return type(first) is type(second) and len(first) == len(second) and all(map(same_value, first, second))
    return first is second or (type(first) is type(second) and not is_known(first) and bool(first == second))
