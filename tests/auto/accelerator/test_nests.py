"""Routing and placement on Da Vinci. Every run also compares the predicted bytes with the simulator's."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from benchmarks import accelerators, kernels

from networks import agrees, model_of
from oracle import check, floats, integers, same

BOTH = pytest.mark.parametrize("target", ["davinci", "davinci-910b"])


def halves(*shape):
    return floats(*shape, dtype=np.float16)


def simulated(function, *args, target="davinci", **options):
    kernel = same(function, *args, target=target, simulate=True, **options)
    assert kernel.report.traffic == {name: count for name, count in kernel.counts.items() if "->" in name}
    return kernel


def dense_layer(A, B, bias, C):
    for i, j in np.ndindex(C.shape):
        total = bias[j]
        for k in range(len(B)):
            total += np.float32(A[i, k]) * np.float32(B[k, j])
        C[i, j] = max(total, 0)


def two_layers(X, V, W, Y):
    hidden = np.empty((len(X), len(W)), X.dtype)
    for i, j in np.ndindex(hidden.shape):
        hidden[i, j] = np.tanh(sum(np.float32(X[i, k]) * np.float32(V[k, j]) for k in range(len(V))))
    for i, j in np.ndindex(Y.shape):
        Y[i, j] = sum(np.float32(hidden[i, k]) * np.float32(W[k, j]) for k in range(len(W)))


@BOTH
def test_a_product_takes_the_links_to_the_cube(target):
    kernel = simulated(accelerators.matmul, halves(37, 40), halves(40, 21), floats(37, 21), target=target)
    back = {"L0C->UB", "UB->GM"} if target == "davinci" else {"L0C->GM"}
    assert kernel.report.traffic.keys() == {"GM->L1", "L1->L0A", "L1->L0B", *back}
    assert kernel.report.intrinsics == ("mmad_float16",)
    assert "fractals of 16 x 16" in kernel.source
    assert all(word in kernel.report.schedule_tree for word in ("extension", "mark: GM->L1 on MTE2", "mark: cube on M"))


@BOTH
def test_an_epilogue_runs_on_the_vector_unit(target):
    kernel = simulated(dense_layer, halves(37, 20), halves(20, 21), floats(21), halves(37, 21), target=target)
    assert {"M busy", "V busy"} <= kernel.counts.keys() and "S busy" not in kernel.counts
    assert kernel.report.traffic["UB->GM"] == 37 * 21 * 2
    assert ("L0C->GM" in kernel.report.traffic) == (target == "davinci-910b")


@BOTH
def test_what_passes_between_products_stays_on_the_chip_if_a_link_allows(target):
    args = halves(32, 16) / 4, halves(16, 16), halves(16, 16), floats(32, 16)
    kernel = tw.jit(two_layers, target=target, simulate=True).compile(*args)
    kernel(*args)
    np.testing.assert_allclose(args[3], np.tanh(args[0] @ args[1].astype("f")) @ args[2], atol=0.02)
    assert kernel.report.workspace_bytes == 0
    assert ("UB->L1" in kernel.report.traffic) == (target == "davinci")


def test_a_convolution_gathers_its_patches_on_the_way_to_the_cube():
    kernel = simulated(accelerators.convolution, halves(1, 7, 7, 4), halves(3, 3, 4, 16), floats(1, 7, 7, 16))
    assert "load_img2col" in kernel.source and kernel.report.workspace_bytes == 0


def test_skipped_taps_stay_skipped_for_an_infinite_weight():
    def skipping(X, W, Y):
        for x, o in np.ndindex(Y.shape):
            Y[x, o] = 0
            for r, c in np.ndindex(W.shape[:2]):
                if 0 <= x + r - 1 < len(X):
                    Y[x, o] += np.float32(X[x + r - 1, c]) * np.float32(W[r, c, o])

    args = halves(20, 8), halves(3, 8, 16), floats(20, 16)
    kernel = simulated(skipping, *args)
    assert "M busy" in kernel.counts
    args[1][0, 0, 0] = np.inf
    check(kernel, skipping, *args)


def test_the_share_of_the_peak_leaves_out_padding():
    summed = simulated(dense_layer, halves(37, 20), halves(20, 21), floats(21), halves(37, 21)).counts
    plain = simulated(accelerators.matmul, halves(37, 20), halves(20, 21), floats(37, 21)).counts
    for counts in summed, plain:
        assert counts["multiply-adds"] == 37 * 20 * 21
        assert counts["share of peak"] == pytest.approx(37 * 20 * 21 / (16**3 * 32 * counts["cycles"]))
    assert simulated(kernels.matmul, floats(4, 4), floats(4, 4), floats(4, 4)).counts["share of peak"] == 0


def test_integers_are_exact():
    args = integers(np.uint8, 9, 70), integers(np.int8, 70, 18), integers(np.int32, 9, 18)
    assert simulated(kernels.widening_matmul, *args).report.intrinsics == ("mmad_uint8_int8",)


def test_float32_is_never_rounded_to_reach_the_cube():
    kernel = simulated(kernels.matmul, floats(19, 23), floats(23, 37), floats(19, 37))
    assert kernel.report.traffic.keys() == {"GM->UB", "UB->GM"} and "vmla" in kernel.source


def test_strict_keeps_the_bits():
    simulated(accelerators.matmul, halves(17, 20), halves(20, 18), floats(17, 18), strict=True, exact=True)


def test_rows_pass_through_the_chip_once():
    traffic = simulated(kernels.softmax, floats(70, 50), floats(70, 50)).report.traffic
    assert traffic == {"GM->UB": 70 * 50 * 4, "UB->GM": 70 * 50 * 4}


def test_rows_that_fit_no_memory_are_streamed():
    base = tw.chip("davinci")
    tiny = replace(base, memories=[*base.memories[:-1], tw.Memory("UB", 1024)], cores=2)
    assert "S busy" not in simulated(kernels.softmax, floats(3, 700), floats(3, 700), target=tiny).counts


def test_a_costly_producer_is_computed_in_each_tile():
    def blur(X, Y):
        T = np.empty(X.shape, X.dtype)
        for i, j in np.ndindex(T.shape):
            T[i, j] = np.exp(X[i, j])
        for i, j in np.ndindex(Y.shape):
            Y[i, j] = T[i, j] + T[i + 1, j + 1] + T[i + 2, j]

    assert simulated(blur, floats(42, 41), floats(40, 40)).report.workspace_bytes == 0


def test_the_scalar_unit_runs_what_depends_on_data():
    def histogram(keys, scale, counts):
        for key in keys:
            counts[key] += 1
        for n in range(len(counts)):
            counts[n] *= scale

    args = integers(np.int32, 30, low=0, high=7), 0.5, floats(8)
    kernel = simulated(histogram, *args)
    assert {"S busy", "V busy"} <= kernel.counts.keys()
    args[0][3] = 8
    with pytest.raises(IndexError):
        kernel(*args)


def test_views_results_frozen_arrays_and_changing_sizes():
    def scaled(X, W):
        Y = np.empty(X.shape, X.dtype)
        for i in range(len(X)):
            Y[i] = X[i] * W[0]
        return Y

    function = tw.jit(scaled, target="davinci", simulate=True).freeze(W=np.float32([2]))
    for length in range(12):
        x = floats(2 * length)[::-2]
        np.testing.assert_array_equal(function(x), 2 * x)


def test_a_schedule_prints_parses_and_replays():
    args = halves(37, 20), halves(20, 21), floats(21), halves(37, 21)
    kernel = tw.jit(dense_layer, target="davinci", simulate=True).compile(*args)
    program = tw.parse(str(kernel.program))
    check(tw.build(program, target="davinci", simulate=True), dense_layer, *args)
    exec(kernel.report.trace, {"s": (s := tw.Schedule(tw.program(dense_layer, *args))), "mmad_float16": "mmad_float16"})
    assert str(s.program) == str(kernel.program)


def test_a_model():
    text = "g (float16[20, 32] x) => (float16[20, 24] y) { p = MatMul (x, w)\n y = Softmax (p) }"
    compiled = agrees(model_of(text, w=halves(32, 24) / 6), target="davinci", simulate=True)
    assert "mmad_float16" in compiled.report.intrinsics


def test_the_pipes_overlap_and_have_a_timeline(tmp_path):
    args = halves(256, 512), halves(512, 256), floats(256, 256)
    kernel = tw.jit(accelerators.matmul, target=replace(tw.chip("davinci"), cores=1), simulate=True).compile(*args)
    kernel(*args)
    assert 16 * 16 * 32 <= kernel.counts["M busy"] < kernel.counts["cycles"] < 1.25 * 16 * 16 * 32
    kernel.save_timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(e["dur"] for e in events if e["name"].startswith(("mmad", "clear"))) == kernel.counts["M busy"]


def test_the_tuner_uses_the_cycles():
    args = halves(40, 64), halves(64, 40), floats(40, 40)
    function = tw.jit(accelerators.matmul, target="davinci", simulate=True)
    (default := function.compile(*args))(*args)
    (tuned := tw.tune(function, *args, trials=6, seed=0))(*args)
    assert tuned.report.trials == 6 and tuned.counts["cycles"] <= default.counts["cycles"]


def test_a_third_accelerator_takes_under_a_hundred_lines(capsys):
    example = Path(__file__).parents[3] / "examples" / "small_accelerator.py"
    runpy.run_path(str(example), run_name="__main__")
    assert "('multiply_8x8',)" in capsys.readouterr().out
    assert len(example.read_text().splitlines()) < 100


def test_an_architect_sees_what_a_change_costs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "vary_a_chip.py"), run_name="__main__")
    base, slow, small, many = (int(line.split()[-6]) for line in capsys.readouterr().out.splitlines())
    assert many < base < min(slow, small)


@pytest.mark.parametrize(
    "change, problem",
    [
        (lambda base: {"links": base.links[:2]}, "no links lead from UB to GM"),
        (lambda base: {"memories": base.memories[:-1]}, "UB is not one of its memories"),
        (lambda base: {"memories": [*base.memories, tw.Memory("L1")]}, "it has L1 twice"),
        (lambda base: {"memories": [tw.Memory("dram")]}, "capital letter"),
        (lambda base: {"units": base.units[:1]}, "one vector unit"),
        (lambda base: {"cores": 0}, "not a positive integer"),
        (lambda base: {"links": "GM->UB"}, "must be a list"),
    ],
)
def test_a_bad_description(change, problem):
    with pytest.raises(tw.Error, match=problem):
        replace(tw.chip("davinci"), **change(tw.chip("davinci")))


@pytest.mark.parametrize(
    "options, problem", [({}, "simulate=True"), ({"simulate": True, "dynamic": True}, "needs to know all sizes")]
)
def test_refusals(options, problem):
    with pytest.raises(tw.Error, match=problem):
        tw.jit(kernels.softmax, target="davinci", **options)(floats(4, 4), floats(4, 4))


def test_a_schedule_that_overflows_a_memory_is_refused():
    s = tw.Schedule(tw.program(kernels.softmax, tw.Tensor((300, 300)), tw.Tensor((300, 300))))
    s.cache("X", "UB", s.blocks()[0])
    with pytest.raises(tw.Error, match=r"(?s)overflow UB.*X_UB takes"):
        tw.build(s.program, target="davinci", simulate=True)


def test_a_refusal_shows_the_source_on_a_line_of_its_own():
    def double(X):
        X[:] = X * 2

    with pytest.raises(tw.Error, match=r"no unit or link for this.*\)\n    X\[:\] = X \* 2\n"):
        tw.jit(double, target="tpu", simulate=True)(np.ones(8))
