"""Derives register tiles for a reduction that no instruction knows, such as a min-plus product.

Their meaning is the block's own statement, and their code its own loops, unrolled and vectorized.
"""

from collections.abc import Iterator
from itertools import product

from tilewright.analysis.matching import FlatNest
from tilewright.auto.context import Planner
from tilewright.auto.cost import instruction_count
from tilewright.ir.buffer import REGISTER
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import Cast, Const, Load, Op, Select, guarded_load
from tilewright.ir.index import Expr
from tilewright.ir.intrinsic import MULTIPLY_ADD, Intrinsic, Operand
from tilewright.ir.node import find, walk
from tilewright.ir.program import Program
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.ir.stmt import read_by
from tilewright.ir.substitute import replace_expr
from tilewright.targets.intrinsics.families import Family, Member, meaning, tile_cycles, tile_shapes
from tilewright.targets.intrinsics.register_tiles import TILE_TYPES

_MAX_OPERATIONS = 6
"""A longer term hides the cost of loading its operands anyway."""


def derived_families(planner: Planner, nest: FlatNest) -> Iterator[Family]:
    """Yields a family for each way in which the operands can depend on a tile's rows and columns."""
    if nest.stores[0].buffer.dtype in TILE_TYPES:
        yield from filter(None, (_family(planner, *reading) for reading in _readings(nest)))


def outer_families(nest: FlatNest) -> Iterator[Family]:
    """Yields the families with one operand for the rows and one for the columns, in no particular size."""
    for reduction, operands in _readings(nest):
        if sorted(operands.values()) == ["i", "j"]:
            loops = _meaning(reduction, operands, 2)
            yield Family(Intrinsic("tile", loops, tuple(Operand(buffer.name, 0) for buffer in loops.inputs), ""), [])


def _readings(nest: FlatNest) -> Iterator[tuple[Reduction, dict[Expr, str]]]:
    store = nest.stores[0]
    if not (reduction := reduction_of(store)):
        return
    spatial = [axis.name for axis in nest.axes if axis.name in store.target.variables and axis.extent.constant != 1]
    seen = set()
    for row, column in product([*spatial, None], spatial):
        operands = dict(_operands(reduction.term, row, column))
        key = tuple(operands.items())
        if row != column and key not in seen and (row or len(spatial) == 1):
            # Packing a choice that changes both ways would store every term, unless it only guards whole vectors.
            choices = (value for value, axes in key if isinstance(value, Select) and axes == "ij")
            is_opaque = any(column in each.condition.variables or not guarded_load(each) for each in choices)
            if not is_opaque and all(read_by(value) and value.dtype == reduction.term.dtype for value in operands):
                seen.add(key)
                yield reduction, operands


def _operands(value: Expr, row: str | None, column: str) -> Iterator[tuple[Expr, str]]:
    """Yields the largest parts that do not change both ways, each with the tile's loops that it depends on."""
    axes = "i" * (row in value.variables) + "j" * (column in value.variables)
    if isinstance(value, Op) and (axes == "ij" or (axes == "j" and row is None)):
        for operand in value.operands:
            yield from _operands(operand, row, column)
    elif not isinstance(value, Const):
        yield value, axes


def _meaning(reduction: Reduction, operands: dict[Expr, str], columns: int) -> Program:
    def update(*elements: Load) -> Expr:
        term = reduction.term
        for value, element in sorted(zip(operands, elements, strict=False), key=lambda pair: -len(list(walk(pair[0])))):
            term = replace_expr(term, value, element)
        return Op(reduction.combiner, (elements[-1], term))

    dtype = reduction.term.dtype
    arrays = {f"X{n}'": (dtype, axes) for n, axes in enumerate(operands.values())} | {"C'": (dtype, "ij")}
    return meaning("tile", {"i": 2, "j": columns}, arrays, update)


def _family(planner: Planner, reduction: Reduction, operands: dict[Expr, str]) -> Family | None:
    dtype = reduction.term.dtype
    target = planner.target
    kinds = sorted(operands.values())
    lanes = target.lanes(dtype)
    loops = _meaning(reduction, operands, lanes)
    is_fused = reduction.combiner in MULTIPLY_ADD and isinstance(reduction.term, Op) and reduction.term.name == "mul"
    is_built_in = is_fused and len(find(Op, loops)) == 2 and kinds == ["i", "j"]
    if is_built_in or instruction_count(target, loops) > _MAX_OPERATIONS:
        return None
    operations = instruction_count(target, loops) - (is_fused and is_float(dtype))
    members = []
    spare = len(kinds) - 1 + (operations > 1) + ("ij" in kinds)
    if any(map(guarded_load, operands)):  # the C compiler keeps such vectors for the next taps of a window
        spare += target.registers // 4
    elif any(isinstance(value, Cast) and axes == "ij" for value, axes in operands.items()):  # and all that it converts
        spare += target.registers // 2 - 2
    for rows, vectors in tile_shapes(target.registers, spare):
        loads = sum((rows if "i" in kind else 1) * (vectors if "j" in kind else 1) for kind in kinds)
        cycles = tile_cycles(target.core, rows, vectors, operations, loads)
        members.append(Member({"i": rows, "j": vectors * lanes}, cycles, None))
    *inputs, result = (buffer.name for buffer in loops.inputs)
    stored = [Operand(name, int("j" in axes)) for name, axes in zip(inputs, operands.values(), strict=True)]
    return Family(Intrinsic("tile", loops, (*stored, Operand(result, 2, REGISTER, lanes)), ""), members)
