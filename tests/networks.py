"""Small ONNX models, written in ONNX's own text form or drawn at random. ONNX Runtime is the reference.

Run as a script, it checks random models: `python tests/networks.py FIRST_SEED COUNT [TARGET]`.
"""

import math
import random
import sys
import traceback
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import tilewright as tw

from oracle import assert_same, floats

onnxruntime.set_default_logger_severity(4)

_REFUSALS = ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException


def model_of(text, opset=21, imports="", **weights):
    """A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{imports}]>\n{text}')
    for name, weight in weights.items():
        array = floats(*weight) / math.sqrt(math.prod(weight[1:])) if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def one_node(operator, *inputs, outputs="y", domain="com.microsoft", version=1, **attributes):
    """Returns a model and its feeds. An input is an array, a shape or None, and "_" leaves an output out."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    feeds = {name: floats(*x) if isinstance(x, tuple) else x for name, x in zip(names, inputs, strict=True) if name}
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [name.strip("_") for name in outputs.split()]
    node = helper.make_node(operator, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", given, [helper.make_empty_tensor_value_info(n) for n in results if n])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", version)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def feeds_for(model):
    types = {info.name: info.type.tensor_type for info in model.graph.input}
    return {
        name: floats(*(n.dim_value for n in kind.shape.dim), dtype=onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        for name, kind in types.items()
    }


def expected(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def agrees(model, feeds=None, exact=False, **options):
    """Returns the compiled model."""
    feeds = feeds_for(model) if feeds is None else feeds
    compiled = tw.load_onnx(model, **options).compile(feeds)
    assert_same(tuple(compiled(feeds)), tuple(expected(model, feeds)), exact)
    return compiled


_NESTED = """g (float[2] scores, int64[12] places, float[12, 64] x) => (float[12, 64] y) {
    first, second = Split <num_outputs = 2> (scores)
    is_outer = Greater (first, zero)
    y = If (is_outer) <then_branch = outer () => (float[12, 64] a) {
        is_inner = Greater (second, zero)
        [product] p = MatMul (x, w)
        a = If (is_inner) <then_branch = inner () => (float[12, 64] b) { [lookup] b = Gather (p, places) },
                           else_branch = rest () => (float[12, 64] c) { c = Identity (p) }>
    }, else_branch = other () => (float[12, 64] d) { [again] q = MatMul (x, w)  d = Neg (q) }>
}"""


def nested_branches():
    return model_of(_NESTED, zero=np.float32(0), w=(64, 64))


def branch_feeds(first, second, place=99):
    return {"scores": np.float32([first, second]), "places": np.full(12, place), "x": floats(12, 64)}


class NetworkWriter:
    """Each step takes images of shape (batch, channel, y, x) that earlier ones have made."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.shapes = {"x": (self.choose([1, 1, 2]), self.choose([3, 8, 16, 20]), self.choose([8, 12, 15]), 12)}
        self.lines, self.weights = [], {}

    def model(self):
        steps = [getattr(self, name) for name in vars(NetworkWriter) if name.startswith("step_")]
        for _ in range(self.random.randint(2, 8)):
            name = self.choose([*self.shapes][-2:])
            self.choose([*steps, self.step_conv, self.step_binary])(name, *self.shapes[name])
        outputs = ", ".join(
            f"float[?, ?, ?, ?] {name}" for name in dict.fromkeys([[*self.shapes][-1], self.choose([*self.shapes])])
        )
        text = f"g (float{list(self.shapes['x'])} x) => ({outputs}) {{\n" + "\n".join(self.lines) + "\n}"
        return model_of(text, **self.weights)

    def node(self, operator, *inputs, shape=None, **attributes):
        name, names = f"v{len(self.lines)}", []
        for given in inputs:
            names.append(given if isinstance(given, str) else f"w{len(self.weights)}")
            self.weights |= {} if isinstance(given, str) else {names[-1]: given}
        listed = ", ".join(f"{key} = {value!r}".replace("'", '"') for key, value in attributes.items())
        self.lines.append(f"{name} = {operator} {f'<{listed}>' * bool(listed)} ({', '.join(names)})")
        self.shapes |= {name: tuple(shape)} if shape else {}
        return name

    def window(self, h, w):
        taps, stride = self.choose([1, 2, 3, 3]), self.choose([1, 1, 2])
        pads = [self.random.randint(taps > min(h, w), max(taps - 1, 0)) for _ in range(4)]
        extents = [(n + pads[k] + pads[k + 2] - taps) // stride + 1 for k, n in enumerate((h, w))]
        return {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": pads}, extents

    def step_conv(self, x, n, c, h, w):
        (window, extents), group = self.window(h, w), self.choose([1, 1, 1, c, math.gcd(c, 4)])
        outputs = group * self.choose([1, 2] if group > 4 else [3, 8, 16])
        weights = (outputs, c // group, *window["kernel_shape"])
        self.node(
            "Conv", x, weights, *[(outputs,)] * self.choose([0, 1]), shape=(n, outputs, *extents), group=group, **window
        )

    def step_transposed(self, x, n, c, h, w):
        taps, stride = self.choose([2, 3, 4]), self.choose([1, 2, 2])
        shape = n, 5, *((extent - 1) * stride + taps - 1 for extent in (h, w))
        self.node("ConvTranspose", x, (c, 5, taps, taps), shape=shape, strides=[stride] * 2, pads=[1, 0, 0, 1])

    def step_pool(self, x, n, c, h, w):
        window, extents = self.window(h, w)
        self.node(self.choose(["MaxPool", "AveragePool"]), x, shape=(n, c, *extents), **window)

    def step_unary(self, x, *shape):
        self.node(self.choose(["Relu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "Neg", "LeakyRelu"]), x, shape=shape)

    def step_binary(self, x, *shape):
        others = [
            name for name, own in self.shapes.items() if all(a in (1, b) for a, b in zip(own, shape, strict=True))
        ]
        other = self.choose([*others, *others, (shape[1], 1, 1), (shape[3],)])
        self.node(self.choose(["Add", "Mul", "Sub", "Max"]), x, other, shape=shape)

    def step_batch_norm(self, x, n, c, h, w):
        self.node("BatchNormalization", x, (c,), (c,), (c,), abs(floats(c)) + 0.5, shape=(n, c, h, w))

    def step_normalize(self, x, *shape):
        if self.choose([0, 1]) and math.prod(shape[2:]) > 8:
            self.node("LayerNormalization", x, shape[2:], shape=shape, axis=2, epsilon=0.1)
        else:
            self.node("Softmax", x, shape=shape, axis=self.choose([1, 2, 3]))

    def step_reduce(self, x, *shape):
        axes = self.choose([[1], [2, 3], [3], [0, 2]])
        kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
        reduced = self.node(self.choose(["ReduceMean", "ReduceMax"]), x, axes, shape=kept)
        self.node("Add", x, reduced, shape=shape)

    def step_transpose(self, x, *shape):
        order = [0, *self.random.sample([1, 2, 3], 3)]
        self.node("Transpose", x, shape=[shape[axis] for axis in order], perm=order)

    def step_reshape(self, x, n, c, h, w):
        factor = self.choose([math.gcd(c, 4), math.gcd(c, 2), c])
        shape = self.choose([(n, c // factor, h * factor, w), (n, c // factor, w, h * factor), (n, c, w, h)])
        self.node("Reshape", x, list(shape), shape=shape)

    def step_shuffle(self, x, n, c, h, w):
        parts = self.node("Reshape", x, [n, math.gcd(c, 4), -1, h, w])
        self.node("Reshape", self.node("Transpose", parts, perm=[0, 2, 1, 3, 4]), [n, c, h, w], shape=(n, c, h, w))

    def step_concat(self, x, n, c, h, w):
        other = self.choose([name for name, own in self.shapes.items() if (own[0], *own[2:]) == (n, h, w)])
        self.node("Concat", x, other, shape=(n, c + self.shapes[other][1], h, w), axis=1)

    def step_slice(self, x, *shape):
        axis, step = self.choose([1, 2, 3]), self.choose([1, 2, -1])
        part = range(shape[axis])[shape[axis] // 3 :: step]
        own = [len(part) if n == axis else extent for n, extent in enumerate(shape)]
        self.node("Slice", x, [part.start], [99999 * step], [axis], [step], shape=own)

    def step_pad(self, x, n, c, h, w):
        mode = self.choose(["constant", "edge", *["reflect"] * (min(h, w) > 2)])
        self.node("Pad", x, [0, 0, 1, 0, 0, 0, 2, 1], shape=(n, c, h + 3, w + 1), mode=mode)

    def step_resize(self, x, n, c, h, w):
        self.node(
            "Resize",
            x,
            "",
            np.float32([1, 1, 2, 2]),
            shape=(n, c, 2 * h, 2 * w),
            mode=self.choose(["nearest", "linear"]),
        )

    def step_gather(self, x, n, c, h, w):
        self.node("Gather", x, [self.random.randrange(-c, c) for _ in range(9)], shape=(n, 9, h, w), axis=1)

    def step_dense(self, x, n, c, h, w):
        self.node("MatMul", x, floats(w, 10) / w**0.5, shape=(n, c, h, 10))

    def step_attention(self, x, *shape):
        scores = self.node("MatMul", x, self.node("Transpose", x, perm=[0, 1, 3, 2]))
        weights = self.node("Softmax", self.node("Div", scores, np.float32(4 * shape[3])))
        self.node("MatMul", weights, x, shape=shape)


class LayerWriter(NetworkWriter):
    """Draws mostly what a GPU's graph rewrites: shared factors, masks, and reshapes after a product."""

    def model(self):
        steps = [getattr(self, name) for name in vars(LayerWriter) if name.startswith("layer_")]
        for _ in range(self.random.randint(1, 3)):
            name = [*self.shapes][-1]
            self.choose(steps)(name, *self.shapes[name])
        return super().model()

    def finished(self, x, *shape):
        """Adds an epilogue."""
        for _ in range(self.random.randint(0, 2)):
            other = self.choose([np.float32(self.choose([2, 3])), shape[-1:], shape[-2:], x])
            x = self.choose([self.node("Relu", x), self.node(self.choose(["Add", "Mul"]), x, other)])
        return x

    def layer_projections(self, x, n, c, h, w):
        widths = [self.choose([4, 8, 8, 6]) for _ in range(self.random.randint(2, 3))]
        parts = [self.finished(self.node("MatMul", x, (w, width)), n, c, h, width) for width in widths]
        self.node("Concat", *parts, shape=(n, c, h, sum(widths)), axis=3)

    def layer_branches(self, x, n, c, h, w):
        window, extents = self.window(h, w)
        weights = (16, c, *window["kernel_shape"])
        parts = [self.finished(self.node("Conv", x, weights, (16,), **window), n, 16, *extents) for _ in range(2)]
        self.node(self.choose(["Add", "Mul"]), *parts, shape=(n, 16, *extents))

    def layer_residual(self, x, n, c, h, w):
        product = self.finished(self.node("MatMul", self.node("Reshape", x, [-1, w]), (w, w)), n * c * h, w)
        turned = self.node("Transpose", self.node("Reshape", product, [n, h, c, w]), perm=[0, 2, 1, 3])
        self.node("Add", self.choose([turned, self.node("Reshape", product, [n, c, h, w])]), x, shape=(n, c, h, w))

    def layer_masked_attention(self, x, n, c, h, w):
        rows, columns = np.indices((h, h))
        band = (columns - rows <= self.choose([0, 0, 2])) & (rows - columns <= self.choose([3, 99]))
        heads = self.node("Reshape", x, [n * c, h, w])
        scores = self.node("MatMul", heads, self.node("Transpose", heads, perm=[0, 2, 1]))
        scores = self.node("Div", self.node("Reshape", scores, [n, c, h, h]), np.float32(4 * w))
        keys = self.node("Transpose", self.node("ReduceMax", x, [1, 3]), perm=[0, 1, 3, 2])
        kept = self.choose([band, self.node("And", band, self.node("Greater", keys, np.float32(-1e30)))])
        lowest = np.float32(self.choose([-np.inf, -1e9]))
        added = self.node("Add", scores, self.node("Where", kept, np.float32(0), lowest))
        weights = self.node("Softmax", self.choose([added, self.node("Where", kept, scores, lowest)]))
        self.node("MatMul", weights, x, shape=(n, c, h, w))


def check_network(seed, **options):
    """Also with one pixel spoilt, which must not reach the results that it leaves alone in ONNX Runtime."""
    writer = NetworkWriter(seed)
    try:
        feeds = feeds_for(model := writer.model())
        compiled, clean = agrees(model, feeds, **options), expected(model, feeds)
        has_maximum = any("Max" in line for line in writer.lines)  # where ONNX Runtime loses some NaNs
        feeds["x"].flat[writer.random.randrange(feeds["x"].size)] = -9999 if has_maximum else np.nan
        for got, spoilt, wanted in zip(compiled(feeds), expected(model, feeds), clean, strict=True):
            assert_same(np.where(spoilt == wanted, got, wanted), wanted)
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}", *writer.lines, str(writer.shapes)]))
        raise


def check_open_network(seed, **options):
    """One variant with open sizes, at each of some shapes that ONNX Runtime takes."""
    writer = NetworkWriter(seed)
    proto, shape = writer.model(), writer.shapes["x"]
    axes = writer.choose([(0,), (0, 2), (0, 2, 3), (2,), (2, 3)])
    for axis in axes:
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"d{axis}"
    model = tw.load_onnx(proto, **options)
    model.compile({"x": floats(*shape)}, dynamic=True)
    for _ in range(6):
        others = [writer.choose([7, 12, 13, 30, 67] if axis else [1, 2, 5]) for axis in range(4)]
        feeds = {"x": floats(*(others[axis] if axis in axes else shape[axis] for axis in range(4)))}
        with suppress(*_REFUSALS):
            wanted = expected(proto, feeds)
            assert_same(tuple(model.run(None, feeds)), tuple(wanted))


def check_seeds(check):
    """Runs a check for the seeds and the simulated target on the command line."""
    first, count, *target = sys.argv[1:]
    options = {"target": target[0], "simulate": True} if target else {}
    failures = 0
    for seed in range(int(first), int(first) + int(count)):
        try:
            check(seed, **options)
        except Exception:
            failures += 1
            traceback.print_exc(limit=-3)
    print(f"seeds {first} to {seed}: {failures} failures")
    sys.exit(bool(failures))


if __name__ == "__main__":
    check_seeds(check_network)
