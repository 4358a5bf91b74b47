"""Describes the built-in accelerators. Memories and units are as published; rates and latencies are estimates."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from tilewright.errors import Error
from tilewright.targets.accelerator import Accelerator, Copy, Link, MatrixUnit, Memory, ScalarUnit, VectorUnit
from tilewright.targets.intrinsics.matrix_units import cube_products, mxu_products

_NOT_IN_PALLAS = "cbrt expm1 sinh cosh arcsin arccos arctan arcsinh arccosh arctanh gamma lgamma"
_KIB = 1 << 10
_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")


def _davinci() -> Accelerator:
    moves = [Copy("move", strides=True)]
    loads = [Copy("load_2d", strides=True, pads=True), Copy("load_img2col", strides=True, pads=True, windows=True)]
    outer = partial(Link, bytes_per_cycle=128, latency=100, burst=32, copies=moves)
    return Accelerator(
        "Ascend 910",
        memories=[
            Memory("GM", 32 << 30),
            Memory("L1", 1024 * _KIB, alignment=512, row_bytes=32),
            Memory("L0A", 64 * _KIB, alignment=512, rows=16, row_bytes=32),
            Memory("L0B", 64 * _KIB, alignment=512, rows=16, row_bytes=32),
            Memory("L0C", 256 * _KIB, alignment=1024, rows=16, row_bytes=64),
            Memory("UB", 256 * _KIB, alignment=32, row_bytes=32),
        ],
        links=[
            outer("GM", "L1", pipe="MTE2"),
            outer("GM", "UB", pipe="MTE2"),
            outer("UB", "GM", pipe="MTE3"),
            Link("L1", "L0A", pipe="MTE1", bytes_per_cycle=512, latency=16, copies=loads),
            Link("L1", "L0B", pipe="MTE1", bytes_per_cycle=256, latency=16, copies=loads),
            Link("L0C", "UB", pipe="V", bytes_per_cycle=256, latency=16, burst=32, copies=moves),
            Link("UB", "L1", pipe="MTE3", bytes_per_cycle=128, latency=16, burst=32, copies=moves),
        ],
        units=[
            MatrixUnit("cube", pipe="M", intrinsics=cube_products(), latency=16),
            VectorUnit(
                "vector",
                pipe="V",
                memory="UB",
                bytes_per_cycle=256,
                dtypes=[*_INTEGERS, "float16", "float32"],
                latency=16,
            ),
            ScalarUnit("scalar", pipe="S", memories=["GM", "UB"]),
        ],
        cores=32,
    )


def _davinci_910b() -> Accelerator:
    """Describes the later chip, whose cube and vector unit meet only in the main memory."""
    first = _davinci()
    smaller = {"L1": 512 * _KIB, "L0C": 128 * _KIB, "UB": 192 * _KIB}
    links = {str(link): link for link in first.links}
    del links["L0C->UB"], links["UB->L1"]
    return replace(
        first,
        name="Ascend 910B",
        memories=[replace(each, capacity=smaller.get(each.name, each.capacity)) for each in first.memories],
        links=[*links.values(), replace(links["UB->GM"], source="L0C", pipe="FIX")],
        cores=24,
        gigahertz=1.8,
    )


def _tpu(version: int) -> Accelerator:
    """Describes one core of a TPU."""
    arrays, rate, gigahertz = {2: (1, 500, 0.7), 3: (2, 480, 0.94)}[version]
    dma = partial(Link, pipe="DMA", bytes_per_cycle=rate, latency=500, burst=512)
    dtypes = [*_INTEGERS, "bfloat16", "float16", "float32"]
    return Accelerator(
        f"TPU v{version}",
        memories=[Memory("HBM", (4 << 30) << (version - 1)), Memory("VMEM", 16 << 20, rows=8, row_bytes=512)],
        links=[dma("HBM", "VMEM"), dma("VMEM", "HBM")],
        units=[
            MatrixUnit("MXU", pipe="core", intrinsics=mxu_products(arrays)),
            VectorUnit(
                "VPU", pipe="core", memory="VMEM", bytes_per_cycle=8 * 512, dtypes=dtypes, lacks=_NOT_IN_PALLAS.split()
            ),
        ],
        gigahertz=gigahertz,
        language="pallas",
    )


CHIPS: dict[str, Callable[[], Accelerator]] = {
    "davinci": _davinci,
    "davinci-910b": _davinci_910b,
    "tpu": partial(_tpu, 3),
    "tpu-v2": partial(_tpu, 2),
    "tpu-v3": partial(_tpu, 3),
}


@cache
def chip(name: str) -> Accelerator:
    """Returns the description of a built-in accelerator, to read or to vary with `dataclasses.replace`."""
    if name not in CHIPS:
        raise Error(f"there is no accelerator {name!r}. The built-in ones are: {', '.join(CHIPS)}.")
    return CHIPS[name]()
