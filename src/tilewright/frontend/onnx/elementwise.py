"""ONNX's operators on single elements. Most activations are functions of these in ONNX's own definitions."""

import math
from functools import partial, reduce

from tilewright.arrays import elementwise as ops
from tilewright.arrays.shapes import full
from tilewright.arrays.terms import where
from tilewright.errors import require
from tilewright.frontend.onnx.registry import CONVERTERS, converts, element_type, one_of, single
from tilewright.graph.values import Value, constant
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


def _direct(name: str, first: Value, /, *others: Value) -> Value:
    return first.apply(name, *others)


CONVERTERS.update({onnx_name: partial(_direct, name) for onnx_name, name in _DIRECT.items()})
CONVERTERS.update(Div=ops.divide, Pow=ops.power, Sign=ops.sign, Softplus=ops.softplus, Where=where)
CONVERTERS.update(
    Identity=lambda x: x,
    Reciprocal=lambda x: 1 / x,
    Relu=lambda x: ops.clip(x, 0, None),
    Max=lambda *xs: reduce(ops.maximum, xs),
    Min=lambda *xs: reduce(ops.minimum, xs),
    Sum=lambda *xs: reduce(Value.__add__, xs),
    Mean=lambda *xs: (reduce(Value.__add__, (x.widened() for x in xs)) / len(xs)).astype(xs[0].dtype),
)


@converts("Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return ops.clip(x, low, high)


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, constant(alpha, x.widened().dtype) * x.widened(), x.widened()).astype(x.dtype)


@converts("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return where(x < 0, slope * x, x)


@converts("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, one_of("approximate", approximate, "none", "tanh") == "tanh")


@converts("Mod")
def mod(x: Value, y: Value, *, fmod: int = 0) -> Value:
    return ops.remainder(x, y) if fmod else x.apply("mod", y)


@converts("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    return x.apply("lshift" if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT" else "rshift", y)


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return x.apply("eq", -math.inf if detect_negative else math.nan) | x.apply(
        "eq", math.inf if detect_positive else math.nan
    )


@converts("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes concern only types of 8 bits that are not supported."""
    return x.cast(element_type(to))


@converts("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.cast(like.dtype)


@converts("Dropout")
def dropout(
    x: Value, rate: Value | None = None, training: Value | None = None, *, seed: int = 0, ratio: float = 0.5
) -> list[Value]:
    drops = training is not None and single(training) and (rate is None or single(rate))
    require(not drops, "it is in training mode, and random numbers are not supported")
    return [x, full(x.shape, True, BOOL)]
