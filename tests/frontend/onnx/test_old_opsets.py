"""Opsets 7 to 10, each operator with the meaning that it had."""

import numpy as np
import onnx
import pytest

import tilewright as tw

from networks import agrees, model_of
from oracle import floats, integers

WEIGHTS = {
    "channel": abs(floats(3)) + 1,
    "element": abs(floats(3, 4, 6)) + 1,
    "slope": floats(3, 1, 1),
    "w": floats(2, 3, 3, 3),
    "dense": floats(5, 72),
    "bias": floats(5),
    "scales": np.float32([1, 1, 1.5, 3]),
    "mixed": np.float32([1, 1, 2.5, 0.6]),
    "places": integers(np.int64, 2, 3, 1, 6, low=0, high=3),
    "two": [2],
    "three": [3],
    "minus": [-1],
    "pair": np.float32([-1, 7]),
    "step": np.float32(0.1),
    "zero": np.uint8(100),
    "sides": integers(np.uint8, 6, 5),
}

NODES = {
    7: """
        Clip <min = -0.5> (x)
        Pad <pads = [0, 0, 1, -1, 0, 1, 2, 0], value = 2.5> (x)
        Pad <pads = [0, 0, 1, 2, 0, 0, 2, 0], mode = "reflect"> (x)
        Slice <starts = [1, -3], ends = [99, -1], axes = [1, 3]> (x)
        Slice <starts = [1], ends = [2]> (x)
        Upsample <scales = [1.0, 1.0, 2.0, 1.7]> (x)
        Upsample <scales = [1.0, 1.0, 2.0, 1.7], mode = "linear"> (x)
        BatchNormalization <spatial = 0> (x, element, element, element, element)
        BatchNormalization (x, channel, channel, channel, channel)
        Dropout <ratio = 0.3> (x)
        LeakyRelu <alpha = 0.1> (x)
        PRelu (x, slope)
        Elu (x)
        Softmax <axis = 2> (x)
        Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)
        AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (x)
        MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        LRN <size = 3> (x)
        flat = Flatten (x); Gemm <transB = 1> (flat, dense, bias)
        wide = Unsqueeze <axes = [0, 2]> (x); Squeeze <axes = [2]> (wide)
        left, right = Split <axis = 3, split = [2, 4]> (x); Neg (right)
        top, at = TopK <k = 2, axis = 2> (x); Cast <to = 1> (at)
    """,
    9: """
        Upsample (x, scales)
        Upsample <mode = "linear"> (x, scales)
        row = Slice <starts = [0], ends = [1], axes = [2]> (x); Scatter <axis = 2> (x, places, row)
        OneHot <axis = 1> (places, three, pair)
        MeanVarianceNormalization (x)
        Shrink <bias = 0.2> (x)
    """,
    10: """
        Resize (x, mixed)
        Resize <mode = "linear"> (x, mixed)
        Slice (x, three, two, minus, minus)
        top, at = TopK (x, two); Identity (top)
        q = QuantizeLinear (x, step, zero); DequantizeLinear (q, step, zero)
        sums = MatMulInteger (q, sides, zero, zero); Cast <to = 1> (sums)
        MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)
    """,
}


@pytest.mark.parametrize("opset", NODES)
def test_operators_as_in_the_classic_model_zoo(opset):
    """Files of IR version 3 list their weights among the inputs."""
    lines = [line.rpartition(";") for line in NODES[opset].strip().splitlines()]
    nodes = "\n".join(f"{before} y{n} = {last}" for n, (before, _, last) in enumerate(lines))
    model = model_of(f"g (float[2, 3, 4, 6] x) => (y0) {{ {nodes} }}", opset, **WEIGHTS)
    model.ir_version = 3
    model.graph.output.extend(onnx.ValueInfoProto(name=f"y{n}") for n in range(1, len(lines)))
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer
    )
    agrees(model, {"x": floats(2, 3, 4, 6)})


def test_a_scan_over_a_batch():
    text = """g (float[2, 5] first, float[2, 3, 5] x) => (float[2, 5] last, float[2, 3, 5] y) {
        last, y = Scan <num_scan_inputs = 1, directions = [1], body =
            step (float[5] total, float[5] row) => (float[5] next, float[5] seen) {
                next = Add (total, row)
                seen = Neg (next)
            }> (lengths, first, x)
    }"""
    agrees(model_of(text, 8, lengths=[2, 3]), exact=True)


def test_an_older_model_runs_unless_its_operators_have_changed():
    model = tw.load_onnx(model_of("g (float[2] x) => (float[2] y) { y = Relu (x) }", 6))
    assert model.run(None, {"x": np.float32([-1, 2])})[0].tolist() == [0, 2]
    with pytest.raises(tw.Error, match=r"Add before opset 7 \(try onnx.version_converter\): y"):
        tw.load_onnx(model_of("g (float[2] x) => (float[2] y) { y = Add <broadcast = 1> (x, x) }", 6))
