"""Lists the layouts that a kernel could use for its arrays, each set with the kernel's estimated time."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Generic, TypeVar

from tilewright.analysis.contractions import block_contraction
from tilewright.auto import cost
from tilewright.auto.context import Planner
from tilewright.auto.cpu.contractions import tensorized_cycles
from tilewright.auto.cpu.partial_sums import outer_sum
from tilewright.auto.cpu.points import point_cycles
from tilewright.auto.gpu.layout_costs import gpu_cycles
from tilewright.auto.options import DEFAULTS
from tilewright.ir.accesses import Access, accesses, program_context
from tilewright.ir.expr import Select, is_affine
from tilewright.ir.nests import axes_of, nest, perfect_nest
from tilewright.ir.node import rewrite
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Stmt, Store, touched_by
from tilewright.ir.substitute import bound_store, transposed
from tilewright.schedule.schedule import Schedule
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu
from tilewright.targets.gpu import Gpu

Order = tuple[int, ...]
"""An array's axes, from the one with the longest stride."""

K = TypeVar("K", bound=Hashable)

_MIN_EXTENT = 8
"""No layout is offered for a shorter loop to run along the vectors."""
_MIN_INSTANCES = 1 << 12
"""A kernel that does less takes its arrays as they are, except on a GPU, where any conversion costs a launch."""
_DOUBT = 1.03
"""An estimate has to be this much better to count against the order that arrays were given in."""


@dataclass(frozen=True)
class Offer(Generic[K]):
    """Holds an order of axes for each of a kernel's arrays, and the time that the kernel would take with those."""

    cycles: float
    orders: Mapping[K, Order]


def offers_of(program: Program, target: Target, frozen: Collection[str], movable: Collection[str]) -> list[Offer[str]]:
    """Lists a program's offers. The first keeps the `movable` arrays as they are, and the others vectorize a loop.

    An accelerator's have no cycles yet, since only compiling each tells how its links and units fare.
    """
    planner = Planner(Schedule(program), target, frozenset(frozen), DEFAULTS)
    plain = {name: tuple(range(len(program.buffers[name].shape))) for name in movable}
    main = max(_stores(program), key=lambda site: planner.extent(*site.axes), default=None)
    options = [plain]
    if main and (not isinstance(target, Cpu) or _has_choice(planner, main)):
        options += (plain | orders for orders in _wanted_orders(planner, main, movable))
        if isinstance(target, Gpu):
            options = [orders | own for orders in options for own in _orders_of_factors(planner, main, plain)]
    options = [orders for n, orders in enumerate(options) if orders not in options[:n]]
    if isinstance(target, Accelerator):
        return [Offer(0, orders) for orders in options]
    costs = (
        _cycles(replace(planner, schedule=Schedule(_permuted(program, orders)), _offsets={})) for orders in options
    )
    return [
        Offer(cycles * (1 if orders == plain else _DOUBT), orders)
        for cycles, orders in zip(costs, options, strict=True)
    ]


def _has_choice(planner: Planner, main: Site[Block]) -> bool:
    """Says whether other layouts might pay on a CPU. Partial sums stay in registers only if rows are read in place."""
    return planner.extent(*main.axes) >= _MIN_INSTANCES and not outer_sum(planner, bound_store(main.node))


def _permuted(program: Program, orders: Mapping[str, Order]) -> Program:
    """Transposes arrays, just for estimates: borders are taken to exist, and parameters keep their old shapes."""
    for name, order in orders.items():
        program = transposed(program, name, order)
    results = [buffer.name for buffer in program.arguments if buffer.name in orders]
    program = replace(program, body=tuple(_in_order_of_result(node, results) for node in program.body))
    return rewrite(program, lambda n: n.then if isinstance(n, Select) and is_affine(n.condition) else n)


def _in_order_of_result(root: Stmt, results: Collection[str]) -> Stmt:
    """Orders a nest's outer loops as the axes of its result are, as a model's kernel will have them.

    A variable that is declared in these loops gets its layout from their order.
    """
    match perfect_nest(root):
        case [*outer, last], [*_, Block(store=Store() as store) as block] if store.buffer.name in results:
            if last.temporaries and not any(loop.temporaries for loop in outer):
                places = {name: n for n, at in enumerate(bound_store(block).indices) for name in at.variables}
                *axes, inner = sorted(axes_of([*outer, last]), key=lambda axis: places.get(axis.name, -1))
                return nest(axes, replace(last, axes=(inner,)))[0]
    return root


def _cycles(planner: Planner) -> float:
    """Estimates the time of a program, if each of its blocks gets the loops that suit it best."""
    target = planner.target
    blocks = _stores(planner.program)
    if isinstance(target, Gpu):
        return sum(gpu_cycles(planner, site) for site in blocks)
    tiled = {site.node.name: tensorized_cycles(planner, site) for site in blocks}
    plain = [site for site in blocks if not tiled[site.node.name]]
    computing = sum(point_cycles(planner, site) * planner.extent(*site.axes) for site in plain)
    if len(plain) == len(blocks):
        size = sum(planner.bytes(b) for b in planner.program.arguments if b.name in touched_by(*planner.program.body))
        source = cost.source_level(target, size)
        computing = cost.overlapped(computing, size / source.bytes_per_cycle, source)
    return sum(filter(None, tiled.values())) + cost.shared_cycles(target, computing)


def _stores(program: Program) -> list[Site[Block]]:
    return [site for site in sites(program, Block) if site.node.store and site.loops]


def _wanted_orders(planner: Planner, main: Site[Block], movable: Collection[str]) -> Iterator[dict[str, Order]]:
    """Yields orders for each loop that might be vectorized.

    An array without it ends in its longest reducing axis. If that is short, as an image's colours are, it may stay.
    """
    found = accesses(planner.program.body, program_context(planner.program))
    linked = _linked_axes(planner, found)
    written = bound_store(main.node).target.variables
    written |= {axis.name for access in main.accesses if access.write for axis in access.private_axes}
    steps = sorted((axis for axis in main.axes if axis.name not in written), key=lambda axis: -planner.extent(axis))
    lanes = [axis for axis in main.axes if axis.name in written and planner.extent(axis) >= _MIN_EXTENT]
    if steps:
        alike = {_role(main, axis.name): axis for axis in lanes}
        densest = planner.by_stride(bound_store(main.node).value, (axis.name for axis in lanes))[-1:]
        lanes = [axis for axis in lanes if axis in alike.values() or axis.name in densest]
    if isinstance(planner.target, Gpu):  # whose threads may also share a reduction
        lanes += steps[:1]
    long_steps = [axis for axis in steps if planner.extent(axis) >= _MIN_EXTENT]
    for axis, ends in product(lanes, (steps, long_steps)):
        orders = {}
        for name in movable:
            axes = range(len(planner.program.buffers[name].shape))
            own = (n for loop in (axis, *ends) for n in axes if (name, n) in linked[loop.name])
            if (last := next(own, None)) is not None:
                orders[name] = (*(n for n in axes if n != last), last)
        yield orders


def _orders_of_factors(planner: Planner, main: Site[Block], plain: Mapping[str, Order]) -> list[dict[str, Order]]:
    """Lists the ways to store the factors of a product whatever its result's layout is, as a GPU allows.

    Each stays as it is, or ends in the axis of the longest reducing loop. Other blocks have just one way.
    """
    contraction = block_contraction(main)
    ways: list[dict[str, Order]] = [{}]
    if contraction and contraction.is_two_sided:
        depth = max((axis for axis in main.axes if axis.name in contraction.reducing), key=planner.extent).name
        for load in (load for load in contraction.operands if load.buffer.name in plain):
            order = plain[load.buffer.name]
            deep = tuple(sorted(order, key=lambda axis: depth in load.indices[axis].variables))
            ways = [way | {load.buffer.name: own} for way in ways for own in dict.fromkeys([order, deep])]
    return ways


def _role(site: Site[Block], name: str) -> frozenset[object]:
    """Returns what is equal for loops that index the same operands in the same way, and so are worth the same."""
    return frozenset((a.buffer.name, len(n.variables)) for a in site.accesses for n in a.indices if name in n.variables)


def _linked_axes(planner: Planner, found: Sequence[Access]) -> dict[object, set[object]]:
    """Returns, for each loop, all the loops and the axes of arrays that go along with it."""
    linked: dict[object, set[object]] = {name: {name} for access in found for name in access.context.names}
    for access in found:
        for position, value in enumerate(access.indices):
            moving = (axis for axis in access.context.axes if value.coefficient(axis.name))
            # In a window, the loop over the results counts.
            if loop := max(moving, key=planner.extent, default=None):
                place = access.buffer.name, position
                group = linked[loop.name] | linked.get(place, {place})
                linked |= dict.fromkeys(group, group)
    return linked
