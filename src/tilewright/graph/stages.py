"""Which values are stored. The formulas of all others are inlined into their readers'."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.auto.cost import arithmetic_cycles
from tilewright.graph.values import Graph, Routine, Value, loop_ranges
from tilewright.ir.accesses import Context, loads
from tilewright.ir.bounds import simplify
from tilewright.ir.expr import Const, Constraint, Load, Select, can_fail, is_affine
from tilewright.ir.growth import grows_too_much
from tilewright.ir.index import ZERO, Expr, Index, has_data, index
from tilewright.ir.nests import variable_bounds
from tilewright.ir.node import Node, find, node_count, remembered, rewrite
from tilewright.ir.stmt import read_by
from tilewright.ir.substitute import fold, substitute
from tilewright.targets.cpu import PORTABLE

_MAX_NODES = 400
"""Of a formula that others are inlined into."""
_FEW_PARTS = 8
_CHEAP_CYCLES = 2


@dataclass(eq=False)
class Stage:
    """A value that a kernel computes, in terms of inputs, constants and other such values."""

    value: Value
    formula: Expr
    sources: list[Value]
    """It, and the values that are inlined into it."""
    may_repeat: bool = True
    """Whether it takes in a value that it uses several times. It does not in a chain that has grown too much once."""

    @property
    def loads(self) -> list[Load]:
        return _distinct_loads(self.formula)

    @property
    def is_contraction(self) -> bool:
        """Whether it reduces, and reads the elements of some large operand again and again."""
        loops = self.value.axes | self.value.steps
        moving = [load for load in self.loads if not load.variables.isdisjoint(self.value.steps)]
        slides = any(
            len(n.variables) > 1 and n.variables & self.value.steps.keys() and n.variables & self.value.axes.keys()
            for load in moving
            for n in load.indices
        )
        return slides or (len(moving) > 1 and any(not load.variables.issuperset(loops) for load in moving))


@remembered
def _distinct_loads(formula: Expr) -> list[Load]:
    return list(dict.fromkeys(find(Load, formula)))


def is_view(formula: Expr) -> bool:
    """Whether it only picks elements, by their indices."""
    if isinstance(formula, Select) and is_affine(formula.condition):
        return is_view(formula.then) and is_view(formula.otherwise)
    return (
        not find(Load, formula)
        if isinstance(formula, Const | Index)
        else isinstance(formula, Load) and not any(map(has_data, formula.indices))
    )


def digits(loops: Mapping[str, Index], *roots: Node) -> tuple[str, int] | None:
    """A loop, and a factor by which to split it, so that a quotient or a remainder goes away."""
    for atom in (atom for value in find(Index, *roots) for atom in value.compounds if atom.form in ("//", "%")):
        dividend, divisor = atom.indices[0], atom.indices[1].offset
        for name, step in dividend.terms:
            factor = divisor // math.gcd(divisor, step)
            if isinstance(name, str) and factor > 1 and _splits(loops.get(name), factor):
                return name, factor
    return None


def _splits(extent: Index | None, factor: int) -> bool:
    return extent is not None and extent != index(factor) and extent % factor == ZERO


def _is_regular(formula: Expr, loops: dict[str, Index]) -> bool:
    while split := digits(loops, formula):
        name, factor = split
        loops = loops | {name: loops[name] // factor, (low := f"{name}'{len(loops)}"): index(factor)}
        formula = simplify(substitute(formula, {name: index(name) * factor + index(low)}), loop_ranges(loops))
    return not any(value.compounds for value in find(Index, formula))


def _inlined(stage: Stage, value: Value) -> Expr:
    element = cache(value.at)

    def visit(node: Any) -> Any:
        return element(node.indices) if isinstance(node, Load) and node.buffer == value.buffer else fold(node)

    return simplify(rewrite(stage.formula, visit), stage.value.ranges)


def _is_too_large(value: Value, readers: Mapping[Stage, Expr]) -> bool:
    """`readers` has their formulas with the value inlined."""
    assert value.formula is not None
    return any(
        node_count(formula) > _MAX_NODES or grows_too_much(stage.formula, formula, value.formula, stage.may_repeat)
        for stage, formula in readers.items()
    )


def _can_go(value: Value, readers: Mapping[Stage, Expr]) -> bool:
    """`readers` has their formulas with the value inlined."""
    assert value.formula is not None
    uses = [(stage, load) for stage in readers for load in stage.loads if load.buffer == value.buffer]
    if any(can_fail(*load.indices) for _, load in uses) and not isinstance(value.formula, Load):
        return False  # the checks could get lost
    if is_view(value.formula):
        reusing = [stage for stage in readers if stage.is_contraction]
        return (
            len(set(find(Load, value.formula))) <= 1
            and all(_is_regular(readers[stage], stage.value.axes | stage.value.steps) for stage in reusing)
            if reusing
            else True
        )
    return not value.is_constant and len(uses) == 1 and _evaluations(uses[0][0], value) <= value.element_count


def _evaluations(stage: Stage, value: Value) -> int:
    """How often a stage reads a value. Conditions count only for the cheap parts of a long concatenation.

    Vectors may compute all the parts, but a kernel for each would cost more.
    """
    assert value.formula is not None
    if len(stage.loads) <= _FEW_PARTS or arithmetic_cycles(PORTABLE, value.formula) > _CHEAP_CYCLES:
        return stage.value.instances
    total = 0
    for read in (read for read in loads(Context(), stage.formula) if read.buffer == value.buffer):
        limits = [c.index for c in read.context.conditions if isinstance(c, Constraint) and len(c.variables) == 1]
        bounds = ((n, *variable_bounds(limits, name)) for name, n in (stage.value.axes | stage.value.steps).items())
        total += math.prod(
            min(map(value.hint, [extent, *stops])) - max([0, *map(value.hint, starts)])
            for extent, starts, stops in bounds
        )
    return min(total, stage.value.instances)


def stages_of(graph: Graph, outputs: Sequence[Value]) -> list[Stage | Routine]:
    """In order. What is left out is an input, or a constant to be folded."""
    found: dict[Stage | Routine, None] = {}
    readers: defaultdict[Value, dict[Stage, None]] = defaultdict(dict)
    whole = set(outputs)

    def note(stage: Stage, formula: Expr) -> None:
        for read in graph.read_by(formula):
            readers[read][stage] = None

    live = graph.behind(outputs)
    for value in reversed([*(v for v in live if v.is_constant), *(v for v in live if not v.is_constant)]):
        own = [stage for stage in readers[value] if value.name in read_by(stage.formula)]
        if not own and value not in whole:
            continue
        if value.routine and value.routine not in found:
            found[value.routine] = None
            whole.update(value.routine.inputs)
        if value.formula is None:
            continue
        new = {} if value in whole or value.combiner else {stage: _inlined(stage, value) for stage in own}
        can_go = bool(new) and _can_go(value, new)
        if can_go and not _is_too_large(value, new):
            for stage, formula in new.items():
                stage.formula = formula
                stage.sources.append(value)
                note(stage, value.formula)
        elif not value.is_constant:
            found[stage := Stage(value, value.formula, [value], may_repeat=not can_go)] = None
            note(stage, value.formula)
    return list(reversed(found))
