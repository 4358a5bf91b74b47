"""The local variables of one call.

Each assignment gets a temporary of its own, unless its value is pure. Inside a loop or a branch that carries
a variable to later code, the variable is *pinned* instead: all its assignments go to one temporary, its home.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product

from tilewright.frontend.python.arrays import in_memory
from tilewright.frontend.python.builder import Builder, Scope
from tilewright.frontend.python.mixed import kept_cases
from tilewright.frontend.python.narrowing import single_of
from tilewright.frontend.python.slots import Slot, learn
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Iteration, Method, Scalar, Type, Value, View, is_known, is_number, like
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import Expr
from tilewright.ir.stmt import variables_of

Bindings = dict[str, Value]


@dataclass(frozen=True)
class Unusable:
    """A variable that has no one value here."""

    problem: str
    advice: str


@dataclass
class Home:
    """Where a pinned variable lives. It is made for the first number that it gets, in the scope that pins it."""

    builder: Builder
    scope: Scope
    stem: str
    key: Hashable
    slot: Slot | None = None
    items: dict[int, "Home"] = field(default_factory=dict)
    """The homes of a tuple's items."""

    def put(self, value: Value) -> Value:
        """Stores the numbers in a value, and returns it with these read from here."""
        if isinstance(value, tuple):
            homes = (Home(self.builder, self.scope, self.stem, (self.key, n)) for n in range(len(value)))
            return like(value, (self.items.setdefault(n, home).put(value[n]) for n, home in enumerate(homes)))
        if not is_number(value):
            return value
        builder, storage = self.builder, learn(self.builder, self.key, value)
        if self.slot is None or self.slot.place.dtype != storage.dtype:
            self.slot = Slot(builder, self.key, Load(builder.allocate(self.stem, storage.dtype, scope=self.scope), ()))
        self.slot.write(value)
        if builder.scope is self.scope and not builder.is_outdated:
            builder.flags.update(self.slot.flags)
        return self.slot.read(self.slot.variants_of(value))

    def revised(self, values: Sequence[Value], revise: Callable[[Slot, Sequence[Value]], Value]) -> list[Value]:
        """Given what it holds on several paths, replaces each number by what `revise` makes of it on all paths."""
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
        """Where paths meet, each number has the cases that it has on any of them."""

        def revise(slot: Slot, numbers: Sequence[Value]) -> Value:
            conditions = variables_of(case.condition for case in numbers[0].cases)
            if all(each is numbers[0] for each in numbers) and conditions <= self.builder.ranges.keys():
                return numbers[0]
            return slot.read(slot.variants_of(*numbers))

        return self.revised(values, revise)


def settled(builder: Builder, stem: str, value: Value) -> Value:
    """A value that later stores cannot change."""
    if isinstance(value, tuple) and not is_known(value):
        return like(value, (settled(builder, stem, item) for item in value))
    if isinstance(value, slice):
        return slice(*settled(builder, stem, (value.start, value.stop, value.step)))
    if isinstance(value, Method):
        return Method(settled(builder, stem, value.owner), value.name)
    if isinstance(value, Iteration) and not value.reusable:
        raise Refusal("an iterator cannot be kept in a variable", "Write it in the for statement.")
    if isinstance(value, View):
        return in_memory(builder, value, stem)
    if not isinstance(value, Scalar):
        return value
    kept = Scalar(value.expr if value.pure else builder.keep(stem, value.expr), value.python)
    is_python_float = value.type == Type(FLOAT64, True) and isinstance(value.expr, Op)
    if is_python_float and (single := single_of(builder, value.expr)):
        builder.singles[kept.expr] = builder.keep(stem, single)
    return kept_cases(builder, value, kept) if value.cases else kept


class Variables:
    def __init__(self, builder: Builder, bindings: Bindings) -> None:
        self.builder = builder
        self.bindings = bindings
        self._homes: dict[str, Home] = {}

    def read(self, name: str) -> Value:
        value = self.bindings.get(name, Unusable("has no value yet", ""))
        if isinstance(value, Unusable):
            raise Refusal(f"the variable {name} {value.problem}", value.advice)
        return value

    def assign(self, name: str, value: Value) -> None:
        if name in self._homes:
            self.bindings[name] = self._homes[name].put(
                settled(self.builder, name, value) if _is_plural(value) else value
            )
        else:
            self.bindings[name] = settled(self.builder, name, value)

    def is_pinned(self, name: str) -> bool:
        return name in self._homes

    @contextmanager
    def pinning(self, names: Iterable[str], key: Hashable) -> Iterator[None]:
        new = sorted(set(names).difference(self._homes))
        for name in new:
            self._homes[name] = Home(self.builder, self.builder.scope, name, (key, name))
            if name in self.bindings:
                self.bindings[name] = self._homes[name].put(self.bindings[name])
        yield
        for name in new:
            del self._homes[name]

    def join(self, paths: Sequence[Bindings]) -> None:
        """Continues from where these paths meet."""
        names = {name for path in paths for name in path}
        self.bindings = {name: self._joined(name, paths) for name in names}

    def _joined(self, name: str, paths: Sequence[Bindings]) -> Value:
        if not all(name in path for path in paths):
            return Unusable("may have no value here", "Give it one before the loop or the if statement.")
        values = [path[name] for path in paths]
        first, *others = self._homes[name].joined(values) if name in self._homes else values
        if all(same_value(first, other) for other in others):
            return first
        unusable = (value for value in (first, *others) if isinstance(value, Unusable))
        advice = "Give the arrays one shape and type, or index one array with a variable."
        return next(unusable, Unusable("holds different arrays or objects depending on the path taken", advice))

    # The cases of the variables that a loop carries

    def start_iteration(self, loop: Hashable, names: Iterable[str]) -> None:
        """A variable is as it was before the loop, or as an earlier iteration has left it."""

        def revise(slot: Slot, numbers: Sequence[Value]) -> Value:
            return slot.read(slot.variants_of(*numbers) | slot.repeated(loop))

        for name in self.bindings.keys() & names:
            (self.bindings[name],) = self._homes[name].revised([self.bindings[name]], revise)

    def end_iteration(self, loop: Hashable, names: Iterable[str], paths: Sequence[Bindings]) -> None:
        def note(slot: Slot, numbers: Sequence[Value]) -> None:
            self.builder.is_outdated |= not slot.variants_of(*numbers) <= slot.repeated(loop)
            slot.repeated(loop).update(slot.variants_of(*numbers))

        for name, path in product(names, paths):
            self._homes[name].revised([path.get(name)], note)

    def end_loop(self, loop: Hashable, names: Iterable[str], before: Bindings, is_skipped: Expr) -> None:
        """A starting value that each iteration replaces remains exactly if the loop, which has no break, is empty."""

        def revise(slot: Slot, numbers: Sequence[Value]) -> Value:
            start = slot.variants_of(numbers[1])
            if len(start) > 1 or start <= slot.repeated(loop):
                return numbers[0]
            return slot.read(slot.variants_of(numbers[0]), dict.fromkeys(start, is_skipped))

        for name in (self.bindings.keys() & before.keys()).intersection(names):
            self.bindings[name], _ = self._homes[name].revised([self.bindings[name], before[name]], revise)


def _is_plural(value: Value) -> bool:
    return isinstance(value, tuple | Iteration | Method | View)


def same_value(first: Value, second: Value) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return type(first) is type(second) and len(first) == len(second) and all(map(same_value, first, second))
    return first is second or (type(first) is type(second) and not is_known(first) and bool(first == second))
