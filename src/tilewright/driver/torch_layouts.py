"""Relates the strides of PyTorch's tensors to a network's dense arrays, in ways that hold for all sizes."""

from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import TensorGuards
from torch._prims_common import is_non_overlapping_and_dense_or_false

from tilewright.frontend.torch.registry import torch_type
from tilewright.runtime.tensors import tensor_of


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Returns the axes, from the outermost in memory."""
    strides, shape = tensor.stride(), tensor.shape
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1))


def inverse(order: Sequence[int]) -> list[int]:
    """Returns the order of axes that undoes another."""
    return sorted(range(len(order)), key=order.__getitem__)


def input_order(tensor: torch.Tensor) -> Sequence[int]:
    """Returns the order in which a network takes the axes of an input."""
    return range(tensor.ndim) if tensor.is_contiguous() else memory_order(tensor)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's elements with the axes in its `input_order`. Only gaps and overlaps cost a copy."""
    return tensor.resolve_neg().permute(tuple(input_order(tensor))).contiguous()


@lru_cache(256)
def _layout(shape: Sequence[int], strides: Sequence[int]) -> Hashable:
    """Returns what the layouts of eager mode's results depend on: how strides compare, and which axes are adjacent."""
    ranks = {stride: rank for rank, stride in enumerate(sorted({0, 1, *strides}))}
    return tuple((ranks[stride], ranks.get(extent * stride)) for extent, stride in zip(shape, strides, strict=True))


class InputLayouts:
    """Recognizes tensors that are laid out like those of one call, of which a model has hundreds.

    Only the tensors at the positions `changing` may have other extents. Dynamo's own guards do not suffice, since they
    miss some changes of a weight, such as one of its strides.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], changing: Collection[int]) -> None:
        self._changing = list(changing)
        shapes: list[Any] = [list(each.shape) for each in tensors]
        strides: list[Any] = [list(each.stride()) for each in tensors]
        for n in changing:
            shapes[n] = strides[n] = [None] * tensors[n].ndim
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
        self._layouts = [_layout(tensors[n].shape, tensors[n].stride()) for n in changing]

    def fit(self, tensors: Sequence[torch.Tensor], shapes: Sequence[tuple[int, ...]]) -> bool:
        """Says whether some tensors are like the first, and those that may change have these shapes."""
        if not self._guards.check(*tensors):
            return False
        changing = [tensors[n] for n in self._changing]
        if list(map(torch.Tensor.size, changing)) != shapes:
            return False
        return list(map(_layout, shapes, map(torch.Tensor.stride, changing))) == self._layouts


class DenseInputs:
    """Turns the tensors that a network reads into its inputs. Most are that already.

    Weights in a mapped checkpoint are often misaligned. Kernels read them where they are, as PyTorch's own do.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], positions: Sequence[int]) -> None:
        self._positions = positions
        own = (tensors[n] for n in positions)
        self._unready = [n for n, each in enumerate(own) if each.is_neg() or not each.is_contiguous()]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        own = [tensors[n] for n in self._positions]
        for n in self._unready:
            own[n] = dense(own[n])
        return own


class ResultLayout:
    """Gives a network's result the strides of eager mode, which it learns from one of eager mode's results."""

    def __init__(self, expected: torch.Tensor) -> None:
        if not is_non_overlapping_and_dense_or_false(expected):
            expected = torch.empty_like(expected)  # without gaps that nobody can see, as in a sliced input's update
        self.order = memory_order(expected)
        """The order in which the network stores the axes."""
        self._tensor_of = tensor_of if expected.dtype == torch.bfloat16 else torch.from_numpy
        self._axes = inverse(self.order)
        plain = torch.empty([expected.shape[n] for n in self.order], device="meta").permute(self._axes).stride()
        self._odd_strides = {axis: stride for axis, stride in enumerate(expected.stride()) if stride != plain[axis]}
        """The strides that follow from no order. They belong to an axis of one element, or to an empty tensor."""
        self.is_plain = not self._odd_strides and self.order == sorted(self.order)

    def tensor(self, array: Any) -> torch.Tensor:
        """Wraps a result, which is no view. An empty tensor can be resized, as `out=` does."""
        if not isinstance(array, np.ndarray):
            tensor = array
        elif array.size:
            tensor = self._tensor_of(array)
        else:
            tensor = torch.empty(array.shape, dtype=torch_type(array.dtype), device="cpu")
        if self.is_plain:
            return tensor
        shape, strides = tensor.shape, tensor.stride()
        return tensor.as_strided_(
            [shape[n] for n in self._axes],
            [self._odd_strides.get(axis, strides[n]) for axis, n in enumerate(self._axes)],
        )
