"""Compiles one variant of an ONNX model."""

from dataclasses import dataclass, field

import numpy as np

from tilewright.driver.feeds import Feeds, contradiction
from tilewright.driver.machine import Machine
from tilewright.driver.model_variant import ModelVariant, Request, input_kinds
from tilewright.driver.networks import Network
from tilewright.driver.open_sizes import OpenSizes
from tilewright.errors import Error
from tilewright.frontend.onnx.graphs import add_model
from tilewright.frontend.onnx.random import RandomStreams, RunKeys
from tilewright.frontend.onnx.reading import OnnxModel
from tilewright.frontend.translate import translate_routine
from tilewright.graph.appending import append_in_place, growths_of
from tilewright.graph.values import Graph, Value
from tilewright.ir.float_mode import FloatMode
from tilewright.runtime.cuda.device_arrays import on_host


@dataclass(frozen=True)
class OnnxCompiler:
    """Holds a model, and the options that all its variants are compiled with."""

    source: OnnxModel
    machine: Machine
    mode: FloatMode
    across: bool
    progress: bool | None
    keys: RunKeys = field(default_factory=RunKeys)

    def compile(self, request: Request, feeds: Feeds, sizes: OpenSizes) -> ModelVariant:
        """Compiles the model for checked feeds, and for others that differ in the open sizes."""
        feeds = {name: on_host(feed) if isinstance(feed, np.ndarray) else feed for name, feed in feeds.items()}
        names = [*request.outputs, *(output for output, _ in request.carry)]
        graph, inputs, outputs, key = self._graph(names, feeds, sizes)
        extents = {(name, axis): extent for name, value in inputs.items() for axis, extent in enumerate(value.shape)}
        shape_inputs = {
            name: np.asarray(feeds[name]).tobytes() for name, x in inputs.items() if x in graph.shape_inputs
        }
        count = len(request.outputs)
        carried = {
            name: x for (_, name), x in zip(request.carry, outputs[count:], strict=True) if x is not inputs[name]
        }
        growths = growths_of(graph, inputs, carried) if self.machine.is_cpu else {}
        with graph.building():
            for name, growth in growths.items():
                inputs[name], carried[name] = append_in_place(graph, inputs[name], carried[name], growth)
        graph.sizes.expect(sizes.typical)
        given = [*inputs.values(), *([key] if key else [])]
        results = [*outputs[:count], *carried.values()]
        network = Network(self.source.name, graph, given, results, self.machine, self.across, self.progress)
        keys = self.keys if key else None
        return ModelVariant(network, request, input_kinds(feeds), extents, shape_inputs, keys, list(carried), growths)

    def _graph(
        self, names: list[str], feeds: Feeds, sizes: OpenSizes
    ) -> tuple[Graph, dict[str, Value], list[Value], Value | None]:
        """Returns the graph of some outputs, with its inputs, those outputs, and the key of its random numbers."""
        source = self.source
        graph = Graph(self.machine.resolve(()), self.mode, translate_routine)

        def fill() -> tuple[dict[str, Value], list[Value], Value | None]:
            streams = RandomStreams(graph)
            with streams.drawing():
                return *add_model(graph, source, feeds, names, sizes.names), streams.key

        try:
            return graph, *graph.build(fill)
        except Error as error:
            if sizes.names:  # the error, if it remains, then speaks of numbers
                return self._graph(names, feeds, OpenSizes())
            if found := contradiction(source.inputs, feeds):
                raise Error(f"the inputs of {source.name} contradict each other: {found}. {error}") from None
            raise
