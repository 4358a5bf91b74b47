"""Prepares the outline of a program with measured sizes, so that its sections use no outer loop's variable."""

from dataclasses import replace

from tilewright.ir.bounds import interval, size_ranges
from tilewright.ir.index import ZERO, evaluate, has_data, index
from tilewright.ir.measures import has_sections, is_in_outline, size_variable
from tilewright.ir.names import Names
from tilewright.ir.node import N
from tilewright.ir.program import Program
from tilewright.ir.stmt import Loop, Measure, Stmt, map_bodies
from tilewright.ir.substitute import substitute
from tilewright.normalize.branches import without_jumps

_UNKNOWN_COUNT = 16


def with_measured_counters(flat: Program) -> Program:
    """Makes each loop of the outline measure its own variable, which is then a size to the sections inside."""
    names = Names(flat)
    hints = dict(flat.hints)

    def visit(node: Stmt) -> Stmt:
        if not is_in_outline(node):
            return node
        if isinstance(node, Loop) and not has_sections(node.body):
            return replace(node, body=without_jumps(node.body))
        return inside(counting(node) if isinstance(node, Loop) else node)

    def inside(node: N) -> N:
        return map_bodies(node, lambda body: tuple(map(visit, body)))

    def counting(loop: Loop) -> Loop:
        (axis,) = loop.axes
        size = names.value(axis.name)
        first = ZERO if interval(axis.start, size_ranges(flat))[0] >= 0 else axis.start
        stop = axis.stop - first
        hints[size] = _UNKNOWN_COUNT if has_data(stop) else max(evaluate(stop, hints), 0) // 2
        measure = Measure(size, index(axis.name) - first, hint=hints[size], origin=loop.origin)
        body = (substitute(node, {axis.name: index(size) + first}) for node in loop.body)
        return replace(loop, body=(measure, *body), temporaries=(size_variable(size), *loop.temporaries))

    return inside(flat)
