"""Dead store elimination for the optional temporaries that tell the cases of a number apart.

Most of them are never read, and are removed. Stores to the remaining flags are hoisted out of branches and loops.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from tilewright.ir.calls import HostCall
from tilewright.ir.expr import Op, can_fail, const, constant_value, less, negation, select
from tilewright.ir.index import Expr
from tilewright.ir.node import splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import (
    Body,
    If,
    Loop,
    Measure,
    Stmt,
    Store,
    While,
    jumps_out,
    map_bodies,
    read_by,
    statements,
    touched_by,
    written_by,
)


def without_unused(program: Program, optional: Set[str], flags: Set[str]) -> Program:
    """Removes the `optional` buffers that nothing needs, along with their stores.

    One is needed if a statement reads it that is not itself removed. The `flags` are the optional buffers that hold 0
    or 1.
    """
    sources: dict[str, set[str]] = {}
    pending: list[str] = []
    for node in statements(*program.body):
        match node:
            case Store(buffer) if buffer.name in optional:
                sources.setdefault(buffer.name, set()).update(read_by(node))
            case Store() | HostCall() | Measure():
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
        return () if is_emptied else _with_flags_outside(result, flags)

    result: Program = pruned(program) if optional else program
    return result


def _with_flags_outside(node: Stmt, flags: Set[str]) -> Body:
    """Hoists stores that only clear a flag out of a branch or a loop, so that a conditional sum stays a reduction."""
    match node:
        case If(condition, then, otherwise) if not can_fail(condition):
            first, then = _clearings(node, then, condition, flags)
            second, otherwise = _clearings(node, otherwise, negation(condition), flags)
            return *first, *second, replace(node, then=then, otherwise=otherwise)
        case Loop([axis], body) if not can_fail(axis) and not read_by(axis):
            own = flags - {buffer.name for buffer in node.temporaries}
            first, body = _clearings(node, body, less(axis.start, axis.stop), own)
            return *first, replace(node, body=body)
    return (node,)


def _clearings(owner: Stmt, body: Body, runs: Expr, flags: Set[str]) -> tuple[Body, Body]:
    """Splits a body into the stores that can move before its `owner`, and the rest.

    `runs` is the condition under which the body runs.
    """
    moved: list[Stmt] = []
    kept: list[Stmt] = []
    for node in body:
        mask = _mask(node, flags)
        if mask and isinstance(node, Store) and _is_movable(owner, kept, node, mask):
            moved.append(replace(node, value=Op("min", (node.target, select(runs, mask, const(1, mask.dtype))))))
        else:
            kept.append(node)
    return tuple(moved), tuple(kept)


def _mask(node: Stmt, flags: Set[str]) -> Expr | None:
    """Returns `mask` for a store `flag = min(flag, mask)` or 0 for `flag = 0`, and otherwise None."""
    if not isinstance(node, Store) or node.buffer.name not in flags or node.indices:
        return None
    match node.value:
        case Op("min", (flag, mask)) if flag == node.target:
            return mask
    return node.value if constant_value(node.value) == 0 else None


def _is_movable(owner: Stmt, earlier: Sequence[Stmt], store: Store, mask: Expr) -> bool:
    others = [node for node in owner.children() if node is not store]
    if store.buffer.name in touched_by(*others, mask) or jumps_out(*earlier) or can_fail(mask):
        return False
    if isinstance(owner, Loop):
        return mask.variables.isdisjoint(owner.names) and written_by(owner).isdisjoint(read_by(mask))
    return written_by(*earlier).isdisjoint(read_by(mask))
