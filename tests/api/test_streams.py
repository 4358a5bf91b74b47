"""Streams, beside ONNX Runtime with the state fed back by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw

from networks import expected, model_of
from oracle import assert_same, floats

ATTENTION = """g (float[b, n, 8] x, float[b, seen, 8] past, int64[1] pick) => (float[] y, float[] present) {
    k = MatMul(x, w)
    present = Concat<axis=1>(past, k)
    t = Transpose<perm=[0,2,1]>(present)
    s = MatMul(x, t)
    p = Softmax(s)
    o = MatMul(p, present)
    y = Gather<axis=1>(o, pick) }"""


@pytest.fixture(scope="module")
def attention():
    proto = model_of(ATTENTION, w=(8, 8))
    return proto, tw.load_onnx(proto)


def step(n, pick=-1):
    return {"x": floats(2, n, 8), "pick": np.int64([pick])}


def follow(proto, stream, carry, state, steps, names=("y",)):
    for feeds in steps:
        results = dict(zip((own.name for own in proto.graph.output), expected(proto, feeds | state), strict=True))
        assert_same(tuple(stream.run(list(names), feeds)), tuple(results[name] for name in names))
        state = {name: results[output] for output, name in carry.items()}
    assert_same(tuple(map(stream.state.get, state)), tuple(state.values()))
    return state


def start(model, seen=0):
    state = {"past": floats(2, seen, 8)}
    return model.stream({"present": "past"}, state), {"present": "past"}, state


def test_a_cache_grows_in_place_past_its_capacity(attention):
    proto, model = attention
    stream, carry, state = start(model)
    state = follow(proto, stream, carry, state, map(step, [5, 2, 1]))
    buffer, variants = stream._buffers["past"], model._model.variants
    state = follow(proto, stream, carry, state, map(step, [1, 3, 1]))
    assert stream._buffers["past"] is buffer
    follow(proto, stream, carry, state, map(step, [50, 1, 1, 200, 1]))
    assert model._model.variants == variants


def test_a_failed_run_leaves_the_state(attention):
    proto, model = attention
    stream, carry, state = start(model, 3)
    state = follow(proto, stream, carry, state, [step(2)])
    for n in 2, 100:
        with pytest.raises(IndexError):
            stream.run(["y"], step(n, pick=999))
    follow(proto, stream, carry, state, [step(2)])


def test_streams_are_independent_of_each_other_and_of_their_arrays(attention):
    proto, model = attention
    stream, carry, state = start(model, 3)
    kept = {"past": state["past"].copy()}
    state["past"][...] = np.nan
    state = follow(proto, stream, carry, kept, [step(2)])
    forks = [model.stream(carry, stream.state) for _ in range(3)]
    steps = [[step(n) for n in (1, 2, 3)] for _ in forks]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda fork, own: follow(proto, fork, carry, state, own), forks, steps))
    stream.run(None, feeds := step(1))[1][...] = np.nan
    assert_same(stream.state["past"], expected(proto, feeds | state)[1])


@pytest.mark.parametrize(
    "body",
    [
        "next = Concat<axis=0>(x, past)",
        "all = Concat<axis=0>(past, x)  next = Slice(all, last, end)",
        "m = ReduceSum(x)  next = Add(past, m)",
        "next = Identity(past)",
        "next = Concat<axis=0>(past, x, past)",
        "d = Neg(past)  next = Concat<axis=0>(d, x)",
    ],
    ids=["prepended", "window", "recurrent", "kept", "three parts", "changed"],
)
def test_other_kinds_of_state(body):
    text = f"g (float[n] x, float[p] past) => (float[] y, float[] next) {{ {body}  y = ReduceSumSquare(next) }}"
    proto = model_of(text, last=[-6], end=[99])
    state = {"past": floats(2)}
    stream = tw.load_onnx(proto).stream(carry := {"next": "past"}, state)
    follow(proto, stream, carry, state, [{"x": floats(n)} for n in (3, 2, 0, 4, 1)])


@pytest.mark.parametrize("padding", [0, 2])
def test_grouped_query_attention_appends_unless_rows_are_padded(padding):
    text = """g (float[b, n, 32] q, float[b, n, 16] k, float[b, 1, p, 16] keys, float[b, 1, p, 16] values,
                 int32[b] last, int32 total) => (float[] y, float[] new_keys, float[] new_values) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, k, keys, values, last, total) }"""
    proto = model_of(text, imports=', "com.microsoft" : 1')
    carry, state = (
        {"new_keys": "keys", "new_values": "values"},
        {"keys": floats(2, 1, 3, 16), "values": floats(2, 1, 3, 16)},
    )
    model = tw.load_onnx(proto)
    stream = model.stream(carry, state)
    steps = (
        {
            "q": floats(2, 1, 32),
            "k": floats(2, 1, 16),
            "last": np.int32([n, n - padding]),
            "total": np.array(n + 1, np.int32),
        }
        for n in range(3, 12)
    )
    follow(proto, stream, carry, state, steps)
    assert len(model._model.variants) <= 2
    assert bool(stream._buffers) == (not padding)


def test_on_a_gpu():
    proto = model_of(ATTENTION, w=(8, 8))
    follow(proto, *start(tw.load_onnx(proto, target="cuda", simulate=True), 2), map(step, [3, 2]))


@pytest.mark.parametrize(
    ("carry", "initial", "message"),
    [
        ({"presence": "past"}, {}, "no output 'presence'"),
        ({"present": "pest"}, {}, "'pest', which is no input"),
        ({"present": "past"}, {}, "initial lacks the input 'past'"),
        ({"present": "past", "y": "past"}, {"past": floats(2, 0, 8)}, "from several outputs"),
        ({"present": "past"}, {"past": floats(2, 0)}, "its rank is 2"),
        ({}, {"past": floats(2, 0, 8)}, "no output is carried"),
        ([("present", "past")], {}, "must be a dict"),
    ],
)
def test_bad_arguments(attention, carry, initial, message):
    with pytest.raises(tw.Error, match=message):
        attention[1].stream(carry, initial)


def test_a_carried_input_cannot_be_fed(attention):
    stream, _, state = start(attention[1])
    with pytest.raises(tw.Error, match="carried by the stream"):
        stream.run(None, step(1) | state)
