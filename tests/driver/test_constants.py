"""The networks of a model hold one copy of equal packs and constants, and compute each once."""

import numpy as np
import onnx

import tilewright as tw
from tilewright.ir.arguments import address
from tilewright.runtime.cuda.library import _sent
from tilewright.runtime.weights import WeightStore

from networks import expected, model_of
from oracle import assert_same, floats


def test_variants_share_what_is_equal_and_nothing_else(monkeypatch):
    text = """g (int64[n] ids) => (float[n, 96] y, float[n, 96] z) {
        doubled = Mul (w, two)  tripled = Mul (w, three)  turned = Transpose (table)
        rows = Gather (turned, ids)  y = MatMul (rows, doubled)  z = MatMul (rows, tripled) }"""
    proto = model_of(text, table=(96, 100), w=(96, 96), two=np.float32(2), three=np.float32(3))
    model, feeds = tw.load_onnx(proto), {"ids": np.arange(24)}
    whole = model.compile(feeds)
    assert_same(tuple(whole(feeds)), tuple(expected(proto, feeds)))
    monkeypatch.setattr("tilewright.driver.constants.laid_out", None)
    part = model.compile(feeds, ["z"])
    assert_same(part(feeds)[0], expected(proto, feeds)[1])

    def places(compiled):
        calls = compiled._network.calls
        arrays = (x for call in calls for x in (*call.constants.values(), getattr(call.kernel.library, "packed", None)))
        return {address(x) for x in arrays if x is not None}

    assert set() < places(part) < places(whole)


def test_weights_in_constant_nodes_and_subgraphs_are_stored_like_the_others():
    text = """g (float[4] x, bool c) => (float[4] y) {
        near = Constant <value = float[1] {0}> ()
        picked = If (c) <then_branch = a () => (float[4] p) { p = Gather (near, at) },
                         else_branch = b () => (float[4] q) { q = Gather (inner, at) }>
        y = Add (x, picked) }"""
    proto = model_of(text, at=[1, 50, 7000, 9999])
    proto.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(floats(10_000)))
    proto.graph.node[1].attribute[1].g.initializer.append(onnx.numpy_helper.from_array(floats(10_000), "inner"))
    before, model = proto.SerializeToString(), tw.load_onnx(proto)
    assert len(model._model.source.structure) < 1000
    for c in True, False:
        feeds = {"x": floats(4), "c": np.array(c)}
        assert_same(model.run(None, feeds)[0], expected(proto, feeds)[0])
    assert proto.SerializeToString() == before


def test_a_gpu_has_one_copy_of_a_shared_constant():
    model = tw.load_onnx(model_of("g (float[n] x) => (float[n] y) { y = Neg (x) }"), target="cuda", simulate=True)
    context, _ = model.compile({"x": floats(4)})._network.calls[0].kernel.library.device.load(None)
    store, weights = WeightStore(), floats(8)
    first, second = (_sent(context, store.computed(recipe, weights.copy)) for recipe in "ab")
    assert first is second is not _sent(context, weights)
