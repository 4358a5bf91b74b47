"""Defines `tw.jit` and the function that it returns."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from types import FunctionType
from typing import Any, TypedDict, Unpack, cast, overload
from weakref import WeakValueDictionary

import numpy as np

from tilewright.api.kernel import Kernel
from tilewright.auto.options import DEFAULTS, Options, Tiles
from tilewright.driver.definition import Definition
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import HOST, Machine, Simulate
from tilewright.driver.pipeline import LoadedKernel
from tilewright.driver.variants import ExampleCall, KernelVariant, KernelVariants, with_stand_ins
from tilewright.errors import Error
from tilewright.frontend.python.numba_names import is_numbas, undecorated
from tilewright.frontend.python.signatures import Signature, is_signature, parse_signatures, signatures_of
from tilewright.frontend.python.source_lookup import remember_text
from tilewright.ir.arguments import Array
from tilewright.ir.float_mode import DEFAULT_MODE, FloatMode
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.tensor import Tensor
from tilewright.records.tasks import Task
from tilewright.runtime._native import Dispatcher
from tilewright.runtime.arguments import check_array
from tilewright.runtime.cuda.device_arrays import DeviceArray, as_device_array, dense_on_device, on_host
from tilewright.runtime.executable import CheckedCall
from tilewright.runtime.interface import call_on_tensors, name_arguments, route
from tilewright.runtime.tensors import array_of, is_tensor
from tilewright.targets.accelerator import Accelerator


def _forwarded(attribute: str) -> Any:
    """Returns a property that reads and writes the plain function's attribute."""
    return property(
        lambda self: getattr(self.__wrapped__, attribute),
        lambda self, value: setattr(self.__wrapped__, attribute, value),
    )


class Function(Dispatcher):
    """Runs a Python function as native code, and compiles a kernel for each call that none fits. `tw.jit` makes one."""

    # `functools.wraps` copies an instance's dictionary, and a wrapper must not be taken for this function.
    __slots__ = ("__dict__", "__weakref__", "_code", "_definition", "_kernels", "_signature", "_variants")

    __code__ = _forwarded("__code__")
    __defaults__ = _forwarded("__defaults__")
    __kwdefaults__ = _forwarded("__kwdefaults__")

    def __init__(self, definition: Definition) -> None:
        self._define(definition)
        remember_text(cast(FunctionType, definition.function))
        _follow_autoreload()

    @property
    def __signature__(self) -> inspect.Signature:
        self._follow_edits()
        return self._signature

    @property
    def __tilewright_function__(self) -> Callable[..., Any]:
        """Returns what a kernel inlines for a call of this function."""
        return self.__wrapped__

    @property
    def __tilewright_signatures__(self) -> tuple[Signature, ...]:
        return self._definition.signatures

    @property
    def py_func(self) -> Callable[..., Any]:
        """Returns the plain function, under the name that Numba gives it."""
        return self.__wrapped__

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """Returns the kernel for these arguments, without running it. A `tw.Tensor` may stand for an array."""
        variant, _ = self._specialize(self._name_arguments(args, kwargs), runs=False)
        return self._kernel_of(variant)

    def freeze(self, /, **arrays: Array) -> "Function":
        """Returns a function of the other parameters. The arrays are copied now, and packed once for each kernel."""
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
            return call_on_tensors(self, args, kwargs, self._written_parameters)
        arguments = self._name_arguments(args, kwargs)
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                raise Error(f"argument {name} of {self._definition.name} is a tw.Tensor, which only .compile() takes")
        variant, call = self._specialize(arguments)
        return variant.kernel.run(call)

    def _written_parameters(self) -> set[str]:
        return {name for variant in self._variants.loaded for name in variant.kernel.written}

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return name_arguments(self._definition.name, self.__signature__, args, kwargs, self._definition.machine.is_gpu)

    def _define(self, definition: Definition) -> None:
        for attribute in functools.WRAPPER_ASSIGNMENTS:
            with suppress(AttributeError):
                setattr(self, attribute, getattr(definition.function, attribute))
        if not definition.frozen:
            self.__wrapped__ = definition.function
        self._definition = definition
        self._signature = definition.signature
        self._variants = KernelVariants(definition)
        self._kernels: WeakValueDictionary[LoadedKernel, Kernel] = WeakValueDictionary()
        self._update_routes()
        self._code = _code_of(definition)

    def _follow_edits(self) -> None:
        """Starts afresh once the plain function's code or defaults have been replaced."""
        now = _code_of(self._definition)
        if len(now) != len(self._code) or any(map(operator.is_not, now, self._code)):
            with compiler_lock():
                self._define(self._definition)

    def _update_routes(self) -> None:
        route(self, self._signature, [variant.launcher for variant in self._variants.by_preference()])

    def _specialize(self, arguments: dict[str, Any], runs: bool = True) -> tuple[KernelVariant, CheckedCall]:
        if found := self._variants.find(arguments):
            return found
        with compiler_lock():
            if found := self._variants.find(arguments):
                return found
            variant = self._variants.add(arguments, runs)
            self._update_routes()
        return variant, variant.kernel.bind(with_stand_ins(arguments))

    def _kernel_of(self, variant: KernelVariant) -> Kernel:
        kernel = self._kernels.get(variant.kernel) or Kernel(variant.kernel, (_compile_again, (self, variant.example)))
        return self._kernels.setdefault(variant.kernel, kernel)

    def _task(self, args: Sequence[Any]) -> tuple[Task, CheckedCall]:
        """Returns what the tuner needs of a call. Compiling it first refuses whatever a call would."""
        variant, call = self._specialize(self._name_arguments(tuple(args), {}))
        if variant.kernel.program.generators:
            raise Error(f"cannot tune {self._definition.name}, which draws random numbers. Pass them in an array.")
        with compiler_lock():
            return variant.kernel.job.normalize(), call

    def _forget(self) -> None:
        """Drops the loaded kernels, so that the next calls look at the tuning records again."""
        with compiler_lock():
            self._variants.loaded = ()
            self._update_routes()


def _compile_again(function: Function, example: ExampleCall) -> Kernel:
    with compiler_lock():
        variant = function._variants.add(example.stand_ins(), dynamic=example.dynamic_dimensions)
        function._update_routes()
    return function._kernel_of(variant)


def _code_of(definition: Definition) -> tuple[object, ...]:
    function = definition.function
    return function.__code__, function.__defaults__, *chain(*(function.__kwdefaults__ or {}).items())


def _follow_autoreload() -> None:
    """Makes IPython's %autoreload, if it is loaded, update a jitted function in place as it does a plain one."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if isinstance(rules, list) and all(update is not _reload for _, update in rules):
        rules.append((lambda old, new: isinstance(old, Function) and isinstance(new, Function), _reload))


def _reload(old: Function, new: Function) -> None:
    """Gives `old` the definition of `new`. Its plain function changes too, since frozen copies of `old` have it."""
    with compiler_lock():
        for attribute in "__code__", "__defaults__", "__kwdefaults__":
            with suppress(ValueError):  # the new code has another closure
                setattr(old._definition.function, attribute, getattr(new._definition.function, attribute))
        old._define(new._definition)


def define(
    function: Callable[..., Any], dynamic: bool, mode: FloatMode, options: Options = DEFAULTS, machine: Machine = HOST
) -> Definition:
    """Checks and records the options of a function. A jitted one keeps its frozen arrays and its own options."""
    if not isinstance(dynamic, bool):
        raise Error(f"dynamic must be True or False, but it is {dynamic!r}")
    if isinstance(function, Function):
        known = function._definition
        options = known.options if options == DEFAULTS else options
        machine = known.machine if machine == HOST else machine
        mode = known.mode if mode == DEFAULT_MODE else mode
        return replace(known, dynamic=dynamic or known.dynamic, mode=mode, options=options, machine=machine)
    if is_numbas(function, "Dispatcher"):
        return Definition(undecorated(function), dynamic, mode, options, machine, signatures=signatures_of(function))
    if not inspect.isfunction(function):
        raise Error(f"expected a function defined with def, but got {function!r}")
    return Definition(function, dynamic, mode, options, machine)


class NumbaOptions(TypedDict, total=False):
    """Lists the keywords of Numba's decorators that `tw.jit` accepts. They have no effect."""

    nopython: bool
    parallel: bool | Mapping[str, bool]
    cache: bool
    nogil: bool
    boundscheck: bool | None
    error_model: str
    inline: Any
    forceinline: bool
    locals: Mapping[str, Any]
    debug: bool
    looplift: bool
    no_rewrites: bool


class JitOptions(NumbaOptions, total=False):
    """Gives the types of the keywords of `tw.jit`."""

    target: str | Accelerator
    simulate: Simulate
    tf32: bool
    dynamic: bool
    strict: bool
    fastmath: bool | Set[str]
    intrinsics: Sequence[Intrinsic]
    fusion: str
    tiles: str | Tiles


@overload
def jit(function: Callable[..., Any], /, **options: Unpack[JitOptions]) -> Function: ...
@overload
def jit(signature: object = None, /, **options: Unpack[JitOptions]) -> Callable[[Callable[..., Any]], Function]: ...
def jit(
    function: Any = None,
    /,
    *,
    target: str | Accelerator = "cpu",
    simulate: Simulate = False,
    tf32: bool = False,
    dynamic: bool = False,
    strict: bool = False,
    fastmath: bool | Set[str] = False,
    intrinsics: Sequence[Intrinsic] = (),
    fusion: str = "auto",
    tiles: str | Tiles = "auto",
    **ignored: Unpack[NumbaOptions],
) -> Function | Callable[[Callable[..., Any]], Function]:
    """Compiles a function of plain loops over NumPy arrays when it is called. Also a decorator.

    `dynamic` compiles once for all sizes, taking the first ones as a hint. `strict` keeps the order and the
    rounding of every floating-point operation, and `fastmath` lets any product fuse into an addition. `intrinsics`
    are used wherever they match, and with `simulate` even those that this processor lacks. `fusion` is "none",
    "maximal", "parallel" or "tiles", and `tiles` is a `tw.Tiles` or the name of a shape.

    `target` is "cpu", "cuda", "davinci", "tpu" or a `tw.Target`, and `simulate` runs a device's code on the host.
    `tf32` lets Tensor Cores round the factors of float32 products to 11 bits.

    It also takes what Numba's decorators do: signatures in place of the function, `fastmath` as a set of flags, and
    the keywords of `NumbaOptions`.
    """
    if unknown := sorted(ignored.keys() - NumbaOptions.__annotations__.keys()):
        raise TypeError(f"jit() got an unexpected keyword argument {unknown[0]!r}")
    if isinstance(fastmath, Set):
        fastmath = not fastmath.isdisjoint({"contract", "fast"})
    signatures = parse_signatures(function) if is_signature(function) else ()
    machine = Machine(target, simulate, cast(tuple[Intrinsic, ...], intrinsics), tf32)
    mode = FloatMode(strict, fastmath)
    options = Options(fusion, tiles if isinstance(tiles, Tiles) else Tiles(tiles))
    if not machine.is_cpu and (options.tiles != DEFAULTS.tiles or fusion not in ("auto", "none")):
        raise Error("a device chooses its own tiles, and its fusion is 'auto' or 'none'. Try tw.Schedule.")

    def decorate(function: Callable[..., Any]) -> Function:
        definition = define(function, dynamic, mode, options, machine)
        return Function(replace(definition, signatures=signatures or definition.signatures))

    return decorate if function is None or is_signature(function) else decorate(function)


def _snapshot(subject: str, array: Any) -> Array:
    array = array_of(array.detach()) if is_tensor(array) else as_device_array(subject, array)
    if isinstance(array, DeviceArray):
        array = on_host(dense_on_device(subject, array))
    if not isinstance(array, np.ndarray):
        raise Error(f"{subject} must be a NumPy array, but it is of type {type(array).__name__}")
    copy = array.copy(order="C")
    check_array(subject, copy, written=False)
    copy = np.asarray(copy)
    copy.flags.writeable = False
    return copy
