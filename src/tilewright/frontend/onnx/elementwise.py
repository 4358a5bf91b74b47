"""ONNX's operators on single elements. Most activations are functions of these in ONNX's own definitions."""

import math
from functools import partial, reduce

from tilewright.arrays import elementwise as ops
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import full
from tilewright.arrays.terms import where
from tilewright.errors import require
from tilewright.frontend.onnx.registry import CONVERTERS, converts, element_type, one_of, single
from tilewright.ir.dtypes import BOOL

_DIRECT = {
    **{
        name: name.lower()
        for name in ["Abs", "Neg", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"]
    },
    **{name: name.lower() for name in ["Floor", "Ceil", "Erf", "Sigmoid", "Add", "Sub", "Mul", "Not", "IsNaN"]},
    **{name: "arc" + name[1:] for name in ["Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"]},
    **{prefix + name: "bit" + name.lower() for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
    "Round": "rint",
    "BitwiseNot": "invert",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}


def _direct(name: str, first: LazyArray, /, *others: LazyArray) -> LazyArray:
    return first.apply(name, *others)


CONVERTERS.update({onnx_name: partial(_direct, name) for onnx_name, name in _DIRECT.items()})
CONVERTERS.update(
    Div=ops.divide, Pow=ops.power, Sign=ops.sign, Softplus=ops.softplus, Where=where, PRelu=ops.leaky_relu
)
CONVERTERS.update(
    Identity=lambda x: x,
    Reciprocal=lambda x: 1 / x,
    Relu=ops.relu,
    Max=lambda *xs: reduce(ops.maximum, xs),
    Min=lambda *xs: reduce(ops.minimum, xs),
    Sum=lambda *xs: reduce(LazyArray.__add__, xs),
    Mean=lambda *xs: (reduce(LazyArray.__add__, (x.widened() for x in xs)) / len(xs)).astype(xs[0].dtype),
)


@converts("Clip")
def _clip(x: LazyArray, low: LazyArray | None = None, high: LazyArray | None = None) -> LazyArray:
    return ops.clip(x, low, high)


@converts("LeakyRelu")
def _leaky_relu(x: LazyArray, *, alpha: float = 0.01) -> LazyArray:
    return ops.leaky_relu(x.widened(), alpha).astype(x.dtype)


@converts("Gelu")
def _gelu(x: LazyArray, *, approximate: str = "none") -> LazyArray:
    return ops.gelu(x, one_of("approximate", approximate, "none", "tanh") == "tanh")


@converts("Mod")
def _mod(x: LazyArray, y: LazyArray, *, fmod: int = 0) -> LazyArray:
    return ops.remainder(x, y) if fmod else x.apply("mod", y)


@converts("BitShift")
def _bit_shift(x: LazyArray, y: LazyArray, *, direction: str) -> LazyArray:
    return x.apply("lshift" if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT" else "rshift", y)


@converts("IsInf")
def _is_inf(x: LazyArray, *, detect_negative: int = 1, detect_positive: int = 1) -> LazyArray:
    low = -math.inf if detect_negative else math.nan
    high = math.inf if detect_positive else math.nan
    return x.apply("eq", low) | x.apply("eq", high)


@converts("Cast")
def _cast(x: LazyArray, *, to: int, saturate: int = 1, round_mode: str = "up") -> LazyArray:
    """Converts `Cast`. The last two attributes concern only 8-bit floats."""
    return x.cast(element_type(to))


@converts("CastLike")
def _cast_like(x: LazyArray, like: LazyArray, *, saturate: int = 1, round_mode: str = "up") -> LazyArray:
    return x.cast(like.dtype)


@converts("Dropout")
def _dropout(
    x: LazyArray, rate: LazyArray | None = None, training: LazyArray | None = None, *, seed: int = 0, ratio: float = 0.5
) -> list[LazyArray]:
    drops = training is not None and single(training) and (rate is None or single(rate))
    require(not drops, "it is in training mode, which is not supported")
    return [x, full(x.shape, True, BOOL)]
