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
from tilewright.ir.stmt import Store, read_by
from tilewright.ir.substitute import replace_loads


def with_results_in_place(graph: Graph, steps: Sequence[PlannedCall], outputs: Collection[Value]) -> list[PlannedCall]:
    """Gives the first result of each kernel that has two the memory of an operand, where one is free."""
    kept = {*outputs, *(value for loop in graph.loops for value in (*loop.beginnings, *loop.ends))}
    kept.update(value for step in steps for value, _ in step.wholes)
    lives = lifetimes([step.operands for step in steps])
    fresh: set[Stored] = set()  # what a loop over the batch computes again for each part
    homes: dict[Stored, Stored] = {}
    found = []
    for number, step in enumerate(steps):
        if step.wholes or not fresh.isdisjoint(step.operands):
            fresh.update(own for own in step.operands if own[0].guard and lives[own].start == number)
        named = dict(zip(step.call.named, step.operands, strict=True))
        if "Y1" in named and not step.is_routine and named["Y0"][0] not in kept:
            for name, operand in named.items():
                value, order = operand
                is_free = value.formula is not None and not value.is_constant and value not in kept
                is_last = lives[operand].stop == number + 1 and value.guard == step.guard
                is_due = is_free and is_last and (not step.guard or operand in fresh) and order == named["Y0"][1]
                if is_due and (program := _updating(step.call.program, name, "Y0")):
                    homes[named["Y0"]] = homes.get(operand, operand)
                    values = tuple(each for own, each in step.call.named.items() if own != name)
                    operands = tuple(each for own, each in named.items() if own != name)
                    step = PlannedCall(replace(step.call, program=program, values=values), operands, step.guard)
                    break
        found.append(replace(step, operands=tuple(homes.get(own, own) for own in step.operands)))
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
