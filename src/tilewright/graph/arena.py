"""One block of memory for all values between kernels. Those that are never alive together share their room."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from tilewright.targets.base import LINE_BYTES

K = TypeVar("K", bound=Hashable)


def lifetimes(uses: Sequence[Sequence[K]]) -> dict[K, range]:
    """Returns each value's live range, from the first step that uses it to the last."""
    found: dict[K, range] = {}
    for step, keys in enumerate(uses):
        found |= {key: range(found[key].start if key in found else step, step + 1) for key in keys}
    return found


def plan_arena(sizes: Mapping[K, int], lives: Mapping[K, range]) -> tuple[dict[K, int], int]:
    """Returns each value's offset in one shared allocation, and the size of that.

    The largest values are placed first, each in the lowest gap that holds it.
    """
    placed: dict[K, range] = {}
    alive: dict[int, list[K]] = {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        size = -(-sizes[key] // LINE_BYTES) * LINE_BYTES
        start = 0
        rivals = {placed[other] for step in lives[key] for other in alive.get(step, ())}
        for room in sorted(rivals, key=lambda room: room.start):
            start = start if start + size <= room.start else max(start, room.stop)
        placed[key] = range(start, start + size)
        for step in lives[key]:
            alive.setdefault(step, []).append(key)
    return {key: room.start for key, room in placed.items()}, max((room.stop for room in placed.values()), default=0)
