"""A worker process, seen from its parent."""

import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any


class Lost(Exception):
    """The worker has `crashed` or `hung`."""


class Process:
    def __init__(self, memory: int) -> None:
        self.folder = tempfile.mkdtemp(prefix="tilewright-")
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": self.folder, "OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from tilewright.tuner.worker import main; main({os.getpid()}, {memory})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
            start_new_session=True,
        )
        self.tasks: set[str] = set()
        self.benches: set[str] = set()

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        try:
            pickle.dump((method, arguments), stdin)
            stdin.flush()
            (poll := select.poll()).register(stdout, select.POLLIN)
            if not poll.poll(min(max(seconds, 0), 1e6) * 1000):
                raise Lost("hung", f"no answer within {seconds:.1f} s")
            answer = pickle.load(stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise Lost("crashed", f"its process ended with status {self.stop()}") from None
        except Lost:
            self.stop()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> int:
        """Also ends the compiler that it may be running."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(OSError), self.process:
            pass
        shutil.rmtree(self.folder, ignore_errors=True)
        return self.process.wait()
