"""Decides which dimensions of a model's inputs are left symbolic, and which values their kernels are scheduled for."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from tilewright.driver.feeds import Feeds
from tilewright.errors import Error, require
from tilewright.frontend.onnx.declarations import DeclaredTensor
from tilewright.ir.tensor import Tensor

InputAxis = tuple[str, int]

_USUAL_AXES = 2
"""So many leading axes hold the batch and the length. They are opened with any other, changed or not."""
_REMEMBERED_CALLS = 16
_TYPICAL_BATCH = 2
_TYPICAL_LENGTH = 128


@dataclass(frozen=True)
class OpenSizes:
    """Holds the symbolic sizes of one variant of a model."""

    names: Mapping[InputAxis, str] = field(default_factory=dict)
    typical: Mapping[str, int] = field(default_factory=dict)
    """The value of each that kernels are scheduled for. It hardly depends on the call, whose own may be unusual."""
    inputs: Collection[str] = ()
    """The inputs whose elements are not compiled in for the sake of a shape."""


def typical_extent(extent: int, is_batch: bool) -> int:
    """Returns the value that kernels are scheduled for, given that of one call."""
    return _TYPICAL_BATCH if is_batch else max(_TYPICAL_LENGTH, 1 << (extent - 1).bit_length())


def dynamic_axes(inputs: Sequence[DeclaredTensor], feeds: Feeds) -> dict[InputAxis, int]:
    """Returns the extent of each axis of some checked feeds that the model does not fix."""
    return {
        (own.name, axis): extent
        for own in inputs
        if own.name in feeds
        for axis, extent in enumerate(feeds[own.name].shape)
        if own.shape is None or type(own.shape[axis]) is not int
    }


def single_rows(inputs: Sequence[DeclaredTensor], feeds: Feeds) -> list[InputAxis]:
    """Returns the dynamic axes of the inputs that hold a single row, such as one token or one image.

    A vector beside other inputs does not count, since it tends to hold a length for each sequence of a batch.
    """
    extents = dynamic_axes(inputs, feeds)
    several = {name for (name, _), extent in extents.items() if extent != 1}
    has_matrices = any(len(feeds[name].shape) > 1 for name, _ in extents)
    return [(name, n) for name, n in extents if name not in several and len(feeds[name].shape) > has_matrices]


class ShapeHistory:
    """Remembers the dynamic axes of the calls for which a model had to be compiled."""

    def __init__(self) -> None:
        self._calls: list[Mapping[InputAxis, int]] = []

    def add(self, extents: Mapping[InputAxis, int]) -> None:
        """Notes a call."""
        self._calls = [*self._calls, extents][-_REMEMBERED_CALLS:]

    def changing(self, extents: Mapping[InputAxis, int]) -> list[InputAxis]:
        """Returns the axes to open for a call. There are none until one has changed."""
        changed = {axis for axis, extent in extents.items() if any(c.get(axis, extent) != extent for c in self._calls)}
        return [axis for axis in extents if changed and (axis in changed or axis[1] < _USUAL_AXES)]

    def values(self, axis: InputAxis) -> tuple[int | None, ...]:
        """Returns the extent that an axis has had in each call."""
        return tuple(call.get(axis) for call in self._calls)


def declared_names(inputs: Sequence[DeclaredTensor]) -> Callable[[InputAxis], Hashable]:
    """Returns a function that gives the model's own name for a dynamic axis, if it has one."""
    return {(own.name, axis): name for own in inputs for axis, name in enumerate(own.shape or ())}.get


def at_sizes(inputs: Sequence[DeclaredTensor], feeds: Feeds, sizes: Mapping[str, Collection[int]]) -> list[Feeds]:
    """Returns stand-ins for some checked feeds, at each combination of some values of the model's named dimensions."""
    name_of = declared_names(inputs)
    known = [name for name in dict.fromkeys(map(name_of, dynamic_axes(inputs, feeds))) if isinstance(name, str)]
    require(isinstance(sizes, Mapping), f"sizes must be a dict from names to lists of values, but it is {sizes!r}")
    for name, values in sizes.items():
        if name not in known:
            raise Error(f"the inputs have no dimension {name!r}. Their named ones are: {', '.join(known) or 'none'}.")
        is_list = isinstance(values, list | tuple | range) and all(type(n) is int and n >= 0 for n in values)
        require(is_list and values, f"the sizes of {name} must be a list of extents, but they are {values!r}")

    def resized(name: str, extents: Mapping[Hashable, int]) -> Any:
        feed = feeds[name]
        shape = tuple(extents.get(name_of((name, axis)), extent) for axis, extent in enumerate(feed.shape))
        return feed if shape == feed.shape else Tensor(shape, feed.dtype)

    combinations = (dict[Hashable, int](zip(sizes, values, strict=True)) for values in product(*sizes.values()))
    return [{name: resized(name, extents) for name in feeds} for extents in combinations]


def opened(feeds: Feeds, axes: Collection[InputAxis], evidence: Callable[[InputAxis], Hashable]) -> OpenSizes:
    """Gives some axes their sizes. Those of different inputs share one if their extents and their `evidence` agree.

    An empty axis stays fixed, since operators treat it specially.
    """
    sizes: dict[object, str] = {}
    names = {}
    typical: dict[str, int] = {}
    repeats = Counter[object]()
    for name, axis in axes:
        shape = feeds[name].shape
        if shape[axis]:
            kind = shape[axis], evidence((name, axis))
            repeats[name, kind] += 1
            size = names[name, axis] = sizes.setdefault((kind, repeats[name, kind]), f"n{len(sizes)}")
            usual = typical_extent(shape[axis], not axis and (len(shape) > _USUAL_AXES or (name, 1) in axes))
            typical[size] = min(usual, typical.get(size, usual))
    return OpenSizes(names, typical)
