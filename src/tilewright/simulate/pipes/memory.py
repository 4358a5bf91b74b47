"""Buffers that detect races with vector clocks.

Each element remembers its last write and its last reads, so a missing flag is found in whichever order the pipes ran.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.arguments import Array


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


class TrackedBuffer:
    """Holds a buffer's elements, and checks each access for races and for reads of unwritten elements."""

    def __init__(self, name: str, data: Array, is_given: bool = False, is_constant: bool = False) -> None:
        self.name, self.data, self._is_constant = name, data, is_constant
        shape = () if is_constant else data.shape
        self._written = np.full(shape, is_given, np.int32)
        self._writer = np.zeros(shape, np.int8)
        self._read: dict[int, Array] = {}

    def read(self, key: Any, now: LogicalTime) -> Array:
        """Returns the elements that `key` indexes, and records the read."""
        if not self._is_constant:
            if not self._written[key].all():
                raise AcceleratorFault(
                    f"{now.pipes[now.pipe]} reads an element of {self.name} that nothing has written"
                )
            self._check("reads", "writes", self._written[key], self._writer[key], now)
            if (ticks := self._read.get(now.pipe)) is None:
                ticks = self._read[now.pipe] = np.zeros(self.data.shape, np.int32)
            # A concurrent task's read is kept, since it conflicts with every write that can still come.
            old = ticks[key]
            ticks[key] = np.where(now.is_concurrent(old), old, now.tick)
        return np.asarray(self.data[key])

    def write(self, key: Any, values: Any, now: LogicalTime) -> None:
        """Stores the elements that `key` indexes, and records the write."""
        self._check("writes", "writes", self._written[key], self._writer[key], now)
        for pipe, ticks in self._read.items():
            self._check("writes", "reads", ticks[key], pipe, now)
        self.data[key] = values
        self._written[key] = now.tick
        self._writer[key] = now.pipe

    def _check(self, verb: str, earlier: str, ticks: Array, pipes: Any, now: LogicalTime) -> None:
        if (latest := ticks.max(initial=0)) <= now.floor:
            return
        if now.is_concurrent(ticks).any():
            raise AcceleratorFault(
                f"a hazard: {now.pipes[now.pipe]} {verb} an element of {self.name} that another core {earlier}"
            )
        if latest > now.clock.min() and (unordered := ticks > now.clock[pipes]).any():
            other = now.pipes[np.broadcast_to(pipes, np.shape(unordered))[unordered][0]]
            problem = f"{now.pipes[now.pipe]} {verb} an element of {self.name} that {other} {earlier}"
            raise AcceleratorFault(f"a hazard: {problem}, and no flag orders them")
