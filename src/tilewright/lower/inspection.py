"""Tests at run time what lets the iterations of a parallel loop write segments of one array (an inspector).

for n in parallel(m):                       if 0 <= P[0] <= P[1] <= ... <= P[m]:
    for k in range(P[n], P[n + 1]):             for n in parallel(m): ...
        A[k] = ...                          else:
                                                for n in range(m): ...
"""

from dataclasses import replace

from tilewright.analysis.segments import Segment, written_segments
from tilewright.ir.bounds import ranges_of, symbolic_bound
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import TRUE, Load, Op, const
from tilewright.ir.index import ZERO, Index, greatest, has_data, index, least
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds, renamed_copy
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, named, sites
from tilewright.ir.stmt import Axis, Block, If, Loop
from tilewright.lower.carries import assign


def inspect_segments(program: Program) -> Program:
    """Gives each parallel loop that writes segments a serial twin, which runs if their table is not sorted."""
    names = Names(program)
    for site in reversed(sites(program, Loop, _may_have_segments)):
        site = named(program, Loop, site.node.name) or site
        if segments := [each for own in written_segments(site.node, site.context).values() for each in own]:
            is_sorted = Load(Buffer(names.value("is_sorted"), BOOL, ()), ())
            tables = dict.fromkeys(segment.table for segment in segments)
            tests = (
                _test(site, [each for each in segments if each.table == table], is_sorted, names) for table in tables
            )
            serial = renamed_copy((replace(site.node, kind="serial"),), names, "serial")
            body = assign(is_sorted, TRUE), *tests, If(is_sorted, (site.node,), serial)
            program = site.replaced(Block(names.block("inspected"), (), body, temporaries=(is_sorted.buffer,)))
    return program


def _may_have_segments(loop: Loop) -> bool:
    return loop.kind == "parallel" and any(map(has_data_bounds, find(Loop, *loop.body)))


def _test(site: Site[Loop], segments: list[Segment], is_sorted: Load, names: Names) -> Loop:
    """Returns a loop that tests the part of a table which some segments may use."""
    table = segments[0].table
    last = table.shape[0] - 2
    ends: tuple[list[Index], list[Index]] = [], []
    for segment in segments:
        inner = ranges_of(segment.access.context.axes[len(site.context.axes) :])
        for is_upper, otherwise in (False, ZERO), (True, last):
            bound = symbolic_bound(segment.number, inner, site.context.ranges, is_upper)
            ends[is_upper].append(otherwise if bound is None or has_data(bound) else bound)
    axis = Axis(names.value("segment"), greatest(least(*ends[0]), 0), least(greatest(*ends[1]), last) + 1)
    start, stop = (Load(table, (index(axis.name) + n,)) for n in range(2))
    in_order = Op("bitand", (Op("le", (const(0, table.dtype), start)), Op("le", (start, stop))))
    return Loop((axis,), (assign(is_sorted, Op("bitand", (is_sorted, in_order))),), "vector")
