"""Describes what every kind of target has: cores with their rates, and levels of memory.

The cost model reads nothing else about a machine. All of it is data, and none is measured when a program is compiled,
so a program always gets the same schedule for the same target. Times are in cycles of one core.
"""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import DTypeLike

from tilewright.ir.intrinsic import Intrinsic

LINE_BYTES = 64
"""The size of a cache line."""

PAGE_BYTES = 4096
"""The size of a page. A processor's own prefetching starts afresh in each, so shorter runs get little from it."""

UNLIMITED = 1 << 50
"""The capacity of a main memory whose size does not matter."""


@dataclass(frozen=True)
class MemoryLevel:
    """Describes one cache, scratchpad or main memory, as one core sees it."""

    name: str
    capacity: int
    bytes_per_cycle: float
    """What a core can stream from it while the other cores do the same."""
    latency: float
    ways: int = 8
    """The associativity: how many lines it can hold whose addresses are a multiple of `capacity / ways` apart."""


@dataclass(frozen=True)
class Core:
    """Describes how fast a core runs instructions. Ports count the full vectors that it can start in one cycle."""

    arithmetic_ports: float = 2
    load_ports: float = 2
    store_ports: float = 1
    issue_width: int = 4
    """How many instructions of any kind it can start in one cycle."""
    latency: float = 4
    """The cycles until the result of a multiply-add can be used."""
    division_cycles: float = 5
    """The cycles from one division or square root to the next."""
    function_cycles: float = 20
    """The cycles for exp, log and other functions, which take many instructions."""
    branch_cycles: float = 16
    """What a mispredicted branch costs, such as the one that ends a loop."""
    has_fast_gathers: bool = False
    """Whether its gather instruction beats a load for each lane."""
    fork_cycles: float = 6000
    """What it costs to start work on the other cores and wait for it, by forking threads or launching a kernel."""
    task_cycles: float = 200
    """What it costs a core to take one more task of a parallel loop."""


@dataclass(frozen=True)
class Target:
    """Describes a machine that code is compiled for. `Cpu`, `Gpu` and `Accelerator` add what only their kind has."""

    name: str
    _: KW_ONLY
    vector_bytes: int
    registers: int
    """The number of vector registers."""
    core: Core
    levels: tuple[MemoryLevel, ...]
    """The memories from the nearest to the main one."""
    features: tuple[str, ...] = ()
    threads: int = 1
    """How many threads of the host run the code."""
    intrinsics: tuple[Intrinsic, ...] = ()
    """The user's, which come before the built-in ones."""

    @property
    def workers(self) -> int:
        """Returns how many cores share the tasks of a parallel loop."""
        return self.threads

    @property
    def caches(self) -> tuple[int, ...]:
        """Returns the capacities of the levels before the main memory, the nearest first."""
        return tuple(level.capacity for level in self.levels[:-1])

    @property
    def has_fma(self) -> bool:
        """Says whether one instruction multiplies and adds with a single rounding."""
        return True

    @property
    def has_vector_arithmetic(self) -> bool:
        """Says whether vectors compute, with masks and at any address. Otherwise they only move aligned data."""
        return False

    @property
    def has_mask_registers(self) -> bool:
        """Says whether a masked load or store costs about as much as a plain one."""
        return False

    def lanes(self, dtype: DTypeLike) -> int:
        """Returns how many elements of a type fill a vector."""
        return self.vector_bytes // np.dtype(dtype).itemsize
