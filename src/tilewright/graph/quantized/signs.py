"""Gives the factors of a product of bytes the signedness that the target's instructions take."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.auto.fusion.policy import is_view
from tilewright.graph.quantized.forms import Dequantized, Forms, as_quantized, flipped, is_byte, unflipped
from tilewright.ir.expr import Const, Load, Select, select
from tilewright.ir.index import Expr
from tilewright.ir.stmt import written_by
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu
from tilewright.targets.intrinsics.dot_products import PRODUCTS


def takes_bytes(target: Target) -> bool:
    """Tells whether a target is better at sums of bytes than at those of the floats that they stand for."""
    return isinstance(target, Cpu) or bool(_byte_pairs(target))


def _byte_pairs(target: Target) -> list[set[str]]:
    """Returns the types of the two factors of each of a target's products of bytes."""
    if isinstance(target, Accelerator):
        meanings = (intrinsic.meaning for intrinsic in target.intrinsics)
        factors = ([b.dtype for b in own.inputs if b.shape and b.name not in written_by(own)] for own in meanings)
        return [pair for own in factors if (pair := {dtype.name for dtype in own if is_byte(dtype)})]
    return [{row.first, row.second} for row in PRODUCTS.values() if row.feature in target.features and row.group == 4]


def with_wanted_signs(forms: Forms, factors: list[Dequantized]) -> list[Dequantized]:
    """Gives one factor or both the other signedness, if the target's instructions take only that."""
    assert forms.graph.target
    pairs = _byte_pairs(forms.graph.target)

    def cost(factor: Dequantized) -> tuple[bool, bool]:
        """A new zero point needs the other factor's sums, which are free only if that is a constant."""
        is_constant = forms.is_constant(factor.raw)
        return is_constant and not factor.has_zero, not is_constant

    def is_taken(chosen: Sequence[Dequantized]) -> bool:
        return {(flipped(f.raw) if any(f is own for own in chosen) else f.raw).dtype.name for f in factors} in pairs

    choices = [], *([factor] for factor in sorted(factors, key=cost, reverse=True)[::-1]), factors
    chosen = next(filter(is_taken, choices), []) if len(factors) == 2 else []
    return [
        replace(f, raw=_flipped_early(forms, f.raw), zero=flipped(f.zero)) if any(f is own for own in chosen) else f
        for f in factors
    ]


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
