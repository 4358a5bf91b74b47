"""Keeps two copies of a nest, and picks one at run time from the sizes or from the values in some arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.ir.bounds import interval, size_ranges
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import FLOAT32, is_float, is_storage_only
from tilewright.ir.expr import TRUE, Load, Op, Select, at_least, cast_to, conjunction, const, equal, less
from tilewright.ir.index import ZERO, Expr, Index, index
from tilewright.ir.names import Names
from tilewright.ir.nests import guarded, has_data_bounds, nest, own_iterators, renamed_copy
from tilewright.ir.node import Node, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, If, Loop, Stmt, Store, temporaries_of, written_by
from tilewright.schedule.handles import (
    find_block,
    find_buffer,
    integer,
    movable_loop,
    parse_indices,
    refusal,
    region_of,
    require_initialized,
)
from tilewright.schedule.steps import ScheduleState, primitive

_SMALL = 2.0**-50
"""Sums of products of larger bfloat16 numbers are never subnormal."""

Scan = tuple[Sequence[Axis], Expr]
"""Some loops, and a condition whose true instances are counted in them."""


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
    site = find_block(program, block)
    names = Names(program)
    region = region_of(site, at, action)
    tested = [find_buffer(program, name) for name in (buffers if isinstance(buffers, list | tuple) else [str(buffers)])]
    if test not in ("finite", "normal") or not all(is_float(buffer.dtype) for buffer in tested):
        raise refusal(action, site, 'It takes arrays of floats, and the test "finite" or "normal".')
    if _changes(region.node, tested):
        raise refusal(action, site, "The arrays must not be written inside its loops.")
    scans = []
    for buffer in tested:
        axes = [Axis(names.value(f"{buffer.name}_{n}"), ZERO, extent) for n, extent in enumerate(buffer.shape)]
        scans.append((axes, _is_unusual(Load(buffer, tuple(index(axis.name) for axis in axes)), test)))
    outer = region
    while outer.parent and isinstance(outer.parent.node, Loop) and not _changes(outer.parent.node, tested):
        outer = outer.parent
    zero = const(0, FLOAT32)
    program, other = two_versions(site, region, outer, scans, lambda count: Op("eq", (count, zero)), names, "unusual")
    require_initialized(program, [buffer.name for buffer in tested], site, action)
    return program, other


def two_versions(
    site: Site[Block],
    region: Site[Stmt],
    outer: Site[Stmt],
    scans: Sequence[Scan],
    passes: Callable[[Expr], Expr],
    names: Names,
    suffix: str,
) -> tuple[Program, str]:
    """Runs `region` if a count passes a test, and otherwise a copy of it. Returns the copy of the block at `site`.

    The count is taken before `outer`, which is the region or a loop around it.
    """
    count = Load(Buffer(names.value(suffix), FLOAT32, ()), ())
    zero = const(0, FLOAT32)

    def setting(axes: Sequence[Axis], value: Expr) -> Sequence[Stmt]:
        store = Store(count.buffer, (), value)
        iterators = own_iterators([*outer.axes, *axes])
        return nest(axes, Block(names.block(suffix), iterators, (store,), origin=site.node.origin))

    counting = [*setting([], zero)]
    for axes, condition in scans:
        counting += setting(axes, Op("add", (count, Select(condition, const(1, FLOAT32), zero))))
    other = renamed_copy((region.node,), names, suffix)
    branch = If(passes(count), (region.node,), other, origin=site.node.origin)
    changed = find_block(region.replaced(branch), site.node.name).path[len(outer.path) - 1]
    position = [inner.name for inner in find(Block, region.node)].index(site.node.name)
    return changed.replaced(*counting, changed.node, declaring=(count.buffer,)), find(Block, *other)[position].name


def specialize(
    program: Program,
    loop: str,
    multiples: Mapping[str, int] | None = None,
    limits: Mapping[str, int] | None = None,
    margins: Sequence[str | Index] = (),
) -> tuple[Program, str]:
    """Runs a loop only if some symbolic sizes are multiples of numbers, and if some are at most their limits.

    Otherwise a copy runs, which is returned. The limits give constant extents to the loops that they bound.
    `margins` are further formulas of the sizes, none of which may be negative.

    Before:
        for i in range(len(Y)):
            Y[i] = 0

    After s.specialize("i", multiples={"Y_0": 4}, limits={"Y_0": 64}):
        if Y_0 % 4 == 0 and Y_0 < 65:
            for i in range(64):
                with tw.block("Y", tw.spatial(i, Y_0), where=i < Y_0) as i:
                    tw.writes(Y[i])
                    Y[i] = 0.0
        else:
            for i_any in range(Y_0):
                with tw.block("Y_any", tw.spatial(i_any, Y_0)) as i:
                    tw.writes(Y[i])
                    Y[i] = 0.0
    """
    action = f"specialize loop {loop}"
    site = movable_loop(program, loop, action)
    tables = [{} if table is None else table for table in (multiples, limits)]
    if not all(isinstance(table, Mapping) and table.keys() <= program.hints.keys() for table in tables):
        raise refusal(action, site, "It takes dictionaries from the names of symbolic sizes to numbers.")
    factors, tops = ({size: integer(n, f"the number for {size}", 1) for size, n in table.items()} for table in tables)
    ranges = {**size_ranges(program), **{size: (ZERO, index(top)) for size, top in tops.items()}}

    def boxed(node: Node) -> Node:
        if not isinstance(node, Loop) or len(node.axes) > 1 or has_data_bounds(node):
            return node
        (axis,) = node.axes
        if axis.start.terms or not axis.stop.terms or not axis.stop.variables <= tops.keys():
            return node
        box = replace(axis, stop=index(max(int(interval(axis.stop, ranges)[1]), axis.start.offset + 1)))
        return replace(node, axes=(box,), body=guarded(node.body, [less(index(axis.name), axis.stop)]))

    tests = [equal(index(size) % factor, 0) for size, factor in factors.items()]
    tests += [at_least(top, index(size)) for size, top in tops.items()]
    tests += [at_least(margin, 0) for margin in parse_indices(program, margins, ())[1]]
    if (condition := conjunction(tests)) == TRUE:
        return program, site.node.name
    other = renamed_copy((site.node,), Names(program), "any")
    branch = If(condition, (rewrite(site.node, boxed),), other, origin=site.node.origin)
    return site.replaced(branch), find(Loop, *other)[0].name


def _changes(node: Stmt, buffers: Sequence[Buffer]) -> bool:
    return any(buffer in temporaries_of(node) or buffer.name in written_by(node) for buffer in buffers)


def _is_unusual(value: Expr, test: str) -> Expr:
    size = Op("abs", (cast_to(FLOAT32, value) if is_storage_only(value.dtype) else value,))
    if test == "finite":
        return Op("not", (Op("lt", (size, const(math.inf, size.dtype))),))
    return Op("bitand", (Op("gt", (size, const(0, size.dtype))), Op("lt", (size, const(_SMALL, size.dtype)))))


class VersionSteps(ScheduleState):
    """The methods of `Schedule` that make a faster version for some data or sizes."""

    version = primitive(version)
    specialize = primitive(specialize)
