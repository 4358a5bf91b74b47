"""Lists of numbers whose length never changes. `growing.py` has the others.

A list literal that is never changed is a `ListLiteral`, a tuple of separate values. Any other list is a view of a
buffer that is registered in `Builder.lists`. Its items are a `Slot`, so they may have several types.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

from tilewright.arrays.shapes import Shape, same_shape
from tilewright.frontend.python.accumulators import check_narrow_total, note_start
from tilewright.frontend.python.arrays import (
    allocated,
    assign,
    fill,
    fixed_index,
    for_each,
    steady,
    table,
)
from tilewright.frontend.python.builder import Builder, Restart, SlotTypes
from tilewright.frontend.python.conversions import convert_for_store
from tilewright.frontend.python.mixed_types import Outcome, one_of, promotion, storage_for, to_storage, type_conditions
from tilewright.frontend.python.slots import Slot, record_types
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    GrowingList,
    ListLiteral,
    Scalar,
    Type,
    Value,
    Variant,
    View,
    cases_of,
    common_type,
    describe,
    is_number,
    number,
    placed,
    position,
    positions,
    scalar,
)
from tilewright.frontend.python.views import element_of, subscript
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import FALSE, TRUE, Load, Op, disjunction
from tilewright.ir.index import ZERO, Expr, Index, greatest, index
from tilewright.ir.stmt import read_by

_SHORT = 8
"""A list that `*` makes stays a tuple of separate values up to this length."""


def is_list(builder: Builder, value: Value) -> bool:
    """Tells whether a value is a list of either kind."""
    return isinstance(value, ListLiteral) or builder.list_type(value) is not None


def has_several_types(builder: Builder, value: Value) -> bool:
    """Tells whether a value is a list in a buffer whose items have several types."""
    return bool(builder.list_type(value)) and len(builder.findings.contents[builder.lists[value.buffer.name]].types) > 1


def type_of(builder: Builder, *values: Value) -> Type:
    """Returns the common storage type of some numbers, and of the numbers in some lists."""
    kinds = [
        type_of(builder, *value) if isinstance(value, ListLiteral) else builder.list_type(value) or _number_type(value)
        for value in values
    ]
    if not kinds:
        raise Refusal("this list has no items, which would show their type")
    return Type.join(kinds[0], type_of(builder, *values[1:])) if len(set(kinds)) > 1 else kinds[0]


def _number_type(value: Value) -> Type:
    if not is_number(value):
        raise Refusal(f"this list can hold only numbers or lists of numbers, not {describe(value)}", "Use an array.")
    return common_type([value])


def shape_of(value: Value) -> Shape:
    """Returns the shape of a nested list or an array, or () for a number."""
    if isinstance(value, ListLiteral):
        if len(rows := set(map(shape_of, value))) > 1:
            raise Refusal("the rows of this list must have one length")
        return index(len(value)), *next(iter(rows), ())
    return value.shape if isinstance(value, View) else ()


def new(builder: Builder, key: Hashable, shape: Shape, kind: Type, stem: str | None = None) -> View:
    """Allocates a buffer for a list. Its storage type is `kind`, unless an earlier attempt has found another."""
    view = allocated(builder, shape, builder.findings.contents.setdefault(key, SlotTypes(kind)).storage.dtype, stem)
    builder.lists[view.buffer.name] = key
    return view


def put(builder: Builder, owner: View, at: Sequence[Index], value: Value) -> None:
    """Copies a number or a list into a part of a list."""
    type_of(builder, value)
    part = owner.mapped(owner.shape[len(at) :], [*at, *positions(owner.rank - len(at))])
    same_shape(part.shape, shape_of(value), "a list keeps its shape in a kernel, so these must agree")
    if isinstance(value, ListLiteral):
        for n, item in enumerate(value):
            put(builder, owner, [*at, index(n)], item)
    elif isinstance(value, View):
        _fill(builder, part, element_of(builder, value, positions(value.rank)))
    else:
        _slot(builder, part, value).write(value)


def _slot(builder: Builder, part: View, value: Value) -> Slot:
    """Returns the slot for writing `value` to part of a list. Restarts if that needs another storage type."""
    key = builder.lists[part.buffer.name]
    before = builder.findings.contents[key].storage
    if record_types(builder, key, value) != before or before.dtype != part.dtype:
        builder.findings.arrays.clear()
        raise Restart
    if part.buffer.name not in builder.updated:
        note_start(builder, key, value, key in builder.totals)
    assert isinstance(part.value, Load)
    return Slot(builder, key, part.value)


def _fill(builder: Builder, part: View, item: Value) -> None:
    """Sets all items in part of a list. `item` is a formula over their positions."""
    slot = _slot(builder, part, item)
    stores = [(View("", part.shape, place), formula) for place, formula in slot.optional_stores(item)]
    if part.buffer.name in read_by(scalar(item).expr) and stores:
        raise Refusal("items of several types cannot move within their list", "Use an array.")
    assign(builder, part, View("the items", part.shape, slot.stored_value(item)))
    for target, formula in stores:
        fill(builder, target, formula, "case_item")


def copy(builder: Builder, key: Hashable, value: Value) -> View:
    """Copies a list into a new buffer, including the rows of a nested list."""
    put(builder, result := new(builder, key, shape_of(value), type_of(builder, value)), (), value)
    return result


def _flat(value: Value) -> Value:
    if len(shape_of(value)) > 1:
        raise Refusal("this would share rows between lists", "Write a comprehension, or use an array.")
    return value


def shallow_copy(builder: Builder, key: Hashable, value: Value) -> Value:
    """Translates `items[:]`, `list(items)` or `items.copy()`.

    A nested list in a buffer is refused, since the copy would share its rows.
    """
    return value if isinstance(value, ListLiteral) else copy(builder, key, _flat(value))


def part(builder: Builder, owner: View, key: Value) -> Scalar | View:
    """Translates `owner[key]` for a list in a buffer."""
    if isinstance(key, tuple | View) or key is None or key is Ellipsis:
        raise Refusal("a list takes one integer or a slice as its index", "Write x[i][j], or use an array.")
    return subscript(builder, owner, key)


def check_total(builder: Builder, owner: View, key: Value, value: Value) -> None:
    """Refuses `owner[key] = value` if it adds to an item that could wrap around."""
    place = part(builder, owner, key)
    check_narrow_total(builder, builder.lists[owner.buffer.name], f"an item of {owner.label}", place, value)


def store(builder: Builder, owner: View, key: Value, value: Value) -> None:
    """Translates `owner[key] = value` for a list in a buffer."""
    builder.update(owner.buffer)
    place = part(builder, owner, key)
    if owner.rank > 1:
        raise Refusal("a row of a list cannot be replaced in a kernel", "Assign to its items, or use an array.")
    if isinstance(place, Scalar):
        put(builder, replace(owner, shape=(), value=place.expr), (), value)
    else:
        put(builder, place, (), value)


def joined(builder: Builder, key: Hashable, first: Value, second: Value) -> Value:
    """Translates `first + second` for two lists."""
    if not (is_list(builder, first) and is_list(builder, second)):
        raise Refusal("only a list can be added to a list", "For arithmetic on its items, use np.array.")
    if isinstance(first, ListLiteral) and isinstance(second, ListLiteral):
        return ListLiteral((*first, *second))
    (head,), (tail,) = (shape_of(_flat(each)) for each in (first, second))
    result = new(builder, key, (head + tail,), type_of(builder, first, second))
    put(builder, result.mapped([head], [position(0)]), (), first)
    put(builder, result.mapped([tail], [position(0) + head]), (), second)
    return result


def repeated(builder: Builder, key: Hashable, items: Value, times: Value) -> Value:
    """Translates `items * times` for a list."""
    count = fixed_index(builder, times, "the count that a list is multiplied by")
    if isinstance(items, ListLiteral) and count.constant is not None and count.offset * len(items) <= _SHORT:
        return ListLiteral(tuple(items) * count.offset)
    if not isinstance(_flat(items), ListLiteral):
        raise Refusal("only a list literal can be repeated", "For arithmetic on its items, use np.array.")
    count = count if builder.interval(count)[0] >= 0 else greatest(count, ZERO)
    result = new(builder, key, (count * len(items),), type_of(builder, items))
    if len(items) == 1:
        _fill(builder, result, steady(builder, items[0]))
    else:
        _fill(builder, result, item_at(builder, items, number(position(0) % len(items))))
    return result


def item_at(builder: Builder, items: Sequence[Value], key: Value) -> Value:
    """Picks one of some numbers by an index that is known only at run time."""
    storage = storage_for(builder, items)
    is_mixed = len({Variant.of(case.value).type for item in items for case in cases_of(item)}) > 1
    entries = [number(to_storage(builder, item, storage.dtype), False) for item in items] if is_mixed else items
    entry = scalar(subscript(builder, table(builder, entries, storage.dtype), key)).expr
    (place,) = cast(Load, entry).indices
    outcomes = (Outcome(Op("eq", (place, index(n))), item) for n, item in enumerate(items))
    return one_of(builder, Scalar(entry, storage.python), outcomes)


def stored_as(builder: Builder, items: View, dtype: DType) -> View:
    """Converts the items of a list for a store into an array, each from its own type."""
    return View(
        items.label, items.shape, convert_for_store(builder, element_of(builder, items, positions(items.rank)), dtype)
    )


def as_operand(builder: Builder, value: Value) -> Value:
    """Converts a list to the array that NumPy makes of it as an operand. Other values stay as they are."""
    if isinstance(value, tuple):
        is_plain = type(value) in (tuple, ListLiteral)
        return type(value)(as_operand(builder, item) for item in value) if is_plain else value
    if not is_list(builder, value):
        return value.as_array() if isinstance(value, GrowingList) else value
    if not has_several_types(builder, value):
        return replace(value, is_stored=False)
    item = element_of(builder, value, positions(value.rank))
    certain = builder.certain_types.get(value.buffer.name, ())
    presence = {
        dtype: TRUE if dtype in certain or condition == TRUE else _anywhere(builder, value.shape, condition)
        for dtype, condition in type_conditions(item).items()
    }
    dtype, types = promotion(builder, "this array", [item], presence)
    return View(value.label, value.shape, to_storage(builder, item, dtype), types=types)


def _anywhere(builder: Builder, shape: Shape, condition: Expr) -> Expr:
    """Emits a loop that tests whether a condition holds for some item. It is removed if nothing reads the result."""
    found = Load(builder.allocate("case_found", FALSE.dtype), ())
    builder.optional.add(found.buffer.name)
    builder.store(found, FALSE)

    def note(at: Shape) -> None:
        builder.store(found, disjunction([found, placed(condition, at)]))

    for_each(builder, shape, (ZERO,) * len(shape), "case_item", note)
    return found
