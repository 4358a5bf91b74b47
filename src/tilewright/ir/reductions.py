"""Recognizes the stores that accumulate into an element, and says when their order matters."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import is_float, limits, part_type
from tilewright.ir.expr import Load, Op, Select, const
from tilewright.ir.index import Expr, has_data
from tilewright.ir.memoization import remembered
from tilewright.ir.node import N, splice
from tilewright.ir.stmt import Block, Store, map_bodies

COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "fmax", "fmin", "bitand", "bitor", "bitxor"})

MAXIMA = frozenset({"max", "maximum", "fmax"})
"""The operators that pick the greater operand. They differ only in what they do with a NaN."""

LONG_TILE_SUM = 8192
"""A tile of a matrix product adds at most this many terms in a row. A longer sum is cut into runs."""


@dataclass(frozen=True)
class Reduction:
    """The parts of a store of the form `target = combiner(target, term)`."""

    combiner: str
    term: Expr

    @property
    def family(self) -> str:
        """The name that it shares with the updates that commute with it."""
        return "add" if self.combiner == "sub" else self.combiner

    @property
    def identity(self) -> Expr:
        """The term that leaves the target as it is, whatever it holds."""
        dtype = self.term.dtype
        low, high = (-math.inf, math.inf) if is_float(part_type(dtype)) else limits(dtype)
        values = {"add": -0.0, "mul": 1, "bitand": -1, "max": low, "maximum": low, "min": high, "minimum": high}
        return const((values | {"fmax": math.nan, "fmin": math.nan}).get(self.combiner, 0), dtype)


def starting_value(combiner: str, term: Expr) -> Expr:
    """Returns what an array reduction starts from: its identity, except that an empty sum is +0.0, as in NumPy."""
    return const(0, term.dtype) if combiner == "add" else Reduction(combiner, term).identity


def commutes(op: Op) -> bool:
    """Tells whether an operator's operands may change places.

    Python's `max` and `min` do not commute on floats, since they keep their first operand if either is NaN.
    """
    return op.name in COMMUTATIVE or (op.name in ("max", "min") and not is_float(op.dtype))


@remembered
def update_of(store: Store) -> Reduction | None:
    """Returns how a store combines a term with its own target, if it does that, even at indices that are data."""
    match store.value:
        case Op(name, (first, second)) as op:
            if first == store.target and (commutes(op) or name in ("sub", "max", "min")):
                return Reduction(name, second)
            if second == store.target and commutes(op):
                return Reduction(name, first)
    return None


def reduction_of(store: Store) -> Reduction | None:
    """Returns the reduction of which a store is one step, or None if it is no such step."""
    return None if any(map(has_data, store.indices)) else update_of(store)


def term_of(store: Store) -> Expr | None:
    """Returns what a store adds to or subtracts from its floating-point target, if that is all it does."""
    reduction = reduction_of(store) if is_float(store.buffer.dtype) else None
    return reduction.term if reduction and reduction.family == "add" else None


def addends(store: Store) -> list[Expr] | None:
    """Lists the rest of a store's value, if on every path it only adds to its float target, as in `t + a - b`."""

    def beside(value: Expr) -> list[Expr] | None:
        match value:
            case Load() if value == store.target:
                return []
            case Op("add" | "sub" as name, (first, second)):
                if (rest := beside(first)) is not None:
                    return [*rest, second]
                if name == "add" and (rest := beside(second)) is not None:
                    return [first, *rest]
            case Select(condition, then, otherwise):
                if (one := beside(then)) is not None and (other := beside(otherwise)) is not None:
                    return [condition, *one, *other]
        return None

    return beside(store.value) if is_float(store.buffer.dtype) and not any(map(has_data, store.indices)) else None


def is_free_sum(store: Store, strict: bool) -> bool:
    """Tells whether a store is a step of a floating-point sum whose terms may be grouped for accuracy."""
    return bool(addends(store)) and (store.is_array_sum or not strict)


class Update(Protocol):
    """A store, or one of its accesses."""

    @property
    def buffer(self) -> Buffer: ...
    @property
    def is_ordered(self) -> bool: ...


def keeps_order(update: Update, strict: bool) -> bool:
    """Tells whether the steps of a reduction must run in their order."""
    return update.is_ordered or (strict and is_float(update.buffer.dtype))


def with_ordered_products(root: N) -> N:
    """Fixes the order of each product of floats, which in another might overflow or vanish."""
    if not isinstance(root, Block) or not (store := root.store):
        return map_bodies(root, lambda body: splice(body, with_ordered_products))
    reduction = reduction_of(store)
    is_product = reduction and reduction.combiner == "mul" and is_float(store.buffer.dtype)
    if is_product and any(iterator.kind != "spatial" for iterator in root.iterators):
        return replace(root, body=(replace(store, is_ordered=True),))
    return root
