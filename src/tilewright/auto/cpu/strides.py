"""Makes the loops of a nest follow its arrays through memory: in the order of the strides, and without short rows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tilewright.auto.context import Planner
from tilewright.ir.arguments import element_offset
from tilewright.ir.bounds import simplify
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index, atom_variables, index, product
from tilewright.ir.nests import axes_of, movable_nest, unflattened
from tilewright.ir.node import find, rewrite
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Loop
from tilewright.ir.substitute import bound_conditions, bound_store, substitute

_LONG_ROW = 8
"""A row of so many vectors loses little to its last, partial one."""


def follow_strides(planner: Planner) -> None:
    """Reorders each nest on whose best order all arrays agree, and joins its rows if these are short."""
    for name in [site.node.name for site in sites(planner.program, Loop) if _starts_nest(site)]:
        site = planner.loop(name)
        loops = [loop.name for loop in movable_nest(site.node) if not planner.counts_tiles(loop.name)]
        if len(loops) < 2 or not planner.is_open(site) or not (blocks := _plain_blocks(planner, loops)):
            continue
        if (order := _order_of_strides(planner, site, loops)) != loops:
            if not planner.succeeds(planner.schedule.reorder, *order):
                continue
            planner.note(f"Loops {', '.join(order)} run in this order, which is that of the strides.")
        itemsize = max(access.buffer.dtype.itemsize for access in blocks[0].accesses)
        vectors, rest = divmod(planner.length(order[-1]) * itemsize, planner.target.vector_bytes)
        if vectors < _LONG_ROW and (rest or vectors < 2):
            planner.succeeds(coalesce, planner, order)


def _starts_nest(site: Site[Loop]) -> bool:
    return not site.private_loops and isinstance(site.node.body[0], Loop)


def _plain_blocks(planner: Planner, loops: Sequence[str]) -> list[Site[Block]]:
    """Returns the stores of a nest, if each has its own element in every iteration, or reduces in all of them."""
    site = planner.loop(loops[-1])
    blocks = [child for child in site.below(Block) if child.node in site.node.body and child.node.store]
    nest = [planner.loop(name).node for name in loops]
    if len(blocks) < len(site.node.body) or any(loop.kind != "serial" or len(loop.axes) > 1 for loop in nest):
        return []
    for block in blocks:
        own = {it.kind for it in block.node.iterators if it.binding.variables.intersection(loops)}
        is_private = bound_store(block.node).buffer in site.node.temporaries
        if block.node.domain or not (is_private or own in ({"spatial"}, {"reduce"})):
            return []
    return blocks


def _order_of_strides(planner: Planner, site: Site[Loop], loops: Sequence[str]) -> list[str]:
    """Sorts loops by the strides of the first element that moves with all, unless another element disagrees."""
    strides = [{name: planner.stride(access.element, name) for name in loops} for access in site.accesses]
    moving = [name for name in loops if planner.length(name) > 1]
    whole = next((each for each in strides if all(each[name] for name in moving)), dict.fromkeys(loops, 0))
    order = sorted(loops, key=lambda name: -whole[name] if name in moving else -(1 << 62))
    steps = ([each[name] for name in order if each[name] and name in moving] for each in strides)
    is_agreed = all(first >= second for each in steps for first, second in pairwise(each))
    return order if is_agreed and [name for name in order if name in moving] != moving else list(loops)


def coalesce(planner: Planner, loops: Sequence[str]) -> None:
    """Makes one loop of the innermost ones of a perfect nest, as far as all its arrays are contiguous across them."""
    start = len(loops) - 1
    while start and _is_contiguous(planner, loops[start - 1 :]):
        start -= 1
    if planner.length(*loops[start:-1]) > 1:
        planner.schedule.shift(planner.schedule.fuse(*loops[start:]), 0)  # That leaves it with one variable.
        planner.note(f"Loops {', '.join(loops[start:])} are one loop, since their arrays are contiguous.")


def _is_contiguous(planner: Planner, loops: Sequence[str]) -> bool:
    """Tells whether all addresses and indices in some nested loops are linear in the number of the iteration."""
    site = planner.loop(loops[0])
    axes = axes_of(planner.loop(name).node for name in loops)
    values = unflattened(axes, index("flat'"))
    ranges = {**site.context.ranges, "flat'": (ZERO, product(axis.extent for axis in axes) - 1)}
    blocks = find(Block, site.node)
    stores = [bound_store(block) for block in blocks]
    parts = [part for store in stores for part in (store.target, store.value)]
    parts += [condition for block in blocks for condition in bound_conditions(block)]
    flat = (simplify(substitute(rewrite(part, _with_offset), values), ranges) for part in parts)
    atoms = (atom for value in find(Index, *flat) for atom in value.compounds if atom.form != "data")
    has_layout = any(access.buffer.layout for access in site.accesses)
    return not has_layout and not any("flat'" in atom_variables(atom) for atom in atoms)


def _with_offset(node: Any) -> Any:
    return Load(node.buffer, (element_offset(node),)) if isinstance(node, Load) else node
