"""Defines the primitives that copy the box of a buffer that a tile uses into a temporary."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.analysis.dependences import any_conflict
from tilewright.analysis.messages import conflict_text
from tilewright.analysis.uninitialized import uncovered_instance
from tilewright.ir.accesses import Access, accesses
from tilewright.ir.bounds import fits_type, ranges_of, simplify, size_ranges, symbolic_bound
from tilewright.ir.buffer import GLOBAL, LOCAL, Buffer
from tilewright.ir.conditions import project_out, unproven
from tilewright.ir.dtypes import DTYPES
from tilewright.ir.expr import (
    Cast,
    Constraint,
    Load,
    Select,
    at_least,
    cast_to,
    conjunction,
    conjuncts,
    in_range,
    in_shape,
    is_affine,
    negation,
    select,
)
from tilewright.ir.footprint import Span, footprint
from tilewright.ir.index import ZERO, Expr, Index, has_data, index, least
from tilewright.ir.names import Names
from tilewright.ir.nests import nest, own_iterators
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Iterator, Stmt, Store, jumps_out, temporaries_of, touched_by, written_by
from tilewright.ir.substitute import replace_accesses, replace_expr, replace_loads
from tilewright.schedule.handles import find_block, find_buffer, integer, refusal, region_of, require_initialized
from tilewright.schedule.steps import ScheduleState, primitive
from tilewright.schedule.storage import checked_memory


def _box_copy(
    region: Site[Stmt],
    spans: Sequence[Span],
    names: Names,
    name: str,
    store: Callable[[tuple[Index, ...]], Store],
    shape: Sequence[Index],
    guards: Sequence[Expr] = (),
) -> Stmt:
    """Builds a copy block, in loops of its own, that runs `store` for each coordinate in the spans and in `shape`."""
    axes = [Axis(names.value(f"{name}_{n}"), ZERO, span.extent) for n, span in enumerate(spans)]
    own = [
        Iterator(axis.name, ZERO, n, span.low + index(axis.name))
        for axis, span, n in zip(axes, spans, shape, strict=True)
    ]
    inside = in_shape((it.binding for it in own), shape)
    needed = [c for it, span in zip(own, spans, strict=True) for c in in_range(index(it.name), span.low, span.high + 1)]
    block = Block(
        names.block(name),
        (*own_iterators(region.axes), *own),
        (store(tuple(index(it.name) for it in own)),),
        unproven([*guards, *needed], {**region.context.ranges, **ranges_of(own)}),
        unproven(inside, {**region.context.ranges, **ranges_of(axes)}),
        copy=True,
        origin=next((inner.node.origin for inner in region.below(Block)), None),
    )
    return nest(axes, block)[0]


def _reads(site: Site[Block], region: Site[Stmt], buffer: Buffer, action: str) -> list[Access]:
    """Lists a block's reads of a buffer, and refuses if anything in the region overwrites them."""
    reads = [access for access in site.accesses if access.buffer == buffer and not access.write]
    if not reads or buffer in temporaries_of(region.node):
        raise refusal(action, site, f"It reads no {buffer.name} that exists outside its loops.")
    if conflict := any_conflict(reads, region.accesses, len(region.context.axes)):
        raise refusal(action, site, f"{conflict_text(conflict)}, so a copy would be out of date.")
    return reads


def _clipped(reads: Sequence[Access], region: Site[Stmt]) -> list[Span]:
    """Returns the box that some reads touch, less what a condition keeps all of them from, as in a partial tile."""
    outer = region.context.ranges
    spans = []
    for axis, whole in enumerate(footprint(reads, outer)):
        limits = [
            {c.index + read.indices[axis] for c in read.context.conditions if isinstance(c, Constraint)}
            for read in reads
        ]
        highs = [high for high in set.intersection(*limits) if high.variables <= outer.keys()]
        spans.append(replace(whole, high=simplify(least(whole.high, *highs), outer)) if highs else whole)
    return spans


def _finished(program: Program, source: Buffer, site: Site[Block], action: str) -> Program:
    require_initialized(program, [source.name], site, action, "Try s.reindex, which copies only what is used.")
    return program


def cache_read(
    program: Program, block: str, buffer: str, memory: str = LOCAL, at: str | None = None
) -> tuple[Program, str]:
    """Makes a block read a copy of a buffer, made before its nest or in each iteration of the loop `at`.

    Returns the copy block, whose name is that of the copy.

    Before:
        for i in range(8):
            Y[i] = X[i] + X[i + 1]

    After s.split("i", 4); s.cache_read("Y", "X", at="i_outer"):
        for i_outer in range(2):
            X_local = tw.alloc((16,), "float32", memory="local")
            for X_local_0 in range(5):
                X_local[4 * i_outer + X_local_0] = X[4 * i_outer + X_local_0]  # X_local
            for i_inner in range(4):
                Y[4 * i_outer + i_inner] = X_local[4 * i_outer + i_inner] + X_local[4 * i_outer + i_inner + 1]  # Y
    """
    action = f"cache what block {block} reads"
    site = find_block(program, block)
    source = find_buffer(program, buffer)
    names = Names(program)
    region = region_of(site, at, action)
    spans = _clipped(_reads(site, region, source, action), region)
    cache = Buffer(names.value(f"{buffer}_{checked_memory(memory)}"), source.dtype, source.shape, memory)
    inner = ranges_of(site.axes[len(region.axes) :])
    conditions = () if site.node.init else site.inside.conditions[len(region.context.conditions) :]
    guards = [project_out(condition, inner, site.context.ranges) for condition in conditions]
    copy = _box_copy(
        region, spans, names, cache.name, lambda at: Store(cache, at, Load(source, at)), source.shape, guards
    )
    reading = replace_loads(site.node, buffer, lambda load: Load(cache, load.indices))
    region = region_of(find_block(site.replaced(reading), block), at, action)
    program = _finished(region.replaced(copy, region.node, declaring=(cache,)), source, site, action)
    return program, find(Block, copy)[0].name


def cache_write(program: Program, block: str, memory: str = LOCAL, at: str | None = None) -> tuple[Program, str]:
    """Makes a block write a temporary, which is copied back after its nest or in each iteration of the loop `at`.

    The temporary is filled first if old values are needed. Returns the block that copies back.

    Before:
        for i in range(4):
            for k in range(6):
                Y[i] += X[i, k]

    After s.cache_write("Y", "register", at="i"):
        for i in range(4):
            Y_register = tw.alloc((16,), "float32", memory="register")
            for Y_register_0 in range(1):
                Y_register[Y_register_0 + i] = Y[Y_register_0 + i]  # Y_register
            for k in range(6):
                Y_register[i] += X[i, k]  # Y
            for Y_register_store_0 in range(1):
                Y[Y_register_store_0 + i] = Y_register[Y_register_store_0 + i]  # Y_register_store
    """
    action = f"cache what block {block} writes"
    site = find_block(program, block)
    region = region_of(site, at, action)
    targets = written_by(site.node).difference(buffer.name for buffer in temporaries_of(region.node))
    if len(targets) != 1:
        raise refusal(action, site, "It must write exactly one buffer that exists outside its loops.")
    program, copies = _cached(site, [region], program.buffers[min(targets)], memory, action)
    return program, copies[-1]


def cache(
    program: Program,
    buffer: str,
    memory: str,
    first: str,
    last: str | None = None,
    at: str | None = None,
    clipped: bool = False,
) -> tuple[Program, tuple[str, ...]]:
    """Makes all blocks from `first` to `last` use one copy of a buffer, in each iteration of the loop `at`.

    It is filled if old values are needed, and copied back if it is written. Returns the blocks that do these. If it is
    `clipped`, they leave out what a condition keeps all accesses from.

    Before:
        for i in range(4):
            Y[i] = X[i] + 1
            Z[i] = X[i] * 2

    After s.cache("X", "UB", "Y", "Z", at="i"):
        for i in range(4):
            X_UB = tw.alloc((16,), "float32", memory="UB")
            for X_UB_0 in range(1):
                X_UB[X_UB_0 + i] = X[X_UB_0 + i]  # X_UB
            Y[i] = X_UB[i] + 1.0  # Y
            Z[i] = X_UB[i] * 2.0  # Z
    """
    action = f"cache {buffer} from block {first} on"
    site = find_block(program, first)
    source = find_buffer(program, buffer)
    start, end = (region_of(find_block(program, name), at, action) for name in (first, last or first))
    if start.siblings is not end.siblings or start.position > end.position:
        raise refusal(action, site, f"Block {last} does not come after it in the same loop.")
    regions = start.through(end)
    nodes = [region.node for region in regions]
    if buffer not in touched_by(*nodes) or source in temporaries_of(*nodes) or jumps_out(*nodes):
        raise refusal(action, site, f"They use no {buffer} that exists outside their loops, or a jump leaves them.")
    return _cached(site, regions, source, memory, action, clipped)


def _cached(
    site: Site[Block], regions: Sequence[Site[Stmt]], source: Buffer, memory: str, action: str, clipped: bool = False
) -> tuple[Program, tuple[str, ...]]:
    region = regions[0]
    names = Names(site.program)
    ranges = region.context.ranges
    depth = len(region.context.axes)
    copy = Buffer(names.value(f"{source.name}_{checked_memory(memory)}"), source.dtype, source.shape, memory)
    found = [access for own in regions for access in own.accesses if access.buffer == source]

    def move(touched: Sequence[Access], name: str, origin: Buffer, destination: Buffer) -> list[Stmt]:
        spans = _clipped(touched, region) if clipped else footprint(touched, ranges)
        return [
            _box_copy(region, spans, names, name, lambda at: Store(destination, at, Load(origin, at)), source.shape)
        ]

    writes = [access for access in found if access.write]
    back = move(writes, f"{copy.name}_store", copy, source) if writes else []
    inner = [replace_accesses(own.node, source.name, lambda indices: Load(copy, indices)) for own in regions]
    staged = [
        access for access in accesses([*inner, *back], replace(region.context, certain=True)) if access.buffer == copy
    ]
    certain = [access for access in staged if access.write and access.exact]
    reads = (read for read in staged if not read.write)
    is_needed = any(not read.exact or uncovered_instance(read, certain, {}, depth) is not None for read in reads)
    fill = move(found, copy.name, source, copy) if is_needed else []
    program = region.replaced(*fill, *inner, *back, declaring=(copy,), count=len(regions))
    return _finished(program, source, site, action), tuple(block.name for block in find(Block, *fill, *back))


def padded_reads(store: Store) -> list[tuple[Select, Load, Expr, tuple[Expr, ...]]]:
    """Finds the selects that give a constant outside a box of a buffer, each with its load, constant and box."""
    found = []
    for choice in find(Select, store.value):
        sides = (
            (choice.then, choice.otherwise, choice.condition),
            (choice.otherwise, choice.then, negation(choice.condition)),
        )
        for load, filling, condition in sides:
            constant = not filling.variables and not find(Load, filling)
            if isinstance(load, Load) and constant and is_affine(condition) and not any(map(has_data, load.indices)):
                found.append((choice, load, filling, conjuncts(condition)))
    return found


def cache_padded(
    program: Program,
    block: str,
    buffer: str,
    memory: str = GLOBAL,
    at: str | None = None,
    last: int = -1,
    spare: int = 0,
    dtype: str | None = None,
) -> tuple[Program, str]:
    """Makes a block read a copy of a buffer that includes the constant border which the block reads around it.

    The buffer's axis `last` becomes the last one of the copy, and gets `spare` more elements for `pad` to read.
    Integers are kept as `dtype`, if that holds all their values.

    Before:
        for i in range(8):
            for r in range(3):
                Y[i] += (X[i + r - 1] if 0 <= i + r - 1 < 8 else 0.0) * W[r]

    After s.cache_padded("Y", "X"):
        X_padded = tw.alloc((10,), "float32")
        for X_padded_0 in range(10):
            X_padded[X_padded_0] = X[X_padded_0 - 1] if X_padded_0 >= 1 and X_padded_0 < 9 else 0.0  # X_padded
        for i in range(8):
            for r in range(3):
                Y[i] += X_padded[i + r] * W[r]  # Y
    """
    action = f"cache what block {block} reads"
    site = find_block(program, block)
    source = find_buffer(program, buffer)
    names = Names(program)
    region = region_of(site, at, action)
    node = site.node
    candidates = [item for item in padded_reads(node.store) if item[1].buffer == source] if node.store else []
    if not candidates:
        raise refusal(action, site, f"It has no read of the form {buffer}[...] if ... else constant.")
    _reads(site, region, source, action)
    choice, load, filling, conditions = candidates[0]
    if not -len(load.indices) <= integer(last, "an axis") < len(load.indices):
        raise refusal(action, site, f"{buffer} has no axis {last}.")
    if integer(spare, "a number of elements") < 0:
        raise refusal(action, site, "The number of spare elements cannot be negative.")
    kept = source.dtype if dtype is None else DTYPES.get(str(dtype))
    if kept is None or (kept != source.dtype and not fits_type(choice, kept)):
        raise refusal(action, site, f"{dtype!r} is not an integer type that holds every value of {buffer}.")
    order = sorted(range(len(load.indices)), key=lambda axis: axis == last % len(load.indices))
    over, sizes = ranges_of(node.iterators), size_ranges(program)
    whole = [[symbolic_bound(load.indices[axis], over, sizes, upper) for upper in (False, True)] for axis in order]
    if any(low is None or high is None for low, high in whole):
        raise refusal(action, site, f"There is no box around what it reads of {buffer}.")
    lows = [low or ZERO for low, _ in whole]
    shape = tuple((high or ZERO) - low + 1 for low, (_, high) in zip(lows, whole, strict=True))
    shape = (*shape[:-1], shape[-1] + spare)
    cache = Buffer(names.value(f"{buffer}_padded"), kept, shape, checked_memory(memory))
    tests = [on_coordinate(condition, load, program) for condition in conditions]
    if None in tests:
        raise refusal(action, site, f"Its condition must compare the indices of {buffer} with constants.")

    def store(at: tuple[Index, ...]) -> Store:
        position = [at[order.index(axis)] + lows[order.index(axis)] for axis in range(len(order))]
        inside = [at_least(position[axis] * sign + rest, 0) for axis, sign, rest in filter(None, tests)]
        inside += in_shape(position, source.shape)
        ranges = sizes | {str(value.name): (ZERO, n - 1) for value, n in zip(at, shape, strict=True)}
        sides = (cast_to(cache.dtype, side) for side in (Load(source, tuple(position)), filling))
        return Store(cache, at, select(conjunction(unproven(inside, ranges)), *sides))

    cached = Load(cache, tuple(load.indices[axis] - low for axis, low in zip(order, lows, strict=True)))
    for cast in (cast for cast in find(Cast, node) if cast.value == choice):
        node = replace_expr(node, cast, cast_to(cast.dtype, cached))
    site = find_block(site.replaced(replace_expr(node, choice, cast_to(source.dtype, cached))), block)
    region = region_of(site, at, action)
    *spans, end = footprint([access for access in site.accesses if access.buffer == cache], region.context.ranges)
    spans.append(replace(end, high=end.high + spare, extent=end.extent + spare))
    copy = _box_copy(region, spans, names, cache.name, store, shape)
    program = _finished(region.replaced(copy, region.node, declaring=(cache,)), source, site, action)
    return program, find(Block, copy)[0].name


def on_coordinate(condition: Expr, load: Load, program: Program) -> tuple[int, int, Index] | None:
    """Rewrites a condition as `sign * index + rest >= 0` for the load's index along some axis.

    It returns (axis, sign, rest), or None if the condition has no such form.
    """
    if isinstance(condition, Constraint) and not condition.equality:
        for axis, value in enumerate(load.indices):
            for sign in 1, -1:
                if (rest := condition.index - value * sign).variables <= program.hints.keys():
                    return axis, sign, rest
    return None


class CachingSteps(ScheduleState):
    """The methods of `Schedule` that copy a box of a buffer."""

    cache_read = primitive(cache_read)
    cache_write = primitive(cache_write)
    cache = primitive(cache)
    cache_padded = primitive(cache_padded)
