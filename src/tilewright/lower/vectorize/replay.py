"""Decides whether a vector loop that fails is run again as scalar code, to find the failure that comes first.

Lanes run in step, so an early check of a later iteration can fail before a late check of an earlier one.
"""

from collections.abc import Iterator

from tilewright.ir.expr import Exact, Junction, Select, Within, can_fail
from tilewright.ir.node import Node, find, walk
from tilewright.ir.stmt import Axis, Fail, If, Loop, Store, While, read_by, temporaries_of, written_by


def is_replayed(loop: Loop) -> bool:
    """Tells whether a loop can fail in several ways, and would make the same decisions if it ran a second time."""
    if not can_fail(loop) or len({node.failure for node in walk(loop) if isinstance(node, Within | Exact | Fail)}) < 2:
        return False
    changed = written_by(loop).difference(buffer.name for buffer in temporaries_of(loop))
    while more := {store.buffer.name for store in find(Store, loop) if read_by(store) & changed} - changed:
        changed |= more
    return changed.isdisjoint(read_by(*_decisions(loop)))


def _decisions(loop: Loop) -> Iterator[Node]:
    """Yields the expressions that decide which checks run, and whether they hold."""
    for node in walk(loop):
        if isinstance(node, If | While) or (isinstance(node, Select) and can_fail(node)):
            yield node.condition
        elif isinstance(node, Axis) or (isinstance(node, Within | Exact | Junction) and can_fail(node)):
            yield node
