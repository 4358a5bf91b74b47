"""Primitives that keep two copies of a nest, and pick one at run time from the values in an array."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.coverage import unwritten_read
from tilewright.analysis.proofs import holds
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import FLOAT32, is_float, is_storage_only
from tilewright.ir.expr import Cast, Load, Op, Select, can_fail, cast_to, conjunction, const, in_range
from tilewright.ir.index import ZERO, Expr, has_data, index
from tilewright.ir.nests import nest, own_iterators, renamed_copy
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, If, Store, temporaries_of, written_by
from tilewright.ir.substitute import Names, exchange
from tilewright.schedule.caching import on_coordinate
from tilewright.schedule.handles import find_block, find_buffer, refusal, region_of
from tilewright.schedule.steps import ScheduleState, primitive

_SMALL = 2.0**-50
"""Sums of products of larger bfloat16 numbers are never subnormal."""


def _is_unusual(value: Expr, test: str) -> Expr:
    size = Op("abs", (cast_to(FLOAT32, value) if is_storage_only(value.dtype) else value,))
    if test == "finite":
        return Op("not", (Op("lt", (size, const(math.inf, size.dtype))),))
    return Op("bitand", (Op("gt", (size, const(0, size.dtype))), Op("lt", (size, const(_SMALL, size.dtype)))))


def version(
    program: Program, block: str, buffers: Sequence[str], test: str, at: str | None = None
) -> tuple[Program, str]:
    """Runs a block's nest, or its part inside the loop `at`, only if all elements of some arrays pass a test.

    Otherwise a copy runs, whose block is returned. The test is "finite", or "normal" for numbers that are zero or at
    least 2**-50 in size, as instructions need that take subnormal numbers for zero.

    Before:
        for i in range(8):
            Y[i] = X[i]

    After s.version("Y", ["X"], "finite"):
        unusual = tw.alloc((), "float32")
        unusual = 0.0  # unusual
        for X_0 in range(16):
            unusual += np.float32(1.0) if not abs(X[X_0]) < np.inf else np.float32(0.0)  # unusual_1
        if unusual == 0.0:
            for i in range(8):
                with tw.block("Y", tw.spatial(i, 8)) as i:
                    tw.reads(X[i])
                    tw.writes(Y[i])
                    Y[i] = X[i]
        else:
            for i_unusual in range(8):
                with tw.block("Y_unusual", tw.spatial(i_unusual, 8)) as i:
                    tw.reads(X[i])
                    tw.writes(Y[i])
                    Y[i] = X[i]
    """
    action = f"make two versions of block {block}"
    site, names = find_block(program, block), Names(program)
    region = region_of(site, at, action)
    tested = [find_buffer(program, name) for name in (buffers if isinstance(buffers, list | tuple) else [str(buffers)])]
    if test not in ("finite", "normal") or not all(is_float(buffer.dtype) for buffer in tested):
        raise refusal(action, site, 'It takes arrays of floats, and the test "finite" or "normal".')
    if any(buffer in temporaries_of(region.node) or buffer.name in written_by(region.node) for buffer in tested):
        raise refusal(action, site, "The arrays must not be written inside its loops.")
    count, zero = Load(Buffer(names.value("unusual"), FLOAT32, ()), ()), const(0, FLOAT32)

    def counting(axes: Sequence[Axis], value: Expr) -> Block:
        iterators = own_iterators([*region.axes, *axes])
        return Block(names.block("unusual"), iterators, (Store(count.buffer, (), value),), origin=site.node.origin)

    scans = nest([], counting([], zero))
    for buffer in tested:
        axes = [Axis(names.value(f"{buffer.name}_{n}"), ZERO, extent) for n, extent in enumerate(buffer.shape)]
        found = _is_unusual(Load(buffer, tuple(index(axis.name) for axis in axes)), test)
        scans += nest(axes, counting(axes, Op("add", (count, Select(found, const(1, FLOAT32), zero)))))
    other = renamed_copy((region.node,), names, "unusual")
    branch = If(Op("eq", (count, zero)), (region.node,), other, origin=site.node.origin)
    program = region.replaced(*scans, branch, declaring=(count.buffer,))
    if problem := unwritten_read(program, [buffer.name for buffer in tested if buffer not in program.inputs]):
        raise refusal(action, site, f"Afterwards, {problem}")
    position = [inner.name for inner in find(Block, region.node)].index(block)
    return program, find(Block, *other)[position].name


def skipped_terms(site: Site[Block], load: Load) -> list[Expr]:
    """The conditions of a reduction that only keep a sliding window inside an array."""
    block = site.node
    if not block.store or any(map(has_data, load.indices)):
        return []
    reducing = {iterator.name for iterator in block.iterators if iterator.kind == "reduce"}
    edges = (c for c in block.domain if c.variables & reducing and c.variables & block.store.target.variables)
    return [condition for condition in edges if on_coordinate(condition, load, site.program)]


def _plain_load(factor: Expr) -> Load | None:
    while isinstance(factor, Cast) and (
        not is_float(factor.dtype) or factor.dtype.itemsize > factor.value.dtype.itemsize
    ):
        factor = factor.value
    return factor if isinstance(factor, Load) else None


def fill_skipped(program: Program, block: str, buffer: str, at: str | None = None) -> tuple[Program, str | None]:
    """Makes a sum of products take zero for an element outside an array, where it now skips that term.

    Zero times infinity is not zero, so floats get a `version` for a finite second factor. Returns its other block.

    Before:
        for i in range(8):
            for r in range(3):
                if i + r >= 1:
                    Y[i] += X[i + r - 1] * W[r]

    After s.fill_skipped("Y", "X"):
        unusual = tw.alloc((), "float32")
        unusual = 0.0  # unusual
        for W_0 in range(16):
            unusual += np.float32(1.0) if not abs(W[W_0]) < np.inf else np.float32(0.0)  # unusual_1
        if unusual == 0.0:
            for i in range(8):
                for r in range(3):
                    with tw.block("Y", tw.spatial(i, 8), tw.reduce(r, 3)) as (i, r):
                        tw.reads(Y[i], X[i + r - 1], W[r])
                        tw.writes(Y[i])
                        Y[i] += (X[i + r - 1] if i + r >= 1 else 0.0) * W[r]
        else:
            for i_unusual in range(8):
                for r_unusual in range(3):
                    with tw.block("Y_unusual", tw.spatial(i_unusual, 8), tw.reduce(r_unusual, 3)) as (i, r):
                        tw.domain(i + r >= 1)
                        tw.reads(Y[i], X[i + r - 1], W[r])
                        tw.writes(Y[i])
                        Y[i] += X[i + r - 1] * W[r]
    """
    action = f"fill the terms that block {block} skips"
    site, source = find_block(program, block), find_buffer(program, buffer)
    node, store, region = site.node, site.node.store, region_of(site, at, action)
    reduction = reduction_of(store) if store and not can_fail(store) else None
    term = reduction.term if reduction and reduction.family == "add" else None
    loads = [_plain_load(factor) for factor in term.operands] if isinstance(term, Op) and term.name == "mul" else []
    if not store or len(loads) < 2 or not loads[0] or not loads[1] or loads[0] == loads[1]:
        raise refusal(action, site, "It must be a sum of products of two elements.")
    window, weight = (loads[0], loads[1]) if loads[0].buffer == source else (loads[1], loads[0])
    if window.buffer != source or not (skipped := skipped_terms(site, window)):
        raise refusal(action, site, f"None of its conditions compares an index of {buffer} with a constant.")
    if program.strict and is_float(store.buffer.dtype):
        raise refusal(action, site, "Adding zero can change the sign of a zero, which strict=True forbids.")
    value = exchange(store.value, window, Select(conjunction(skipped), window, const(0, window.dtype)))
    filled = replace(
        node, body=(replace(store, value=value),), domain=tuple(c for c in node.domain if c not in skipped)
    )
    context = site.context.inside(filled)
    for load in store.target, weight:
        inside = (c for n, extent in zip(load.indices, load.buffer.shape, strict=True) for c in in_range(n, 0, extent))
        if not holds(
            context.resolve(conjunction(inside)), context.ranges, (*context.conditions, *context.requirements)
        ):
            raise refusal(action, site, f"The skipped terms might lie outside {load.buffer.name}.")
    other = None
    if is_float(weight.dtype):
        program, other = version(program, block, [weight.buffer.name], "finite", at)
    elif weight.buffer.name in written_by(region.node):
        raise refusal(action, site, f"{weight.buffer.name} is written inside its loops.")
    program = find_block(program, block).replaced(filled)
    if problem := unwritten_read(program, [n.buffer.name for n in (store, weight) if n.buffer not in program.inputs]):
        raise refusal(action, site, f"Afterwards, {problem}")
    return program, other


class VersionSteps(ScheduleState):
    """The methods of `Schedule` that make a faster version for some data."""

    fill_skipped = primitive(fill_skipped)
    version = primitive(version)
