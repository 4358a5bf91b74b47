"""Defines `tw.load_onnx`, the model that it returns, and what is compiled from that model for some inputs."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

import numpy as np

from tilewright.api.streams import Stream
from tilewright.driver.feeds import Shapes, shapes_of
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import Machine, Simulate
from tilewright.driver.model_variant import ModelVariant, Request
from tilewright.driver.onnx_models import ModelVariants
from tilewright.errors import Error, require
from tilewright.frontend.onnx.declarations import DeclaredTensor
from tilewright.ir.arguments import Array
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.intrinsic import Intrinsic
from tilewright.runtime.instructions import SizesRefused
from tilewright.targets.accelerator import Accelerator

if TYPE_CHECKING:
    from tilewright.api.kernel import Kernel
    from tilewright.driver.networks import Network
    from tilewright.reports.model import ModelReport

# ruff: noqa: PLC0415 (a model from the cache runs without the compiler, which reports and exports need)


class CompiledModel:
    """Runs a model for some of its outputs and for inputs of certain shapes. `Model.compile` returns one."""

    def __init__(self, model: ModelVariants, variant: ModelVariant) -> None:
        self._model = model
        self._variant = variant

    @property
    def _network(self) -> "Network":
        """Returns the network with its graph, which from now on is also the one that runs."""
        self._variant = self._model.with_graph(self._variant)
        return cast("Network", self._variant.network)

    @property
    def report(self) -> "ModelReport":
        """Returns what the compiler did to the model."""
        from tilewright.reports.model import ModelReport

        network = self._network
        return ModelReport(network.name, network.calls, network.program.arena_bytes, network.graph)

    @cached_property
    def kernels(self) -> list["Kernel"]:
        """Returns the kernels that a run calls, in order."""
        from tilewright.api.kernel import Kernel

        return [Kernel(call.kernel) for call in self._network.calls]

    def __call__(self, feeds: Mapping[str, Any]) -> list[Array]:
        """Returns the outputs for inputs like those compiled for. Sizes from their data may need another variant."""
        arrays, sizes = self._inputs(feeds)
        try:
            return self._variant.run(arrays, sizes, None)
        except SizesRefused:
            return self._model.serve(self._variant.request, arrays, ModelVariant.run)

    def profile(self, feeds: Mapping[str, Any], runs: int = 10) -> "ModelReport":
        """Returns the report with the median time of each kernel, or with its counts on an accelerator's simulator."""
        if type(runs) is not int or runs < 1:
            raise Error(f"runs must be a positive integer, but it is {runs!r}")
        if isinstance(target := self._network.graph.target, Accelerator) and target.simulated:
            return replace(self.report, counts=self._counts(feeds, target))
        seconds = np.zeros((runs + 1, len(self._network.calls)))
        inputs = self._inputs(feeds)
        for row in seconds:
            self._variant.run(*inputs, None, row)
        sizes = dict(zip(self._network.size_names, inputs[1], strict=True))
        return replace(self.report, seconds=np.median(seconds[1:], axis=0).tolist(), sizes=sizes)

    def export(self, folder: str | os.PathLike[str], *, cpu: str | None = None, name: str | None = None) -> list[Path]:
        """Writes the model as C, as `Kernel.export` does. The function takes the inputs and then the outputs."""
        from tilewright.driver.export import export_network

        variant = self._variant
        with compiler_lock():
            return export_network(self._network, variant.request.outputs, variant.shape_inputs, folder, cpu, name)

    def __repr__(self) -> str:
        return f"<compiled model {self._network.name} of {len(self._network.calls)} kernels>"

    def _counts(self, feeds: Mapping[str, Any], target: Accelerator) -> list[dict[str, float]]:
        """Runs once on the simulator. A kernel on the host, or in a branch that is not taken, has no counts."""
        require(
            target.language == "pipes", f"{target.name} has no profile in Pallas's interpreter, which counts nothing"
        )
        seconds = np.zeros(len(self._network.calls))
        self._variant.run(*self._inputs(feeds), None, seconds)
        calls = zip(self._network.calls, self.kernels, seconds, strict=True)
        return [kernel.counts if has_run and not call.refusal else {} for call, kernel, has_run in calls]

    def _inputs(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Array], tuple[int, ...]]:
        arrays = self._model.check_feeds(feeds, runs=True)
        if (sizes := self._variant.sizes_for(arrays)) is None:
            raise Error(f"{self._model.source.name} is compiled for other inputs than these. Its run method takes any.")
        return arrays, sizes


class CompiledForEachShape(CompiledModel):
    """Runs a model with a variant for each shape of its inputs. The report and the kernels are those of the first."""

    def __init__(self, model: ModelVariants, first: ModelVariant, declared: Collection[Shapes] | None) -> None:
        super().__init__(model, first)
        self._declared = declared
        """The shapes that it takes. Without any, it compiles for each new one as it comes."""

    def __call__(self, feeds: Mapping[str, Any]) -> list[Array]:
        return self._model.serve(self._variant.request, self._checked(feeds), ModelVariant.run)

    def profile(self, feeds: Mapping[str, Any], runs: int = 10) -> "ModelReport":
        """Returns the profile of the variant for these inputs."""
        variant = self._model.specialize(self._variant.request, self._checked(feeds), False)
        return CompiledModel(self._model, variant).profile(feeds, runs)

    def export(self, folder: str | os.PathLike[str], *, cpu: str | None = None, name: str | None = None) -> list[Path]:
        """Refuses, since exported code would take only one of the shapes."""
        raise Error(f"{self._model.source.name} has other kernels for each shape. Compile and export each by itself.")

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        arrays = self._model.check_feeds(feeds, runs=True)
        if self._declared is not None and (shapes := shapes_of(arrays)) not in self._declared:
            given = ", ".join(f"{name} of the shape {shape}" for name, shape in shapes)
            name = self._model.source.name
            raise Error(f"the sizes that {name} is compiled for do not cover {given}. Its run method takes any.")
        return arrays


class Model:
    """Runs an ONNX model, and compiles it as the shapes of its inputs require. `tw.load_onnx` returns one."""

    def __init__(self, model: ModelVariants) -> None:
        self._model = model
        self._compiled: WeakValueDictionary[ModelVariant, CompiledModel] = WeakValueDictionary()

    @property
    def inputs(self) -> list[DeclaredTensor]:
        """Returns the inputs that a run must be given, each with its `name`, `dtype` and `shape`."""
        return self._model.required_inputs

    @property
    def outputs(self) -> list[DeclaredTensor]:
        """Returns the outputs, each with its `name`, `dtype` and `shape`."""
        return list(self._model.source.outputs)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Array]:
        """Returns the outputs with these names, or all of them. Several threads may call it at once."""
        arrays = self._model.check_feeds(feeds, runs=True)
        return self._model.serve(Request(self._model.check_outputs(output_names)), arrays, ModelVariant.run)

    def stream(self, carry: Mapping[str, str], initial: Mapping[str, Any]) -> Stream:
        """Starts a series of runs in which outputs feed inputs, as `carry` maps them, from their `initial` values."""
        return Stream(self._model, carry, initial)

    def compile(
        self,
        feeds: Mapping[str, Any],
        output_names: Sequence[str] | None = None,
        *,
        dynamic: bool = False,
        sizes: Mapping[str, Collection[int]] | None = None,
    ) -> CompiledModel:
        """Compiles the model for just these shapes, or with `dynamic` for all that it allows, without running it.

        With `sizes`, such as `{"batch": [1, 8]}`, it is also compiled for each combination of those values.
        A `tw.Tensor` may stand for an input whose elements no shape depends on.
        """
        arrays = self._model.check_feeds(feeds, runs=False)
        request = Request(self._model.check_outputs(output_names))
        require(not dynamic or sizes is None, "pass either dynamic=True or sizes, but not both")
        declared = None if sizes is None else self._model.specialize_all(request, arrays, sizes)
        variant = self._model.specialize(request, arrays, dynamic)
        if declared or (dynamic and not self._model.opens_sizes):
            return CompiledForEachShape(self._model, variant, declared)
        return self._compiled.setdefault(variant, CompiledModel(self._model, variant))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._model,)

    def __repr__(self) -> str:
        return f"<model {self._model.source.name}({', '.join(declared.name for declared in self.inputs)})>"

    def _forget(self) -> None:
        self._model.forget()


def load_onnx(
    model: str | os.PathLike[str] | bytes | Any,
    /,
    *,
    target: str | Accelerator = "cpu",
    simulate: Simulate = False,
    intrinsics: Sequence[Intrinsic] = (),
    tf32: bool = False,
    strict: bool = False,
    fastmath: bool = False,
    precision: str = "float32",
    layouts: str = "graph",
    progress: bool | None = None,
) -> Model:
    """Reads an ONNX model from a path, bytes or a `ModelProto`. It is compiled when it is first run.

    `strict=True` rewrites no arithmetic, and `fastmath=True` allows rewrites that can lose accuracy or overflow.
    With `precision="bfloat16"`, products and convolutions round their factors, if the target has instructions for that.
    With `layouts="operator"`, each kernel converts from and to the model's own layouts. The progress bar is shown by
    default only in a terminal or a notebook.
    """
    machine = Machine(target, simulate, cast(tuple[Intrinsic, ...], intrinsics), tf32)
    mode = FloatMode(strict, fastmath, precision, flushes=precision == "bfloat16")
    if layouts not in ("graph", "operator"):
        raise Error(f"layouts must be 'graph' or 'operator', but it is {layouts!r}")
    return Model(ModelVariants(model, machine, mode, layouts == "graph", progress))
