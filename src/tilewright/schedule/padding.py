"""Defines `pad`, which rounds a block's partial tiles up to full ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import cast

import numpy as np

from tilewright.analysis.dependences import any_conflict
from tilewright.analysis.messages import conflict_text
from tilewright.analysis.proofs import holds, stays_inside
from tilewright.ir.accesses import Access, accesses, loads, program_context
from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.conditions import project_out, unproven, variable_bounds
from tilewright.ir.dtypes import is_float, is_integer, limits
from tilewright.ir.evaluator import value_at
from tilewright.ir.expr import (
    Constraint,
    Load,
    Op,
    Select,
    can_fail,
    conjunction,
    conjuncts,
    const,
    constant_value,
    distinct_loads,
    less,
    negation,
    select,
)
from tilewright.ir.index import Expr, Index, greatest, index, least
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Axis, Block, Store, read_by, variables_of, written_by
from tilewright.ir.substitute import replace_expr, substitute
from tilewright.schedule.edits import bind_to_loops, common_path, decompose_inits
from tilewright.schedule.handles import find_block, find_loop, refusal, require_initialized, require_movable
from tilewright.schedule.steps import ScheduleState, primitive


def pad(program: Program, block: str, *loops: str) -> tuple[Program, None]:
    """Makes a block run over the whole of some loops, where a predicate or its domain now cuts them short.

    Spare results go to spare elements of a target that `reindex` has staged. Spare terms of a reduction come from
    staged operands that are filled so that the term is the reduction's identity: zero for a sum of products, and
    infinity for a minimum. An operand that is not staged repeats its nearest element. In a sum of products of integers,
    one factor needs no staging if its array has room for the spare terms, since the other's zeros cancel what it reads.

    Before:
        for i in range(6):
            Y[0] *= X[i]

    After s.split("i", 4); s.reindex("Y", "X", at="i_outer"); s.pad("Y", "i_inner"):
        for i_outer in range(2):
            X_packed = tw.alloc((4,), "float32")
            for X_packed_0 in range(4):
                X_packed[X_packed_0] = X[4 * i_outer + X_packed_0] if 4 * i_outer + X_packed_0 < 6 else 1.0  # X_packed
            for i_inner in range(4):
                Y[0] *= X_packed[i_inner]  # Y
    """
    action = f"pad block {block}"
    require_movable(find_block(program, block), action)
    site = bind_to_loops(program, block)
    names = {name for loop in loops for name in find_loop(program, loop).node.names}
    axes, node, store = [axis for axis in site.axes if axis.name in names], site.node, site.node.store
    if store is None or can_fail(node) or len(axes) < len(names) or any(axis.variables & names for axis in axes):
        raise refusal(action, site, "It must be a single store without run-time checks, inside boxes of these loops.")
    dropped = [condition for condition in node.domain if condition.variables & names]
    if not dropped:
        return program, None
    if not all(isinstance(condition, Constraint) for condition in dropped):
        raise refusal(action, site, "Its conditions on these loops must be comparisons of indices.")
    private = site.context.names[: site.context.private_depth(store.buffer.name) or 0]
    elements = {*private, *variables_of(n for n in store.indices if _is_plain(n)), *program.hints}
    elements.update(axis.name for axis in site.axes if axis.extent.constant == 1 and axis.name not in names)
    terms = [condition for condition in dropped if not condition.variables <= elements]
    if any(term.variables & names & store.target.variables for term in terms):
        raise refusal(action, site, "Spare results need somewhere to go.", _advice(site, store.target))
    if node.init and len(terms) < len(dropped):
        return pad(decompose_inits(program, [block]), block, *loops)
    clamps, nonempty = _clamps(axes, dropped, site)
    domain = unproven([*(c for c in node.domain if c not in dropped), *nonempty], site.context.ranges)
    fillers = {load: _packing_block(site, load) for load in distinct_loads(store.value)}
    clamps = {name: clamp for name, clamp in clamps.items() if name not in variables_of(terms)}
    fillings = _neutral_operands(site, store, fillers, terms, action) if terms else {}
    value = store.value
    for load, filler in fillers.items():
        if load == store.target and filler is None and len(terms) < len(dropped):
            raise refusal(action, site, "Spare results need somewhere to go.", _advice(site, load))
        if filler is None and load != store.target:
            if load.buffer not in program.inputs and load.buffer.name in written_by(
                find_loop(program, axes[0].name).node
            ):
                raise refusal(
                    action, site, f"{load.buffer.name} is computed inside the loops, but not for spare instances."
                )
            value = replace_expr(value, load, simplify(_repeating(load, clamps, site), site.context.ranges))
    padded = replace(node, body=(replace(store, value=value),), domain=domain)
    program = site.replaced(padded)
    for load, filler in fillers.items():
        if filler is not None and load.variables & names:
            filling = fillings.get(load, const(0, load.dtype))
            program = _extend_packing(find_block(program, filler.node.name), padded, names, filling, site)
    site = find_block(program, block)
    _check_reads(site, dropped, [load.buffer.name for load, filler in fillers.items() if filler], names, action)
    for load in (load for load, filler in fillers.items() if terms and not filler and load != store.target):
        if not stays_inside(substitute(load, clamps), site.inside):
            raise refusal(action, site, f"Spare terms might read outside {load.buffer.name}.", _advice(site, load))
        require_initialized(program, [load.buffer.name], site, action, _advice(site, load))
    spare = [condition for condition in dropped if condition not in terms]
    if not stays_inside(store.target, site.inside) or (spare and store.buffer in program.arguments):
        raise refusal(action, site, "Spare results need somewhere to go.", _advice(site, store.target))
    if spare:
        _check_spare_results(site, spare, action)
    return program, None


def _advice(site: Site[Block], operand: Load) -> str:
    return f'Try s.reindex("{site.node.name}", "{operand.buffer.name}").'


def _is_plain(value: Index) -> bool:
    return len(value.terms) == 1 and (value - value.offset).name is not None


def _clamps(axes: Sequence[Axis], dropped: Sequence[Expr], site: Site[Block]) -> tuple[dict[str, Index], list[Expr]]:
    """Returns each loop's variable clamped to its old range, and the conditions that those ranges are not empty."""
    over = ranges_of(axes)
    clamps = {}
    nonempty = [project_out(condition, over, site.context.ranges) for condition in dropped]
    for axis in axes:
        own = [c for c in dropped if isinstance(c, Constraint) and c.variables.intersection(over) == {axis.name}]
        starts, stops = variable_bounds([side for condition in own for side in condition.sides], axis.name)
        clamps[axis.name] = least(greatest(index(axis.name), *starts), *(stop - 1 for stop in stops))
        nonempty += [less(start, stop) for start in starts for stop in stops]
    return clamps, nonempty


def _repeating(load: Load, clamps: Mapping[str, Index], site: Site[Block]) -> Load:
    """Clamps a load. A triangle's side would tie a row's factor to the columns, so an argument's edge replaces that."""
    clamped = substitute(load, clamps)
    across = (clamped.variables - load.variables) & variables_of(cast(Store, site.node.store).indices)
    if not across or load.buffer not in site.program.inputs:
        return clamped
    sides = zip(load.indices, load.buffer.shape, strict=True)
    at = (
        least(greatest(value, 0), extent - 1) if value.variables & clamps.keys() else value for value, extent in sides
    )
    return Load(load.buffer, tuple(at))


def _packing_block(site: Site[Block], load: Load) -> Site[Block] | None:
    """Returns the copy block that `reindex` made for an operand, if no later step has changed it."""
    program, block = site.program, site.node
    others = sites(program, Block, lambda other: other is not block and bool(other.store))
    writers = [other for other in others if load.buffer.name in written_by(other.node)]
    if load.buffer in program.arguments or len(writers) != 1 or not all(map(_is_plain, load.indices)):
        return None
    filler = writers[0]
    shared = common_path(writers[0], site)
    if filler.node.store is None or filler.node.store.target != load or filler.node.predicate or filler.node.init:
        return None
    if filler.path[shared].position >= site.path[shared].position or len(filler.path) - len(filler.scope) > shared:
        return None
    ranges = ranges_of(block.iterators)
    outer = site.path[shared].context.names
    own = {axis.name: axis for axis in filler.axes if axis.name not in outer}
    for iterator in filler.node.iterators:
        loop = own.pop(str(iterator.binding.name), None)
        copied = loop is not None and (loop.start, loop.stop) == (iterator.start, iterator.stop)
        if ranges.get(iterator.name) != (iterator.start, iterator.stop - 1):
            return None
        if not (copied if iterator.name in load.variables else iterator.binding.name == iterator.name in outer):
            return None
    readers = [other for other in others if load.buffer.name in read_by(other.node)]
    is_target = block.store is not None and load == block.store.target
    private = (site.context.private_depth(load.buffer.name) or 0) == len(outer)
    return filler if private and not own and (is_target or not readers) else None


def _neutral_operands(
    site: Site[Block], store: Store, fillers: Mapping[Load, Site[Block] | None], terms: Sequence[Expr], action: str
) -> dict[Load, Expr]:
    """Finds a constant for each operand, such that together they make the term the reduction's identity."""
    reduction = reduction_of(store)
    if reduction is None:
        advice = _advice(site, store.target)
        raise refusal(action, site, "It is not a reduction, so spare instances would overwrite its results.", advice)
    term = reduction.term
    if reduction.family == "add" and is_integer(term.dtype) and isinstance(term, Op) and term.name == "mul":
        staged = [factor for factor in term.operands if all(map(fillers.get, distinct_loads(factor)))]
        is_one_sided = len(staged) == 1 and read_by(staged[0]) and store.target not in distinct_loads(term)
        term = staged[0] if is_one_sided else term
    operands = distinct_loads(term)
    for load in operands:
        filler = fillers[load]
        known = filler.node.domain if filler and load != store.target else None
        if known is None or not all(term in known or holds(term, site.context.ranges, known) for term in terms):
            advice = _advice(site, load) if filler is None else ""
            raise refusal(
                action, site, f"{load.buffer.name} cannot be given a neutral value for the spare terms.", advice
            )
    for values in product(*(_candidates(load) for load in operands)):
        filling = dict(zip(operands, values, strict=True))
        with np.errstate(all="ignore"):
            if _is_identity(_evaluated(term, filling), reduction):
                return filling
    raise refusal(action, site, "No constant operands make its term the reduction's identity.")


def _candidates(load: Load) -> list[Expr]:
    numbers = (0.0, -0.0, 1, math.inf, -math.inf) if is_float(load.dtype) else (0, 1, *limits(load.dtype), -1)
    return [const(number, load.dtype) for number in numbers]


def _evaluated(term: Expr, filling: Mapping[Load, Expr]) -> np.generic | None:
    """Evaluates a term with constants for some of its loads. Returns None if it depends on anything else."""
    filled = rewrite(term, lambda node: filling.get(node, node) if isinstance(node, Load) else node)
    return None if filled.variables or find(Load, filled) or can_fail(filled) else value_at(filled, {})


def _is_identity(value: np.generic | None, reduction: Reduction) -> bool:
    """Tells whether a value is a reduction's identity. For a sum, a zero of either sign will do."""
    return value is not None and bool(value == constant_value(reduction.identity))


def _extend_packing(filler: Site[Block], padded: Block, names: set[str], filling: Expr, site: Site[Block]) -> Program:
    """Extends an operand's copy block, so that it defines every element that the padded block reads."""
    block, store = filler.node, filler.node.store
    assert store
    ranges = site.context.ranges
    kept = [c for c in block.domain if c.variables.isdisjoint(names) and holds(c, ranges, padded.domain)]
    inside = conjunction(condition for condition in block.domain if condition not in kept)
    value = select(inside, store.value, filling)
    own = {*block.bindings, *(site.context.sizes if filler.path[0].node.variables else ())}
    over = {name: ranges[name] for name in names}
    necessary = conjuncts(*padded.domain, *(project_out(condition, over, ranges) for condition in block.domain))
    for condition in (c for c in necessary if c not in kept and c.variables <= own):
        if holds(condition, ranges, block.domain) and holds(condition, ranges, padded.domain):
            kept.append(condition)
    return filler.replaced(replace(block, body=(replace(store, value=value),), domain=tuple(kept)))


def _check_reads(
    site: Site[Block], dropped: Sequence[Expr], staged: Sequence[str], names: set[str], action: str
) -> None:
    """Refuses padding that might read outside an operand.

    Clamping prevents that, if each dropped condition is linear in just one of the loops.
    """
    store = site.node.store
    assert store
    slopes = [[c.index.coefficient(n) for n in c.variables & names] for c in dropped if isinstance(c, Constraint)]
    if all(len(own) == 1 and own[0] for own in slopes) and not find(Select, store.value):
        return
    for read in loads(site.inside, store.value):
        if read.buffer.name in staged or read.buffer == store.buffer:
            continue
        if read.buffer not in site.program.inputs or not stays_inside(read.element, read.context):
            advice = _advice(site, read.element)
            raise refusal(action, site, f"Spare instances might read outside {read.buffer.name}.", advice)


def _check_spare_results(site: Site[Block], spare: Sequence[Expr], action: str) -> None:
    store = site.node.store
    assert store
    private = site.context.private_depth(store.buffer.name) or 0
    write = Access(store.buffer, store.indices, True, site.inside.given(negation(conjunction(spare))))
    owner = next((outer for outer in site.path if store.buffer in getattr(outer.node, "temporaries", ())), None)
    everything = owner.accesses if owner else accesses(site.program.body, program_context(site.program))
    others = [access for access in everything if not access.write and access.context.block is not site.node]
    if (owner or site.path[0]) not in site.scope:
        raise refusal(action, site, f"{store.buffer.name} is declared outside the enclosing block.")
    if conflict := any_conflict([write], others, private):
        raise refusal(action, site, f"A spare result would be used: {conflict_text(conflict)}.")


class PaddingSteps(ScheduleState):
    """The methods of `Schedule` that pad a block to whole tiles."""

    pad = primitive(pad)
