"""Element types. They are NumPy's own, so that NumPy itself can be asked about promotion."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

STORAGE_ONLY = (FLOAT16, BFLOAT16)
"""Types that are loaded, stored, selected and cast, but computed with in float32."""

_INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in (BOOL, *_INTEGERS, *STORAGE_ONLY, FLOAT32, FLOAT64)}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type or bool."""
    if dtype == BOOL:
        return 0, 1
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)
