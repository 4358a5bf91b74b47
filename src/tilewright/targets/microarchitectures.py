"""Lists the rates, latencies and caches of CPU designs, and identifies the design of a processor.

Ports and latencies are the nominal ones. Bandwidths beyond the first cache are estimates of what a loop sustains.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.targets.base import UNLIMITED, Core, MemoryLevel


@dataclass(frozen=True)
class Microarchitecture:
    """Describes a CPU design, whichever instruction set runs on it."""

    port_bytes: int
    """The width of its ports. A wider vector takes several turns."""
    core: Core
    levels: tuple[MemoryLevel, ...]

    def core_for(self, vector_bytes: int) -> Core:
        """Returns the core's rates for vectors of some width."""
        turns = max(vector_bytes // self.port_bytes, 1)
        return replace(
            self.core,
            arithmetic_ports=self.core.arithmetic_ports / turns,
            load_ports=self.core.load_ports / turns,
            store_ports=self.core.store_ports / turns,
            division_cycles=self.core.division_cycles * turns,
            function_cycles=self.core.function_cycles * turns,
        )


Cache = tuple[int, int, float, float]
"""A cache's KiB, ways, bytes per cycle and latency."""


def _design(port_bytes: int, core: Core, *caches: Cache, memory: float) -> Microarchitecture:
    levels = [
        MemoryLevel(f"L{number}", kibibytes << 10, rate, latency, ways)
        for number, (kibibytes, ways, rate, latency) in enumerate(caches, 1)
    ]
    return Microarchitecture(port_bytes, core, (*levels, MemoryLevel("memory", UNLIMITED, memory, 350)))


_FOUR_WIDE, _SIX_WIDE = Core(), Core(issue_width=6)
_WIDE_ARM = Core(arithmetic_ports=4, load_ports=3, store_ports=2, issue_width=8, function_cycles=10)
_SMALL_ARM = Core(arithmetic_ports=1, load_ports=1, issue_width=2, latency=7, division_cycles=12, function_cycles=40)

MICROARCHITECTURES = {
    "generic": _design(64, _FOUR_WIDE, (32, 8, 64, 4), (512, 8, 24, 14), (8192, 16, 12, 50), memory=4),
    "zen1": _design(16, Core(issue_width=5, latency=5), (32, 8, 32, 4), (512, 8, 20, 12), (8192, 16, 14, 40), memory=4),
    "zen2": _design(
        32, Core(issue_width=5, latency=5), (32, 8, 64, 4), (512, 8, 28, 12), (16384, 16, 16, 40), memory=4
    ),
    "zen3": _design(32, _SIX_WIDE, (32, 8, 64, 4), (512, 8, 28, 12), (32768, 16, 16, 46), memory=5),
    "zen4": _design(32, _SIX_WIDE, (32, 8, 64, 4), (1024, 8, 28, 14), (32768, 16, 18, 50), memory=5),
    "zen5": _design(64, Core(issue_width=8), (48, 12, 128, 4), (1024, 16, 56, 14), (32768, 16, 24, 50), memory=6),
    "haswell": _design(32, Core(latency=5), (32, 8, 64, 4), (256, 8, 20, 12), (8192, 16, 10, 40), memory=4),
    "skylake": _design(32, _FOUR_WIDE, (32, 8, 64, 4), (256, 4, 28, 12), (8192, 16, 14, 42), memory=5),
    "skylake-server": _design(64, _FOUR_WIDE, (32, 8, 128, 4), (1024, 16, 40, 14), (32768, 11, 6, 70), memory=3.5),
    "icelake": _design(32, Core(issue_width=5), (48, 12, 64, 5), (1280, 20, 40, 14), (8192, 16, 14, 45), memory=5),
    "icelake-server": _design(
        64, Core(issue_width=5), (48, 12, 128, 5), (1280, 20, 40, 14), (49152, 12, 7, 75), memory=4
    ),
    "alderlake": _design(
        32,
        Core(load_ports=3, store_ports=2, issue_width=6),
        (48, 12, 96, 5),
        (1280, 10, 40, 15),
        (24576, 12, 14, 65),
        memory=5,
    ),
    "sapphirerapids": _design(
        64,
        Core(issue_width=6, has_fast_gathers=True),
        (48, 12, 128, 5),
        (2048, 16, 44, 16),
        (65536, 15, 7, 100),
        memory=3.5,
    ),
    "cortex-a53": _design(16, _SMALL_ARM, (32, 4, 8, 3), (128, 16, 6, 16), (512, 16, 6, 16), memory=1.5),
    "cortex-a72": _design(
        16, replace(_SMALL_ARM, issue_width=3), (32, 2, 16, 4), (256, 16, 8, 20), (1024, 16, 8, 20), memory=2
    ),
    "neoverse-n1": _design(16, _FOUR_WIDE, (64, 4, 32, 4), (1024, 8, 18, 11), (8192, 16, 10, 90), memory=5),
    "neoverse-v1": _design(16, _WIDE_ARM, (64, 4, 48, 4), (1024, 8, 28, 11), (32768, 16, 12, 90), memory=8),
    "apple-m1": _design(16, _WIDE_ARM, (128, 8, 48, 3), (3072, 12, 26, 18), (12288, 12, 26, 18), memory=8),
}

_INTEL_MODELS = {
    "haswell": (0x3C, 0x3D, 0x3F, 0x45, 0x46, 0x47, 0x4F, 0x56),
    "skylake": (0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6),
    "skylake-server": (0x55,),
    "icelake": (0x7D, 0x7E, 0x8C, 0x8D, 0xA7),
    "icelake-server": (0x6A, 0x6C),
}
_ARM_PARTS = {
    "cortex-a53": (0xD03, 0xD04, 0xD05, 0xD46),
    "cortex-a72": (0xD07, 0xD08, 0xD09),
    "neoverse-n1": (0xD0B, 0xD0C, 0xD0D, 0xD41, 0xD47, 0xD49),
    "neoverse-v1": (0xD40, 0xD44, 0xD48, 0xD4E, 0xD4F, 0xD84),
}
"""The processors that each design stands for, which include near relatives."""


def identify(facts: Mapping[str, str]) -> str:
    """Returns the name of the design that fits a processor, from the fields of Linux's /proc/cpuinfo."""

    def number(key: str) -> int:
        try:
            return int(facts.get(key, ""), 0)
        except ValueError:
            return -1

    def among(designs: Mapping[str, tuple[int, ...]], key: str, otherwise: str) -> str:
        return next((name for name, numbers in designs.items() if number(key) in numbers), otherwise)

    family = number("cpu family")
    flags = facts.get("flags", "").split()
    match facts.get("vendor_id") or number("CPU implementer"):
        case "AuthenticAMD" if family >= 0x1A:
            return "zen5"
        case "AuthenticAMD" if family == 0x19:
            return "zen4" if "avx512f" in flags else "zen3"
        case "AuthenticAMD" if family == 0x17:
            return "zen2" if number("model") >= 0x30 else "zen1"
        case "GenuineIntel" if "avx2" in flags:
            return among(_INTEL_MODELS, "model", "sapphirerapids" if "avx512f" in flags else "alderlake")
        case 0x41:
            return among(_ARM_PARTS, "CPU part", "generic")
        case 0x61:
            return "apple-m1"
    return "generic"
