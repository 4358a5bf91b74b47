"""Runs the passes over a graph in order, from its outputs to a list of kernel calls."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from tilewright.auto.cost import conversion_cycles
from tilewright.auto.layouts import choose_layouts
from tilewright.auto.offers import Offer, Order
from tilewright.graph.algebra import fold_scales, hoist_nan_masks, hoist_scales
from tilewright.graph.batches import tile_over_batch
from tilewright.graph.branches import stored_for_branches
from tilewright.graph.epilogues import find_epilogues
from tilewright.graph.fusion import KernelNests, cut_kernels, results_of, with_rounded_copies
from tilewright.graph.kernel_sizes import with_merged_sizes, with_plain_extents, with_plain_names
from tilewright.graph.layers import join_layers
from tilewright.graph.loop_merging import with_merged_loops
from tilewright.graph.loops import invariant_values
from tilewright.graph.masks import inline_masks
from tilewright.graph.programs import BoundProgram, Orders, call_of, conversion
from tilewright.graph.quantized.passes import keep_integer
from tilewright.graph.quantized.signs import takes_bytes
from tilewright.graph.reading_order import reading_orders
from tilewright.graph.shared_factors import join_products
from tilewright.graph.siblings import MAX_ARRAYS, sibling_key, side_by_side
from tilewright.graph.stages import policy_for, stages_of
from tilewright.graph.storage_types import round_factors, widen_results
from tilewright.graph.units import separate_conversions
from tilewright.graph.values import Graph, Guard, Routine, Value, is_within
from tilewright.ir.index import ONE, Index
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu
from tilewright.targets.gpu import Gpu

Stored = tuple[Value, Order]
"""A value in one layout."""

Survey = Callable[[Sequence[BoundProgram]], list[list[Offer[str]]]]
"""Finds the layouts that each program offers. One that offers none gets plain ones."""

Estimate = Callable[[Sequence[BoundProgram]], list[float]]
"""Finds the cycles of some programs by compiling them."""

_CONVERSION_WEIGHT = 3
"""A conversion has to pay so many times over, since estimates leave out launches, and cores that share a memory."""


@dataclass(frozen=True)
class PlannedCall:
    """Holds a kernel's call with the layout of each operand, and the condition under which it runs."""

    call: BoundProgram
    operands: tuple[Stored, ...]
    guard: Guard

    @property
    def is_conversion(self) -> bool:
        """Says whether it only changes the layouts of values."""
        values = self.call.values
        return values[::2] == values[1::2]

    @property
    def wholes(self) -> list[Stored]:
        """Returns the operands of which it uses only the current part of the batch."""
        return [own for value, own in zip(self.call.values, self.operands, strict=True) if own[0] is value.whole]

    @property
    def repeats(self) -> Index | None:
        """Returns for how many parts of a batch it runs. In a loop of the model's own, the count is not known."""
        loops = [marker.loop for marker, _ in self.guard if marker.loop]
        return ONE if not loops else loops[0].limit if loops[0].tiles_batch else None

    @property
    def is_routine(self) -> bool:
        """Says whether its loops are an operator's own, and not written from formulas."""
        return bool(self.call.values[-1].routine) and not self.is_conversion


def plain(value: Value) -> Stored:
    """Returns a value in the layout in which users pass and get it."""
    return value, tuple(range(len(value.axes)))


def plan_steps(
    graph: Graph,
    outputs: Sequence[Value],
    target: Target,
    survey: Survey,
    across: bool = True,
    estimate: Estimate | None = None,
) -> list[PlannedCall]:
    """Lists the calls that compute some outputs, which must be values of their own.

    Without `across`, each kernel converts from and to plain layouts. An `estimate` says what the offers and the
    conversions cost.
    """
    whole = [*outputs, *(value for loop in graph.loops for value in (*loop.beginnings, *loop.ends))]
    stored = [*whole, *invariant_values(graph), *stored_for_branches(graph, whole)]
    groups = tile_over_batch(graph, _kernels(graph, stored), stored)
    parts = {value: value.whole for value in graph.values.values() if value.whole}
    stored += (*parts, *parts.values())
    first = reading_orders(graph, groups, stored) if across and not isinstance(target, Gpu) else {}
    groups = with_rounded_copies(graph, groups) if isinstance(target, Cpu) else groups
    calls = [_call(graph, group, first) for group in groups]

    def reordered(value: Value, order: Order) -> Stored:
        return value, tuple(first[value][axis] for axis in order) if value in first else order

    found = iter(survey([call for call, group in zip(calls, groups, strict=True) if not isinstance(group, Routine)]))
    offers: list[list[Offer[Value]]] = []
    for call, group in zip(calls, groups, strict=True):
        named = [] if isinstance(group, Routine) else next(found)
        own = [Offer(each.cycles, dict(reordered(call.named[n], o) for n, o in each.orders.items())) for each in named]
        offers.append(own or [Offer(0, dict(reordered(*plain(v)) for v in call.values if not v.is_constant))])
    values = {value.whole or value for call in calls for value in call.values if not value.is_constant}
    given = {value for value in values if value.formula is None and not value.routine}
    fixed = dict(map(plain, given | values.intersection(whole) if across else values))
    if estimate:
        offers = _with_estimates(graph, groups, offers, estimate)
        conversions = _conversion_estimates(offers, estimate)
    else:
        conversions = {v: conversion_cycles(target, v.element_count, v.dtype.itemsize) for c in calls for v in c.values}
    layouts, taken = _layouts(calls, offers, fixed, conversions)
    steps: list[PlannedCall] = []
    present = {plain(value): value.guard for value in given}

    def placed(value: Value, order: Order) -> Stored:
        return _in_whole(value, order) if order == layouts.get(value) else (value, order)

    def provide(value: Value, source: Order, wanted: Order, guard: Guard) -> None:
        """Adds a conversion, unless the value is already there in that layout whenever the guard holds."""
        guard = guard if is_within(guard, value.guard) else value.guard
        if source != wanted and ((value, wanted) not in present or not is_within(guard, present[value, wanted])):
            call = _conversion_call(value, source, wanted)
            steps.append(PlannedCall(call, (placed(value, source), placed(value, wanted)), guard))
            present[value, wanted] = guard

    surveyed = dict(zip(map(id, groups), calls, strict=True))
    laid_out = [(group, offer.orders) for group, offer in zip(groups, taken, strict=True)]
    for group, orders in join_layers(graph, laid_out, stored) if across else laid_out:
        known = surveyed.get(id(group))
        if known and all(orders.get(v, plain(v)[1]) == first.get(v, plain(v)[1]) for v in known.values):
            call = known
        else:
            call = _call(graph, group, orders)
        call = call if isinstance(group, Routine) else with_merged_sizes(call)
        operands = tuple((value, orders.get(value, plain(value)[1])) for value in call.values)
        results = group.outputs if isinstance(group, Routine) else results_of(group)
        guard = results[0].guard
        for value, order in operands:
            if value not in results and not value.is_constant:
                provide(value, layouts.get(value, order), order, guard)
        steps.append(PlannedCall(call, tuple(starmap(placed, operands)), guard))
        for value, order in operands[-len(results) :]:
            present[value, order] = guard
            provide(value, order, layouts.get(value, order), guard)
    steps = [replace(step, call=with_plain_names(step.call)) for step in steps]
    return _sharing_launches(list(map(_with_merged_loops, steps))) if isinstance(target, Gpu) else steps


def _conversion_call(value: Value, source: Order, target: Order) -> BoundProgram:
    return BoundProgram(conversion(value, source, target), (value, value), value.label)


def _with_estimates(
    graph: Graph, groups: Sequence[KernelNests | Routine], offers: Sequence[list[Offer[Value]]], estimate: Estimate
) -> list[list[Offer[Value]]]:
    """Gives each offer of a kernel that has several the cycles of the program for its layouts."""
    choices = ((group, own) for group, own in zip(groups, offers, strict=True) if len(own) > 1)
    cycles = iter(estimate([_call(graph, group, offer.orders) for group, own in choices for offer in own]))
    return [[replace(offer, cycles=next(cycles)) for offer in own] if len(own) > 1 else own for own in offers]


def _conversion_estimates(offers: Sequence[list[Offer[Value]]], estimate: Estimate) -> dict[Value, float]:
    """Returns the cost of converting each value, from its plain layout to one of the others that are offered."""
    offered = (stored for own in offers for offer in own for stored in offer.orders.items())
    others = dict(stored for stored in offered if not stored[0].is_constant and stored != plain(stored[0]))
    calls = [_conversion_call(*plain(value), order) for value, order in others.items()]
    return {value: _CONVERSION_WEIGHT * cycles for value, cycles in zip(others, estimate(calls), strict=True)}


def _layouts(
    calls: Sequence[BoundProgram],
    offers: Sequence[list[Offer[Value]]],
    fixed: Mapping[Value, Order],
    cycles: Mapping[Value, float],
) -> tuple[dict[Value, Order], list[Offer[Value]]]:
    """Chooses each value's layout and each call's offer. A part lies in its whole, which keeps the batch outermost."""
    parts = {value: value.whole for call in calls for value in call.values if value.whole}
    wholes = set(parts.values())
    conversions: dict[Value, float] = {}
    choices = []
    for call, own in zip(calls, offers, strict=True):
        repeats = call.values[-1].part_count
        for value in call.values:
            conversions[value.whole or value] = 0 if value.is_constant else cycles.get(value, 0) * value.part_count
        lifted = ((Offer(each.cycles * repeats, dict(starmap(_in_whole, each.orders.items()))), each) for each in own)
        choices.append([pair for pair in lifted if not any(o[0] for v, o in pair[0].orders.items() if v in wholes)])
    layouts, taken = choose_layouts([[offer for offer, _ in own] for own in choices], fixed, conversions)
    for part, whole in parts.items():
        dropped = len(whole.axes) - len(part.axes)
        layouts[part] = tuple(axis - dropped for axis in layouts[whole][dropped:])
    return layouts, [next(b for a, b in own if a is offer) for own, offer in zip(choices, taken, strict=True)]


def _in_whole(value: Value, order: Order) -> Stored:
    """Returns the value in whose memory one lies, and the layout of that."""
    if value.whole is None:
        return value, order
    return value.whole, order if len(order) == len(value.whole.axes) else (0, *(axis + 1 for axis in order))


def _call(graph: Graph, group: KernelNests | Routine, orders: Orders) -> BoundProgram:
    call = call_of(graph, group, orders)
    return call if isinstance(group, Routine) else with_plain_names(with_plain_extents(call))


def _kernels(graph: Graph, outputs: Sequence[Value]) -> list[KernelNests | Routine]:
    """Rewrites a graph as its mode allows and its target needs, and cuts it into kernels."""
    epilogues = {}
    with graph.building():
        if graph.target and takes_bytes(graph.target) and not graph.mode.strict:
            epilogues = keep_integer(graph, outputs)
        if graph.mode.fastmath:
            fold_scales(graph, outputs)
        if isinstance(graph.target, Cpu | Accelerator):
            widen_results(graph, outputs)
        if isinstance(graph.target, Accelerator):
            separate_conversions(graph, outputs)
        if isinstance(graph.target, Gpu):
            inline_masks(graph, outputs, policy_for(graph))
            if not graph.mode.strict:
                hoist_nan_masks(graph, outputs)
                hoist_scales(graph, outputs)
        if graph.rounds_factors:
            round_factors(graph, outputs)
        if isinstance(graph.target, Gpu):
            join_products(graph, outputs)
            epilogues = find_epilogues(graph, outputs)
    ends = [values[-1] for values in epilogues.values()]
    return cut_kernels(graph, stages_of(graph, outputs, epilogues), outputs, ends)


def _with_merged_loops(step: PlannedCall) -> PlannedCall:
    if step.is_routine:
        return step
    return replace(step, call=replace(step.call, program=with_merged_loops(step.call.program)))


def _sharing_launches(steps: Sequence[PlannedCall]) -> list[PlannedCall]:
    """Moves each small step up to its latest sibling, if all that it reads is there before that one runs."""
    groups: list[list[PlannedCall]] = []
    latest: dict[Hashable, int] = {}
    first_uses: dict[Stored, int] = {}
    for step in steps:
        # Nothing moves past a size that is measured, or past a branch: what that converts may be converted again.
        if step.guard or (last := step.call.values[-1]) in last.sizes.measured.values():
            groups.append([step])
            latest.clear()
            continue
        key = None if step.is_routine else sibling_key(step.call.program)
        sources = (stored for stored in step.operands if not _is_given(stored))
        place = -1 if key is None else latest.get(key, -1)
        ready = max((first_uses.get(stored, -1) for stored in sources), default=-1)
        if place <= ready or sum(len(each.operands) for each in (step, *groups[place])) > MAX_ARRAYS:
            place = latest[key] = len(groups)
            groups.append([])
        groups[place].append(step)
        first_uses |= {stored: place for stored in step.operands if stored not in first_uses}
    return [_side_by_side(group) if len(group) > 1 else group[0] for group in groups]


def _is_given(stored: Stored) -> bool:
    value = stored[0]
    return value.is_constant or (value.formula is None and not value.routine and stored == plain(value))


def _side_by_side(steps: Sequence[PlannedCall]) -> PlannedCall:
    operands = tuple(stored for step in steps for stored in step.operands)
    return PlannedCall(side_by_side([step.call for step in steps]), operands, ())
