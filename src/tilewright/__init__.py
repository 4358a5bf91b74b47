"""Tilewright compiles plain loops to native code that runs at library speed.

A name's module is imported when the name is first used, so a model from the cache starts without the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.api.einsum import einsum
    from tilewright.api.function import Function, jit
    from tilewright.api.intrinsics import intrinsic
    from tilewright.api.kernel import Kernel
    from tilewright.api.models import CompiledModel, Model, load_onnx
    from tilewright.api.programs import blocks, build, dataflow, parse, program
    from tilewright.api.torch_operators import torch_operator
    from tilewright.api.tuning import sketches, tune, tune_all
    from tilewright.auto.options import Tiles
    from tilewright.errors import Error, ScheduleError
    from tilewright.frontend.intrinsics import Operand
    from tilewright.ir.intrinsic import Intrinsic
    from tilewright.ir.program import Program
    from tilewright.ir.tensor import Tensor
    from tilewright.records.database import export_records, import_records
    from tilewright.reports.kernel import Report
    from tilewright.schedule.schedule import Schedule
    from tilewright.schedule.trace import Trace
    from tilewright.targets.accelerator import Accelerator as Target
    from tilewright.targets.accelerator import Copy, Firmware, Link, MatrixUnit, Memory, ScalarUnit, VectorUnit
    from tilewright.targets.chips import chip
    from tilewright.targets.host import host_target
    from tilewright.tuner.sketches import Sketch
    from tilewright.tuner.task_scheduler import CompilerBugWarning

__all__ = [
    "CompiledModel",
    "CompilerBugWarning",
    "Copy",
    "Error",
    "Firmware",
    "Function",
    "Intrinsic",
    "Kernel",
    "Link",
    "MatrixUnit",
    "Memory",
    "Model",
    "Operand",
    "Program",
    "Report",
    "ScalarUnit",
    "Schedule",
    "ScheduleError",
    "Sketch",
    "Target",
    "Tensor",
    "Tiles",
    "Trace",
    "VectorUnit",
    "blocks",
    "build",
    "chip",
    "dataflow",
    "einsum",
    "export_records",
    "host_target",
    "import_records",
    "intrinsic",
    "jit",
    "load_onnx",
    "parse",
    "program",
    "sketches",
    "torch_operator",
    "tune",
    "tune_all",
]

_NAMES_BY_MODULE = {
    "api.einsum": "einsum",
    "api.function": "Function jit",
    "api.intrinsics": "intrinsic",
    "api.kernel": "Kernel",
    "api.models": "CompiledModel Model load_onnx",
    "api.programs": "blocks build dataflow parse program",
    "api.torch_operators": "torch_operator",
    "api.tuning": "sketches tune tune_all",
    "auto.options": "Tiles",
    "errors": "Error ScheduleError",
    "frontend.intrinsics": "Operand",
    "ir.intrinsic": "Intrinsic",
    "ir.program": "Program",
    "ir.tensor": "Tensor",
    "records.database": "export_records import_records",
    "reports.kernel": "Report",
    "schedule.schedule": "Schedule",
    "schedule.trace": "Trace",
    "targets.accelerator": "Accelerator Copy Firmware Link MatrixUnit Memory ScalarUnit VectorUnit",
    "targets.chips": "chip",
    "targets.host": "host_target",
    "tuner.sketches": "Sketch",
    "tuner.task_scheduler": "CompilerBugWarning",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}", name=name)
        original = "Accelerator" if name == "Target" else name
        module = next(module for module, names in _NAMES_BY_MODULE.items() if original in names.split())
        globals()[name] = getattr(import_module(f"tilewright.{module}"), original)
        return globals()[name]

    def __dir__():
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
