"""Lists what differs between the kinds of target, from a scheduled program to loaded code."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from tilewright.codegen.c.module import Module, emit
from tilewright.codegen.c.units import merged, symbol_prefix, translation_units
from tilewright.codegen.cuda.kernels import Launch
from tilewright.codegen.cuda.module import CudaModule, emit_cuda
from tilewright.codegen.pallas.module import PallasModule, emit_pallas
from tilewright.codegen.pipes import PipesModule, emit_pipes
from tilewright.ir.arguments import Array
from tilewright.ir.program import Program
from tilewright.ir.stmt import statements
from tilewright.runtime.accelerator_chain import AcceleratorChain
from tilewright.runtime.chains import Constants, KernelChain, NativeChain
from tilewright.runtime.compiler import find_compiler
from tilewright.runtime.cuda.compiler import compile_cubin, nvrtc_version
from tilewright.runtime.cuda.device import RealGpu
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.runtime.executable import Loaded
from tilewright.runtime.gpu_chain import GpuChain
from tilewright.runtime.instructions import ChainProgram
from tilewright.runtime.loading import load_library
from tilewright.runtime.pallas import PallasKernel
from tilewright.simulate.driver import SimulatedDevice
from tilewright.simulate.gpu import build_simulation
from tilewright.simulate.pipes.machine import SimulatedAccelerator
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu
from tilewright.targets.host import usable_cores

Generated = Module | CudaModule | PipesModule | PallasModule

_loaded_cubins: WeakValueDictionary[bytes, RealGpu] = WeakValueDictionary()
"""The equal layers of a model share their kernels."""


@dataclass(frozen=True)
class Binary:
    """Holds a compiled kernel, in the form that the disk cache keeps and that workers send."""

    module: Generated
    image: bytes
    """A shared library or a cubin. It is empty where the module itself is run."""
    position: int = 0
    """Which of the modules in the image it is."""


def _elapsed(library: Loaded, arrays: tuple[Array, ...], sizes: tuple[int, ...]) -> float:
    start = time.perf_counter()
    library.run(arrays, sizes)
    return time.perf_counter() - start


@dataclass(frozen=True)
class TargetBackend:
    """Holds the functions that generate, compile, load and measure code for one kind of target."""

    generate: Callable[[Program, Any, Program, Collection[str]], Generated]
    """Lowers and prints a scheduled program, given the target, the unscheduled program and the frozen arrays."""
    load: Callable[[Any, str, int], Loaded]
    """Loads a binary, given the kernel's name and the number of threads."""
    chain: Callable[[ChainProgram, Sequence[Any], Constants], KernelChain]
    """Joins the loaded kernels of a model into one call."""
    compile: Callable[[Any], bytes] = lambda module: b""
    """Makes the image of a module."""
    merge: Callable[[Sequence[Any]], Generated | None] = lambda modules: None
    """Joins modules that are faster to compile together."""
    toolchain: Callable[[], object] = lambda: None
    """Returns something whose `repr` changes when the compiler does."""
    time: Callable[[Any, tuple[Array, ...], tuple[int, ...]], float] = _elapsed
    """Runs a loaded kernel on arrays and sizes, and returns the seconds that the target took."""

    def build(self, *modules: Generated) -> list[Binary]:
        """Compiles some modules."""
        if whole := self.merge(modules):
            image = self.compile(whole)
            return [Binary(module, image, position) for position, module in enumerate(modules)]
        return [Binary(module, self.compile(module)) for module in modules]


def _compile_c(module: Module) -> bytes:
    first, *others = translation_units(module, usable_cores())
    return find_compiler().build(first, module.flags, module.link, others)


def _kernels(module: CudaModule) -> dict[str, int]:
    """Returns the bytes of shared memory that each kernel needs."""
    return {
        node.name: node.shared_bytes for node in statements(*module.packing, module.host) if isinstance(node, Launch)
    }


def _load_on_gpu(binary: Any, *_: object) -> CudaLibrary:
    kernels = _kernels(binary.module)
    key = binary.image + repr(kernels).encode()
    return CudaLibrary(binary.module, _loaded_cubins.setdefault(key, RealGpu(binary.image, kernels)))


def _simulated_seconds(library: SimulatedAccelerator, arrays: tuple[Array, ...], sizes: tuple[int, ...]) -> float:
    library.run(arrays, sizes)
    return library.seconds()


C = TargetBackend(
    generate=lambda program, cpu, _, frozen: emit(program, cpu, frozen),
    compile=_compile_c,
    toolchain=find_compiler,
    merge=merged,
    load=lambda binary, *rest: load_library(binary.module, binary.image, symbol_prefix(binary.position), *rest),
    chain=NativeChain,
)
CUDA = TargetBackend(
    generate=emit_cuda,
    compile=lambda module: compile_cubin(module.source, module.gpu.architecture, module.host.fastmath).image,
    toolchain=nvrtc_version,
    load=_load_on_gpu,
    chain=GpuChain,
    time=CudaLibrary.time,
)
SIMULATED_CUDA = replace(
    CUDA,
    compile=lambda module: build_simulation(module.source),
    toolchain=find_compiler,
    load=lambda binary, *_: CudaLibrary(binary.module, SimulatedDevice(binary.image, _kernels(binary.module))),
)
PALLAS = TargetBackend(
    generate=lambda program, chip, _, frozen: emit_pallas(program, chip, frozen),
    load=lambda binary, *_: PallasKernel(binary.module),
    chain=AcceleratorChain,
)
PIPES = replace(
    PALLAS,
    generate=emit_pipes,
    load=lambda binary, *_: SimulatedAccelerator(binary.module),
    time=_simulated_seconds,
)


def backend_for(target: Target) -> TargetBackend:
    """Returns the back end of a target."""
    match target:
        case Gpu():
            return SIMULATED_CUDA if target.simulated else CUDA
        case Accelerator():
            return PALLAS if target.language == "pallas" else PIPES
    return C


def load(binary: Binary, name: str, target: Target) -> Loaded:
    """Loads a compiled kernel for the target that it was compiled for."""
    return backend_for(target).load(binary, name, target.threads)
