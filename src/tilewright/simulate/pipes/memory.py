"""A buffer's elements, each with its last write and its last reads, by which a missing flag shows in any order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.calls import Array


class Fault(Error):
    """The simulated program does what the hardware would not allow, or would get wrong."""


@dataclass
class Moment:
    """When an instruction runs. Ticks count all instructions of a call, in the order in which they are simulated."""

    pipes: Sequence[str]
    pipe: int = 0
    tick: int = 1
    clock: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    """For each pipe of its core, the tick up to which that is known to be done."""
    floor: int = 1
    """All cores are done up to this tick."""
    start: int = 1
    """The ticks after `floor` and up to this one are other tasks', which may run at the same time."""

    def is_foreign(self, ticks: Any) -> Any:
        return (ticks > self.floor) & (ticks <= self.start)


class Storage:
    def __init__(self, name: str, data: Array, is_given: bool = False, is_constant: bool = False) -> None:
        self.name, self.data, self._is_constant = name, data, is_constant
        shape = () if is_constant else data.shape
        self._written, self._writer = np.full(shape, is_given, np.int32), np.zeros(shape, np.int8)
        self._read: dict[int, Array] = {}

    def read(self, key: Any, now: Moment) -> Array:
        if not self._is_constant:
            if not self._written[key].all():
                raise Fault(f"{now.pipes[now.pipe]} reads an element of {self.name} that nothing has written")
            self._check("reads", "writes", self._written[key], self._writer[key], now)
            if (ticks := self._read.get(now.pipe)) is None:
                ticks = self._read[now.pipe] = np.zeros(self.data.shape, np.int32)
            # Another task's read stands in the way of all writes that can still come.
            ticks[key] = np.where(now.is_foreign(old := ticks[key]), old, now.tick)
        return np.asarray(self.data[key])

    def write(self, key: Any, values: Any, now: Moment) -> None:
        self._check("writes", "writes", self._written[key], self._writer[key], now)
        for pipe, ticks in self._read.items():
            self._check("writes", "reads", ticks[key], pipe, now)
        self.data[key], self._written[key], self._writer[key] = values, now.tick, now.pipe

    def _check(self, verb: str, earlier: str, ticks: Array, pipes: Any, now: Moment) -> None:
        if (latest := ticks.max(initial=0)) <= now.floor:
            return
        if now.is_foreign(ticks).any():
            raise Fault(f"a hazard: {now.pipes[now.pipe]} {verb} an element of {self.name} that another core {earlier}")
        if latest > now.clock.min() and (open_ := ticks > now.clock[pipes]).any():
            other = now.pipes[np.broadcast_to(pipes, np.shape(open_))[open_][0]]
            problem = f"{now.pipes[now.pipe]} {verb} an element of {self.name} that {other} {earlier}"
            raise Fault(f"a hazard: {problem}, and no flag orders them")
