"""Picks a reduction's instruction, mapping and cache blocks: by estimates, or as the tuner has decided."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from tilewright.auto.choices import Choice, Decisions, Features, Value, sizes_up_to
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping
from tilewright.auto.cpu.estimates import Blocking, InputTraffic, TileEstimate
from tilewright.auto.cpu.register_tiles import (
    RegisterTile,
    TileInput,
    least_length,
    tile_of,
    with_narrow_inputs_in_strips,
    with_wide_inputs_in_place,
)
from tilewright.auto.cpu.streaming import with_common_panels
from tilewright.ir.stmt import read_by, written_by
from tilewright.targets.intrinsics.families import Member

_MEMBERS = 4
"""How many sizes of each instruction are estimated, for each mapping."""
_RUNNERS_UP = 3
"""How many tiles are ranked even if they cannot win, in case the steps of the better ones are refused."""
_SEARCH_BREADTH = 12
"""How many of both a search gets."""
_HOPELESS = 1.5
"""The tuner is offered no tile that is estimated to take this many times as long as the best."""
_MAX_UNROLLED = 9
"""Innermost reducing loops are unrolled up to this many steps."""
_MIN_TUNED_DEPTH = 32

SETTINGS: dict[str, tuple[Value, ...]] = {
    "tile order": ("rows inside",),
    "task order": ("rows outside",),
    "unroll": (1, 4, 28),
    "unrolled steps": (2, 4, 8),
    "threads": ("serial", "parallel"),
    "narrow inputs": ("each task", "once"),
    "wide inputs": ("in place", "each task", "once"),
}
"""What the tuner can decide about a tile, beside its sizes."""


@dataclass(frozen=True)
class Tiling:
    """Holds all that is decided about how a reduction runs in register tiles."""

    tile: RegisterTile
    estimate: TileEstimate
    blocking: Blocking
    settings: Decisions = field(default_factory=dict)
    """What the tuner has decided."""

    @property
    def rank(self) -> float:
        """Returns the number by which tilings are compared."""
        return self.blocking.cycles * self.estimate.risk

    @property
    def label(self) -> str:
        return self.tile.mapping.label(self.tile.member)


def best_tilings(planner: Planner, block: str, mappings: Sequence[LoopMapping], threads: int) -> list[Tiling]:
    """Returns the best tiling of each promising tile, the fastest first; or just the one that the tuner has decided."""
    wanted = planner.decisions.get(f"{block}.tile")
    named = [(m, [size]) for m in mappings if wanted for size in m.members if m.label(size) == wanted]
    ranked = _ranked(planner, block, named[:1], threads, 1)
    everything = [(mapping, mapping.members) for mapping in mappings]
    usual = with_common_panels(planner, mappings, threads)
    ranked = ranked or _ranked(planner, block, _sizes(planner, usual, _MEMBERS), threads, _RUNNERS_UP)
    if not ranked:
        return []
    best = ranked[0]
    offered = [ranked[0]]
    if planner.explores:
        offered += _ranked(planner, block, _sizes(planner, everything, _SEARCH_BREADTH), threads, 3 * _SEARCH_BREADTH)
    limit = _HOPELESS * best.blocking.cycles
    tiles = {each.label: (each.estimate, each.blocking) for each in reversed(offered) if each.blocking.cycles <= limit}
    estimate = best.estimate
    knobs: dict[str, tuple[Value, ...]] = {
        "tile": tuple(tiles),
        "height": sizes_up_to(estimate.row_count * estimate.rows) if estimate.splits_rows else (),
        "width": sizes_up_to(estimate.column_count * estimate.columns, 8),
        "depth": sizes_up_to(estimate.calls * estimate.terms, _MIN_TUNED_DEPTH),
    }
    values = planner.choose(Choice(block, knobs | SETTINGS, describe=_TilingFeatures(tiles, best.label)))
    if not values:
        return ranked
    feeds = tuple(replace(feed, **_handling(feed, values)) for feed in best.tile.feeds)
    return [Tiling(replace(best.tile, feeds=feeds), estimate, _decided(estimate, best.blocking, values), values)]


_Sizes = Sequence[tuple[LoopMapping, Sequence[Member]]]


def _sizes(planner: Planner, options: _Sizes, count: int) -> _Sizes:
    """Lists, for each mapping, the sizes of its instruction whose calls take the least time.

    Two more may need less traffic: the best whose rows cannot evict each other from the first cache, wherever they lie,
    and the best that takes all rows at once.
    """
    found = []
    for mapping, allowed in options:
        extents = [(n, max(planner.extent(*group), least_length(mapping, n))) for n, group in mapping.groups.items()]

        def cycles(member: Member, extents: Sequence[tuple[str, int]] = extents) -> float:
            return math.prod([math.ceil(n / member.extents[name]) for name, n in extents]) * member.cycles

        members = sorted(allowed, key=cycles)
        chosen = members[:count]
        for name in mapping.target.axes[-2:-1]:
            heights = [(member.extents[str(name)], member) for member in members]
            chosen += [member for rows, member in heights if rows <= planner.target.levels[0].ways][:1]
            chosen += [member for rows, member in heights if rows >= planner.extent(*mapping.rows)][:1]
        if chosen:
            found.append((mapping, list(dict.fromkeys(chosen))))
    return found


def _ranked(planner: Planner, block: str, sizes: _Sizes, threads: int, least: int) -> list[Tiling]:
    """Finds the best blocking of at least some tiles, and of all that might beat those. The fastest comes first."""
    around = (loop for loop in planner.block(block).loops if planner.counts_tiles(loop.name))
    tiles = {axis.name for loop in around for axis in loop.axes if axis.extent.constant != 1}

    def variants(mapping: LoopMapping, member: Member) -> Iterator[tuple[RegisterTile, TileEstimate]]:
        packed = tile_of(planner, mapping, member)
        may_skip_copies = all(tiles <= feed.use.value.variables for feed in packed.feeds if feed.wide)  # none is shared
        may_skip_copies = may_skip_copies or _reads_own_panel(planner, block, mapping, packed)
        in_place = with_wide_inputs_in_place(packed) if may_skip_copies else None
        for tile in filter(None, (with_narrow_inputs_in_strips(packed), packed, in_place)):
            yield tile, TileEstimate(planner, tile, threads)

    found: dict[str, Tiling] = {}

    def might_count(estimate: TileEstimate) -> bool:
        return len(found) < least or all(estimate.least_rank < each.rank for each in found.values())

    # A mapping's first size stands for its others, which are looked at only if that one has a chance.
    leaders = [(list(variants(mapping, members[0])), mapping, members[1:]) for mapping, members in sizes]
    for first, mapping, others in sorted(leaders, key=lambda leader: leader[0][-1][1].least_rank):
        if not any(might_count(estimate) for _, estimate in first):
            break
        for tile, estimate in chain(first, *(variants(mapping, member) for member in others)):
            if might_count(estimate) and (blocking := estimate.best()):
                candidate = Tiling(tile, estimate, blocking)
                if blocking.cycles <= found.get(candidate.label, candidate).blocking.cycles:
                    found[candidate.label] = candidate
    return sorted(found.values(), key=lambda candidate: candidate.rank)


def _reads_own_panel(planner: Planner, block: str, mapping: LoopMapping, tile: RegisterTile) -> bool:
    """Says whether just the wide inputs are earlier results, which the cache still holds, as in a triangular solve.

    No other tile could share their copy.
    """
    updated = written_by(planner.block(block).node)
    size = planner.extent(*mapping.reducing, *mapping.columns) * mapping.target.value.dtype.itemsize
    is_own = all(feed.wide == bool(read_by(feed.use.value) & updated) for feed in tile.feeds)
    return is_own and size <= planner.target.caches[1] * 2 // 3


def _handling(feed: TileInput | InputTraffic, values: Decisions) -> dict[str, Any]:
    how = None if feed.frozen else values.get("wide inputs" if feed.wide else "narrow inputs")
    packed = feed.packed if how is None else how != "in place" or not feed.can_stay
    once = feed.once if how is None else how == "once" and not (feed.tall and feed.wide)
    return {"packed": packed, "once": once and packed}


def unrolling(steps: Sequence[int | None], terms: int, settings: Decisions) -> tuple[int, int]:
    """Returns how many of the innermost reducing loops are unrolled whole; or if none, by what factor the last is."""
    limit, factor = int(settings.get("unroll", _MAX_UNROLLED)), int(settings.get("unrolled steps", 1))
    for whole, extent in enumerate(reversed(steps)):
        if not extent or (terms := terms * extent) > limit:
            return whole, factor if not whole and extent and extent % factor == 0 else 1
    return len(steps), 1


def _decided(estimate: TileEstimate, blocking: Blocking, values: Decisions) -> Blocking:
    """Applies the tuner's decisions to a blocking. The blocks are made even, so the sizes need divide nothing."""

    def tiles(knob: str, count: int, size: int) -> int:
        blocks = math.ceil(count / max(int(values[knob]) // size, 1))
        return math.ceil(count / blocks)

    def misfit(depth: tuple[int, int]) -> float:
        return abs(math.log(estimate.inside(*depth) * estimate.terms / int(values["depth"])))

    if blocking.streams and values.keys() <= {"tile", "unroll", "unrolled steps"}:
        return blocking
    row_tiles, column_tiles, cut, depth = blocking.row_tiles, blocking.column_tiles, blocking.cut, blocking.depth
    if "height" in values and estimate.splits_rows:
        row_tiles = tiles("height", estimate.row_count, estimate.rows)
    if "width" in values:
        column_tiles = tiles("width", estimate.column_count, estimate.columns)
    if "depth" in values:
        cut, depth = min(estimate.depths(_MIN_TUNED_DEPTH), key=misfit)
    blocking = estimate.blocking(row_tiles, column_tiles, cut, depth)
    if values.get("threads") == "serial" and blocking.parallel:
        return replace(blocking, parallel=False, cycles=blocking.cycles * estimate.threads)
    if values.get("threads") == "parallel" and estimate.threads > 1:
        return replace(blocking, parallel=True)
    return blocking


@dataclass(frozen=True)
class _TilingFeatures:
    """Describes the tilings that the tuner proposes, for its learned model."""

    tiles: Mapping[str, tuple[TileEstimate, Blocking]]
    default: str

    def __call__(self, values: Decisions) -> Features:
        label = str(values.get("tile", self.default))
        estimate, blocking = self.tiles[label]
        blocking = _decided(estimate, blocking, values)
        features = dict(estimate.features(blocking))
        whole, factor = unrolling([blocking.depth, *estimate.steps[blocking.cut + 1 :]], estimate.terms, values)
        for n, each in enumerate(estimate.inputs):
            features |= {f"input {n} {name}": flag for name, flag in _handling(each, values).items()}
        return features | {
            "tile": list(self.tiles).index(label),
            "whole steps": whole,
            "unrolled steps": factor,
            "rows inside": "tile order" in values and min(blocking.row_tiles, blocking.column_tiles) > 1,
            "rows outside": "task order" in values and min(features["across"], features["down"]) > 1,
        }
