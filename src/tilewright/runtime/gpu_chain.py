"""Translates a chain into one host program, whose launches the extension turns into a CUDA graph.

The chain's head, which depends only on the sizes that a run is given, runs in Python, once for each set of them. A
later result is computed in the call's own memory, and copied to a new array at the end.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.ir.arguments import Array, address
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.index import ZERO, Atom, Index, ceil_div, evaluate, greatest, index
from tilewright.ir.substitute import substitute
from tilewright.runtime._native import HostProgram
from tilewright.runtime.chains import Constants
from tilewright.runtime.cuda.commands import Command, Commands, Fetch, Place, Use
from tilewright.runtime.cuda.copies import ALIGNMENT, Staging, StridedCopy
from tilewright.runtime.cuda.device_arrays import as_device_array, empty_on_same_device
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.runtime.formulas import constant, formula, variable
from tilewright.runtime.instructions import (
    Allocate,
    Assign,
    ChainProgram,
    Copy,
    Instructions,
    Invoke,
    Read,
    Require,
    Reserve,
    When,
    walk,
)
from tilewright.targets.base import LINE_BYTES

_current: ContextVar[tuple[Any, dict[str, Any]]] = ContextVar("gpu_run")
"""The array that the results of this thread's run are like, and those results by their names."""


class GpuChain:
    """Runs the kernels of a model on a GPU, where the arena is. Its inputs and results may be there or on the host."""

    def __init__(self, program: ChainProgram, kernels: Sequence[CudaLibrary], constants: Constants) -> None:
        head = program.body[: program.head_length]
        self._results = program.results
        self._start = lru_cache(64)(partial(_run_head, program.sizes, head))
        self._program = _HostEncoder(program, kernels, head).finish() if kernels else None

    def run(self, inputs: Sequence[Any], sizes: tuple[int, ...], seconds: Array | None, like: Any, /) -> list[Any]:
        """Runs the kernels, as `KernelChain.run` describes."""
        values, kinds = self._start(sizes)
        results = {name: empty_on_same_device(like, shape, dtype) for name, shape, dtype in kinds}
        if self._program:
            token = _current.set((like, results))
            try:
                self._program.run((*inputs, *results.values()), values, seconds)
            finally:
                _current.reset(token)
        return [results[name] for name in self._results]


def _run_head(
    names: Sequence[str], head: Instructions, sizes: tuple[int, ...]
) -> tuple[tuple[int, ...], list[tuple[str, list[int], DType]]]:
    """Returns the sizes followed by the variables that the head assigns, and the results that it allocates."""
    values = dict(zip(names, sizes, strict=True))
    kinds = []
    for instruction in head:
        match instruction:
            case Assign(name, value):
                values[name] = evaluate(value, values)
            case Allocate(name, shape, dtype):
                kinds.append((name, [evaluate(extent, values) for extent in shape], dtype))
            case Require(slack) if evaluate(slack, values) < 0:
                raise instruction.exception(values.__getitem__)
    return tuple(values.values()), kinds


class _HostEncoder:
    """Encodes what follows a chain's head. The host program takes the head's results and variables as arguments."""

    def __init__(self, program: ChainProgram, kernels: Sequence[CudaLibrary], head: Instructions) -> None:
        self._program = program
        self._kernels = kernels
        self._arrays = {each.name: each.bytes for each in program.inputs}
        self._arrays |= {own.name: own.bytes for own in head if isinstance(own, Allocate)}
        self._given = [*program.sizes, *(each.name for each in head if isinstance(each, Assign))]
        self._numbers: dict[Atom, int] = {name: n for n, name in enumerate((*self._arrays, *self._given))}
        self._alignments: dict[str, int] = {}
        self._commands = commands = Commands(len(self._arrays), len(self._given))
        for block in (each for each in head if isinstance(each, Reserve)):
            self._numbers[block.name] = commands.allocate(formula(block.bytes, self._numbers)).base
        needs = (self._offsets(call)[-1] for call in walk(program.body) if isinstance(call, Invoke))
        self._foreseen = {need for need in needs if need.variables.issubset(program.sizes)}
        """The sizes of the workspaces that are known at the start."""
        workspace = commands.allocate(formula(greatest(ZERO, *self._foreseen), self._numbers))
        self._numbers["foreseen workspace"] = workspace.base
        rest = program.body[len(head) :]
        self._encode(rest)
        for result in (each for each in rest if isinstance(each, Allocate)):
            with commands.unless_negative(target := commands.ask(partial(_deliver, result, self._numbers))):
                commands.add(Command.SET, self._variable("new array"), target)
                self._encode([Copy(index("new array"), index(result.name), result.bytes)])

    def finish(self) -> HostProgram:
        """Returns the host program."""
        written = {each.name for each in self._program.inputs if each.is_written}
        uses = [
            (Use.WRITTEN if name in written else Use.READ, self._alignments[name])
            if name in self._alignments
            else (Use.UNUSED, 1)
            for name in self._arrays
        ]
        stage = partial(_stage, self._program, list(self._arrays.values()), self._given)
        return self._commands.finish(uses, lru_cache(1024)(stage))

    def _encode(self, body: Instructions) -> None:
        commands, numbers = self._commands, self._numbers
        for instruction in body:
            match instruction:
                case Assign(name, value):
                    self._note_use(value, LINE_BYTES)  # any kernel may get it by this name
                    commands.add(Command.SET, self._variable(name), formula(value, numbers))
                case Read(name, source, dtype):
                    answer = commands.ask(partial(_read, self._place(source, dtype.itemsize), dtype))
                    commands.add(Command.SET, self._variable(name), answer)
                case Require(slack):
                    with commands.unless_negative(formula(-slack - 1, numbers)):
                        commands.ask(partial(_refuse, instruction, numbers))
                case Invoke():
                    self._invoke(instruction)
                case When(slack, inner, repeats):
                    start = len(commands.words)
                    with commands.unless_negative(formula(slack, numbers)):
                        self._encode(inner)
                        if repeats:
                            commands.add(Command.JUMP, start, constant(-1))
                case Reserve(name, size, alternates):
                    if alternates:
                        self._alternate(name)
                        self._alternate(f"{name} room")
                    self._reserve(name, size)
                case Allocate(name):
                    self._reserve(name, instruction.bytes)
                case Copy(target, source, size):
                    self._note_use(target + source, 1)
                    commands.add(Command.COPY, self._held(target), [*formula(source, numbers), *formula(size, numbers)])

    def _alternate(self, name: str) -> None:
        """Swaps a variable with its twin."""
        own, twin, spare = map(self._variable, (name, f"{name} twin", "swapped value"))
        for target, source in (spare, own), (own, twin), (twin, spare):
            self._commands.add(Command.SET, target, variable(source))

    def _reserve(self, name: str, size: Index) -> None:
        """Allocates a block anew unless it is large enough. It at least doubles, since the old one is kept too."""
        commands = self._commands
        room = f"{name} room"
        bytes_there = self._variable(room)
        with commands.unless_negative(formula(size - index(room) - 1, self._numbers)):
            commands.add(Command.SET, bytes_there, formula(greatest(size, 2 * index(room)), self._numbers))
            commands.add(Command.ALLOCATE, self._variable(name), variable(bytes_there))

    def _invoke(self, call: Invoke) -> None:
        kernel = self._kernels[call.kernel]
        host = kernel.module.host
        pairs = zip(host.arguments, call.addresses, strict=True)
        places = {buffer.name: self._place(own, kernel.use_of(buffer)[1]) for buffer, own in pairs if own is not None}
        *offsets, need = self._offsets(call)
        workspace = "foreseen workspace" if need in self._foreseen else "later workspace"
        if need not in self._foreseen:
            self._reserve(workspace, need)
        starts = zip(kernel.temporaries, offsets, strict=True)
        places |= {name: self._place(index(workspace) + offset, 1) for name, offset in starts}
        sizes = {name: self._held(size) for name, size in zip(host.hints, call.sizes, strict=True)}
        with self._commands.timed(call.kernel):
            kernel.encode(self._commands, places, sizes)

    def _offsets(self, call: Invoke) -> list[Index]:
        """Returns where each of a kernel's temporaries starts in the workspace, and where the last ends."""
        kernel = self._kernels[call.kernel]
        values = dict(zip(kernel.module.host.hints, call.sizes, strict=True))
        sizes = (ceil_div(substitute(size, values), ALIGNMENT) * ALIGNMENT for size in kernel.temporaries.values())
        return list(accumulate(sizes, initial=ZERO))

    def _place(self, start: Index, alignment: int) -> Place:
        self._note_use(start, alignment)
        return Place(self._held(start - start.offset), start.offset)

    def _note_use(self, start: Index, alignment: int) -> None:
        for name in start.variables:
            self._alignments[name] = max(self._alignments.get(name, 1), alignment)

    def _held(self, value: Index) -> int:
        """Returns the number of a variable that holds a value."""
        if value.name:
            return self._numbers[value.name]
        number = self._commands.new_variable()
        self._commands.add(Command.SET, number, formula(value, self._numbers))
        return number

    def _variable(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = self._commands.new_variable()
        return self._numbers[name]


def _stage(program: ChainProgram, lengths: Sequence[Index], names: Sequence[str], number: int, values: bytes) -> bytes:
    """Describes how an input or a result that is on the host gets to the GPU and back."""
    size = evaluate(lengths[number], dict(zip(names, memoryview(values).cast("q"), strict=True)))
    whole = [StridedCopy(0, size)] if size else []
    is_input = number < len(program.inputs)
    is_written = not is_input or program.inputs[number].is_written
    return Staging(0, size, whole if is_input else [], whole if is_written else []).words()


def _read(place: Place, dtype: DType, variables: bytes, fetch: Fetch) -> int:
    content = fetch(place.address(np.frombuffer(variables, INT64)), dtype.itemsize)
    return int(np.frombuffer(content, dtype)[0])


def _deliver(result: Allocate, numbers: Mapping[Atom, int], variables: bytes, fetch: Fetch) -> int:
    """Makes the array of a late result. Returns its address on the GPU, or else fills it and returns -1."""
    like, results = _current.get()
    words = memoryview(variables).cast("q")
    values = {name: words[number] for name, number in numbers.items() if isinstance(name, str)}
    shape = [evaluate(extent, values) for extent in result.shape]
    array = results[result.name] = empty_on_same_device(like, shape, result.dtype)
    if not isinstance(array, np.ndarray):
        return address(as_device_array("a result", array))
    if array.size:
        array[...] = np.frombuffer(fetch(values[result.name], array.nbytes), result.dtype).reshape(shape)
    return -1


def _refuse(check: Require, numbers: Mapping[Atom, int], variables: bytes, fetch: Fetch) -> int:
    values = memoryview(variables).cast("q")
    raise check.exception(lambda name: values[numbers[name]])
