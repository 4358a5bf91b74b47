"""The primitives for scans, searches and scatters keep the results of random loops, or refuse."""

import copy
import random
from contextlib import suppress

import pytest
from irregular import random_loop

import tilewright as tw
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Loop

from oracle import assert_same, reference


def steps(s, loop, buffer):
    yield lambda: s.expose_reductions(loop)
    yield lambda: s.narrow_search(loop)
    yield lambda: s.stop_early(loop)
    yield lambda: s.look_ahead(loop, 4)
    yield lambda: s.carry_in_scalar(loop)
    yield lambda: s.factor_scan(s.split(loop, 7)[0])
    yield lambda: s.gather_last_writes(loop, buffer)
    yield lambda: s.sum_in_fixed_point(loop, buffer)
    yield lambda: s.cache_updates(s.split(loop, 9)[0], buffer, "local", [4] if buffer == "H" else None)
    yield lambda: s.fission(loop)


def check_steps(seed):
    function, args = random_loop(seed, 30)
    expected = reference(function, *args)
    choose = random.Random(seed).choice
    accepted = tw.Schedule(tw.program(function, *args, dynamic=seed % 5 == 0))
    for _ in range(40):
        s = accepted.copy()
        loop = choose(["i", *(site.node.name for site in sites(s.program, Loop))])
        with suppress(tw.ScheduleError):
            choose(list(steps(s, loop, choose("HHGGZ"))))()
            accepted = s
        if len(accepted.trace) > 4:
            break
    got = copy.deepcopy(args)
    result = tw.build(accepted.program)(*got)
    assert_same((got, result), expected, exact=True)
    assert str(tw.parse(str(accepted.program))) == str(accepted.program)
    return accepted.trace


@pytest.mark.parametrize("first", range(0, 24, 6))
def test_accepted_steps_keep_the_results(first):
    assert sum(len(check_steps(seed)) for seed in range(first, first + 6)) > 6
