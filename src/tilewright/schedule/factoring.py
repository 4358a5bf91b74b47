"""Defines `factor_out`, which leaves a plain product as the term of a sum, so that an instruction can take it."""

import math
from collections.abc import Collection, Sequence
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
from tilewright.ir.stmt import Axis, Block, Stmt, Store, read_by, variables_of
from tilewright.schedule.edits import bind_to_loops, decompose_inits
from tilewright.schedule.handles import find_block, refusal, region_of
from tilewright.schedule.steps import ScheduleState, primitive
from tilewright.schedule.versions import version


@dataclass(frozen=True)
class Correction:
    """What one factor's offset adds to a sum of products, or subtracts: itself times the sum of the other factor."""

    combiner: str
    offset: Expr
    factor: Expr


@dataclass(frozen=True)
class FactoredTerm:
    """The term of a sum, as the part that changes along the sum and the factors that do not."""

    product: Expr
    scales: tuple[Expr, ...]
    is_subtracted: bool
    corrections: tuple[Correction, ...] = ()


def factored_term(
    store: Store, reducing: Collection[str], program: Program, offsets: bool = False
) -> FactoredTerm | None:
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
    if offsets and is_integer(dtype) and len(rest) == 2:
        first, first_offsets = _without_offsets(rest[0], reducing)
        second, second_offsets = _without_offsets(rest[1], reducing)
        # (a + x) * (b + y) = a * b + x * (b + y) + y * a
        corrections = [Correction(*offset, rest[1]) for offset in first_offsets]
        corrections += [Correction(*offset, first) for offset in second_offsets]
        return FactoredTerm(product_of([first, second]), tuple(scales), is_subtracted, tuple(corrections))
    return FactoredTerm(product, tuple(scales), is_subtracted)


def _without_offsets(factor: Expr, reducing: Collection[str]) -> tuple[Expr, list[tuple[str, Expr]]]:
    """Returns a factor without what is added to it or subtracted all along a sum, and those with their operators."""
    match factor:
        case Op("add" | "sub" as name, (rest, offset)) if offset.variables.isdisjoint(reducing):
            pass
        case Op("add" as name, (offset, rest)) if offset.variables.isdisjoint(reducing):
            pass
        case _:
            return factor, []
    rest, others = _without_offsets(rest, reducing)
    return rest, [*others, (name, offset)]


def _can_scale(factor: Expr) -> bool:
    """Tells whether a factor can be applied to a whole sum. A float must be finite if the array that it reads is."""
    if is_integer(factor.dtype):
        return True
    if factor.dtype.itemsize < 4:  # The sum of the other factors could well overflow.
        return False
    number = constant_value(factor)
    return isinstance(factor.value if isinstance(factor, Cast) else factor, Load) or math.isfinite(number or math.inf)


def factor_out(
    program: Program, block: str, at: str | None = None, subtract: bool = False, offsets: bool = False
) -> tuple[Program, str | None]:
    """Takes the sign of a sum's terms, and the factors that they share, out of its loops inside `at`.

    The block then adds plain products to a temporary, or with `subtract` subtracts them. Of floats, only the last
    factor to be multiplied can go, unless the program has `fastmath`. A version for a factor that is not finite stays
    as it is. Returns the block of that version, if there is one.

    With `offsets`, two integer factors also lose what is added to them, such as a zero point. Each offset then
    multiplies a sum of the other factor.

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
    if is_declared_inside or not reducing or not (term := factored_term(store, reducing, program, offsets)):
        raise refusal(action, site, "It must be a sum over these loops, whose order is free.")
    if not term.scales and not term.corrections and term.is_subtracted == subtract:
        value = Op("sub" if subtract else "add", (store.target, term.product))
        return site.replaced(replace(site.node, body=(replace(store, value=value),))), None
    if term.corrections and (site.node.domain or site.node.predicate):
        raise refusal(action, site, "To lose its offsets, it must have no conditions.")
    parts = term.product, *term.scales, *(correction.offset for correction in term.corrections)
    writes = [access for access in site.accesses if access.write]
    reads = [access for access in site.accesses if not access.write and access.element != writes[0].element]
    if store.target in find(Load, *parts) or any_conflict(writes, reads, len(region.context.axes)):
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
    corrected: Expr = cell
    sums: list[Stmt] = []
    buffers = [buffer]
    for correction in term.corrections:
        element, loops_of_sum = _sum_of(correction.factor, summing, own, gone, names)
        combiner = "add" if (correction.combiner == "sub") == subtract else "sub"
        corrected = Op(combiner, (corrected, product_of([correction.offset, element])))
        sums += loops_of_sum
        buffers.append(element.buffer)
    total = Op("add" if term.is_subtracted == subtract else "sub", (start, product_of([corrected, *term.scales])))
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
    return root.replaced(*sums, root.node, *nest(list(loops.values()), applying), declaring=tuple(buffers))


def _sum_of(
    factor: Expr, block: Block, own: Sequence[Axis], reducing: Collection[str], names: Names
) -> tuple[Load, Sequence[Stmt]]:
    """Returns an element that holds the sum of one factor of a block, and a nest like its `own` loops that fills it."""
    kept = [axis for axis in own if axis.name in factor.variables and axis.name not in reducing]
    buffer = Buffer(names.value(f"{block.name}_factor_sum"), factor.dtype, tuple(axis.extent for axis in kept))
    cell = Load(buffer, tuple(index(axis.name) - axis.start for axis in kept))
    axes = [*kept, *(axis for axis in own if axis.name in reducing)]
    loops = {axis.name: replace(axis, name=names.value(axis.name)) for axis in axes}
    unused = {axis.name: axis for axis in own if axis not in axes}
    iterators = (it.bound_to(index(loops[it.name].name)) if it.name in loops else it for it in block.iterators)
    summing = Block(
        names.block(buffer.name),
        tuple(iterator for iterator in iterators if iterator.name not in unused),
        (Store(buffer, cell.indices, Op("add", (cell, factor))),),
        unproven([less(axis.start, axis.stop) for axis in unused.values()], {}),
        init=Store(buffer, cell.indices, const(0, buffer.dtype)),
        origin=block.origin,
    )
    return cell, nest(list(loops.values()), summing)


class FactoringSteps(ScheduleState):
    """The methods of `Schedule` that rearrange the term of a sum."""

    factor_out = primitive(factor_out)
