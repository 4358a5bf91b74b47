"""Chooses the types in which floats pass between kernels, to suit the target's instructions for products.

Factors are narrowed to bfloat16 if the user asks for that. A 16-bit type that no instruction takes is widened.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from tilewright.analysis.contractions import Contraction, indexes
from tilewright.arrays.lazy import compute
from tilewright.arrays.movement import pad
from tilewright.arrays.terms import Rounding, Term
from tilewright.auto.fusion.policy import is_view
from tilewright.graph.precision import has_excess_precision, skip_narrowing, with_wide_loads
from tilewright.graph.values import Graph, Guard, Value, as_value
from tilewright.ir.dtypes import FLOAT32, dtype_named, is_storage_only
from tilewright.ir.expr import Load, Op, Select, cast_to
from tilewright.ir.index import ONE, Expr, index
from tilewright.ir.reductions import MAXIMA
from tilewright.ir.substitute import replace_expr
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.intrinsics.catalog import multiplies

_MIN_DEPTH = 8
"""Instructions take neighbouring terms together, so some loop of the reduction should be this long."""
_MIN_SHORT_TERMS = 48
"""Without such a loop, a sum needs so many terms to repay the padding of its factors."""
_MIN_USES = 8
"""Rounding a factor in each run pays if so many results use each of its elements."""


def round_factors(graph: Graph, outputs: Sequence[Value]) -> None:
    """Gives bfloat16 factors to the float32 products that gain by them. Other readers of a factor see no change."""
    bfloat16 = dtype_named("bfloat16")
    readers = graph.readers(outputs)
    products = dict.fromkeys(filter(lambda value: _gains(graph, value), readers))
    only_factors: set[Value] = set()
    for value in reversed(readers):
        if all(each in products or (each in only_factors and _selects(each)) for each in readers[value]):
            only_factors.add(value)

    def rounded_view(view: Expr) -> Expr:
        match view:
            case Select(condition, then, otherwise):
                return Select(condition, rounded_view(then), rounded_view(otherwise))
            case Load(buffer, indices):
                return rounded(graph.values[buffer.name], graph.guard).element(indices)
        return cast_to(bfloat16, view)

    @cache
    def rounded(value: Value, _: Guard) -> Value:
        """Rounds the sources of a selection, so that the kernels which compute them store fewer bytes."""
        if value.formula is not None and _selects(value) and not value.is_constant:
            sources = graph.read_by(value.formula)
            if only_factors.issuperset([value, *sources]) or [each.size for each in sources] == [value.size]:
                formula = rounded_view(value.formula)
                graph.label, graph.operator = value.label, value.operator
                if not value.combiner:
                    return graph.define(value.shape, formula)
                value = graph.reduce(value.shape, cast_to(FLOAT32, formula), value.combiner, value.depths, ())
        graph.label, graph.operator = value.label, "cast"
        return as_value(compute(value.shape, lambda at: Term(Rounding(bfloat16, value.element(at)))))

    for value in products:
        graph.guard = value.guard
        if not _has_long_loop(value):
            _pad_to_pairs(graph, value)
        assert isinstance(value.formula, Op)
        value.formula = Op("mul", tuple(cast_to(FLOAT32, rounded_view(each)) for each in value.formula.operands))
    graph.guard = ()


def _selects(value: Value) -> bool:
    """Says whether a value picks elements of others, by place or as a maximum, so that they may be rounded first."""
    is_picked = not value.combiner or value.combiner in MAXIMA
    return value.formula is not None and is_view(value.formula) and is_picked and not value.is_stored


def _gains(graph: Graph, value: Value) -> bool:
    """Says whether a value sums float32 products that would be faster in bfloat16, unlike a depthwise convolution."""

    def pays(factor: Load) -> bool:
        uses = math.prod(value.hint(extent) for name, extent in value.axes.items() if not indexes(name, factor))
        return graph.values[factor.buffer.name].is_constant or uses >= _MIN_USES

    if value.dtype != FLOAT32 or value.combiner != "add" or value.is_constant or value.is_precise:
        return False
    match value.formula, value.contraction:
        case Op("mul", factors), Contraction([first, second]) if all(map(is_view, factors)):
            terms = math.prod(map(value.hint, value.depths))
            has_pairs = _has_long_loop(value) or (terms >= _MIN_SHORT_TERMS and bool(_whole_loops(value)))
            return has_pairs and pays(first) and pays(second)
    return False


def _has_long_loop(product: Value) -> bool:
    return max(map(product.hint, product.depths)) >= _MIN_DEPTH


def _whole_loops(product: Value) -> list[str]:
    """Lists the reducing loops that run through one whole axis of each factor, as the one over channels does."""
    assert product.contraction

    def is_whole(name: str, factor: Load) -> bool:
        axes = zip(factor.indices, factor.buffer.shape, strict=True)
        return [(at, extent) for at, extent in axes if name in at.variables] == [(index(name), product.steps[name])]

    return [name for name in product.steps if all(is_whole(name, each) for each in product.contraction.operands)]


def _pad_to_pairs(graph: Graph, product: Value) -> None:
    """Gives both factors a zero along a short loop of an odd length, so that all its pairs can be read in place."""
    assert product.contraction and product.formula is not None
    name = _whole_loops(product)[0]
    if product.steps[name] % 2 != ONE:
        return
    for load in product.contraction.operands:
        source = graph.values[load.buffer.name]
        graph.label, graph.operator = source.label, "pad"
        padded = as_value(pad(source, {load.indices.index(index(name)): (0, 1)}))
        product.formula = replace_expr(product.formula, load, Load(padded.buffer, load.indices))
    product.depths = tuple(extent + int(f"k{n}" == name) for n, extent in enumerate(product.depths))


def _takes(graph: Graph, value: Value) -> bool:
    """Says whether the target computes in a value's 16-bit type: an accelerator's vector unit, or a CPU's products."""
    if isinstance(graph.target, Accelerator):
        return value.dtype.name in graph.target.vector.dtypes or multiplies(graph.target, value.dtype.name)
    return multiplies(graph.target, value.dtype.name)


def widen_results(graph: Graph, whole: Collection[Value]) -> None:
    """Keeps 16-bit results in float32 if the target has no use for their type, except those that must be `whole`.

    Factors are then read in place, and nothing is rounded on the way from one kernel to the next.
    """
    live = graph.behind(list(whole))
    kept = {*whole, *(source for value in live if value.routine for source in value.routine.inputs)}
    wide: set[str] = set()
    for value in live:
        if value.formula is None or value.is_constant:
            continue
        if wide.intersection(source.name for source in graph.read_by(value.formula)):
            value.formula = skip_narrowing(with_wide_loads(value.formula, wide))
        is_free = is_storage_only(value.dtype) and value not in kept and not _takes(graph, value)
        if is_free and has_excess_precision(value.formula):
            value.formula = skip_narrowing(cast_to(FLOAT32, value.formula))
            value.buffer = replace(value.buffer, dtype=FLOAT32)
            value.is_unrounded = False
            wide.add(value.name)
