"""Wraps a loaded kernel in the checks that make it safe to call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.errors import Error
from tilewright.ir.arguments import Array, bind, return_value
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import TRUE
from tilewright.ir.index import Expr
from tilewright.ir.interleaved import as_passed, as_stored
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.stmt import written_by
from tilewright.runtime._native import Dispatcher, HostProgram, Launcher, Library
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.runtime.arguments import check_aliasing, check_memory
from tilewright.runtime.cuda.copies import geometry
from tilewright.runtime.cuda.device_arrays import DeviceArray, as_given, empty_on_same_device
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.runtime.interface import Interface, call_on_tensors, name_arguments, route
from tilewright.runtime.launcher import make_launcher
from tilewright.runtime.tensors import is_tensor

Loaded = Library | CudaLibrary | AcceleratorKernel


class CheckedCall(NamedTuple):
    """Holds arguments that a kernel has been found to be compiled for."""

    values: dict[str, Any]
    arrays: dict[str, Array]
    sizes: dict[str, int]


class Executable:
    """Checks and runs the calls of a loaded kernel.

    Its `launcher` takes the usual calls. `bind` and `run` take any, and say what is wrong with the bad ones.
    Without `frozen`, the caller sees to the packing.
    """

    def __init__(self, program: Program, interface: Interface, library: Loaded, frozen: Mapping[str, Array] | None):
        self.program = program
        self.interface = interface
        self.library = library
        self.written = written_by(program)
        self._hints = tuple(size.hint for size in program.sizes)
        if frozen is not None:
            self.pack(frozen)

    def pack(self, frozen: Mapping[str, Array]) -> None:
        """Gives the kernel its frozen arrays. Comes before any call."""
        stored = {name: as_stored(array) for name, array in frozen.items()}
        self.library.pack(tuple(stored.get(buffer.name) for buffer in self.program.arguments), self._hints)

    def launcher(self, condition: Expr = TRUE) -> Launcher | None:
        """Returns what takes the usual calls whose sizes meet a condition, without entering Python."""
        runner = self.library.program if isinstance(self.library, CudaLibrary) else self.library
        if not isinstance(runner, Library | HostProgram):
            return None
        return make_launcher(self.program, self.written, self.interface, runner, condition)

    @property
    def workspace_bytes(self) -> int:
        """Returns the scratch memory that one call needs at the hinted sizes."""
        return self.library.workspace_bytes(self._hints)

    def bind(self, arguments: Mapping[str, Any]) -> CheckedCall:
        """Binds named arguments to buffers and sizes, and refuses those for which the code would have to differ."""
        program = self.program
        if changed := next((guard for guard in self.interface.guards if not guard.holds()), None):
            raise Error(f"a value that {program.name} captures has changed since this kernel was compiled: {changed}")
        values = self.interface.values(arguments)
        arrays, sizes = bind(program, [values[parameter.name] for parameter in program.parameters])
        if (largest := max(sizes.values(), default=0)) > MAX_SIZE:
            raise Error(f"{program.name} is called with a size of {largest}, but the limit is {MAX_SIZE}")
        check_aliasing(program, self.written, arrays)
        return CheckedCall(values, arrays, sizes)

    def run(self, call: CheckedCall) -> Any:
        """Checks the memory of a call's arrays, allocates its results, and runs the kernel."""
        program = self.program
        check_memory(program, self.written, call.values)
        owner = next((array.owner for array in call.arrays.values() if isinstance(array, DeviceArray)), None)
        arrays = {name: as_given(array) for name, array in call.arrays.items()}
        on_heap = [buffer for buffer in program.arguments if program.has_measured_shape(buffer)]
        for buffer in (buffer for buffer in program.arguments[len(program.inputs) :] if buffer not in on_heap):
            is_array = any(buffer in result.arrays for result in program.results)
            shape = geometry(passed := as_passed(buffer), call.sizes)[0]
            arrays[buffer.name] = empty_on_same_device(owner if is_array else None, shape, passed.dtype)
        sizes = tuple(call.sizes[size.name] for size in program.sizes)
        stored: dict[Buffer, Any] = {own: arrays.get(own.name) for own in program.arguments}
        stored |= {own: as_stored(array) for own, array in stored.items() if own.is_complex and array is not None}
        generators = [call.values[name] for name in program.generators]
        if after := self.library.run(tuple(stored.values()), sizes, *generators):
            arrays |= {own.name: array for own, array in zip(stored, after, strict=True) if own in on_heap}
        value = return_value(program, arrays)
        return self.interface.result_form(value) if self.interface.result_form else value


class CallableKernel(Dispatcher):
    """Makes an executable callable like a Python function."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self.__signature__ = executable.interface.signature
        route(self, self.__signature__, [executable.launcher()])

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        executable = self._executable
        if any(map(is_tensor, (*args, *kwargs.values()))):
            return call_on_tensors(self, args, kwargs, lambda: executable.written)
        on_gpu = isinstance(executable.library, CudaLibrary)
        arguments = name_arguments(executable.program.name, self.__signature__, args, kwargs, on_gpu)
        return executable.run(executable.bind(arguments))
