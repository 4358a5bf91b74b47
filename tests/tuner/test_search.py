"""Sketches, and the search over them on a made-up machine."""

import math
import random

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.auto.choices import Choice
from tilewright.records.database import Record
from tilewright.tuner.search import Search

from oracle import check, floats

WORKLOADS = {
    "matmul": (kernels.dense_gelu, (31, 70), (70, 45), (45,), (31, 45)),
    "convolution": (kernels.convolution(1, 1), (2, 6, 7, 9), (3, 3, 9, 20), (2, 6, 7, 20)),
    "depthwise": (kernels.planar_convolution, (1, 3, 9, 21), (3, 1, 3, 3), (1, 3, 9, 21)),
    "scatter": (kernels.transposed_convolution, (1, 3, 4, 5), (4, 4, 5, 19), (1, 6, 8, 19)),
    "pipeline": (kernels.unsharp_mask, (21, 39), (19, 37)),
    "stencil": (kernels.jacobi, 3, (15, 21), (15, 21)),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_random_candidates_of_each_sketch_are_right(name):
    function, *shapes = WORKLOADS[name]
    args, draw = [floats(*shape) if isinstance(shape, tuple) else shape for shape in shapes], random.Random(0)
    found, programs = tw.sketches(function, *args), set()
    assert len(found) > 1
    assert str(found[0].trace) == tw.jit(function).compile(*args).report.trace
    for sketch in [found[0]] * 3 + draw.sample(found[1:], min(len(found) - 1, 2)):
        program = sketch.program(
            {key: draw.choice(values) for key, values in sketch.options.items() if draw.random() < 0.6}
        )
        check(tw.build(program), function, *args)
        programs.add(program)
    assert len(programs) > 2


def test_a_rule_adds_a_sketch_with_its_own_decisions():
    def strips(s):
        if (size := s.sample_choice([1, 4, 8])) > 1:
            s.unroll(s.split("j", 2 * size)[1])

    args = floats(5, 6), floats(6, 16), floats(5, 16)
    (sketch,) = (each for each in tw.sketches(kernels.matmul, *args, rules=[strips]) if each.structure.get("user.rule"))
    assert set(sketch.options["strips.draw 0"]) == {0, 1, 2}
    assert "tw.unrolled(16)" in str(sketch.program({"strips.draw 0": 2}))
    with pytest.raises(tw.Error, match="no decision"):
        sketch.program({"strips.draw 0": 7})


def best_after(trials, seed, guided):
    """Four of twelve knobs matter, and each of those has one best value."""
    knobs, history = {f"knob {n}": tuple(range(1, 9)) for n in range(12)}, []
    search = Search(seed, guided)
    search.learn({}, [Choice("rule", knobs)])
    while len(history) < trials:
        for proposal in search.propose(6, history, []):
            misses = (abs(proposal.decisions.get(f"rule.knob {n}", 1) - 3 - n) for n in range(4))
            speedup = math.exp(0.7 - sum(misses) / 20)
            history.append(
                Record("", "", "", "", "measured", {}, proposal.decisions, proposal.features, "", 1, speedup)
            )
    return max(record.speedup for record in history)


def test_guidance_finds_in_half_the_trials_what_chance_does():
    guided, drawn = (
        [best_after(n, seed, is_guided) for seed in range(3)] for n, is_guided in ((60, True), (120, False))
    )
    assert np.mean(guided) >= np.mean(drawn)
