"""Builds the graph of a model for the inputs of one call."""

from collections.abc import Mapping, Sequence

import onnx

from tilewright.errors import Error, require
from tilewright.frontend.onnx.declarations import OnnxModel
from tilewright.frontend.onnx.nodes import NodeConverter, names_read, needed_nodes, opsets_of
from tilewright.frontend.onnx.registry import TensorSequence
from tilewright.frontend.onnx.small_types import SmallTensor, decoded, encoded
from tilewright.graph.measuring import MeasuringGraph
from tilewright.graph.values import Value, as_value
from tilewright.ir.arguments import Array
from tilewright.ir.tensor import Tensor


def add_model(
    graph: MeasuringGraph,
    source: OnnxModel,
    feeds: Mapping[str, Array | Tensor],
    names: Sequence[str],
    open_sizes: Mapping[tuple[str, int], str],
) -> tuple[dict[str, Value], list[Value]]:
    """Adds a model's nodes to the graph that is being built. Returns the value of each feed, and those with `names`.

    `open_sizes` names the symbolic size of some axes of the inputs.
    """
    proto = onnx.ModelProto.FromString(source.structure)
    inputs = {}
    for name, feed in feeds.items():
        graph.label = name
        axes = ((open_sizes.get((name, axis)), extent) for axis, extent in enumerate(feed.shape))
        shape = [graph.sizes.new(size, extent) if size else extent for size, extent in axes]
        inputs[name] = graph.add(None, shape, feed.dtype, array=None if isinstance(feed, Tensor) else feed)
    small = {own.name: own.dtype for own in source.inputs if own.name in inputs and own.is_small}
    given = inputs | {name: decoded(inputs[name], dtype) for name, dtype in small.items() if dtype is not None}
    functions = {(own.domain, own.name, own.overload): own for own in proto.functions}
    scope = NodeConverter({**source.weights, **given}, opsets_of(proto), functions)
    nodes = needed_nodes(proto.graph.node, names)
    last_reads = {name: position for position, node in enumerate(nodes) for name in names_read(node)}
    graph.samples.watch(scope.values, lambda name: last_reads.get(name, -1) >= graph.position)
    for position, node in enumerate(nodes):
        graph.start_node(position)
        scope.run([node])
    for name in names:
        require(scope.values.get(name) is not None, f"no node gives the output {name}")
    declared = {own.name: own.dtype for own in source.outputs}
    outputs = []
    for name, result in zip(names, scope.results(names), strict=True):
        if isinstance(result, TensorSequence):
            raise Error(f"the output {name} is a sequence, but a model's inputs and outputs must be tensors")
        if declared[name] is not None or isinstance(result, SmallTensor):
            problem = f"the output {name} is declared as {declared[name]}, but it is {result.dtype}"
            require(result.dtype == declared[name], problem)
        outputs.append(as_value(encoded(result) if isinstance(result, SmallTensor) else result))
    return inputs, outputs
