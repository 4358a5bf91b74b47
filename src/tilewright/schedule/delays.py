"""Defines `recompute_previous`, which removes a variable that only hands a value to the next iteration."""

from dataclasses import replace

from tilewright.ir.expr import can_fail, conjuncts, less, select
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.nests import own_iterators
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Loop, Store, jumps_out, read_by, written_by
from tilewright.ir.substitute import replace_loads, substitute
from tilewright.schedule.edits import bind_all_to_loops
from tilewright.schedule.handles import find_block, refusal
from tilewright.schedule.steps import ScheduleState, primitive


def is_delay(block: Block, loop: Loop) -> bool:
    """Tells whether a block of a loop's body always sets a variable, and alone, from what the loop does not change."""
    store = block.store
    if not store or store.indices or block.domain or block.predicate or block.init or can_fail(store):
        return False
    is_alone = sum(store.buffer.name in written_by(node) for node in loop.body) == 1
    is_plain = len(loop.axes) == 1 and not read_by(*loop.axes) and not jumps_out(loop)
    return (
        is_alone and is_plain and store.buffer not in loop.temporaries and read_by(store).isdisjoint(written_by(loop))
    )


def recompute_previous(program: Program, block: str) -> tuple[Program, None]:
    """Computes again what a block has left in a variable for the next iteration, so that no iteration waits for it.

    Before:
        last = X[0]
        for i in range(8):
            Y[i] = X[i] - last
            last = X[i]

    After s.recompute_previous("last_1_1"):
        ...
            Y[i] = X[i] - (X[i - 1] if i >= 1 else last_1)  # Y
        last_1 = X[7]  # last_1_1
    """
    site = find_block(program, block)
    outer = site.parent
    if not outer or not isinstance(outer.node, Loop) or not is_delay(site.node, outer.node):
        problem = (
            "It must be the only store to a variable in its loop, always run, and read nothing that the loop writes."
        )
        raise refusal(f"compute block {block} again", site, problem)
    loop: Loop = bind_all_to_loops(outer.node, outer.axes, deep=True)
    (axis,) = loop.axes
    (store,) = find(Store, loop.body[site.position])

    def at(iteration: Index) -> Expr:
        return substitute(store.value, {axis.name: iteration})

    previous = select(less(axis.start, index(axis.name)), at(index(axis.name) - 1), store.target)
    before = (replace_loads(node, store.buffer.name, lambda _: previous) for node in loop.body[: site.position])
    after = (replace_loads(node, store.buffer.name, lambda _: store.value) for node in loop.body[site.position + 1 :])
    final = replace(store, value=at(axis.stop - 1))
    last = Block(
        block, own_iterators(outer.axes), (final,), conjuncts(less(axis.start, axis.stop)), origin=store.origin
    )
    body = (*before, *after)
    return outer.replaced(*([replace(loop, body=body)] if body else []), last), None


class DelaySteps(ScheduleState):
    """The methods of `Schedule` that remove a dependence through a variable."""

    recompute_previous = primitive(recompute_previous)
