"""The operators that take or give tensors of the types in `small_types.py`. Most leave the work to the usual ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from tilewright.arrays.elementwise import clip
from tilewright.arrays.lazy import LazyArray, compute, current_builder
from tilewright.arrays.movement import full
from tilewright.arrays.shapes import Indices, axis_of, is_one, replaced
from tilewright.arrays.terms import Term, number
from tilewright.errors import require
from tilewright.frontend.onnx.quantized import dequantize, quantize, spread
from tilewright.frontend.onnx.registry import Converter, element_type
from tilewright.frontend.onnx.small_types import (
    CODE,
    SMALL_TYPES,
    SmallTensor,
    integer_range,
    is_small,
    numbers_of,
    rounded,
    stored_type,
)
from tilewright.graph.values import as_value
from tilewright.ir.dtypes import DTYPES, FLOAT32, INT32, DType, is_float

_REARRANGING = frozenset("Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Gather".split())  # noqa: SIM905
_UNAFFECTED = frozenset(["Shape", "Size", "GatherBlockQuantized"])


def for_small_types(operator: str, usual: Converter, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Converter:
    """Returns the function that converts a node: the `usual` one, unless a small type is involved."""
    small = [x for x in inputs if isinstance(x, SmallTensor)]
    if operator in _UNAFFECTED or not (small or keywords.get("to", keywords.get("output_dtype")) in SMALL_TYPES):
        return usual
    if operator in _REARRANGING and small == list(inputs[:1]):

        def rearranged(x: SmallTensor, *others: Any, **attributes: Any) -> SmallTensor:
            result = usual(x.numbers, *others, **attributes)
            assert isinstance(result, LazyArray)
            return SmallTensor(result, x.dtype)

        return rearranged
    require(operator in _CONVERTERS, "it does not take 8-bit floats or types of fewer than 8 bits")
    return _CONVERTERS[operator]


def _converted(x: LazyArray, dtype: DType, saturate: int = 1, **_: Any) -> LazyArray:
    return rounded(numbers_of(x), dtype, bool(saturate)) if is_small(dtype) else numbers_of(x).cast(dtype)


def _quantize(
    x: LazyArray,
    scale: LazyArray,
    zero: LazyArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> LazyArray:
    dtype = stored_type(output_dtype) if zero is None else zero.dtype
    require(is_small(dtype), f"it does not take {x.dtype} with a scale of {scale.dtype}")
    if limits := integer_range(dtype):
        zero = full(scale.shape, 0, DTYPES["int8"] if limits[0] else CODE) if zero is None else numbers_of(zero)
        whole = quantize(x, scale, zero, axis=axis, block_size=block_size, precision=precision)
        return SmallTensor(clip(whole, *limits), dtype)
    own = element_type(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT32
    steps = (x.cast(own).widened() / spread(scale, x, axis, block_size).cast(own).widened()).cast(own).widened()
    if zero is not None:  # subtracting a zero keeps the sign of another
        steps = steps - (0 - spread(numbers_of(zero), x, axis, block_size).astype(steps.dtype))
    return rounded(steps, dtype, bool(saturate))


def dequantize_small(
    x: LazyArray,
    scale: LazyArray,
    zero: LazyArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> LazyArray:
    """Converts `DequantizeLinear` of a small type."""
    require(is_small(x.dtype) and (zero is None or zero.dtype == x.dtype), "its data and zero point differ in type")
    numbers, zero = numbers_of(x), zero and numbers_of(zero)
    if limits := integer_range(x.dtype):
        if x.rank > 1 and as_value(numbers).is_constant:
            along_scales = 1 if is_one(scale.size) else axis_of(axis, x.rank)
            depth = along_scales if block_size else int(not along_scales)  # the axis that a product is likely to sum
            numbers = _through_packed(numbers, depth, *limits)
    elif zero is not None:
        if (known := zero.constant_elements()) is None or known.any():
            numbers = numbers - spread(zero, x, axis, block_size)
        zero = None
    return dequantize(numbers, scale, zero, axis=axis, block_size=block_size, output_dtype=output_dtype)


def unpacked(packed: LazyArray, at: Indices, axis: int, bits: int) -> Term:
    """Reads an unsigned number, as int32, from bytes that each hold several along an axis, the first one lowest."""
    per_byte = 8 // bits
    byte = packed[replaced(at, axis, at[axis] // per_byte)].astype(INT32)
    if per_byte == 1:
        return byte
    return byte.apply("rshift", number(at[axis] % per_byte * bits, INT32)) & ((1 << bits) - 1)


def packed(numbers: LazyArray, axis: int, bits: int) -> LazyArray:
    """Stores unsigned numbers as `unpacked` reads them. They must fill whole bytes."""
    per_byte = 8 // bits

    def byte(at: Indices) -> Term:
        parts = (numbers[replaced(at, axis, at[axis] * per_byte + n)] * (1 << n * bits) for n in range(per_byte))
        return reduce(Term.__add__, parts).astype(CODE)

    return current_builder().stored(compute(replaced(numbers.shape, axis, numbers.shape[axis] // per_byte), byte))


def _through_packed(numbers: LazyArray, axis: int, low: int, high: int) -> LazyArray:
    """Returns constant integers as ones that are read from packed bytes, which is all that a kernel then holds."""
    bits = (high - low).bit_length()
    if numbers.fixed_shape[axis] % (8 // bits):
        return numbers
    codes = packed((numbers - low).astype(CODE), axis, bits)
    return compute(numbers.shape, lambda at: (unpacked(codes, at, axis, bits) + low).astype(numbers.dtype))


_CONVERTERS: dict[str, Callable[..., LazyArray]] = {
    "Cast": lambda x, *, to, **attributes: _converted(x, stored_type(to), **attributes),
    "CastLike": lambda x, like, **attributes: _converted(x, like.dtype, **attributes),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": dequantize_small,
}
