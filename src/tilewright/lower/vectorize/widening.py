"""Rewrites the body of a vector loop into statements that run several of its iterations at once, one in each lane.

A branch that differs between lanes becomes a mask. A jump takes lanes out of the mask until the end of its block, and
is really made once no lane is left. Each lane has its own copy of a temporary, unless all would hold the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.buffer import LOCAL, Buffer
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.dtypes import BOOL, INT32, is_integer
from tilewright.ir.expr import (
    TRUE,
    Cast,
    Constraint,
    Load,
    Op,
    Select,
    at_least,
    can_fail,
    conjuncts,
    const,
    constant_value,
    negation,
)
from tilewright.ir.index import ONE, ZERO, Expr, Index, greatest, index, least
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import Node, contains, find
from tilewright.ir.operators import OPERATORS
from tilewright.ir.reductions import reduction_of, update_of
from tilewright.ir.stmt import Axis, Block, Body, Fail, If, Leave, Loop, Stmt, Store, jumps_out, read_by
from tilewright.lower.flatten import when
from tilewright.lower.multiply_add import FusedProduct
from tilewright.lower.storage import element_count, offset_of
from tilewright.lower.vectorize.divergence import is_jumped_to
from tilewright.lower.vectorize.nodes import (
    AnyLane,
    Assign,
    FirstLanes,
    InterleavedStore,
    Lane,
    Scatter,
    VectorLoad,
    VectorStore,
    VectorVariable,
    broadcast,
)
from tilewright.lower.vectorize.obstacles import MAX_LANE_ARRAY, has_varying_data, varies
from tilewright.lower.vectorize.occupancy import Occupancy
from tilewright.lower.vectorize.squares import RowCopy
from tilewright.lower.vectorize.values import VectorValues, fits_32_bits, inverse

WORD_BYTES = 4

_SHORT_FLOAT_OPERATORS = frozenset(
    {"div", "sqrt", "floor", "ceil", "trunc", "rint", "maximum", "minimum", "fmax", "fmin", "copysign"}
)


def element_sizes(node: Node, name: str, private: frozenset[str], ranges: Ranges) -> Iterator[int]:
    """Yields the sizes of the types that vectors hold when a statement of the loop over `name` is widened."""
    if isinstance(node, Axis) or (isinstance(node, Expr) and not varies(node, name, private)):
        return
    match node:
        case Store(_, _, value):
            yield node.buffer.dtype.itemsize
            children: Sequence[Node] = node.target, value
        case Load() | Constraint():
            # Addresses and conditions on indices need no vectors, unless they come from data.
            children = [value for value in node.children() if _is_gathered(value, name, private)]
        case Cast(_, Index() as value) if fits_32_bits(value, ranges):
            yield INT32.itemsize
            children = ()
        case Op("floordiv" | "mod", (_, divisor)) if is_integer(node.dtype) and (constant_value(divisor) or 0) <= 0:
            yield 8 if node.dtype.itemsize >= 4 else 4  # it is computed in floats
            children = node.children()
        case _:
            children = node.children()
    if isinstance(node, Expr):
        yield node.dtype.itemsize
    for child in children:
        yield from element_sizes(child, name, private, ranges)


def _is_gathered(node: Node, name: str, private: frozenset[str]) -> bool:
    return isinstance(node, Index) and has_varying_data(node, name, private)


def is_math_function(op: Op) -> bool:
    """Tells whether an operator is a float function, such as `exp`, that takes a long chain of instructions."""
    operator = OPERATORS[op.name]
    is_function = operator.kinds == "f" or (op.name in ("pow", "mod", "floordiv") and op.dtype.kind == "f")
    return is_function and not operator.predicate and op.name not in _SHORT_FLOAT_OPERATORS


def calls_math(node: Stmt) -> bool:
    """Tells whether a statement has such a function."""
    return any(map(is_math_function, find(Op, node)))


def interleaved_stores(body: Body, name: str) -> list[Store]:
    """Returns the first statements of a body, if they fill a pair, or a word with narrow elements, in each step."""
    first = body[0]
    if not isinstance(first, Store) or first.buffer.dtype == BOOL:
        return []
    count = max(WORD_BYTES // first.buffer.dtype.itemsize, 2)
    stores = [node for node in body[:count] if isinstance(node, Store) and node.buffer == first.buffer]
    start = offset_of(first.target)
    if [offset_of(store.target) - start for store in stores] != [*map(index, range(count))]:
        return []
    later = (load for load in find(Load, *stores[1:]) if load.buffer.name == first.buffer.name)
    reads_earlier = any((offset_of(load) - start) % count != index(count - 1) for load in later)
    is_plain = not read_by(start) and not can_fail(*stores) and not reads_earlier
    return stores if is_plain and start.coefficient(name) == count else []


@dataclass(frozen=True)
class _Scope:
    """Stands for a block that lanes can jump out of."""

    block: str
    label: str
    """The block that it has become."""
    staying: VectorVariable
    """The lanes that are still in it, of which there is always one."""


@dataclass(frozen=True)
class Widening(VectorValues):
    """Builds the vector statements for the iterations of the loop over `name` from `first` on."""

    totals: Mapping[Load, VectorVariable] = field(default_factory=dict)
    """The partial results of each element that the loop reduces into. Other updates are done lane by lane."""
    occupancy: Occupancy | None = None
    scopes: tuple[_Scope, ...] = ()
    """Those around the present statement, the outermost first."""

    def statements(self, body: Body, temporaries: Sequence[Buffer]) -> Body:
        """Returns the vector form of the loop's body."""
        if self.stop is None:
            return self._widened(body, temporaries)
        inside = self._defined("inside", FirstLanes(self.shape, BOOL, self.stop - self.first))
        return (*self.output, *replace(self, inside=inside, mask=inside)._widened(body, temporaries))

    def _widened(self, body: Body, temporaries: Sequence[Buffer] = ()) -> Body:
        inner = replace(self, output=[])
        declared = [each for buffer in temporaries if (each := inner._declared(buffer))]
        inner._add_body(body)
        if not declared:
            return tuple(inner.output)
        return (Block(self.around.names.block("lanes"), (), tuple(inner.output), temporaries=tuple(declared)),)

    def _declared(self, buffer: Buffer) -> Buffer | None:
        """Gives each lane its copy of a temporary. Returns what a block has to declare for that."""
        if buffer.name not in self.divergence.varying:
            return buffer
        if not buffer.shape:
            self.variables[buffer.name] = self._defined(buffer.name, broadcast(const(0, buffer.dtype), self.shape))
            return None
        width = index(self.shape.width)
        shape = least(element_count(buffer), MAX_LANE_ARRAY), width
        name = self.around.names.value(f"{buffer.name}_lanes")
        self.arrays[buffer.name] = Buffer(name, buffer.dtype, shape, LOCAL, strides=(width, ONE))
        return self.arrays[buffer.name]

    def _add_body(self, body: Body) -> None:
        while body:
            stores = interleaved_stores(body, self.name) if self.shape.lane_bytes >= WORD_BYTES else []
            if stores:
                self._add_interleaved_stores(stores)
            else:
                self._add_statement(body[0])
            body = body[len(stores) or 1 :]

    def _add_statement(self, node: Stmt) -> None:
        self.checked.clear()
        match node:
            case Loop() | Block() | Store() if self.mask and self.may_be_idle and _is_long(node):
                skipped = Block(self.around.names.block("branch"), (), (node,)) if jumps_out(node) else node
                self.output.append(If(AnyLane(self.mask), replace(self, may_be_idle=False)._widened((skipped,))))
            case Store():
                self._add_store(node)
            case If(condition, then, otherwise) if self._varies(condition):
                chosen = self._defined("mask", self._value(condition))
                self._under(chosen)._add_body(then)
                self._under(inverse(chosen))._add_body(otherwise)
            case If(condition, then, otherwise):
                self.output.append(If(self._uniform(condition), self._widened(then), self._widened(otherwise)))
            case Loop():
                self._add_loop(node)
            case Block() if is_jumped_to(node) or (jumps_out(node) and not self._is_all_of_scope):
                staying = self._defined("staying", self.mask or broadcast(TRUE, self.shape))
                scope = _Scope(node.name, self.around.names.block(node.name), staying)
                inner = replace(self, mask=staying, scopes=(*self.scopes, scope))
                self.output.append(Block(scope.label, (), inner._widened(node.body, node.temporaries)))
            case Block():
                self.output.extend(self._widened(node.body, node.temporaries))
            case Leave(block):
                self._add_jump(block)
            case Fail():
                self._add_failure(node)

    # Control flow

    @property
    def _is_all_of_scope(self) -> bool:
        return self.mask is self.scopes[-1].staying

    def _add_jump(self, block: str) -> None:
        assert self.mask
        leaving = self._defined("leaving", self.mask)
        first = max(n for n, scope in enumerate(self.scopes) if scope.block == block)
        jump: Body = ()
        for scope in self.scopes[first:]:
            self.output.append(Assign(scope.staying, Op("bitand", (scope.staying, inverse(leaving)))))
            jump = (If(negation(AnyLane(scope.staying)), (*jump, Leave(scope.label))),)
        self.output.extend(jump)

    def _add_loop(self, loop: Loop) -> None:
        (axis,) = loop.axes
        inner = self if has_data_bounds(loop) else self._within(axis)
        bounds = self._narrowed(Axis(axis.name, self._uniform_index(axis.start), self._uniform_index(axis.stop)), loop)
        body = inner._widened(loop.body, loop.temporaries)
        if squares := self._in_squares(loop):
            is_long = simplify(at_least(axis.extent, self.shape.lanes), self.around.ranges)
            self.output.extend(when(is_long, squares, (Loop((bounds,), body),)))
            return
        if self.occupancy and not find(Loop, *loop.body):
            body = (*self.occupancy.step(self.mask or broadcast(TRUE, self.shape)), *body)
        self.output.append(Loop((bounds,), body))

    def _narrowed(self, axis: Axis, loop: Loop) -> Axis:
        """Leaves out the iterations of an inner loop that a guard rules out for all lanes, as in a triangle."""
        widest = []
        match loop.body:
            case [If(condition, _, [])] if not read_by(condition):
                for guard in conjuncts(condition):
                    if isinstance(guard, Constraint) and (step := guard.index.coefficient(self.name)):
                        widest += (
                            [] if guard.equality else [self._at(guard.index, self.shape.width - 1 if step > 0 else 0)]
                        )
        starts, stops = variable_bounds((value for value in widest if value.coefficient(axis.name)), axis.name)
        return Axis(axis.name, greatest(axis.start, *starts), least(axis.stop, *stops))

    def _in_squares(self, loop: Loop) -> Body:
        """Returns a faster form of a long loop, if it only copies between the lanes' rows and a private array."""
        (axis,) = loop.axes
        match loop.body:
            case [Store(value=Load() as source) as store] if (
                source.dtype.itemsize >= WORD_BYTES and self.shape.lanes > 1
            ):
                is_load = store.buffer.name in self.arrays
                own, row = (store.target, source) if is_load else (source, store.target)
            case _:
                return ()
        if own.buffer.name not in self.arrays or row.buffer.name in self.arrays or self._varies(offset_of(own)):
            return ()
        if read_by(axis, *own.indices, *row.indices) or any(
            offset_of(each).coefficient(axis.name) != 1 for each in (own, row)
        ):
            return ()
        may_overrun = is_load and self._spares_no_lane(own) and self._within(axis)._may_speculate(row)
        if not (stride := self._stride(row)) or not (self.mask is self.inside or may_overrun):
            return ()
        first = Load(row.buffer, self._first_indices(row))
        copy = RowCopy(axis, first, stride, self._lane_row(own), self.shape, self.stop and self.stop - self.first)
        return copy.statements(is_load, self.around.names)

    def _within(self, axis: Axis) -> Self:
        return replace(self, around=self.around.inside([axis]))

    # Stores

    def _spares_no_lane(self, element: Load) -> bool:
        """Tells whether a store to a temporary may also overwrite the copies of the idle lanes."""
        return self.mask is self.inside or element.buffer.name not in self.divergence.masked

    def _add_store(self, store: Store) -> None:
        target, name = store.target, store.buffer.name
        if (total := self.totals.get(target)) and (reduction := reduction_of(store)):
            total = replace(total, shape=self.shape)
            self._assign(total, Op(reduction.combiner, (total, self._value(reduction.term))), self.mask)
        elif not target.indices and name not in self.variables:
            self.output.append(replace(store, value=self._uniform(store.value)))
        elif isinstance(value := store.value, Select) and not self._varies(value.condition):
            sides = ((replace(store, value=side),) for side in (value.then, value.otherwise))
            self._add_statement(If(value.condition, *sides))
        elif variable := self.variables.get(name):
            self._assign(variable, self._value(store.value), None if self._spares_no_lane(target) else self.mask)
        elif name in self.arrays:
            self._add_private_store(target, self._value(store.value))
        elif (stride := self._stride(target)) is not None:
            self._add_strided_store(target, stride, self._value(store.value))
        elif self._is_gathered(target) and not update_of(store):
            value = self._value(store.value)
            indices, offsets = self._offsets(target)
            self.output.append(Scatter(store.buffer, indices, value, offsets=offsets, mask=self.mask))
        else:
            self._add_lane_stores(store)

    def _add_private_store(self, target: Load, value: Expr) -> None:
        wide = self.arrays[target.buffer.name]
        if self._varies(offset_of(target)):
            self.output.append(Scatter(wide, (ZERO, ZERO), value, offsets=self._lane_offsets(target), mask=self.mask))
            return
        indices = self._lane_row(target).indices
        mask = self.mask if self.may_be_idle and not self._may_speculate(target) else None
        if self.mask and not mask and not self._spares_no_lane(target):
            value = self._blend(self.mask, value, VectorLoad(wide, indices, self.shape, ONE, None))
        self.output.append(VectorStore(wide, indices, value, mask=mask))

    def _add_strided_store(self, target: Load, stride: Index, value: Expr) -> None:
        indices = self._first_indices(target)
        mask = self.mask
        if mask and self._is_in_tile(Load(target.buffer, indices), stride):
            value = self._blend(mask, value, VectorLoad(target.buffer, indices, self.shape, stride, None))
            mask = None
        self.output.append(VectorStore(target.buffer, indices, value, stride=stride, mask=mask))

    def _add_interleaved_stores(self, stores: Sequence[Store]) -> None:
        value, *others = (self._value(store.value) for store in stores)
        buffer, indices = stores[0].buffer, self._first_indices(stores[0].target)
        stride = index(len(stores))
        self.output.append(
            InterleavedStore(buffer, indices, value, stride=stride, mask=self.mask, others=tuple(others))
        )

    def _add_lane_stores(self, store: Store) -> None:
        """Computes the values in vectors, and stores or accumulates them in the order of the iterations."""
        update = update_of(store)
        term = update.term if update else store.value
        is_fused = isinstance(term, FusedProduct)
        factors = [self._named("lanes", self._value(each)) for each in (term.children() if is_fused else [term])]
        mask = self.mask and self._named("mask", self.mask)
        for lane, element in enumerate(self._lane_elements(store.target)):
            values = tuple(Lane(factor, lane) for factor in factors)
            value = FusedProduct("mul", values) if is_fused else values[0]
            own = Store(store.buffer, element.indices, Op(update.combiner, (element, value)) if update else value)
            self.output.append(If(Lane(mask, lane), (own,)) if mask else own)

    def _assign(self, variable: VectorVariable, value: Expr, mask: Expr | None) -> None:
        self.output.append(Assign(variable, self._blend(mask, value, variable) if mask else value))


def _is_long(node: Stmt) -> bool:
    """Tells whether a statement should be skipped if no lane runs it. For one with a jump, that is a must."""
    return contains(Loop, node) or contains(Leave, node) or (isinstance(node, Store) and calls_math(node))
