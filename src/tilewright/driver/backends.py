"""What differs between the kinds of target, from a scheduled program to loaded code."""

from collections.abc import Collection
from dataclasses import dataclass

from tilewright.codegen.c.module import Module, emit
from tilewright.codegen.cuda.kernels import Launch
from tilewright.codegen.cuda.module import CudaModule, emit_cuda
from tilewright.codegen.pallas.module import PallasModule, emit_pallas
from tilewright.codegen.pipes import PipesModule, emit_pipes
from tilewright.ir.program import Program
from tilewright.ir.stmt import statements
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.runtime.binary import Binary, build_binary
from tilewright.runtime.compiler import find_compiler
from tilewright.runtime.cuda.compiler import compile_cubin, nvrtc_version
from tilewright.runtime.cuda.device import RealGpu
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.runtime.pallas import PallasKernel
from tilewright.simulate.gpu import SimulatedGpu, build_simulation
from tilewright.simulate.pipes.machine import SimulatedAccelerator
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu
from tilewright.targets.gpu import Gpu


@dataclass(frozen=True)
class GpuBinary:
    module: CudaModule
    image: bytes
    """A cubin, or a shared library for the simulator."""

    @property
    def source(self) -> str:
        return self.module.source

    @property
    def reads(self) -> frozenset[str]:
        """Of the frozen arrays it needs none, once it is loaded."""
        return frozenset()

    def load(self, name: str, threads: int) -> CudaLibrary:
        if self.module.gpu.simulated:
            return CudaLibrary(self.module, SimulatedGpu(self.image))
        launches = {node.name: node.shared_bytes for node in statements(self.module.host) if isinstance(node, Launch)}
        return CudaLibrary(self.module, RealGpu(self.image, launches))


@dataclass(frozen=True)
class AcceleratorBinary:
    module: PipesModule | PallasModule

    @property
    def source(self) -> str:
        return self.module.source

    @property
    def reads(self) -> frozenset[str]:
        return frozenset()

    def load(self, name: str, threads: int) -> AcceleratorKernel:
        return SimulatedAccelerator(self.module) if isinstance(self.module, PipesModule) else PallasKernel(self.module)


Generated = Module | CudaModule | PipesModule | PallasModule
Compiled = Binary | GpuBinary | AcceleratorBinary


def generate(program: Program, original: Program, target: Target, frozen: Collection[str] = ()) -> Generated:
    """`original` is the program before it was scheduled, if there was one."""
    if isinstance(target, Accelerator):
        return emit_pallas(program, target) if target.language == "pallas" else emit_pipes(program, target)
    if isinstance(target, Gpu):
        return emit_cuda(program, target, original)
    assert isinstance(target, Cpu)
    return emit(program, target, frozen)


def build(module: Generated) -> Compiled:
    if isinstance(module, PipesModule | PallasModule):
        return AcceleratorBinary(module)
    if isinstance(module, Module):
        return build_binary(module)
    if module.gpu.simulated:
        return GpuBinary(module, build_simulation(module.source))
    return GpuBinary(module, compile_cubin(module.source, module.gpu.architecture, module.host.fastmath).image)


def toolchain(target: Target) -> object:
    """Its `repr` changes when the compiler for a target does."""
    if isinstance(target, Accelerator):
        return None
    return nvrtc_version() if isinstance(target, Gpu) and not target.simulated else find_compiler()
