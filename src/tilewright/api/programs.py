"""Defines the functions that read block programs, from Python loops or the block dialect, and that build them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, overload

from tilewright.analysis.dataflow import program_dataflow
from tilewright.analysis.validate import validate
from tilewright.api.function import define
from tilewright.api.kernel import Kernel
from tilewright.dialect.parser import Parsed, parse_function, parse_text
from tilewright.driver.jobs import scheduled_job
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import Machine, Simulate
from tilewright.driver.pipeline import compile_kernel
from tilewright.errors import Error
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.program import Program
from tilewright.normalize.blocks import normalize
from tilewright.polyhedra.scop import Dataflow
from tilewright.runtime.interface import Interface, name_arguments, signature_of
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.intrinsics.catalog import builtin_intrinsic


def program(
    function: Callable[..., Any],
    /,
    *args: Any,
    dynamic: bool = False,
    strict: bool = False,
    fastmath: bool = False,
    **kwargs: Any,
) -> Program:
    """Returns the unscheduled block program of a function on these arguments. A `tw.Tensor` may stand for an array."""
    definition = define(function, dynamic, FloatMode(strict, fastmath))
    arguments = name_arguments(definition.name, definition.signature, args, kwargs)
    with compiler_lock():
        return normalize(definition.translate(arguments).whole_program())


def parse(text: str, intrinsics: Iterable[Intrinsic] = ()) -> Program:
    """Reads the block dialect, which `str(program)` prints, without executing it, and checks the program."""
    if not isinstance(text, str):
        raise Error(f"tw.parse takes the text of a program, but got {type(text).__name__}; tw.blocks takes a function")
    return _checked(parse_text(text, _lookup(intrinsics), "<text>", 1))


@overload
def blocks(function: Callable[..., Any], /, *, intrinsics: Iterable[Intrinsic] = ...) -> Program: ...
@overload
def blocks(*, intrinsics: Iterable[Intrinsic] = ...) -> Callable[[Callable[..., Any]], Program]: ...
def blocks(
    function: Callable[..., Any] | None = None, /, *, intrinsics: Iterable[Intrinsic] = ()
) -> Program | Callable[[Callable[..., Any]], Program]:
    """Reads a function written in the block dialect as a program, and checks it. Also a decorator."""
    if function is None:
        return functools.partial(blocks, intrinsics=tuple(intrinsics))
    return _checked(parse_function(function, _lookup(intrinsics)))


def build(program: Program, *, target: str | Accelerator = "cpu", simulate: Simulate = False) -> Kernel:
    """Compiles exactly the given schedule."""
    machine = Machine(target, simulate)
    if not isinstance(program, Program):
        raise Error(f"tw.build takes a program, such as a schedule's .program, but got {type(program).__name__}")
    with compiler_lock():
        loaded = compile_kernel(scheduled_job(program, machine), Interface(signature_of(program)), {})
    return Kernel(loaded, (functools.partial(build, target=target, simulate=simulate), (program,)))


def dataflow(program: Program) -> Dataflow:
    """Returns the exact flow, anti and output dependences of a program, and what is live in and out."""
    if not isinstance(program, Program):
        raise Error(f"tw.dataflow takes what tw.program or tw.parse returns, but got {type(program).__name__}")
    with compiler_lock():
        return program_dataflow(program)


def _lookup(intrinsics: Iterable[Intrinsic]) -> Callable[[str], Intrinsic | None]:
    given = {intrinsic.name: intrinsic for intrinsic in intrinsics}
    return lambda name: given.get(name) or builtin_intrinsic(name)


def _checked(parsed: Parsed) -> Program:
    with compiler_lock():
        validate(parsed.program, parsed.declared)
    return parsed.program
