"""The local variables of one call.

Each assignment gets a temporary of its own, unless its value is pure. Inside a loop or a branch that carries
a variable to later code, the variable is *pinned* instead: all its assignments go to one temporary, its home.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product

from tilewright.frontend.python.arrays import in_memory
from tilewright.frontend.python.builder import Builder, OpenBody
from tilewright.frontend.python.mixed_types import snapshot_cases
from tilewright.frontend.python.single_precision import float32_version
from tilewright.frontend.python.slots import Slot, record_types
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Iteration, Method, Scalar, Type, Value, View, is_known, is_number, like
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import Expr
from tilewright.ir.stmt import variables_of

Bindings = dict[str, Value]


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

    def put(self, value: Value) -> Value:
        """Stores the numbers in a value, and returns the value with those numbers read back from the home."""
        if isinstance(value, tuple):
            homes = (VariableHome(self.builder, self.scope, self.stem, (self.key, n)) for n in range(len(value)))
            return like(value, (self.items.setdefault(n, home).put(value[n]) for n, home in enumerate(homes)))
        if not is_number(value):
            return value
        builder = self.builder
        storage = record_types(builder, self.key, value)
        if self.slot is None or self.slot.place.dtype != storage.dtype:
            self.slot = Slot(builder, self.key, Load(builder.allocate(self.stem, storage.dtype, scope=self.scope), ()))
        self.slot.write(value)
        if builder.scope is self.scope and not builder.is_outdated:
            builder.flags.update(self.slot.flags)
        return self.slot.read(self.slot.variants_of(value))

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


class Variables:
    """Holds the values of one frame's local variables at the current point."""

    def __init__(self, builder: Builder, bindings: Bindings) -> None:
        self.builder = builder
        self.bindings = bindings
        self._homes: dict[str, VariableHome] = {}

    def read(self, name: str) -> Value:
        """Returns a variable's value, and refuses one that may not have any."""
        value = self.bindings.get(name, UnusableVariable("has no value yet", ""))
        if isinstance(value, UnusableVariable):
            raise Refusal(f"the variable {name} {value.problem}", value.advice)
        return value

    def assign(self, name: str, value: Value) -> None:
        """Assigns a variable, in its home if it is pinned."""
        if name not in self._homes or _is_compound(value):
            value = snapshot(self.builder, name, value)
        self.bindings[name] = self._homes[name].put(value) if name in self._homes else value

    def is_pinned(self, name: str) -> bool:
        """Tells whether all assignments to a variable currently go to one temporary."""
        return name in self._homes

    @contextmanager
    def pinning(self, names: Iterable[str], key: Hashable) -> Iterator[None]:
        """Pins some variables while a loop or a branch is translated."""
        new = sorted(set(names).difference(self._homes))
        for name in new:
            self._homes[name] = VariableHome(self.builder, self.builder.scope, name, (key, name))
            if name in self.bindings:
                self.bindings[name] = self._homes[name].put(self.bindings[name])
        yield
        for name in new:
            del self._homes[name]

    def join(self, paths: Sequence[Bindings]) -> None:
        """Sets the variables to their merged values at the point where these paths meet."""
        names = {name for path in paths for name in path}
        self.bindings = {name: self._joined(name, paths) for name in names}

    def _joined(self, name: str, paths: Sequence[Bindings]) -> Value:
        if not all(name in path for path in paths):
            return UnusableVariable("may have no value here", "Give it one before the loop or the if statement.")
        values = [path[name] for path in paths]
        first, *others = self._homes[name].joined(values) if name in self._homes else values
        if all(same_value(first, other) for other in others):
            return first
        unusable = (value for value in (first, *others) if isinstance(value, UnusableVariable))
        advice = "Give the arrays one shape and type, or index one array with a variable."
        return next(unusable, UnusableVariable("holds different arrays or objects depending on the path taken", advice))

    # The cases of the variables that a loop carries

    def start_iteration(self, loop: Hashable, names: Iterable[str]) -> None:
        """Gives each variable the cases that it has before a loop, and those that an iteration can leave it with."""

        def revise(slot: Slot, numbers: Sequence[Value]) -> Value:
            return slot.read(slot.variants_of(*numbers) | slot.repeated(loop))

        for name in self.bindings.keys() & names:
            (self.bindings[name],) = self._homes[name].revised([self.bindings[name]], revise)

    def end_iteration(self, loop: Hashable, names: Iterable[str], paths: Sequence[Bindings]) -> None:
        """Records the cases that an iteration leaves each variable with. A new one makes this attempt outdated."""

        def note(slot: Slot, numbers: Sequence[Value]) -> None:
            self.builder.is_outdated |= not slot.variants_of(*numbers) <= slot.repeated(loop)
            slot.repeated(loop).update(slot.variants_of(*numbers))

        for name, path in product(names, paths):
            self._homes[name].revised([path.get(name)], note)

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


def _is_compound(value: Value) -> bool:
    return isinstance(value, tuple | Iteration | Method | View)


def same_value(first: Value, second: Value) -> bool:
    """Tells whether two values are certainly the same object or the same symbolic value."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return type(first) is type(second) and len(first) == len(second) and all(map(same_value, first, second))
    return first is second or (type(first) is type(second) and not is_known(first) and bool(first == second))
