"""Runs a chain on the CPU, without entering Python. Also says what the chains of all targets have in common."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, Protocol

from tilewright.errors import Error
from tilewright.ir.arguments import Array, address
from tilewright.ir.index import Atom, Index
from tilewright.runtime._native import Chain, Library
from tilewright.runtime.formulas import Formula, constant, formula, packed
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

Constants = Sequence[Sequence[Array | None]]
"""For each argument of each kernel, the constant that it reads in place, if there is one."""


class KernelChain(Protocol):
    """Runs all kernels of a model."""

    def run(self, inputs: Sequence[Any], sizes: tuple[int, ...], seconds: Array | None, like: Any, /) -> list[Any]:
        """Returns the results, which are on a GPU if `like` is. Each kernel's time is added to `seconds`."""


class _Code(IntEnum):
    """Numbers the instructions as `native/chain.c` does, which lists their operands."""

    STOP = 0
    ASSIGN = 1
    READ = 2
    RESERVE = 3
    ALLOCATE = 4
    REQUIRE = 5
    INVOKE = 6
    JUMP = 7
    COPY = 8


class NativeChain:
    """Encodes a chain for the extension, which runs it."""

    def __init__(self, program: ChainProgram, libraries: Sequence[Library], constants: Constants) -> None:
        self._program = program
        self._libraries = libraries
        self._constants = constants
        everything = list(walk(program.body))
        self._blocks = list(dict.fromkeys(each.name for each in everything if isinstance(each, Reserve)))
        assigned = (each.name for each in everything if isinstance(each, Assign | Read))
        given = (*program.sizes, *(each.name for each in program.inputs))
        names = dict.fromkeys((*given, *program.results, *self._blocks, *assigned))
        self._numbers: dict[Atom, int] = {name: number for number, name in enumerate(names)}
        self._checks: list[Require] = []
        self._words: list[int] = []
        self._encode(program.body)
        allocated = {each.name: each.dtype for each in everything if isinstance(each, Allocate)}
        dtypes = tuple(allocated[name] for name in program.results)
        code = packed([self._words, [_Code.STOP]])
        counts = len(program.sizes), len(program.inputs), len(self._blocks), len(names)
        self._chain = Chain(program.name, tuple(libraries), dtypes, code, *counts)
        self._words.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles what it is made from, since the code holds the addresses of the constants.

        Those go as bytes, so that loading them needs no package for their types.
        """
        constants = [[x if x is None else x.reshape(-1).view("uint8") for x in own] for own in self._constants]
        return NativeChain, (self._program, self._libraries, constants)

    def run(self, inputs: Sequence[Any], sizes: tuple[int, ...], seconds: Array | None, like: Any, /) -> list[Any]:
        """Runs the kernels, as `KernelChain.run` describes."""
        return self._chain.run(tuple(inputs), sizes, seconds, self._exception)

    def _exception(self, check: int, variables: bytes) -> Error:
        values = memoryview(variables).cast("q")
        return self._checks[check].exception(lambda name: values[self._numbers[name]])

    def _encode(self, body: Instructions) -> None:
        words = self._words
        for instruction in body:
            match instruction:
                case Assign(name, value):
                    words += _Code.ASSIGN, self._numbers[name], *self._formula(value)
                case Read(name, source, dtype):
                    words += _Code.READ, self._numbers[name], *self._formula(source), dtype.itemsize
                case Reserve(name, size, alternates):
                    words += _Code.RESERVE, self._blocks.index(name), *self._formula(size), alternates
                case Allocate(name, shape):
                    words += _Code.ALLOCATE, self._program.results.index(name), *self._counted(shape)
                case Copy(target, source, size):
                    words += _Code.COPY, 0, *self._formula(size), *self._formula(target), *self._formula(source)
                case Require(slack):
                    words += _Code.REQUIRE, len(self._checks), *self._formula(slack)
                    self._checks.append(instruction)
                case Invoke(kernel, sizes, addresses):
                    words += _Code.INVOKE, kernel, *self._counted(sizes), len(addresses)
                    for own, array in zip(addresses, self._constants[kernel], strict=True):
                        words += constant(0 if array is None else address(array)) if own is None else self._formula(own)
                case When(slack, inner, repeats):
                    start = len(words)
                    words += _Code.JUMP, 0, *self._formula(slack)
                    self._encode(inner)
                    if repeats:
                        words += _Code.JUMP, start, *constant(-1)
                    words[start + 1] = len(words)

    def _formula(self, value: Index) -> Formula:
        return formula(value, self._numbers)

    def _counted(self, values: Sequence[Index]) -> Iterator[int]:
        yield len(values)
        for value in values:
            yield from self._formula(value)
