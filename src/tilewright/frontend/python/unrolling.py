"""Unrolls a short loop that cannot stay one, or whose arrays have extents such as `2**i`, as in the stages of an FFT.

Each iteration then has constant shapes, so that its reshapes are index maps and its statements fuse.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from tilewright.frontend.python.builder import Builder, Restart
from tilewright.frontend.python.source import Raises, Refusal
from tilewright.frontend.python.values import Iteration, Value
from tilewright.ir.index import Expr, Index, has_data
from tilewright.ir.stmt import read_by

_MAX_ITERATIONS = 32
_MAX_UNLIKE = 4


def unroll_for(builder: Builder, extent: Index) -> None:
    """Restarts with a short loop unrolled, if an extent is a formula in its variable alone, but no affine one."""
    variables = _variables_behind(builder, extent) if has_data(extent) else None
    for axis in builder.context.axes:
        is_short = axis.extent.constant in range(_MAX_ITERATIONS + 1)
        if variables == frozenset([axis.name]) and is_short and axis.name in builder.loop_keys:
            builder.findings.unrolled.add(builder.loop_keys[axis.name])
            raise Restart


@contextmanager
def unrolled_if_refused(builder: Builder, key: Hashable, loop: Iteration) -> Iterator[None]:
    """Restarts with a short loop unrolled, if it cannot carry a variable from one iteration to the next."""
    try:
        yield
    except Refusal as refusal:
        counts = [(stop - start).constant for start, stop in loop.bounds]
        if isinstance(refusal, Raises) or len(counts) != 1 or counts[0] not in range(_MAX_UNLIKE + 1):
            raise
        builder.restart_if_outdated()
        builder.findings.unrolled.add(key)
        raise Restart from None


def items_of(loop: Iteration) -> tuple[Value, ...]:
    """Lists the items of a loop that is to be unrolled."""
    ((start, stop),) = loop.bounds
    return tuple(loop.item(start + n) for n in range((stop - start).offset))


def _variables_behind(builder: Builder, value: Expr) -> frozenset[str] | None:
    """Returns the loop variables and sizes that a value is computed from, or None if it needs other data."""
    found, pending, seen = value.variables, set(read_by(value)), set[str]()
    while pending:
        seen.add(name := pending.pop())
        if name not in builder.sources or name not in builder.definitions:
            return None
        found |= builder.definitions[name][0].variables
        pending |= read_by(builder.definitions[name][0]) - seen
    return found
