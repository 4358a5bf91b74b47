"""Compiles consecutive nodes of a PyTorch graph into one network, and runs that on tensors."""

import logging
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.arrays.movement import transpose
from tilewright.arrays.shapes import expected
from tilewright.driver.checksums import Checksums
from tilewright.driver.machine import Machine
from tilewright.driver.networks import Network
from tilewright.driver.open_sizes import typical_extent
from tilewright.driver.torch_layouts import DenseInputs, ResultLayout, dense, input_order, inverse
from tilewright.errors import BoundsError, Error, require
from tilewright.frontend.torch.nodes import NodeRun
from tilewright.frontend.torch.registry import element_type
from tilewright.frontend.torch.symbols import NumberBinding, Symbols
from tilewright.frontend.torch.tracing import Tracer
from tilewright.frontend.torch.updates import in_place
from tilewright.frontend.translate import translate_routine
from tilewright.graph.values import Graph, Value, as_value, current_graph
from tilewright.ir.float_mode import FloatMode
from tilewright.runtime.tensors import array_of

Values = MutableMapping[Node, Any]

logger = logging.getLogger("tilewright.fallback")


@dataclass(frozen=True)
class ExampleCall:
    """Holds the call that a run is compiled for, and says how its inputs are to be treated."""

    run: NodeRun
    eager: Values
    """The inputs, and the outputs as eager mode computes them."""
    numbers: Sequence[Sequence[Any]]
    """The values of the symbols in this call, and then in some earlier ones."""
    weights: Collection[Node]
    """The inputs that are compiled in."""
    updated: Mapping[Node, Node]
    """The outputs that may take over the memory of an input, each with that input."""


@dataclass(frozen=True)
class TorchNetwork:
    """Runs a network on PyTorch's tensors."""

    network: Network
    """The network that computes the results, and checks the conditions under which eager mode raises."""
    inputs: DenseInputs
    numbers: NumberBinding
    results: Mapping[Node, ResultLayout]
    checksums: Checksums
    like: torch.Tensor
    """A tensor on the device of the results."""

    def sizes(self, numbers: Sequence[Any]) -> tuple[int, ...] | None:
        """Returns the network's sizes for some values of the symbols, or None if it is compiled for others."""
        if not numbers:
            return ()
        sizes = self.numbers.sizes(numbers)
        return sizes if sizes is not None and self.network.accepts(sizes) else None

    def run(
        self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], sizes: tuple[int, ...], values: Values
    ) -> bool:
        """Adds its outputs to the values, unless eager mode would raise. Returns whether it has."""
        try:
            found = self.network.run(self.inputs(tensors) + self.numbers.inputs(numbers), sizes, like=self.like)
        except BoundsError:
            return False
        except Error as error:
            if self.like.is_cpu or not torch.cuda.is_current_stream_capturing():
                raise
            logger.warning("A graph runs in PyTorch, since %s", error)
            return False
        values.update(zip(self.results, map(ResultLayout.tensor, self.results.values(), found), strict=True))
        return True


def compile_run(call: ExampleCall, mode: FloatMode, machine: Machine, convolving: Machine) -> TorchNetwork | None:
    """Compiles a run, or warns and returns None if that is not possible. Convolutions have a machine of their own."""
    graph = Graph(machine.resolve(()), mode, translate_routine)
    results = {node: ResultLayout(call.eager[node]) for node in call.run.outputs}
    try:
        with _disable_current_modes():
            tracer, fed, outputs = graph.build(lambda: _trace(call, results))
    except Error as error:
        logger.warning("A graph runs in PyTorch for these shapes, since at %s %s.", graph.label, error)
        return None
    flags = [as_value(tracer.notes.failed)] if tracer.notes.failed else []
    read = set(graph.behind([*flags, *outputs.values()]))
    if any(value.overwrites in read for value in outputs.values()):  # something still needs the old contents
        unread = {new: old for new, old in call.updated.items() if fed.get(old) not in read}
        return compile_run(replace(call, updated=unread), mode, machine, convolving)
    graph.sizes.expect(tracer.symbols.typical(typical_extent))
    network = Network(
        "graph",
        graph,
        [*fed.values(), *tracer.symbols.inputs.values()],
        list(outputs.values()),
        machine,
        across=True,
        progress=None,
        flags=flags,
        own_machines={"convolution": convolving},
    )
    tensors = [call.eager[node] for node in call.run.tensors]
    return TorchNetwork(
        network,
        DenseInputs(tensors, [n for n, node in enumerate(call.run.tensors) if node in fed]),
        tracer.symbols.binding(network.size_names),
        results,
        Checksums(tensors, [n for n, node in enumerate(call.run.tensors) if node not in fed]),
        torch.empty(0, device=call.run.device),
    )


def _trace(
    call: ExampleCall, results: Mapping[Node, ResultLayout]
) -> tuple[Tracer, dict[Node, Value], dict[Node, Value]]:
    """Builds the current graph. Also returns its inputs and outputs, whose axes are in memory order."""
    graph = current_graph()
    tracer = Tracer(Symbols(call.run.symbols, call.numbers))
    fed = {}
    for node in (*call.run.tensors, *call.run.outputs):
        graph.label = node.name
        example, tensor = node.meta["val"], call.eager[node]
        traced = example.dtype, tuple(map(expected, tracer.symbols.shape(example)))
        require(traced == (tensor.dtype, tensor.shape), "a tensor has another type or shape than the one traced")
        require(tensor.device == call.run.device, "a weight has moved to another device")
    for node in call.run.tensors:
        graph.label = node.name
        order = input_order(tensor := call.eager[node])
        if node in call.weights:
            stored = graph.constant(array_of(dense(tensor.detach())).copy())
        else:
            shape = tracer.symbols.shape(node.meta["val"])
            stored = fed[node] = graph.add(None, [shape[n] for n in order], element_type(tensor.dtype))
        tracer.values[node] = transpose(stored, inverse(order))
    for node in call.run.nodes:
        tracer.add(node)
        if (old := call.updated.get(node)) in fed and call.eager[old].is_contiguous() and results[node].is_plain:
            tracer.values[node] = in_place(tracer.values[node], fed[old], tracer.notes)
    outputs = {node: transpose(as_value(tracer.values[node]), layout.order) for node, layout in results.items()}
    return tracer, fed, outputs
