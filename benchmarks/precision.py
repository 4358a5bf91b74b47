"""The published networks in int8, 4 bits and 16-bit floats. ONNX Runtime's tools convert the files."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks import models

_MAX_ERROR = 1.5
"""Our distance from the float32 model's result may be so many times that of the furthest peer."""


def int8(source, target, feeds, **options):
    tools = import_module("onnxruntime.quantization")
    samples = iter([feeds])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    tools.quantize_static(source, target, reader, per_channel=True, activation_type=tools.QuantType.QUInt8, **options)


def int8_products(source, target, feeds):
    int8(source, target, feeds, op_types_to_quantize=["MatMul"], extra_options={"MatMulConstBOnly": True})


def dynamic_int8(source, target, _):
    import_module("onnxruntime.quantization").quantize_dynamic(source, target)


def four_bits(source, target, _):
    kind = import_module("onnxruntime.quantization.matmul_nbits_quantizer").MatMulNBitsQuantizer
    quantizer = kind(str(source), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def float16(source, target, _):
    model = import_module("onnxruntime.transformers.onnx_model").OnnxModel(import_module("onnx").load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(target))


def _convert(convert, source, path, feeds):
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        convert(source, draft := Path(scratch, path.name), feeds)
        draft.replace(path)


def converted(convert, source, feeds):
    if not (path := source.with_stem(f"{source.stem}-{convert.__name__}")).exists():
        models.elsewhere(_convert, convert, source, path, feeds)
    return path


def check_errors(ours, theirs, exact):
    """Each runtime rounds in its own way, so their results are compared with the float32 model's."""
    error, *others = (np.linalg.norm(result.ravel() - exact.ravel()) for result in (ours, *theirs))
    assert error <= _MAX_ERROR * max(others) + 1e-3 * np.linalg.norm(exact), (error, others)


def running(load, path, feeds, **options):
    run = load(path, **options)
    return lambda: run(feeds)[0]


@dataclass(frozen=True)
class Reduced:
    """It stands for a `Case` in a race. Without `convert`, the float32 file runs in bfloat16."""

    name: str
    convert: Callable | None = None
    target: float = 1
    restore = False
    compared = staticmethod(np.asarray)

    def _original(self):
        feeds = models.NETWORKS[self.name][1](np.random.default_rng(0))
        return models.onnx_file(self.name, feeds), feeds

    def arguments(self, _):
        path, feeds = self._original()
        return converted(self.convert, path, feeds) if self.convert else path, feeds

    def check(self, ours, theirs):
        check_errors(ours, theirs, running(models.onnxruntime, *self._original())())

    @property
    def ours(self):
        return partial(running, models.tilewright, **({} if self.convert else {"precision": "bfloat16"}))

    @property
    def peers(self):
        if not self.convert:
            return {"openvino": partial(running, models.openvino, precision="bf16")}
        return {"onnxruntime": partial(running, models.onnxruntime), "openvino": partial(running, models.openvino)}


SUITES = {
    "precision": {
        "resnet-50-int8": Reduced("resnet-50", int8),
        "mobilenet-v2-int8": Reduced("mobilenet-v2", int8),
        "minilm-int8": Reduced("minilm", int8_products),
        "bert-base-dynamic-int8": Reduced("bert-base", dynamic_int8),
        "minilm-4-bits": Reduced("minilm", four_bits),
        "minilm-float16": Reduced("minilm", float16),
        "resnet-50-bfloat16": Reduced("resnet-50"),
        "bert-base-bfloat16": Reduced("bert-base"),
    }
}
