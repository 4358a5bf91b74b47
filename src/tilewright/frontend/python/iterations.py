"""The iterables that a `for` can run over: ranges, arrays, `zip`, `enumerate` and the like."""

from tilewright.arrays.movement import broadcast_to
from tilewright.arrays.shapes import broadcast_shape
from tilewright.frontend.python.arithmetic import as_integer, operate
from tilewright.frontend.python.arrays import fixed_index, in_memory, is_row_major, typed_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import truth
from tilewright.frontend.python.lists import item_at
from tilewright.frontend.python.source import Raises, Refusal
from tilewright.frontend.python.values import (
    GrowingList,
    Iteration,
    Value,
    View,
    as_view,
    describe,
    is_number,
    number,
    scalar,
)
from tilewright.frontend.python.views import element_of, subscript
from tilewright.ir.arguments import element_offset
from tilewright.ir.expr import Load, Op, at_least, conjunction
from tilewright.ir.index import ONE, ZERO, Index, data_index, has_data, index, least


def iteration(builder: Builder, value: Value) -> Iteration:
    """Returns the loop bounds and the items for iterating over a value."""
    if isinstance(value, Iteration):
        return value
    if isinstance(value, GrowingList):
        return value.iteration()
    if isinstance(value, range):
        return over_range(builder, value.start, value.stop, value.step)
    if isinstance(value, View) and value.shape:
        array = in_memory(builder, typed_array(builder, value))

        def item(position: Index) -> Value:
            return subscript(builder, array, number(position))

        return Iteration(((ZERO, array.shape[0]),), item)
    if isinstance(value, tuple) and all(map(is_number, value)):
        return Iteration(((ZERO, index(len(value))),), lambda n: item_at(builder, value or [0], number(n)))
    if value is None:
        raise Raises("cannot loop over None")
    advice = "Loop over a range, an array or a tuple, or over enumerate, zip, reversed or np.ndindex of these."
    raise Refusal(f"cannot loop over {describe(value)}", advice)


def _bound(builder: Builder, value: Value) -> Index:
    return fixed_index(builder, as_integer(builder, value), "a loop's bound")


def over_range(builder: Builder, *args: Value) -> Iteration:
    """Translates `range`."""
    if not 1 <= len(args) <= 3:
        raise Refusal(f"range takes one to three arguments, but got {len(args)}")
    start, stop = (_bound(builder, value) for value in (args[:2] if len(args) > 1 else (0, *args)))
    stride = fixed_index(builder, args[2], "a step") if len(args) == 3 else ONE
    if not (step := stride.constant):
        return _over_strides(builder, start, stop, stride)
    if step == 1:
        return Iteration(((start, stop),), number, reusable=True)
    count = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    return Iteration(((ZERO, count),), lambda n: number(start + n * step), reusable=True)


def _over_strides(builder: Builder, start: Index, stop: Index, stride: Index) -> Iteration:
    """Translates a `range` whose step is known only at run time."""
    builder.check(truth(number(stride)), "range", "the step of a range must not be zero")
    distance = operate(builder, "sub", number(start), number(stop))
    if has_data(stride):
        steps = number(Op("floordiv", (scalar(distance).expr, stride)))
    else:
        steps = operate(builder, "floordiv", distance, number(stride))
    count = data_index(builder.keep("count", scalar(operate(builder, "neg", steps)).expr))
    return Iteration(((ZERO, count),), lambda n: number(start + data_index(Op("mul", (n, stride)))), reusable=True)


def range_part(builder: Builder, over: Iteration, key: Value) -> Value:
    """Translates an index or a slice of a range."""
    part = subscript(builder, typed_array(builder, over), key)
    if not isinstance(part, View):
        return number(part.expr)
    return Iteration(((ZERO, part.shape[0]),), lambda n: number(part.element([n])), reusable=True)


def _single(builder: Builder, value: Value) -> tuple[Index, Index, Iteration]:
    """Returns the start, the stop and the iteration of an iterable that needs only one loop."""
    inner = iteration(builder, value)
    if len(inner.bounds) != 1:
        raise Refusal("a product of ranges can only be looped over directly")
    return *inner.bounds[0], inner


def over_reversed(builder: Builder, value: Value) -> Value:
    """Translates `reversed`."""
    if isinstance(value, tuple):
        return value[::-1]
    start, stop, inner = _single(builder, value)
    return Iteration(((ZERO, stop - start),), lambda n: inner.item(stop - 1 - n))


def over_enumerate(builder: Builder, value: Value, start: Value = 0) -> Value:
    """Translates `enumerate`."""
    if isinstance(value, tuple):
        return tuple((operate(builder, "add", n, start), item) for n, item in enumerate(value))
    low, high, inner = _single(builder, value)
    first = _bound(builder, start)
    return Iteration(((low, high),), lambda n: (number(n - low + first), inner.item(n)))


def over_zip(builder: Builder, *values: Value, strict: Value = False) -> Value:
    """Translates `zip`."""
    if all(isinstance(value, tuple) for value in values):
        lengths: set[object] = set(map(len, values))
        result: Value = tuple(zip(*values, strict=False))
    else:
        parts = [_single(builder, value) for value in values]
        counts = [stop - start for start, stop, _ in parts]
        lengths = set(counts)
        result = Iteration(((ZERO, least(*counts)),), lambda n: tuple(part.item(n + at) for at, _, part in parts))
    if strict is not False and len(lengths) > 1:
        raise Refusal("the arguments of a strict zip must have the same length")
    return result


def over_product(builder: Builder, *values: Value) -> Iteration:
    """Translates `itertools.product` of ranges, as nested loops."""
    parts = [_single(builder, value) for value in values]
    if any(isinstance(value, View) for value in values):
        raise Refusal("itertools.product is supported only for ranges")
    return Iteration(
        tuple((start, stop) for start, stop, _ in parts),
        lambda *positions: tuple(part.item(n) for n, (_, _, part) in zip(positions, parts, strict=True)),
    )


def over_ndindex(builder: Builder, *shape: Value) -> Iteration:
    """Translates `np.ndindex`, as nested loops."""
    extents = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return over_product(builder, *(over_range(builder, extent) for extent in extents))


def over_ndenumerate(builder: Builder, arr: Value) -> Iteration:
    """Translates `np.ndenumerate`, as nested loops."""
    array = in_memory(builder, typed_array(builder, arr))
    places = over_ndindex(builder, tuple(map(number, array.shape)))
    return Iteration(places.bounds, lambda *at: (key := places.item(*at), subscript(builder, array, key)))


def over_nditer(builder: Builder, op: Value) -> Iteration:
    """Translates `np.nditer` for reading, which follows the order of memory."""
    arrays = [in_memory(builder, typed_array(builder, each)) for each in (op if isinstance(op, tuple) else [op])]
    shape = broadcast_shape(*(array.shape for array in arrays))
    if not all(is_row_major(builder, array) and not _runs_backwards(array) for array in arrays):
        raise Refusal("np.nditer is supported for arrays in row-major order", "Loop over a.flat, or np.ndindex.")
    builder.check(conjunction(at_least(n, 1) for n in shape), "range", "np.nditer takes no empty array")
    arrays = [as_view(broadcast_to(array, shape)) for array in arrays]

    def item(*at: Index) -> Value:
        numbers = tuple(element_of(builder, array, at) for array in arrays)
        return numbers if len(numbers) > 1 else numbers[0]

    return Iteration(tuple((ZERO, extent) for extent in shape), item)


def _runs_backwards(array: View) -> bool:
    assert isinstance(array.value, Load)
    return any(factor < 0 for _, factor in element_offset(array.value).terms)
