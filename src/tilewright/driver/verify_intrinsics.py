"""Checks an intrinsic's code against its meaning on this machine, before a kernel relies on it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilewright.auto.contraction.mappings import is_copy
from tilewright.auto.rules import default_schedule
from tilewright.codegen.c.module import emit
from tilewright.driver.backends import CUDA, load
from tilewright.errors import Error
from tilewright.ir.arguments import Array, argument_strides
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import is_bfloat16, is_float, limits
from tilewright.ir.expr import Load, Op, cast_to
from tilewright.ir.index import ONE, Expr
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.node import find
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.stmt import Block, Loop
from tilewright.ir.substitute import replace_accesses
from tilewright.normalize.blocks import normalize
from tilewright.runtime.cache import cached
from tilewright.runtime.compiler import ResourceError, find_compiler
from tilewright.runtime.standalone import run_standalone
from tilewright.schedule.schedule import Schedule
from tilewright.targets.base import Target
from tilewright.targets.cpu import EXTENSIONS, Cpu
from tilewright.targets.gpu import Gpu
from tilewright.targets.intrinsics.catalog import builtin_intrinsic, lacking
from tilewright.targets.intrinsics.families import meaning

MARGIN = 65
"""Elements around each operand. They show a stray store, and being odd in number, a load that assumes alignment."""

_TOLERANCES = {2: 4e-3, 4: 1e-5, 8: 1e-13}


@dataclass(frozen=True)
class FaultyIntrinsic:
    """Names an intrinsic whose code does not do what its meaning does, and says how it fails."""

    intrinsic: Intrinsic
    problem: str

    def optional_feature(self, target: Target) -> str | None:
        """Returns the feature that a target can do without to avoid the intrinsic, if it is a built-in one."""
        optional = target.features if isinstance(target, Gpu) else EXTENSIONS.get(target.name, ())
        if self.intrinsic in target.intrinsics or self.intrinsic.features[0] not in optional:
            return None
        return self.intrinsic.features[0]

    def refusal(self) -> Error:
        """Returns the error for a kernel that cannot do without the intrinsic."""
        origin = self.intrinsic.meaning.origin
        subject = f"{self.intrinsic.name} ({origin})" if origin else self.intrinsic.name
        return Error(f"the code of the intrinsic {subject} does not do what its meaning does: {self.problem}")


class _CheckFailed(Exception):
    """Reports a failed check. Being raised, it is not cached."""


def first_faulty(intrinsics: Iterable[Intrinsic], target: Target) -> FaultyIntrinsic | None:
    """Returns the first intrinsic that fails its check on a target. The cache remembers those that pass."""
    for intrinsic in intrinsics:
        try:
            match target:
                case Cpu():
                    _check_on_cpu(intrinsic, target)
                case Gpu(simulated=False) if not is_copy(intrinsic):  # the products use the copy instructions too
                    cached((intrinsic, target, CUDA.toolchain()), partial(_try_products, intrinsic, target))
        except _CheckFailed as mismatch:
            return FaultyIntrinsic(intrinsic, str(mismatch))
    return None


def _check_on_cpu(intrinsic: Intrinsic, cpu: Cpu) -> None:
    is_plain_c = not intrinsic.features and builtin_intrinsic(intrinsic.name) == intrinsic
    if is_plain_c or lacking(cpu, intrinsic):
        return
    if intrinsic.uses_files:
        _try_code(intrinsic, cpu)
    else:
        cached((intrinsic, cpu.flags, cpu.features, find_compiler()), partial(_try_code, intrinsic, cpu))


def _try_code(intrinsic: Intrinsic, cpu: Cpu) -> bool:
    """Runs the meaning and the code, each in a process of its own, and compares their results."""
    compiler = find_compiler()
    plain, tensorized, calls = trial(intrinsic)
    try:
        expected, got = (run_standalone(compiler, emit(each, cpu), calls, MARGIN) for each in (plain, tensorized))
    except ResourceError:  # a kernel without the instruction would be cached for good
        raise
    except Error as error:
        raise _CheckFailed(str(error)) from None
    if problem := difference(plain, expected, got):
        raise _CheckFailed(problem)
    return True


def _try_products(intrinsic: Intrinsic, gpu: Gpu) -> bool:
    """Multiplies small integers on Tensor Cores, and compares the results with NumPy's."""
    generator = np.random.default_rng(0)
    first, second, total = (buffer.dtype for buffer in intrinsic.meaning.inputs)

    def update(a: Load, b: Load, c: Load) -> Expr:
        return Op("add", (c, Op("mul", (cast_to(total, a), cast_to(total, b)))))

    for left, right in ("ik", "kj"), ("ki", "jk"):
        arrays = {"A": (first, left), "B": (second, right), "C": (total, "ij")}
        program = normalize(meaning("check", dict.fromkeys("ijk", 128), arrays, update))
        a, b, c = (generator.integers(0, 8, (128, 128)).astype(dtype) for dtype in (first, second, total))
        expected = c + np.einsum(f"{left},{right}->ij", a.astype(np.int64), b.astype(np.int64))
        module = CUDA.generate(default_schedule(program, gpu).program, gpu, program, ())
        load(CUDA.build(module)[0], program.name, gpu).run((a, b, c), ())
        if not np.array_equal(c, expected):
            raise _CheckFailed("a product of small integers comes out wrong")
    return True


def trial(intrinsic: Intrinsic) -> tuple[Program, Program, list[list[Array]]]:
    """Returns the meaning, the same with the instruction in its place, and padded flat arrays for several calls."""
    plain = intrinsic.meaning if find(Block, intrinsic.meaning) else normalize(intrinsic.meaning)
    for buffer in plain.inputs:
        spaced = _spaced(buffer, intrinsic.operand(buffer.name).contiguous)
        plain = replace_accesses(plain, buffer.name, lambda indices, spaced=spaced: Load(spaced, indices))  # type: ignore[misc]
        others = (p if p.name != buffer.name else ArrayParameter(p.name, spaced) for p in plain.parameters)
        plain = replace(plain, parameters=tuple(others))
    s = Schedule(plain)
    s.tensorize(s.blockize(find(Loop, plain)[0].name), intrinsic)
    generator = np.random.default_rng(0)
    kinds = "random", "random", "small", "special", "least", "greatest", "extreme"
    return plain, s.program, [[_values(generator, buffer, kind) for buffer in plain.inputs] for kind in kinds]


def _spaced(buffer: Buffer, contiguous: int) -> Buffer:
    """Returns the buffer with gaps along each axis that may have them."""
    strides = []
    step = ONE
    for distance, extent in enumerate(reversed(buffer.shape)):
        strides.append(step := step + 2 * (distance >= contiguous))
        step *= extent
    return replace(buffer, strides=tuple(reversed(strides)))


def _values(generator: np.random.Generator, buffer: Buffer, kind: str) -> Array:
    dtype = buffer.dtype
    reaches = zip(buffer.shape, argument_strides(buffer), strict=True)
    count = 1 + sum((extent.offset - 1) * stride.offset for extent, stride in reaches) + 2 * MARGIN
    if kind == "small":
        return generator.integers(1, 5, count).astype(dtype)
    if is_float(dtype):
        values = generator.standard_normal(count)
        if kind in ("special", "extreme"):
            places = generator.integers(MARGIN, count - MARGIN, 3)
            values[places] = (math.inf, -math.inf, 0) if kind == "extreme" else (0, math.inf, math.nan)
        return (-abs(values) if kind == "least" else abs(values) if kind == "greatest" else values).astype(dtype)
    low, high = limits(dtype)
    if kind in ("random", "special"):
        return generator.integers(low, high, count, dtype, endpoint=True)
    return generator.choice(np.array({"least": [low], "greatest": [high]}.get(kind, [low, high]), dtype), count)


def difference(program: Program, expected: list[list[Array]], got: list[list[Array]]) -> str | None:
    """Describes the first element in which the arrays of some calls differ by more than rounding, if one does."""
    for call in zip(expected, got, strict=True):
        for buffer, wanted, actual in zip(program.inputs, *call, strict=True):
            if is_float(buffer.dtype):
                tolerance = 3e-2 if is_bfloat16(buffer.dtype) else _TOLERANCES[buffer.dtype.itemsize]
                wanted, actual = wanted.astype(np.float64), actual.astype(np.float64)
                scale = np.abs(wanted[np.isfinite(wanted)]).max()
                wrong = ~np.isclose(actual, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
            else:
                wrong = actual != wanted
            if wrong.any():
                n = int(wrong.argmax())
                if not MARGIN <= n < len(wrong) - MARGIN:
                    return f"it writes outside {buffer.name}"
                return f"at offset {n - MARGIN} of {buffer.name}, it gives {actual[n]:.10g} for {wanted[n]:.10g}"
    return None
