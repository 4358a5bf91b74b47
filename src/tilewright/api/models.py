"""`tw.load_onnx`: a model, and what is compiled from it for the inputs that it gets."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.api.kernel import Kernel
from tilewright.driver.export import array_formal, formal_names, save, start
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import Machine
from tilewright.driver.networks import Network
from tilewright.errors import Error
from tilewright.graph.values import Graph, Value
from tilewright.ir.calls import Array
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.tensor import Tensor
from tilewright.reports.model import ModelReport
from tilewright.targets.accelerator import Accelerator

if TYPE_CHECKING:
    from tilewright.frontend.onnx.reading import Declared, Source

Feeds = Mapping[str, Any]

_MAX_KEPT = 32
_KEPT_BYTES = 2 << 30
"""Each compiled model has packed weights of its own. Older ones come back from the disk cache."""


@dataclass(frozen=True, repr=False)
class CompiledModel:
    """Made by `Model.compile`, for some outputs and for inputs of certain shapes."""

    _source: "Source"
    _network: Network
    _signature: tuple[object, ...]
    _steering: Mapping[str, bytes]
    """The inputs whose elements are compiled in."""
    _outputs: Sequence[str]

    @property
    def report(self) -> ModelReport:
        return ModelReport(self._network.name, self._network.stops, self._network.arena_bytes)

    @property
    def kernels(self) -> list[Kernel]:
        """Those that a run calls, in order."""
        return [stop.kernel for stop in self._network.stops]

    def __call__(self, feeds: Feeds) -> list[Array]:
        return self._network.run(self._admitted(feeds))

    def profile(self, feeds: Feeds, runs: int = 10) -> ModelReport:
        """The report with the median time of each kernel."""
        if type(runs) is not int or runs < 1:
            raise Error(f"runs must be a positive integer, but it is {runs!r}")
        inputs, seconds = self._admitted(feeds), np.zeros((runs + 1, len(self._network.stops)))
        for row in seconds:
            self._network.run(inputs, row)
        return replace(self.report, seconds=np.median(seconds[1:], axis=0).tolist())

    def export(self, folder: str | os.PathLike[str], *, cpu: str | None = None, name: str | None = None) -> list[Path]:
        """As a kernel's. The function takes the inputs and then the outputs."""
        network, names = self._network, formal_names()
        bundle, target = start(names.new(Path(network.name).stem) if name is None else name, cpu)

        def formal(label: str, value: Value, is_written: bool) -> str:
            return array_formal(bundle, names, label, value.dtype, ", ".join(map(str, value.shape)), is_written)

        inputs = {value.label: formal(value.label, value, False) for value in network.inputs}
        outputs = [formal(label, value, True) for label, value in zip(self._outputs, network.outputs, strict=True)]
        for label, content in self._steering.items():
            bundle.checks.append(f"!memcmp({inputs[label]}, {bundle.add_weights(content)}, {len(content)})")
        with compiler_lock():
            network.export(bundle, target, list(inputs.values()), outputs)
        return save(bundle, folder)

    def __repr__(self) -> str:
        return f"<compiled model {self._network.name} of {len(self._network.stops)} kernels>"

    def _fits(self, arrays: Mapping[str, Array | Tensor]) -> bool:
        given = ((arrays[name], known) for name, known in self._steering.items())
        return _signature(arrays) == self._signature and all(
            isinstance(a, np.ndarray) and a.tobytes() == b for a, b in given
        )

    def _admitted(self, feeds: Feeds) -> list[Any]:
        if not self._fits(arrays := _arrays(self._source, feeds, runs=True)):
            raise Error(f"{self._network.name} is compiled for other inputs than these. Its run method takes any.")
        return list(arrays.values())


def _signature(arrays: Mapping[str, Array | Tensor]) -> tuple[object, ...]:
    return tuple((name, array.shape, array.dtype) for name, array in arrays.items())


class Model:
    """Made by `tw.load_onnx`. A run compiles it for the shapes of its inputs, unless that has been done."""

    def __init__(
        self, source: "Source", machine: Machine, mode: FloatMode, across: bool, progress: bool | None
    ) -> None:
        self._mode = mode
        self._source, self._machine, self._across, self._progress = source, machine, across, progress
        self._compiled: tuple[tuple[tuple[str, ...], CompiledModel], ...] = ()
        """Newest first, each with the names of its outputs."""

    @property
    def inputs(self) -> list["Declared"]:
        """Those that a run must be given, each with its `name`, `dtype` and `shape`."""
        return [declared for declared in self._source.inputs if declared.name not in self._source.weights]

    @property
    def outputs(self) -> list["Declared"]:
        return list(self._source.outputs)

    def run(self, output_names: Sequence[str] | None, feeds: Feeds) -> list[Array]:
        """The outputs with these names, or all of them. It may be called from several threads."""
        arrays: dict[str, Any] = _arrays(self._source, feeds, runs=True)
        return self._specialize(self._names(output_names), arrays)._network.run(list(arrays.values()))

    def compile(self, feeds: Feeds, output_names: Sequence[str] | None = None) -> CompiledModel:
        """Compiles without running. A `tw.Tensor` may stand for an input that no shape depends on."""
        return self._specialize(self._names(output_names), _arrays(self._source, feeds, runs=False))

    def __repr__(self) -> str:
        return f"<model {self._source.name}({', '.join(declared.name for declared in self.inputs)})>"

    def _forget(self) -> None:
        """Drops what is compiled, so that the next run looks at the tuning records again."""
        with compiler_lock():
            self._compiled = ()

    def _names(self, wanted: Sequence[str] | None) -> tuple[str, ...]:
        known = [declared.name for declared in self._source.outputs]
        if not isinstance(wanted, list | tuple | None):
            raise Error(f"the outputs must be a list of names, or None for all, but they are {wanted!r}")
        if unknown := [name for name in wanted or () if name not in known]:
            raise Error(f"{self._source.name} has no output {unknown[0]!r}. Its outputs are: {', '.join(known)}.")
        return tuple(wanted or known)

    def _specialize(self, names: tuple[str, ...], arrays: Mapping[str, Array | Tensor]) -> CompiledModel:
        def find() -> CompiledModel | None:
            return next((known for own, known in self._compiled if own == names and known._fits(arrays)), None)

        if found := find():
            return found
        with compiler_lock():
            if not (found := find()):
                found = self._build(names, arrays)
                weights = sum(array.nbytes for array in self._source.weights.values())
                self._compiled = (
                    (names, found),
                    *self._compiled[: min(_MAX_KEPT, _KEPT_BYTES // (weights + 1) + 2) - 1],
                )
            return found

    def _build(self, names: Sequence[str], arrays: Mapping[str, Array | Tensor]) -> CompiledModel:
        graphs = import_module("tilewright.frontend.onnx.graphs")
        graph = Graph(self._machine.is_cpu, self._mode)
        inputs, outputs = graphs.add_model(graph, self._source, arrays, names)
        settings = self._machine, self._across, self._progress
        network = Network(self._source.name, graph, list(inputs.values()), outputs, *settings)
        steering = {name: value.array.tobytes() for name, value in inputs.items() if value in graph.steering}
        return CompiledModel(self._source, network, _signature(arrays), steering, names)


def _arrays(source: "Source", feeds: Feeds, runs: bool) -> dict[str, Array | Tensor]:
    """In the order of the inputs, checked and dense."""
    name, known = source.name, {declared.name: declared for declared in source.inputs}
    needed = [key for key in known if key not in source.weights]
    if not isinstance(feeds, Mapping):
        raise Error(f"the inputs of {name} must be a dict from names to arrays, but they are a {type(feeds).__name__}")
    if unknown := [key for key in feeds if key not in known]:
        raise Error(f"{name} has no input {unknown[0]!r}. Its inputs are: {', '.join(needed)}.")
    if missing := [key for key in needed if key not in feeds]:
        raise Error(f"{name} is missing the input {missing[0]!r}")
    return {
        key: _fed(f"the input {key!r} of {name}", own, feeds[key], runs) for key, own in known.items() if key in feeds
    }


def _fed(subject: str, declared: "Declared", value: Any, runs: bool) -> Array | Tensor:
    if isinstance(value, np.ma.MaskedArray) or not isinstance(value, np.ndarray | np.generic | Tensor):
        raise Error(f"{subject} must be a plain NumPy array, but it is of type {type(value).__name__}")
    if isinstance(value, Tensor) and runs:
        raise Error(f"{subject} is a tw.Tensor, which only .compile() takes")
    if declared.dtype is not None and value.dtype != declared.dtype:
        raise Error(f"{subject} must be of type {declared.dtype}, but it is {value.dtype}")
    if (wanted := declared.shape) is not None and (
        len(wanted) != len(value.shape)
        or any(type(n) is int and n != m for n, m in zip(wanted, value.shape, strict=True))
    ):
        extents = ", ".join(str("any" if n is None else n) for n in wanted)
        raise Error(f"{subject} must have the shape ({extents}), but it has {value.shape}")
    return value if isinstance(value, Tensor) else np.require(np.asarray(value), requirements=["C", "A"])


def load_onnx(
    model: str | os.PathLike[str] | bytes | Any,
    /,
    *,
    target: str | Accelerator = "cpu",
    simulate: bool = False,
    tf32: bool = False,
    strict: bool = False,
    fastmath: bool = False,
    layouts: str = "graph",
    progress: bool | None = None,
) -> Model:
    """Reads an ONNX model from a path, bytes or a `ModelProto`. It is compiled when it is first run.

    `strict=True` rewrites no arithmetic, and `fastmath=True` allows rewrites that can lose accuracy or overflow.
    With `layouts="operator"`, each kernel converts from and to the model's own layouts. The progress bar is shown by
    default only in a terminal or a notebook.
    """
    machine = Machine(target, simulate, (), tf32)
    mode = FloatMode(strict, fastmath)
    if layouts not in ("graph", "operator"):
        raise Error(f"layouts must be 'graph' or 'operator', but it is {layouts!r}")
    try:
        reading = import_module("tilewright.frontend.onnx.reading")
    except ModuleNotFoundError as error:
        raise Error(f'models need the package {error.name}. Install it with the extra "onnx" of tilewright.') from None
    return Model(reading.read_model(model), machine, mode, layouts == "graph", progress)
