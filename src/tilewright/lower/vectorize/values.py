"""Rewrites the expressions of a vector loop into vectors, with the loads and the checks that these take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.dtypes import BOOL, DTYPES, INT32, INT64
from tilewright.ir.expr import (
    Cast,
    Constraint,
    Exact,
    Failure,
    Junction,
    Load,
    Op,
    Select,
    Within,
    at_least,
    can_fail,
    const,
    constant_value,
    guarded_load,
    negation,
)
from tilewright.ir.index import ONE, ZERO, Compound, Expr, Index, data_index, index, of_atom
from tilewright.ir.names import Names
from tilewright.ir.node import N, Node
from tilewright.ir.stmt import Axis, Body, Fail, If, Stmt, read_by
from tilewright.ir.substitute import substitute
from tilewright.lower.storage import element_count, offset_of
from tilewright.lower.vectorize.divergence import Divergence
from tilewright.lower.vectorize.nodes import (
    AnyLane,
    Assign,
    Blend,
    Define,
    FirstLanes,
    FromLanes,
    Gather,
    Lane,
    LikelyIf,
    Prefetch,
    Ramp,
    VectorLoad,
    VectorShape,
    VectorVariable,
    broadcast,
)
from tilewright.lower.vectorize.obstacles import has_varying_data, varies
from tilewright.targets.base import LINE_BYTES, Target

_UNSIGNED = DTYPES["uint64"]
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


def fits_32_bits(value: Index, ranges: Ranges) -> bool:
    """Tells whether an index can be computed in lanes of int32."""
    return not read_by(value) and max(map(abs, interval(value, ranges))) < 1 << 30


@dataclass(frozen=True)
class VectorValues:
    """Builds the vectors for the iterations of the loop over `name` from `first` on."""

    around: Surroundings
    name: str
    first: Index
    shape: VectorShape
    divergence: Divergence
    stop: Index | None = None
    """The end of the loop, if the lanes may pass it."""
    inside: Expr | None = None
    """The lanes before that end."""
    mask: Expr | None = None
    """The lanes that run, if not all do."""
    may_be_idle: bool = False
    """Whether it is possible that no lane runs."""
    variables: dict[str, VectorVariable] = field(default_factory=dict)
    """What each varying scalar has become."""
    arrays: dict[str, Buffer] = field(default_factory=dict)
    """What each private array has become: one with a row for each element, and a column for each lane."""
    checked: dict[tuple[Expr, Expr | None], Expr] = field(default_factory=dict)
    """The values that the present statement has checked already, under each mask."""
    output: list[Stmt] = field(default_factory=list)

    def _add_failure(self, node: Fail) -> None:
        self.output.append(If(AnyLane(self.mask), (node,)) if self.mask else node)

    def _blend(self, mask: Expr, then: Expr, otherwise: Expr) -> Expr:
        return Blend(self.shape, then.dtype, mask, then, otherwise)

    def _defined(self, stem: str, value: Expr) -> VectorVariable:
        variable = VectorVariable(self.shape, value.dtype, self.around.names.value(stem))
        self.output.append(Define(variable, value))
        return variable

    def _named(self, stem: str, value: Expr) -> VectorVariable:
        """Returns the value as a variable, so that one statement can use it several times."""
        return value if isinstance(value, VectorVariable) else self._defined(stem, value)

    def _under(self, mask: Expr) -> Self:
        return replace(self, mask=Op("bitand", (self.mask, mask)) if self.mask else mask, may_be_idle=True)

    # Values

    def _varies(self, expr: Expr) -> bool:
        return varies(expr, self.name, self.divergence.varying)

    def _has_varying_data(self, value: Index) -> bool:
        return has_varying_data(value, self.name, self.divergence.varying)

    def _value(self, expr: Any) -> Expr:
        if not self._varies(expr):
            return broadcast(self._uniform(expr), self.shape)
        match expr:
            case Index():
                return self._index(expr)
            case Load():
                return self.variables.get(expr.buffer.name) or self._load(expr)
            case Cast(dtype, Index() as inner) if fits_32_bits(inner, self.around.ranges):
                narrow = self._index(inner, is_narrow=True)
                return narrow if dtype == INT32 else Cast(dtype, narrow)
            case Op("wrap", (Within(inner, low, high) as check, Index() as n)) if (low, high) == (-n, n - 1):
                return self._once(expr, lambda: self._position(check, n))
            case Cast() | Op():
                return expr.map(self._value)
            case Select(condition, then, otherwise) if guarded_load(expr) and not self._varies(condition):
                return Select(condition, self._value(then), self._value(otherwise))
            case Select(condition, then, otherwise):
                chosen = self._named("mask", self._value(condition))
                return self._blend(chosen, self._lazily(chosen, then), self._lazily(inverse(chosen), otherwise))
            case Junction():
                return self._junction(expr)
            case Constraint():
                return self._constraint(expr)
            case Within():
                return self._once(expr, lambda: self._in_range(self._value(expr.value), expr))
            case Exact():
                return self._once(expr, lambda: self._exact(expr))
        raise TypeError(f"cannot vectorize {expr!r}")

    def _junction(self, junction: Junction) -> Expr:
        result = self._value(junction.operands[0])
        for operand in junction.operands[1:]:
            if not self._may_speculate(operand):
                result = self._named("mask", result)
            later = self._lazily(result if junction.word == "and" else inverse(result), operand)
            result = Op("bitand" if junction.word == "and" else "bitor", (result, later))
        return result

    def _constraint(self, constraint: Constraint) -> Expr:
        value = constraint.index
        if self._has_varying_data(value):
            return Op("eq" if constraint.equality else "ge", (self._index(value), broadcast(ZERO, self.shape)))
        value = self._uniform_index(value)
        if not value.coefficient(self.name):
            return FromLanes(self.shape, BOOL, self._each_lane(replace(constraint, index=value)))
        if constraint.equality:
            return Op("bitand", (self._value(at_least(value, 0)), self._value(at_least(0, value))))
        starts, stops = variable_bounds([value], self.name)
        before = FirstLanes(self.shape, BOOL, simplify([*starts, *stops][0] - self.first, self.around.ranges))
        return inverse(before) if starts else before

    def _once(self, check: Expr, checking: Callable[[], Expr]) -> Expr:
        if (check, self.mask) not in self.checked:
            self.checked[check, self.mask] = checking()
        return self.checked[check, self.mask]

    def _fail_in(self, lanes: Expr, failure: Failure) -> None:
        """Stops the kernel if one of some lanes runs, before anything uses its value."""
        self._under(self._defined("failing", lanes))._add_failure(Fail(failure))

    def _in_range(self, vector: Expr, check: Within) -> Expr:
        value = self._named("checked", vector)
        sides = Op("le", (self._value(check.low), value)), Op("le", (value, self._value(check.high)))
        self._fail_in(inverse(Op("bitand", sides)), check.failure)
        return value

    def _position(self, check: Within, length: Index) -> Expr:
        """Checks and wraps an index. One comparison finds the lanes that need either."""
        position = self._defined("position", self._value(check.value))
        is_unusual = Op("ge", (Cast(_UNSIGNED, position), Cast(_UNSIGNED, self._value(length))))
        rare = replace(self, output=[])
        wrapped = Op("wrap", (rare._in_range(position, check), self._value(length)))
        self._add_rare(is_unusual, (*rare.output, Assign(position, wrapped)))
        return position

    def _add_rare(self, lanes: Expr, body: Body) -> None:
        mask = self._under(lanes).mask
        assert mask
        self.output.append(LikelyIf(negation(AnyLane(mask)), (), body))

    def _exact(self, exact: Exact) -> Expr:
        """Computes with Python's integers. Sums show an overflow in their signs, and small factors have none."""
        first, second = (self._named("operand", self._value(operand)) for operand in exact.operands)
        result = self._defined("exact", Op(exact.name, (first, second)))
        if exact.name in ("add", "sub"):
            turned = Op("bitxor", (second, result if exact.name == "add" else first))
            signs = Op("bitand", (Op("bitxor", (first, result)), turned))
            self._fail_in(Op("lt", (signs, self._value(ZERO))), exact.failure)
            return result
        rare = replace(self, output=[])
        rare._defined("checked", rare._by_lane(lambda n: replace(exact, operands=(Lane(first, n), Lane(second, n)))))
        if exact.name != "mul":
            self.output.extend(rare.output)
            return result
        bounds = [(1 << 62) // max(abs(constant_value(other) or 1 << 31), 1) for other in exact.operands[::-1]]
        is_large = (
            Op("gt", (Cast(_UNSIGNED, Op("abs", (factor,))), self._value(const(bound, _UNSIGNED))))
            for factor, operand, bound in zip((first, second), exact.operands, bounds, strict=True)
            if constant_value(operand) is None
        )
        self._add_rare(_folded("bitor", list(is_large)), tuple(rare.output))
        return result

    def _by_lane(self, scalar: Callable[[int], Expr]) -> Expr:
        """Returns the vector of a scalar expression for each lane, which only the lanes that run evaluate."""
        lanes = [scalar(lane) for lane in range(self.shape.width)]
        if self.mask:
            mask = self._named("mask", self.mask)
            lanes = [Select(Lane(mask, n), each, const(0, each.dtype)) for n, each in enumerate(lanes)]
        return FromLanes(self.shape, lanes[0].dtype, tuple(lanes))

    def _lazily(self, mask: Expr, expr: Expr) -> Expr:
        """Widens a value that only the lanes of a mask need."""
        return (self if self._may_speculate(expr) else self._under(mask))._value(expr)

    def _may_speculate(self, expr: Node) -> bool:
        """Tells whether a value may be computed where the program would skip it."""
        if can_fail(expr):
            return False
        if not read_by(expr):
            return True
        if isinstance(expr, Load):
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
        if self._has_varying_data(value):
            return self._data_index(value)
        value = self._uniform_index(value)
        if (step := value.coefficient(self.name)) is not None:
            return Ramp(self.shape, dtype, self._at(value, 0), step)
        return FromLanes(self.shape, dtype, self._each_lane(value))

    def _data_index(self, value: Index) -> Expr:
        """Computes an index with vector arithmetic."""
        terms = []
        rest = []
        for atom, factor in value.terms:
            if isinstance(atom, Compound) and self._has_varying_data(of_atom(atom)):
                term = self._compound(atom)
                terms.append(term if factor == 1 else Op("mul", (term, broadcast(index(factor), self.shape))))
            else:
                rest.append((atom, factor))
        if rest or value.offset:
            terms.append(self._value(Index(tuple(rest), value.offset)))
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
        if self.mask is not self.inside and self._may_speculate(element):
            return replace(self, mask=self.inside, may_be_idle=False)._load(element)
        if wide := self.arrays.get(element.buffer.name):
            if self._varies(offset_of(element)):
                return self._gather(Load(wide, (ZERO, ZERO)), self._lane_offsets(element))
            first = self._lane_row(element)
            return VectorLoad(wide, first.indices, self.shape, ONE, self.mask if self.may_be_idle else None)
        stride = self._stride(element)
        if stride is not None:
            first = Load(element.buffer, self._first_indices(element))
            if not self.mask and stride == ONE:
                self._add_prefetches(first)
            mask = self.mask if self.mask and not self._is_in_tile(first, stride) else None
            return VectorLoad(first.buffer, first.indices, self.shape, stride, mask)
        if read_by(*element.indices):
            indices, offsets = self._offsets(element)
            return self._gather(Load(element.buffer, indices), offsets)
        return self._by_lane(self._each_lane(element).__getitem__)

    def _gather(self, base: Load, offsets: Expr) -> Expr:
        """Has the idle lanes read the element at `base`, which exists if any lane runs. That is cheaper than a mask."""
        if self.mask:
            offsets = self._blend(self.mask, offsets, self._value(ZERO))
        gather = Gather(base.buffer, base.indices, self.shape, self._named("offsets", offsets))
        if not self.mask or not self.may_be_idle or self._may_speculate(base):
            return gather
        return Select(AnyLane(self.mask), gather, broadcast(const(0, base.dtype), self.shape))

    def _lane_row(self, element: Load) -> Load:
        """Returns the first lane's copy of an element of a private array."""
        return Load(self.arrays[element.buffer.name], (self._uniform_index(offset_of(element)), ZERO))

    def _lane_offsets(self, element: Load) -> Expr:
        """Returns where each lane's own element of a private array lies."""
        return Op("add", (self._value(offset_of(element) * self.shape.width), Ramp(self.shape, INT64, ZERO, 1)))

    def _is_gathered(self, element: Load) -> bool:
        return any(map(self._has_varying_data, element.indices))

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


def inverse(mask: Expr) -> Expr:
    """Returns the mask of the other lanes."""
    return mask.operands[0] if isinstance(mask, Op) and mask.name == "not" else Op("not", (mask,))


def _folded(name: str, values: Sequence[Expr]) -> Expr:
    return reduce(lambda total, value: Op(name, (total, value)), values)
