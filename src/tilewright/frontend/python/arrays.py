"""Whole arrays inside a kernel: converting values to them, giving them memory, and assigning to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, cast

import numpy as np

from tilewright.analysis.dependences import precedes
from tilewright.arrays.movement import broadcast_to, transpose
from tilewright.arrays.reduce import reduce_axes
from tilewright.arrays.shapes import Shape, raveled, same_shape, unclamped
from tilewright.frontend.complex.expressions import ComplexOp
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index, convert, convert_for_store, fold_call
from tilewright.frontend.python.measuring import measure, room_for
from tilewright.frontend.python.mixed_types import promotion, snapshot_cases, to_storage, type_conditions, typed_element
from tilewright.frontend.python.orders import Order, from_order, memory_order
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.unrolling import unroll_for
from tilewright.frontend.python.values import (
    GrowingList,
    Iteration,
    Scalar,
    Value,
    View,
    as_view,
    describe,
    is_known,
    is_number,
    placed,
    position,
    positions,
    scalar,
)
from tilewright.ir.arguments import argument_strides
from tilewright.ir.bounds import simplify
from tilewright.ir.dtypes import INT64, TYPE_NAMES, DType, is_float, is_supported, part_type
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Cast,
    Load,
    Op,
    Select,
    Within,
    at_least,
    conjunction,
    const,
    disjunction,
    distinct_loads,
    equal,
    in_shape,
    negation,
)
from tilewright.ir.index import ONE, ZERO, Expr, Index, data_index, greatest, has_data, index, least
from tilewright.ir.inlining_limits import is_oversized
from tilewright.ir.interleaved import as_passed
from tilewright.ir.node import find
from tilewright.ir.stmt import Axis, If, Loop, read_by
from tilewright.ir.substitute import replace_expr

TYPE_ADVICE = f"The types are {', '.join(TYPE_NAMES)}, complex64 and complex128, in the machine's byte order."


def element_type(value: Value) -> DType:
    """Converts a `dtype` argument."""
    dtype: DType | None = fold_call(np.dtype, value) if is_known(value) else None
    if dtype is None or not is_supported(part_type(dtype)):
        raise Refusal(f"{describe(value)} is not a supported type", TYPE_ADVICE)
    return dtype


def as_array(builder: Builder, value: Value) -> View:
    """Converts a number, a range or a tuple to an array. Only a float type may depend on the path."""
    check_type(view := typed_array(builder, value))
    return view


def check_type(view: View) -> None:
    """Refuses an array whose type depends on the path taken, unless it is a float on every path."""
    if not all(is_float(dtype) for _, dtype in view.types):
        names = " or ".join(sorted(dtype.name for _, dtype in view.types))
        raise Refusal(f"the type of {view.label} is {names}, depending on the path taken", _cast_advice(view))


def _cast_advice(view: View) -> str:
    return f"Give the array one type where it is made, as in np.array(..., dtype=np.{view.dtype.name})."


def typed_array(builder: Builder, value: Value) -> View:
    """Converts as `as_array` does, for a caller that keeps the array's `types`, or needs only its values."""
    if isinstance(value, GrowingList):
        return value.as_array()
    if isinstance(value, tuple):
        return table(builder, value)
    if isinstance(value, Iteration) and value.reusable:  # a range
        start, stop = value.bounds[0]
        count = greatest(value.bounds[0][1] - value.bounds[0][0], 0)
        with builder.nested(builder.context.counting([Axis(str(position(0).name), start, stop)])):
            item = scalar(value.item(position(0))).expr
        return View("the range", (simplify(count, builder.ranges),), placed(item, [position(0) + start]))
    if is_number(value):
        value = steady(builder, scalar(value))
        dtype, types = promotion(builder, "this number", [value], type_conditions(value))
        return View("a number", (), to_storage(builder, value, dtype), types=types)
    if not isinstance(value, View):
        raise Refusal(f"expected an array, but got {describe(value)}")
    if value.mask is not None:
        return selected(builder, value)
    return in_memory(builder, value) if is_oversized(value.value) else value


def only_element(builder: Builder, view: View) -> Scalar:
    """Returns the element of an array that stands where a number is needed."""
    view = typed_array(builder, view)
    problem = f"{view.label} must have one element here. Use any(), all() or an index"
    builder.check(conjunction(equal(extent, 1) for extent in view.shape), "range", problem)
    return typed_element(view, view.element([ZERO] * view.rank))


def steady(builder: Builder, value: Value) -> Value:
    """Evaluates a number here, so that it is not evaluated again for each element."""
    if (
        not isinstance(value, Scalar)
        or value.pure
        or (isinstance(value.expr, Load) and value.expr.buffer.name in builder.scalars)
    ):
        return value
    kept = Scalar(builder.keep("operand", value.expr), value.python)
    return snapshot_cases(builder, value, kept) if value.cases else kept


def table(builder: Builder, items: Sequence[Value], dtype: DType | None = None) -> View:
    """Stores numbers, or arrays of one shape, as the rows of a new array."""
    rows = [item if is_number(item) else typed_array(builder, item) for item in items]
    presence: dict[DType, Expr] = {}
    for row in rows or [0.0]:
        for own, condition in type_conditions(row).items():
            presence[own] = TRUE if condition == TRUE else disjunction([presence.get(own, FALSE), condition])
    dtype, types = promotion(builder, "this array", rows, presence) if dtype is None else (dtype, ())
    shapes = [row.shape if isinstance(row, View) else () for row in rows] or [()]
    for shape in shapes:
        same_shape(shapes[0], shape, "the rows of an array must have one shape")
    result = allocated(builder, (index(len(rows)), *shapes[0]), dtype)
    for number, row in enumerate(rows):
        assign(builder, result.mapped(shapes[0], (index(number), *positions(len(shapes[0])))), row)
    return replace(result, types=types)


# Shapes


def fixed_index(builder: Builder, value: Value, role: str) -> Index:
    """Converts a value to an index that later stores cannot change."""
    given = as_index(builder, value, role)
    given = builder.scope.measured.get(given, given)
    return data_index(builder.keep("bound", given)) if has_data(given) else given


def shape_of(builder: Builder, given: Value) -> Shape:
    """Converts an integer, or a tuple of them, to the shape of a new array."""
    return tuple(_extent(builder, n) for n in (given if isinstance(given, tuple) else (given,)))


def _extent(builder: Builder, value: Value) -> Index:
    extent = fixed_index(builder, value, "an extent")
    unroll_for(builder, extent)
    builder.check(at_least(extent, 0), "range", "the shape of a new array has a negative extent")
    if room_for(builder, extent) is None:
        extent = measure(builder, extent)
        if read_by(given := as_index(builder, value)) <= builder.sources.keys():
            builder.scope.measured[given] = extent
    # A negative constant gets here in a branch that may not be taken, and nothing after its check runs.
    return extent if extent.terms or extent.offset >= 0 else ZERO


def box(at: Sequence[Index], shape: Sequence[Index]) -> list[Axis]:
    """Returns the loops in which these variables run through a shape."""
    return [Axis(str(value.name), ZERO, extent) for value, extent in zip(at, shape, strict=True)]


# Memory


def origins(builder: Builder, shape: Shape, at: Sequence[Index], *formulas: Expr) -> Shape:
    """Returns for each position the start of the slice that it runs along, if that and its length change in a loop.

    Counting from there makes `A[i, i:]` the triangle that it is.
    """
    indices = [n for load in find(Load, *formulas) for n in load.indices]
    loops = set(builder.context.names)

    def origin(own: Index) -> Index:
        starts = {value - own for value in indices if own.name in value.variables}
        start = min(starts, key=lambda n: n.offset, default=ZERO)
        is_one = (
            len({n.terms for n in starts}) == 1 and start.variables <= loops and start.variables and not start.compounds
        )
        return start if is_one and builder.proves(at_least(start, 0)) else ZERO

    return tuple(
        origin(own) if n.variables & loops and not has_data(n) else ZERO for own, n in zip(at, shape, strict=True)
    )


def allocated(builder: Builder, shape: Shape, dtype: DType, stem: str | None = None, starts: Shape = ()) -> View:
    """Allocates an array. A shape that changes in a loop gets the room for its largest, counted from `starts`.

    An extent without such a limit is measured.
    """
    axes = []
    for start, extent in zip(starts or (ZERO,) * len(shape), shape, strict=True):
        if (room := room_for(builder, start + unclamped(extent) if start.terms else extent)) is None:
            start = ZERO
            room = extent = measure(builder, extent)
        axes.append((start, extent, room))
    whole = View.of(builder.allocate(stem or builder.naming, dtype, tuple(room for *_, room in axes)))
    return whole.mapped([n for _, n, _ in axes], [start + position(axis) for axis, (start, *_) in enumerate(axes)])


def for_each(
    builder: Builder, shape: Shape, starts: Shape, stem: str, body: Callable[[Shape], None], *outer: Index
) -> None:
    """Emits loops over a shape. They count from the `starts`, and `body` gets positions that count from zero."""
    if len(outer) == len(shape):
        body(outer)
    elif (extent := shape[len(outer)]) == ONE:
        for_each(builder, shape, starts, stem, body, *outer, ZERO)
    elif extent != ZERO:
        axis = Axis(builder.name(stem), start := starts[len(outer)], start + unclamped(extent))
        with builder.nested(builder.context.counting([axis]), own_temporaries=True) as scope:
            for_each(builder, shape, starts, stem, body, *outer, index(axis.name) - start)
        builder.emit(Loop((axis,), tuple(scope.body), temporaries=tuple(scope.temporaries)))


def fill(builder: Builder, target: View, formula: Expr, stem: str = "i") -> None:
    """Emits the loops that store a formula's value in each element of a view."""

    def store(at: Shape) -> None:
        place, value = (simplify(placed(part, at), builder.ranges) for part in (target.value, formula))
        builder.store(cast(Load, place), value)

    for_each(builder, target.shape, origins(builder, target.shape, positions(target.rank), target.value), stem, store)


def is_row_major(builder: Builder, view: View) -> bool:
    """Returns whether NumPy would certainly store what it computes from a view in row-major order."""
    for load in find(Load, view.value):
        offset = sum(
            (a * (builder.hint(b) or 0) for a, b in zip(load.indices, argument_strides(load.buffer), strict=True)), ZERO
        )
        steps = [
            offset.coefficient(str(value.name))
            for value, n in zip(positions(view.rank), view.shape, strict=True)
            if n != ONE
        ]
        moving = [abs(step) for step in steps if step]
        if len(steps) > 1 and (
            None in steps or moving != sorted(moving)[::-1] or load.buffer.name in builder.unordered
        ):
            return False
    return True


def note_order(builder: Builder, result: View, *operands: View) -> None:
    """Records that NumPy might not store a new array in row-major order, if it follows that of such operands."""
    if result.is_stored and not all(is_row_major(builder, view) for view in operands):
        builder.unordered.add(result.buffer.name)


def is_plain(view: View) -> bool:
    """Returns whether reading an element again costs no more than a load."""
    value = view.value.value if isinstance(view.value, Cast) else view.value
    value = value.operands[0] if isinstance(value, ComplexOp) and value.name == "conjugate" else value
    return not value.variables or (isinstance(value, Load) and not any(n.compounds for n in value.indices))


def copy_of(builder: Builder, view: View, stem: str | None = None, order: Order = ()) -> View:
    """Stores a view in a new array, which is row-major unless an `order` is given."""
    if list(order) != sorted(order) and view.mask is None:
        return from_order(copy_of(builder, transpose(view, order), stem), order)
    result = allocated(
        builder, view.shape, view.dtype, stem, origins(builder, view.shape, positions(view.rank), view.value)
    )
    fill(builder, result, view.value if view.mask is None else Select(view.mask, view.value, const(0, view.dtype)))
    return replace(result, types=view.types)


def in_memory(builder: Builder, view: View, stem: str | None = None) -> View:
    """Stores a view that is still a formula, so that later stores to its operands do not change it."""
    if view.is_stored:
        return view
    if view.mask is not None and builder.findings.compacts:
        return in_memory(builder, selected(builder, view, stem), stem)
    result = copy_of(builder, view, stem, memory_order(builder, view))
    note_order(builder, result, view)
    if (mask := view.mask) is None:
        return result
    builder.holds_selections = True
    if not isinstance(mask, Load):
        mask = copy_of(builder, View("mask", view.shape, mask), "mask").value
    problem = f"a mask is changed while the selection {result.label} from it may be in use"
    builder.seal([cast(Load, mask).buffer], Refusal(problem, "Select with a copy of the mask."))
    return replace(result, mask=mask, mask_rank=view.mask_rank)


def selected(builder: Builder, view: View, stem: str | None = None) -> View:
    """Makes an array of what a mask selects. Rows are left to be gathered where they are used."""
    if view.mask_rank < view.rank:
        return replace(_by_places(builder, view), is_stored=False)
    return replace(_appended(builder, view, [view.value], stem)[0], types=view.types)


def true_places(builder: Builder, shape: Shape, mask: Expr, is_flat: bool = False) -> list[View]:
    """Returns the positions at which a mask holds: an array for each axis, or one in row-major order."""
    view = View("the mask", shape, mask, mask=mask, mask_rank=len(shape))
    at = positions(len(shape))
    return _appended(builder, view, [raveled(at, shape)] if is_flat else at, "places")


def _by_places(builder: Builder, view: View) -> View:
    """Returns the same elements as a view with a mask, through arrays of their positions."""
    _check_unstored(view)
    assert view.mask is not None
    places = true_places(builder, view.shape[: view.mask_rank], view.mask)
    failure = builder.failure("index", f"a position lies outside {view.label}")
    at = [data_index(Within(each.value, ZERO, n - 1, failure)) for each, n in zip(places, view.shape, strict=False)]
    rest = view.shape[view.mask_rank :]
    return replace(view, mask=None, mask_rank=0).mapped((*places[0].shape, *rest), [*at, *positions(1 + len(rest))[1:]])


def _appended(builder: Builder, view: View, formulas: Sequence[Expr], stem: str | None) -> list[View]:
    """Lists the values that each formula has where the mask of a view holds. A first pass counts those places."""
    _check_unstored(view)
    mask = View("the mask", view.shape, cast(Expr, view.mask))
    mask = mask if is_plain(mask) else copy_of(builder, mask, "mask")
    total = as_view(reduce_axes(converted(builder, mask, INT64), "add", range(view.rank)))
    count = measure(builder, least(data_index(total.value), view.size), "count")
    arrays = [allocated(builder, (count,), formula.dtype, stem) for formula in formulas]
    builder.store(done := Load(builder.allocate("done", INT64), ()), ZERO)
    place = data_index(Within(done, ZERO, count - 1, builder.failure("index", "the mask has changed")))

    def append(at: Shape) -> None:
        with builder.nested(builder.context) as taken:
            for array, formula in zip(arrays, formulas, strict=True):
                builder.store(cast(Load, array.element([place])), simplify(placed(formula, at), builder.ranges))
            builder.store(done, Op("add", (done, ONE)))
        builder.emit(If(simplify(mask.element(at), builder.ranges), tuple(taken.body)))

    for_each(builder, view.shape, (ZERO,) * view.rank, "i", append)
    return arrays


def _check_unstored(view: View) -> None:
    """Refuses a selection that a variable holds with its gaps. The translation then starts again without any such."""
    if view.is_stored:
        raise Refusal(f"the length of the selection {view.label} depends on data")


def check_writable(builder: Builder, view: View) -> None:
    """Refuses a store to a view that cannot take one, and records it otherwise."""
    if not view.is_writable:
        raise Refusal(f"this view of {view.label} is read-only in NumPy")
    if view.types:
        problem = f"{view.label} cannot be changed, since it has another type depending on the path taken"
        raise Refusal(problem, _cast_advice(view))
    builder.update(view.buffer)


def update(builder: Builder, target: View, value: Value, casting: Literal["same_kind", "unsafe"] = "unsafe") -> None:
    """Translates the user's `target[...] = value`."""
    check_writable(builder, target)
    if casting != "unsafe" and not np.can_cast(own := as_dtype(value), target.dtype, casting):
        raise Refusal(
            f"NumPy does not put a result of type {own} into {target.label}, which is {target.dtype}", "Use astype."
        )
    assign(builder, target, value)


def as_dtype(value: Value) -> DType:
    """Returns the type of an array or a number."""
    return value.dtype if isinstance(value, View) else scalar(value).dtype


def assign(builder: Builder, target: View, value: Value) -> None:
    """Stores a number or an array in a view. All of it is read before anything is written."""
    if not isinstance(value, View | tuple | GrowingList):
        formula = convert_for_store(builder, value, target.dtype)
        formula = formula if is_known(value) else builder.keep("filling", formula)
    else:
        is_masked_alike = isinstance(value, View) and value.mask is not None and value.selects_like(target)
        source = value if isinstance(value, View) and is_masked_alike else typed_array(builder, value)
        if target.mask is not None and not is_masked_alike and any(extent != ONE for extent in source.shape):
            target = _by_places(builder, target)
        formula = converted(builder, broadcast_to(source, target.shape), target.dtype).value
    if target.mask is not None:
        formula = Select(target.mask, formula, target.value)
    overwritten = _overwritten_loads(builder, target, formula)
    parts = [_broadcast_part(builder, target, load) for load in overwritten]
    if None in parts:
        new = View(target.label, target.shape, formula)
        formula = copy_of(builder, new, f"{target.buffer.name}_new", memory_order(builder, target)).value
    else:
        for load, part in zip(overwritten, filter(None, parts), strict=True):
            saved = copy_of(builder, part, f"{target.buffer.name}_old")
            formula = replace_expr(formula, load, broadcast_to(saved, target.shape).value)
    fill(builder, target, formula)


def untyped(value: Value) -> Value:
    """Forgets which of several types an array has, for a caller to which only its values matter."""
    return replace(value, types=()) if isinstance(value, View) else value


def converted(builder: Builder, view: View, dtype: DType) -> View:
    """Converts each element to a type, as NumPy converts an operand."""
    return View(view.label, view.shape, convert(builder, Scalar(view.value, False), dtype))


def _overwritten_loads(builder: Builder, target: View, formula: Expr) -> list[Load]:
    """Lists what storing element by element could change before it is read for a later element."""
    now = positions(target.rank)
    earlier = tuple(index(f"m{axis}'") for axis in range(target.rank))
    written = cast(Load, target.element(earlier)).indices

    def is_overwritten(load: Load) -> bool:
        if load.buffer != target.buffer and as_passed(load.buffer) != as_passed(target.buffer):
            return True
        gaps = (a - b for a, b in zip(written, load.indices, strict=False))
        meets = conjunction([precedes(earlier, now), *(equal(gap, 0) for gap in gaps if not has_data(gap))])
        return not builder.proves(negation(meets))

    with builder.nested(builder.context.counting([*box(now, target.shape), *box(earlier, target.shape)])):
        loads = (load for load in distinct_loads(formula) if load.buffer.name == target.buffer.name)
        return list(filter(is_overwritten, loads))


def _broadcast_part(builder: Builder, target: View, load: Load) -> View | None:
    """Returns what a load reads, if that has fewer axes than the target and so is cheaper to save, as a row is."""
    at = positions(target.rank)
    shape = tuple(n if own.name in load.variables else ONE for own, n in zip(at, target.shape, strict=True))
    if shape == target.shape or any(map(has_data, load.indices)):
        return None
    with builder.nested(builder.context.counting(box(at, shape))):
        is_inside = builder.proves(conjunction(in_shape(load.indices, load.buffer.shape)))
    return View(target.label, shape, load) if is_inside else None
