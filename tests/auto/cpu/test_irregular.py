"""Irregular loops under the rules: which get lanes and threads, and that they still do what CPython does."""

import math

import numpy as np
import pytest

import tilewright as tw
from tilewright.auto.rules import default_schedule
from tilewright.targets.cpu import CPUS

from oracle import check, define, floats, integers, same


def notes(function, *args, cpu="znver5"):
    return " ".join(default_schedule(tw.program(function, *args), CPUS[cpu]).notes)


def doubles(*shape):
    return tw.Tensor(shape, "float64")


def halvings(x, counts):
    for i in range(len(x)):
        value, count = x[i], 0
        while value > 1:
            value /= 2
            count += 1
        counts[i] = count


def smoothed(x, out):
    for row in range(len(x)):
        for t in range(1, x.shape[1]):
            out[row, t] = 0.25 * x[row, t] + 0.75 * out[row, t - 1]


def filled_backward(x, out):
    for row in range(len(x)):
        last = 0.0
        for t in range(x.shape[1] - 1, -1, -1):
            if x[row, t] > 0:
                last = x[row, t]
            out[row, t] = last


def nearest(points, labels):
    for p in range(len(points)):
        best = np.inf
        for c in range(7):
            distance = 0.0
            for d in range(points.shape[1]):
                distance += (points[p, d] - points[c, d]) ** 2
            if distance < best:
                best, labels[p, 0] = distance, c


def list_lengths(following, lengths):
    for i in range(len(following)):
        node, length = i, 0
        while node >= 0:
            node = following[node]
            length += 1
        lengths[i] = length


@pytest.mark.parametrize("cpu", ["znver5", "znver3"])
def test_lanes_are_taken_where_they_pay(cpu):
    assert "in lanes" in notes(halvings, doubles(5000), doubles(5000), cpu=cpu)
    for function in smoothed, filled_backward, nearest:
        assert "in lanes" in notes(function, doubles(500, 40), doubles(500, 40), cpu=cpu)
    assert "in lanes" not in notes(list_lengths, *[tw.Tensor(5000, "int64")] * 2, cpu=cpu)


@pytest.mark.parametrize("function", [smoothed, filled_backward, nearest])
def test_rows_of_any_number_and_length(function):
    program = tw.program(function, doubles(40, 70), doubles(40, 70), dynamic=True, strict=True)
    schedule = tw.Schedule(program)
    schedule.vectorize(schedule.loops(schedule.blocks()[-1])[0])
    kernel = tw.build(schedule.program)
    for shape in (7, 2), (9, 8), (37, 70), (8, 4100 if function is nearest else 33):
        check(kernel, function, floats(*shape, dtype=np.float64), floats(*shape, dtype=np.float64), exact=True)


def test_few_busy_lanes_give_the_same_results():
    x = np.where(np.arange(3000) % 50 == 0, 1e100, 3.0)
    assert "pause" in same(halvings, x, np.zeros(3000, int)).source


def test_the_failure_of_the_first_iteration_is_reported():
    def look_up(table, at, out):
        for i in range(len(at)):
            value = table[at[i]]
            while value > 1:
                value /= 2
            assert value > 0
            out[i] = value

    table, at, out = np.array([5.0, -1.0]), np.zeros(64, int), np.zeros(64)
    schedule = tw.Schedule(tw.program(look_up, table, at, out))
    schedule.vectorize("i")
    kernel = tw.build(schedule.program)
    for first, second, error in (1, 9, AssertionError), (9, 1, IndexError):
        at[33:35] = first, second
        with pytest.raises(error):
            kernel(table, at, out)


def test_totals_beside_other_results_run_on_threads():
    def summary(x, out):
        total, count = 0.0, 0
        for i in range(len(x)):
            out[i] = 0
            if x[i] > 0:
                out[i] = math.exp(-x[i])
                total += x[i]
                count += 1
        return total, count

    assert "part of its totals" in notes(summary, doubles(100_000), doubles(100_000))
    same(summary, floats(20_000, dtype=np.float64), np.zeros(20_000))


def test_a_total_of_all_lanes_stays_accurate():
    def pairs(x):
        total = np.float32(0)
        for i in range(32):  # noqa: B007
            for j in range(len(x)):
                total += x[j]
        return total

    x = np.full(200_000, np.float32(0.1))
    schedule = tw.Schedule(tw.program(pairs, x))
    schedule.vectorize("i")
    np.testing.assert_allclose(tw.build(schedule.program)(x), 32 * x.sum(dtype=np.float64), rtol=1e-5)


def scaled_rows(starts, values):
    for row in range(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            values[k] = 2 * values[k] + row


def test_segments_run_on_threads_only_if_they_are_apart():
    starts, values = np.arange(0, 9000, 3, dtype=np.int32), np.zeros(9000)
    assert "Loop row is parallel" in notes(scaled_rows, starts, values)
    schedule = tw.Schedule(tw.program(scaled_rows, starts, values))
    schedule.parallel("row")
    kernel = tw.build(schedule.program)
    for table in starts, starts % 30, starts - 4500:
        check(kernel, scaled_rows, table, values.copy(), exact=True)


@pytest.mark.parametrize(
    "stop, place", [("starts[row + 2]", "k"), ("starts[row + 1]", "k + 1"), ("ends[row + 1]", "k")]
)
def test_other_ranges_are_no_segments(stop, place):
    loops = f"for row in range(8):\n        for k in range(starts[row], {stop}):\n            values[{place}] = row"
    function = define(f"def f(starts, ends, values):\n    {loops}")
    schedule = tw.Schedule(tw.program(function, np.arange(10), np.arange(10), np.zeros(99)))
    with pytest.raises(tw.ScheduleError):
        schedule.parallel("row")


def test_a_running_minimum_keeps_its_first_position():
    def closest(x):
        best, at = 1000, -1
        for i in range(len(x)):
            if abs(x[i] - 3) < best:
                best, at = abs(x[i] - 3), i
        return best, at

    kernel = same(closest, integers(np.int64, 3000, low=-50, high=50))
    assert any("Reductions find" in note for note in kernel.report.notes)


def test_math_beside_a_recurrence_runs_in_vectors():
    def likelihood(x):
        variance, total = 1.0, 0.0
        for t in range(len(x)):
            term = math.log(variance)
            total += term + x[t] / variance
            variance = 0.1 + 0.1 * x[t] ** 2 + 0.8 * variance
        return total

    kernel = same(likelihood, floats(700, dtype=np.float64))
    assert any("math functions in vectors" in note for note in kernel.report.notes)


def test_cheap_branches_become_selects():
    def streaks(x):
        run, longest, last, total = 0, 0, 0.0, 0.0
        for t in range(len(x)):
            if x[t] > 0:
                run += 1
                longest = max(longest, run)
                last = x[t]
            else:
                run = 0
                total -= last
        return longest, last, total

    same(streaks, floats(5000, dtype=np.float64), exact=True, strict=True)


def test_steps_that_differ_between_lanes():
    def sieve(n):
        is_prime = np.ones(n + 1, np.bool_)
        for i in range(2, n):
            is_prime[i * i :: i] = False
        return is_prime

    same(sieve, 300, dynamic=True)
