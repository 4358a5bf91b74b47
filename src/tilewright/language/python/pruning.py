"""Removing the optional temporaries that nothing needs from a flat program."""

from collections.abc import Set
from dataclasses import replace
from typing import Any

from tilewright.ir.node import splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, If, Loop, Stmt, Store, While, map_bodies, read_by, statements


def without_unused(program: Program, optional: Set[str]) -> Program:
    """An `optional` buffer stays if a statement reads it that is not itself a store to one that goes."""
    sources: dict[str, set[str]] = {}
    pending: list[str] = []
    for node in statements(*program.body):
        match node:
            case Store(buffer) if buffer.name in optional:
                sources.setdefault(buffer.name, set()).update(read_by(node))
            case Store():
                pending += read_by(node)
            case If(condition) | While(condition):
                pending += read_by(condition)
            case Loop(axes):
                pending += read_by(*axes)
    unused = set(optional)
    while pending:
        if (name := pending.pop()) in unused:
            unused.remove(name)
            pending += sources.get(name, ())

    def pruned(owner: Any) -> Any:
        owner = map_bodies(owner, lambda body: splice(body, visit))
        if isinstance(owner, Program | Loop):
            return replace(owner, temporaries=tuple(each for each in owner.temporaries if each.name not in unused))
        return owner

    def visit(node: Stmt) -> Stmt | Body:
        if isinstance(node, Store):
            return () if node.buffer.name in unused else node
        result: Stmt = pruned(node)
        is_emptied = isinstance(node, Loop) and isinstance(result, Loop) and node.body and not result.body
        return () if is_emptied else result

    result: Program = pruned(program) if unused else program
    return result
