"""Reads a model, and refuses one that is damaged or that uses what is not supported."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import checker, external_data_helper, helper, numpy_helper

from tilewright.errors import Error, require
from tilewright.frontend.onnx.declarations import DeclaredTensor, ExternalData, OnnxModel, external_file
from tilewright.frontend.onnx.nodes import (
    OLDEST_OPSET,
    Functions,
    contrib_converter,
    dense,
    is_supported_node,
    node_label,
    opsets_of,
)
from tilewright.frontend.onnx.small_types import stored_type
from tilewright.frontend.onnx.wire_format import split_field
from tilewright.ir.arguments import Array
from tilewright.runtime.digests import digest_of
from tilewright.runtime.weights import MIN_FILE_BYTES, WeightStore, array_digest, fits_cache

_LISTED = 3

_Initializer = tuple[onnx.TensorProto, memoryview | None]
"""A tensor, and its raw data if that has been taken out of it."""


def read_model(given: object, file: Path | None, store: WeightStore) -> OnnxModel:
    """Reads a model from bytes or a `ModelProto`, which is left as it is. Its weights go to the store one by one.

    External data lie beside `file`.
    """
    whole, initializers = _parsed(given)
    require(whole.HasField("graph") and whole.opset_import, "it has no graph or no opset, so it may be cut short")
    graph = whole.graph
    proto = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
    proto.graph.CopyFrom(onnx.GraphProto(name=graph.name, node=graph.node, input=graph.input, output=graph.output))
    initializers += ((tensor, None) for tensor in _hoisted(proto.graph))
    is_cached = fits_cache(sum(_byte_count(tensor) for tensor, _ in initializers))
    reader = _TensorReader(file)
    weights = {tensor.name: store.spilled(reader.array(tensor, raw), is_cached) for tensor, raw in initializers}
    weights |= {sparse.values.name: store.spilled(dense(sparse), is_cached) for sparse in graph.sparse_initializer}
    for tensor in _tensors([*proto.graph.node, *(node for own in proto.functions for node in own.node)]):
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(reader.array(tensor), tensor.name))
    inputs, outputs = (tuple(map(_declared, side)) for side in (graph.input, graph.output))
    _check_nodes(proto)
    structure = proto.SerializeToString(deterministic=True)
    contents = [(name, x.dtype, x.shape, x.dtype.hasobject or array_digest(x)) for name, x in weights.items()]
    digest = digest_of(ascii((digest_of(structure), contents)).encode())
    return OnnxModel(graph.name or "model", structure, weights, inputs, outputs, digest, reader.external)


def _parsed(given: object) -> tuple[onnx.ModelProto, list[_Initializer]]:
    """Returns a model and its initializers. Those of a serialized model stay where they are, which saves two copies."""
    if isinstance(given, onnx.ModelProto):
        return given, [(tensor, None) for tensor in given.graph.initializer]
    if not isinstance(given, bytes):
        raise Error(f"expected a path, bytes or a ModelProto, not {type(given)}")
    try:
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
    except DecodeError as error:
        raise Error(f"it is truncated, damaged or no ONNX file ({error})") from None


def _byte_count(tensor: onnx.TensorProto) -> int:
    with suppress(KeyError):
        return math.prod(tensor.dims) * int(helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    return 0


def _hoisted(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Takes the large tensors out of `Constant` nodes and subgraphs. Returns them as weights that those now read."""
    tensors: list[onnx.TensorProto] = []

    def reading(tensor: onnx.TensorProto, outputs: Sequence[str], name: str) -> onnx.NodeProto:
        tensors.append(copy(tensor))
        tensors[-1].name = f"{outputs[0]} (hoisted {len(tensors)})"
        return helper.make_node("Identity", [tensors[-1].name], outputs, name)

    for node in _all_nodes(graph.node):
        is_plain = (node.op_type, node.domain, len(node.input), len(node.output)) == ("Constant", "", 0, 1)
        if is_plain and len(node.attribute) == 1 and _byte_count(node.attribute[0].t) >= MIN_FILE_BYTES:
            node.CopyFrom(reading(node.attribute[0].t, node.output, node.name))
    for inner in list(_graphs(graph.node)):
        inputs = {info.name for info in inner.input}
        for number, tensor in reversed(list(enumerate(inner.initializer))):
            if _byte_count(tensor) >= MIN_FILE_BYTES and tensor.name not in inputs:
                inner.node.insert(0, reading(tensor, [tensor.name], ""))
                del inner.initializer[number]
    return tensors


class _TensorReader:
    """Reads the elements of tensors, and notes those that come from beside the model's `file`."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.external: list[ExternalData] = []

    def array(self, tensor: onnx.TensorProto, raw: memoryview | None = None) -> Array:
        """Returns the elements of a tensor, whose `raw` data may lie outside it. They need not be aligned."""
        try:
            if external_data_helper.uses_external_data(tensor):
                raw = memoryview(self._external_bytes(tensor))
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

    def _external_bytes(self, tensor: onnx.TensorProto) -> bytes:
        info = external_data_helper.ExternalDataInfo(tensor)
        subject = f"the tensor {tensor.name} is in {info.location}"
        if self._file is None:
            raise Error(f"{subject}, so the model must be given by its path")
        real = external_file(self._file, info.location, subject)
        start = info.offset or 0
        length = real.stat().st_size - start if info.length is None else info.length
        require(start <= start + length <= real.stat().st_size, f"{subject}, which is too short")
        with real.open("rb") as stream:
            stream.seek(start)
            content = stream.read(length)
        self.external.append(ExternalData(info.location, start, info.length, digest_of(content)))
        return content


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
        dtype = stored_type(tensor.elem_type) if tensor.elem_type else None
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
