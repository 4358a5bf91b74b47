"""Orders the axes of a value with symbolic sizes as its only reader runs through them.

Attention's result is then stored as batch x length x heads, and the next kernel takes batch x length for one size.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from tilewright.auto.offers import Order
from tilewright.graph.fusion import KernelNests
from tilewright.graph.stages import Stage
from tilewright.graph.values import Graph, Routine, Value
from tilewright.ir.expr import Load


def reading_orders(
    graph: Graph, kernels: Sequence[KernelNests | Routine], stored: Collection[Value]
) -> dict[Value, Order]:
    """Returns the orders that differ from the plain ones. Each keeps the last axis, and so the writer's vectors."""
    formulas = [nests for nests in kernels if not isinstance(nests, Routine)]
    results = {nests[-1].root.value for nests in formulas}.difference(stored)
    results.difference_update(value for each in kernels if isinstance(each, Routine) for value in each.inputs)
    wanted: defaultdict[Value, set[Order]] = defaultdict(set)
    for stage in (stage for nests in formulas for nest in nests for stage in nest.stages):
        for load in stage.loads:
            if (value := graph.values[load.buffer.name]) in results and any(n.terms for n in value.shape):
                wanted[value].add(_order(stage, value, load))
    only = {value: orders.pop() for value, orders in wanted.items() if len(orders) == 1}
    return {value: order for value, order in only.items() if order != tuple(sorted(order)) and order[-1] == max(order)}


def _order(stage: Stage, value: Value, load: Load) -> Order:
    """Sorts a value's axes by the first of a stage's loops that moves along each."""
    loops = [*stage.value.axes, *stage.value.steps]
    indices = [load.indices[int(name[1:])] for name in value.axes]
    depths = [next((n for n, loop in enumerate(loops) if loop in at.variables), -1) for at in indices]
    return tuple(sorted(range(len(depths)), key=depths.__getitem__))
