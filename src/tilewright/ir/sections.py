"""Cuts a long list of statements into sections, so that a pass that compares statements stays linear overall."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from tilewright.ir.buffer import Buffer
from tilewright.ir.program import ArrayParameter, Program, ScalarParameter
from tilewright.ir.stmt import Body, Stmt, temporaries_of, touched_by


def sections(body: Body, limit: int, length: Callable[[Stmt], int], cost: Callable[[str], float]) -> list[Body]:
    """Cuts a body into runs whose `length` is within a limit, except where a single statement exceeds it.

    Each cut lies where the buffers that are used on both its sides have the least `cost`.
    """
    totals = [0, *accumulate(map(length, body))]
    if totals[-1] <= limit:
        return [body]
    prices = _prices(body, cost)
    found = []
    start = 0
    while start < len(body):
        stop = max(bisect_right(totals, totals[start] + limit) - 1, start + 1)
        if stop < len(body):
            earliest = min(bisect_left(totals, totals[start] + limit / 2), stop)
            stop = min(reversed(range(earliest, stop + 1)), key=prices.__getitem__)
        found.append(body[start:stop])
        start = stop
    return found


def _prices(body: Body, cost: Callable[[str], float]) -> list[float]:
    """Computes the cost of a cut before each statement."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for position, node in enumerate(body):
        for name in touched_by(node):
            first.setdefault(name, position)
            last[name] = position
    changes = [0.0] * (len(body) + 1)
    for name, position in first.items():
        changes[position + 1] += cost(name)
        changes[last[name] + 1] -= cost(name)
    return list(accumulate(changes))


def shared_buffers(parts: Sequence[Body]) -> set[str]:
    """Returns the names of the buffers that more than one part uses."""
    users = Counter(name for part in parts for name in touched_by(*part))
    return {name for name, count in users.items() if count > 1}


def section_program(whole: Program, body: Body, private: Sequence[Buffer]) -> Program:
    """Makes a program of one section.

    The temporaries from outside it that are not `private` become parameters, whose storage no primitive changes.
    """
    used = touched_by(*body)
    given = (
        p for p in whole.parameters if not isinstance(p, ArrayParameter | ScalarParameter) or p.buffer.name in used
    )
    declared = {*whole.arguments, *private, *temporaries_of(*body)}
    shared = (buffer for name, buffer in whole.buffers.items() if name in used and buffer not in declared)
    return replace(
        whole,
        parameters=(*given, *(ArrayParameter(buffer.name, buffer) for buffer in shared)),
        body=body,
        temporaries=tuple(private),
        results=tuple(result for result in whole.results if any(each.name in used for each in result.buffers)),
    )
