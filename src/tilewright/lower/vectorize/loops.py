"""Divides the iterations of each vector loop into vectors: a steady part without masks, and the edges around it."""

from dataclasses import replace
from functools import partial

from tilewright.ir.accesses import Context, contexts
from tilewright.ir.bounds import interval, simplify, size_ranges
from tilewright.ir.buffer import REGISTER
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Load,
    Op,
    at_least,
    conjunction,
    disjunction,
    equal,
    is_affine,
    less,
    negation,
)
from tilewright.ir.index import ONE, ZERO, Expr, Index, ceil_div, data_index, greatest, has_data, index, least
from tilewright.ir.memoization import lazy_property
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import contains, find, node_count, splice
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import (
    Axis,
    Block,
    Body,
    If,
    Leave,
    Loop,
    Stmt,
    Store,
    While,
    jumps_out,
    map_bodies,
    read_by,
    temporaries_of,
    touched_by,
)
from tilewright.ir.substitute import substitute
from tilewright.lower.flatten import is_task, when
from tilewright.lower.storage import element_count
from tilewright.lower.tighten import tightened
from tilewright.lower.unroll import simplified
from tilewright.lower.vectorize.divergence import divergence_of
from tilewright.lower.vectorize.lockstep import in_lockstep
from tilewright.lower.vectorize.neighbours import with_shifted_loads
from tilewright.lower.vectorize.nodes import (
    AnyLane,
    Define,
    HorizontalReduction,
    Let,
    LikelyIf,
    Misalignment,
    Replayed,
    SteppedLoop,
    VectorShape,
    VectorStore,
    VectorVariable,
    broadcast,
)
from tilewright.lower.vectorize.obstacles import (
    MAX_LANE_ARRAY,
    has_varying_data,
    is_shared,
    loop_obstacle,
    private_scalars,
    varies,
)
from tilewright.lower.vectorize.occupancy import Occupancy
from tilewright.lower.vectorize.replay import is_replayed
from tilewright.lower.vectorize.rows import with_staged_rows
from tilewright.lower.vectorize.steady import steady_part, with_linear_guards
from tilewright.lower.vectorize.values import Surroundings
from tilewright.lower.vectorize.widening import WORD_BYTES, Widening, calls_math, element_sizes, interleaved_stores
from tilewright.targets.base import Target

CHAINS = 4
"""How many vectors are computed side by side where each would have to wait for the one before."""

NARROWEST_VECTOR = 16
"""The bytes of the smallest vector register."""

_MIN_ALIGNED = 16
"""A loop of fewer vectors is not aligned, which would take one more."""
_MAX_UNROLLED = 16
"""A loop of more vectors than this is never written out."""
_UNROLLED_NODES = 400
"""Unless it works on a register tile, a loop is written out only if that takes at most this many nodes."""
FEWEST_LANES = 3
"""Fewer iterations than these, each with loops of its own, run faster as scalar code."""
_SMALL_BODY = 32
"""A body of at most this many nodes is written once for each edge."""
_HALVED_NODES = 64
_LIGHT_OPERATORS = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "lt", "le", "gt", "ge", "eq", "ne"}
)
_MAX_LIGHT = 16
"""Up to this many light operations are cheaper in a scalar loop than with a slow mask."""


def vectorize(program: Program, target: Target) -> Program:
    """Turns the vector loops of a flat program into vector IR. One that keeps the kind `vector` runs as scalar code."""
    around = Surroundings(target, Names(program), size_ranges(program), _tiles(program))
    return replace(program, body=_body(program.body, around))


def _across_lanes(family: str, total: VectorVariable) -> Expr:
    if total.dtype != BOOL:
        return HorizontalReduction(family, total)
    return AnyLane(total) if family in ("max", "bitor") else negation(AnyLane(negation(total)))


def _tiles(owner: Program | Loop | Block) -> frozenset[str]:
    arrays = (buffer for buffer in owner.temporaries if buffer.memory == REGISTER and buffer.shape)
    return frozenset(buffer.name for buffer in arrays if not any(extent.terms for extent in buffer.shape))


def _body(body: Body, around: Surroundings) -> Body:
    return _with_merged_branches(splice(body, partial(_statement, around=around)))


def _with_merged_branches(body: Body) -> Body:
    """Joins neighbouring branches on one condition, of which each unrolled vector would otherwise have its own."""
    merged: list[Stmt] = []
    for node in body:
        last = merged[-1] if merged else None
        if (
            isinstance(node, If)
            and isinstance(last, If)
            and node.condition == last.condition
            and is_affine(node.condition)
        ):
            sides = last.then + node.then, last.otherwise + node.otherwise
            merged[-1] = type(last)(last.condition, *map(_with_merged_branches, sides))
        else:
            merged.append(node)
    return tuple(merged)


def _statement(node: Stmt, around: Surroundings) -> Stmt | Body:
    if not contains(Loop, node):
        return node
    if isinstance(node, Loop) and node.kind == "vector" and not loop_obstacle(node, around.target):
        body = _vector_code(node, around)
        # What stands outside all loops stays one statement, which may later move as a whole.
        return body if around.is_repeated else Block(around.names.block(node.name), (), body)
    if isinstance(node, LikelyIf):
        rare = replace(around, is_rare=True)
        return replace(node, then=_body(node.then, around), otherwise=_body(node.otherwise, rare))
    if isinstance(node, Loop):
        around = around if has_data_bounds(node) else around.inside(node.axes)
        prefetches = {buffer: (node.names[-1], distance) for buffer, distance in node.prefetches}
        tiles = frozenset() if is_task(node) else around.tiles
        around = replace(around, tiles=tiles, prefetches={**around.prefetches, **prefetches})
    if isinstance(node, Loop | While):
        around = replace(around, is_repeated=True)
    if isinstance(node, Loop | Block) and node.temporaries:
        around = replace(around, tiles=around.tiles | _tiles(node))
    return map_bodies(node, partial(_body, around=around))


def _vector_code(loop: Loop, around: Surroundings) -> Body:
    (axis,) = loop.axes
    for field, bound in ("start", axis.start), ("stop", axis.stop):
        if has_data(bound):
            name = around.names.value(f"{axis.name}_{field}")
            known = replace(axis, start=index(name)) if field == "start" else replace(axis, stop=index(name))
            return (Let(name, bound, _vector_code(replace(loop, axes=(known,)), around)),)
    return _VectorLoop(loop, around).statements()


class _VectorLoop:
    """Builds the statements that replace one vector loop."""

    def __init__(self, loop: Loop, around: Surroundings) -> None:
        self.original = with_linear_guards(loop)
        self.loop = loop = in_lockstep(self.original, around.ranges, around.names)
        (self.axis,) = loop.axes
        self.around = around
        self.inside = around.inside(loop.axes)
        self.size = sum(map(node_count, loop.body))
        self.private = private_scalars(loop)
        self.stores = [store for store in find(Store, loop) if store.buffer.name not in self.private]
        self.uses_tile = not touched_by(loop).isdisjoint(around.tiles)
        self.varying = divergence_of(loop.body, loop.temporaries, loop.name).varying
        self.lane_bytes = max(element_sizes(loop, loop.name, self.varying, self.inside.ranges), default=4)
        if loop.body and interleaved_stores(loop.body, loop.name):
            self.lane_bytes = max(self.lane_bytes, WORD_BYTES)
        self.lanes = self._lane_count()
        self.steady = steady_part(loop, around.ranges)
        self.is_all_steady = (self.steady.start, self.steady.stop) == (self.axis.start, self.axis.stop)
        self.shared = {store.target: store for store in self.stores if is_shared(store, loop.name, self.private)}
        self.is_nest = any(contains(Loop, node) for node in loop.body)
        self.is_long = self.is_nest or calls_math(loop)
        self.needs: list[Expr] = []
        """The conditions on the sizes without which the scalar loop has to run."""
        self.totals: dict[Load, VectorVariable] = {}

    def statements(self) -> Body:
        """Returns the whole replacement. Each lane reduces into a partial result, and these are combined at the end."""
        before: list[Stmt] = []
        after: list[Stmt] = []
        most = interval(ceil_div(self.axis.extent, self.lanes), self.around.ranges)[1]
        shape = self._shape(int(max(min(most, CHAINS), 1)))
        for target, store in self.shared.items():
            reduction = reduction_of(store)
            assert reduction
            total = VectorVariable(shape, target.dtype, self.around.names.value(f"{target.buffer.name}_lanes"))
            self.totals[target] = total
            before.append(Define(total, broadcast(reduction.identity, shape)))
            combined = Op(reduction.family, (target, _across_lanes(reduction.family, total)))
            after += when(self._guard_of(target), (Store(target.buffer, target.indices, combined),))
        vectors = (*before, *self._vectors(min(self.chains, shape.count)), *after)
        is_possible = simplify(conjunction(self.needs), self.around.ranges)
        if self.uses_tile or not is_replayed(self.original):
            return (
                vectors
                if is_possible == TRUE
                else when(is_possible, vectors, self._scalar(self.axis.start, self.axis.stop))
            )
        replayed = Replayed(is_possible, vectors, self._scalar(self.axis.start, self.axis.stop))
        return (Block(self.around.names.block(self.axis.name), (), (replayed,)),)

    def _guard_of(self, target: Load) -> Expr:
        """Returns the condition on the outer loops under which the loop stores to an element at all."""
        found = contexts(self.loop.body, Context())
        stores = (context for node, context in found if isinstance(node, Store) and node.target == target)
        outer = self.around.ranges.keys()
        return disjunction(conjunction(c for c in each.conditions if c.variables <= outer) for each in stores)

    def _vectors(self, chains: int) -> Body:
        """Chooses among the forms of a loop."""
        axis, steady = self.axis, self.steady
        count = ceil_div(axis.extent, self.lanes).constant
        is_short = count is not None and count <= (CHAINS if calls_math(self.loop) else _MAX_UNROLLED)
        if self.is_nest and not self.uses_tile:
            self.needs += [at_least(axis.extent, FEWEST_LANES)] if axis.extent.terms else []
            return self._counted(chains)
        if count == 1 and self.axis.extent != index(self.lanes) and self.is_all_steady and self._would_stall:
            return self._in_halves(axis.start)
        if is_short and (count == 1 or self.uses_tile):
            return self._unrolled()
        if self.around.is_rare and not self.around.target.has_mask_registers:
            return self._counted(1)
        if self.around.is_rare and count and count <= 2 * CHAINS and not self.is_long and not self.shared:
            return self._masked(axis.start, count * self.lanes == axis.extent.offset, count=count)
        if self.around.is_rare:
            return self._edge(axis.start, axis.stop)
        if count is None or count > _MAX_UNROLLED:
            return self._overlapping() or self._counted(chains)
        # Written out, the vectors' elements can stay in registers while a loop around them runs.
        is_small = count * self.size <= _UNROLLED_NODES
        if count > self.chains and not (is_short and is_small and self.around.is_repeated):
            return self._counted(chains)
        if self.axis.extent % self.lanes != ZERO and self._would_stall:
            return self._counted(1)
        if count == 2 or not ((steady.start - axis.start).terms or (steady.stop - axis.start).terms):
            return self._unrolled()
        is_full = steady.covers(axis.start, axis.start + count * self.lanes, self.around.ranges)
        if is_full == FALSE:
            return self._counted(chains)
        starts = range(0, count, CHAINS)
        full = [node for n in starts for node in self._full(axis.start + n * self.lanes, min(CHAINS, count - n))]
        return (LikelyIf(is_full, tuple(full), self._counted(1)),)

    # Choices

    @lazy_property
    def chains(self) -> int:
        """Returns how many vectors run side by side. Their variables should fit the registers."""
        if not self.is_nest:
            return CHAINS if self.shared or self.is_long else 1
        # More lanes wait longer for the slowest, and prefetching follows only so many rows.
        is_staged = self._staged(self.steady.body) != self.steady.body
        is_crowded = CHAINS * len(self.varying) > self.around.target.registers
        return CHAINS // 2 if contains(Leave, self.loop) or is_staged or is_crowded else CHAINS

    @lazy_property
    def _may_idle_in_loops(self) -> bool:
        """Tells whether data decides how many lanes take part in some inner loop."""
        branches = (node for node in find(If, self.loop) if contains(Loop, node) or jumps_out(node))
        is_divergent = any(read_by(n.condition) and varies(n.condition, self.axis.name, self.varying) for n in branches)
        return self.is_nest and is_divergent and self.lane_bytes >= WORD_BYTES and not self.uses_tile

    def _lane_count(self) -> int:
        target, extent = self.around.target, self.axis.extent.constant
        lanes = target.vector_bytes // self.lane_bytes
        if not extent or not 0 < extent < lanes or self.uses_tile:
            return lanes
        # One narrower vector is cheaper than a masked one. For a copy, several are too.
        narrow = extent & -extent
        is_register = narrow == extent and narrow * self.lane_bytes >= NARROWEST_VECTOR
        return narrow if is_register or not contains(Op, self.loop) else lanes

    @lazy_property
    def _has_scalar_edges(self) -> bool:
        """Tells whether the edges are cheaper as scalar code. A masked store or gather may take tens of cycles."""
        if self.around.target.has_mask_registers or self.uses_tile or self.is_nest:
            return False
        operators = [op.name for op in find(Op, self.loop) if op.name != "wrap"]
        if len(operators) > _MAX_LIGHT or not _LIGHT_OPERATORS.issuperset(operators):
            return False
        is_cut = contains(If, self.loop) or (self.axis.extent % self.lanes) != ZERO
        gathers = any(has_varying_data(value, self.loop.name, self.varying) for value in find(Index, self.loop))
        return is_cut and (gathers or any(store.target not in self.shared for store in self.stores))

    @lazy_property
    def _would_stall(self) -> bool:
        """Tells whether a light loop may soon load what a masked store of its own has covered, which has to wait."""
        is_light = self.size <= _HALVED_NODES and not self.is_long and not self.shared and not self.uses_tile
        is_short = interval(self.axis.extent, self.around.ranges)[0] < _MIN_ALIGNED * self.lanes
        is_in_place = not read_by(self.loop).isdisjoint(store.buffer.name for store in self.stores)
        is_plain = self.lane_bytes >= WORD_BYTES and not contains(If, self.loop) and not is_replayed(self.original)
        return self.around.is_repeated and is_light and is_short and is_in_place and is_plain

    # Single vectors

    def _shape(self, count: int) -> VectorShape:
        return VectorShape(self.lanes, count, self.lane_bytes)

    def _full(self, first: Index, count: int) -> Body:
        """Returns the statements for `count` vectors of steady iterations."""
        return self._widened(self.steady.body, first, count, None)

    def _masked(self, first: Index, is_whole: bool, body: Body | None = None, count: int = 1) -> Body:
        """Returns the statements for vectors of any iterations. Unless they are whole, they may pass the loop's end."""
        return self._widened(
            self.loop.body if body is None else body, first, count, None if is_whole else self.axis.stop
        )

    def _staged(self, body: Body) -> Body:
        return with_staged_rows(replace(self.loop, body=body), self.around.ranges, self.around.names, self.private)

    def _widened(
        self, body: Body, first: Index, count: int, stop: Index | None, occupancy: Occupancy | None = None
    ) -> Body:
        body = self._staged(body) if self.is_nest else body
        name, temporaries = self.axis.name, self.loop.temporaries
        self.needs += (at_least(MAX_LANE_ARRAY, element_count(each)) for each in (*temporaries, *temporaries_of(*body)))
        divergence = divergence_of(body, temporaries, name)
        widening = Widening(
            self.inside, name, first, self._shape(count), divergence, stop, totals=self.totals, occupancy=occupancy
        )
        return widening.statements(body, temporaries)

    def _scalar(self, start: Index, stop: Index) -> Body:
        name = f"{self.axis.name}'edge"
        body = tuple(substitute(node, {self.axis.name: index(name)}) for node in self.original.body)
        loop = Loop((Axis(name, start, stop),), body, temporaries=self.original.temporaries)
        return simplified(tightened((loop,), self.around.ranges), self.around.ranges)

    # The forms of a loop

    def _unrolled(self) -> Body:
        axis, lanes = self.axis, self.lanes
        statements: list[Stmt] = []
        done = 0
        while done < axis.extent.offset:
            first = axis.start + done
            for count in range(min(CHAINS, -(-(axis.extent.offset - done) // lanes)), 0, -1):
                condition = self.steady.covers(first, first + count * lanes, self.around.ranges)
                if condition == TRUE:
                    break
            done += count * lanes
            if condition == TRUE:
                statements += self._full(first, count)
            elif condition == FALSE:
                statements += self._single_edge(first)
            else:
                statements.append(LikelyIf(condition, self._full(first, 1), self._single_edge(first)))
        return tuple(statements)

    def _single_edge(self, first: Index) -> Body:
        stop = least(first + self.lanes, self.axis.stop)
        if self._has_scalar_edges:
            return self._scalar(first, stop)
        own = self.around.inside([Axis(self.axis.name, first, stop)])
        body = simplified(self.loop.body, own.ranges) if stop - first != ONE else None
        return self._masked(first, stop == first + self.lanes, body)

    def _overlapping(self) -> Body:
        """Returns the loop with aligned stores, between a first and a last vector that overlap their neighbours.

        That needs a loop in which running an iteration twice does no harm. For any other, the result is empty.
        """
        axis, lanes = self.axis, self.lanes
        outputs = {store.buffer.name for store in self.stores}
        if self.chains > 1 or not self.is_all_steady or not outputs.isdisjoint(read_by(self.loop)):
            return ()
        if any(read_by(*store.indices) for store in self.stores):
            return ()
        body = self._full(index(axis.name), 1)
        known = {*self.around.ranges, axis.name}
        targets = (store.target for store in find(VectorStore, *body) if store.stride == ONE)
        dense = [target for target in targets if target.variables <= known]
        if not dense or self.uses_tile:
            return ()
        name = self.around.names.value(f"{axis.name}_aligned")
        misalignment = data_index(Misalignment(substitute(dense[0], {axis.name: axis.start}), lanes))
        misalignment = least(misalignment, greatest(axis.extent - _MIN_ALIGNED * lanes, 0))
        last = axis.stop - lanes
        aligned = Let(name, axis.start + lanes - misalignment, self._middle(index(name), last, body))
        vectors = self._once(axis.start, body), aligned, self._once(last, body)
        is_long = simplify(at_least(axis.extent, lanes), self.around.ranges)
        return vectors if is_long == TRUE else when(is_long, vectors, self._scalar(axis.start, axis.stop))

    def _middle(self, start: Index, stop: Index, body: Body) -> Body:
        """Returns the loops of whole vectors. A long row of a stencil takes several at once, which share loads."""
        axis, width = self.axis, CHAINS * self.lanes
        is_long = interval(axis.extent, self.around.ranges)[1] >= _MIN_ALIGNED * self.lanes
        if not is_long or self.size > _UNROLLED_NODES // CHAINS or with_shifted_loads(body) == body:
            return (SteppedLoop(axis, start, stop, self.lanes, body),)
        name = self.around.names.value(f"{axis.name}_rest")
        wide = SteppedLoop(axis, start, index(name), width, with_shifted_loads(self._full(index(axis.name), CHAINS)))
        rest = SteppedLoop(axis, index(name), stop, self.lanes, body)
        return (Let(name, start + greatest(stop - start, 0) // width * width, (wide, rest)),)

    def _once(self, first: Index, body: Body) -> Stmt:
        return SteppedLoop(self.axis, first, first + 1, self.lanes, body)

    def _counted(self, chains: int) -> Body:
        """Returns loops over the head, over the steady part in steps of `chains` vectors and of one, and the tail."""
        axis, lanes, steady = self.axis, self.lanes, self.steady
        positions: dict[str, Index] = {}

        def position(stem: str, value: Index) -> Index:
            value = simplify(value, self.around.ranges)
            if not value.compounds or value in (axis.start, axis.stop):
                return value
            name = self.around.names.value(f"{axis.name}_{stem}")
            positions[name] = value
            return index(name)

        # A mask adds little to a long body, so its tail takes what the chains leave, which saves one copy of it.
        takes_rest = self.is_long and self.around.target.has_mask_registers and steady.body == self.loop.body
        is_whole = (axis.extent % lanes) == ZERO
        counts = [chains] if chains == 1 or self.is_nest or (takes_rest and not is_whole) else [chains, 1]
        head_stop = position("steady", axis.start + ceil_div(steady.start - axis.start, lanes) * lanes)
        room = greatest(steady.stop - head_stop, 0)
        loops: list[Stmt] = []
        first = head_stop
        for count in counts:
            stop = position(
                "tail" if count == counts[-1] else "rest", head_stop + room // (count * lanes) * count * lanes
            )
            if stop != first:
                loops.append(self._steady_loop(first, stop, count))
            first = stop
        body = self._with_edges(tuple(loops), least(head_stop, axis.stop), first, counts[-1] == 1)
        for name, value in reversed(positions.items()):
            body = (Let(name, value, body),)
        return body

    def _steady_loop(self, start: Index, stop: Index, count: int) -> Stmt:
        first, shape = index(self.axis.name), self._shape(count)
        if not self._may_idle_in_loops:
            return SteppedLoop(self.axis, start, stop, shape.width, self._full(first, count))
        occupancy = Occupancy.for_shape(shape, self.around.names)
        vector = self._widened(self.steady.body, first, count, None, occupancy)
        body = occupancy.either(vector, self._scalar(first, first + shape.width))
        return occupancy.around((SteppedLoop(self.axis, start, stop, shape.width, body),), self.around.names)

    def _with_edges(self, steady: Body, head_stop: Index, tail_start: Index, is_short: bool) -> Body:
        """Puts the head and the tail around the steady loops. These two share one copy of a large body."""
        axis, ranges = self.axis, self.around.ranges
        has_tail = simplify(less(tail_start, axis.stop), ranges)
        if self.steady.start == axis.start:
            if has_tail == FALSE:
                return steady
            if is_short and self.is_all_steady and self._would_stall:
                return (*steady, *self._in_halves(tail_start))
            if is_short and self.is_all_steady and not self._has_scalar_edges:
                return (*steady, *when(has_tail, self._edge(tail_start, tail_start + 1)))
            return (*steady, *self._edge(tail_start, axis.stop))
        if has_tail == FALSE:
            return (*self._edge(axis.start, head_stop), *steady)
        if self._has_scalar_edges or self.size <= _SMALL_BODY:
            return (*self._edge(axis.start, head_stop), *steady, *self._edge(tail_start, axis.stop))
        name = self.around.names.value(f"{axis.name}_side")
        side = index(name)
        edge = self._edge(axis.start + side * (tail_start - axis.start), head_stop + side * (axis.stop - head_stop))
        return (Loop((Axis(name, ZERO, index(2)),), (*when(equal(side, 1), steady), *edge)),)

    def _in_halves(self, start: Index) -> Body:
        """Returns the iterations of a partial vector as whole narrower ones, and the last few as scalar code."""
        stop, width = self.axis.stop, self.lanes // 2
        rest = greatest(stop - start, 0)
        pieces: list[Stmt] = []
        while width * self.lane_bytes >= NARROWEST_VECTOR:
            first = simplify(start + rest // (2 * width) * (2 * width), self.around.ranges)
            piece = replace(self.original, axes=(replace(self.axis, start=first, stop=first + width),))
            is_there = simplify(at_least(stop - first, width), self.around.ranges)
            pieces += when(is_there, _vector_code(piece, self.around)) if is_there != FALSE else ()
            width //= 2
        return (*pieces, *self._scalar(start + rest // (2 * width) * (2 * width), stop))

    def _edge(self, start: Index, stop: Index) -> Body:
        if self._has_scalar_edges:
            return self._scalar(start, stop)
        body = self._masked(index(self.axis.name), (self.axis.extent % self.lanes) == ZERO)
        return (SteppedLoop(self.axis, start, stop, self.lanes, body),)
