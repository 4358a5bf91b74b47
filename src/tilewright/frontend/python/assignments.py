"""Assigning to variables, elements, slices and the items of lists."""

import ast
from collections.abc import Collection, Sequence
from typing import cast

from tilewright.dialect.python_operators import OPERATOR_NAMES
from tilewright.frontend.python import arrays, containers, growing, lists, table_methods
from tilewright.frontend.python.accumulators import add_mixed_term, check_narrow_total, note_start
from tilewright.frontend.python.choices import parts_of
from tilewright.frontend.python.comprehensions import TOTAL
from tilewright.frontend.python.conversions import convert_for_store
from tilewright.frontend.python.demanded_bits import DemandedBits
from tilewright.frontend.python.expressions import EnclosingFrame, ExpressionTranslator, is_fresh
from tilewright.frontend.python.liveness import changed_names, names_in
from tilewright.frontend.python.registry import METHODS
from tilewright.frontend.python.source import Raises, Refusal
from tilewright.frontend.python.tables import HashTable
from tilewright.frontend.python.values import (
    Closure,
    GrowingList,
    ListLiteral,
    Scalar,
    Value,
    View,
    cases_of,
    describe,
    is_narrow,
    is_number,
    type_of,
)
from tilewright.frontend.python.variables import same_value, snapshot
from tilewright.frontend.python.views import subscript
from tilewright.ir.expr import Load


class Assignments:
    """Translates the assignments of one frame."""

    def __init__(self, frame: EnclosingFrame, evaluator: ExpressionTranslator, body: Sequence[ast.stmt]) -> None:
        self.frame = frame
        self.builder = frame.builder
        self.evaluator = evaluator
        self._changed = changed_names(body)
        self._uses = DemandedBits(body, lambda name: None if frame.variables.may_be_unset(name) else frame.lookup(name))
        self._read: Collection[str] = ()
        """The variables that the current statement reads."""
        for name, value in frame.variables.bindings.items():
            note_start(self.builder, (self, name), value, False)

    def statement(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        """Translates an assignment of the expression `node` to one or more targets."""
        self.builder.naming = targets[0].id if isinstance(targets[0], ast.Name) else "array"
        match targets, node:
            case [ast.Name(name)], ast.BinOp(ast.Name(first) as total, ast.Add() | ast.Sub() as op, term) if (
                name == first and self._is_carried(name)
            ):
                value = self._operation(name, op, *self.evaluator.values([total, term]))
            case _:
                value = self._changeable(targets, node, self.evaluator.value(node))
        self._read = names_in(node, ast.Load)
        if len(targets) > 1:
            value = snapshot(self.builder, "value", value)
        for target in targets:
            if isinstance(target, ast.Name) and isinstance(node, ast.Lambda):
                self.frame.variables.assign(target.id, value)
            else:
                self.assign(target, value)
        self._read = ()

    def _changeable(self, targets: Sequence[ast.expr], node: ast.expr, value: Value) -> Value:
        """Copies a new list into a buffer, if the function assigns to the items of its variable."""
        match targets, node:
            case [ast.Tuple(parts)], ast.Tuple(nodes) if len(parts) == len(nodes) == len(value):
                return tuple(self._changeable([p], n, v) for p, n, v in zip(parts, nodes, value, strict=True))
        is_changed = any(isinstance(target, ast.Name) and target.id in self._changed for target in targets)
        if is_changed and isinstance(value, ListLiteral) and is_fresh(node, len(lists.shape_of(value))):
            with growing.growing_if_refused(self.builder, value.site):
                copy = lists.copy(self.builder, (self.frame.path, node, "changed"), value)
            return growing.made_at(self.builder, value.site, copy)
        return value

    def assign(self, target: ast.expr, value: Value) -> None:
        """Assigns a value to a name, a subscript, or a tuple of targets."""
        match target:
            case ast.Name(name):
                check_no_closure(value)
                self._bind(name, value, name in self._read, target)
            case ast.Tuple(parts) | ast.List(parts):
                star = next((n for n, part in enumerate(parts) if isinstance(part, ast.Starred)), None)
                items = snapshot(
                    self.builder, "item", self.evaluator.items(value, len(parts) if star is None else None)
                )
                if star is not None and (stop := len(items) - len(parts) + star + 1) >= star:
                    items = (*items[:star], ListLiteral(items[star:stop]), *items[stop:])
                if len(items) != len(parts):
                    raise Raises(f"{len(items)} values cannot be unpacked into {len(parts)} names", "range")
                for part, item in zip(parts, items, strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript(owner, key):
                value, whole, at = self.evaluator.values([owner, key], [value])
                if isinstance(whole, HashTable):
                    table = containers.dictionary(whole)
                    containers.inlined(self.frame, target, table_methods.set_item, table, at, value)
                else:
                    self._store(whole, at, value)
            case ast.Attribute(ast.Name(name), "shape"):
                self._reshape(name, value)
            case ast.Attribute(_, "real" | "imag"):
                value, part = self.evaluator.values([target], [value])
                self._store(part, ..., value)
            case _:
                raise Refusal(f"cannot assign to {ast.unparse(target)} in a kernel")

    def _reshape(self, name: str, shape: Value) -> None:
        """Translates `name.shape = shape`, for an array that nothing else refers to."""
        variables = self.frame.variables
        array = self.frame.lookup(name)
        others = (part for other, value in variables.bindings.items() if other != name for part in parts_of(value))
        is_new = isinstance(array, View) and array.buffer.name in self.builder.arrays and len(self.frame.path) == 1
        if not is_new or self.builder.scope.branch_depth or any(same_value(part, array) for part in others):
            raise Refusal(f"cannot assign to {name}.shape here", f"Write {name} = {name}.reshape(...).")
        variables.assign(name, METHODS["reshape"](self.builder, array, shape))

    def _is_carried(self, name: str) -> bool:
        variables = self.frame.variables
        return variables.is_pinned(name) and is_number(variables.bindings.get(name))

    def _operation(self, name: str, op: ast.operator, old: Value, term: Value) -> Value:
        """Computes the new value for `name op= term`, keeping a sum a plain reduction where possible."""
        is_sum = isinstance(op, ast.Add | ast.Sub) and self._is_carried(name)
        total = add_mixed_term(self.builder, (self, name), OPERATOR_NAMES[type(op)], old, term) if is_sum else None
        return self.evaluator.operate(op, old, term) if total is None else total

    def _bind(self, name: str, value: Value, reads_itself: bool, target: ast.expr) -> None:
        builder, variables = self.builder, self.frame.variables
        key = self, name
        label = "this sum" if name == TOTAL else f"the variable {name}"

        def used_bits() -> float:
            return builder.used_bits if name == TOTAL else self._uses.bits(name, target.lineno)

        is_sum = reads_itself and check_narrow_total(
            builder, key, label, variables.bindings.get(name), value, used_bits
        )
        is_replaced = is_number(value) and any(is_narrow(type_of(case.value).dtype) for case in cases_of(value))
        if not is_sum and (is_replaced or not variables.is_pinned(name)):
            builder.totals.pop(key, None)
        if not (reads_itself and variables.is_pinned(name)):
            note_start(builder, key, value, variables.is_pinned(name))
        variables.assign(name, value)

    def _place(self, owner: Value, key: Value) -> Scalar | View:
        if isinstance(owner, ListLiteral | GrowingList):
            return growing.as_growing(self.builder, owner).item(key)  # type: ignore[no-any-return]
        if owner is None:
            raise Raises("cannot assign to an item of None")
        if not isinstance(owner, View):
            raise Refusal(f"cannot assign to an item of {describe(owner)}")
        if lists.is_list(self.builder, owner):
            return lists.part(self.builder, owner, key)
        owner = arrays.in_memory(self.builder, owner)
        arrays.check_writable(self.builder, owner)
        return subscript(self.builder, owner, key)

    def _store(self, owner: Value, key: Value, value: Value) -> None:
        if isinstance(owner, ListLiteral | GrowingList):
            growing.as_growing(self.builder, owner).set_item(key, value)
            return
        if self.builder.list_type(owner):
            lists.check_total(self.builder, owner, key, value)
            with growing.growing_if_refused(self.builder, growing.site_of(self.builder, owner)):
                lists.store(self.builder, owner, key, value)
            return
        if isinstance(place := self._place(owner, key), View):
            is_mixed = lists.has_several_types(self.builder, value)
            arrays.update(self.builder, place, lists.stored_as(self.builder, value, place.dtype) if is_mixed else value)
            return
        assert isinstance(place.expr, Load)
        is_single = isinstance(value, View) and not value.shape
        self.builder.store(
            place.expr, convert_for_store(self.builder, Scalar(value.value, False) if is_single else value, place.dtype)
        )

    def update(self, node: ast.AugAssign) -> None:
        """Translates an augmented assignment, such as `x += 1` or `A[i] *= 2`."""
        evaluator = self.evaluator
        self.builder.naming = "array"
        match node.target:
            case ast.Name(name):
                old, term = evaluator.values([node.value], [self.frame.lookup(name)])
                if growing.is_any_list(self.builder, old):
                    self._extend(old, node.op, term)
                elif isinstance(old, HashTable):
                    containers.operation(self.frame, node, node.op, old, term, in_place=True)
                elif isinstance(old, View):
                    arrays.update(self.builder, old, evaluator.operate(node.op, old, term), casting="same_kind")
                else:
                    self._bind(name, self._operation(name, node.op, old, term), True, node.target)
            case ast.Subscript(owner, key):
                whole, at = evaluator.values([owner, key])
                owner_value, key_value = containers.entry(self.frame, node, whole, at)
                place = self._place(owner_value, key_value)
                stores = len(self.builder.updated)
                old, key_value, at, term = evaluator.values([node.value], [place, key_value, at])
                if len(self.builder.updated) > stores:  # which may have moved a dictionary's entries
                    owner_value, key_value = containers.entry(self.frame, node, whole, at)
                if growing.is_any_list(self.builder, place):
                    self._extend(place, node.op, term)
                    return
                new = evaluator.operate(node.op, old, term)
                if isinstance(place, View):
                    arrays.update(
                        self.builder,
                        place if old is place else cast(View, self._place(owner_value, key_value)),
                        new,
                        casting="same_kind",
                    )
                else:
                    self._store(owner_value, key_value, new)
            case ast.Attribute(_, "real" | "imag"):
                self.update(ast.AugAssign(ast.Subscript(node.target, ast.Constant(...)), node.op, node.value))
            case _:
                raise Refusal(f"cannot assign to {ast.unparse(node.target)} in a kernel")

    def _extend(self, items: Value, op: ast.operator, more: Value) -> None:
        if not isinstance(op, ast.Add) or (isinstance(more, View) and not lists.is_list(self.builder, more)):
            raise Refusal("a list can be updated only by += with another list", "Use extend, or an array.")
        growing.as_growing(self.builder, items).extend(more)


def check_no_closure(value: Value) -> None:
    """Refuses to assign or return an inner function. Liveness analysis can follow one only under its own name."""
    if isinstance(value, Closure):
        raise Refusal(f"the inner function {value.name} can only be called, or passed to another function")
    if isinstance(value, tuple):
        for item in value:
            check_no_closure(item)
