"""Recognizing stores that accumulate in an order that does not matter."""

import math
from dataclasses import dataclass

from tilewright.ir.dtypes import is_float, limits
from tilewright.ir.expr import Op, const
from tilewright.ir.index import Expr, has_data
from tilewright.ir.stmt import Store

COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "fmax", "fmin", "bitand", "bitor", "bitxor"})


@dataclass(frozen=True)
class Reduction:
    """`target = combiner(target, term)`."""

    combiner: str
    term: Expr

    @property
    def family(self) -> str:
        """Updates of one family commute with each other."""
        return "add" if self.combiner == "sub" else self.combiner

    @property
    def identity(self) -> Expr:
        """The term that leaves the target as it is, whatever it holds."""
        dtype = self.term.dtype
        low, high = (-math.inf, math.inf) if is_float(dtype) else limits(dtype)
        values = {"add": -0.0, "mul": 1, "bitand": -1, "max": low, "maximum": low, "min": high, "minimum": high}
        return const((values | {"fmax": math.nan, "fmin": math.nan}).get(self.combiner, 0), dtype)


def commutes(op: Op) -> bool:
    """Python's `max` and `min` do not, on floats: they keep their first operand if either is NaN."""
    return op.name in COMMUTATIVE or (op.name in ("max", "min") and not is_float(op.dtype))


def reduction_of(store: Store) -> Reduction | None:
    match store.value:
        case Op(name, (first, second)) as op:
            if first == store.target and (commutes(op) or name in ("sub", "max", "min")):
                term = second
            elif second == store.target and commutes(op):
                term = first
            else:
                return None
            return None if any(map(has_data, store.indices)) else Reduction(name, term)
    return None
