"""Traces print as Python, save as JSON and replay."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels

from oracle import check, floats

VERSION_1 = """{"format": "tilewright-trace", "version": 1, "steps": [
    {"step": "sample_tile_sizes", "args": ["j", 1], "kwargs": {"decision": [4]}},
    {"step": "split", "args": ["j", {"$draw": [0, 0]}], "kwargs": {}},
    {"step": "cache_read", "args": ["C", "B"], "kwargs": {"at": "j_outer"}},
    {"step": "transform_layout", "args": ["B_local", "lambda k, j: (j, k)"], "kwargs": {}}]}"""


def fresh(seed=None):
    return tw.Schedule(tw.program(kernels.matmul, *arguments()), seed)


def arguments():
    return floats(6, 10), floats(10, 24), floats(6, 24)


def sampled(seed):
    s = fresh(seed)
    outer, *_ = s.split("j", *s.sample_tile_sizes("j", 2))
    s.split("i", s.sample_choice([2, np.int64(3)], weights=[1, 3]))
    s.transform_layout(s.cache_read("C", "B", at=outer), lambda k, j: (j // 4, k, j % 4))
    return s


@pytest.mark.parametrize("seed", range(4))
def test_each_form_of_a_trace_gives_the_same_program(seed):
    s, replayed, executed = sampled(seed), fresh(), fresh()
    replayed.replay(tw.Trace.from_json(s.trace.to_json()))
    exec(str(s.trace), {"s": executed})
    assert s.program == replayed.program == executed.program == sampled(seed).program
    assert s.trace == replayed.trace == executed.trace
    check(tw.build(s.program), kernels.matmul, *arguments())


def test_a_changed_decision_reaches_the_steps_that_use_it():
    s = fresh()
    s.replay(sampled(0).trace.with_decision(0, [3, 8]))
    assert "for j_inner in range(8)" in str(s)
    assert s.trace.decisions[0] == [3, 8]
    assert len({str(sampled(seed).trace.decisions) for seed in range(8)}) > 3


def test_a_trace_of_version_1_opens():
    s = fresh()
    s.replay(tw.Trace.from_json(VERSION_1))
    assert "for j_inner in range(4)" in str(s)
    assert "lambda a0, a1: (a1, a0)" in str(s)


@pytest.mark.parametrize(
    "old, new, problem",
    [
        ('"version": 1', '"version": 99', "version 99"),
        ('"steps"', '"stops"', "not a saved trace"),
        ('"cache_read"', '"__init__"', "no primitive"),
        ('"j_outer"', '"gone"', "step 2 of the trace"),
        ("[0, 0]", "[7, 0]", "not a value that an earlier step"),
        ('"lambda k, j: (j, k)"', "\"__import__('os').abort()\"", "cannot read the index"),
    ],
)
def test_a_bad_trace_changes_nothing(old, new, problem):
    s = fresh()
    with pytest.raises(tw.ScheduleError, match=problem):
        s.replay(tw.Trace.from_json(VERSION_1.replace(old, new)))
    assert s.program == fresh().program
    assert not len(s.trace)
