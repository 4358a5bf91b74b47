"""Sizes that depend on data, beside ONNX Runtime. After a few values, nothing more is compiled."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.graph import samples

from networks import expected, model_of
from oracle import assert_same, floats

NUMBERS = {"zero": [0], "one": [1], "two": [2], "rest": [-1], "first": 0, "step": 1, "level": np.float32(0)}


def graph(inputs, body, output="float[] y"):
    return model_of(f"g ({inputs}) => ({output}) {{ {body} }}", **NUMBERS)


def variants_after(proto, calls, **options):
    """Checks some calls, and returns the variants that they have compiled."""
    model = tw.load_onnx(proto, **options)
    compiled = {}
    for feeds in calls:
        assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)))
        compiled |= dict.fromkeys(model._model.variants)
    return list(compiled)


def measured_in(variant):
    return list(variant.network.graph.sizes.measured)


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, zero, k)",
        "e = Add(k, one)  a = Slice(x, one, e)  b = Slice(x, zero, k)  y = Add(a, b)",
        "n = Neg(k)  y = Slice(x, zero, n)",
        "s = Concat<axis=0>(k, one)  y = Expand(x, s)",
        "n = Squeeze(k)  r = Range(first, n, step)  y = Gather(x, r)",
    ],
    ids=["slice", "one more", "negative", "expand", "range"],
)
def test_an_input_is_compiled_in_until_it_changes(body):
    calls = [{"x": floats(9), "k": np.array([k])} for k in (3, 3, 5, 2, 8, 1)]
    fixed, opened = variants_after(graph("float[9] x, int64[1] k", body), calls)
    assert not measured_in(fixed)
    assert len(measured_in(opened)) == 1


def test_sizes_of_either_sign_and_without_an_end():
    ends = 3, 4, -2, 0, 1 << 62, -(1 << 63), 7, -5, 1 << 62
    variants_after(
        graph("float[9] x, int64[1] k", "y = Slice(x, zero, k)"), [{"x": floats(9), "k": np.array([k])} for k in ends]
    )


SELECTED = "t = Greater(x, level)  p = Compress(x, t)"


def with_positives(*counts, length=6):
    return [{"x": np.where(np.arange(length) < count, 1, np.float32(-1)) * abs(floats(length))} for count in counts]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("q = Compress(x, t)  y = Add(p, q)", 1),
        ("y = Slice(p, zero, two)", 2),
        ("s = Shape(p)  k = Min(s, two)  y, at = TopK(p, k)", 2),
        ("n = Neg(x)  u = Less(n, level)  q = Compress(n, u)  y = Sub(p, q)", 2),
    ],
    ids=["same mask", "capped", "top", "tied"],
)
def test_one_variant_serves_every_count(body, count):
    (variant,) = variants_after(graph("float[6] x", f"{SELECTED} {body}"), with_positives(0, 4, 1, 6, 2))
    assert len(measured_in(variant)) == count


@pytest.mark.parametrize("options", [{"target": "cuda"}, {"target": "tpu"}], ids=["cuda", "tpu"])
def test_on_a_device(options):
    proto = graph("float[6] x", "t = Relu(x)  s = Sign(t)  n = ReduceSum(s)  k = Cast<to=7>(n)  y = Slice(x, zero, k)")
    variants_after(proto, with_positives(3, 5, 2), simulate=True, **options)


def test_a_branch_with_a_shape_from_data_is_compiled_once():
    body = f"""m = ReduceMax<keepdims=0>(x)  c = Greater(m, level)
        y = If(c) <then_branch = some () => (float[] p) {{ {SELECTED} }},
                   else_branch = none () => (float[] z) {{ z = Neg(x) }}>"""
    assert len(variants_after(graph("float[5000] x", body), with_positives(3, 0, 9, 0, 1, length=5000))) == 1


def test_a_count_of_one_is_broadcast():
    body = f"{SELECTED}  y = Mul(p, x)"
    model = graph("float[6] x", body)
    assert len(variants_after(model, with_positives(1, 6, 1, 6))) == 2
    with pytest.raises(tw.Error, match=r"shapes \(3,\) and \(6,\) cannot be broadcast"):
        variants_after(model, with_positives(6, 3))


def test_a_hint_that_a_run_contradicts(monkeypatch):
    """Kernels may round otherwise than NumPy does."""
    monkeypatch.setattr(samples.Samples, "of", lambda *_: np.array(1))
    body = f"{SELECTED}  q = Unsqueeze(p, zero)  y = Squeeze(q)"
    assert len(variants_after(graph("float[6] x", body), with_positives(4))) == 2


def test_each_value_is_sampled_once(monkeypatch):
    evaluate = samples.Graph.evaluate
    sampled = []
    monkeypatch.setattr(samples.Graph, "evaluate", lambda *given: sampled.append(given[1]) or evaluate(*given))
    steps = (f"x{n + 1} = Sin(x{n})  t{n} = Greater(x{n + 1}, level)  p{n} = Compress(x{n}, t{n})" for n in range(4))
    proto = graph("float[2000] x0", f"{'  '.join(steps)}  y = Concat<axis=0>(p0, p1, p2, p3)")
    variants_after(proto, [{"x0": floats(2000)}])
    computed = [value for value in sampled if not value.is_constant]
    assert len(computed) == len(set(computed))


def test_a_stand_in_has_no_data():
    with pytest.raises(tw.Error, match="depends on the elements of the input x, so that must be an array"):
        tw.load_onnx(graph("float[6] x", f"{SELECTED} y = Neg(p)")).compile({"x": tw.Tensor((6,), "float32")})
