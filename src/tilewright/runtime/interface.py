"""Describes what callers pass to a kernel, and where its other values come from."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

from tilewright.errors import Error
from tilewright.ir.program import REQUIRED, Program
from tilewright.runtime._native import Dispatcher, Launcher
from tilewright.runtime.captures import Guard, Magnitude, Place
from tilewright.runtime.cuda.device_arrays import as_device_array
from tilewright.runtime.list_arguments import with_packed_lists
from tilewright.runtime.result_forms import ResultForm
from tilewright.runtime.tensors import array_of, as_arrays, is_tensor, mark_changed
from tilewright.runtime.tuples import Path, blanked, items_in


@dataclass(frozen=True)
class Interface:
    """Maps the arguments of a Python call to the parameters of a program."""

    signature: Signature
    places: Mapping[str, Place] = field(default_factory=dict)
    """Where to find the program's parameters that the signature leaves out: captured and frozen arrays."""
    guards: tuple[Guard, ...] = ()
    magnitudes: Mapping[str, Magnitude] = field(default_factory=dict)
    """The program's integer parameters that are derived from an argument."""
    tuple_items: Mapping[str, Mapping[Path, str]] = field(default_factory=dict)
    """For some tuples, the parameters that take items out of them. The tuple's own parameter is `blanked` there."""
    result_form: ResultForm | None = None
    """Makes what a call returns of the tuple of the program's results."""

    def values(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the value of each of the program's parameters."""
        values = {**arguments, **{name: place.get() for name, place in self.places.items()}}
        for name, parameters in self.tuple_items.items():
            items = dict(items_in(arguments[name]))
            if items.keys() >= parameters.keys():
                values[name] = blanked(arguments[name], parameters)
            values |= {parameter: items.get(path) for path, parameter in parameters.items()}
        for name, source in self.magnitudes.items():
            given = values[source.parameter]
            if type(given) is not source.type or int(given) * source.sign < 0:
                expected = f"an {source.type.__name__} of {'at most' if source.sign < 0 else 'at least'} 0"
                raise Error(f"argument {source.parameter} must be {expected} for this kernel, but it is {given!r}")
            values[name] = abs(int(given))
        return values


def check_plain_calls(name: str, tuple_items: Collection[str], result_form: ResultForm | None) -> None:
    """Refuses a function whose arguments or results need Python to take them apart or to put them together."""
    if tuple_items:
        raise Error(f"only tw.jit can take the tuple {min(tuple_items)} of {name} apart. Pass its items one by one.")
    if result_form:
        advice = "Return the same arrays and numbers on every path, in one flat tuple."
        raise Error(f"only tw.jit can put the result of {name} together. {advice}")


def signature_of(program: Program) -> Signature:
    """Returns the Python signature of a program's parameters.

    A required parameter after an optional one can only have been keyword-only, like all that follow it.
    """
    parameters = []
    follows_optional = by_keyword = False
    for parameter in program.parameters:
        is_required = parameter.default is REQUIRED
        by_keyword |= follows_optional and is_required
        follows_optional |= not is_required
        kind = Parameter.KEYWORD_ONLY if by_keyword else Parameter.POSITIONAL_OR_KEYWORD
        default = Parameter.empty if is_required else parameter.default
        parameters.append(Parameter(parameter.name, kind, default=default))
    return Signature(parameters)


def name_arguments(
    name: str, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any], on_gpu: bool = False
) -> dict[str, Any]:
    """Returns the value of each parameter of a signature, in order."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"cannot call {name}({', '.join(signature.parameters)}): {error}") from None
    bound.apply_defaults()
    if any(map(is_tensor, bound.arguments.values())):
        bound.arguments.update({key: array_of(v.detach()) for key, v in bound.arguments.items() if is_tensor(v)})
    if on_gpu:
        return {key: as_device_array(f"argument {key} of {name}", value) for key, value in bound.arguments.items()}
    return {key: with_packed_lists(f"argument {key} of {name}", value) for key, value in bound.arguments.items()}


def call_on_tensors(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Callable[[], Collection[str]]
) -> Any:
    """Calls a function on arrays over the memory of PyTorch's tensors. `written` names the parameters it changed."""
    given = [*args, *kwargs.values()]
    arrays, wrap = as_arrays(given)
    try:
        return wrap(function(*arrays[: len(args)], **dict(zip(kwargs, arrays[len(args) :], strict=True))))
    finally:
        names = [*[*function.__signature__.parameters][: len(args)], *kwargs]
        changed = written()
        mark_changed(value for name, value in zip(names, given, strict=False) if name in changed)


def route(dispatcher: Dispatcher, signature: Signature, launchers: Sequence[Launcher | None]) -> None:
    """Makes the dispatcher try these launchers on every call that fits the signature."""
    parameters = signature.parameters.values()
    # A parameter that takes no keyword gets one that Python's syntax cannot spell.
    keywords = tuple(f"<{p.name}>" if p.kind == Parameter.POSITIONAL_ONLY else p.name for p in parameters)
    defaults = {word: p.default for word, p in zip(keywords, parameters, strict=True) if p.default is not p.empty}
    positional = sum(p.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD) for p in parameters)
    dispatcher._route(tuple(filter(None, launchers)), keywords, defaults, positional)
