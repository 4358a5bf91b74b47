"""Finds the accesses in a flat program that could see the unfinished total of a floating-point sum."""

from collections.abc import Iterable, Mapping

from tilewright.analysis.proofs import holds
from tilewright.ir.accesses import Access, Context, contexts, loads, own_accesses
from tilewright.ir.expr import Load, at_least
from tilewright.ir.index import index
from tilewright.ir.memoization import remembered
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import Node, find
from tilewright.ir.reductions import addends, term_of
from tilewright.ir.stmt import Axis, Loop, Stmt, Store, While, statements
from tilewright.lower.flatten import IntrinsicCall


def split_operands(call: IntrinsicCall) -> tuple[list[Load], list[Load]]:
    """Returns the elements that an intrinsic only adds to, and its other ones."""
    stores = [store for store in statements(call.intrinsic.meaning) if isinstance(store, Store)]
    totals = {store.buffer.name for store in stores} - {store.buffer.name for store in stores if not term_of(store)}
    totals = totals.difference(*map(other_accesses, stores))
    uses = list(zip(call.intrinsic.placeholders, call.elements, strict=True))
    others = [at for (name, _), at in uses if name not in totals]
    return [at for (name, _), at in uses if name in totals], [*others, *find(Load, *call.values)]


@remembered
def other_accesses(node: Node) -> Mapping[str, frozenset[Load]]:
    """Returns, by buffer, the elements that a statement reads or writes other than by adding to them."""
    if isinstance(node, Store):
        return _by_buffer(find(Load, *(addends(node) or (node.target, node.value))))
    if isinstance(node, IntrinsicCall):
        return _by_buffer(split_operands(node)[1])
    if not isinstance(node, Stmt):
        return _by_buffer(find(Load, node))
    return _by_buffer([load for child in node.children() for loads in other_accesses(child).values() for load in loads])


def _by_buffer(elements: list[Load]) -> dict[str, frozenset[Load]]:
    groups: dict[str, set[Load]] = {}
    for element in elements:
        groups.setdefault(element.buffer.name, set()).add(element)
    return {name: frozenset(group) for name, group in groups.items()}


def is_apart(first: Load, second: Load, moving: frozenset[str]) -> bool:
    """Tells whether two accesses to a buffer are to different elements, whatever the `moving` variables are."""
    pairs = zip(first.indices, second.indices, strict=True)
    return any((one - other).constant and one.variables.isdisjoint(moving) for one, other in pairs)


def watched_iterations(loop: Loop | While, total: Load, sizes: Iterable[str]) -> set[str]:
    """Says in which of a loop's iterations more than an addition may touch a total: first, last or any."""
    others = other_accesses(loop).get(total.buffer.name, ())
    moving = frozenset(axis.name for axis in find(Axis, loop)) if others else frozenset()
    if all(is_apart(other, total, moving) for other in others):
        return set()
    if isinstance(loop, While) or has_data_bounds(loop):
        return {"any"}
    (axis,) = loop.axes
    found: set[str] = set()
    ends = {"first": at_least(axis.start, index(axis.name)), "last": at_least(index(axis.name), axis.stop - 1)}
    for node, context in contexts(loop.body, Context(sizes=tuple(sizes)).counting(loop.axes)):
        for access in _other_accesses_of(node, context):
            if access.buffer == total.buffer and not is_apart(Load(access.buffer, access.indices), total, moving):
                known = access.context.ranges, access.context.conditions
                found.add(next((end for end, claim in ends.items() if holds(claim, *known)), "any"))
                if "any" in found:
                    return found
    return found


def _other_accesses_of(node: Stmt, context: Context) -> list[Access]:
    if isinstance(node, IntrinsicCall):
        return loads(context, *split_operands(node)[1])
    if isinstance(node, Store) and (rest := addends(node)):
        return loads(context, *rest)
    return own_accesses(node, context)
