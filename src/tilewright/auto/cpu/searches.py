"""Makes searches stop at their first hit, and test a few vectors at a time until then."""

from tilewright.auto.context import Declined, Planner
from tilewright.auto.cpu.strides import coalesce
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Junction, Select
from tilewright.ir.names import defined_names
from tilewright.ir.node import contains
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Loop, jumps_out
from tilewright.ir.substitute import bound_store
from tilewright.lower.vectorize.loops import CHAINS, NARROWEST_VECTOR
from tilewright.lower.vectorize.obstacles import statement_obstacle

_SERIAL_ROUNDS = 2
"""Threads search a long array in rounds. The first few run on one thread, which is faster if a hit comes early."""


def speed_up_searches(planner: Planner) -> None:
    """Handles `any`, `all`, the position of a hit or an extreme, and loops that only look for a place to break."""
    for name in [site.node.name for site in sites(planner.program, Loop, _is_search)]:
        with planner.attempt():
            test = planner.loop(_look_ahead(planner, name))
            if any(planner.stride(access.element, test.node.name) > 1 for access in test.accesses):
                raise Declined("its elements are not consecutive")
    for name in [site.node.name for site in sites(planner.program, Block, _may_settle)]:
        with planner.attempt():
            _stop_early(planner, name)


def _is_search(loop: Loop) -> bool:
    return jumps_out(loop) and not any(contains(Loop, node) for node in loop.body)


def _may_settle(block: Block) -> bool:
    if not block.store or block.store.buffer.dtype == BOOL:
        return bool(block.store) and any(iterator.kind != "spatial" for iterator in block.iterators)
    reduction = reduction_of(block.store)
    return bool(reduction and reduction.combiner == "min" and isinstance(reduction.term, Select))


def _stop_early(planner: Planner, block: str) -> None:
    """Turns a reduction into a search, if it runs along its operands and is long."""
    site = planner.block(block)
    store = bound_store(site.node)
    loops = [loop.name for loop in site.private_loops]
    reducing = [name for name in loops if name not in store.target.variables]
    if planner.is_finished(block) or not reducing or loops[-len(reducing) :] != reducing:
        raise Declined("its reduction is not innermost")
    if planner.by_stride(store.value, loops)[-1] != loops[-1]:
        raise Declined("vectors should run across the searches")
    if isinstance(store.value, Junction):
        planner.schedule.expose_reductions(reducing[0])
    coalesce(planner, reducing)
    name = planner.schedule.stop_early(reducing[0])
    _look_ahead(planner, name)
    planner.note(f"Loop {name} stops at its first hit.")


def _look_ahead(planner: Planner, name: str) -> str:
    """Tests runs of decreasing sizes, and returns the loop of the last test.

    These are runs for all threads, for a few vectors, and for one small vector if the elements are narrow.
    """
    site = planner.loop(name)
    target = planner.target
    itemsize = _itemsize(site)
    sizes = {CHAINS * target.vector_bytes // itemsize: 0}
    if max(sizes) > CHAINS * NARROWEST_VECTOR:
        sizes[NARROWEST_VECTOR] = 0
    if target.threads > 1 and all(planner.extent(*each.context.axes) == 1 for each in site.path):
        sizes[target.threads * target.caches[1] // itemsize] = _SERIAL_ROUNDS
    (axis,) = site.node.axes
    is_open = bool(axis.extent.variables & planner.program.hints.keys())
    wanted = [size for size, after in sizes.items() if is_open or planner.extent(axis) >= 2 * size * max(after, 1)]
    if not wanted:
        raise Declined("it is short")
    blocks = defined_names(planner.program)[1]
    for size in sorted(wanted, reverse=True):
        test = planner.schedule.look_ahead(name, size, sizes[size])
        if reason := statement_obstacle(planner.loop(test).node, [test]):
            raise Declined(reason)
        planner.schedule.vectorize(test)
    planner.finish(*defined_names(planner.program)[1] - blocks)
    planner.note(f"Loop {name} tests {min(wanted)} or more iterations at once, and skips them unless one leaves it.")
    return test


def _itemsize(site: Site[Loop]) -> int:
    """Returns the size of the widest elements that a loop runs through."""
    moving = (access for access in site.accesses if site.node.name in access.element.variables)
    return max((access.buffer.dtype.itemsize for access in moving), default=8)
