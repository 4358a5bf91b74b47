"""Tilewright compiles plain loops to native code that runs at library speed."""

from tilewright.api.function import Function, jit
from tilewright.api.intrinsics import Operand, intrinsic
from tilewright.api.kernel import Kernel
from tilewright.api.programs import blocks, build, dataflow, parse, program
from tilewright.api.report import Report
from tilewright.auto.options import Tiles
from tilewright.errors import Error, ScheduleError
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.program import Program
from tilewright.language.tensor import Tensor
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Trace
from tilewright.targets.host import host_target

__all__ = [
    "Error",
    "Function",
    "Intrinsic",
    "Kernel",
    "Operand",
    "Program",
    "Report",
    "Schedule",
    "ScheduleError",
    "Tensor",
    "Tiles",
    "Trace",
    "blocks",
    "build",
    "dataflow",
    "host_target",
    "intrinsic",
    "jit",
    "parse",
    "program",
]
