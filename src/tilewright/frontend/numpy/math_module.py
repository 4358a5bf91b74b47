"""The functions of `math` that are no single operator, as kernels, and NumPy's `gcd` and `lcm` beside theirs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call
from tilewright.frontend.python.registry import FUNCTIONS, H, inlined_for
from tilewright.frontend.python.values import Value, is_known

_MAX_PARTIALS = 2100
"""So many floats without a bit in common can there be."""


def _computes(function: Callable[..., Any]) -> Callable[[H], H]:
    """Registers a kernel for a function. A call on constants gives a constant."""

    def register(kernel: H) -> H:
        def handler(_: Builder, /, *args: Value, **keywords: Value) -> Value:
            if is_known((*args, *keywords.values())):
                return fold_call(partial(function, **keywords), *args)
            return partial(kernel, *args, **keywords)

        FUNCTIONS[function] = handler
        return kernel

    return register


# Integers


def _whole(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        raise TypeError("a float cannot be interpreted as an integer")
    return int(value)


def _natural(value: Any) -> Any:
    if value < 0:
        raise ValueError("the argument must not be negative")
    return _whole(value)


def _common_divisor(a: Any, b: Any) -> Any:
    while b:
        a, b = b, a % b
    return abs(a)


def _common_multiple(a: Any, b: Any) -> Any:
    return abs(a // _common_divisor(a, b)) * abs(b) if a and b else a & b


@_computes(math.gcd)
def _gcd(*integers: Any) -> Any:
    result = abs(_whole(integers[0]))
    for each in integers[1:]:
        result = _common_divisor(result, _whole(each))
    return result


@_computes(math.lcm)
def _lcm(*integers: Any) -> Any:
    result = abs(_whole(integers[0]))
    for each in integers[1:]:
        result = _common_multiple(result, _whole(each))
    return result


def _on_elements(function: Any) -> Any:
    def apply(x1: Any, x2: Any, /) -> Any:
        dtype = np.result_type(x1, x2)
        if dtype.kind not in ("i", "u"):
            refuse("np.gcd and np.lcm take integers")
        first, second = np.broadcast_arrays(np.asarray(x1, dtype), np.asarray(x2, dtype))
        result = np.empty(first.shape, dtype)
        for at in np.ndindex(first.shape):
            result[at] = function(first[at], second[at])
        return result[()]

    return apply


inlined_for(np.gcd)(_on_elements(_common_divisor))
inlined_for(np.lcm)(_on_elements(_common_multiple))


@_computes(math.isqrt)
def _isqrt(n: Any, /) -> Any:
    root = int(math.sqrt(_natural(n)))
    return root - 1 if root * root > n else root


@_computes(math.perm)
def _perm(n: Any, k: Any = None, /) -> Any:
    top, count = _natural(n), _natural(n if k is None else k)
    result = int(count <= top)
    for taken in range(count * result):
        result *= top - taken
    return result


@_computes(math.factorial)
def _factorial(n: Any, /) -> Any:
    return math.perm(n)


@_computes(math.comb)
def _comb(n: Any, k: Any, /) -> Any:
    """Divides before it multiplies, so that nothing overflows unless the result does."""
    top, count = _natural(n), _natural(k)
    result = int(count <= top)
    for taken in range(min(count, top - count)):
        whole, rest = divmod(result, taken + 1)
        result = whole * (top - taken) + rest * (top - taken) // (taken + 1)
    return result


# Floats


@_computes(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-09, abs_tol: Any = 0.0) -> Any:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    x, y = float(a), float(b)
    size = max(abs(x), abs(y))
    return x == y or (size < math.inf and abs(x - y) <= max(float(rel_tol) * size, float(abs_tol)))


@_computes(math.frexp)
def _frexp(x: Any, /) -> Any:
    mantissa, exponent = np.frexp(float(x))
    return float(mantissa), int(exponent)


@_computes(math.ldexp)
def _ldexp(x: Any, i: Any, /) -> Any:
    return float(np.ldexp(float(x), np.int64(_whole(i))))


@_computes(math.modf)
def _modf(x: Any, /) -> Any:
    fraction, whole = np.modf(float(x))
    return float(fraction), float(whole)


@_computes(math.nextafter)
def _nextafter(x: Any, y: Any, /) -> Any:
    return float(np.nextafter(float(x), float(y)))


@_computes(math.ulp)
def _ulp(x: Any, /) -> Any:
    size = abs(float(x))
    return float(np.spacing(min(size, 2.0**1023))) if size < math.inf else size


@_computes(math.remainder)
def _remainder(x: Any, y: Any, /) -> Any:
    """Takes an even multiple away first, so that a tie then goes to the even quotient."""
    period = abs(float(y))
    rest = math.fmod(abs(float(x)), 2 * period)
    if rest > period - rest:
        rest -= period
        if rest >= period - rest:
            rest -= period
    return math.copysign(1, x) * rest


# Sequences


@_computes(math.prod)
def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    result = start
    for factor in iterable:
        result = result * factor
    return result


@_computes(math.dist)
def _dist(p: Any, q: Any, /) -> Any:
    if len(p) != len(q):
        raise ValueError("both points must have the same number of dimensions")
    squares = 0.0
    for a, b in zip(p, q):  # noqa: B905
        squares += (float(a) - float(b)) ** 2
    length = math.sqrt(squares)
    if not 1e-140 < length < math.inf:
        length = 0.0
        for a, b in zip(p, q):  # noqa: B905
            length = math.hypot(length, float(a) - float(b))
    return length


@_computes(math.fsum)
def _fsum(seq: Any, /) -> Any:
    """Keeps the exact sum as floats of growing size that have no bit in common (Shewchuk's expansions)."""
    partials, count, special = np.empty(_MAX_PARTIALS), 0, 0.0
    for item in seq:
        carry, kept = float(item), 0
        for n in range(count):
            carry, error = _two_sum(carry, float(partials[n]))
            if abs(error) > 0:
                partials[kept] = error
                kept += 1
        if math.isfinite(carry):
            partials[kept] = carry
            count = kept + 1
        else:
            special += carry
    total = error = 0.0
    while count and not error:
        count -= 1
        total, error = _two_sum(total, float(partials[count]))
    if count and (error < 0) == (partials[count - 1] < 0) and total + 2 * error - total == 2 * error:
        total += 2 * error  # what looked like a tie is none
    return special or total


def _two_sum(a: Any, b: Any) -> Any:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)
