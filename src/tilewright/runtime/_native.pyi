"""Describes the C extension, whose sources are in `native/`."""

from typing import Any, Self, final

from typing_extensions import disjoint_base

from tilewright.ir.arguments import Array
from tilewright.ir.expr import Failure
from tilewright.runtime.launcher import LauncherCheck, ResultSlot, SizeSource

def borrow_threads(address: int, /) -> None:
    """Runs all later jobs of this process through the `GOMP_parallel` at that address."""

def cpu_quota(root: bytes, /) -> int | None:
    """Returns the processors that control groups allow this process, rounded up. /proc and /sys lie under `root`."""

def usable_cpus() -> int:
    """Returns how many processors this process may run on, within that quota."""

@final
class Library:
    """Runs a loaded kernel. It trusts its arguments, which are those of the calling convention."""

    def __new__(
        cls, path: bytes, prefix: str, name: str, failures: tuple[Failure, ...], threads: int, can_unwind: bool, /
    ) -> Self: ...
    def workspace_bytes(self, sizes: tuple[int, ...], /) -> int: ...
    def pack(self, arrays: tuple[Array | None, ...], sizes: tuple[int, ...], /) -> None:
        """Fills the packed region, if the kernel has one, from the frozen arrays. Comes before any run."""

    def run(self, arrays: tuple[Array, ...], sizes: tuple[int, ...], /) -> None: ...

@final
class Chain:
    """Runs kernels without sizes in order, in one call. `runtime/chains.py` makes it. It trusts its arguments."""

    def __new__(
        cls, name: str, libraries: tuple[Library, ...], slots: bytes, arena: int, workspace: int, arguments: int, /
    ) -> Self: ...
    def run(self, arrays: tuple[Array | None, ...], seconds: Array = ..., /) -> None: ...

@final
class Launcher:
    """Validates a call and runs a library on it, without entering Python."""

    def __new__(
        cls,
        library: Library,
        slots: int,
        checks: tuple[LauncherCheck, ...],
        sizes: tuple[SizeSource, ...],
        results: tuple[ResultSlot, ...],
        returns_tuple: bool,
        condition: bytes,
        /,
    ) -> Self: ...

@disjoint_base
class Dispatcher:
    """Offers each call to its launchers in turn, and then to the subclass's `_call_slowly(args, kwargs)`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _route(
        self, launchers: tuple[Launcher, ...], keywords: tuple[str, ...], defaults: dict[str, Any], positional: int, /
    ) -> None: ...
