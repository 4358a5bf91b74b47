"""Prints a program in short, as a schedule does: its loops, and each block's statements in terms of them."""

from collections.abc import Iterable

from tilewright.ir.bounds import Ranges, ranges_of, size_ranges
from tilewright.ir.conditions import unproven
from tilewright.ir.expr import conjunction
from tilewright.ir.expr_printer import expr_text, value_text
from tilewright.ir.printer import allocation_lines, loop_heading, loop_preamble, statement_text
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, Loop, Stmt
from tilewright.ir.substitute import bound_conditions, substitute


def outline_text(program: Program) -> str:
    """Prints a program without its parameters and without the signatures of its blocks."""
    return "\n".join([*allocation_lines(program.temporaries), *_body(program.body, size_ranges(program))])


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _body(body: Body, ranges: Ranges) -> list[str]:
    return [line for node in body for line in _statement(node, ranges)]


def _statement(node: Stmt, ranges: Ranges) -> list[str]:
    if isinstance(node, Loop):
        inside = _body(node.body, {**ranges, **ranges_of(node.axes)})
        return [loop_heading(node), *_indented([*loop_preamble(node), *inside])]
    if not isinstance(node, Block):
        return statement_text(node).splitlines()
    body = tuple(substitute(child, node.bindings) for child in node.body)
    if node.store:
        init = f", init {value_text(substitute(node.init.value, node.bindings))}" if node.init else ""
        lines = [f"{statement_text(body[0])}  # {node.name}{init}"]
    else:
        instruction = f', intrinsic="{node.intrinsic.name}"' if node.intrinsic else ""
        inside = [*allocation_lines(node.temporaries), *_body(body, ranges)]
        lines = [f'with tw.block("{node.name}"{instruction}):', *_indented(inside)]
    conditions = unproven(bound_conditions(node), ranges)
    return [f"if {expr_text(conjunction(conditions))}:", *_indented(lines)] if conditions else lines
