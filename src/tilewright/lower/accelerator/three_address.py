"""Splitting a vector unit's statement into three-address code: one operation for each instruction."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Cast, Junction, Load, Op, Select, conjuncts, is_affine, negation
from tilewright.ir.index import ZERO, Expr, index
from tilewright.ir.node import find
from tilewright.ir.reductions import commutes, reduction_of
from tilewright.ir.stmt import Body, Store, variables_of
from tilewright.lower.accelerator.instructions import is_uniform
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.targets.accelerator import VectorUnit
from tilewright.targets.templates import SOURCES, placeholders

SCRATCH = "%"
"""The prefix of the names of scratch buffers, which no other name has. All instructions of a task share them."""


def operation_in(value: Expr, is_fused: bool = False) -> tuple[str, tuple[Expr, ...]]:
    """Returns the name and the operands of a single operation. A fused one adds a product to its own result."""
    match value:
        case Op(combiner, (_, Op(_, factors))) if is_fused:
            return f"multiply_{combiner}", factors
        case Op(name, operands) | Junction(name, operands):
            return name, operands
        case Select(condition, then, otherwise):
            return "select", (condition, then, otherwise)
        case Cast(_, inner):
            return "cast", (inner,)
    return "copy", (value,)


def three_address_code(whole: Instruction, unit: VectorUnit, scalars: frozenset[Buffer]) -> Body:
    """Splits an instruction into single operations, which pass their results through scratch buffers.

    A unit with C templates gets only the operations and the operands that those take.
    """
    steps: list[Instruction] = []
    busy: set[str] = set()

    def emit(name: str, target: Load, value: Expr, conditions: Sequence[Expr]) -> None:
        used = variables_of((target, value, *conditions))
        axes = tuple(a for a in whole.axes if a.name in used or target == whole.store.target)
        store = Store(target.buffer, target.indices, value)
        steps.append(replace(whole, name=name, axes=axes, conditions=tuple(conditions), body=(store,)))

    def scratch(value: Expr, variables: Collection[str]) -> Load:
        axes = [axis for axis in whole.axes if axis.name in variables]
        name = next(name for n in count() if (name := f"{SCRATCH}{value.dtype.name}_{n}") not in busy)
        busy.add(name)
        buffer = Buffer(name, value.dtype, (index(1), *(axis.extent for axis in axes)), unit.memory)
        return Load(buffer, (ZERO, *(index(axis.name) for axis in axes)))

    def operand(value: Expr, conditions: Sequence[Expr]) -> Expr:
        if isinstance(value, Load) or is_uniform(value, scalars):
            return value
        place = scratch(value, variables_of((value, *conditions)))
        compute(place, value, conditions)
        return place

    def flat(value: Expr, conditions: Sequence[Expr], name: str) -> Expr:
        value = value.map(lambda child: operand(child, conditions))
        if not unit.c:
            return value
        if isinstance(value, Op) and commutes(value) and is_uniform(value.operands[0], scalars):
            value = Op(value.name, value.operands[::-1])
        slots = iter(SOURCES)
        return value.map(lambda child: in_memory(child, name, next(slots)))

    def in_memory(value: Expr, name: str, slot: str) -> Expr:
        """Stores a number for a template that takes only addresses. Without a step, it takes a row of them."""
        if not is_uniform(value, scalars) or (slot == "b" and unit.template(f"{name}_scalar")):
            return value
        has_step = f"{slot}_step" in placeholders(unit.template(name))
        along = [own for at in whole.store.indices for own in whole.names if own in at.variables]
        place = scratch(value, () if has_step else along[-1:])
        emit("vfill", place, value, ())
        return place

    def compute(target: Load, value: Expr, conditions: Sequence[Expr]) -> None:
        before = set(busy)
        if isinstance(value, Load):
            emit("vcopy", target, value, conditions)
        elif is_uniform(value, scalars) or is_affine(value.value if isinstance(value, Cast) else value):
            emit("viota" if value.variables else "vfill", target, value, conditions)
        elif isinstance(value, Select) and is_affine(value.condition):
            for side, given in (value.then, value.condition), (value.otherwise, negation(value.condition)):
                compute(target, side, conjuncts(*conditions, given))
        else:
            if isinstance(value, Junction) and len(value.operands) > 2:
                value = Junction(value.word, (Junction(value.word, value.operands[:-1]), value.operands[-1]))
            word, _ = operation_in(value)
            emit(f"v{word}", target, flat(value, conditions, word), conditions)
        busy.intersection_update(before)

    store = whole.store
    reduction = reduction_of(store)
    reduces = not store.target.variables.issuperset(whole.names)
    fused = f"multiply_{reduction.combiner}" if reduction and reduction.family == "add" else ""
    if reduction and fused and operation_in(reduction.term)[0] == "mul" and (unit.template(fused) or not unit.c):
        term = flat(reduction.term, whole.conditions, fused)
        emit("vmla", store.target, Op(reduction.combiner, (store.target, term)), whole.conditions)
    elif reduction and reduces:
        value = flat(Op(reduction.combiner, (store.target, reduction.term)), whole.conditions, reduction.combiner)
        emit(f"vreduce_{reduction.family}", store.target, value, whole.conditions)
    elif isinstance(store.value, Select) and any(load.buffer == store.buffer for load in find(Load, store.value)):
        emit("vcopy", store.target, operand(store.value, whole.conditions), whole.conditions)
    else:
        compute(store.target, store.value, whole.conditions)
    return tuple(steps)
