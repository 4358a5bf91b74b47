"""Marks the parts of a CPU's large lowered program that become C functions of their own.

A C compiler's time grows faster than the size of a function, and separate functions can be compiled at the same time.
"""

from collections.abc import Collection, Sequence

from tilewright.ir.interning import immutable
from tilewright.ir.memoization import remembered
from tilewright.ir.node import N, contains, find, node_count
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, Loop, Measure, Stmt, bodies, jumps_out, map_bodies
from tilewright.lower.flatten import IntrinsicCall, is_task
from tilewright.lower.heap import Reserve
from tilewright.lower.variables import needed_by_address
from tilewright.lower.vectorize.nodes import Define, Replayed, SteppedLoop, VectorVariable

_LARGE = 1000
"""A program of fewer nodes than this is compiled as a whole."""
_SMALLEST_FUNCTION = 120
"""The nodes that make a call worth its cost."""
_HOT_DEPTH = 3
"""Inside this many loops, a row of a tile is so short that a call would take as long."""


@immutable
class Outlined(Stmt):
    """Runs its body in a function of its own."""

    body: Body


def outline(program: Program, variables: Collection[str]) -> Program:
    """Outlines the loop nests that stand side by side in a program. `variables` are the buffers without an address."""
    return _divided(program, variables, False, 0) if node_count(program) >= _LARGE else program


def _divided(node: N, variables: Collection[str], is_in_task: bool, depth: int) -> N:
    if node_count(node) < 2 * _SMALLEST_FUNCTION or isinstance(node, Replayed):
        return node
    is_in_task = is_in_task or (isinstance(node, Loop) and is_task(node))
    depth += isinstance(node, Loop)

    def divided(body: Body) -> Body:
        body = tuple(_divided(child, variables, is_in_task, depth) for child in body)
        total = sum(map(node_count, body))
        result: list[Stmt] = []
        group: list[Stmt] = []
        for child in body:
            if not _can_move(child, variables, is_in_task):
                result += [*group, child]
                group = []
                continue
            group.append(child)
            if depth >= _HOT_DEPTH and _is_one_row(group):
                continue
            size = sum(map(_inline_size, group))
            if size >= _SMALLEST_FUNCTION and total - sum(map(node_count, group)) >= _SMALLEST_FUNCTION:
                result.append(Outlined(tuple(group)))
                group = []
        return (*result, *group)

    return map_bodies(node, divided)


def _is_one_row(group: Sequence[Stmt]) -> bool:
    """Tells whether statements are vector loops with their edges, and no loop lies around these."""
    is_nested = any(contains(SteppedLoop, loop) for loop in find(Loop, *group))
    return not is_nested and any(contains(SteppedLoop, node) for node in group)


@remembered
def _inline_size(node: Stmt) -> int:
    """Counts the nodes that stay in the function that a statement is in."""
    if isinstance(node, Outlined):
        return 1
    inner = (child for body in bodies(node) for child in body if contains(Outlined, child))
    return node_count(node) - sum(node_count(child) - _inline_size(child) for child in inner)


def _can_move(node: Stmt, variables: Collection[str], is_in_task: bool) -> bool:
    """Tells whether a loop nest can run in another function, which gets a copy of each scalar that it reads."""
    if not (contains(Loop, node) or contains(SteppedLoop, node)) or jumps_out(node):
        return False
    if contains(Measure, node) or contains(Reserve, node):
        return False
    if any(call.intrinsic.setup for call in find(IntrinsicCall, node)):  # Its function knows which setup is in place.
        return False
    defined = {each.variable.name for each in find(Define, node)}
    if any(each.name not in defined for each in find(VectorVariable, node)):
        return False
    if not is_in_task and any(map(is_task, find(Loop, node))):
        return False
    return not needed_by_address(node, variables)
