"""Choosing the layouts of all arrays between kernels at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.analysis.contractions import block_contraction
from tilewright.auto.context import Planner
from tilewright.auto.offers import K, Offer, Order, offers_of
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop, touched_by

_BYTES_PER_CYCLE = 8
"""Of a conversion."""
_MAX_TABLE = 1 << 18
_MIN_BYTES = 1 << 14

Table = tuple[tuple[int, ...], Any]
"""Some arrays by their numbers, in order, and a cost for each way to pick their layouts."""


def choose_layouts(
    kernels: Sequence[Sequence[Offer[K]]], fixed: Mapping[K, Order], sizes: Mapping[K, int]
) -> tuple[dict[K, Order], list[Offer[K]]]:
    """A layout for each array and an offer for each kernel, at the least total cost.

    Wherever the two differ, that costs a conversion of the array's bytes.
    """
    wanted: dict[K, dict[Order, None]] = {}
    for key, order in (pair for offers in kernels for offer in offers for pair in offer.orders.items()):
        wanted.setdefault(key, {})[fixed.get(key, order)] = None
    keys, options = list(wanted), [list(orders) for orders in wanted.values()]
    numbers = {key: n for n, key in enumerate(keys)}

    def prices(offer: Offer[K]) -> dict[int, list[float]]:
        """What each layout of each array adds to an offer."""
        return {
            numbers[key]: [(other != order) * (sizes[key] / _BYTES_PER_CYCLE + 1) for other in options[numbers[key]]]
            for key, order in offer.orders.items()
        }

    costs = [[(offer.cycles, prices(offer)) for offer in offers] for offers in kernels]
    counts = list(map(len, options))
    picks = by_elimination(costs, counts) or by_integer_programming(costs, counts)
    totals = [[base + sum(own[picks[n]] for n, own in extra.items()) for base, extra in offers] for offers in costs]
    taken = [offers[int(np.argmin(own))] for offers, own in zip(kernels, totals, strict=True)]
    return {key: options[n][picks[n]] for key, n in numbers.items()}, taken


Costs = Sequence[Sequence[tuple[float, Mapping[int, Sequence[float]]]]]


def by_elimination(costs: Costs, counts: Sequence[int]) -> list[int] | None:
    """Dynamic programming, on the array with the smallest table first. None if the graph is too entangled for it."""

    def spread(table: Table, scope: Sequence[int]) -> Any:
        return np.reshape(table[1], [counts[n] if n in table[0] else 1 for n in scope])

    tables: dict[int, list[Table]] = {n: [] for n in range(len(counts))}
    for offers in costs:
        scope = tuple(sorted(n for n in offers[0][1] if counts[n] > 1))
        if math.prod(counts[n] for n in scope) > _MAX_TABLE:
            return None
        sums = [base + sum(spread(((n,), own), scope) for n, own in extra.items()) for base, extra in offers]
        table = scope, np.min(sums, axis=0)
        for n in scope:
            tables[n].append(table)

    def scope_of(n: int) -> tuple[int, ...]:
        return tuple(sorted({n}.union(*(scope for scope, _ in tables[n]))))

    decided, sizes = [], {n: math.prod(counts[m] for m in scope_of(n)) for n in tables if counts[n] > 1}
    while sizes:
        if sizes.pop(n := min(sizes, key=sizes.__getitem__)) > _MAX_TABLE:
            return None
        scope, own = scope_of(n), tables[n]
        total = sum((spread(table, scope) for table in own), np.zeros([counts[m] for m in scope]))
        rest = tuple(m for m in scope if m != n)
        decided.append((n, rest, total.argmin(scope.index(n))))
        merged = rest, total.min(scope.index(n))
        for m in rest:
            tables[m] = [*(table for table in tables[m] if n not in table[0]), merged]
            sizes[m] = math.prod(counts[other] for other in scope_of(m))
    picks = [0] * len(counts)
    for n, rest, best in reversed(decided):
        picks[n] = int(best[tuple(picks[m] for m in rest)])
    return picks


def by_integer_programming(costs: Costs, counts: Sequence[int]) -> list[int]:
    """There is a variable for each layout, for each offer, and for each conversion that an offer may need."""
    if not counts:
        return []
    from scipy import optimize, sparse  # noqa: PLC0415 (slow to load, and seldom needed)

    starts = np.cumsum([0, *counts])
    prices = [0.0] * int(starts[-1])
    rows = [(dict.fromkeys(range(start, stop), 1), 1.0, 1.0) for start, stop in pairwise(starts)]
    for offers in costs:
        rows.append((own := {}, 1, 1))
        for base, extra in offers:
            own[taken := len(prices)] = 1
            prices.append(base)
            for n, row in extra.items():
                fitting = {starts[n] + pick: 1 for pick, price in enumerate(row) if not price}
                rows.append(({**fitting, len(prices): 1, taken: -1}, 0, math.inf))
                prices.append(max(row))
    matrix = sparse.dok_array((len(rows), len(prices)))
    for number, (entries, _, _) in enumerate(rows):
        for column, factor in entries.items():
            matrix[number, column] = factor
    limits = optimize.LinearConstraint(matrix, [row[1] for row in rows], [row[2] for row in rows])
    found = optimize.milp(prices, constraints=limits, integrality=np.ones(len(prices)), bounds=optimize.Bounds(0, 1))
    return [int(found.x[start:stop].argmax()) for start, stop in pairwise(starts)]


def lay_out_temporaries(planner: Planner) -> None:
    """The same choice for the arrays between a function's nests. These convert as they pack, or read with strides."""
    program, nests = planner.program, [node for node in planner.program.body if isinstance(node, Loop)]
    sizes = {name: math.prod(map(planner.number, b.shape)) * b.dtype.itemsize for name, b in program.buffers.items()}
    free = [b.name for b in program.temporaries if len(b.shape) > 1 and not b.layout and sizes[b.name] >= _MIN_BYTES]
    free = [name for name in free if sum(name in touched_by(node) for node in nests) > 1]
    users = sites(program, Block, enters=lambda node: not touched_by(node).isdisjoint(free))
    if not any(map(block_contraction, users)):
        return
    kernels = [
        offers_of(replace(program, body=(node,)), planner.target, planner.frozen, touched_by(node).intersection(free))
        for node in nests
    ]
    for name, order in choose_layouts(kernels, {}, sizes)[0].items():
        if order != tuple(sorted(order)) and planner.agrees(name, "transposed", True, structural=True):
            with planner.attempt():
                planner.schedule.transpose(name, order)
                planner.note(f"The axes of {name} are stored in the order {order}, which suits its users best.")
