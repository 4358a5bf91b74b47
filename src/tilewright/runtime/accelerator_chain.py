"""Runs a chain in Python, for the kernels of an accelerator and of its host. What passes between them lies on the host.

Those kernels take no sizes, so their chains have no loops.
"""

import ctypes
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.arguments import Array, address
from tilewright.ir.dtypes import DType
from tilewright.ir.index import Index, evaluate
from tilewright.runtime._native import Library
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.runtime.chains import Constants
from tilewright.runtime.cuda.copies import geometry
from tilewright.runtime.instructions import (
    Allocate,
    Assign,
    ChainProgram,
    Instructions,
    Invoke,
    Read,
    Require,
    Reserve,
    When,
)

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class AcceleratorChain:
    """Runs the kernels of a model on an accelerator, which hold their constants themselves, and those on the host."""

    program: ChainProgram
    kernels: Sequence[AcceleratorKernel | Library]
    constants: Constants

    def run(self, inputs: Sequence[Any], sizes: tuple[int, ...], seconds: Array | None, like: Any, /) -> list[Any]:
        """Runs the kernels, as `KernelChain.run` describes."""
        run = _ChainRun(self, inputs, sizes, seconds)
        run.execute(self.program.body)
        return [run.arrays[name] for name in self.program.results]


class _ChainRun:
    """Holds the variables and the memory of one run."""

    def __init__(
        self, chain: AcceleratorChain, inputs: Sequence[Array], sizes: Sequence[int], seconds: Array | None
    ) -> None:
        self.arrays: dict[str, Array] = {}
        self._chain = chain
        self._seconds = seconds
        self._variables = dict(zip(chain.program.sizes, sizes, strict=True))
        self._variables |= {own.name: address(x) for own, x in zip(chain.program.inputs, inputs, strict=True)}

    def execute(self, body: Instructions) -> None:
        """Runs some instructions."""
        variables = self._variables
        for instruction in body:
            match instruction:
                case Assign(name, value):
                    variables[name] = evaluate(value, variables)
                case Read(name, source, dtype):
                    variables[name] = int(self._view(source, (), dtype))
                case Reserve(name, size):
                    self._allocate(name, (size,), _BYTE)
                case Allocate(name, shape, dtype):
                    self._allocate(name, shape, dtype)
                case Require(slack) if evaluate(slack, variables) < 0:
                    raise instruction.exception(variables.__getitem__)
                case Invoke():
                    start = time.perf_counter()
                    self._invoke(instruction)
                    if self._seconds is not None:
                        self._seconds[instruction.kernel] += time.perf_counter() - start
                case When(slack, inner) if evaluate(slack, variables) >= 0:
                    self.execute(inner)

    def _allocate(self, name: str, shape: Sequence[Index], dtype: DType) -> None:
        self.arrays[name] = np.empty([evaluate(extent, self._variables) for extent in shape], dtype)
        self._variables[name] = address(self.arrays[name])

    def _invoke(self, call: Invoke) -> None:
        kernel = self._chain.kernels[call.kernel]
        if isinstance(kernel, AcceleratorKernel):
            pairs = zip(kernel.program.arguments, call.addresses, strict=True)
            kernel.run([self._view(own, geometry(buffer, {})[0], buffer.dtype) for buffer, own in pairs], ())
        else:  # it looks only at where its arrays start
            starts = zip(call.addresses, self._chain.constants[call.kernel], strict=True)
            arrays = tuple(self._view(own, (), _BYTE) if constant is None else constant for own, constant in starts)
            kernel.run(arrays, tuple(evaluate(size, self._variables) for size in call.sizes))

    def _view(self, start: Index | None, shape: Sequence[int], dtype: DType) -> Array:
        if start is None:
            return np.empty(0, dtype)
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(evaluate(start, self._variables))
        return np.ndarray(shape, dtype, memoryview(memory))
