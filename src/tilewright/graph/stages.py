"""Finds the values of a graph that are stored, by inlining all others into their readers as the fusion policy says."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.analysis.contractions import Contraction, find_contraction
from tilewright.auto.fusion.policy import FusionPolicy, is_view
from tilewright.graph.epilogues import Epilogues, align_with_epilogue
from tilewright.graph.narrow import stays_narrow, without_detours
from tilewright.graph.units import lacks_unit
from tilewright.graph.values import Graph, Routine, Value, loop_ranges
from tilewright.ir.accesses import Context, loads
from tilewright.ir.bounds import simplify
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.dtypes import FLOAT32, is_storage_only
from tilewright.ir.expr import Cast, Constraint, Load, can_fail, distinct_loads
from tilewright.ir.index import ZERO, Expr, Index, has_data, index
from tilewright.ir.inlining_limits import grows_too_much
from tilewright.ir.node import Node, find, node_count
from tilewright.ir.stmt import read_by
from tilewright.ir.substitute import fold, substitute
from tilewright.targets.cpu import PORTABLE, Cpu
from tilewright.targets.gpu import Gpu

_MAX_NODES = 400
"""The size up to which others are inlined into a formula."""
_FEW_PARTS = 8


@dataclass(eq=False)
class Stage:
    """A value that a kernel computes, in terms of inputs, constants and other such values."""

    value: Value
    formula: Expr
    sources: list[Value]
    """The value itself, and those that are inlined into it."""
    may_repeat: bool = True
    """Whether it takes in a value that it uses several times. It does not in a chain that has grown too much once."""

    @property
    def loads(self) -> list[Load]:
        """Returns the distinct elements that it reads."""
        return distinct_loads(self.formula)

    @property
    def contraction(self) -> Contraction | None:
        """Returns the roles of its loops, if it reduces and uses the elements of an operand several times."""
        value = self.value
        return find_contraction(self.formula, list(value.axes), list(value.steps)) if value.combiner else None


def picks(formula: Expr) -> list[Load]:
    """Returns the elements that a formula reads at indices which depend on data."""
    return [load for load in distinct_loads(formula) if any(map(has_data, load.indices))]


def policy_for(graph: Graph) -> FusionPolicy:
    """Returns the policy by which a graph is cut. It is the same for all targets but GPUs, and so are the kernels."""
    return FusionPolicy(graph.target if isinstance(graph.target, Gpu) else PORTABLE, graph.sizes.typical_value)


def splitting_factor(loops: Mapping[str, Index], *roots: Node) -> tuple[str, int] | None:
    """Finds a loop, and a factor by which to split it, so that a quotient or a remainder goes away."""
    for atom in (atom for value in find(Index, *roots) for atom in value.compounds if atom.form in ("//", "%")):
        divisor = atom.indices[1].offset
        for name, step in atom.indices[0].terms:
            factor = divisor // math.gcd(divisor, step)
            if isinstance(name, str) and factor > 1 and _splits(loops.get(name), factor):
                return name, factor
    return None


def _splits(extent: Index | None, factor: int) -> bool:
    return extent is not None and extent != index(factor) and extent % factor == ZERO


def _is_regular(formula: Expr, loops: dict[str, Index]) -> bool:
    """Returns whether splitting loops can make all subscripts affine, as the tiles of a contraction need."""
    while split := splitting_factor(loops, formula):
        name, factor = split
        loops = loops | {name: loops[name] // factor, (low := f"{name}'{len(loops)}"): index(factor)}
        formula = simplify(substitute(formula, {name: index(name) * factor + index(low)}), loop_ranges(loops))
    return not any(value.compounds for value in find(Index, formula))


def _inlined(stage: Stage, value: Value) -> Expr:
    element = cache(value.at)

    def visit(node: Any) -> Any:
        if value.name not in read_by(node):
            return node
        node = node.map(visit)
        return element(node.indices) if isinstance(node, Load) and node.buffer == value.buffer else fold(node)

    formula: Expr = simplify(visit(stage.formula), stage.value.ranges)
    return without_detours(formula) if value.is_constant else formula


def _is_too_large(value: Value, readers: Mapping[Stage, Expr]) -> bool:
    """Returns whether inlining a value makes a formula too large. `readers` has the formulas afterwards."""
    assert value.formula is not None
    return any(
        node_count(formula) > _MAX_NODES or grows_too_much(stage.formula, formula, value.formula, stage.may_repeat)
        for stage, formula in readers.items()
    )


def _ends_rows(graph: Graph, value: Value, readers: Mapping[Stage, Expr]) -> bool:
    """Returns whether a value picks from computed rows and is reduced to one number, as the loss of each label is.

    If it were inlined, all rows would have to be stored until that reduction.
    """
    assert value.formula is not None
    sources = (graph.values[load.buffer.name] for load in picks(value.formula))
    is_reduced = all(stage.value.combiner and not stage.value.axes for stage in readers)
    return is_reduced and any(each.formula and each.element_count > value.element_count for each in sources)


def _takes_work_off_units(graph: Graph, value: Value, readers: Mapping[Stage, Expr]) -> bool:
    """Returns whether an accelerator's units could compute a value or a reader of it, but not the two together."""
    assert value.formula is not None
    spoiled = (stage for stage, formula in readers.items() if lacks_unit(graph, stage.value, formula))
    parts = (part for stage in spoiled for part in ((value, value.formula), (stage.value, stage.formula)))
    return not all(lacks_unit(graph, *part) for part in parts)


def _should_inline(graph: Graph, value: Value, readers: Mapping[Stage, Expr]) -> bool:
    """Asks the policy about a value that can be inlined. `readers` has the formulas afterwards."""
    assert value.formula is not None
    uses = [(stage, load) for stage in readers for load in stage.loads if load.buffer == value.buffer]
    if any(can_fail(*load.indices) for _, load in uses) and not isinstance(value.formula, Load):
        return False  # the checks could get lost
    policy = policy_for(graph)
    if not policy.is_free(value.formula):
        if value.is_constant:
            is_regular = all(_is_regular(readers[s], s.value.axes | s.value.steps) for s in readers if s.contraction)
            return is_regular and all(stays_narrow(graph, value, s.formula, s.contraction) for s in readers)
        if _ends_rows(graph, value, readers) or _takes_work_off_units(graph, value, readers):
            return False
        is_plain = not picks(value.formula) and not any(stage.contraction for stage in readers)
        if is_plain and isinstance(graph.target, Cpu) and _converts_as_it_loads(graph, value.formula):
            return True
        if is_plain and policy.saves_a_launch(value.formula, sum(stage.value.instances for stage, _ in uses)):
            return True
    elif contractions := [stage for stage in readers if stage.contraction]:
        is_regular = all(_is_regular(readers[stage], stage.value.axes | stage.value.steps) for stage in contractions)
        if not is_regular or len(set(find(Load, value.formula))) > 1:
            return False
    evaluations = sum(_evaluations(policy, stage, value) for stage, _ in uses[:1]) / max(value.element_count, 1)
    return policy.inlines(value.formula, evaluations, len(uses), between_kernels=True)


def _converts_as_it_loads(graph: Graph, formula: Expr) -> bool:
    """Returns whether a formula only widens a 16-bit float, or rounds an input to one, as for a bias."""
    match formula:
        case Cast(dtype, Load(buffer)) if dtype == FLOAT32:
            return is_storage_only(buffer.dtype)
        case Cast(dtype, Load(buffer)):
            return is_storage_only(dtype) and buffer.dtype == FLOAT32 and graph.values[buffer.name].is_input
    return False


def _evaluations(policy: FusionPolicy, stage: Stage, value: Value) -> int:
    """Counts how often a stage reads a value. Conditions count only for the cheap parts of a long concatenation.

    A CPU's vectors may compute all the parts, but a kernel for each would cost more.
    """
    assert value.formula is not None
    has_few_parts = len(stage.loads) <= _FEW_PARTS and not isinstance(policy.target, Gpu)
    if has_few_parts or is_view(value.formula) or not policy.is_cheap(value.formula):
        return stage.value.instances
    total = 0
    for read in loads(Context(), stage.formula, only={value.name}):
        limits = [c.index for c in read.context.conditions if isinstance(c, Constraint) and len(c.variables) == 1]
        bounds = ((n, *variable_bounds(limits, name)) for name, n in (stage.value.axes | stage.value.steps).items())
        total += math.prod(
            min(map(value.hint, [extent, *stops])) - max([0, *map(value.hint, starts)])
            for extent, starts, stops in bounds
        )
    return min(total, stage.value.instances)


def stages_of(graph: Graph, outputs: Sequence[Value], epilogues: Epilogues) -> list[Stage | Routine]:
    """Returns what computes each stored value, in order. Inputs and constants are left out."""
    found: dict[Stage | Routine, None] = {}
    readers: defaultdict[Value, dict[Stage, None]] = defaultdict(dict)
    whole = {*outputs, *(values[-1] for values in epilogues.values())}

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
        if value in epilogues and [stage.value for stage in own] == epilogues[value][-1:]:
            own[0].formula = align_with_epilogue(value, own[0].value, own[0].formula)
        stays = value in whole or value.combiner or value.is_stored
        new = {} if stays else {stage: _inlined(stage, value) for stage in own}
        is_wanted = bool(new) and _should_inline(graph, value, new)
        if is_wanted and not _is_too_large(value, new):
            for stage, formula in new.items():
                stage.formula = formula
                stage.sources.append(value)
                note(stage, value.formula)
        elif not value.is_constant:
            found[stage := Stage(value, value.formula, [value], may_repeat=not is_wanted)] = None
            note(stage, value.formula)
    return _without_unread(graph, list(found), outputs)[::-1]


def _without_unread(
    graph: Graph, backward: Sequence[Stage | Routine], outputs: Sequence[Value]
) -> list[Stage | Routine]:
    """Drops the stages whose readers have been simplified since, until they no longer read them."""
    needed = set(outputs)
    kept: list[Stage | Routine] = []
    for each in backward:
        if isinstance(each, Routine) or each.value in needed:
            kept.append(each)
            needed.update(each.inputs if isinstance(each, Routine) else graph.read_by(each.formula))
    return kept
