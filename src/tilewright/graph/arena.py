"""One block of memory for all values between kernels. Those that are never alive together share their room."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from tilewright.ir.index import ZERO, Index, ceil_div, greatest
from tilewright.targets.base import LINE_BYTES

K = TypeVar("K", bound=Hashable)

_MAX_IDLE_STEPS = 8
"""How long a room waits for the next value of its size."""


def lifetimes(uses: Sequence[Sequence[K]]) -> dict[K, range]:
    """Returns each value's live range, from the first step that uses it to the last."""
    found: dict[K, range] = {}
    for step, keys in enumerate(uses):
        found |= {key: range(found[key].start if key in found else step, step + 1) for key in keys}
    return found


def plan_arena(
    sizes: Mapping[K, Index],
    lives: Mapping[K, range],
    estimate: Callable[[Index], int],
    named: Callable[[Index], Index],
) -> tuple[dict[K, Index], Index]:
    """Returns each value's offset in one shared allocation, and the size of that.

    The values are placed for an estimate of their sizes. That settles which lies below which, and at any other sizes
    each starts where the last of those below it ends. `named` may give an offset a variable, to keep the others short.
    """
    sizes = {key: ceil_div(size, LINE_BYTES) * LINE_BYTES for key, size in sizes.items()}
    owners, lives = _handed_on(sizes, lives)
    sizes = {key: size for key, size in sizes.items() if owners[key] == key}
    rooms = _placed({key: max(estimate(size), LINE_BYTES) for key, size in sizes.items()}, lives)
    offsets: dict[K, Index] = {}
    ends: dict[K, Index] = {}
    tops: dict[int, K] = {}
    for key in sorted(sizes, key=lambda key: rooms[key].start):
        offsets[key] = named(greatest(*{ends[tops[step]] for step in lives[key] if step in tops} or [ZERO]))
        ends[key] = offsets[key] + sizes[key]
        tops |= dict.fromkeys(lives[key], key)
    total = greatest(*{ends[key] for key in tops.values()} or [ZERO])
    return {key: offsets[owner] for key, owner in owners.items()}, total


def _handed_on(sizes: Mapping[K, Index], lives: Mapping[K, range]) -> tuple[dict[K, K], dict[K, range]]:
    """Gives each value the room of one of its size that has just ended, and returns how long each room is then in use.

    Each core then writes the part that it has in its own cache, and takes no lines from another.
    """
    owners: dict[K, K] = {}
    spans: dict[K, range] = {}
    rooms: defaultdict[Index, list[K]] = defaultdict(list)
    for key in sorted(sizes, key=lambda key: lives[key].start):
        life, alike = lives[key], rooms[sizes[key]]
        alike[:] = (other for other in alike if spans[other].stop + _MAX_IDLE_STEPS >= life.start)
        free = (other for other in alike if spans[other].stop <= life.start)
        owner = owners[key] = max(free, key=lambda other: spans[other].stop, default=key)
        spans[owner] = range(spans.get(owner, life).start, life.stop)
        if owner == key:
            alike.append(key)
    return owners, spans


def _placed(sizes: Mapping[K, int], lives: Mapping[K, range]) -> dict[K, range]:
    """Places the largest values first, each in the lowest gap that holds it."""
    placed: dict[K, range] = {}
    alive: dict[int, list[K]] = {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        start = 0
        rivals = {placed[other] for step in lives[key] for other in alive.get(step, ())}
        for room in sorted(rivals, key=lambda room: room.start):
            start = start if start + sizes[key] <= room.start else max(start, room.stop)
        placed[key] = range(start, start + sizes[key])
        for step in lives[key]:
            alive.setdefault(step, []).append(key)
    return placed
