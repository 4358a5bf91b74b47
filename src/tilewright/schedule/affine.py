"""Defines `apply_affine`, which replaces a whole nest by any affine schedule of its blocks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tilewright.analysis.dependences import pairs, violation
from tilewright.analysis.messages import reversal_text
from tilewright.ir.accesses import Access
from tilewright.ir.bounds import Ranges, ranges_of, simplify, size_ranges, symbolic_bound
from tilewright.ir.conditions import unproven
from tilewright.ir.expr import conjuncts, equal, in_range, is_affine
from tilewright.ir.index import ZERO, Atom, Expr, Index, greatest, index, least
from tilewright.ir.memoization import memoized
from tilewright.ir.names import Names
from tilewright.ir.program import Program
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Body, Loop, Stmt, bounds_of
from tilewright.ir.substitute import substitute
from tilewright.schedule.edits import bind_all_to_loops, blocks_in_scope, hoist_declaration
from tilewright.schedule.handles import movable_loop, parse_indices, refusal
from tilewright.schedule.steps import ScheduleState, primitive


@dataclass(frozen=True)
class _Timed:
    """A block with the time at which each of its instances is to run."""

    block: Block
    axes: tuple[Axis, ...]
    """Its old loops inside the nest."""
    time: tuple[Index, ...]


def apply_affine(
    program: Program, loop: str, times: Mapping[str, Any], last: str | None = None
) -> tuple[Program, tuple[str, ...]]:
    """Rebuilds the nest of a loop, or the nests from it to the loop `last`, so that instances run in a given order.

    `times` gives each block a tuple of affine expressions of its loops, as text or as a lambda. Instances run in
    the lexicographic order of these. A position that is a constant for all blocks orders statements, and any other
    becomes a loop. Ties keep their old order. Returns the new loops.

    Before:
        for i in range(1, 4):
            for j in range(1, 4):
                A[i, j] = A[i - 1, j] + A[i, j - 1]

    After s.apply_affine("i", {"A": "i + j, i"}):
        for t0 in range(2, 7):
            for i_1 in range(1, 4):
                if i_1 < t0 and t0 <= i_1 + 3:
                    A[i_1, t0 - i_1] = A[i_1 - 1, t0 - i_1] + A[i_1, t0 - i_1 - 1]  # A
    """
    action = f"apply an affine schedule to loop {loop}"
    program = _without_temporaries(program, loop, last or loop, action)
    roots = _roots(program, loop, last or loop, action)
    site = roots[0]
    level = len(site.context.blocks)
    # A block without iterators moves with all that it holds.
    blocks = [block for root in roots for block in blocks_in_scope(root) if len(block.context.blocks) == level]
    if not isinstance(times, Mapping) or set(times) != {block.node.name for block in blocks}:
        raise refusal(action, site, f"It needs a time for each of: {', '.join(block.node.name for block in blocks)}.")
    vectors = [_vector(block, times[block.node.name], action) for block in blocks]
    length = max(map(len, vectors))
    timed: dict[str, _Timed] = {}
    for ordinal, (block, vector) in enumerate(zip(blocks, vectors, strict=True)):
        own = tuple(block.axes[len(site.axes) :])
        names = tuple(axis.name for axis in own)
        time = (*vector, *[ZERO] * (length - len(vector)), index(ordinal))
        # The old loops that the time does not determine break its ties.
        extended = (*time, *map(index, names))
        ties = [extended[position] for position in _basis(extended, names) if position >= len(time)]
        node = bind_all_to_loops(block.node, block.axes)
        timed[block.node.name] = _Timed(node, own, (*time, *ties))
    depths = {block.node.name: len(block.context.time) for block in blocks}

    def retime(access: Access) -> Sequence[Index]:
        name = access.context.blocks[level].name
        return *timed[name].time, *access.context.time[depths[name] :]

    candidates = pairs((access for root in roots for access in root.accesses), len(site.context.axes))
    if conflict := violation(candidates, retime, program.strict):
        raise refusal(action, site, reversal_text(conflict))
    builder = _LoopGenerator(site, action)
    nests = builder.body(list(timed.values()), [], site.context.ranges)
    return site.replaced(*nests, count=len(roots)), tuple(builder.loops)


def _roots(program: Program, first: str, last: str, action: str) -> list[Site[Stmt]]:
    start, stop = movable_loop(program, first, action), movable_loop(program, last, action)
    if start.siblings is not stop.siblings or stop.position < start.position:
        raise refusal(action, start, f"Loop {last} does not follow it in the same body.")
    roots = start.through(stop)

    def check(site: Site[Stmt]) -> None:
        if isinstance(site.node, Loop):
            movable_loop(program, site.node.name, action)
            for child in site.children():
                check(child)
        elif not isinstance(site.node, Block):
            raise refusal(action, site, "The nest holds a statement that is in no block.")
        elif site.node.init:
            raise refusal(
                action, site, f'Block {site.node.name} has an init. Try s.decompose_reduction("{site.node.name}").'
            )

    for root in roots:
        check(root)
    return roots


def _without_temporaries(program: Program, first: str, last: str, action: str) -> Program:
    while True:
        roots = _roots(program, first, last, action)
        loops = [site for root in roots for site in root.below(Loop) if site.scope[0].node is root.scope[0].node]
        owner = next((site.node for site in loops if site.node.temporaries), None)
        if owner is None:
            return program
        program = hoist_declaration(program, owner.name, owner.temporaries[0].name, action)


def _vector(block: Site[Block], text: Any, action: str) -> list[Index]:
    names = [axis.name for axis in block.axes]
    formals, values = parse_indices(block.program, text, names)
    if not set(formals) <= set(names) or not all(map(is_affine, values)):
        raise refusal(
            action, block, f"The time of block {block.node.name} must be affine in its loops: {', '.join(names)}."
        )
    return values


@memoized
def _basis(time: tuple[Index, ...], names: tuple[str, ...]) -> Mapping[int, list[int]]:
    """Finds the first positions of a time that are linearly independent in some variables, with their coefficients."""
    basis: dict[int, list[int]] = {}
    echelon: list[tuple[int, list[int]]] = []
    for position, value in enumerate(time):
        factors = [value.coefficient(name) for name in names]
        row = rest = [factor or 0 for factor in factors]
        for column, pivot in echelon:
            if rest[column]:
                rest = [a * pivot[column] - b * rest[column] for a, b in zip(rest, pivot, strict=True)]
        if None not in factors and any(rest):
            basis[position] = row
            echelon.append((next(column for column, entry in enumerate(rest) if entry), rest))
    return basis


def _inverse(matrix: Sequence[list[int]]) -> list[tuple[list[int], int]]:
    """Inverts a matrix by Gauss-Jordan elimination. Each row comes as numerators and their least denominator."""
    size = len(matrix)
    rows = [[*row, *(int(n == column) for column in range(size))] for n, row in enumerate(matrix)]
    for column in range(size):
        chosen = next(n for n in range(column, size) if rows[n][column])
        rows.insert(column, pivot := rows.pop(chosen))
        for n, row in enumerate(rows):
            if n != column and row[column]:
                rows[n] = [a * pivot[column] - b * row[column] for a, b in zip(row, pivot, strict=True)]
    inverse = []
    for n, row in enumerate(rows):
        common = math.gcd(*row) if row[n] > 0 else -math.gcd(*row)
        inverse.append(([entry // common for entry in row[size:]], row[n] // common))
    return inverse


def _inverted(item: _Timed, counters: Sequence[Index]) -> tuple[dict[str, Index], list[Expr]]:
    """Returns the old loop variables in terms of the new, and the conditions for an instance to have this time."""
    item, ties = _with_tile_variables(item)
    names = tuple(axis.name for axis in item.axes)
    basis = _basis(item.time, names)
    sides = [counters[position] - item.time[position] + item.time[position].part(names) for position in basis]
    values: dict[str, Index] = {}
    conditions: list[Expr] = []
    for name, (row, scale) in zip(names, _inverse(list(basis.values())), strict=True):
        total = sum((side * entry for side, entry in zip(sides, row, strict=True)), ZERO)
        values[name] = total // scale
        conditions.append(equal(total % scale, 0))
    for position, value in enumerate(item.time):
        if position not in basis:
            conditions.append(equal(counters[position], substitute(value, values)))
    return values, [*conditions, *(substitute(condition, values) for condition in ties)]


def _with_tile_variables(item: _Timed) -> tuple[_Timed, list[Expr]]:
    """Makes each quotient in a time a variable, if the time then determines it.

    Also gives the old loops' bounds, and the inequalities that tie each new variable to its points.
    """
    bounds = bounds_of(item.axes)
    atoms = dict.fromkeys(atom for value in item.time for atom in value.compounds if atom.form == "//")
    tiles: dict[Atom, Index] = {atom: index(f"tile{n}'") for n, atom in enumerate(atoms)}
    axes = (*item.axes, *(Axis(str(tile.name), ZERO, ZERO) for tile in tiles.values()))
    time = tuple(value.replace_atoms(tiles.get) for value in item.time)
    if len(_basis(time, tuple(axis.name for axis in axes))) < len(axes):
        return item, bounds
    ties = (c for a in atoms for c in in_range(a.indices[0] - tiles[a] * a.indices[1], 0, a.indices[1]))
    return _Timed(item.block, axes, time), [*bounds, *ties]


class _LoopGenerator:
    """The generator of the loops that run some blocks in the order of their times."""

    def __init__(self, site: Site[Stmt], action: str) -> None:
        self.site = site
        self.action = action
        self.names = Names(site.program)
        self.loops: list[str] = []

    def body(self, items: list[_Timed], counters: list[Index], ranges: Ranges) -> Body:
        depth = len(counters)
        if len(items) == 1 and depth == len(items[0].time):
            values, conditions = _inverted(items[0], counters)
            return (replace(substitute(items[0].block, values), predicate=unproven(conjuncts(*conditions), ranges)),)
        if not any(item.time[depth].terms for item in items):
            groups = groupby(sorted(items, key=lambda item: item.time[depth].offset), lambda item: item.time[depth])
            return tuple(node for value, group in groups for node in self.body(list(group), [*counters, value], ranges))
        stems = {item.time[depth].name for item in items}
        name = self.names.value((stems.pop() if len(stems) == 1 else None) or f"t{len(self.loops)}")
        self.loops.append(name)
        axis = Axis(name, self._bound(items, depth, False), self._bound(items, depth, True) + 1)
        inner = self.body(items, [*counters, index(name)], {**ranges, **ranges_of([axis])})
        return (Loop((axis,), inner, origin=self.site.node.origin),)

    def _bound(self, items: Sequence[_Timed], depth: int, upper: bool) -> Index:
        sizes = size_ranges(self.site.program)
        ends = [
            symbolic_bound(item.time[depth], ranges_of((*self.site.axes, *item.axes)), sizes, upper) for item in items
        ]
        if None in ends:
            raise refusal(self.action, self.site, "There is no box around the times.")
        return simplify((greatest if upper else least)(*filter(None, ends)), sizes)


class AffineSteps(ScheduleState):
    """The methods of `Schedule` that apply an affine schedule."""

    apply_affine = primitive(apply_affine)
