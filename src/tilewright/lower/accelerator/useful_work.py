"""Counts the multiply-adds that a program asks of the matrix units, without those that padding and overlap add."""

import math
from collections import Counter
from dataclasses import dataclass

from tilewright.analysis.counting import instance_count
from tilewright.analysis.flat_nests import meaning_nest
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, read_by


@dataclass(frozen=True)
class MatrixWork:
    """Says how many useful multiply-adds run on an intrinsic, and for how many cycles they need one core's unit."""

    intrinsic: str
    multiply_adds: int
    cycles: float


def points_of(intrinsic: Intrinsic) -> int:
    """Returns the multiply-adds of one call of an intrinsic."""
    nest = meaning_nest(intrinsic)
    return math.prod(axis.extent.offset for axis in nest.axes)


def _sums(block: Block) -> list[Block]:
    """Returns the blocks in a tensorized one, without those of an epilogue."""
    return [inner for inner in find(Block, block) if inner.store and reduction_of(inner.store)]


def useful_work(scheduled: Program, original: Program) -> tuple[MatrixWork, ...]:
    """Counts the instances that the blocks which run on intrinsics have in the unscheduled program."""
    blocks = find(Block, scheduled)
    written = {site.node.name: site for site in sites(original, Block) if site.node.store}
    intrinsics = {inner.name: block.intrinsic for block in blocks if block.intrinsic for inner in _sums(block)}
    # After `rfactor`, the product's name is that of the block which reads its partial sums.
    for block in blocks:
        for name in read_by(block).intersection(intrinsics).difference(written):
            intrinsics.setdefault(block.name, intrinsics[name])
    counts = Counter[Intrinsic]()
    for name, intrinsic in intrinsics.items():
        if name in written:
            counts[intrinsic] += instance_count(written[name].inside, original.hints)
    return tuple(MatrixWork(each.name, n, n / points_of(each) * each.cycles) for each, n in counts.items())
