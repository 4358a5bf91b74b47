"""Whole models on accelerators: the parts on the host, layouts, sizes and profiles."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw

from networks import agrees, branch_feeds, expected, feeds_for, model_of, nested_branches
from oracle import assert_same, floats


def chip(scalar=False, **vector):
    """Returns a Da Vinci of two cores, by default without its scalar unit."""
    whole = tw.chip("davinci")
    units = [replace(unit, **vector) if isinstance(unit, tw.VectorUnit) else unit for unit in whole.units]
    return replace(whole, cores=2, units=[unit for unit in units if scalar or not isinstance(unit, tw.ScalarUnit)])


def on(target):
    return {"target": target, "simulate": True}


def host_kernels(compiled):
    return [part.kernel for part in compiled.report.host_parts]


LOOKUP = """g (int64[5] ids, float[5, 16] x) => (float[5, 16] y) {
    [lookup] e = Gather(w, ids)  s = Add(e, x)  y = Softmax(s) }"""


@pytest.mark.parametrize("target", [chip(), "tpu"], ids=["no scalar unit", "tpu"])
def test_only_the_lookup_runs_on_the_host(target):
    feeds = {"ids": np.array([3, 0, -1, 8, 3]), "x": floats(5, 16)}
    compiled = agrees(model_of(LOOKUP, w=(9, 16)), feeds, **on(target))
    facts = json.loads(json.dumps(compiled.report.to_dict()))
    (part,) = facts["host_parts"]
    assert (part["node"], part["kernel"], part["bytes_from_chip"], part["bytes_to_chip"]) == (
        "lookup",
        "gather",
        0,
        320,
    )
    assert facts["crossing_bytes"] == 320
    assert "depends on data" in part["reason"]
    assert part["reason"] in " ".join(str(compiled.report).split())
    with pytest.raises(IndexError):
        compiled(feeds | {"ids": np.array([3, 0, 9, 8, 3])})


def test_a_scalar_unit_keeps_the_lookup_on_the_chip():
    feeds = {"ids": np.arange(5), "x": floats(5, 16)}
    assert not host_kernels(agrees(model_of(LOOKUP, w=(9, 16)), feeds, **on(chip(scalar=True))))


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("b = Tanh(a)", "tanh"),
        ("d = Cast<to=11>(a)  e = Mul(d, d)  b = Cast<to=1>(e)", "float64"),
        ("d = Cast<to=7>(a)  e = Mul(d, d)  b = Cast<to=1>(e)", "int64"),
    ],
)
def test_the_neighbours_of_what_the_chip_lacks_stay_on_it(middle, reason):
    text = f"g (float[4, 8] x) => (float[4, 8] y) {{ a = Exp(x)  {middle}  c = Neg(b)  y = Add(c, b) }}"
    report = agrees(model_of(text), **on(chip(lacks=["tanh"]))).report
    (part,) = report.host_parts
    assert reason in part.reason
    assert (part.bytes_from_chip, part.bytes_to_chip, len(report.calls)) == (128, 128, 3)


def test_a_chip_without_float16_computes_in_float32():
    text = "g (float16[4, 8] x) => (float16[4, 8] y) { a = MatMul(x, w)  b = Add(a, c)  y = Softmax(b) }"
    target = chip(dtypes=["float32"])
    model = model_of(text, w=floats(8, 8, dtype=np.float16), c=floats(8, dtype=np.float16))
    compiled = agrees(model, **on(replace(target, units=target.units[1:])))
    assert [bool(call.refusal) for call in compiled.report.calls] == [True, False, False, True]  # the casts


def test_a_product_needs_no_vector_unit_for_its_types():
    text = "g (int8[16, 32] x) => (int32[16, 16] y) { y = MatMulInteger(x, w) }"
    feeds = {"x": (floats(16, 32) * 40).astype(np.int8)}
    model = model_of(text, w=(floats(32, 16) * 40).astype(np.int8))
    assert agrees(model, feeds, exact=True, **on(chip(dtypes=["int32"]))).report.intrinsics == ("mmad_int8",)


def test_a_recurrent_layer_stays_on_the_chip():
    text = "g (float[3, 2, 8] x) => (float[3, 1, 2, 8] y) { y = LSTM<hidden_size=8>(x, w, r) }"
    assert not host_kernels(agrees(model_of(text, w=(1, 32, 8), r=(1, 32, 8)), **on(chip())))


def test_too_little_memory_is_an_error():
    target = chip()
    memories = [replace(each, capacity=32) if each.name == "UB" else each for each in target.memories]
    model = model_of("g (float[4, 8] x) => (float[4, 8] y) { y = Exp(x) }")
    with pytest.raises(tw.Error, match=r"(?s)UB.*32"):
        agrees(model, **on(replace(target, memories=memories)))


def test_a_shape_from_data_is_compiled_once_for_each_value():
    text = "g (float[5000] x) => (float[?] y) { c = Greater(x, zero)  p = Compress(x, c)  y = Exp(p) }"
    proto = model_of(text, zero=np.float32(0))
    model = tw.load_onnx(proto, **on(chip()))
    for places in [1, 7, 90], [4, 5, 6], [], [4999], [0, 1, 2]:
        feeds = {"x": -np.ones(5000, np.float32)}
        feeds["x"][places] = 1 + abs(floats(len(places)))
        assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)))
    assert len(model._model.variants) == 3


def test_a_loop_that_data_ends():
    text = """g (float[8] x) => (float[8] y, float[?, 8] rows) {
        y, rows = Loop(limit, yes, x) <body = b (int64 i, bool c, float[8] a) => (bool more, float[8] n, float[8] r) {
            n = Add(a, a)  r = Neg(n)  m = ReduceMax<keepdims=0>(n)  more = Less(m, ten) }>
    }"""
    proto = model_of(text, limit=np.int64(9), yes=np.True_, ten=np.float32(10))
    model = tw.load_onnx(proto, **on(chip()))
    for start in 3, 1, 4:
        feeds = {"x": np.linspace(0, start, 8, dtype=np.float32)}
        assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)))


def test_layers_pass_their_values_on_with_the_channels_last():
    text = """g (float[1, 128, 3, 3] x) => (float[1, 128, 1, 1] y) {
        a = Conv(x, u)  b = MaxPool<kernel_shape=[2, 2]>(a)  c = Conv(b, u)  d = Relu(c)  y = GlobalAveragePool(d) }"""
    model = model_of(text, u=(128, 128, 1, 1))
    feeds = feeds_for(model)
    target = replace(chip(), links=[replace(link, burst=512) for link in chip().links])
    over_graph, each_alone = (
        agrees(model, feeds, layouts=layouts, **on(target)).profile(feeds) for layouts in ("graph", "operator")
    )
    assert [2, 2, 128] in [row["shape"] for row in over_graph.to_dict()["kernels"]]
    assert over_graph.layout_conversions <= 1
    assert over_graph.cycles < each_alone.cycles


def test_the_share_of_the_peak_counts_all_kernels():
    text = "g (float16[32, 64] x) => (float16[32, 48] y) { a = Exp(x)  y = MatMul(a, w) }"
    model = model_of(text, w=floats(64, 48, dtype=np.float16))
    report = agrees(model, **on(chip())).profile(feeds_for(model))
    assert report.share_of_peak == pytest.approx(32 * 64 * 48 / 16**3 / 2 / report.cycles)


def test_a_profile_counts_the_kernels_that_ran_on_the_chip():
    feeds = branch_feeds(1, 1, place=3)
    compiled = agrees(nested_branches(), feeds, **on(chip()))
    report = compiled.profile(feeds)
    uncounted = [call for call, counts in zip(report.calls, report.counts, strict=True) if not counts]
    assert [bool(call.refusal) for call in uncounted] == [True, False]  # the lookup, and the other branch
    assert report.to_dict()["cycles"] == sum(counts.get("cycles", 0) for counts in report.counts) > 0
    assert f"{report.cycles:,}" in str(report)
    with pytest.raises(tw.Error, match="only a profile"):
        _ = compiled.report.cycles


ROWS = model_of("g (float[batch, length, 8] x) => (float[batch, length, 8] y) { y = Softmax(x) }")


@pytest.mark.parametrize("options", [{}, on(chip())], ids=["cpu", "chip"])
def test_declared_sizes(options):
    model = tw.load_onnx(ROWS, **options)
    compiled = model.compile({"x": floats(1, 3, 8)}, sizes={"batch": [1, 2], "length": [0, 3]})
    variants = set(model._model.variants)
    for shape in (1, 0, 8), (2, 3, 8), (1, 3, 8):
        feeds = {"x": floats(*shape)}
        assert_same(tuple(compiled(feeds)), tuple(expected(ROWS, feeds)))
    assert set(model._model.variants) == variants
    assert compiled.profile({"x": floats(2, 3, 8)}).to_dict()["kernels"][-1]["shape"] == [2, 3, 8]
    with pytest.raises(tw.Error, match=r"do not cover x of the shape \(3, 3, 8\)"):
        compiled({"x": floats(3, 3, 8)})


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [
        ({"width": [1]}, "no dimension 'width'. Their named ones are: batch, length"),
        ({"batch": 4}, "must be a list"),
        ({"batch": []}, "must be a list"),
        ({"batch": [-1]}, "must be a list"),
        ([1, 2], "must be a dict"),
        ({"batch": range(1, 9), "length": range(1, 9)}, "64 combinations"),
    ],
)
def test_bad_sizes(sizes, problem):
    with pytest.raises(tw.Error, match=problem):
        tw.load_onnx(ROWS).compile({"x": floats(1, 3, 8)}, sizes=sizes)


def test_a_dynamic_model_compiles_each_shape_as_it_comes():
    compiled = tw.load_onnx(ROWS, **on(chip())).compile({"x": floats(1, 3, 8)}, dynamic=True)
    feeds = {"x": floats(2, 5, 8)}
    assert_same(tuple(compiled(feeds)), tuple(expected(ROWS, feeds)))
