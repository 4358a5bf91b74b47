"""Replaces the cheap branches of a CPU's scalar loops by selects without a jump (if-conversion), where data decides.

A C compiler takes such a branch to be predictable, and one that is not costs as much as a dozen instructions.

    if X[i] > 0:              run = choose(X[i] > 0, run + 1, 0)
        run += 1
    else:
        run = 0
"""

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import reduce
from typing import Any

from tilewright.analysis.proofs import stays_inside
from tilewright.ir.accesses import Context, program_context
from tilewright.ir.bounds import interval
from tilewright.ir.dtypes import BOOL, is_float, is_integer
from tilewright.ir.expr import Cast, Junction, Load, Op, Select, can_fail, conjunction, is_affine, select
from tilewright.ir.index import ZERO, Expr, has_data, index
from tilewright.ir.interning import immutable
from tilewright.ir.names import Names
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.reductions import Reduction
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Stmt, Store, While, map_bodies, read_by, statements
from tilewright.lower.carries import assign, new_scalar
from tilewright.lower.recurrences import certain_loads

_CHEAP = frozenset("add sub mul neg abs max min lt le gt ge eq ne not isnan bitand bitor bitxor".split())  # noqa: SIM905
_REMEMBERED = 4096
"""A processor learns so many outcomes of a branch, if calls repeat them."""
_STEPS = Axis("step'", ZERO, index(16))
"""Stands for a loop that data ends."""
_MAX_OPERATIONS = 8
"""Computing more than these for nothing would cost more than a branch that is sometimes predicted."""

_Values = dict[Load, Expr]


@immutable
class BranchFree(Select):
    """Marks a select that evaluates both sides, and picks one without a jump."""


@immutable
class RareIf(If):
    """Marks a branch that is seldom taken, and that has to stay a jump so that the loop can run ahead."""


def without_cheap_branches(program: Program) -> Program:
    """Converts the branches in the serial innermost loops of a flat program that are not inside a vector loop."""
    names = Names(program)

    def visit(node: Stmt, context: Context) -> Stmt:
        if isinstance(node, Loop) and node.kind == "vector":
            return node
        if isinstance(node, Loop | While):
            context = context.counting(node.axes if isinstance(node, Loop) else [_STEPS])
            if not any(isinstance(each, Loop | While) for each in statements(*node.body)):
                is_long = _most_iterations(context) > _REMEMBERED
                return replace(node, body=_Conversion(node, names, context).body(node.body)) if is_long else node
        return map_bodies(node, lambda body: tuple(visit(child, context) for child in body))

    return map_bodies(program, lambda body: tuple(visit(child, program_context(program)) for child in body))


def _most_iterations(context: Context) -> float:
    extents = (_STEPS.extent if has_data(axis.extent) else axis.extent for axis in context.axes)
    return math.prod(max(interval(extent, context.ranges)[1], 1) for extent in extents)


class _Conversion:
    """Converts the branches of one loop."""

    def __init__(self, loop: Loop | While, names: Names, context: Context) -> None:
        self.context = context
        self.names = names
        self.stores = [store for store in find(Store, loop) if not store.indices]

    def body(self, body: Body) -> Body:
        return tuple(self._converted(node) or map_bodies(node, self.body) for node in body)

    def _converted(self, node: Stmt) -> Stmt | None:
        match node:
            case If(outer, [If(inner, then, [])], []):
                return self._converted(If(conjunction([outer, inner]), then))
        if isinstance(node, Store) and type(choice := node.value) is Select:
            condition, sides = choice.condition, [{node.target: choice.then}, {node.target: choice.otherwise}]
        elif isinstance(node, If) and _sets_only_variables(node):
            condition, sides = node.condition, [_outcome(node.then, {}), _outcome(node.otherwise, {})]
        else:
            return None
        first, *later = condition.operands if isinstance(condition, Junction) else (condition,)
        if not read_by(condition) or can_fail(*sides[0]):
            return None
        test = _joined(condition.word, [first, *map(_eager, later)]) if isinstance(condition, Junction) else condition
        if not self._is_erratic(condition, sides):
            test = test if _is_cheap(later, {*certain_loads(first)}, self.context) else condition
            return RareIf(test, node.then) if isinstance(node, If) and not node.otherwise else None
        if not _is_cheap([*later, *sides[0].values(), *sides[1].values()], {*certain_loads(first)}, self.context):
            return None
        taken = new_scalar(self.names, "taken", BOOL)
        values = _merged(taken, *sides)
        new = {target: new_scalar(self.names, f"{target.buffer.name}_new", target.dtype) for target in values}
        steps = [assign(taken, test)]
        steps += (assign(new[target], _eager(value)) for target, value in values.items())
        steps += (assign(target, value) for target, value in new.items())
        return Block(
            self.names.block("select"), (), tuple(steps), temporaries=(taken.buffer, *(n.buffer for n in new.values()))
        )

    def _is_erratic(self, condition: Expr, sides: Sequence[_Values]) -> bool:
        """Tells whether a branch is better off without a prediction.

        A prediction lets the loop run ahead of a condition on what the branch itself sets. That pays for a record such
        as a running minimum, which is rarely broken, but not for the two-way choice of a search.
        """
        sources = read_by(condition)
        while more := read_by(*(store for store in self.stores if store.buffer.name in sources)) - sources:
            sources |= more
        targets = [target for side in sides for target in side]
        is_fed_back = any(target.buffer.name in sources for target in targets)
        return not is_fed_back or (all(sides) and not any(is_float(target.dtype) for target in targets))


def _sets_only_variables(branch: If) -> bool:
    inside = list(statements(branch))
    is_plain = all(isinstance(node, If) or (isinstance(node, Store) and not node.indices) for node in inside)
    return is_plain and len(inside) <= _MAX_OPERATIONS and not can_fail(*branch.then, *branch.otherwise)


def _outcome(body: Body, before: _Values) -> _Values:
    """Returns what the variables hold after some statements, in terms of what they held at first."""
    values = dict(before)

    def present(value: Expr) -> Expr:
        return rewrite(value, lambda node: values.get(node, node))

    for node in body:
        if isinstance(node, Store):
            values[node.target] = present(node.value)
        elif isinstance(node, If):
            values = _merged(present(node.condition), _outcome(node.then, values), _outcome(node.otherwise, values))
    return values


def _merged(condition: Expr, then: _Values, otherwise: _Values) -> _Values:
    return {each: select(condition, then.get(each, each), otherwise.get(each, each)) for each in then | otherwise}


def _is_cheap(values: Sequence[Expr], loaded: Set[Load], context: Context) -> bool:
    """Tells whether some values take few instructions, and may be computed wherever some elements are `loaded`."""
    others = {load for load in find(Load, *values) if load.indices and load not in loaded}
    operations = set(find(Op, *values)).difference(find(Op, *loaded))
    if can_fail(*values) or len(operations) + len(others) > _MAX_OPERATIONS:
        return False
    are_safe = (all(map(is_affine, load.indices)) and stays_inside(load, context) for load in others)
    return all(op.name in _CHEAP for op in operations) and all(are_safe)


def _eager(value: Expr) -> Expr:
    def visit(node: Any) -> Any:
        match node:
            case Select(test, then, otherwise) if node.dtype == BOOL:
                return _joined("or", [_joined("and", [test, then]), _joined("and", [Op("not", (test,)), otherwise])])
            case Select(test, Op("add", (total, step)), same) if total == same and is_integer(node.dtype):
                return Op("add", (total, Op("mul", (Cast(node.dtype, test), step))))
            case Select(test, same, Op("add", (total, _)) as added) if total == same and is_integer(node.dtype):
                return visit(Select(Op("not", (test,)), added, same))
            case Select(test, Op("add" | "max" | "min" as name, (total, term)), same) if total == same:
                return Op(name, (total, BranchFree(test, term, Reduction(name, term).identity)))  # a shorter chain
            case Select(test, then, otherwise):
                return BranchFree(test, then, otherwise)
        return _joined(node.word, node.operands) if isinstance(node, Junction) else node

    return rewrite(value, visit)


def _joined(word: str, conditions: Sequence[Expr]) -> Expr:
    return reduce(lambda first, second: Op(f"bit{word}", (first, second)), conditions)
