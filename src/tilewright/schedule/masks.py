"""Turns a reduction which skips terms or results into one that computes them all."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.contractions import masked_term
from tilewright.analysis.proofs import stays_inside
from tilewright.ir.accesses import loads
from tilewright.ir.bounds import ranges_of
from tilewright.ir.conditions import convex_parts, project_out, unproven
from tilewright.ir.dtypes import FLOAT32, is_float
from tilewright.ir.expr import (
    Cast,
    Load,
    Op,
    Select,
    can_fail,
    cast_to,
    conjunction,
    conjuncts,
    const,
    constant_value,
    equal,
    is_affine,
    negation,
    select,
)
from tilewright.ir.index import Expr, Index, has_data, index, of_atom, product
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds, nest, own_iterators
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import keeps_order, reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Stmt, Store, jumps_out, read_by, temporaries_of, written_by
from tilewright.ir.substitute import bound_store, substitute
from tilewright.schedule.caching import on_coordinate
from tilewright.schedule.edits import bind_all_to_loops, bind_to_loops
from tilewright.schedule.handles import (
    find_block,
    find_buffer,
    find_loop,
    integer,
    refusal,
    region_of,
    require_initialized,
)
from tilewright.schedule.reindexing import reindex
from tilewright.schedule.steps import ScheduleState, primitive
from tilewright.schedule.versions import two_versions, version


def if_convert(program: Program, block: str, one_in: int | None = None, at: str | None = None) -> tuple[Program, None]:
    """Replaces a branch on data by stores that always run, and leave their target as it is where the branch did.

    With `one_in`, a copy of the nest, or of its part inside the loop `at`, keeps the branch. That copy runs if the
    condition holds for fewer than one in so many instances, where skipping is faster.

    Before:
        for i in range(4):
            if X[i] > 0:
                for j in range(6):
                    Y[j] += X[i] * W[j]

    After s.if_convert("if_block"):
        for i in range(4):
            for j in range(6):
                Y[j] += X[i] * W[j] if X[i] > 0.0 else -0.0  # Y
    """
    action = f"convert the branch in block {block}"
    region_of(find_block(program, block), at, action)
    site = bind_to_loops(program, block)
    branch = site.node.body[0] if len(site.node.body) == 1 else None
    if not isinstance(branch, If) or site.node.init or can_fail(branch) or jumps_out(branch):
        raise refusal(action, site, "It must be just a branch, without run-time checks or jumps.")
    if read_by(branch.condition) & written_by(branch):
        raise refusal(action, site, "The branch writes an array that its condition reads.")
    if one_in is not None:
        share = integer(one_in, "one_in", 1)
        site = find_block(_with_sparse_version(site, region_of(site, at, action), branch, share, action), block)
    names = Names(site.program)
    node = site.node
    private = {buffer.name for buffer in node.temporaries}

    def masked(store: Store, mask: Expr) -> Store:
        if any(map(has_data, store.indices)):
            raise refusal(action, site, f"An index of {store.buffer.name} depends on data.")
        if reduction := reduction_of(store):
            term = select(mask, reduction.term, reduction.identity)
            return replace(store, value=Op(reduction.combiner, (store.target, term)))
        return replace(store, value=select(mask, store.value, _kept(store, private)))

    def converted(inner: Stmt, axes: Sequence[Axis], mask: Expr) -> Stmt:
        if isinstance(inner, Loop) and not has_data_bounds(inner):
            return replace(inner, body=tuple(converted(child, [*axes, *inner.axes], mask) for child in inner.body))
        if isinstance(inner, Store):
            inner = Block(names.block(inner.buffer.name), own_iterators(axes), (inner,), origin=inner.origin)
        if not isinstance(inner, Block) or not inner.store or inner.temporaries:
            raise refusal(action, site, "The branch may hold only loops and stores.")
        init = inner.init and replace(inner.init, value=select(mask, inner.init.value, _kept(inner.init, private)))
        return replace(
            inner, body=(masked(inner.store, mask),), init=init, domain=conjuncts(*inner.domain, *node.domain)
        )

    body: Body = ()
    for side, mask in (branch.then, branch.condition), (branch.otherwise, negation(branch.condition)):
        body += tuple(converted(bind_all_to_loops(inner, site.axes), site.axes, mask) for inner in side)
    program = site.replaced(*body, declaring=node.temporaries)
    for inner in find(Block, *body):
        assert inner.store
        _require_inside(find_block(program, inner.name), [inner.store.target], action)
    require_initialized(program, written_by(*body), site, action)
    return program, None


def _with_sparse_version(site: Site[Block], region: Site[Stmt], branch: If, one_in: int, action: str) -> Program:
    """Counts the instances in which a branch is taken, and keeps a copy of the region for few of them."""
    names = Names(site.program)
    condition = branch.condition
    if read_by(condition) & written_by(region.node).union(buffer.name for buffer in temporaries_of(region.node)):
        raise refusal(action, site, "An array that its condition reads is written inside its loops.")
    inner = [axis for axis in site.axes[len(region.axes) :] if axis.name in condition.variables]
    axes = [replace(axis, name=names.value(f"{axis.name}_taken")) for axis in inner]
    fresh = {old.name: index(new.name) for old, new in zip(inner, axes, strict=True)}
    known = {*site.context.sizes, *(axis.name for axis in (*region.axes, *inner))}
    if any(not part.variables <= known for part in site.node.domain if part.variables & condition.variables):
        raise refusal(action, site, "Its condition is only evaluated for some values of other loops.")
    domain = [part for part in site.node.domain if part.variables <= known]
    if any(axis.variables.difference(site.context.sizes) for axis in inner):
        raise refusal(action, site, "Its loops must be boxes.")
    _require_inside(
        find_block(site.replaced(replace(site.node, domain=tuple(domain))), site.node.name), [condition], action
    )
    least = cast_to(FLOAT32, product(axis.extent for axis in inner) // one_in)
    scan = axes, substitute(conjunction([*domain, condition]), fresh)
    return two_versions(site, region, region, [scan], lambda count: Op("ge", (count, least)), names, "sparse")[0]


def speculate(program: Program, block: str, at: str | None = None) -> tuple[Program, str]:
    """Computes all results of a reduction whose mask picks results, in a temporary, and then stores the picked ones.

    The temporary covers the block's nest, or its part inside the loop `at`. Returns the block that stores.

    Before:
        for i in range(4):
            for k in range(6):
                Y[i] += X[i, k] if W[i] > 0 else 0

    After s.speculate("Y"):
        Y_tile = tw.alloc((4,), "float32")
        for Y_tile_0 in range(4):
            Y_tile[Y_tile_0] = Y[Y_tile_0]  # Y_tile
        for i in range(4):
            for k in range(6):
                Y_tile[i] += X[i, k]  # Y
        for Y_tile_store_0 in range(4):
            Y[Y_tile_store_0] = Y_tile[Y_tile_store_0] if W[Y_tile_store_0] > 0.0 else Y[Y_tile_store_0]  # Y_tile_store
    """
    action = f"speculate block {block}"
    region_of(find_block(program, block), at, action)
    site = bind_to_loops(program, block)
    region = region_of(site, at, action)
    store = site.node.store
    picks = result_masks(site, region)
    if not store or not picks or can_fail(store):
        raise refusal(action, site, "It must be a reduction with a mask that is the same for all terms of a result.")
    if read_by(*picks) & written_by(region.node).union(buffer.name for buffer in temporaries_of(region.node)):
        raise refusal(action, site, "An array that its mask reads is written inside its loops.")
    masks, term = masked_term(store, program.strict)
    unmasked = _with_term(store, [mask for mask in masks if mask not in picks], term)
    site = find_block(site.replaced(replace(site.node, body=(unmasked,))), block)
    _require_inside(site, [unmasked.value, *picks], action)
    known = {inner.name for inner in find(Block, site.program)}
    program, copy = reindex(site.program, block, store.buffer.name, at)
    start = find_block(program, copy).node.store
    last = find_block(program, [inner.name for inner in find(Block, program) if inner.name not in known][-1])
    assert start and last.node.store
    picked = replace(last.node.store, value=select(conjunction(picks), last.node.store.value, start.value))
    program = last.replaced(replace(last.node, body=(picked,), copy=False))
    require_initialized(program, read_by(store), site, action)
    return program, last.node.name


def result_masks(site: Site[Block], region: Site[Stmt]) -> list[Expr]:
    """Returns the masks of a block's term that do not change along its reduction in a region, in terms of its loops."""
    if not site.node.store:
        return []
    store = bound_store(site.node)
    reducing = {axis.name for axis in site.axes[len(region.axes) :]} - store.target.variables
    return [mask for mask in masked_term(store, site.program.strict)[0] if mask.variables.isdisjoint(reducing)]


def fill_skipped(
    program: Program, block: str, buffer: str, at: str | None = None, within: Sequence[str] = ()
) -> tuple[Program, str | None]:
    """Makes a sum of products take zero for the factor that reads an array, where it now skips the term.

    That applies to a window that slides off the array, and to a mask that depends on none of the other factor's own
    loops. It also applies to conditions that tie the reduction to the loops `within`, as in a triangle; a step is then
    skipped only if all their iterations skip it. A minimum or a maximum of sums takes an infinity in the same way.

    Zero times infinity is not zero, so floats get a `version` for a finite second factor. Returns its other block.

    Before:
        for i in range(8):
            for r in range(3):
                if i + r >= 1:
                    Y[i] += X[i + r - 1] * W[r]

    After s.fill_skipped("Y", "X"):
        unusual = tw.alloc((), "float32")
        unusual = 0.0  # unusual
        for W_0 in range(16):
            unusual += np.float32(1.0) if not abs(W[W_0]) < np.inf else np.float32(0.0)  # unusual_1
        if unusual == 0.0:
            for i in range(8):
                for r in range(3):
                    with tw.block("Y", tw.spatial(i, 8), tw.reduce(r, 3)) as (i, r):
                        tw.reads(Y[i], X[i + r - 1], W[r])
                        tw.writes(Y[i])
                        Y[i] += (X[i + r - 1] if i + r >= 1 else 0.0) * W[r]
        else:
            for i_unusual in range(8):
                for r_unusual in range(3):
                    with tw.block("Y_unusual", tw.spatial(i_unusual, 8), tw.reduce(r_unusual, 3)) as (i, r):
                        tw.domain(i + r >= 1)
                        tw.reads(Y[i], X[i + r - 1], W[r])
                        tw.writes(Y[i])
                        Y[i] += X[i + r - 1] * W[r]
    """
    action = f"fill the terms that block {block} skips"
    site = find_block(program, block)
    source = find_buffer(program, buffer)
    region_of(site, at, action)
    if not isinstance(within, list | tuple):
        raise refusal(action, site, f"within takes a list of loops, but got {within!r}.")
    points = [axis for loop in within for axis in find_loop(program, loop).node.axes]
    site = bind_to_loops(program, block) if points else site
    node, store = site.node, site.node.store
    reduction = reduction_of(store) if store and not can_fail(store) else None
    masks, term = masked_term(store, program.strict) if store and reduction else ((), None)
    if not store or not reduction or not isinstance(term, Op) or (reduction.family, term.name) not in _SEMIRINGS:
        raise refusal(action, site, "It must be a sum of products, or a minimum or a maximum of sums.")
    is_sum = reduction.family == "add"
    if is_sum and program.strict and is_float(term.dtype):
        raise refusal(action, site, "Adding zero can change the sign of a zero, which strict=True forbids.")
    if not is_sum and not is_float(term.dtype):
        raise refusal(action, site, "Integers have no infinity.")
    choices = (
        (position, _movable(site, masks, term.operands[position], term.operands[1 - position], points))
        for position in (0, 1)
        if source.name in read_by(term.operands[position])
    )
    position, moved = next((choice for choice in choices if choice[1]), (0, []))
    if not moved:
        raise refusal(action, site, f"None of its conditions belongs to a factor that reads {buffer}.")
    factors = list(term.operands)
    window, other = factors[position], factors[1 - position]
    is_shared = all(condition in _movable(site, masks, other, window, points) for condition in moved)
    for n in (0, 1) if is_shared else (position,):
        factors[n] = _filled(factors[n], conjunction(moved), 0 if is_sum else constant_value(reduction.identity))
    ranges = site.context.ranges
    parts = conjuncts(*map(convex_parts, node.domain)) if points else node.domain
    loose = [
        project_out(part, ranges_of(points), ranges) for part in parts if part in moved and _ties(site, part, points)
    ]
    domain = (*(part for part in parts if part not in moved), *unproven(loose, ranges))
    value = _with_term(store, [mask for mask in masks if mask not in moved], Op(term.name, tuple(factors)))
    filled = replace(node, body=(value,), domain=domain)
    _require_inside(find_block(site.replaced(filled), block), [store.target, factors[1 - position], *masks], action)
    program = site.program
    fallback = None
    # Python's min and max ignore a term that is NaN.
    if is_float(term.dtype) and not is_shared and reduction.combiner not in ("min", "max"):
        if not (weight := _single_load(other)):
            raise refusal(action, site, "The other factor must be an element of an array, which can be tested.")
        if is_float(weight.dtype):
            program, fallback = version(program, block, [weight.buffer.name], "finite", at)
    program = find_block(program, block).replaced(filled)
    require_initialized(program, read_by(store), site, action)
    return program, fallback


def diagonalize(program: Program, block: str, loop: str, buffer: str) -> tuple[Program, str | None]:
    """Makes one product with a block-diagonal matrix of the products that the iterations of a loop compute.

    The factor that reads `buffer` becomes that matrix. The other factor follows a new reducing loop instead of `loop`.
    Zero times infinity is not zero, so floats get a `version` in which that one is finite. Returns its other block.

    Before:
        for i in range(8):
            for c in range(4):
                Y[i, c] += X[i, c] * W[c]

    After s.diagonalize("Y", "c", "W"):
        ...
        if unusual == 0.0:
            for i in range(8):
                for c in range(4):
                    for c_across in range(4):
                        ...Y[i, c] += X[i, c_across] * (W[c] if c == c_across else 0.0)...
    """
    action = f"diagonalize loop {loop} in block {block}"
    source = find_buffer(program, buffer)
    root = find_loop(program, loop)
    site = bind_to_loops(program, block)
    node, store = site.node, site.node.store
    reduction = reduction_of(store) if store and not can_fail(node) else None
    term = reduction.term if reduction and reduction.family == "add" else None
    if not store or not isinstance(term, Op) or term.name != "mul" or keeps_order(store, program.strict):
        raise refusal(action, site, "It must be a sum of products whose order is free.")
    inside = [outer.node for outer in site.path[len(root.path) - 1 : -1]]
    axis, *others = root.node.axes
    is_nest = loop in (outer.name for outer in site.loops) and all(isinstance(outer, Loop) for outer in inside)
    if not is_nest or others or any(own.variables or has_data(own.extent) for own in site.axes[len(root.axes) :]):
        raise refusal(action, site, f"Only loops with fixed bounds may lie from {loop} to the block.")
    position = int(source.name not in read_by(term.operands[0]))
    matrix, other = term.operands[position], term.operands[1 - position]
    element = _single_load(other)
    if source.name not in read_by(matrix) or not element or not all(map(is_affine, (*element.indices, *node.domain))):
        raise refusal(action, site, f"One factor must read {buffer}, and the other must be an element of an array.")
    if read_by(other) & written_by(root.node) or jumps_out(root.node):
        raise refusal(action, site, f"The loop must run to its end, and must not write {element.buffer.name}.")
    across = replace(axis, name=Names(program).value(f"{axis.name}_across"))
    moved = {axis.name: index(across.name)}
    masked = _filled(matrix, equal(index(axis.name), index(across.name)), 0)
    factors = masked, substitute(other, moved)
    domain = dict.fromkeys((*node.domain, *(substitute(condition, moved) for condition in node.domain)))
    iterators = (*node.iterators, *own_iterators([across]))
    value = _with_term(store, [], Op("mul", (factors[position], factors[1 - position])))
    wider = replace(node, iterators=iterators, body=(value,), domain=tuple(domain))
    program, fallback = site.program, None
    if is_float(element.dtype):
        program, fallback = version(program, block, [element.buffer.name], "finite")
    return find_block(program, block).replaced(*nest([across], wider)), fallback


_SEMIRINGS = {("add", "mul"), ("min", "add"), ("max", "add"), ("minimum", "add"), ("maximum", "add")}
"""A reduction's family, and the operator of its term. The identity of the first absorbs under the second."""


def window_conditions(site: Site[Block], load: Load) -> list[Expr]:
    """Returns the conditions of a reduction that only keep a sliding window inside an array."""
    block = site.node
    if not block.store or any(map(has_data, load.indices)):
        return []
    reducing = {iterator.name for iterator in block.iterators if iterator.kind == "reduce"}
    edges = (c for c in block.domain if c.variables & reducing and c.variables & block.store.target.variables)
    undivided = replace(load, indices=tuple(map(_dividend, load.indices)))
    return [c for c in edges if any(on_coordinate(c, element, site.program) for element in (load, undivided))]


def _dividend(value: Index) -> Index:
    """Returns what a subscript divides by a stride, as in a transposed convolution. Its bounds are the subscript's."""
    for atom in value.compounds:
        if atom.form == "//" and (stride := atom.indices[1].constant) and (atom, 1) in value.terms:
            return (value - of_atom(atom)) * stride + atom.indices[0]
    return value


def _movable(site: Site[Block], masks: Sequence[Expr], factor: Expr, other: Expr, points: Sequence[Axis]) -> list[Expr]:
    """Returns the conditions of a block that can move into one factor of its term."""
    foreign = other.variables - factor.variables
    if points:
        parts = conjuncts(*map(convex_parts, site.node.domain))
        own = [part for part in parts if _ties(site, part, points) and part.variables.isdisjoint(foreign)]
    else:
        own = [condition for load in find(Load, factor) for condition in window_conditions(site, load)]
    return [*dict.fromkeys(own), *(mask for mask in masks if mask.variables.isdisjoint(foreign))]


def _ties(site: Site[Block], condition: Expr, points: Sequence[Axis]) -> bool:
    """Says whether a condition ties the reduction of a block to some of its loops."""
    assert site.node.store
    reducing = {each.name for each in site.node.iterators if each.kind == "reduce"} - site.node.store.target.variables
    return bool(condition.variables & reducing) and any(axis.name in condition.variables for axis in points)


def _is_widening(value: Expr) -> bool:
    return isinstance(value, Cast) and (not is_float(value.dtype) or value.dtype.itemsize > value.value.dtype.itemsize)


def _filled(factor: Expr, condition: Expr, filling: float | None) -> Expr:
    """Returns a factor that is `filling` where a condition fails. It keeps its narrow type as long as possible."""
    if isinstance(factor, Cast) and _is_widening(factor) and (not filling or is_float(factor.value.dtype)):
        return Cast(factor.dtype, _filled(factor.value, condition, filling))
    return Select(condition, factor, const(filling, factor.dtype))


def _single_load(factor: Expr) -> Load | None:
    """Returns the element that a factor is, if it is finite wherever that element is."""
    if isinstance(factor, Cast) and _is_widening(factor):
        return _single_load(factor.value)
    if isinstance(factor, Select) and constant_value(factor.otherwise) == 0:
        return _single_load(factor.then)
    return factor if isinstance(factor, Load) else None


def _with_term(store: Store, masks: Sequence[Expr], term: Expr) -> Store:
    """Returns a reduction's store with another term, which counts where all the masks hold."""
    reduction = reduction_of(store)
    assert reduction and isinstance(store.value, Op)
    new = select(conjunction(masks), term, reduction.identity)
    operands = (store.target, new) if store.value.operands[0] == store.target else (new, store.target)
    return replace(store, value=Op(reduction.combiner, operands))


def _kept(store: Store, private: set[str]) -> Expr:
    """Returns what a store's target holds where its branch is not taken. The branch's own variables need nothing."""
    return const(0, store.buffer.dtype) if store.buffer.name in private else store.target


def _require_inside(site: Site[Block], values: Sequence[Expr], action: str) -> None:
    """Refuses unless the loads in some values are inside their arrays wherever a block runs."""
    for read in loads(site.inside, *values):
        if not all(map(is_affine, read.indices)) or not stays_inside(read.element, read.context):
            raise refusal(action, site, f"What is now skipped might lie outside {read.buffer.name}.")


class MaskSteps(ScheduleState):
    """The methods of `Schedule` that remove branches and masks from reductions."""

    if_convert = primitive(if_convert)
    speculate = primitive(speculate)
    fill_skipped = primitive(fill_skipped)
    diagonalize = primitive(diagonalize)
