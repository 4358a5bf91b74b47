"""Prints expressions in JAX, as arrays over an instruction's whole box."""

import keyword
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tilewright.codegen.c.names import Identifiers
from tilewright.codegen.pallas.layout import WORD, TileLayout, covering, is_multiple, stored_type
from tilewright.codegen.pallas.operations import cast, converted, held_type, operation, selection, type_text, word_type
from tilewright.codegen.pallas.support import FUNCTIONS
from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Cast, Const, Constraint, Junction, Load, Op, Select
from tilewright.ir.expr_printer import tuple_text
from tilewright.ir.index import ZERO, Atom, Expr, Index, least
from tilewright.ir.node import find
from tilewright.lower.accelerator.boxes import StridedIndex, rectangle
from tilewright.lower.accelerator.instructions import is_uniform

_TAKEN = " ".join([*keyword.kwlist, *FUNCTIONS, "jax jnp lax pl pltpu kernel call interpret dma float _"])

Order = Sequence[str | None]
"""The axis of the box that each axis of a value runs along, or None where the value has one element."""


@dataclass(frozen=True)
class _Window:
    """Describes a slice of a buffer that a TPU can load and store, and that holds what the box touches."""

    text: str
    cuts: Sequence[str]
    """The arguments with which `take` and `put` pick the box's elements from it."""
    order: Order


class BoxPrinter:
    """Prints expressions over a box. `uniforms` collects what the host computes from a call's numbers, by type."""

    def __init__(self, scalars: frozenset[Buffer], layout: TileLayout) -> None:
        self.names = Identifiers(_TAKEN)
        self.scalars, self.layout = scalars, layout
        self.uniforms: dict[DType, list[Expr]] = {}
        self.ranges: Ranges = {}
        """The ranges of the loops around the current instruction."""
        self.box: dict[str, int] = {}
        """The extent of each axis of the current instruction. A value has all of them, and two at least."""
        self.largest = 0
        """The bytes of the largest value so far."""

    def order(self, names: Collection[str]) -> Order:
        """Returns the order of a value that depends on some variables."""
        return [*[None] * (2 - len(self.box)), *(name if name in names else None for name in self.box)]

    def extents(self, order: Order) -> list[int]:
        """Returns the shape of a value."""
        return self._noted([self.box[name] if name else 1 for name in order])

    def _noted(self, shape: list[int]) -> list[int]:
        self.largest = max(self.largest, self.layout.room(shape))
        return shape

    def shape(self, names: Collection[str]) -> list[int]:
        """Returns the shape for an operand that depends on some variables.

        A TPU cannot broadcast along sublanes and lanes at once, so one that would need that gets all the rows.
        """
        shape, whole = self.extents(self.order(names)), self.extents(self.order(self.box))
        return [*shape[:-2], whole[-2], 1] if shape[-2:] == [1, 1] and whole[-1] > 1 else shape

    def position(self, name: str) -> int:
        """Returns the number that an axis of the box has in a value's shape."""
        return self.order(self.box).index(name)

    def index(self, value: Index) -> str:
        """Spells an index."""
        terms = [self._atom(atom) if factor == 1 else f"{factor} * {self._atom(atom)}" for atom, factor in value.terms]
        parts = [*terms, str(value.offset)] if value.offset or not terms else terms
        return parts[0] if len(parts) == 1 and not value.terms[1:] and "*" not in parts[0] else f"({' + '.join(parts)})"

    def multiple(self, value: Index, side: int) -> str:
        """Spells an index that is a multiple of a number, so that Mosaic knows it."""
        return f"pl.multiple_of({self.index(value)}, {side})" if value.terms and side > 1 else self.index(value)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            if atom not in self.box:
                return self.names[atom]
            return f"lax.broadcasted_iota(jnp.int32, {numbers(self.shape([atom]))}, {self.position(atom)})"
        first, *others = map(self.index, atom.indices)
        for other in others:
            first = (
                f"jnp.{atom.form}imum({first}, {other})"
                if atom.form in ("min", "max")
                else f"({first} {atom.form} {other})"
            )
        return first

    def _loadable(self, buffer: Buffer, sides: Sequence[StridedIndex]) -> list[bool]:
        """Tells for each axis whether a load or a store can address it as it is."""
        is_word = stored_type(buffer.dtype).itemsize == WORD
        *outer, rows, lanes = (
            side.step <= 1 and (not side.start.terms or is_multiple(side.start, tile))
            for side, tile in zip(sides, self.layout.tile(buffer), strict=True)
        )
        if is_word and self.layout.shape(buffer)[-1] == self.layout.lanes:  # its rows simply follow one another
            return [*(True for _ in outer), True, lanes and all(side.step <= 1 for side in sides)]
        return [*outer, is_word and rows, is_word and lanes]

    def _window(self, load: Load) -> _Window:
        buffer, sides = load.buffer, rectangle(load, self.box)
        assert sides is not None
        parts: list[str] = []
        shape: list[int] = []
        cuts, order = [], []
        limits = zip(self._loadable(buffer, sides), self.layout.tile(buffer), self.layout.shape(buffer), strict=True)
        for side, (is_loadable, tile, extent) in zip(sides, limits, strict=True):
            if not side.axis and len(parts) < len(sides) - 2:
                parts.append(self.index(side.start))
                continue
            start, step = side.start, max(side.step, 1)
            size = length = self.box[side.axis] if side.axis else 1
            if not is_loadable:
                start, length = covering(start, (size - 1) * step + 1, tile, self.ranges)
                start = ZERO if length >= extent else simplify(least(start, extent - length), self.ranges)
                length = min(length, extent)
                if length > size:
                    cuts.append(f"({len(shape)}, {self.index(side.start - start)}, {size}, {step})")
            stride = f", {step}" if is_loadable and step > 1 else ""
            parts.append(f"pl.ds({self.multiple(start, tile if is_multiple(start, tile) else 1)}, {length}{stride})")
            shape.append(length)
            order.append(side.axis)
        self._noted(shape)
        return _Window(f"{self.names[buffer.name]}[{', '.join(parts)}]", cuts, order)

    def _arranged(self, text: str, old: Order, new: Order) -> str:
        """Puts a value's axes in another order. Only a transposition may change the last two."""
        rank = max(len(old), len(new))
        first, last = ([*[None] * (rank - len(own)), *own] for own in (old, new))
        if first[-2:] != last[-2:] or list(filter(None, first)) != list(filter(None, last)):
            spare = (n for n, name in enumerate(first) if not name and last[n])
            moves = [first.index(name) if name else next(spare) if first[n] else n for n, name in enumerate(last)]
            text, old = f"{self._reshaped(text, old, first)}.transpose{numbers(moves)}", last
        return self._reshaped(text, old, new)

    def _reshaped(self, text: str, old: Order, new: Order) -> str:
        shape = self.extents(new)
        return text if self.extents(old) == shape else f"{text}.reshape({numbers(shape)})"

    def words(self, load: Load, order: Order | None = None) -> tuple[str, Order]:
        """Spells the reading of an array's part of the box in 32 bits, in some order or else in the array's own."""
        window = self._window(load)
        text = converted(window.text, stored_type(load.dtype), word_type(load.dtype))
        text = f"take({text}, {', '.join(window.cuts)})" if window.cuts else text
        order = order or [name for name in window.order if name]
        return self._arranged(text, window.order, order), order

    def _load(self, load: Load) -> str:
        text, order = self.words(load, self.order(load.variables))
        shape = self.shape(load.variables)
        text = text if shape == self.extents(order) else f"in_rows({text}, {numbers(shape)})"
        return converted(text, word_type(load.dtype), held_type(load.dtype))

    def store(self, target: Load, value: str) -> str:
        """Spells the writing of a value that has the target's part of the box."""
        window, stored, word = self._window(target), stored_type(target.dtype), word_type(target.dtype)
        text = self._arranged(
            converted(value, held_type(target.dtype), word), self.order(target.variables), window.order
        )
        if window.cuts:
            text = f"put({converted(window.text, stored, word)}, {text}, {', '.join(window.cuts)})"
        return f"{window.text} = {converted(text, word, stored)}"

    def _uniform(self, value: Expr) -> str:
        word = word_type(value.dtype)
        if value not in (others := self.uniforms.setdefault(word, [])):
            others.append(value)
        return converted(f"{self.names[f'{word} numbers']}[{others.index(value)}]", word, held_type(value.dtype))

    def value(self, value: Expr) -> str:
        """Spells any expression."""
        if is_uniform(value, self.scalars) and find(Load, value):
            return self._uniform(value)
        match value:
            case Index():
                return f"jnp.broadcast_to(jnp.int32({self.index(value)}), {numbers(self.shape(value.variables))})"
            case Const(number, dtype):
                return (
                    f"{type_text(held_type(dtype))}({number if math.isfinite(number) else f'float({str(number)!r})'})"
                )
            case Load():
                return self._load(value)
            case Cast(dtype, inner):
                return cast(self.value(inner), inner.dtype, dtype)
            case Select(condition, then, otherwise):
                return selection(self.value(condition), self.value(then), self.value(otherwise), value.dtype)
            case Constraint(inner, equality):
                left = Index(tuple(term for term in inner.terms if term[1] > 0), max(inner.offset, 0))
                return f"({self.index(left)} {'==' if equality else '>='} {self.index(left - inner)})"
            case Junction(word, operands):
                return f"({(' & ' if word == 'and' else ' | ').join(map(self.value, operands))})"
        assert isinstance(value, Op)
        return operation(value.name, value.operands[0].dtype, list(map(self.value, value.operands)))


def numbers(values: Sequence[int]) -> str:
    """Spells a tuple of integers."""
    return tuple_text(list(map(str, values)))
