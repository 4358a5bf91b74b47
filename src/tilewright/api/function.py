"""`tw.jit`: a Python function and the kernels compiled from it."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, Unpack, cast, overload

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.api.kernel import Kernel
from tilewright.api.lock import compiler_lock
from tilewright.api.machine import HOST, Machine
from tilewright.api.pipeline import automatic_job, task_of
from tilewright.api.sizes import Dimension, SizeHistory, dimensions, expecting_growth
from tilewright.auto.options import DEFAULTS, Options, Tiles
from tilewright.errors import Error
from tilewright.ir.calls import Array, dense_strides, same_view
from tilewright.ir.float_mode import DEFAULT_MODE, FloatMode
from tilewright.ir.index import index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.stmt import written_by
from tilewright.language.python.captures import Place
from tilewright.language.python.translate import Translation, translate
from tilewright.language.tensor import Tensor
from tilewright.runtime._native import Dispatcher
from tilewright.runtime.arguments import check_array
from tilewright.runtime.executable import Call
from tilewright.runtime.interface import Interface, call_on_tensors, name_arguments, route
from tilewright.runtime.tensors import array_of, is_tensor
from tilewright.targets.accelerator import Accelerator
from tilewright.tuner.tasks import Task

MAX_KERNELS = 64
"""A function keeps this many kernels loaded. An older one comes back from the disk cache."""


@dataclass(frozen=True)
class Definition:
    """All that the user says about a jitted function."""

    function: Callable[..., Any]
    dynamic: bool = False
    mode: FloatMode = DEFAULT_MODE
    options: Options = DEFAULTS
    machine: Machine = HOST
    frozen: dict[str, Array] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def signature(self) -> inspect.Signature:
        """The parameters that callers pass."""
        whole = inspect.signature(self.function, follow_wrapped=False)
        return whole.replace(parameters=[p for p in whole.parameters.values() if p.name not in self.frozen])

    def translate(self, arguments: Mapping[str, Any], symbolic: frozenset[Dimension] = frozenset()) -> Translation:
        """`symbolic` are dimensions to leave open even without `dynamic`. Those of frozen arrays never are."""
        whole = inspect.signature(self.function, follow_wrapped=False)
        given = {**arguments, **self.frozen}
        call = inspect.BoundArguments(whole, {name: given[name] for name in whole.parameters})
        dynamic: bool | frozenset[Dimension] = symbolic
        if self.dynamic:
            dynamic = frozenset(dimensions(arguments)) if self.frozen else True
        translation = translate(self.function, call.args, call.kwargs, dynamic=dynamic, strict=self.mode.strict)
        return replace(translation, program=self.mode.applied_to(translation.program))


class Function(Dispatcher):
    """Made by `tw.jit`. A call compiles a kernel for its arguments unless one fits them already."""

    def __init__(self, definition: Definition) -> None:
        for attribute in functools.WRAPPER_ASSIGNMENTS:
            with suppress(AttributeError):
                setattr(self, attribute, getattr(definition.function, attribute))
        if not definition.frozen:
            self.__wrapped__ = self.__tilewright_function__ = definition.function
        self.__signature__ = definition.signature
        self._definition = definition
        self._kernels: tuple[Kernel, ...] = ()
        """Newest first."""
        self._history = SizeHistory()

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel for these arguments, without running it. A `tw.Tensor` may stand for an array."""
        return self._specialize(self._name_arguments(args, kwargs))[0]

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
                self, args, kwargs, lambda: {n for k in self._kernels for n in k._executable.written}
            )
        arguments = self._name_arguments(args, kwargs)
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                raise Error(f"argument {name} of {self._definition.name} is a tw.Tensor, which only .compile() takes")
        kernel, call = self._specialize(arguments)
        return kernel._executable.run(call)

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return name_arguments(self._definition.name, self.__signature__, args, kwargs, self._definition.machine.is_gpu)

    def _specialize(self, arguments: dict[str, Any]) -> tuple[Kernel, Call]:
        values = {name: _stand_in(value) if isinstance(value, Tensor) else value for name, value in arguments.items()}
        known = self._kernels
        if found := _find(known, values):
            return found
        with compiler_lock():
            if self._kernels is not known and (found := _find(self._kernels, values)):
                return found
            kernel = self._add_kernel(arguments)
        return kernel, kernel._executable.admit(values)

    def _add_kernel(self, arguments: dict[str, Any], symbolic: frozenset[Dimension] = frozenset()) -> Kernel:
        sizes = dimensions(arguments)
        history = self._history.including(sizes)
        symbolic |= history.restless.intersection(() if self._definition.machine.is_accelerator else sizes)
        try:
            translation = self._definition.translate(arguments, symbolic)
        except Error:  # some code works only for known sizes
            translation = self._definition.translate(arguments, symbolic := frozenset())
        own, interface = self._definition, self._interface(translation)
        program = translation.program if own.dynamic else expecting_growth(translation.program)
        job = automatic_job(program, frozenset(own.frozen), own.options, own.machine)
        kernel = job.load(job.binary(), interface, own.frozen)
        kernel._recipe = _recompiled, (self, _sketches(arguments), symbolic)
        self._history, self._kernels = history, (kernel, *self._kernels[: MAX_KERNELS - 1])
        route(self, self.__signature__, [kernel._executable.launcher for kernel in _by_preference(self._kernels)])
        return kernel

    def _task(self, args: Sequence[Any]) -> tuple[Task, Call]:
        """What the tuner needs of a call. Compiling it first refuses whatever a call would."""
        arguments, own = self._name_arguments(tuple(args), {}), self._definition
        kernel, call = self._specialize(arguments)
        with compiler_lock():
            return task_of(kernel._executable.program, own.frozen, own.options, own.machine), call

    def _forget(self) -> None:
        """Drops the loaded kernels, so that the next calls look at the tuning records again."""
        with compiler_lock():
            self._kernels = ()
            route(self, self.__signature__, [])

    def _interface(self, translation: Translation) -> Interface:
        program, frozen = translation.program, self._definition.frozen
        if written := sorted(written_by(program).intersection(frozen)):
            raise Error(f"cannot freeze {written[0]}: {program.name} writes to it")
        hidden = program.parameters[len(program.parameters) - len(translation.captured) :]
        places = {parameter.name: place for parameter, place in zip(hidden, translation.captured, strict=True)}
        places |= {name: Place(frozen, name) for name in frozen}
        return Interface(self.__signature__, places, tuple(translation.guards))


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


def _recompiled(function: Function, sketches: Mapping[str, Any], symbolic: frozenset[Dimension]) -> Kernel:
    arrays = {
        name: _stand_in(each.tensor, each.strides) for name, each in sketches.items() if isinstance(each, _Sketch)
    }
    with compiler_lock():
        return function._add_kernel({**sketches, **{name: arrays[sketches[name].owner] for name in arrays}}, symbolic)


def _by_preference(kernels: tuple[Kernel, ...]) -> list[Kernel]:
    """One that is specialized for the sizes is faster than one that takes any."""
    return sorted(kernels, key=lambda kernel: len(kernel._executable.program.sizes))


def _find(kernels: tuple[Kernel, ...], values: dict[str, Any]) -> tuple[Kernel, Call] | None:
    for kernel in _by_preference(kernels):
        with suppress(Error):
            return kernel, kernel._executable.admit(values)
    return None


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
