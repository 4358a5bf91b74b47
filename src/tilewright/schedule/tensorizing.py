"""Replaces the inside of a block by an instruction."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from operator import sub

from tilewright.analysis.flat_nests import composed_nest, single_nest
from tilewright.analysis.matching import Match, Mismatch, coordinates_at, match
from tilewright.analysis.operands import suits
from tilewright.errors import ScheduleError
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import Index, index
from tilewright.ir.intrinsic import STEP, Intrinsic, Operand
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site, named
from tilewright.ir.stmt import Block, Loop, Store, read_by, written_by
from tilewright.ir.substitute import bound_store, redeclare, replace_accesses, substitute
from tilewright.schedule.blocks import blockize, unwrapped, wrapped
from tilewright.schedule.edits import bind_to_loops, without_inits
from tilewright.schedule.factoring import factor_out
from tilewright.schedule.handles import find_block, find_loop, refusal
from tilewright.schedule.operands import place_operand, schedule_operands
from tilewright.schedule.padding import pad
from tilewright.schedule.reductions import decompose_reduction
from tilewright.schedule.reindexing import staged
from tilewright.schedule.steps import ScheduleState, primitive
from tilewright.targets.alignment import run_conditions
from tilewright.targets.gpu import LANE_AXIS
from tilewright.targets.intrinsics.catalog import builtin_intrinsic


def tensorize(program: Program, block: str, intrinsic: Intrinsic | str) -> tuple[Program, None]:
    """Has an instruction do a block's work, and adds the copies that its operands need.

    The block must compute what the intrinsic's meaning does. Where a predicate cuts its tile short, its own loops
    run instead; `pad` avoids that. A built-in intrinsic can be given by its name. A sum with another sign or a scale
    is rearranged as by `factor_out`. For a meaning of several nests, a loop stands for the statements after it too.

    Given a loop in place of a block, it also schedules the copies. Results stay in registers during the reducing loops
    around it, inputs are loaded once for the tiles that share them, and `cooperate` gives each copy its threads.

    Before:
        for i in range(2):
            for j in range(4):
                C[i, j] += A[i] * B[2 * j]

    After s.tensorize(s.blockize("i"), "outer_add_float32_2x1x4"):
        B_packed = tw.alloc((4,), "float32")
        C_tile = tw.alloc((2, 4), "float32", memory="register")
        for B_packed_0 in range(4):
            B_packed[B_packed_0] = B[2 * B_packed_0]  # B_packed
        for C_tile_0 in range(2):
            for C_tile_1 in range(4):
                C_tile[C_tile_0, C_tile_1] = C[C_tile_0, C_tile_1]  # C_tile
        with tw.block("C_block", intrinsic="outer_add_float32_2x1x4"):
            for i in range(2):
                for j in range(4):
                    C_tile[i, j] += A[i] * B_packed[j]  # C
        for C_tile_store_0 in range(2):
            for C_tile_store_1 in range(4):
                C[C_tile_store_0, C_tile_store_1] = C_tile[C_tile_store_0, C_tile_store_1]  # C_tile_store
    """
    instruction = builtin_intrinsic(intrinsic) if isinstance(intrinsic, str) else intrinsic
    if not isinstance(instruction, Intrinsic):
        raise ScheduleError(f"{intrinsic!r} is not an intrinsic, or the name of a built-in one")
    if named(program, Loop, block) and not named(program, Block, block):
        is_plain = single_nest(instruction.meaning) and not instruction.values
        is_for_gpu = instruction.lanes > 1 or instruction.is_cuda
        if is_for_gpu or (is_plain and _matches(_isolated(program, block, instruction), instruction)):
            return _on_loop(program, block, instruction), None
        action = f"tensorize loop {block} with {instruction.name}"
        return _on_block(find_block(*_blockized(program, block, instruction)), instruction, action), None
    return _on_block(find_block(program, block), instruction, f"tensorize block {block} with {instruction.name}"), None


def _blockized(program: Program, loop: str, intrinsic: Intrinsic) -> tuple[Program, str]:
    """Makes a block of a loop and of as many statements after it as the instruction can take."""
    site = find_loop(program, loop)
    following = [site.sibling(position).below(Block) for position in range(site.position, len(site.siblings))]
    for blocks in filter(None, reversed(following)):
        with suppress(ScheduleError):
            changed, name = blockize(program, loop, blocks[-1].node.name)
            if _matches(find_block(changed, name), intrinsic):
                return changed, name
    alone = _isolated(program, loop, intrinsic)
    return alone.program, alone.node.name


def _on_block(site: Site[Block], intrinsic: Intrinsic, action: str) -> Program:
    site = _adapted(site, intrinsic)
    for operand in intrinsic.operands:
        found = _matched(site, intrinsic, action)
        element = found.elements[operand.name]
        if not suits(site, element, operand, intrinsic) or not _is_aligned(site, element, operand, intrinsic):
            site = find_block(_with_copy(site, operand, intrinsic, action), site.node.name)
    _matched(site, intrinsic, action)
    return site.replaced(replace(site.node, intrinsic=intrinsic))


def _is_aligned(site: Site[Block], element: Load, operand: Operand, intrinsic: Intrinsic) -> bool:
    """Tells whether each vector of an operand that a user's CUDA code names is an aligned run."""
    if not intrinsic.is_cuda or operand.lanes == 1:
        return True
    corner = (0,) * len(intrinsic.meaning.buffers[operand.name].shape)
    starts = {position or corner for name, position in intrinsic.placeholders if name == operand.name}
    runs = (substitute(element, coordinates_at([*start[:-1], index(STEP) + start[-1]])) for start in starts)
    elements = (substitute(run, site.node.bindings) for run in runs)
    return all(run_conditions(each, operand.lanes, site.context.ranges) == [] for each in elements)


def _on_loop(program: Program, loop: str, intrinsic: Intrinsic) -> Program:
    action = f"tensorize loop {loop} with {intrinsic.name}"
    known = set(program.buffers)
    for outer in find_loop(program, loop).loops if intrinsic.lanes > 1 else ():
        if outer.thread == LANE_AXIS:
            problem = f'Its lanes take {LANE_AXIS}. Bind loop {outer.name} to "threadIdx.y" instead.'
            raise refusal(action, find_loop(program, loop), problem)
    leaves = [site.node.name for site in find_loop(program, loop).below(Block)]
    results_first = sorted(intrinsic.operands, key=lambda operand: operand.name not in written_by(intrinsic.meaning))
    for operand in results_first if len(leaves) == 1 else ():
        found = _matched(_isolated(program, loop, intrinsic), intrinsic, action)
        program = place_operand(program, leaves[0], loop, found, operand, intrinsic)
    points = [inner.node.name for inner in find_loop(program, loop).below(Loop)]
    if intrinsic.lanes > 1 and len(leaves) == 1:
        try:
            program, _ = pad(program, leaves[0], *points)
        except ScheduleError as error:
            problem = "A warp takes only full tiles. Stage the operands by s.reindex, and then call s.pad at once."
            raise refusal(action, find_loop(program, loop), problem) from error
    site = _isolated(program, loop, intrinsic)
    site = find_block(_on_block(site, intrinsic, action), site.node.name)
    return schedule_operands(site, site.program.buffers.keys() - known)


def _isolated(program: Program, loop: str, intrinsic: Intrinsic) -> Site[Block]:
    """Makes a block of a loop, without the inits that the instruction lacks."""
    if intrinsic.scalars or not (nest := single_nest(intrinsic.meaning)) or not any(nest.inits):
        program = without_inits(find_loop(program, loop)).program
    return find_block(*blockize(program, loop))


def _matched(site: Site[Block], intrinsic: Intrinsic, action: str) -> Match:
    found = match(site.node, intrinsic, site.program.strict, site.program.fastmath)
    if isinstance(found, Mismatch):
        raise refusal(action, site, found.reason)
    return found


def _adapted(site: Site[Block], intrinsic: Intrinsic) -> Site[Block]:
    """Rearranges a sum that does not match as it is written, if then it does. Computed factors get a copy."""
    if _matches(site, intrinsic) or len(site.below(Block)) != 2 or not (root := unwrapped(site)):
        return site
    name, loop = site.below(Block)[1].node.name, root.node.name
    at = root.loops[-1].name if root.loops else None
    for subtract in None, False, True:
        with suppress(ScheduleError):
            program = root.program if subtract is None else factor_out(root.program, name, at, subtract)[0]
            program = _with_plain_factors(program, name, loop)
            has_init = find_block(program, name).node.init
            for each in program, *([decompose_reduction(program, name, loop)[0]] if has_init else []):
                changed = find_block(wrapped(find_loop(each, loop), site.node.name), site.node.name)
                if _matches(changed, intrinsic):
                    return changed
    return site


def _with_plain_factors(program: Program, block: str, loop: str) -> Program:
    """Stages the two factors of a sum's term around a loop, if they are computed."""
    for position in range(2):
        site, root = bind_to_loops(program, block), find_loop(program, loop)
        reduction = reduction_of(site.node.store) if site.node.store else None
        if reduction and isinstance(reduction.term, Op) and reduction.term.name == "mul":
            factor = reduction.term.operands[position]
            own = {axis.name for axis in site.axes[len(root.axes) :] if axis.extent.constant != 1}
            if isinstance(factor, Op) and factor.variables & own and read_by(factor):
                stem = find(Load, factor)[-1].buffer.name
                program, _ = staged(site, root, factor, stem, None, GLOBAL, f"stage a factor of block {block}")
    return program


def _matches(site: Site[Block], intrinsic: Intrinsic) -> bool:
    return isinstance(match(site.node, intrinsic, site.program.strict, site.program.fastmath), Match)


def _uses_of(leaf: Site[Block], depth: int, found: Match, operand: str) -> Iterator[tuple[Load, list[Index]]]:
    """Yields the accesses of a block that stand for an operand, each with its coordinates in the block's own loops."""
    store, wanted = leaf.node.store, found.accesses[operand]
    units = {axis.name: axis.start for axis in leaf.axes[depth:] if axis.extent.constant == 1}
    moving = [axis for axis in found.nest.axes if axis.name in wanted.variables]
    loads = dict.fromkeys((store.target, *find(Load, store.value)) if store else ())
    for order in permutations(leaf.axes[depth:], len(moving)) if found.is_composed else [tuple(moving)]:
        if all((old.start, old.stop) == (new.start, new.stop) for old, new in zip(moving, order, strict=True)):
            names = {old.name: index(new.name) for old, new in zip(moving, order, strict=True)}
            positions = [substitute(value, names) for value in found.positions[operand] if value.terms]
            yield from ((load, positions) for load in loads if substitute(load, units) == substitute(wanted, names))


def _with_copy(site: Site[Block], operand: Operand, intrinsic: Intrinsic, action: str) -> Program:
    """Unwraps the block, stages an operand around its loops, and wraps these again."""
    name = site.node.name
    advice = f"Its operand {operand.name} needs a copy. Try s.reindex or s.cache before blockizing."
    if not (root := unwrapped(site)):
        raise refusal(action, site, advice)
    whole = find_block(wrapped(root, name), name)
    found = _matched(whole, intrinsic, action)
    uses = [(leaf, *use) for leaf in root.below(Block) for use in _uses_of(leaf, len(root.axes), found, operand.name)]
    if not uses:
        raise refusal(action, site, advice)
    # The first use decides what is copied. So the others must run wherever it does, and it must write if they do.
    (leaf, access, positions), *others = uses
    is_late = operand.name in written_by(intrinsic.meaning) and access != bound_store(leaf.node).target
    if others and found.is_composed and (is_late or (composed_nest(whole.node) or found.nest).assumed):
        raise refusal(action, site, advice)
    program = root.program
    pending = replace(access.buffer, name=Names(program).value("pending"))
    for other, own, place in others:
        user = find_block(program, other.node.name)
        program = user.replaced(_redirected(user.node, own, Load(pending, tuple(place))))
    leaf, loop = find_block(program, leaf.node.name), root.node.name
    stem = access.buffer.name
    program, copy = staged(leaf, find_loop(program, loop), access, stem, positions, operand.memory, action)
    there = next(load for load in _loads(find_block(program, leaf.node.name).node) if load.buffer.name == copy)
    shifts = [position - value for position, value in zip(positions, there.indices, strict=True)]
    program = replace_accesses(program, pending.name, lambda at: Load(there.buffer, tuple(map(sub, at, shifts))))
    if operand.layout:
        program = redeclare(program, replace(program.buffers[copy], layout=operand.layout, swizzle=operand.swizzle))
    return wrapped(find_loop(program, loop), name)


def _loads(block: Block) -> list[Load]:
    return [*(store.target for store in find(Store, block)), *find(Load, block)]


def _redirected(block: Block, old: Load, new: Load) -> Block:
    """Has a block read and write another element."""
    return replace_accesses(block, old.buffer.name, lambda at: new if at == old.indices else Load(old.buffer, at))


class TensorizingSteps(ScheduleState):
    """The methods of `Schedule` that map a nest to an instruction."""

    blockize = primitive(blockize)
    tensorize = primitive(tensorize)
