"""The 8-bit floats and the types of fewer bits. A model only stores and converts them, so no graph has such a type.

A `SmallTensor` stands for the same numbers in an ordinary type. Weights, inputs and outputs have a byte for each code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from tilewright.arrays.elementwise import clip
from tilewright.arrays.lazy import IndexFunction, LazyArray, constant, reduced
from tilewright.arrays.shapes import Extents, Shape
from tilewright.arrays.terms import Term, number, where
from tilewright.errors import Error
from tilewright.frontend.onnx.registry import element_type
from tilewright.graph.narrow import weights_of
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import DTYPES, FLOAT32, FLOAT64, INT32, DType, is_float
from tilewright.ir.index import Expr, Index

_NAMES = "INT4 UINT4 INT2 UINT2 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT4E2M1"
SMALL_TYPES: dict[int, DType] = {
    code: helper.tensor_dtype_to_np_dtype(code) for name, code in TensorProto.DataType.items() if name in _NAMES.split()
}
"""Each type by ONNX's number for it."""
CODE = DTYPES["uint8"]
"""The type in which kernels read and write them."""
_finfo: Any = ml_dtypes.finfo


@dataclass(frozen=True, eq=False)
class SmallTensor(LazyArray):
    """A tensor of a small type, which can be rearranged but not computed with."""

    numbers: LazyArray
    """Its elements as int8, uint8 or float32."""
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.numbers.shape

    def element(self, at: Sequence[Index]) -> Expr:
        raise Error(f"it does not take {self.type}")

    def view(self, shape: Extents, source: IndexFunction) -> Self:
        return replace(self, numbers=self.numbers.view(shape, source))


def stored_type(code: int) -> DType:
    """Converts ONNX's number for a type that may be a small one."""
    return SMALL_TYPES[code] if code in SMALL_TYPES else element_type(code)


def is_small(dtype: DType) -> bool:
    """Tells whether a type is one of the `SMALL_TYPES`."""
    return dtype in SMALL_TYPES.values()


def integer_range(dtype: DType) -> tuple[int, int] | None:
    """Returns the least and the greatest number of a small type, unless that is a float."""
    return None if dtype.name.startswith("float") else (int(_table(dtype).min()), int(_table(dtype).max()))


def numbers_of(x: LazyArray) -> LazyArray:
    """Returns a tensor in a type that can be computed with."""
    return x.numbers if isinstance(x, SmallTensor) else x


def tensor_of(array: Array) -> LazyArray:
    """Makes a constant of any type."""
    if not is_small(array.dtype):
        return weights_of(array)
    codes = array.view(CODE)
    return decoded(constant(codes), array.dtype, is_finite=bool(np.isfinite(_table(array.dtype))[codes].all()))


def _table(dtype: DType) -> Array:
    """Returns the number that each byte stands for."""
    return np.arange(256).astype(CODE).view(dtype).astype(FLOAT32)


def _wrapped(whole: LazyArray, low: int, high: int) -> LazyArray:
    return whole.lift(lambda n: (((n - low) & (high - low)) + low).astype(DTYPES["int8"] if low else CODE), whole)


def decoded(codes: LazyArray, dtype: DType, is_finite: bool = False) -> SmallTensor:
    """Returns the tensor whose elements have some codes. It takes fewer instructions if each `is_finite`."""
    if limits := integer_range(dtype):
        return SmallTensor(_wrapped(codes.astype(INT32), *limits), dtype)
    info, table = _finfo(dtype), _table(dtype)
    sign_bit = info.nexp + info.nmant

    def element(byte: Term) -> Term:
        code = byte.astype(INT32)
        magnitude = code & (2**sign_bit - 1)
        exponent = magnitude.apply("rshift", info.nmant).apply("max", 1) - 1
        power = (1 - code.apply("rshift", sign_bit) * 2).apply("lshift", exponent).astype(FLOAT32)
        value: Term = (magnitude - exponent * 2**info.nmant).astype(FLOAT32) * power * float(table[1])
        for special in () if is_finite else np.flatnonzero(~np.isfinite(table)):
            value = where(code.apply("eq", int(special)), float(table[special]), value)
        return value

    return SmallTensor(codes.lift(element, codes), dtype)


def encoded(x: SmallTensor) -> LazyArray:
    """Returns the code of each element."""
    if limits := integer_range(x.type):
        return x.numbers.astype(CODE) & (limits[1] - limits[0])
    info, table = _finfo(x.type), _table(x.type)
    half = 2 ** (info.nexp + info.nmant)
    steps, numbers = constant(table[:half]), x.numbers
    rank = reduced(x.shape, "add", [half], lambda at, step: (steps[step] < abs(numbers[at])).astype(INT32))
    codes = where(numbers.apply("signbit"), rank + half, rank)
    return where(numbers.apply("isnan"), int(np.array(np.nan).astype(x.type).view(CODE)), codes).astype(CODE)


def rounded(x: LazyArray, dtype: DType, saturates: bool) -> SmallTensor:
    """Converts numbers to a small type. Integers wrap, and floats round to even."""
    if limits := integer_range(dtype):
        x = x.widened()
        if is_float(x.dtype):  # ONNX leaves a float that is out of range open, and its tests have zero
            x = where((x > limits[0] - 1) & (x < limits[1] + 1), x, 0)
        return SmallTensor(_wrapped(x.astype(INT32), *limits), dtype)
    info, table = _finfo(dtype), _table(dtype)
    largest, wide = float(info.max), FLOAT64 if x.dtype.itemsize > 4 or x.dtype.kind in "iu" else FLOAT32
    saturates = saturates or bool(np.isfinite(table).all())

    def element(given: Term) -> Term:
        value = clip(given, *(number(n * (largest if saturates else 2 * largest), wide) for n in (-1, 1)))
        shifted = value * 2.0 ** (np.finfo(wide).nmant - info.nmant) + value
        normal = shifted - (shifted - value)  # Veltkamp's splitting leaves just the leading bits
        subnormal = (value / float(table[1])).apply("rint") * float(table[1])
        value = where(abs(value) < float(info.smallest_normal), subnormal, normal)
        if not saturates:
            value = where(abs(value) > largest, value * (np.inf if np.isinf(table).any() else np.nan), value)
        if not np.signbit(table[table == 0]).any():
            value = where(value.apply("eq", 0), 0, value)
        return value.astype(FLOAT32)

    return SmallTensor(x.lift(element, x.cast(FLOAT32 if x.dtype.itemsize == 2 else x.dtype).astype(wide)), dtype)
