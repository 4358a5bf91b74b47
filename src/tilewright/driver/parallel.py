"""Compiles the kernels of a model on all cores.

The calling process takes batches from the same queue as the workers do. So none waits for a worker to start, and one
that fails in a worker is simply run again here, where it raises its exception with the whole traceback.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any, TypeVar

from tilewright.runtime.cache import cached, lookup, make_and_store
from tilewright.targets.host import usable_cores
from tilewright.workers import Worker, WorkerLost, WorkerPool

K = TypeVar("K")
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
    """Holds the input of a result that the disk cache keeps under `key`, unless that is None. It must pickle."""

    key: tuple[object, ...] | None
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
    function: Callable[[Sequence[Any]], list[T]],
    items: Mapping[K, WorkItem],
    receive: Callable[[K, T], object],
    title: str,
    progress: bool | None,
) -> None:
    """Passes each item's name and result to `receive`, as soon as there is one. `function` computes a batch of them."""
    found: dict[K, Any] = {name: lookup(item.key) if item.key else None for name, item in items.items()}
    costs = {name: items[name].cost for name, result in found.items() if result is None}
    costly = sum(map(bool, costs.values()))
    workers = _worker_count(costly)
    waiting = deque(_batches(costs, workers))
    answers = SimpleQueue[tuple[list[K], list[T] | None]]()
    busy: set[Worker] = set()

    def take() -> list[K]:
        with suppress(IndexError):
            return waiting.popleft()
        return []

    def call_for(batch: Sequence[K]) -> Callable[[], list[T]]:
        compute = partial(function, [items[name].input for name in batch])
        return partial(make_and_store, [items[name].key for name in batch], compute)

    def feed_worker() -> None:
        with suppress(WorkerLost), _workers.borrow() as worker:
            while waiting and not worker.wait_until_started(_POLL_SECONDS):
                pass
            while worker.is_alive and (batch := take()):
                results = None
                busy.add(worker)
                with suppress(Exception):
                    results = worker.call(call_for(batch))
                busy.discard(worker)
                answers.put((batch, results))

    def finished(count: int) -> Iterator[tuple[K, T]]:
        for _ in range(count):
            own = take() if answers.empty() else []
            batch, results = (own, None) if own else answers.get()
            yield from zip(batch, results or call_for(batch)(), strict=True)

    computed = _with_progress_bar(finished(len(waiting)), len(costs), title, progress if costly else False)
    threads = [threading.Thread(target=feed_worker, daemon=True) for _ in range(workers)]
    interval = sys.getswitchinterval()
    try:
        for thread in threads:
            sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
            thread.start()
        for name, result in chain((pair for pair in found.items() if pair[0] not in costs), computed):
            receive(name, result)
    finally:
        sys.setswitchinterval(interval)
        waiting.clear()
        for thread in threads:
            while thread.is_alive():
                for worker in tuple(busy):
                    worker.kill()
                thread.join(_POLL_SECONDS)


def _worker_count(jobs: int) -> int:
    return min(usable_cores(), _MAX_PROCESSES, jobs) - 1 if jobs >= _MIN_JOBS else 0


def _batches(costs: Mapping[K, int], workers: int) -> Iterator[list[K]]:
    """Groups items, the costliest first. Batches shrink with the work that is left, so that all end together."""
    waiting = deque(sorted(costs, key=lambda name: -costs[name]))
    left = sum(costs.values())
    while waiting:
        room = left / (2 * (workers + 1)) if workers else math.inf
        batch = [waiting.popleft()]
        while waiting and len(batch) < _MAX_BATCH and sum(costs[name] for name in (*batch, waiting[0])) <= room:
            batch.append(waiting.popleft())
        left -= sum(costs[name] for name in batch)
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
