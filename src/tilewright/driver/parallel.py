"""Compiles the kernels of a model on all cores.

The calling process takes batches from the same queue as the workers do. So none waits for a worker to start, and one
that fails in a worker is simply run again here, where it raises its exception with the whole traceback.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from tilewright.runtime.cache import cached, lookup, make_and_store
from tilewright.targets.host import usable_cores
from tilewright.workers import Worker, WorkerLost, WorkerPool

T = TypeVar("T")

_MAX_PROCESSES = 16
_MIN_JOBS = 3
"""Fewer jobs than this are done before a worker could start."""
_MAX_BATCH = 8
_POLL_SECONDS = 0.005
_SWITCH_SECONDS = 0.0002
"""How soon a thread that has a worker's answer gets Python's interpreter lock from the thread that compiles."""

_workers = WorkerPool("tilewright.driver.networks")


@dataclass(frozen=True)
class WorkItem:
    """Holds the input of a result that the disk cache keeps under `key`. It must pickle."""

    key: tuple[object, ...]
    input: Any
    cost: int
    """Estimates how long it takes beside the others. It is 0 for one that is not worth a worker."""


def start_workers(model: object, operators: int) -> None:
    """Starts the workers while a front end still reads a model, unless the cache has seen that model before.

    `model` is anything whose `repr` identifies it. A wrong guess costs only some time.
    """
    key = "model", model
    if operators >= 4 * _MIN_JOBS and not lookup(key):
        _workers.start(_worker_count(operators // 4))
        cached(key, lambda: True)


def run_all(
    function: Callable[[Sequence[Any]], list[T]], items: Sequence[WorkItem], title: str, progress: bool | None
) -> Generator[tuple[int, T], None, None]:
    """Yields the position and the result of each item as soon as there is one. `function` computes a batch of them.

    The caller must close the iterator, which stops the workers that are still busy.
    """
    found = {position: lookup(item.key) for position, item in enumerate(items)}
    missing = [position for position, result in found.items() if result is None]
    costly = sum(items[position].cost > 0 for position in missing)
    queue = _BatchQueue(function, items, missing, _worker_count(costly))
    with queue.served():
        yield from ((position, result) for position, result in found.items() if result is not None)
        yield from _with_progress_bar(queue.results(), len(missing), title, progress if costly else False)


def _worker_count(jobs: int) -> int:
    return min(usable_cores(), _MAX_PROCESSES, jobs) - 1 if jobs >= _MIN_JOBS else 0


class _BatchQueue(Generic[T]):
    """Shares items between this thread and some workers, each of which has a thread that waits for it."""

    def __init__(
        self, function: Callable[[Sequence[Any]], list[T]], items: Sequence[WorkItem], missing: list[int], workers: int
    ) -> None:
        self._function = function
        self._items = items
        self._workers = workers
        self._waiting = deque(_batches({position: items[position].cost for position in missing}, workers))
        self._count = len(self._waiting)
        self._answers = SimpleQueue[tuple[list[int], list[T] | None]]()
        self._busy: set[Worker] = set()

    def results(self) -> Iterator[tuple[int, T]]:
        """Yields each position with its result, and computes a batch itself whenever no answer is waiting."""
        for _ in range(self._count):
            batch = self._take() if self._answers.empty() else None
            results = None
            if batch is None:
                batch, results = self._answers.get()
            yield from zip(batch, results or self._call_for(batch)(), strict=True)

    @contextmanager
    def served(self) -> Iterator[None]:
        """Lets the workers take batches meanwhile."""
        threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(self._workers)]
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

    def _call_for(self, batch: Sequence[int]) -> Callable[[], list[T]]:
        items = [self._items[position] for position in batch]
        return partial(make_and_store, [item.key for item in items], partial(self._function, [n.input for n in items]))

    def _take(self) -> list[int] | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _serve(self) -> None:
        with suppress(WorkerLost), _workers.borrow() as worker:
            while self._waiting and not worker.wait_until_started(_POLL_SECONDS):
                pass
            while worker.is_alive and (batch := self._take()):
                results = None
                self._busy.add(worker)
                with suppress(Exception):
                    results = worker.call(self._call_for(batch))
                self._busy.discard(worker)
                self._answers.put((batch, results))


def _batches(costs: Mapping[int, int], workers: int) -> Iterator[list[int]]:
    """Groups positions, the costliest first. Batches shrink with the work that is left, so that all end together."""
    waiting = deque(sorted(costs, key=lambda position: -costs[position]))
    left = sum(costs.values())
    while waiting:
        room = left / (2 * (workers + 1)) if workers else math.inf
        batch = [waiting.popleft()]
        while waiting and len(batch) < _MAX_BATCH and sum(costs[n] for n in (*batch, waiting[0])) <= room:
            batch.append(waiting.popleft())
        left -= sum(costs[position] for position in batch)
        yield batch


def _with_progress_bar(items: Iterable[T], count: int, title: str, shown: bool | None) -> Iterable[T]:
    """Shows a bar as the items come, by default only in a terminal or a notebook."""
    may_be_seen = "IPython" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (may_be_seen if shown is None else shown):
        return items
    from rich import console, progress  # noqa: PLC0415 (it is slow to load)

    screen = console.Console(stderr=True)
    hidden = not (shown or screen.is_terminal or screen.is_jupyter)
    return progress.track(items, title, count, console=screen, transient=True, disable=hidden)
