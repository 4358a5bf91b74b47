"""Hoists the setup of an intrinsic, such as the loading of a configuration register, out of the loops around its calls.

A `Setup` runs only if another configuration is in place, which the printed code tests. So hoisting only saves tests.
"""

from dataclasses import replace

from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify, size_ranges
from tilewright.ir.calls import HostCall
from tilewright.ir.expr import constant_value
from tilewright.ir.index import Expr
from tilewright.ir.interning import immutable
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import contains, find, rewrite, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Loop, Stmt, map_bodies, read_by, temporaries_of, variables_of
from tilewright.lower.flatten import IntrinsicCall, is_task, written_in
from tilewright.lower.storage import offset_of


@immutable
class Setup(Stmt):
    """Runs `code`, unless it has been the last to run on this thread, with the same values."""

    code: str
    release: str
    values: tuple[Expr, ...]
    """What each `${...}` in the code stands for."""


def setup_of(call: IntrinsicCall) -> Setup:
    """Returns the setup that a call on physical buffers needs."""
    intrinsic = call.intrinsic
    values = dict(zip(intrinsic.values, call.values, strict=True))
    ends = iter(call.elements[len(call.elements) - 2 * len(intrinsic.setup_strides) :])
    for name in intrinsic.setup_strides:
        first, second = next(ends), next(ends)
        values[name] = offset_of(second) - offset_of(first)
    return Setup(intrinsic.setup, intrinsic.release, tuple(values[name] for name in intrinsic.setup_values))


def hoist_setups(program: Program) -> Program:
    """Puts its setup before each call of a flat program, outside the loops in which it stays the same."""
    if not any(call.intrinsic.setup for call in find(IntrinsicCall, program)):
        return program
    ranges = size_ranges(program)
    return replace(program, body=splice(program.body, lambda node: _hoisted(node, ranges)))


def _hoisted(node: Stmt, ranges: Ranges) -> tuple[Stmt, ...]:
    if isinstance(node, IntrinsicCall):
        return (simplify(setup_of(node), ranges), node) if node.intrinsic.setup else (node,)
    inside = {**ranges, **ranges_of(node.axes)} if isinstance(node, Loop) and not has_data_bounds(node) else ranges
    node = map_bodies(node, lambda body: splice(body, lambda child: _hoisted(child, inside)))
    found = set(find(Setup, node))
    if len(found) != 1 or not _can_leave(node, setup := found.pop(), ranges):
        return (node,)
    return setup, rewrite(node, lambda inner: () if inner == setup else inner)


def _can_leave(node: Stmt, setup: Setup, ranges: Ranges) -> bool:
    """Tells whether a statement's only setup can run before it. It must not get values that no call would have."""
    if contains(HostCall, node) or any(map(is_task, find(Loop, node))):
        return False
    if all(constant_value(value) is not None for value in setup.values):
        return True
    if not isinstance(node, Loop) or has_data_bounds(node) or setup not in node.body:
        return False
    changing = written_in(node).union(buffer.name for buffer in temporaries_of(node))
    is_same = variables_of(setup.values).isdisjoint(node.names) and changing.isdisjoint(read_by(setup))
    return is_same and all(interval(axis.extent, ranges)[0] >= 1 for axis in node.axes)
