"""Variables to which a loop or a branch assigns another array.

Such a variable gets a buffer of its own, its *home*, into which each path copies the array at its end. NumPy would
share memory where this copies. So if the array also has another name, neither may be changed afterwards.

An axis along which a loop's arrays differ has a measured size in the home. Lists that differ get a growing list.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import cast

from tilewright.arrays.shapes import Shape, expect, same_extent
from tilewright.frontend.python import growing, lists
from tilewright.frontend.python.arrays import allocated, assign, check_type, copy_of
from tilewright.frontend.python.builder import Builder, Restart
from tilewright.frontend.python.choices import memory_of, resolved
from tilewright.frontend.python.measuring import hint_for, measure, new_size, resize
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Choice, GrowingList, Type, Value, View, describe
from tilewright.frontend.python.variables import Bindings, is_numbers, same_value
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import equal, is_affine, negation
from tilewright.ir.index import ZERO, Expr, Index, has_data
from tilewright.ir.measures import size_variable
from tilewright.ir.stmt import If

_ADVICE = "Assign into it, as in x[:] = ..., or index one array with a variable, as in grids[t % 2]."
_LEAST_HINT = 256
"""An array that starts short is likely to grow."""


def _name_of(value: Value) -> str:
    return str(next(memory_of(value)))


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
    homes: dict[str, Value] = field(default_factory=dict)
    unchanged: dict[str, View] = field(default_factory=dict)
    """The homes with measured sizes as an iteration sees them, whose shapes stay when the homes change theirs."""
    since: int | None = None
    """The length of `Builder.updated` at the start of the loop."""
    can_unroll: bool = False
    is_single: bool = True
    """Whether it is one loop, and not a nest."""

    def enter(self, bindings: Bindings, can_unroll: bool, zeros: Collection[str] = ()) -> None:
        """Creates the homes before a loop, and copies the arrays into them.

        A sum of arrays may start from the number 0; `zeros` are the variables that hold it.
        """
        builder = self.builder
        self.can_unroll = can_unroll
        self.since = len(builder.updated)
        for name in sorted(self.carried):
            if (self.key, name) in builder.findings.growing:
                self.homes[name] = growing.new_list(builder, (self.key, name))
        for name, (shape, dtype) in builder.findings.arrays.get(self.key, {}).items():
            home = self._create_home(name, self._shape_for(name, shape, bindings.get(name)), dtype)
            if name in zeros:
                assign(builder, home, 0)
                bindings[name] = home
        self.copy_to_homes(bindings)

    def _shape_for(self, name: str, shape: Sequence[Index | None], first: Value) -> Shape:
        """Returns the shape of a loop's home. An extent of None is that of the `first` array, unless it varies."""
        builder = self.builder
        varying = builder.findings.varying.setdefault((self.key, name), set())
        given = first.shape if _is_plain(first) and first.rank == len(shape) else [None] * len(shape)
        result = []
        for axis, (extent, own) in enumerate(zip(shape, given, strict=True)):
            if axis in varying or not (extent := extent or own) or has_data(extent):
                varying.add(axis)
                extent = new_size(builder, f"{name}_length", max(hint_for(builder, own), _LEAST_HINT))
            result.append(extent)
        return tuple(result)

    def start_iteration(self, bindings: Bindings) -> None:
        """Gives the variables whose shapes vary the sizes that they have in this iteration."""
        for name, home in self.homes.items():
            if (varying := self._varying(name)) and bindings.get(name) == home:
                shape = (measure(self.builder, n) if axis in varying else n for axis, n in enumerate(home.shape))
                bindings[name] = self.unchanged[name] = replace(home, shape=tuple(shape))

    def _varying(self, name: str) -> Collection[int]:
        is_list = isinstance(self.homes[name], GrowingList)
        return () if is_list else self.builder.findings.varying.get((self.key, name), ())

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
            self.builder.sites[self.homes[name].buffer.name] = self.key, name
        else:
            self.homes[name] = allocated(self.builder, shape, kind, name)
        return cast(View, self.homes[name])

    def copy_to_homes(self, bindings: Bindings) -> None:
        """Copies each variable's current array into its home, and binds the variable to that home."""
        builder = self.builder
        if choice := next((each for each in map(bindings.get, self.homes) if isinstance(each, Choice)), None):
            self._copy_each_side(bindings, choice.condition)
            return
        bindings |= {name: self.homes[name] for name, view in self.unchanged.items() if bindings[name] == view}
        moved = {name: bindings[name] for name, home in self.homes.items() if bindings.get(name, home) != home}
        for name, value in moved.items():
            self._check_fit(name, value)
            if self._is_shared(name, bindings):
                problem = f"the variable {name} holds different arrays, one of which has another name and is changed"
                shared = map(size_variable, [_name_of(value), _name_of(self.homes[name])])
                builder.seal(shared, Refusal(problem, _ADVICE), self.since)
            builder.unordered.add(_name_of(self.homes[name]))
        # An array that lies in a home could be overwritten. The first is copied before the rest, which are saved.
        in_homes = [name for name, value in moved.items() if _name_of(value) in map(_name_of, self.homes.values())]
        first = [name for name in in_homes[:1] if isinstance(moved[name], View) and not self._varying(name)]
        for name in in_homes[len(first) :]:
            if isinstance(moved[name], GrowingList):
                moved[name] = growing.new_list(builder, (self.key, name, "copy"), moved[name])
            elif lists.is_list(builder, moved[name]):
                moved[name] = lists.copy(builder, (self.key, name, "copy"), moved[name])
            else:
                moved[name] = copy_of(builder, moved[name], name)
        for name in dict.fromkeys([*first, *moved]):
            self._copy(name, moved[name])
            bindings[name] = self.homes[name]

    def _copy_each_side(self, bindings: Bindings, condition: Expr) -> None:
        builder = self.builder
        bodies = []
        for given in condition, negation(condition):
            with builder.nested(builder.context.given(given), branch=True) as scope:
                self.copy_to_homes({name: resolved(builder, value, [given]) for name, value in bindings.items()})
            bodies.append(tuple(scope.body))
        builder.emit(If(condition, *bodies))
        bindings |= {name: home for name, home in self.homes.items() if name in bindings}

    def _check_fit(self, name: str, value: Value) -> None:
        """Makes sure that a value can be copied into its variable's home. A loop restarts with another if it cannot."""
        builder, home = self.builder, self.homes[name]
        is_list = growing.is_any_list(builder, home)
        if is_list != growing.is_any_list(builder, value):
            raise Refusal(f"the variable {name} holds a list, and also something else", "Use arrays throughout.")
        if isinstance(home, GrowingList):
            growing.as_growing(builder, value)
            return
        if is_list and not isinstance(value, View):
            growing.make_growing(builder, (self.key, name))
        if not _is_plain(value) or (value.dtype != home.dtype and not is_list):
            own = f"an array of {value.dtype}" if _is_plain(value) else describe(value)
            raise Refusal(f"the variable {name} holds an array of {home.dtype}, and also {own}", "Give it one type.")
        check_type(value)
        problem = f"the arrays that the variable {name} holds must have one shape"
        expect(home.rank == value.rank, f"the arrays that the variable {name} holds must have one number of axes")
        for axis, (room, extent) in enumerate(zip(home.shape, value.shape, strict=True)):
            if axis in self._varying(name):
                continue
            if builder.hint(room - extent) != 0 and builder.counterexample(equal(room, extent)) is not None:
                if is_list:
                    growing.make_growing(builder, (self.key, name))
                builder.findings.varying.setdefault((self.key, name), set()).add(axis)
                raise Restart
            same_extent(room, extent, problem)

    def _copy(self, name: str, value: Value) -> None:
        builder, home = self.builder, self.homes[name]
        if isinstance(home, growing.StoredList):
            home.set_size(ZERO)
            home.extend(value, is_own=True)
        elif lists.is_list(builder, value):
            lists.put(builder, home, (), value)
        else:
            shape = list(home.shape)
            for axis in sorted(self._varying(name)):
                extent = value.shape[axis]
                shape[axis] = extent if is_affine(extent) else measure(builder, extent)
                resize(builder, home.shape[axis], shape[axis])
            assign(builder, replace(home, shape=tuple(shape)), value)

    def _is_shared(self, name: str, bindings: Bindings) -> bool:
        builder = self.builder
        own = _name_of(bindings[name])
        if own not in builder.arrays or own in self.inherited or own in builder.sealed or own in builder.pools:
            return True
        others = (value for other, value in bindings.items() if other != name and other not in self.dead)
        return any(own in memory_of(value) for value in others)

    def check(self, before: Bindings, paths: Sequence[Bindings], exits: Sequence[Bindings]) -> None:
        """Restarts the translation if a loop has assigned another array to a variable that has no home."""
        changed = {
            name: path[name]
            for name in sorted(self.carried)
            for path in (paths if self.key in self.builder.findings.ends_anywhere else (*paths, *exits))
            if name in path and name not in self.homes
            if not (same_value(before[name], path[name]) if name in before else is_numbers(path[name]))
        }
        if not changed:
            return
        builder = self.builder
        builder.restart_if_outdated()
        findings = builder.findings
        if len(paths) == 1 and self.key not in findings.periods:
            self._unroll_swaps({name: before.get(name) for name in changed}, before, paths[0], bool(exits))
        known = {*builder.context.names, *(size.name for size in builder.sizes)}
        for name, value in changed.items():
            while isinstance(value, Choice):
                value = value.otherwise if same_value(value.then, before.get(name)) else value.then
            own = value.shape if _is_plain(value) else [None]
            shape = tuple(n if n and n.variables <= known and not has_data(n) else None for n in own)
            if growing.is_any_list(builder, value) and None in shape:
                growing.make_growing(builder, (self.key, name))
            if not _is_plain(value):
                advice = "Only numbers, lists, and arrays of one type can be carried from one iteration to the next."
                raise Refusal(f"the loop changes what the variable {name} holds", advice)
            findings.arrays.setdefault(self.key, {})[name] = shape, builder.list_type(value) or value.dtype
        raise Restart

    def _unroll_swaps(self, changed: Bindings, before: Bindings, after: Bindings, has_exits: bool) -> None:
        """Restarts with a loop unrolled, if it only swaps arrays, and its count is known or copies would not do."""
        findings = self.builder.findings
        if period := _period(changed, {name: after.get(name) for name in changed}):
            is_counted = self.can_unroll and not has_exits
            if is_counted or (self.is_single and any(self._is_shared(name, before) for name in changed)):
                findings.periods[self.key] = period
                findings.ends_anywhere.update(() if is_counted else [self.key])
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
