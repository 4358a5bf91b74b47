"""Variables to which a loop or a branch assigns another array.

Such a variable gets a buffer of its own, its *home*, into which each path copies the array at its end. NumPy would
share memory where this copies. So if the array also has another name, neither may be changed afterwards.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from tilewright.arrays.shapes import Shape, same_shape
from tilewright.frontend.python import lists
from tilewright.frontend.python.arrays import allocated, assign, check_type, copy_of
from tilewright.frontend.python.builder import Builder, Restart
from tilewright.frontend.python.choices import parts_of
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import ListLiteral, Type, Value, View, describe
from tilewright.frontend.python.variables import Bindings, is_numbers, same_value
from tilewright.ir.dtypes import DType
from tilewright.ir.index import has_data
from tilewright.ir.stmt import variables_of

_ADVICE = "Assign into it, as in x[:] = ..., or index one array with a variable, as in grids[t % 2]."


def _buffers(value: Value) -> Iterator[str]:
    return (part.buffer.name for part in parts_of(value) if isinstance(part, View))


def _is_plain(value: Value) -> bool:
    return isinstance(value, View) and value.mask is None


@dataclass
class CarriedArrays:
    """Gives homes to the array variables that one loop or branch assigns, and emits the copies into them."""

    builder: Builder
    key: Hashable
    carried: Collection[str]
    """The variables that the loop or branch assigns, and that are read afterwards."""
    dead: Collection[str]
    """The variables that it assigns, and that are not read afterwards."""
    inherited: Collection[str]
    """The temporaries that existed before the current call, to which its callers may refer."""
    homes: dict[str, View] = field(default_factory=dict)
    since: int | None = None
    """The length of `Builder.updated` at the start of the loop."""
    can_unroll: bool = False

    def enter(self, bindings: Bindings, can_unroll: bool, zeros: Collection[str] = ()) -> None:
        """Creates the homes before a loop, and copies the arrays into them.

        A sum of arrays may start from the number 0; `zeros` are the variables that hold it.
        """
        builder = self.builder
        self.can_unroll = can_unroll
        self.since = len(builder.updated)
        for name, (shape, dtype) in builder.findings.arrays.get(self.key, {}).items():
            home = self._create_home(name, shape, dtype)
            if name in zeros:
                assign(builder, home, 0)
                bindings[name] = home
        self.copy_to_homes(bindings)

    def join(self, paths: Sequence[Bindings]) -> bool:
        """Creates homes for the variables whose arrays differ between two sides of a branch. Returns whether any do."""
        for name in sorted(self.carried):
            first, second = (path.get(name) for path in paths)
            if _is_plain(first) and _is_plain(second) and first != second and isinstance(first, View):
                self._create_home(name, first.shape, self.builder.list_type(first) or first.dtype)
        return bool(self.homes)

    def _create_home(self, name: str, shape: Shape, kind: DType | Type) -> View:
        if isinstance(kind, Type):
            self.homes[name] = lists.new(self.builder, (self.key, name, list), shape, kind, name)
        else:
            self.homes[name] = allocated(self.builder, shape, kind, name)
        return self.homes[name]

    def copy_to_homes(self, bindings: Bindings) -> None:
        """Copies each variable's current array into its home, and binds the variable to that home."""
        builder = self.builder
        moved = {name: bindings[name] for name, home in self.homes.items() if bindings.get(name, home) != home}
        for name, value in moved.items():
            home = self.homes[name]
            is_list = lists.is_list(builder, home)
            if is_list != lists.is_list(builder, value):
                raise Refusal(f"the variable {name} holds a list, and also something else", "Use arrays throughout.")
            if is_list and isinstance(value, ListLiteral):
                raise Refusal(f"the variable {name} holds different lists, one of them a literal", "Use arrays.")
            if not _is_plain(value) or (value.dtype != home.dtype and not is_list):
                own = f"an array of {value.dtype}" if _is_plain(value) else describe(value)
                raise Refusal(
                    f"the variable {name} holds an array of {home.dtype}, and also {own}", "Give it one type."
                )
            check_type(value)
            same_shape(home.shape, value.shape, f"the arrays that the variable {name} holds must have one shape")
            if self._is_shared(name, bindings):
                problem = f"the variable {name} holds different arrays, one of which has another name and is changed"
                builder.seal([value.buffer, home.buffer], Refusal(problem, _ADVICE), self.since)
            builder.unordered.add(home.buffer.name)
        homes = [home.buffer.name for home in self.homes.values()]
        # An array that lies in a home could be overwritten. The first is copied before the rest, which are saved.
        in_homes = [name for name, value in moved.items() if value.buffer.name in homes]
        for name in in_homes[1:]:
            if lists.is_list(builder, moved[name]):
                moved[name] = lists.copy(builder, (self.key, name, "copy"), moved[name])
            else:
                moved[name] = copy_of(builder, moved[name], name)
        for name in dict.fromkeys([*in_homes[:1], *moved]):
            if lists.is_list(builder, moved[name]):
                lists.put(builder, self.homes[name], (), moved[name])
            else:
                assign(builder, self.homes[name], moved[name])
            bindings[name] = self.homes[name]

    def _is_shared(self, name: str, bindings: Bindings) -> bool:
        builder = self.builder
        buffer = bindings[name].buffer
        if buffer.name not in builder.arrays or buffer.name in self.inherited or buffer.name in builder.sealed:
            return True
        return any(
            buffer.name in _buffers(value)
            for other, value in bindings.items()
            if other != name and other not in self.dead
        )

    def check(self, before: Bindings, paths: Sequence[Bindings], exits: Sequence[Bindings]) -> None:
        """Restarts the translation if a loop has assigned another array to a variable that has no home."""
        changed = {
            name: path[name]
            for name in sorted(self.carried)
            for path in (*paths, *exits)
            if name in path and name not in self.homes
            if not (same_value(before[name], path[name]) if name in before else is_numbers(path[name]))
        }
        if not changed:
            return
        self.builder.restart_if_outdated()
        findings = self.builder.findings
        can_unroll = self.can_unroll and len(paths) == 1 and not exits and self.key not in findings.periods
        if can_unroll and (period := _period({name: before.get(name) for name in changed}, changed)):
            findings.periods[self.key] = period
            raise Restart
        known = {*self.builder.context.names, *(size.name for size in self.builder.sizes)}
        for name, value in changed.items():
            if not _is_plain(value) or not variables_of(value.shape) <= known or any(map(has_data, value.shape)):
                advice = (
                    "Only numbers, and arrays of one shape and type, can be carried from one iteration to the next."
                )
                raise Refusal(f"the loop changes what the variable {name} holds", advice)
            findings.arrays.setdefault(self.key, {})[name] = value.shape, self.builder.list_type(value) or value.dtype
        raise Restart


def _period(before: Bindings, after: Bindings) -> int | None:
    """Returns after how many iterations all arrays are back in their variables, if an iteration only permutes them."""
    sources = {name: next((other for other in before if before[other] == value), None) for name, value in after.items()}
    if set(sources.values()) != set(sources) or not all(map(_is_plain, after.values())):
        return None
    current = dict(sources)
    for period in count(1):
        if all(name == source for name, source in current.items()):
            return period
        current = {name: sources[str(source)] for name, source in current.items()}
    return None
