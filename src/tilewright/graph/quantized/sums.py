"""Turns sums of dequantized numbers, and of their products, into sums of the bytes themselves.

    sum((a - y) * s * (b - z) * t) = (sum(a * b) - z * sum(a) - y * sum(b - z)) * s * t

The parts may wrap around in int32, since the whole does not.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np

from tilewright.arrays.shapes import decide
from tilewright.arrays.terms import Term, number, where
from tilewright.auto.fusion.policy import is_view
from tilewright.graph.quantized.forms import Dequantized, Forms, Quantized, as_quantized, flipped, other_sign, unflipped
from tilewright.graph.values import Readers, Value
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, limits
from tilewright.ir.expr import Const, Load, Op, Select, at_least, can_fail, const, select
from tilewright.ir.index import ONE, Expr, product
from tilewright.targets.intrinsics.dot_products import PRODUCTS

_MAX_SUM = limits(INT32)[1]
_BIAS_TOLERANCE = 2.0**-22
"""A bias that is this near to a whole multiple of the scale was rounded from one."""


def sum_bytes(forms: Forms, readers: Readers) -> None:
    """Rewrites a value, if it is such a sum, its zero points and scales do not vary along it, and it fits int32."""
    value = forms.owner
    if value.combiner != "add" or not (factors := _factors(forms)):
        return
    room = _MAX_SUM if value.dtype == INT32 else _room(forms, factors)
    if room < 0:
        return
    total, offset = _expanded(forms, _for_target(forms, factors))
    if total.expr == Load(value.buffer, value.own):
        return
    scales = _scales(forms, [scale for factor in factors for scale in factor.scales])
    if found := _whole_bias(forms, readers[value], scales, room):
        value, bias = found
        offset += bias
    offset = forms.folded(offset)
    total = total if offset.expr == const(0, INT32) else total + offset
    value.formula = reduce(mul, scales, total.astype(value.dtype)).expr
    value.combiner = None
    value.depths = ()


def _factors(forms: Forms) -> list[Dequantized]:
    """Returns the one or two factors of a sum's term, or none if they do not have the form."""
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
    return factors if len(factors) == len(found) and is_uniform and not can_fail(value.formula) else []


def _room(forms: Forms, factors: Sequence[Dequantized]) -> int:
    """Returns how far a sum must stay from the ends of int32. A run with too many terms takes another variant."""

    def largest(factor: Dequantized) -> int:
        low, high = limits(factor.raw.dtype)
        zero = int(factor.zero.value) if isinstance(factor.zero, Const) else low
        return max(zero - low, high - zero)

    term, count = math.prod(map(largest, factors)), product(forms.owner.depths)
    if not count.terms:
        return _MAX_SUM - term * count.offset
    is_given = count.variables <= set(forms.graph.sizes.given)
    return 0 if is_given and decide(at_least(_MAX_SUM // term, count)) else -1


def _for_target(forms: Forms, factors: list[Dequantized]) -> list[Dequantized]:
    """Gives one factor the other signedness, if the target's instructions take only that."""
    target = forms.graph.target
    assert target
    offered = (row for row in PRODUCTS.values() if row.feature in target.features and row.group == 4)
    pairs = [{row.first, row.second} for row in offered]
    if len(factors) < 2 or not pairs or {factor.raw.dtype.name for factor in factors} in pairs:
        return factors
    if _is_depthwise(forms.owner):
        return factors

    def cost(factor: Dequantized) -> tuple[bool, bool]:
        """A new zero point needs the other factor's sums, which are free only if that is a constant."""
        is_constant = all(value.is_constant for value in forms.graph.read_by(factor.raw))
        return is_constant and not factor.has_zero, not is_constant

    chosen = min(reversed(factors), key=cost)
    other = replace(chosen, raw=_flipped_early(forms, chosen.raw), zero=flipped(chosen.zero))
    return [other if factor is chosen else factor for factor in factors]


def _flipped_early(forms: Forms, byte: Expr) -> Expr:
    """Flips a view of bytes. The formula that makes them gives the flipped ones instead, so that this takes no pass."""
    if isinstance(byte, Select):
        return select(byte.condition, _flipped_early(forms, byte.then), _flipped_early(forms, byte.otherwise))
    if not isinstance(byte, Load):
        return flipped(byte)
    graph = forms.graph
    value = graph.values[byte.buffer.name]
    if value.is_constant or value.formula is None or not forms.source(byte):
        other = graph.define(value.shape, flipped(Load(value.buffer, value.own)))
    elif is_view(value.formula) and value.combiner in (None, "max"):
        other = graph.reduce(value.shape, _flipped_early(forms, value.formula), "max", value.depths, ())
    elif (form := as_quantized(value)) and isinstance(form.zero, Const):
        dtype = other_sign(form.dtype)
        zero = const(form.zero.value + limits(dtype)[0] - limits(form.dtype)[0], form.zero.dtype)
        other = graph.define(value.shape, Quantized(form.steps, zero, dtype).formula)
        value.formula = flipped(Load(other.buffer, other.own))
    else:
        other = graph.define(value.shape, unflipped(value.formula) or flipped(Load(value.buffer, value.own)))
    return other[byte.indices].expr


def _is_depthwise(value: Value) -> bool:
    """Tells whether a sum of products is a batch of them in which only one factor is used several times."""
    return bool(value.contraction and value.contraction.batch and not value.contraction.is_two_sided)


def _expanded(forms: Forms, factors: Sequence[Dequantized]) -> tuple[Term, Term]:
    """Returns two parts of the sum without its scales: one that a run computes, and one that is fixed."""
    owner = forms.owner

    def summed(term: Term) -> Term:
        shape = tuple(n if f"i{axis}" in term.expr.variables else ONE for axis, n in enumerate(owner.shape))
        return forms.graph.reduce(shape, term.expr, "add", owner.depths, ()).broadcast(owner.own)

    raws = [Term(factor.raw).astype(INT32) for factor in factors]
    zeros = [Term(factor.zero).astype(INT32) for factor in factors]
    count = number(product(owner.depths), INT32)
    if len(factors) == 1:
        total, parts = summed(raws[0]), [zeros[0] * count] if factors[0].has_zero else []
    else:
        first, second = (1, 0) if forms.graph.read_by(factors[0].raw)[0].is_constant else (0, 1)
        if is_centered := _is_depthwise(owner):
            raws[second] = factors[second].centered  # the sums of the first would cost as much as the products
        total, parts = summed(raws[0] * raws[1]), []
        if factors[second].has_zero and not is_centered:
            parts.append(zeros[second] * summed(raws[first]))
        if factors[first].has_zero:
            sums = summed(raws[second])
            is_shifted = factors[second].has_zero and not is_centered
            parts.append(zeros[first] * forms.folded(sums - zeros[second] * count if is_shifted else sums))
    offset = number(0, INT32)
    for part in parts:
        if forms.is_fixed(part.expr):
            offset -= part
        else:
            total -= part
    return total, offset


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
    forms: Forms, readers: Sequence[Value | None], scales: Sequence[Term], room: int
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
