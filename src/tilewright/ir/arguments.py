"""Binds Python arguments to a program's parameters, and turns its results into Python values."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tilewright.errors import Error
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import INT64, DType, limits
from tilewright.ir.expr import Load, constant_value
from tilewright.ir.index import ONE, ZERO, Expr, Index, ceil_div, evaluate
from tilewright.ir.interleaved import as_passed
from tilewright.ir.program import (
    MAX_SIZE,
    REQUIRED,
    ArrayParameter,
    FixedParameter,
    GeneratorParameter,
    Program,
    Result,
    ScalarParameter,
    SizeParameter,
)

Array = NDArray[Any]

PYTHON_TYPES: dict[str, type] = {"bool": bool, "int64": int, "float64": float, "complex128": complex}
GENERATOR_MODULES = {"Generator": "numpy.random._generator", "RandomState": "numpy.random.mtrand", "Random": "random"}


def dense_strides(shape: Sequence[Index], alignment: Sequence[tuple[int, int, int]] = ()) -> tuple[Index, ...]:
    """Returns the strides, in elements, of a row-major array that has only the padding of a buffer's `alignment`."""
    strides: list[Index] = []
    for axis in reversed(range(len(shape))):
        stride = strides[0] * shape[axis + 1] if strides else ONE
        for aligned, factor, offset in alignment:
            if aligned == axis:
                stride = ceil_div(stride - offset, factor) * factor + offset
        strides.insert(0, stride)
    return tuple(strides)


def argument_strides(buffer: Buffer) -> tuple[Index, ...]:
    """Returns the strides, in elements, that a buffer's argument must have, or that a whole temporary will have."""
    if buffer.strides is not None:
        return buffer.strides
    return dense_strides(buffer.shape, () if buffer.layout else buffer.alignment)


def element_offset(load: Load) -> Index:
    """Returns how many elements lie in memory between the start of an argument and one of its elements."""
    steps = zip(load.indices, argument_strides(load.buffer), strict=True)
    return sum((value * stride for value, stride in steps), ZERO)


def address(array: Array) -> int:
    """Returns the address of an array's first element."""
    return int(array.ctypes.data)


def same_view(a: Array, b: Array) -> bool:
    """Tells whether two arrays are the same elements in the same places."""
    if (a.dtype, a.shape) != (b.dtype, b.shape) or not a.size or address(a) != address(b):
        return False
    return all(x == y or extent == 1 for x, y, extent in zip(a.strides, b.strides, a.shape, strict=True))


def same_constant(first: object, second: object) -> bool:
    """Tells whether code with one value compiled in is right for the other."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same_constant, first, second))
    return isinstance(first, int | float | complex | str | np.generic | np.dtype) and repr(first) == repr(second)


def generator_kind(value: object) -> str | None:
    """Returns the name of the class of a generator of random numbers, or None for any other value."""
    kind = type(value)
    return kind.__name__ if GENERATOR_MODULES.get(kind.__name__) == kind.__module__ else None


def scalar_type(parameter: ScalarParameter) -> type:
    """Returns the Python or NumPy class that a scalar argument must have."""
    dtype = as_passed(parameter.buffer).dtype
    return PYTHON_TYPES[dtype.name] if parameter.python else dtype.type


def with_defaults(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns one value for each parameter, with keywords and defaults put in place."""
    names = [parameter.name for parameter in program.parameters]
    if len(args) > len(names):
        raise Error(f"{program.name} takes {len(names)} arguments ({', '.join(names)}), but got {len(args)}")
    if unexpected := [name for name in kwargs if name not in names[len(args) :]]:
        raise Error(f"{program.name} got an unexpected or repeated argument {unexpected[0]}")
    values = (*args, *(kwargs.get(p.name, p.default) for p in program.parameters[len(args) :]))
    if missing := [name for name, value in zip(names, values, strict=True) if value is REQUIRED]:
        raise Error(f"{program.name} is missing the argument {missing[0]}")
    return values


def bind(program: Program, values: Sequence[Any]) -> tuple[dict[str, Array], dict[str, int]]:
    """Returns the arrays of the input buffers and the values of the sizes. It refuses arguments that do not fit."""
    arrays: dict[str, Array] = {}
    sizes: dict[str, int] = {}

    def refuse(name: str, expected: str, got: str) -> Error:
        return Error(f"argument {name} of {program.name} must be {expected}, but it is {got}")

    for parameter, value in zip(program.parameters, values, strict=True):
        match parameter:
            case FixedParameter(name, fixed) if not same_constant(value, fixed):
                raise refuse(name, f"{fixed!r}, which this kernel is compiled for", repr(value))
            case GeneratorParameter(name, kind) if generator_kind(value) != kind:
                raise refuse(name, f"a {kind}", f"of type {type(value).__name__}")
            case SizeParameter(name):
                if type(value) is not int or not 0 <= value <= MAX_SIZE:
                    raise refuse(name, f"an int from 0 to {MAX_SIZE}", repr(value))
                sizes[name] = value
            case ScalarParameter(name, buffer):
                buffer = as_passed(buffer)
                expected = scalar_type(parameter)
                numpy_twin = isinstance(value, np.generic) and not parameter.python and value.dtype == buffer.dtype
                if type(value) is not expected and not numpy_twin:
                    raise refuse(name, f"of type {expected.__name__}", f"of type {type(value).__name__}")
                if expected is int and not limits(INT64)[0] <= value <= limits(INT64)[1]:
                    raise refuse(name, "an integer of 64 bits", repr(value))
                if (bounds := parameter.bounds) and not bounds[0] <= value <= bounds[1]:
                    raise refuse(name, f"from {bounds[0]} to {bounds[1]}, as this kernel is compiled for", repr(value))
                arrays[name] = np.array(value, buffer.dtype)
            case ArrayParameter(name, buffer):
                buffer = as_passed(buffer)
                if not isinstance(value, np.ndarray):
                    raise refuse(name, "a NumPy array", f"of type {type(value).__name__}")
                if (value.dtype, value.ndim) != (buffer.dtype, len(buffer.shape)):
                    raise refuse(name, f"a {len(buffer.shape)}-D {buffer.dtype} array", f"{value.ndim}-D {value.dtype}")
                if buffer.name != name and not same_view(value, arrays[buffer.name]):
                    raise refuse(name, f"the same array as {buffer.name}", "another one")
                arrays.setdefault(buffer.name, value)
                steps = [max(stride // value.itemsize, 0) for stride in value.strides]
                symbols = (*buffer.shape, *(buffer.strides or ()))
                for symbol, number in zip(symbols, (*value.shape, *steps), strict=False):
                    if symbol.name:
                        sizes.setdefault(symbol.name, number)
    for buffer in map(as_passed, program.inputs):
        array = arrays[buffer.name]
        shape = tuple(evaluate(extent, sizes) for extent in buffer.shape)
        if array.shape != shape:
            raise refuse(buffer.name, f"of shape {shape}", f"of shape {array.shape}")
        strides = tuple(evaluate(stride, sizes) * array.itemsize for stride in argument_strides(buffer))
        if array.size and any(a != b and n > 1 for a, b, n in zip(array.strides, strides, shape, strict=True)):
            raise refuse(buffer.name, f"laid out with strides {strides}", f"laid out with strides {array.strides}")
    return arrays, sizes


def allocate(buffer: Buffer, sizes: Mapping[str, int]) -> Array:
    """Makes an uninitialized array for a buffer."""
    return np.empty([max(evaluate(extent, sizes), 0) for extent in buffer.shape], buffer.dtype)


def return_value(program: Program, arrays: Mapping[str, Array]) -> Any:
    """Builds what a call returns from the arrays of all the program's arguments."""
    values = [_result_value(result, arrays) for result in program.results]
    return tuple(values) if program.returns_tuple else values[0] if values else None


def _result_value(result: Result | Expr, arrays: Mapping[str, Array]) -> Any:
    if not isinstance(result, Result):
        return constant_value(result)
    for flag, other in result.alternatives:
        if arrays[flag.name].item():
            return _result_value(other, arrays)
    if result.geometry:
        return _view(arrays.get(result.buffer.name), as_passed(result.buffer).dtype, arrays[result.geometry.name])
    array = arrays[result.buffer.name]
    return array if result.form == "array" else array[()] if result.form == "numpy" else array.item()


def _view(holder: Array | None, dtype: DType, geometry: Array) -> Array:
    """Returns the view that a `Result` describes. If the holder lacks its elements, nothing has written them."""
    is_writable, offset, *rest = geometry.tolist()
    shape, strides = tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :])
    if holder is not None and all(shape):
        data = address(holder) + offset, not (is_writable and holder.flags.writeable)
        interface = {"data": data, "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}", "version": 3}
        view = np.asarray(SimpleNamespace(__array_interface__=interface, holder=holder)).view(dtype)
        (low, high), (start, stop) = byte_bounds(view), byte_bounds(holder)
        if start <= low and high <= stop:
            return view
    return np.empty(shape, dtype)
