"""Boundaries that wrap around or reflect are peeled and tiled, however they are spelled."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.auto.rules import default_schedule
from tilewright.targets.cpu import PORTABLE

from oracle import assert_same, define, floats, reference, same

NEIGHBOURS = {
    "remainder": "before, after = ({i} - 1) % {n}, ({i} + 1) % {n}",
    "negative": "before, after = {i} - 1, {i} + 1 - {n}",
    "conditional": "before, after = {n} - 1 if {i} == 0 else {i} - 1, 0 if {i} == {n} - 1 else {i} + 1",
    "reflected": """before, after = {i} - 2, {i} + 2
{indent}if before < 0:
{indent}    before = -before
{indent}if after >= {n}:
{indent}    after = 2 * {n} - 2 - after""",
}


def stencil(spelling):
    def neighbours(i, n, depth):
        text = NEIGHBOURS[spelling].format(i=i, n=n, indent=" " * depth)
        return text.replace("before", f"{i}0").replace("after", f"{i}1")

    return define(f"""
def sweep(steps, G):
    _, n, m = G.shape
    for t in range(steps):
        for y in range(n):
            {neighbours("y", "n", 12)}
            for x in range(m):
                {neighbours("x", "m", 16)}
                G[(t + 1) % 2, y, x] = G[t % 2, y0, x] - G[t % 2, y1, x] + G[t % 2, y, x0] - G[t % 2, y, x1]
""")


@pytest.mark.parametrize("spelling", NEIGHBOURS)
def test_the_interior_runs_in_vectors(spelling):
    notes = same(stencil(spelling), 3, floats(2, 40, 50), exact=True).report.notes
    assert any("are peeled" in note for note in notes)


@pytest.mark.parametrize("spelling, dynamic", [("conditional", False), ("remainder", True), ("reflected", False)])
def test_folded_rows_run_in_diamonds(spelling, dynamic):
    function = stencil(spelling)
    target = replace(PORTABLE.built_as("generic", (1024, 4096)), threads=2)
    plan = default_schedule(tw.program(function, 40, tw.Tensor((2, 101, 60), "float64"), dynamic=dynamic), target)
    assert any("folded" in note for note in plan.notes)
    kernel = tw.build(plan.program)
    for steps, *shape in [(40, 101, 60), *[(5, 38, 3), (3, 1, 1), (2, 2, 0), (19, 3, 4)] * dynamic]:
        grids = floats(2, *shape, dtype=np.float64)
        expected = reference(tw.jit(function), steps, grids) if steps == 40 else reference(function, steps, grids)
        kernel(steps, grids)
        assert_same(grids, expected[0][1], exact=True)
