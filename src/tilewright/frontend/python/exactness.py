"""Proofs that a type holds a number exactly, and that two expressions give the same number whatever their types."""

import math
import operator
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.values import Scalar, Value
from tilewright.ir.dtypes import COMPLEX128, FLOAT64, INT64, DType, is_bfloat16, is_complex, is_float, limits, part_type
from tilewright.ir.expr import Cast, Exact, Op, Select, Within, const, constant_value
from tilewright.ir.index import Expr, Index, data_index

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def nearest(value: Any, dtype: DType) -> Any:
    """Converts a constant to a NumPy scalar. Beyond the range of an integer type, it saturates."""
    value = value.item() if isinstance(value, np.generic) else value
    value = value if is_complex(dtype) else value.real
    if not is_float(part_type(dtype)):
        low, high = limits(dtype)
        return dtype.type(0 if value != value else int(min(max(value, low), high)))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return dtype.type(value if is_complex(dtype) else float(value))


def exact_integers(dtype: DType) -> tuple[int, int]:
    """Returns the range in which a type holds every integer."""
    if not is_float(dtype):
        return limits(dtype)
    top = 1 << (8 if is_bfloat16(dtype) else np.finfo(dtype).nmant + 1)
    return -top, top


def _canonical(value: Any) -> Expr:
    """Returns a constant in a type that depends only on its value, so that equal numbers compare equal."""
    if isinstance(value, complex):
        return _canonical(value.real) if repr(value.imag) == "0.0" else const(value, COMPLEX128)
    is_whole = math.isfinite(value) and value == int(value) and (value or math.copysign(1, value) > 0)
    if is_whole and limits(INT64)[0] <= value < 1 << 64:
        return const(int(value), INT64 if value <= limits(INT64)[1] else np.dtype(np.uint64))
    return const(value, FLOAT64)


def _scaled_zero(expr: Expr) -> Expr | None:
    """Recognizes zero times or over a count or its root, such as the mean of nothing, and drops its types.

    Such a value is the same in float32 and float64.
    """
    if not isinstance(expr, Op) or expr.name not in ("mul", "div") or not is_float(expr.dtype):
        return None
    zero, factor = expr.operands
    if expr.name == "mul" and constant_value(zero) != 0:
        zero, factor = factor, zero
    if constant_value(zero) != 0:
        return None
    is_root = False
    while is_float(factor.dtype):
        match factor:
            case Cast(dtype, inner) if dtype.itemsize >= 4:
                factor = inner
            case Op("sqrt", (inner,)):
                factor = inner
                is_root = True
            case _:
                return None
    return Op(expr.name, (_canonical(constant_value(zero)), Op("sqrt", (factor,)) if is_root else factor))


@dataclass(frozen=True)
class Exactness:
    """Proves that conversions lose nothing, from what the builder knows at its current point."""

    builder: Builder
    lossless: Collection[Expr] = ()
    """Casts that are known to keep their operand's value."""

    def holds(self, dtype: DType, value: Value) -> bool:
        """Tells whether converting a number to a type certainly keeps its value."""
        if isinstance(value, Scalar):
            return self._holds(dtype, value.expr)
        given = value.item() if isinstance(value, np.generic) else value
        found = nearest(value, dtype).item()
        if isinstance(given, complex) or is_complex(dtype):
            own = part_type(dtype)
            return self.holds(own, given.real) and (self.holds(own, given.imag) if own != dtype else not given.imag)
        if given != given:
            return is_float(dtype)
        return bool(given == found) and math.copysign(1, given) == math.copysign(1, found)

    def _holds(self, dtype: DType, expr: Expr) -> bool:
        if expr.dtype == dtype:
            return True
        if (known := constant_value(expr)) is not None:
            return self.holds(dtype, known)
        if isinstance(expr, Select) and self._holds(dtype, expr.then) and self._holds(dtype, expr.otherwise):
            return True
        if isinstance(expr, Cast) and self._is_lossless(expr) and self._holds(dtype, expr.value):
            return True
        if isinstance(expr, Within) and self._lies_within(expr.value, expr.low, expr.high):
            return self._holds(dtype, expr.value)
        if is_complex(expr.dtype):
            return is_complex(dtype) and dtype.itemsize > expr.dtype.itemsize
        if is_complex(dtype):
            return self._holds(part_type(dtype), expr)
        if _scaled_zero(expr):
            return is_float(dtype)
        if is_float(expr.dtype):
            return is_float(dtype) and dtype.itemsize > expr.dtype.itemsize
        low, high = self.builder.interval(expr)
        least, greatest = exact_integers(dtype)
        return least <= low and high <= greatest

    def _is_lossless(self, cast: Cast) -> bool:
        return cast in self.lossless or self._holds(cast.dtype, cast.value)

    def same(self, first: Expr, second: Expr) -> bool:
        """Tells whether two expressions certainly give the same number, or both fail."""
        return first == second or self._untyped(first) == self._untyped(second)

    def _untyped(self, expr: Expr) -> Expr:
        """Removes the types that make no difference to an expression's value. The result is only for comparing."""
        if (known := constant_value(expr)) is not None:
            return _canonical(known)
        if zero := _scaled_zero(expr):
            return zero
        match expr:
            case Cast(dtype, inner):
                return self._untyped(inner) if self._is_lossless(expr) else Cast(dtype, self._untyped(inner))
            case Within(inner, low, high) if self._lies_within(inner, low, high):
                return self._untyped(inner)
            case Select(condition, then, otherwise):
                return Select(*map(self._untyped, (condition, then, otherwise)))
            case Op("max" | "min", _) if not is_float(expr.dtype) and (winner := self._winner(expr)):
                return self._untyped(winner)
            case Op(name, operands) if name in (*COMPARISONS, "max", "min"):
                return Op(name, tuple(map(self._untyped, operands)))
            case Op("add" | "sub" | "mul" as name, operands) if self._cannot_wrap(expr):
                result: Index = getattr(operator, name)(*(data_index(self._untyped(each)) for each in operands))
                return result
            case Op(name, operands) | Exact(name, operands):
                return Cast(expr.dtype, type(expr)(name, tuple(map(self._untyped, operands)), *expr.identity()[2:]))  # type: ignore[arg-type]
        return expr

    def _cannot_wrap(self, op: Expr) -> bool:
        return not is_float(part_type(op.dtype)) and self.builder.interval(op) != limits(op.dtype)

    def _lies_within(self, value: Expr, low: Expr, high: Expr) -> bool:
        while isinstance(value, Cast) and self._holds(value.dtype, value.value):
            value = value.value
        if is_float(part_type(value.dtype)):
            return False
        least, greatest = self.builder.interval(value)
        return self.builder.interval(low)[1] <= least and greatest <= self.builder.interval(high)[0]

    def _winner(self, extremum: Op) -> Expr | None:
        """Returns the operand that a `max` or `min` certainly picks, or None."""
        for lower, higher in extremum.operands, extremum.operands[::-1]:
            if self.builder.interval(lower)[1] <= self.builder.interval(higher)[0]:
                return higher if extremum.name == "max" else lower
        return None
