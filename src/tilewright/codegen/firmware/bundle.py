"""Packs an accelerator's kernels, and those that its control core runs itself, into C without threads or a heap."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.codegen.c.bundle import ALIGNMENT, Bundle, Runtime, native_text
from tilewright.codegen.firmware.module import FirmwareModule
from tilewright.errors import Error
from tilewright.ir.index import ceil_div, index


@dataclass
class FirmwareBundle(Bundle):
    """Collects an exported function that keeps all its memory in one static array."""

    def files(self) -> Mapping[str, bytes]:
        lists = (module.missing for module in self.modules if isinstance(module, FirmwareModule))
        if missing := sorted({label for own in lists for label in own}):
            lines = "".join(f"\n  {label}" for label in missing)
            raise Error(f"cannot export {self.name}, since the chip's description lacks these C templates:{lines}")
        return super().files()

    def runtime(self) -> Runtime:
        fixed = [step.module.fixed_bytes for step in self.steps]
        if self.allocated or None in fixed or any(size.terms for size in self.blocks):
            raise Error(f"cannot export {self.name} as firmware, since its memory depends on sizes that are not fixed")
        blocks = [max((own[0] for own in fixed if own), default=0), *(size.offset for size in self.blocks[1:])]
        starts = [0]
        for size in *blocks, *(own[1] for own in fixed if own):
            starts.append(starts[-1] + ceil_div(index(size), ALIGNMENT).offset * ALIGNMENT)
        places = [f"tw_memory + {start}" for start in starts]
        calls = sum(step.module.most_calls for step in self.steps if isinstance(step.module, FirmwareModule))
        return Runtime(
            f"#define TW_MEMORY_BYTES {max(starts[-1], 1)}\n{native_text('pool.h', 'exported.h', 'bare.h')}",
            blocks=", ".join(places[: len(blocks)]),
            packs=", ".join(places[len(blocks) :]),
            remarks=[
                f"It keeps {starts[-1]} bytes in a static array, so only one call may run at a time.",
                f"The chip must reach that, the arguments and the {len(self.weights)} bytes of constant weights.",
                f"It queues at most {calls} instructions and flags.",
            ],
        )
