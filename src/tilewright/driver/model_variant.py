"""Defines one compiled form of a model, and finds out whether it runs on some inputs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tilewright.driver.feeds import Feeds
from tilewright.driver.open_sizes import InputAxis, OpenSizes
from tilewright.driver.runners import Runner
from tilewright.errors import require
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import DType
from tilewright.ir.index import Index, evaluate
from tilewright.runtime.cuda.device_arrays import DeviceArray, as_given, on_host
from tilewright.runtime.growth import Growth, capacity_for

_STABLE_COMPILES = 3


class RunKeys:
    """Makes the key of each run of a model: a random word, and the run's number for the nodes that have a seed."""

    def __init__(self) -> None:
        self._runs = count()

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy count from the start, like a model that is loaded again."""
        return RunKeys, ()

    def new(self) -> Array:
        """Returns the next key. Several threads may call it at once."""
        return np.array([int.from_bytes(os.urandom(8)), next(self._runs)], np.uint64)


class Request(NamedTuple):
    """Says what a run computes."""

    outputs: tuple[str, ...]
    carry: tuple[tuple[str, str], ...] = ()
    """In a stream, the outputs that feed the next run, each with its input."""


@dataclass
class Attempts:
    """Keeps track of one run. A variant may refuse it midway, for a size that depends on data."""

    keys: RunKeys
    refused: list["ModelVariant"] = field(default_factory=list)
    compiled: list["ModelVariant"] = field(default_factory=list)
    """The variants that have been compiled for this very run."""
    found: dict[str, int] = field(default_factory=dict)
    """The sizes that those have measured. They differ from their hints only where a rounding has decided them."""

    @property
    def is_unstable(self) -> bool:
        """Says whether variants keep refusing each other's sizes, since they fuse, and so round, differently."""
        return len(self.compiled) >= _STABLE_COMPILES

    @cached_property
    def key(self) -> Array:
        """Returns the key of the run's random numbers, which is the same for all variants."""
        return self.keys.new()


@dataclass(frozen=True, eq=False)
class ModelVariant:
    """Pairs a network with the request and the inputs that it is compiled for."""

    network: Runner
    request: Request
    input_kinds: tuple[object, ...]
    extents: Mapping[InputAxis, Index]
    """The extent of each axis of the inputs, in their order."""
    shape_inputs: Mapping[str, bytes]
    """The contents of the inputs whose elements are compiled in, since shapes depend on them."""
    keys: RunKeys | None
    """The source of the network's last input, if it draws random numbers."""
    carried: Sequence[str]
    """The inputs whose next values follow the requested outputs. One that a run leaves as it is has none."""
    growths: Mapping[str, Growth]
    """Those of them that are appended to in place. The network takes and gives their whole buffers."""
    measures: bool
    """Whether it has sizes that depend on data."""
    example: Feeds
    """Stands for the inputs that it was compiled for. With the next two, that is enough to compile it again."""
    open_sizes: OpenSizes
    found: dict[str, int]
    """The sizes that the data of those inputs gave."""
    is_tuned: bool
    small_outputs: Mapping[int, DType]
    """The types of the outputs of which the network gives the codes, by their positions."""
    name: bytes = field(default_factory=lambda: os.urandom(16))
    """Tells it apart from all others, also in the cache."""

    @cached_property
    def is_fixed(self) -> bool:
        """Says whether it takes inputs of just one shape, and no size is left to their elements."""
        return not any(extent.terms for extent in self.extents.values()) and not self.measures

    @cached_property
    def growing(self) -> dict[Growth, list[str]]:
        """Returns the inputs that grow in each way. A decoder has dozens, which all grow alike."""
        return {own: [name for name in self.growths if self.growths[name] == own] for own in set(self.growths.values())}

    def sizes_for(self, feeds: Feeds) -> tuple[int, ...] | None:
        """Returns the network's sizes for some checked inputs, or None if it cannot run on them."""
        if input_kinds(feeds) != self.input_kinds:
            return None
        given = [extent for array in feeds.values() for extent in array.shape]
        found = dict(zip(self.extents.values(), given, strict=True))
        values = {own.name: n for own, n in found.items() if own.name}
        if list(map(found.get, self.extents.values())) != given:
            return None
        if any(evaluate(own, values) != n for own, n in found.items()):
            return None
        if self.shape_inputs and self.changed_inputs(feeds):
            return None
        for growth in self.growing:
            length = evaluate(growth.length, values)
            values[growth.spare] = capacity_for(length) - length
        sizes = tuple(values[name] for name in self.network.size_names)
        return sizes if self.network.accepts(sizes) else None

    def changed_inputs(self, feeds: Feeds) -> list[str]:
        """Returns the inputs that are compiled in with other elements than those of some feeds."""
        given = ((name, feeds.get(name), content) for name, content in self.shape_inputs.items())
        return [name for name, x, own in given if not isinstance(x, np.ndarray) or on_host(x).tobytes() != own]

    def run(
        self,
        feeds: Mapping[str, Array],
        sizes: tuple[int, ...],
        attempts: Attempts | None,
        seconds: Array | None = None,
    ) -> list[Any]:
        """Runs the network on checked feeds. If one is on a GPU, the outputs are like it."""
        inputs, like = list(feeds.values()), None
        if DeviceArray in map(type, inputs):
            like = next(each.owner for each in inputs if isinstance(each, DeviceArray))
            inputs = list(map(as_given, inputs))
            require(not self.small_outputs, "an output of 8-bit floats or of fewer bits needs inputs on the host")
        if self.keys:
            inputs.append(attempts.key if attempts else self.keys.new())
        results = self.network.run(inputs, sizes, seconds, like)
        for position, dtype in self.small_outputs.items():
            results[position] = results[position].view(dtype)
        return results


def input_kinds(feeds: Feeds) -> tuple[object, ...]:
    """Returns the name, the rank and the type of each feed."""
    return tuple([(name, len(array.shape), array.dtype) for name, array in feeds.items()])
