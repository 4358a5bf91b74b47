"""Runs a Pallas kernel on a TPU, or in JAX's interpreter of one, which looks for races."""

import threading
from collections import Counter
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tilewright.codegen.pallas.module import PallasModule
from tilewright.codegen.pallas.values import stored_type
from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.ir.interpreter import Interpreter
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.targets.accelerator import Accelerator

_AS_WRITTEN = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "algsimp",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
"""On a CPU, XLA would fuse products into additions, turn a division into a product, and lose a NaN in a maximum."""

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


class PallasKernel(AcceleratorKernel):
    """Runs generated Pallas code through JAX."""

    def __init__(self, module: PallasModule) -> None:
        super().__init__(module.program, module.target, module.tilings)
        self.module = module
        tpu = _jax("jax.experimental.pallas.tpu")
        scope: dict[str, Any] = {}
        exec(compile(module.source, f"<pallas {module.program.name}>", "exec"), scope)
        checks = tpu.InterpretParams(detect_races=True, dma_execution_mode="eager", uninitialized_memory="nan")
        call = partial(scope["call"], interpret=module.target.simulated and checks)
        self._call = _jax().jit(call, compiler_options=_AS_WRITTEN if module.target.simulated else None)

    def compute(self, arrays: Mapping[str, Array]) -> None:
        """Updates the arrays that the program writes."""
        module = self.module
        host = Interpreter(dict(arrays), {}, Counter())
        if not module.outputs:
            return
        with np.errstate(all="ignore"):
            given = [*(host.value(value, {}) for value in module.uniforms), *(arrays[b.name] for b in module.inputs)]
        with _interpreter, _jax().enable_x64(False):
            inputs = (np.atleast_1d(array).astype(stored_type(array.dtype)) for array in given)
            results = [np.asarray(result) for result in self._call(*inputs)]
            if (
                self.target.simulated
                and _jax("jax._src.pallas.mosaic.interpret.interpret_pallas_call").races.races_found
            ):
                raise Error(f"Pallas's interpreter has found a race in {self.program.name}")
        for buffer, result in zip(module.outputs, results, strict=True):
            if buffer.name in arrays:
                arrays[buffer.name][...] = result.reshape(arrays[buffer.name].shape)
