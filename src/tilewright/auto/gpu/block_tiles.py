"""Sizes the tile of a product that a block of threads computes, and divides it among the threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from tilewright.auto.choices import Choice, Decisions, Features
from tilewright.auto.context import Planner
from tilewright.targets.gpu import LANE_AXIS, REGISTER_BYTES, THREAD_LEVEL, WARP, Gpu
from tilewright.targets.intrinsics.tensor_cores import RUN_BYTES, SIDE

_SIDES = (16, 32, 64, 128, 256)
_GRID = 16
"""Without Tensor Cores, the threads of a block form a square with this side."""
_MAX_RESULT_BYTES = 512
"""The results of one thread may take half of its registers."""
_FILL_DEPTH = 32
"""Filling the pipeline and storing the results take about as long as this many steps."""

TEAM = {"threadIdx.z": 2, "threadIdx.y": 2, LANE_AXIS: WARP}
"""The threads of a block that runs several products and the passes between them, which all need the same ones."""

Part = tuple[int, str]
"""The extent of one of the loops that a side is split into, and the axis of threads that it is bound to, if any."""


@dataclass(frozen=True)
class Problem:
    """The sizes of a product. It holds only numbers, so that it can travel with a choice to the tuner."""

    rows: int
    columns: int
    depth: int
    batch: int
    operand_bytes: int
    result_bytes: int
    has_cores: bool
    gpu: Gpu
    has_team: bool = False
    """Whether one block with the threads of `TEAM` computes all tiles in turn."""


@dataclass(frozen=True)
class BlockTile:
    """The part of a product that a block of threads computes, and the stages of its pipeline."""

    problem: Problem
    rows: int
    columns: int
    depth: int
    stages: int
    warp_rows: int = 0
    warp_columns: int = 0
    """The sides of a warp's part on Tensor Cores. Zero leaves them to the rule."""

    @property
    def step(self) -> int:
        """How much of the depth a thread has in registers at a time."""
        return RUN_BYTES * (1 + self.problem.has_cores) // self.problem.operand_bytes

    def parts(self, is_rows: bool, runs: bool) -> list[Part]:
        """Lists the loops that a side is split into, from the outermost. `runs` says that its input is consecutive."""
        side, warp = (self.rows, self.warp_rows) if is_rows else (self.columns, self.warp_columns)
        if self.problem.has_team:
            warp = side // 2
        if self.problem.has_team and not self.problem.has_cores:
            threads = [(count, axis) for axis, count in TEAM.items() if is_rows != (axis == LANE_AXIS)]
            own = side // math.prod(count for count, _ in threads)
            run = min(self.step, own) if runs else 1
            return [(own // run, ""), *threads, (run, "")]
        if not self.problem.has_cores:
            run = min(self.step, side // _GRID) if runs else 1
            return [(side // _GRID // run, ""), (_GRID, "threadIdx.y" if is_rows else LANE_AXIS), (run, "")]
        warp = min(warp or min(max(side // 2, SIDE), 64), side)
        lanes = [(2, ""), (8, LANE_AXIS)] if is_rows else [(2, ""), (4, LANE_AXIS), (2, "")]
        return [(side // warp, "threadIdx.z" if is_rows else "threadIdx.y"), (warp // SIDE, ""), *lanes]

    @property
    def threads(self) -> dict[str, int]:
        """The extent of each axis of threads, the outermost first."""
        parts = [*self.parts(True, False), *self.parts(False, False)]
        counts = {axis: math.prod(n for n, own in parts if own == axis) for axis in reversed(THREAD_LEVEL)}
        return {axis: count for axis, count in counts.items() if count > 1}

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * self.depth * self.problem.operand_bytes

    @property
    def blocks(self) -> int:
        return self.problem.batch * -(-self.problem.rows // self.rows) * -(-self.problem.columns // self.columns)

    @property
    def fits(self) -> bool:
        """Whether a multiprocessor has the threads, registers and shared memory for it."""
        threads = math.prod(self.threads.values())
        room = _MAX_RESULT_BYTES // (1 if self.problem.has_cores and threads <= 256 else 2)
        has_registers = self.rows * self.columns * self.problem.result_bytes <= room * threads and threads <= 512
        is_wide = not self.problem.has_team or min(self.rows, self.columns) >= WARP
        return is_wide and has_registers and self.shared_bytes <= self.problem.gpu.shared_bytes

    @property
    def cycles(self) -> float:
        """Estimates the time of the multiprocessor that gets the most blocks. Its rates are in bytes of operands."""
        problem, gpu = self.problem, self.problem.gpu
        arithmetic = self.rows * self.columns / (gpu.core.arithmetic_ports * WARP * REGISTER_BYTES)
        fetching = (self.rows + self.columns) / gpu.levels[1].bytes_per_cycle
        steps = math.ceil(problem.depth / self.depth) * self.depth + _FILL_DEPTH
        return math.ceil(self.blocks / gpu.workers) * steps * problem.operand_bytes * (arithmetic + fetching)


def best_tile(problem: Problem) -> BlockTile:
    """Returns the fastest tile that fits."""
    depth = (64 if problem.depth * problem.operand_bytes > 32 else 32) // problem.operand_bytes
    stages = min(4 if problem.has_cores else 3, max(-(-problem.depth // depth), 1))
    if problem.has_team:
        stages = min(stages, 2)
    tiles = (BlockTile(problem, rows, columns, depth, stages) for rows, columns in product(_SIDES[:-1], repeat=2))
    return min((tile for tile in tiles if tile.fits), key=lambda tile: tile.cycles)


def _features(default: BlockTile, values: Decisions) -> Features:
    tile = _decided(default, values)
    sizes = {name: getattr(tile, name) for name in ("rows", "columns", "depth", "stages", "shared_bytes", "blocks")}
    return {**sizes, **tile.threads, "cycles": tile.cycles}


def _decided(default: BlockTile, values: Decisions) -> BlockTile:
    """Applies the tuner's decisions, unless the tile would then not fit."""
    tile = replace(default, **{knob.replace(" ", "_"): int(value) for knob, value in values.items()})  # type: ignore[arg-type]
    return tile if tile.fits else default


def chosen_tile(planner: Planner, block: str, problem: Problem) -> BlockTile:
    """Returns the fastest tile, or the one that the tuner has decided on."""
    default = best_tile(problem)

    def sides(extent: int) -> Sequence[int]:
        return [side for side in _SIDES if side < max(2 * extent, 32)]

    options = {
        "rows": sides(problem.rows),
        "columns": sides(problem.columns),
        "depth": [size // problem.operand_bytes for size in (32, 64, 128)],
        "stages": range(1, 6),
    }
    if problem.has_cores:
        options |= {"warp rows": _SIDES[:3], "warp columns": _SIDES[:3]}
    knobs = {k: tuple(n for n in values if n != getattr(default, k.replace(" ", "_"))) for k, values in options.items()}
    return _decided(default, planner.choose(Choice(block, knobs, describe=partial(_features, default))))
