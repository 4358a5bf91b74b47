"""Operators whose results have as many elements as the data decide, and those of detectors, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw

from networks import agrees, expected, model_of
from oracle import assert_same, floats, integers


def follows(model, calls, **options):
    """Compares one loaded model with ONNX Runtime on several calls."""
    loaded = tw.load_onnx(model, **options)
    for feeds in calls:
        assert_same(tuple(loaded.run(None, feeds)), tuple(expected(model, feeds)))


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "simulate": True}], ids=["cpu", "cuda"])
def test_nonzero_and_compress(options):
    text = """g (float[a, b] x, bool[c] keep) => (int64[2, m] at, float[a, k] columns, float[l] flat) {
        at = NonZero (x)
        columns = Compress <axis = -1> (x, keep)
        flat = Compress (x, keep)
    }"""
    shapes = [(3, 5, 5), (4, 9, 6), (1, 7, 1), (2, 3, 3)]
    calls = [{"x": np.maximum(floats(a, b), 0), "keep": floats(c) > 0} for a, b, c in shapes]
    calls += [{"x": np.full((2, 3), fill, np.float32), "keep": np.full(3, bool(fill))} for fill in (0, np.nan)]
    follows(model_of(text), calls, **options)


@pytest.mark.parametrize("attributes", ["sorted = 1", "sorted = 0, axis = 1"])
def test_unique(attributes):
    text = f"""g (float[2, n] x) => (float[] y, int64[m] firsts, int64[k] inverse, int64[m] counts) {{
        y, firsts, inverse, counts = Unique <{attributes}> (x)
    }}"""
    calls = [{"x": integers(np.int8, 2, n, low=0, high=2).astype(np.float32)} for n in (7, 40, 1)]
    follows(model_of(text), calls)


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    text = f"""g (float[2, n, 4] boxes, float[2, 3, n] scores, int64[1] most, float[1] floor) => (int64[m, 3] y) {{
        y = NonMaxSuppression <center_point_box = {centered}> (boxes, scores, most, overlap, floor)
    }}"""
    calls = [
        {
            "boxes": abs(floats(2, n, 4)),
            "scores": floats(2, 3, n).round(1),
            "most": np.array([most]),
            "floor": np.float32([floor]),
        }
        for n, most, floor in [(50, 7, 0), (200, 1 << 62, -9), (1, 3, -9), (20, 0, 0), (20, 5, 9)]
    ]
    follows(model_of(text, overlap=np.float32([0.3])), calls)


@pytest.mark.parametrize(
    ("opset", "attributes"), [(10, "sampling_ratio = 2"), (16, "spatial_scale = 0.5"), (16, 'mode = "max"')]
)
def test_roi_align(opset, attributes):
    text = f"""g (float[2, 3, 9, 11] x, float[6, 4] boxes, int64[6] images) => (float[6, 3, 2, 3] y) {{
        y = RoiAlign <output_height = 2, output_width = 3, {attributes}> (x, boxes, images)
    }}"""
    corners = floats(6, 2) * 4 + 3
    boxes = np.hstack([corners, corners + abs(floats(6, 2)) * 6])
    agrees(model_of(text, opset), {"x": floats(2, 3, 9, 11), "boxes": boxes, "images": np.arange(6) % 2})


@pytest.mark.parametrize("largest", [0, 1])
def test_the_top_of_any_count(largest):
    text = f"""g (float[2, 300] x, int64[1] k) => (float[2, m] top, int64[2, m] at) {{
        top, at = TopK <largest = {largest}> (x, k)
    }}"""
    follows(model_of(text), [{"x": floats(2, 300).round(1), "k": np.array([k])} for k in (200, 300, 1, 0, 17)])
    loaded = tw.load_onnx(model_of(text))
    for count in 3, 8, 9, 37, 38:
        x = floats(2, 300).round()
        x[1, floats(300) > count / 20] = np.nan
        order = 299 - np.argsort(x[:, ::-1], stable=True)[:, ::-1] if largest else np.argsort(x, stable=True)
        assert_same(loaded.run(None, {"x": x, "k": np.array([count])})[1], order[:, :count])


def test_a_selection_whose_mask_simplifies_away():
    text = """g (float[a, b] x) => (float[] y) {
        wide = Tile(x, twice)  sums = ReduceSum<keepdims=0>(wide, first)  kept = Greater(sums, zero)
        places = NonZero(kept)  flat = Squeeze(places, first)  picked = Gather<axis=1>(wide, flat)
        y = CumSum(picked, one) }"""
    proto = model_of(text, twice=[1, 2], first=[0], zero=np.float32(0), one=1)
    feeds = {"x": np.ones((4, 1), np.float32)}
    assert_same(tuple(tw.load_onnx(proto).run(None, feeds)), tuple(expected(proto, feeds)))


def test_a_count_that_a_rounding_decides():
    text = """g (float[a, b] x) => (float[] y) {
        s = Softmax<axis=0>(x)  t = ReduceSum<keepdims=0>(s, first)  c = Greater(t, one)
        v = Compress<axis=1>(s, c)  r = Reshape(v, row)  y = Slice(r, second, end, second) }"""
    model = tw.load_onnx(model_of(text, first=[0], second=[1], end=[1 << 62], row=[1, -1], one=np.float32(1)))
    for seed in range(30):
        (y,) = model.run(None, {"x": np.random.default_rng(seed).standard_normal((3, 4), np.float32)})
        assert y.shape[1] in (0, 2, 5, 8, 11)


def test_a_size_that_is_measured_in_a_branch_holds_only_there():
    text = """g (float[n] x) => (float[] y, float[] z) {
        positive = Greater(x, zero)  ones = Cast<to=7>(positive)  count = ReduceSum(ones)
        total = ReduceSum<keepdims=0>(x)  is_taken = Greater(total, zero)
        y = If(is_taken) <then_branch = a () => (float[] p) { p = Slice(x, first, count) },
                          else_branch = b () => (float[] q) { is_kept = Not(positive)  q = Compress(x, is_kept) }>
        z = Slice(x, first, count) }"""
    proto = model_of(text, zero=np.float32(0), first=[0])
    model = tw.load_onnx(proto)
    for seed in range(20):
        feeds = {"x": np.random.default_rng(seed).standard_normal(seed + 5, np.float32)}
        assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)))
    assert len(model._model.variants) <= 2
