"""Defines the register tiles for a factor with two unsigned 4-bit numbers in each byte, which they unpack themselves.

    C[i, j] += int32(A[i, k]) * int32(B[j, k] & 15) + int32(D[i, k]) * int32(B[j, k] >> 4)

A and D are signed bytes. Such a small B suits a signed instruction too, and cannot make `vpmaddubsw` saturate.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from tilewright.ir.buffer import REGISTER
from tilewright.ir.dtypes import DTYPES, INT32
from tilewright.ir.expr import Cast, Op, const
from tilewright.ir.index import Expr
from tilewright.ir.intrinsic import Intrinsic, Operand
from tilewright.targets.base import Core, Target
from tilewright.targets.intrinsics.families import Family, Member, meaning, tile_cycles, tile_shapes

_ANY_CORE = Core()
_INT8, _UINT8 = DTYPES["int8"], DTYPES["uint8"]
_DEPTH = 4
"""So many bytes of B go into each lane."""
_UNPACKING = 0.5
"""How many products unpacking a vector of B is worth. Its three instructions mostly run on other ports."""


@dataclass(frozen=True)
class NibbleProduct:
    """Describes the instructions of one kind of processor."""

    feature: str
    vector_bytes: tuple[int, ...]
    assembly: tuple[str, ...]
    """Adds the products of %[a] with %[low] and of %[d] with %[high] to %[c]. It may use %[t], %[u] and %[ones]."""
    constraint: str = "v"
    flags: tuple[str, ...] = ()

    @property
    def is_split(self) -> bool:
        """Says whether it sums in 16 bits first, in registers of its own."""
        return "%[t]" in self.assembly[0]


_VNNI = "vpdpbusd %[a], %[low], %[c]", "vpdpbusd %[d], %[high], %[c]"
_SDOT = "sdot %[c].4s, %[a].16b, %[low].16b", "sdot %[c].4s, %[d].16b, %[high].16b"
_AVX2 = (
    "vpmaddubsw %[a], %[low], %[t]",
    "vpmaddubsw %[d], %[high], %[u]",
    "vpaddw %[u], %[t], %[t]",
    "vpmaddwd %[ones], %[t], %[t]",
    "vpaddd %[t], %[c], %[c]",
)
NIBBLE_PRODUCTS = {
    "avx512_vnni_nibbles": NibbleProduct("avx512_vnni", (64,), _VNNI),
    "avx_vnni_nibbles": NibbleProduct("avx_vnni", (32,), tuple(f"%{{vex%}} {line}" for line in _VNNI), "x"),
    "vpmaddubsw_nibbles": NibbleProduct("avx2", (32, 64), _AVX2),
    "sdot_nibbles": NibbleProduct("asimddp", (16,), _SDOT, "w", ("-march=armv8.2-a+dotprod",)),
}


def nibble_families(target: Target) -> list[Family]:
    """Returns the tiles of all sizes for the best of these instructions that a target has, if it has any."""
    for stem, row in NIBBLE_PRODUCTS.items():
        if row.feature in target.features and target.vector_bytes in row.vector_bytes:
            make = partial(nibble_tile, stem, target.vector_bytes)
            shapes = nibble_shapes(row, target.vector_bytes, target.registers, target.core)
            members = [Member(dict(zip("ijk", at, strict=True)), cycles, partial(make, *at)) for at, cycles in shapes]
            return [Family(make(2, target.vector_bytes // 4, _DEPTH), members)]
    return []


def nibble_shapes(
    row: NibbleProduct, vector_bytes: int, registers: int = 32, core: Core = _ANY_CORE
) -> Iterator[tuple[tuple[int, int, int], float]]:
    """Yields the extents of i, j and k of each tile, with its cycles."""
    spare = 4 if row.is_split else 3
    for tall, wide in tile_shapes(registers, spare):
        if (tall + 2) * wide + spare <= registers:
            operations = (3 if row.is_split else 2) + _UNPACKING / tall
            yield (tall, wide * vector_bytes // 4, _DEPTH), tile_cycles(core, tall, wide, operations, 2 * tall + wide)


@cache
def nibble_tile(stem: str, vector_bytes: int, rows: int, columns: int, depth: int) -> Intrinsic:
    """Builds the intrinsic for one size of tile."""
    row = NIBBLE_PRODUCTS[stem]
    name = f"{stem}_{rows}x{columns}x{depth}_{8 * vector_bytes}"
    arrays = {"A": (_INT8, "ik"), "D": (_INT8, "ik"), "B": (_UINT8, "jk"), "C": (INT32, "ij")}
    return Intrinsic(
        name,
        meaning(name, {"i": rows, "j": columns, "k": depth}, arrays, _update),
        (Operand("A", 1), Operand("D", 1), Operand("B", 2), Operand("C", 2, REGISTER, vector_bytes // 4)),
        "\n".join(_code(row, rows, columns, vector_bytes)),
        dict(nibble_shapes(row, vector_bytes))[rows, columns, depth],
        features=(row.feature, "avx512") if vector_bytes == 64 else (row.feature,),
        flags=row.flags,
    )


def _update(a: Expr, d: Expr, b: Expr, c: Expr) -> Expr:
    pairs = (a, Op("bitand", (b, const(15, _UINT8)))), (d, Op("rshift", (b, const(4, _UINT8))))
    return Op("add", (c, Op("add", tuple(Op("mul", (Cast(INT32, x), Cast(INT32, y))) for x, y in pairs))))


def _code(row: NibbleProduct, rows: int, columns: int, vector_bytes: int) -> Iterator[str]:
    kind = row.constraint
    starts = range(0, columns, vector_bytes // 4)
    assembly = "\\n\\t".join(row.assembly)
    spare = ones = ""
    yield "typedef uint32_t tw_word __attribute__((aligned(1), may_alias));"
    yield f"typedef uint32_t tw_words __attribute__((vector_size({vector_bytes})));"
    yield "typedef tw_words tw_memory_words __attribute__((aligned(1), may_alias));"
    if row.is_split:
        yield "tw_words tw_t, tw_u;"
        yield "const tw_words tw_ones = (tw_words){0} + 0x10001;"
        spare = f', [t] "=&{kind}"(tw_t), [u] "=&{kind}"(tw_u)'
        ones = f', [ones] "{kind}m"(tw_ones)'
    for n in starts:
        yield f"const tw_words tw_b{n} = *(const tw_memory_words *)&${{B[{n}, 0]}};"
        yield f"const tw_words tw_low{n} = tw_b{n} & 0x0f0f0f0f, tw_high{n} = tw_b{n} >> 4 & 0x0f0f0f0f;"
    for m in range(rows):
        for name in "AD":
            yield f"const tw_words tw_{name.lower()}{m} = (tw_words){{0}} + *(const tw_word *)&${{{name}[{m}, 0]}};"
        for n in starts:
            numbers = {"a": m, "d": m, "low": n, "high": n}
            inputs = ", ".join(f'[{name}] "{kind}"(tw_{name}{number})' for name, number in numbers.items())
            yield f'__asm__("{assembly}" : [c] "+&{kind}"(${{C[{m}, {n}]}}){spare} : {inputs}{ones});'
