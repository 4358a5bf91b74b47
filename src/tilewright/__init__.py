"""Tilewright compiles plain loops to native code that runs at library speed."""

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
from tilewright.targets.accelerator import Copy, Link, MatrixUnit, Memory, ScalarUnit, VectorUnit
from tilewright.targets.chips import chip
from tilewright.targets.host import host_target
from tilewright.tuner.sketches import Sketch
from tilewright.tuner.task_scheduler import CompilerBugWarning

__all__ = [
    "CompiledModel",
    "CompilerBugWarning",
    "Copy",
    "Error",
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
