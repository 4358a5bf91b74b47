"""Describes CPUs: their instruction sets, and the processors that code can be exported for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.targets.base import Target
from tilewright.targets.intrinsics.dot_products import optional_features
from tilewright.targets.microarchitectures import MICROARCHITECTURES


@dataclass(frozen=True, kw_only=True)
class Cpu(Target):
    """Describes a CPU. Its name is that of its instruction set, and it has three levels of cache."""

    flags: tuple[str, ...] = ()
    """What a C compiler needs to be told in order to use the instruction set."""

    @property
    def has_fma(self) -> bool:
        return "avx2" in self.features or "neon" in self.features

    @property
    def has_vector_arithmetic(self) -> bool:
        return True

    @property
    def has_mask_registers(self) -> bool:
        return "avx512" in self.features

    def built_as(self, microarchitecture: str, caches: Sequence[int | None] = ()) -> "Cpu":
        """Returns the same instruction set on another design. `caches` overrules the capacities of its first levels."""
        design = MICROARCHITECTURES[microarchitecture]
        levels = list(design.levels)
        for number, capacity in enumerate(caches):
            levels[number] = replace(levels[number], capacity=capacity or levels[number].capacity)
        levels[2] = replace(levels[2], capacity=max(levels[1].capacity, levels[2].capacity))
        return replace(self, core=design.core_for(self.vector_bytes), levels=tuple(levels))


_GENERIC = MICROARCHITECTURES["generic"]

PORTABLE = Cpu("portable", vector_bytes=16, registers=16, core=_GENERIC.core, levels=_GENERIC.levels)
NEON = replace(PORTABLE, name="neon", registers=32, features=("neon",))
AVX2 = replace(PORTABLE, name="avx2", vector_bytes=32, features=("avx2",), flags=("-mavx2", "-mfma", "-mf16c"))
AVX512 = replace(
    AVX2,
    name="avx512",
    vector_bytes=64,
    registers=32,
    features=("avx2", "avx512"),
    flags=(*AVX2.flags, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"),
)

INSTRUCTION_SETS = {target.name: target for target in (AVX512, AVX2, NEON, PORTABLE)}
"""The best comes first."""

EXTENSIONS = {target.name: optional_features(target) for target in (AVX512, AVX2, NEON)}
"""The further features that built-in intrinsics use, where a processor has them."""

_EXPORTED_THREADS = 4
"""What an exported schedule is made for. The code uses as many as there are."""


def _processor(base: Cpu, microarchitecture: str, features: str = "", second_level: int | None = None) -> Cpu:
    cpu = base.built_as(microarchitecture, (None, second_level))
    return replace(cpu, features=(*base.features, *features.split()), threads=_EXPORTED_THREADS)


CPUS = {
    "portable": _processor(PORTABLE, "generic", second_level=256 << 10),
    "x86-64-v3": _processor(AVX2, "generic", second_level=256 << 10),
    "x86-64-v4": _processor(AVX512, "skylake-server"),
    "znver2": _processor(AVX2, "zen2"),
    "znver3": _processor(AVX2, "zen3"),
    "znver4": _processor(AVX512, "zen4", "avx512_vnni avx512_bf16"),
    "znver5": _processor(AVX512, "zen5", "avx512_vnni avx512_bf16"),
    "icelake-server": _processor(AVX512, "icelake-server", "avx512_vnni"),
    "armv8": _processor(NEON, "generic", second_level=256 << 10),
    "cortex-a53": _processor(NEON, "cortex-a53"),
    "cortex-a72": _processor(NEON, "cortex-a72"),
    "cortex-a76": _processor(NEON, "neoverse-n1", "asimddp", second_level=512 << 10),
    "neoverse-n1": _processor(NEON, "neoverse-n1", "asimddp"),
    "neoverse-v1": _processor(NEON, "neoverse-v1", "asimddp i8mm bf16"),
    "apple-m1": _processor(NEON, "apple-m1", "asimddp"),
}


def cpu_named(name: str) -> Cpu:
    """Returns the description of a processor that code can be exported for."""
    if not isinstance(name, str) or name not in CPUS:
        raise Error(f"there is no processor {name!r}. The known ones are: {', '.join(CPUS)}.")
    return CPUS[name]
