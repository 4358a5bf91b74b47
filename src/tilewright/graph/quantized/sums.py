"""Turns sums of dequantized numbers, and of their products, into sums of the bytes that are scaled afterwards."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np

from tilewright.arrays.shapes import decide
from tilewright.arrays.terms import Term, where
from tilewright.auto.fusion.policy import is_view
from tilewright.graph.quantized.forms import Dequantized, Forms
from tilewright.graph.quantized.signs import with_wanted_signs
from tilewright.graph.quantized.zero_points import expanded, half_expanded
from tilewright.graph.values import Readers, Value
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, limits
from tilewright.ir.expr import Const, Load, Op, at_least, can_fail, const
from tilewright.ir.index import Expr, product

_MAX_SUM = limits(INT32)[1]
_MAX_FLOAT_SUM = 1 << 24
"""Up to here, float32 holds every integer."""
_BIAS_TOLERANCE = 2.0**-22
"""A bias that is this near to a whole multiple of the scale was rounded from one."""


def sum_bytes(forms: Forms, readers: Readers) -> None:
    """Rewrites a value, if it is such a sum, its zero points and scales do not vary along it, and it fits int32."""
    value = forms.owner
    if value.combiner != "add" or not (factors := _factors(forms)):
        return
    largest = _largest_sum(forms, factors)
    if largest > _MAX_SUM and value.dtype != INT32:
        return
    total, offset = _unscaled(forms, factors)
    if total.expr == Load(value.buffer, value.own):
        return
    scales = _scales(forms, [scale for factor in factors for scale in factor.scales])
    if found := _whole_bias(forms, readers[value], scales, _MAX_SUM - largest):
        value, bias = found
        offset += bias
    total = _with_offset(forms, total, forms.folded(offset), value.dtype)
    value.formula = reduce(mul, scales, total).expr
    value.combiner = None
    value.depths = ()


def _unscaled(forms: Forms, factors: list[Dequantized]) -> tuple[Term, Term]:
    """Returns the sum without its scales, as a part that a run computes and a fixed offset.

    No dot product suits a batch of products that reuse only one factor, as in a depthwise convolution. Those take
    float32's multiply-add if that is exact.
    """
    roles = forms.owner.contraction
    if len(factors) < 2 or not roles or not roles.batch or roles.is_two_sided:
        return expanded(forms, with_wanted_signs(forms, factors))
    raw = replace(factors[0], zero=const(0, factors[0].zero.dtype))
    is_exact = _largest_sum(forms, [raw, factors[1]]) <= _MAX_FLOAT_SUM
    return half_expanded(forms, factors, FLOAT32 if is_exact else INT32)


def _with_offset(forms: Forms, total: Term, offset: Term, dtype: DType) -> Term:
    """Adds a fixed integer to a sum, and converts the result. It is rounded once at most."""
    if offset.expr == const(0, INT32):
        return total.astype(dtype)
    if total.dtype == dtype == FLOAT32 and np.all(abs(forms.numbers(offset).astype(FLOAT64)) <= _MAX_FLOAT_SUM):
        return total + forms.folded(offset.astype(FLOAT32))
    return (total.astype(INT32) + offset).astype(dtype)


def _factors(forms: Forms) -> list[Dequantized]:
    """Returns the one or two factors of a sum's term, a constant last, or none if they do not have the form."""
    value = forms.owner
    assert value.formula is not None
    match value.formula:
        case Op("mul", operands) if value.contraction:
            pass
        case term:
            operands = (term,)
    found = [forms.dequantized(each) for each in operands]
    factors = [form for form in found if form and is_view(form.raw) and forms.graph.read_by(form.raw)]
    parameters = [each for form in factors for each in (form.zero, *form.scales)]
    is_uniform = all(each.variables.isdisjoint(value.steps) for each in parameters)
    factors.sort(key=lambda form: forms.is_constant(form.raw))
    return factors if len(factors) == len(found) and is_uniform and not can_fail(value.formula) else []


def _largest_sum(forms: Forms, factors: Sequence[Dequantized]) -> float:
    """Bounds the size of a sum without its scales. A run with too many terms for int32 takes another variant."""

    def largest(factor: Dequantized) -> int:
        low, high = limits(factor.raw.dtype)
        zero = int(factor.zero.value) if isinstance(factor.zero, Const) else low
        return max(zero - low, high - zero)

    term, count = math.prod(map(largest, factors)), product(forms.owner.depths)
    if not count.terms:
        return term * count.offset
    matters = forms.owner.dtype != INT32 and count.variables <= set(forms.graph.sizes.given)
    return _MAX_SUM if matters and decide(at_least(_MAX_SUM // term, count)) else math.inf


def _scales(forms: Forms, scales: Sequence[Expr]) -> list[Term]:
    """Combines the moderate scales. Of two others the smaller comes first, so that only a result can overflow."""
    moderate = [scale for scale in scales if forms.is_moderate(scale)][:2]
    others = list(scales)
    for scale in moderate:
        others.remove(scale)
    terms = list(map(Term, others))
    if len(terms) == 2:
        is_ordered = abs(terms[0]) <= abs(terms[1])
        terms = [where(is_ordered, *terms), where(is_ordered, *terms[::-1])]
    return [forms.folded(reduce(mul, map(Term, moderate))), *terms] if moderate else terms


def _whole_bias(
    forms: Forms, readers: Sequence[Value | None], scales: Sequence[Term], room: float
) -> tuple[Value, Term] | None:
    """Finds the only reader of a sum, if that adds a constant which is a whole number of the sum's steps."""
    value, (reader, *others) = forms.owner, readers
    if others or reader is None or reader.combiner or (reader.shape, reader.guard) != (value.shape, value.guard):
        return None
    match reader.formula:
        case Op("add", (total, bias)) if total == Load(value.buffer, value.own) and forms.is_fixed(bias):
            if value.dtype == INT32:
                return reader, Term(bias)
            if len(scales) == 1 and value.dtype == FLOAT32 and forms.is_moderate(scales[0].expr):
                steps = Term(bias).astype(FLOAT64) / scales[0].astype(FLOAT64)
                exact = forms.numbers(steps)
                if np.all(abs(exact) < room) and np.allclose(exact, np.rint(exact), _BIAS_TOLERANCE, 0):
                    return reader, steps.apply("rint").astype(INT32)
    return None
