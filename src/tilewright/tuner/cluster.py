"""Runs trials on the workers of a Dask cluster. Each has a `LocalRunner`, so a crash does not take it down."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tilewright.errors import Error
from tilewright.records.tasks import Task, hardware
from tilewright.runtime.cache import FINGERPRINT
from tilewright.tuner.measure import BenchmarkInputs
from tilewright.tuner.runners import Batch, LocalRunner, Trial

_POLL_SECONDS = 0.5
_PER_MACHINE = 6

_runners: dict[str, tuple[LocalRunner, dict[str, Trial]]] = {}
"""On a worker: the runner of each tuning session, with the default's trial of each task that is registered."""


def _describe() -> tuple[str, str]:
    return hardware(), FINGERPRINT


def _register(session: str, memory: int, task: Task, inputs: BenchmarkInputs) -> Trial:
    runner, defaults = _runners.setdefault(session, (LocalRunner(memory), {}))
    defaults[task.key] = runner.register(task, inputs)
    return defaults[task.key]


def _run(session: str, batch: Batch) -> list[tuple[int, Trial]] | None:
    """Runs a batch on a worker. Returns None if the worker has started since the task was registered."""
    return list(_runners[session][0].run(batch)) if session in _runners and batch.task in _runners[session][1] else None


def _close(session: str) -> None:
    if session in _runners:
        _runners.pop(session)[0].close()


class ClusterRunner:
    """Shares batches among machines. It uses one worker of each, since another would disturb the timing."""

    def __init__(self, cluster: Any, memory: int) -> None:
        try:
            import distributed  # noqa: PLC0415 (an extra)
        except ImportError:
            raise Error("tuning on a cluster needs Dask. Install tilewright[cluster].") from None
        if not isinstance(cluster, str | distributed.Client):
            raise Error(f"cluster must be a Dask client or the address of a scheduler, but it is {cluster!r}")
        self._owns = isinstance(cluster, str)
        self._dask = distributed
        try:
            self._client: Any = distributed.Client(cluster, set_as_default=False) if self._owns else cluster  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise Error(f"cannot reach the Dask scheduler at {cluster}: {error}") from None
        self._session = uuid.uuid4().hex
        self._memory = memory
        self._tasks: dict[str, tuple[Task, BenchmarkInputs]] = {}
        self._described: dict[str, Any] = {}
        self.width = _PER_MACHINE

    def _alive(self) -> dict[str, Any]:
        return dict(self._client.scheduler_info(n_workers=-1)["workers"])

    def _workers(self) -> list[str]:
        """Returns a worker with this machine's hardware and version of Tilewright on each machine that has one."""
        alive = self._alive()
        if new := [address for address in alive if address not in self._described]:
            self._described |= self._client.run(_describe, workers=new, on_error="return")
        matching = [address for address in alive if self._described.get(address) == _describe()]
        if not matching:
            seen = (self._described.get(address) for address in alive)
            found = {f"{each[0]}, version {each[1][:8]}" if isinstance(each, tuple) else repr(each) for each in seen}
            wanted = f"{hardware()}, version {FINGERPRINT[:8]}"
            raise Error(f"no Dask worker has {wanted}. They have: {' | '.join(sorted(found)) or 'there are none'}")
        workers = list({alive[address]["host"]: address for address in sorted(matching, reverse=True)}.values())
        self.width = _PER_MACHINE * len(workers)
        return workers

    def _submit(self, worker: str, function: Any, *arguments: Any) -> Any:
        return self._client.submit(function, self._session, *arguments, workers=[worker], pure=False)

    def _answer(self, worker: str, future: Any) -> Any:
        """Returns a future's result, or None if its worker is lost. Dask would wait for it to come back."""
        while worker in self._alive():
            try:
                return future.result(_POLL_SECONDS)
            except TimeoutError:
                continue
            except (self._dask.KilledWorker, self._dask.CancelledError):
                break
        future.cancel()
        return None

    def _register(self, worker: str, name: str) -> Trial | None:
        trial: Trial | None = self._answer(worker, self._submit(worker, _register, self._memory, *self._tasks[name]))
        return trial

    def register(self, task: Task, inputs: BenchmarkInputs) -> Trial:
        """Sends a task to a worker, and returns the trial of its default schedule."""
        self._tasks[task.key] = task.portable(), inputs
        return self._register(self._workers()[0], task.key) or self.register(task, inputs)

    def run(self, batch: Batch) -> Iterator[tuple[int, Trial]]:
        """Yields each candidate's position and trial. The share of a lost worker is dropped."""
        workers = self._workers()[: 1 if batch.together else None]
        shares = [replace(batch, candidates=batch.candidates[n :: len(workers)]) for n in range(len(workers))]
        futures = [self._submit(worker, _run, share) for worker, share in zip(workers, shares, strict=True)]
        for n, (worker, share, future) in enumerate(zip(workers, shares, futures, strict=True)):
            trials = self._answer(worker, future)
            if trials is None and worker in self._alive() and self._register(worker, batch.task):
                trials = self._answer(worker, self._submit(worker, _run, share))
            yield from ((n + position * len(workers), trial) for position, trial in trials or ())

    def close(self) -> None:
        """Stops the workers' processes, and closes the client if it was opened here."""
        with suppress(OSError):
            workers = [address for address in self._alive() if isinstance(self._described.get(address), tuple)]
            self._client.run(_close, self._session, workers=workers, on_error="ignore")
        if self._owns:
            self._client.close()
