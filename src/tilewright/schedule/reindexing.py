"""Defines `reindex`, which stages an operand of a block in a temporary that is indexed by the block's own loops."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.analysis.dependences import Pair, any_conflict, differ
from tilewright.analysis.flat_nests import has_gather
from tilewright.analysis.matching import without_divisions
from tilewright.analysis.messages import conflict_text
from tilewright.analysis.proofs import holds, range_conditions
from tilewright.ir.bounds import Ranges, fits_type, ranges_of, simplify, size_ranges, symbolic_bound
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.conditions import holds_at, project_out, unproven
from tilewright.ir.dtypes import DTYPES, DType
from tilewright.ir.expr import (
    Cast,
    Constraint,
    Junction,
    Load,
    Op,
    Select,
    at_least,
    can_fail,
    cast_to,
    conjunction,
    conjuncts,
    const,
    equal,
    is_affine,
    less,
    select,
)
from tilewright.ir.index import ZERO, Atom, Expr, Index, index, of_atom
from tilewright.ir.inits import reducing_variables
from tilewright.ir.names import Names
from tilewright.ir.nests import nest, own_iterators
from tilewright.ir.node import Node, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.reductions import is_free_sum, term_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Iterator, Stmt, Store, read_by, temporaries_of, variables_of, written_by
from tilewright.ir.substitute import replace_expr, substitute
from tilewright.polyhedra.sets import project
from tilewright.schedule.edits import bind_to_loops, decompose_inits
from tilewright.schedule.handles import find_block, find_buffer, parse_indices, refusal, region_of
from tilewright.schedule.steps import ScheduleState, primitive
from tilewright.schedule.storage import checked_memory


def reindex(
    program: Program,
    block: str,
    buffer: str,
    at: str | None = None,
    axes: Any = None,
    memory: str = GLOBAL,
    occurrence: int = 0,
    factor: Sequence[int] | None = None,
    dtype: str | None = None,
    partial: bool = False,
) -> tuple[Program, str]:
    """Stages an operand in a dense temporary with one axis for each loop inside `at` that it depends on.

    This packs a panel, gathers the patches of a convolution, or holds an accumulator in registers. `axes` gives the
    temporary's axes in order, as loops or sums of them. `occurrence` counts the block's different accesses to the
    buffer, its target first. `factor` stages a whole expression around the access instead: `[1, 0]` is the first
    operand of the stored value's second operand. An integer is kept as `dtype`, if that holds all its values.
    Returns the temporary, which is also the name of the block that fills it. A target is copied back as well. With
    `partial`, the temporary of a sum starts at zero and is added to the target, which keeps a long sum accurate.

    Before:
        for i in range(4):
            for r in range(3):
                Y[i] += X[2 * i + r] * W[r]

    After s.reindex("Y", "X", axes=["r", "i"]):
        X_packed = tw.alloc((3, 4), "float32")
        for X_packed_0 in range(3):
            for X_packed_1 in range(4):
                X_packed[X_packed_0, X_packed_1] = X[2 * X_packed_1 + X_packed_0]  # X_packed
        for i in range(4):
            for r in range(3):
                Y[i] += X_packed[r, i] * W[r]  # Y
    """
    action = f"reindex {buffer} in block {block}"
    site = find_block(program, block)
    source = find_buffer(program, buffer)
    region = region_of(site, at, action)
    if site.node.store is None or can_fail(site.node):
        raise refusal(action, site, "It must be a single store, without run-time checks.")
    uses = occurrences(site.node.store, source)
    if type(occurrence) is not int or not 0 <= occurrence < len(uses):
        raise refusal(action, site, f"It has {len(uses)} different accesses to {buffer}.")
    operand: Expr = substitute(uses[occurrence], site.node.bindings)
    if factor is None and uses[occurrence] == site.node.store.target and not _init_can_move(site, region):
        program = decompose_inits(program, [block])
    site = _simplified(bind_to_loops(program, block))
    assert site.node.store
    operand = without_divisions(replace(site.node.store, value=operand), site.context.ranges).value
    if factor is not None:
        operand = _part(site, site.node.store, factor, buffer, action)
    kept = DTYPES.get(dtype) if isinstance(dtype, str) else None
    if dtype is not None and (kept is None or operand == site.node.store.target or not fits_type(operand, kept)):
        raise refusal(action, site, f"{dtype!r} is not an integer type that holds every value of an input.")
    positions = None if axes is None else parse_indices(program, axes, [axis.name for axis in site.axes])[1]
    is_sum = term_of(site.node.store) and is_free_sum(site.node.store, program.strict)
    if partial and (operand != site.node.store.target or not is_sum):
        raise refusal(action, site, "Only the target of a floating-point sum whose order is free can be partial.")
    region = region_of(site, at, action)
    return staged(site, region, operand, buffer, positions, checked_memory(memory), action, kept, bool(partial))


def _simplified(site: Site[Block]) -> Site[Block]:
    """Drops the inner loops from the subscripts and the conditions of a block where only whole tiles of them count."""
    block, ranges = site.node, site.context.ranges
    assert block.store
    reducing = reducing_variables(block) if block.init else frozenset()

    def simpler(condition: Expr) -> Expr:
        """A condition that no longer involved the reduction would apply to the init too."""
        new = _by_tiles(condition, ranges)
        return new if bool(new.variables & reducing) == bool(condition.variables & reducing) else condition

    domain = tuple(map(simpler, block.domain))
    simple = replace(block, body=(without_divisions(block.store, ranges),), domain=domain)
    return site if simple == block else find_block(site.replaced(simple), block.name)


def _by_tiles(condition: Expr, ranges: Ranges) -> Expr:
    """Returns `k_outer <= 2 * i` for `4 * k_outer + k_inner <= 8 * i + 3`, if `k_inner` stays below 4."""
    if isinstance(condition, Constraint) and not condition.equality and not condition.index.compounds:
        for size in sorted({abs(factor) for _, factor in condition.index.terms} - {1}, reverse=True):
            if not (tiles := simplify(condition.index // size, ranges)).compounds and tiles.terms:
                return at_least(tiles, 0)
    return condition


def _init_can_move(site: Site[Block], region: Site[Stmt]) -> bool:
    """Whether the first copy of each element into the temporary can stand for the init."""
    block = site.node
    reducing = reducing_variables(block)
    outer = [less(axis.start, axis.stop) for axis in region.axes if axis.name in reducing]
    spatial = variables_of(iterator.binding for iterator in block.iterators if iterator.kind == "spatial")
    inner = (axis for axis in site.axes[len(region.axes) :] if axis.extent.constant != 1)
    return not unproven(outer, site.context.ranges) and all(axis.name in reducing | spatial for axis in inner)


def occurrences(store: Store, buffer: Buffer) -> list[Load]:
    """Lists a store's different accesses to a buffer, in the order in which `reindex` counts them."""
    return [load for load in dict.fromkeys((store.target, *find(Load, store.value))) if load.buffer == buffer]


def subexpressions(value: Expr, path: tuple[int, ...] = ()) -> Iterable[tuple[tuple[int, ...], Expr]]:
    """Yields each part of a value, after the positions that lead to it. These are what `reindex` takes as `factor`."""
    yield path, value
    if not isinstance(value, Load | Index):
        for position, child in enumerate(child for child in value.children() if isinstance(child, Expr)):
            yield from subexpressions(child, (*path, position))


def _part(site: Site[Block], store: Store, path: Sequence[int], buffer: str, action: str) -> Expr:
    is_path = isinstance(path, list | tuple) and all(type(position) is int for position in path)
    value = dict(subexpressions(store.value)).get(tuple(path)) if is_path else None
    if value is None:
        raise refusal(action, site, f"The factor {path!r} is not a list of positions that lead to an operand.")
    if buffer not in read_by(value) or store.target in find(Load, value):
        raise refusal(action, site, f"The factor must read {buffer}, and not the block's target.")
    return value


@dataclass(frozen=True)
class _StagedOperand:
    """Describes the temporary that an operand is staged in."""

    axes: tuple[Axis, ...]
    """The temporary's axes, each named after the loop that runs along it."""
    operand: Expr
    conditions: tuple[Expr, ...]
    """The conditions on `axes` and the outer loops that say which elements are used."""


def staged(
    site: Site[Block],
    region: Site[Stmt],
    operand: Expr,
    stem: str,
    positions: Sequence[Index] | None,
    memory: str,
    action: str,
    dtype: DType | None = None,
    partial: bool = False,
) -> tuple[Program, str]:
    """Stages an operand of a block that is bound to its loops one to one, around the statement `region`."""
    block = site.node
    store = site.node.store
    names = Names(site.program)
    assert store
    is_target = operand == store.target
    inner = site.axes[len(region.axes) :]
    if positions is None:
        positions = [index(a.name) for a in inner if a.name in operand.variables and a.extent.constant != 1]
    if has_gather(operand) or read_by(operand).intersection(b.name for b in temporaries_of(region.node)):
        raise refusal(action, site, "The operand depends on data, or exists only inside the loops.")
    reducing = reducing_variables(block) if is_target and block.init else frozenset()
    if not is_target and not _is_always_read(operand, store.value):
        raise refusal(action, site, "The operand is read only under a condition. Try a factor, or s.cache_padded.")
    given = [c for c in block.domain if c.variables.isdisjoint(reducing)]
    stage = _stage(site, [axis for axis in inner if axis.name not in reducing], operand, positions, given, action)
    stage = stage if region.axes else _for_all_sizes(site.program, stage)
    buffer = Buffer(
        names.value(f"{stem}_{'tile' if is_target else 'packed'}"),
        operand.dtype if dtype is None else dtype,
        tuple(a.extent for a in stage.axes),
        memory,
    )
    here = Load(buffer, tuple(index(axis.name) - axis.start for axis in stage.axes))
    there = Load(buffer, tuple(value - axis.start for value, axis in zip(positions, stage.axes, strict=True)))

    def copy(name: str, statement: Store) -> Stmt:
        loops = [replace(axis, name=names.value(f"{name}_{n}")) for n, axis in enumerate(stage.axes)]
        own = (Iterator(a.name, a.start, a.stop, index(loop.name)) for a, loop in zip(stage.axes, loops, strict=True))
        iterators = (*own_iterators(region.axes), *own)
        return nest(
            loops, Block(names.block(name), iterators, (statement,), stage.conditions, copy=True, origin=block.origin)
        )[0]

    before = []
    after = []
    value = stage.operand
    if is_target and block.init:
        first = conjunction(equal(index(axis.name), axis.start) for axis in region.axes if axis.name in reducing)
        units = {
            axis.name: axis.start for axis in inner if axis.extent.constant == 1 and axis.name not in here.variables
        }
        value = select(first, substitute(block.init.value, units), value)
    if not is_target or operand in find(Load, store.value):
        start = const(-0.0, buffer.dtype) if partial else _converted(value, buffer.dtype)
        before.append(copy(buffer.name, Store(buffer, here.indices, start)))
    new = replace(store, value=replace_expr(store.value, operand, cast_to(operand.dtype, there)))
    if is_target:
        assert isinstance(stage.operand, Load)
        new = replace(new, buffer=buffer, indices=there.indices)
        result = _plus(value, here) if partial else here
        after.append(copy(f"{buffer.name}_store", replace(store, indices=stage.operand.indices, value=result)))
    changed = find_block(site.replaced(replace(block, body=(new,), init=None if is_target else block.init)), block.name)
    around = changed.path[len(region.path) - 1]
    program = around.replaced(*before, around.node, *after, declaring=(buffer,))
    _check_copies(program, [find(Block, node)[0].name for node in (*before, *after)], changed, len(region.path), action)
    return program, buffer.name


def _for_all_sizes(program: Program, stage: _StagedOperand) -> _StagedOperand:
    """Drops the test for empty sizes from a copy that is otherwise the same for all, so that it can be made once."""
    sizes = program.hints.keys()
    own = tuple(condition for condition in stage.conditions if not condition.variables <= sizes)
    sources = {load.buffer for load in find(Load, stage.operand)}
    extents = (extent for buffer in sources for extent in buffer.shape)
    if not sizes or not variables_of((stage.operand, *stage.axes, *own, *extents)).isdisjoint(sizes):
        return stage
    is_constant = sources <= set(program.inputs) and read_by(stage.operand).isdisjoint(written_by(program))
    is_needed = all(holds_at(condition, program.hints) for condition in stage.conditions if condition not in own)
    return replace(stage, conditions=own) if is_constant and is_needed else stage


def _plus(value: Expr, term: Expr) -> Expr:
    """Adds a term to each side of a choice between the init and the target, so that one side is a plain sum."""
    if isinstance(value, Select) and is_affine(value.condition):
        return Select(value.condition, Op("add", (value.then, term)), Op("add", (value.otherwise, term)))
    return Op("add", (value, term))


def _converted(value: Expr, dtype: DType) -> Expr:
    is_detour = value.dtype != dtype and isinstance(value, Cast) and fits_type(value.value, value.dtype)
    return cast_to(dtype, value.value if is_detour and isinstance(value, Cast) else value)


def _is_always_read(operand: Expr, value: Node) -> bool:
    if value == operand:
        return True
    parts = list(value.children())
    return any(_is_always_read(operand, part) for part in parts[: 1 if isinstance(value, Select | Junction) else None])


def _stage(
    site: Site[Block],
    inner: Sequence[Axis],
    operand: Expr,
    positions: Sequence[Index],
    given: Sequence[Expr],
    action: str,
) -> _StagedOperand:
    over = ranges_of(inner)
    sizes = size_ranges(site.program)
    along = [next((a.name for a in inner if value.coefficient(a.name) == 1), None) for value in positions]
    ends = [
        (symbolic_bound(value, over, sizes, False), symbolic_bound(value, over, sizes, True)) for value in positions
    ]
    if any(axis.variables - sizes.keys() for axis in inner) or any(v.variables - over.keys() for v in positions):
        raise refusal(action, site, "The axes must be made of the loops inside the staging point, which must be boxes.")
    if None in along or len(set(along)) < len(along) or any(None in pair for pair in ends):
        raise refusal(action, site, "Each axis must grow by one with a loop of its own.")
    axes = tuple(
        Axis(str(name), low or ZERO, (high or ZERO) + 1) for name, (low, high) in zip(along, ends, strict=True)
    )
    others = {axis.name: axis.start for axis in inner if axis.name not in along}
    values = others | {a.name: index(a.name) * 2 - substitute(v, others) for a, v in zip(axes, positions, strict=True)}
    ranges = site.context.ranges
    operand = _with_settled_quotients(
        operand, {n: v for n, v in others.items() if n not in variables_of(positions)}, ranges, given
    )
    own = substitute(operand, values)
    if simplify(substitute(own, {a.name: v for a, v in zip(axes, positions, strict=True)}), ranges) != simplify(
        operand, ranges
    ):
        raise refusal(action, site, "The operand depends on more than the axes.")
    outer = {name: bounds for name, bounds in ranges.items() if name not in over}
    if all(value.name for value in positions):
        conditions = _projected(given, {name: over[name] for name in others}, ranges)
    else:
        primes = {name: index(name + "'") for name in over}
        links = [
            equal(index(axis.name), substitute(value, primes)) for axis, value in zip(axes, positions, strict=True)
        ]
        hidden = {name + "'": bounds for name, bounds in over.items()}
        conditions = _projected([*links, *(substitute(c, primes) for c in given)], hidden, {**outer, **ranges_of(axes)})
    if conditions is None:
        raise refusal(action, site, "Its conditions are too involved to tell which elements are used.")
    return _StagedOperand(axes, own, unproven(conditions, {**outer, **ranges_of(axes)}))


def _with_settled_quotients(operand: Expr, starts: Mapping[str, Index], ranges: Ranges, given: Sequence[Expr]) -> Expr:
    """Drops some loops from the quotients that they change only in instances which do not run, as in a partial tile."""

    def settled(atom: Atom) -> Index | None:
        if isinstance(atom, str) or atom.form != "//" or (value := of_atom(atom)).variables.isdisjoint(starts):
            return None
        first = substitute(value, starts)
        return first if holds(equal(value, first), ranges, given) else None

    return rewrite(operand, lambda node: node.replace_atoms(settled) if isinstance(node, Index) else node)


def _projected(conditions: Sequence[Expr], hidden: Ranges, ranges: Ranges) -> list[Expr] | None:
    """Returns the exact condition that some values of the `hidden` variables meet all conditions, or None."""
    linked = [condition for condition in conditions if not condition.variables.isdisjoint(hidden)]
    result = [*(c for c in conditions if c not in linked), *(less(low, high + 1) for low, high in hidden.values())]
    if all(isinstance(c, Constraint) and not c.equality for c in linked):
        slopes = [{c.index.coefficient(name) for c in linked if isinstance(c, Constraint)} for name in hidden]
        if all(None not in found and len({n > 0 for n in found if n}) < 2 for found in slopes):
            # One corner of the hidden variables' box suits all the conditions.
            return result + [project_out(condition, hidden, ranges) for condition in linked]
    system = [*linked, *range_conditions(hidden)]
    if not all(map(is_affine, system)):
        return None
    kept = sorted(variables_of(system).difference(hidden))
    known = range_conditions({name: ranges[name] for name in kept})
    return [*result, *conjuncts(project(system, kept, filter(is_affine, known)))]


def _check_copies(program: Program, copies: Sequence[str], changed: Site[Block], level: int, action: str) -> None:
    """Refuses staging if something else in the region uses the staged elements, or a written one is staged twice."""
    region = find_block(program, changed.node.name).path[level - 1]
    depth = len(region.context.axes)
    own = program.buffers.keys() - changed.program.buffers.keys()
    for name in copies:
        outside = [access for access in find_block(program, name).accesses if access.buffer.name not in own]
        if conflict := any_conflict(outside, region.accesses, depth):
            raise refusal(action, changed, f"{conflict_text(conflict)}, so a copy would be out of date.")
        for write in (access for access in outside if access.write):
            pair = Pair(write, write, depth)
            cells = [index(n) for n in write.context.names[depth:]]
            if conflict := pair.conflict(differ(cells, pair.primed_time(cells))):
                raise refusal(
                    action, changed, f"{conflict_text(conflict)}, which would be different cells of the copy."
                )


class ReindexingSteps(ScheduleState):
    """The methods of `Schedule` that pack an operand."""

    reindex = primitive(reindex)
