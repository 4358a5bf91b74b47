"""The layouts that a kernel would like its arrays to have, each set with what the kernel would then cost."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tilewright.auto import cost
from tilewright.auto.context import Planner
from tilewright.auto.cpu.contractions import tensorized_cycles
from tilewright.auto.cpu.points import point_cycles
from tilewright.auto.gpu.contractions import gpu_cycles
from tilewright.auto.options import DEFAULTS
from tilewright.ir.accesses import Access, accesses, program_context
from tilewright.ir.expr import Select, is_affine
from tilewright.ir.node import rewrite
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block
from tilewright.ir.substitute import transposed
from tilewright.schedule.schedule import Schedule
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu

Order = tuple[int, ...]
"""An array's axes, from the one with the longest stride."""

K = TypeVar("K", bound=Hashable)

_MIN_EXTENT = 8
_MIN_INSTANCES = 1 << 12
_DOUBT = 1.03
"""An estimate has to be this much better to count against the order that arrays were given in."""


@dataclass(frozen=True)
class Offer(Generic[K]):
    cycles: float
    orders: Mapping[K, Order]


def offers_of(program: Program, target: Target, frozen: Collection[str], movable: Collection[str]) -> list[Offer[str]]:
    """The first keeps the `movable` arrays as they are. Each other one has another loop run along the vectors."""
    planner = Planner(Schedule(program), target, frozenset(frozen), DEFAULTS)
    plain = {name: tuple(range(len(program.buffers[name].shape))) for name in movable}
    blocks = [site for site in sites(program, Block) if site.node.store and site.loops]
    main = max(blocks, key=lambda site: planner.extent(*site.axes), default=None)
    options = [plain]
    if main and planner.extent(*main.axes) >= _MIN_INSTANCES:
        options += (plain | orders for orders in _wishes(planner, main, movable))
    options = [orders for n, orders in enumerate(options) if orders not in options[:n]]
    costs = (
        _cycles(replace(planner, schedule=Schedule(_permuted(program, orders)), _offsets={})) for orders in options
    )
    return [
        Offer(cycles * (1 if orders is plain else _DOUBT), orders)
        for cycles, orders in zip(costs, options, strict=True)
    ]


def _permuted(program: Program, orders: Mapping[str, Order]) -> Program:
    """Just for estimates: borders are taken to be there already, and parameters keep their old shapes."""
    for name, order in orders.items():
        program = transposed(program, name, order)
    return rewrite(program, lambda n: n.then if isinstance(n, Select) and is_affine(n.condition) else n)


def _cycles(planner: Planner) -> float:
    estimate = gpu_cycles if isinstance(planner.target, Gpu) else _cpu_cycles
    return sum(estimate(planner, site) for site in sites(planner.program, Block) if site.node.store and site.loops)


def _cpu_cycles(planner: Planner, site: Site[Block]) -> float:
    if cycles := tensorized_cycles(planner, site):
        return cycles
    return cost.shared_cycles(planner.target, point_cycles(planner, site) * planner.extent(*site.axes))


def _wishes(planner: Planner, main: Site[Block], movable: Collection[str]) -> Iterator[dict[str, Order]]:
    """An array that a loop does not index is read along the longest reducing loop that does."""
    found = accesses(planner.program.body, program_context(planner.program))
    families = _families(planner, found)
    assert main.node.store
    written = main.context.inside(main.node).resolve(main.node.store.target).variables
    written |= {axis.name for access in main.accesses if access.write for axis in access.shared_axes}
    steps = sorted((axis for axis in main.axes if axis.name not in written), key=lambda axis: -planner.extent(axis))
    lanes = [axis for axis in main.axes if axis.name in written and planner.extent(axis) >= _MIN_EXTENT]
    if steps:
        lanes = list({_role(main, axis.name): axis for axis in lanes}.values())
    for axis in lanes:
        orders = {}
        for name in movable:
            axes = range(len(planner.program.buffers[name].shape))
            own = (n for loop in (axis, *steps) for n in axes if (name, n) in families[loop.name])
            if (last := next(own, None)) is not None:
                orders[name] = (*(n for n in axes if n != last), last)
        yield orders


def _role(site: Site[Block], name: str) -> frozenset[object]:
    """Loops that index the same operands in the same way are worth the same."""
    return frozenset((a.buffer.name, len(n.variables)) for a in site.accesses for n in a.indices if name in n.variables)


def _families(planner: Planner, found: Sequence[Access]) -> dict[object, set[object]]:
    """Each loop, with all the loops and the axes of arrays that go along with it."""
    families: dict[object, set[object]] = {name: {name} for access in found for name in access.context.names}
    for access in found:
        for position, value in enumerate(access.indices):
            moving = (axis for axis in access.context.axes if value.coefficient(axis.name))
            # In a window, the loop over the results counts.
            if loop := max(moving, key=planner.extent, default=None):
                place = access.buffer.name, position
                family = families[loop.name] | families.get(place, {place})
                families |= dict.fromkeys(family, family)
    return families
