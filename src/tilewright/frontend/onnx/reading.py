"""Reads a model, and refuses one that is damaged or that uses what is not supported."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import checker, external_data_helper, helper, numpy_helper

from tilewright.errors import Error, require
from tilewright.frontend.onnx.declarations import DeclaredTensor
from tilewright.frontend.onnx.nodes import (
    OLDEST_OPSET,
    Functions,
    contrib_converter,
    dense,
    is_supported_node,
    node_label,
    opsets_of,
)
from tilewright.frontend.onnx.registry import element_type
from tilewright.frontend.onnx.wire_format import split_field
from tilewright.ir.arguments import Array

_LISTED = 3

_Initializer = tuple[onnx.TensorProto, memoryview | None]
"""A tensor, and its raw data if that has been taken out of it."""


@dataclass(frozen=True)
class OnnxModel:
    """Holds a model that has been read and checked, with its weights as arrays."""

    name: str
    proto: onnx.ModelProto
    """The model without its weights."""
    weights: Mapping[str, Array]
    inputs: tuple[DeclaredTensor, ...]
    """The inputs, of which one that is also among the weights need not be given."""
    outputs: tuple[DeclaredTensor, ...]


def read_model(given: Any, content: Future[bytes] | None = None) -> OnnxModel:
    """Reads a model from a path, the bytes of a file, or a `ModelProto`, which is left as it is.

    `content` is that of the path, if another thread is already reading it.
    """
    name, file = (os.fspath(given), Path(given)) if isinstance(given, str | os.PathLike) else ("the model", None)
    try:
        whole, initializers = _parsed(given, content)
        require(whole.HasField("graph") and whole.opset_import, "it has no graph or no opset, so it may be cut short")
        weights = {tensor.name: _array(tensor, file, raw) for tensor, raw in initializers}
        weights |= {sparse.values.name: dense(sparse) for sparse in whole.graph.sparse_initializer}
        proto = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
        graph = whole.graph
        proto.graph.CopyFrom(onnx.GraphProto(name=graph.name, node=graph.node, input=graph.input, output=graph.output))
        for tensor in _tensors([*proto.graph.node, *(node for own in proto.functions for node in own.node)]):
            if external_data_helper.uses_external_data(tensor):
                tensor.CopyFrom(numpy_helper.from_array(_array(tensor, file), tensor.name))
        inputs, outputs = (tuple(map(_declared, side)) for side in (graph.input, graph.output))
        _check_nodes(proto)
    except Error as error:
        raise Error(f"cannot load {name}: {error}") from None
    return OnnxModel(Path(name).stem if file else graph.name or "model", proto, weights, inputs, outputs)


def _parsed(given: Any, content: Future[bytes] | None) -> tuple[onnx.ModelProto, list[_Initializer]]:
    """Returns a model and its initializers. Those of a serialized model stay where they are, which saves two copies."""
    if isinstance(given, onnx.ModelProto):
        return given, [(tensor, None) for tensor in given.graph.initializer]
    require(isinstance(given, str | os.PathLike | bytes), f"expected a path, bytes or a ModelProto, not {type(given)}")
    try:
        if not isinstance(given, bytes):
            given = content.result() if content else Path(given).read_bytes()
        rest, graphs = split_field(memoryview(given), onnx.ModelProto.GRAPH_FIELD_NUMBER)
        model = onnx.ModelProto.FromString(rest)
        initializers = []
        for graph in graphs:
            rest, tensors = split_field(graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
            model.graph.MergeFrom(onnx.GraphProto.FromString(rest))
            for tensor in tensors:
                rest, raw = split_field(tensor, onnx.TensorProto.RAW_DATA_FIELD_NUMBER)
                initializers.append((onnx.TensorProto.FromString(rest), raw[-1] if raw else None))
        return model, initializers
    except OSError as error:
        raise Error(error.strerror) from None
    except DecodeError as error:
        raise Error(f"it is truncated, damaged or no ONNX file ({error})") from None


def _array(tensor: onnx.TensorProto, file: Path | None, raw: memoryview | None = None) -> Array:
    """Returns the elements of a tensor, whose `raw` data may lie outside it. They need not be aligned."""
    try:
        if external_data_helper.uses_external_data(tensor):
            raw = memoryview(_external_bytes(tensor, file))
        if raw is not None:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if dtype.isbuiltin == 1:  # The types that NumPy lacks may have several elements in a byte.
                return np.frombuffer(raw, dtype).reshape(tuple(tensor.dims))
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(raw)
            )
        array = np.require(numpy_helper.to_array(tensor), requirements="C")
    except (checker.ValidationError, OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
        raise Error(f"cannot read the tensor {tensor.name} of shape {tuple(tensor.dims)}: {error}") from None
    return array.reshape(tuple(tensor.dims))


def _external_bytes(tensor: onnx.TensorProto, file: Path | None) -> bytes:
    """Reads a tensor that is stored beside the model's `file`.

    A model must not get at other files of the user's. So a symbolic link may lead only to the model's folder, to where
    the model itself really is, or into the `blobs` of a model hub's cache.
    """
    info = external_data_helper.ExternalDataInfo(tensor)
    subject = f"the tensor {tensor.name} is in {info.location}"
    location = Path(os.path.normpath(info.location))
    if file is None:
        raise Error(f"{subject}, so the model must be given by its path")
    require(not location.anchor and ".." not in location.parts, f"{subject}, which is outside the model's folder")
    real = (file.parent / location).resolve(strict=True)
    is_near = real.is_relative_to(file.parent.resolve()) or real.is_relative_to(file.resolve().parent)
    is_cached = "blobs" in real.parent.parts[-2:]
    require(is_near or is_cached, f"{subject}, which is a link to {real}, outside the model's folder")
    require(real.is_file(), f"{subject}, which is not a file")
    start = info.offset or 0
    length = real.stat().st_size - start if info.length is None else info.length
    require(start <= start + length <= real.stat().st_size, f"{subject}, which is too short")
    with real.open("rb") as stream:
        stream.seek(start)
        return stream.read(length)


def _graphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for graph in (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")):
        yield graph
        yield from _graphs(graph.node)


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [*nodes, *(node for graph in _graphs(nodes) for node in graph.node)]


def _tensors(nodes: list[onnx.NodeProto]) -> list[onnx.TensorProto]:
    attributes = (attribute.t for node in _all_nodes(nodes) for attribute in node.attribute if attribute.HasField("t"))
    return [*attributes, *(tensor for graph in _graphs(nodes) for tensor in graph.initializer)]


def _declared(info: onnx.ValueInfoProto) -> DeclaredTensor:
    kind = info.type.WhichOneof("value")
    tensor = info.type.tensor_type
    require(
        kind in (None, "tensor_type"),
        f"{info.name} is a {str(kind).removesuffix('_type')}, but a model's inputs and outputs must be tensors",
    )
    try:
        dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    except Error as error:
        raise Error(f"{info.name}: {error}") from None
    extents = (
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else n.dim_param or None for n in tensor.shape.dim
    )
    return DeclaredTensor(info.name, dtype, tuple(extents) if tensor.HasField("shape") else None)


def _listed(labels: list[str]) -> str:
    shown = ", ".join(labels[:_LISTED])
    return f"{shown} and {len(labels) - _LISTED} more" if len(labels) > _LISTED else shown


def _check_nodes(proto: onnx.ModelProto) -> None:
    functions: Functions = {(own.domain, own.name, own.overload): own for own in proto.functions}
    missing: defaultdict[str, list[str]] = defaultdict(list)
    for owner, nodes in (proto, proto.graph.node), *((own, own.node) for own in proto.functions):
        context = checker.C.CheckerContext()
        context.ir_version = proto.ir_version
        context.opset_imports = opsets_of(owner)
        for node in _all_nodes(nodes):
            if not is_supported_node(node, opsets_of(owner), functions):
                is_old = is_supported_node(node, {"": OLDEST_OPSET}, {}) and opsets_of(owner).get("", 0) < OLDEST_OPSET
                why = f" before opset {OLDEST_OPSET} (try onnx.version_converter)" if is_old else ""
                missing[".".join(filter(None, [node.domain, node.op_type])) + why].append(node_label(node))
            elif owner is proto and not any(_graphs([node])) and not contrib_converter(node, opsets_of(owner)):
                try:
                    checker.check_node(node, context)
                except checker.ValidationError as error:
                    raise Error(f"the node {node_label(node)} is inconsistent: {error}") from None
    lines = (f"  {name}: {_listed(labels)}" for name, labels in sorted(missing.items()))
    require(not missing, "\n".join(["these operators are not supported, each with its nodes:", *lines]))
