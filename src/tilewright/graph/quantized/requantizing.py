"""Rewrites the values that quantize, so that no float is stored between them and the bytes or the sums before them."""

from dataclasses import replace
from functools import reduce
from operator import add, mul

import numpy as np

from tilewright.arrays.terms import Term, number
from tilewright.auto.fusion.policy import is_view
from tilewright.graph.quantized.forms import MAX_DEPTH, Forms, as_quantized, is_byte
from tilewright.graph.values import Readers, Value
from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.expr import Cast, Const, Load, Op, Select, cast_to, const, select
from tilewright.ir.index import Expr

_Terms = list[tuple[Term | None, Term]]
"""A sum of integers in float32, each with a fixed coefficient. None stands for 1."""


def quantize_early(forms: Forms, readers: Readers) -> None:
    """Moves a quantization ahead of views and maxima, and drops one that gives back the bytes before it.

    Both are exact: it never decreases, and gives the least byte for the NaN that a maximum passes over.
    """
    graph, form = forms.graph, as_quantized(forms.owner)
    match form and form.steps:
        case Op("div", (operand, scale)) if form and scale.dtype == FLOAT32 and forms.is_moderate(scale):
            is_uniform = isinstance(scale, Const) and scale.value > 0 and isinstance(form.zero, Const)
        case _:
            return

    def quantized(element: Expr) -> Expr:
        return replace(form, steps=Op("div", (element, scale))).formula

    def original(element: Expr) -> Expr | None:
        before = forms.dequantized(element)
        if not before or before.raw.dtype != form.dtype or before.scales != (scale,):
            return None
        return before.raw if cast_to(FLOAT32, before.zero) == form.zero else None

    def is_passed(value: Value | None) -> bool:
        if not value or value.formula is None or not is_view(value.formula) or value.combiner not in (None, "fmax"):
            return False
        sources = graph.read_by(value.formula)
        is_private = all(len(readers.get(x, ())) == 1 or forms.dequantized(x[x.own].expr) for x in sources)
        return is_private and all(x.element_count <= value.instances for x in sources) and not value.is_constant

    def moved(element: Expr, depth: int) -> Expr:
        if isinstance(element, Const):
            return const(form.byte_for(Op("div", (element, scale))), form.dtype)
        if isinstance(element, Select):
            return select(element.condition, moved(element.then, depth), moved(element.otherwise, depth))
        assert isinstance(element, Load)
        value = graph.values[element.buffer.name]
        own = Load(value.buffer, value.own)
        if (raw := original(own)) is None and depth and is_passed(forms.source(own)):
            assert value.formula is not None
            found = graph.reduce(value.shape, moved(value.formula, depth - 1), "max", value.depths, ())
        else:
            found = graph.define(value.shape, raw or quantized(own))
        return found[element.indices].expr

    if raw := original(operand):
        forms.owner.formula = raw
    elif is_uniform and is_passed(forms.source(operand)):
        forms.owner.formula = moved(operand, MAX_DEPTH)


def combine_constants(forms: Forms, readers: Readers) -> None:
    """Quantizes a sum of scaled integers with one product for each of them. A clip only narrows the range of bytes."""
    owner, form = forms.owner, as_quantized(forms.owner)
    match form and form.steps:
        case Op("div", (operand, scale)) if form and scale.dtype == FLOAT32 and forms.is_moderate(scale):
            low, high = form.low, form.high
        case _:
            return

    def inlined(element: Expr) -> Expr:
        value = forms.source(element)
        is_whole = value and not value.combiner and value.shape == owner.shape and element == value[value.own].expr
        is_private = value and is_whole and len(readers.get(value, ())) == 1 and not value.is_constant
        return value.at(value.own) if value and is_private else element

    def terms(element: Expr, depth: int) -> _Terms | None:
        if forms.is_fixed(element):
            return [(None, Term(element))]
        if (byte := forms.dequantized(element)) and all(map(forms.is_moderate, byte.scales)):
            return [(byte.centered.astype(FLOAT32), reduce(mul, map(Term, byte.scales), number(1, FLOAT32)))]
        match inlined(element) if depth else None:
            case (Load() as total) | Op("add", (total, _)) as found if _is_byte_sum(forms, total, found):
                return [(Term(found), number(1, FLOAT32))]
            case Cast(_, whole) as found if whole.dtype == INT32:
                return [(Term(found), number(1, FLOAT32))]
            case Op("add" | "sub" as name, (first, second)):
                if (left := terms(first, depth - 1)) and (right := terms(second, depth - 1)):
                    return left + [(whole, factor if name == "add" else -factor) for whole, factor in right]
            case Op("div", (first, second)) if forms.is_moderate(second) and (left := terms(first, depth - 1)):
                return [(whole, factor / Term(second)) for whole, factor in left]
            case Op("mul", (first, second)):
                if (left := terms(first, depth - 1)) and (right := terms(second, depth - 1)):
                    return _product(left, right) or _product(right, left)
        return None

    while isinstance(scale, Const) and scale.value > 0 and isinstance(form.zero, Const):
        match inlined(operand):
            case Op("max" | "min" as name, (inner, Const(limit) as bound)) if not np.isnan(limit):
                end = replace(form, low=low, high=high).byte_for(Op("div", (bound, scale)))
                low, high = (end, high) if name == "max" else (low, end)
                operand = inner
            case _:
                break
    if not (found := terms(operand, MAX_DEPTH)):
        return
    products = [(whole, forms.folded(factor / Term(scale))) for whole, factor in found if whole is not None]
    offset = forms.folded(sum((factor for whole, factor in found if whole is None), number(0, FLOAT32)) / Term(scale))
    is_moderate = all(forms.is_moderate(factor.expr) for _, factor in products)
    if not products or not is_moderate or not np.isfinite(forms.numbers(offset)).all():
        return
    parts = [whole * factor for whole, factor in products] + ([] if offset.expr == const(0, FLOAT32) else [offset])
    owner.formula = replace(form, steps=reduce(add, parts).expr, low=low, high=high).formula


def _product(left: _Terms, right: _Terms) -> _Terms | None:
    """Multiplies a sum by a constant, or one integer by another."""
    match left, right:
        case _, [(None, constant)]:
            return [(whole, factor * constant) for whole, factor in left]
        case [(Term() as first, one)], [(Term() as second, other)] if {type(first.expr), type(second.expr)} == {Cast}:
            return [(first * second, one * other)]
    return None


def _is_byte_sum(forms: Forms, total: Expr, element: Expr) -> bool:
    """Tells whether an element is a sum of bytes in float32, perhaps with a fixed offset."""
    value = forms.source(total)
    if not value or value.combiner != "add" or not all(is_byte(x.dtype) for x in forms.graph.inputs_of(value)):
        return False
    return element == total or (isinstance(element, Op) and forms.is_fixed(element.operands[1]))
