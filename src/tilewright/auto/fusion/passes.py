"""Makes one pass over memory of several nests that run through the same large array, such as `A @ x` and `x @ A`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.bands import is_recurrence
from tilewright.auto import cost
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.fusion.merging import move_outward
from tilewright.auto.fusion.nests import describe_site
from tilewright.auto.fusion.policy import MAX_NESTS, FusionPolicy
from tilewright.ir.expr import is_affine
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.sites import Site, named, top_sites
from tilewright.ir.stmt import Axis, Block, Loop, Stmt, are_independent


@dataclass(frozen=True)
class _Sweep:
    """A nest that visits each element of some large arrays once, and can do so row by row."""

    root: str
    rows: Axis
    """The loop that takes the longest steps through these arrays."""
    steps: frozenset[tuple[str, int]]
    """Each array, with the bytes of such a step."""
    reduces: bool
    cycles: float

    def meets(self, other: "_Sweep") -> bool:
        """Tells whether two nests run through some array in the same steps."""
        has_same_rows = (self.rows.start, self.rows.stop) == (other.rows.start, other.rows.stop)
        return has_same_rows and not self.steps.isdisjoint(other.steps)


def share_passes(planner: Planner) -> None:
    """Runs the nests that reduce or update the same large array on one strip of its rows after another."""
    if planner.options.fuses_freely:
        _share_in(planner, top_sites(planner.program))


def _share_in(planner: Planner, body: Sequence[Site[Stmt]]) -> None:
    loops = [site.node.name for site in body if isinstance(site.node, Loop) and planner.is_open(site)]
    pending = [sweep for name in loops if (sweep := _sweep(planner, planner.loop(name)))] if len(loops) > 1 else []
    while pending:
        group = [pending.pop(0)]
        strips = None
        for sweep in pending[:MAX_NESTS]:
            if any(map(sweep.meets, group)) and any(each.reduces for each in (*group, sweep)):
                with planner.attempt(f"One pass for the nests {group[0].root} and {sweep.root}") as outcome:
                    joined = _join(planner, group, strips, sweep)
                if not outcome.refusal:
                    strips = joined
                    group.append(sweep)
                    pending.remove(sweep)
    for name in loops:
        site = named(planner.program, Loop, name)
        if site and not site.loops[len(body[0].loops) :] and not planner.counts_tiles(name):
            _share_in(planner, list(site.children()))


def _sweep(planner: Planner, site: Site[Loop]) -> _Sweep | None:
    """Describes a nest, if it is a sweep."""
    policy = FusionPolicy(planner.target, planner.number)
    depth = len(site.context.axes)
    found = [access for access in site.accesses if not access.context.init and len(access.private_axes) <= depth]
    large = [access for access in found if policy.spills(access.buffer)]
    loops = [loop.name for loop in perfect_nest(site.node)[0]]
    if not large or planner.counts_tiles(*loops) or not (group := describe_site(site)) or group.contractions:
        return None
    if not all(block.node.store for block in site.below(Block)):
        return None
    steps = set()
    rows = set()
    for access in large:
        element = access.element
        axes = [axis for axis in access.context.axes[depth:] if axis.extent.constant != 1]
        if not axes or not all(map(is_affine, access.indices)) or any(a.name not in element.variables for a in axes):
            return None
        stride, _, slowest = max((planner.stride(element, axis.name), axis.name, axis) for axis in axes)
        rows.add(slowest)
        steps.add((access.buffer.name, stride * access.buffer.dtype.itemsize))
    axis, *others = rows
    if others or axis.name not in loops or is_recurrence(site.accesses, axis.name, planner.program.strict):
        return None
    reduces = any(each.reducing for each in group.computations)
    return _Sweep(site.node.name, axis, frozenset(steps), reduces, cost.work(planner, site.node))


def _join(planner: Planner, group: Sequence[_Sweep], strips: str | None, sweep: _Sweep) -> str:
    """Adds a nest to the loop over the `strips` that a group has so far, and returns that loop."""
    policy = FusionPolicy(planner.target, planner.number)
    row_bytes = sum(size for _, size in group[0].steps)
    height = policy.pass_height(row_bytes, planner.extent(sweep.rows), sum(each.cycles for each in (*group, sweep)))
    if not planner.agrees(sweep.root, "shared pass", bool(height), structural=True) or not height:
        raise Declined("the rows are too few or too long")
    strips = strips or _in_strips(planner, group[0], height)
    own = _in_strips(planner, sweep, height)
    _bring_together(planner, strips, own)
    planner.schedule.merge(strips, own)
    *_, last, new = planner.loop(strips).node.body
    if isinstance(last, Loop) and isinstance(new, Loop) and not find(Loop, *last.body, *new.body):
        planner.succeeds(planner.schedule.merge, last.name, new.name)  # Its arithmetic then hides behind the loads.
    planner.assign(LoopRole.TILES, strips)
    arrays = ", ".join(sorted({name for each in group for name, _ in each.steps & sweep.steps}))
    planner.note(f"The nests {group[0].root} and {sweep.root} make one pass over {arrays}, in strips of {height}.")
    return strips


def _in_strips(planner: Planner, sweep: _Sweep, height: int) -> str:
    nest = [loop.name for loop in perfect_nest(planner.loop(sweep.root).node)[0]]
    move_outward(planner, nest, [sweep.rows.name])
    return planner.schedule.split(sweep.rows.name, height)[0]


def _bring_together(planner: Planner, first: str, second: str) -> None:
    """Makes two loops neighbours. What the second needs of the statements between them goes before the first."""
    start, stop = planner.loop(first), planner.loop(second)
    between = start.siblings[start.position + 1 : stop.position]
    needed: list[Stmt] = []
    for node in reversed(between):
        if not are_independent([node], [*needed, stop.node]):
            needed.insert(0, node)
    for node in needed:
        planner.schedule.move_before(_name(node), first)
    if rest := [node for node in between if node not in needed]:
        planner.schedule.move_before(second, _name(rest[0]))


def _name(node: Stmt) -> str:
    if not isinstance(node, Loop | Block):
        raise Declined("a branch lies between them")
    return node.name
