"""Worker processes: answers, limits, and that none is left behind."""

import operator
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from tilewright.errors import BoundsError, require
from tilewright.workers import Worker, WorkerLost, WorkerPool, WorkerTimeout


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_results_and_exceptions_come_back():
    worker = Worker("tilewright.errors")
    assert worker.call(operator.mul, b"x", 1 << 20) == b"x" * (1 << 20)
    assert worker.call(print, "this is no part of the answer") is None
    with pytest.raises(BoundsError, match="outside"):
        worker.call(exec, "from tilewright.errors import BoundsError; raise BoundsError('outside')")
    with pytest.raises(RuntimeError, match="unpicklable"):
        worker.call(exec, "raise type('Local', (Exception,), {})('unpicklable')")
    assert worker.call(require, True, "it still answers") is None


def test_a_worker_imports_only_what_it_needs():
    assert not Worker("tilewright.polyhedra.solver").call(eval, "'numpy' in __import__('sys').modules")


def test_each_call_sees_the_present_environment(tmp_path, monkeypatch):
    worker = Worker("os")
    worker.call(os.getpid)
    monkeypatch.setenv("CC", "another")
    monkeypatch.chdir(tmp_path)
    assert (worker.call(os.getenv, "CC"), worker.call(os.getcwd)) == ("another", os.getcwd())


def test_only_computing_counts_against_the_limit_of_cpu_time():
    worker = Worker("time")
    worker.call(time.sleep, 0.3, cpu_seconds=0.1)
    with pytest.raises(WorkerTimeout):
        worker.call(sum, range(10**15), cpu_seconds=0.1)
    assert not worker.is_alive


@pytest.mark.parametrize("ending", ["crash", "timeout", "interrupt"])
def test_a_lost_worker_leaves_no_child_and_no_file(ending):
    worker = Worker("os")
    child = worker.call(os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "100")
    folder = Path(worker.call(tempfile.mkdtemp))
    if ending == "interrupt":
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises({"crash": WorkerLost, "timeout": WorkerTimeout, "interrupt": KeyboardInterrupt}[ending]):
        if ending == "crash":
            worker.call(os.abort)
        worker.call(time.sleep, 100, seconds=0.05 if ending == "timeout" else 100)
    assert not worker.is_alive
    assert not folder.parent.exists()
    wait_until(lambda: not is_running(child))


def test_a_busy_worker_ends_with_its_parent():
    script = """
import os, tempfile, time
from tilewright.workers import Worker
worker = Worker("os")
print(worker.call(os.getpid), worker.call(tempfile.gettempdir), flush=True)
worker.call(time.sleep, 100)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        pid, folder = parent.stdout.readline().split()
        parent.kill()
    wait_until(lambda: not is_running(pid))
    assert not os.path.exists(folder)


def test_an_idle_worker_ends():
    worker = Worker("os", idle_seconds=0.01)
    wait_until(lambda: not worker.is_alive)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pool_reuses_its_workers_but_not_in_a_forked_child():
    pool = WorkerPool("os")

    def worker_pid():
        with pool.borrow() as worker:
            return worker.call(os.getpid)

    first = worker_pid()
    if not (child := os.fork()):
        try:
            os._exit(worker_pid() == first)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert worker_pid() == first
