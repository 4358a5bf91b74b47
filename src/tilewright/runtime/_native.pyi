"""Describes the C extension, whose sources are in `native/`."""

from collections.abc import Callable
from typing import Any, Self, final

from typing_extensions import disjoint_base

from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Failure
from tilewright.runtime.callees import Callees
from tilewright.runtime.launcher import LauncherCheck, ResultSlot, SizeSource

def borrow_threads(address: int, /) -> None:
    """Runs all later jobs of this process through the `GOMP_parallel` at that address."""

def cpu_quota(root: bytes, /) -> int | None:
    """Returns the processors that control groups allow this process, rounded up. /proc and /sys lie under `root`."""

def is_met(slack: bytes, sizes: tuple[int, ...], /) -> bool:
    """Says whether a formula over some sizes is not negative, and does not overflow."""

def usable_cpus() -> int:
    """Returns how many processors this process may run on, within that quota."""

def map_file(descriptor: int, length: int, /) -> Array:
    """Returns the first bytes of an open file as a read-only array, which outlives the descriptor and the name."""

def drop_pages(array: Array, /) -> None:
    """Gives back the memory of the mapped file that an array lies in, if any. It is paged in again when it is read."""

def open_shared_object(path: bytes, /) -> object:
    """Loads a shared library, and returns a handle that unloads it when it is dropped."""

def distribution(name: str, numpys: int, /) -> int:
    """Returns the address of the function that draws for a name, given that of NumPy's, if it has one."""

def use_producers(
    producer_of: Callable[[type], Any], dtype_of: Callable[[int, int, int], Any], exported: Callable[..., Any], /
) -> None:
    """Takes the functions of `runtime/cuda/device_arrays.py` that describe libraries and types, and export arrays."""

def device_view(value: object, /) -> Array | None:
    """Returns an array with the address and the geometry of an array on a GPU, or None for any other value."""

def native_context(
    entry_point: Callable[[str], Any], check: Callable[[str, int], None], handle: int, pool: int, is_simulated: bool, /
) -> object:
    """Returns a GPU's context in the form in which a `HostProgram` takes it."""

@final
class HostProgram:
    """Does the host's part of a call on a GPU. `runtime/cuda/commands.py` makes it. It trusts its arguments."""

    def __new__(
        cls,
        uses: bytes,
        size_count: int,
        variable_count: int,
        temporary_count: int,
        temporaries: bytes,
        commands: bytes,
        questions: tuple[Callable[..., int], ...],
        stage: Callable[[int, bytes], bytes],
        load: Callable[[int | None], tuple[object, bytes]],
        /,
    ) -> Self: ...
    def run(self, arrays: tuple[Any, ...], sizes: tuple[int, ...], seconds: Array | None = None, /) -> None:
        """Runs on NumPy's arrays or on arrays on a GPU. The time of each step is added to `seconds`."""

@disjoint_base
class Library:
    """Runs a loaded kernel. It trusts its arguments, which are those of the calling convention."""

    packed: Array
    """The bytes that `pack` has filled. Equal ones may be put in their place before any run."""

    def __new__(
        cls,
        handle: object,
        prefix: str,
        name: str,
        failures: tuple[Failure, ...],
        threads: int,
        can_unwind: bool,
        callees: Callees,
        /,
    ) -> Self: ...
    def workspace_bytes(self, sizes: tuple[int, ...], /) -> int: ...
    def pack(self, arrays: tuple[Array | None, ...], sizes: tuple[int, ...], /) -> None:
        """Computes `packed` from the frozen arrays, if the kernel packs any. Comes before any run."""

    def run(self, arrays: tuple[Array, ...], sizes: tuple[int, ...], /, *generators: object) -> tuple[Any, ...] | None:
        """Runs the kernel. If it uses the heap, it returns the arrays with its results' bytes in place of None."""

@final
class Chain:
    """Runs the kernels of a model in one call. `runtime/chains.py` makes it. It trusts its arguments."""

    def __new__(
        cls,
        name: str,
        libraries: tuple[Library, ...],
        result_types: tuple[DType, ...],
        code: bytes,
        size_count: int,
        input_count: int,
        block_count: int,
        variable_count: int,
        /,
    ) -> Self: ...
    def run(
        self,
        inputs: tuple[Array, ...],
        sizes: tuple[int, ...],
        seconds: Array | None,
        exception_of: Callable[[int, bytes], Exception],
        /,
    ) -> list[Array]:
        """Returns the results. `exception_of` is given the number of a check that fails, and the variables."""

@final
class Launcher:
    """Validates a call and runs a library on it, without entering Python."""

    def __new__(
        cls,
        library: Library | HostProgram,
        slots: int,
        checks: tuple[LauncherCheck, ...],
        sizes: tuple[SizeSource, ...],
        results: tuple[ResultSlot, ...],
        returns_tuple: bool,
        condition: bytes,
        result_form: Callable[[Any], Any] | None,
        /,
    ) -> Self: ...

@disjoint_base
class Dispatcher:
    """Offers each call to its launchers in turn, and then to the subclass's `_call_slowly(args, kwargs)`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _route(
        self, launchers: tuple[Launcher, ...], keywords: tuple[str, ...], defaults: dict[str, Any], positional: int, /
    ) -> None: ...
