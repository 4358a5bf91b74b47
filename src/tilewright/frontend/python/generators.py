"""Recognizes the functions of `np.random` and `random`, which are methods of generators that those modules keep."""

import sys

from tilewright.frontend.python.registry import GENERATOR_METHODS
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Method, RandomGenerator, Value
from tilewright.ir.arguments import generator_kind
from tilewright.ir.callees import MAKERS

_UNBOUND = "seed", "ranf", "sample"
"""The functions of `np.random` that only pass their arguments on to its generator."""


def _is_named(value: Value, module: str, name: str) -> bool:
    return module in sys.modules and value is getattr(sys.modules[module], name)


def bound_method(value: Value) -> tuple[Value, str] | None:
    """Returns a method that is bound to the generator which a function draws from, and the function's name."""
    if generator_kind(getattr(value, "__self__", None)):
        return value, value.__name__
    name = next((name for name in _UNBOUND if _is_named(value, "numpy.random", name)), None)
    return (sys.modules["numpy.random"].rand, name) if name else None


def maker(value: Value) -> Method | None:
    """Returns what a kernel has for a function that makes a generator, or None for any other value."""
    name = next((name for name, module in MAKERS.items() if _is_named(value, module, name)), None)
    return Method(RandomGenerator("", "maker"), name) if name else None


def method_of(generator: RandomGenerator, name: str) -> Method:
    """Returns a method of a generator, and refuses one that kernels do not have."""
    if name not in (known := GENERATOR_METHODS[generator.kind]):
        raise Refusal(f"{name} of a {generator.kind} is not supported", f"Kernels can use: {', '.join(sorted(known))}.")
    return Method(generator, name)
