"""PyTorch's tensors on the CPU, as NumPy arrays over the same memory. PyTorch is never loaded from here."""

import ctypes
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import dtype_named, is_bfloat16
from tilewright.runtime._native import borrow_threads


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.is_cpu


@cache
def share_threads() -> None:
    """PyTorch's idle workers spin on the cores that ours would need, so from now on its own run our tasks."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() == "fork":
        return  # it may have inherited a team whose threads are gone
    with suppress(OSError, AttributeError):
        start = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
        borrow_threads(ctypes.cast(start, ctypes.c_void_p).value or 0)


def array_of(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Error(
            "a kernel computes no gradients. Call it under torch.no_grad(), or register it as a custom operator."
        )
    tensor = tensor.detach() if tensor.requires_grad else tensor
    try:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(dtype_named("bfloat16")))
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:
        raise Error(f"cannot use this tensor as an array: {error}") from None


def tensor_of(value: Any) -> Any:
    """Also for a tuple. A Python number stays one."""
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
    """Also returns what turns a result into the callers' kind."""
    if not any(map(is_tensor, values)):
        return values, lambda result: result
    share_threads()
    arrays = [array_of(value) if is_tensor(value) else value for value in values]

    def wrap(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(wrap, result))
        given = next((value for value, array in zip(values, arrays, strict=True) if array is result), None)
        return tensor_of(result) if given is None else given

    return arrays, wrap


def mark_changed(values: Iterable[Any]) -> None:
    """So that autograd notices if it has saved one of them."""
    if tensors := list(filter(is_tensor, values)):
        sys.modules["torch"].autograd.graph.increment_version(tensors)
