"""Checks the arrays that a model is fed against the inputs that it declares."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.frontend.onnx.declarations import DeclaredTensor
from tilewright.ir.arguments import Array
from tilewright.ir.tensor import Tensor
from tilewright.runtime.cuda.device_arrays import DeviceArray, dense_on_device

Feeds = Mapping[str, Array | Tensor]
Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def shapes_of(feeds: Feeds) -> Shapes:
    """Returns the name and the shape of each feed."""
    return tuple((name, tuple(feed.shape)) for name, feed in feeds.items())


def checked_feed(subject: str, declared: DeclaredTensor, value: Any, runs: bool) -> Array | Tensor:
    """Returns a feed as a dense array. Unless the model `runs`, it may be a `tw.Tensor`."""
    if isinstance(value, np.ma.MaskedArray) or not isinstance(value, np.ndarray | np.generic | Tensor):
        raise Error(f"{subject} must be a plain NumPy array, but it is of type {type(value).__name__}")
    if isinstance(value, Tensor) and runs:
        raise Error(f"{subject} is a tw.Tensor, which only .compile() takes")
    if declared.dtype is not None and value.dtype != declared.dtype:
        raise Error(f"{subject} must be of type {declared.dtype}, but it is {value.dtype}")
    if declared.shape is not None and (difference := _difference(value.shape, declared.shape)):
        extents = ", ".join(str("any" if n is None else n) for n in declared.shape)
        raise Error(f"{subject} must have the shape ({extents}), but it has {value.shape}: {difference}")
    if isinstance(value, DeviceArray):
        return dense_on_device(subject, value)
    if isinstance(value, Tensor):
        return value
    dense = np.require(np.asarray(value), requirements=["C", "A"])
    return dense.view(np.uint8) if declared.is_small else dense


def _difference(shape: Sequence[int], declared: Sequence[int | str | None]) -> str | None:
    if len(shape) != len(declared):
        return f"its rank is {len(shape)}, not {len(declared)}"
    for axis, (wanted, extent) in enumerate(zip(declared, shape, strict=True)):
        if type(wanted) is int and wanted != extent:
            return f"its dimension {axis} is {extent}, not {wanted}"
    return None


def contradiction(inputs: Iterable[DeclaredTensor], feeds: Feeds) -> str | None:
    """Describes two dimensions of checked feeds that have one name and different sizes, if there are any.

    That alone is no error, since exporters also give one name to dimensions that are independent.
    """
    known: dict[str, tuple[int, str]] = {}
    for declared in inputs:
        for axis, symbol in enumerate(declared.shape or () if declared.name in feeds else ()):
            if isinstance(symbol, str):
                extent = feeds[declared.name].shape[axis]
                place = f"{extent} in dimension {axis} of the input {declared.name!r}"
                first, where = known.setdefault(symbol, (extent, place))
                if extent != first:
                    return f"{symbol!r} is {where}, but {place}"
    return None
