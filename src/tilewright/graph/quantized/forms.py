"""Recognizes the formulas that turn 8-bit integers into floats, and floats into 8-bit integers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilewright.arrays.shapes import Shape
from tilewright.arrays.terms import Term
from tilewright.graph.folding import evaluated
from tilewright.graph.values import Graph, Value
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT32, INT32, DType, is_integer, limits
from tilewright.ir.expr import (
    Cast,
    Const,
    Load,
    Op,
    Select,
    can_fail,
    cast_to,
    const,
    constant_value,
    is_affine,
    select,
)
from tilewright.ir.index import ONE, Expr, has_data
from tilewright.ir.substitute import substitute

MAX_DEPTH = 12
"""How many operators a form is looked for behind."""
_MAX_SCALE = 2.0**40


def is_byte(dtype: DType) -> bool:
    """Tells whether a type is int8 or uint8."""
    return is_integer(dtype) and dtype.itemsize == 1


def other_sign(dtype: DType) -> DType:
    """Returns int8 for uint8, and uint8 for int8."""
    return np.dtype(np.int8 if dtype.kind == "u" else np.uint8)


def flipped(byte: Expr) -> Expr:
    """Flips the sign bit of a byte, which moves it by 128 into the range of the other type."""
    if isinstance(byte, Const):
        return const(int(byte.value) ^ 128, other_sign(byte.dtype))
    return unflipped(byte) or Cast(other_sign(byte.dtype), Op("bitxor", (byte, const(128, byte.dtype))))


def unflipped(byte: Expr | None) -> Expr | None:
    """Returns the byte that another is `flipped` from, if there is one."""
    match byte:
        case Cast(dtype, Op("bitxor", (source, mask))) if dtype == other_sign(source.dtype):
            return source if mask == const(128, source.dtype) and is_byte(source.dtype) else None
    return None


@dataclass(frozen=True)
class Dequantized:
    """The number `raw - zero`, times some `scales`. The first two are bytes of one type."""

    raw: Expr
    zero: Expr
    scales: tuple[Expr, ...] = ()

    @property
    def has_zero(self) -> bool:
        """Whether its zero point may be another number than 0."""
        return self.zero != const(0, self.zero.dtype)

    @property
    def centered(self) -> Term:
        """The number without its scales, in int32."""
        raw = Term(self.raw).astype(INT32)
        return raw - Term(self.zero).astype(INT32) if self.has_zero else raw

    def map(self, change: Callable[[Expr], Expr]) -> "Dequantized":
        """Changes all its parts alike."""
        return Dequantized(change(self.raw), change(self.zero), tuple(map(change, self.scales)))


@dataclass(frozen=True)
class Quantized:
    """The integer from `low` to `high` that is nearest to `rint(steps) + zero`. These two are floats."""

    steps: Expr
    zero: Expr
    dtype: DType
    low: int
    high: int

    @property
    def formula(self) -> Expr:
        """The expression that computes it. A NaN becomes the least."""
        whole = Term(self.steps).apply("rint")
        whole = whole if constant_value(self.zero) == 0 else whole + Term(self.zero)
        return whole.apply("fmax", self.low).apply("min", self.high).astype(self.dtype).expr

    def flipped(self) -> "Quantized":
        """Returns the same with its sign bit flipped. Its zero point must be a constant."""
        assert isinstance(self.zero, Const)
        shift = 128 if self.dtype.kind == "i" else -128
        zero = const(self.zero.value + shift, self.zero.dtype)
        return Quantized(self.steps, zero, other_sign(self.dtype), self.low + shift, self.high + shift)

    def byte_for(self, steps: Expr) -> int:
        """Computes it for other steps, which like its zero point must be constant."""
        return int(evaluated(replace(self, steps=steps).formula, (), None, (), {}))


def as_quantized(value: Value) -> Quantized | None:
    """Returns the parts of a value's formula, if it rounds a float and saturates to a byte."""
    match None if value.combiner else value.formula:
        case Cast(dtype, Op("min", (Op("fmax", (whole, Const(low))), Const(high)))) if is_byte(dtype):
            match whole:
                case Op("rint", (steps,)):
                    return Quantized(steps, const(0, steps.dtype), dtype, int(low), int(high))
                case Op("add", (Op("rint", (steps,)), zero)):
                    return Quantized(steps, zero, dtype, int(low), int(high))
    return None


class Forms:
    """Finds out about the expressions in the formula of one value, its `owner`, and adds the values that replace them.

    It looks only through constants and values with the owner's guard.
    """

    def __init__(self, graph: Graph, owner: Value) -> None:
        self.graph = graph
        self.owner = owner
        self._found: dict[Value, Dequantized | None] = {}

    def source(self, element: Expr) -> Value | None:
        """Returns the value that an expression loads, if its formula could stand there instead."""
        if not isinstance(element, Load) or can_fail(element) or any(map(has_data, element.indices)):
            return None
        value = self.graph.values[element.buffer.name]
        value = value.folded_from or value
        is_near = value.is_constant or value.guard == self.owner.guard
        return value if is_near and value.formula is not None and not value.overwrites else None

    def is_constant(self, element: Expr) -> bool:
        """Tells whether an expression reads only constants."""
        return all(value.is_constant for value in self.graph.read_by(element))

    def is_fixed(self, element: Expr) -> bool:
        """Tells whether an expression could be a load of a constant."""
        axes = {name for name, extent in self.owner.axes.items() if not extent.terms}
        return element.variables <= axes and self.is_constant(element)

    def shape_of(self, element: Term) -> Shape:
        """Returns the owner's shape with only the axes that an expression varies along."""
        return tuple(n if f"i{axis}" in element.expr.variables else ONE for axis, n in enumerate(self.owner.shape))

    def numbers(self, element: Term) -> Array:
        """Computes a fixed expression."""
        return self.graph.elements(self.graph.define(self.shape_of(element), element.expr))

    def folded(self, element: Term) -> Term:
        """Replaces an expression by a load of a constant, if it is fixed."""
        if not self.is_fixed(element.expr):
            return element
        numbers = self.numbers(element)
        if numbers.size and np.all(numbers == numbers.flat[0]):
            return Term(const(numbers.flat[0], element.dtype))
        return self.graph.define(self.shape_of(element), element.expr).broadcast(self.owner.own)

    def is_moderate(self, scale: Expr) -> bool:
        """Tells whether a scale is fixed, and so far from the ends of float32's range that a few can be combined."""
        if not self.is_fixed(scale):
            return False
        sizes = np.abs(self.numbers(Term(scale)))
        return bool(np.all(sizes <= _MAX_SCALE) and np.all(sizes >= 1 / _MAX_SCALE))

    def dequantized(self, element: Expr, depth: int = MAX_DEPTH) -> Dequantized | None:
        """Writes an expression as a dequantized byte. A view of such numbers becomes the same view of the bytes."""
        find = partial(self.dequantized, depth=depth)
        match element if element.dtype in (INT32, FLOAT32) else None:
            case Cast(_, byte) if is_byte(byte.dtype):
                return Dequantized(byte, const(0, byte.dtype))
            case Cast(_, inner) if inner.dtype == INT32:
                return find(inner)
            case Op("sub", (first, second)) if element.dtype == INT32 and (form := find(first)) and not form.has_zero:
                zero = self._byte(second, form.raw.dtype)
                return Dequantized(form.raw, zero) if zero else None
            case Op("mul", (first, second)) if element.dtype == FLOAT32:
                for number, scale in (first, second), (second, first):
                    if isinstance(scale, Load | Const) and not can_fail(scale) and (form := find(number)):
                        return Dequantized(form.raw, form.zero, (*form.scales, scale))
            case Select(condition, then, otherwise) if is_affine(condition) and (form := find(then)):
                padding = Dequantized(form.zero, form.zero, form.scales)
                other = padding if otherwise == const(0, element.dtype) else find(otherwise)
                is_uniform = all(condition.variables.isdisjoint(each.variables) for each in (form.zero, *form.scales))
                if other and is_uniform and (other.zero, other.scales) == (form.zero, form.scales):
                    return Dequantized(select(condition, form.raw, other.raw), form.zero, form.scales)
            case Load(_, indices) if depth and (value := self.source(element)) and not value.combiner:
                if value not in self._found:
                    self._found[value] = self._of_value(value, depth - 1)
                if form := self._found[value]:
                    return form.map(partial(substitute, values={f"i{n}": at for n, at in enumerate(indices)}))
        return None

    def _of_value(self, value: Value, depth: int) -> Dequantized | None:
        assert value.formula is not None
        if not (form := self.dequantized(value.formula, depth)):
            return None
        raw, zero = self.graph.define(value.shape, form.raw), form.zero
        if not raw.is_constant and raw.guard == value.guard and isinstance(source := unflipped(raw.formula), Load):
            return Dequantized(source, flipped(zero), form.scales)
        return Dequantized(raw[value.own].expr, zero, form.scales)

    def _byte(self, number: Expr, dtype: DType) -> Expr | None:
        """Returns an int32 as a byte of a given type, if it is known to be one."""
        match number:
            case Const(value) if limits(dtype)[0] <= value <= limits(dtype)[1]:
                return cast_to(dtype, number)
            case Cast(_, Load(buffer) as byte) if byte.dtype == dtype and not can_fail(byte):
                known = self.graph.values[buffer.name].constant_elements()
                return const(known.flat[0], dtype) if known is not None and np.unique(known).size == 1 else byte
        return None


def rewritable(graph: Graph, values: Iterable[Value]) -> Iterator[Forms]:
    """Goes through the formulas that a run computes outside loops. New values get the label and the guard of each."""
    for value in values:
        if value.formula is not None and not value.is_constant and not any(each.loop for each, _ in value.guard):
            graph.label, graph.operator, graph.guard = value.label, value.operator, value.guard
            yield Forms(graph, value)
    graph.guard = ()


def is_dequantized(graph: Graph, value: Value) -> bool:
    """Tells whether a value's elements are bytes with a zero point and scales."""
    return Forms(graph, value).dequantized(Load(value.buffer, value.own)) is not None
