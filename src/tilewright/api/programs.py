"""Block programs for experts: read from Python loops or from the block dialect, and built as they are."""

import functools
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any, overload

from tilewright.analysis.dataflow import program_dataflow
from tilewright.analysis.validate import validate
from tilewright.api.function import define
from tilewright.api.kernel import Kernel
from tilewright.dialect.parser import Parsed, parse_function, parse_text
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import Machine
from tilewright.driver.pipeline import compile_as_scheduled
from tilewright.errors import Error
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.program import REQUIRED, Program
from tilewright.normalize.blocks import normalize
from tilewright.polyhedra.scop import Dataflow
from tilewright.runtime.interface import Interface, name_arguments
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
    """The unscheduled block program of a function on these arguments. A `tw.Tensor` may stand for an array."""
    definition = define(function, dynamic, FloatMode(strict, fastmath))
    arguments = name_arguments(definition.name, definition.signature, args, kwargs)
    with compiler_lock():
        return normalize(definition.translate(arguments).program)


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
    """A decorator that reads a function written in the block dialect as a program, and checks it."""
    if function is None:
        return functools.partial(blocks, intrinsics=tuple(intrinsics))
    return _checked(parse_function(function, _lookup(intrinsics)))


def build(program: Program, *, target: str | Accelerator = "cpu", simulate: bool = False) -> Kernel:
    """Compiles exactly the given schedule."""
    machine = Machine(target, simulate)
    if not isinstance(program, Program):
        raise Error(f"tw.build takes a program, such as a schedule's .program, but got {type(program).__name__}")
    with compiler_lock():
        kernel = compile_as_scheduled(program, Interface(signature_of(program)), machine)
    kernel._recipe = functools.partial(build, target=target, simulate=simulate), (program,)
    return kernel


def dataflow(program: Program) -> Dataflow:
    """The exact flow, anti and output dependences between a program's block instances, and what is live in and out."""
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


def signature_of(program: Program) -> Signature:
    """A required parameter after an optional one can only have been keyword-only, like all that follow it."""
    parameters: list[Parameter] = []
    optional = by_keyword = False
    for parameter in program.parameters:
        required = parameter.default is REQUIRED
        optional, by_keyword = optional or not required, by_keyword or (optional and required)
        kind = Parameter.KEYWORD_ONLY if by_keyword else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(parameter.name, kind, default=Parameter.empty if required else parameter.default))
    return Signature(parameters)
