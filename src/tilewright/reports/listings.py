"""The listings in a report: the user's source, and the schedule as a Python script."""

import inspect
import linecache
from collections.abc import Collection, Mapping
from dataclasses import replace
from textwrap import dedent

import numpy as np

from tilewright.driver.machine import Machine
from tilewright.ir.arguments import scalar_type
from tilewright.ir.index import evaluate
from tilewright.ir.interleaved import as_passed
from tilewright.ir.program import (
    ArrayParameter,
    FixedParameter,
    GeneratorParameter,
    Parameter,
    Program,
    ScalarParameter,
)
from tilewright.runtime.tuples import Path, with_items
from tilewright.schedule.trace import Trace


def source_lines(program: Program) -> list[str] | None:
    """Returns the numbered lines of a program's function, or None if its file no longer has them."""
    origin = program.origin
    lines = linecache.getlines(origin.file)[origin.line - 1 :] if origin else []
    if not origin or not lines or lines[0].strip() != origin.text or not origin.text.startswith("def "):
        return None
    own = dedent("".join(inspect.getblock(lines))).splitlines()
    return [f"{number:4}  {line}".rstrip() for number, line in enumerate(own, origin.line)]


def script(program: Program, trace: Trace, keywords: Collection[str], hidden: Collection[str], machine: Machine) -> str:
    """Returns Python code that rebuilds a kernel when it is run in the function's module.

    `keywords` are the function's keyword-only parameters, and `hidden` the parameters that it captures.
    """
    build = machine.as_arguments()
    if source_lines(program) is None:
        start = "tw.parse(source)  # the text under Source"
        return f"program = {start}\ns = tw.Schedule(program)\n{trace}\nkernel = tw.build(s.program{build})"
    given = [p for p in program.parameters if p.name not in hidden]
    arguments = [f"{p.name}={_example(program, p)}" if p.name in keywords else _example(program, p) for p in given]
    switches = {"dynamic": bool(program.sizes), "strict": program.strict, "fastmath": program.fastmath}
    options = [f"{name}=True" for name, is_on in switches.items() if is_on]
    # Some of NumPy's functions, such as `sort`, have another form on a GPU.
    function = f"tw.jit({program.name}{build})" if machine.is_gpu else program.name
    start = f"tw.program({', '.join([function, *arguments, *options])})"
    return "\n".join(filter(None, [f"s = tw.Schedule({start})", str(trace), f"kernel = tw.build(s.program{build})"]))


def with_example_floats(program: Program, items: Mapping[str, Collection[Path]]) -> Program:
    """Puts a number in each place of a tuple whose float is passed at run time."""
    parameters = (
        replace(each, value=with_items(each.value, dict.fromkeys(items[each.name], 1.5)))
        if isinstance(each, FixedParameter) and each.name in items
        else each
        for each in program.parameters
    )
    return replace(program, parameters=tuple(parameters))


def _example(program: Program, parameter: Parameter) -> str:
    """Returns the code for an example argument. An array that no `tw.Tensor` describes is given by its name."""
    match parameter:
        case ArrayParameter(name, buffer):
            is_shared = sum(getattr(other, "buffer", None) == buffer for other in program.parameters) > 1
            buffer = as_passed(buffer)
            shape = tuple(evaluate(extent, program.hints) for extent in buffer.shape)
            return buffer.name if buffer.strides or is_shared else f'tw.Tensor({shape}, "{buffer.dtype}")'
        case ScalarParameter(name, buffer, python):
            return repr(scalar_type(parameter)(1)) if python else f"np.{as_passed(buffer).dtype}(1)"
        case GeneratorParameter(name):
            return name
        case FixedParameter(name, value):
            if isinstance(value, np.dtype) or getattr(np, getattr(value, "__name__", ""), None) is value is not None:
                return f"np.{getattr(value, '__name__', repr(value))}"
            return getattr(value, "__name__", name).replace("<lambda>", name) if callable(value) else repr(value)
    return str(program.hints[parameter.name])
