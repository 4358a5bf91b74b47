"""Buffers that detect races with vector clocks.

Each element remembers its last write and its last reads, so a missing flag is found in whichever order the pipes ran.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.ir.index import Index


class AcceleratorFault(Error):
    """Signals that the simulated program does something that the hardware would reject or get wrong."""


@dataclass
class LogicalTime:
    """Says when an instruction runs. Ticks number all instructions of a call, in the order of their simulation."""

    pipes: Sequence[str]
    pipe: int = 0
    tick: int = 1
    clock: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    """For each pipe of the instruction's core, the tick up to which that pipe is known to be done."""
    floor: int = 1
    """All cores are done up to this tick."""
    start: int = 1
    """The ticks after `floor` and up to this one belong to other tasks, which may run at the same time."""

    def is_concurrent(self, ticks: Any) -> Any:
        """Tells which of these ticks belong to concurrent tasks."""
        return (ticks > self.floor) & (ticks <= self.start)


Key = tuple[Any, ...] | Array
"""Selects elements, by a subscript for each axis or by their offsets in row-major order."""


def _get(array: Array, key: Key) -> Array:
    return np.asarray(array[key] if isinstance(key, tuple) else array.take(key))


def _put(array: Array, key: Key, values: Any) -> None:
    if isinstance(key, tuple):
        array[key] = values
    else:
        array.put(key, values)


class TrackedBuffer:
    """Holds a buffer's elements, and checks each access for races and for reads of unwritten elements.

    A buffer that only one pipe of one task uses, or that nothing writes, cannot have races.
    """

    def __init__(self, name: str, data: Array, is_given: bool, can_race: bool, is_private: bool = False) -> None:
        self.name = name
        self.data = data
        self._can_race = can_race
        self._is_private = is_private
        """Whether it belongs to one task."""
        self._is_set = None if is_given else np.zeros(data.shape, bool)
        self._ticks: dict[tuple[str, int], Array] = {}
        """When each pipe last "reads" and "writes" each element."""
        self._views: dict[tuple[Index, ...], TrackedBuffer] = {}

    def viewed_as(self, shape: tuple[Index, ...]) -> "TrackedBuffer":
        """Returns the first elements of a buffer that cannot have races, in another shape."""
        if (view := self._views.get(shape)) is None:
            extents = [extent.offset for extent in shape]
            assert self._is_set is not None
            data, is_set = (a.reshape(-1)[: math.prod(extents)].reshape(extents) for a in (self.data, self._is_set))
            view = self._views[shape] = TrackedBuffer(self.name, data, is_given=True, can_race=False)
            view._is_set = is_set
        return view

    def read(self, key: Key, now: LogicalTime) -> Array:
        """Returns some elements, and records the read."""
        if self._is_set is not None and not _get(self._is_set, key).all():
            raise AcceleratorFault(f"{now.pipes[now.pipe]} reads an element of {self.name} that nothing has written")
        if self._can_race:
            self._record("reads", key, now)
        return _get(self.data, key)

    def write(self, key: Key, values: Any, now: LogicalTime) -> None:
        """Stores some elements, and records the write."""
        if self._can_race:
            self._record("writes", key, now)
        _put(self.data, key, values)
        if self._is_set is not None:
            _put(self._is_set, key, True)

    def _record(self, verb: str, key: Key, now: LogicalTime) -> None:
        for (earlier, pipe), ticks in self._ticks.items():
            if "writes" in (verb, earlier) and not (self._is_private and pipe == now.pipe):
                self._check(verb, earlier, _get(ticks, key), pipe, now)
        if (own := self._ticks.get((verb, now.pipe))) is None:
            own = self._ticks[verb, now.pipe] = np.zeros(self.data.shape, np.int32)
        if verb == "reads" and not self._is_private:
            # A concurrent task's read is kept, since it conflicts with every write that can still come.
            old = _get(own, key)
            _put(own, key, np.where(now.is_concurrent(old), old, now.tick))
        else:
            _put(own, key, now.tick)

    def _check(self, verb: str, earlier: str, ticks: Array, pipe: int, now: LogicalTime) -> None:
        if (latest := ticks.max(initial=0)) <= now.floor:
            return
        if not self._is_private and now.is_concurrent(ticks).any():
            rest = f"another core {earlier}"
        elif latest > now.clock[pipe]:
            rest = f"{now.pipes[pipe]} {earlier}, and no flag orders them"
        else:
            return
        raise AcceleratorFault(f"a hazard: {now.pipes[now.pipe]} {verb} an element of {self.name} that {rest}")
