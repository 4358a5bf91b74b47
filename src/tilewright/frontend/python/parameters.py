"""Turning a function's arguments and captured values into a program's parameters and guards."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tilewright.frontend.python.arrays import TYPE_ADVICE
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.generators import bound_method, maker, method_of
from tilewright.frontend.python.library import helper_of
from tilewright.frontend.python.numba_names import counterpart
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import RandomGenerator, Scalar, Value, View, is_number, scalar
from tilewright.ir.arguments import Array, dense_strides, generator_kind, same_view
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import is_integer, is_supported, part_type
from tilewright.ir.expr import Junction, Load, Op, conjunction
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.program import (
    MAX_SIZE,
    REQUIRED,
    ArrayParameter,
    FixedParameter,
    GeneratorParameter,
    Parameter,
    ScalarParameter,
    Size,
    SizeParameter,
)
from tilewright.ir.stmt import read_by
from tilewright.ir.tensor import Tensor
from tilewright.runtime.captures import Guard, Magnitude, Place, code_guards
from tilewright.runtime.tuples import Path, blanked, holds_arrays, item_label, items_in, numbers_in, with_items

Dynamic = bool | Collection[tuple[str, int | Path | None]]
"""Which axes of which arrays, strides (as `~axis`), integers (with None) and tuples' numbers are left symbolic."""

_LIBRARIES = ("math", "cmath", "numpy", "itertools", "ml_dtypes")
_IMMUTABLE = (type(None), str, int, float, complex, np.generic, np.dtype, type, FunctionType, np.ufunc, type(abs), Enum)


class Parameters:
    """Declares a program's parameters, and collects the guards that each call checks for captured values."""

    def __init__(self, builder: Builder, dynamic: Dynamic) -> None:
        self.builder = builder
        self.dynamic = dynamic
        self.declared: list[Parameter] = []
        self.guards: dict[tuple[int, str], Guard] = {}
        self.captured: dict[tuple[int, str], tuple[Place, Value]] = {}
        self.magnitudes: dict[str, Magnitude] = {}
        self.tuple_items: dict[str, dict[Path, str]] = {}
        self._labels: dict[str, str] = {}
        """For the parameters that are items of tuples, the names that `dynamic` knows them by."""
        self._captured_tuples: dict[tuple[int, str], dict[str, Any]] = {}
        self._holders: dict[int, Value] = {}
        """For each generator that is reached through its bound methods, one of those."""
        self._arrays: list[tuple[Array, Buffer]] = []

    def argument(self, name: str, value: Any, default: object) -> Value:
        """Declares the parameter for an argument, and returns the value that the function sees."""
        if isinstance(value, np.ndarray | Tensor):
            return self._array(name, value, default, self.dynamic)
        if kind_name := generator_kind(value):
            self.declared.append(GeneratorParameter(name, kind_name, default=default))
            return RandomGenerator(name, kind_name)
        if holds_arrays(value):
            return self._tuple(name, value, default, dict(items_in(value)), partial(self.argument, default=REQUIRED))
        if not is_number(value) or isinstance(value, Enum):
            if not _is_constant(value):
                advice = "Pass NumPy arrays, numbers, lists, None, strings, dtypes, functions, or tuples of these."
                raise Refusal(f"argument {name} is of type {type(value).__name__}, which is not supported", advice)
            return counterpart(self._constant(name, value, default))
        if name in self.builder.findings.indexing:
            if not self._is_dynamic(name, None, self.dynamic):
                self.declared.append(FixedParameter(name, value, default=default))
                return value
            if type(value) is int and 0 <= value <= MAX_SIZE:
                return Scalar(self._integer(name, value, default), True)
            if self.builder.speculates and type(value) in (int, np.int64) and abs(int(value)) <= MAX_SIZE:
                return self._magnitude(name, value)
        kind = scalar(value).type
        buffer = Buffer(name, kind.dtype, ())
        bounds = self.builder.findings.bounds.get(name)
        if bounds and type(value) is int and bounds[0] <= value <= bounds[1]:
            self._check_bounds(buffer, *bounds)
        else:
            bounds = None
        self.declared.append(ScalarParameter(name, buffer, kind.python, default=default, bounds=bounds))
        if is_integer(kind.dtype):
            self.builder.sources[name] = frozenset({name})
        return Scalar(Load(buffer, ()), kind.python)

    def _constant(self, name: str, value: Any, default: object) -> Value:
        """Compiles a value in, but for the symbolic numbers in a tuple, which get parameters of their own."""
        self.watch(value)
        wanted = () if isinstance(self.dynamic, bool) else self.dynamic
        numbers = {path: item for path, item in numbers_in(value) if (name, path) in wanted}
        return self._tuple(name, value, default, numbers, self._tuple_item)

    def _tuple(
        self, name: str, value: Any, default: object, items: Mapping[Path, Any], declare: Callable[[str, Any], Value]
    ) -> Value:
        """Compiles a value in but for some `items`, each of which gets a parameter of its own."""
        self.declared.append(FixedParameter(name, blanked(value, items), default=default))
        names = {path: self.builder.name("_".join(map(str, (name, *path)))) for path in items}
        self._labels |= {own: item_label(name, path) for path, own in names.items()}
        if names:
            self.tuple_items[name] = names
        return with_items(value, {path: declare(names[path], item) for path, item in items.items()})

    def _tuple_item(self, name: str, item: float | np.floating) -> Value:
        """Declares a number of a tuple. An integer is a size, whose arithmetic is guarded against overflow."""
        if not isinstance(item, int):
            return self.argument(name, item, REQUIRED)
        if abs(item) > MAX_SIZE:
            raise Refusal(f"{name} is too large to be a size", "Pass it as an argument of its own.")
        return Scalar(self._integer(name, item), True) if item >= 0 else self._magnitude(name, item)

    def _check_bounds(self, buffer: Buffer, low: int, high: int) -> None:
        """Requires an integer to fit the narrow types that it is combined with, which are several times faster."""
        value = Load(buffer, ())
        problem = f"this kernel is compiled for {buffer.name} from {low} to {high}"
        fits = conjunction([Op("ge", (value, index(low))), Op("le", (value, index(high)))])
        self.builder.check(fits, "range", problem)
        self.builder.bound(buffer, (low, high))

    def _integer(self, name: str, hint: int, default: object = REQUIRED) -> Index:
        self.declared.append(SizeParameter(name, default=default))
        self.builder.sizes.append(Size(name, hint))
        self.builder.integers.add(name)
        return index(name)

    def _magnitude(self, name: str, value: int | np.int64) -> Scalar:
        sign = -1 if value < 0 else 1
        size = self.builder.name(f"minus_{name}") if sign < 0 else name
        self.magnitudes[size] = Magnitude(name, type(value), sign)
        return Scalar(self._integer(size, abs(int(value))) * sign, type(value) is int)

    def specialize(self, tests: Iterable[Expr]) -> None:
        """Restarts with the arguments compiled in that select these branches, if any is not yet.

        Those are the flags that the conditions read, and the integers in those of their parts that read no data.
        """
        builder = self.builder
        passed = {each.name: each.buffer.dtype for each in self.declared if isinstance(each, ScalarParameter)}
        found: set[str] = set()
        for part in {part for test in tests for part in _atoms(test)}:
            inputs = _inputs(builder, part)
            kinds = "biu" if inputs <= passed.keys() else "b"
            found |= {name for name in inputs & passed.keys() if passed[name].kind in kinds}
        builder.compile_in(found)

    def watch(self, value: object) -> None:
        """Makes each call check that no function in a constant has been given other code or defaults."""
        if isinstance(value, tuple):
            for item in value:
                self.watch(item)
        elif (
            callable(value) and (helper := helper_of(value)) and not (helper.__module__ or "").startswith("tilewright.")
        ):
            for guard in code_guards(helper):
                if self.guards.setdefault(guard.place.key, guard) is guard:
                    self.watch(guard.value)

    def capture(self, place: Place, label: str) -> Value:
        """Returns a captured value. An array or a generator becomes a hidden argument, and all else gets a guard."""
        value = place.get()
        if isinstance(value, np.ndarray):
            if place.key not in self.captured:
                name = self.builder.name(label.rpartition(".")[2])
                self.captured[place.key] = place, self._array(name, value, value, False)
            return self.captured[place.key][1]
        if holds_arrays(value):
            self.guards.setdefault(place.key, Guard(place, value, label))
            items = self._captured_tuples.setdefault(place.key, {str(path): item for path, item in items_in(value)})
            return with_items(
                value, {path: self.capture(Place(items, str(path)), label) for path, _ in items_in(value)}
            )
        if generator_kind(value):
            return self._generator(place, label.rpartition(".")[2])
        if isinstance(value, list | dict | set) or (isinstance(value, tuple) and not _is_constant(value)):
            raise Refusal(
                f"{label} could change without the kernel noticing", "Make it a tuple of numbers, or an array."
            )
        if not (isinstance(place.owner, ModuleType) and place.owner.__name__ in _LIBRARIES):
            self.guards.setdefault(place.key, Guard(place, value, label))
            self.watch(value)
        if bound := bound_method(value):
            holder = self._holders.setdefault(id(bound[0].__self__), bound[0])
            return method_of(self._generator(Place(holder, "__self__"), "generator"), bound[1])
        return maker(value) or counterpart(value)

    def _generator(self, place: Place, stem: str) -> Value:
        if place.key not in self.captured:
            self.captured[place.key] = place, self.argument(self.builder.name(stem), place.get(), place.get())
        return self.captured[place.key][1]

    def _array(self, name: str, array: Array | Tensor, default: object, dynamic: Dynamic) -> View:
        if not is_supported(part_type(array.dtype)):
            raise Refusal(f"the array {name} has the type {array.dtype}, which is not supported", TYPE_ADVICE)
        twins = (buffer for other, buffer in self._arrays if isinstance(array, np.ndarray) and same_view(array, other))
        if (buffer := next(twins, None)) is None:
            shape = tuple(
                self._size(f"{name}_{axis}", extent) if self._is_dynamic(name, axis, dynamic) else index(extent)
                for axis, extent in enumerate(array.shape)
            )
            buffer = Buffer(name, array.dtype, shape, strides=self._strides(name, array, shape, dynamic))
            if isinstance(array, np.ndarray):
                self._arrays.append((array, buffer))
        self.declared.append(ArrayParameter(name, buffer, default=default))
        return View.of(buffer, name)

    def _strides(
        self, name: str, array: Array | Tensor, shape: tuple[Index, ...], dynamic: Dynamic
    ) -> tuple[Index, ...] | None:
        if isinstance(array, Tensor) or array.flags.c_contiguous:
            return None
        if array.flags.f_contiguous:
            return dense_strides(shape[::-1])[::-1]
        if any(stride % array.itemsize for stride in array.strides):
            raise Refusal(f"the strides of {name} are not multiples of its element's size", "Pass a copy.")
        has_changed = any(self._is_dynamic(name, ~axis, dynamic) for axis in range(array.ndim))
        symbolic = has_changed or any(extent.terms for extent in shape)
        return tuple(
            self._size(f"{name}_stride{axis}", step) if symbolic and step > 1 else index(step)
            for axis, step in enumerate(stride // array.itemsize for stride in array.strides)
        )

    def _size(self, stem: str, hint: int) -> Index:
        if (name := self.builder.name(stem)) in self.builder.findings.sizes:
            return self.builder.findings.sizes[name]
        self.builder.sizes.append(Size(name, hint))
        return index(name)

    def _is_dynamic(self, name: str, axis: int | None, dynamic: Dynamic) -> bool:
        return dynamic if isinstance(dynamic, bool) else (self._labels.get(name, name), axis) in dynamic


def _atoms(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Junction):
        for operand in condition.operands:
            yield from _atoms(operand)
    else:
        yield condition


def _inputs(builder: Builder, value: Expr) -> set[str]:
    """Returns the buffers that a value is computed from, looking through the variables."""
    seen: set[str] = set()
    pending = set(read_by(value))
    while pending:
        seen.add(name := pending.pop())
        pending |= read_by(*builder.definitions.get(name, ())) - seen
    return seen - builder.definitions.keys()


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(counterpart(value), _IMMUTABLE) or helper_of(value) is not None
