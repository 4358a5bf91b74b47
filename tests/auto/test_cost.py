"""Schedules follow from the target's description."""

import platform
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.auto import cost
from tilewright.auto.rules import default_schedule
from tilewright.codegen.c.module import emit
from tilewright.runtime.compiler import find_compiler
from tilewright.schedule.handles import find_loop
from tilewright.targets.chips import chip
from tilewright.targets.cpu import CPUS
from tilewright.targets.gpu import SIMULATED

from oracle import define, floats, same

ZEN3 = replace(CPUS["znver3"], threads=2)


def matmul(A, B, C):
    for i, j in np.ndindex(C.shape):
        C[i, j] = 0
        for k in range(len(B)):
            C[i, j] += A[i, k] * B[k, j]


def product_plan(target, rows, depth, columns, dtype=np.float32):
    arrays = (np.empty(shape, dtype) for shape in ((rows, depth), (depth, columns), (rows, columns)))
    return default_schedule(tw.program(matmul, *arrays), target)


def features(plan):
    return next(choice for choice in plan.choices if "width" in choice.knobs).describe({})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["x86-64-v3", "znver3", "znver4", "icelake-server", "cortex-a53", "neoverse-v1"])
def test_a_tile_keeps_the_ports_busy_and_its_panels_in_the_cache(name, dtype):
    target = CPUS[name]
    tile = features(product_plan(target, 1000, 1200, 1100, dtype))
    vectors = tile["columns"] // target.lanes(dtype)
    assert target.core.latency * target.core.arithmetic_ports < tile["rows"] * vectors < target.registers - vectors
    assert (tile["rows"] + vectors) / target.core.load_ports < tile["rows"] * vectors / target.core.arithmetic_ports
    assert tile["panels"] <= 0.5
    assert tile["depth"] >= 64


def test_rows_that_would_share_a_set_of_the_cache_are_no_more_than_its_ways():
    target = CPUS["x86-64-v4"]
    assert features(product_plan(target, 1008, 1000, 32))["rows"] > target.levels[0].ways
    assert features(product_plan(target, 1008, 1024, 32))["rows"] <= target.levels[0].ways


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
def test_a_tile_that_takes_all_registers_loads_each_vector_once():
    plan = product_plan(replace(ZEN3, threads=1), 4, 512, 12, np.float64)
    assert "4 x 12 register tiles" in " ".join(plan.notes)
    module = emit(plan.program, ZEN3)
    command = [*find_compiler().command, *module.flags, "-mtune=znver2", "-S", "-o", "-", "-x", "c", "-"]
    assembly = subprocess.run(command, input=module.source, capture_output=True, text=True, check=True).stdout
    assert re.search(r"vfmadd", assembly)
    assert not re.search(r"vfmadd.*\(", assembly)


def test_the_cost_of_a_fork_decides_about_threads():
    def with_forks(cycles):
        return replace(ZEN3, core=replace(ZEN3.core, fork_cycles=cycles))

    assert features(product_plan(with_forks(100), 48, 48, 48))["parallel"]
    assert not features(product_plan(with_forks(100_000), 48, 48, 48))["parallel"]


def test_a_factor_that_is_read_once_is_not_packed():
    assert "B is read in place" in " ".join(product_plan(CPUS["znver5"], 8, 2048, 2048).notes)
    assert "B is packed" in " ".join(product_plan(CPUS["znver5"], 2048, 2048, 2048).notes)


def test_threads_stream_whole_rows_of_a_large_matrix(monkeypatch):
    notes = " ".join(product_plan(ZEN3, 1, 4096, 2048).notes)
    assert "with a partial result for each task" in notes
    assert "4 iterations of loop k" in notes, "eight rows and the results would not fit the eight ways of a set"
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    same(define("def f(x, w): return x @ w"), floats(3001), floats(3001, 701))


@pytest.mark.parametrize("target", [ZEN3, SIMULATED, chip("davinci"), chip("tpu")], ids=lambda target: target.name)
def test_every_kind_of_target_answers_the_model(target):
    small, large = 1 << 10, 1 << 28
    assert cost.level_holding(target, small) is target.levels[0]
    assert cost.level_holding(target, large) is target.levels[-1]
    assert cost.transfer_cycles(target, small) / small < cost.transfer_cycles(target, large) / large
    assert cost.shared_cycles(target, 10) == 10
    assert cost.shared_cycles(target, 1e12) == pytest.approx(1e12 / target.workers)


def test_a_scan_does_not_interleave_rows_that_share_cache_sets():
    program = tw.program(define("def f(x): return x.cumsum(2)"), tw.Tensor((16, 256, 256)))
    scheduled = tw.Schedule(default_schedule(program, CPUS["znver5"]).program)
    *_, rows, _ = scheduled.loops(scheduled.blocks()[-1])
    assert find_loop(scheduled.program, rows).node.kind == "vector", "neighbouring rows, not those of the batch"


def test_a_product_that_is_too_short_for_threads_stays_on_one():
    plan = product_plan(replace(CPUS["znver5"], threads=2), 169, 14, 127)
    assert "parallel" not in str(plan.program)
