"""Kills, full disks and crowds: nothing is lost or wrong."""

import gc
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli.main import app
from tilewright.records import database
from tilewright.runtime import cache
from tilewright.runtime.compiler import Compiler

from oracle import floats

SCRIPT = """
import resource, sys
import numpy as np
import tilewright as tw

def product(A, B):
    return A @ B

def check(sizes):
    for n in sizes:
        a = np.arange(n * n, dtype=float).reshape(n, n) % 7
        assert (tw.jit(product)(a, a.T.copy()) == a @ a.T).all()
        print(n, flush=True)

def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
"""


@pytest.fixture
def start(tmp_path):
    def run(*lines):
        (file := tmp_path / f"script{len(list(tmp_path.glob('script*')))}.py").write_text("\n".join([SCRIPT, *lines]))
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        return subprocess.Popen(
            [sys.executable, file], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
        )

    return run


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output


@pytest.mark.long
def test_eight_processes_share_a_cache_that_is_cleared_and_damaged_meanwhile(start):
    processes = [start(f"check([17, 18, 19, 20][{n % 4}:] + [17, 18, 19, 20] * 2)") for n in range(8)]
    for turn in range(10_000):
        if all(process.poll() is not None for process in processes):
            break
        for entry in list(cache.folder().glob("*.kernel"))[:1] if turn % 10 == 0 else ():
            entry.write_bytes(b"damaged")
        if turn % 50 == 49:
            cache.clear()
        time.sleep(0.1)
    assert all(finish(process).split()[-1] == "20" for process in processes)


@pytest.mark.long
def test_compiles_that_are_killed_leave_nothing_wrong_behind(start):
    for delay in 0.02, 0.07, 0.15, 0.3:
        with start("check(range(17, 99))") as process:
            assert process.stdout.readline() == "17\n"
            time.sleep(delay)
            process.send_signal(signal.SIGKILL)
    finish(start("check(range(17, 24))"))


@pytest.mark.long
def test_a_full_disk_is_named_and_costs_no_record(start):
    finish(start("tw.tune(product, np.ones((30, 30)), np.ones((30, 30)), trials=2)"))
    kept = database.everything()
    attempts = """
for size in 0, 3000, 12000, 1 << 30:
    limit_files(size)
    for attempt in lambda: check([21]), lambda: tw.tune(product, np.ones((30, 30)), np.ones((30, 30)), trials=2):
        try:
            attempt()
        except tw.Error as error:
            print("refused:", str(error).splitlines()[0])
"""
    output = finish(start(attempts)).splitlines()
    assert "21" in output
    assert any(line.startswith("refused: cannot") for line in output)
    assert [record.id for record in database.everything()[: len(kept)]] == [record.id for record in kept]


def test_a_cache_that_cannot_be_written_is_still_read(monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(30, "Read-only file system")

    double = lambda x: x * 2  # noqa: E731
    tw.jit(double)(floats(5))
    monkeypatch.setattr(cache, "_replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert (tw.jit(double)(np.ones(6, np.float32)) == 2).all()
    monkeypatch.setattr(Compiler, "build", refuse)
    assert (tw.jit(double)(np.ones(5, np.float32)) == 2).all()


def test_clearing_the_cache_keeps_the_records(start):
    finish(start("tw.tune(product, np.ones((30, 30)), np.ones((30, 30)), trials=2)"))
    kept = database.everything()
    assert "0 kernels, 0 bytes of at most 4.0 GiB" in CliRunner().invoke(app, ["cache", "--clear"]).output
    assert database.everything() == kept != []


@pytest.mark.long
def test_a_million_calls_leak_nothing():
    @tw.jit
    def kernel(x, order, scale=2.0):
        doubled = x[order] * scale
        return doubled, doubled.sum()

    x, order, stray = floats(8), np.arange(8), np.full(8, 9)

    def calls(count):
        for _ in range(count // 100):
            for _ in range(49):
                kernel(x, order)
                kernel(x, scale=3.0, order=order)
            kernel(x[::-1], order)
            with pytest.raises(IndexError):
                kernel(x, stray)
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(x)

    blocks, references = calls(1000)
    after = calls(1_000_000)
    assert after[0] - blocks < 2000
    assert after[1] == references
    tracemalloc.start()
    calls(10_000)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 50_000
