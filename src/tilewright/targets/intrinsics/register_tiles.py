"""Defines the register tiles and the transposing copies that every vector processor has.

A tile adds the outer product of a column and a row to accumulators that stay in registers. Its shape is
limited only by the register count: the accumulators, one row of vectors, and one broadcast element.
"""

from functools import cache, partial

from tilewright.ir.buffer import REGISTER
from tilewright.ir.dtypes import DTYPES, DType, is_float
from tilewright.ir.expr import Op
from tilewright.ir.intrinsic import MULTIPLY_ADD, Intrinsic, Operand
from tilewright.targets.base import Core, Target
from tilewright.targets.intrinsics.families import Family, Member, meaning, tile_cycles, tile_shapes

TILE_TYPES = tuple(DTYPES[name] for name in ("float32", "float64", "int32", "int64", "uint32", "uint64"))

GROUPED_TYPES = ("int8", "uint8", "int16", "bfloat16")
"""The types that dot products take in groups of 32 bits."""

_X86_MACROS = {32: "__AVX__", 64: "__AVX512F__"}
"""What the compiler defines if it has registers of so many bytes."""

_SHUFFLE = """#ifdef __clang__
#define tw_shuffle __builtin_shufflevector
#else
#define tw_shuffle(a, b, ...) __builtin_shuffle(a, b, (tw_picks){__VA_ARGS__})
#endif"""
"""Picks lanes from two vectors. Spelled lane by lane, a transposition would take GCC longer than a whole product."""


def product_cycles(core: Core, dtype: DType, rows: int, vectors: int) -> float:
    """Estimates one step of a tile. Integers have no multiply-add, and wide ones multiply slowly."""
    return tile_cycles(core, rows, vectors, 1 if is_float(dtype) else dtype.itemsize // 2)


def product_shapes(target: Target) -> list[tuple[int, int]]:
    """Lists the tiles that leave a register for the broadcast element and, without multiply-add, for the product."""
    return tile_shapes(target.registers, 1 if target.has_fma else 2)


def register_tiles(target: Target, combiner: str, dtype: DType) -> Family:
    """Returns the register tiles of all sizes that a target has for a type."""
    lanes = target.lanes(dtype)
    members = [
        Member(
            {"i": rows, "j": vectors * lanes},
            product_cycles(target.core, dtype, rows, vectors),
            partial(register_tile, combiner, dtype, rows, vectors, lanes),
        )
        for rows, vectors in product_shapes(target)
    ]
    return Family(register_tile(combiner, dtype, 2, 1, lanes), members)


@cache
def register_tile(combiner: str, dtype: DType, rows: int, vectors: int, lanes: int) -> Intrinsic:
    """Builds the intrinsic for `C[i, j] += A[i] * B[j]`, or with `-=`. A's elements may lie anywhere."""
    name = f"outer_{combiner}_{dtype.name}_{rows}x{vectors}x{lanes}"
    arrays = {"A": (dtype, "i"), "B": (dtype, "j"), "C": (dtype, "ij")}
    loops = meaning(
        name, {"i": rows, "j": vectors * lanes}, arrays, lambda a, b, c: Op(combiner, (c, Op("mul", (a, b))))
    )
    code = [f"__auto_type tw_b{v} = ${{B[{v * lanes}]}};" for v in range(vectors)]
    if rows > 1 and (macro := _X86_MACROS.get(lanes * dtype.itemsize)):
        # Empty assembly keeps the row in registers. GCC would often load it again for each multiply-add.
        pins = " ".join(f'__asm__("" : "+v"(tw_b{v}));' for v in range(vectors))
        code += [f"#ifdef {macro}", pins, "#endif"]
    for row in range(rows):
        code.append(f"const __auto_type tw_x{row} = ${{A[{row}]}};")
        code.append(f"const __typeof__(tw_b0) tw_a{row} = {{{', '.join([f'tw_x{row}'] * lanes)}}};")
        for v in range(vectors):
            total = f"${{C[{row}, {v * lanes}]}}"
            code.append(f"{total} = {MULTIPLY_ADD[combiner]}(tw_a{row}, tw_b{v}, {total});")
    operands = (Operand("A", 0), Operand("B", 1, lanes=lanes), Operand("C", 2, REGISTER, lanes))
    return Intrinsic(name, loops, operands, "\n".join(code), product_cycles(Core(), dtype, rows, vectors))


@cache
def transposing_copy(dtype: DType, lanes: int) -> Intrinsic:
    """Builds `Y[i, j] = X[j, i]` on a square of vectors, which swaps ever smaller blocks between pairs of rows.

    Narrow elements move in groups of 32 bits, as dot products take them: `Y[i, j, k] = X[j, i, k]`.
    """
    name = f"transpose_{dtype.name}_{lanes}"
    lane_bytes = max(dtype.itemsize, 4)
    group = {"k": 4 // dtype.itemsize} if dtype.itemsize < 4 else {}
    arrays = {"X": (dtype, "".join(["ji", *group])), "Y": (dtype, "".join(["ij", *group]))}
    loops = meaning(name, {"i": lanes, "j": lanes, **group}, arrays, lambda x, _: x)

    def vector(array: str, row: int) -> str:
        return f"*(tw_stored *)&${{{array}[{row}, 0, 0]}}" if group else f"${{{array}[{row}, 0]}}"

    rows = [f"tw_{lanes}_{row}" for row in range(lanes)]
    code = [_SHUFFLE, f"typedef int{8 * lane_bytes}_t tw_picks __attribute__((vector_size({lanes * lane_bytes})));"]
    if group:
        code.append("typedef tw_picks tw_stored __attribute__((aligned(1), may_alias));")
    code += [f"const __auto_type {rows[row]} = {vector('X', row)};" for row in range(lanes)]
    for size in (lanes >> shift for shift in range(1, lanes.bit_length())):
        old = rows
        rows = [f"tw_{size}_{row}" for row in range(lanes)]
        for row in range(lanes):
            picks = ", ".join(str(lane & ~size | row & size | (lanes if lane & size else 0)) for lane in range(lanes))
            code.append(f"const __auto_type {rows[row]} = tw_shuffle({old[row & ~size]}, {old[row | size]}, {picks});")
    code += [f"{vector('Y', row)} = {rows[row]};" for row in range(lanes)]
    operands = tuple(Operand(array, 2) if group else Operand(array, 1, lanes=lanes) for array in arrays)
    return Intrinsic(name, loops, operands, "\n".join(code), 2 * lanes)
