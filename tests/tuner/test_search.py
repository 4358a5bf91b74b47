"""Sketches, and the search over them on a made-up machine."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.auto.choices import Choice
from tilewright.records.database import Record
from tilewright.tuner.learned_model import LearnedModel, samples_of
from tilewright.tuner.search import GuidedSearch, RandomSearch
from tilewright.tuner.trials import Scheduled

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


KNOBS = {f"knob {n}": tuple(range(1, 9)) for n in range(12)}


def misses(decisions, knobs):
    return sum(abs(decisions.get(f"rule.knob {n}", 1) - 3 - n) for n in knobs) / 20


def scheduled(decisions):
    """Four of twelve knobs matter, and each has one best value. The estimate overlooks one, which a feature shows."""
    features = {"cycles": misses(decisions, range(3)), "stalls": misses(decisions, [3])}
    return Scheduled({}, (), None, repr(sorted(decisions.items())), features)


def searched(kind, trials, seed, others=()):
    search, choices, history = kind(seed, 1), [Choice("rule", KNOBS)], []
    chosen = [search.start(scheduled({}), choices, [], [])]
    while True:
        for each in chosen:
            speedup = math.exp(misses({}, range(4)) - misses(each.decisions, range(4)))
            code = each.scheduled.code
            history.append(Record("", "", "", "", "measured", {}, each.decisions, each.features, code, 1, speedup))
        if len(history) >= trials:
            return history
        search.learn(history, others)
        for _ in range(search.rounds):
            for decisions in search.propose(6):
                search.add(decisions, scheduled(decisions), choices)
        chosen = search.select(6)


def test_guidance_finds_in_a_quarter_of_the_trials_what_chance_does():
    guided, drawn = (
        [max(record.speedup for record in searched(kind, trials, seed)) for seed in range(3)]
        for kind, trials in ((GuidedSearch, 25), (RandomSearch, 100))
    )
    assert np.mean(guided) >= np.mean(drawn)


def test_what_the_estimate_overlooks_is_learned_from_other_programs():
    others, own = (searched(RandomSearch, 60, seed) for seed in range(2))
    others = [replace(r, features={n: x for n, x in r.features.items() if "knob" not in n}) for r in others]
    features, gains = zip(*samples_of(own), strict=True)
    before, after = (np.std(LearnedModel(known).predict(features) - gains) for known in ([], samples_of(others)))
    assert after < before / 2


def test_records_with_other_features_are_still_parents():
    (_, best, *_) = searched(RandomSearch, 2, 0)
    old = replace(best, features={"estimate": 0.5}, speedup=9)
    search = GuidedSearch(0, 1)
    search.start(scheduled({}), [Choice("rule", KNOBS)], [old], [])
    search.learn([old], [old] * 9)
    assert all(len(child.items() - old.decisions.items()) <= 3 for child in search.propose(6))


@pytest.mark.parametrize("kind", [RandomSearch, GuidedSearch])
def test_each_value_of_a_structural_knob_is_proposed(kind):
    (default,) = searched(kind, 1, 0)
    search = kind(0, 1)
    search.start(scheduled({}), [Choice("rule", {"strip": (0, 16, 32)}, structural=True)], [default], [])
    search.learn([default], [])
    assert sorted(each["rule.strip"] for each in search.propose(9)) == [0, 16, 32]
