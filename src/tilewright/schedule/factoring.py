"""Defines `factor_out`, which leaves a plain product as the term of a sum, so that an instruction can take it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from tilewright.analysis.dependences import any_conflict
from tilewright.analysis.flat_nests import has_gather
from tilewright.analysis.unification import factors_of, product_of
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import unproven
from tilewright.ir.dtypes import is_float, is_integer
from tilewright.ir.expr import Cast, Load, Op, can_fail, const, constant_value, less
from tilewright.ir.index import Expr, index
from tilewright.ir.inits import reducing_variables
from tilewright.ir.names import Names
from tilewright.ir.nests import nest, perfect_nest
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import keeps_order, reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Store, read_by, variables_of
from tilewright.schedule.edits import bind_to_loops, decompose_inits
from tilewright.schedule.handles import find_block, refusal, region_of
from tilewright.schedule.steps import ScheduleState, primitive
from tilewright.schedule.versions import version


@dataclass(frozen=True)
class FactoredTerm:
    """The term of a sum, as the part that changes along the sum and the factors that do not."""

    product: Expr
    scales: tuple[Expr, ...]
    is_subtracted: bool


def factored_term(store: Store, reducing: Collection[str], program: Program) -> FactoredTerm | None:
    """Factors the term of a sum as far as the program's rounding allows. Returns None for any other store."""
    reduction = reduction_of(store)
    dtype = store.buffer.dtype
    is_number = is_float(dtype) or is_integer(dtype)
    if not reduction or reduction.family != "add" or not is_number or keeps_order(store, program.strict):
        return None
    term, is_subtracted = reduction.term, reduction.combiner == "sub"
    while isinstance(term, Op) and term.name == "neg":
        term, is_subtracted = term.operands[0], not is_subtracted
    regroups = program.fastmath or is_integer(dtype)
    outermost = list(term.operands) if isinstance(term, Op) and term.name == "mul" else [term]
    factors = factors_of(term) if regroups else outermost
    scales = [factor for factor in factors if factor.variables.isdisjoint(reducing) and _can_scale(factor)]
    rest = [factor for factor in factors if factor not in scales]
    if not rest:
        return None
    # The factors that change along the target's last axis go together, and so do the others.
    last = next((value.variables for value in reversed(store.indices) if value.variables), frozenset())
    sides = ([factor for factor in rest if factor.variables.isdisjoint(last) == side] for side in (True, False))
    product = product_of([product_of(side) for side in sides if side] if len(rest) > 2 else rest)
    return FactoredTerm(product, tuple(scales), is_subtracted)


def _can_scale(factor: Expr) -> bool:
    """Tells whether a factor can be applied to a whole sum. A float must be finite if the array that it reads is."""
    if is_integer(factor.dtype):
        return True
    if factor.dtype.itemsize < 4:  # The sum of the other factors could well overflow.
        return False
    number = constant_value(factor)
    return isinstance(factor.value if isinstance(factor, Cast) else factor, Load) or math.isfinite(number or math.inf)


def factor_out(
    program: Program, block: str, at: str | None = None, subtract: bool = False
) -> tuple[Program, str | None]:
    """Takes the sign of a sum's terms, and the factors that they share, out of its loops inside `at`.

    The block then adds plain products to a temporary, or with `subtract` subtracts them. Of floats, only the last
    factor to be multiplied can go, unless the program has `fastmath`. A version for a factor that is not finite stays
    as it is. Returns the block of that version, if there is one.

    Before:
        for k in range(6):
            Y[0] -= X[k] * W[k] * 3

    After s.factor_out("Y"):
        Y_sum = tw.alloc((), "float32")
        for k in range(6):
            Y_sum += X[k] * W[k]  # Y, init 0.0
        Y[0] -= Y_sum * 3.0  # Y_scaled
    """
    action = f"factor the sum of block {block}"
    site = bind_to_loops(program, block)
    region = region_of(site, at, action)
    store = site.node.store
    if not store or can_fail(store) or has_gather(store) or perfect_nest(region.node)[1] != (site.node,):
        raise refusal(action, site, "It must be a single store with affine indices, alone in its loops.")
    own = site.axes[len(region.axes) :]
    reducing = {axis.name for axis in own if axis.name not in store.target.variables}
    is_declared_inside = any(loop.temporaries for loop in site.loops[len(region.loops) :])
    if is_declared_inside or not reducing or not (term := factored_term(store, reducing, program)):
        raise refusal(action, site, "It must be a sum over these loops, whose order is free.")
    if not term.scales and term.is_subtracted == subtract:
        value = Op("sub" if subtract else "add", (store.target, term.product))
        return site.replaced(replace(site.node, body=(replace(store, value=value),))), None
    writes = [access for access in site.accesses if access.write]
    reads = [access for access in site.accesses if not access.write and access.element != writes[0].element]
    if store.target in find(Load, term.product, *term.scales) or any_conflict(writes, reads, len(region.context.axes)):
        raise refusal(action, site, "Its terms read its own results.")
    outside = variables_of((store.target, *term.scales))
    is_ragged = any(c.variables & reducing and c.variables & outside for c in site.node.domain)
    if is_ragged or variables_of(own) - program.hints.keys():
        raise refusal(action, site, "All its results must take the same steps.")
    program = site.program
    if site.node.init and not reducing_variables(site.node) <= reducing:
        program = decompose_inits(program, [block])
    tested = sorted(name for name in read_by(*term.scales) if is_float(program.buffers[name].dtype))
    other = None
    if tested and is_float(store.buffer.dtype):
        program, other = version(program, block, tested, "finite", at)
    return _with_sum_apart(bind_to_loops(program, block), len(site.loops) - len(region.loops), term, subtract), other


def _with_sum_apart(site: Site[Block], depth: int, term: FactoredTerm, subtract: bool) -> Program:
    """Sums the products in a block's innermost `depth` loops by themselves, and adds a nest that applies the rest."""
    block, store = site.node, site.node.store
    assert store
    root = site.path[-depth - 1]
    names = Names(site.program)
    own = site.axes[len(root.axes) :]
    kept = [axis for axis in own if axis.name in store.target.variables]
    gone = {axis.name: axis for axis in own if axis not in kept}
    buffer = Buffer(names.value(f"{store.buffer.name}_sum"), store.buffer.dtype, tuple(axis.extent for axis in kept))
    cell = Load(buffer, tuple(index(axis.name) - axis.start for axis in kept))
    value = Op("sub" if subtract else "add", (cell, term.product))
    summing = replace(
        block,
        iterators=tuple(replace(it, kind="reduce" if it.name in gone else "ordered") for it in block.iterators),
        body=(replace(store, buffer=buffer, indices=cell.indices, value=value),),
        init=Store(buffer, cell.indices, const(0, buffer.dtype)),
    )
    loops = {axis.name: replace(axis, name=names.value(axis.name)) for axis in kept}
    iterators = (it.bound_to(index(loops[it.name].name)) if it.name in loops else it for it in block.iterators)
    start = block.init.value if block.init else store.target
    total = Op("add" if term.is_subtracted == subtract else "sub", (start, product_of([cell, *term.scales])))
    has_terms = [] if block.init else [less(axis.start, axis.stop) for axis in gone.values()]
    conditions = [condition for condition in block.domain if condition.variables.isdisjoint(gone)]
    applying = Block(
        names.block(f"{block.name}_scaled"),
        tuple(iterator.of_kind("ordered") for iterator in iterators if iterator.name not in gone),
        (replace(store, value=total),),
        (*conditions, *unproven(has_terms, site.context.ranges)),
        origin=block.origin,
    )
    root = find_block(site.replaced(summing), block.name).path[-depth - 1]
    return root.replaced(root.node, *nest(list(loops.values()), applying), declaring=(buffer,))


class FactoringSteps(ScheduleState):
    """The methods of `Schedule` that rearrange the term of a sum."""

    factor_out = primitive(factor_out)
