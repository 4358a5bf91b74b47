"""Measures this machine's peak rates of arithmetic, and finds out which of them bounds a kernel."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tilewright.driver.definition import Definition
from tilewright.driver.variants import compile_function
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, is_float
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Block, Store
from tilewright.reports.volumes import is_double
from tilewright.targets.host import host_target

_SECONDS = 0.3


def best_time(run: Callable[[], object], prepare: Callable[[], object] = object) -> float:
    """Returns the shortest time of repeated runs, each after an untimed call of `prepare`."""
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(times) < 2 or time.perf_counter() < deadline:
        prepare()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def arithmetic_type(scheduled: Program) -> DType:
    """Returns the narrowest type that a kernel's instructions for sums take, or else the float that it computes in."""
    meanings = [block.intrinsic.meaning for block in find(Block, scheduled) if block.intrinsic]
    sums = [own for own in meanings if any(map(reduction_of, find(Store, own)))]
    types = [buffer.dtype for own in sums for buffer in own.inputs]
    return min(
        types, key=lambda dtype: (dtype.itemsize, dtype.name), default=FLOAT64 if is_double(scheduled) else FLOAT32
    )


@cache
def peak_rate(dtype: DType) -> float:
    """Returns the operations per second of a product whose weights have some type, and stay in the cache."""
    wide = (dtype if dtype == FLOAT64 else FLOAT32) if is_float(dtype) else INT32

    def product(a: Any, b: Any, c: Any) -> None:
        for i, j in np.ndindex(c.shape):
            c[i, j] = 0
            for k in range(len(b)):
                c[i, j] += a[i, k].astype(wide) * b[k, j].astype(wide)

    rows, depth, columns = 384 * host_target().threads, 1024 // dtype.itemsize, 192
    is_unsigned = dtype == np.int8 and "asimddp" not in host_target().features  # as the processor wants its factors
    a = np.ones((rows, depth), np.uint8 if is_unsigned else dtype)
    c = np.ones((rows, columns), wide)
    kernel = compile_function(Definition(product, frozen={"b": np.ones((depth, columns), dtype)}), a=a, c=c)
    return 2 * a.size * columns / best_time(lambda: kernel(a, c))
