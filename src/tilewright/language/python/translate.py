"""From a function and its arguments to a flat program: loops, branches and stores, without schedulable blocks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from tilewright.errors import Error
from tilewright.ir.expr import Load, conjunction
from tilewright.ir.index import Expr, has_data
from tilewright.ir.program import REQUIRED, Program, Result
from tilewright.language.python.arrays import as_array, copy_of
from tilewright.language.python.builder import Builder, Findings, Restart
from tilewright.language.python.captures import Guard, Place
from tilewright.language.python.frame import Frame
from tilewright.language.python.lists import is_list
from tilewright.language.python.overflows import safe_sizes
from tilewright.language.python.parameters import Dynamic, Magnitude, Parameters
from tilewright.language.python.source import Refusal, source_of
from tilewright.language.python.values import Value, View, describe, is_number, scalar


@dataclass(frozen=True)
class Translation:
    program: Program
    guards: tuple[Guard, ...]
    captured: tuple[Place, ...]
    """Where the program's last parameters, which the function does not have, are found."""
    magnitudes: Mapping[str, Magnitude]
    assumption: Expr
    """The sizes for which it is known to agree with a translation for known sizes, if it does so at the hints."""

    @property
    def requirement(self) -> Expr:
        """The sizes on which the program runs at all."""
        return conjunction(each.condition for each in self.program.requirements)

    @property
    def condition(self) -> Expr:
        """The sizes that it is right for."""
        return conjunction([self.requirement, self.assumption])


def translate(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    dynamic: Dynamic = False,
    strict: bool = False,
    speculates: bool = False,
) -> Translation:
    """With `speculates`, the program requires sizes that take the same paths through the function as these do."""
    if not isinstance(function, FunctionType):
        raise Error(f"expected a function defined with def, but got {function!r}")
    source = source_of(function)
    origin, findings = source.origin(source.line), Findings()
    while True:
        builder = Builder(findings, origin, strict, speculates)
        try:
            translation = _attempt(function, args, kwargs, Parameters(builder, dynamic))
        except Restart:
            continue
        except Refusal as refusal:
            raise refusal.at(origin) from None
        return replace(translation, program=replace(translation.program, origin=origin))


def _attempt(function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any], given: Parameters) -> Translation:
    builder, signature = given.builder, inspect.signature(function, follow_wrapped=False)
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
        raise Refusal("a kernel cannot take *args or **kwargs", "Name each parameter, and compile the innermost def.")
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    given.watch(function)
    builder.names.taken.update(signature.parameters)
    bindings = {
        name: given.argument(name, call.arguments[name], REQUIRED if formal.default is formal.empty else formal.default)
        for name, formal in signature.parameters.items()
    }
    returned = Frame(function, bindings, given, ("kernel",)).run()
    values = returned if type(returned) is tuple else () if returned is None else (returned,)
    results = tuple(_result(builder, value) for value in values)
    if builder.sizes:
        builder.assume(safe_sizes(builder))
    program = Program(
        function.__name__,
        tuple(given.declared),
        tuple(builder.scope.body),
        tuple(buffer for buffer in builder.scope.temporaries if all(buffer != result.buffer for result in results)),
        tuple(builder.sizes),
        tuple(builder.requirements.values()),
        results,
        isinstance(returned, tuple),
    )
    captured = tuple(place for place, _ in given.captured.values())
    return Translation(
        program, tuple(given.guards.values()), captured, given.magnitudes, conjunction(builder.assumptions)
    )


def _result(builder: Builder, value: Value) -> Result:
    if is_number(value):
        kept: Load = builder.keep("result", scalar(value).expr)
        return Result(kept.buffer, "python" if scalar(value).python else "numpy")
    if is_list(builder, value):
        raise Refusal("a kernel cannot return a list", "Return np.array(...) of it, or a tuple.")
    if not isinstance(value, View):
        raise Refusal(f"a kernel returns arrays and numbers, but this one returns {describe(value)}")
    value = as_array(builder, value)
    if not value.is_stored:
        advice = "Assign it to one variable on each path, and return that at the end."
        raise Refusal("an array that is computed cannot be returned from several places", advice)
    if value.buffer.name in builder.in_loops:
        advice = "Assign it to a variable, and return that after the loop."
        raise Refusal(f"{value.label} is made inside a loop, and cannot be returned from there", advice)
    if value != View.of(value.buffer, value.label):
        if value.buffer.name not in builder.arrays:
            raise Refusal(f"this view of {value.label} cannot be returned", "Return the whole array, or a copy.")
        if not all(
            extent.variables <= {size.name for size in builder.sizes} and not has_data(extent) for extent in value.shape
        ):
            raise Refusal(
                f"the shape of {value.label} depends on data, so it cannot be returned", "Return its length too."
            )
        value = copy_of(builder, value, "result")
    return Result(value.buffer, "array")
