"""Defines `tw.intrinsic`, which declares an instruction by its meaning in plain loops and its code."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, Literal

from tilewright.api.programs import program
from tilewright.errors import Error
from tilewright.frontend.intrinsics import Operand, declare_intrinsic, for_gpu, with_build_options, with_code
from tilewright.ir.intrinsic import Intrinsic


def intrinsic(
    meaning: Callable[..., Any],
    /,
    *args: Any,
    c: str = "",
    cuda: str = "",
    scope: Literal["thread", "warp"] = "thread",
    operands: Mapping[str, Operand] | None = None,
    extents: Mapping[str, tuple[str, int]] | None = None,
    setup: str = "",
    release: str = "",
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

    `${alpha}` is the value of a number among `args`. With `extents={"m": ("A", 0)}`, each call gives the length `${m}`
    of that axis, up to the one in `args`. `setup` runs on each thread before its calls, and again if the extents,
    numbers or strides in it change. `release` undoes it.

    For a GPU, the statements are `cuda` instead. With the `scope` "warp", 32 threads run them together, and the
    `layout` of an operand in registers gives each element's lane and its place among that lane's elements.
    """
    loops = program(meaning, *args)
    try:
        if not all(isinstance(code, str) for code in (c, cuda, definitions, setup, release)):
            raise Error("c, setup, release and definitions must be C code, and cuda CUDA code, as strings")
        if c and cuda:
            raise Error("it takes either c or cuda. Declare one intrinsic for each kind of target")
        declared = declare_intrinsic(loops, dict(operands or {}), dict(extents or {}), cycles)
        declared = with_code(declared, c or cuda, setup, release, definitions)
        declared = with_build_options(declared, features, include, flags, link)
        if scope != "thread" and (scope != "warp" or not cuda):
            raise Error(f'the scope must be "thread", or "warp" for code in cuda, but it is {scope!r}')
        return for_gpu(declared, scope) if cuda else declared
    except Error as error:
        where = f" ({loops.origin})" if loops.origin else ""
        raise Error(f"cannot declare the intrinsic {loops.name}{where}: {error}") from None
