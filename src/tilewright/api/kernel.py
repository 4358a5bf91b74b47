"""A function compiled for one kind of arguments."""

import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.analysis.summary import summarize
from tilewright.driver.export import export_kernel
from tilewright.driver.lock import compiler_lock
from tilewright.errors import Error
from tilewright.ir.program import Program
from tilewright.lower.accelerator.summary import summarize_on_units
from tilewright.lower.gpu.launches import with_kernels
from tilewright.reports.kernel import Report
from tilewright.reports.listings import script
from tilewright.runtime._native import Dispatcher
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.runtime.cuda.copies import moved_bytes
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.runtime.executable import Executable
from tilewright.runtime.interface import call_on_tensors, name_arguments, route
from tilewright.runtime.tensors import is_tensor
from tilewright.simulate.gpu import SimulatedGpu
from tilewright.simulate.pipes.machine import SimulatedAccelerator
from tilewright.targets.cpu import Cpu

if TYPE_CHECKING:
    from tilewright.driver.pipeline import Job


class Kernel(Dispatcher):
    """Made by `Function.compile` and `tw.build`. Called with the function's own arguments, which it validates."""

    source: str
    """The generated C, CUDA, Pallas or listing of instructions."""
    _recipe: tuple[Any, ...]

    def __init__(self, executable: Executable, source: str, job: "Job") -> None:
        self.source = source
        self.__signature__ = executable.interface.signature
        self._executable = executable
        self._job = job
        self._report: Report | None = None
        route(self, self.__signature__, [executable.launcher()])

    @property
    def program(self) -> Program:
        """The scheduled block program."""
        with compiler_lock():
            return self._job.plan().program

    @property
    def report(self) -> Report:
        """What was done, and why."""
        with compiler_lock():
            self._report = self._report or self._write_report()
            return self._report

    @property
    def counts(self) -> dict[str, int]:
        """What the simulator of a device has counted in the latest call."""
        library = self._executable.library
        simulator = library.device if isinstance(library, CudaLibrary) else library
        if not isinstance(simulator, SimulatedGpu | SimulatedAccelerator):
            raise Error("only a kernel for a GPU or an accelerator other than a TPU, with simulate=True, has counts")
        return dict(simulator.counts)

    def save_timeline(self, path: str | PathLike[str]) -> None:
        """Writes what each pipe of a simulated accelerator did in the latest call, as a trace for Perfetto."""
        if not isinstance(library := self._executable.library, SimulatedAccelerator) or not library.counts:
            raise Error("only a kernel that has run on an accelerator's simulator has a timeline")
        try:
            Path(path).write_text(json.dumps(library.timeline()))
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None

    def export(self, folder: str | PathLike[str], *, cpu: str | None = None, name: str | None = None) -> list[Path]:
        """Writes a header, C and any weights, for this processor or a named one. Returns the files."""
        with compiler_lock():
            executable = self._executable
            return export_kernel(executable.program, executable.interface, self._job.module_for, folder, cpu, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Where it arrives, it is compiled again or found in the cache."""
        if not hasattr(self, "_recipe"):
            raise Error("a model's kernel cannot be pickled by itself")
        return self._recipe

    def __repr__(self) -> str:
        return f"<kernel {self._executable.program.name}({', '.join(self.__signature__.parameters)})>"

    def _write_report(self) -> Report:
        job, library, interface = self._job, self._executable.library, self._executable.interface
        plan, original = job.plan(), job.original()
        if isinstance(library, CudaLibrary):
            moves = library.transfers
            summary = summarize(with_kernels(plan.program), moves)
            copies = {move.name: {move.link: moved_bytes(move, plan.program.hints)} for move in moves}
        elif isinstance(library, AcceleratorKernel):
            summary, copies = summarize_on_units(plan.program, library.target), {}
        else:
            summary, copies = summarize(plan.program), {}
        keywords = [p.name for p in interface.signature.parameters.values() if p.kind == p.KEYWORD_ONLY]
        hidden = interface.places.keys() - job.frozen
        return Report(
            original,
            plan,
            job.processor.caches if isinstance(job.processor, Cpu) else (),
            schedule=script(original, plan.trace, keywords, hidden, job.machine.as_arguments()) * bool(plan.trace),
            intrinsics=summary.intrinsics,
            schedule_tree=summary.schedule_tree,
            copies={**copies, **summary.copies},
            workspace_bytes=self._executable.workspace_bytes,
            threads=job.processor.threads,
            trials=job.trials,
            code=self.source,
        )

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(map(is_tensor, (*args, *kwargs.values()))):
            return call_on_tensors(self, args, kwargs, lambda: self._executable.written)
        on_gpu = isinstance(self._executable.library, CudaLibrary)
        arguments = name_arguments(self._executable.program.name, self.__signature__, args, kwargs, on_gpu)
        return self._executable.run(self._executable.bind(arguments))
