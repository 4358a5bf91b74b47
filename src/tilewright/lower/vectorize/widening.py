"""Rewrites the body of a vector loop into statements that run several of its iterations at once, one in each lane.

A branch that differs between lanes becomes a mask. A scalar that is private to an iteration becomes a vector variable.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from tilewright.ir.expr import (
    Cast,
    Constraint,
    Junction,
    Load,
    Op,
    Select,
    Within,
    at_least,
    can_fail,
    const,
    guarded_load,
)
from tilewright.ir.index import ONE, ZERO, Compound, Expr, Index, data_index, index, of_atom
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import N, Node
from tilewright.ir.reductions import reduction_of, update_of
from tilewright.ir.stmt import Axis, Block, Body, Fail, If, Loop, Stmt, Store, read_by
from tilewright.ir.substitute import substitute
from tilewright.lower.multiply_add import FusedProduct
from tilewright.lower.storage import element_count, offset_of
from tilewright.lower.vectorize.nodes import (
    AnyLane,
    Assign,
    Blend,
    Define,
    FirstLanes,
    FromLanes,
    Gather,
    InterleavedStore,
    Lane,
    Prefetch,
    Ramp,
    Scatter,
    VectorLoad,
    VectorShape,
    VectorStore,
    VectorVariable,
    broadcast,
)
from tilewright.lower.vectorize.obstacles import has_varying_data, varies
from tilewright.targets.base import LINE_BYTES, Target

COMPUTED_IN_FLOAT64 = ("sin", "cos", "pow")
"""The functions whose float32 form needs vectors of float64."""

WORD_BYTES = 4

_INDEX_OPERATORS = {"//": "floordiv", "%": "mod", "*": "mul", "min": "min", "max": "max"}


@dataclass(frozen=True)
class Surroundings:
    """Holds what is known at the place where a statement stands."""

    target: Target
    names: Names
    ranges: Ranges
    tiles: frozenset[str] = frozenset()
    """The arrays in register memory that no other thread sees."""
    prefetches: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """For each array that is prefetched, the loop and the distance in its iterations."""
    is_repeated: bool = False
    """Whether it is inside a loop."""
    is_rare: bool = False
    """Whether it is on an unlikely path, where short code counts for more than speed."""

    def inside(self, axes: Sequence[Axis]) -> "Surroundings":
        """Returns the same with the ranges of further loop variables."""
        return replace(self, ranges={**self.ranges, **ranges_of(axes)})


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
        case Cast(_, Index() as value) if _fits_32_bits(value, ranges):
            yield INT32.itemsize
            children = ()
        case Op(operator) if operator in COMPUTED_IN_FLOAT64 and node.dtype == FLOAT32:
            yield 8
            children = node.children()
        case _:
            children = node.children()
    if isinstance(node, Expr):
        yield node.dtype.itemsize
    for child in children:
        yield from element_sizes(child, name, private, ranges)


def interleaved_stores(body: Body, name: str) -> list[Store]:
    """Returns the first statements of a body, if they fill one word with narrow elements in each step of a loop."""
    first = body[0]
    if not isinstance(first, Store) or first.buffer.dtype.itemsize >= WORD_BYTES or first.buffer.dtype == BOOL:
        return []
    count = WORD_BYTES // first.buffer.dtype.itemsize
    stores = [node for node in body[:count] if isinstance(node, Store) and node.buffer == first.buffer]
    start = offset_of(first.target)
    if [offset_of(store.target) - start for store in stores] != [*map(index, range(count))]:
        return []
    is_plain = not read_by(start) and not can_fail(*stores) and first.buffer.name not in read_by(*stores)
    return stores if is_plain and start.coefficient(name) == count else []


def _is_gathered(node: Node, name: str, private: frozenset[str]) -> bool:
    return isinstance(node, Index) and has_varying_data(node, name, private)


def _fits_32_bits(value: Index, ranges: Ranges) -> bool:
    return not read_by(value) and max(map(abs, interval(value, ranges))) < 1 << 30


@dataclass(frozen=True)
class Widening:
    """Builds the vector statements for the iterations of the loop over `name` from `first` on."""

    around: Surroundings
    name: str
    first: Index
    shape: VectorShape
    totals: Mapping[Load, VectorVariable]
    """The partial results of each element that the loop reduces into. Other updates are done lane by lane."""
    mask: Expr | None = None
    """The lanes that run, if not all do."""
    may_be_idle: bool = False
    """Whether it is possible that no lane runs."""
    private: dict[str, VectorVariable] = field(default_factory=dict)
    checked: dict[tuple[Within, Expr | None], Expr] = field(default_factory=dict)
    """The values that the present statement has checked already, under each mask."""
    output: list[Stmt] = field(default_factory=list)

    def widened(self, body: Body, temporaries: Sequence[Buffer] = (), stop: Index | None = None) -> Body:
        """Returns the vector form of some statements. With `stop`, only the iterations before that one run."""
        inner = replace(self, output=[])
        if stop is not None:
            inner = replace(inner, mask=inner._defined("inside", FirstLanes(self.shape, BOOL, stop - self.first)))
        inner._add_body(body, temporaries)
        return tuple(inner.output)

    # Statements

    def _add_body(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None:
        for buffer in temporaries:
            self.private[buffer.name] = self._defined(buffer.name, broadcast(const(0, buffer.dtype), self.shape))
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
            case Store(_, _, Select(condition, then, otherwise)) if not self._varies(condition):
                self._add_statement(If(condition, (replace(node, value=then),), (replace(node, value=otherwise),)))
            case Store():
                self._add_store(node)
            case If(condition, then, otherwise) if self._varies(condition):
                chosen = self._defined("mask", self._value(condition))
                self._under(chosen)._add_body(then)
                self._under(_inverse(chosen))._add_body(otherwise)
            case If(condition, then, otherwise):
                self.output.append(If(self._uniform(condition), self.widened(then), self.widened(otherwise)))
            case Loop([axis], body):
                inner = self if has_data_bounds(node) else replace(self, around=self.around.inside([axis]))
                bounds = Axis(axis.name, self._uniform_index(axis.start), self._uniform_index(axis.stop))
                self.output.append(Loop((bounds,), inner.widened(body, node.temporaries)))
            case Block():
                self._add_body(node.body, node.temporaries)
            case Fail():
                self._add_failure(node)

    def _add_failure(self, node: Fail) -> None:
        self.output.append(If(AnyLane(self.mask), (node,)) if self.mask else node)

    def _add_store(self, store: Store) -> None:
        target = store.target
        if (total := self.totals.get(target)) and (reduction := reduction_of(store)):
            total = replace(total, shape=self.shape)
            self._assign(total, Op(reduction.combiner, (total, self._value(reduction.term))))
        elif variable := self.private.get(store.buffer.name):
            self._assign(variable, self._value(store.value))
        elif (stride := self._stride(target)) is not None:
            self._add_strided_store(target, stride, self._value(store.value))
        elif self._is_gathered(target) and not update_of(store):
            value = self._value(store.value)
            indices, offsets = self._offsets(target)
            self.output.append(Scatter(store.buffer, indices, value, offsets=offsets, mask=self.mask))
        else:
            self._add_lane_stores(store)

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

    def _assign(self, variable: VectorVariable, value: Expr) -> None:
        self.output.append(Assign(variable, self._blend(self.mask, value, variable) if self.mask else value))

    def _blend(self, mask: Expr, then: Expr, otherwise: Expr) -> Expr:
        return Blend(self.shape, then.dtype, mask, then, otherwise)

    def _defined(self, stem: str, value: Expr) -> VectorVariable:
        variable = VectorVariable(self.shape, value.dtype, self.around.names.value(stem))
        self.output.append(Define(variable, value))
        return variable

    def _named(self, stem: str, value: Expr) -> VectorVariable:
        """Returns the value as a variable, so that one statement can use it several times."""
        return value if isinstance(value, VectorVariable) else self._defined(stem, value)

    def _under(self, mask: Expr) -> "Widening":
        return replace(self, mask=Op("bitand", (self.mask, mask)) if self.mask else mask, may_be_idle=True)

    # Values

    def _varies(self, expr: Expr) -> bool:
        return varies(expr, self.name, self.private)

    def _value(self, expr: Any) -> Expr:
        if not self._varies(expr):
            return broadcast(self._uniform(expr), self.shape)
        match expr:
            case Index():
                return self._index(expr)
            case Load():
                return self.private.get(expr.buffer.name) or self._load(expr)
            case Cast(dtype, Index() as inner) if _fits_32_bits(inner, self.around.ranges):
                narrow = self._index(inner, is_narrow=True)
                return narrow if dtype == INT32 else Cast(dtype, narrow)
            case Cast() | Op():
                return expr.map(self._value)
            case Select(condition, then, otherwise) if guarded_load(expr) and not self._varies(condition):
                return Select(condition, self._value(then), self._value(otherwise))
            case Select(condition, then, otherwise):
                chosen = self._named("mask", self._value(condition))
                return self._blend(chosen, self._lazily(chosen, then), self._lazily(_inverse(chosen), otherwise))
            case Junction():
                return self._junction(expr)
            case Constraint():
                return self._constraint(expr)
            case Within():
                return self._checked(expr)
        raise TypeError(f"cannot vectorize {expr!r}")

    def _junction(self, junction: Junction) -> Expr:
        result = self._value(junction.operands[0])
        for operand in junction.operands[1:]:
            if not self._may_speculate(operand):
                result = self._named("mask", result)
            later = self._lazily(result if junction.word == "and" else _inverse(result), operand)
            result = Op("bitand" if junction.word == "and" else "bitor", (result, later))
        return result

    def _constraint(self, constraint: Constraint) -> Expr:
        value = constraint.index
        if has_varying_data(value, self.name, self.private):
            return Op("eq" if constraint.equality else "ge", (self._index(value), broadcast(ZERO, self.shape)))
        value = self._uniform_index(value)
        if not value.coefficient(self.name):
            return FromLanes(self.shape, BOOL, self._each_lane(replace(constraint, index=value)))
        if constraint.equality:
            return Op("bitand", (self._value(at_least(value, 0)), self._value(at_least(0, value))))
        starts, stops = variable_bounds([value], self.name)
        before = FirstLanes(self.shape, BOOL, simplify([*starts, *stops][0] - self.first, self.around.ranges))
        return _inverse(before) if starts else before

    def _checked(self, check: Within) -> Expr:
        """Stops the kernel if a lane that runs fails the check, before anything uses the value."""
        if known := self.checked.get((check, self.mask)):
            return known
        value = self.checked[check, self.mask] = self._named("checked", self._value(check.value))
        sides = Op("le", (self._value(check.low), value)), Op("le", (value, self._value(check.high)))
        self._under(self._defined("outside", _inverse(Op("bitand", sides))))._add_failure(Fail(check.failure))
        return value

    def _lazily(self, mask: Expr, expr: Expr) -> Expr:
        """Widens a value that only the lanes of a mask need."""
        return (self if self._may_speculate(expr) else self._under(mask))._value(expr)

    def _may_speculate(self, expr: Node) -> bool:
        """Tells whether a value may be computed where the program would skip it."""
        if can_fail(expr):
            return False
        if not read_by(expr):
            return True
        if isinstance(expr, Load) and expr.buffer.name not in self.private:
            ranges = self.around.ranges
            limits = zip(expr.indices, expr.buffer.shape, strict=True)
            is_inside = all(interval(n, ranges)[0] >= 0 and interval(size - n, ranges)[0] > 0 for n, size in limits)
            if not is_inside:
                return False
        return all(map(self._may_speculate, expr.children()))

    def _uniform(self, expr: Expr) -> Expr:
        """Returns a scalar that all lanes share. It loads and checks nothing unless some lane runs."""
        if not self.mask or not self.may_be_idle or self._may_speculate(expr):
            return expr
        return Select(AnyLane(self.mask), expr, const(0, expr.dtype))

    def _uniform_index(self, value: Index) -> Index:
        """Does the same for the data in an index, none of which may vary."""
        if not read_by(value):
            return value
        return value.map(lambda part: self._uniform_index(part) if isinstance(part, Index) else self._uniform(part))

    def _index(self, value: Index, is_narrow: bool = False) -> Expr:
        dtype = INT32 if is_narrow else INT64
        if has_varying_data(value, self.name, self.private):
            return self._data_index(value)
        value = self._uniform_index(value)
        if (step := value.coefficient(self.name)) is not None:
            return Ramp(self.shape, dtype, self._at(value, 0), step)
        return FromLanes(self.shape, dtype, self._each_lane(value))

    def _data_index(self, value: Index) -> Expr:
        """Computes an index with vector arithmetic."""
        terms = []
        for atom, factor in value.terms:
            if isinstance(atom, Compound) and has_varying_data(of_atom(atom), self.name, self.private):
                value -= of_atom(atom) * factor
                term = self._compound(atom)
                terms.append(term if factor == 1 else Op("mul", (term, broadcast(index(factor), self.shape))))
        if value != ZERO:
            terms.append(self._value(value))
        return _folded("add", terms)

    def _compound(self, atom: Compound) -> Expr:
        if atom.form == "data":
            return self._value(atom.operands[0])
        operands = [self._value(operand) for operand in atom.operands]
        if atom.form in ("//", "%") and atom.indices[1].terms:
            operands[1] = Op("max", (operands[1], broadcast(ONE, self.shape)))
        return _folded(_INDEX_OPERATORS[atom.form], operands)

    def _at(self, node: N, lane: int) -> N:
        """Returns an expression as it is in the iteration of one lane."""
        if not lane and self.first.name == self.name:
            return node
        return simplify(substitute(node, {self.name: self.first + lane}), self.around.ranges)

    def _each_lane(self, node: N) -> tuple[N, ...]:
        return tuple(self._at(node, lane) for lane in range(self.shape.width))

    # Accesses

    def _load(self, element: Load) -> Expr:
        if (stride := self._stride(element)) is not None:
            first = Load(element.buffer, self._first_indices(element))
            if not self.mask and stride == ONE:
                self._add_prefetches(first)
            mask = self.mask if self.mask and not self._is_in_tile(first, stride) else None
            return VectorLoad(first.buffer, first.indices, self.shape, stride, mask)
        if read_by(*element.indices):
            indices, offsets = self._offsets(element)
            return Gather(element.buffer, indices, self.shape, offsets, self.mask)
        lanes: Sequence[Expr] = self._each_lane(element)
        if self.mask:
            mask = self._named("mask", self.mask)
            lanes = [Select(Lane(mask, n), each, const(0, element.dtype)) for n, each in enumerate(lanes)]
        return FromLanes(self.shape, element.dtype, tuple(lanes))

    def _is_gathered(self, element: Load) -> bool:
        return any(has_varying_data(value, self.name, self.private) for value in element.indices)

    def _stride(self, element: Load) -> Index | None:
        """Returns the distance in memory between the elements of two neighbouring lanes, unless it varies or is 0."""
        if self._is_gathered(element):
            return None
        steps = [value.coefficient(self.name) for value in element.indices]
        if None not in steps:
            stride = offset_of(Load(element.buffer, tuple(index(step or 0) for step in steps)))
        else:
            # The quotients and remainders of a layout may add up to something linear.
            stride = index(simplify(offset_of(element), self.around.ranges).coefficient(self.name) or 0)
        return None if stride == ZERO else stride

    def _first_indices(self, element: Load) -> tuple[Index, ...]:
        return tuple(self._uniform_index(self._at(value, 0)) for value in element.indices)

    def _offsets(self, element: Load) -> tuple[tuple[Index, ...], Expr]:
        """Splits an address into the indices that all lanes share, and a vector of offsets from there."""
        shared = tuple(ZERO if read_by(value) or self._varies(value) else value for value in element.indices)
        return shared, self._value(offset_of(element) - offset_of(Load(element.buffer, shared)))

    def _lane_elements(self, element: Load) -> Sequence[Load]:
        axes: list[Sequence[Index]] = []
        for value in element.indices:
            if read_by(value):
                vector = self._named("position", self._value(value))
                axes.append([data_index(Lane(vector, lane)) for lane in range(self.shape.width)])
            else:
                axes.append(self._each_lane(value))
        return [Load(element.buffer, tuple(axis[lane] for axis in axes)) for lane in range(self.shape.width)]

    def _is_in_tile(self, first: Load, stride: Index) -> bool:
        """Tells whether a whole vector lies in this thread's registers, where touching other lanes does no harm."""
        if first.buffer.name not in self.around.tiles or stride != ONE:
            return False
        return offset_of(first).constant in range(element_count(first.buffer).offset - self.shape.width + 1)

    def _add_prefetches(self, first: Load) -> None:
        """Prefetches once for each cache line, as far as the position in the loop tells."""
        if first.buffer.name not in self.around.prefetches or read_by(*first.indices):
            return
        name, distance = self.around.prefetches[first.buffer.name]
        later = substitute(offset_of(first), {name: index(name) + distance})
        for lane in range(0, self.shape.width, self.shape.lanes):
            if (self.first.offset + lane) * first.dtype.itemsize % LINE_BYTES == 0:
                self.output.append(Prefetch(first.buffer, later + lane))


def _inverse(mask: Expr) -> Expr:
    return mask.operands[0] if isinstance(mask, Op) and mask.name == "not" else Op("not", (mask,))


def _folded(name: str, values: Sequence[Expr]) -> Expr:
    return reduce(lambda total, value: Op(name, (total, value)), values)
