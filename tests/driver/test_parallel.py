"""Calls that are shared between this process and workers."""

import os
import time
from contextlib import closing
from functools import partial

import pytest

from tilewright.driver import parallel
from tilewright.driver.parallel import CachedCall, run_all

# It waits until a worker has taken a call, and then does something else in a worker than here.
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


def calls_that(tmp_path, in_worker="pass", here="pass"):
    code = _CALL.format(mark=str(tmp_path / "mark"), parent=os.getpid(), in_worker=in_worker, here=here)
    function = partial(eval, f"exec({code!r}, {{}}) or __import__('os').getpid()")
    return [CachedCall((n,), function, 1) for n in range(4)]


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)


def test_workers_share_the_calls_and_the_cache(tmp_path):
    results = dict(run_all(calls_that(tmp_path), "", False))
    assert sorted(results) == [0, 1, 2, 3]
    assert set(results.values()) - {os.getpid()}
    assert dict(run_all([CachedCall((n,), os.abort, 1) for n in range(4)], "", False)) == results


@pytest.mark.parametrize("in_worker", ["os.abort()", "raise MemoryError"])
def test_a_call_that_fails_in_a_worker_is_made_here(tmp_path, in_worker):
    assert dict(run_all(calls_that(tmp_path, in_worker), "", False)) == dict.fromkeys(range(4), os.getpid())


def test_an_exception_does_not_wait_for_the_workers(tmp_path):
    calls = calls_that(tmp_path, in_worker="time.sleep(10_000)", here="raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt), closing(run_all(calls, "", False)) as results:
        list(results)


def test_the_longest_call_starts_first():
    calls = [CachedCall((n,), time.monotonic, cost) for n, cost in enumerate([0, 5, 9])]
    assert [position for position, _ in run_all(calls, "", False)] == [2, 1, 0]
