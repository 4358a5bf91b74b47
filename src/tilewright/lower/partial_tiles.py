"""Gives the loops that fill or drain a register tile two versions: a fast one for full tiles, and a small one.

A tile stays in registers only if each of its vectors has code of its own. With a guard on each, that code would be most
of a kernel's C, and most of its compile time. So the guards are tested once, and a partial tile goes through a copy in
memory, with a loop that is not unrolled.

    for r in unrolled(8):                   if j + 24 <= n:
        for c in vectorized(24):                for r in unrolled(8):
            if j + c < n:                           for c in vectorized(24):
                Y[i + r, j + c] = T[r, c]               Y[i + r, j + c] = T[r, c]
                                            else:
                                                T_partial[:, :] = T
                                                for r in range(8):
                                                    for c in vectorized(24):
                                                        if j + c < n:
                                                            Y[i + r, j + c] = T_partial[r, c]
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify, size_ranges
from tilewright.ir.buffer import LOCAL, REGISTER
from tilewright.ir.conditions import project_out
from tilewright.ir.expr import FALSE, TRUE, Constraint, Load, conjunction, conjuncts, negation
from tilewright.ir.names import Names
from tilewright.ir.nests import axes_of, has_data_bounds
from tilewright.ir.node import N, contains, find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, If, Loop, Stmt, Store, map_bodies, read_by, variables_of, written_by
from tilewright.ir.substitute import replace_accesses
from tilewright.lower.vectorize.nodes import LikelyIf
from tilewright.lower.vectorize.obstacles import loop_obstacle
from tilewright.lower.vectorize.steady import steady_part, with_linear_guards
from tilewright.targets.base import Target

_MIN_VECTORS = 6
"""A tile of fewer vectors keeps a guard on each."""


def separate_partial_tiles(program: Program, target: Target) -> Program:
    """Separates partial register tiles from full ones, in a flat program whose loops are not yet unrolled."""
    if not target.has_vector_arithmetic:
        return program
    return _visit(program, size_ranges(program), target, Names(program))


def _visit(node: N, ranges: Ranges, target: Target, names: Names) -> N:
    def statement(child: Stmt) -> Stmt:
        if (
            isinstance(child, Loop)
            and child.kind == "unrolled"
            and (versions := _versions(child, ranges, target, names))
        ):
            return versions
        return _visit(child, ranges, target, names) if contains(Loop, child) else child

    if isinstance(node, Loop) and not has_data_bounds(node):
        ranges = {**ranges, **ranges_of(node.axes)}
    return map_bodies(node, lambda body: tuple(map(statement, body)))


def _versions(root: Loop, ranges: Ranges, target: Target, names: Names) -> Stmt | None:
    found = _nest(root)
    if not found or not (tile := _tile_element(root, found)):
        return None
    if tile.buffer.name in read_by(root) & written_by(root):
        return None  # Going through memory in each step of a reduction would spill the tile on the fast path too.
    *rows, vector = found
    counts = [axis.extent.constant or 0 for axis in axes_of(found)]
    if math.prod(counts) < _MIN_VECTORS * target.lanes(tile.dtype) or loop_obstacle(vector, target):
        return None
    over = ranges_of(axes_of(rows))
    inside = {**ranges, **over}
    steady = steady_part(with_linear_guards(vector), inside)
    row_is_full = steady.covers(vector.axes[0].start, vector.axes[0].stop, inside)
    if not all(isinstance(part, Constraint) for part in conjuncts(row_is_full)):
        return None
    parts = (negation(project_out(negation(part), over, ranges)) for part in conjuncts(row_is_full))
    is_full = simplify(conjunction(parts), ranges)
    if is_full in (TRUE, FALSE):
        return None
    full = _rebuilt(root, vector, replace(vector, body=steady.body))
    return LikelyIf(is_full, (full,), (_through_memory(root, found, tile, names),))


def _nest(root: Loop) -> list[Loop]:
    """Lists the unrolled loops from the root down to a vector loop, and that one. Guards may stand between them."""
    loops: list[Loop] = []
    node: Stmt = root
    while True:
        if isinstance(node, Loop) and node.kind == "vector":
            return [*loops, node]
        if isinstance(node, Loop) and node.kind == "unrolled" and len(node.body) == 1 and not node.temporaries:
            loops.append(node)
            node = node.body[0]
        elif isinstance(node, If) and len(node.then) == 1 and not node.otherwise:
            node = node.then[0]
        else:
            return []


def _tile_element(root: Loop, loops: Sequence[Loop]) -> Load | None:
    """Returns the only access of a nest to a register tile, if its loops alone decide the element."""
    elements = {*find(Load, root), *(store.target for store in find(Store, root))}
    tiles = [element for element in elements if element.buffer.memory == REGISTER and element.indices]
    axes = axes_of(loops)
    if len(tiles) != 1 or read_by(*tiles[0].indices) or variables_of([*axes, *tiles[0].buffer.shape]):
        return None
    ranges = ranges_of(axes)
    limits = zip(tiles[0].indices, tiles[0].buffer.shape, strict=True)
    is_inside = all(interval(value, ranges)[0] >= 0 and interval(value, ranges)[1] < n.offset for value, n in limits)
    return tiles[0] if is_inside and tiles[0].variables == ranges.keys() else None


def _rebuilt(node: Stmt, old: Loop, new: Loop) -> Stmt:
    """Returns a nest with another vector loop."""
    return new if node is old else map_bodies(node, lambda body: tuple(_rebuilt(child, old, new) for child in body))


def _rolled(node: Stmt) -> Stmt:
    if isinstance(node, Loop) and node.kind == "vector":
        return node
    node = map_bodies(node, lambda body: tuple(map(_rolled, body)))
    return replace(node, kind="serial") if isinstance(node, Loop) else node


def _through_memory(root: Loop, loops: Sequence[Loop], tile: Load, names: Names) -> Stmt:
    name = tile.buffer.name
    buffer = replace(tile.buffer, name=names.value(f"{name}_partial"), memory=LOCAL)
    copy = Load(buffer, tile.indices)

    def copied(target: Load, source: Load) -> Stmt:
        node: Stmt = Store(target.buffer, target.indices, source)
        for loop in reversed(loops):
            node = Loop(loop.axes, (node,), loop.kind)
        return node

    body: list[Stmt] = []
    if name in read_by(root) or contains(If, root):
        body.append(copied(copy, tile))
    body.append(replace_accesses(_rolled(root), name, lambda indices: Load(buffer, indices)))
    if name in written_by(root):
        body.append(copied(tile, copy))
    return Block(names.block("partial"), (), tuple(body), temporaries=(buffer,))
