"""Describes the machine that this process runs on."""

import ctypes
import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from tilewright.errors import Error
from tilewright.runtime._native import usable_cpus
from tilewright.targets.cpu import EXTENSIONS, INSTRUCTION_SETS, Cpu
from tilewright.targets.microarchitectures import identify

_NEEDS = {
    "avx512": ("AVX2", "FMA3", "F16C", "AVX512F", "AVX512VL", "AVX512BW", "AVX512DQ"),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "neon": ("ASIMD",),
    "portable": (),
}
"""What each instruction set needs, in NumPy's words."""


def host_target() -> Cpu:
    """Describes this CPU, with its best instruction set or the one that `TILEWRIGHT_ISA` names."""
    available = [name for name in INSTRUCTION_SETS if all(map(__cpu_features__.get, _NEEDS[name]))]
    name = os.environ.get("TILEWRIGHT_ISA") or available[0]
    if name not in available:
        raise Error(f"TILEWRIGHT_ISA is {name!r}, but this processor runs only {', '.join(available)}")
    target = INSTRUCTION_SETS[name].built_as(_microarchitecture(), _caches())
    tuning = ("-mtune=native",) if "avx2" in target.features else ()
    extensions = (word for word in EXTENSIONS.get(name, ()) if word in host_features())
    features = (*target.features, *extensions)
    return replace(target, flags=target.flags + tuning, features=features, threads=thread_count())


@cache
def host_features() -> frozenset[str]:
    """Returns this processor's features, in the words of Linux's /proc/cpuinfo."""
    try:
        return _macos_features() if sys.platform == "darwin" else _linux_features()
    except (OSError, subprocess.CalledProcessError):
        return frozenset()


def _linux_features() -> frozenset[str]:
    facts = _cpu_facts()
    features = frozenset(facts.get("flags", facts.get("Features", "")).split())
    # AMX's registers have to be asked for, by arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
    if "amx_tile" in features and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))):
        return frozenset(word for word in features if not word.startswith("amx"))
    return features


def _macos_features() -> frozenset[str]:
    lines = subprocess.check_output(["/usr/sbin/sysctl", "hw.optional"], text=True).splitlines()
    words = (
        line.removesuffix(": 1").rpartition(".")[2].removeprefix("FEAT_").lower()
        for line in lines
        if line.endswith(": 1")
    )
    return frozenset({"dotprod": "asimddp", "advsimd": "asimd", "avx2_0": "avx2"}.get(word, word) for word in words)


def thread_count() -> int:
    """Returns how many threads kernels use: `TILEWRIGHT_THREADS`, or else one for each usable core."""
    if setting := os.environ.get("TILEWRIGHT_THREADS"):
        if not setting.strip().isdecimal() or not 0 < int(setting) <= 1 << 16:
            raise Error(f"TILEWRIGHT_THREADS must be a positive number of threads, but it is {setting!r}")
        return int(setting)
    return usable_cores()


def usable_cores() -> int:
    """Counts the cores that this process may run on, within a container's quota, as exported C does too."""
    return usable_cpus()


@cache
def processor_name() -> str:
    """Returns the make and the model. Virtual machines give many models one name, so the numbers are included."""
    try:
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        facts = _cpu_facts()
    except (OSError, subprocess.CalledProcessError):
        return platform.machine()
    keys = "model name", "cpu family", "model", "CPU implementer", "CPU part"
    return " ".join(facts[key] for key in keys if key in facts) or platform.machine()


def _cpu_facts() -> dict[str, str]:
    """Reads what Linux says about the first core."""
    with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        return {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in takewhile(str.strip, lines))}


@cache
def _microarchitecture() -> str:
    if sys.platform == "darwin":
        return "apple-m1" if platform.machine() == "arm64" else "generic"
    try:
        return identify(_cpu_facts())
    except OSError:
        return "generic"


@cache
def _caches() -> tuple[int, ...]:
    sizes = dict(enumerate(INSTRUCTION_SETS["portable"].caches, 1))
    with suppress(OSError, ValueError, subprocess.CalledProcessError):
        sizes |= _macos_caches() if sys.platform == "darwin" else _linux_caches()
    return sizes[1], sizes[2], sizes[3]


def _linux_caches() -> dict[int, int]:
    return {
        int((folder / "level").read_text()): int((folder / "size").read_text().strip().removesuffix("K")) << 10
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        if (folder / "type").read_text().strip() != "Instruction"
    }


def _macos_caches() -> dict[int, int]:
    """Returns the cache sizes of one core on macOS. Apple's cores share their L2 cache in groups of four."""
    first, second = map(
        int, subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.l1dcachesize", "hw.l2cachesize"]).split()
    )
    return {1: first, 2: second // 4 if second > 2 << 20 else second}
