"""NVIDIA GPUs as data."""

from dataclasses import dataclass

from tilewright.targets.target import Target

WARP = 32
BANK_BYTES = 128
"""Shared memory serves this many bytes at once, if no two different words are a multiple of it apart."""

LANE_AXIS = "threadIdx.x"
"""The axis along which the threads of a warp lie."""

MAX_THREADS = 1024
AXIS_LIMITS = {
    "blockIdx.x": (1 << 31) - 1,
    "blockIdx.y": 65535,
    "blockIdx.z": 65535,
    "threadIdx.x": 1024,
    "threadIdx.y": 1024,
    "threadIdx.z": 64,
}
THREAD_LEVEL = tuple(axis for axis in AXIS_LIMITS if axis.startswith("thread"))


@dataclass(frozen=True)
class Gpu(Target):
    capability: int = 80
    """The compute capability, times ten."""
    multiprocessors: int = 108
    shared_bytes: int = 99 << 10
    """The most that one block can ask for."""
    simulated: bool = False

    @property
    def has_fma(self) -> bool:
        return True

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"


def gpu(name: str, capability: int, multiprocessors: int, shared_bytes: int, simulated: bool = False) -> Gpu:
    features = ("sm_80",) * (capability >= 80)
    facts = capability, multiprocessors, shared_bytes, simulated
    return Gpu(name, 16, 255, (), features, Target.caches, 1, (), *facts)


SIMULATED = gpu("simulated GPU", 80, 108, 99 << 10, simulated=True)
"""What fits it also fits every card from Ampere on."""
