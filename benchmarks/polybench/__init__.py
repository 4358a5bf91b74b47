"""The 30 algorithms of PolyBench through `tilewright opt`, beside gcc and beside clang with Polly."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tilewright.targets.host import thread_count

FOLDER = Path(__file__).parent
KERNELS = sorted(path.stem for path in FOLDER.glob("*.c"))
GCC = ["gcc", "-O3", "-march=native"]
POLLY = ["clang-19", "-O3", "-march=native", "-mllvm", "-polly", "-mllvm", "-polly-parallel", "-lgomp"]
LEAST_OF_GCC, LEAST_MEAN, MOST_SECONDS = 0.9, 2.0, 10


def run(compiler, source, folder):
    """The seconds of the program's fastest run, and its arrays."""
    subprocess.run([*compiler, f"-I{FOLDER}", source, "-o", folder / "program", "-lm"], check=True)
    settings = os.environ | {"OMP_NUM_THREADS": str(thread_count())}
    seconds, _, values = subprocess.check_output([folder / "program"], env=settings).partition(b"\n")
    return float(seconds), np.frombuffer(values)


def optimized(name, folder, *flags):
    command = [sys.executable, "-m", "tilewright", "opt", FOLDER / f"{name}.c", "-o", folder / "optimized.c", *flags]
    subprocess.run(command, check=True)
    return folder / "optimized.c"


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-8)


def run_suite(only):
    has_polly = shutil.which(POLLY[0])
    print(f"\n{'polybench':16}{'opt, s':>7}{'ours, ms':>10}{'gcc, ms':>10}{'Polly, ms':>11}{'of gcc':>8}{'of best':>9}")
    ratios, met = [], True
    for name in (name for name in KERNELS if not only or any(word in name for word in only)):
        with tempfile.TemporaryDirectory() as temporary:
            folder, start = Path(temporary), time.perf_counter()
            source = optimized(name, folder)
            compiling = time.perf_counter() - start
            ours, got = run([*GCC, "-fopenmp"], source, folder)
            gcc, expected = run(GCC, FOLDER / f"{name}.c", folder)
            polly = run(POLLY, FOLDER / f"{name}.c", folder)[0] if has_polly else np.inf
        assert_close(got, expected)
        ratios.append(min(gcc, polly) / ours)
        met &= (good := gcc / ours >= LEAST_OF_GCC and compiling <= MOST_SECONDS)
        times = f"{compiling:7.1f}{ours * 1e3:10.2f}{gcc * 1e3:10.2f}{polly * 1e3:11.2f}"
        print(f"{name:16}{times}{gcc / ours:8.2f}{ratios[-1]:9.2f}{'  missed' * (not good)}", flush=True)
    mean = statistics.geometric_mean(ratios or [LEAST_MEAN])
    print(f"{'geometric mean' + ' (clang-19 is missing)' * (not has_polly):62}{mean:9.2f}")
    return met and (bool(only) or mean >= LEAST_MEAN)
