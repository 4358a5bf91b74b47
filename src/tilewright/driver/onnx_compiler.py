"""Compiles one variant of an ONNX model. Importing this module loads `onnx` and the whole compiler."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.auto.options import Options
from tilewright.driver.feeds import Feeds, contradiction
from tilewright.driver.jobs import automatic_job
from tilewright.driver.machine import HOST, Machine
from tilewright.driver.model_variant import Attempts, ModelVariant, Request, RunKeys, input_kinds
from tilewright.driver.networks import Network
from tilewright.driver.open_sizes import OpenSizes
from tilewright.driver.pipeline import compile_kernel
from tilewright.errors import Error
from tilewright.frontend.onnx.declarations import OnnxModel
from tilewright.frontend.onnx.graphs import add_model
from tilewright.frontend.onnx.random import KEY_LABEL, RandomStreams
from tilewright.frontend.translate import translate_routine
from tilewright.graph.appending import append_in_place, growths_of
from tilewright.graph.loop_hints import LoopingGraph
from tilewright.graph.values import Value
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.program import Program, Size
from tilewright.ir.tensor import Tensor
from tilewright.runtime.cuda.device_arrays import on_host
from tilewright.runtime.interface import Interface, signature_of
from tilewright.runtime.weights import WeightStore


@dataclass(frozen=True)
class OnnxCompiler:
    """Holds a model, and the options that all its variants are compiled with."""

    source: OnnxModel
    machine: Machine
    mode: FloatMode
    across: bool
    progress: bool | None
    store: WeightStore
    keys: RunKeys

    def compile(self, request: Request, feeds: Feeds, sizes: OpenSizes, attempts: Attempts) -> ModelVariant:
        """Compiles the model for checked feeds, and for others that differ in the open sizes."""
        feeds = {name: on_host(feed) if isinstance(feed, np.ndarray) else feed for name, feed in feeds.items()}
        names = [*request.outputs, *(output for output, _ in request.carry)]
        graph, inputs, outputs, key = self._graph(names, feeds, sizes, attempts)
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
        if attempts.is_unstable:  # the kernels before a size then do not depend on what follows it
            for value in graph.behind([x for x in graph.sizes.measured.values() if x is not None]):
                value.is_stored = True
        settings = self.machine, self.across and not attempts.is_unstable, self.progress
        network = Network(self.source.name, graph, given, results, *settings, store=self.store)
        small = {own.name: np.dtype(own.dtype) for own in self.source.outputs if own.is_small}
        return ModelVariant(
            network,
            request,
            input_kinds(feeds),
            extents,
            shape_inputs,
            self.keys if key else None,
            list(carried),
            growths,
            measures=bool(graph.sizes.measured.keys() - graph.sizes.varying),
            example={
                name: np.array(x) if name in shape_inputs else Tensor(x.shape, x.dtype) for name, x in feeds.items()
            },
            open_sizes=sizes,
            found=graph.found,
            is_tuned=any(call.kernel.job.tuned.winners for call in network.calls),
            small_outputs={n: small[name] for n, name in enumerate(request.outputs) if name in small},
        )

    def _graph(
        self, names: list[str], feeds: Feeds, sizes: OpenSizes, attempts: Attempts
    ) -> tuple[LoopingGraph, dict[str, Value], list[Value], Value | None]:
        """Returns the graph of some outputs, with its inputs, those outputs, and the key of its random numbers."""
        source = self.source
        target = self.machine.resolve(())
        changing = {*sizes.inputs, KEY_LABEL}
        graph = LoopingGraph(target, self.mode, translate_routine, _run_on_host, changing, attempts.found)

        def fill() -> tuple[dict[str, Value], list[Value], Value | None]:
            streams = RandomStreams(graph, lambda: attempts.key)
            with streams.drawing():
                return *add_model(graph, source, feeds, names, sizes.names), streams.key

        try:
            return graph, *graph.build(fill)
        except Error as error:
            if sizes.names:  # the error, if it remains, then speaks of numbers
                return self._graph(names, feeds, OpenSizes(), attempts)
            if found := contradiction(source.inputs, feeds):
                raise Error(f"the inputs of {source.name} contradict each other: {found}. {error}") from None
            raise


def _run_on_host(program: Program, *arguments: Any) -> None:
    """Compiles loops as they are written, and runs them. The hints are left out of the cache's key."""
    program = replace(program, sizes=tuple(Size(name, 2) for name in program.hints))
    signature = signature_of(program)
    kernel = compile_kernel(automatic_job(program, HOST, (), Options(as_written=True)), Interface(signature), {})
    kernel.run(kernel.bind(signature.bind(*arguments).arguments))
