"""Tuning through the public API."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.records import database

from oracle import check, floats, same

ROOT = Path(__file__).parents[2]
FOREVER = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits that it is ignored
import tilewright as tw
from benchmarks.kernels import matmul
tw.tune(matmul, tw.Tensor((50, 40)), tw.Tensor((40, 60)), tw.Tensor((50, 60)), trials={trials}, seed={seed})
"""


def product():
    return kernels.matmul, floats(50, 40), floats(40, 60), floats(50, 60)


def start(trials, seed=0):
    code = FOREVER.format(trials=trials, seed=seed)
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.DEVNULL)


def row_sums(X, Y):
    for j in range(X.shape[1]):
        for i in range(len(X)):
            Y[i] += X[i, j]


def test_a_slow_default_is_beaten_here_and_in_later_calls(monkeypatch):
    def by_rows(s):
        s.reorder("i", "j")
        s.vectorize(s.split("j", s.sample_choice([64, 256]))[1])

    monkeypatch.setenv("TILEWRIGHT_THREADS", "1")
    function, args = tw.jit(row_sums, tiles=tw.Tiles("rectangular", (1,))), (floats(64, 512), floats(64))
    before = function.compile(*args)
    kernel = tw.tune(function, *args, trials=6, rules=[by_rows], seed=0)
    assert kernel.source != before.source
    assert kernel.report.trials >= 3
    assert "times the default's speed" in kernel.report.notes[0]
    check(kernel, row_sums, *args)
    assert function.compile(*args).source == kernel.source
    assert tw.jit(row_sums, tiles=tw.Tiles("rectangular", (1,))).compile(*args).source == kernel.source
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    assert tw.jit(row_sums, tiles=tw.Tiles("rectangular", (1,))).compile(*args).report.trials == 0


def test_arguments_of_every_kind_are_left_alone():
    def scaled(X, batch, W, Y, scale, mode="plain", activate=lambda x: max(x, 0)):
        total = 0.0
        for i, j in np.ndindex(Y.shape):
            Y[i, j] += activate(scale * X[batch[i], j] * W[j])
            total += Y[i, j]
        return total

    x, batch, w, y = floats(9, 80)[::-1, ::2], np.arange(9)[::-1].copy(), floats(40), floats(40, 9).T
    saved = y.copy()
    kernel = tw.tune(tw.jit(scaled).freeze(W=w), x, batch, y, 1.5, trials=3)
    assert (y == saved).all()
    assert kernel.report.trials > 1
    check(lambda x, batch, _, y, scale: kernel(x, batch, y, scale), scaled, x, batch, w, y, 1.5)


def test_a_stopped_run_loses_nothing_and_the_next_one_goes_on():
    for stop in signal.SIGINT, signal.SIGKILL:
        count, process, end = len(database.everything()), start(10_000), time.monotonic() + 200
        while len(database.everything()) < count + 3 and time.monotonic() < end:
            time.sleep(0.2)
        process.send_signal(stop)
        try:
            assert process.wait(60) != 0
        finally:
            process.kill()
    count, (function, *args) = len(database.everything()), product()
    assert same(function, *args).report.trials == count >= 6
    assert tw.tune(function, *args, trials=4).report.trials == count + 4
    assert len({record.code for record in database.everything()}) == count + 4


def test_two_processes_tune_at_once():
    assert [process.wait() for process in [start(5, seed) for seed in (1, 2)]] == [0, 0]
    assert same(*product()).report.trials == 10


def test_similar_programs_lend_their_best_decisions():
    function, *args = product()
    tw.tune(function, *args, trials=1)
    (default,) = database.everything()
    database.add([replace(default, id="best", decisions={"C.unrolled steps": 2}, confirmed=1.2)], {})
    tw.tune(function, floats(70, 40), floats(40, 90), floats(70, 90), trials=2)
    assert database.everything()[-1].decisions == {"C.unrolled steps": 2}


@pytest.mark.long
def test_a_budget_goes_where_the_time_is(tmp_path):
    large, small = ((kernels.matmul, [tw.Tensor((n, n))] * 3) for n in (200, 20))
    first, second = tw.tune_all([large, small], trials=21, plot=tmp_path / "speed.png")
    assert first.report.trials + second.report.trials == 21
    assert first.report.trials > second.report.trials
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_tuning_ends_when_nothing_is_left_to_try():
    def clear(X):
        X[0] = 0

    assert tw.tune(clear, floats(3), trials=1000).report.trials == 1


def test_a_memory_limit_is_kept():
    if sys.platform != "linux":
        pytest.skip("only Linux enforces it")
    with pytest.raises(tw.Error, match="memory limit"):
        tw.tune(kernels.matmul, *[tw.Tensor((3000, 3000))] * 3, trials=2, memory=150 << 20)


FAULTS = {
    "wrong": "*(float *)tw_arguments[2] += 1;",
    "crashed": "__builtin_trap();",
    "hung": "for (volatile int stay = 1; stay;);",
}


@pytest.mark.parametrize("outcome", FAULTS)
def test_a_bad_candidate_costs_one_trial(outcome, tmp_path, monkeypatch):
    """The compiler spoils the third source that it sees, after the default's twice."""
    (compiler := tmp_path / "cc").write_text(f"""#!{sys.executable} -S
import os, re, sys
for source in (word for word in sys.argv if word.endswith(".c")):
    for number in range(1000):
        try:
            os.mkdir({str(tmp_path)!r} + f"/{{number}}")
            break
        except FileExistsError:
            pass
    text = open(source).read()
    if number == 2:
        text = re.sub(r"(int tw_kernel\\(.*\\n)  return (.*);", r"\\1\\2; {FAULTS[outcome]} return 0;", text)
        open(source, "w").write(text)
os.execvp("cc", ["cc", *sys.argv[1:]])
""")
    os.chmod(compiler, 0o700)
    monkeypatch.setenv("CC", str(compiler))
    function, *args = product()
    if outcome == "wrong":
        with pytest.warns(tw.CompilerBugWarning, match=r"C\[0, 0\] is"):
            kernel = tw.tune(function, *args, trials=7, seed=0)
    else:
        kernel = tw.tune(function, *args, trials=7, seed=0)
    outcomes = [record.outcome for record in database.everything()]
    assert (len(outcomes), outcomes.count(outcome)) == (7, 1)
    check(kernel, function, *args)


@pytest.mark.long
def test_on_a_cluster_that_loses_a_worker():
    distributed = pytest.importorskip("distributed")
    function, *args = product()
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=3, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        odd, first, _ = sorted(pids := client.run(os.getpid))
        client.run(lambda: os.environ.update(TILEWRIGHT_THREADS="77"), workers=[odd])

        def watch():
            end = time.monotonic() + 200
            while len(database.everything()) < 3 and time.monotonic() < end:
                time.sleep(0.1)
            os.kill(pids[first], signal.SIGKILL)

        with ThreadPoolExecutor() as threads:
            killed = threads.submit(watch)
            kernel = tw.tune(function, *args, trials=16, cluster=cluster.scheduler_address)
            killed.result()
        assert kernel.report.trials == 16
        check(kernel, function, *args)
        assert not any(
            client.run(lambda: len(sys.modules["tilewright.tuner.cluster"]._runners), workers=[odd]).values()
        )
        client.run(lambda: os.environ.update(TILEWRIGHT_THREADS="77"))
        with pytest.raises(tw.Error, match=r"no Dask worker has.*77 threads"):
            tw.tune(function, *args, trials=2, cluster=client)


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"seconds": 0}, "seconds must be a positive number"),
        ({"trials": 2.5}, "trials must be a positive integer"),
        ({"seed": "a"}, "seed must be an integer"),
        ({"plot": "speed.doc"}, "cannot save a plot"),
        ({"rules": [lambda s: s.split("z", 2)]}, "no loop 'z'"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(tw.Error, match=complaint):
        tw.tune(*product(), **options)


def test_importing_loads_no_extra():
    code = "import sys, tilewright; assert not {'lightgbm', 'distributed', 'matplotlib', 'rich'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
