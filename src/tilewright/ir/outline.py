"""A program at a glance: its loops, and each block's statements in terms of them."""

from collections.abc import Iterable

from tilewright.ir.expr import conjunction
from tilewright.ir.notation import expr_text
from tilewright.ir.printer import allocation_lines, loop_heading, statement_text
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, Loop, Stmt, Store
from tilewright.ir.substitute import substitute


def outline_text(program: Program) -> str:
    return "\n".join([*allocation_lines(program.temporaries), *_body(program.body)])


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _body(body: Body) -> list[str]:
    return [line for node in body for line in _statement(node)]


def _statement(node: Stmt) -> list[str]:
    if isinstance(node, Loop):
        return [loop_heading(node), *_indented([*allocation_lines(node.temporaries), *_body(node.body)])]
    if not isinstance(node, Block):
        return statement_text(node).splitlines()
    body = tuple(substitute(child, node.bindings) for child in node.body)
    if isinstance(node.store, Store):
        init = f", init {expr_text(substitute(node.init.value, node.bindings))}" if node.init else ""
        lines = [f"{statement_text(body[0])}  # {node.name}{init}"]
    else:
        instruction = f", intrinsic={node.intrinsic.name}" if node.intrinsic else ""
        lines = [
            f'with tw.block("{node.name}"{instruction}):',
            *_indented([*allocation_lines(node.temporaries), *_body(body)]),
        ]
    conditions = [*node.predicate, *(substitute(condition, node.bindings) for condition in node.domain)]
    return [f"if {expr_text(conjunction(conditions))}:", *_indented(lines)] if conditions else lines
