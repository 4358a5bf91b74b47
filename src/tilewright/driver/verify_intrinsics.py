"""Checks an intrinsic's code against its meaning on this machine, before a kernel relies on it."""

import math
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.analysis.flat_nests import single_nest
from tilewright.codegen.c.module import emit
from tilewright.driver.backends import backend_for, load
from tilewright.errors import Error
from tilewright.ir.arguments import Array, argument_strides
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.dtypes import FLOAT32, is_bfloat16, is_float, limits
from tilewright.ir.expr import Load, less
from tilewright.ir.index import ONE, index
from tilewright.ir.intrinsic import Extent, Intrinsic
from tilewright.ir.nests import guarded
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.stmt import Block, Loop, temporaries_of, written_by
from tilewright.ir.substitute import replace_accesses
from tilewright.normalize.blocks import normalize
from tilewright.runtime.cache import cached
from tilewright.runtime.compiler import ResourceError, find_compiler
from tilewright.runtime.standalone import run_standalone
from tilewright.schedule.schedule import Schedule
from tilewright.simulate.declared_code import is_emulated
from tilewright.simulate.gpu import SimulationError
from tilewright.targets.base import Target
from tilewright.targets.cpu import EXTENSIONS, Cpu
from tilewright.targets.gpu import WARPGROUP, Gpu
from tilewright.targets.intrinsics.catalog import builtin_intrinsic, lacking
from tilewright.targets.intrinsics.hopper import is_bulk_copy

MARGIN = 65
"""Elements around each operand. They show a stray store, and being odd in number, a load that assumes alignment."""

_MAX_LENGTH = 4096
"""No greater extent is tried, since the rounding of a longer sum could exceed the tolerance."""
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
                case Gpu():
                    _check_on_gpu(intrinsic, target)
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
    for lengths in _lengths(intrinsic):
        plain, tensorized, calls = trial(intrinsic, lengths)
        case = f"with {', '.join(f'{extent.name}={n}' for extent, n in lengths.items())}, " if lengths else ""
        try:
            expected, got = (run_standalone(compiler, emit(each, cpu), calls, MARGIN) for each in (plain, tensorized))
        except ResourceError:  # a kernel without the instruction would be cached for good
            raise
        except Error as error:
            raise _CheckFailed(f"{case}{error}") from None
        if problem := difference(plain, expected, got):
            raise _CheckFailed(f"{case}{problem}")
    return True


def _lengths(intrinsic: Intrinsic) -> list[dict[Extent, int]]:
    """Lists the extents to try: the greatest, the least, and odd ones between."""
    tops = {extent: min(extent.most, _MAX_LENGTH) for extent in intrinsic.extents}
    between = {extent: max((top - 2 - 2 * n) | 1, 1) for n, (extent, top) in enumerate(tops.items())}
    return [tops, dict.fromkeys(tops, 1), between] if tops else [{}]


def _check_on_gpu(intrinsic: Intrinsic, gpu: Gpu) -> None:
    """Tries an intrinsic, unless the simulator would run a built-in one, or only the meaning."""
    is_built_in = builtin_intrinsic(intrinsic.name) == intrinsic
    if lacking(gpu, intrinsic) or (gpu.simulated and (is_built_in or not is_emulated(intrinsic))):
        return
    # Built-in ones share a check if their code differs at most in a product's number of columns.
    family = re.sub(r"_\d+_", "_", intrinsic.code) if is_built_in else intrinsic
    cached((family, gpu, backend_for(gpu).toolchain()), partial(_try_on_gpu, intrinsic, gpu, is_built_in))


def _try_on_gpu(intrinsic: Intrinsic, gpu: Gpu, is_built_in: bool) -> bool:
    """Runs the meaning and the code, each as a kernel of one block, and compares their results."""
    plain, calls = _spaced_meaning(intrinsic, is_dense=is_built_in)
    calls = calls[:1] if is_built_in else calls
    if "tf32" in intrinsic.features:
        calls = [[x.astype(np.float16).astype(FLOAT32) if x.dtype == FLOAT32 else x for x in call] for call in calls]
    backend = backend_for(gpu)
    try:
        binaries = backend.build(*(backend.generate(each, gpu, plain, ()) for each in _kernels(plain, intrinsic)))
    except ResourceError:
        raise
    except Error as error:
        raise _CheckFailed(str(error)) from None
    results = [deepcopy(calls) for _ in binaries]
    for binary, own in zip(binaries, results, strict=True):
        kernel = load(binary, plain.name, gpu)
        try:
            for call in own:
                kernel.run(tuple(map(_view, plain.inputs, call)), ())
        except SimulationError as error:
            raise _CheckFailed(str(error)) from None
    if problem := difference(plain, *results):
        raise _CheckFailed(problem)
    return True


def _kernels(plain: Program, intrinsic: Intrinsic) -> tuple[Program, Program]:
    """Returns a meaning for one thread, and the same with the instruction and the copies of its operands."""
    s = Schedule(plain)
    first = find(Loop, plain)[0].axes[0]
    block, loop = s.split(first.name, first.extent.offset)
    s.bind(block, "blockIdx.x")
    untouched = s.program
    s.tensorize(loop, intrinsic)
    if is_bulk_copy(intrinsic):
        (panel,) = temporaries_of(*s.program.body)
        is_load = intrinsic.operands[0].memory == GLOBAL
        (copy,) = s.blocks(reads=panel.name) if is_load else s.blocks(writes=panel.name)
        s.cooperate(copy, WARPGROUP)
        if is_load:
            s.produce_ahead(panel.name, 2)
    return untouched, s.program


def _view(buffer: Buffer, flat: Array) -> Array:
    strides = [stride.offset * flat.itemsize for stride in argument_strides(buffer)]
    return np.ndarray(
        [n.offset for n in buffer.shape], flat.dtype, flat.view(np.uint8), MARGIN * flat.itemsize, strides
    )


def trial(
    intrinsic: Intrinsic, lengths: Mapping[Extent, int] | None = None
) -> tuple[Program, Program, list[list[Array]]]:
    """Returns the meaning, the same with the instruction in its place, and padded flat arrays for several calls."""
    plain, calls = _spaced_meaning(intrinsic)
    ends = {loop: length for extent, length in (lengths or {}).items() for loop in extent.loops}

    def cut(node: Any) -> Any:
        if not isinstance(node, Loop) or node.name not in ends:
            return node
        return replace(node, body=guarded(node.body, [less(index(node.name), ends[node.name])]))

    plain = rewrite(plain, cut)
    s = Schedule(plain)
    blocks = s.blocks()
    s.tensorize(s.blockize(s.add_unit_loop(blocks[0], blocks[-1]), blocks[-1]), intrinsic)
    return plain, s.program, calls


def _spaced_meaning(intrinsic: Intrinsic, is_dense: bool = False) -> tuple[Program, list[list[Array]]]:
    """Returns the meaning on arrays with gaps, unless they are to be dense, and those arrays for several calls."""
    plain = intrinsic.meaning if find(Block, intrinsic.meaning) else normalize(intrinsic.meaning)
    for operand in () if is_dense else intrinsic.operands:
        buffer = plain.buffers[operand.name]
        spaced = _spaced(buffer, operand.contiguous)
        plain = replace_accesses(plain, buffer.name, lambda indices, spaced=spaced: Load(spaced, indices))  # type: ignore[misc]
        others = (p if p.name != buffer.name else ArrayParameter(p.name, spaced) for p in plain.parameters)
        plain = replace(plain, parameters=tuple(others))
    generator = np.random.default_rng(0)
    kinds = "random", "random", "small", "special", "least", "greatest", "extreme"
    calls = [[_values(generator, buffer, kind) for buffer in plain.inputs] for kind in kinds]
    return plain, _with_scales(generator, intrinsic, calls)


def _with_scales(generator: np.random.Generator, intrinsic: Intrinsic, calls: list[list[Array]]) -> list[list[Array]]:
    """Gives the scalars of some calls likely values, and adds calls with others.

    Floats that scale a sum of integers count as scalars. They are finite, and some are too small to saturate a result.
    """
    meaning = intrinsic.meaning
    requantizes = not single_nest(meaning) and not any(is_float(meaning.buffers[n].dtype) for n in _results(intrinsic))
    scales = {
        n: buffer.dtype
        for n, buffer in enumerate(meaning.inputs)
        if buffer.name in intrinsic.scalars or (requantizes and is_float(buffer.dtype))
    }
    if not scales:
        return calls
    sizes = [*[None] * len(calls), 1, -1, 2**-6, 2**-9, 2**-12]
    calls = [list(call) for call in (*calls, *[calls[0]] * (len(sizes) - len(calls)))]
    for call, size in zip(calls, sizes, strict=True):
        for n, dtype in scales.items():
            count = len(call[n])
            if size in (1, -1):
                call[n] = np.full(count, size if is_float(dtype) else max(size, 0), dtype)
            elif is_float(dtype):
                call[n] = (generator.uniform(0.5, 2, count) * (size or generator.choice([-1, 1]))).astype(dtype)
            else:
                call[n] = generator.integers(0, 16, count).astype(dtype)
    return calls


def _results(intrinsic: Intrinsic) -> list[str]:
    return [operand.name for operand in intrinsic.operands if operand.name in written_by(intrinsic.meaning)]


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
