"""Prints an accelerator's program as a C file for its control core, with the calling convention of a CPU's kernel."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tilewright.codegen.c.module import Module
from tilewright.codegen.c.prelude import Prelude
from tilewright.codegen.c.setups import Setups
from tilewright.codegen.firmware.functions import (
    FirmwareNames,
    FirmwarePrinter,
    Functions,
    FunctionWriter,
    flat_buffer,
)
from tilewright.ir.expr import negation
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Fail, If
from tilewright.lower.accelerator.packing import Tiling
from tilewright.lower.firmware.pipeline import lower_to_calls, most_calls
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.setups import Setup
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.cpu import cpu_named


@dataclass(frozen=True)
class FirmwareModule(Module):
    """Holds the C that drives a chip through one kernel."""

    missing: tuple[str, ...] = ()
    """The templates that it needs and that the description lacks."""
    most_calls: int = 0
    tilings: Mapping[str, tuple[Tiling, ...]] = field(default_factory=dict, compare=False)
    """How each frozen array has to be packed."""


def emit_firmware(program: Program, target: Accelerator, frozen: Collection[str]) -> FirmwareModule:
    """Lowers a scheduled program to the calls of a chip's templates, and prints it as C."""
    lowered = lower_to_calls(program, target, frozen)
    program = lowered.program
    printer = FirmwarePrinter(Prelude(cpu_named("portable")), FirmwareNames(), target)
    functions = Functions(program, printer, Setups(find(Setup, program)))
    for buffer in program.temporaries:
        functions.shared.add(flat_buffer(buffer))
    checks = tuple(If(negation(required.condition), (Fail(required.failure),)) for required in program.requirements)
    body = FunctionWriter(functions).text(checks + program.body)
    intrinsics = dict.fromkeys(call.intrinsic for call in find(IntrinsicCall, program))
    headers = [name if name.startswith("<") else f'"{name}"' for name in target.firmware.include]
    headers += (name for each in intrinsics for name in each.headers)
    shared = functions.shared.size.offset
    source = "\n".join(
        [
            *(f"#include {name}" for name in dict.fromkeys(["<stdint.h>", *headers])),
            *dict.fromkeys(each.definitions for each in intrinsics if each.definitions),
            f"\nenum {{ TW_SHARED_BYTES = {shared}, TW_CORE_BYTES = {functions.core_bytes} }};\n",
            "struct tw_pool;",
            "struct tw_call {\n  void **arguments;\n  char *memory;",
            f"  int64_t loops[{functions.most_loops}];\n  int statuses[{target.cores}];\n}};\n",
            *functions.setups.definitions,
            *filter(None, [printer.prelude.text]),
            *functions.texts,
            "int tw_kernel(void **tw_arguments, const int64_t *tw_sizes, void *tw_memory, struct tw_pool *tw_pool) {",
            "  struct tw_call tw_call[] = {{tw_arguments, tw_memory, {0}, {0}}};",
            f"{body}\n  return 0;\n}}\n",
        ]
    )
    return FirmwareModule(
        source,
        ("-ffp-contract=off", *(flag for each in intrinsics for flag in each.flags)),
        tuple(printer.failures),
        tuple(flag for each in intrinsics for flag in each.link),
        fixed_bytes=(shared + target.cores * functions.core_bytes, 0),
        missing=tuple(printer.missing),
        most_calls=most_calls(program, {}),
        tilings=lowered.tilings,
    )
