"""The schedule tree and the traffic of an accelerator's program, for its report."""

from dataclasses import replace

from tilewright.analysis.summary import Summary, summarize
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block
from tilewright.lower.accelerator.instructions import InstructionSelector
from tilewright.targets.accelerator import Accelerator, Link


def summarize_on_units(program: Program, target: Accelerator) -> Summary:
    """Summarizes a program, marking each nest with its unit or link. Only copies along links count as traffic."""
    selector = InstructionSelector(program, target)

    def mark(block: Block) -> str | None:
        place = selector.place_of(block) or target.scalar
        return f"{place if isinstance(place, Link) else place.name} on {place.pipe}" if place else None

    summary = summarize(program, marks=mark)
    copies = {}
    for name, moved in summary.copies.items():
        if own := {str(link): count for ends, count in moved.items() if (link := target.link(*ends.split("->")))}:
            copies[name] = own
    return replace(summary, copies=copies)
