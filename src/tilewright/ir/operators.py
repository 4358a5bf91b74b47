"""The scalar operators of the IR and their reference meaning on NumPy scalars and arrays.

All operands of an operator have one type, which is never float16 or bfloat16. Integers wrap.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.dtypes import reinterpreted


@dataclass(frozen=True)
class Operator:
    """The operands that a scalar operator takes, and what it computes."""

    arity: int
    kinds: str
    """The NumPy kinds of the types that it takes: b, i, u, f."""
    meaning: Callable[..., Any]
    predicate: bool = False
    """Whether it gives bool rather than its operands' type."""


def _where(condition: Any, then: Any, otherwise: Any) -> Any:
    return np.where(condition, then, otherwise)[()]


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        return base**exponent
    return _where(exponent < 0, base.dtype.type(0), base ** np.maximum(exponent, 0))


def _through_float(function: Callable[[float], float]) -> Callable[[Any], Any]:
    on_each = np.frompyfunc(function, 1, 1)
    return lambda value: np.asarray(on_each(value), np.float64).astype(value.dtype)[()]


def _gamma(is_logarithm: bool, x: float) -> float:
    """Gives what C's functions do where Python's raise an exception."""
    try:
        return math.lgamma(x) if is_logarithm else math.gamma(x)
    except (ValueError, OverflowError) as error:
        if is_logarithm:
            return math.inf
        return math.nan if x and isinstance(error, ValueError) else math.copysign(math.inf, x)


_FLOAT_FUNCTIONS = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan "
    "sinh cosh tanh arcsinh arccosh arctanh floor ceil trunc rint"
)

OPERATORS: dict[str, Operator] = {
    "add": Operator(2, "iuf", np.add),
    "sub": Operator(2, "iuf", np.subtract),
    "mul": Operator(2, "iuf", np.multiply),
    "div": Operator(2, "f", np.divide),
    "floordiv": Operator(2, "iuf", np.floor_divide),
    "mod": Operator(2, "iuf", np.remainder),
    "pow": Operator(2, "iuf", _power),
    "neg": Operator(1, "iuf", np.negative),
    "abs": Operator(1, "iuf", np.absolute),
    # Python's: the first operand, unless the second compares greater (or less).
    "max": Operator(2, "biuf", lambda a, b: _where(b > a, b, a)),
    "min": Operator(2, "biuf", lambda a, b: _where(b < a, b, a)),
    # NumPy's: the first two propagate a NaN and the other two ignore it.
    **{name: Operator(2, "f", getattr(np, name)) for name in ("maximum", "minimum", "fmax", "fmin")},
    "bitand": Operator(2, "biu", np.bitwise_and),
    "bitor": Operator(2, "biu", np.bitwise_or),
    "bitxor": Operator(2, "biu", np.bitwise_xor),
    "invert": Operator(1, "iu", np.invert),
    "lshift": Operator(2, "iu", np.left_shift),
    "rshift": Operator(2, "iu", np.right_shift),
    # The bits of a float as a signed integer of 32 or 64 bits, or the other way round.
    "reinterpret": Operator(1, "if", lambda value: value.view(reinterpreted(value.dtype))),
    # A Python index and its axis's length, to the position that it names.
    "wrap": Operator(2, "i", lambda value, length: _where(value < 0, value + length, value)),
    **{name: Operator(2, "biuf", getattr(operator, name), True) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "not": Operator(1, "b", np.logical_not, True),
    **{name: Operator(1, "f", getattr(np, name), True) for name in ("isnan", "isinf", "isfinite", "signbit")},
    **{name: Operator(1, "f", getattr(np, name)) for name in _FLOAT_FUNCTIONS.split()},
    **{name: Operator(2, "f", getattr(np, name)) for name in ("arctan2", "hypot", "copysign", "fmod")},
    "erf": Operator(1, "f", _through_float(math.erf)),
    "erfc": Operator(1, "f", _through_float(math.erfc)),
    "gamma": Operator(1, "f", _through_float(partial(_gamma, False))),
    "lgamma": Operator(1, "f", _through_float(partial(_gamma, True))),
    "sigmoid": Operator(1, "f", _through_float(lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))))),
}


def library_name(name: str) -> str:
    """Returns the name that the C library has for an operator on float64."""
    return {"abs": "fabs", "gamma": "tgamma"}.get(name) or name.replace("arc", "a")


def reducing_ufunc(name: str) -> Any:
    """Returns the ufunc that reduces as an operator does. Python's `max` and `min` pass over a NaN among the terms."""
    return {"max": np.fmax, "min": np.fmin}.get(name) or OPERATORS[name].meaning


EXACT_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "pow": lambda a, b: a ** (min(b, 64 + b % 2)) if b >= 0 else 1 << 64,
    "lshift": lambda a, b: a << min(b, 64) if b >= 0 else 1 << 64,
}
"""Python's integer operators that can leave 64 bits. A negative power or shift counts as leaving them."""
