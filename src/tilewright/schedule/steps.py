"""Turns a function from a program to a program into a checked and recorded method of `tw.Schedule`."""

import functools
import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from tilewright.errors import ScheduleError
from tilewright.ir.program import Program
from tilewright.schedule.handles import MalformedStep
from tilewright.schedule.invariants import take_step
from tilewright.schedule.trace import Step, Trace, drawn, plain

P = ParamSpec("P")
R = TypeVar("R")

STEPS: dict[str, Callable[..., Any]] = {}
"""The methods of all primitives and sampling steps, by the name that traces give them."""


class ScheduleState:
    """What a step reads and changes. Each file of primitives adds its methods in a subclass."""

    _program: Program
    _trace: Trace
    _generator: random.Random
    _decisions: Mapping[int, Any]
    """The decisions that were settled in advance, by how many sampling steps come before theirs."""
    _draws: Mapping[int, Any]
    """What each sampling step has returned, by its position in the trace."""


def primitive(
    function: Callable[Concatenate[Program, P], tuple[Program, R]],
) -> Callable[Concatenate[ScheduleState, P], R]:
    """Makes a method of a function that returns the changed program and a result for the user."""

    def take(state: ScheduleState, step: Step, args: Any, kwargs: Any) -> R:
        if state._program.measured and step.name != "parallel":
            problem = f"{state._program.name} has sizes that depend on data, so its loops can only be made parallel"
            raise ScheduleError(f"{problem}. Schedule a part with fixed sizes as a function of its own.")
        state._program, result = take_step(state._program, lambda program: function(program, *args, **kwargs))
        state._trace = Trace((*state._trace.steps, step))
        return result

    return _method(function, 1, take)


def sampler(
    function: Callable[Concatenate[Program, random.Random, P], tuple[Any, R]],
) -> Callable[Concatenate[ScheduleState, P], R]:
    """Makes a method of a function that returns a random decision and the value that it stands for."""
    position = list(inspect.signature(function).parameters).index("decision") - 2

    def take(state: ScheduleState, step: Step, args: Any, kwargs: Any) -> Any:
        if len(args) <= position and kwargs.get("decision") is None:
            kwargs["decision"] = state._decisions.get(len(state._draws))
        decision, value = function(state._program, state._generator, *args, **kwargs)
        number = len(state._trace)
        decided = Step(step.name, step.args[:position], {**step.kwargs, "decision": decision})
        state._draws = {**state._draws, number: drawn(value, number)}
        state._trace = Trace((*state._trace.steps, decided))
        return state._draws[number]

    return _method(function, 2, take)


def _method(function: Callable[..., Any], hidden: int, take: Callable[..., R]) -> Callable[..., R]:
    """Builds a method that checks its arguments and passes them to `take`. Users do not pass the first `hidden`."""
    parameters = list(inspect.signature(function).parameters.values())[hidden:]
    signature = inspect.Signature(parameters)

    @functools.wraps(function)
    def method(state: ScheduleState, /, *args: Any, **kwargs: Any) -> R:
        _check_arguments(function.__name__, signature, args, kwargs)
        step = Step(function.__name__, tuple(plain(args, state._draws)), plain(kwargs, state._draws))
        return take(state, step, plain(args), plain(kwargs))

    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([self_parameter, *parameters])  # type: ignore[attr-defined]
    STEPS[function.__name__] = method
    return method


def _check_arguments(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> None:
    """Refuses arguments that do not fit a step's parameters, and anything but a string where a name is wanted."""
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise MalformedStep(f"cannot call {name}({', '.join(signature.parameters)}): {error}") from None
    for formal in map(signature.parameters.__getitem__, given):
        if formal.annotation in (str, str | None):
            values = given[formal.name] if formal.kind == formal.VAR_POSITIONAL else [given[formal.name]]
            if wrong := [value for value in values if not isinstance(value, formal.annotation)]:
                raise MalformedStep(f"the {formal.name} of {name} must be a name, but got {wrong[0]!r}")
