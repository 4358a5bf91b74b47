"""Kernels that Pallas's interpreter runs, but that break one of Mosaic's rules."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.pallas import check_for_tpu

jax = pytest.importorskip("jax")
pl, pltpu, jnp = map(pytest.importorskip, ["jax.experimental.pallas", "jax.experimental.pallas.tpu", "jax.numpy"])


def check(line, dtype="float32", shape=(2, 32, 256), numbers=1):
    """Checks a line of Pallas. X and Y are in HBM, `a` is in VMEM, and `i` is known only at run time."""

    def kernel(N, X, Y):
        def task(a, ready):
            def copy(source, target):
                pltpu.async_copy(source, target, ready).wait()

            names = {"pl": pl, "pltpu": pltpu, "jnp": jnp, "ds": pl.ds, "copy": copy}
            exec(line, names | {"X": X, "a": a, "i": N[0]})
            copy(a, Y)

        pl.run_scoped(task, pltpu.VMEM(shape, dtype), pltpu.SemaphoreType.DMA)

    array = jax.ShapeDtypeStruct(shape, dtype)
    in_smem, in_hbm = (pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.HBM))
    call = pl.pallas_call(kernel, array, in_specs=[in_smem, in_hbm], out_specs=in_hbm)
    check_for_tpu("the kernel", call, [jax.ShapeDtypeStruct((numbers,), np.int32), array], tw.chip("tpu"))


@pytest.mark.parametrize(
    "problem, line, options",
    [
        ("start at a multiple of 8", "copy(X.at[0, ds(4, 8)], a.at[0, ds(0, 8)])", {}),
        ("start at a multiple of 128", "copy(X.at[0, :, ds(64 * i, 128)], a.at[0, :, ds(0, 128)])", {}),
        ("move a multiple of 128", "copy(X.at[0, :, ds(0, 100)], a.at[0, :, ds(0, 100)])", {}),
        ("move a multiple of 8", "copy(X.at[0, ds(0, i)], a.at[0, ds(0, i)])", {}),
        ("multiple of 32", "copy(X.at[0, ds(8, 8)], a.at[0, ds(8, 8)])", {"dtype": "int8"}),
        ("keep the last two axes", "copy(X.at[:, 0], a.at[:, 0])", {"shape": (8, 1, 128)}),
        ("multiple of 128", "a[0, :, :128] = a[1, :, ds(i, 128)]", {}),
        ("multiple of 8", "a[0, ds(i, 8)] = a[1, :8]", {}),
        ("narrow numbers", "a[0, :3] = a[1, :3]", {"dtype": "bfloat16"}),
        ("with 128 columns", "a[0, :8] = a[1, ds(0, 8, 2)]", {}),
        ("with 128 columns", "a[0, ds(0, 8, 2)] = a[1, :8]", {}),
        ("consecutive lanes", "a[0, :, :64] = a[1, :, ds(0, 64, 2)]", {"shape": (2, 8, 128)}),
        ("no f16", "pass", {"dtype": "float16"}),
        ("in 32 bits", "a[0] = a[0] * a[1]", {"dtype": "int8"}),
        ("reshape", "a[0, :6, :10] = a[1, :10, :6].reshape(6, 10)", {}),
        ("sublanes and lanes", "a[0] = a[0] + a[1, :1, :1]", {}),
        ("between masks", "a[0] = jnp.where(a[0] > 0, a[1] > 0, a[1] > 1).astype(jnp.float32)", {}),
        ("whole tiles", "a[0, :, :100] = pltpu.roll(a[1, :, :100], i, 1)", {}),
        ("reduce the last two", "a[0, :1, :2] = a[...].sum((1, 2))[None]", {}),
        ("two axes", "a[...] = a[...] @ a[...]", {"shape": (2, 128, 128)}),
        ("of VMEM", "pass", {"shape": (5, 1024, 1024)}),
        ("of VMEM", "a[...] = jnp.exp(a[...])", {"shape": (2, 1024, 1024)}),
        ("of VMEM", "pass", {"shape": (5000, 3, 3)}),
        ("of SMEM", "pass", {"numbers": 5000}),
        ("cannot lower", "a[0, :1] = a[1].prod(0, keepdims=True)", {}),
    ],
)
def test_a_broken_rule_is_named(problem, line, options):
    with pytest.raises(tw.Error, match=problem):
        check(line, **options)


def test_what_the_rules_allow():
    check("copy(X.at[i, ds(pl.multiple_of(i, 8), 8 * i)], a.at[0, ds(8, 8 * i)])", shape=(2, 32, 100))
    check("a[0, ds(i, 8, 2)] = a[1, ds(i, 8)]; a[0, 3:8, 1:4] = a[1, :3, 7:12].T", shape=(2, 32, 128))
