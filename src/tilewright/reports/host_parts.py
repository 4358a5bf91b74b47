"""Finds the kernels of an accelerator's network that run on the host, and the bytes that cross for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.driver.networks import KernelCall
from tilewright.graph.plan import Stored
from tilewright.ir.stmt import written_by


@dataclass(frozen=True)
class HostPart:
    """Describes a kernel call that runs on the host. A value that several kernels read crosses only once."""

    node: str
    kernel: str
    reason: str
    bytes_from_chip: int
    """What it reads of the results of the chip's kernels."""
    bytes_to_chip: int
    """What the chip's kernels read of its results."""


def host_parts(calls: Sequence[KernelCall]) -> list[HostPart]:
    """Returns the parts in the order in which they run."""
    writers: dict[Stored, int] = {}
    sent, received = Counter[int](), Counter[int]()
    for number, call in enumerate(calls):
        written = written_by(call.step.call.program)
        for name, stored in zip(call.step.call.named, call.step.operands, strict=True):
            if name in written:
                writers[stored] = number
            elif stored in writers and bool(calls[writers[stored]].refusal) != bool(call.refusal):
                received[number] += stored[0].nbytes
                sent[writers.pop(stored)] += stored[0].nbytes
    return [
        HostPart(call.label, call.kernel.program.name, call.refusal, received[number], sent[number])
        for number, call in enumerate(calls)
        if call.refusal
    ]
