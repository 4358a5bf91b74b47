"""Finds the part of an intrinsic's meaning that the loops of one block are mapped onto."""

from dataclasses import dataclass, replace
from functools import lru_cache

from tilewright.analysis.flat_nests import FlatNest, composed_nest, single_nest
from tilewright.analysis.unification import Unifier
from tilewright.ir.expr import Fold, Load, Op, constant_value
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.node import find
from tilewright.ir.stmt import Store


@dataclass(frozen=True)
class MappedPart:
    """A meaning of one nest, or the only reduction of a longer one."""

    nest: FlatNest
    has_epilogue: bool = False
    """Whether the meaning does more with the reduction than accumulate it, whatever its scalars are."""


@lru_cache(maxsize=256)
def mapped_part(intrinsic: Intrinsic) -> MappedPart:
    """Returns the part of a meaning that is mapped. `C = alpha * A @ B + beta * C` gives `C += A @ B`."""
    nest = single_nest(intrinsic.meaning)
    if nest and not (intrinsic.scalars and any(nest.inits)):
        return MappedPart(nest)
    whole = composed_nest(intrinsic.meaning) or nest
    assert whole
    folds = set(find(Fold, *whole.stores))
    if len(folds) != 1 or len(whole.stores) != 1:
        return MappedPart(whole)
    fold, (store,) = folds.pop(), whole.stores
    total = Load(replace(store.buffer, dtype=fold.dtype), store.indices)

    def updating(combiner: str, is_folded: bool) -> FlatNest:
        value = Op(combiner, (total, fold if is_folded else fold.term))
        return replace(whole, stores=(Store(total.buffer, total.indices, value),))

    for combiner in ("add", "sub") if fold.combiner == "add" else (fold.combiner,):
        for pairs in Unifier(intrinsic.scalars, rewrites=True).readings(whole, updating(combiner, True)):
            if all(own == value or constant_value(value) is not None for own, value in pairs):
                return MappedPart(updating(combiner, False))
    return MappedPart(updating(fold.combiner, False), has_epilogue=True)


def meaning_of(intrinsic: Intrinsic) -> FlatNest:
    """Returns the nest that a block's loops are mapped onto."""
    return mapped_part(intrinsic).nest
