"""Defines `tw.Schedule`, which holds a program and takes checked steps that change how it runs."""

import copy
import random
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tilewright.errors import ScheduleError
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.outline_printer import outline_text
from tilewright.ir.program import Program
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, read_by, written_by
from tilewright.schedule.affine import AffineSteps
from tilewright.schedule.branches import BranchSteps
from tilewright.schedule.caching import CachingSteps
from tilewright.schedule.checks import CheckSteps
from tilewright.schedule.consumers import ConsumerSteps
from tilewright.schedule.cooperation import CooperationSteps
from tilewright.schedule.delays import DelaySteps
from tilewright.schedule.early_exits import EarlyExitSteps
from tilewright.schedule.elements import ElementSteps
from tilewright.schedule.factoring import FactoringSteps
from tilewright.schedule.fixed_point import FixedPointSteps
from tilewright.schedule.full_tiles import FullTileSteps
from tilewright.schedule.handles import find_block, find_buffer
from tilewright.schedule.histograms import HistogramSteps
from tilewright.schedule.interleaving import InterleavingSteps
from tilewright.schedule.loop_kinds import LoopKindSteps
from tilewright.schedule.loop_ranges import LoopRangeSteps
from tilewright.schedule.masks import MaskSteps
from tilewright.schedule.narrowing import NarrowingSteps
from tilewright.schedule.online.merging import OnlineReductionSteps
from tilewright.schedule.padding import PaddingSteps
from tilewright.schedule.pipelining import PipeliningSteps
from tilewright.schedule.producers import ProducerSteps
from tilewright.schedule.reduction_forms import ReductionFormSteps
from tilewright.schedule.reductions import ReductionSteps
from tilewright.schedule.reindexing import ReindexingSteps
from tilewright.schedule.reordering import ReorderingSteps
from tilewright.schedule.sampling import SamplingSteps
from tilewright.schedule.scans import ScanSteps
from tilewright.schedule.scatters import ScatterSteps
from tilewright.schedule.searches import SearchSteps
from tilewright.schedule.steps import STEPS
from tilewright.schedule.storage import StorageSteps
from tilewright.schedule.tensorizing import TensorizingSteps
from tilewright.schedule.trace import Draw, IntrinsicName, Step, Trace
from tilewright.schedule.versions import VersionSteps


class Schedule(
    LoopRangeSteps,
    InterleavingSteps,
    FullTileSteps,
    ReorderingSteps,
    AffineSteps,
    LoopKindSteps,
    ProducerSteps,
    ConsumerSteps,
    CachingSteps,
    ElementSteps,
    ReindexingSteps,
    PaddingSteps,
    FactoringSteps,
    BranchSteps,
    MaskSteps,
    VersionSteps,
    CheckSteps,
    DelaySteps,
    PipeliningSteps,
    CooperationSteps,
    StorageSteps,
    NarrowingSteps,
    ReductionSteps,
    OnlineReductionSteps,
    ReductionFormSteps,
    ScanSteps,
    SearchSteps,
    EarlyExitSteps,
    HistogramSteps,
    ScatterSteps,
    FixedPointSteps,
    TensorizingSteps,
    SamplingSteps,
):
    """A program together with the checked steps, called primitives, that change how it runs.

    Loops, blocks and buffers are known by their names. A step that is refused changes nothing.
    `print(schedule)` shows the loops and what runs in them. `print(schedule.program)` shows everything.
    `decisions` settles some sampling steps in advance, by how many come before them.
    """

    def __init__(self, program: Program, seed: int | None = None, decisions: Mapping[int, Any] | None = None) -> None:
        if not isinstance(program, Program):
            raise ScheduleError(f"tw.Schedule takes what tw.program or tw.parse returns, not {type(program).__name__}")
        self._program = program
        self._trace = Trace()
        self._draws = {}
        self._generator = random.Random(seed)
        self._decisions = dict(decisions or {})

    @property
    def program(self) -> Program:
        """The program after the steps so far."""
        return self._program

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return self._trace

    def __str__(self) -> str:
        return outline_text(self._program)

    def __repr__(self) -> str:
        return f"<schedule of {self._program.name} after {len(self._trace)} steps>"

    def copy(self) -> Self:
        """Returns a schedule that goes on from here by itself."""
        other = copy.copy(self)
        other._generator = copy.copy(self._generator)
        return other

    def _adopt(self, program: Program, steps: Iterable[Step]) -> None:
        """Goes on from a program that other schedules have made of this one's parts, by these steps."""
        self._program = program
        self._trace = Trace((*self._trace.steps, *steps))

    def blocks(self, writes: str | None = None, reads: str | None = None) -> list[str]:
        """Lists the blocks in program order: all of them, or those that write or read a buffer."""
        for name in filter(None, (writes, reads)):
            find_buffer(self._program, name)
        found = (site.node for site in sites(self._program, Block))
        return [b.name for b in found if (not writes or writes in written_by(b)) and (not reads or reads in read_by(b))]

    def loops(self, block: str) -> list[str]:
        """Lists the loops around a block, outermost first, up to the block that encloses it."""
        return [loop.name for loop in find_block(self._program, block).loops]

    def replay(self, trace: Trace, intrinsics: Iterable[Intrinsic] = ()) -> None:
        """Takes all the steps of a trace, or none. One that was saved needs the user's `intrinsics` that it names."""
        if not isinstance(trace, Trace):
            raise ScheduleError(f"replay takes a trace, but got {type(trace).__name__}. Try tw.Trace.from_json.")
        other = self.copy()
        known = {intrinsic.name: intrinsic for intrinsic in intrinsics}
        results: list[Any] = []
        for number, step in enumerate(trace):
            try:
                if step.name not in STEPS:
                    raise ScheduleError(f"there is no primitive {step.name!r}")
                args, kwargs = (_resolved(part, results, known) for part in (list(step.args), dict(step.kwargs)))
                results.append(STEPS[step.name](other, *args, **kwargs))
            except ScheduleError as error:
                raise ScheduleError(f"step {number} of the trace, {Trace((step,))}, fails: {error}") from None
        vars(self).update(vars(other))


def _resolved(value: Any, results: list[Any], intrinsics: Mapping[str, Intrinsic]) -> Any:
    match value:
        case Draw(step, position):
            try:
                return results[step] if position is None else results[step][position]
            except (IndexError, TypeError):
                raise ScheduleError(f"{value.name} is not a value that an earlier step has drawn") from None
        case IntrinsicName(name):
            if name not in intrinsics:
                raise ScheduleError(f"it needs the intrinsic {name}. Pass it in intrinsics.")
            return intrinsics[name]
        case list():
            return [_resolved(item, results, intrinsics) for item in value]
        case dict():
            return {key: _resolved(item, results, intrinsics) for key, item in value.items()}
    return value
