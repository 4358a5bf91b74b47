"""Processors by name, for code that will run elsewhere."""

from dataclasses import replace

from tilewright.errors import Error
from tilewright.targets.target import AVX2, AVX512, NEON, PORTABLE, Target

_THREADS = 4
"""What the schedule is made for. The code uses as many as there are."""


def _cpu(base: Target, first: int, second: int, features: str = "") -> Target:
    caches = first << 10, second << 10, max(second << 10, base.caches[2])
    return replace(base, features=(*base.features, *features.split()), caches=caches, threads=_THREADS)


CPUS = {
    "portable": _cpu(PORTABLE, 32, 256),
    "x86-64-v3": _cpu(AVX2, 32, 256),
    "x86-64-v4": _cpu(AVX512, 32, 1024),
    "znver3": _cpu(AVX2, 32, 512),
    "znver4": _cpu(AVX512, 32, 1024, "avx512_vnni avx512_bf16"),
    "icelake-server": _cpu(AVX512, 48, 1280, "avx512_vnni"),
    "armv8": _cpu(NEON, 32, 256),
    "cortex-a53": _cpu(NEON, 32, 128),
    "cortex-a72": _cpu(NEON, 32, 256),
    "cortex-a76": _cpu(NEON, 64, 512, "asimddp"),
    "neoverse-n1": _cpu(NEON, 64, 1024, "asimddp"),
    "neoverse-v1": _cpu(NEON, 64, 1024, "asimddp i8mm bf16"),
    "apple-m1": _cpu(NEON, 128, 3072, "asimddp"),
}


def cpu_named(name: str) -> Target:
    if not isinstance(name, str) or name not in CPUS:
        raise Error(f"there is no processor {name!r}. The known ones are: {', '.join(CPUS)}.")
    return CPUS[name]
