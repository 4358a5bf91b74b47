"""Translates a Python function to a flat program: loops, branches and stores, without schedulable blocks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from tilewright.errors import Error
from tilewright.frontend.complex.splitting import without_complex
from tilewright.frontend.numpy import (  # noqa: F401 (they register)
    binning,
    creation,
    elementwise,
    fourier,
    grids,
    indices,
    inlined,
    linalg,
    math_module,
    numerics,
    printing,
    products,
    quantiles,
    random,
    rearrangements,
    reductions,
    scatters,
    shapes,
    statistics,
    strides,
)
from tilewright.frontend.python.array_builder import ViewBuilder
from tilewright.frontend.python.builder import Builder, Findings, Restart
from tilewright.frontend.python.dead_stores import without_unused
from tilewright.frontend.python.frame import run_function
from tilewright.frontend.python.given_lists import unpacked
from tilewright.frontend.python.parameters import Dynamic, Parameters
from tilewright.frontend.python.returned_values import results_of
from tilewright.frontend.python.signatures import Signature
from tilewright.frontend.python.size_overflow import safe_sizes
from tilewright.frontend.python.source import Refusal, source_of
from tilewright.ir.expr import conjunction
from tilewright.ir.index import Expr
from tilewright.ir.node import find
from tilewright.ir.program import REQUIRED, Program
from tilewright.ir.stmt import Measure, Origin
from tilewright.ir.tensor import Tensor
from tilewright.runtime.captures import Guard, Magnitude, Place
from tilewright.runtime.interface import check_plain_calls
from tilewright.runtime.result_forms import ResultForm
from tilewright.runtime.tuples import Path
from tilewright.targets.base import Target


@dataclass(frozen=True)
class Translation:
    """Holds a function's program, and the conditions under which a later call may use it."""

    program: Program
    guards: tuple[Guard, ...]
    captured: tuple[Place, ...]
    """Where the program's last parameters, which the function does not have, are found."""
    magnitudes: Mapping[str, Magnitude]
    tuple_items: Mapping[str, Mapping[Path, str]]
    result_form: ResultForm | None
    assumption: Expr
    """The sizes for which it is known to agree with a translation for known sizes, if it does so at the hints."""

    def whole_program(self) -> Program:
        """Returns the program for use without `tw.jit`, and refuses one that does not say all about its calls."""
        check_plain_calls(self.program.name, self.tuple_items, self.result_form)
        return self.program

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
    target: Target | None = None,
    signatures: Sequence[Signature] = (),
) -> Translation:
    """Translates a function for some arguments.

    With `speculates`, the program requires sizes that take the same paths through the function as these do. Given a
    `target`, NumPy's functions may take a form that suits it.
    """
    if not isinstance(function, FunctionType):
        raise Error(f"expected a function defined with def, but got {function!r}")
    source = source_of(function)
    origin = source.origin(source.line)
    findings = Findings()
    while True:
        builder = Builder(findings, origin, strict, speculates)
        parameters = Parameters(builder, dynamic)
        with suppress(Restart), ViewBuilder(builder, target).building():
            try:
                translation = _attempt(function, args, kwargs, parameters, signatures)
            except (Refusal, Error) as error:
                if builder.holds_selections and not findings.compacts:
                    findings.compacts = True
                    continue
                parameters.specialize(builder.tests)  # these arguments may never lead there
                raise error.at(origin) if isinstance(error, Refusal) else error from None
            if target:
                _check_fixed_sizes(translation.program, origin)
            return replace(translation, program=replace(translation.program, origin=origin))


def _check_fixed_sizes(program: Program, origin: Origin) -> None:
    """Refuses what only a CPU supports."""
    for measure in find(Measure, program):
        advice = "Allocate the largest shape that is needed, and use a part of it or np.where."
        raise Refusal("only on a CPU can a size depend on data", advice).at(measure.origin or origin)
    if any(result.geometry for result in program.results):
        raise Refusal("only on a CPU can a kernel return a view", "Return whole arrays, and lengths.").at(origin)


def translate_routine(
    function: Callable[..., None], args: Sequence[Tensor], symbolic: Sequence[Sequence[int]]
) -> Program:
    """Translates an array operator that is a kernel in Python, given the symbolic axes of each argument."""
    names = inspect.signature(function).parameters
    dynamic = {(name, axis) for name, axes in zip(names, symbolic, strict=True) for axis in axes}
    return translate(function, args, {}, dynamic=dynamic).program


def _attempt(
    function: FunctionType,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    given: Parameters,
    signatures: Sequence[Signature],
) -> Translation:
    builder = given.builder
    signature = inspect.signature(function, follow_wrapped=False)
    if any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
        raise Refusal("a kernel cannot take **kwargs", "Name each parameter, and compile the innermost def.")
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    given.watch(function)
    builder.names.taken.update(signature.parameters)
    bindings = {
        name: given.argument(name, call.arguments[name], REQUIRED if formal.default is formal.empty else formal.default)
        for name, formal in signature.parameters.items()
    }
    bindings = {name: unpacked(builder, name, value) for name, value in bindings.items()}
    returned = run_function(function, bindings, given, ("kernel",), signatures)
    builder.restart_if_outdated()
    results, form = results_of(builder, returned)
    returned_buffers = {buffer for result in results for buffer in result.buffers}
    if builder.sizes:
        builder.assume(safe_sizes(builder))
    program = Program(
        function.__name__,
        tuple(given.declared),
        tuple(builder.scope.body),
        tuple(buffer for buffer in builder.scope.temporaries if buffer not in returned_buffers),
        tuple(builder.sizes),
        tuple(builder.requirements.values()),
        results,
        form is not None or isinstance(returned, tuple),
    )
    program = without_complex(without_unused(program, builder.optional, builder.flags), builder.strict)
    captured = tuple(place for place, _ in given.captured.values())
    return Translation(
        program,
        tuple(given.guards.values()),
        captured,
        given.magnitudes,
        given.tuple_items,
        form,
        conjunction(builder.assumptions),
    )
