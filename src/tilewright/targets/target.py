"""Processors as data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tilewright.ir.intrinsic import Intrinsic

LINE_BYTES = 64


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    registers: int
    """The number of vector registers."""
    flags: tuple[str, ...] = ()
    """What a C compiler needs to be told in order to use the instruction set."""
    features: tuple[str, ...] = ()
    caches: tuple[int, int, int] = (32 << 10, 512 << 10, 8 << 20)
    """The bytes of the first and second level data caches of one core, and of the last level."""
    threads: int = 1
    intrinsics: tuple[Intrinsic, ...] = ()
    """The user's, which come before the built-in ones."""

    @property
    def has_fma(self) -> bool:
        """Whether one instruction multiplies and adds with a single rounding."""
        return "avx2" in self.features or "neon" in self.features

    def lanes(self, dtype: DTypeLike) -> int:
        """How many elements of a type fill a vector."""
        return self.vector_bytes // np.dtype(dtype).itemsize


PORTABLE = Target("portable", 16, 16)
NEON = Target("neon", 16, 32, features=("neon",))
AVX2 = Target("avx2", 32, 16, ("-mavx2", "-mfma", "-mf16c"), ("avx2",))
AVX512 = Target(
    "avx512", 64, 32, (*AVX2.flags, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"), ("avx2", "avx512")
)

INSTRUCTION_SETS = {target.name: target for target in (AVX512, AVX2, NEON, PORTABLE)}
"""The best first."""

EXTENSIONS = {
    "avx512": ("avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    "avx2": ("avx_vnni",),
    "neon": ("asimddp", "i8mm", "bf16"),
}
"""The further features that built-in intrinsics use, where a processor has them."""
