"""Wavefronts: running the tiles of a band by diagonals, whose tiles are independent of each other."""

from tilewright.auto.context import Planner


def wavefront(planner: Planner, outer: str, inner: str) -> None:
    """Skews and interchanges two tile loops of a band. Afterwards `inner` counts diagonals, and `outer` is parallel."""
    planner.schedule.skew(inner, by=outer, factor=1)
    planner.schedule.reorder(inner, outer)
    planner.note(f"The tiles of {outer} and {inner} run in wavefronts.")
