"""Lists whose length changes. Such a list is a measured size, and *columns* of that length that hold its items.

A list is translated as a fixed one until something needs it to grow. The translation then starts again, and makes it a
growing one from its start. Likewise, its columns are known only once an attempt has seen what is stored in it.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn, Protocol, cast

from tilewright.arrays.indexing import checked_index
from tilewright.arrays.shapes import raveled, same_shape
from tilewright.arrays.terms import Term
from tilewright.frontend.python import lists
from tilewright.frontend.python.arrays import allocated, as_array, fill, fixed_index, for_each, table
from tilewright.frontend.python.builder import Builder, Restart
from tilewright.frontend.python.choices import memory_of
from tilewright.frontend.python.iterations import iteration
from tilewright.frontend.python.measuring import hint_for, measure, new_size, resize
from tilewright.frontend.python.signatures import as_declared
from tilewright.frontend.python.source import Raises, Refusal
from tilewright.frontend.python.values import (
    GrowingList,
    Iteration,
    ListLiteral,
    Scalar,
    Type,
    Value,
    View,
    describe,
    is_number,
    like,
    positions,
    type_of,
)
from tilewright.frontend.python.variables import snapshot
from tilewright.frontend.python.views import element_of, slice_of
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.expr import Load, Op, Within, at_least
from tilewright.ir.index import ZERO, Index, data_index, greatest, has_data, index, product
from tilewright.ir.measures import size_variable
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import If, read_by, variables_of
from tilewright.runtime import result_forms
from tilewright.runtime.result_forms import Applied, Group, ResultForm

Returner = Callable[[View], ResultForm]
"""Makes an array one of the program's results."""

_OUT_OF_RANGE = "a list's index is out of range"


# Which lists grow


def is_any_list(builder: Builder, value: Value) -> bool:
    """Tells whether a value is a list, fixed or growing."""
    return isinstance(value, GrowingList) or lists.is_list(builder, value)


def site_of(builder: Builder, items: ListLiteral | View) -> Hashable:
    """Returns the place at which a fixed list is made."""
    return items.site if isinstance(items, ListLiteral) else builder.sites.get(items.buffer.name)


def made_at(builder: Builder, site: Hashable, value: Value) -> Value:
    """Notes where a fixed list is made, if a value is a new one, and replaces it if it has to grow."""
    if not lists.is_list(builder, value) or site_of(builder, value) is not None:
        return value
    if site in builder.findings.growing:
        return new_list(builder, site, value)
    if isinstance(value, ListLiteral):
        value.site = site
    else:
        builder.sites[value.buffer.name] = site
    return value


def make_growing(builder: Builder, site: Hashable) -> NoReturn:
    """Restarts, with a growing list in place of the fixed one that is made at some place."""
    if site is None or site in builder.findings.growing:
        raise Refusal("this list cannot be changed here", "Change a copy of it.")
    builder.findings.growing.add(site)
    builder.findings.arrays.clear()
    raise Restart


def as_growing(builder: Builder, value: Value) -> "StoredList":
    """Returns a list that can be changed in any way, which may take a restart."""
    if not isinstance(value, StoredList):
        make_growing(builder, site_of(builder, value))
    return value


@contextmanager
def growing_if_refused(builder: Builder, site: Hashable, in_loop: bool = False) -> Iterator[None]:
    """Tries to make a fixed list. A growing one can hold more kinds of items, and `in_loop` they may raise errors."""
    try:
        yield
    except Refusal as refusal:
        if isinstance(refusal, Raises) and not in_loop:
            raise
        builder.restart_if_outdated()
        make_growing(builder, site)


def new_list(builder: Builder, key: Hashable, *parts: Value) -> "StoredList":
    """Makes a growing list of the items of some iterables."""
    result = _OwnList(builder, key)
    for part in parts:
        result.extend(part)
    return result


# Lists


class StoredList(GrowingList):
    """Implements the operations on a growing list from which all others are composed."""

    def __init__(self, builder: Builder, key: Hashable, name: str, column: "_Column | None") -> None:
        self.builder = builder
        self.key = key
        self.name = name
        self.column = column
        self.declared: Value = None
        """The type to which its items are converted, if it is one of Numba's typed lists."""

    @property
    @abstractmethod
    def size(self) -> Index:
        """Its length wherever this is evaluated, so that it must not be kept."""

    @abstractmethod
    def place(self, position: Index) -> Index:
        """Returns where an item lies in the column."""

    @abstractmethod
    def set_size(self, size: Index) -> None:
        """Changes its length. New items have no value yet."""

    def length(self) -> Value:
        kept = self.builder.keep("length", self.size)
        self.builder.bound(kept.buffer, (0, MAX_SIZE))
        return Scalar(kept, True)

    def item(self, key: Value) -> Value:
        """Translates `items[key]` for an integer."""
        if not self.column:  # Nothing is ever stored before this point, or the attempt will not be the last.
            raise Raises(_OUT_OF_RANGE, "index")
        return self.column.read(self._checked(key))

    def set_item(self, key: Value, value: Value) -> None:
        """Translates `items[key] = value`."""
        if isinstance(key, slice):
            raise Refusal("a slice of a list that grows cannot be assigned", "Use pop, insert and extend.")
        value = snapshot(self.builder, "item", value)
        self.builder.update(size_variable(self.name))
        self.write(self._checked(key), value)

    def write(self, place: Index, value: Value) -> None:
        """Stores an item at a place in the column."""
        value = self.as_item(value)
        if _learn(self.builder, self.key, value) or not self.column:
            self._outdate()
        cast(_Column, self.column).write(place, value)

    def _outdate(self) -> None:
        """Handles a column that does not suit the list's items."""
        raise Restart

    def as_item(self, value: Value) -> Value:
        """Converts a value to the declared type."""
        return as_declared(self.builder, value, self.declared)

    def _checked(self, key: Value) -> Index:
        position = fixed_index(self.builder, key, "a list's index")
        return self.place(checked_index(Term(position), self.size, _OUT_OF_RANGE))

    def resize(self, size: Index) -> None:
        """Changes its length for the user."""
        builder = self.builder
        builder.update(size_variable(self.name))
        if any(builder.iterated.get(name) == self.name for name in variables_of(builder.context.axes)):
            if self.key in builder.findings.changing:
                advice = "Loop over the list itself with for, or over a copy of it."
                raise Refusal("the length of this list changes while it is in use by an iterator", advice)
            builder.findings.changing.add(self.key)
            raise Restart
        self.set_size(size)

    def append(self, value: Value, /) -> None:
        """Translates `append`."""
        value = snapshot(self.builder, "item", value)
        self.resize(self.size + 1)
        self.write(self.place(self.size - 1), value)

    def extend(self, items: Value, /, is_own: bool = False) -> None:
        """Translates `extend`. If that `is_own` work of the compiler, it does not count as a change of the list."""
        builder = self.builder
        change = self.set_size if is_own else self.resize
        if isinstance(items, tuple):
            for value in snapshot(builder, "item", items):
                change(self.size + 1)
                self.write(self.place(self.size - 1), value)
            return
        if len((over := iteration(builder, items)).bounds) != 1:
            raise Refusal("a product of ranges can only be looped over directly")
        ((start, stop),) = over.bounds
        if (count := greatest(stop - start, ZERO)) == ZERO:
            return
        count = measure(builder, count) if has_data(count) else count
        old = measure(builder, self.size)
        change(old + count)

        def copy(at: tuple[Index, ...]) -> None:
            self.write(self.place(old + at[0]), snapshot(builder, "item", over.item(start + at[0])))

        for_each(builder, (count,), (ZERO,), "n", copy)

    def sliced(self, key: slice) -> Iteration:
        """Returns the loop over the items of a slice."""
        part = slice_of(self.builder, key, measure(self.builder, self.size))
        count = part.length if self.column else ZERO
        return Iteration(((ZERO, count),), lambda n: self.item(Scalar(part.position(n), True)))

    def iteration(self, may_change: bool = False) -> Iteration:
        builder, column = self.builder, self.column
        if not column:
            return Iteration(((ZERO, ZERO),), lambda _: 0.0)
        if may_change and self.key in builder.findings.changing:
            bounds = ((ZERO, data_index(builder.keep("most", index(MAX_SIZE)))),)
            return Iteration(bounds, lambda n: self.item(Scalar(n, True)), ends=lambda n: Op("ge", (n, self.size)))
        count = measure(builder, self.size, "length")
        builder.iterated[str(count.name)] = self.name
        return Iteration(((ZERO, count),), lambda n: column.read(self.place(n)))

    def as_array(self, dtype: DType | None = None) -> View:
        builder = self.builder
        if not (column := self.column):
            return table(builder, ())
        count = measure(builder, self.size, "length")
        if isinstance(column, _Numbers):
            items = column.view.mapped([count], [self.place(positions(1)[0])])
            if dtype is not None and lists.has_several_types(builder, items):
                return lists.stored_as(builder, items, dtype)
            return cast(View, lists.as_operand(builder, items))
        known = set(builder.ranges)
        with builder.nested(builder.context, branch=True) as scope:
            first = as_array(builder, column.read(self.place(ZERO)))
            shape = [n if n.variables <= known else new_size(builder, "extent", hint_for(builder)) for n in first.shape]
            varying = {own: extent for own, extent in zip(shape, first.shape, strict=True) if own != extent}
            for own, extent in varying.items():
                resize(builder, own, extent)
        for own in varying:
            resize(builder, own, ZERO)
        if varying:
            builder.emit(If(at_least(count, 1), tuple(scope.body)))
        result = allocated(builder, (count, *shape), first.dtype)

        def copy(at: tuple[Index, ...]) -> None:
            row = as_array(builder, column.read(self.place(at[0])))
            same_shape(tuple(shape), row.shape, "the rows of an array must have one shape")
            fill(builder, result.mapped(shape, [*at, *positions(len(shape))]), row.value)

        for_each(builder, (count,), (ZERO,), "n", copy)
        return result

    def returned(self, key: Hashable, returner: Returner) -> ResultForm:
        """Returns the form in which the kernel's caller gets it."""
        if not isinstance(self, _OwnList):
            return new_list(self.builder, key, self).returned(key, returner)
        return cast(_OwnColumn, self.column).returned(returner) if self.column else Group(list, ())


class _OwnList(StoredList):
    """Holds a list that has its column to itself."""

    def __init__(self, builder: Builder, key: Hashable) -> None:
        before = builder.arrays | builder.scalars
        self._size = _counter(builder, f"{builder.naming}_length")
        super().__init__(builder, key, str(self._size.name), _column(builder, key, self._size))
        self.temporaries = (builder.arrays | builder.scalars) - before

    @property
    def size(self) -> Index:
        return self._size

    def place(self, position: Index) -> Index:
        return position

    def set_size(self, size: Index) -> None:
        resize(self.builder, self._size, size)

    def _outdate(self) -> None:
        self.builder.is_outdated = True
        self.column = _column(self.builder, self.key, self._size)


class _InnerList(StoredList):
    """Holds a list that is an item of another. Its items are a run of a pool, and move to the end when that is full."""

    def __init__(self, owner: "_Lists", number: Index) -> None:
        super().__init__(owner.builder, owner.pool.key, str(owner.count.name), owner.pool.column)
        self.owner = owner
        self.number = number
        self.temporaries = {*owner.pool.temporaries, self.name, owner.runs.buffer.name, *read_by(number)}
        row = inside(owner.builder, number, owner.count)
        self._start, self._size, self._room = (cast(Load, owner.runs.element([row, index(n)])) for n in range(3))

    @property
    def size(self) -> Index:
        return data_index(self._size)

    def place(self, position: Index) -> Index:
        return inside(self.builder, data_index(self._start) + position, self.owner.pool.size)

    def set_size(self, size: Index) -> None:
        builder, pool = self.builder, self.owner.pool
        size = data_index(builder.keep("length", size))
        with builder.nested(builder.context, branch=True) as moving:
            start = measure(builder, pool.size)
            pool.set_size(start + 2 * measure(builder, size))

            def move(at: tuple[Index, ...]) -> None:
                if pool.column:
                    pool.write(inside(builder, start + at[0], pool.size), pool.column.read(self.place(at[0])))

            for_each(builder, (data_index(builder.keep("length", self._size)),), (ZERO,), "n", move)
            builder.store(self._start, start)
            builder.store(self._room, 2 * size)
        builder.emit(If(Op("gt", (size, self._room)), tuple(moving.body)))
        builder.store(self._size, size)


def _counter(builder: Builder, stem: str) -> Index:
    """Declares a size that starts at zero, and that stands for the arrays that grow with it."""
    size = new_size(builder, stem, hint_for(builder))
    resize(builder, size, ZERO)
    builder.arrays.add(str(size.name))
    return size


def inside(builder: Builder, place: Index, size: Index) -> Index:
    """Returns a place that is known to be valid, in a form that shows it."""
    return data_index(Within(place, ZERO, size - 1, builder.failure("index", _OUT_OF_RANGE)))


# Columns


class _Column(Protocol):
    def read(self, place: Index) -> Value: ...
    def write(self, place: Index, value: Value) -> None: ...


class _OwnColumn(_Column, Protocol):
    def returned(self, returner: Returner) -> ResultForm: ...


@dataclass(frozen=True)
class _ArrayModel:
    dtype: DType
    shape: tuple[Index | None, ...]
    """The extents that all the arrays have, and None for the others."""


def _learn(builder: Builder, key: Hashable, value: Value) -> bool:
    """Extends the model of a list's items to cover another, and returns whether that has changed it."""
    old = builder.findings.items.get(key)
    builder.findings.items[key] = new = _model(builder, value, old)
    return bool(old != new)


def _model(builder: Builder, value: Value, old: Value) -> Value:
    """Returns a `Type` for numbers, an `_ArrayModel`, the class `list`, or a tuple of models."""
    if is_number(value) and isinstance(old, Type | None):
        return old or type_of(value)
    if is_any_list(builder, value):
        if old in (None, list):
            return list
    elif isinstance(value, View):
        given = {size.name for size in builder.sizes}
        shape = [n if n.variables <= given and not has_data(n) else None for n in as_array(builder, value).shape]
        old = old or _ArrayModel(value.dtype, tuple(shape))
        if isinstance(old, _ArrayModel) and (old.dtype, len(old.shape)) == (value.dtype, value.rank):
            return replace(old, shape=tuple(a if a == b else None for a, b in zip(shape, old.shape, strict=True)))
    elif isinstance(value, tuple) and value and (old is None or (type(old) is type(value) and len(old) == len(value))):
        return like(value, (_model(builder, item, old and old[n]) for n, item in enumerate(value)))
    builder.restart_if_outdated()
    advice = "A list holds numbers, arrays of one type and number of axes, lists, or tuples of these that are alike."
    raise Refusal(f"this list cannot {'also ' if old else ''}hold {describe(value)}", advice)


def _column(builder: Builder, key: Hashable, size: Index, model: Value = None) -> _OwnColumn | None:
    match model := model or builder.findings.items.get(key):
        case Type():
            return _Numbers(builder, lists.new(builder, (key, "items"), (size,), model))
        case tuple():
            parts = (cast(_OwnColumn, _column(builder, (key, n), size, own)) for n, own in enumerate(model))
            return _Tuples(model, tuple(parts))
        case _ArrayModel():
            return _Arrays(builder, size, model)
    return model and _Lists(builder, key, size)


@dataclass
class _Numbers:
    builder: Builder
    view: View

    def read(self, place: Index) -> Value:
        return element_of(self.builder, self.view, [place])

    def write(self, place: Index, value: Value) -> None:
        lists.put(self.builder, self.view, [place], value)

    def returned(self, returner: Returner) -> ResultForm:
        return returned_numbers(self.builder, self.view, returner)


def returned_numbers(builder: Builder, items: View, returner: Returner) -> ResultForm:
    """Returns the form for a list of numbers in a buffer. They all come back in its storage type."""
    contents = builder.findings.contents[builder.lists[items.buffer.name]]
    if not all(contents.variants.values()):
        raise Refusal("this list cannot be returned, since its numbers have no common type", "Give them one type.")
    return Applied(result_forms.python_list if contents.storage.python else result_forms.numpy_list, (returner(items),))


@dataclass
class _Tuples:
    model: tuple[Value, ...]
    parts: tuple[_OwnColumn, ...]

    def read(self, place: Index) -> Value:
        return like(self.model, (part.read(place) for part in self.parts))

    def write(self, place: Index, value: Value) -> None:
        for part, item in zip(self.parts, value, strict=True):
            part.write(place, item)

    def returned(self, returner: Returner) -> ResultForm:
        parts = (part.returned(returner) for part in self.parts)
        return Applied(result_forms.tuple_list, (result_forms.Constant(type(self.model)), *parts))


class _Arrays:
    """Keeps the elements of all arrays in one pool, and for each item its start and its extents."""

    def __init__(self, builder: Builder, size: Index, model: _ArrayModel) -> None:
        self.builder = builder
        self.model = model
        self.spans = allocated(builder, (size, index(1 + len(model.shape))), INT64, "spans")
        self.pool = allocated(builder, (_counter(builder, "pool_length"),), model.dtype, "pool")
        builder.pools.add(self.pool.buffer.name)
        self._starts: dict[View, Index] = {}
        """Where the arrays lie that have been read, which can move within the list without a copy."""

    def _at(self, start: Index, shape: tuple[Index, ...]) -> View:
        place = start + raveled(positions(len(shape)), shape)
        return replace(self.pool.mapped(shape, [inside(self.builder, place, self.pool.size)]), label="this item")

    def read(self, place: Index) -> Value:
        builder = self.builder
        start, *stored = (self.spans.element([place, index(n)]) for n in range(1 + len(self.model.shape)))
        extents = zip(self.model.shape, stored, strict=True)
        first = data_index(builder.keep("start", start))
        result = self._at(first, tuple(known or measure(builder, data_index(own)) for known, own in extents))
        self._starts[result] = first
        return result

    def write(self, place: Index, value: Value) -> None:
        builder = self.builder
        if (start := self._starts.get(value)) is None:
            start = measure(builder, self.pool.size)
            resize(builder, self.pool.size, start + measure(builder, product(value.shape)))
            fill(builder, self._at(start, value.shape), value.value)
            _note_copy(builder, value.buffer.name, self.pool.buffer.name)
        for n, number in enumerate((start, *value.shape)):
            builder.store(cast(Load, self.spans.element([place, index(n)])), number)

    def returned(self, returner: Returner) -> ResultForm:
        return Applied(result_forms.array_list, (returner(self.pool), returner(self.spans)))


class _Lists:
    """Keeps the items of all inner lists in one pool. An item is the number of a run: its start, length and room."""

    def __init__(self, builder: Builder, key: Hashable, size: Index) -> None:
        self.builder = builder
        self.numbers = allocated(builder, (size,), INT64, "inner")
        self.count = _counter(builder, "run_count")
        self.runs = allocated(builder, (self.count, index(3)), INT64, "runs")
        self.pool = _OwnList(builder, (key, "pool"))
        builder.pools.add(str(self.count.name))

    def read(self, place: Index) -> Value:
        return _InnerList(self, data_index(self.builder.keep("inner", self.numbers.element([place]))))

    def write(self, place: Index, value: Value) -> None:
        builder = self.builder
        if not (isinstance(value, _InnerList) and value.owner is self):
            source = value
            value = _InnerList(self, data_index(builder.keep("inner", self.count)))
            resize(builder, self.count, self.count + 1)
            for n in range(3):
                builder.store(cast(Load, self.runs.element([self.count - 1, index(n)])), ZERO)
            value.extend(source, is_own=True)
            _note_copy(builder, next(memory_of(source)), str(self.count.name))
        builder.store(cast(Load, self.numbers.element([place])), value.number)

    def returned(self, returner: Returner) -> ResultForm:
        parts = self.pool.returned(self.pool.key, returner), returner(self.runs), returner(self.numbers)
        return Applied(result_forms.nested_list, parts)


def _note_copy(builder: Builder, source: Hashable, pool: str) -> None:
    """Forbids the changes that would show that an item is a copy, where Python would share it."""
    is_shared = source in builder.copied or source in builder.pools or builder.is_visible(source)
    builder.copied.add(source)
    if is_shared:
        advice = "Put a copy into the list, as in items.append(x.copy())."
        refusal = Refusal("an array or a list is changed that is in a list, and also has another name", advice)
        for name in (name for name in (source, pool) if isinstance(name, str)):
            older = (since for since, arrays in builder.loops if name in arrays or name not in builder.arrays)
            builder.seal([size_variable(name)], refusal, next(older, None))
