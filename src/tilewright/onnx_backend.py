"""Implements ONNX's standard interface for back ends: `tilewright.onnx_backend.prepare(model).run(inputs)`."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper
from onnx.backend import base

from tilewright.api.models import Model, load_onnx
from tilewright.errors import Error
from tilewright.runtime.cuda.device import present_gpu

_OPTIONS = "simulate", "tf32", "strict", "fastmath", "precision", "layouts", "progress"


class Prepared(base.BackendRep):
    """Wraps a loaded model in ONNX's interface."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Runs the model on arrays that are given by name or in order, or on just one."""
        names = [declared.name for declared in self.model.inputs]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise Error(f"the model takes {len(names)} inputs ({', '.join(names)}), but got {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        results = base.namedtupledict("Outputs", [declared.name for declared in self.model.outputs])
        return results(*self.model.run(None, inputs))


class Backend(base.Backend):
    """Lets ONNX's tools, such as its conformance tests, run models through Tilewright."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """Loads a model with the options of `tw.load_onnx`. Others, such as a runner's tolerances, are ignored."""
        known = {name: options[name] for name in _OPTIONS if name in options}
        return Prepared(load_onnx(model, target=device.lower().removesuffix(":0"), **known))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Runs one node as a model of its own."""
        given, made = (
            [onnx.ValueInfoProto(name=name) for name in names if name] for names in (node.input, node.output)
        )
        opset = helper.make_opsetid(node.domain, options.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, given, made), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Says whether a device is the CPU, or a GPU that is present."""
        try:
            return device == "CPU" or (device in ("CUDA", "CUDA:0") and bool(present_gpu()))
        except Error:
            return False


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
