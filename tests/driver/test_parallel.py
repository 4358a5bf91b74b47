"""Work that is shared between this process and workers."""

import os

import pytest

from tilewright.driver import parallel
from tilewright.driver.parallel import WorkItem, run_all

# It waits until a worker has taken a batch, and then does something else in a worker than here.
_CALL = """
import os, pathlib, time
mark = pathlib.Path({mark!r})
if os.getpid() != {parent}:
    mark.touch()
    {in_worker}
while not mark.exists():
    time.sleep(0.01)
{here}
"""


def results_of(tmp_path, in_worker="pass", here="pass"):
    """Returns the process that has computed each item. Items of equal cost come in batches of one."""
    code = _CALL.format(mark=str(tmp_path / "mark"), parent=os.getpid(), in_worker=in_worker, here=here)
    expression = f"exec({code!r}, {{}}) or [__import__('os').getpid()]"
    results = {}
    run_all(Evaluating(expression), {n: WorkItem((n,), n, 1) for n in range(4)}, results.__setitem__, "", False)
    return results


class Evaluating:
    """Acts as a function, also in a worker, which cannot import this module."""

    def __init__(self, expression):
        self.text = f"lambda _: {expression}"

    def __call__(self, batch):
        return eval(self.text)(batch)

    def __reduce__(self):
        return eval, (self.text,)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)


def test_workers_share_the_items_and_the_cache(tmp_path):
    results = results_of(tmp_path)
    assert sorted(results) == [0, 1, 2, 3]
    assert set(results.values()) - {os.getpid()}
    assert results_of(tmp_path, "raise SystemExit", "raise SystemExit") == results


@pytest.mark.parametrize("in_worker", ["os.abort()", "raise MemoryError"])
def test_a_batch_that_fails_in_a_worker_is_computed_here(tmp_path, in_worker):
    assert results_of(tmp_path, in_worker) == dict.fromkeys(range(4), os.getpid())


def test_an_exception_does_not_wait_for_the_workers(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        results_of(tmp_path, in_worker="time.sleep(10_000)", here="raise KeyboardInterrupt")


def test_the_costliest_items_start_first_and_the_last_batches_are_small():
    costs = dict(enumerate([0, 0, *[10] * 20, 90]))
    batches = list(parallel._batches(costs, workers=1))
    assert sorted(position for batch in batches for position in batch) == list(costs)
    assert (batches[0], len(batches[1]), len(batches[-2]), batches[-1]) == ([22], 5, 1, [0, 1])
