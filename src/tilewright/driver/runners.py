"""Runs a compiled network. This part of one needs no graph and no compiler, and the cache keeps it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tilewright.ir.arguments import Array
from tilewright.runtime._native import is_met
from tilewright.runtime.chains import KernelChain
from tilewright.runtime.cuda.device_arrays import copy_on_same_device


@dataclass(eq=False, repr=False)
class SizeDomain:
    """Says which sizes a network takes."""

    size_names: Sequence[str]
    slack: bytes
    """A formula over the sizes, which is negative if they break a requirement of the graph."""

    def accepts(self, sizes: tuple[int, ...]) -> bool:
        """Says whether the graph's requirements hold for these values of the `size_names`."""
        return len(sizes) == len(self.size_names) and is_met(self.slack, sizes)


@dataclass(eq=False, repr=False)
class Runner(SizeDomain):
    """Runs a network's chain, and picks the outputs from its results."""

    name: str
    chain: KernelChain
    sources: Sequence[int | Array]
    """For each output, its elements, or its position among the chain's results followed by the inputs."""
    is_written_in_place: Sequence[bool]
    """For each output, whether a kernel writes it. The others are copies of a constant, an input or an output."""
    returns_results: bool
    """Whether the outputs are just the chain's results."""
    weight_bytes: Mapping[str, int]
    """The size of each pack and constant, by its digest."""

    def run(
        self, inputs: Sequence[Any], sizes: tuple[int, ...] = (), seconds: Array | None = None, like: Any = None
    ) -> list[Any]:
        """Returns the outputs for dense inputs of the right types, whose shapes agree with the sizes.

        Each call's time is added to `seconds`. If `like` is an array on a GPU, the outputs are there too, and belong to
        its library. Raises `SizesRefused` if a size, given or read from data, breaks a requirement.
        """
        results = self.chain.run(inputs, sizes, seconds, like)
        if self.returns_results:
            return results
        arrays = [*results, *inputs]
        found = (arrays[source] if isinstance(source, int) else source for source in self.sources)
        pairs = zip(found, self.is_written_in_place, strict=True)
        return [each if is_own else copy_on_same_device(like, each) for each, is_own in pairs]

    def stripped(self) -> "Runner":
        """Returns a copy without what a subclass knows about the graph."""
        return Runner(*(getattr(self, field.name) for field in fields(Runner)))
