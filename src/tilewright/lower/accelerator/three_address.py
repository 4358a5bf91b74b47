"""Splitting a vector unit's statement into three-address code: one operation for each instruction."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Cast, Constraint, Junction, Load, Op, Select, conjuncts, is_affine, negation
from tilewright.ir.index import ONE, ZERO, Expr, index
from tilewright.ir.node import find
from tilewright.ir.reductions import Reduction, commutes, reduction_of
from tilewright.ir.stmt import Axis, Body, Store, variables_of
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.instructions import is_uniform
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.targets.accelerator import VectorUnit
from tilewright.targets.templates import SOURCES, placeholders

SCRATCH = "%"
"""The prefix of the names of scratch buffers, which no other name has. All instructions of a task share them."""
_MIN_HALVED_ROW = 8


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
    """Splits an instruction into single operations, which pass their results through scratch buffers."""
    splitter = (_TemplateSplitter if unit.c else _Splitter)(whole, unit, scalars)
    splitter.split()
    return tuple(splitter.steps)


class _Splitter:
    """Splits an instruction for a unit whose operations take any operands."""

    def __init__(self, whole: Instruction, unit: VectorUnit, scalars: frozenset[Buffer]) -> None:
        self.whole, self.unit, self.scalars = whole, unit, scalars
        self.steps: list[Instruction] = []
        self.busy: set[str] = set()
        """The scratch buffers whose values are still needed."""

    def split(self) -> None:
        store, conditions = self.whole.store, self.whole.conditions
        target, reduction = store.target, reduction_of(store)
        if reduction and reduction.family == "add" and self.fuses(reduction):
            term = self.flat(reduction.term, conditions, f"multiply_{reduction.combiner}", target)
            self.emit("vmla", target, Op(reduction.combiner, (target, term)), conditions)
        elif reduction and not target.variables.issuperset(self.whole.names):
            self.reduce(reduction)
        elif isinstance(store.value, Select) and any(load.buffer == store.buffer for load in find(Load, store.value)):
            self.emit("vcopy", target, self.operand(store.value, conditions), conditions)
        else:
            self.compute(target, store.value, conditions)

    def fuses(self, reduction: Reduction) -> bool:
        """Tells whether one operation multiplies and adds a sum's term."""
        return operation_in(reduction.term)[0] == "mul"

    def reduce(self, reduction: Reduction) -> None:
        target, conditions = self.whole.store.target, self.whole.conditions
        value = self.flat(Op(reduction.combiner, (target, reduction.term)), conditions, reduction.combiner, target)
        self.emit(f"vreduce_{reduction.family}", target, value, conditions)

    def emit(self, name: str, target: Load, value: Expr, conditions: Sequence[Expr], *shorter: Axis) -> None:
        """Adds an operation along the axes that it uses, of which some may be `shorter` than the whole box's."""
        used, own = variables_of((target, value, *conditions)), {axis.name: axis for axis in shorter}
        axes = (own.get(a.name, a) for a in self.whole.axes if a.name in used or target == self.whole.store.target)
        body = (Store(target.buffer, target.indices, value),)
        self.steps.append(replace(self.whole, name=name, axes=tuple(axes), conditions=tuple(conditions), body=body))

    def scratch(self, dtype: DType, variables: Collection[str], *last: Axis) -> Load:
        """Takes a free scratch buffer with some of the box's axes, and returns its element."""
        axes = [*(axis for axis in self.whole.axes if axis.name in variables and axis not in last), *last]
        name = next(name for n in count() if (name := f"{SCRATCH}{dtype.name}_{n}") not in self.busy)
        self.busy.add(name)
        buffer = Buffer(name, dtype, (index(1), *(axis.extent for axis in axes)), self.unit.memory)
        return Load(buffer, (ZERO, *(index(axis.name) for axis in axes)))

    def operand(self, value: Expr, conditions: Sequence[Expr]) -> Expr:
        if isinstance(value, Load) or is_uniform(value, self.scalars):
            return value
        place = self.scratch(value.dtype, variables_of((value, *conditions)))
        self.compute(place, value, conditions)
        return place

    def flat(self, value: Expr, conditions: Sequence[Expr], name: str, target: Load) -> Expr:
        """Computes the operands of the operation `name`, whose result goes to `target`."""
        return value.map(lambda child: self.operand(child, conditions))

    def compute(self, target: Load, value: Expr, conditions: Sequence[Expr]) -> None:
        before = set(self.busy)
        if isinstance(value, Load):
            self.emit("vcopy", target, value, conditions)
        elif is_uniform(value, self.scalars) or is_affine(value.value if isinstance(value, Cast) else value):
            self.emit("viota" if value.variables else "vfill", target, value, conditions)
        elif isinstance(value, Select) and is_affine(value.condition):
            for side, given in (value.then, value.condition), (value.otherwise, negation(value.condition)):
                self.compute(target, side, conjuncts(*conditions, given))
        else:
            if isinstance(value, Junction) and len(value.operands) > 2:
                value = Junction(value.word, (Junction(value.word, value.operands[:-1]), value.operands[-1]))
            word, _ = operation_in(value)
            self.emit(f"v{word}", target, self.flat(value, conditions, word, target), conditions)
        self.busy.intersection_update(before)


class _TemplateSplitter(_Splitter):
    """Splits an instruction into the operations that a unit's C templates take, on the operands that they take.

    Where these cannot repeat an element or reduce a row, a few calls that double or halve rows stand in for one call
    on each element.
    """

    def row(self, target: Load) -> Axis | None:
        """Returns the axis along which the calls of an operation should run: that of a row, which it may reduce."""
        if target == self.whole.store.target and self.whole.axes and self.whole.names[-1] not in target.variables:
            return self.whole.axes[-1]
        along = [axis for at in target.indices for axis in self.whole.axes if axis.name in at.variables]
        return along[-1] if along else None

    def has(self, name: str, placeholder: str = "to") -> bool:
        return placeholder in placeholders(self.unit.template(name))

    def reduces_rows(self) -> bool:
        row = self.row(self.whole.store.target)
        return row is not None and row.name not in self.whole.store.target.variables

    def fuses(self, reduction: Reduction) -> bool:
        name = f"{'reduce_' * self.reduces_rows()}multiply_{reduction.combiner}"
        return super().fuses(reduction) and self.has(name)

    def reduce(self, reduction: Reduction) -> None:
        target, conditions, family = self.whole.store.target, self.whole.conditions, reduction.family
        row = self.whole.axes[-1]
        at_start = _at_start(conditions, row)
        if not self.reduces_rows() or self.has(f"reduce_{reduction.combiner}") or at_start is None:
            return super().reduce(reduction)
        totals = self.scratch(target.dtype, self.whole.names)
        self.emit("vfill", totals, Reduction(family, reduction.term).identity, ())
        self.compute(totals, Op(family, (totals, reduction.term)), conditions)
        length = row.stop.offset
        while half := length // 2:
            length -= half
            folded = Op(family, (totals, _shifted(totals, row, length)))
            self.emit(f"v{family}", totals, folded, (), replace(row, stop=index(half)))
        value = Op(reduction.combiner, (target, substitute(totals, {row.name: ZERO})))
        return self.emit(f"vreduce_{family}", target, value, at_start, replace(row, stop=ONE))

    def flat(self, value: Expr, conditions: Sequence[Expr], name: str, target: Load) -> Expr:
        value = super().flat(value, conditions, name, target)
        if isinstance(value, Op) and commutes(value) and is_uniform(value.operands[0], self.scalars):
            value = Op(value.name, value.operands[::-1])
        slots = iter(SOURCES)

        def placed(child: Expr) -> Expr:
            slot = next(slots)
            row = None if self.has(name, f"{slot}_step") else self.row(target)
            if not is_uniform(child, self.scalars):
                return self.spread(child, row, conditions) if row and child != target else child
            if slot == "b" and self.has(f"{name}_scalar"):
                return child
            place = self.scratch(child.dtype, (), *filter(None, [row]))
            self.emit("vfill", place, child, ())
            return place

        return value.map(placed)

    def spread(self, value: Expr, row: Axis, conditions: Sequence[Expr]) -> Expr:
        """Returns an operand that moves along a row, by repeating one that does not."""
        if row.name in value.variables or (at_start := _at_start(conditions, row)) is None:
            return value
        place = self.scratch(value.dtype, variables_of((value, *at_start)), row)
        length = row.stop.offset if self.has("copy", "a_step") else 1
        self.emit("vcopy", place, value, at_start, replace(row, stop=index(length)))
        while more := min(length, row.stop.offset - length):
            self.emit("vcopy", _shifted(place, row, length), place, at_start, replace(row, stop=index(more)))
            length += more
        return place


def _shifted(element: Load, row: Axis, distance: int) -> Load:
    return substitute(element, {row.name: index(row.name) + distance})


def _at_start(conditions: Sequence[Expr], row: Axis) -> tuple[Expr, ...] | None:
    """Returns where some conditions let a row begin, or None if it is short or they do more than end it early."""
    ends = (each for each in conditions if row.name in each.variables)
    if row.stop.offset < _MIN_HALVED_ROW or not all(
        isinstance(end, Constraint) and not end.equality and (end.index.coefficient(row.name) or 0) < 0 for end in ends
    ):
        return None
    return conjuncts(*(substitute(each, {row.name: ZERO}) for each in conditions))
