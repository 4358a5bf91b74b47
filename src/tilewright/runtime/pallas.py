"""Runs a Pallas kernel on a TPU, or in JAX's interpreter of one, which looks for races."""

import base64
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np

from tilewright.codegen.pallas.layout import stored_type
from tilewright.codegen.pallas.module import PallasModule
from tilewright.codegen.pallas.mosaic import broken_rules
from tilewright.codegen.pallas.operations import word_type
from tilewright.errors import Error, KernelRefused
from tilewright.ir.arguments import Array
from tilewright.ir.interpreter import Interpreter
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.targets.accelerator import Accelerator

_AS_WRITTEN = {
    "xla_allow_excess_precision": False,
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "algsimp",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
"""On a CPU, XLA would fuse products into additions, turn a division into a product, and lose a NaN in a maximum."""

_RECENT_ACCESSES = 12
"""How many reads and writes of a buffer the race detector keeps. Only a DMA in flight can race, and that is recent."""

_interpreter = threading.Lock()
"""JAX keeps the state of its interpreter in globals."""


def _jax(module: str = "jax") -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f'a TPU needs the package {error.name}. Install it with the extra "tpu" of tilewright.') from None


def require_device(target: Accelerator) -> None:
    """Refuses a target that cannot run here without the simulator."""
    if target.language != "pallas":
        raise Error(f"there is no driver for {target.name}. With simulate=True, its code runs on our model of it.")
    if _jax().default_backend() != "tpu":
        raise Error("JAX finds no TPU. With simulate=True, the kernel runs in its interpreter.")


def check_for_tpu(name: str, call: Callable[..., Any], operands: Sequence[Any], target: Accelerator) -> None:
    """Lowers a function's kernels for a TPU with `jax.export`, and refuses them if they break a rule of its compiler.

    The `operands` have the shapes and the types of the function's arguments.
    """
    jax, mlir = _jax(), _jax("jax.interpreters.mlir")
    kind = target.name if target.name == "TPU v2" else "TPU v3"
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(kind, 1, "tpu"))
    try:
        with jax.enable_x64(False), jax.sharding.use_abstract_mesh(mesh):
            text = jax.export.export(jax.jit(call), platforms=["tpu"])(*operands).mlir_module()
    except Exception as error:  # Pallas refuses with all kinds of them
        raise KernelRefused(f"Pallas cannot lower {name} for a TPU: {str(error).strip().splitlines()[0]}") from error
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    _jax("jax.experimental.mosaic.dialects").tpu.register_dialect(context)
    for body in re.findall(r"body\\22: \\22([\w+/=]+)", text):
        module = mlir.ir.Module.parse(base64.b64decode(body), context)
        for problem, op in broken_rules(module, target.memory(target.vector.memory)):
            found = str(op).partition("\n")[0].replace("stable_mosaic.", "")
            raise KernelRefused(f"a TPU would refuse {name}, since {problem}:\n    {found}")


@lru_cache(maxsize=16)
def _checked_call(name: str, source: str, operands: tuple[Any, ...], target: Accelerator) -> Any:
    """Checks a source for a TPU, and returns its jitted function. The equal layers of a model share that."""
    tpu = _jax("jax.experimental.pallas.tpu")
    scope: dict[str, Any] = {}
    exec(compile(source, f"<pallas {name}>", "exec"), scope)
    check_for_tpu(name, scope["call"], operands, target)
    checks = tpu.InterpretParams(detect_races=True, dma_execution_mode="eager", uninitialized_memory="nan")
    call = partial(scope["call"], interpret=target.simulated and checks)
    return _jax().jit(call, compiler_options=_AS_WRITTEN if target.simulated else None)


class _RecentAccesses(defaultdict[object, list[object]]):
    """Forgets a buffer's old accesses. The race detector compares each with all that it keeps, in quadratic time."""

    def __getitem__(self, buffer: object) -> list[object]:
        found = super().__getitem__(buffer)
        del found[:-_RECENT_ACCESSES]
        return found


@contextmanager
def _refusing_races(name: str) -> Iterator[None]:
    """Gives one run in Pallas's interpreter a race detector, and raises an error if that finds any."""
    interpreter = _jax("jax._src.pallas.mosaic.interpret.interpret_pallas_call")
    detector = interpreter.RaceDetectionState(1, reads=_RecentAccesses(list), writes=_RecentAccesses(list))
    with _interpreter, patch.object(interpreter, "RaceDetectionState", return_value=detector):
        yield
    if detector.races_found:
        raise Error(f"Pallas's interpreter has found a race in {name}")


class PallasKernel(AcceleratorKernel):
    """Runs generated Pallas code through JAX, once it has passed the checks for a TPU."""

    def __init__(self, module: PallasModule) -> None:
        super().__init__(module.program, module.target, module.tilings)
        self.module = module
        types = [([1], word_type(value.dtype)) for value in module.uniforms]
        types += [([extent.offset for extent in b.shape] or [1], stored_type(b.dtype)) for b in module.inputs]
        self._operands = tuple(_jax().ShapeDtypeStruct(*each) for each in types)
        if module.outputs:
            self._call = _checked_call(module.program.name, module.source, self._operands, module.target)

    def compute(self, arrays: Mapping[str, Array]) -> None:
        """Updates the arrays that the program writes."""
        module = self.module
        host = Interpreter(dict(arrays), {}, Counter())
        if not module.outputs:
            return
        with np.errstate(all="ignore"):
            given = [*(host.value(value, {}) for value in module.uniforms), *(arrays[b.name] for b in module.inputs)]
        with _refusing_races(self.program.name), _jax().enable_x64(False):
            inputs = (np.atleast_1d(array).astype(own.dtype) for array, own in zip(given, self._operands, strict=True))
            results = [np.asarray(result) for result in self._call(*inputs)]
        for buffer, result in zip(module.outputs, results, strict=True):
            if buffer.name in arrays:
                arrays[buffer.name][...] = result.reshape(arrays[buffer.name].shape)
