"""TVM's side of the comparison of tuners. It runs as a script, in an interpreter that needs only TVM.

Use apache-tvm 0.27.0 with apache-tvm-ffi 0.1.14.post0 and xgboost; later builds crash.

The arguments are the workload, the seconds to tune for, and the shapes of the three arrays. The first answer is
the seconds that tuning took. After that, each line of input is answered with the median seconds of a call.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule


def matmul(a, b, shape):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(shape, lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))


def convolution(x, w, shape):
    batch, height, width, channels = x.shape

    def or_zero(n, i, j, c):
        return te.if_then_else(te.all(i >= 1, i <= height, j >= 1, j <= width), x[n, i - 1, j - 1, c], 0.0)

    padded = te.compute((batch, height + 2, width + 2, channels), or_zero)
    r, s, c = (te.reduce_axis((0, extent)) for extent in w.shape[:3])
    return te.compute(shape, lambda n, i, j, k: te.sum(padded[n, i + r, j + s, c] * w[r, s, c, k], axis=[r, s, c]))


def tuned(function, target, seconds):
    """MetaSchedule counts trials, not seconds. It gets no more candidates once the time is up.

    Its clock starts only when it has set itself up, which takes a while.
    """
    start = cache(time.monotonic)

    @derived_object
    class Timed(meta_schedule.search_strategy.PySearchStrategy):
        def __init__(self, inner):
            self.inner = inner

        def _initialize_with_tune_context(self, context):
            self.inner._initialize_with_tune_context(context)

        def pre_tuning(self, *args):
            self.inner.pre_tuning(*args)

        def post_tuning(self):
            self.inner.post_tuning()

        def generate_measure_candidates(self):
            return self.inner.generate_measure_candidates() if time.monotonic() < start() + seconds else None

        def notify_runner_results(self, candidates, results):
            self.inner.notify_runner_results(candidates, results)

        def clone(self):
            return Timed(self.inner.clone())

    @derived_object
    class Builder(meta_schedule.builder.PyBuilder):
        """The default one restarts its workers often, and each takes a long time to import TVM's intrinsics."""

        def build(self, inputs):
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
                return list(threads.map(built, inputs))

    def built(given):
        module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(given.mod)
        path = meta_schedule.builder.local_builder.default_export(tvm.driver.build(module, target=given.target))
        return meta_schedule.builder.BuilderResult(path, None)

    options = {"strategy": Timed(meta_schedule.search_strategy.EvolutionarySearch()), "builder": Builder()}
    with tempfile.TemporaryDirectory() as folder:
        found = meta_schedule.tune_tir(function, target, folder, 1 << 20, num_trials_per_iter=32, **options)
        return tvm.compile(meta_schedule.tir_integration.compile_tir(found, function, target).mod, target)


def main():
    name, seconds, *sizes = sys.argv[1:]
    shapes = [tuple(map(int, size.split(","))) for size in sizes]
    operands = [te.placeholder(shape) for shape in shapes[:2]]
    result = {"matmul": matmul, "convolution": convolution}[name](*operands, shapes[2])
    cores = len(os.sched_getaffinity(0))
    os.environ["TVM_NUM_THREADS"] = str(cores)
    cpu = os.environ.get("TVM_CPU") or tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": cores})
    start = time.monotonic()
    kernel = tuned(te.create_prim_func([*operands, result]), target, float(seconds))
    print("answer", time.monotonic() - start, flush=True)
    args = [tvm.runtime.tensor(np.random.default_rng(0).random(shape, np.float32)) for shape in shapes]
    for _ in sys.stdin:
        times = []
        while sum(times) < 0.05:
            start = time.perf_counter()
            kernel(*args)
            times.append(time.perf_counter() - start)
        print("answer", statistics.median(times), flush=True)


if __name__ == "__main__":
    main()
