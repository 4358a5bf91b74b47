"""Checks and times candidates beside the default schedule, on private copies of the arguments."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.driver.backends import Binary, backend_for, load
from tilewright.errors import Error
from tilewright.ir.arguments import Array, address, allocate
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import can_fail
from tilewright.ir.index import Index, has_data
from tilewright.ir.node import walk
from tilewright.ir.program import Program
from tilewright.ir.stmt import If, While, written_by
from tilewright.records.tasks import Task
from tilewright.runtime.cuda.driver import CudaError
from tilewright.runtime.executable import Loaded
from tilewright.simulate.pipes.machine import SimulatedAccelerator

CUTOFF = 1.3
"""A candidate that takes this many times as long as the best one is not timed further."""

_BURST_SECONDS = 0.003
_EPSILONS = {2: 2.0**-7, 4: 2.0**-23, 8: 2.0**-52}
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-10}


@dataclass(frozen=True)
class SavedArray:
    """Holds an array's values, and the strides and alignment that a kernel's speed depends on."""

    values: Array
    strides: tuple[int, ...]
    offset: int
    """The offset of its first element from the start of a cache line."""

    def allocate(self) -> Array:
        """Returns a new array with these values, strides and alignment."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.values.shape, self.strides, strict=True)]
        before = -sum(min(reach, 0) for reach in reaches)
        memory = np.empty(sum(map(abs, reaches)) + self.values.itemsize + 64, np.uint8)
        first = before + (self.offset - address(memory) - before) % 64
        array: Array = np.ndarray(self.values.shape, self.values.dtype, memory, first, self.strides)
        array[...] = self.values
        return array


@dataclass(frozen=True)
class BenchmarkInputs:
    """Holds the arguments that candidates are checked and timed on."""

    arrays: Mapping[str, SavedArray]
    sizes: Mapping[str, int]


def inputs_for(
    program: Program, arrays: Mapping[str, Array], sizes: Mapping[str, int], blank: Sequence[str]
) -> BenchmarkInputs:
    """Copies the arrays of a call. Those named in `blank` have only a shape.

    Where neither control flow nor indices depend on the values, they are changed so that a fault shows. A constant
    array hides a wrong index, and an output that is already right hides a missing store.
    """
    generator = np.random.default_rng(0)
    given = {}
    depends_on_data = can_fail(program) or any(
        isinstance(n, If | While) or (isinstance(n, Index) and has_data(n)) for n in walk(program)
    )
    for name, array in arrays.items():
        values = np.zeros(array.shape, array.dtype) if name in blank else array.copy()
        is_constant = values.size > 1 and bool((values == values.flat[0]).all())
        if (name in blank and (is_float(array.dtype) or not depends_on_data)) or (is_constant and not depends_on_data):
            values = generator.uniform(0.5, 1.5 if is_float(array.dtype) else 9, array.shape).astype(array.dtype)
        elif name in written_by(program) and not depends_on_data:
            with np.errstate(all="ignore"):
                values = np.asarray(values * 1.01 if is_float(array.dtype) else values ^ True, array.dtype)
        given[name] = SavedArray(values, array.strides, address(array) % 64)
    return BenchmarkInputs(given, sizes)


@dataclass(frozen=True)
class Timing:
    """Holds the outcome of a trial, with its time and its speedup over the default if it has run."""

    outcome: str
    seconds: float | None = None
    speedup: float | None = None
    problem: str = ""


class Benchmark:
    """Compares candidates with the default schedule: their results, within what rounding explains, and their times."""

    def __init__(self, task: Task, inputs: BenchmarkInputs, default: Binary) -> None:
        program = task.program
        self._task = task
        self._inputs = inputs
        self._arrays = {name: argument.allocate() for name, argument in inputs.arrays.items()}
        self._arrays |= {b.name: allocate(b, inputs.sizes) for b in program.arguments[len(program.inputs) :]}
        self._call = (
            tuple(self._arrays[b.name] for b in program.arguments),
            tuple(inputs.sizes[n] for n in program.hints),
        )
        self._outputs = sorted(written_by(program).intersection(self._arrays))
        self._default = self._load(default)
        self.seconds, self._expected = self._run(self._default)
        start = time.perf_counter()
        self._default.run(*self._call)
        self.wall_seconds = time.perf_counter() - start
        self._repeats = all(np.array_equal(self._arrays[n], self._expected[n], equal_nan=True) for n in self._outputs)
        """Whether a call leaves the outputs as they are, so that they need no restoring between calls."""
        self._limits = self._sensitivity(default)

    def _load(self, binary: Binary) -> Loaded:
        program = self._task.program
        library = load(binary, program.name, self._task.target)
        frozen = (self._arrays[b.name] if b.name in self._task.frozen else None for b in program.arguments)
        library.pack(tuple(frozen), tuple(program.hints.values()))
        return library

    def _restore(self) -> None:
        for name in self._outputs:
            self._arrays[name][...] = self._inputs.arrays[name].values if name in self._inputs.arrays else 7

    def _run(self, library: Loaded) -> tuple[float, dict[str, Array]]:
        self._restore()
        return self._once(library), {name: self._arrays[name].copy() for name in self._outputs}

    def _once(self, library: Loaded) -> float:
        return backend_for(self._task.target).time(library, *self._call)

    def _sensitivity(self, default: Binary) -> dict[str, float]:
        """Returns the largest error to accept in each output, from what moving the inputs by their last bit does."""
        generator = np.random.default_rng(0)
        limits = {}
        self._restore()
        with np.errstate(all="ignore"):
            for array in (
                self._arrays[name] for name, given in self._inputs.arrays.items() if is_float(given.values.dtype)
            ):
                signs = generator.integers(0, 2, array.shape, np.int8) * 2 - 1
                array[...] = array + array * (signs * np.float32(_EPSILONS[array.itemsize]))
            try:
                self._load(default).run(*self._call)
            except Error:  # a moved number may fail a check that the real one passes
                self._restore()
            for name, expected in self._expected.items():
                if is_float(expected.dtype):
                    size = _largest(expected)
                    moved = _largest(self._arrays[name] - expected)
                    limits[name] = _TOLERANCES[expected.itemsize] * size + 32 * moved
        for name, argument in self._inputs.arrays.items():
            self._arrays[name][...] = argument.values
        return limits

    def _fault(self) -> str:
        """Describes the first output element that is wrong, if one is."""
        for name, expected in self._expected.items():
            got = self._arrays[name]
            with np.errstate(all="ignore"):
                wrong = ~(abs(got - expected) <= self._limits[name]) if name in self._limits else got != expected
                if wrong.any() and name in self._limits:
                    wrong &= (got != expected) & ~(np.isnan(got) & np.isnan(expected))
            if wrong.any():
                place = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                return f"{name}{list(place)} is {got[place]}, where the default schedule gives {expected[place]}"
        return ""

    def _burst(self, library: Loaded) -> float:
        """Times a few calls in a row. The first half do not count, since they bring the data into the caches."""
        times: list[float] = []
        while (sum(times) < _BURST_SECONDS and len(times) < 200) or (len(times) < 2 and times[0] < 4 * _BURST_SECONDS):
            if not self._repeats:
                self._restore()
            times.append(self._once(library))
        return statistics.median(times[len(times) // 2 :])

    def measure(self, binaries: Sequence[Binary], seconds: float, best: float | None) -> list[Timing]:
        """Times candidates and the default in turns, for about this long. One that is far from `best` is cut short."""
        libraries = list(map(self._load, binaries))
        first = []
        for library in libraries:
            self._restore()
            try:
                first.append(self._once(library))
                problem = self._fault()
            except CudaError:
                raise
            except Error as error:
                problem = f"it raises: {error}"
            if problem:
                return [Timing("wrong", problem=problem) if each is library else Timing("cut") for each in libraries]
        if isinstance(self._default, SimulatedAccelerator):  # its cycles are the same each time
            return [Timing("measured", each, self.seconds / each) for each in first]
        if best and first[0] > 3 * self.seconds + 0.01:
            return [Timing("cut", first[0], self.seconds / first[0])]
        end = time.perf_counter() + seconds
        turns: list[list[float]] = []
        while len(turns) < (2 if best else 3) or time.perf_counter() < end:
            turns.append([self._burst(library) for library in (self._default, *libraries)])
            self.seconds = min(self.seconds, turns[-1][0])
            if best and max(turn[0] / turn[1] for turn in turns) * CUTOFF < best:
                return [Timing("cut", turns[-1][1], turns[-1][0] / turns[-1][1])]
        return [
            Timing("measured", statistics.median(t[n] for t in turns), statistics.median(t[0] / t[n] for t in turns))
            for n in range(1, len(libraries) + 1)
        ]


def _largest(values: Array) -> float:
    return float(abs(values[np.isfinite(values)]).max(initial=0))
