"""Writes a kernel's result over an operand that nothing needs afterwards, as in `residual += branch`.

The lines that the kernel writes are then those that it has just read, so half as many pass through the caches.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.graph.arena import lifetimes
from tilewright.graph.plan import PlannedCall, Stored
from tilewright.graph.values import Graph, Value
from tilewright.ir.expr import Load
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Store, read_by, written_by
from tilewright.ir.substitute import replace_loads
from tilewright.targets.cpu import Cpu


def with_results_in_place(graph: Graph, steps: Sequence[PlannedCall], outputs: Collection[Value]) -> list[PlannedCall]:
    """Gives a result that has a rounded copy the memory of an operand, where one is free."""
    if not isinstance(graph.target, Cpu):  # a GPU's kernels with several results are several kernels side by side
        return list(steps)
    kept = {*outputs, *(value for loop in graph.loops for value in (*loop.beginnings, *loop.ends))}
    kept.update(value for step in steps for value, _ in step.wholes)
    lives = lifetimes([step.operands for step in steps])
    fresh: set[Stored] = set()  # what a loop over the batch computes again for each part
    homes: dict[Stored, Stored] = {}

    def is_free(operand: Stored, number: int) -> bool:
        """Says whether a step is the last to use an operand, which is computed anew before each run of the step."""
        value, guard = operand[0], steps[number].guard
        is_private = value.formula is not None and not value.is_constant and value not in kept
        is_renewed = value.guard == guard and (not guard or operand in fresh)
        return is_private and is_renewed and lives[operand].stop == number + 1

    found = []
    for number, step in enumerate(steps):
        if step.wholes or not fresh.isdisjoint(step.operands):
            fresh.update(own for own in step.operands if own[0].guard and lives[own].start == number)
        call = step.call
        named = dict(zip(call.named, step.operands, strict=True))
        written = written_by(*call.program.body)
        result, *copies = [name for name in named if name in written] or [""]
        if copies and not step.is_routine and named[result][0] not in kept:
            for name in (name for name, own in named.items() if own[1] == named[result][1] and is_free(own, number)):
                if program := _updating(call.program, name, result):
                    old = named.pop(name)
                    homes[named[result]] = homes.get(old, old)
                    call = replace(call, program=program, values=tuple(call.named[own] for own in named))
                    break
        found.append(replace(step, call=call, operands=tuple(homes.get(own, own) for own in named.values())))
    return found


def _updating(program: Program, operand: str, result: str) -> Program | None:
    """Returns a program that finds an operand in its result's array, if each element is only read to overwrite it."""
    old, new = program.buffers[operand], program.buffers[result]
    stores = find(Store, program)
    if (old.shape, old.dtype) != (new.shape, new.dtype) or old == new:
        return None
    match [store for store in stores if store.buffer == new or operand in read_by(store)]:
        case [store] if {load for load in find(Load, store) if load.buffer == old} == {Load(old, store.indices)}:
            body = tuple(replace_loads(node, operand, lambda load: Load(new, load.indices)) for node in program.body)
            return replace(program, body=body, parameters=tuple(p for p in program.parameters if p.name != operand))
    return None
