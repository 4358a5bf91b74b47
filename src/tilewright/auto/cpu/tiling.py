"""Picking a reduction's instruction, mapping and cache blocks: by estimates, or as the tuner has decided."""

import math
from collections.abc import Mapping as Table
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.auto.choices import Choice, Decisions, Features, Value, sizes_up_to
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping
from tilewright.auto.cpu.estimates import Blocking, Estimate, Input, divided
from tilewright.auto.cpu.register_tiles import RegisterTile, TileInput, tile_of
from tilewright.targets.intrinsics.families import Member

_MEMBERS = 4
_TILES = 12
"""How many sizes of each instruction, and how many tiles in all, are worth a closer look. A search gets more."""

_SEARCHED = 3
_HOPELESS = 1.5
_MAX_UNROLLED = 9
"""Innermost reducing loops are unrolled up to this many steps."""

SETTINGS: dict[str, tuple[Value, ...]] = {
    "tile order": ("rows inside",),
    "task order": ("rows outside",),
    "unroll": (1, 4, 28),
    "unrolled steps": (2, 4, 8),
    "threads": ("serial", "parallel"),
    "narrow inputs": ("each task", "once"),
    "wide inputs": ("in place", "each task", "once"),
}
"""The alternatives to what `packing` does by itself."""


@dataclass(frozen=True)
class Tiling:
    tile: RegisterTile
    blocking: Blocking
    settings: Decisions


def _ranked(
    planner: Planner, mappings: Sequence[LoopMapping], threads: int, scale: int
) -> list[tuple[RegisterTile, Estimate, Blocking]]:
    tiles = []
    for mapping in mappings:
        extents = {name: max(planner.extent(*group), 1) for name, group in mapping.groups.items()}

        def compute(member: Member, extents: dict[str, int] = extents) -> float:
            return math.prod(divided(n, member.extents[name]) for name, n in extents.items()) * member.cycles

        members = sorted(mapping.members, key=compute)[: _MEMBERS * scale]
        tiles += [tile_of(planner, mapping, member) for member in members]
    estimates = sorted(
        ((t, Estimate(planner, t, threads)) for t in tiles), key=lambda pair: pair[1].batch * pair[1].work()
    )
    found = [(tile, estimate, best) for tile, estimate in estimates[: _TILES * scale] if (best := estimate.best())]
    return sorted(found, key=lambda entry: entry[2].cycles)


def best_tilings(planner: Planner, block: str, mappings: Sequence[LoopMapping], threads: int) -> list[Tiling]:
    """The best tiling of each promising tile, the fastest first; or just the one that is decided."""
    wanted = planner.decisions.get(f"{block}.tile")
    named = [
        tile_of(planner, m, member) for m in mappings for member in m.members if wanted and m.label(member) == wanted
    ]
    ranked = [(tile, e, best) for tile in named[:1] for e in [Estimate(planner, tile, threads)] if (best := e.best())]
    if not (ranked := ranked or _ranked(planner, mappings, threads, 1)):
        return []
    tile, estimate, blocking = ranked[0]
    others = _ranked(planner, mappings, threads, _SEARCHED) if planner.explores else []
    tiles = {
        t.mapping.label(t.member): (e, b)
        for t, e, b in (*others[::-1], ranked[0])
        if b.cycles <= _HOPELESS * blocking.cycles
    }
    first = tile.mapping.label(tile.member)
    knobs: dict[str, tuple[Value, ...]] = {
        "tile": tuple(tiles),
        "height": sizes_up_to(estimate.tall * estimate.rows) * estimate.splits_rows,
        "width": sizes_up_to(estimate.wide * estimate.columns, 8),
        "depth": sizes_up_to(estimate.calls * estimate.thickness, 32),
    }
    if not (values := planner.choose(Choice(block, knobs | SETTINGS, describe=_Outcomes(tiles, first)))):
        return [Tiling(tile, blocking, {}) for tile, _, blocking in ranked]
    feeds = tuple(replace(feed, **_handling(feed, values)) for feed in tile.feeds)
    return [Tiling(replace(tile, feeds=feeds), _decided(estimate, blocking, values), values)]


def _handling(feed: TileInput | Input, values: Decisions) -> dict[str, Any]:
    how = None if feed.frozen else values.get("wide inputs" if feed.wide else "narrow inputs")
    packed = feed.packed if how is None else how != "in place" or not feed.can_stay
    once = feed.once if how is None else how == "once" and not (feed.tall and feed.wide)
    return {"packed": packed, "once": once and packed}


def unrolling(steps: Sequence[int | None], thickness: int, settings: Decisions) -> tuple[int, int]:
    """How many of the innermost steps are unrolled whole; or if none is, by what factor the last one is."""
    count, limit, factor = thickness, int(settings.get("unroll", _MAX_UNROLLED)), int(settings.get("unrolled steps", 1))
    for whole, extent in enumerate(reversed(steps)):
        if not extent or (count := count * extent) > limit:
            return whole, factor if not whole and extent and extent % factor == 0 else 1
    return len(steps), 1


def _decided(estimate: Estimate, blocking: Blocking, values: Decisions) -> Blocking:
    """The blocks are made even, so their sizes need divide nothing."""

    def tiles(knob: str, count: int, size: int, otherwise: int) -> int:
        return divided(count, divided(count, max(int(values[knob]) // size, 1))) if knob in values else otherwise

    def misfit(depth: tuple[int, int]) -> float:
        return abs(math.log(estimate.inside(*depth) * estimate.thickness / int(values["depth"])))

    blocking = estimate.blocking(
        tiles("height", estimate.tall, estimate.rows, blocking.row_tiles)
        if estimate.splits_rows
        else blocking.row_tiles,
        tiles("width", estimate.wide, estimate.columns, blocking.column_tiles),
        *(min(estimate.depths(32), key=misfit) if "depth" in values else (blocking.cut, blocking.depth)),
    )
    if "threads" in values and estimate.threads > 1:
        is_parallel = values["threads"] == "parallel"
        return replace(
            blocking,
            parallel=is_parallel,
            cycles=blocking.cycles * (estimate.threads if blocking.parallel > is_parallel else 1),
        )
    return blocking


@dataclass(frozen=True)
class _Outcomes:
    tiles: Table[str, tuple[Estimate, Blocking]]
    first: str

    def __call__(self, values: Decisions) -> Features:
        estimate, blocking = self.tiles[str(values.get("tile", self.first))]
        blocking = _decided(estimate, blocking, values)
        features = dict(estimate.features(blocking))
        whole, factor = unrolling([blocking.depth, *estimate.steps[blocking.cut + 1 :]], estimate.thickness, values)
        for n, each in enumerate(estimate.inputs):
            features |= {f"input {n} {name}": flag for name, flag in _handling(each, values).items()}
        return features | {
            "tile": list(self.tiles).index(str(values.get("tile", self.first))),
            "whole steps": whole,
            "unrolled steps": factor,
            "rows inside": "tile order" in values and min(blocking.row_tiles, blocking.column_tiles) > 1,
            "rows outside": "task order" in values and min(features["across"], features["down"]) > 1,
        }
