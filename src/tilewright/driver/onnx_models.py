"""Keeps the variants of an ONNX model, and decides when to load or compile another."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilewright.driver.feeds import Feeds, Shapes, checked_feed, shapes_of
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import Machine
from tilewright.driver.model_variant import Attempts, ModelVariant, Request, RunKeys
from tilewright.driver.onnx_sources import ModelSource, import_with_onnx
from tilewright.driver.open_sizes import (
    InputAxis,
    OpenSizes,
    ShapeHistory,
    at_sizes,
    declared_names,
    dynamic_axes,
    opened,
    single_rows,
)
from tilewright.driver.runners import Runner
from tilewright.driver.saved_variants import SavedVariants
from tilewright.errors import Error, require
from tilewright.frontend.onnx.declarations import OnnxModel
from tilewright.ir.arguments import Array
from tilewright.ir.float_mode import FloatMode
from tilewright.runtime.cuda.device_arrays import as_device_array
from tilewright.runtime.instructions import SizesRefused

if TYPE_CHECKING:
    from tilewright.driver.onnx_compiler import OnnxCompiler

Sizes = tuple[int, ...]
Run = Callable[[ModelVariant, dict[str, Array], Sizes, Attempts], list[Array]]

_MAX_COMPILES = 8
"""The most variants that one run compiles."""
_MAX_KEPT = 32
_KEPT_BYTES = 2 << 30
"""The most weights that older variants keep beside those of the newest two. Others come back from the cache."""
_MIN_STREAMED_BYTES = 1 << 20
"""With smaller weights, kernels for many rows serve a single one well enough."""


class ModelVariants:
    """Reads a model, and keeps the networks that have been compiled from it."""

    def __init__(self, given: Any, machine: Machine, mode: FloatMode, across: bool, progress: bool | None) -> None:
        self._origin = ModelSource(given)
        source = self.source
        self.variants: tuple[ModelVariant, ...] = ()
        """Those with fewer sizes come first, and then the newer ones."""
        self.required_inputs = [declared for declared in source.inputs if declared.name not in source.weights]
        """The inputs that have no default among the weights."""
        self._inputs = {own.name: (f"the input {own.name!r} of {source.name}", own) for own in source.inputs}
        self._machine = machine
        self._mode = mode
        self._across = across
        self._progress = progress
        self._keys = RunKeys()
        self._history = ShapeHistory()
        self._changing_inputs: set[str] = set()
        """The inputs that were compiled in, and have changed since."""
        self._provisional: set[ModelVariant] = set()
        """The variants that runs have asked for with fixed shapes. An open one takes their place."""
        self._weight_bytes = sum(array.nbytes for array in source.weights.values())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the networks behind. Where the model arrives, they are compiled again or found in the cache."""
        return vars(self) | {"variants": (), "_provisional": set()}

    @property
    def source(self) -> OnnxModel:
        """Returns the model, for its names and declarations."""
        return self._origin.model

    def forget(self) -> None:
        """Drops what is compiled, so that the next run looks at the tuning records again."""
        with compiler_lock():
            self.variants = ()
            self._provisional = set()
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
        attempts = Attempts(self._keys)
        while True:
            variant, sizes = self._find(request, feeds, attempts) or self._variant_for(request, feeds, attempts)
            try:
                return run(variant, feeds, sizes, attempts)
            except SizesRefused as refusal:
                attempts.refused.append(variant)
                if variant in attempts.compiled:
                    problem = "its shapes come out differently each time that it is compiled for these inputs"
                    require(len(attempts.compiled) < _MAX_COMPILES, f"cannot run {self.source.name}: {problem}")
                    attempts.found |= refusal.sizes

    def _variant_for(self, request: Request, feeds: Feeds, attempts: Attempts) -> tuple[ModelVariant, Sizes]:
        """Returns a variant from the cache, or else a new one, with its sizes.

        A new one opens the sizes that have changed, or in a stream all of them.
        """
        with compiler_lock():
            if found := self._find(request, feeds, attempts):
                return found
            saved = self._saved()
            extents = dynamic_axes(self.source.inputs, feeds)
            single = self._single_rows(feeds)
            if not (variant := saved.load(lambda each: self._sizes(each, request, feeds, attempts) is not None)):
                earlier = saved.settling(request)
                for each in earlier:
                    self._history.add(dynamic_axes(self.source.inputs, each.example))
                self._changing_inputs.update(*(each.changed_inputs(feeds) for each in (*self.variants, *earlier)))
                changing = extents if request.carry else self._history.changing(extents)
                sizes = opened(feeds, [axis for axis in changing if axis not in single], self._history.values)
                sizes = self._for_target(sizes, self._changing_inputs)
                variant = self._compiler().compile(request, feeds, sizes, attempts)
                is_slow = attempts.is_unstable
                attempts.compiled.append(variant)
                if is_slow:  # it serves only this run
                    return variant, variant.sizes_for(feeds) or ()
                saved.add(variant)
            self._keep(variant, attempts)
            self._history.add(extents)
            if not variant.open_sizes.names and not single and not variant.is_tuned:
                self._provisional.add(variant)
            return variant, variant.sizes_for(feeds) or ()

    def specialize(self, request: Request, feeds: Feeds, is_dynamic: bool) -> ModelVariant:
        """Returns the variant for just the shapes of some checked feeds, or the one that leaves all others open."""
        attempts = Attempts(RunKeys())
        inputs = self.source.inputs
        sizes = OpenSizes()
        if is_dynamic:
            sizes = self._for_target(opened(feeds, dynamic_axes(inputs, feeds), declared_names(inputs)), feeds)

        def is_wanted(each: ModelVariant) -> bool:
            is_alike = each.open_sizes == sizes and not each.measures if is_dynamic else each.is_fixed
            return is_alike and each.request == request and each.sizes_for(feeds) is not None

        with compiler_lock():
            if not (variant := next(filter(is_wanted, self.variants), None)):
                saved = self._saved()
                variant = saved.load(is_wanted) or saved.add(self._compiler().compile(request, feeds, sizes, attempts))
                self._keep(variant, attempts)
            self._provisional.discard(variant)
            return variant

    def specialize_all(self, request: Request, feeds: Feeds, sizes: Mapping[str, Collection[int]]) -> set[Shapes]:
        """Compiles a variant for each combination of some sizes, and for the feeds' own. Returns their shapes."""
        examples = {shapes_of(each): each for each in (feeds, *at_sizes(self.source.inputs, feeds, sizes))}
        require(len(examples) <= _MAX_KEPT, f"the sizes make {len(examples)} combinations, but the most is {_MAX_KEPT}")
        for example in examples.values():
            self.specialize(request, example, False)
        return set(examples)

    @property
    def opens_sizes(self) -> bool:
        """Says whether the target's kernels take sizes. An accelerator's memories are laid out while compiling."""
        return not self._machine.is_accelerator

    def with_graph(self, variant: ModelVariant) -> ModelVariant:
        """Returns a variant whose network has its graph and kernels. One from the cache is compiled again for that."""
        if type(variant.network) is not Runner:
            return variant
        with compiler_lock():
            attempts = Attempts(RunKeys(), found=variant.found)
            return self._compiler().compile(variant.request, variant.example, variant.open_sizes, attempts)

    def _single_rows(self, feeds: Feeds) -> list[InputAxis]:
        """Returns the axes that a variant should fix at 1, since its weights are then streamed and not reused."""
        return single_rows(self.source.inputs, feeds) if self._weight_bytes >= _MIN_STREAMED_BYTES else []

    def _sizes(self, variant: ModelVariant, request: Request, feeds: Feeds, attempts: Attempts) -> Sizes | None:
        """Returns a variant's sizes for a run, or None if it should not serve that."""
        if variant.request != request or any(each.name == variant.name for each in attempts.refused):
            return None
        sizes = variant.sizes_for(feeds)
        if sizes and 1 in sizes and any(variant.extents[n].terms for n in self._single_rows(feeds)):
            return None
        return sizes

    def _find(self, request: Request, feeds: Feeds, attempts: Attempts) -> tuple[ModelVariant, Sizes] | None:
        for variant in self.variants:
            if (sizes := self._sizes(variant, request, feeds, attempts)) is not None:
                return variant, sizes
        return None

    def _for_target(self, sizes: OpenSizes, inputs: Collection[str]) -> OpenSizes:
        """Opens some inputs too, or nothing at all if the model is for an accelerator."""
        return replace(sizes, inputs=frozenset(inputs)) if self.opens_sizes else OpenSizes()

    def _saved(self) -> SavedVariants:
        settings = self.source.digest, self.source.name, self._mode, self._across
        return SavedVariants(self._origin.store, self._keys, self._machine, settings)

    def _compiler(self) -> "OnnxCompiler":
        kind: type[OnnxCompiler] = import_with_onnx("driver.onnx_compiler").OnnxCompiler
        options = self._machine, self._mode, self._across, self._progress
        return kind(self._origin.checked(), *options, self._origin.store, self._keys)

    def _keep(self, variant: ModelVariant, attempts: Attempts) -> None:
        """Adds a variant. It drops the provisional ones that it covers, and fixed ones first if room is short."""
        rivals = (each for each in self._provisional if each not in attempts.refused)
        covered = [each for each in rivals if self._sizes(variant, each.request, each.example, attempts) is not None]
        older = sorted((each for each in self.variants if each not in covered), key=lambda each: each.is_fixed)
        kept = [variant, *older][:_MAX_KEPT]
        while _weight_bytes(kept) - _weight_bytes(kept[:2]) > _KEPT_BYTES:
            kept.pop()
        self.variants = tuple(sorted(kept, key=lambda each: len(each.network.size_names)))
        self._provisional.intersection_update(kept)


def _weight_bytes(variants: Sequence[ModelVariant]) -> int:
    return sum({digest: size for each in variants for digest, size in each.network.weight_bytes.items()}.values())
