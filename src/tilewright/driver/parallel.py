"""Compiles the kernels of a model on all cores.

The calling process takes jobs from the same queue as the workers do. So no job waits for a worker to start, and a job
that fails in a worker is simply run again here, where it raises its exception with the whole traceback.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic, TypeVar

from tilewright.runtime.cache import cached, lookup
from tilewright.targets.host import usable_cores
from tilewright.workers import Worker, WorkerLost, WorkerPool

T = TypeVar("T")

_MAX_PROCESSES = 16
_MIN_JOBS = 3
"""Fewer jobs than this are done before a worker could start."""
_POLL_SECONDS = 0.005
_SWITCH_SECONDS = 0.0002
"""How soon a thread that has a worker's answer gets Python's interpreter lock from the thread that compiles."""

_workers = WorkerPool("tilewright.driver.networks")


@dataclass(frozen=True)
class CachedCall(Generic[T]):
    """Describes a call whose result the disk cache keeps under a key. The function must pickle."""

    key: tuple[object, ...]
    function: Callable[[], T]
    cost: float
    """Ranks the calls by how long they take. It is 0 for one that takes no time to speak of."""

    def run(self) -> T:
        """Makes the call, unless the cache has its result."""
        return cached(self.key, self.function)


def start_workers(model: object, operators: int) -> None:
    """Starts the workers while a front end still reads a model, unless the cache has seen that model before.

    `model` is anything whose `repr` identifies it. A wrong guess costs only some time.
    """
    key = "model", model
    if operators >= 4 * _MIN_JOBS and not lookup(key):
        _workers.start(_worker_count(operators // 4))
        cached(key, lambda: True)


def run_all(calls: Sequence[CachedCall[T]], title: str, progress: bool | None) -> Generator[tuple[int, T], None, None]:
    """Yields the position and the result of each call as soon as there is one. The longest calls start first.

    The caller must close the iterator, which stops the workers that are still busy.
    """
    found = {position: lookup(call.key) for position, call in enumerate(calls)}
    missing = sorted((n for n in found if found[n] is None), key=lambda n: -calls[n].cost)
    long_calls = sum(calls[n].cost > 0 for n in missing)
    queue = _CallQueue(calls, missing)
    with queue.served_by(_worker_count(long_calls)):
        yield from ((position, result) for position, result in found.items() if result is not None)
        yield from _with_progress_bar(queue.results(), len(missing), title, progress if long_calls else False)


def _worker_count(jobs: int) -> int:
    return min(usable_cores(), _MAX_PROCESSES, jobs) - 1 if jobs >= _MIN_JOBS else 0


class _CallQueue(Generic[T]):
    """Shares calls between this thread and some workers, each of which has a thread that waits for it."""

    def __init__(self, calls: Sequence[CachedCall[T]], positions: Sequence[int]) -> None:
        self._calls = calls
        self._count = len(positions)
        self._waiting = deque(positions)
        self._answers = SimpleQueue[tuple[int, T | None]]()
        self._busy: set[Worker] = set()

    def results(self) -> Iterator[tuple[int, T]]:
        """Yields each position with its result, and makes a call itself whenever no answer is waiting."""
        for _ in range(self._count):
            position = self._take() if self._answers.empty() else None
            result = None
            if position is None:
                position, result = self._answers.get()
            yield position, self._calls[position].run() if result is None else result

    @contextmanager
    def served_by(self, workers: int) -> Iterator[None]:
        """Lets some workers take calls meanwhile."""
        threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(workers)]
        interval = sys.getswitchinterval()
        try:
            for thread in threads:
                sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
                thread.start()
            yield
        finally:
            sys.setswitchinterval(interval)
            self._waiting.clear()
            for thread in threads:
                while thread.is_alive():
                    for worker in tuple(self._busy):
                        worker.kill()
                    thread.join(_POLL_SECONDS)

    def _take(self) -> int | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _serve(self) -> None:
        with suppress(WorkerLost), _workers.borrow() as worker:
            while self._waiting and not worker.wait_until_started(_POLL_SECONDS):
                pass
            while worker.is_alive and (position := self._take()) is not None:
                result = None
                self._busy.add(worker)
                with suppress(Exception):
                    result = worker.call(self._calls[position].run)
                self._busy.discard(worker)
                self._answers.put((position, result))


def _with_progress_bar(items: Iterable[T], count: int, title: str, shown: bool | None) -> Iterable[T]:
    """Shows a bar as the items come, by default only in a terminal or a notebook."""
    may_be_seen = "IPython" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (may_be_seen if shown is None else shown):
        return items
    from rich import console, progress  # noqa: PLC0415 (it is slow to load)

    screen = console.Console(stderr=True)
    hidden = not (shown or screen.is_terminal or screen.is_jupyter)
    return progress.track(items, title, count, console=screen, transient=True, disable=hidden)
