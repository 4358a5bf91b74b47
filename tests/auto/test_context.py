"""An attempt tells an illegal step from one that does not pay, and lets a rule's own mistakes through."""

import pytest

import tilewright as tw
from tilewright.auto import rules
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.options import DEFAULTS
from tilewright.ir.index import index
from tilewright.targets.cpu import Cpu

SQUARE = tw.Tensor((8, 8))


def smooth(A):
    for i in range(1, 8):
        for j in range(7):
            A[i, j] = A[i - 1, j + 1]


@pytest.fixture
def planner():
    return Planner(tw.Schedule(tw.program(smooth, SQUARE)), tw.host_target(), frozenset(), DEFAULTS)


def test_an_illegal_step_undoes_the_attempt_and_is_reported(planner):
    before = planner.program
    with planner.attempt("Interchanging") as outcome:
        planner.schedule.shift("j", 1)
        planner.assign(LoopRole.TILES, "i")
        planner.note("This never stands.")
        planner.schedule.reorder("j", "i")
    assert outcome.is_illegal
    assert (planner.program, len(planner.schedule.trace), planner.progress.notes) == (before, 0, ())
    assert not planner.counts_tiles("i")
    assert planner.progress.alternatives[0].startswith("Interchanging is illegal: ")


def test_a_rule_may_decline(planner):
    with planner.attempt("Splitting") as outcome:
        planner.schedule.split("j", 2)
        raise Declined("the loop is short")
    assert not outcome.is_illegal
    assert not len(planner.schedule.trace)
    assert planner.progress.alternatives == ("Splitting does not pay: the loop is short.",)


@pytest.mark.parametrize(
    "step",
    [
        lambda s: s.split("no_such_loop", 2),
        lambda s: s.split("j", 0),
        lambda s: s.split("j"),
        lambda s: s.partition("j", index("no_such_variable")),
        lambda s: s.set_scope("no_such_buffer", "local"),
    ],
)
def test_a_malformed_step_is_a_bug(planner, step, monkeypatch):
    def broken(planner):
        with planner.attempt():
            step(planner.schedule)

    monkeypatch.setitem(rules.RULES, Cpu, (broken,))
    with pytest.raises(RuntimeError, match="the scheduling rule broken has a bug"):
        rules.apply_rules(planner)


def test_an_index_is_saved_as_text(planner):
    planner.schedule.partition("j", index("i") // 2 + 1)
    other = tw.Schedule(tw.program(smooth, SQUARE))
    other.replay(tw.Trace.from_json(planner.schedule.trace.to_json()))
    assert other.program == planner.program
