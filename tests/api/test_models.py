"""Loading and running models, and what happens to bad ones."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli.main import app
from tilewright.runtime.compiler import Compiler

from networks import expected, model_of
from oracle import assert_same, floats

DENSE = """g (float[batch, 48] x) => (float[batch, 48] y, float[batch, 48] z) {
    [first] a = MatMul (x, w)
    y = Relu (a)
    [second] b = MatMul (y, w)
    z = Softmax (b)
}"""


@pytest.fixture
def dense():
    return model_of(DENSE, w=(48, 48))


def test_each_shape_is_compiled_once(dense):
    before, model = dense.SerializeToString(), tw.load_onnx(dense)
    for batch in 5, 0, 1, 5:
        feeds = {"x": floats(48, batch).T}
        assert_same(tuple(model.run(None, feeds)), tuple(expected(dense, feeds)))
    assert model.compile({"x": tw.Tensor((5, 48))}) is model.compile(feeds)
    assert len(model.compile(feeds, ["y"]).kernels) == 1
    assert dense.SerializeToString() == before
    assert [(each.name, each.shape) for each in model.inputs] == [("x", ("batch", 48))]


def test_small_kernels_share_a_run_of_the_compiler_but_are_cached_apart(monkeypatch):
    sources, build = [], Compiler.build
    monkeypatch.setattr(Compiler, "build", lambda *args: sources.append(args[1]) or build(*args))
    proto = model_of("g (float[5] x, float[3] w) => (float[5] y, float[3] z) { y = Exp (x) z = Tanh (w) }")
    model, feeds = tw.load_onnx(proto), {"x": floats(5), "w": floats(3)}
    y, z = expected(proto, feeds)
    assert_same(tuple(model.run(None, feeds)), (y, z))
    assert len(model.compile(feeds).kernels) == 2
    copy = pickle.loads(pickle.dumps(model))
    assert_same((*copy.run(["z"], feeds), *copy.run(["y"], feeds)), (z, y))
    assert len(sources) == 1


def test_a_shape_that_is_an_input():
    model = tw.load_onnx(model_of("g (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape (x, shape) }"))
    x, shape = floats(6), np.array([2, 3])
    compiled = model.compile({"x": x, "shape": shape})
    shape[:] = 3, 2
    assert_same(model.run(None, {"x": x, "shape": shape})[0], x.reshape(3, 2))
    with pytest.raises(tw.Error, match="compiled for other inputs"):
        compiled({"x": x, "shape": shape})
    with pytest.raises(tw.Error, match="depends on the elements of the input shape"):
        model.compile({"x": x, "shape": tw.Tensor(2, np.int64)})


def test_outputs_are_the_callers_own():
    text = "g (float[2] x, float[2] w) => (float[2] a, float[2] b, float[2] c, float[2] d) {%s}"
    model = tw.load_onnx(
        model_of(text % "a = Identity (x)\nb = Identity (w)\nc = Neg (x)\nd = Neg (x)", w=np.float32([1, 2]))
    )
    x = floats(2)
    for _ in range(2):
        outputs = model.run(None, {"x": x})
        for output, wanted in zip(outputs, (x, np.float32([1, 2]), -x, -x), strict=True):
            assert_same(output, wanted)
            output[:] = 99
    assert_same(model.run(["b"], {"x": x, "w": x})[0], x)


def test_several_threads_run_one_model(dense):
    model, inputs = tw.load_onnx(dense), [{"x": floats(64, 48)} for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda feeds: model.run(["z"], feeds)[0], inputs * 40))
    for result, wanted in zip(results, [expected(dense, feeds)[1] for feeds in inputs] * 40, strict=True):
        assert_same(result, wanted)


def test_the_report(dense):
    compiled = tw.load_onnx(dense).compile(feeds := {"x": floats(64, 48)})
    facts = json.loads(json.dumps(compiled.profile(feeds).to_dict()))
    assert facts["layout_conversions"] == 0
    assert facts["intrinsics"]
    assert "mark: second" in facts["schedule_tree"]
    assert all(row["seconds"] > 0 for row in facts["kernels"])


def test_tuning(dense):
    model, feeds = tw.load_onnx(dense), {"x": floats(64, 48)}
    assert tw.tune(model, feeds, trials=6, progress=False).report.trials >= 6
    assert_same(tuple(model.run(None, feeds)), tuple(expected(dense, feeds)))
    assert tw.load_onnx(dense).compile(feeds).report.trials >= 6


@pytest.mark.parametrize(
    "names, feeds, words",
    [
        (None, {"X": floats(2, 48)}, "no input 'X'. Its inputs are: x"),
        (None, {}, "missing the input 'x'"),
        (None, {"x": floats(2, 47)}, r"'x' of g must have the shape \(batch, 48\), but it has \(2, 47\)"),
        (None, {"x": floats(48)}, "must have the shape"),
        (None, {"x": np.zeros((2, 48))}, "must be of type float32, but it is float64"),
        (None, {"x": [[0.0] * 48]}, "must be a plain NumPy array"),
        (None, {"x": tw.Tensor((2, 48))}, "only .compile"),
        (None, [floats(2, 48)], "must be a dict"),
        (["a"], {"x": floats(2, 48)}, "no output 'a'. Its outputs are: y, z"),
        ("y", {"x": floats(2, 48)}, "a list of names"),
    ],
)
def test_bad_feeds(dense, names, feeds, words):
    with pytest.raises(tw.Error, match=words):
        tw.load_onnx(dense).run(names, feeds)


def test_weights_are_read_from_any_position_in_a_file(tmp_path):
    text = "g (double[3, 8] x) => (double[3, 8] y) { a = MatMul (x, w)  y = Add (a, b) }"
    model = model_of(text, w=floats(8, 8, dtype=np.float64))
    model.graph.initializer.append(onnx.helper.make_tensor("b", onnx.TensorProto.DOUBLE, [8], range(8)))
    feeds = {"x": floats(3, 8, dtype=np.float64)}
    for length in range(8):
        model.producer_name = "x" * length
        onnx.save(model, file := tmp_path / "shifted.onnx")
        loaded = tw.load_onnx(file)
        file.write_bytes(b"")
        assert_same(loaded.run(None, feeds)[0], expected(model, feeds)[0])


def test_a_file_that_is_cut_anywhere(dense, tmp_path):
    content, file = dense.SerializeToString(), tmp_path / "cut.onnx"
    for length in *range(0, 200, 7), len(content) // 2, *range(len(content) - 12, len(content)):
        file.write_bytes(content[:length])
        with pytest.raises(tw.Error, match=r"cut.onnx.*(truncated|cut short)"):
            tw.load_onnx(file)
    with pytest.raises(tw.Error, match="No such file"):
        tw.load_onnx(tmp_path / "none.onnx")


@pytest.mark.parametrize(
    "nodes, words",
    [
        ("[bad] y = MatMul (x, x)", r"node bad, MatMul\(float32\[2, 3\], float32\[2, 3\]\): the shapes .* do not suit"),
        ("y = Add (x, nothing)", "needs nothing, which no earlier node"),
        ("y = Add (x, one)", "one type, but they are float32 and int64"),
        ("y = Reshape (x, ints)", r"cannot take the shape \(5, 5\)"),
        ("y = Relu (x, x)", "node y is inconsistent"),
        ("y = Softmax <axes = 1> (x)", "node y is inconsistent.*axes"),
        ("y = Softmax <axis = 2> (x)", "no axis 2 among 2"),
        ("y = Shape (x)", "declared as float32, but it is int64"),
        ("z = Neg (x)", "no node gives the output y"),
        ("y = Neg (z)\nz = Neg (y)", "needs y"),
        ("a = Multinomial (x)\nb = Multinomial (x)\n[mine] y = Det (x)", "Det: mine\n  Multinomial: a, b"),
    ],
)
def test_an_inconsistent_or_unsupported_model(nodes, words):
    with pytest.raises(tw.Error, match=words):
        tw.load_onnx(model_of(f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", ints=[5, 5], one=1)).run(
            None, {"x": floats(2, 3)}
        )


def test_a_weight_with_too_few_bytes(dense):
    dense.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(tw.Error, match=r"tensor w of shape \(48, 48\)"):
        tw.load_onnx(dense)


@pytest.mark.parametrize("location", ["w.bin", "../w.bin", "absolute", "link.bin", "none.bin"])
def test_external_data_stay_in_the_models_folder(dense, tmp_path, location):
    wanted, folder = expected(dense, feeds := {"x": floats(2, 48)}), tmp_path / "model"
    folder.mkdir()
    onnx.save(dense, folder / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").write_bytes((folder / "w.bin").read_bytes())
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    dense.graph.initializer[0].external_data[0].value = location.replace("absolute", str(tmp_path / "w.bin"))
    (folder / "m.onnx").write_bytes(dense.SerializeToString())
    with pytest.raises(tw.Error, match="given by its path"):
        tw.load_onnx(dense)
    if location == "w.bin":
        assert_same(tuple(tw.load_onnx(folder / "m.onnx").run(None, feeds)), tuple(wanted))
    else:
        with pytest.raises(tw.Error, match="tensor w"):
            tw.load_onnx(folder / "m.onnx")


@pytest.mark.parametrize("links", [["m.onnx", "data/w.bin"], ["data/w.bin"]])
def test_external_data_in_the_cache_of_a_model_hub(dense, tmp_path, links):
    wanted, folder = expected(dense, feeds := {"x": floats(2, 48)}), tmp_path / "snapshots/main/onnx"
    (folder / "data").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    onnx.save(dense, folder / "m.onnx", save_as_external_data=True, location="data/w.bin")
    for number, name in enumerate(links):
        blob = (folder / name).rename(tmp_path / "blobs" / str(number))
        (folder / name).symlink_to(os.path.relpath(blob, (folder / name).parent))
    assert_same(tuple(tw.load_onnx(folder / "m.onnx").run(None, feeds)), tuple(wanted))
    blob.write_bytes(b"1234")
    with pytest.raises(tw.Error, match="too short"):
        tw.load_onnx(folder / "m.onnx")


def test_names_stay_text(dense):
    for node in dense.graph.node:
        node.name = '*/ #error "<b>%s\n'
    report = tw.load_onnx(dense).compile({"x": floats(2, 48)}).report
    assert "<b>" in str(report)
    assert "&lt;b&gt;%s" in report._repr_html_() and "<b>%s" not in report._repr_html_()


def test_the_commands(dense, tmp_path):
    onnx.save(dense, file := tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x := floats(64, 48))

    def command(*words):
        return CliRunner().invoke(app, list(map(str, words)))

    result = command("run", file, "-i", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "out.npz")
    assert "z: float32[64, 48]" in result.output
    assert_same(np.load(tmp_path / "out.npz")["z"], expected(dense, {"x": x})[1])
    assert "layout conversions  0" in command("explain", file, "-i", "batch=64").output
    assert "register tiles" in command("explain", file, "-i", "x=64x48", "--kernel", "first").output
    assert "only one can be given" in command("run", file, "--strict", "--fastmath").output
    result = command("run", file)
    assert result.exit_code == 1
    assert "the shape of x is batchx48" in result.output
