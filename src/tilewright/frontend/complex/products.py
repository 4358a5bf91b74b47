"""Writes a complex matrix product as one real product, which the rules then tile like any other.

`C[i, j] += A[i, k] * B[k, j]` becomes `C[i, j, c] += A[i, k, d] * M[k, d, j, c]` over the parts `c` and `d`. Here `M`
is a formula for the 2 x 2 matrix that multiplies by an element of `B`. So `A` and `C` are real matrices as they lie in
memory, and only the packing of `B` knows about complex numbers.
"""

from dataclasses import replace

from tilewright.analysis.contractions import store_contraction
from tilewright.analysis.proofs import counterexample
from tilewright.frontend.complex.expressions import ComplexOp, Part
from tilewright.ir.accesses import Context, contexts, program_context
from tilewright.ir.dtypes import is_complex
from tilewright.ir.expr import Const, Load, Op, Select, can_fail, conjunction, equal, negation, select
from tilewright.ir.index import ZERO, Expr, Index, has_data, index
from tilewright.ir.interleaved import interleaved
from tilewright.ir.names import Names
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find, walk
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Axis, Body, Loop, Stmt, Store, map_bodies, read_by

_CHEAP = ("add", "sub", "mul", "neg", "conjugate", "complex", "real", "imag")
_MAX_OPERATORS = 3
"""A factor with more is not worth computing once for each part that is packed."""


def with_real_products(program: Program, names: Names) -> Program:
    """Rewrites the sums of complex products that reuse their factors along both rows and columns."""
    places = contexts(program.body, program_context(program))
    found = [(node, _factors(node, context)) for node, context in places if isinstance(node, Store)]
    others = {store for store, factors in found if not factors}
    products = {store: factors for store, factors in found if factors and store not in others}

    def loop(stem: str, origin: Stmt) -> Loop:
        return Loop((Axis(names.value(stem), ZERO, index(2)),), (), origin=origin.origin)

    def step(node: Stmt, column: Index) -> Stmt:
        if not isinstance(node, Store):
            return map_bodies(node, lambda body: (step(body[0], column),))
        depth = loop("factor_part", node)
        return replace(depth, body=(_real_step(node, *products[node], column, index(depth.name)),))

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        for before, node in zip((None, *body), body, strict=False):
            inner = perfect_nest(node)[1] if isinstance(node, Loop) else (node,)
            is_product = len(inner) == 1 and inner[0] in products
            starts = _inits(before, node) if is_product else []
            if starts or (is_product and isinstance(node, Store)):
                columns = loop("part", node)
                column = index(columns.name)
                inits = [_part_stored(start, column, _part(start.value, column)) for start in starts]
                result[len(result) - len(inits) :] = [replace(columns, body=(*inits, step(node, column)))]
            else:
                result.append(map_bodies(node, visit))
        return tuple(result)

    return map_bodies(program, visit) if products else program


def _inits(before: Stmt | None, nest: Stmt) -> list[Store]:
    """Lists the statement before the nest of a product, if it sets the target to a constant that no bound reads."""
    if not isinstance(before, Store) or not isinstance(before.value, Const):
        return []
    is_init = before.target == find(Store, nest)[0].target and before.buffer.name not in read_by(*find(Axis, nest))
    return [before] if is_init else []


def _factors(store: Store, context: Context) -> tuple[Expr, Expr] | None:
    """Returns the factor along the rows and that along the columns, if a store is a step of a matrix product."""
    reduction = reduction_of(store) if is_complex(store.buffer.dtype) and not can_fail(store) else None
    if not reduction or reduction.family != "add" or not isinstance(term := reduction.term, Op) or term.name != "mul":
        return None
    product = store_contraction(store, context.axes, context)
    if not product or not product.is_two_sided or not all(map(_is_cheap, term.operands)):
        return None
    if any(_may_meet(load, store.target, context) for load in find(Load, term)):
        return None
    for first, second in term.operands, term.operands[::-1]:
        if first.variables.isdisjoint(product.columns) and not second.variables.issuperset(product.rows):
            return first, second
    return None


def _is_cheap(factor: Expr) -> bool:
    names = [node.name for node in walk(factor) if isinstance(node, Op | ComplexOp)]
    return len(names) <= _MAX_OPERATORS and all(name in _CHEAP for name in names)


def _may_meet(load: Load, target: Load, context: Context) -> bool:
    if load.buffer != target.buffer:
        return load.buffer.name == target.buffer.name
    gaps = (a - b for a, b in zip(load.indices, target.indices, strict=True))
    is_same = conjunction(equal(gap, 0) for gap in gaps if not has_data(gap))
    return counterexample(negation(is_same), context.ranges, context.conditions) is not None


def _part(value: Expr, part: Index) -> Expr:
    """Returns the real part of a number for the index 0, and the imaginary one for 1."""
    match value:
        case Load(buffer, indices):
            return Load(interleaved(buffer), (*indices, part))
        case ComplexOp("conjugate", (Load() as load,)):
            return Select(equal(part, 0), _part(load, part), Op("neg", (_part(load, part),)))
    return Part(value, part)


def _part_stored(store: Store, part: Index, value: Expr) -> Store:
    return replace(store, buffer=interleaved(store.buffer), indices=(*store.indices, part), value=value)


def _real_step(store: Store, first: Expr, second: Expr, column: Index, depth: Index) -> Store:
    """Returns the update of one part of the target by one part of the first factor.

    The neighbouring parts are indexed linearly, so that vectors of them are loaded whole.
    """
    assert isinstance(store.value, Op)
    turned = Select(equal(column, 0), Op("neg", (_part(second, column + 1),)), _part(second, column - 1))
    term = Op("mul", (_part(first, depth), select(equal(depth, 0), _part(second, column), turned)))
    return _part_stored(store, column, Op(store.value.name, (_part(store.target, column), term)))
