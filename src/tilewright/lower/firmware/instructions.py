"""Chooses the templates for an instruction of a link or of the vector unit, and for the clearing of sums."""

from collections.abc import Iterator, Sequence

from tilewright.ir.bounds import Ranges
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Constraint,
    Junction,
    Load,
    Op,
    Select,
    conjunction,
    is_affine,
    less,
    negation,
)
from tilewright.ir.index import Expr
from tilewright.ir.stmt import Body
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.lower.accelerator.three_address import operation_in
from tilewright.lower.firmware.box_calls import Form, box_calls
from tilewright.targets.accelerator import Accelerator, Link, MatrixUnit, VectorUnit
from tilewright.targets.templates import SOURCES, operation_of


def instruction_calls(node: Instruction, ranges: Ranges, target: Accelerator) -> Body:
    """Returns the calls that run an instruction, whose accesses are flat. Padding has calls of its own."""
    return tuple(
        call
        for given, value in _cases(node.store.value)
        for conditions in _convex_parts(conjunction([*node.conditions, given]))
        for call in box_calls(_forms(node, value), node.axes, conditions, ranges, target)
    )


def _cases(value: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Yields the values that conditions on indices choose between, each after its condition."""
    if value.dtype == BOOL and value.variables and is_affine(value):
        value = Select(value, TRUE, FALSE)
    if isinstance(value, Select) and is_affine(value.condition):
        for condition, side in (value.condition, value.then), (negation(value.condition), value.otherwise):
            yield from ((conjunction([condition, more]), inner) for more, inner in _cases(side))
    else:
        yield TRUE, value


def _convex_parts(condition: Expr) -> list[tuple[Expr, ...]]:
    """Divides the points that meet a condition into disjoint sets, each of which is given by constraints."""
    match condition:
        case Junction("and", (first, *rest)):
            return [one + other for one in _convex_parts(first) for other in _convex_parts(conjunction(rest))]
        case Junction("or", (first, *rest)):
            return _convex_parts(first) + _convex_parts(conjunction([negation(first), Junction("or", tuple(rest))]))
        case Junction("or", ()):
            return []
        case Op("not", (Constraint(value, True),)):
            return [(less(value, 0),), (less(0, value),)]
    return [(condition,)]


def _forms(node: Instruction, value: Expr) -> Sequence[Form]:
    to = node.store.target
    match node.place:
        case Link() as link:
            copy = next(copy for copy in link.copies if copy.name == node.name)
            where = f"Copy({copy.name!r}) on the link {link}"
            if isinstance(value, Load):
                return [Form(f"c, for {where}", copy.c, {"to": to, "from": value})]
            return [Form(f"fill, for {where}", copy.fill, {"to": to, "value": value})]
        case MatrixUnit(name, clear=clear):
            return [Form(f"clear, for the matrix unit {name}", clear, {"to": to, "value": value})]
    return _vector_forms(node.place, node.name, to, value)


def _vector_forms(unit: VectorUnit, instruction: str, to: Load, value: Expr) -> Sequence[Form]:
    def form(name: str, **operands: Expr) -> Form:
        label = f'c["{name}"], for the vector unit {unit.name}'
        return Form(label, unit.template(name), {"to": to, **operands}, operation_of(name), name.startswith("reduce_"))

    def is_number(operand: Expr) -> bool:
        return not isinstance(operand, Load) or operand.buffer.memory == GLOBAL

    if instruction in ("vfill", "viota") or (instruction == "vcopy" and is_number(value)):
        return [form("fill", value=value)]
    name, operands = operation_in(value, is_fused=instruction == "vmla")
    if is_number(operands[-1]):
        return [form(f"{name}_scalar", a=operands[0], value=operands[-1])]
    forms = [form(name, **dict(zip(SOURCES, operands, strict=False)))]
    if instruction == "vmla" or instruction.startswith("vreduce"):
        terms = operands if instruction == "vmla" else operands[1:]
        folding = form(f"reduce_{name}", **dict(zip(SOURCES, terms, strict=False)))
        forms += [folding] if folding.template else []
    return forms
