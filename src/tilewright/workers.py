"""Calls functions in worker processes, which can be killed.

isl's scheduler, the kernels of a model and the tuner's candidates all run this way. A worker is a plain subprocess, so
a user's script needs no `__main__` guard. It reads a pickled call from its input and writes the pickled outcome. It has
a process group and a temporary folder of its own, so stopping it also stops its C compiler and removes its files.
"""

import gc
import math
import os
import pickle
import resource
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import IO, Any, NoReturn, TypeVar, cast

T = TypeVar("T")

_BOOTSTRAP = """
import sys
from tilewright.workers import serve
serve(int(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4]))
"""

_POOL_IDLE_SECONDS = 20
_PARENT_CHECK_SECONDS = 0.5
_ALLOCATIONS_PER_COLLECTION = 1_000_000


class WorkerLost(Exception):
    """Reports that a worker has ended without an answer, or that it could not be started."""


class WorkerTimeout(WorkerLost):
    """Reports that a worker has been stopped because a call reached its time limit."""


class Worker:
    """Starts a process that imports `module` and then answers calls. It ends after `idle_seconds` without one."""

    def __init__(self, module: str, idle_seconds: float = math.inf) -> None:
        folder = ""
        with suppress(OSError):  # only a C compiler needs the folder, and that reports the problem itself
            folder = tempfile.mkdtemp(prefix="tilewright-")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(os.getpid()), folder, module, str(idle_seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,
            )
        except (OSError, ValueError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise WorkerLost(f"its process cannot be started: {error}") from None
        self._requests = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)
        self._owner = os.getpid()
        self._has_started = False
        self._finalizer = weakref.finalize(self, _clean_up, self._owner, self._process, folder)

    @property
    def is_alive(self) -> bool:
        """Says whether the worker can take a call. A forked child never uses the workers of its parent."""
        return self._owner == os.getpid() and self._process.poll() is None

    def wait_until_started(self, seconds: float) -> bool:
        """Waits at most this long for the worker to finish its imports, and says whether it has."""
        with self._stopping_on_failure():
            if not self._has_started and _is_readable(self._answers, seconds):
                self._has_started = pickle.load(self._answers)
        return self._has_started

    def call(self, function: Callable[..., T], *args: Any, seconds: float = math.inf, cpu_seconds: float = 0) -> T:
        """Returns or raises what a function does in the worker, which takes on this process's environment and folder.

        `seconds` limits the elapsed time. `cpu_seconds` limits the worker's own CPU time, which does not depend on how
        busy the machine is. Any interruption, such as Ctrl-C, stops the worker.
        """
        request = pickle.dumps((function, args, cpu_seconds, dict(os.environ), _working_folder()))
        with self._stopping_on_failure():
            if not self.wait_until_started(seconds):
                raise WorkerTimeout(f"its process has not started within {seconds:.1f} s")
            self._requests.write(request)
            self._requests.flush()
            if not _is_readable(self._answers, seconds):
                raise WorkerTimeout(f"no answer within {seconds:.1f} s")
            result, error = pickle.load(self._answers)
        if error:
            raise error
        return cast(T, result)

    def kill(self) -> None:
        """Ends the process from any thread. A call that is waiting for it raises `WorkerLost`."""
        if self._owner == os.getpid():
            _kill(self._process)

    def stop(self) -> None:
        """Ends the process and removes its files. That also happens when the worker is dropped or Python exits."""
        self._finalizer()

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.stop()
            if (status := self._process.wait()) == -signal.SIGPROF:
                raise WorkerTimeout("its process has reached the limit of CPU time") from None
            raise WorkerLost(f"its process ended with status {status}") from None
        except BaseException:
            self.stop()
            raise


class WorkerPool:
    """Keeps idle workers for a while, so that later calls need not wait for one to start."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._idle: list[Worker] = []

    def start(self, count: int) -> None:
        """Starts workers ahead of their use, until this many are idle. It does not wait for them."""
        with suppress(WorkerLost):
            self._idle += [self._take() for _ in range(count)]

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        """Lends an idle worker, or else a new one."""
        worker = self._take()
        try:
            yield worker
        finally:
            self._idle.append(worker)

    def _take(self) -> Worker:
        with suppress(IndexError):
            while not (worker := self._idle.pop()).is_alive:
                worker.stop()
            return worker
        return Worker(self._module, _POOL_IDLE_SECONDS)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.sep


def _is_readable(pipe: IO[bytes], seconds: float) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(None if seconds > 1e6 else max(seconds, 0) * 1000))


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _clean_up(owner: int, process: subprocess.Popen[bytes], folder: str) -> None:
    if owner != os.getpid():
        return
    with suppress(OSError), process:
        _kill(process)
    shutil.rmtree(folder, ignore_errors=True)


def serve(parent: int, folder: str, module: str, idle_seconds: float) -> NoReturn:
    """Answers the calls of a parent, as the main function of a worker."""
    threading.Thread(target=_end_with_parent, args=(parent, folder), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    tempfile.tempdir = folder or None
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    import_module(module)
    gc.freeze()
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
        answers.write(pickle.dumps(True))
        answers.flush()
        while _is_readable(sys.stdin.buffer, idle_seconds):
            answers.write(_answer(folder, *pickle.load(sys.stdin.buffer)))
            answers.flush()
    _end(folder)


def _answer(
    folder: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    cpu_seconds: float,
    environment: dict[str, str],
    working_folder: str,
) -> bytes:
    try:
        os.environ.clear()
        os.environ.update(environment | {"TMPDIR": folder})
        with suppress(OSError):
            os.chdir(working_folder)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        return pickle.dumps((function(*args), None))
    except Exception as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc(-3)}")
        return _pickled_error(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _pickled_error(error: Exception) -> bytes:
    """Pickles an exception, or its text if the parent could not rebuild it."""
    try:
        pickle.loads(answer := pickle.dumps((None, error)))
    except Exception:
        return pickle.dumps((None, RuntimeError("".join(traceback.format_exception_only(error)))))
    return answer


def _end_with_parent(parent: int, folder: str) -> NoReturn:
    """Watches the parent, since a child that it has forked may keep the pipes open after it is gone."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    _end(folder)


def _end(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)
