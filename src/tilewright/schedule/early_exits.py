"""Defines the primitives that make a search stop at its first hit, and test many of its iterations at once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import convex_parts, unproven
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Load,
    Op,
    Select,
    at_least,
    can_fail,
    conjunction,
    conjuncts,
    disjunction,
    equal,
    less,
    negation,
)
from tilewright.ir.index import ZERO, Expr, Index, ceil_div, has_data, index, least
from tilewright.ir.inlining_limits import is_oversized
from tilewright.ir.names import Names
from tilewright.ir.nests import axes_of, has_data_bounds, nest, own_iterators, perfect_nest
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Axis, Block, Body, Fail, If, Leave, Loop, Stmt, Store, jump_targets, read_by, written_by
from tilewright.ir.substitute import replace_loads, substitute
from tilewright.schedule.edits import bind_all_to_loops, linearized, without_inits
from tilewright.schedule.handles import find_loop, integer, movable_loop, refusal
from tilewright.schedule.iterations import assignment, iteration_number
from tilewright.schedule.steps import ScheduleState, primitive


def stop_early(program: Program, loop: str) -> tuple[Program, str]:
    """Leaves a nest as soon as the result of its reduction is settled. Returns the innermost loop.

    That covers `any`, `all`, and the least iteration number at which a condition holds.

    Before:
        Y[0] = any(X[k] > 0 for k in range(16))

    After s.expose_reductions("k"); s.stop_early("k"):
        total = tw.alloc((), "bool")
        total = False  # total
        with tw.block("total_1"):
            for k in range(16):
                if X[k] > 0.0:
                    total = True
                    tw.leave("total_1")
        Y[0] = np.float32(total)  # Y
    """
    action = f"stop loop {loop} early"
    site = without_inits(movable_loop(program, loop, action))
    loops, (block, *others) = perfect_nest(bind_all_to_loops(linearized(site, action), site.axes))
    axes = axes_of(loops)
    is_plain = not others and not can_fail(block) and not any(each.temporaries for each in loops)
    if not is_plain or not isinstance(block, Block) or not block.store or block.intrinsic:
        raise refusal(action, site, "It must hold just one store, which checks nothing.")
    store = simplify(block.store, {**site.context.ranges, **ranges_of(axes)})
    if not (settling := _settling(store, axes)):
        raise refusal(action, site, "No single term settles the result of its reduction.")
    condition, value = settling
    ending = replace(store, value=value), Leave(block.name)
    search = nest(axes, If(conjunction([*block.domain, condition]), ending, origin=block.origin))
    return site.replaced(Block(block.name, own_iterators(site.axes), search, origin=block.origin)), axes[-1].name


def _settling(store: Store, axes: list[Axis]) -> tuple[Expr, Expr] | None:
    """Returns the condition under which a step of a reduction is the last to matter, and the result that it leaves."""
    reduction = reduction_of(store)
    names = {axis.name for axis in axes}
    if not reduction or store.target.variables & names or store.buffer.name in read_by(reduction.term):
        return None
    match reduction.combiner, reduction.term:
        case "bitor" | "max", term if term.dtype == BOOL:
            return term, TRUE
        case "bitand" | "min", term if term.dtype == BOOL:
            return negation(term), FALSE
        case "min", Select(condition, Index() as place, otherwise) if otherwise == reduction.identity:
            if (place - iteration_number(axes)).variables.isdisjoint(names) and not has_data(place):
                return condition, Op("min", (store.target, place))
    return None


def look_ahead(program: Program, loop: str, size: int, after: int = 0) -> tuple[Program, str]:
    """Cuts a search into runs of `size` iterations, and skips each run in which none would leave it.

    The other iterations must have no lasting effect. The first `after` runs are not tested. Returns the loop that
    tests a run, which is a plain reduction.

    Before:
        for i in range(16):
            if X[i] > 0:
                Y[0] = X[i]
                break

    After s.look_ahead("i", 4):
        with tw.block("loop"):
            for i_run in range(4):
                hit = tw.alloc((), "bool")
                hit = False  # hit
                for i_ahead in range(4):
                    hit |= X[4 * i_run + i_ahead] > 0.0  # hit_1
                if hit:
                    for i in range(4 * i_run, 4 * i_run + 4):
                        if X[i] > 0.0:
                            Y[0] = X[i]
                            tw.leave("loop")
    """
    action = f"look ahead in loop {loop}"
    size, after = integer(size, "the size of a run", 1), integer(after, "the number of untested runs", 0)
    site = find_loop(program, loop)
    node = site.node
    if len(node.axes) > 1 or any(map(has_data_bounds, (*site.loops, node))):
        raise refusal(action, site, "Its bounds, and those of the loops around it, must not depend on data.")
    (axis,) = node.axes
    leading = list(takewhile(_sets_scalar, node.body))
    leaves = simplify(_exit_condition(node.body, node) or TRUE, site.inside.ranges)
    private = {buffer.name for buffer in node.temporaries}
    if leaves == TRUE or can_fail(leaves) or private & read_by(leaves) or _reads_old_value(leading):
        raise refusal(action, site, "Until it leaves, it must neither change nor check anything.")

    names = Names(program)
    hit = Load(Buffer(names.value("hit"), BOOL, ()), ())
    runs = Axis(names.value(f"{axis.name}_run"), ZERO, simplify(ceil_div(axis.extent, size), site.context.ranges))
    ahead = Axis(names.value(f"{axis.name}_ahead"), ZERO, index(size))
    outer = [*site.axes, runs]
    ranges = {**site.context.ranges, **ranges_of([runs, ahead])}
    run = index(runs.name)
    first = axis.start + run * size
    untested = [less(run, after)] if after else []
    if not written_by(*leading) <= private:
        untested.append(equal(run, runs.stop - 1))  # The last iteration sets the scalars for good.
    start = assignment(names.block(hit.buffer.name), outer, hit, disjunction(untested), node.origin)
    term = substitute(leaves, {axis.name: first + index(ahead.name)})
    test = assignment(names.block(hit.buffer.name), [*outer, ahead], hit, Op("bitor", (hit, term)), node.origin)
    inside = conjuncts(*site.context.conditions, convex_parts(less(first + index(ahead.name), axis.stop)))
    testing = nest([ahead], replace(test, domain=unproven(inside, ranges)))
    if after:
        testing = (If(at_least(run, after), testing, origin=node.origin),)
    own = Axis(axis.name, first, simplify(least(first + size, axis.stop), ranges))
    body = start, *testing, If(hit, (replace(node, axes=(own,)),), origin=node.origin)
    return site.replaced(Loop((runs,), body, temporaries=(hit.buffer,), origin=node.origin)), ahead.name


def _sets_scalar(node: Stmt) -> bool:
    return isinstance(node, Store) and not node.indices


def _reads_old_value(stores: Sequence[Stmt]) -> bool:
    """Tells whether one of some consecutive stores reads a scalar that it or a later one sets."""
    return any(read_by(store) & written_by(*stores[n:]) for n, store in enumerate(stores))


def _exit_condition(body: Body, loop: Loop) -> Expr | None:
    """Returns when some statements leave a loop, provided that otherwise they only set its own or leading scalars."""
    if not body:
        return FALSE
    if isinstance(body[-1], Fail) or (isinstance(body[-1], Leave) and body[-1].block in jump_targets(loop)):
        return TRUE
    first = body[0]
    if (later := _exit_condition(body[1:], loop)) is None:
        return None
    if isinstance(first, If):
        then, otherwise = (_exit_condition(side, loop) for side in (first.then, first.otherwise))
        if then is None or otherwise is None or written_by(first) & read_by(later):
            return None
        sides = conjunction([first.condition, then]), conjunction([negation(first.condition), otherwise])
        return disjunction([*sides, later])
    is_leading = any(first is each for each in takewhile(_sets_scalar, loop.body))
    if isinstance(first, Store) and not first.indices and (is_leading or first.buffer in loop.temporaries):
        later = replace_loads(later, first.buffer.name, lambda _: first.value)
        return None if can_fail(first) or is_oversized(later) else later
    return None


class EarlyExitSteps(ScheduleState):
    """The methods of `Schedule` that speed up a search for the first hit."""

    stop_early = primitive(stop_early)
    look_ahead = primitive(look_ahead)
