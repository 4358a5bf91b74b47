"""Tells which formulas an accelerator's matrix and vector units can compute.

A graph is cut between those and the others, so that little is left to the scalar unit or to the host.
"""

from tilewright.analysis.contractions import find_contraction
from tilewright.graph.precision import without_narrowing
from tilewright.graph.values import Graph, Value
from tilewright.ir.expr import Op, distinct_loads
from tilewright.ir.index import Expr, has_data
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


def _suits_matrix_unit(target: Accelerator, value: Value, formula: Expr) -> bool:
    """Returns whether a formula is a contraction with the types of an intrinsic, which the vector unit may lack."""
    loads = distinct_loads(formula)
    if not value.combiner or any(has_data(at) for load in loads for at in load.indices):
        return False
    types = sorted(buffer.dtype.name for buffer in (value.buffer, *(load.buffer for load in loads)))
    matches = any(types == sorted(b.dtype.name for b in each.meaning.arguments) for each in target.intrinsics)
    return matches and bool(find_contraction(formula, list(value.axes), list(value.steps)))
