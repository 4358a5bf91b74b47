"""Affine programs under every fusion strategy and tile shape."""

import itertools
import random
import re
from collections import Counter
from dataclasses import replace

import islpy as isl
import numpy as np
import pytest

import tilewright as tw
from benchmarks import arrays, kernels
from tilewright.auto.affine import plans
from tilewright.auto.options import BOUNDS, FUSIONS, SHAPES
from tilewright.ir.interpreter import interpret
from tilewright.polyhedra.remote import Limits
from tilewright.runtime import cache
from tilewright.targets.microarchitectures import MICROARCHITECTURES
from tilewright.workers import Worker

from generators import random_program
from oracle import assert_same, check, define, floats, integers, same


def doubles(*shape):
    return floats(*shape, dtype=np.float64)


def dominant(side):
    matrix = doubles(side, side)
    return matrix + matrix.T + 4 * side * np.eye(side)


def notes(kernel):
    return "\n".join(kernel.report.notes)


@pytest.mark.parametrize("fusion, shape", list(itertools.product(FUSIONS, SHAPES)))
def test_random_programs(fusion, shape):
    draw = random.Random(f"{fusion} {shape}")
    for _ in range(2):
        _, function, args = random_program(draw.getrandbits(24), opaque=draw.random() < 0.3)
        sizes, inner = draw.choice([(2,), (3, 4), (4, 2, 8)]), draw.choice([(), (), (2,)])
        tiles = tw.Tiles(shape, sizes, inner, draw.choice(BOUNDS), draw.choice([None, 2]))
        same(function, *args, fusion=fusion, tiles=tiles, dynamic=draw.random() < 0.15)


@pytest.mark.parametrize(
    "shape, word",
    [("rectangular", "tiles of 3 x 5 x 16"), ("wavefront", "wavefronts"), ("diamond", "diamond tiles that")],
)
def test_a_stencil_is_tiled_in_time(shape, word, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    args = 7, doubles(29, 41), doubles(29, 41)
    kernel = same(kernels.jacobi, *args, tiles=tw.Tiles(shape, (3, 5, 16)))
    assert word in notes(kernel)
    assert ("tw.parallel" in str(kernel.program)) == (shape != "rectangular")
    check(tw.build(tw.parse(str(kernel.program))), kernels.jacobi, *args)


def test_a_stencil_in_place_has_no_diamonds_and_runs_by_diagonals():
    kernel = same(
        kernels.gauss_seidel, 5, doubles(30, 31), tiles=tw.Tiles("diamond", (4, 8, 16)), exact=True, strict=True
    )
    assert "have no diamond tiles" in notes(kernel)
    assert "by diagonals" in notes(kernel)


def test_full_tiles_have_plain_bounds():
    def loop_headings(bounds):
        kernel = same(
            kernels.jacobi,
            5,
            doubles(40, 70),
            doubles(40, 70),
            tiles=tw.Tiles("rectangular", (2, 8, 16), bounds=bounds),
        )
        return kernel, re.findall(r"for \(int64_t \w+_inner.*", kernel.source)

    assert any("tw_min" in heading for heading in loop_headings("tight")[1])
    kernel, headings = loop_headings("plain")
    assert headings
    assert not any("tw_m" in heading for heading in headings if "edge" not in heading)
    assert all(word in kernel.report.schedule_tree for word in ("full tiles of", "partial tiles of", "keep bounds"))


@pytest.mark.parametrize("options", [{}, {"fusion": "tiles"}, {"tiles": "overlapped"}], ids=str)
def test_a_pipeline_keeps_no_whole_temporary(options):
    same(kernels.unsharp_mask, floats(23, 39), floats(21, 37), **options)
    kernel = tw.jit(kernels.unsharp_mask, **options).compile(tw.Tensor((2002, 3002)), tw.Tensor((2000, 3000)))
    assert kernel.report.workspace_bytes / kernel.report.threads < 2000 * 3000 * 4 / 20


def test_fusion_can_be_turned_off_or_forced():
    def nests(fusion):
        return len(same(kernels.unsharp_mask, floats(23, 39), floats(21, 37), fusion=fusion, tiles="none").program.body)

    assert (nests("none"), nests("maximal")) == (3, 1)


def test_a_loop_is_split_where_its_dependences_pass():
    distances = integers(np.int32, 90, 90, low=1, high=99)
    assert "is split at k" in notes(same(kernels.shortest_paths, distances))


@pytest.mark.parametrize("name", ["lu", "cholesky", "solve_lower"])
def test_full_tiles_of_factorizations_are_tensorized(name):
    matrix, result = dominant(233), doubles(233, 107)
    function = getattr(kernels, name)
    args = (matrix, result) if name == "solve_lower" else (matrix,)
    before, kernel = [array.copy() for array in args], tw.jit(function).compile(*args)
    kernel(*args)
    lower = np.tril(matrix)
    if name == "lu":
        assert_same((np.tril(matrix, -1) + np.eye(233)) @ np.triu(matrix), before[0])
    else:
        assert_same(lower @ (lower.T if name == "cholesky" else result), before[-1])
    assert any(name.startswith("outer_sub") for name in kernel.report.intrinsics)


def test_a_dynamic_stencil_serves_every_size():
    kernel = tw.jit(kernels.jacobi, dynamic=True).compile(40, *(tw.Tensor((900, 900), np.float64) for _ in range(2)))
    assert "tiles" in notes(kernel)
    for steps, rows, columns in (0, 9, 9), (3, 2, 5), (19, 70, 11), (2, 5, 700):
        check(kernel, kernels.jacobi, steps, doubles(rows, columns), doubles(rows, columns))


def test_a_stencil_is_a_small_problem_for_isl(monkeypatch):
    monkeypatch.setattr(plans, "LIMITS", Limits(200_000, 30))
    kernel = same(arrays.heat_3d, 3, doubles(20, 20, 20), fusion="parallel")
    assert "with fusion='parallel'." in notes(kernel)
    assert "fallback" not in notes(kernel)


@pytest.mark.parametrize("limits, entries", [(Limits(100, 30), 1), (Limits(0, 1e-4), 0)])
def test_a_fallback_is_cached_only_if_it_would_recur(limits, entries, monkeypatch):
    monkeypatch.setattr(plans, "LIMITS", limits)
    kernel = same(kernels.jacobi, 3, doubles(9, 9), doubles(9, 9), fusion="maximal")
    assert "isl did not finish within" in notes(kernel)
    assert len(cache.entry_sizes()) == entries


@pytest.mark.parametrize("deaths", [1, 99])
def test_a_scheduler_that_dies_is_started_again(deaths, monkeypatch):
    call, count = Worker.call, itertools.count()

    def dying(worker, *args, **limits):
        if next(count) < deaths:
            worker.kill()
        return call(worker, *args, **limits)

    monkeypatch.setattr(Worker, "call", dying)
    kernel = same(kernels.jacobi, 3, doubles(9, 9), doubles(9, 9), fusion="maximal")
    assert ("fall" in notes(kernel)) == (deaths > 1)
    assert len(cache.entry_sizes()) == (deaths == 1)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (kernels.matmul_transposed_right, [(13, 9), (21, 9), (13, 21)]),
        (kernels.convolution(1, 1), [(1, 4, 5, 3), (3, 3, 3, 9), (1, 4, 5, 9)]),
        (kernels.rank_k_update, [(21, 5), (21, 21)]),
    ],
)
def test_the_reported_traffic_is_what_the_interpreter_counts(function, shapes):
    args, counted = [floats(*shape) for shape in shapes], Counter()
    kernel = same(function, *args)
    interpret(kernel.program, *args, traffic=counted)
    assert kernel.report.traffic == counted
    assert len(kernel.report.to_dict()["copies"]) >= 2


def test_dataflow_is_exact():
    def kernel(A, B):
        for i in range(1, 9):
            A[i] = A[i - 1] + B[i]
        for j in range(4):
            A[2 * j] = 0

    flow = tw.dataflow(tw.program(kernel, floats(9), floats(9)))
    expected = {
        "flow": "{ A[i] -> A[i + 1] : 1 <= i <= 7 }",
        "anti": "{ A[i] -> A_1[j] : i = 2j + 1 and 0 <= j <= 3 }",
        "output": "{ A[i] -> A_1[j] : i = 2j and 1 <= j <= 3 }",
        "live_in": "{ A[1] -> A[0]; A[i] -> B[i] : 1 <= i <= 8 }",
        "live_out": "{ A[i] -> A[i] : 1 <= i <= 8 and (i mod 2 = 1 or i = 8); A_1[j] -> A[2j] : 0 <= j <= 3 }",
    }
    for kind, relation in expected.items():
        assert isl.UnionMap(getattr(flow, kind)).is_equal(isl.UnionMap(relation)), kind


@pytest.mark.parametrize("options", [{"fusion": "some"}, {"tiles": "hexagonal"}, {"tiles": 32}])
def test_an_unknown_option_lists_the_choices(options):
    with pytest.raises(tw.Error, match="must be one of 'auto'"):
        tw.jit(kernels.jacobi, **options)


@pytest.fixture
def tiny_machine(monkeypatch):
    """Caches so small, and threads so cheap, that every rule finds small programs worth its while."""
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    monkeypatch.setattr("tilewright.targets.host._caches", lambda: (256, 1024, 4096))
    monkeypatch.setattr("tilewright.auto.cost._RESTRUCTURING_CYCLES", 0)
    generic = MICROARCHITECTURES["generic"]
    monkeypatch.setitem(MICROARCHITECTURES, "tiny", replace(generic, core=replace(generic.core, fork_cycles=0.01)))
    monkeypatch.setattr("tilewright.targets.host._microarchitecture", lambda: "tiny")


@pytest.mark.parametrize("seed", range(500, 530))
def test_random_programs_under_all_the_default_rules(seed, tiny_machine):
    _, function, args = random_program(seed)
    kernel = same(function, *args, dynamic=seed % 6 == 0)
    if seed % 6:
        tw.build(kernel.program)


def test_a_long_chain_of_stencils_is_kept_from_the_scheduler():
    lines = [f"    {a}[1:-1] = {b}[2:] * {1 / n} + {b}[:-2]" for n in range(2, 14) for a, b in ("xy", "yx")]
    kernel = same(define("\n".join(["def f(x, y):", *lines])), doubles(300, 200), doubles(300, 200))
    assert "update the same arrays" in notes(kernel)
