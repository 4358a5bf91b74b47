"""The tables of the library functions, methods and attributes that a kernel can use. `frontend/numpy` fills them."""

from collections.abc import Callable
from typing import TypeVar

from tilewright.frontend.python.values import Value

Handler = Callable[..., Value]
"""Translates a call. It takes the builder, and then the function's own arguments.

It may return a `partial` of a kernel of ours, which is then inlined in the call's place.
"""

H = TypeVar("H", bound=Handler)

FUNCTIONS: dict[object, Handler] = {}
METHODS: dict[str, Handler] = {}
ATTRIBUTES: dict[str, Handler] = {}
UFUNC_METHODS: dict[str, Handler] = {}
GENERATOR_METHODS: dict[str, dict[str, Handler]] = {}
"""By the kind of the generator of random numbers."""
INLINED_FUNCTIONS: dict[object, Handler] = {}
"""For a library function, a kernel of ours that is inlined in its place. That takes no builder."""
INLINED_METHODS: dict[str, Handler] = {}


def handles(*functions: object) -> Callable[[H], H]:
    """Registers a handler for some functions. A string is the name of a method of arrays."""

    def register(handler: H) -> H:
        FUNCTIONS.update({function: handler for function in functions if not isinstance(function, str)})
        METHODS.update({name: handler for name in functions if isinstance(name, str)})
        return handler

    return register


def inlined_for(*functions: object) -> Callable[[H], H]:
    """Registers a kernel of ours that is inlined in place of some functions. A string names a method of arrays."""

    def register(kernel: H) -> H:
        INLINED_FUNCTIONS.update({function: kernel for function in functions if not isinstance(function, str)})
        INLINED_METHODS.update({name: kernel for name in functions if isinstance(name, str)})
        kernel.__name__ = getattr(functions[0], "__name__", kernel.__name__)  # which messages give
        return kernel

    return register


def for_kernels(handler: Handler) -> Handler:
    """Makes a handler a function that our own kernels can call, without the builder."""
    FUNCTIONS[handler] = handler
    return handler


def for_lists(handler: Handler) -> Handler:
    """Does what `for_kernels` does, for a handler that gets lists as they are and not as arrays."""
    handler.takes_lists = True  # type: ignore[attr-defined]
    return for_kernels(handler)
