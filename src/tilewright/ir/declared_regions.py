"""Holds the regions that the author of a block program says it reads and writes. They are verified and dropped."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.ir.buffer import Buffer
from tilewright.ir.index import Index
from tilewright.ir.stmt import Origin


@dataclass(frozen=True)
class DeclaredRegion:
    """A box of a buffer, in terms of a block's iterators and the sizes. It may overhang the buffer."""

    buffer: Buffer
    bounds: tuple[tuple[Index, Index], ...]
    """For each axis, the start and the stop, which is not included."""


@dataclass(frozen=True)
class Claim:
    """A `tw.reads` or a `tw.writes`, which says that every such access of the block lies in one of some regions.

    The init's accesses count, and so does the load of an accumulation's target. Those to buffers that
    are allocated inside the block do not. A buffer may have several regions.
    """

    regions: tuple[DeclaredRegion, ...]
    origin: Origin


@dataclass(frozen=True)
class DeclaredSignature:
    """What a block claims to read and to write. Either is None where its author claims nothing."""

    reads: Claim | None = None
    writes: Claim | None = None


Declared = Mapping[str, DeclaredSignature]
"""By block name. Blocks that claim nothing are absent."""
