"""The elementary functions of complex numbers, and the table of all formulas.

Branch cuts, signed zeros, infinities and NaN are those of C's Annex G, which NumPy and `cmath` follow. The inverse
functions are computed from two square roots, as in Kahan's "Branch Cuts for Complex Elementary Functions".
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.arrays.terms import Term, number, where
from tilewright.frontend.complex import arithmetic
from tilewright.frontend.complex.arithmetic import Pair, either, equals, is_whole, whole_power

_LN2 = math.log(2)
_NAN = complex(math.nan, math.nan)
_SATURATED = 20
"""From here on, `tanh` is 1, and `sinh` and `cosh` are half of `exp`, to the last bit."""


def _signed(size: Term | float, sign: Term) -> Term:
    return (size if isinstance(size, Term) else number(size, sign.dtype)).apply("copysign", sign)


def _larger_part(z: Pair) -> Term:
    return where(abs(z.real) > abs(z.imag), abs(z.real), abs(z.imag))


def _has_no_angle(z: Pair) -> Term:
    return ~z.imag.apply("isfinite")


def _is_huge(z: Pair) -> Term:
    """Tests whether adding 1 makes no difference."""
    limit = 1 / float(np.finfo(z.real.dtype).eps)
    return (abs(z.real) > limit) | (abs(z.imag) > limit)


def _rotated(function: Callable[[Pair], Pair], z: Pair) -> Pair:
    """Computes `function(i * z) / i`, which makes a trigonometric function of an odd hyperbolic one."""
    result = function(Pair(-z.imag, z.real))
    return Pair(result.imag, -result.real)


def _without_overflow(x: Term) -> tuple[Term, Term]:
    """Splits `exp(x)` into a smaller exponent and a factor, so that it can be multiplied by a sine in between."""
    limit = int(math.log(np.finfo(x.dtype).max))
    shift = limit - _SATURATED
    return where(x > limit, x - shift, x), where(x > limit, number(math.exp(shift), x.dtype), 1)


def _direction(angle: Term) -> Pair:
    return Pair(angle.apply("cos"), angle.apply("sin"))


def _exp(z: Pair) -> Pair:
    exponent, factor = _without_overflow(z.real)
    size = exponent.apply("exp")
    turned = _direction(z.imag).scaled(factor).scaled(size)
    result = either(z.real.apply("isinf") & _has_no_angle(z), Pair(size, size * 0), turned)
    return Pair(result.real, where(equals(z.imag, 0), z.imag, result.imag))


def _expm1(z: Pair) -> Pair:
    half = (z.imag / 2).apply("sin")
    turn = _direction(z.imag)
    return Pair(z.real.apply("expm1") * turn.real - 2 * half * half, z.real.apply("exp") * turn.imag)


def _cosh(z: Pair) -> Pair:
    x, y = z.real, z.imag
    size, factor = _without_overflow(abs(x))
    real = where(x.apply("isinf") & _has_no_angle(z), math.inf, size.apply("cosh") * (y.apply("cos") * factor))
    imag = where(equals(x, 0) & _has_no_angle(z), 0, _signed(size.apply("sinh"), x) * (y.apply("sin") * factor))
    return Pair(real, where(equals(y, 0), y * _signed(1, x), imag))


def _sinh(z: Pair) -> Pair:
    x, y = z.real, z.imag
    size, factor = _without_overflow(abs(x))
    is_kept = (equals(x, 0) | x.apply("isinf")) & _has_no_angle(z)
    real = where(is_kept, x, _signed(size.apply("sinh"), x) * (y.apply("cos") * factor))
    return Pair(real, where(equals(y, 0), y, size.apply("cosh") * (y.apply("sin") * factor)))


def _tanh(z: Pair) -> Pair:
    x, y = z.real, z.imag
    turn = _direction(y)
    sinh = x.apply("sinh")
    divisor = sinh * sinh + turn.real * turn.real
    near = Pair(sinh * (sinh * sinh + 1).apply("sqrt") / divisor, turn.imag * turn.real / divisor)
    far = Pair(_signed(1, x), where(_has_no_angle(z), 0, 4 * turn.imag * turn.real * (abs(x) * -2).apply("exp")))
    result = either((abs(x) > _SATURATED) & (x.apply("isinf") | ~_has_no_angle(z)), far, near)
    return Pair(where(equals(x, 0), x, result.real), where(equals(y, 0), y, result.imag))


def _moderated(z: Pair, undo: Callable[[float], float]) -> tuple[Pair, Term]:
    """Scales a number so that its size neither overflows nor is subnormal. Also returns `undo` of that factor."""
    info = np.finfo(z.real.dtype)
    is_large, is_small = _larger_part(z) > float(info.max) / 4, _larger_part(z) < float(info.tiny) * 4

    def chosen(function: Callable[[float], float]) -> Term:
        large, small, other = (number(function(factor), z.real.dtype) for factor in (0.25, 4.0**info.nmant, 1))
        return where(is_large, large, where(is_small, small, other))

    return z.scaled(chosen(float)), chosen(undo)


def _sqrt(z: Pair) -> Pair:
    x, y = z.real, z.imag
    scaled, factor = _moderated(z, lambda factor: factor**-0.5)
    larger = ((abs(scaled.real) + scaled.size) * 0.5).apply("sqrt") * factor
    smaller = where(z.is_zero, 0, abs(y) / (2 * larger))
    result = Pair(where(x >= 0, larger, smaller), _signed(where(x >= 0, smaller, larger), y))
    return either(y.apply("isinf"), Pair(abs(y), y), result)


def _log_of_size(z: Pair) -> Term:
    scaled, excess = _moderated(z, math.log)
    return scaled.size.apply("log") - excess


def _log(z: Pair) -> Pair:
    larger = _larger_part(z)
    smaller = where(abs(z.real) > abs(z.imag), z.imag, z.real)
    gap = (larger - 1) * (larger + 1) + smaller * smaller  # of the squared size from 1, with little cancellation
    return Pair(where((gap > -0.5) & (gap < 2), gap.apply("log1p") * 0.5, _log_of_size(z)), z.angle)


def _log1p(z: Pair) -> Pair:
    shifted = Pair(z.real + 1, z.imag)
    return Pair(shifted.size.apply("log"), shifted.angle)


def _arcsinh(z: Pair) -> Pair:
    x, y = z.real, z.imag
    a, b = _sqrt(Pair(1 + y, -x)), _sqrt(Pair(1 - y, x))
    near = Pair((a.real * b.imag - b.real * a.imag).apply("arcsinh"), y.apply("arctan2", (a * b).real))
    result = either(_is_huge(z), Pair(_signed(_log_of_size(z) + _LN2, x), y.apply("arctan2", abs(x))), near)
    return Pair(result.real, where(equals(y, 0), y, result.imag))


def _arccos(z: Pair) -> Pair:
    x, y = z.real, z.imag
    a, b = _sqrt(Pair(1 - x, -y)), _sqrt(Pair(1 + x, y))
    near = Pair(2 * a.real.apply("arctan2", b.real), (b.real * a.imag - b.imag * a.real).apply("arcsinh"))
    result = either(_is_huge(z), Pair(abs(y).apply("arctan2", x), _signed(_log_of_size(z) + _LN2, -y)), near)
    return Pair(where(equals(x, 0), math.pi / 2, result.real), result.imag)


def _arccosh(z: Pair) -> Pair:
    result = _arccos(z)
    return Pair(abs(result.imag), _signed(result.real, z.imag))


def _arctanh(z: Pair) -> Pair:
    x, y = abs(z.real), z.imag
    is_at_pole = equals(x, 1) & (abs(y) < float(np.finfo(x.dtype).eps))
    real = (4 * x / ((1 - x) * (1 - x) + y * y)).apply("log1p") / 4
    real = where(is_at_pole, (_LN2 - abs(y).apply("log")) / 2, real)
    near = Pair(real, (2 * y).apply("arctan2", (1 - x) * (1 + x) - y * y) / 2)
    half = z.scaled(0.5).size
    far = Pair(where(half.apply("isinf"), 0, x / 4 / half / half), where(y.apply("isnan"), y, _signed(math.pi / 2, y)))
    result = either(_is_huge(z), far, near)
    return Pair(_signed(where(equals(x, 0), 0, result.real), z.real), result.imag)


def _power(base: Pair, exponent: Pair) -> Pair:
    result = either(is_whole(exponent, False), whole_power(base, exponent.real, False), _exp(exponent * _log(base)))
    of_zero = either(exponent.real > 0, base.constant(0), base.constant(_NAN))
    return either(exponent.is_zero, base.constant(1), either(base.is_zero, of_zero, result))


def _python_power(base: Pair, exponent: Pair) -> Pair:
    size, angle = base.size.apply("pow", exponent.real), base.angle * exponent.real
    is_real = equals(exponent.imag, 0)
    size = where(is_real, size, size / (base.angle * exponent.imag).apply("exp"))
    angle = where(is_real, angle, angle + exponent.imag * base.size.apply("log"))
    of_zero = either(exponent.real > 0, base.constant(0), base.constant(_NAN))
    polar = either(base.is_zero, of_zero, _direction(angle).scaled(size))
    return either(is_whole(exponent, True), whole_power(base, exponent.real, True), polar)


def _from_polar(size: Term, angle: Term) -> Pair:
    result = Pair(
        size * angle.apply("cos"), where(equals(angle, 0), angle * _signed(1, size), size * angle.apply("sin"))
    )
    is_kept = (equals(size, 0) | size.apply("isinf")) & ~angle.apply("isfinite")
    return either(is_kept, Pair(abs(size), abs(size) * 0), result)


FORMULAS: dict[str, Callable[..., Any]] = {
    "complex": Pair,
    "rect": _from_polar,
    "real": operator.attrgetter("real"),
    "imag": operator.attrgetter("imag"),
    "abs": operator.attrgetter("size"),
    "angle": operator.attrgetter("angle"),
    "conjugate": Pair.conjugate,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": arithmetic.divide,
    "python_div": arithmetic.python_divide,
    "reciprocal": arithmetic.reciprocal,
    "pow": _power,
    "python_pow": _python_power,
    "sign": arithmetic.sign,
    "rint": lambda z: Pair(z.real.apply("rint"), z.imag.apply("rint")),
    "eq": arithmetic.are_equal,
    "ne": lambda a, b: ~arithmetic.are_equal(a, b),
    **{name: partial(arithmetic.ordered, name) for name in ("lt", "le", "gt", "ge")},
    "isnan": lambda z: z.real.apply("isnan") | z.imag.apply("isnan"),
    "isinf": lambda z: z.real.apply("isinf") | z.imag.apply("isinf"),
    "isfinite": lambda z: z.real.apply("isfinite") & z.imag.apply("isfinite"),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(z.scaled(_LN2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z).scaled(1 / _LN2),
    "log10": lambda z: _log(z).scaled(1 / math.log(10)),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": partial(_rotated, _sinh),
    "cos": lambda z: _cosh(Pair(-z.imag, z.real)),
    "tan": partial(_rotated, _tanh),
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": _arctanh,
    "arcsin": partial(_rotated, _arcsinh),
    "arccos": _arccos,
    "arctan": partial(_rotated, _arctanh),
}
"""What each operator computes. A complex operand or result is a `Pair`, and a real one a `Term`."""
