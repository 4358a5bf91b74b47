"""Exports an int8 network as firmware for Heron, runs it on a model of the chip, and checks it with ONNX Runtime."""

import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from description import heron
from onnxruntime.quantization import quantize_static

import tilewright as tw

HERE = Path(__file__).parent
NETWORK = """
<ir_version: 9, opset_import: ["" : 19]>
classify (float[1, 3, 16, 16] image) => (float[1, 10] scores) {
    c1 = Conv <pads = [1, 1, 1, 1]> (image, w1, b1)
    r1 = Relu (c1)
    c2 = Conv <pads = [1, 1, 1, 1]> (r1, w2, b2)
    sum = Add (c2, r1)
    r2 = Relu (sum)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r2)
    c3 = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (pooled, w3, b3)
    r3 = Relu (c3)
    flat = Flatten (r3)
    scores = Gemm <transB = 1> (flat, w4, b4)
}
"""
WEIGHTS = (24, 3, 3, 3), (24, 24, 3, 3), (40, 24, 3, 3), (10, 640)


def save_quantized(path, images, generator):
    """Gives the network random weights, and has ONNX Runtime quantize it for some images."""
    model = onnx.parser.parse_model(NETWORK)
    for n, shape in enumerate(WEIGHTS, 1):
        for name, own in (f"w{n}", shape), (f"b{n}", shape[:1]):
            values = generator.normal(0, np.prod(shape[1:]) ** -0.5, own).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    feeds = ({"image": image} for image in images)
    quantize_static(model, path, SimpleNamespace(get_next=lambda: next(feeds, None)), per_channel=True)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    images = generator.normal(size=(8, 1, 3, 16, 16)).astype(np.float32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_quantized(folder / "classify.onnx", images, generator)

        compiled = tw.load_onnx(folder / "classify.onnx", target=heron, simulate=True).compile({"image": images[0]})
        sources = [path for path in compiled.export(folder) if path.suffix == ".c"]
        sources += HERE / "main.c", HERE / "heron_model.c"
        subprocess.run(["cc", "-O2", "-I", HERE, "-I", folder, *sources, "-lm", "-o", folder / "firmware"], check=True)
        output = subprocess.run([folder / "firmware"], input=images.tobytes(), stdout=subprocess.PIPE, check=True)
        scores = np.frombuffer(output.stdout, np.float32).reshape(8, 10)

        session = onnxruntime.InferenceSession(folder / "classify.onnx")
        expected = np.concatenate([session.run(None, {"image": image})[0] for image in images])

    step = np.diff(np.unique(expected)).min()
    print(f"{np.sum(scores == expected)} of {scores.size} scores equal ONNX Runtime's")
    np.testing.assert_allclose(scores, expected, atol=1.01 * step)
    print(compiled.profile({"image": images[0]}))
