"""Makes a compiled CUDA module callable: it keeps the frozen arrays on the GPU, and builds the host's program."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tilewright.analysis.transfers import Transfer
from tilewright.codegen.cuda.module import CudaModule
from tilewright.ir.arguments import Array
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import INT64
from tilewright.ir.index import Atom, Index, evaluate, greatest
from tilewright.runtime._native import HostProgram
from tilewright.runtime.cuda.commands import Commands, ModuleEncoder, Place, Symbols, Use, arrays_in
from tilewright.runtime.cuda.copies import staging
from tilewright.runtime.cuda.device import Context, Device, DeviceMemory
from tilewright.runtime.formulas import formula
from tilewright.runtime.weights import array_digest, is_stored, page_out

_copies: WeakValueDictionary[tuple[Context, str], DeviceMemory] = WeakValueDictionary()


def _sent(context: Context, array: Array) -> DeviceMemory:
    """Returns a GPU's copy of a frozen array. One that networks share on the host has only one there too."""
    if not is_stored(array):
        return DeviceMemory(context, array.nbytes, array)
    key = context, array_digest(array)
    memory = _copies[key] = _copies.get(key) or DeviceMemory(context, array.nbytes, array)
    page_out(array)
    return memory


class _Residents:
    """Keeps a module's kernels and frozen arrays on each GPU that has needed them."""

    def __init__(self, module: CudaModule, device: Device) -> None:
        self.frozen: dict[str, Array] = {}
        self._module = module
        self._device = device
        self._memories: dict[Context, dict[str, DeviceMemory]] = {}
        self._lock = threading.RLock()

    def load(self, ordinal: int | None) -> Symbols:
        """Returns the symbols on a GPU. A frozen array is sent whole, since other sizes may need other parts."""
        with self._lock:
            context, kernels = self._device.load(ordinal)
            if context not in self._memories:
                self._memories[context] = self._packed(context, kernels)
            return Symbols(context, kernels, self._memories[context])

    def _packed(self, context: Context, kernels: Mapping[str, int]) -> dict[str, DeviceMemory]:
        """Sends the frozen arrays, and runs the kernels that need nothing else. Returns what calls still read."""
        module = self._module
        memories = {name: _sent(context, array) for name, array in self.frozen.items()}
        if not module.packing:
            return memories
        used = arrays_in(module.packing)
        sizes = {
            name: evaluate(size, module.host.hints) for name, size in _scratch_bytes(module).items() if name in used
        }
        memories |= {name: DeviceMemory(context, size) for name, size in sizes.items()}
        commands = Commands(0, len(module.host.hints))
        once = replace(module, host=replace(module.host, body=module.packing, requirements=()), scalars=frozenset())
        numbers = {name: number for number, name in enumerate(module.host.hints)}
        ModuleEncoder(commands, once, lambda _: Symbols(context, kernels, memories), {}, numbers).encode()
        commands.finish([], partial(_stage, module)).run((), tuple(module.host.hints.values()))
        return {name: memories[name] for name in arrays_in(module.host.body) if name in {*self.frozen, *module.packed}}


class CudaLibrary:
    """Runs a loaded CUDA module, with the methods of the extension's `Library`."""

    def __init__(self, module: CudaModule, device: Device) -> None:
        self.module = module
        self.device = device
        self._residents = _Residents(module, device)

    def pack(self, arrays: tuple[Array | None, ...], sizes: tuple[int, ...], /) -> None:
        """Keeps the frozen arrays, which go to a GPU when it first needs them. Comes before any run."""
        named = zip(self.module.host.arguments, arrays, strict=True)
        self._residents.frozen = {buffer.name: array for buffer, array in named if array is not None}

    @property
    def transfers(self) -> list[Transfer]:
        """Returns the transfers of each call whose arrays are on the host."""
        return [transfer for transfer in self.module.transfers if transfer.buffer.name not in self._residents.frozen]

    @property
    def temporaries(self) -> dict[str, Index]:
        """Returns the bytes of each temporary that a call needs in the GPU's global memory."""
        return {name: size for name, size in _scratch_bytes(self.module).items() if name not in self.module.packed}

    def workspace_bytes(self, sizes: tuple[int, ...], /) -> int:
        """Returns the bytes of all those temporaries."""
        values = dict(zip(self.module.host.hints, sizes, strict=True))
        return sum(evaluate(size, values) for size in self.temporaries.values())

    def use_of(self, buffer: Buffer) -> tuple[Use, int]:
        """Returns how an argument is used, with its size if it is a value, or else with its alignment."""
        if buffer.name in self.module.scalars:
            return Use.BY_VALUE, buffer.dtype.itemsize
        if buffer.name in self._residents.frozen:
            return Use.UNUSED, 1
        is_written = any(each.buffer.name == buffer.name and each.direction == "from_device" for each in self.transfers)
        use = Use.WRITTEN if is_written and buffer in self.module.host.inputs else Use.READ
        return use, max(self.module.alignments.get(buffer.name, 1), buffer.dtype.itemsize)

    def encode(self, commands: Commands, places: Mapping[str, Place], sizes: Mapping[str, int]) -> None:
        """Appends the module's host code, given where its arguments, temporaries and sizes are."""
        own = {name: place for name, place in places.items() if name not in self._residents.frozen}
        ModuleEncoder(commands, self.module, self._residents.load, own, sizes).encode()

    @cached_property
    def program(self) -> HostProgram:
        """Returns the host's part of a call of this module alone."""
        host = self.module.host
        commands = Commands(len(host.arguments), len(host.hints))
        sizes = {name: number for number, name in enumerate(host.hints, len(host.arguments))}
        numbers = dict[Atom, int](sizes.items())
        places = {buffer.name: Place(number) for number, buffer in enumerate(host.arguments)}
        places |= {name: commands.allocate(formula(size, numbers)) for name, size in self.temporaries.items()}
        with commands.timed(0):
            self.encode(commands, places, sizes)
        return commands.finish(list(map(self.use_of, host.arguments)), lru_cache(64)(partial(_stage, self.module)))

    def run(self, arrays: tuple[Any, ...], sizes: tuple[int, ...], /) -> None:
        """Runs the kernels, with the transfers of the arrays that are on the host."""
        self.program.run(arrays, sizes)

    def time(self, arrays: tuple[Array, ...], sizes: tuple[int, ...], /) -> float:
        """Runs the kernels, and returns the seconds that they took without the transfers."""
        seconds = np.zeros(1)
        self.program.run(arrays, sizes, seconds)
        return float(seconds[0])


def _scratch_bytes(module: CudaModule) -> dict[str, Index]:
    return {buffer.name: greatest(count, 0) * buffer.dtype.itemsize for buffer, count in module.scratch.items()}


def _stage(module: CudaModule, number: int, sizes: bytes) -> bytes:
    name = module.host.arguments[number].name
    values = dict(zip(module.host.hints, np.frombuffer(sizes, INT64).tolist(), strict=True))
    return staging([each for each in module.transfers if each.buffer.name == name], values).words()
