"""Defines the matrix products of the built-in accelerators."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec

from tilewright.ir.dtypes import dtype_named
from tilewright.ir.expr import Op, cast_to
from tilewright.ir.intrinsic import Intrinsic, Operand
from tilewright.targets.intrinsics.families import meaning


def _product(name: str, types: str, extents: Mapping[str, int], right: str, memories: str, cycles: float) -> Intrinsic:
    first, second, total = map(dtype_named, types.split())
    loops = meaning(
        name,
        extents,
        {"A": (first, "ik"), "B": (second, right), "C": (total, "ij")},
        lambda a, b, c: Op("add", (c, Op("mul", (cast_to(total, a), cast_to(total, b))))),
    )
    operands = (Operand(array, 0, memory) for array, memory in zip("ABC", memories.split(), strict=True))
    return Intrinsic(name, loops, tuple(operands), "", cycles, "unit")


@cache
def cube_products() -> tuple[Intrinsic, ...]:
    """Returns the products of a Da Vinci core's cube unit."""
    return tuple(
        _product(f"mmad_{name}", types, {"i": 16, "j": 16, "k": depth}, "jk", "L0A L0B L0C", 1)
        for name, types, depth in (
            ("float16", "float16 float16 float32", 16),
            ("int8", "int8 int8 int32", 32),
            ("uint8", "uint8 uint8 int32", 32),
            ("uint8_int8", "uint8 int8 int32", 32),
        )
    )


@cache
def mxu_products(arrays: int = 2) -> tuple[Intrinsic, ...]:
    """Returns the products of a TPU core with so many matrix units. Float32 at full precision takes six passes."""
    passes = {"float32": 6, "bfloat16": 1} if find_spec("ml_dtypes") else {"float32": 6}
    extents = {"i": 8, "j": 128, "k": 128}
    return tuple(
        _product(f"mxu_{name}", f"{name} {name} float32", extents, "kj", "VMEM VMEM VMEM", 8 * count / arrays)
        for name, count in passes.items()
    )


def chip_intrinsic(name: str) -> Intrinsic | None:
    """Returns the product that has a name, if there is one."""
    products = cube_products() if name.startswith("mmad_") else mxu_products() if name.startswith("mxu_") else ()
    return next((each for each in products if each.name == name), None)
