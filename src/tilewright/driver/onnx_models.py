"""Keeps the variants of an ONNX model, and decides when to compile another. Importing this module loads `onnx`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.driver.feeds import Feeds, checked_feed
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import Machine
from tilewright.driver.model_variant import Attempts, ModelVariant, Request
from tilewright.driver.onnx_compiler import OnnxCompiler
from tilewright.driver.open_sizes import InputAxis, OpenSizes, ShapeHistory, dynamic_axes, single_rows
from tilewright.errors import Error, require
from tilewright.frontend.onnx.random import RunKeys
from tilewright.frontend.onnx.reading import read_model
from tilewright.ir.arguments import Array
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.tensor import Tensor
from tilewright.runtime.cuda.device_arrays import as_device_array, on_host
from tilewright.runtime.instructions import SizesRefused

Run = Callable[[ModelVariant, dict[str, Array], tuple[int, ...], Attempts], list[Array]]

_MAX_COMPILES = 8
"""The most variants that one run compiles."""
_MAX_KEPT = 32
_KEPT_BYTES = 2 << 30
"""Each network has packed weights of its own. Older ones come back from the disk cache."""
_MIN_STREAMED_BYTES = 1 << 20
"""With smaller weights, kernels for many rows serve a single one well enough."""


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
        self.source = source = read_model(given, content)
        self.variants: tuple[ModelVariant, ...] = ()
        """Those with fewer sizes come first, and then the newer ones."""
        self.required_inputs = [declared for declared in source.inputs if declared.name not in source.weights]
        """The inputs that have no default among the weights."""
        self._inputs = {own.name: (f"the input {own.name!r} of {source.name}", own) for own in source.inputs}
        self._machine = machine
        self._compiler = OnnxCompiler(source, machine, mode, across, progress)
        self._history = ShapeHistory()
        self._changing_inputs: set[str] = set()
        """The inputs that were compiled in, and have changed since."""
        self._provisional: dict[ModelVariant, Feeds] = {}
        """The variants that runs have compiled for fixed shapes, with such inputs. An open one takes their place."""
        self._weight_bytes = sum(array.nbytes for array in source.weights.values())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the networks behind. Where the model arrives, they are compiled again or found in the cache."""
        return vars(self) | {"variants": (), "_provisional": {}}

    def forget(self) -> None:
        """Drops what is compiled, so that the next run looks at the tuning records again."""
        with compiler_lock():
            self.variants = ()
            self._provisional = {}
            self._history = ShapeHistory()
            self._changing_inputs = set()

    def check_feeds(self, feeds: Mapping[str, Any], runs: bool, carried: Feeds | None = None) -> dict[str, Any]:
        """Returns the feeds, dense, and what a stream has `carried`, all in the order of the inputs.

        Unless the model `runs`, they may be tensors.
        """
        found = self.check_some_feeds(feeds, runs)
        if carried and (fed := [name for name in found if name in carried]):
            raise Error(f"the input {fed[0]!r} is carried by the stream, so a run cannot be given it")
        found |= carried or {}
        if missing := [own.name for own in self.required_inputs if own.name not in found]:
            raise Error(f"{self.source.name} is missing the input {missing[0]!r}")
        return {name: found[name] for name in self._inputs if name in found}

    def check_some_feeds(self, feeds: Mapping[str, Any], runs: bool) -> dict[str, Any]:
        """Returns feeds as dense arrays, if each suits its input."""
        model = self.source.name
        if not isinstance(feeds, Mapping):
            kind = type(feeds).__name__
            raise Error(f"the inputs of {model} must be a dict from names to arrays, but they are a {kind}")
        if unknown := [name for name in feeds if name not in self._inputs]:
            required = ", ".join(own.name for own in self.required_inputs)
            raise Error(f"{model} has no input {unknown[0]!r}. Its inputs are: {required}.")
        if self._machine.is_gpu:
            feeds = {name: as_device_array(self._inputs[name][0], feed) for name, feed in feeds.items()}
        return {name: checked_feed(*self._inputs[name], feed, runs) for name, feed in feeds.items()}

    def check_outputs(self, wanted: Sequence[str] | None) -> tuple[str, ...]:
        """Returns the names of some outputs, or of all."""
        known = [declared.name for declared in self.source.outputs]
        if not isinstance(wanted, list | tuple | None):
            raise Error(f"the outputs must be a list of names, or None for all, but they are {wanted!r}")
        if unknown := [name for name in wanted or () if name not in known]:
            raise Error(f"{self.source.name} has no output {unknown[0]!r}. Its outputs are: {', '.join(known)}.")
        return tuple(wanted or known)

    def serve(self, request: Request, feeds: dict[str, Array], run: Run) -> list[Array]:
        """Runs a variant on some checked feeds, and another one as long as sizes that depend on data are refused."""
        attempts = Attempts(self._compiler.keys)
        while True:
            variant, sizes = self._find(request, feeds, attempts) or self._compile_for(request, feeds, attempts)
            try:
                return run(variant, feeds, sizes, attempts)
            except SizesRefused as refusal:
                attempts.refused.append(variant)
                if variant in attempts.compiled:
                    problem = "its shapes come out differently each time that it is compiled for these inputs"
                    require(len(attempts.compiled) < _MAX_COMPILES, f"cannot run {self.source.name}: {problem}")
                    attempts.found |= refusal.sizes

    def _compile_for(self, request: Request, feeds: Feeds, attempts: Attempts) -> tuple[ModelVariant, tuple[int, ...]]:
        """Returns a new variant and its sizes. It opens those that have changed, or in a stream all of them."""
        with compiler_lock():
            if found := self._find(request, feeds, attempts):
                return found
            extents = dynamic_axes(self.source.inputs, feeds)
            single = self._single_rows(feeds)
            changing = extents if request.carry else self._history.changing(extents)
            self._changing_inputs |= {name for each in self.variants for name in each.changed_inputs(feeds)}
            axes = [axis for axis in changing if axis not in single]
            variant = self._add(request, feeds, axes, self._changing_inputs, attempts)
            attempts.compiled.append(variant)
            self._history.add(extents)
            is_tuned = any(call.kernel.job.tuned.winners for call in variant.network.calls)
            if not changing and not single and not is_tuned:
                self._provisional[variant] = _stand_ins(feeds, variant.shape_inputs)
            return variant, variant.sizes_for(feeds) or ()

    def specialize(self, request: Request, feeds: Feeds, is_dynamic: bool) -> ModelVariant:
        """Returns the variant for just the shapes of some checked feeds, or the one that leaves all others open."""
        attempts = Attempts(RunKeys())
        with compiler_lock():
            if is_dynamic:
                return self._add(request, feeds, list(dynamic_axes(self.source.inputs, feeds)), list(feeds), attempts)
            fixed = (each for each in self.variants if each.request == request and each.is_fixed)
            fitting = (each for each in fixed if each.sizes_for(feeds) is not None)
            variant = next(fitting, None) or self._add(request, feeds, [], [], attempts)
            self._provisional.pop(variant, None)
            return variant

    def _single_rows(self, feeds: Feeds) -> list[InputAxis]:
        """Returns the axes that a variant should fix at 1, since its weights are then streamed and not reused."""
        return single_rows(dynamic_axes(self.source.inputs, feeds)) if self._weight_bytes >= _MIN_STREAMED_BYTES else []

    def _find(self, request: Request, feeds: Feeds, attempts: Attempts) -> tuple[ModelVariant, tuple[int, ...]] | None:
        for variant in (each for each in self.variants if each.request == request and each not in attempts.refused):
            sizes = variant.sizes_for(feeds)
            if sizes is None or (1 in sizes and any(variant.extents[n].terms for n in self._single_rows(feeds))):
                continue
            return variant, sizes
        return None

    def _add(
        self, request: Request, feeds: Feeds, axes: Collection[InputAxis], inputs: Collection[str], attempts: Attempts
    ) -> ModelVariant:
        """Compiles a variant with some open axes and inputs, unless it is for an accelerator."""
        has_sizes = self._machine.is_cpu or self._machine.is_gpu
        sizes = replace(self._history.opened(feeds, axes), inputs=inputs) if has_sizes else OpenSizes()
        variant = self._compiler.compile(request, feeds, sizes, attempts)
        rivals = (each for each in self._provisional if each.request == request and each not in attempts.refused)
        covered = [each for each in rivals if variant.sizes_for(self._provisional[each]) is not None]
        kept = [each for each in self.variants if each not in covered]
        newest = (variant, *kept)[: min(_MAX_KEPT, _KEPT_BYTES // (self._weight_bytes + 1) + 2)]
        self.variants = tuple(sorted(newest, key=lambda each: len(each.network.size_names)))
        self._provisional = {each: own for each, own in self._provisional.items() if each in newest}
        return variant


def _stand_ins(feeds: Feeds, needed: Collection[str]) -> Feeds:
    """Describes some feeds, and copies only those whose elements are `needed`."""
    return {
        name: np.array(on_host(np.asanyarray(feed))) if name in needed else Tensor(feed.shape, feed.dtype)
        for name, feed in feeds.items()
    }
