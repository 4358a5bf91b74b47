"""Names the element types, which are NumPy's own so that NumPy itself can be asked about promotion."""

from typing import Any, cast

import numpy as np

from tilewright.errors import Error

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

_INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in (BOOL, *_INTEGERS, FLOAT16, FLOAT32, FLOAT64)}
"""The element types that NumPy itself defines."""

TYPE_NAMES = (*DTYPES, "bfloat16")


def dtype_named(name: str) -> DType:
    """Returns the type that has one of the `TYPE_NAMES`."""
    if name != "bfloat16":
        return DTYPES[name]
    try:
        import ml_dtypes  # noqa: PLC0415 (an extra, which is slow to load)
    except ImportError:
        raise Error("bfloat16 needs the ml_dtypes package. Install tilewright[bfloat16].") from None
    return cast(DType, np.dtype(ml_dtypes.bfloat16))


def is_bfloat16(dtype: DType) -> bool:
    """Tells whether a type is bfloat16, without loading the package that defines it."""
    return dtype.type.__name__ == "bfloat16"


def is_supported(dtype: DType) -> bool:
    """Tells whether a buffer can have elements of this type."""
    return dtype in DTYPES.values() or (is_bfloat16(dtype) and dtype.isnative)


def is_storage_only(dtype: DType) -> bool:
    """Tells whether values are loaded, stored, selected and cast in this type, but computed with in float32."""
    return dtype == FLOAT16 or is_bfloat16(dtype)


def is_float(dtype: DType) -> bool:
    """Tells whether a type is a floating-point one, as bfloat16 is too."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def reinterpreted(dtype: DType) -> DType:
    """Returns the signed integer type with the width of a float type, or the other way round."""
    return np.dtype(f"{'i' if is_float(dtype) else 'f'}{dtype.itemsize}")


def is_integer(dtype: DType) -> bool:
    """Tells whether a type is a signed or unsigned integer, which bool is not."""
    return dtype.kind in "iu"


def is_complex(dtype: DType) -> bool:
    """Tells whether a type is one of the complex ones that callers and the Python front end have, but no program."""
    return dtype.kind == "c" and dtype in (COMPLEX64, COMPLEX128)


def part_type(dtype: DType) -> DType:
    """Returns the type of the two parts of a complex type, and any other type as it is."""
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def complex_type(dtype: DType) -> DType:
    """Returns the complex type whose parts have the type, or the precision, of a given one."""
    return np.promote_types(dtype, COMPLEX64)


def largest_float(dtype: DType) -> float:
    """Returns the largest finite number of a floating-point type."""
    return 2.0**127 * (2 - 2.0**-7) if is_bfloat16(dtype) else float(np.finfo(dtype).max)


def limits(dtype: DType) -> tuple[int, int]:
    """Returns the least and the greatest value of an integer type or of bool."""
    if dtype == BOOL:
        return 0, 1
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)
