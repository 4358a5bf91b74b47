"""Translates the methods and operators of lists, dictionaries and sets, by calls of the kernels for them."""

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, Protocol, cast

from tilewright.dialect.python_operators import OPERATOR_NAMES
from tilewright.frontend.python import growing, library, list_methods, lists, table_methods
from tilewright.frontend.python.arithmetic import logical_not
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.comprehensions import comprehension_loop
from tilewright.frontend.python.item_by_item import contains
from tilewright.frontend.python.iterations import iteration
from tilewright.frontend.python.signatures import Signature
from tilewright.frontend.python.source import Raises, Refusal
from tilewright.frontend.python.tables import HashTable, new_table
from tilewright.frontend.python.values import Closure, Container, Iteration, ListLiteral, Value, describe


class Caller(Protocol):
    """Declares what it takes to inline a kernel."""

    builder: Builder
    path: tuple[Hashable, ...]

    def call(
        self,
        node: ast.AST,
        function: FunctionType,
        args: Sequence[Value],
        kw: Mapping[str, Value],
        signatures: Sequence[Signature] = (),
    ) -> Value: ...


def inlined(caller: Caller, node: ast.AST, kernel: Callable[..., Any], *args: Value) -> Value:
    """Calls one of our kernels at some place."""
    return caller.call(node, cast(FunctionType, kernel), args, {})


def listed(caller: Caller, node: ast.AST, items: Value = (), *others: Value) -> Value:
    """Translates `list(items)`."""
    if others:
        raise Refusal("list takes one argument")
    if isinstance(items, tuple):
        return ListLiteral(items)
    builder, site = caller.builder, (caller.path, node)
    if isinstance(items, Container) or site in builder.findings.growing:
        return growing.new_list(builder, site, iterable(caller, node, items))
    with growing.growing_if_refused(builder, site):
        if lists.is_list(builder, items):
            return lists.shallow_copy(builder, site, items)
        return comprehension_loop(builder, site, iteration(builder, items), lambda x: x, True)


def table_of(caller: Caller, node: ast.AST, kind: type, *items: Value) -> HashTable:
    """Translates `dict(items)` or `set(items)`."""
    table = new_table(caller.builder, (caller.path, node), kind)
    if items:
        method(caller, table, "update").run(caller, node, items, {})
    return table


def iterable(caller: Caller, node: ast.AST, value: Value) -> Value:
    """Replaces a dictionary or a set by the loop over it."""
    return value.entries(inlined(caller, node, table_methods.order, value)) if isinstance(value, HashTable) else value


def entry(caller: Caller, node: ast.AST, owner: Value, key: Value) -> tuple[Value, Value]:
    """Replaces a dictionary and a key by the list of its values and a position in that."""
    if not isinstance(owner, HashTable):
        return owner, key
    return dictionary(owner).storage.values, inlined(caller, node, table_methods.entry_of, owner, key)


def dictionary(table: HashTable) -> HashTable:
    """Makes sure that a table takes a subscript."""
    if table.kind is not dict or table.view:
        raise Raises(f"{table} cannot be indexed")
    return table


def method(caller: Caller, owner: Value, name: str) -> Closure:
    """Returns a bound method of a list, a dictionary or a set."""
    builder = caller.builder
    if isinstance(owner, HashTable):
        kernel = None if owner.view else table_methods.METHODS[owner.kind].get(name)
    elif name in ("append", "extend"):
        change = getattr(growing.as_growing(builder, owner), name)

        def run(caller: Caller, node: ast.AST, args: Sequence[Value], keywords: Mapping[str, Value]) -> None:
            args = [iterable(caller, node, each) for each in args] if name == "extend" else args
            library.call(builder, lambda _, value, /: change(value), args, keywords)

        return Closure(name, run)
    elif name == "copy":
        return Closure(name, lambda caller, node, args, _: listed(caller, node, owner, *args))
    else:
        if name in list_methods.CHANGING_METHODS:
            growing.as_growing(builder, owner)
        kernel = (list_methods.READING_METHODS | list_methods.CHANGING_METHODS).get(name)
    if not kernel:
        raise Refusal(f"{describe(owner)} has no attribute {name} that a kernel can use")

    def call(caller: Caller, node: ast.AST, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        kept = (
            listed(caller, node, each) if isinstance(each, Iteration) and not each.reusable else each for each in args
        )
        return caller.call(node, cast(FunctionType, kernel), [owner, *kept], keywords)

    return Closure(name, call)


def delete(caller: Caller, node: ast.AST, owner: Value, key: Value) -> None:
    """Translates `del owner[key]`."""
    if isinstance(owner, HashTable):
        dictionary(owner)
    elif isinstance(key, slice) or not growing.is_any_list(caller.builder, owner):
        raise Refusal("only one item of a list or a dictionary can be deleted", "Assign the slices to keep.")
    method(caller, owner, "pop").run(caller, node, [key], {})


def membership(caller: Caller, node: ast.AST, wanted: Value, items: Value) -> Value:
    """Translates `wanted in items`."""
    if isinstance(items, HashTable) and items.view in (None, "keys"):
        return inlined(caller, node, table_methods.contains, items, wanted)
    return inlined(caller, node, contains, wanted, items)


def operation(caller: Caller, node: ast.AST, op: ast.AST, first: Value, second: Value, in_place: bool = False) -> Value:
    """Translates an operator on dictionaries or sets, or a comparison of lists."""
    name, tables = OPERATOR_NAMES.get(type(op)), [each for each in (first, second) if isinstance(each, HashTable)]
    are_whole = len(tables) == 2 and not any(each.view for each in tables)
    if name in ("eq", "ne") and (are_whole or not tables):
        same = inlined(caller, node, (table_methods if tables else list_methods).are_equal, first, second)
        return same if name == "eq" else logical_not(same)
    if not are_whole or name not in table_methods.SET_OPERATORS or dict in (each.kind for each in tables):
        raise Refusal(f"this operator is not supported for {describe(first)} and {describe(second)}")
    return inlined(caller, node, cast(FunctionType, table_methods.SET_OPERATORS[name][in_place]), first, second)
