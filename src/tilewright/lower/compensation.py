"""Keeps long floating-point sums accurate, in whatever order the schedule has put their terms.

A total that has grown far above its terms loses their low bits. So every few hundred terms it moves into a second
variable, and what that addition rounds off stays behind, as in Kahan's summation. The error is then that of one short
run, however long the sum. The statements that add the terms stay as they are.

    for k in range(n):                  carried = -0.0
        total += X[k]                   for k in range(n):
                                            if k > 0 and k % 251 == 0:
                                                moved = carried + total
                                                total -= moved - carried
                                                carried = moved
                                            total += X[k]
                                        total += carried
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewright.analysis.proofs import holds
from tilewright.ir.accesses import Context, contexts
from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify, size_ranges, symbolic_bound
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import at_least, conjunction, conjuncts, equal, less, negation
from tilewright.ir.index import (
    ONE,
    ZERO,
    Expr,
    Index,
    ceil_div,
    data_index,
    evaluate,
    greatest,
    has_data,
    index,
    least,
    product,
)
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import splice, union
from tilewright.ir.program import Program
from tilewright.ir.reductions import LONG_TILE_SUM, is_free_sum
from tilewright.ir.stmt import (
    Axis,
    Block,
    Body,
    If,
    Leave,
    Loop,
    LoopKind,
    Stmt,
    Store,
    While,
    jump_targets,
    map_bodies,
    measured_by,
    read_by,
    statements,
    temporaries_of,
    variables_of,
)
from tilewright.ir.substitute import substitute
from tilewright.lower.carries import Carry, Sum, assign, new_scalar
from tilewright.lower.flatten import when
from tilewright.lower.sums import watched_iterations
from tilewright.lower.vectorize.loops import CHAINS
from tilewright.lower.vectorize.obstacles import loop_obstacle
from tilewright.targets.base import Target

_LONG_SUM = 512
"""A sum of at most this many terms is left alone."""

_RUN = 251
_TILE_RUN = 2039
"""The terms between two moves. Being prime, they do not fall in step with a condition such as `k % 2`."""

_MANY = index(2 * LONG_TILE_SUM)
"""Counts of terms stop here. It also stands for a number of iterations that depends on data."""

_FEW = 4
"""A loop over the tiles on a diagonal has work in at most this many iterations, whatever the sizes."""

_LANE_RUN = 256
"""The terms that each lane of a vector loop adds between two moves."""


def compensate_sums(program: Program, target: Target) -> Program:
    """Compensates the long sums of a flat program over physical storage."""
    body, _ = _Compensation(program, target).body(program.body, size_ranges(program), None)
    return replace(program, body=body)


class _Compensation:
    """Finds the long sums of one program from the innermost loops outwards, and compensates them."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program = program
        self.target = target
        self.names = Names(program)
        self.sizes = size_ranges(program)

    def body(self, body: Body, ranges: Ranges, vector: Loop | None) -> tuple[Body, list[Sum]]:
        """Compensates the long sums of some statements, and also returns those that may go on around them.

        `vector` is the vector loop that they are in.
        """
        sums: dict[Stmt, Sum] = {}
        measured = union([measured_by(node) for node in body])

        def visit(node: Stmt) -> Stmt:
            node, found = self.statement(node, ranges, vector)
            for each in _whatever(found, measured) if measured else found:
                known = sums.get(each.nest)
                sums[each.nest] = replace(each, terms=each.terms + known.terms) if known else each
            return node

        return splice(body, visit), list(sums.values())

    def statement(self, node: Stmt, ranges: Ranges, vector: Loop | None) -> tuple[Stmt, list[Sum]]:
        match node:
            case Store() if is_free_sum(node, self.program.strict):
                return node, [Sum(node.target, ONE, assign(node.target, node.target))]
            case If(condition):
                then, first = self.body(node.then, ranges, vector)
                otherwise, second = self.body(node.otherwise, ranges, vector)
                sums = [*_under(condition, first), *_under(negation(condition), second)]
                return replace(node, then=then, otherwise=otherwise), sums
            case Block():
                body, sums = self.body(node.body, ranges, vector)
                sums = [each for each in sums if each.target.buffer not in node.temporaries]
                if any(map(jump_targets, node.body)):
                    sums = [replace(each, is_exact=False) for each in sums]
                return replace(node, body=body), sums
            case While():
                body, sums = self.body(node.body, ranges, vector)
                sums = [replace(each, is_exact=False) for each in sums]
                return self.compensated(node, replace(node, body=body), sums, _MANY, vector)
            case Loop():
                return self.loop(node, ranges, vector)
        return node, []

    def loop(self, loop: Loop, ranges: Ranges, vector: Loop | None) -> tuple[Stmt, list[Sum]]:
        inside = ranges if has_data_bounds(loop) else {**ranges, **ranges_of(loop.axes)}
        has_lanes = loop.kind == "vector" and self.target.has_vector_arithmetic and not loop_obstacle(loop, self.target)
        run = _vector_run(self.target) if has_lanes else None
        body, sums = self.body(loop.body, inside, loop if run else vector)
        node: Stmt = (rebuilt := replace(loop, body=body))
        sums = [each for each in sums if each.target.buffer not in loop.temporaries and not loop.thread]
        reducing = [each for each in sums if each.target.variables.isdisjoint(loop.names)]
        sums = [each for each in sums if not each.target.variables.isdisjoint(loop.names)]
        if reducing:
            box = self.box(Axis(loop.name, ZERO, loop.axes[0].extent), ranges)
            extent = box.stop if box else _MANY
            own = simplify(loop.axes[0], ranges)
            if least(own.stop, own.start + 1) == own.stop:
                extent = ONE
            elif extent.terms and not _is_innermost(loop) and self.adds_only_at_end(loop, reducing, ranges):
                extent = index(_FEW)
            if not run:
                node, reducing = self.compensated(loop, rebuilt, reducing, extent, vector)
                if node is not rebuilt and _is_innermost(loop) and loop.axes[0].extent.terms:
                    # Short rows, as in a sparse matrix, should not pay for counting their terms.
                    node = If(at_least(_RUN, loop.axes[0].extent), (rebuilt,), (node,))
            elif not box or interval(extent, self.sizes)[1] > run:
                count = ceil_div(extent, run) if box else _MANY
                node = self.in_chunks(rebuilt, run, _once(reducing), count, inside)
                reducing = [replace(each, terms=count) for each in reducing]
            else:
                reducing = _once(reducing)
        sums += reducing
        for axis in reversed(loop.axes):
            sums = self.around(sums, axis, loop.kind, inside)
        return node, sums

    def adds_only_at_end(self, loop: Loop, sums: Sequence[Sum], ranges: Ranges) -> bool:
        """Tells whether only the last few iterations of a loop add to some sums."""
        axis = loop.axes[0]
        is_late = at_least(index(axis.name), axis.stop - _FEW)
        totals = {each.target for each in sums}
        found = contexts(loop.body, Context(sizes=tuple(self.sizes)).counting(loop.axes))
        adding = (context for node, context in found if isinstance(node, Store) and node.target in totals)
        return all(holds(is_late, {**ranges, **context.ranges}, context.conditions) for context in adding)

    def box(self, axis: Axis, ranges: Ranges) -> Axis | None:
        """Returns an axis that holds this one in every iteration of the loops around it."""
        if has_data(axis.start) or has_data(axis.stop):
            return None
        low, high = interval(axis.start, ranges)[0], interval(axis.stop, ranges)[1]
        if high - low <= _LONG_SUM:  # The loop is inside a tile, and symbolic bounds would be long and no tighter.
            return Axis(axis.name, index(int(low)), index(int(high)))
        loops = {name: ranges[name] for name in ranges if name not in self.sizes}
        start = symbolic_bound(axis.start, loops, self.sizes, False)
        stop = symbolic_bound(axis.stop, loops, self.sizes, True)
        if start is None or stop is None:
            return None
        box = simplify(Axis(axis.name, start, stop), self.sizes)
        return box if box.variables <= self.sizes.keys() else None

    def in_chunks(self, loop: Loop, run: int, sums: Sequence[Sum], count: Index, ranges: Ranges) -> Stmt:
        """Cuts a vector loop into at most `count` short ones, each of which adds its lanes to the totals."""
        (axis,) = loop.axes
        chunk = self.names.value(f"{loop.name}_chunk")
        start = axis.start + index(chunk) * run
        inner = Axis(axis.name, start, least(start + run, axis.stop))
        chunks = Loop((Axis(chunk, ZERO, ceil_div(axis.extent, run)),), (replace(loop, axes=(inner,)),))
        return self.compensated(loop, chunks, self.around(sums, inner, loop.kind, ranges), count, None)[0]

    def around(self, sums: Sequence[Sum], axis: Axis, kind: LoopKind, ranges: Ranges) -> list[Sum]:
        """Returns the sums as seen from outside a loop, without those whose elements can no longer be listed."""
        return [outside for each in sums if (outside := self.outside(each, axis, kind, ranges))]

    def outside(self, found: Sum, axis: Axis, kind: LoopKind, ranges: Ranges) -> Sum | None:
        if axis.name not in found.target.variables:
            if has_data(axis.start) or has_data(axis.stop):
                return None if axis.name in found.nest.variables else replace(found, is_exact=False)
            nest = when(less(axis.start, axis.stop), (substitute(found.nest, {axis.name: axis.start}),))
            return replace(found, nest=nest[0]) if nest else None
        if not (box := self.box(axis, ranges)):
            return None
        is_vector = kind == "vector" and any(value.coefficient(axis.name) for value in found.target.indices)
        if not is_vector and not found.is_tile:
            kind = "serial"
        return replace(found, nest=Loop((axis,), (found.nest,), kind), box=((box, kind), *found.box))

    def compensated(
        self, original: Loop | While, loop: Loop | While, sums: Sequence[Sum], extent: Index, vector: Loop | None
    ) -> tuple[Stmt, list[Sum]]:
        """Adds the moves to `loop`. Its at most `extent` iterations add to the same elements as `original`."""
        long = [each for each in sums if self.is_long(each, extent) and self.has_room(each, original, vector)]
        watched = {each: watched_iterations(original, each.target, self.program.hints) for each in long}
        allowed = {"first", "last"} if isinstance(original, Loop) and original.kind != "vector" else set()
        carries = {each: Carry(each, self.names) for each in long if watched[each] <= allowed}
        sums = [replace(each, terms=least(each.terms * extent, _MANY)) for each in sums]
        if not carries:
            return loop, sums
        before = [carry.clear() for carry in carries.values()]
        after = [node for carry in carries.values() for node in carry.finish()]
        temporaries = [buffer for carry in carries.values() for buffer in carry.temporaries]
        first = list[Stmt]()
        if isinstance(loop, While):
            count = new_scalar(self.names, "iteration", INT64)
            temporaries.append(count.buffer)
            before.append(assign(count, index(-1)))
            first.append(assign(count, data_index(count) + 1))
            position = data_index(count)
        else:
            start = loop.axes[0].start
            position = greatest(index(loop.name), 0) if has_data(start) else index(loop.name) - start
        for each, carry in carries.items():
            run = _TILE_RUN if each.is_tile else _RUN
            terms = simplify(least(each.terms, run), self.sizes)
            first += when(conjunction([less(position * terms % run, terms), less(0, position)]), carry.move())
            if isinstance(loop, Loop) and "last" in watched[each]:
                first += when(equal(position, loop.axes[0].extent - 1), (*carry.finish(), carry.clear()))
        loop = _before_leaving(replace(loop, body=(*first, *loop.body)), tuple(after))
        return Block(self.names.block("sum"), (), (*before, loop, *after), temporaries=tuple(temporaries)), sums

    def is_long(self, found: Sum, extent: Index) -> bool:
        most = interval(found.terms * extent, self.sizes)[1]
        return extent != ONE and most > (LONG_TILE_SUM if found.is_tile else _LONG_SUM)

    def has_room(self, found: Sum, loop: Loop | While, vector: Loop | None) -> bool:
        """Tells whether a second variable for the totals can be had, and is cheap."""
        target, hints = found.target, self.program.hints
        if isinstance(loop, Loop) and loop.kind == "parallel":
            return False
        if vector and found.box:
            return False  # lanes have no arrays of their own
        if vector and vector.name not in target.variables and target.buffer not in temporaries_of(vector):
            return False  # the lanes hold the total
        cells = product(axis.extent for axis, _ in found.box)
        # Many more cells than elements mean that the loops visit each element many times.
        return evaluate(cells, hints) <= 4 * evaluate(product(target.buffer.shape), hints) + _LONG_SUM


def _vector_run(target: Target) -> int:
    """Returns how many iterations of a vector loop may add up in its lanes at a time."""
    return CHAINS * target.lanes("float32") * _LANE_RUN


def _is_innermost(loop: Loop) -> bool:
    return not any(isinstance(node, Loop | While) for node in statements(*loop.body))


def _once(sums: Iterable[Sum]) -> list[Sum]:
    return [replace(each, terms=ONE) for each in sums]


def _whatever(sums: Iterable[Sum], sizes: frozenset[str]) -> list[Sum]:
    """Returns the sums as seen from where some sizes are still to be measured, if their elements are known there."""
    found = []
    for each in sums:
        if not variables_of((each.target, *each.target.buffer.shape, *(axis for axis, _ in each.box))) & sizes:
            if each.nest.variables & sizes:
                if each.box:
                    continue
                each = replace(each, nest=assign(each.target, each.target), is_exact=False)
            found.append(replace(each, terms=_MANY) if each.terms.variables & sizes else each)
    return found


def _under(condition: Expr, sums: Iterable[Sum]) -> list[Sum]:
    """Conditions on data are left out: the dependences hold whichever way they go, and a move changes no total."""
    known = conjunction(part for part in conjuncts(condition) if not read_by(part))
    is_exact = not read_by(condition)
    return [
        replace(each, nest=nest, is_exact=each.is_exact and is_exact)
        for each in sums
        for nest in when(known, (each.nest,))
    ]


def _before_leaving(loop: Loop | While, last: Body) -> Loop | While:
    """Puts `last` in front of each jump out of a loop."""
    inside = {node.name for node in statements(loop) if isinstance(node, Block)}

    def visit(node: Stmt) -> Stmt | Body:
        if isinstance(node, Leave) and node.block not in inside:
            return (*last, node)
        return map_bodies(node, lambda body: splice(body, visit))

    return replace(loop, body=splice(loop.body, visit))
