"""The local variables of one call.

Each assignment gets a temporary of its own, unless its value is pure. Inside a loop or a branch that carries
a variable to later code, the variable is *pinned* instead: all its assignments go to one temporary, its home.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Load, Op
from tilewright.language.python.arithmetic import common_type
from tilewright.language.python.arrays import in_memory
from tilewright.language.python.builder import Builder, Restart, Scope
from tilewright.language.python.conversions import convert, in_float32
from tilewright.language.python.source import Refusal
from tilewright.language.python.values import Iteration, Scalar, Value, View, is_known, is_number, like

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
    value: Scalar | None = None
    items: dict[int, "Home"] = field(default_factory=dict)
    """The homes of a tuple's items."""

    def put(self, value: Value) -> Value:
        """Stores the numbers in a value, and returns it with these read from here."""
        if isinstance(value, tuple):
            homes = (Home(self.builder, self.scope, self.stem, (self.key, n)) for n in range(len(value)))
            return like(value, (self.items.setdefault(n, home).put(value[n]) for n, home in enumerate(homes)))
        if not is_number(value):
            return value
        builder, types = self.builder, self.builder.findings.types
        own = common_type([value])
        types[self.key] = joined = types.get(self.key, own).join(own)
        if self.value is None:
            self.value = Scalar(Load(builder.allocate(self.stem, joined.dtype, scope=self.scope), ()), joined.python)
        if self.value.type != joined:
            raise Restart
        assert isinstance(self.value.expr, Load)
        builder.store(self.value.expr, convert(builder, value, joined.dtype))
        return self.value


def settled(builder: Builder, stem: str, value: Value) -> Value:
    """A value that later stores cannot change."""
    if isinstance(value, tuple) and not is_known(value):
        return like(value, (settled(builder, stem, item) for item in value))
    if isinstance(value, Iteration) and not value.reusable:
        raise Refusal("an iterator cannot be kept in a variable", "Write it in the for statement.")
    if isinstance(value, View):
        return in_memory(builder, value, stem)
    if isinstance(value, Scalar) and not value.pure:
        kept = builder.keep(stem, value.expr)
        if (
            value.python
            and value.dtype == FLOAT64
            and isinstance(value.expr, Op)
            and (single := in_float32(builder, value.expr))
        ):
            builder.singles[kept] = builder.keep(stem, single)
        return Scalar(kept, value.python)
    return value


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
        self.bindings = {name: _joined(name, paths) for name in names}


def _is_plural(value: Value) -> bool:
    return isinstance(value, tuple | Iteration | View)


def same_value(first: Value, second: Value) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return type(first) is type(second) and len(first) == len(second) and all(map(same_value, first, second))
    return first is second or (type(first) is type(second) and not is_known(first) and bool(first == second))


def _joined(name: str, paths: Sequence[Bindings]) -> Value:
    if not all(name in path for path in paths):
        return Unusable("may have no value here", "Give it one before the loop or the if statement.")
    first, *others = (path[name] for path in paths)
    if all(same_value(first, other) for other in others):
        return first
    unusable = (value for value in (first, *others) if isinstance(value, Unusable))
    advice = "Give the arrays one shape and type, or index one array with a variable."
    return next(unusable, Unusable("holds different arrays or objects depending on the path taken", advice))
