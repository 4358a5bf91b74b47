"""Running a model's kernels one after another. What passes between them lies in an arena of each call's own."""

from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import numpy as np

from tilewright.errors import Error
from tilewright.ir.calls import Array, address
from tilewright.runtime._native import Chain, Library
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.runtime.cuda.copies import StridedCopy, geometry
from tilewright.runtime.cuda.device import IN_SIMULATOR, DeviceStream
from tilewright.runtime.cuda.device_arrays import device_array
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.runtime.executable import Loaded

Slot = tuple[int, int]
"""Where an argument is: a base and an offset. Base 0 is the arena, and the others are the arrays of a call."""

_PAGE_BYTES = 4096


@dataclass(frozen=True)
class ChainEntry:
    """One kernel's call in a chain."""

    arguments: Sequence[Slot]
    conditions: Sequence[tuple[Slot, bool]]
    """It is skipped unless each of these bools is as given. One is valid only if those before it hold."""

    def words(self) -> list[int]:
        """As `chain.c` reads it."""
        conditions = (word for slot, wanted in self.conditions for word in (*slot, int(wanted)))
        arguments = (word for slot in self.arguments for word in slot)
        return [len(self.conditions), *conditions, len(self.arguments), *arguments]

    def runs(self, truth: Callable[[Slot], bool]) -> bool:
        return all(truth(slot) == wanted for slot, wanted in self.conditions)


def chained(
    name: str,
    libraries: Sequence[Loaded],
    links: Sequence[ChainEntry],
    arena_bytes: int,
    outputs: Collection[int],
) -> "Chain | GpuChain | AcceleratorChain":
    if libraries and isinstance(libraries[0], AcceleratorKernel):
        return AcceleratorChain(cast(Sequence[AcceleratorKernel], libraries), links, arena_bytes)
    if libraries and isinstance(libraries[0], CudaLibrary):
        return GpuChain(cast(Sequence[CudaLibrary], libraries), links, arena_bytes, outputs)
    words = array("q", (word for link in links for word in link.words()))
    workspace = max((library.workspace_bytes(()) for library in libraries), default=0)
    sizes = (
        -(-arena_bytes // _PAGE_BYTES) * _PAGE_BYTES,
        workspace,
        max((len(link.arguments) for link in links), default=0),
    )
    return Chain(name, tuple(cast(Sequence[Library], libraries)), words.tobytes(), *sizes)


class AcceleratorChain:
    def __init__(self, kernels: Sequence[AcceleratorKernel], links: Sequence[ChainEntry], arena_bytes: int) -> None:
        self._kernels, self._links, self._arena_bytes = kernels, links, arena_bytes

    def run(self, arrays: tuple[Array | None, ...], seconds: Array | None = None, /) -> None:
        if seconds is not None:
            raise Error("a model on an accelerator has no profile. In the simulator, each kernel has its counts.")
        bases = np.empty(self._arena_bytes, np.uint8), *arrays

        def truth(slot: Slot) -> bool:
            return bool(np.ndarray((), np.uint8, bases[slot[0]], slot[1]))

        for kernel, link in zip(self._kernels, self._links, strict=True):
            if not link.runs(truth):
                continue
            views: list[Array] = [
                np.ndarray(geometry(buffer, {})[0], buffer.dtype, bases[base], offset)
                for buffer, (base, offset) in zip(kernel.program.arguments, link.arguments, strict=True)
            ]
            kernel.run(views, ())


class GpuChain:
    """The arena is on the GPU. A call's inputs go there first, and its outputs come back last."""

    def __init__(
        self, kernels: Sequence[CudaLibrary], links: Sequence[ChainEntry], arena_bytes: int, outputs: Collection[int]
    ) -> None:
        self._kernels, self._links, self._arena_bytes, self._outputs = kernels, links, arena_bytes, outputs

    def run(self, arrays: tuple[Array | None, ...], seconds: Array | None = None, /) -> None:
        place = IN_SIMULATOR if self._kernels[0].module.gpu.simulated else DeviceStream()
        given = {base: each for base, each in enumerate(arrays, 1) if each is not None}
        with self._kernels[0].device.opened(place) as queue, ExitStack() as cleanup:
            bases = {}
            for base, size in (0, self._arena_bytes), *((base, each.nbytes) for base, each in given.items()):
                bases[base] = queue.allocate(size, 1)
                cleanup.callback(queue.free, bases[base])
            for base in given.keys() - self._outputs:
                queue.copy("host->device", bases[base], address(given[base]), StridedCopy(0, given[base].nbytes))

            def truth(slot: Slot) -> bool:
                byte = np.zeros(1, np.uint8)
                queue.copy("device->host", address(byte), bases[slot[0]] + slot[1], StridedCopy(0, 1))
                queue.wait()
                return bool(byte[0])

            runs, latest = True, None
            for step, (kernels, link) in enumerate(zip(self._kernels, self._links, strict=True)):
                if link.conditions != latest:
                    runs, latest = link.runs(truth), link.conditions
                if not runs:
                    continue
                views = tuple(
                    device_array(bases.get(base, 0) + offset, *geometry(buffer, {}), buffer.dtype, place)
                    for buffer, (base, offset) in zip(kernels.module.host.arguments, link.arguments, strict=True)
                )
                if seconds is None:
                    kernels.run(views, ())
                else:
                    seconds[step] = kernels.time(views, ())
            for base in self._outputs:
                queue.copy("device->host", address(given[base]), bases[base], StridedCopy(0, given[base].nbytes))
            queue.wait()
