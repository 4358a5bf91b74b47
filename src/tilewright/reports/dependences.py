"""Listing a program's dependences in the user's terms: between which lines, and carried by which loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from tilewright.analysis.dependences import Pair, differ, pairs, precedes
from tilewright.ir.accesses import Access, accesses, program_context
from tilewright.ir.expr import equal, less
from tilewright.ir.index import has_data, index
from tilewright.ir.program import Program

_MAX_PAIRS = 600


@dataclass(frozen=True)
class DependenceLine:
    """Describes one dependence in words, as a line of the report."""

    kind: str
    """`flow`, `anti`, `output` or `reduction`."""
    array: str
    source: str
    sink: str
    loop: str | None
    """The loop that carries it, or None if it lies within one iteration."""
    distance: str

    def __str__(self) -> str:
        how = f"carried by {self.loop}, {self.distance}" if self.loop else "in the order of the statements"
        return f"{self.kind:10}{self.array}, from {self.source} to {self.sink}, {how}"


def dependence_lines(program: Program) -> list[str]:
    """Returns a line for each dependence, and then lists the loops that carry none or only reductions."""
    found = accesses(program.body, program_context(program))
    candidates = pairs([access for access in found if not access.context.init], 0)
    listed = dict.fromkeys(each for pair in islice(candidates, _MAX_PAIRS) for each in _between(pair))
    lines = [str(each) for each in listed if each.loop or each.kind == "flow"]
    if next(candidates, None):
        return [*lines, f"Only the first {_MAX_PAIRS} pairs of accesses are listed."]
    carriers = {each.loop for each in listed}
    reducing = carriers - {each.loop for each in listed if each.kind != "reduction"}
    loops = dict.fromkeys(name for access in found for name in access.context.names if not name.endswith("'"))
    for verdict, names in ("carry none", loops.keys() - carriers), ("carry only reductions", reducing):
        if in_order := [name for name in loops if name in names]:
            lines.append(f"Loops that {verdict}: {', '.join(in_order)}")
    return lines


def _location(access: Access) -> str:
    origin, block = access.context.origin, access.context.block
    return f"line {origin.line}" if origin else block.name if block else "the program"


def _between(pair: Pair) -> Iterator[DependenceLine]:
    first, second = pair.first, pair.second
    if pair.commutes(False):
        kind = "reduction"
    elif not second.write or (first.write and second.accumulates):
        kind = "flow"
    else:
        kind = "output" if first.write else "anti"
    both = zip(first.context.names, second.context.names, strict=False)
    names = [name for name, _ in takewhile(lambda both: both[0] == both[1], both)]
    here = [index(name) for name in names]
    there = pair.primed_time(here)
    ends = first.buffer.name, _location(first), _location(second)
    for depth, name in enumerate(names):
        carries = [*map(equal, here[:depth], there[:depth]), less(here[depth], there[depth])]
        if name in pair.shared or not (example := pair.conflict(*carries)):
            continue
        steps = [example.distance(each) for each in names]
        distance = f"at the distance ({', '.join(map(str, steps))})"
        if any(map(has_data, (*first.indices, *second.indices))):
            distance = "possibly, since an index depends on data"
        elif pair.conflict(*carries, differ(there, [a + step for a, step in zip(here, steps, strict=True)])):
            distance = "at various distances"
        yield DependenceLine(kind, *ends, "a while loop" if name.endswith("'") else name, distance)
    order = precedes(first.context.time, pair.primed_time(second.context.time))
    if ends[1] != ends[2] and pair.conflict(order, *map(equal, here, there)):
        yield DependenceLine("flow" if kind == "reduction" else kind, *ends, None, "")
