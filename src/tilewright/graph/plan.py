"""Runs the passes over a graph in order, from its outputs to a list of kernel calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.auto.cost import conversion_cycles
from tilewright.auto.layouts import choose_layouts
from tilewright.auto.offers import Offer, Order
from tilewright.graph.algebra import fold_scales
from tilewright.graph.branches import stored_for_branches
from tilewright.graph.fusion import cut_kernels
from tilewright.graph.programs import BoundProgram, call_of, conversion
from tilewright.graph.stages import stages_of
from tilewright.graph.values import Graph, Guard, Routine, Value, is_within
from tilewright.targets.base import Target

Stored = tuple[Value, Order]
"""A value in one layout."""

Survey = Callable[[Sequence[BoundProgram]], list[list[Offer[str]]]]
"""Finds the layouts that each program offers. One that offers none gets plain ones."""


@dataclass(frozen=True)
class PlannedCall:
    """Holds a kernel's call with the layout of each operand, and the condition under which it runs."""

    call: BoundProgram
    operands: tuple[Stored, ...]
    guard: Guard

    @property
    def is_conversion(self) -> bool:
        """Says whether it only changes the layout of a value."""
        return len(self.operands) == 2 and self.operands[0][0] is self.operands[1][0]


def plain(value: Value) -> Stored:
    """Returns a value in the layout in which users pass and get it."""
    return value, tuple(range(len(value.axes)))


def plan_steps(
    graph: Graph, outputs: Sequence[Value], target: Target, survey: Survey, across: bool = True
) -> list[PlannedCall]:
    """Lists the calls that compute some outputs, which must be values of their own.

    Without `across`, each kernel converts from and to plain layouts.
    """
    stored = [*outputs, *stored_for_branches(graph, outputs)]
    if graph.mode.fastmath:
        with graph.building():
            fold_scales(graph, stored)
    groups = cut_kernels(graph, stages_of(graph, stored), stored)
    calls = [call_of(graph, group, {}) for group in groups]
    found = iter(survey([call for call, group in zip(calls, groups, strict=True) if not isinstance(group, Routine)]))
    offers: list[list[Offer[Value]]] = []
    for call, group in zip(calls, groups, strict=True):
        named = [] if isinstance(group, Routine) else next(found)
        own = [Offer(each.cycles, {call.named[name]: order for name, order in each.orders.items()}) for each in named]
        offers.append(own or [Offer(0, dict(plain(value) for value in call.values if not value.is_constant))])
    values = {value for call in calls for value in call.values if not value.is_constant}
    is_given = {value: value in outputs or (value.formula is None and not value.routine) for value in values}
    fixed = dict(plain(value) for value in values if is_given[value] or not across)
    conversions = {value: conversion_cycles(target, value.element_count, value.dtype.itemsize) for value in values}
    layouts, taken = choose_layouts(offers, fixed, conversions)
    steps: list[PlannedCall] = []
    present = {plain(value): value.guard for value in values if is_given[value] and value not in outputs}

    def provide(value: Value, source: Order, wanted: Order, guard: Guard) -> None:
        """Adds a conversion, unless the value is already there in that layout whenever the guard holds."""
        guard = guard if is_within(guard, value.guard) else value.guard
        if (value, wanted) not in present or not is_within(guard, present[value, wanted]):
            call = BoundProgram(conversion(value, source, wanted), (value, value), value.label)
            steps.append(PlannedCall(call, ((value, source), (value, wanted)), guard))
            present[value, wanted] = guard

    for group, offer in zip(groups, taken, strict=True):
        call = call_of(graph, group, offer.orders)
        operands = tuple((value, offer.orders.get(value, plain(value)[1])) for value in call.values)
        results = group.outputs if isinstance(group, Routine) else call.values[-1:]
        guard = results[0].guard
        for value, order in operands:
            if value not in results and not value.is_constant:
                provide(value, layouts.get(value, order), order, guard)
        steps.append(PlannedCall(call, operands, guard))
        for value, order in operands[-len(results) :]:
            present[value, order] = guard
            provide(value, order, layouts.get(value, order), guard)
    return steps
