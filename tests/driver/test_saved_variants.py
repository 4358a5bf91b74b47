"""Models from the cache start without the compiler, and are never stale."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tilewright as tw
from tilewright.driver import saved_variants
from tilewright.driver.onnx_compiler import OnnxCompiler
from tilewright.records import database
from tilewright.runtime import cache

from networks import expected, model_of
from oracle import assert_same, floats

LOOKUP = "g (int64[n] ids) => (float[n, 96] y) { rows = Gather (table, ids)  y = MatMul (rows, w) }"
SCRIPT = """
import sys
import numpy as np
import tilewright as tw

model = tw.load_onnx(sys.argv[1])
np.save(sys.argv[2], np.concatenate([model.run(None, {"ids": np.arange(n)})[0] for n in (9, 31, 50)]))
assert not {"onnx", "islpy", "tilewright.auto", "tilewright.graph", "tilewright.codegen"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def proto():
    return model_of(LOOKUP, table=(100, 96), w=(96, 96))


@pytest.fixture(scope="module")
def filled(proto, tmp_path_factory):
    """A cache that has the model's variant for 9 rows, and the one for any number."""
    folder = tmp_path_factory.mktemp("filled")
    onnx.save(proto, folder / "m.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_HOME", str(folder / "home"))
        check(tw.load_onnx(folder / "m.onnx"), proto, 9, 12)
    return folder


@pytest.fixture
def file(filled, tmp_path):
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    return tmp_path / "m.onnx"


@pytest.fixture
def compiles(monkeypatch):
    calls, original = [], OnnxCompiler.compile
    monkeypatch.setattr(OnnxCompiler, "compile", lambda *args: calls.append(None) or original(*args))
    return calls


def check(model, proto, *counts):
    for count in counts:
        feeds = {"ids": np.arange(count)}
        assert_same(model.run(None, feeds)[0], expected(proto, feeds)[0])


def overwrite(path, old, new):
    """Changes a file, but neither its size nor its dates."""
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content.replace(old.tobytes(), new.tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_new_process_needs_neither_onnx_nor_the_compiler(proto, file):
    subprocess.run([sys.executable, "-c", SCRIPT, file, file.with_suffix(".npy")], check=True)
    ids = np.concatenate([np.arange(n) for n in (9, 31, 50)])
    assert_same(np.load(file.with_suffix(".npy")), expected(proto, {"ids": ids})[0])


def test_bytes_and_protos_find_their_variants(proto, file, compiles):
    for given in proto, proto.SerializeToString(), proto.SerializeToString():
        check(tw.load_onnx(given), proto, 9)
    assert len(compiles) == 1


@pytest.mark.parametrize("is_external", [False, True])
def test_a_changed_weight_is_seen(proto, file, compiles, is_external):
    if is_external:
        onnx.save(onnx.load(file), file, save_as_external_data=True, location="w.bin")
    check(before := tw.load_onnx(file), proto, 9)
    assert not compiles
    row = onnx.numpy_helper.to_array(proto.graph.initializer[1])[50]
    overwrite(file.with_name("w.bin") if is_external else file, row, -row)
    check(tw.load_onnx(file), onnx.load(file), 9)
    check(before, proto, 9, 40)
    assert len(compiles) == 1


def test_all_that_affects_a_variant_is_in_its_key(file, compiles, monkeypatch):
    def is_found(**options):
        return tw.load_onnx(file, **options)._model._saved().load(lambda _: True) is not None

    assert is_found()
    assert not any(is_found(**options) for options in ({"strict": True}, {"fastmath": True}, {"layouts": "operator"}))
    for change in (
        lambda patch: patch.setenv("TILEWRIGHT_THREADS", "77"),
        lambda patch: patch.setenv("TILEWRIGHT_ISA", "portable"),
        lambda patch: patch.setenv("CC", "cc -g"),
        lambda patch: patch.setattr(cache, "FINGERPRINT", "another version"),
        lambda patch: patch.setattr(saved_variants, "processor_name", lambda: "another processor"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert not is_found()
    database.add([record := database.Record("matmul", "", "", "", "measured", {}, {}, {}, "")], {})
    assert is_found()
    database.confirm({record.id: 1.5})
    assert not is_found()


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip, lambda path: os.truncate(path, 100), lambda path: path.chmod(0o666), os.unlink]
)
def test_damaged_weights_are_written_again(proto, file, compiles, damage):
    paths = sorted(cache.folder().glob("*.weights"))
    assert len(paths) == 3
    for path in paths:
        content = path.read_bytes()
        damage(path)
        model = tw.load_onnx(file)
        check(model, proto, 9)
        assert model.compile({"ids": np.arange(9)}).kernels
        assert path.read_bytes() == content
    compiles.clear()
    check(tw.load_onnx(file), proto, 9, 20)
    assert not compiles


def test_a_damaged_copy_of_a_file_that_has_changed_is_refused(proto, file):
    for path in cache.folder().glob("*.weights"):
        flip(path)
    model = tw.load_onnx(file)
    onnx.save(model_of(LOOKUP, table=(101, 96), w=(96, 96)), file)
    with pytest.raises(tw.Error, match="Load the model again"):
        check(model, proto, 9)


def test_a_loaded_model_outlives_its_file_and_the_cache(proto, file, tmp_path):
    model = tw.load_onnx(file)
    compiled = model.compile(feeds := {"ids": np.arange(9)})
    file.write_bytes(b"")
    for path in cache.folder().glob("*.weights"):
        path.unlink()
    check(model, proto, 9, 20)
    check(pickle.loads(pickle.dumps(model)), proto, 20)
    assert len(compiled.profile(feeds, 1).seconds) == len(compiled.kernels) > 0
    assert compiled.export(tmp_path / "exported")
    cache.clear()
    assert not list(cache.folder().iterdir())
    check(model, proto, 9, 30)


def test_a_model_that_is_too_large_leaves_the_cache_alone(file, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "2")
    before = cache.entry_sizes(cache.WEIGHTS_SUFFIX)
    large = model_of("g (int64[n] ids) => (float[n, 8] y) { y = Gather (table, ids) }", table=(40_000, 8))
    check(tw.load_onnx(large.SerializeToString()), large, 9)
    assert cache.entry_sizes(cache.WEIGHTS_SUFFIX) == before


def test_a_full_disk_loses_only_speed(proto, file, monkeypatch):
    for path in cache.folder().glob("*.weights"):
        path.unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1 << 30, 1 << 30, 0))
    check(tw.load_onnx(file), proto, 9, 20)
    assert not cache.entry_sizes(cache.WEIGHTS_SUFFIX)


def test_processes_that_see_one_shape_each_settle(compiles):
    proto = model_of("g (float[n] x) => (float[n] y) { y = Neg (x) }")
    for n in range(2, 9):
        assert_same(tw.load_onnx(proto).run(None, {"x": (x := floats(n))})[0], -x)
    assert len(compiles) == 4


def test_a_variant_that_measures_its_sizes_is_saved(compiles):
    proto = model_of("g (float[8] x) => (int64[1, n] y) { y = NonZero (x) }")
    for count in 3, 5, 0, 5:
        x = np.float32(np.arange(8) < count)
        assert tw.load_onnx(proto).run(None, {"x": x})[0].tolist() == [list(range(count))]
    assert len(compiles) <= 2


def test_changing_shapes_leak_nothing(file):
    model, feeds = tw.load_onnx(file), [{"ids": np.arange(n)} for n in range(2, 52)]

    def calls(count):
        for number in range(count):
            model.run(None, feeds[number % len(feeds)])
        return sys.getallocatedblocks()

    before = calls(500)
    assert calls(5000) - before < 500
