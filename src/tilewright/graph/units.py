"""Tells which formulas an accelerator's matrix and vector units can compute.

A graph is cut between those and the others, so that little is left to the scalar unit or to the host.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.analysis.contractions import find_contraction
from tilewright.graph.precision import skip_narrowing, without_narrowing
from tilewright.graph.values import Graph, Value
from tilewright.ir.expr import Cast, Load, Op, distinct_loads
from tilewright.ir.index import Expr, has_data
from tilewright.ir.node import rewrite
from tilewright.ir.stmt import Block, Store
from tilewright.lower.accelerator.instructions import vector_problem
from tilewright.targets.accelerator import Accelerator


def lacks_unit(graph: Graph, value: Value, formula: Expr) -> bool:
    """Returns whether the target is an accelerator whose matrix and vector units cannot compute a value's formula."""
    target = graph.target
    if not isinstance(target, Accelerator) or value.is_constant or _suits_matrix_unit(target, value, formula):
        return False
    formula = without_narrowing(formula)
    if value.combiner:
        formula = Op(value.combiner, (value.element(value.own), formula))
    block = Block(value.name, (), (Store(value.buffer, value.own, formula),))
    return bool(vector_problem(block, target.vector, frozenset()))


def separate_conversions(graph: Graph, outputs: Sequence[Value]) -> None:
    """Makes values of the casts from and to types that the vector unit lacks, if it can compute what lies between."""
    assert isinstance(graph.target, Accelerator)
    types = graph.target.vector.dtypes

    def converted_before(node: Any) -> Any:
        match node:
            case Cast(dtype, Load(buffer, indices)) if dtype.name in types and buffer.dtype.name not in types:
                source = graph.values[buffer.name]
                return graph.define(source.shape, Cast(dtype, source.element(source.own))).element(indices)
        return node

    for value in graph.behind(outputs):
        if value.formula is None or not lacks_unit(graph, value, value.formula):
            continue
        whole = skip_narrowing(value.formula)
        if isinstance(whole, Cast) and isinstance(whole.value, Load):
            continue
        graph.guard, graph.label, graph.operator = value.guard, value.label, "cast"
        formula = rewrite(whole, converted_before)
        if isinstance(formula, Cast) and formula.dtype.name not in types and not value.combiner:
            graph.operator = value.operator
            inner = graph.define(value.shape, formula.value)
            if inner.formula is not None and not lacks_unit(graph, inner, inner.formula):
                value.formula, value.operator = replace(formula, value=inner.element(value.own)), "cast"
        elif not lacks_unit(graph, value, formula):
            value.formula = formula
    graph.guard = ()


def _suits_matrix_unit(target: Accelerator, value: Value, formula: Expr) -> bool:
    """Returns whether a formula is a contraction with the types of an intrinsic, which the vector unit may lack."""
    loads = distinct_loads(formula)
    if not value.combiner or any(has_data(at) for load in loads for at in load.indices):
        return False
    types = sorted(buffer.dtype.name for buffer in (value.buffer, *(load.buffer for load in loads)))
    matches = any(types == sorted(b.dtype.name for b in each.meaning.arguments) for each in target.intrinsics)
    return matches and bool(find_contraction(formula, list(value.axes), list(value.steps)))
