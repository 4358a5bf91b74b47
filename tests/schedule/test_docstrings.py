"""Each primitive's docstring shows a program before and after it. Both are run here. `...` stands for any text."""

import ast
import inspect
import re
import textwrap

import pytest

import tilewright as tw
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import STEPS

from oracle import check, define, floats

EXAMPLE = re.compile(r"^Before:\n(?P<before>.*)\n\nAfter (?P<steps>[^\n]*):\n?(?P<after>.*)", re.MULTILINE | re.DOTALL)


def run_example(before, steps):
    """Every capital name that the example does not assign is a float32 array with 16 elements along each axis."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(before))))
    made = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    uses = [node for node in nodes if isinstance(node, ast.Subscript) and node.value.id not in made]
    ranks = {use.value.id: len(use.slice.elts) if isinstance(use.slice, ast.Tuple) else 1 for use in uses}
    function, args = define(f"def example({', '.join(ranks)}):\n{before}"), [floats(*[16] * n) for n in ranks.values()]
    s = tw.Schedule(tw.program(function, *args, dynamic="specialize" in steps))
    exec(steps, {"s": s})
    check(tw.build(s.program), function, *args)
    return s


@pytest.mark.parametrize("name", [name for name in dir(Schedule) if name in STEPS])
def test_the_example_is_true(name):
    example = EXAMPLE.search(inspect.getdoc(getattr(Schedule, name)))
    s = run_example(example["before"], example["steps"])
    assert name in [step.name for step in s.trace]
    parts = textwrap.dedent(example["after"]).split("...")
    assert re.fullmatch(".*".join(map(re.escape, parts)), str(s), re.DOTALL), str(s)
