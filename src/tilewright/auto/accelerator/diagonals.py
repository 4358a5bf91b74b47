"""Joins products that are too narrow for a matrix unit into a block-diagonal one, as for a depthwise convolution."""

from tilewright.analysis.matching import without_divisions
from tilewright.auto.accelerator.contractions import MatrixUnits
from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.accelerator.nests import has_mapping
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.mappings import family_of
from tilewright.auto.contraction.normalization import normalize
from tilewright.ir.dtypes import DType, is_float
from tilewright.ir.expr import Load, Op, Select
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.node import find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Stmt, read_by, written_by
from tilewright.ir.substitute import bound_store
from tilewright.lower.accelerator.useful_work import points_of
from tilewright.schedule.reindexing import subexpressions
from tilewright.targets.accelerator import Accelerator


def make_block_diagonal(planner: Planner, root: Site[Stmt]) -> None:
    """Joins as many groups of a nest's one product as fill a matrix unit. Declines unless the unit might be faster."""
    s, target = planner.schedule, accelerator_of(planner)
    blocks = (site for site in root.below(Block) if site.node.store)
    sums = [(site, without_divisions(bound_store(site.node), site.context.ranges)) for site in blocks]
    terms = [(site, store, own.term) for site, store in sums if (own := reduction_of(store))]
    products = [(site, store, term) for site, store, term in terms if isinstance(term, Op) and term.name == "mul"]
    if len(products) != 1:
        raise Declined("it is not one product.")
    site, store, term = products[0]
    block, loops = site.node.name, {loop.name for loop in site.loops}
    weights, other = sorted(term.operands, key=lambda factor: planner.length(*loops & factor.variables))
    # The product of a scalar accumulator has the results of the loops that declare it.
    private = site.context.names[: site.context.private_depth(store.buffer.name) or 0]
    results = loops & {*private, *store.target.variables}
    groups = sorted(results & weights.variables & other.variables)
    rows = planner.length(*results - weights.variables)
    columns = planner.length(*results - other.variables)
    if not groups or not read_by(weights) or (is_float(term.dtype) and not target.scalar):
        raise Declined("it has no groups, or choosing between two versions needs a scalar unit.")
    loop = max(groups, key=planner.length)
    matrix = find(Load, weights)[0].buffer
    counts = (_groups_to_join(target, each, rows, columns) for each in target.intrinsics if _takes(each, matrix.dtype))
    if (count := min(max(counts, default=0), planner.length(loop))) < 2:
        raise Declined("no matrix unit would be faster.")
    count = next((n for n in range(count, count // 2, -1) if planner.length(loop) % n == 0), count)
    _, inner = s.split(loop, count)
    s.diagonalize(block, inner, matrix.name)
    value = planner.block(block).node.store
    assert value
    masked = (pair for pair in subexpressions(value.value) if isinstance(pair[1], Select))
    s.reindex(block, matrix.name, factor=next(path for path, own in masked if matrix.name in read_by(own)))
    planner.succeeds(s.compose_reduction, block)
    if not has_mapping(planner, block):
        raise Declined("no matrix unit can take it.")
    if planner.block(block).node.domain:
        normalize(planner, block, s.loops(block), MatrixUnits(planner, Allowance(1, 1)))
    planner.note(f"{block} takes {count} groups at a time, as one product with a block-diagonal {matrix.name}.")


def _takes(intrinsic: Intrinsic, dtype: DType) -> bool:
    results = written_by(intrinsic.meaning)
    return any(buffer.dtype == dtype and buffer.name not in results for buffer in intrinsic.meaning.arguments)


def _groups_to_join(target: Accelerator, intrinsic: Intrinsic, rows: int, columns: int) -> int:
    """Returns how many groups fill an instruction, or 0 if their zeros would make it slower than the vector unit."""
    extents = family_of(intrinsic).members[0].extents.values()
    count = max(extents) // max(columns, 1)
    lanes = target.vector.bytes_per_cycle / max(buffer.dtype.itemsize for buffer in intrinsic.meaning.arguments)
    return count if rows >= min(extents) and count * intrinsic.cycles * lanes < points_of(intrinsic) else 0
