"""Asking the worker process, within limits that do not depend on how busy the machine is."""

import atexit
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_ATTEMPTS = 2


@dataclass(frozen=True)
class Limits:
    operations: int
    """As isl counts them, which is the same in every run. 0 is no limit."""
    cpu_seconds: float
    """A backstop for the work that isl does not count."""


class NoAnswer(Exception):
    """isl failed, or reached a limit."""


class _Worker:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            text=True,
        )
        atexit.register(self.stop)

    def exchange(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """None if the process ends without an answer."""
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=stdin, flush=True)
        if not (line := stdout.readline()).endswith("\n"):
            return None
        answer: dict[str, Any] = json.loads(line)
        return answer

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.owner == os.getpid():
            with suppress(BrokenPipeError), self.process:
                self.process.kill()


_idle: list[_Worker] = []
_lost: list[str] = []


def lost_answers() -> int:
    """How many requests have failed for reasons that may not recur. What was decided after one must not be cached."""
    return len(_lost)


def ask(request: dict[str, Any], limits: Limits) -> Any:
    """A worker that dies is replaced, unless it has reached the backstop."""
    for _ in range(_ATTEMPTS):
        try:
            answer, status = _ask_once(request | asdict(limits))
        except (OSError, ValueError) as error:
            problem = f"isl's process failed: {error}"
            continue
        if answer and "error" in answer:
            raise NoAnswer(answer["error"])
        if answer:
            return answer["result"]
        if status == -signal.SIGPROF:
            problem = f"isl did not finish within {limits.cpu_seconds:g} s of CPU time"
            break
        problem = f"isl's process ended with status {status}"
    _lost.append(problem)
    raise NoAnswer(problem)


def _ask_once(request: dict[str, Any]) -> tuple[dict[str, Any] | None, int | None]:
    """The answer and the worker's exit status. It is kept for the next request only if it answers this one."""
    worker = _idle.pop() if _idle else None
    if worker is None or worker.owner != os.getpid() or worker.process.poll() is not None:
        worker = _Worker()
    answer = None
    try:
        answer = worker.exchange(request)
    finally:
        if answer:
            _idle.append(worker)
        else:
            worker.stop()
    return answer, worker.process.returncode
