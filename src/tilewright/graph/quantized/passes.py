"""Runs the rewrites of a quantized graph in order."""

from collections.abc import Sequence
from typing import Any

from tilewright.arrays.terms import Term
from tilewright.graph.epilogues import Epilogues, find_epilogues
from tilewright.graph.quantized.convolutions import tile_convolutions
from tilewright.graph.quantized.forms import Forms, as_quantized, is_byte, rewritable
from tilewright.graph.quantized.requantizing import combine_constants, quantize_early
from tilewright.graph.quantized.sums import sum_bytes
from tilewright.graph.values import Graph, Readers, Value
from tilewright.ir.dtypes import FLOAT32, is_storage_only
from tilewright.ir.expr import Cast, Load, can_fail, cast_to, const, distinct_loads
from tilewright.ir.node import rewrite
from tilewright.ir.substitute import replace_expr


def keep_integer(graph: Graph, outputs: Sequence[Value]) -> Epilogues:
    """Makes sums take bytes, and the values between them bytes. Returns the epilogues of the sums that end in bytes."""
    if not any(is_byte(value.dtype) for value in graph.values.values()):
        return {}
    for step in (
        _spell_out_numbers,
        quantize_early,
        sum_bytes,
        tile_convolutions,
        combine_constants,
        _dequantize_in_place,
    ):
        readers = graph.readers(outputs)
        for forms in rewritable(graph, readers):
            step(forms, readers)
    found = find_epilogues(graph, outputs).items()
    return {total: values for total, values in found if _reads_bytes(graph, total) and is_byte(values[-1].dtype)}


def _reads_bytes(graph: Graph, value: Value) -> bool:
    return any(is_byte(source.dtype) and not source.is_constant for source in graph.inputs_of(value))


def _spell_out_numbers(forms: Forms, _: Readers) -> None:
    """Replaces the loads of single constants, such as a zero point, so that equal ones are equal expressions."""

    def visit(node: Any) -> Any:
        if isinstance(node, Load) and not can_fail(node) and not is_storage_only(node.dtype):
            value = forms.graph.values[node.buffer.name]
            return const(forms.graph.elements(value).flat[0], value.dtype) if value.is_number else node
        return cast_to(node.type, node.value) if isinstance(node, Cast) and is_byte(node.value.dtype) else node

    assert forms.owner.formula is not None
    forms.owner.formula = rewrite(forms.owner.formula, visit)
    if form := as_quantized(forms.owner):
        forms.owner.formula = form.formula


def _dequantize_in_place(forms: Forms, _: Readers) -> None:
    """Makes a value read bytes instead of the floats that they stand for. A contraction needs those stored."""
    value = forms.owner
    assert value.formula is not None
    if value.contraction:
        return
    for load in distinct_loads(value.formula):
        form = None if forms.graph.values[load.buffer.name].is_constant else forms.dequantized(load)
        if form and len(form.scales) == 1 and len(form.scales[0].variables) < max(len(form.raw.variables), 1):
            number = form.centered.astype(FLOAT32) * Term(form.scales[0])
            value.formula = replace_expr(value.formula, load, number.expr)
