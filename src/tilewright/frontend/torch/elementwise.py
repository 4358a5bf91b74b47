"""ATen's functions of single elements."""

import math
from functools import partial
from typing import Any

import torch

from tilewright.arrays import elementwise as ops
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import broadcast_to, full
from tilewright.arrays.terms import operator_for, where
from tilewright.errors import require
from tilewright.frontend.torch.registry import (
    CONVERTERS,
    OpenNumber,
    converts,
    element_type,
    math_type,
    raises_outside,
    result_type,
    torch_type,
    typed,
    unrounded,
    wide,
)
from tilewright.ir.dtypes import BOOL, FLOAT16, is_float, is_storage_only
from tilewright.ir.index import ONE

_SAME = "abs neg sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc sigmoid copysign hypot"
_RENAMED = {name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")}
_RENAMED |= {"bitwise_and": "bitand", "bitwise_or": "bitor", "bitwise_xor": "bitxor"}


def _operation(name: str, first: Any, *others: Any) -> LazyArray:
    return wide(first).apply(name, *map(wide, others))


def _rounding(name: str, x: LazyArray) -> LazyArray:
    return x.apply(name) if is_float(x.dtype) else x


def _comparison(name: str, x: LazyArray, y: Any) -> LazyArray:
    def stand_in(operand: Any) -> Any:
        if isinstance(operand, LazyArray):
            return torch.empty([1] if operand.rank else [], dtype=torch_type(operand.dtype))
        return operand.example if isinstance(operand, OpenNumber) else operand

    dtype = element_type(torch.result_type(stand_in(x), stand_in(y)))
    return typed(x, dtype).apply(name, typed(y, dtype))


CONVERTERS.update({name: partial(_operation, own) for name, own in ({n: n for n in _SAME.split()} | _RENAMED).items()})
CONVERTERS.update({name: partial(_rounding, name) for name in ("floor", "ceil", "trunc")})
CONVERTERS.update({name: partial(_comparison, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
CONVERTERS.update(
    {
        "round.default": partial(_rounding, "rint"),
        "rsqrt": lambda x: 1 / wide(x).apply("sqrt"),
        "reciprocal": lambda x: 1 / wide(x),
        "sign": lambda x: where(x.apply("ne", x), 0, ops.sign(x)),
        "relu": ops.relu,
        "gelu": lambda x, approximate="none": ops.gelu(x, approximate == "tanh"),
        "leaky_relu": lambda x, negative_slope=0.01: ops.leaky_relu(wide(x), negative_slope),
        "maximum": lambda x, y: ops.maximum(typed(x), typed(y)),
        "minimum": lambda x, y: ops.minimum(typed(x), typed(y)),
        "remainder": lambda x, y: wide(x).apply("mod", _divisor(y)),
        "fmod": lambda x, y: ops.remainder(wide(x), _divisor(y)),
        "where.self": lambda condition, x, y: where(condition, typed(x), typed(y)),
        "isnan": lambda x: x.apply("ne", x),
        "isinf": lambda x: x.apply("isinf") if is_float(x.dtype) else full(x.shape, False, BOOL),
        "bitwise_not": lambda x: ~x,
        "logical_not": lambda x: ~ops.truth(x),
        "logical_and": lambda x, y: ops.truth(x) & ops.truth(y),
        "logical_or": lambda x, y: ops.truth(x) | ops.truth(y),
        "logical_xor": lambda x, y: ops.truth(x).apply("bitxor", ops.truth(y)),
        "copy": lambda x, source, non_blocking=False: broadcast_to(typed(source), x.shape),
    }
)


def _scaled(y: Any, alpha: float) -> LazyArray:
    return wide(y) if alpha == 1 else wide(y) * wide(alpha)


def _is_scalar(operand: Any) -> bool:
    """Returns whether a second factor or a divisor is one number, which eager mode does not round to 16 bits."""
    return not isinstance(operand, LazyArray) or operand.size == ONE


def _divisor(y: Any, is_rounded: bool = True) -> LazyArray:
    divisor = wide(y) if is_rounded else unrounded(y)
    if not is_float(divisor.dtype):
        raises_outside(divisor, 1, 1 << 64)
    return divisor


@converts("add")
def _add(x: Any, y: Any, alpha: float = 1) -> LazyArray:
    return wide(x).apply(operator_for("add", result_type()), _scaled(y, alpha))


@converts("sub")
def _subtract(x: Any, y: Any, alpha: float = 1) -> LazyArray:
    return wide(x) - _scaled(y, alpha)


@converts("mul")
def _multiply(x: Any, y: Any) -> LazyArray:
    return wide(x).apply(operator_for("mul", result_type()), unrounded(y) if _is_scalar(y) else wide(y))


@converts("div")
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> LazyArray:
    if rounding_mode and is_storage_only(result_type()):
        require(_is_scalar(y), "eager mode rounds its steps to 16 bits")
    divisor = _divisor(y, is_rounded=not _is_scalar(y))
    if rounding_mode == "floor":
        return wide(x).apply("floordiv", divisor)
    quotient = ops.divide(wide(x), divisor)
    return _rounding("trunc", quotient) if rounding_mode else quotient


@converts("floor_divide")
def _floor_divide(x: Any, y: Any) -> LazyArray:
    return _divide(x, y, "floor")


@converts("pow")
def _power(x: Any, y: Any) -> LazyArray:
    require(is_float(result_type()) or (isinstance(y, int) and y >= 0), "an integer's exponent may be negative")
    if not isinstance(y, LazyArray) and y in (0.5, -0.5):
        root = wide(x).apply("sqrt")
        if result_type() == FLOAT16:  # for which eager mode has no such shortcut
            root = where(wide(x).apply("eq", -math.inf), math.inf, abs(root))
        return root if y > 0 else 1 / root
    is_multiplied = not isinstance(y, LazyArray) and y in (2, 3)
    return ops.power(wide(x), constant(y, math_type()) if is_multiplied else wide(y))


@converts("clamp")
def _clamp(x: LazyArray, min: Any = None, max: Any = None) -> LazyArray:
    result = typed(x) if min is None else ops.maximum(typed(x), typed(min))
    return result if max is None else ops.minimum(result, typed(max))


@converts("hardtanh")
def _hardtanh(x: LazyArray, min_val: float = -1, max_val: float = 1) -> LazyArray:
    return ops.clip(x, typed(min_val), typed(max_val))


@converts("elu")
def _elu(x: LazyArray, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> LazyArray:
    return ops.elu(wide(x), alpha, scale, input_scale)


@converts("_to_copy", "prims.convert_element_type", "prims.copy_strided", "clone", "alias", "detach", "lift_fresh_copy")
def _cast(x: LazyArray, *_: Any, **__: Any) -> LazyArray:
    return typed(x)
