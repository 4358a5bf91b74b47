"""The kinds of error that a running kernel can report, and the exception that its caller gets for each."""

import builtins
from functools import cache
from typing import Any

from numpy.linalg import LinAlgError

from tilewright import errors

FailureKind = str
"""One of the kinds below, which the compiler's own checks have, or the full name of a class that a kernel raises."""

_OWN: dict[FailureKind, type[errors.Error]] = {
    "index": errors.BoundsError,
    "range": errors.RangeError,
    "division": errors.DivisionError,
    "assert": errors.KernelAssertionError,
    "memory": errors.AllocationError,
}
_raised: dict[FailureKind, Any] = {
    name: kind for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)
}


def kind_of(exception: type[Exception]) -> FailureKind:
    """Returns the kind for a class that a kernel raises, and remembers the class."""
    for kind, own in _OWN.items():
        if exception in own.__bases__:
            return kind
    kind = f"{exception.__module__}.{exception.__name__}".removeprefix("builtins.")
    _raised[kind] = exception
    return kind


LINEAR_ALGEBRA = kind_of(LinAlgError)
"""The kind with which NumPy's loops for LAPACK fail."""


def is_raised(name: str) -> bool:
    """Tells whether a name is that of a built-in exception, or of one that a kernel of this process raises."""
    return name in _raised


def error_of(kind: FailureKind, message: str) -> errors.Error:
    """Returns an exception that is a `tw.Error`, and also of the class that Python would raise."""
    return (_OWN.get(kind) or _combined(kind, _raised.get(kind, Exception)))(message)


@cache
def _combined(kind: FailureKind, base: Any) -> type[errors.Error]:
    def reduce(self: Exception) -> tuple[Any, ...]:
        return error_of, (kind, *self.args)

    members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__reduce__": reduce}
    return errors.Error if base is Exception else type(base.__name__, (base, errors.Error), members)
