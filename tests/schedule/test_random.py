"""Random programs under random steps, compiled, against CPython."""

import pytest

import tilewright as tw
from tilewright.analysis import validate
from tilewright.schedule import edits, producers, reordering

from generators import STEPS, check_schedules, has_sums, random_program
from oracle import same


@pytest.mark.parametrize("first", [0, 4, *(pytest.param(n, marks=pytest.mark.long) for n in range(8, 32, 4))])
def test_accepted_schedules_keep_the_results(first):
    assert sum(check_schedules(seed) for seed in range(first, first + 4)) > 4


def test_every_primitive_is_drawn():
    assert set(STEPS) == {name for name in tw.schedule.steps.STEPS if not name.startswith("sample_")}


@pytest.mark.parametrize("seed", range(200, 240))
def test_default_schedules_keep_the_results(seed):
    source, function, args = random_program(seed)
    same(function, *args, exact=not has_sums(source), dynamic=seed % 5 == 0)


@pytest.mark.parametrize(
    "module, check, steps",
    [
        (reordering, "violation", ["reorder", "reverse", "merge"]),
        (edits, "violation", ["fission"]),
        (validate, "concurrency_conflict", ["vectorize"]),
        (producers, "any_conflict", ["compute_inline"]),
    ],
)
def test_the_property_fails_without_a_legality_check(module, check, steps, monkeypatch):
    monkeypatch.setattr(module, check, lambda *_: None)
    monkeypatch.setattr("generators.STEPS", steps)
    with pytest.raises(AssertionError, match=r"Mismatched elements|nan location"):
        for seed in range(400):
            check_schedules(seed, steps=2, tries=6, thorough=False)
