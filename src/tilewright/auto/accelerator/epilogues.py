"""Tiles a product together with the elementwise blocks beside it, as suits the matrix unit."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.auto.accelerator.contractions import map_product, matrix_mappings, split_into_strips
from tilewright.auto.accelerator.measures import Allowance, accelerator_of, is_consecutive
from tilewright.auto.accelerator.product_cycles import Epilogue
from tilewright.auto.accelerator.product_tiles import ProductTile, ranked_tiles
from tilewright.auto.accelerator.residents import keep_shared
from tilewright.auto.accelerator.routes import can_reshape, route
from tilewright.auto.accelerator.tiles import bind_to_cores, granule, share_among_cores
from tilewright.auto.accelerator.vectors import operations_in, scratch_bytes
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.isolation import isolate
from tilewright.auto.contraction.mappings import LoopMapping
from tilewright.auto.contraction.steps import order_loops, split_group
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.expr import Load
from tilewright.ir.node import find
from tilewright.ir.stmt import Block, read_by, temporaries_of, written_by
from tilewright.ir.substitute import bound_store
from tilewright.lower.accelerator.instructions import scalars_of, vector_problem


def place_with_epilogue(planner: Planner, loops: Sequence[str], allowance: Allowance) -> None:
    """Runs some parallel loops that hold one product in the product's tiles. Declines if they hold anything else."""
    s = planner.schedule
    *earlier, last = planner.loop(loops[-1]).node.body
    for name in sorted(written_by(last) & written_by(*earlier)):
        planner.succeeds(s.hold_in_scalar, loops[-1], name)
    block, tile = _product_tile(planner, loops, allowance)
    mapping = tile.mapping
    is_fused = any(len(mapping.groups[str(name)]) > 1 for name in mapping.target.axes)
    outside = len(planner.loop(loops[0]).loops)
    tiles = [name for name in loops if all(axis.name != name for axis in mapping.inside)]
    points = {}
    for name, group in mapping.groups.items():
        if name in mapping.target.axes:
            count, points[name] = split_group(planner, block, group, min(tile.sizes[name], planner.extent(*group)))
            tiles.append(count)
    inner = [points[str(name)] for name in mapping.target.axes]
    if stack := tile.stack:
        tiles[tiles.index(stack.loop)], stacked = s.split(stack.loop, stack.size)
        tile = replace(tile, stack=replace(stack, loop=stacked))
        inner.insert(0, stacked)
    order_loops(planner, block, [*tiles, *inner])
    cores, allowance = share_among_cores(planner, tiles, allowance)
    depth = s.loops(block).index(inner[0])
    root = s.loops(block)[outside]

    def blocks() -> list[str]:
        return [site.node.name for site in planner.loop(root).below(Block)]

    for name in blocks():
        if name in s.blocks():
            isolate(planner, [name], s.loops(name)[depth:])
    others = [name for name in blocks() if name != block]
    if any(planner.block(name).loops[depth] in planner.block(block).loops for name in others):
        raise Declined("the product cannot be separated from its epilogue.")
    planner.finish(block, *others)
    # The product's inputs take their own way to the matrix unit, and fused rows make no box.
    product = planner.block(block).node
    uncopied = planner.program.buffers.keys() if is_fused else read_by(product) - written_by(product)
    left = keep_shared(planner, blocks(), depth, allowance, uncopied=uncopied)
    if not map_product(planner, block, s.loops(block)[depth:], allowance, tile):
        raise Declined("its tile does not reach the matrix unit.")
    for name in others:
        _map_strips(planner, name, depth, replace(allowance, share=left / len(others)))
    bind_to_cores(planner, cores)


def _product_tile(planner: Planner, loops: Sequence[str], allowance: Allowance) -> tuple[str, ProductTile]:
    """Finds the only block that has loops of its own inside `loops`, and its best tile given what the others do."""
    target, root = accelerator_of(planner), planner.loop(loops[0])
    depth = len(root.loops) + len(loops)
    scalars = scalars_of(planner.program)
    products = [site.node for site in root.below(Block) if len(site.loops) > depth]
    others = [site.node for site in root.below(Block) if len(site.loops) == depth]
    if len(products) != 1 or not products[0].store or any(vector_problem(b, target.vector, scalars) for b in others):
        raise Declined("it is not one product with an epilogue.")
    block = products[0].name
    private = temporaries_of(root.node)
    stores = [bound_store(other) for other in others]
    epilogue = Epilogue(
        max(sum(operations_in(store.value) for store in stores), 1),
        [load for store in stores for load in find(Load, store.value) if load.buffer not in (*private, *scalars)],
        [store.target for store in stores if store.buffer not in private],
    )
    can_fuse = products[0].store.buffer in private and can_reshape(planner)

    def suits(mapping: LoopMapping) -> bool:
        fused = [group for name, group in mapping.groups.items() if name in mapping.target.axes and len(group) > 1]
        if not mapping.has_regular_tiles or any((a.name in loops) == (a in mapping.reducing) for a in mapping.axes):
            return False
        moved = (*epilogue.reads, *epilogue.writes)
        return not fused or (can_fuse and all(is_consecutive(planner, x, group) for x in moved for group in fused))

    mappings = matrix_mappings(planner, block, planner.schedule.loops(block)[len(root.loops) :])
    if not (tiles := ranked_tiles(planner, block, list(filter(suits, mappings)), allowance, epilogue)):
        raise Declined("no tile of a matrix unit suits its epilogue.")
    return block, tiles[0]


def _map_strips(planner: Planner, block: str, depth: int, allowance: Allowance) -> None:
    """Runs an elementwise block's part of a tile on the vector unit, in strips that leave while the next is made."""
    site = planner.block(block)
    store = bound_store(site.node)
    loops = planner.schedule.loops(block)[depth:]
    streamed = [access.buffer.dtype.itemsize for access in site.accesses if access.buffer.memory == GLOBAL]
    point_bytes = sum(streamed) + scratch_bytes(store, {}) / 2
    split_into_strips(planner, loops, granule(planner, site, loops[0]), point_bytes, allowance)
    route(planner, block, len(loops), allowance)
    planner.note(f"{block} runs on the {accelerator_of(planner).vector.name} unit, in the tiles of the product.")
