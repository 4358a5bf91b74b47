"""The libraries that a case is timed against. A peer takes the case's arguments and returns the call to time.

Each loads its library only in the process that times it.
"""

from functools import partial
from importlib import import_module

import numpy as np

import tilewright as tw
from tilewright.targets.host import host_features, thread_count


def numpy(expression):
    return lambda *args: lambda: expression(*args)


def numba(kernel):
    """The same loops under Numba. The result is the last argument."""

    def prepare(*args):
        compiled = import_module("numba").njit(kernel, fastmath=True, error_model="numpy")
        return lambda: [compiled(*args), args[-1]][-1]

    return prepare


def scipy(expression):
    """`expression(scipy.linalg, *arguments)`."""
    return lambda *args: partial(expression, import_module("scipy.linalg"), *args)


def specialized(kernel):
    """The same loops, compiled by Tilewright for exactly these sizes."""

    def prepare(*args):
        compiled = tw.jit(kernel)
        return lambda: [compiled(*args), args[-1]][-1]

    return prepare


def torch(expression):
    """`expression(torch, *tensors)` in eager mode, without the case's last argument."""

    def prepare(*args):
        library = import_module("torch")
        library.set_num_threads(thread_count())
        tensors = [library.from_numpy(array) for array in args[:-1]]
        return lambda: expression(library, *tensors)

    return prepare


def torch_convolution(**options):
    def prepare(x, w, _):
        library = import_module("torch")
        library.set_num_threads(thread_count())
        images = library.from_numpy(x).permute(0, 3, 1, 2)
        weights = library.from_numpy(w).permute(3, 2, 0, 1).contiguous(memory_format=library.channels_last)
        groups = x.shape[3] // w.shape[2]
        return lambda: library.conv2d(images, weights, groups=groups, **options).permute(0, 2, 3, 1)

    return prepare


def onnxruntime(operator, constant=(), then=None, **attributes):
    """One operator, whose inputs at the positions `constant` may be packed ahead of time, and a unary one after it."""

    def prepare(*args):
        onnx, runtime = import_module("onnx"), import_module("onnxruntime")
        inputs = {f"input{n}": np.ascontiguousarray(array) for n, array in enumerate(args[:-1])}
        weights = [onnx.numpy_helper.from_array(inputs[f"input{n}"], f"input{n}") for n in constant]
        feeds = {name: array for name, array in inputs.items() if all(name != weight.name for weight in weights)}

        def declared(name, array, shape):
            return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape)

        nodes = [onnx.helper.make_node(operator, list(inputs), ["middle" if then else "output"], **attributes)]
        nodes += [onnx.helper.make_node(then, ["middle"], ["output"])] if then else []
        formals = [declared(name, array, array.shape) for name, array in feeds.items()]
        graph = onnx.helper.make_graph(nodes, operator, formals, [declared("output", args[-1], None)], weights)
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count(), 3
        # 8-bit products saturate unless this is set or the processor has VNNI, where the setting only costs time.
        if host_features().isdisjoint({"avx512_vnni", "avx_vnni"}):
            options.add_session_config_entry("session.x64quantprecision", "1")
        session = runtime.InferenceSession(model.SerializeToString(), options)
        return lambda: session.run(None, feeds)[0]

    return prepare


def onnxruntime_convolution(stride=1, padding=0, dilation=1):
    """On the channels-first arrays that ONNX prescribes."""

    def prepare(x, w, y):
        geometry = {"strides": [stride] * 2, "pads": [padding] * 4, "dilations": [dilation] * 2}
        peer = onnxruntime("Conv", [1], group=x.shape[3] // w.shape[2], **geometry)
        call = peer(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), y)
        return lambda: call().transpose(0, 2, 3, 1)

    return prepare
