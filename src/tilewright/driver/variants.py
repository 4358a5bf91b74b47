"""Keeps the kernels of one jitted function, finds the one for a call, and compiles another if none fits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.driver.definition import Definition
from tilewright.driver.jobs import automatic_job
from tilewright.driver.lock import compiler_lock
from tilewright.driver.pipeline import LoadedKernel, compile_kernel
from tilewright.driver.sizes import Dimension, SizeHistory, dimensions, expecting_growth, tuple_numbers
from tilewright.errors import Error
from tilewright.frontend.translate import Translation
from tilewright.ir.arguments import Array, dense_strides, same_view
from tilewright.ir.conditions import slack
from tilewright.ir.expr import disjunction
from tilewright.ir.index import Expr, Index, evaluate, index
from tilewright.ir.stmt import written_by
from tilewright.ir.tensor import Tensor
from tilewright.runtime._native import Launcher
from tilewright.runtime.captures import Place
from tilewright.runtime.executable import CallableKernel, CheckedCall
from tilewright.runtime.interface import Interface
from tilewright.runtime.tuples import flattened, with_labelled

MAX_KERNELS = 64
"""A function keeps this many kernels loaded. An older one comes back from the disk cache."""


@dataclass(frozen=True)
class _ArrayGeometry:
    """Stands for an array without keeping it alive."""

    tensor: Tensor
    strides: tuple[int, ...]
    first_alias: str
    """The first parameter that has the same array."""


@dataclass(frozen=True)
class ExampleCall:
    """Records the call that a kernel was compiled for, so that another process can compile the same one."""

    arguments: Mapping[str, Any]
    dynamic_dimensions: frozenset[Dimension]

    def stand_ins(self) -> dict[str, Any]:
        """Returns the arguments, with arrays that have the recorded geometry and aliasing but no elements."""
        recorded = {
            name: value for name, value in flattened(self.arguments).items() if isinstance(value, _ArrayGeometry)
        }
        arrays = {name: _stand_in(each.tensor, each.strides) for name, each in recorded.items()}
        return with_labelled(self.arguments, {name: arrays[each.first_alias] for name, each in recorded.items()})


@dataclass(frozen=True)
class KernelVariant:
    """Pairs a kernel with the sizes for which it is known to do what a kernel for just those sizes would."""

    kernel: LoadedKernel
    condition: Expr
    example: ExampleCall

    @cached_property
    def launcher(self) -> Launcher | None:
        """Returns the native launcher, which takes the usual calls whose sizes meet the condition."""
        return self.kernel.launcher(self.condition)

    @cached_property
    def _slack(self) -> Index:
        return slack(self.condition)

    def try_bind(self, values: Mapping[str, Any]) -> CheckedCall | None:
        """Returns the call if the kernel takes these arguments at any sizes."""
        with suppress(Error):
            return self.kernel.bind(values)
        return None

    def covers(self, call: CheckedCall) -> bool:
        """Says whether the sizes of a call meet the condition."""
        return evaluate(self._slack, call.sizes) >= 0


class KernelVariants:
    """Holds the loaded kernels of a function. `find` needs no lock, and `add` needs the compiler's."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.loaded: tuple[KernelVariant, ...] = ()
        """The newest comes first."""
        self._history = SizeHistory()
        self._tuple_history = SizeHistory()
        """Is kept apart, since a tuple often holds a window's shape or an axis, which are better compiled in."""

    def by_preference(self) -> list[KernelVariant]:
        """Returns the variants with the fewest symbolic sizes first, since those are the fastest."""
        return sorted(self.loaded, key=lambda each: len(each.kernel.program.sizes))

    def find(self, arguments: Mapping[str, Any]) -> tuple[KernelVariant, CheckedCall] | None:
        """Returns the best variant for some arguments, with the call, if there is one."""
        values = with_stand_ins(arguments)
        for variant in self.by_preference():
            if (call := variant.try_bind(values)) and variant.covers(call):
                return variant, call
        return None

    def add(
        self, arguments: Mapping[str, Any], runs: bool = False, dynamic: frozenset[Dimension] = frozenset()
    ) -> KernelVariant:
        """Compiles for some arguments, leaving open the `dynamic` dimensions and those that keep changing."""
        definition = self.definition
        sizes = dimensions(arguments)
        history = self._history.including(sizes)
        tuple_history = self._tuple_history.including(numbers := tuple_numbers(arguments))
        if not definition.machine.is_accelerator:
            dynamic |= tuple_history.dynamic_dimensions.intersection(numbers)
            dynamic |= history.dynamic_dimensions.intersection(sizes)
        translation = definition.translate_call(arguments, dynamic, runs)
        if same := self._with_same_program(translation, with_stand_ins(arguments)):
            variant = replace(same, condition=disjunction([same.condition, translation.condition]))
        else:
            interface = _interface(definition, translation)
            program = translation.program if definition.dynamic else expecting_growth(translation.program)
            job = automatic_job(program, definition.machine, definition.frozen, definition.options)
            kernel = compile_kernel(job, interface, definition.frozen)
            variant = KernelVariant(kernel, translation.condition, ExampleCall(_geometries(arguments), dynamic))
        self._history, self._tuple_history = history, tuple_history
        self.loaded = (variant, *(each for each in self.loaded if each is not same))[:MAX_KERNELS]
        return variant

    def _with_same_program(self, translation: Translation, values: Mapping[str, Any]) -> KernelVariant | None:
        """Returns a variant that takes the arguments, and whose program differs from this one only in its hints."""
        program = translation.program
        for variant in self.loaded:
            own = variant.kernel.program
            is_same = own.hints.keys() == program.hints.keys() and own == replace(program, sizes=own.sizes)
            if is_same and variant.kernel.interface.result_form == translation.result_form and variant.try_bind(values):
                return variant
        return None


def compile_function(definition: Definition, /, **arguments: Any) -> Callable[..., Any]:
    """Compiles one of Tilewright's own functions for some arguments."""
    with compiler_lock():
        return CallableKernel(KernelVariants(definition).add(arguments).kernel)


def with_stand_ins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each `tw.Tensor` by an array of its geometry, whose elements must not be touched."""
    tensors = {name: value for name, value in flattened(arguments).items() if isinstance(value, Tensor)}
    return with_labelled(arguments, {name: _stand_in(tensor) for name, tensor in tensors.items()})


def _stand_in(tensor: Tensor, strides: Sequence[int] | None = None) -> Array:
    element = np.empty(1, tensor.dtype)
    dense = [stride.offset * element.itemsize for stride in dense_strides([index(n) for n in tensor.shape])]
    return as_strided(element, tensor.shape, strides or dense)


def _geometries(arguments: Mapping[str, Any]) -> dict[str, Any]:
    recorded = {}
    arrays = {name: value for name, value in flattened(arguments).items() if isinstance(value, np.ndarray)}
    for name, array in arrays.items():
        first_alias = next((other for other in arrays if same_view(array, arrays[other])), name)
        recorded[name] = _ArrayGeometry(Tensor(array.shape, array.dtype), array.strides, first_alias)
    return with_labelled(arguments, recorded)


def _interface(definition: Definition, translation: Translation) -> Interface:
    program = translation.program
    if written := sorted(written_by(program).intersection(definition.frozen)):
        raise Error(f"cannot freeze {written[0]}: {program.name} writes to it")
    hidden = program.parameters[len(program.parameters) - len(translation.captured) :]
    places = {parameter.name: place for parameter, place in zip(hidden, translation.captured, strict=True)}
    places |= {name: Place(definition.frozen, name) for name in definition.frozen}
    return Interface(
        definition.signature,
        places,
        translation.guards,
        translation.magnitudes,
        translation.tuple_items,
        translation.result_form,
    )
