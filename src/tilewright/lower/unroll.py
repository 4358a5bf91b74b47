"""Expands unrolled loops and loops of one iteration, and simplifies what the loops' ranges decide."""

from dataclasses import replace

from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify, size_ranges
from tilewright.ir.expr import FALSE, TRUE
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, If, Loop, Stmt, While, map_bodies
from tilewright.ir.substitute import substitute


def unroll(program: Program) -> Program:
    """Unrolls and simplifies a flat program."""
    return replace(program, body=simplified(program.body, size_ranges(program)))


def simplified(body: Body, ranges: Ranges) -> Body:
    """Unrolls and simplifies some statements, given the ranges of the variables around them."""
    return splice(body, lambda node: _statement(node, ranges))


def _statement(node: Stmt, ranges: Ranges) -> Stmt | Body:
    match node:
        case Loop() if not has_data_bounds(node):
            return _loop(replace(node, axes=tuple(simplify(axis, ranges) for axis in node.axes)), ranges)
        case If(condition, then, otherwise):
            condition = simplify(condition, ranges)
            if condition in (TRUE, FALSE):
                return simplified(then if condition == TRUE else otherwise, ranges)
            then, otherwise = simplified(then, ranges), simplified(otherwise, ranges)
            return type(node)(condition, then, otherwise) if then or otherwise else ()
        case Loop() | Block() | While():
            return map_bodies(node, lambda body: simplified(body, ranges))
    return simplify(node, ranges)


def _loop(loop: Loop, ranges: Ranges) -> Body:
    if any(interval(axis.extent, ranges)[1] <= 0 for axis in loop.axes):
        return ()
    axis = next((a for a in loop.axes if a.extent.constant == 1 or loop.kind == "unrolled"), None)
    if axis is None or (loop.thread and len(loop.axes) == 1):
        body = simplified(loop.body, {**ranges, **ranges_of(loop.axes)})
        return (replace(loop, body=body),) if body else ()
    rest: Body = loop.body
    if others := tuple(other for other in loop.axes if other is not axis):
        rest = (replace(loop, axes=others),)
    elif loop.temporaries:
        rest = (Block(f"{loop.name}'", (), loop.body, temporaries=loop.temporaries),)
    copies = (substitute(node, {axis.name: axis.start + n}) for n in range(axis.extent.offset) for node in rest)
    return simplified(tuple(copies), ranges)
