"""Chooses the layouts of all arrays between kernels at once, by variable elimination.

Each kernel is a variable whose values are its offers, and each array is one whose values are orders of its axes. Where
a kernel's offer and an array's layout differ, the array has to be converted.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tilewright.analysis.contractions import block_contraction
from tilewright.auto import cost
from tilewright.auto.context import Planner
from tilewright.auto.offers import K, Offer, Order, offers_of
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop, touched_by

_MAX_TABLE = 1 << 18
"""No table gets more entries than this. Only a graph that would need a larger one may miss its best layouts."""
_MIN_BYTES = 1 << 14
"""The layout of a smaller temporary is not worth the estimates."""


@dataclass(frozen=True, eq=False)
class CostTable:
    """Holds a cost for each combination of the values of some variables, with one axis for each of them."""

    variables: tuple[int, ...]
    """In ascending order."""
    costs: NDArray[np.float64]


def choose_layouts(
    kernels: Sequence[Sequence[Offer[K]]], fixed: Mapping[K, Order], conversions: Mapping[K, float]
) -> tuple[dict[K, Order], list[Offer[K]]]:
    """Returns a layout for each array and an offer for each kernel, at the least total time with the conversions."""
    layouts: dict[K, list[Order]] = {}
    for key, order in (pair for offers in kernels for offer in offers for pair in offer.orders.items()):
        if (layout := fixed.get(key, order)) not in layouts.setdefault(key, []):
            layouts[key].append(layout)
    numbers = {key: number for number, key in enumerate(layouts, len(kernels))}
    tables = []
    for kernel, offers in enumerate(kernels):
        tables.append(CostTable((kernel,), np.array([offer.cycles for offer in offers], float)))
        for key in offers[0].orders:
            differs = np.array([[offer.orders[key] != layout for layout in layouts[key]] for offer in offers])
            tables.append(CostTable((kernel, numbers[key]), differs * conversions[key]))
    picks = minimize(tables, [*map(len, kernels), *map(len, layouts.values())])
    taken = [offers[pick] for offers, pick in zip(kernels, picks, strict=False)]
    return {key: layouts[key][picks[number]] for key, number in numbers.items()}, taken


def minimize(tables: Sequence[CostTable], counts: Sequence[int]) -> list[int]:
    """Picks one of `counts[n]` values for each variable n, so that the tables' sum is least. Earlier values win ties.

    Eliminating a variable replaces its tables by one over its neighbours, which assumes its best value. The variable
    with the smallest such table goes first. If even that is too large, its tables are eliminated in several groups
    ("mini-buckets"), as if each group could have its own value.
    """
    pending: list[list[CostTable]] = [[] for _ in counts]
    for table in tables:
        open_variables = tuple(variable for variable in table.variables if counts[variable] > 1)
        reduced = CostTable(open_variables, table.costs.squeeze())
        for variable in open_variables:
            pending[variable].append(reduced)

    def size(group: Sequence[CostTable]) -> int:
        return math.prod(counts[variable] for variable in _variables(group))

    sizes = {variable: size(own) for variable, own in enumerate(pending)}
    queue = sorted((entries, variable) for variable, entries in sizes.items())
    eliminated = []
    while queue:
        entries, variable = heapq.heappop(queue)
        if sizes.get(variable) != entries:
            continue
        del sizes[variable]
        eliminated.append(variable)
        groups: list[list[CostTable]] = []
        for table in pending[variable]:
            if group := next((group for group in groups if size([*group, table]) <= _MAX_TABLE), None):
                group.append(table)
            else:
                groups.append([table])
        for merged in (_without(variable, group, counts) for group in groups):
            for other in merged.variables:
                pending[other] = [*(table for table in pending[other] if variable not in table.variables), merged]
                sizes[other] = size(pending[other])
                heapq.heappush(queue, (sizes[other], other))
    picks = [0] * len(counts)
    for variable in reversed(eliminated):
        totals = np.zeros(counts[variable])
        for table in pending[variable]:
            totals += table.costs[tuple(slice(None) if n == variable else picks[n] for n in table.variables)]
        picks[variable] = int(totals.argmin())
    return picks


def _variables(tables: Sequence[CostTable]) -> tuple[int, ...]:
    return tuple(sorted({variable for table in tables for variable in table.variables}))


def _without(variable: int, tables: Sequence[CostTable], counts: Sequence[int]) -> CostTable:
    """Adds some tables, and keeps the least sum over the values of one variable."""
    variables = _variables(tables)
    total = np.zeros([counts[n] for n in variables])
    for table in tables:
        total += table.costs.reshape([counts[n] if n in table.variables else 1 for n in variables])
    return CostTable(tuple(n for n in variables if n != variable), total.min(variables.index(variable)))


def lay_out_temporaries(planner: Planner) -> None:
    """Chooses the layouts of the arrays between a function's nests, which convert as they pack or read with strides."""
    program, nests = planner.program, [node for node in planner.program.body if isinstance(node, Loop)]
    large = (b for b in program.temporaries if len(b.shape) > 1 and not b.layout and planner.bytes(b) >= _MIN_BYTES)
    free = {b.name: b for b in large if sum(b.name in touched_by(node) for node in nests) > 1}
    users = sites(program, Block, enters=lambda node: not touched_by(node).isdisjoint(free))
    if not any(map(block_contraction, users)):
        return
    kernels = [
        offers_of(replace(program, body=(node,)), planner.target, planner.frozen, touched_by(node).intersection(free))
        for node in nests
    ]
    conversions = {
        name: cost.conversion_cycles(planner.target, math.prod(map(planner.number, b.shape)), b.dtype.itemsize)
        for name, b in free.items()
    }
    for name, order in choose_layouts(kernels, {}, conversions)[0].items():
        if order != tuple(sorted(order)) and planner.agrees(name, "transposed", True, structural=True):
            with planner.attempt():
                planner.schedule.transpose(name, order)
                planner.note(f"The axes of {name} are stored in the order {order}, which suits its users best.")
