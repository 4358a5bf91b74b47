"""Prints expressions in JAX, as arrays over an instruction's whole box."""

import keyword
import math
from collections.abc import Sequence

from tilewright.codegen.c.names import Identifiers
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from tilewright.ir.expr import Cast, Const, Constraint, Junction, Load, Op, Select
from tilewright.ir.expr_printer import tuple_text
from tilewright.ir.index import Atom, Expr, Index
from tilewright.ir.node import find
from tilewright.ir.stmt import Axis
from tilewright.lower.accelerator.boxes import StridedIndex, rectangle
from tilewright.lower.accelerator.instructions import is_uniform

_TAKEN = " ".join([*keyword.kwlist, "jax jnp lax pl pltpu kernel call interpret dma erfc slice float _"])
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bitand": "&", "bitor": "|", "bitxor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FORMS = {
    "neg": "(-{0})",
    "not": "(~{0})",
    "invert": "(~{0})",
    "max": "jnp.where({1} > {0}, {1}, {0})",
    "min": "jnp.where({1} < {0}, {1}, {0})",
    "wrap": "jnp.where({0} < 0, {0} + {1}, {0})",
    "erf": "lax.erf({0})",
    "erfc": "erfc({0})",
    "sigmoid": "lax.logistic({0})",
    "pow": "jnp.power({0}, {1})",
    "lshift": "jnp.left_shift({0}, {1})",
    "rshift": "jnp.right_shift({0}, {1})",
    "floordiv": "jnp.where({1} == 0, {0} / {1}, jnp.floor_divide({0}, {1}))",
}
_ON_INTEGERS = {
    "floordiv": "jnp.where({1} == 0, 0, jnp.floor_divide({0}, {1}))",
    "mod": "jnp.where({1} == 0, 0, {0} % {1})",
}


def stored_type(dtype: DType) -> DType:
    """Returns the type in which a TPU holds a value. It moves no bools, and has no 64-bit numbers."""
    return {BOOL: INT32, INT64: INT32, FLOAT64: FLOAT32}.get(dtype, dtype)


def type_text(dtype: DType) -> str:
    """Spells a type in JAX."""
    return "jnp.bool_" if dtype == BOOL else f"jnp.{stored_type(dtype).name}"


class BoxPrinter:
    """Prints expressions over a box. `uniforms` collects what the host computes from a call's numbers."""

    def __init__(self, scalars: frozenset[Buffer]) -> None:
        self.names = Identifiers(_TAKEN)
        self.scalars = scalars
        self.uniforms: dict[Expr, str] = {}
        self.axes: Sequence[Axis] = ()
        """The axes of the current instruction. A value has all of them, and two at least."""

    def shape(self, names: frozenset[str] | None = None) -> list[int]:
        """Returns the shape of a value that depends on some axes of the box, or on all."""
        own = [axis.extent.offset if names is None or axis.name in names else 1 for axis in self.axes]
        return [1] * (2 - len(own)) + own

    def position(self, name: str) -> int:
        """Returns the number that an axis of the box has in a value's shape."""
        return [axis.name for axis in self.axes].index(name) + max(2 - len(self.axes), 0)

    def index(self, value: Index) -> str:
        """Spells an index."""
        terms = [self._atom(atom) if factor == 1 else f"{factor} * {self._atom(atom)}" for atom, factor in value.terms]
        parts = [*terms, str(value.offset)] if value.offset or not terms else terms
        return parts[0] if len(parts) == 1 and not value.terms[1:] and "*" not in parts[0] else f"({' + '.join(parts)})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            if atom not in (axis.name for axis in self.axes):
                return self.names[atom]
            return f"lax.broadcasted_iota(jnp.int32, {numbers(self.shape(frozenset([atom])))}, {self.position(atom)})"
        first, *others = map(self.index, atom.indices)
        for other in others:
            first = (
                f"jnp.{atom.form}imum({first}, {other})"
                if atom.form in ("min", "max")
                else f"({first} {atom.form} {other})"
            )
        return first

    def sides(self, load: Load) -> list[StridedIndex]:
        """Returns how each index of an element moves with the box."""
        sides = rectangle(load, [axis.name for axis in self.axes])
        assert sides is not None
        return sides

    def box(self, load: Load) -> tuple[str, list[int], list[int]]:
        """Returns a reference to what the box touches, its shape, and the order that takes its axes to the box's."""
        extents = {axis.name: axis.extent.offset for axis in self.axes}
        parts = []
        shape = []
        for behind, side in reversed(list(enumerate(reversed(sides := self.sides(load))))):
            size = extents[side.axis] if side.axis else 1
            start = self.index(side.start)
            is_kept = side.axis or behind < 2
            parts.append(f"pl.ds({start}, {size}{f', {side.step}' if side.step > 1 else ''})" if is_kept else start)
            shape += [size] if is_kept else []
        places = [self.position(side.axis) for side in sides if side.axis]
        return (
            f"{self.names[load.buffer.name]}[{', '.join(parts)}]",
            shape,
            sorted(range(len(places)), key=places.__getitem__),
        )

    def load(self, load: Load, shape: Sequence[int] | None = None) -> str:
        """Spells the reading of an array's part of the box."""
        text, own, order = self.box(load)
        if order != sorted(order):
            text = reshaped(text, own, own := [n for n in own if n > 1]) + f".transpose{numbers(order)}"
            own = [own[n] for n in order]
        text = reshaped(text, own, self.shape(load.variables) if shape is None else shape)
        return f"({text} != 0)" if load.dtype == BOOL else text

    def store(self, target: Load, value: str) -> str:
        """Spells the writing of a value that has the target's part of the box."""
        text, own, order = self.box(target)
        shape = self.shape(target.variables)
        if order != sorted(order):
            back = sorted(range(len(order)), key=order.__getitem__)
            long = [n for n in shape if n > 1]
            value = f"{reshaped(value, shape, long)}.transpose{numbers(back)}"
            shape = [long[n] for n in back]
        return f"{text} = {reshaped(value, shape, own)}{'.astype(jnp.int32)' if target.dtype == BOOL else ''}"

    def value(self, value: Expr) -> str:
        """Spells any expression."""
        if is_uniform(value, self.scalars) and find(Load, value):
            name = self.uniforms[value] = self.uniforms.get(value) or self.names.new("number")
            return f"({name}[0] != 0)" if value.dtype == BOOL else f"{name}[0]"
        match value:
            case Index():
                return f"jnp.int32({self.index(value)})"
            case Const(number, dtype):
                return f"{type_text(dtype)}({number if math.isfinite(number) else f'float({str(number)!r})'})"
            case Load():
                return self.load(value)
            case Cast(dtype, inner):
                return f"{self.value(inner)}.astype({type_text(dtype)})"
            case Select(condition, then, otherwise):
                return f"jnp.where({', '.join(map(self.value, (condition, then, otherwise)))})"
            case Constraint(inner, equality):
                left = Index(tuple(term for term in inner.terms if term[1] > 0), max(inner.offset, 0))
                return f"({self.index(left)} {'==' if equality else '>='} {self.index(left - inner)})"
            case Junction(word, operands):
                return f"({(' & ' if word == 'and' else ' | ').join(map(self.value, operands))})"
        assert isinstance(value, Op)
        return operation(value.name, value.operands[0].dtype, list(map(self.value, value.operands)))


def operation(name: str, dtype: DType, operands: Sequence[str]) -> str:
    """Spells an operator on operands of some type."""
    if name in _INFIX:
        return f"({operands[0]} {_INFIX[name]} {operands[1]})"
    form = (_FORMS if is_float(dtype) else _FORMS | _ON_INTEGERS).get(name)
    if form and any(len(operand) > 80 and form.count(f"{{{n}}}") > 1 for n, operand in enumerate(operands)):
        return f"(lambda a, b: {form.format('a', 'b')})({', '.join(operands)})"
    return form.format(*operands) if form else f"jnp.{name}({', '.join(operands)})"


def numbers(values: Sequence[int]) -> str:
    """Spells a tuple of integers."""
    return tuple_text(list(map(str, values)))


def reshaped(text: str, old: Sequence[int], new: Sequence[int]) -> str:
    """Spells a reshape, unless the shapes are equal."""
    return text if list(old) == list(new) else f"{text}.reshape({numbers(new)})"
