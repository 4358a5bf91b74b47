"""Decides which constants stay narrow: those that only decode smaller ones, for a product or a gather to read.

Their formulas are inlined, and so reach the scheduler. That packs the narrow elements of the weights that it streams.
Of smaller weights it packs the decoded elements, which is the same as folding them.
"""

from typing import Any

import numpy as np

from tilewright.analysis.contractions import Contraction
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.graph.values import Graph, Value, as_value, current_graph
from tilewright.ir.arguments import Array
from tilewright.ir.bounds import fits_type
from tilewright.ir.dtypes import FLOAT32, dtype_named, is_float
from tilewright.ir.expr import Cast, Const, Load, Op, cast_to, const, distinct_loads
from tilewright.ir.index import Expr, has_data
from tilewright.ir.node import find, rewrite
from tilewright.targets.cpu import Cpu

_MIN_ELEMENTS = 1 << 15
"""A smaller constant stays in a cache in any type."""
_DECODING = frozenset(["add", "sub", "mul", "max", "bitand", "bitor", "bitxor", "lshift", "rshift"])
_MAX_DEPTH = 10
"""How many operators may lie between a constant and the narrow arrays."""
_MAX_SHARE = 3 / 4
"""The arrays that a constant is decoded from may have at most this part of its bytes."""


def stays_narrow(graph: Graph, value: Value, formula: Expr, product: Contraction | None) -> bool:
    """Returns whether a formula should decode a constant itself. `product` has the roles of the formula's loops."""
    if not isinstance(graph.target, Cpu) or _least_bytes(graph, value) > _MAX_SHARE * value.nbytes:
        return False
    loads = [load for load in distinct_loads(formula) if load.buffer == value.buffer]
    if not product or not is_float(formula.dtype):
        return all(map(_is_picked, loads))
    return all(load.variables.isdisjoint(product.batch) for load in loads)


def without_detours(formula: Expr) -> Expr:
    """Drops the casts by which a decoded integer goes to a narrower type that holds it, only to be widened again."""

    def visit(node: Any) -> Any:
        match node:
            case Cast(wide, Cast(narrow, number)) if wide.itemsize >= number.dtype.itemsize > narrow.itemsize:
                return cast_to(wide, number) if fits_type(rewrite(number, _mask_as_clamp), narrow) else node
        return node

    return rewrite(formula, visit)


def _mask_as_clamp(node: Any) -> Any:
    """Replaces a mask by something with the same bounds, which `fits_type` can tell."""
    match node:
        case Op("bitand", (number, Const(top) as mask)) if top >= 0:
            return Op("min", (Op("max", (number, const(0, mask.dtype))), mask))
    return node


def halved_if_exact(x: LazyArray) -> LazyArray:
    """Returns a float32 constant in bfloat16, if that changes none of its bits. Any other array stays as it is."""
    value, graph = as_value(x), current_graph()
    if not isinstance(graph.target, Cpu) or not value.is_constant or value.array is None or value.dtype != FLOAT32:
        return x
    parts = np.array_split(value.array.reshape(-1), value.array.size // _MIN_ELEMENTS + 1)
    return graph.stored(x.cast(dtype_named("bfloat16"))) if all(map(_fits_bfloat16, parts)) else x


def weights_of(array: Array) -> LazyArray:
    """Makes a constant of a model's weights. A large matrix is widened from bfloat16 if that holds it exactly."""
    x = constant(array)
    return halved_if_exact(x).astype(x.dtype) if array.ndim == 2 and array.size >= 2 * _MIN_ELEMENTS else x


def _fits_bfloat16(part: Array) -> bool:
    return not (part.view(np.uint32) & 0xFFFF).any() and not np.isnan(part).any()


def _is_picked(load: Load) -> bool:
    return any(map(has_data, load.indices))


def _least_bytes(graph: Graph, value: Value, depth: int = _MAX_DEPTH) -> int:
    """Returns the size of a constant, or of those that a few instructions can make it of, if that is less."""
    if value.formula is None or value.combiner or value.is_stored or value.element_count < _MIN_ELEMENTS:
        return value.nbytes
    loads = find(Load, value.formula)
    if (
        not depth
        or not loads
        or any(map(_is_picked, loads))
        or any(op.name not in _DECODING for op in find(Op, value.formula))
    ):
        return value.nbytes
    return min(value.nbytes, sum(_least_bytes(graph, x, depth - 1) for x in graph.read_by(value.formula)))
