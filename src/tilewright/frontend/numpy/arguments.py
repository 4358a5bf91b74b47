"""The arguments and results that many of NumPy's functions share: axes, flags and `out`."""

from tilewright.arrays.shapes import axes_of, axis_of
from tilewright.frontend.python.arrays import update
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.registry import for_kernels
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, describe, is_known


def finished(view: View) -> Value:
    """Turns a result without axes into a number, as NumPy does."""
    return view if view.shape else Scalar(view.value, False)


def into(builder: Builder, out: Value, result: Value) -> Value:
    """Stores a result in a function's `out` argument, if there is one."""
    if out is None:
        return result
    if not isinstance(out, View) or not out.is_stored or out.mask is not None:
        raise Refusal(f"out must be an array or a view of one, but it is {describe(out)}")
    update(builder, out, result, "same_kind")
    return out


def known_integer(builder: Builder, value: Value, role: str) -> int:
    """Converts an integer that must be known when compiling."""
    if (result := as_index(builder, value, role).constant) is None:
        raise Refusal(f"{role} must be known when the kernel is compiled")
    return result


def known_flag(value: Value, role: str) -> bool:
    """Converts a flag that must be known when compiling."""
    if not is_known(value):
        raise Refusal(f"{role} must be known when the kernel is compiled", "Write True or False.")
    return bool(value)


@for_kernels
def numbered(_: Builder, items: tuple[Value, ...]) -> tuple[int, ...]:
    """Returns the positions in a tuple. A loop over them is unrolled, which one over a range is not."""
    return tuple(range(len(items)))


def axis_argument(builder: Builder, axis: Value, rank: int) -> int:
    """Converts an `axis` argument that names one axis."""
    return axis_of(known_integer(builder, axis, "an axis"), rank)


def axes_argument(builder: Builder, axes: Value, rank: int) -> list[int]:
    """Converts an `axis` argument that may be a tuple, or None for all."""
    given = range(rank) if axes is None else axes if isinstance(axes, tuple) else [axes]
    return axes_of((known_integer(builder, axis, "an axis") for axis in given), rank)
