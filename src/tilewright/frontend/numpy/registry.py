"""Which of NumPy's functions, methods and attributes a kernel can use."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright.errors import BoundsError
from tilewright.frontend.python.arrays import update
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, describe, is_known

Handler = Callable[..., Value]
"""Takes the builder, and then the function's own arguments."""

H = TypeVar("H", bound=Handler)

FUNCTIONS: dict[object, Handler] = {}
METHODS: dict[str, Handler] = {}
ATTRIBUTES: dict[str, Handler] = {}
UFUNC_METHODS: dict[str, Handler] = {}


def handles(*functions: object) -> Callable[[H], H]:
    """A string is the name of a method of arrays."""

    def register(handler: H) -> H:
        FUNCTIONS.update({function: handler for function in functions if not isinstance(function, str)})
        METHODS.update({name: handler for name in functions if isinstance(name, str)})
        return handler

    return register


def finished(view: View) -> Value:
    """A result without axes is a number."""
    return view if view.shape else Scalar(view.value, False)


def into(builder: Builder, out: Value, result: Value) -> Value:
    """For a function's `out` argument."""
    if out is None:
        return result
    if not isinstance(out, View) or not out.is_stored or out.mask is not None:
        raise Refusal(f"out must be an array or a view of one, but it is {describe(out)}")
    update(builder, out, result, "same_kind")
    return out


def known_integer(builder: Builder, value: Value, role: str) -> int:
    if (result := as_index(builder, value, role).constant) is None:
        raise Refusal(f"{role} must be known when the kernel is compiled")
    return result


def known_flag(value: Value, role: str) -> bool:
    if not is_known(value):
        raise Refusal(f"{role} must be known when the kernel is compiled", "Write True or False.")
    return bool(value)


def axis_of(builder: Builder, axis: Value, rank: int) -> int:
    if not -rank <= (own := known_integer(builder, axis, "an axis")) < rank:
        raise Refusal(f"there is no axis {own} among {rank}", kind=BoundsError)
    return own % rank


def axes_of(builder: Builder, axes: Value, rank: int) -> Sequence[int]:
    """None stands for all."""
    found = [
        axis_of(builder, n, rank)
        for n in (range(rank) if axes is None else axes if isinstance(axes, tuple) else [axes])
    ]
    if len(set(found)) < len(found):
        raise Refusal(f"the axes {found} are not distinct")
    return found
