"""Converts a model's nodes, and expands those that ONNX or the model defines as functions of others."""

import inspect
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from itertools import zip_longest
from typing import Any, cast

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper

from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.shapes import as_shape
from tilewright.errors import Error, require
from tilewright.frontend.onnx.control import Subgraph
from tilewright.frontend.onnx.registry import (
    CONTRIB_CONVERTERS,
    CONVERTERS,
    OLD_CONVERTERS,
    Converter,
    Operand,
    TensorSequence,
)
from tilewright.frontend.onnx.sequences import check_operands
from tilewright.frontend.onnx.small_conversions import for_small_types
from tilewright.frontend.onnx.small_types import SmallTensor, tensor_of
from tilewright.graph.values import Value, current_graph
from tilewright.ir.arguments import Array
from tilewright.ir.expr_printer import index_text

_MODULES = """
    contrib contrib_attention contrib_quantized elementwise loops narrow_weights old_opsets quantized random recurrent
    reductions resampling selection shapes signals windows
"""
for _module in _MODULES.split():
    import_module(f"{__package__}.{_module}")

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]

OLDEST_OPSET, NEWEST_OPSET = 7, 29
"""An operator may have meant something else before, or may do so later."""

_MAX_DEPTH = 64


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """Returns the opset version of each domain, with the empty string for ONNX's own."""
    return {opset.domain.removeprefix("ai.onnx") and opset.domain: opset.version for opset in owner.opset_import}


def node_label(node: onnx.NodeProto) -> str:
    """Returns what messages and reports call a node."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    """Looks up a node's operator in the opset in force. Returns None if ONNX does not define it."""
    domain = node.domain.removeprefix("ai.onnx") and node.domain
    try:
        return defs.get_schema(node.op_type, opsets.get(domain, 0), domain)
    except defs.SchemaError:
        return None


def _converter(schema: Any) -> Converter | None:
    if not schema or schema.domain or schema.since_version > NEWEST_OPSET:
        return None
    if defs.get_schema(schema.name, max(schema.since_version, OLDEST_OPSET)).since_version != schema.since_version:
        return None
    return OLD_CONVERTERS.get((schema.name, schema.since_version)) or CONVERTERS.get(schema.name)


def contrib_converter(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Converter | None:
    """Looks up a node among ONNX Runtime's operators, whose own domains have only one version."""
    domain = node.domain.removeprefix("ai.onnx") and node.domain
    return None if domain and opsets.get(domain, 1) != 1 else CONTRIB_CONVERTERS.get((domain, node.op_type))


def is_supported_node(node: onnx.NodeProto, opsets: Mapping[str, int], functions: Functions) -> bool:
    """Returns whether a node has a converter, or a definition by other operators."""
    if contrib_converter(node, opsets):
        return True
    schema = schema_of(node, opsets)
    is_function = bool(schema) and (schema.has_function or schema.has_context_dependent_function)
    return (node.domain, node.op_type, node.overload) in functions or is_function or bool(_converter(schema))


def dense(sparse: onnx.SparseTensorProto) -> Array:
    """Converts a sparse tensor to an array."""
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
    return array


def names_read(node: onnx.NodeProto) -> set[str]:
    """Returns the names of the values that a node or its subgraphs read."""
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    results = (info.name for body in bodies for info in body.output)
    return set(node.input).union(results, *(names_read(inner) for body in bodies for inner in body.node))


def _sorted(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Moves each node ahead of its first reader. ONNX asks for that order, but not all of its tools keep it."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    order: dict[int, None] = {}
    seen = set()
    pending = list(reversed(range(len(nodes))))
    while pending:
        if (number := pending[-1]) in seen:
            order[pending.pop()] = None
        else:
            seen.add(number)
            pending += (makers[name] for name in nodes[number].input if name in makers and makers[name] not in seen)
    return [nodes[number] for number in order]


def needed_nodes(nodes: Sequence[onnx.NodeProto], names: Sequence[str]) -> list[onnx.NodeProto]:
    """Returns the nodes that some named values depend on, in order."""
    wanted = set(names)
    found = []
    for node in reversed(_sorted(nodes)):
        if wanted.intersection(filter(None, node.output)):
            wanted |= names_read(node)
            found.append(node)
    return found[::-1]


def _is_known(x: Operand | None) -> bool:
    return x is None or (isinstance(x, Value) and (x.is_constant or bool(x.symbolic_elements)))


def _function(text: bytes) -> onnx.FunctionProto:
    return cast(onnx.FunctionProto, onnx.FunctionProto.FromString(text))


def _type_proto(x: LazyArray) -> bytes:
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    return bytes(helper.make_tensor_type_proto(code, [extent.constant for extent in x.shape]).SerializeToString())


def _type_text(x: Operand | Array) -> str:
    if isinstance(x, TensorSequence):
        return f"sequence of {index_text(x.length)}"
    return f"{x.dtype}[{', '.join(map(index_text, as_shape(x.shape)))}]"


@cache
def _keywords(converter: Converter) -> frozenset[str]:
    return frozenset(inspect.signature(converter).parameters)


def _convert_contrib(
    converter: Converter, node: onnx.NodeProto, inputs: Sequence[Operand | None], attributes: Mapping[str, Any]
) -> Sequence[Operand | None]:
    """Converts a node that ONNX's checker does not know, and refuses whatever the converter's signature lacks."""
    parameters = inspect.signature(converter).parameters.values()
    slots = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    if slots[-1].kind == slots[-1].VAR_POSITIONAL:
        optional = slots.pop().replace(kind=inspect.Parameter.POSITIONAL_ONLY, default=None)
        slots += [optional] * (len(inputs) - len(slots))
    options = {each.name: each for each in parameters if each.kind == each.KEYWORD_ONLY}
    facts = {"outputs": sum(map(bool, node.output))} if options.pop("outputs", None) else {}
    for name in attributes:
        require(name in options, f"its attribute {name} is not supported")
    for name, option in options.items():
        require(name in attributes or option.default is not option.empty, f"it needs the attribute {name}")
    for n, (slot, value) in enumerate(zip_longest(slots, inputs)):
        if slot is None:
            require(value is None, f"its input {n}, {node.input[n]}, is not supported")
        else:
            require(value is not None or slot.default is not slot.empty, f"it needs its input {n}, {slot.name}")
    result = converter(*inputs[: len(slots)], **attributes, **facts)
    results = [result] if isinstance(result, Operand) else result
    for n, (name, value) in enumerate(zip_longest(node.output, results)):
        require(not name or value is not None, f"its output {n}, {name}, is not supported")
    return results


@dataclass(frozen=True)
class NodeConverter:
    """Converts the nodes of one graph, subgraph or function, and keeps their results by name."""

    values: MutableMapping[str, Operand | Array | None]
    """A weight becomes a value when it is first used."""
    opsets: Mapping[str, int]
    functions: Functions
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Inside an ONNX function, the attributes of the node that calls it."""
    depth: int = 0
    is_repeated: bool = False
    """Whether the nodes are a native loop's, whose kernels are named after them and not after the loop."""
    folded: dict[object, Sequence[Operand | None]] = field(default_factory=dict)
    """The results of the model's own nodes that gave constants or sizes. Each layer repeats most of those."""

    def value(self, name: str) -> Operand | None:
        """Looks up a value. The empty name stands for an input that is left out."""
        if not name:
            return None
        require(name in self.values, f"it needs {name}, which no earlier node, input or weight gives")
        if isinstance(found := self.values[name], np.ndarray):
            found = self.values[name] = tensor_of(found)
        return found

    def results(self, names: Iterable[str]) -> list[Operand]:
        """Looks up those of some values that are not left out."""
        found = {name: self.value(name) for name in names}
        return [value for value in map(found.get, names) if value is not None]

    def run(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Converts nodes in order. An error names the model's node at which it occurs."""
        graph = current_graph()
        for node in nodes:
            if not self.depth or self.is_repeated:
                graph.label = node_label(node)
                graph.operator = re.sub(r"[^a-z0-9]", "", node.op_type.lower()) or "node"
            try:
                require(self.depth < _MAX_DEPTH, "its functions or subgraphs are nested too deeply")
                convert = self._node if self.depth else self._node_once
                results = convert(node, [self.value(name) for name in node.input])
                require(
                    not any(node.output[len(results) :]), f"it has {len(node.output)} outputs, and not {len(results)}"
                )
            except (Error, ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
                if self.depth:
                    raise Error(f"in {node.op_type}, {error}") from error
                known = (self.values.get(name) for name in node.input)
                given = ", ".join(_type_text(x) for x in known if x is not None)
                raise Error(f"cannot compile the node {node_label(node)}, {node.op_type}({given}): {error}") from error
            self.values.update(zip(node.output, results, strict=False))

    def _node_once(self, node: onnx.NodeProto, inputs: list[Operand | None]) -> Sequence[Operand | None]:
        attributes = (attribute.SerializeToString() for attribute in node.attribute)
        key = node.domain, node.op_type, node.overload, *map(bool, node.output), *attributes, tuple(map(id, inputs))
        results = self.folded.get(key) or self._node(node, inputs)
        if all(map(_is_known, (*inputs, *results))) and not any(each.HasField("g") for each in node.attribute):
            self.folded[key] = results
        return results

    def _node(self, node: onnx.NodeProto, inputs: list[Operand | None]) -> Sequence[Operand | None]:
        given = ((a.name, self.attributes.get(a.ref_attr_name) if a.ref_attr_name else a) for a in node.attribute)
        attributes = {name: attribute for name, attribute in given if attribute is not None}
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, inputs, {a.name: a for a in function.attribute_proto} | attributes)
        check_operands(node, inputs)
        if converter := contrib_converter(node, self.opsets):
            keywords = {name: self._attribute(attribute) for name, attribute in attributes.items()}
            converter = for_small_types(node.op_type, converter, inputs, keywords)
            return _convert_contrib(converter, node, inputs, keywords)
        require(is_supported_node(node, self.opsets, {}), "this operator is not supported")
        schema = schema_of(node, self.opsets)
        if not (converter := _converter(schema)):
            defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
            return self._call(self._definition(schema, node, inputs, attributes), inputs, defaults | attributes)
        facts = {"opset": self.opsets[""], "outputs": len(node.output)}
        keywords = {name: self._attribute(attribute) for name, attribute in attributes.items()}
        keywords |= {name: fact for name, fact in facts.items() if name in _keywords(converter)}
        result = for_small_types(node.op_type, converter, inputs, keywords)(*inputs, **keywords)
        return [result] if isinstance(result, Operand) else result

    def _definition(
        self,
        schema: Any,
        node: onnx.NodeProto,
        inputs: Sequence[Operand | None],
        attributes: Mapping[str, AttributeProto],
    ) -> onnx.FunctionProto:
        fixed, varying = schema.function_opset_versions, schema.context_dependent_function_opset_versions
        versions = sorted([*fixed, *varying])
        version = max((n for n in versions if n <= self.opsets[schema.domain]), default=versions[0])
        if version not in varying:
            return _function(schema.get_function_with_opset_version(version))
        names = [name if value is not None else "" for name, value in zip(node.input, inputs, strict=True)]
        own = helper.make_node(node.op_type, names, node.output, domain=node.domain)
        for name, attribute in attributes.items():
            own.attribute.append(attribute)
            own.attribute[-1].name = name
        types = [_type_proto(x) if isinstance(x, LazyArray) else b"" for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, own.SerializeToString(), types)
        require(text, "ONNX has no definition of it for these inputs and attributes")
        return _function(text)

    def _call(
        self, function: onnx.FunctionProto, inputs: Sequence[Operand | None], attributes: Mapping[str, AttributeProto]
    ) -> list[Operand | None]:
        values: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        inner = NodeConverter(
            values, {**self.opsets, **opsets_of(function)}, self.functions, attributes, self.depth + 1
        )
        inner.run(function.node)
        return [inner.value(name) if name in values else None for name in function.output]

    def _subgraph(self, graph: onnx.GraphProto, *inputs: Operand) -> list[Operand]:
        own: dict[str, Any] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        require(len(inputs) <= len(graph.input), f"its body takes {len(graph.input)} inputs, and not {len(inputs)}")
        own |= {info.name: value for info, value in zip(graph.input, inputs, strict=False)}
        builder = current_graph()
        is_repeated = any(condition.loop for condition, _ in builder.guard)
        inner = replace(self, values=ChainMap(own, self.values), depth=self.depth + 1, is_repeated=is_repeated)
        names = [info.name for info in graph.output]
        outer = builder.label, builder.operator
        try:
            inner.run(needed_nodes(graph.node, names))
        finally:
            builder.label, builder.operator = outer
        results = inner.results(names)
        require(not any(isinstance(x, SmallTensor) for x in results), "its body gives a type that is only for storage")
        return results

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
            case AttributeProto.TENSOR:
                return numpy_helper.to_array(value)
            case AttributeProto.SPARSE_TENSOR:
                return dense(value)
            case AttributeProto.GRAPH:
                return Subgraph(partial(self._subgraph, value), value.output)
        return value
