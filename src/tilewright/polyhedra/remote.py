"""Runs isl's dataflow analysis and scheduler in a worker, within limits that do not depend on the machine's load.

isl's count of operations does not bound all of its work, and nothing inside a process can interrupt the rest.
"""

from dataclasses import dataclass
from typing import Any

from tilewright.polyhedra import solver
from tilewright.polyhedra.losses import note_lost_answer
from tilewright.workers import WorkerLost, WorkerPool, WorkerTimeout

_ATTEMPTS = 2

_workers = WorkerPool(solver.__name__)


@dataclass(frozen=True)
class Limits:
    """Bounds the work of one request."""

    operations: int
    """As isl counts them, which is the same in every run. 0 is no limit."""
    cpu_seconds: float
    """A backstop for the work that isl does not count."""


class NoAnswer(Exception):
    """Reports that isl has failed or has reached a limit."""


def start_solver() -> None:
    """Starts isl's worker in the background, for a request that is likely to come."""
    _workers.start(1)


def ask(request: dict[str, Any], limits: Limits) -> Any:
    """Returns isl's answer to a request. A worker that dies is replaced, unless it has reached the backstop."""
    for _ in range(_ATTEMPTS):
        try:
            with _workers.borrow() as worker:
                return worker.call(solver.solve, request, limits.operations, cpu_seconds=limits.cpu_seconds)
        except solver.SolverError as error:
            raise NoAnswer(str(error)) from None
        except WorkerTimeout:
            problem = f"isl did not finish within {limits.cpu_seconds:g} s of CPU time"
            break
        except (WorkerLost, MemoryError) as error:
            problem = f"isl failed: {str(error) or 'it ran out of memory'}"
    note_lost_answer(problem)
    raise NoAnswer(problem)
