"""Looks up the built-in intrinsics: those that a target offers, and each one by its name."""

import re
from collections.abc import Collection
from functools import lru_cache

from tilewright.ir.dtypes import DTYPES, INT32, DType, dtype_named
from tilewright.ir.intrinsic import MULTIPLY_ADD, Intrinsic
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu
from tilewright.targets.intrinsics.dot_products import PRODUCTS, product_family, product_tile, shapes
from tilewright.targets.intrinsics.families import Family
from tilewright.targets.intrinsics.matrix_units import chip_intrinsic
from tilewright.targets.intrinsics.nibble_products import NIBBLE_PRODUCTS, nibble_families, nibble_shapes, nibble_tile
from tilewright.targets.intrinsics.register_tiles import (
    GROUPED_TYPES,
    TILE_TYPES,
    register_tile,
    register_tiles,
    transposing_copy,
)
from tilewright.targets.intrinsics.tensor_cores import gpu_intrinsic

_TRANSPOSE = re.compile(r"transpose_([a-z]+\d+)_(2|4|8|16)")
_OUTER = re.compile(r"outer_(add|sub)_([a-z]+\d+)_([1-9]\d?)x([1-9]\d?)x(2|4|8|16)")
_PRODUCT = re.compile(r"(\w+)_([1-9]\d?)x([1-9]\d{0,2})x([1-9]\d{0,3})_(128|256|512)")


def reduction_families(target: Target, combiner: str, dtype: DType, inputs: Collection[DType]) -> list[Family]:
    """Lists the instructions that can accumulate into a type, from arrays of some types."""
    narrow = frozenset(kind.name for kind in inputs if kind.itemsize <= 2)
    return _families(target, combiner, dtype, bool(narrow) and dtype == INT32, "bfloat16" in narrow)


@lru_cache(maxsize=64)
def _families(target: Target, combiner: str, dtype: DType, integers: bool, floats: bool) -> list[Family]:
    found = [register_tiles(target, combiner, dtype)] if combiner in MULTIPLY_ADD and dtype in TILE_TYPES else []
    for stem, row in PRODUCTS.items():
        is_offered = row.feature in target.features and target.vector_bytes in row.vector_bytes
        if is_offered and combiner == "add" and (floats if row.first == "bfloat16" else integers):
            found.append(product_family(target, stem))
    return found + nibble_families(target) if integers and combiner == "add" else found


def multiplies(target: Target | None, type_name: str) -> bool:
    """Says whether a target has an instruction that sums the products of a 16-bit type of floats."""
    if isinstance(target, Gpu):
        return type_name == "float16" or (type_name == "bfloat16" and target.capability >= 80)
    if isinstance(target, Accelerator):
        return any(each.meaning.inputs[0].dtype.name == type_name for each in target.intrinsics)
    rows = (row for row in PRODUCTS.values() if row.first == type_name)
    return target is not None and any(row.feature in target.features for row in rows)


def copy_intrinsics(target: Target, dtype: DType) -> list[Intrinsic]:
    """Lists the instructions that copy a type in another order."""
    if dtype.name in GROUPED_TYPES:
        return [transposing_copy(dtype, target.lanes(INT32))]
    return [transposing_copy(dtype, target.lanes(dtype))] if dtype in TILE_TYPES else []


def builtin_intrinsic(name: str) -> Intrinsic | None:
    """Returns the intrinsic that a program or a trace names, if it is a built-in one."""
    types = [dtype.name for dtype in TILE_TYPES]
    if (found := _TRANSPOSE.fullmatch(name)) and found[1] in (*types, *GROUPED_TYPES):
        return transposing_copy(dtype_named(found[1]), int(found[2]))
    if (found := _OUTER.fullmatch(name)) and found[2] in types:
        return register_tile(found[1], DTYPES[found[2]], int(found[3]), int(found[4]), int(found[5]))
    if (found := _PRODUCT.fullmatch(name)) and (row := PRODUCTS.get(found[1])):
        rows, columns, depth, bits = map(int, found.groups()[1:])
        if bits // 8 in row.vector_bytes and (rows, columns, depth) in dict(shapes(row, bits // 8)):
            return product_tile(found[1], rows, columns, depth, bits // 8)
    if found and (nibbles := NIBBLE_PRODUCTS.get(found[1])):
        rows, columns, depth, bits = map(int, found.groups()[1:])
        if bits // 8 in nibbles.vector_bytes and (rows, columns, depth) in dict(nibble_shapes(nibbles, bits // 8)):
            return nibble_tile(found[1], bits // 8, rows, columns, depth)
    return gpu_intrinsic(name) or chip_intrinsic(name)


def smaller_tile(intrinsic: Intrinsic, axis: int, extent: int) -> Intrinsic | None:
    """Returns a built-in register tile with fewer rows (axis 0) or columns (axis 1), if its family has that size."""
    outer = _OUTER.fullmatch(intrinsic.name)
    found = outer or _PRODUCT.fullmatch(intrinsic.name)
    if not found or builtin_intrinsic(intrinsic.name) != intrinsic:
        return None
    start, end = found.span((3 if outer else 2) + axis)
    number = extent // int(outer[5]) if outer and axis else extent
    return builtin_intrinsic(f"{intrinsic.name[:start]}{number}{intrinsic.name[end:]}")


def lacking(target: Target, intrinsic: Intrinsic) -> str | None:
    """Returns the reason why a target cannot run an instruction, or None if it can."""
    if isinstance(target, Accelerator):
        return None if intrinsic in target.intrinsics else f"{target.name} has no unit for it"
    if not intrinsic.code:
        return "it has no code"
    if isinstance(target, Gpu) and not intrinsic.is_cuda and gpu_intrinsic(intrinsic.name) != intrinsic:
        return "its code is not for a GPU"
    if intrinsic.is_cuda and not isinstance(target, Gpu):
        return "its code is for a GPU"
    features = list(target.features)
    if isinstance(target, Gpu) and intrinsic.is_cuda:
        features += [f"sm_{capability}" for capability in range(target.capability + 1)]
    missing = [feature for feature in intrinsic.features if feature not in features]
    return f"this processor lacks {' and '.join(missing)}" if missing else None
