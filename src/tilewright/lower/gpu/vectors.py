"""Vector loops of a thread: aligned runs move in one access of up to 16 bytes, and the rest is unrolled."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.proofs import holds
from tilewright.ir.bounds import Ranges, ranges_of, simplify, size_ranges
from tilewright.ir.buffer import REGISTER, Buffer
from tilewright.ir.expr import TRUE, Junction, Load, Select, can_fail, conjunction, conjuncts, is_affine, negation
from tilewright.ir.index import ONE, ZERO, Index, has_data, index
from tilewright.ir.nests import has_data_bounds, loosened
from tilewright.ir.node import Node, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, If, Loop, Stmt, Store, map_bodies, read_by
from tilewright.ir.substitute import Names, exchange, substitute
from tilewright.lower.flatten import when
from tilewright.lower.gpu.nodes import Move
from tilewright.lower.storage import offset_of
from tilewright.lower.unroll import simplified

WIDEST_BYTES = 16
_LONGEST = 16


def is_run(offset: Index, name: str, length: int, ranges: Ranges) -> bool:
    """Whether a position grows by one with a variable that counts from 0, starting from a multiple of `length`."""
    offset = simplify(offset, ranges)
    return not has_data(offset) and offset.coefficient(name) == 1 and (offset - index(name)) % length == ZERO


def with_vectors(program: Program) -> Program:
    """For a lowered program."""
    names = Names(program)

    def visit(body: Body, ranges: Ranges) -> Body:
        return splice(body, lambda node: statement(node, ranges))

    def statement(node: Stmt, ranges: Ranges) -> Stmt | Body:
        known = ranges_of(node.axes) if isinstance(node, Loop) and not has_data_bounds(node) else {}
        inner = {**ranges, **known}
        node = map_bodies(node, lambda body: visit(body, inner))
        if (
            not isinstance(node, Loop)
            or node.kind != "vector"
            or not 0 < (node.axes[0].extent.constant or 0) <= _LONGEST
        ):
            return node
        return _expanded(node, ranges, inner, names)

    return replace(program, body=visit(program.body, size_ranges(program)))


def _unrolled(loop: Loop, body: Body, ranges: Ranges) -> Body:
    return simplified((replace(loop, kind="unrolled", body=body),), ranges)


def _expanded(loop: Loop, outer: Ranges, ranges: Ranges, names: Names) -> Body:
    match loop.body:
        case [If(guard, [Store() as store], [])] if not read_by(guard):
            pass
        case [Store() as store]:
            guard = TRUE
        case _:
            return _unrolled(loop, loop.body, outer)
    conditions, plain = [guard], store
    while isinstance(plain.value, Select) and is_affine(plain.value.condition):
        conditions.append(plain.value.condition)
        plain = replace(plain, value=plain.value.then)
    if (
        can_fail(store)
        or loop.temporaries
        or loop.axes[0].start != ZERO
        or not (fast := _moved(loop, plain, outer, ranges, names))
    ):
        return _unrolled(loop, loop.body, outer)
    lanes = ranges_of(loop.axes)
    parts = conjuncts(*conditions)
    full = conjunction(negation(loosened(negation(condition), lanes, outer)) for condition in parts)
    if plain is store and holds(full, ranges, parts):
        return when(simplify(full, outer), fast)
    return when(simplify(full, outer), fast, _unrolled(loop, loop.body, outer))


def _moved(loop: Loop, store: Store, outer: Ranges, ranges: Ranges, names: Names) -> Body:
    """Nothing, if no access is a run."""
    count, lane = loop.axes[0].stop.offset, index(loop.name)
    registers: list[Buffer] = []

    def staged(element: Load, is_target: bool) -> tuple[Load, list[Move]]:
        length = math.gcd(count, WIDEST_BYTES // element.dtype.itemsize)
        while length > 1 and not is_run(offset_of(element), loop.name, length, ranges):
            length //= 2
        if element.buffer.memory == REGISTER or length < 2 or length * element.dtype.itemsize < 4:
            return element, []
        name = names.value(f"{element.buffer.name}_run")
        registers.append(Buffer(name, element.dtype, (index(count),), REGISTER, strides=(ONE,)))
        own, moves = Load(registers[-1], (lane,)), []
        for first in range(0, count, length):
            here, there = (simplify(substitute(side, {loop.name: index(first)}), outer) for side in (own, element))
            moves.append(Move(*((there, here) if is_target else (here, there)), length * element.dtype.itemsize))
        return own, moves

    before, value = [], store.value
    for load in dict.fromkeys(_always_read(store.value)):
        own, moves = staged(load, False)
        before += moves
        value = exchange(value, load, own)
    target, after = staged(store.target, True)
    if not registers:
        return ()
    lanes = _unrolled(loop, (Store(target.buffer, target.indices, value),), outer)
    return (Block(f"{loop.name}'", (), (*before, *lanes, *after), temporaries=tuple(registers)),)


def _always_read(value: Node) -> Iterator[Load]:
    if isinstance(value, Load):
        yield value
    elif not isinstance(value, Index):
        for part in list(value.children())[: 1 if isinstance(value, Select | Junction) else None]:
            yield from _always_read(part)
