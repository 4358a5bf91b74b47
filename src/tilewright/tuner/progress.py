"""Shows how tuning goes, with a bar while it runs, and a plot afterwards."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.tuner.task_scheduler import Budget, TaskTuner


def summary(tuner: TaskTuner) -> str:
    """Returns one line on the best schedule of a task so far."""
    best = f"{tuner.default_seconds / tuner.speedup * 1e3:.4g} ms, {tuner.speedup:.2f} times the default's speed"
    return f"{tuner.task.program.name}: {len(tuner.history)} trials; best {best}"


@contextmanager
def progress_bar(tuners: Sequence[TaskTuner], budget: Budget, shown: bool | None) -> Iterator[Callable[[], None]]:
    """Shows a bar, by default only in a terminal or a notebook, and yields the function that updates it."""
    from rich import console, progress  # noqa: PLC0415 (kernels should not wait for it to load)

    screen = console.Console(stderr=True)
    start = time.monotonic()
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    hidden = not (screen.is_terminal or screen.is_jupyter if shown is None else shown)
    # It is drawn only between trials, so that it cannot disturb their timing.
    with progress.Progress(*columns, console=screen, auto_refresh=False, disable=hidden) as bar:
        line = bar.add_task("building the default schedule", total=1)

        def update() -> None:
            trials = sum(len(tuner.history) for tuner in tuners)
            done = max(trials / budget.trials, (time.monotonic() - start) / max(budget.end - start, 1e-9))
            bar.update(line, completed=done, description="\n".join(map(summary, tuners)), refresh=True)

        yield update
        bar.update(line, completed=1)


def new_figure(file: str | PathLike[str]) -> Any:
    """Returns an empty figure for a file. Call it before tuning starts, so that what is wrong shows at once."""
    try:
        from matplotlib.figure import Figure  # noqa: PLC0415 (an extra)
    except ImportError:
        raise Error("a plot needs matplotlib. Install tilewright[plot].") from None
    figure = Figure(layout="constrained")
    path = Path(file)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes() or not path.parent.is_dir():
        raise Error(f"cannot save a plot as {path}. Name a file such as speed.png, in a folder that exists.")
    return figure


def save_plot(figure: Any, tuners: Sequence[TaskTuner], file: str | PathLike[str]) -> None:
    """Draws the speedup over the trials of each task, and saves the picture."""
    figure.set_size_inches(8, 3.5 * len(tuners))
    for axes, tuner in zip(figure.subplots(len(tuners), squeeze=False).flat, tuners, strict=True):
        speedups = [record.speedup or 0 for record in tuner.records]
        numbers = range(1, len(speedups) + 1)
        axes.plot(numbers, speedups, ".", color="tab:blue", label="trial (0 if it failed)")
        axes.step(numbers, list(accumulate(speedups, max)), where="post", color="tab:blue", label="best so far")
        axes.axhline(tuner.speedup, color="tab:orange", label="confirmed")
        axes.axhline(1, color="gray", linestyle=":")
        axes.set_title(summary(tuner), parse_math=False)
        axes.set(xlabel="trials, earlier runs included", ylabel="speedup over the default")
        axes.legend(loc="lower right")
    try:
        figure.savefig(file)
    except OSError as error:
        raise Error(f"the tuning records are stored, but the plot cannot be saved as {file}: {error}") from None
