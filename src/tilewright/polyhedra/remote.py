"""Asking the worker process, within a time limit."""

import atexit
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Any

_START_SECONDS = 60


class NoAnswer(Exception):
    """isl failed, or took too long."""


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

    def exchange(self, request: dict[str, Any] | None, seconds: float) -> dict[str, Any]:
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        if request:
            print(json.dumps(request), file=stdin, flush=True)
        if not select.select([stdout], [], [], seconds)[0]:
            raise NoAnswer(f"isl did not finish within {seconds:g} s")
        answer: dict[str, Any] = json.loads(stdout.readline())
        return answer

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.owner == os.getpid():
            with self.process:
                self.process.kill()


_idle: list[_Worker] = []


def ask(request: dict[str, Any], seconds: float) -> Any:
    """A worker is kept for the next request only if it answers this one."""
    worker = _idle.pop() if _idle else None
    try:
        if worker is None or worker.owner != os.getpid() or worker.process.poll() is not None:
            worker = _Worker()
            worker.exchange(None, _START_SECONDS)
        answer = worker.exchange(request | {"seconds": seconds}, seconds)
    except BaseException as error:
        if worker:
            worker.stop()
        if isinstance(error, OSError | ValueError):
            raise NoAnswer(f"isl's process failed: {error}") from None
        raise
    _idle.append(worker)
    if "error" in answer:
        raise NoAnswer(f"isl failed: {answer['error']}")
    return answer["result"]
