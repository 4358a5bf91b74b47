"""Explains why an intrinsic that the user has declared is not used."""

import re
from collections.abc import Iterator

from tilewright.analysis.flat_nests import formula, meaning_nest
from tilewright.auto.context import Planner
from tilewright.auto.contraction.factoring import rounding_obstacle
from tilewright.auto.contraction.mappings import companions, family_of, mismatch, workload
from tilewright.auto.contraction.meanings import meaning_of
from tilewright.ir.expr import Fold
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block
from tilewright.targets.intrinsics.catalog import builtin_intrinsic


def explain_unused(planner: Planner, original: Program) -> Iterator[str]:
    """Yields a note for each declared intrinsic that no block runs on, with the reason for each block."""
    used = {site.node.intrinsic for site in sites(planner.program, Block)}
    for intrinsic in planner.target.intrinsics:
        if intrinsic not in used and builtin_intrinsic(intrinsic.name) is None:
            blocks = (site for site in sites(original, Block) if site.node.store and site.loops)
            reasons = dict.fromkeys(_reason(planner, site, intrinsic) for site in blocks)
            if find(Fold, *meaning_of(intrinsic).stores):
                reasons = {"Only s.tensorize places a meaning with several nests and several sums or results.": None}
            yield " ".join([f"{intrinsic.name} is not used. It computes {formula(meaning_nest(intrinsic))}.", *reasons])


def _reason(planner: Planner, site: Site[Block], intrinsic: Intrinsic) -> str:
    has_several = len(meaning_of(intrinsic).stores) > 1
    group = (companions(site) if has_several else []) or [site]
    nest = workload(group, site.axes)
    reason = mismatch(planner, nest, intrinsic) if nest else "has run-time checks or indices that depend on data"
    if nest and reason and (obstacle := rounding_obstacle(planner, nest, family_of(intrinsic))):
        reason = f"would match with its sum rearranged, but {obstacle}"
    if not reason and planner.options.as_written:
        reason = "matches, but its kernel is too small to be scheduled"
    origin = f" ({site.node.origin})" if site.node.origin else ""
    return f"{group[0].node.name}{origin} {reason or _verdict(planner, group[0].node.name)}."


def _verdict(planner: Planner, block: str) -> str:
    """Says what has become of a block that matches, with the first note that gives a reason."""
    for note in planner.progress.notes:
        if found := re.match(rf"{block} ((does not run|is left to) .*)", note):
            return f"matches, but {found[1].rstrip('.')}"
    if any(re.search(rf"\b{block}\b", note) for note in planner.progress.notes):
        return "matches, but runs in another way, as said above"
    return "matches, but was fused with other blocks, or is too small for the instruction to pay"
