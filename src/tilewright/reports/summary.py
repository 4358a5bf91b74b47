"""Sums up a scheduled program for its report: its schedule tree and its copies."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from tilewright.analysis.counting import instance_count
from tilewright.ir.accesses import accesses, program_context
from tilewright.ir.expr import is_affine
from tilewright.ir.node import rewrite
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, If
from tilewright.lower.accelerator.instructions import InstructionSelector
from tilewright.lower.accelerator.packing import pack_frozen
from tilewright.lower.gpu.launches import with_kernels
from tilewright.reports.schedule_tree import schedule_tree
from tilewright.runtime.cuda.copies import moved_bytes
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.targets.accelerator import Accelerator, Link
from tilewright.targets.base import Target


def summarize(
    program: Program, target: Target, library: object, frozen: Collection[str]
) -> tuple[str, dict[str, dict[str, int]]]:
    """Returns a program's schedule tree, and the bytes that each copy block reads by its source and destination."""
    if isinstance(library, CudaLibrary):
        program = with_kernels(program)
        transfers = {each.name: {each.link: moved_bytes(each, program.hints)} for each in library.transfers}
        return schedule_tree(program, library.transfers), transfers | _copied_bytes(program)
    if isinstance(target, Accelerator):
        program, _ = pack_frozen(program, frozen)
        marks = partial(_unit_of, InstructionSelector(program, target), target)
        return schedule_tree(program, marks=marks), _along_links(_copied_bytes(program), target)
    return schedule_tree(program), _copied_bytes(program)


def _unit_of(selector: InstructionSelector, target: Accelerator, block: Block) -> str | None:
    place = selector.place_of(block) or target.scalar
    return f"{place if isinstance(place, Link) else place.name} on {place.pipe}" if place else None


def _along_links(copies: Mapping[str, Mapping[str, int]], target: Accelerator) -> dict[str, dict[str, int]]:
    """Keeps the copies that one of an accelerator's links carries, by that link's name."""
    found: dict[str, dict[str, int]] = {}
    for name, moved in copies.items():
        for ends, count in moved.items():
            if link := target.link(*ends.split("->")):
                found.setdefault(name, {})[str(link)] = count
    return found


def _copied_bytes(program: Program) -> dict[str, dict[str, int]]:
    """Counts the bytes that each copy block reads. Of two versions, it counts the usual one."""
    program = rewrite(
        program, lambda n: replace(n, otherwise=()) if isinstance(n, If) and not is_affine(n.condition) else n
    )
    moved: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for access in accesses(program.body, program_context(program)):
        block = access.context.block
        if block and block.copy and block.store and not access.write:
            link = f"{access.buffer.memory}->{block.store.buffer.memory}"
            moved[block.name][link] += instance_count(access.context, program.hints) * access.buffer.dtype.itemsize
    return {name: dict(+links) for name, links in moved.items()}
