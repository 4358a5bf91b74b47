"""Finds reads of elements that nothing has written before."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import numpy as np

from tilewright.analysis.dependences import precedes, primes_of
from tilewright.analysis.messages import element_text, instance_text, message
from tilewright.ir.accesses import Access, by_buffer
from tilewright.ir.bounds import interval
from tilewright.ir.expr import Constraint, conjunction, equal, is_affine, negation
from tilewright.ir.index import ZERO, Expr, Index, evaluate, has_data, index
from tilewright.ir.program import Program
from tilewright.ir.sites import top_sites
from tilewright.ir.stmt import Axis, touched_by
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import solve, uncovered

_FEW = 3
"""More writes than these are sorted out before the solver sees them."""
_MAX_GUESSES = 16
"""The search among guesses recurses for each one."""


def unwritten_read(program: Program, names: Collection[str]) -> str | None:
    """Describes a read of one of these buffers that certainly comes before any write, at the hinted sizes.

    The program's inputs are left out, since its caller has written them. Hints say nothing of measured sizes.
    """
    if program.measured:
        return None
    names = set(names).difference(buffer.name for buffer in program.inputs)
    users = top_sites(program, lambda node: not touched_by(node).isdisjoint(names))
    for name, group in by_buffer(a for site in users for a in site.accesses).items():
        if name not in names:
            continue
        for read, attempts in _likely_writes(group):
            if (point := _first_unwritten(read, attempts, program.hinted)) is not None:
                element = tuple(evaluate(value, point | program.hints) for value in read.indices)
                instance = instance_text(read.context, point | program.hints)
                problem = f"{element_text(name, element)} read at {instance} before anything has written it"
                return message(problem, read.context.origin)
    return None


def _likely_writes(group: Sequence[Access]) -> Iterator[tuple[Access, Iterator[list[Access]]]]:
    """Yields each exact read of a buffer, with ever longer lists of the writes that may have set its elements."""
    writes = [access for access in group if access.write]
    boxes = np.array([_box(write) for write in writes]) if len(writes) > _FEW else None

    def attempts(read: Access, earlier: int) -> Iterator[list[Access]]:
        if boxes is None:
            yield writes
            return
        low, high = _box(read).T
        near = np.flatnonzero(((boxes[..., 0] <= high) & (low <= boxes[..., 1])).all(axis=1))
        yield [writes[n] for n in (*near[:1], *near[near < earlier][-1:])]
        yield [writes[n] for n in near]

    for access, earlier in zip(group, accumulate(access.write for access in group), strict=True):
        if not access.write and access.exact:
            yield access, attempts(access, earlier)


def _box(access: Access) -> Any:
    """Returns the least and the greatest value of each subscript."""
    return np.array([interval(value, access.context.ranges) for value in access.indices], float).reshape(-1, 2)


def _first_unwritten(read: Access, attempts: Iterable[list[Access]], sizes: dict[str, Index]) -> dict[str, int] | None:
    point = None
    for writes in attempts:
        if (point := uncovered_instance(read, writes, sizes)) is None:
            break
    return point


def uncovered_instance(
    read: Access, writes: Sequence[Access], sizes: dict[str, Index], depth: int = 0
) -> dict[str, int] | None:
    """Finds an instance of `read` that none of the writes comes before, in one iteration of the first `depth` axes.

    Sizes that `sizes` gives no value are left open.
    """
    if not depth and any(_fills_before(write, read) for write in writes):
        return None
    needed = [substitute(condition, sizes) for condition in read.context.constraints]
    covers = [
        [substitute(condition, sizes) for condition in covering_conditions(read, write, depth)] for write in writes
    ]
    likely = islice(zip(covers, writes, strict=True), _MAX_GUESSES)
    guesses = [substitute(conjunction(_guess(own, write, read)), sizes) for own, write in likely]
    if (suspect := solve([*needed, *(negation(guess) for guess in guesses if is_affine(guess))])) is None:
        return None
    shared = [*read.context.names, *(name for name in read.context.sizes if name not in sizes)]
    # Trying the one instance that no guess covers is far cheaper than subtracting the covers from all instances.
    point = {name: suspect.get(name, 0) for name in shared}
    values = {name: index(number) for name, number in point.items()}
    if all(solve(substitute(condition, values) for condition in cover) is None for cover in covers):
        return point
    return uncovered(needed, covers, shared)


def _fills_before(write: Access, read: Access) -> bool:
    """Tells whether an earlier nest plainly sets every element, as each statement of array code does."""
    context = write.context
    whole = [
        Axis(str(value.name), ZERO, extent) for value, extent in zip(write.indices, write.buffer.shape, strict=True)
    ]
    is_earlier = bool(context.time and read.context.time) and context.time[0].offset < read.context.time[0].offset
    return is_earlier and not context.conditions and not write.private_axes and list(context.axes) == whole


def covering_conditions(read: Access, write: Access, depth: int) -> list[Expr]:
    """Returns the conditions for a primed instance of the write to set the read's element before the read."""
    primes = primes_of(write.context.names[max(len(write.private_axes), depth) :])
    subscripts = zip(read.indices, write.indices, strict=True)
    return [
        *(equal(a, substitute(b, primes)) for a, b in subscripts if not has_data(b)),
        *(substitute(condition, primes) for condition in write.context.constraints),
        precedes([substitute(value, primes) for value in write.context.time], read.context.time),
    ]


def _guess(conditions: list[Expr], write: Access, read: Access) -> list[Expr]:
    """Restricts such conditions to one likely instance of the write, which leaves no variable to eliminate."""
    primed = [name + "'" for name in write.context.names]
    for axis, name in zip(write.context.axes, primed, strict=True):
        gaps = [c.index for c in conditions if isinstance(c, Constraint) and c.equality]
        deciding = [(gap, gap.coefficient(name)) for gap in gaps if gap.variables.intersection(primed) == {name}]
        solutions = [index(name) - gap * factor for gap, factor in deciding if factor in (1, -1)]
        value = solutions[0] if solutions else index(axis.name) if axis in read.context.axes else axis.start
        conditions = [substitute(condition, {name: value}) for condition in conditions]
    return conditions
