"""Folds a constant factor after a sum of products into its weights, as for a batch normalization.

That can overflow, and makes sums of integers inexact, so it needs `fastmath=True`.
"""

from collections import Counter
from collections.abc import Sequence

from tilewright.arrays.lazy import compute
from tilewright.arrays.shapes import Indices
from tilewright.arrays.terms import Term
from tilewright.graph.values import Graph, Value
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import Const, Load, Op
from tilewright.ir.index import Expr
from tilewright.ir.substitute import substitute


def fold_scales(graph: Graph, outputs: Sequence[Value]) -> None:
    """Folds constant scales into the weights of the product before them.

    It changes values in place, but only those that nothing else reads.
    """
    live = graph.behind(outputs)
    readers = Counter([*outputs, *(read for value in live for read in graph.inputs_of(value))])

    def private(load: Expr, reader: Value) -> Value | None:
        value = graph.values[load.buffer.name] if isinstance(load, Load) else None
        is_whole = value is not None and load == Load(value.buffer, reader.own) and value.shape == reader.shape
        return value if is_whole and value is not None and readers[value] == 1 and not value.is_constant else None

    for value in (value for value in live if is_float(value.dtype) and not value.combiner):
        match value.formula:
            case Op("mul", (operand, Load() as factor)) if graph.values[factor.buffer.name].is_constant:
                if (total := private(operand, value)) is None:
                    continue
                match total.formula:
                    case Op("add", (inner, Load() | Const() as bias)) if not total.combiner:
                        is_fixed = all(read.is_constant for read in graph.read_by(bias))
                        if is_fixed and (sums := private(inner, total)) is not None and _scale(graph, sums, factor):
                            total.formula = Op("add", (inner, _product(value, bias, factor)))
                            value.formula = operand
                    case _ if _scale(graph, total, factor):
                        value.formula = operand


def _product(owner: Value, first: Expr, second: Expr) -> Expr:
    """Returns the product of two constants, as one that has only the axes that they vary along."""
    used = first.variables | second.variables
    shape = [extent if f"i{axis}" in used else 1 for axis, extent in enumerate(owner.shape)]
    return compute(shape, lambda _: Term(first) * Term(second)).broadcast(owner.own).expr


def _scale(graph: Graph, total: Value, factor: Load) -> bool:
    """Multiplies the weights of a sum of products by a factor, and returns whether that was possible."""
    match total.formula:
        case Op("mul", (data, Load(buffer, indices))) if total.combiner == "add":
            weights = graph.values[buffer.name]
            axes = {value.name: axis for axis, value in enumerate(indices)}
            if weights.is_constant and factor.variables <= axes.keys():

                def element(at: Indices) -> Term:
                    return weights[at] * Term(substitute(factor, {name: at[axes[name]] for name in factor.variables}))

                total.formula = Op("mul", (data, compute(weights.shape, element)[indices].expr))
                return True
    return False
