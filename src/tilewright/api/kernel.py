"""Defines `tw.Kernel`, a function that is compiled for one kind of arguments."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from tilewright.driver.export import export_kernel
from tilewright.driver.lock import compiler_lock
from tilewright.driver.pipeline import LoadedKernel
from tilewright.errors import Error
from tilewright.ir.program import Program
from tilewright.reports.kernel import Report, kernel_report
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.runtime.executable import CallableKernel
from tilewright.simulate.driver import SimulatedDevice
from tilewright.simulate.pipes.machine import SimulatedAccelerator


class Kernel(CallableKernel):
    """Runs compiled code on the function's own arguments, which it checks. `Function.compile` and `tw.build` make one.

    `recipe` is a function with its arguments that makes the same kernel in another process.
    """

    _executable: LoadedKernel

    def __init__(self, loaded: LoadedKernel, recipe: tuple[Any, ...] | None = None) -> None:
        super().__init__(loaded)
        self._recipe = recipe
        self._report: Report | None = None

    @property
    def source(self) -> str:
        """Returns the generated C, CUDA, Pallas or listing of instructions."""
        return self._executable.source

    @property
    def program(self) -> Program:
        """Returns the scheduled block program."""
        with compiler_lock():
            return self._executable.plan.program

    @property
    def report(self) -> Report:
        """Returns what the compiler did, and why."""
        self._report = self._report or kernel_report(self._executable)
        return self._report

    @property
    def counts(self) -> dict[str, float]:
        """Returns what the simulator of a device has counted in the latest call."""
        library = self._executable.library
        simulator = library.device if isinstance(library, CudaLibrary) else library
        if not isinstance(simulator, SimulatedDevice | SimulatedAccelerator):
            raise Error("only a kernel for a GPU or an accelerator other than a TPU, with simulate=True, has counts")
        return dict(simulator.counts)

    def save_timeline(self, path: str | PathLike[str]) -> None:
        """Writes what each pipe of a simulated accelerator did in the latest call, as a trace for Perfetto."""
        library = self._executable.library
        if not isinstance(library, SimulatedAccelerator) or not library.counts:
            raise Error("only a kernel that has run on an accelerator's simulator has a timeline")
        try:
            Path(path).write_text(json.dumps(library.timeline()))
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None

    def export(self, folder: str | PathLike[str], *, cpu: str | None = None, name: str | None = None) -> list[Path]:
        """Writes a header, C and any weights, for this processor or a named one. Returns the files."""
        with compiler_lock():
            return export_kernel(self._executable, folder, cpu, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the recipe, so that the kernel is compiled again or found in the cache where it arrives."""
        if self._recipe is None:
            raise Error("a model's kernel cannot be pickled by itself")
        return self._recipe

    def __repr__(self) -> str:
        return f"<kernel {self._executable.program.name}({', '.join(self.__signature__.parameters)})>"
