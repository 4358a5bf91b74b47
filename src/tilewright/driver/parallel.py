"""Compiling many kernels at once, in worker processes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from tilewright.driver.progress import tracked
from tilewright.errors import Error
from tilewright.runtime.binary import stored
from tilewright.targets.host import usable_cores
from tilewright.tuner.processes import Lost, Process

_MAX_WORKERS = 16
_MIN_LARGE = 3
"""Fewer large orders than this do not repay starting the workers."""
_UNLIMITED = 1 << 60


@dataclass(frozen=True)
class Errand:
    """A call whose result the disk cache keeps under `key`. The function and its arguments must pickle."""

    key: tuple[object, ...]
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_large: bool


Builder = Callable[[str, Sequence[Errand]], list[Any]]
"""Takes a title for the progress bar, and returns each errand's result."""


@contextmanager
def builders(progress: bool | None) -> Iterator[Builder]:
    started, idle = list[Process](), SimpleQueue[Process]()

    def remotely(errand: Errand) -> Any:
        process = idle.get()
        try:
            return process.call(1e6, "apply", errand.function, *errand.arguments)
        except Lost as lost:
            raise Error(f"a process that compiles kernels has {lost.args[0]}: {lost.args[1]}") from None
        finally:
            idle.put(process)

    def run(title: str, errands: Sequence[Errand]) -> list[Any]:
        results = [stored(errand.key) for errand in errands]
        missing = [n for n, result in enumerate(results) if result is None]
        large = sum(errands[n].is_large for n in missing)
        while large >= _MIN_LARGE and len(started) < min(usable_cores(), _MAX_WORKERS, large) > 1:
            started.append(Process(_UNLIMITED))
            idle.put(started[-1])
        threads = ThreadPoolExecutor(max(len(started), 1))
        try:
            own = (errands[n] for n in missing)
            found = threads.map(remotely, own) if started else (each.function(*each.arguments) for each in own)
            for n, result in zip(
                missing, tracked(found, len(missing), title, progress if large else False), strict=True
            ):
                results[n] = result
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return results

    try:
        yield run
    finally:
        for process in started:
            process.stop()
