"""The movement scheduler: the order, vectors and threads of a copy block's own loops."""

from tilewright.auto.planner import FORK_CYCLES, Planner
from tilewright.ir.buffer import REGISTER
from tilewright.ir.expr import Load
from tilewright.ir.nests import axes_of
from tilewright.ir.node import find
from tilewright.ir.stmt import Loop

_COPIED_BYTES_PER_CYCLE = 8


def schedule_copy(planner: Planner, block: str) -> None:
    s, site = planner.schedule, planner.block(block)
    store = site.node.store
    loops: list[Loop] = []
    assert store
    for outer in site.scope[-2::-1]:
        if not isinstance(outer.node, Loop) or len(outer.node.body) > 1:
            break
        loops.insert(0, outer.node)
    planner.finished.add(block)
    if not loops:
        return
    *others, last = (loop.name for loop in loops)
    sources = find(Load, site.context.inside(site.node).resolve(store.value))
    if REGISTER in (store.buffer.memory, *(load.buffer.memory for load in sources)):
        for name in others:
            s.unroll(name)
        s.vectorize(last)
        return
    # Reading in the source's order keeps its prefetching going; the destination is small or written just once.
    ordered = sorted(others, key=lambda name: -max((planner.stride(load, name) for load in sources), default=0))
    if ordered != others and all(planner.stride(load, last) <= 1 for load in sources):
        s.reorder(*ordered)
        others = ordered
    s.vectorize(last)
    cycles = planner.extent(*axes_of(loops)) * store.buffer.dtype.itemsize / _COPIED_BYTES_PER_CYCLE
    if others and len(site.loops) == len(loops) and planner.target.threads > 1 and cycles > 3 * FORK_CYCLES:
        count = next(
            (
                n
                for n in range(1, len(others))
                if planner.extent(*(planner.loop(o).node.axes[0] for o in others[:n])) >= 8 * planner.target.threads
            ),
            len(others),
        )
        s.parallel(s.fuse(*others[:count]) if count > 1 else others[0])
