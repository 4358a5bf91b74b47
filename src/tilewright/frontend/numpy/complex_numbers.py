"""The functions and attributes that are about complex numbers: `complex`, `cmath`, `real`, `conj` and the like."""

import cmath
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.arrays.movement import ranges_within
from tilewright.frontend.complex.expressions import complex_operation, in_pairs
from tilewright.frontend.numpy.arguments import into, known_flag
from tilewright.frontend.python.arithmetic import operate, to_type
from tilewright.frontend.python.arrays import as_array, in_memory
from tilewright.frontend.python.broadcasting import lifted, operator
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert
from tilewright.frontend.python.mixed_types import by_cases
from tilewright.frontend.python.registry import ATTRIBUTES, FUNCTIONS, INLINED_FUNCTIONS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Value,
    View,
    has_complex,
    is_known,
    is_number,
    number,
    position,
    positions,
    scalar,
    type_of,
)
from tilewright.ir.arguments import argument_strides, element_offset
from tilewright.ir.bounds import simplest
from tilewright.ir.dtypes import BOOL, COMPLEX128, FLOAT32, FLOAT64, DType, complex_type, is_complex, part_type
from tilewright.ir.expr import Load, const, equal
from tilewright.ir.index import ONE, index
from tilewright.ir.interleaved import interleaved


def _of_number(name: str, builder: Builder, value: Value) -> Value:
    """Takes `real`, `imag` or `conjugate` of a number of any type."""
    if is_known(value):
        return value.conjugate() if name == "conjugate" else getattr(value, name)
    if is_complex(value.dtype):
        return number(complex_operation(name, value.expr), value.python)
    value = operate(builder, "add", value, 0) if value.python and value.dtype == BOOL else value
    return number(const(0, value.dtype), value.python) if name == "imag" else value


def _part(name: str, builder: Builder, value: Value, /) -> Value:
    """Translates `.real` or `.imag`, which of a complex array is a view."""
    if is_number(value):
        return by_cases(builder, partial(_of_number, name, builder), value)
    view = value if isinstance(value, View) and not value.types else as_array(builder, value)
    if not is_complex(view.dtype):
        zeros = replace(view, value=const(0, view.dtype), is_stored=False)
        return view if name == "real" else replace(in_memory(builder, zeros), is_writable=False)
    if not isinstance(load := view.value, Load) or not view.is_stored:
        return replace(view, value=complex_operation(name, load))
    builder.aliases.add(parts := interleaved(load.buffer))
    return replace(view, value=Load(parts, (*load.indices, index(int(name == "imag")))))


for _name in "real", "imag":
    FUNCTIONS[getattr(np, _name)] = ATTRIBUTES[_name] = partial(_part, _name)


@handles("conj", "conjugate")
def conjugated(builder: Builder, value: Value, /) -> Value:
    """Translates `value.conjugate()`. A real array is returned itself."""
    if is_number(value):
        return by_cases(builder, partial(_of_number, "conjugate", builder), value)
    return _conjugate(builder, value) if has_complex(value) else value


@handles(np.conjugate)
def _conjugate(builder: Builder, x: Value, /, out: Value = None) -> Value:
    def element(value: Value) -> Value:
        if is_complex(type_of(value).dtype):
            return number(complex_operation("conjugate", scalar(value).expr), False)
        return number(convert(builder, value, np.conjugate.resolve_dtypes((type_of(value).dtype, None))[0]), False)

    return into(builder, out, lifted(builder, element, x))


def squared_size(builder: Builder, value: Value) -> Value:
    """Squares the absolute values of a number or an array, without taking a root first."""
    if not has_complex(value):
        return operator(builder, "mul", value, value)
    return operator(builder, "add", *(squared_size(builder, _part(name, builder, value)) for name in ("real", "imag")))


@handles(np.angle)
def _angle(builder: Builder, z: Value, deg: Value = False) -> Value:
    if has_complex(z):
        result = lifted(builder, lambda each: number(complex_operation("angle", scalar(each).expr), False), z)
    else:
        result = operator(builder, "arctan2", 0, z)
    return operator(builder, "mul", result, 180 / math.pi) if known_flag(deg, "deg") else result


handles(np.iscomplexobj)(lambda _, x: has_complex(x))
handles(np.isrealobj)(lambda _, x: not has_complex(x))
handles(np.iscomplex)(lambda builder, x: operator(builder, "ne", _part("imag", builder, x), 0))
handles(np.isreal)(lambda builder, x: operator(builder, "eq", _part("imag", builder, x), 0))


def complex_view(builder: Builder, view: View, wanted: DType) -> View:
    """Translates `view` of a stored array between a complex type and that of its parts."""
    if part_type(wanted) != part_type(view.dtype) or part_type(wanted) not in (FLOAT32, FLOAT64):
        raise Refusal("view changes between equally wide types, or a complex type and its parts'", "Use astype.")
    load = view.value
    assert isinstance(load, Load)
    last = position(view.rank - 1)
    step = simplest(element_offset(load), ranges_within(positions(view.rank), view.shape)).coefficient(str(last.name))
    is_dense = view.shape and (step == 1 or view.shape[-1] == ONE) and load.buffer.name not in builder.unordered
    if not is_dense or not load.indices or load.buffer in builder.aliases:
        raise Refusal(f"the last axis of {view.label} must be contiguous to view it as {wanted}", "View a copy.")
    if is_complex(view.dtype):
        pairs = view.mapped((*view.shape[:-1], view.shape[-1] * 2), (*positions(view.rank - 1), last // 2))
        assert isinstance(pairs.value, Load)
        result = replace(pairs, value=Load(interleaved(load.buffer), (*pairs.value.indices, last % 2)))
    else:
        builder.check(equal(view.shape[-1] % 2, 0), "range", f"the last axis of {view.label} has an odd length")
        start = load.indices[-1] - last
        evens = start, *argument_strides(load.buffer)[:-1]
        if last.name in start.variables or not all(builder.proves(equal(each % 2, 0)) for each in evens):
            raise Refusal(f"the rows of {view.label} must start at even positions to be complex", "View a copy.")
        element = Load(in_pairs(load.buffer), (*load.indices[:-1], start // 2 + last))
        result = replace(view, shape=(*view.shape[:-1], view.shape[-1] // 2), value=element)
    builder.aliases.add(result.buffer)
    return result


# Python's own functions


def _in_python(name: str, builder: Builder, *values: Value, dtype: Value = COMPLEX128) -> Value:
    return number(complex_operation(name, *(convert(builder, value, dtype) for value in values)))


@handles(complex)
def _complex(builder: Builder, real: Value = 0, imag: Value = None) -> Value:
    if imag is None:
        return to_type(builder, real, COMPLEX128, True)
    if is_known((real, imag)):
        return complex(real, imag)
    if has_complex((real, imag)):
        return operate(builder, "add", _complex(builder, real), operate(builder, "mul", _complex(builder, imag), 1j))
    return _in_python("complex", builder, real, imag, dtype=FLOAT64)


def _typed(dtype: Value, builder: Builder, real: Value = 0, imag: Value = None, /) -> Value:
    if isinstance(real, View | tuple) and imag is None:
        return FUNCTIONS[np.array](builder, real, dtype)
    return to_type(builder, real if imag is None else _complex(builder, real, imag), dtype, False)


for _own in FLOAT32, FLOAT64:
    handles(complex_type(_own).type)(partial(_typed, complex_type(_own)))


def _unary(name: str) -> Callable[[Builder, Value], Value]:
    return lambda builder, z, /: _in_python(name, builder, z)


for _name in "sqrt", "exp", "log10", "isnan", "isinf", "isfinite":
    handles(getattr(cmath, _name))(_unary(_name))
for _name in "sin", "cos", "tan", "sinh", "cosh", "tanh":
    handles(getattr(cmath, _name))(_unary(_name))
    handles(getattr(cmath, f"a{_name}"))(_unary(f"arc{_name}"))
handles(cmath.phase)(_unary("angle"))
handles(cmath.polar)(lambda builder, z, /: (_in_python("abs", builder, z), _in_python("angle", builder, z)))
handles(cmath.rect)(lambda builder, size, angle, /: _in_python("rect", builder, size, angle, dtype=FLOAT64))


def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    """Stands in for `cmath.isclose`."""
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    a, b = complex(a), complex(b)
    gap = abs(a - b)
    is_near = gap <= float(rel_tol) * abs(a) or gap <= float(rel_tol) * abs(b) or gap <= float(abs_tol)
    return a == b or (is_near and not cmath.isinf(a) and not cmath.isinf(b))


INLINED_FUNCTIONS[cmath.isclose] = isclose


@handles(cmath.log)
def _log(builder: Builder, z: Value, base: Value = None, /) -> Value:
    natural = _in_python("log", builder, z)
    return natural if base is None else operate(builder, "div", natural, _in_python("log", builder, base))
