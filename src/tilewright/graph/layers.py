"""Joins kernels that pass large values through windows, so that a CPU runs them a strip of rows at a time.

This comes after layouts are chosen, since those decide which axis the rows are.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tilewright.auto.fusion.policy import FusionPolicy
from tilewright.auto.offers import Order
from tilewright.graph.batches import Kernel, operands_of
from tilewright.graph.fusion import KernelNests
from tilewright.graph.stages import splitting_factor
from tilewright.graph.values import Graph, Value
from tilewright.ir.bounds import interval
from tilewright.ir.index import ZERO, has_data, index
from tilewright.targets.cpu import Cpu

LaidOut = tuple[Kernel, Mapping[Value, Order]]
"""A kernel, and the layouts that it uses."""


def join_layers(graph: Graph, kernels: Sequence[LaidOut], stored: Collection[Value]) -> list[LaidOut]:
    """Gives each kernel as many of those just before it as the fusion policy wants."""
    if not isinstance(graph.target, Cpu):
        return list(kernels)
    users = Counter(value for kernel, _ in kernels for value in operands_of(graph, kernel))
    pending = list(kernels)
    found = []
    while pending:
        best = kernel, orders = pending.pop()
        rest = count = len(pending)
        for position, (earlier, own) in reversed(list(enumerate(pending))):
            if not isinstance(kernel, list) or not isinstance(earlier, list):
                break
            if len(earlier) > 1 or len(kernel) + position > count:  # a chain has strips of its own
                break
            passed = earlier[0].root.value
            is_private = users[passed] == 2 and passed in orders and passed not in stored
            agrees = all(orders.get(value, order) == order for value, order in own.items())
            if not is_private or not agrees or passed.guard != kernel[-1].root.value.guard:
                break
            kernel, orders = [*earlier, *kernel], {**own, **orders}
            if not _pays(graph, kernel, orders):
                break
            if any(each.has_window for nest in kernel for each in nest.group.computations):
                best, rest = (kernel, orders), position
        found.append(best)
        del pending[rest:]
    return found[::-1]


def _pays(graph: Graph, nests: KernelNests, orders: Mapping[Value, Order]) -> bool:
    """Says whether the first of some nests gains by running in the strips of the last."""
    assert graph.target
    policy = FusionPolicy(graph.target, graph.sizes.typical_value)
    stages = [stage for nest in nests for stage in nest.stages]
    *passed, result = (nest.root.value for nest in nests)
    if result not in orders or not result.axes or any(n.terms for stage in stages for n in stage.value.shape):
        return False
    if any(splitting_factor(stage.value.axes, stage.formula) for stage in nests[0].stages):
        return False  # only a nest with one loop for each axis can be computed in parts
    name, extent = list(result.axes.items())[orders[result][0]]
    weights = sum(value.nbytes for value in operands_of(graph, nests) if value.is_constant)
    _, step = splitting_factor({name: extent}, *(stage.formula for stage in nests[-1].stages)) or (name, 1)
    height = step * policy.overlapped_height([value.buffer for value in passed], extent.offset // step, weights)
    needed = {result: (name, height)}
    for stage in reversed(stages if height else ()):
        name, rows = needed.get(stage.value, ("", 0))
        ranges = {**stage.value.ranges, name: (ZERO, index(rows - 1))}
        for load in (load for load in stage.loads if any(own.value.buffer == load.buffer for own in stages)):
            moving = [axis for axis, at in enumerate(load.indices) if name in at.variables and not has_data(at)]
            if not moving:
                return False
            axis = max(moving, key=lambda axis: load.buffer.shape[axis].offset)
            low, high = interval(load.indices[axis], ranges)
            needed[graph.values[load.buffer.name]] = f"i{axis}", int(high - low) + 1
    if passed[0] not in needed:
        return False
    name, rows = needed[passed[0]]
    if name == list(passed[0].axes)[orders[passed[0]][-1]]:  # the strips would cut its vectors short
        return False
    repeats = rows * extent.offset / height / passed[0].axes[name].offset
    return policy.recomputing_pays(passed[0].buffer, sum(stage.value.instances for stage in nests[0].stages), repeats)
