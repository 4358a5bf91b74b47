"""Only the branch that is taken runs."""

import numpy as np
import pytest

import tilewright as tw

from networks import branch_feeds, expected, model_of, nested_branches
from oracle import assert_same, floats


def choice(then, otherwise="b = Neg (x)", **weights):
    text = f"""g (float[5000] scores, float[2, 8] x) => (float[?, ?] y) {{
        score = ReduceMax <keepdims = 0> (scores)
        wanted = Greater (score, zero)
        y = If (wanted) <then_branch = t () => (float[?, ?] a) {{ {then} }},
                         else_branch = e () => (float[?, ?] b) {{ {otherwise} }}>
    }}"""
    return model_of(text, zero=np.float32(0), **weights)


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "simulate": True}, {"target": "davinci", "simulate": True}])
def test_branches_in_branches(options):
    compiled = tw.load_onnx(model := nested_branches(), **options).compile(branch_feeds(0, 0))
    for feeds in branch_feeds(1, 1, 3), branch_feeds(-1, 1), branch_feeds(1, -1):
        assert_same(compiled(feeds)[0], expected(model, feeds)[0])
    with pytest.raises(IndexError):
        compiled(branch_feeds(1, 1))


def test_the_other_branch_takes_no_time():
    report = tw.load_onnx(nested_branches()).compile(feeds := branch_feeds(-1, 1)).profile(feeds)
    seconds = {call.label: time for call, time in zip(report.calls, report.seconds, strict=True)}
    assert seconds["y"] > 0
    assert 2 <= report.seconds.count(0) < len(report.seconds) - 2


@pytest.mark.parametrize(
    "then, words, target",
    [
        ("a = Gather (x, far)", "out of range", "cuda"),
        ("rows = GatherElements (table, many)  p = ReduceSum (rows)  a = Add (x, p)", "out of range", "cpu"),
        ("a = MatMul (x, x)", "do not suit this product", "davinci"),
    ],
)
def test_a_branch_that_cannot_be_compiled_fails_only_if_it_is_taken(then, words, target):
    proto = choice(then, far=[9, 1], table=(2, 5000), many=np.full((2, 5000), 7))
    model = tw.load_onnx(proto, target=target, simulate=target != "cpu")
    x = floats(2, 8)
    assert_same(model.run(None, {"scores": -np.ones(5000, "f"), "x": x})[0], -x)
    with pytest.raises(tw.Error, match=words):
        model.run(None, {"scores": np.ones(5000, "f"), "x": x})


def test_branches_in_a_scan():
    text = """g (float[3] scores, int64[3, 2] places, float[2, 8] x) => (float[2, 8] y) {
        y = Scan <num_scan_inputs = 2, body = step (float[2, 8] v, float score, int64[2] at) => (float[2, 8] next) {
            wanted = Greater (score, zero)
            next = If (wanted) <then_branch = t () => (float[2, 8] a) { a = Gather (v, at) },
                                else_branch = e () => (float[2, 8] b) { b = Add (v, v) }>
        }> (x, scores, places)
    }"""
    feeds = {"scores": np.float32([-1, 1, -1]), "places": np.array([[9, 9], [1, 0], [9, 9]]), "x": floats(2, 8)}
    assert_same(tw.load_onnx(model_of(text, zero=np.float32(0))).run(None, feeds)[0], 4 * feeds["x"][::-1], exact=True)


def test_a_shape_from_a_branch_on_a_small_input():
    text = """g (float score, int64[2] places, float[6] x) => (float[?, ?] y) {
        wanted = Greater (score, zero)
        shape = If (wanted) <then_branch = t () => (int64[2] a) { a = Gather (sides, places) },
                             else_branch = e () => (int64[2] b) { b = Identity (sides) }>
        y = Reshape (x, shape)
    }"""
    model = tw.load_onnx(model_of(text, zero=np.float32(0), sides=[2, 3]))
    for score, places, shape in (-1, [9, 9], (2, 3)), (1, [1, 0], (3, 2)):
        feeds = {"score": np.float32(score), "places": np.array(places), "x": floats(6)}
        assert model.run(None, feeds)[0].shape == shape


def test_the_body_of_a_loop_without_iterations_does_not_fail():
    text = """g (float[n, 4] x, int64 count) => (float[?, 4] rows) {
        rows = Loop (count, "") <body = step (int64 n, bool goes) => (bool still, float[4] row) {
            still = Identity (goes)
            row = Gather (x, n)
        }>
    }"""
    assert tw.load_onnx(model_of(text)).run(None, {"x": floats(0, 4), "count": np.array(0)})[0].shape == (0, 4)


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "simulate": True}])
def test_one_variant_serves_branches_that_differ_in_shape(options):
    feeds = {"scores": np.ones(5000, "f"), "x": floats(2, 8)}
    compiled = tw.load_onnx(choice("a = Transpose (x)"), **options).compile(feeds)
    assert_same(compiled(feeds)[0], feeds["x"].T)
    assert_same(compiled(feeds | {"scores": -feeds["scores"]})[0], -feeds["x"])


def test_a_branch_that_cannot_be_compiled_for_some_sizes_runs_for_others():
    text = """g (float[5000] scores, float[n, 8] x) => (float[?, 8] y) {
        score = ReduceMax <keepdims = 0> (scores)
        wanted = Greater (score, zero)
        y = If (wanted) <then_branch = t () => (a) { a = Add (x, three) }, else_branch = e () => (b) { b = Neg (x) }>
    }"""
    model = tw.load_onnx(model_of(text, zero=np.float32(0), three=np.ones((3, 8), "f")))
    for n, score in (2, -1), (5, -1), (3, 1), (7, -1):
        x = floats(n, 8)
        assert_same(model.run(None, {"scores": np.full(5000, score, "f"), "x": x})[0], x + 1 if score > 0 else -x)
    with pytest.raises(tw.Error, match="broadcast"):
        model.run(None, {"scores": np.ones(5000, "f"), "x": floats(4, 8)})
