"""Defines `hold_in_scalar`, which keeps an element out of its array while an iteration works on it."""

from dataclasses import replace

from tilewright.analysis.uninitialized import uncovered_instance
from tilewright.ir.accesses import accesses
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load, can_fail
from tilewright.ir.index import has_data
from tilewright.ir.names import Names
from tilewright.ir.nests import own_iterators
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Store, jumps_out, temporaries_of
from tilewright.ir.substitute import bound_conditions, replace_accesses
from tilewright.schedule.edits import decompose_inits
from tilewright.schedule.handles import find_buffer, find_loop, refusal, require_initialized
from tilewright.schedule.steps import ScheduleState, primitive


def hold_in_scalar(program: Program, loop: str, buffer: str) -> tuple[Program, str]:
    """Keeps the one element of a buffer that an iteration uses in a scalar, until the iteration's last block stores it.

    Returns the scalar, which starts as the element if that may be read before it is written.

    Before:
        for i in range(4):
            for k in range(6):
                Y[i] += X[i, k]
            Y[i] = max(Y[i], 0)

    After s.hold_in_scalar("i", "Y"):
        for i in range(4):
            Y_scalar = tw.alloc((), "float32")
            Y_scalar = Y[i]  # Y_scalar
            for k in range(6):
                Y_scalar += X[i, k]  # Y
            Y[i] = max(Y_scalar, 0.0)  # Y_1
    """
    action = f"hold an element of {buffer} in a scalar in loop {loop}"
    source = find_buffer(program, buffer)
    program = decompose_inits(
        program, [block.name for block in find(Block, find_loop(program, loop).node) if block.init]
    )
    site = find_loop(program, loop)
    *earlier, last = site.node.body
    elements = {access.element for access in site.accesses if access.buffer == source}
    if not isinstance(last, Block) or not last.store or last.store.buffer != source or bound_conditions(last):
        raise refusal(action, site, f"It must end with a block that always stores to {buffer}.")
    if len(site.path) > len(site.scope):
        raise refusal(action, site, "The loop must not lie inside a block.")
    element, *others = elements
    if others or any(map(has_data, element.indices)) or source in temporaries_of(site.node):
        raise refusal(action, site, f"An iteration must use one fixed element of {buffer}, which exists outside it.")
    if can_fail(site.node) or jumps_out(*earlier):
        raise refusal(action, site, "A jump or a run-time check might keep the element from being stored.")
    names = Names(program)
    scalar = Load(Buffer(names.value(f"{buffer}_scalar"), source.dtype, ()), ())
    value = replace_accesses(last.store.value, buffer, lambda _: scalar)
    body = (
        *(replace_accesses(node, buffer, lambda _: scalar) for node in earlier),
        replace(last, body=(replace(last.store, value=value),)),
    )
    held = replace(site.node, body=body, temporaries=(*site.node.temporaries, scalar.buffer))
    found = [each for each in accesses([held], replace(site.context, certain=True)) if each.buffer == scalar.buffer]
    writes = [access for access in found if access.write and access.exact]
    if any(not access.write and uncovered_instance(access, writes, {}) is not None for access in found):
        start = Store(scalar.buffer, (), element)
        iterators = own_iterators([*site.axes, *site.node.axes])
        held = replace(
            held, body=(Block(names.block(scalar.buffer.name), iterators, (start,), origin=last.origin), *body)
        )
    program = site.replaced(held)
    require_initialized(program, [buffer], site, action)
    return program, scalar.buffer.name


class ElementSteps(ScheduleState):
    """The methods of `Schedule` that keep an element in a scalar."""

    hold_in_scalar = primitive(hold_in_scalar)
