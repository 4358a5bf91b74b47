"""A nest keeps its loops unless restructuring them is estimated to be faster."""

import numpy as np

import tilewright as tw

from oracle import floats, same


def decode(steps, emissions, scores):
    for t in range(1, len(emissions)):
        for state in range(len(steps)):
            best = -np.inf
            for earlier in range(len(steps)):
                best = max(best, scores[t - 1, earlier] + steps[earlier, state])
            scores[t, state] = best + emissions[t, state]


def decode_and_sum(steps, emissions, scores, table, totals):
    decode(steps, emissions, scores)
    for column in range(table.shape[1]):
        for row in range(1, len(table)):
            totals[row, column] = 0.5 * totals[row - 1, column] + table[row, column]


def test_only_the_losing_nest_stays_as_written():
    kernel = same(decode_and_sum, *(floats(*shape) for shape in [(3, 3), (500, 3), (500, 3), (40, 64), (40, 64)]))
    (note,) = [note for note in kernel.report.notes if "as written" in note]
    assert "from t on" in note
    assert "best = tw.alloc((), " in str(kernel.program)
    assert " in tw.vectorized(64)" in str(kernel.program)


def test_options_overrule_the_estimate():
    kernel = tw.jit(decode, fusion="none").compile(floats(3, 3), floats(500, 3), floats(500, 3))
    assert not any("as written" in note for note in kernel.report.notes)
