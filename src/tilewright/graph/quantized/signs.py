"""Gives the factors of a product of bytes the signedness that the target's instructions take."""

from dataclasses import replace

from tilewright.auto.fusion.policy import is_view
from tilewright.graph.quantized.forms import Dequantized, Forms, as_quantized, flipped, unflipped
from tilewright.ir.expr import Const, Load, Select, select
from tilewright.ir.index import Expr
from tilewright.targets.intrinsics.dot_products import PRODUCTS


def with_wanted_signs(forms: Forms, factors: list[Dequantized]) -> list[Dequantized]:
    """Gives one factor the other signedness, if the target's instructions take only that."""
    target = forms.graph.target
    assert target
    offered = (row for row in PRODUCTS.values() if row.feature in target.features and row.group == 4)
    pairs = [{row.first, row.second} for row in offered]
    if len(factors) < 2 or not pairs or {factor.raw.dtype.name for factor in factors} in pairs:
        return factors

    def cost(factor: Dequantized) -> tuple[bool, bool]:
        """A new zero point needs the other factor's sums, which are free only if that is a constant."""
        is_constant = forms.is_constant(factor.raw)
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
        if as_quantized(other):  # and not made from this one
            value.formula = flipped(Load(other.buffer, other.own))
    else:
        other = graph.define(value.shape, unflipped(value.formula) or flipped(Load(value.buffer, value.own)))
    return other[byte.indices].expr
