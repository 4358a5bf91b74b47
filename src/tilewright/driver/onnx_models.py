"""Checks the inputs of an ONNX model, and compiles the model for them. Importing this module loads `onnx`."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.driver.feeds import Feeds, checked_feed, contradiction
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import Machine
from tilewright.driver.networks import Network
from tilewright.driver.open_sizes import InputAxis, OpenSizes, ShapeHistory, dynamic_axes, single_rows
from tilewright.errors import Error
from tilewright.frontend.onnx.graphs import add_model
from tilewright.frontend.onnx.random import RandomStreams, RunKeys
from tilewright.frontend.onnx.reading import DeclaredTensor, read_model
from tilewright.frontend.translate import translate_routine
from tilewright.graph.values import Graph, Value
from tilewright.ir.arguments import Array
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.index import Index, evaluate
from tilewright.ir.tensor import Tensor
from tilewright.runtime.cuda.device_arrays import as_device_array, on_host
from tilewright.targets.accelerator import Accelerator

_MAX_KEPT = 32
_KEPT_BYTES = 2 << 30
"""Each network has packed weights of its own. Older ones come back from the disk cache."""
_MIN_STREAMED_BYTES = 1 << 20
"""With smaller weights, kernels for many rows serve a single one well enough."""


@dataclass(frozen=True, eq=False)
class ModelVariant:
    """Pairs a network with the outputs and the inputs that it is compiled for."""

    network: Network
    output_names: tuple[str, ...]
    input_kinds: tuple[object, ...]
    extents: Mapping[InputAxis, Index]
    """The extent of each axis of the inputs, in their order."""
    shape_inputs: Mapping[str, bytes]
    """The contents of the inputs whose elements are compiled in, since shapes depend on them."""
    keys: RunKeys | None
    """The source of the network's last input, if it draws random numbers."""

    @cached_property
    def is_fixed(self) -> bool:
        """Says whether it takes inputs of just one shape."""
        return not any(extent.terms for extent in self.extents.values())

    def arguments(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Returns the network's inputs for one run on some checked feeds."""
        return [*feeds.values(), self.keys.new()] if self.keys else list(feeds.values())

    def sizes_for(self, feeds: Feeds) -> tuple[int, ...] | None:
        """Returns the network's sizes for some checked inputs, or None if it cannot run on them."""
        if _input_kinds(feeds) != self.input_kinds:
            return None
        found: dict[Index, int] = {}
        given = (extent for array in feeds.values() for extent in array.shape)
        if any(found.setdefault(own, n) != n for own, n in zip(self.extents.values(), given, strict=True)):
            return None
        values = {own.name: n for own, n in found.items() if own.name}
        if any(evaluate(own, values) != n for own, n in found.items()):
            return None
        for name, content in self.shape_inputs.items():
            if not isinstance(array := feeds[name], np.ndarray) or on_host(array).tobytes() != content:
                return None
        sizes = tuple(values[name] for name in self.network.size_names)
        return sizes if self.network.accepts(sizes) else None


class ModelVariants:
    """Reads a model, and keeps the networks that have been compiled from it."""

    def __init__(
        self,
        given: Any,
        content: Future[bytes] | None,
        machine: Machine,
        mode: FloatMode,
        across: bool,
        progress: bool | None,
    ) -> None:
        self.source = read_model(given, content)
        self.variants: tuple[ModelVariant, ...] = ()
        """The newest comes first."""
        self._machine = machine
        self._mode = mode
        self._across = across
        self._progress = progress
        self._keys = RunKeys()
        self._history = ShapeHistory()
        self._provisional: dict[ModelVariant, Feeds] = {}
        """The variants that runs have compiled for fixed shapes, with such inputs. An open one takes their place."""
        self._weight_bytes = sum(array.nbytes for array in self.source.weights.values())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the networks behind. Where the model arrives, they are compiled again or found in the cache."""
        return vars(self) | {"variants": (), "_provisional": {}}

    def forget(self) -> None:
        """Drops what is compiled, so that the next run looks at the tuning records again."""
        with compiler_lock():
            self.variants = ()
            self._provisional = {}
            self._history = ShapeHistory()

    @property
    def required_inputs(self) -> list[DeclaredTensor]:
        """Returns the inputs that have no default among the weights."""
        return [declared for declared in self.source.inputs if declared.name not in self.source.weights]

    def check_feeds(self, feeds: Mapping[str, Any], runs: bool) -> dict[str, Any]:
        """Returns the feeds in the order of the inputs, and dense. Unless the model `runs`, they may be tensors."""
        name = self.source.name
        known = {declared.name: declared for declared in self.source.inputs}
        required = [declared.name for declared in self.required_inputs]
        if not isinstance(feeds, Mapping):
            kind = type(feeds).__name__
            raise Error(f"the inputs of {name} must be a dict from names to arrays, but they are a {kind}")
        if unknown := [key for key in feeds if key not in known]:
            raise Error(f"{name} has no input {unknown[0]!r}. Its inputs are: {', '.join(required)}.")
        if missing := [key for key in required if key not in feeds]:
            raise Error(f"{name} is missing the input {missing[0]!r}")
        subjects = {key: f"the input {key!r} of {name}" for key in known if key in feeds}
        if self._machine.is_gpu:
            feeds = {key: as_device_array(subject, feeds[key]) for key, subject in subjects.items()}
        return {key: checked_feed(subject, known[key], feeds[key], runs) for key, subject in subjects.items()}

    def serving(self, output_names: Sequence[str] | None, feeds: Feeds) -> tuple[ModelVariant, tuple[int, ...]]:
        """Returns a variant that runs on some checked feeds, with its sizes. A new one opens the sizes that change."""
        names = self._checked_outputs(output_names)
        if found := self._find(names, feeds):
            return found
        with compiler_lock():
            if found := self._find(names, feeds):
                return found
            extents = dynamic_axes(self.source.inputs, feeds)
            single = self._single_rows(feeds)
            axes = [axis for axis in self._history.changing(extents) if axis not in single]
            variant = self._add(names, feeds, axes)
            self._history.add(extents)
            if not axes and not single and not any(call.kernel.job.tuned.winners for call in variant.network.calls):
                self._provisional[variant] = {
                    name: np.array(on_host(np.asanyarray(feed)))
                    if name in variant.shape_inputs
                    else Tensor(feed.shape, feed.dtype)
                    for name, feed in feeds.items()
                }
            return variant, variant.sizes_for(feeds) or ()

    def specialize(self, output_names: Sequence[str] | None, feeds: Feeds, is_dynamic: bool) -> ModelVariant:
        """Returns the variant for just the shapes of some checked feeds, or the one that leaves all others open."""
        names = self._checked_outputs(output_names)
        with compiler_lock():
            if is_dynamic:
                return self._add(names, feeds, list(dynamic_axes(self.source.inputs, feeds)))
            fitting = (each for each in self._with_outputs(names) if each.sizes_for(feeds) is not None)
            variant = next((each for each in fitting if each.is_fixed), None) or self._add(names, feeds, [])
            self._provisional.pop(variant, None)
            return variant

    def _checked_outputs(self, wanted: Sequence[str] | None) -> tuple[str, ...]:
        known = [declared.name for declared in self.source.outputs]
        if not isinstance(wanted, list | tuple | None):
            raise Error(f"the outputs must be a list of names, or None for all, but they are {wanted!r}")
        if unknown := [name for name in wanted or () if name not in known]:
            raise Error(f"{self.source.name} has no output {unknown[0]!r}. Its outputs are: {', '.join(known)}.")
        return tuple(wanted or known)

    def _with_outputs(self, names: tuple[str, ...]) -> list[ModelVariant]:
        return [each for each in self.variants if each.output_names == names]

    def _single_rows(self, feeds: Feeds) -> list[InputAxis]:
        """Returns the axes that a variant should fix at 1, since its weights are then streamed and not reused."""
        return single_rows(dynamic_axes(self.source.inputs, feeds)) if self._weight_bytes >= _MIN_STREAMED_BYTES else []

    def _find(self, names: tuple[str, ...], feeds: Feeds) -> tuple[ModelVariant, tuple[int, ...]] | None:
        for variant in self._with_outputs(names):
            sizes = variant.sizes_for(feeds)
            if sizes is not None and not (
                1 in sizes and any(variant.extents[n].terms for n in self._single_rows(feeds))
            ):
                return variant, sizes
        return None

    def _add(self, names: tuple[str, ...], feeds: Feeds, axes: Collection[InputAxis]) -> ModelVariant:
        """Compiles a variant with some open axes. Those with fewer sizes are preferred to it, and then newer ones."""
        feeds = {name: on_host(feed) if isinstance(feed, np.ndarray) else feed for name, feed in feeds.items()}
        has_sizes = not isinstance(self._machine.resolve(()), Accelerator)
        variant = self._compile(names, feeds, self._history.opened(feeds, axes if has_sizes else []))
        covered = [each for each, own in self._provisional.items() if variant.sizes_for(own) is not None]
        kept = [each for each in self.variants if each not in covered or each.output_names != names]
        newest = (variant, *kept)[: min(_MAX_KEPT, _KEPT_BYTES // (self._weight_bytes + 1) + 2)]
        self.variants = tuple(sorted(newest, key=lambda each: len(each.network.size_names)))
        self._provisional = {each: own for each, own in self._provisional.items() if each in newest}
        return variant

    def _compile(self, names: tuple[str, ...], feeds: Feeds, sizes: OpenSizes) -> ModelVariant:
        source = self.source
        graph = Graph(self._machine.resolve(()), self._mode, translate_routine)

        def fill() -> tuple[dict[str, Value], list[Value], Value | None]:
            streams = RandomStreams(graph)
            with streams.drawing():
                return *add_model(graph, source, feeds, names, sizes.names), streams.key

        try:
            inputs, outputs, key = graph.build(fill)
        except Error as error:
            if sizes.names:  # the error, if it remains, then speaks of numbers
                return self._compile(names, feeds, OpenSizes())
            if found := contradiction(source.inputs, feeds):
                raise Error(f"the inputs of {source.name} contradict each other: {found}. {error}") from None
            raise
        graph.sizes.expect(sizes.typical)
        settings = self._machine, self._across, self._progress
        network = Network(source.name, graph, [*inputs.values(), *([key] if key else [])], outputs, *settings)
        extents = {(name, axis): extent for name, value in inputs.items() for axis, extent in enumerate(value.shape)}
        shape_inputs = {
            name: np.asarray(feeds[name]).tobytes() for name in inputs if inputs[name] in graph.shape_inputs
        }
        return ModelVariant(network, names, _input_kinds(feeds), extents, shape_inputs, self._keys if key else None)


def _input_kinds(feeds: Feeds) -> tuple[object, ...]:
    return tuple((name, len(array.shape), array.dtype) for name, array in feeds.items())
