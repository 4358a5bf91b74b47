"""The register tiles and the transposing copies of a vector processor, declared as intrinsics.

A tile adds the outer product of a column and a row to accumulators that stay in registers. Its shape is
limited only by the register count: the accumulators, one row of vectors, and one broadcast element.
"""

import re
from functools import cache

from tilewright.ir.buffer import REGISTER, Buffer
from tilewright.ir.dtypes import DTYPES, DType, is_float
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import ZERO, index
from tilewright.ir.intrinsic import Intrinsic, Operand
from tilewright.ir.nests import nest
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.stmt import Axis, Store
from tilewright.targets.target import Target

TILE_TYPES = tuple(DTYPES[name] for name in ("float32", "float64", "int32", "int64", "uint32", "uint64"))
SYMBOLS = {"add": "+", "sub": "-"}

_UNITS = 2
"""Vector multiply-adds, and loads, that a core starts in a cycle."""
_LATENCY = 4.6
"""Four cycles on most cores, but a tile that only just covers them stalls on every hiccup."""
_TRANSPOSE = re.compile(r"transpose_([a-z]+\d+)_(2|4|8|16)")
_NAME = re.compile(r"outer_(add|sub)_([a-z]+\d+)_([1-9]\d?)x([1-9]\d?)x(2|4|8|16)")


def tile_shapes(target: Target) -> list[tuple[int, int]]:
    """The rows and the vectors in a row of each tile that fits the registers."""
    spare = 1 if target.features else 2  # without fused multiply-add, the product needs a register too
    return [
        (rows, vectors)
        for vectors in range(1, target.registers // 2 + 1)
        for rows in range(1, target.registers // 2 + 1)
        if rows * vectors + (vectors if rows > 1 else 1) + spare <= target.registers
    ]


def tile_cycles(dtype: DType, rows: int, vectors: int) -> float:
    """Bound by the multipliers, by the loads, or by the latency of one accumulator's chain."""
    multiplies = rows * vectors * (1 if is_float(dtype) else dtype.itemsize // 2)
    return max(multiplies / _UNITS, (rows + vectors) / _UNITS, _LATENCY) + (rows + 2 * vectors) / 16


@cache
def register_tile(combiner: str, dtype: DType, rows: int, vectors: int, lanes: int) -> Intrinsic:
    """`C[i, j] += A[i] * B[j]`, or with `-=`. A's elements may lie anywhere."""
    i, j, columns = index("i"), index("j"), vectors * lanes
    a, b = Buffer("A", dtype, (index(rows),)), Buffer("B", dtype, (index(columns),))
    c = Buffer("C", dtype, (index(rows), index(columns)))
    update = Store(c, (i, j), Op(combiner, (Load(c, (i, j)), Op("mul", (Load(a, (i,)), Load(b, (j,)))))))
    name = f"outer_{combiner}_{dtype.name}_{rows}x{vectors}x{lanes}"
    body = nest([Axis("i", ZERO, index(rows)), Axis("j", ZERO, index(columns))], update)
    meaning = Program(name, tuple(ArrayParameter(buffer.name, buffer) for buffer in (a, b, c)), body)
    code = [f"const __auto_type tw_b{v} = ${{B[{v * lanes}]}};" for v in range(vectors)]
    for row in range(rows):
        code.append(f"const __auto_type tw_a{row} = ${{A[{row}]}};")
        code += [f"${{C[{row}, {v * lanes}]}} {SYMBOLS[combiner]}= tw_a{row} * tw_b{v};" for v in range(vectors)]
    operands = (Operand("A", 0), Operand("B", 1, lanes=lanes), Operand("C", 2, REGISTER, lanes))
    return Intrinsic(name, meaning, operands, "\n".join(code), tile_cycles(dtype, rows, vectors))


@cache
def transposing_copy(dtype: DType, lanes: int) -> Intrinsic:
    """`Y[i, j] = X[j, i]` on a square of vectors, by swapping ever smaller blocks between pairs of rows."""
    i, j, shape = index("i"), index("j"), (index(lanes), index(lanes))
    x, y, name = Buffer("X", dtype, shape), Buffer("Y", dtype, shape), f"transpose_{dtype.name}_{lanes}"
    body = nest([Axis("i", ZERO, shape[0]), Axis("j", ZERO, shape[1])], Store(y, (i, j), Load(x, (j, i))))
    rows = [f"tw_{lanes}_{row}" for row in range(lanes)]
    code = [f"const __auto_type {rows[row]} = ${{X[{row}, 0]}};" for row in range(lanes)]
    for size in (lanes >> shift for shift in range(1, lanes.bit_length())):
        old, rows = rows, [f"tw_{size}_{row}" for row in range(lanes)]
        for row in range(lanes):
            picks = (f"{old[row & ~size | lane & size]}[{lane & ~size | row & size}]" for lane in range(lanes))
            code.append(f"__typeof__({old[0]}) {rows[row]} = {{{', '.join(picks)}}};")
    code += [f"${{Y[{row}, 0]}} = {rows[row]};" for row in range(lanes)]
    meaning = Program(name, (ArrayParameter("X", x), ArrayParameter("Y", y)), body)
    return Intrinsic(
        name, meaning, (Operand("X", 1, lanes=lanes), Operand("Y", 1, lanes=lanes)), "\n".join(code), 2 * lanes
    )


def builtin_intrinsic(name: str) -> Intrinsic | None:
    if (found := _TRANSPOSE.fullmatch(name)) and found[1] in (dtype.name for dtype in TILE_TYPES):
        return transposing_copy(DTYPES[found[1]], int(found[2]))
    if (found := _NAME.fullmatch(name)) and found[2] in (dtype.name for dtype in TILE_TYPES):
        return register_tile(found[1], DTYPES[found[2]], int(found[3]), int(found[4]), int(found[5]))
    return None
