"""`tw.jit`: a Python function and the kernels compiled from it."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from types import FunctionType
from typing import Any, TypedDict, Unpack, cast, overload

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.api.kernel import Kernel
from tilewright.auto.options import DEFAULTS, Options, Tiles
from tilewright.driver.autoreload import follow_autoreload
from tilewright.driver.definition import Definition
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import HOST, Machine
from tilewright.driver.pipeline import automatic_job, task_of
from tilewright.driver.sizes import Dimension, SizeHistory, dimensions, expecting_growth
from tilewright.errors import Error
from tilewright.frontend.python.definitions import remember_text
from tilewright.frontend.python.translate import Translation
from tilewright.ir.calls import Array, dense_strides, same_view
from tilewright.ir.conditions import slack
from tilewright.ir.expr import disjunction
from tilewright.ir.float_mode import DEFAULT_MODE, FloatMode
from tilewright.ir.index import Expr, Index, evaluate, index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.program import Program
from tilewright.ir.stmt import written_by
from tilewright.ir.tensor import Tensor
from tilewright.records.tasks import Task
from tilewright.runtime._native import Dispatcher, Launcher
from tilewright.runtime.arguments import check_array
from tilewright.runtime.captures import Place
from tilewright.runtime.executable import CheckedCall
from tilewright.runtime.interface import Interface, call_on_tensors, name_arguments, route
from tilewright.runtime.tensors import array_of, is_tensor
from tilewright.targets.accelerator import Accelerator

MAX_KERNELS = 64
"""A function keeps this many kernels loaded. An older one comes back from the disk cache."""


@dataclass(frozen=True)
class _Variant:
    """A kernel, with the sizes for which it is known to do what a kernel for just those sizes would."""

    kernel: Kernel
    condition: Expr

    @functools.cached_property
    def launcher(self) -> Launcher | None:
        return self.kernel._executable.launcher(self.condition)

    @functools.cached_property
    def _slack(self) -> Index:
        return slack(self.condition)

    def bind(self, values: Mapping[str, Any]) -> CheckedCall | None:
        """The call, if the kernel takes these arguments at any sizes."""
        with suppress(Error):
            return self.kernel._executable.bind(values)
        return None

    def covers(self, call: CheckedCall) -> bool:
        return evaluate(self._slack, call.sizes) >= 0


def _forwarded(attribute: str) -> Any:
    """A property that reads and writes the plain function's attribute."""
    return property(
        lambda self: getattr(self.__wrapped__, attribute),
        lambda self, value: setattr(self.__wrapped__, attribute, value),
    )


class Function(Dispatcher):
    """Made by `tw.jit`. A call compiles a kernel for its arguments unless one fits them already."""

    # `functools.wraps` copies an instance's dictionary, and a wrapper must not be taken for this function.
    __slots__ = ("__dict__", "__weakref__", "_code", "_definition", "_history", "_kernels", "_signature")

    __code__ = _forwarded("__code__")
    __defaults__ = _forwarded("__defaults__")
    __kwdefaults__ = _forwarded("__kwdefaults__")

    def __init__(self, definition: Definition) -> None:
        self._define(definition)
        remember_text(cast(FunctionType, definition.function))
        follow_autoreload(Function, _reloaded)

    @property
    def __signature__(self) -> inspect.Signature:
        self._follow_edits()
        return self._signature

    @property
    def __tilewright_function__(self) -> Callable[..., Any]:
        """What a kernel inlines for a call of this function."""
        return self.__wrapped__

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel for these arguments, without running it. A `tw.Tensor` may stand for an array."""
        return self._specialize(self._name_arguments(args, kwargs), runs=False)[0]

    def freeze(self, /, **arrays: Array) -> "Function":
        """A function of the remaining parameters. The arrays are copied now, and packed once for each kernel."""
        definition = self._definition
        frozen = dict(definition.frozen)
        for name, array in arrays.items():
            if name not in self.__signature__.parameters:
                remaining = ", ".join(self.__signature__.parameters)
                raise Error(f"cannot freeze {name}: the parameters of {definition.name} are ({remaining})")
            frozen[name] = _snapshot(f"frozen argument {name} of {definition.name}", array)
        return Function(replace(definition, frozen=frozen))

    def __repr__(self) -> str:
        return f"<jitted function {self._definition.name}({', '.join(self.__signature__.parameters)})>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name where the decorator has taken the plain function's place. Kernels stay behind."""
        function = self._definition.function
        if getattr(sys.modules.get(function.__module__), function.__qualname__, None) is self:
            return function.__qualname__
        return Function, (self._definition,)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(map(is_tensor, (*args, *kwargs.values()))):
            return call_on_tensors(
                self, args, kwargs, lambda: {n for k in self._kernels for n in k.kernel._executable.written}
            )
        arguments = self._name_arguments(args, kwargs)
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                raise Error(f"argument {name} of {self._definition.name} is a tw.Tensor, which only .compile() takes")
        kernel, call = self._specialize(arguments)
        return kernel._executable.run(call)

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return name_arguments(self._definition.name, self.__signature__, args, kwargs, self._definition.machine.is_gpu)

    def _define(self, definition: Definition) -> None:
        for attribute in functools.WRAPPER_ASSIGNMENTS:
            with suppress(AttributeError):
                setattr(self, attribute, getattr(definition.function, attribute))
        if not definition.frozen:
            self.__wrapped__ = definition.function
        self._definition, self._signature, self._history = definition, definition.signature, SizeHistory()
        self._keep(())
        self._code = _code_of(definition)

    def _follow_edits(self) -> None:
        """Starts afresh once the plain function's code or defaults have been replaced."""
        now = _code_of(self._definition)
        if len(now) != len(self._code) or any(map(operator.is_not, now, self._code)):
            with compiler_lock():
                self._define(self._definition)

    def _keep(self, kernels: tuple[_Variant, ...]) -> None:
        """The newest comes first."""
        self._kernels = kernels[:MAX_KERNELS]
        route(self, self._signature, [each.launcher for each in _by_preference(self._kernels)])

    def _specialize(self, arguments: dict[str, Any], runs: bool = True) -> tuple[Kernel, CheckedCall]:
        known, values = self._kernels, _with_stand_ins(arguments)
        if found := _find(known, values):
            return found
        with compiler_lock():
            if self._kernels is not known and (found := _find(self._kernels, values)):
                return found
            kernel = self._add_kernel(arguments, runs=runs)
        return kernel, kernel._executable.bind(values)

    def _add_kernel(
        self, arguments: dict[str, Any], changing: frozenset[Dimension] = frozenset(), runs: bool = False
    ) -> Kernel:
        own, sizes = self._definition, dimensions(arguments)
        history = self._history.including(sizes)
        changing |= history.changing.intersection(() if own.machine.is_accelerator else sizes)
        translation = own.translate_call(arguments, changing, runs)
        if twin := _twin(self._kernels, translation.program, _with_stand_ins(arguments)):
            variant = _Variant(twin.kernel, disjunction([twin.condition, translation.condition]))
        else:
            interface = self._interface(translation)
            program = translation.program if own.dynamic else expecting_growth(translation.program)
            job = automatic_job(program, frozenset(own.frozen), own.options, own.machine)
            variant = _Variant(job.load(job.binary(), interface, own.frozen), translation.condition)
            variant.kernel._recipe = _recompiled, (self, _sketches(arguments), changing)
        self._history = history
        self._keep((variant, *(each for each in self._kernels if each is not twin)))
        return variant.kernel

    def _task(self, args: Sequence[Any]) -> tuple[Task, CheckedCall]:
        """What the tuner needs of a call. Compiling it first refuses whatever a call would."""
        arguments, own = self._name_arguments(tuple(args), {}), self._definition
        kernel, call = self._specialize(arguments)
        with compiler_lock():
            return task_of(kernel._executable.program, own.frozen, own.options, own.machine), call

    def _forget(self) -> None:
        """Drops the loaded kernels, so that the next calls look at the tuning records again."""
        with compiler_lock():
            self._keep(())

    def _interface(self, translation: Translation) -> Interface:
        program, frozen = translation.program, self._definition.frozen
        if written := sorted(written_by(program).intersection(frozen)):
            raise Error(f"cannot freeze {written[0]}: {program.name} writes to it")
        hidden = program.parameters[len(program.parameters) - len(translation.captured) :]
        places = {parameter.name: place for parameter, place in zip(hidden, translation.captured, strict=True)}
        places |= {name: Place(frozen, name) for name in frozen}
        return Interface(self._signature, places, translation.guards, translation.magnitudes)


def _code_of(definition: Definition) -> tuple[object, ...]:
    function = definition.function
    return function.__code__, function.__defaults__, *chain(*(function.__kwdefaults__ or {}).items())


def _reloaded(old: Function, new: Function) -> None:
    """The old plain function is updated too, since functions that were frozen from `old` have it."""
    with compiler_lock():
        for attribute in "__code__", "__defaults__", "__kwdefaults__":
            with suppress(ValueError):  # the new code has another closure
                setattr(old._definition.function, attribute, getattr(new._definition.function, attribute))
        old._define(new._definition)


def define(
    function: Callable[..., Any], dynamic: bool, mode: FloatMode, options: Options = DEFAULTS, machine: Machine = HOST
) -> Definition:
    """A function that is jitted already keeps its frozen arrays and the options that it has turned on."""
    if not isinstance(dynamic, bool):
        raise Error(f"dynamic must be True or False, but it is {dynamic!r}")
    if isinstance(function, Function):
        known = function._definition
        options = known.options if options == DEFAULTS else options
        machine = known.machine if machine == HOST else machine
        mode = known.mode if mode == DEFAULT_MODE else mode
        return Definition(known.function, dynamic or known.dynamic, mode, options, machine, known.frozen)
    if not inspect.isfunction(function):
        raise Error(f"expected a function defined with def, but got {function!r}")
    return Definition(function, dynamic, mode, options, machine)


class JitOptions(TypedDict, total=False):
    target: str | Accelerator
    simulate: bool
    tf32: bool
    dynamic: bool
    strict: bool
    fastmath: bool
    intrinsics: Sequence[Intrinsic]
    fusion: str
    tiles: str | Tiles


@overload
def jit(function: Callable[..., Any], /, **options: Unpack[JitOptions]) -> Function: ...
@overload
def jit(**options: Unpack[JitOptions]) -> Callable[[Callable[..., Any]], Function]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    target: str | Accelerator = "cpu",
    simulate: bool = False,
    tf32: bool = False,
    dynamic: bool = False,
    strict: bool = False,
    fastmath: bool = False,
    intrinsics: Sequence[Intrinsic] = (),
    fusion: str = "auto",
    tiles: str | Tiles = "auto",
) -> Function | Callable[[Callable[..., Any]], Function]:
    """Compiles a function of plain loops over NumPy arrays when it is called. Also a decorator.

    `dynamic` compiles once for all sizes, taking the first ones as a hint. `strict` keeps the order and the
    rounding of every floating-point operation, and `fastmath` lets any product fuse into an addition. `intrinsics`
    are used wherever they match, and with `simulate` even those that this processor lacks. `fusion` is "none",
    "maximal", "parallel" or "tiles", and `tiles` is a `tw.Tiles` or the name of a shape.

    `target` is "cpu", "cuda", "davinci", "tpu" or a `tw.Target`, and `simulate` runs a device's code on the host.
    `tf32` lets Tensor Cores round the factors of float32 products to 11 bits.
    """
    machine = Machine(target, simulate, cast(tuple[Intrinsic, ...], intrinsics), tf32)
    mode = FloatMode(strict, fastmath)
    options = Options(fusion, tiles if isinstance(tiles, Tiles) else Tiles(tiles))
    if not machine.is_cpu and (options.tiles != DEFAULTS.tiles or fusion not in ("auto", "none")):
        raise Error("a device chooses its own tiles, and its fusion is 'auto' or 'none'. Try tw.Schedule.")

    def decorate(function: Callable[..., Any]) -> Function:
        return Function(define(function, dynamic, mode, options, machine))

    return decorate if function is None else decorate(function)


@dataclass(frozen=True)
class _Sketch:
    """An array's geometry, and the first parameter that has the same array."""

    tensor: Tensor
    strides: tuple[int, ...]
    owner: str


def _sketches(arguments: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    owners = {
        name: next((n for n, other in arrays.items() if same_view(array, other)), name)
        for name, array in arrays.items()
    }
    return {**arguments, **{n: _Sketch(Tensor(a.shape, a.dtype), a.strides, owners[n]) for n, a in arrays.items()}}


def _recompiled(function: Function, sketches: Mapping[str, Any], changing: frozenset[Dimension]) -> Kernel:
    arrays = {
        name: _stand_in(each.tensor, each.strides) for name, each in sketches.items() if isinstance(each, _Sketch)
    }
    with compiler_lock():
        return function._add_kernel({**sketches, **{name: arrays[sketches[name].owner] for name in arrays}}, changing)


def _by_preference(kernels: tuple[_Variant, ...]) -> list[_Variant]:
    """One that is specialized for the sizes is faster than one that takes any."""
    return sorted(kernels, key=lambda each: len(each.kernel._executable.program.sizes))


def _find(kernels: tuple[_Variant, ...], values: dict[str, Any]) -> tuple[Kernel, CheckedCall] | None:
    for variant in _by_preference(kernels):
        if (call := variant.bind(values)) and variant.covers(call):
            return variant.kernel, call
    return None


def _twin(kernels: tuple[_Variant, ...], program: Program, values: dict[str, Any]) -> _Variant | None:
    """A kernel that takes the arguments, and whose program differs from this one only in its hints."""
    for variant in kernels:
        own = variant.kernel._executable.program
        if (
            own.hints.keys() == program.hints.keys()
            and own == replace(program, sizes=own.sizes)
            and variant.bind(values)
        ):
            return variant
    return None


def _with_stand_ins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _stand_in(value) if isinstance(value, Tensor) else value for name, value in arguments.items()}


def _snapshot(subject: str, array: Any) -> Array:
    array = array_of(array.detach()) if is_tensor(array) else array
    if not isinstance(array, np.ndarray):
        raise Error(f"{subject} must be a NumPy array, but it is of type {type(array).__name__}")
    copy = array.copy(order="C")
    check_array(subject, copy, written=False)
    copy = np.asarray(copy)
    copy.flags.writeable = False
    return copy


def _stand_in(tensor: Tensor, strides: Sequence[int] | None = None) -> Array:
    """An array with the tensor's geometry at an address of its own. Its elements must not be touched."""
    element = np.empty(1, tensor.dtype)
    strides = strides or [
        stride.offset * element.itemsize for stride in dense_strides([index(n) for n in tensor.shape])
    ]
    return as_strided(element, tensor.shape, strides)
