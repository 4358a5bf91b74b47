"""Views PyTorch's tensors on the CPU as NumPy arrays, and back. PyTorch is never loaded from here."""

import ctypes
import multiprocessing
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import dtype_named, is_bfloat16
from tilewright.runtime._native import borrow_threads


def is_tensor(value: object) -> bool:
    """Says whether a value is a tensor of PyTorch on the CPU."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.is_cpu


@cache
def share_threads() -> None:
    """Runs our tasks on PyTorch's threads from now on, since those spin on the cores that ours would need."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() == "fork":
        return  # it may have inherited a team whose threads are gone
    with suppress(OSError, AttributeError):
        start = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
        borrow_threads(ctypes.cast(start, ctypes.c_void_p).value or 0)


def refuse_gradients(tensor: Any) -> None:
    """Raises if PyTorch would record what is done with a tensor."""
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise Error(
            "a kernel computes no gradients. Call it under torch.no_grad(), or register it as a custom operator."
        )


def array_of(tensor: Any) -> Array:
    """Returns an array over a tensor's memory. A view whose negation is still pending has none, and is copied."""
    torch = sys.modules["torch"]
    refuse_gradients(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.resolve_neg()
    try:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(dtype_named("bfloat16")))
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:
        raise Error(f"cannot use this tensor as an array: {error}") from None


def tensor_of(value: Any) -> Any:
    """Returns a tensor over an array's memory, also for each item of a tuple. A Python number stays one."""
    torch = sys.modules["torch"]
    if isinstance(value, tuple):
        return tuple(map(tensor_of, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    return (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if is_bfloat16(array.dtype)
        else torch.from_numpy(array)
    )


def as_arrays(values: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
    """Replaces tensors by arrays. Also returns the function that turns a result into the caller's kind."""
    if not any(map(is_tensor, values)):
        return values, lambda result: result
    share_threads()
    arrays = [array_of(value) if is_tensor(value) else value for value in values]
    for copied in (value for value in values if is_tensor(value) and value.is_neg()):
        for value, array in zip(values, arrays, strict=True):
            if is_tensor(value) and overlaps_another([copied, value], [0]):
                array.flags.writeable = False  # the copy and the memory would disagree after a write

    def wrap(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(wrap, result))
        given = next((value for value, array in zip(values, arrays, strict=True) if array is result), None)
        return tensor_of(result) if given is None else given

    return arrays, wrap


def addresses_of(tensor: Any) -> range:
    """Returns the addresses from the first byte of a tensor's elements to the last."""
    count = tensor.numel()
    if not count or tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        return range(0)
    if not tensor.is_contiguous():
        count = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = getattr(tensor, "const_data_ptr", tensor.data_ptr)()  # the first is new, and copies no lazy clone
    return range(start, start + count * tensor.itemsize if start else 0)  # a wrapper subclass has no memory


def overlaps_itself(tensor: Any) -> bool:
    """Says whether two of a tensor's elements may have one address, as after `expand` or `unfold`."""
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested or tensor.is_contiguous():
        return False
    reach = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += (extent - 1) * stride
    return False


def overlaps_another(values: Sequence[Any], positions: Collection[int]) -> bool:
    """Says whether a tensor at one of some positions may share memory with any other among the values."""
    if not positions:
        return False
    spans = [addresses_of(value) if isinstance(value, sys.modules["torch"].Tensor) else range(0) for value in values]
    reach = chosen_reach = 0
    for start, stop, is_chosen in sorted((s.start, s.stop, n in positions) for n, s in enumerate(spans) if s):
        if start < (reach if is_chosen else chosen_reach):
            return True
        reach = max(reach, stop)
        if is_chosen:
            chosen_reach = max(chosen_reach, stop)
    return False


def are_apart(tensors: Sequence[Any]) -> bool:
    """Says quickly whether hundreds of plain strided tensors are all contiguous, and no two share memory."""
    kind = sys.modules["torch"].Tensor
    if not all(map(kind.is_contiguous, tensors)):
        return False
    starts = list(map(kind.data_ptr, tensors))
    stops = map(operator.add, starts, map(operator.attrgetter("nbytes"), tensors))
    return all(map(operator.le, sorted(stops), sorted(starts)[1:]))


def mark_changed(values: Iterable[Any]) -> None:
    """Marks the tensors among some values as changed, so that autograd notices if it has saved one."""
    if tensors := list(filter(is_tensor, values)):
        sys.modules["torch"].autograd.graph.increment_version(tensors)
