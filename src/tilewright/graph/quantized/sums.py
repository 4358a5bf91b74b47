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

from tilewright.arrays.reduce import reduce_elements
from tilewright.arrays.shapes import decide
from tilewright.arrays.terms import Term, number, where
from tilewright.auto.fusion.policy import is_view
from tilewright.graph.quantized.forms import Dequantized, Forms, as_quantized, flipped, unflipped
from tilewright.graph.values import Readers, Value
from tilewright.ir.bounds import simplify
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, limits
from tilewright.ir.expr import Const, Load, Op, Select, at_least, can_fail, const, select
from tilewright.ir.index import ONE, ZERO, Expr, Index, product
from tilewright.ir.node import find
from tilewright.ir.substitute import replace_expr, substitute
from tilewright.targets.intrinsics.dot_products import PRODUCTS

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
    is_depthwise = len(factors) == 2 and _is_depthwise(value)
    total, offset = (
        _centered_products(forms, factors) if is_depthwise else _expanded(forms, _for_target(forms, factors))
    )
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
    factors.sort(key=lambda form: _is_constant(forms, form))
    return factors if len(factors) == len(found) and is_uniform and not can_fail(value.formula) else []


def _is_constant(forms: Forms, factor: Dequantized) -> bool:
    return all(value.is_constant for value in forms.graph.read_by(factor.raw))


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


def _for_target(forms: Forms, factors: list[Dequantized]) -> list[Dequantized]:
    """Gives one factor the other signedness, if the target's instructions take only that."""
    target = forms.graph.target
    assert target
    offered = (row for row in PRODUCTS.values() if row.feature in target.features and row.group == 4)
    pairs = [{row.first, row.second} for row in offered]
    if len(factors) < 2 or not pairs or {factor.raw.dtype.name for factor in factors} in pairs:
        return factors

    def cost(factor: Dequantized) -> tuple[bool, bool]:
        """A new zero point needs the other factor's sums, which are free only if that is a constant."""
        is_constant = _is_constant(forms, factor)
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
        other = graph.define(value.shape, form.flipped().formula)
        value.formula = flipped(Load(other.buffer, other.own))
    else:
        other = graph.define(value.shape, unflipped(value.formula) or flipped(Load(value.buffer, value.own)))
    return other[byte.indices].expr


def _is_depthwise(value: Value) -> bool:
    """Tells whether a sum of products is a batch of them in which only one factor is used several times."""
    return bool(value.contraction and value.contraction.batch and not value.contraction.is_two_sided)


def _summed(forms: Forms, term: Term, done: str = "") -> Term:
    """Adds up a term over the owner's steps, but for one that is `done`. Results with equal sums share them."""
    owner, formula = forms.owner, term.expr
    shape, at = list(forms.shape_of(term)), list(owner.own)
    quotients = (atom.indices for value in find(Index, formula) for atom in value.compounds if atom.form == "//")
    for variable, size in dict.fromkeys(quotients):
        if variable in at and (name := variable.name) and not size.terms and shape[at.index(variable)] % size == ZERO:
            axis = at.index(variable)
            if simplify(substitute(formula, {name: variable // size * size}), owner.ranges) == formula:
                formula = substitute(formula, {name: variable * size})
                shape[axis], at[axis] = shape[axis] // size, variable // size
    depths = tuple(ONE if f"k{n}" == done else extent for n, extent in enumerate(owner.depths))
    return forms.graph.reduce(tuple(shape), formula, "add", depths, ()).broadcast(at)


def _row_sums(forms: Forms, raw: Expr) -> Term:
    """Adds up one factor. A window is added up along its channels first, since its taps share those sums."""
    graph, steps = forms.graph, forms.owner.steps
    load = raw.then if isinstance(raw, Select) and not raw.otherwise.variables else raw
    if isinstance(load, Load) and len(steps) > 1 and not (source := graph.values[load.buffer.name]).is_constant:
        for axis, step in enumerate(load.indices):
            others = (*load.indices[:axis], ZERO, *load.indices[axis + 1 :])
            rest = replace_expr(raw, load, Load(load.buffer, others))
            if steps.get(step.name or "") == source.shape[axis] and step.name not in rest.variables:
                sums = reduce_elements(source.shape, "add", [axis], lambda at: source[at].astype(INT32))[others]
                if isinstance(raw, Select):
                    filling = Term(raw.otherwise).astype(INT32) * source.shape[axis]
                    sums = where(Term(raw.condition), sums, forms.folded(filling))
                return _summed(forms, sums, str(step.name))
    return _summed(forms, Term(raw).astype(INT32))


def _less(forms: Forms, total: Term, parts: Sequence[Term]) -> tuple[Term, Term]:
    """Subtracts from a sum the parts that a run computes. Returns that, and what the fixed parts add to it."""
    offset = number(0, INT32)
    for part in parts:
        if forms.is_fixed(part.expr):
            offset -= part
        else:
            total = total.astype(INT32) - part
    return total, offset


def _expanded(forms: Forms, factors: Sequence[Dequantized]) -> tuple[Term, Term]:
    """Returns the sum without its scales, as the sum of the raw bytes with its corrections, and a fixed offset."""
    raws = [Term(factor.raw).astype(INT32) for factor in factors]
    zeros = [Term(factor.zero).astype(INT32) for factor in factors]
    count = number(product(forms.owner.depths), INT32)
    if len(factors) == 1:
        return _less(forms, _summed(forms, raws[0]), [zeros[0] * count])
    parts = [zeros[1] * _row_sums(forms, factors[0].raw)] if factors[1].has_zero else []
    if factors[0].has_zero:
        sums = _summed(forms, raws[1])
        parts.append(zeros[0] * forms.folded(sums - zeros[1] * count if factors[1].has_zero else sums))
    return _less(forms, _summed(forms, raws[0] * raws[1]), parts)


def _centered_products(forms: Forms, factors: Sequence[Dequantized]) -> tuple[Term, Term]:
    """Does the same for a depthwise sum, in which the second factor keeps its zero point.

    No dot product suits it, so it takes float32's multiply-add if that is exact.
    """
    first, second = factors
    is_exact = _largest_sum(forms, [replace(first, zero=const(0, first.zero.dtype)), second]) <= _MAX_FLOAT_SUM
    dtype = FLOAT32 if is_exact else INT32
    total = _summed(forms, Term(first.raw).astype(dtype) * second.centered.astype(dtype))
    parts = [Term(first.zero).astype(INT32) * _summed(forms, second.centered)] if first.has_zero else []
    return _less(forms, total, parts)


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
