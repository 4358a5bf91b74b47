"""merge_reductions gives what the passes gave, NaNs and infinities included, or refuses."""

import random

import attention
import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.interpreter import interpret
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Loop

from oracle import assert_same, check, define, reference

KEYS = 23


def merged(function, args, sizes, keys=KEYS, **options):
    """Merges all loops that end with the keys."""
    s = tw.Schedule(tw.program(function, *args, **options))
    loops = [site.node for site in sites(s.program, Loop)]
    hints = s.program.hints
    stops = {loop.name: hints.get(loop.axes[0].stop.name, loop.axes[0].stop.constant) for loop in loops}
    s.merge_reductions([name for name, stop in stops.items() if stop == keys], sizes)
    return s


def random_chain(seed):
    """Passes over rows, of which some need a finished value in a way that cannot be made up for."""
    choose = random.Random(seed).choice
    ranges = [choose(["range(N)"] * 5 + ["range(i + 12)", "range(i)", "range(1, N)"]) for _ in range(2)]
    lines = [
        f"top = np.float32({choose(['-np.inf', '-np.inf', '-1e30', '0', 'X[i, 0]'])})",
        "for j in range(N):",
        f"    S[j] = {choose(['X[i, j]', 'X[i, j] * 2', 'X[i, j] + W[j]'])}",
        f"for j in {ranges[0]}:",
        f"    top = {choose(['max', 'np.maximum', 'np.fmax'] * 2 + ['min'])}(top, S[j])",
        choose(["pass"] * 3 + ["top = max(top, np.float32(-3e38))", "Z[i] = top", "Z[i] = S[3]"]),
        "total = np.float32(0)",
        f"for j in {choose([ranges[0]] * 3 + ranges)}:",
        f"    S[j] = np.exp({choose(['S[j] - top'] * 4 + ['(S[j] - top) / 2', 'S[j] * 2 - top * 2', 'top - S[j]'])})",
        f"    total += {choose(['S[j]'] * 5 + ['S[j] * S[j]', 'S[j] + 1', 'S[j] if W[j] > 0 else 0'])}",
        choose(["pass"] * 4 + ["total = 1 / total", "top = total", "Z[i] += S[1]"]),
        f"for j in {choose([ranges[0]] * 3 + ranges)}:",
        f"    Y[i] {choose(['+=', '-='])} "
        + choose(
            ["S[j] / total * W[j]", "W[j] * S[j] * total", "S[j] * W[j] / total", "S[j] / total if W[j] > 0 else 0"] * 2
            + ["S[N - 1 - j] / total", "total * W[j]", "S[j] / (total + W[j])", "W[j] * W[j]"]
        ),
    ]
    head = f"def chain(X, W, Y, Z):\n    N = {KEYS}\n    for i in range(10):\n        S = np.empty(N, np.float32)\n"
    return head + "\n".join(f"        {line}" for line in lines)


def check_chain(seed):
    """Returns whether the primitive accepts a random chain."""
    source = random_chain(seed)
    function = define(source)
    *_, scores = attention.arguments(10, KEYS, 1, seed)
    scores[5] /= 10
    scores[6, :3] = -1e30
    args = scores, scores[9].copy(), np.ones(10, np.float32), np.zeros(10, np.float32)
    s = tw.Schedule(tw.program(function, *args))
    try:
        s.merge_reductions([site.node.name for site in sites(s.program, Loop) if site.loops], [[5], [2, 4]][seed % 2])
    except tw.ScheduleError:
        return False
    expected, _ = reference(function, *args)
    interpret(s.program, *args)
    for got, wanted in zip(args, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=source)
    return True


def test_random_chains():
    assert sum(map(check_chain, range(40))) >= 10


def test_open_sizes_and_a_saved_trace():
    args = attention.arguments(9, KEYS, 4)
    s = merged(attention.normalized_first, args, [2, 4], dynamic=True)
    again = tw.Schedule(tw.program(attention.normalized_first, *args, dynamic=True))
    again.replay(tw.Trace.from_json(s.trace.to_json()))
    assert again.program == s.program
    kernel = tw.build(s.program)
    for keys in 3, 8, 61:
        check(kernel, attention.normalized_first, *attention.arguments(9, keys, 4))


def average(x, v):
    weights = np.exp(x - x.max())
    return (weights / weights.sum()) @ v


def test_a_sum_that_is_divided_late_does_not_overflow():
    x = np.zeros(KEYS, np.float32)
    v = np.full(KEYS, 3e38, np.float32)
    assert_same(tw.build(merged(average, (x, v), [4]).program)(x, v), np.float32(3e38))


def test_a_long_row_stays_accurate_while_its_maximum_keeps_growing():
    x = np.linspace(0, 1, 2_000_000, dtype=np.float32)
    v = np.full_like(x, 0.1)
    got = tw.build(merged(average, (x, v), [63, 512], keys=len(x)).program)(x, v)
    assert abs(got / 0.1 - 1) < 1e-5


@pytest.mark.parametrize(
    "body, options, reason",
    [
        ("w = np.exp(x - x.max())\n    return w @ v / w.sum()", {"strict": True}, "strict=True forbids"),
        ("w = np.exp(x - x.max())\n    return w / w.sum()", {}, "finished"),
        ("w = np.exp(x - x.max())\n    return (w * v * v).sum() / w.sum()", {}, "could overflow"),
        ("return np.exp(x - v.max()).sum()", {}, "cannot be made up for"),
        ("return ((x - x.mean()) ** 2).sum()", {}, "cannot be made up for"),
    ],
)
def test_refusals(body, options, reason):
    function = define(f"def chain(x, v):\n    {body}")
    with pytest.raises(tw.ScheduleError, match=reason):
        merged(function, np.ones((2, KEYS), np.float32), [4], **options)
