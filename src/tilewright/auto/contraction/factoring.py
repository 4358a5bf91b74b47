"""Takes a sign, a scale or an offset out of a sum, where an instruction can then run it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from tilewright.analysis.flat_nests import FlatNest
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.hooks import Tensorizer
from tilewright.auto.contraction.isolation import isolate
from tilewright.auto.contraction.mappings import mappings, workload
from tilewright.auto.contraction.steps import loop_around
from tilewright.auto.fusion.producers import open_producers
from tilewright.ir.dtypes import is_integer
from tilewright.ir.expr import Op
from tilewright.ir.index import Expr
from tilewright.ir.nests import axes_of
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.schedule.factoring import factored_term
from tilewright.targets.intrinsics.families import Family


def _factored(nest: FlatNest, program: Program) -> dict[tuple[bool, bool], FlatNest]:
    """Returns about what `factor_out` would leave of a nest, by its arguments `subtract` and `offsets`."""
    store = nest.stores[0]
    reducing = {axis.name for axis in nest.axes} - store.target.variables
    options: dict[Expr, tuple[bool, bool]] = {}
    for offsets, subtract in product((False, True), repeat=2) if reducing else ():
        if term := factored_term(store, reducing, program, offsets):
            options.setdefault(Op("sub" if subtract else "add", (store.target, term.product)), (subtract, offsets))
    options.pop(store.value, None)
    return {own: replace(nest, stores=(replace(store, value=value),)) for value, own in options.items()}


def factor_sum(planner: Planner, block: str, loops: Sequence[str], tensorizer: Tensorizer) -> list[str]:
    """Factors a block's sum if that gives it a mapping. Returns its own loops then, and otherwise none."""
    if own := _factor(planner, block, loops, tensorizer):
        return own
    with planner.attempt():
        if producers := _shifted_factors(planner, block):
            for name in producers:
                planner.schedule.compute_inline(name)
            if not (own := _factor(planner, block, loops, tensorizer)):
                raise Declined("inlining its factors does not help.")
    return own


def _shifted_factors(planner: Planner, block: str) -> list[str]:
    """Returns the blocks that compute a factor of a sum of integers, and end with an addition or a subtraction."""
    node = planner.block(block).node
    if not node.store or not is_integer(node.store.buffer.dtype) or not reduction_of(node.store):
        return []
    stores = {name: planner.block(name).node.store for name in open_producers(planner, node)}
    plain = {name: store.value for name, store in stores.items() if store and not reduction_of(store)}
    return [name for name, value in plain.items() if isinstance(value, Op) and value.name in ("add", "sub")]


def _factor(planner: Planner, block: str, loops: Sequence[str], tensorizer: Tensorizer) -> list[str]:
    site = planner.block(block)
    nest = workload([site], axes_of(loop for loop in site.loops if loop.name in loops))
    for (subtract, offsets), plain in _factored(nest, planner.program).items() if nest else ():
        found = (mapping for family in tensorizer.families(plain) for mapping in mappings(planner, plain, family))
        if any(map(tensorizer.accepts, found)):
            with planner.attempt(f"Factoring the sum of {block}"):
                if not (own := isolate(planner, [block], loops)):
                    raise Declined("it shares its loops with other statements.")
                at = loop_around(planner, block, len(own))
                if other := planner.schedule.factor_out(block, at, subtract, offsets):
                    planner.finish(other)
                    planner.note(f"{other} runs as plain loops instead, if a scale is not finite.")
                planner.note(f"The sum of {block} is rearranged into one of plain products.")
                return own
    return []


def rounding_obstacle(planner: Planner, nest: FlatNest, family: Family) -> str | None:
    """Says so if only the program's rounding keeps a sum from being factored for a family of instructions."""

    def would_map(**options: Any) -> bool:
        found = _factored(nest, replace(planner.program, **options)).values()
        return any(any(mappings(planner, plain, family)) for plain in found)

    if planner.program.strict:
        return "strict=True forbids that" if would_map(strict=False, fastmath=True) else None
    return "that needs fastmath=True" if not would_map() and would_map(fastmath=True) else None
