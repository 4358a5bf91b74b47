"""A loop gets bounds from the conditions of all the statements inside it."""

import tilewright as tw
from tilewright.ir.index import evaluate
from tilewright.ir.node import find
from tilewright.ir.stmt import Loop
from tilewright.lower.pipeline import lower

from oracle import define


def test_the_hull_of_a_dozen_cases():
    lines = [f"        if i == 100 + {n} * t: X[t, i] = {n}" for n in range(12)]
    function = define("\n".join(["def f(X):\n  for t in range(4):\n    for i in range(1000):", *lines]))
    lowered = lower(tw.program(function, tw.Tensor((4, 1000))), tw.host_target())
    assert [evaluate(loop.axes[0].extent, {"t": 2}) for loop in find(Loop, lowered) if loop.name == "i"] == [23]
