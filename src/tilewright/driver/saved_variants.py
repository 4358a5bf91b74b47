"""Keeps a model's variants in the cache, so that a later process runs them without the graph or the compiler."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from tilewright.driver.machine import Machine
from tilewright.driver.model_variant import ModelVariant, Request, RunKeys
from tilewright.driver.runners import SizeDomain
from tilewright.polyhedra.losses import lost_answers
from tilewright.records.database import winning_traces
from tilewright.runtime.compiler import find_compiler
from tilewright.runtime.weights import WeightStore
from tilewright.targets.host import processor_name

_MAX_LISTED = 32
"""An index lists this many variants for fixed shapes, and as many with open sizes."""
_MAX_FIXED = 3
"""Once processes have compiled for this many fixed shapes, the next opens the sizes that differ."""


class SavedVariants:
    """Finds and adds the variants of one model, with its options, on this machine as it is now.

    Each variant's runner is an entry of its own. An index lists the variants without their runners.
    Two processes that add to it at the very same time may lose a variant, which is then only compiled again.
    """

    def __init__(self, store: WeightStore, keys: RunKeys, machine: Machine, settings: object) -> None:
        self._keys = keys
        self._store = store
        self._lost = lost_answers()
        self._key = None
        """That of the index. Only a CPU's kernels load without the compiler."""
        if machine.is_cpu and not any(each.uses_files for each in machine.intrinsics):
            hardware = machine.resolve(()), processor_name(), find_compiler()
            self._key = "variants", machine, settings, hardware, winning_traces()

    def load(self, is_wanted: Callable[[ModelVariant], bool]) -> ModelVariant | None:
        """Returns the wanted variant with the fewest sizes, unless none is whole and intact."""
        for variant in sorted(self._listed(), key=lambda each: len(each.network.size_names)):
            if is_wanted(variant) and (runner := self._store.load(("runner", variant.name))):
                return replace(variant, network=runner, keys=variant.keys and self._keys)
        return None

    def add(self, variant: ModelVariant) -> ModelVariant:
        """Saves a variant that has just been compiled, if the cache has room for it, and returns it.

        One for which isl has lost an answer is not saved, since another compile would do better.
        """
        network = variant.network
        if not self._key or lost_answers() != self._lost:
            return variant
        if self._store.save(("runner", variant.name), network.stripped()):
            listed = [replace(variant, network=cast(Any, SizeDomain(network.size_names, network.slack)))]
            listed += self._listed()
            kinds = ([each for each in listed if each.is_fixed == is_fixed] for is_fixed in (False, True))
            self._store.save(self._key, [each for kind in kinds for each in kind[:_MAX_LISTED]])
        return variant

    def settling(self, request: Request) -> list[ModelVariant]:
        """Returns the latest variants for fixed shapes, once there are so many that the next should be open.

        That way a model also settles if each process sees just one shape.
        """
        fixed = [each for each in self._listed() if each.request == request and not each.open_sizes.names]
        return fixed[:_MAX_FIXED] if len(fixed) >= _MAX_FIXED else []

    def _listed(self) -> list[ModelVariant]:
        """Returns the variants in the index, the newer first. They can say what they take, but cannot run."""
        return (self._key and self._store.load(self._key)) or []
