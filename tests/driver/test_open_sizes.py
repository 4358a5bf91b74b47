"""Models whose inputs change their shapes, beside ONNX Runtime. After a few shapes, nothing more is compiled."""

import numpy as np
import pytest

import tilewright as tw

from networks import check_open_network, expected, model_of
from oracle import assert_same, floats


def variants_of(model):
    return model._model.variants


def check_settles(proto, feeds_at, sizes=(3, 5, 4, 9, 16, 7, 33), settled=2, **options):
    model = tw.load_onnx(proto, **options)
    for number, n in enumerate(sizes):
        before = variants_of(model)
        feeds = feeds_at(n)
        assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)))
        assert number < settled or variants_of(model) == before, n
    return model


def rows(n):
    return {"x": floats(n % 3 + 1, n, 8)}


PREAMBLE = "s = Shape(x)  b = Slice(s, zero, one)  n = Slice(s, one, two)  count = Squeeze(n)"
NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "rest": [-1], "first": 0, "step": 1}
BODIES = {
    "heads": "h = Concat<axis=0>(b, n, two, rest)  r = Reshape(x, h)  y = Transpose<perm=[0,2,1,3]>(r)",
    "flat": "m = Mul(b, n)  f = Concat<axis=0>(m, rest)  r = Reshape(x, f)  p = MatMul(r, w)  y = Reshape(p, s)",
    "inferred": "f = Concat<axis=0>(rest, n, four)  y = Reshape(x, f)",
    "positions": "t = Slice(table, zero, n)  y = Add(x, t)",
    "range": "r = Range(first, count, step)  t = Gather(table, r)  y = Add(x, t)",
    "causal": """r = Range(first, count, step)  c = Unsqueeze(r, one)  m = Less(r, c)  f = Cast<to=1>(m)
                 y = MatMul(f, x)""",
    "expand": """t = Concat<axis=0>(rest, n, rest)  e = Equal(t, rest)  u = Where(e, one, t)
                 k = Slice(x, zero, one, one)
                 y = Expand(k, u)""",
    "halves": "h = Div(n, two)  y = Slice(x, h, n, one)",
    "int32": "i = Cast<to=6>(s)  j = Add(i, i)  k = Cast<to=7>(j)  y = ConstantOfShape(k)",
    "floats": """f = Cast<to=1>(n)  g = Div(f, three)  c = Ceil(g)  i = Cast<to=7>(c)  k = Slice(x, zero, i, one)
                 y = Mul(k, f)""",
    "pad": """r = Mod(n, four)  m = Sub(four, r)  p = Concat<axis=0>(zero, zero, zero, zero, m, zero)
              y = Pad<mode="edge">(x, p)""",
    "product": "m = ReduceProd(s)  y = Reshape(x, m)",
    "last": "y = Gather<axis=1>(x, rest)",
    "tile": "t = Concat<axis=0>(one, b, one)  y = Tile(x, t)",
    "branch": """c = Greater(count, step)  y = If(c) <then_branch = a () => (float[] p) { p = Relu(x) },
                 else_branch = o () => (float[] q) { q = Concat<axis=1>(x, x) }>""",
    "nearest": "y = Resize(x, , doubled)",
    "linear": 'y = Resize<mode="linear">(x, , doubled)',
    "sizes": 'm = Add(n, four)  t = Concat<axis=0>(b, m, four)  y = Resize<mode="linear">(x, , , t)',
    "spectrum": "f = Concat<axis=0>(b, rest, one)  r = Reshape(x, f)  y = STFT(r, step, , eight)",
    "feed_forward": "h = MatMul(x, w)  r = Relu(h)  o = MatMul(r, w)  a = Add(o, x)  y = LayerNormalization(a, gain)",
}


def model_with(body):
    weights = {"w": (8, 8), "table": (40, 8), "gain": (8,), "three": np.float32(3), "eight": 8}
    text = f"g (float[b, n, 8] x) => (float[] y) {{ {PREAMBLE} {body} }}"
    return model_of(text, doubled=np.float32([1, 2, 1]), **NUMBERS, **weights)


@pytest.mark.parametrize("name", BODIES)
def test_shape_arithmetic_stays_symbolic(name):
    check_settles(model_with(BODIES[name]), rows)


@pytest.mark.parametrize("name", ["heads", "causal", "halves", "branch", "feed_forward"])
def test_empty_and_single_axes(name):
    proto = model_with(BODIES[name].replace("two, rest", "two, four"))
    model = check_settles(proto, rows, sizes=(3, 5))
    for shape in (0, 4, 8), (1, 1, 8), (2, 1, 8):
        feeds = {"x": floats(*shape)}
        assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)))


def test_a_zero_in_a_computed_shape_copies_the_extent():
    text = (
        "g (float[n, m] x, float[k] z) => (float[] y) { k = Shape(z)  t = Concat<axis=0>(k, rest)  y = Reshape(x, t) }"
    )
    model = tw.load_onnx(model_of(text, rest=[-1]))
    for n, k in (4, 2), (6, 3), (6, 0):
        assert model.run(None, {"x": floats(n, 2), "z": floats(k)})[0].shape[0] == (k or n)


def test_sizes_that_were_equal_by_chance_or_broadcast():
    proto = model_of("g (float[n] a, float[m] b) => (float[] y) { y = Add(a, b) }")
    model = tw.load_onnx(proto)
    for n, m in (2, 2), (3, 3), (4, 1), (1, 5), (6, 6), (7, 1):
        feeds = {"a": floats(n), "b": floats(m)}
        assert_same(model.run(None, feeds)[0], feeds["a"] + feeds["b"])
    with pytest.raises(tw.Error, match=r"\(4,\) and \(5,\)"):
        model.run(None, {"a": floats(4), "b": floats(5)})


def test_a_length_beyond_a_table_is_an_error_and_harms_nothing():
    model = check_settles(model_with(BODIES["positions"]), rows)
    with pytest.raises(tw.Error, match="41"):
        model.run(None, rows(41))
    assert len(variants_of(model)) == 1


def test_compile_specializes_or_opens_on_request():
    model = check_settles(model_with(BODIES["feed_forward"]), rows, sizes=(3, 5))
    fixed, opened = model.compile(rows(4)), model.compile(rows(4), dynamic=True)
    assert not any(kernel.program.sizes for kernel in fixed.kernels)
    assert [len(kernel.program.sizes) for kernel in opened.kernels] == [1] * len(opened.kernels)
    assert_same(opened(feeds := rows(11))[0], model.run(None, feeds)[0])
    with pytest.raises(tw.Error, match="other inputs"):
        fixed(feeds)


def test_one_row_has_kernels_of_its_own():
    proto = model_of("g (float[n, 512] x) => (float[] y) { y = MatMul(x, w) }", w=(512, 512))
    model = check_settles(proto, lambda n: {"x": floats(n, 512)}, sizes=(3, 5, 1, 9, 1), settled=3)
    assert [variant.is_fixed for variant in variants_of(model)] == [True, False]


@pytest.mark.parametrize("seed", [1, 5, 9, 13, 19, 23, 26, 33])
def test_random_networks(seed):
    check_open_network(seed)


def test_layers_see_their_own_height_and_width():
    text = """g (float[b, 4, h, w] x) => (float[] y) {
        half = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, wide)
        quarter = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(half, wide)
        y = Conv<pads=[1, 1, 1, 1]>(quarter, wide) }"""
    proto = model_of(text, wide=(4, 4, 3, 3))
    model = check_settles(proto, lambda n: {"x": floats(n % 2 + 1, 4, n, 40 - n)})
    last = model.compile({"x": floats(2, 4, 9, 9)}, dynamic=True).kernels[-1].program
    assert all(not extent.compounds for buffer in last.arguments for extent in buffer.shape)


def test_a_reflection_between_convolutions():
    text = """g (float[b, 24, h, w] x) => (float[] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, wide)  p = Pad<mode="reflect">(a, widths)  y = Conv(p, wide) }"""
    proto = model_of(text, wide=(24, 24, 3, 3), widths=[0, 0, 1, 2, 0, 0, 2, 1])
    check_settles(proto, lambda n: {"x": floats(1, 24, n, 5)}, sizes=(3, 5, 8), strict=True)
