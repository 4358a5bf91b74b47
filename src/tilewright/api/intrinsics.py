"""Defines `tw.intrinsic`, which declares an instruction by its meaning in plain loops and its code."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

from tilewright.api.programs import program
from tilewright.errors import Error
from tilewright.frontend.intrinsics import Operand, declare_intrinsic, with_build_options
from tilewright.ir.intrinsic import Intrinsic


def intrinsic(
    meaning: Callable[..., Any],
    /,
    *args: Any,
    c: str = "",
    operands: Mapping[str, Operand] | None = None,
    features: Iterable[str] = (),
    include: Iterable[str | PathLike[str]] = (),
    definitions: str = "",
    flags: Iterable[str] = (),
    link: Iterable[str | PathLike[str]] = (),
    cycles: float | None = None,
) -> Intrinsic:
    """Declares an instruction that does what `meaning` does on arrays like `args`, for `tw.jit` and `tensorize`.

    In the statements `c`, `$A` points to operand A, `${A[1, 2]}` is an element, and `${A.stride[0]}` counts the
    elements between rows. `include` has system headers such as "<immintrin.h>", or paths. `flags` and `link` go to the
    C compiler before and after the source. `cycles` ranks it among several intrinsics that match. One for a
    `tw.MatrixUnit` needs no code.
    """
    loops = program(meaning, *args)
    try:
        if not isinstance(c, str) or not isinstance(definitions, str):
            raise Error("c and definitions must be C code, as strings")
        declared = declare_intrinsic(loops, dict(operands or {}), c, definitions, cycles)
        return with_build_options(declared, features, include, flags, link)
    except Error as error:
        where = f" ({loops.origin})" if loops.origin else ""
        raise Error(f"cannot declare the intrinsic {loops.name}{where}: {error}") from None
