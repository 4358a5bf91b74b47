"""Divides a program with sizes that depend on data into sections, in each of which every size is a constant symbol.

A *measured* size is declared like a temporary without axes, gets its value from a `Measure`, and is read as a variable.
A buffer whose shape uses it has room for the current value, and keeps its elements when its first axis changes.

The statements that measure or that jump away are the program's *outline*, and are never rearranged. Between them lie
the sections, which are normalized and scheduled as programs of their own, where measured sizes are ordinary ones.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import INT64
from tilewright.ir.names import taken_names
from tilewright.ir.node import contains
from tilewright.ir.program import Program, Size
from tilewright.ir.sections import section_program, shared_buffers
from tilewright.ir.stmt import (
    Body,
    Loop,
    Measure,
    Stmt,
    While,
    bodies,
    header,
    jumps_out,
    map_bodies,
    touched_by,
    variables_of,
)


def size_variable(name: str) -> Buffer:
    """Returns the temporary that declares a measured size."""
    return Buffer(name, INT64, ())


def is_in_outline(node: Stmt) -> bool:
    """Tells whether a statement of a program with measured sizes lies outside its sections."""
    return contains(Measure, node) or jumps_out(node)


def _parts(body: Body) -> Iterator[tuple[Body, bool]]:
    """Cuts a body into statements of the outline, and runs of the others. Each comes with whether it is a section.

    A run without loops has nothing to schedule, and is not one.
    """
    for is_outline, nodes in groupby(body, is_in_outline):
        run = tuple(nodes)
        if is_outline:
            yield from (((node,), False) for node in run)
        else:
            yield run, any(contains(Loop, node) for node in run)


def has_sections(body: Body) -> bool:
    """Tells whether any section lies in a body."""
    return any(is_section for _, is_section in _leaves(body))


def _leaves(body: Body) -> Iterator[tuple[Body, bool]]:
    """Yields the parts of a body at all depths, with only the headers of the outline's statements."""
    for run, is_section in _parts(body):
        if is_in_outline(run[0]):
            yield (header(run[0]),), False
            yield from (leaf for inner in bodies(run[0]) for leaf in _leaves(inner))
        else:
            yield run, is_section


def map_sections(whole: Program, change: Callable[[Program, Sequence[Loop]], Program]) -> Program:
    """Changes each section as a program of its own, given the loops of the outline around it."""
    shared = shared_buffers([run for run, _ in _leaves(whole.body)])
    values, blocks = map(set, taken_names(whole))

    def changed(run: Body, own: list[Buffer], loops: Sequence[Loop]) -> Body:
        """Changes a section. The temporaries that it alone uses are replaced in `own`."""
        used = [whole.buffers[name] for name in sorted(touched_by(*run))]
        private = [buffer for buffer in own if buffer in used and buffer.name not in shared]
        part = section_program(whole, run, private)
        needed = variables_of((*run, *(extent for buffer in part.buffers.values() for extent in buffer.shape)))
        sizes = (Size(name, hint) for name, hint in whole.measured.items() if name in needed)
        part = replace(part, sizes=(*whole.sizes, *sizes))
        own_values, own_blocks = taken_names(part)
        part = change(replace(part, reserved=(values - own_values, blocks - own_blocks)), loops)
        for taken, new in zip((values, blocks), taken_names(part), strict=True):
            taken |= new
        own[:] = [*(buffer for buffer in own if buffer not in private), *part.temporaries]
        return part.body

    def visit(node: Any, own: list[Buffer], loops: Sequence[Loop]) -> Any:
        """Changes the sections in a statement. `own` has the temporaries that are not kept from an earlier pass."""
        declares = hasattr(node, "temporaries") and (isinstance(node, Program | Loop) or bool(node.temporaries))
        inner = list(node.temporaries) if declares else [] if isinstance(node, While) else own
        loops = [*loops, node] if isinstance(node, Loop) else loops

        def in_body(body: Body) -> Body:
            result: list[Stmt] = []
            for run, is_section in _parts(body):
                if is_in_outline(run[0]):
                    result.append(visit(run[0], inner, loops))
                else:
                    result += changed(run, inner, loops) if is_section else run
            return tuple(result)

        node = map_bodies(node, in_body)
        if isinstance(node, While):
            own += inner
        return replace(node, temporaries=tuple(inner)) if declares else node

    result: Program = visit(whole, [], ())
    return result
