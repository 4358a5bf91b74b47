"""Random programs on random machines, against CPython. As a script, it takes a first seed and a count."""

import copy
import random
import sys
import traceback
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.auto.context import Planner
from tilewright.auto.options import DEFAULTS
from tilewright.auto.rules import apply_rules

from generators import ProgramWriter
from machines import small_machine
from oracle import assert_same, define, reference


def check_machine(seed):
    """With each decision of the rules turned now and then. Returns whether a unit other than the scalar one ran."""
    writer, draw, decisions = ProgramWriter(seed, opaque=seed % 4 == 0), random.Random(seed), {}
    source, args = writer.source(), writer.arguments()
    function, target = define(source), small_machine(draw, writer.dtype)
    program, got = tw.program(function, *args, strict=seed % 7 == 0), copy.deepcopy(args)
    try:
        for _ in range(1 + seed % 2):
            plan = apply_rules(Planner(tw.Schedule(program), target, frozenset(), DEFAULTS, decisions))
            options = {name: values for choice in plan.choices for name, values in choice.options.items()}
            decisions |= {name: draw.choice(values) for name, values in options.items() if draw.random() < 0.5}
        program = plan.program
        (kernel := tw.build(program, target=target, simulate=True))(*got)
        assert_same(tuple(got), reference(function, *args)[0])
        assert kernel.report.traffic == {name: count for name, count in kernel.counts.items() if "->" in name}
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}\n{tw.Schedule(program)}")
        raise
    return "V busy" in kernel.counts


def check_branches(seed):
    """With branches on data around whole nests, and a scalar unit that may lack the main memory."""
    writer, draw = ProgramWriter(seed), random.Random(seed)
    for _ in range(2):
        scope = writer.loop({}, 1, plain=True) if draw.random() < 0.4 else {}
        depth = 1 + len(scope)
        for heading in [f"if {writer.element(scope)} > 0:", "else:"][: draw.choice([1, 2])]:
            writer.line(depth, heading)
            for _ in range(draw.choice([1, 2])):
                draw.choice([writer.nest, writer.pipeline, writer.contraction, writer.contraction])({}, depth + 1)
    source, args = writer.source(), writer.arguments()
    target = small_machine(draw, writer.dtype)
    if draw.random() < 0.3:
        memories = [tw.Memory("UB", 65536) if each.name == "UB" else each for each in target.memories]
        target = replace(target, memories=memories, units=[*target.units[:2], replace(target.scalar, memories=["UB"])])
    function, got = define(source), copy.deepcopy(args)
    try:
        tw.jit(function, target=target, simulate=True)(*got)
        assert_same(tuple(got), reference(function, *args)[0])
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}")
        raise


def check_tpu(seed):
    writer, base = ProgramWriter(seed, opaque=False), tw.chip("tpu")
    writer.dtype = np.int32
    source, args = writer.source(), writer.arguments()
    room = tw.Memory("VMEM", random.Random(seed).choice([4096, 16384, 65536]))
    function, got = define(source), copy.deepcopy(args)
    try:
        tw.jit(function, target=replace(base, memories=[base.memories[0], room]), simulate=True)(*got)
        assert_same(tuple(got), reference(function, *args)[0])
    except Exception as error:
        if str(error).startswith("cannot compile"):
            return False
        error.add_note(f"seed {seed}\n{source}")
        raise
    return True


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_results_and_traffic_on_random_machines(first):
    assert sum(map(check_machine, range(first, first + 10))) > 4


@pytest.mark.parametrize("seed", [0, 16, 119])
def test_results_under_branches(seed):
    check_branches(seed)


def test_results_on_a_small_tpu():
    pytest.importorskip("jax")
    assert sum(map(check_tpu, range(8))) > 4


if __name__ == "__main__":
    first, count, *tpu = sys.argv[1:]
    failures = successes = 0
    for seed in range(int(first), int(first) + int(count)):
        try:
            successes += (check_tpu if tpu else check_machine)(seed)
        except Exception:
            failures += 1
            traceback.print_exc(limit=-3)
    print(f"{count} programs: {successes} on the vector unit, {failures} failures")
    sys.exit(bool(failures))
