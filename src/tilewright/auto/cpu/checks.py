"""Removes needless run-time checks, which would keep loops scalar and their branches in place."""

from tilewright.auto.context import Declined, Planner
from tilewright.ir.expr import can_fail


def drop_proven_checks(planner: Planner) -> None:
    """Drops the checks for overflow that the ranges of the variables rule out."""
    before = planner.program
    if can_fail(*before.body):
        with planner.attempt():
            planner.schedule.drop_checks()
            if planner.program is before:
                raise Declined("no check is proven")
