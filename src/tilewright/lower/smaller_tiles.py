"""Runs a partial register tile on a smaller instruction, which leaves out the results that are never read.

Only the loops around the instruction get further versions. The tile is filled and drained by the same code.

    for k in range(384):                    if 8 * i + 4 >= m:
        outer_8x3(T, X, W)                      for k in range(384):
    for r in unrolled(8):                           outer_4x3(T, X, W)
        if 8 * i + r < m:                   else:
            Y[8 * i + r, :] = T[r, :]           for k in range(384):
                                                    outer_8x3(T, X, W)
                                            ...
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from tilewright.ir.bounds import Ranges, ranges_of, simplify, size_ranges
from tilewright.ir.buffer import REGISTER, Buffer
from tilewright.ir.expr import FALSE, Constraint, Load, conjuncts, less
from tilewright.ir.index import ZERO, Expr, Index, evaluate, has_data, index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import N, Node, contains, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, If, Loop, Stmt, Store, map_bodies, read_by, touched_by
from tilewright.ir.substitute import substitute
from tilewright.lower.flatten import IntrinsicCall, when
from tilewright.targets.intrinsics.catalog import smaller_tile

_MAX_VERSIONS = 4
"""How many sizes a tile has along an axis of open length. It has half as many heights if its width is open too."""
_LEAST_SAVING = 1 / 64
"""The share of an axis, at its hinted length, that a version has to skip."""


def use_smaller_tiles(program: Program) -> Program:
    """Adds the versions to a flat program whose loops are not yet unrolled."""
    return _visit(program, size_ranges(program), program.hints)


def _visit(node: N, ranges: Ranges, hints: Mapping[str, int]) -> N:
    if not contains(IntrinsicCall, node):
        return node
    if isinstance(node, Loop) and not has_data_bounds(node):
        ranges = {**ranges, **ranges_of(node.axes)}
        for tile in (buffer for buffer in node.temporaries if buffer.memory == REGISTER and len(buffer.shape) == 2):
            node = map_bodies(node, partial(_with_versions, tile=tile, ranges=ranges, hints=hints))
    return map_bodies(node, lambda body: tuple(_visit(child, ranges, hints) for child in body))


def _with_versions(body: Body, tile: Buffer, ranges: Ranges, hints: Mapping[str, int]) -> Body:
    """Rewrites the statements that hold a tile, if one nest calls an instruction on it and one store reads it."""
    users = [node for node in body if tile.name in touched_by(node)]
    if len(users) == 1 and isinstance(users[0], If):
        inside = partial(_with_versions, tile=tile, ranges=ranges, hints=hints)
        return tuple(map_bodies(node, inside) if node is users[0] else node for node in body)
    calling = [node for node in body if contains(IntrinsicCall, node)]
    drains = [found for node in body for found in _guarded_reads(node, tile, ())]
    if len(calling) != 1 or len(drains) != 1 or len(calls := find(IntrinsicCall, *calling)) != 1:
        return body
    if contains(Store, calling[0]) or any(loop.kind != "serial" for loop in find(Loop, *calling)):
        return body
    (call,), ((element, guards),) = calls, drains
    own = [(at, each) for (_, at), each in zip(call.intrinsic.placeholders, call.elements, strict=True)]
    if any(each.buffer == tile and each.indices != tuple(map(index, at or ())) for at, each in own):
        return body
    lasts = [_last_read(position, guards, ranges) for position in element.indices]
    is_open = [last is not None and not last.variables.isdisjoint(hints) for last in lasts]

    def versions(intrinsic: Intrinsic, axis: int) -> Body:
        if axis == len(lasts):
            return (rewrite(calling[0], lambda node: _called(call, intrinsic) if node is call else node),)
        found = versions(intrinsic, axis + 1)
        if (last := lasts[axis]) is not None:
            unit = intrinsic.operands[-1].lanes if axis else 1
            most = _MAX_VERSIONS // 2 if all(is_open) and not axis else _MAX_VERSIONS
            for size in _sizes(last, tile.shape[axis].offset, unit, most, ranges, hints):
                if smaller := smaller_tile(intrinsic, axis, size):
                    found = when(simplify(less(last, size), ranges), versions(smaller, axis + 1), found)
        return found

    return tuple(new for node in body for new in (versions(call.intrinsic, 0) if node is calling[0] else (node,)))


def _guarded_reads(node: Node, tile: Buffer, guards: tuple[Expr, ...]) -> Iterator[tuple[Load, tuple[Expr, ...]]]:
    """Yields the elements of a tile that are read outside instructions, each with conditions that hold there."""
    if isinstance(node, IntrinsicCall) or tile.name not in read_by(node):
        return
    if isinstance(node, If) and not node.otherwise and tile.name not in read_by(node.condition):
        for child in node.then:
            yield from _guarded_reads(child, tile, (*guards, *conjuncts(node.condition)))
    elif isinstance(node, Stmt) and not isinstance(node, Store):
        for part in node.children():
            yield from _guarded_reads(part, tile, guards)
    else:
        yield from ((load, guards) for load in dict.fromkeys(find(Load, node)) if load.buffer == tile)


def _last_read(position: Index, guards: tuple[Expr, ...], ranges: Ranges) -> Index | None:
    """Returns an upper bound on a loop's variable that some guard gives, in terms of the loops around the tile."""
    for guard in guards:
        if isinstance(guard, Constraint) and position.name and guard.index.coefficient(position.name) == -1:
            last = guard.index + position
            if last.variables <= ranges.keys() and not has_data(last):
                return last
    return None


def _sizes(last: Index, full: int, unit: int, most: int, ranges: Ranges, hints: Mapping[str, int]) -> list[int]:
    """Lists the extents below the `full` one that repay a version, the largest first. They are multiples of `unit`."""
    length = evaluate(substitute(last, dict.fromkeys(last.variables - hints.keys(), ZERO)), hints) + 1
    if last.variables.isdisjoint(hints):
        sizes = [n for n in range(unit, full, unit) if simplify(less(last, n), ranges) != FALSE][:1]
    else:
        step = max(-(-full // (most * unit)) * unit, 2)
        sizes = list(range(step, full, step))
    return sizes[::-1] if sizes and full - sizes[0] >= _LEAST_SAVING * length else []


def _called(call: IntrinsicCall, intrinsic: Intrinsic) -> IntrinsicCall:
    elements = dict(zip(call.intrinsic.placeholders, call.elements, strict=True))
    return replace(call, intrinsic=intrinsic, elements=tuple(elements[each] for each in intrinsic.placeholders))
