"""Vector loops: a steady part without masks, and masked vectors at the edges."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.codegen.c.elementary import FUNCTIONS, WIDENED
from tilewright.codegen.c.lanes import Lanes, Parts
from tilewright.codegen.c.scalar import bare
from tilewright.codegen.c.vectors import Vectors, mask_type
from tilewright.codegen.c.writer import Writer
from tilewright.ir.bounds import Ranges, extreme, interval, ranges_of, simplify
from tilewright.ir.dtypes import BOOL, DType, is_float
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Cast,
    Constraint,
    Exact,
    Load,
    Op,
    at_least,
    conjunction,
)
from tilewright.ir.index import ZERO, Atom, Compound, Expr, Index, atom_variables, greatest, has_data, index, least
from tilewright.ir.nests import variable_bounds, without_division
from tilewright.ir.node import Node, find, rewrite
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.ir.stmt import (
    Axis,
    Block,
    Body,
    If,
    Loop,
    Store,
    read_by,
    statements,
    temporaries_of,
    touched_by,
    written_by,
)
from tilewright.ir.substitute import fold, substitute
from tilewright.lower.tighten import tightened
from tilewright.lower.unroll import simplified
from tilewright.targets.base import Target

_MAX_STRAIGHT = 16
"""A loop of at most this many vectors is written out."""
_LIGHT = 16
_LIGHT_OPERATORS = ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "lt", "le", "gt", "ge", "eq", "ne")
_CHAINS = 4
"""How many vectors are computed side by side where one has to wait for the one before."""


def can_vectorize(loop: Loop) -> bool:
    """Whether each lane can run the same statements. Otherwise the loop stays scalar."""
    private = {buffer.name for buffer in temporaries_of(loop)}
    if (
        find(Exact, loop)
        or any(buffer.shape for buffer in temporaries_of(loop))
        or any(map(has_data, find(Index, loop)))
    ):
        return False
    for node in statements(*loop.body):
        if not isinstance(node, Store | If | Loop | Block):
            return False
        if isinstance(node, Loop) and (len(node.axes) > 1 or loop.name in node.axes[0].variables):
            return False
    shared = (node for node in statements(loop) if isinstance(node, Store) and node.buffer.name not in private)
    return all(loop.name in store.target.variables or _accumulates(loop, store) for store in shared)


def vector_run(target: Target, loop: Loop) -> int | None:
    """How many iterations put a few hundred terms into each lane of a sum. None if the loop stays scalar."""
    return _CHAINS * target.lanes("float32") * 256 if can_vectorize(loop) else None


def _accumulates(loop: Loop, store: Store) -> bool:
    """Whether a store only adds to an element that stays the same throughout the loop."""
    reduction = reduction_of(store)
    inner = {axis.name for axis in find(Axis, loop)}
    if not reduction or store.target.variables & inner or store.buffer.dtype == BOOL:
        return False
    stores = [node for node in statements(loop) if isinstance(node, Store) and node.buffer == store.buffer]
    families = {
        (other.family if (other := reduction_of(node)) else None) for node in stores if node.target == store.target
    }
    return families == {reduction.family}


def _widest(expr: Node, loop: Loop, ranges: Ranges) -> Iterator[int]:
    """The sizes of the types that vectors hold. Addresses and conditions on indices need none."""
    if isinstance(expr, Axis | Constraint):
        return
    if isinstance(expr, Store):
        yield expr.buffer.dtype.itemsize
        yield from _widest(expr.value, loop, ranges)
        return
    if isinstance(expr, Expr):
        if loop.name not in expr.variables and read_by(expr).isdisjoint(b.name for b in temporaries_of(loop)):
            return
        yield 8 if isinstance(expr, Op) and expr.name in WIDENED and is_float(expr.dtype) else expr.dtype.itemsize
        if (
            isinstance(expr, Cast)
            and isinstance(expr.value, Index)
            and max(map(abs, interval(expr.value, ranges))) < 1 << 30
        ):
            yield 4
            return
        if isinstance(expr, Load | Index):
            return
    for child in expr.children():
        yield from _widest(child, loop, ranges)


@dataclass(frozen=True)
class _Steady:
    """The iterations from `start` up to `stop`, in which `body` does what the loop's own does."""

    start: Index
    stop: Index
    body: Body


def _steady(loop: Loop, ranges: Ranges) -> _Steady:
    """Assumes that guards hold, that clamps do not bite and that remainders do not wrap."""
    axis = loop.axes[0]
    inner = ranges_of(find(Axis, *loop.body))
    inside = {**ranges, **ranges_of([axis])}
    assumed: list[Index] = []

    def assume(*values: Index) -> bool:
        worst = [extreme(value, inner, inside, False) for value in values]
        usable = [value for value in worst if value is not None and value.coefficient(axis.name)]
        starts, stops = variable_bounds([*assumed, *usable], axis.name)
        room = least(axis.stop, *stops) - greatest(axis.start, *starts)
        if len(usable) < len(values) or interval(room, ranges)[1] < min(interval(axis.extent, ranges)[1] // 2, 64):
            return False
        assumed.extend(usable)
        return True

    def unclamped(atom: Atom) -> Index | None:
        if not isinstance(atom, Compound) or axis.name not in atom_variables(atom):
            return None
        moving = [operand for operand in atom.indices if axis.name in operand.variables]
        if len(moving) != 1:
            return None
        value = visit(moving[0])
        others = [operand for operand in atom.indices if operand is not moving[0]]
        if atom.form in ("min", "max"):
            return (
                value if assume(*(other - value if atom.form == "min" else value - other for other in others)) else None
            )
        return (
            value
            if atom.form == "%" and moving[0] is atom.indices[0] and assume(value, others[0] - 1 - value)
            else None
        )

    def visit(node: Any) -> Any:
        if axis.name not in node.variables:
            return node
        if isinstance(node, Index):
            return node.replace_atoms(unclamped)
        if isinstance(node, Constraint):
            if node.equality:
                return FALSE if assume(node.index - 1) or assume(-node.index - 1) else node
            return TRUE if assume(node.index) else FALSE if assume(-node.index - 1) else node
        return fold(node.map(visit))

    body = simplified(tuple(map(visit, loop.body)), inside)
    starts, stops = variable_bounds(assumed, axis.name)
    return _Steady(simplify(greatest(axis.start, *starts), ranges), simplify(least(axis.stop, *stops), ranges), body)


def _lane_count(writer: Writer, loop: Loop, widest: int) -> int:
    """A copy of less than one vector is cheaper in narrow moves than in a masked one."""
    lanes, extent = writer.target.vector_bytes // widest, loop.axes[0].extent.constant
    if extent and extent < lanes and not find(Op, loop) and touched_by(loop).isdisjoint(writer.variables):
        return extent & -extent
    return lanes


class VectorLoop:
    def __init__(self, writer: Writer, loop: Loop, write_scalar: Callable[[Body], None]) -> None:
        loop = rewrite(loop, without_division)
        self.write_scalar = write_scalar
        self.writer, self.loop, self.axis = writer, loop, loop.axes[0]
        widest = max(_widest(loop, loop, {**writer.ranges, **ranges_of(loop.axes)}), default=4)
        self.vectors = Vectors(writer.prelude, _lane_count(writer, loop, widest))
        self.mask_dtype: DType = mask_type(widest)
        self.steady = _steady(loop, writer.ranges)
        private = {buffer.name for buffer in temporaries_of(loop)}
        stores = [node for node in statements(loop) if isinstance(node, Store) and node.buffer.name not in private]
        self.reductions: dict[Load, Reduction] = {
            store.target: reduction
            for store in stores
            if loop.name not in store.target.variables and (reduction := reduction_of(store))
        }
        self.accumulators: dict[Load, Parts] = {}
        extent, lanes = self.axis.extent.constant, self.vectors.lanes
        is_long = any(op.name in FUNCTIONS for op in find(Op, loop))
        self.is_straight = extent is not None and extent <= (_CHAINS if is_long else _MAX_STRAIGHT) * lanes
        waits = bool(self.reductions) or any(isinstance(node, Loop) for node in statements(*loop.body))
        self.chains = _CHAINS if waits or is_long else 1
        # Without predicate registers a masked store takes tens of cycles, which only costly arithmetic repays.
        stays_in_memory = touched_by(loop).isdisjoint(name for name, held in writer.variables.items() if held.lanes > 1)
        is_light = len(find(Op, loop)) <= _LIGHT and all(op.name in _LIGHT_OPERATORS for op in find(Op, loop))
        masks_stores = any(loop.name in store.target.variables for store in stores)
        is_cut = bool(find(If, loop)) or extent is None or extent % lanes != 0
        self.scalar_edges = (
            "avx512" not in writer.target.features and stays_in_memory and is_light and masks_stores and is_cut
        )

    def write(self) -> None:
        writer = self.writer
        if not self.reductions:
            if self.is_straight:
                self._write_straight()
            elif aligned := self._repeatable_store():
                self._write_overlapping(aligned)
            else:
                self._write_counted()
            return
        with writer.braces():
            for target, reduction in self.reductions.items():
                self.accumulators[target] = [
                    writer.names.new(f"{target.buffer.name}_lanes") for _ in range(self.chains)
                ]
                identity = self.vectors.splat(target.dtype, writer.scalar.value(reduction.identity))
                declarators = ", ".join(f"{name} = {identity}" for name in self.accumulators[target])
                writer.line(f"{self.vectors.type(target.dtype)} {declarators};")
            self._write_straight() if self.is_straight else self._write_counted()
            for target, reduction in self.reductions.items():
                self._combine(target, reduction.family)

    def _combine(self, target: Load, combiner: str) -> None:
        writer, dtype, lanes = self.writer, target.dtype, self._lanes([ZERO])
        total, *others = self.accumulators[target]
        for other in others:
            writer.line(f"{total} = {bare(lanes.operation(combiner, dtype, [total], [other])[0])};")
        values = [f"{total}[{lane}]" for lane in range(self.vectors.lanes)]
        while len(values) > 1:
            half = len(values) // 2
            values = [
                writer.scalar.operation(combiner, dtype, a, b) for a, b in zip(values, values[half:], strict=False)
            ]
        element = writer.element(target)
        writer.line(f"{element} = {bare(writer.scalar.operation(combiner, dtype, element, values[0]))};")

    def _lanes(self, starts: Sequence[Index]) -> Lanes:
        return Lanes(self.writer, self.vectors, self.axis.name, starts, self.mask_dtype, self.accumulators)

    def _full(self, first: Index, count: int) -> None:
        starts = [first + n * self.vectors.lanes for n in range(count)]
        self._lanes(starts).body(self.steady.body, self.loop.temporaries)

    def _scalar(self, start: Index, stop: Index) -> None:
        edge = f"{self.axis.name}'edge"
        body = tuple(substitute(node, {self.axis.name: index(edge)}) for node in self.loop.body)
        loop = Loop((Axis(edge, start, stop),), body, temporaries=self.loop.temporaries)
        # A loop that is written out has no variable that a task inside it could capture.
        with self.writer.knowing({}, forgetting={self.axis.name} - loop.variables):
            self.write_scalar(simplified(tightened((loop,), self.writer.ranges), self.writer.ranges))

    def _masked(self, first: Index, is_whole: bool) -> None:
        if self.scalar_edges:
            self._scalar(first, least(first + self.vectors.lanes, self.axis.stop))
            return
        lanes = self._lanes([first])
        if not is_whole:
            inside = Constraint(self.axis.stop - 1 - index(self.axis.name))
            lanes = lanes.under(lanes.named(lanes.value(inside), BOOL, "mask"))
        lanes.body(self.loop.body, self.loop.temporaries)

    def _write_straight(self) -> None:
        writer, lanes, steady = self.writer, self.vectors.lanes, self.steady
        count, done = -(-self.axis.extent.offset // lanes), 0

        def is_steady(first: Index, vectors: int) -> Expr:
            return simplify(
                conjunction([at_least(first, steady.start), at_least(steady.stop, first + vectors * lanes)]),
                writer.ranges,
            )

        with writer.knowing(ranges_of([self.axis])):
            while done < count:
                first = self.axis.start + done * lanes
                group = next(
                    (n for n in range(min(self.chains, count - done), 1, -1) if is_steady(first, n) == TRUE), 1
                )
                done += group
                condition = is_steady(first, group)
                if condition == TRUE:
                    self._full(first, group)
                    continue
                if condition != FALSE:
                    with writer.braces(f"if (__builtin_expect({bare(writer.scalar.value(condition))}, 1))"):
                        self._full(first, 1)
                with writer.braces("" if condition == FALSE else "else"):
                    self._masked(first, done * lanes <= self.axis.extent.offset)

    def _repeatable_store(self) -> Load | None:
        """A dense store of the loop, if running an iteration twice does no harm and none needs a mask."""
        loop, steady = self.loop, self.steady
        outputs = written_by(loop).difference(buffer.name for buffer in temporaries_of(loop))
        if (
            outputs & read_by(loop)
            or (steady.start, steady.stop) != (self.axis.start, self.axis.stop)
            or self.chains > 1
        ):
            return None
        stores = (node.target for node in steady.body if isinstance(node, Store) and node.buffer.name in outputs)
        dense = (target for target in stores if self.writer.offset(target).coefficient(loop.name) == 1)
        return next((target for target in dense if target.buffer.name not in self.writer.variables), None)

    def _write_overlapping(self, aligned: Load) -> None:
        """The first and the last vector overlap their neighbours, so that those between are aligned in memory."""
        writer, axis, lanes = self.writer, self.axis, self.vectors.lanes
        name, first = writer.names[axis.name], index(axis.name)
        with writer.braces(f"if ({writer.text(axis.extent)} >= {lanes})"), writer.knowing(ranges_of([axis])):
            writer.line(f"int64_t {name} = {writer.text(axis.start)};")
            writer.line(f"const int64_t tw_last = {writer.text(axis.stop - lanes)};")
            self._full(first, 1)
            writer.line(
                f"{name} += {lanes} - (uintptr_t){writer.pointer(aligned)} / {aligned.dtype.itemsize} % {lanes};"
            )
            with writer.braces(f"for (; {name} < tw_last; {name} += {lanes})"):
                self._full(first, 1)
            writer.line(f"{name} = tw_last;")
            self._full(first, 1)
        if interval(axis.extent, writer.ranges)[0] < lanes:
            with writer.braces("else"):
                self._scalar(axis.start, axis.stop)

    def _write_counted(self) -> None:
        writer, axis, steady, lanes = self.writer, self.axis, self.steady, self.vectors.lanes
        name, first = writer.names[axis.name], index(axis.name)
        has_head = steady.start != axis.start
        has_tail = has_head or steady.stop != axis.stop or (axis.extent % lanes).constant != 0

        def steady_loops() -> None:
            for count in dict.fromkeys((self.chains, 1)):
                if count == self.chains or has_tail or (axis.extent % (lanes * self.chains)).constant != 0:
                    with writer.braces(
                        f"for (; {name} <= {writer.text(steady.stop - count * lanes)}; {name} += {count * lanes})"
                    ):
                        self._full(first, count)

        start, stop = writer.text(axis.start), writer.text(axis.stop)
        with writer.knowing(ranges_of([axis])):
            if not has_tail and self.chains == 1:
                with writer.braces(f"for (int64_t {name} = {start}; {name} < {stop}; {name} += {lanes})"):
                    self._full(first, 1)
                return
            with writer.braces(f"for (int64_t {name} = {start}; {name} < {stop}; {name} += {lanes})"):
                if has_head:
                    with writer.braces(f"if ({name} >= {writer.text(steady.start)})"):
                        steady_loops()
                else:
                    steady_loops()
                if has_tail:
                    writer.line(f"if ({name} >= {stop}) break;")
                    self._masked(first, is_whole=False)
