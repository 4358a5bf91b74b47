"""Groups the iterations of a CPU's parallel loop into tasks by its grain, evenly at whatever sizes it runs.

for i, j in parallel(m, 8, grain=16):       for i_run, j in parallel(runs, 8):  # runs = ceil(m / 16)
    ...                                         for i in range(i_run * m // runs, (i_run + 1) * m // runs):
                                                    ...
"""

import math
from dataclasses import replace

from tilewright.ir.index import ZERO, ceil_div, greatest, index, least, product
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import N, contains
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Loop, map_bodies


def group_iterations(program: Program, threads: int) -> Program:
    """Gives each parallel loop with a grain a serial loop inside. Its bounds are not affine, so this comes last."""
    return _visit(program, threads, Names(program))


def _visit(node: N, threads: int, names: Names) -> N:
    if not contains(Loop, node):
        return node
    if isinstance(node, Loop) and node.kind == "parallel" and node.grain > 1 and not has_data_bounds(node):
        return _grouped(node, threads, names)  # type: ignore[return-value]
    return map_bodies(node, lambda body: tuple(_visit(child, threads, names) for child in body))


def _grouped(loop: Loop, threads: int, names: Names) -> Loop:
    first, *others = loop.axes
    count = ceil_div(first.extent, loop.grain)
    unit = threads // math.gcd(threads, product(axis.extent for axis in others).constant or 1)
    if unit > 1:  # Several runs are as many as the threads can share evenly, and a single one stays.
        count = least(ceil_div(count, unit) * unit, (count - 1) * unit + 1)
    run = names.value(f"{first.name}_run")
    start, stop = (first.start + n * first.extent // greatest(count, 1) for n in (index(run), index(run) + 1))
    inner = Loop((Axis(first.name, start, stop),), loop.body, temporaries=loop.temporaries)
    return replace(loop, axes=(Axis(run, ZERO, count), *others), body=(inner,), temporaries=(), grain=1)
