"""Takes a sign or a scale out of a sum, where an instruction can then run it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.analysis.flat_nests import FlatNest
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.hooks import Tensorizer
from tilewright.auto.contraction.isolation import isolate
from tilewright.auto.contraction.mappings import mappings, workload
from tilewright.auto.contraction.steps import loop_around
from tilewright.ir.expr import Op
from tilewright.ir.nests import axes_of
from tilewright.ir.program import Program
from tilewright.schedule.factoring import factored_term
from tilewright.targets.intrinsics.families import Family


def _factored(nest: FlatNest, program: Program) -> dict[bool, FlatNest]:
    """Returns about what `factor_out` would leave of a nest, by its argument `subtract`."""
    store = nest.stores[0]
    reducing = {axis.name for axis in nest.axes} - store.target.variables
    if not reducing or not (term := factored_term(store, reducing, program)):
        return {}
    values = {subtract: Op("sub" if subtract else "add", (store.target, term.product)) for subtract in (False, True)}
    others = {subtract: value for subtract, value in values.items() if value != store.value}
    return {subtract: replace(nest, stores=(replace(store, value=value),)) for subtract, value in others.items()}


def factor_sum(planner: Planner, block: str, loops: Sequence[str], tensorizer: Tensorizer) -> list[str]:
    """Factors a block's sum if that gives it a mapping. Returns its own loops then, and otherwise none."""
    site = planner.block(block)
    nest = workload([site], axes_of(loop for loop in site.loops if loop.name in loops))
    for subtract, plain in _factored(nest, planner.program).items() if nest else ():
        found = (mapping for family in tensorizer.families(plain) for mapping in mappings(planner, plain, family))
        if any(map(tensorizer.accepts, found)):
            with planner.attempt(f"Factoring the sum of {block}"):
                if not (own := isolate(planner, [block], loops)):
                    raise Declined("it shares its loops with other statements.")
                if other := planner.schedule.factor_out(block, loop_around(planner, block, len(own)), subtract):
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
