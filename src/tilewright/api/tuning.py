"""Defines `tw.tune`, which searches for a faster schedule that later calls then use."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from typing import Any, TypedDict, Unpack

from tilewright.api.function import Function, jit
from tilewright.api.models import Model
from tilewright.driver.lock import compiler_lock
from tilewright.errors import Error, require
from tilewright.ir.arguments import allocate
from tilewright.ir.tensor import Tensor
from tilewright.runtime.cuda.device_arrays import DeviceArray
from tilewright.tuner.measure import inputs_for
from tilewright.tuner.progress import new_figure, save_plot
from tilewright.tuner.session import Workload, tune_workloads
from tilewright.tuner.sketches import Rule, Sketch, list_sketches
from tilewright.tuner.task_scheduler import Budget

DEFAULT_SECONDS = 60


class TuneOptions(TypedDict, total=False):
    """Gives the types of the keywords of `tw.tune`."""

    seconds: float | None
    trials: int | None
    seed: int | None
    rules: Sequence[Rule]
    cluster: Any
    memory: int | None
    progress: bool | None
    plot: str | PathLike[str] | None
    guided: bool


def tune(function: Callable[..., Any] | Model, /, *args: Any, **options: Unpack[TuneOptions]) -> Any:
    """Searches for the fastest schedule on arguments like these, which it never writes to, and returns its kernel.

    It stops after `seconds` or `trials`, by default after a minute. Every trial is recorded at once: a later run goes
    on from there, and later calls of the function in any process use the best one. `tune_all` has the other options.
    A model and its feeds may stand for a function and its arguments; then the result is the compiled model.
    """
    return tune_all([(function, args)], **options)[0]


def tune_all(
    calls: Sequence[tuple[Any, ...]],
    /,
    *,
    seconds: float | None = None,
    trials: int | None = None,
    seed: int | None = None,
    rules: Sequence[Rule] = (),
    cluster: Any = None,
    memory: int | None = None,
    progress: bool | None = None,
    plot: str | PathLike[str] | None = None,
    guided: bool = True,
) -> list[Any]:
    """Shares one budget among calls, each `(function, args)` or `(function, args, count)`, by their share of the time.

    `rules` add sketches. `cluster` is a Dask client or a scheduler's address. `memory` limits each worker's bytes.
    `plot` names a picture of the speed over the trials. Without `guided`, candidates are drawn at random.
    """
    start = time.monotonic()
    for name, value, kinds in ("seconds", seconds, int | float), ("trials", trials, int), ("memory", memory, int):
        _check_positive(name, value, kinds)
    if not isinstance(seed, int | None):
        raise Error(f"seed must be an integer, but it is {seed!r}")
    budget = Budget(start + (seconds or (math.inf if trials else DEFAULT_SECONDS)), trials or math.inf)
    figure = new_figure(plot) if plot else None
    parts = list(map(_parts, calls))
    workloads = (workload for part in parts for workload in _workloads(*part))
    try:
        tuners = tune_workloads(
            workloads, budget, seed=seed, rules=rules, cluster=cluster, memory=memory, progress=progress, guided=guided
        )
    finally:
        for function, *_ in parts:
            function._forget()
    if plot and tuners:
        save_plot(figure, tuners, plot)
    return [function.compile(*args) for function, args, _ in parts]


def sketches(function: Callable[..., Any], /, *args: Any, rules: Sequence[Rule] = ()) -> list[Sketch]:
    """Lists the structures of schedule that `tune` starts from, the default's first, with their open decisions."""
    task, _ = _parts((function, args))[0]._task(args)
    with compiler_lock():
        return list_sketches(task, rules)


def _check_positive(name: str, value: Any, kinds: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kinds) or not 0 < value < math.inf):
        raise Error(f"{name} must be a positive {'integer' if kinds is int else 'number'}, but it is {value!r}")


def _parts(call: tuple[Any, ...]) -> tuple[Any, Sequence[Any], float]:
    if not isinstance(call, tuple) or len(call) not in (2, 3) or not isinstance(call[1], list | tuple):
        raise Error("each call must be a tuple of a function, a tuple of its arguments and, if wanted, a count")
    function, args = call[:2]
    count = call[2] if len(call) > 2 else 1
    _check_positive("the count of a call", count, int | float)
    return function if isinstance(function, Function | Model) else jit(function), args, count


def _workloads(function: Function | Model, args: Sequence[Any], count: float) -> Iterator[Workload]:
    if isinstance(function, Model):
        for task, calls in function.compile(*args)._network.tuning_tasks():
            arrays = {buffer.name: allocate(buffer, {}) for buffer in task.program.arguments}
            yield Workload(task, inputs_for(task.program, arrays, {}, list(arrays)), count * calls)
        return
    task, call = function._task(args)
    require(not task.program.measured, f"cannot tune {task.program.name}, which has sizes that depend on data")
    named = function._name_arguments(tuple(args), {})
    blank = [name for name, value in named.items() if isinstance(value, Tensor | DeviceArray)]
    yield Workload(task, inputs_for(task.program, call.arrays, call.sizes, blank), count)
