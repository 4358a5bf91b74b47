"""What a report says about a program on an accelerator."""

from dataclasses import replace

from tilewright.analysis.summary import Summary, summarize
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block
from tilewright.lower.accelerator.instructions import Selector
from tilewright.targets.accelerator import Accelerator, Link


def summarize_on_units(program: Program, target: Accelerator) -> Summary:
    """Each nest is marked with its unit or its link, and only the copies along links count as traffic."""
    selector = Selector(program, target)

    def mark(block: Block) -> str | None:
        place = selector.place_of(block) or target.scalar
        return f"{place if isinstance(place, Link) else place.name} on {place.pipe}" if place else None

    summary, copies = summarize(program, marks=mark), {}
    for name, moved in summary.copies.items():
        if own := {str(link): count for ends, count in moved.items() if (link := target.link(*ends.split("->")))}:
            copies[name] = own
    return replace(summary, copies=copies)
