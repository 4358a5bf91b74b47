"""Puts the simulator behind the functions of CUDA's driver, so that a simulated call takes the path of a real one."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from tilewright.errors import Error
from tilewright.runtime.cuda.copies import StridedCopy
from tilewright.runtime.cuda.device import Context
from tilewright.runtime.cuda.driver import Driver
from tilewright.simulate.gpu import SimulatedGpu
from tilewright.simulate.tensor_maps import TensorMapRequest

_MEMORIES = {1: "host", 2: "device"}
_TF32 = 11
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 4: 8, _TF32: 4}


def store(target: int, word: int) -> None:
    """Stores a function's result through its pointer."""
    ctypes.c_uint64.from_address(target).value = word


def _items(kind: Any, start: int, count: int) -> tuple[int, ...]:
    return tuple((kind * count).from_address(start))


class SimulatedFunction:
    """Stands for a kernel. Its handle is valid in all simulated contexts, since a model's kernels share one."""

    by_handle: ClassVar[WeakValueDictionary[int, "SimulatedFunction"]] = WeakValueDictionary()

    def __init__(self, gpu: SimulatedGpu, name: str) -> None:
        self.gpu = gpu
        self.name = name
        self.by_handle[id(self)] = self


class SimulatedDriver:
    """Has the driver's functions that a call needs. Each finishes its work at once, and all others do nothing.

    A call lasts for as long as its context is pushed. Its copies count for `gpu`.
    """

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu
        self._calls: list[tuple[ExitStack, set[SimulatedGpu]]] = []

    def __getattr__(self, function: str) -> Callable[..., None]:
        return lambda *words: None

    def cuDevicePrimaryCtxRetain(self, result: int, device: int) -> None:
        """Gives a context that is never the current one."""
        store(result, id(self))

    def cuCtxPushCurrent_v2(self, context: int) -> None:
        """Reserves the simulator."""
        stack = ExitStack()
        stack.enter_context(self._gpu.opened())
        self._calls.append((stack, {self._gpu}))

    def cuCtxPopCurrent_v2(self, result: int) -> None:
        """Releases the simulator."""
        self._calls.pop()[0].close()

    def cuMemAlloc_v2(self, result: int, size: int, *_: int) -> None:
        """Allocates memory."""
        store(result, self._gpu.allocate(size))

    def cuMemFree_v2(self, start: int, *_: int) -> None:
        """Frees memory."""
        self._gpu.free(start)

    cuMemAllocFromPoolAsync = cuMemAlloc_v2
    cuMemFreeAsync = cuMemFree_v2

    def cuMemcpyHtoDAsync_v2(self, target: int, source: int, size: int, stream: int) -> None:
        """Copies to the device."""
        self._gpu.copy("host->device", target, source, StridedCopy(0, size))

    def cuMemcpyDtoHAsync_v2(self, target: int, source: int, size: int, stream: int) -> None:
        """Copies to the host."""
        self._gpu.copy("device->host", target, source, StridedCopy(0, size))

    def cuMemcpyDtoDAsync_v2(self, target: int, source: int, size: int, stream: int) -> None:
        """Copies within the device."""
        self._gpu.copy("device->device", target, source, StridedCopy(0, size))

    def cuMemcpy2DAsync_v2(self, request: int, stream: int) -> None:
        """Copies rows that have one pitch on both sides."""
        words = _items(ctypes.c_uint64, request, 16)
        link = f"{_MEMORIES[words[2]]}->{_MEMORIES[words[9]]}"
        self._gpu.copy(link, words[10], words[3], StridedCopy(0, words[14], words[15], words[6]))

    def cuLaunchKernel(self, handle: int, *words: int) -> None:
        """Runs a kernel."""
        function = SimulatedFunction.by_handle[handle]
        stack, opened = self._calls[-1]
        if function.gpu not in opened:
            opened.add(stack.enter_context(function.gpu.opened()))
        function.gpu.launch(function.name, words[:6], words[6], words[8])

    def cuTensorMapEncodeTiled(self, result: int, kind: int, rank: int, *words: int) -> None:
        """Describes the boxes of an array."""
        box = _items(ctypes.c_int32, words[3], rank)
        _encode(result, kind, rank, (*words[:3], *words[4:]), box, None)

    def cuTensorMapEncodeIm2col(self, result: int, kind: int, rank: int, *words: int) -> None:
        """Describes the patches of an array."""
        lower, upper = (_items(ctypes.c_int32, start, rank - 2) for start in words[3:5])
        _encode(result, kind, rank, (*words[:3], *words[7:]), words[5:7], (lower, upper))


def _encode(result: int, kind: int, rank: int, words: Sequence[int], box: tuple[int, ...], corners: Any) -> None:
    start, extents, strides, steps, _, swizzle, *_ = words
    encoded = TensorMapRequest(
        start,
        _items(ctypes.c_int64, extents, rank),
        (_ELEMENT_BYTES[kind], *_items(ctypes.c_int64, strides, rank - 1)),
        box,
        _items(ctypes.c_int32, steps, rank),
        (0, 32, 64, 128)[swizzle],
        corners,
        rounds=kind == _TF32,
    ).encode()
    ctypes.memmove(result, encoded, len(encoded))


class SimulatedDevice:
    """Holds the kernels of one module in the simulator, as a `Device`."""

    def __init__(self, image: bytes, kernels: Mapping[str, int]) -> None:
        gpu = SimulatedGpu(image)
        self.counts = gpu.counts
        self._functions = [SimulatedFunction(gpu, name) for name in kernels]
        self._context = Context(Driver(SimulatedDriver(gpu)), 0, is_simulated=True)

    def load(self, ordinal: int | None) -> tuple[Context, Mapping[str, int]]:
        """Returns the context and the kernels' handles, as `Device.load` describes."""
        if ordinal is not None:
            raise Error("with simulate=True, all arrays must be on the host")
        return self._context, {function.name: id(function) for function in self._functions}
