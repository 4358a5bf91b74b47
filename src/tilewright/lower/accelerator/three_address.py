"""Splitting a vector unit's statement into three-address code: one operation for each instruction."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load, Op, Select, conjuncts, is_affine, negation
from tilewright.ir.index import ZERO, Expr, index
from tilewright.ir.node import find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Body, Store, variables_of
from tilewright.lower.accelerator.instructions import is_uniform
from tilewright.lower.accelerator.nodes import Instruction

SCRATCH = "%"
"""The prefix of the names of scratch buffers, which no other name has. All instructions of a task share them."""


def three_address_code(whole: Instruction, memory: str, scalars: frozenset[Buffer]) -> Body:
    """Splits an instruction into single operations, which pass their results through scratch buffers in `memory`."""
    steps: list[Instruction] = []
    busy: set[str] = set()

    def emit(name: str, target: Load, value: Expr, conditions: Sequence[Expr]) -> None:
        used = variables_of((target, value, *conditions))
        axes = tuple(a for a in whole.axes if a.name in used or target == whole.store.target)
        store = Store(target.buffer, target.indices, value)
        steps.append(replace(whole, name=name, axes=axes, conditions=tuple(conditions), body=(store,)))

    def scratch(value: Expr, conditions: Sequence[Expr]) -> Load:
        axes = [axis for axis in whole.axes if axis.name in variables_of((value, *conditions))]
        name = next(name for n in count() if (name := f"{SCRATCH}{value.dtype.name}_{n}") not in busy)
        busy.add(name)
        buffer = Buffer(name, value.dtype, (index(1), *(axis.extent for axis in axes)), memory)
        return Load(buffer, (ZERO, *(index(axis.name) for axis in axes)))

    def operand(value: Expr, conditions: Sequence[Expr]) -> Expr:
        if isinstance(value, Load) or is_uniform(value, scalars):
            return value
        place = scratch(value, conditions)
        compute(place, value, conditions)
        return place

    def flat(value: Expr, conditions: Sequence[Expr]) -> Expr:
        return value.map(lambda child: operand(child, conditions))

    def compute(target: Load, value: Expr, conditions: Sequence[Expr]) -> None:
        before = set(busy)
        if isinstance(value, Load):
            emit("vcopy", target, value, conditions)
        elif is_uniform(value, scalars) or is_affine(value):
            emit("viota" if value.variables else "vfill", target, value, conditions)
        elif isinstance(value, Select) and is_affine(value.condition):
            for side, given in (value.then, value.condition), (value.otherwise, negation(value.condition)):
                compute(target, side, conjuncts(*conditions, given))
        else:
            word = value.name if isinstance(value, Op) else getattr(value, "word", type(value).__name__.lower())
            emit(f"v{word}", target, flat(value, conditions), conditions)
        busy.intersection_update(before)

    store = whole.store
    reduction = reduction_of(store)
    reduces = not store.target.variables.issuperset(whole.names)
    if reduction and reduction.family == "add" and isinstance(reduction.term, Op) and reduction.term.name == "mul":
        term = flat(reduction.term, whole.conditions)
        emit("vmla", store.target, Op(reduction.combiner, (store.target, term)), whole.conditions)
    elif reduction and reduces:
        value = Op(reduction.combiner, (store.target, operand(reduction.term, whole.conditions)))
        emit(f"vreduce_{reduction.family}", store.target, value, whole.conditions)
    elif isinstance(store.value, Select) and any(load.buffer == store.buffer for load in find(Load, store.value)):
        emit("vcopy", store.target, operand(store.value, whole.conditions), whole.conditions)
    else:
        compute(store.target, store.value, whole.conditions)
    return tuple(steps)
