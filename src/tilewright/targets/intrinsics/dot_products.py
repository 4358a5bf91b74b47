"""Defines the instructions that sum products of narrow numbers: `C[i, j] += wide(A[i, k]) * wide(B[k, j])`.

They come in three forms. A *dot* instruction sums 32 bits of each factor into each lane. A *block* instruction
multiplies two rows by two columns. AMX multiplies whole matrices in registers of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

from tilewright.ir.buffer import REGISTER, Layout, addresses, coordinate
from tilewright.ir.dtypes import FLOAT32, INT32, dtype_named
from tilewright.ir.expr import Cast, Op
from tilewright.ir.intrinsic import Intrinsic, Operand
from tilewright.targets.base import Core, Target
from tilewright.targets.intrinsics.families import Family, Member, meaning, tile_cycles, tile_shapes

_ANY_CORE = Core()
_SPLIT_COST = 1.25
"""What a multiplication and a separate addition cost together. Additions also run on ports that cannot multiply."""
_ARM = "-march=armv8.2-a+dotprod"
_FLAGS = {"asimddp": (_ARM,), "i8mm": (f"{_ARM}+i8mm+bf16",), "bf16": (f"{_ARM}+i8mm+bf16",)}
"""The flags that an assembler needs for each of Arm's features. x86 needs none."""

_AMX_DEFINITIONS = """
static const struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } tw_amx_shapes =
  {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

/* Linux lends the tile registers only to a process that has asked for them, by arch_prctl. */
__attribute__((constructor)) static void tw_amx_request(void) {
  long call = 158;
  __asm__ volatile("syscall" : "+a"(call) : "D"(0x1023L), "S"(18L) : "rcx", "r11", "memory");
}"""


@dataclass(frozen=True)
class Product:
    """Describes one such instruction."""

    feature: str
    """What the processor must have, as /proc/cpuinfo names it."""
    first: str
    second: str
    """The types of A and B."""
    assembly: str
    """Adds the products of %[a] and %[b] to %[c]. It may use the register %[t]."""
    vector_bytes: tuple[int, ...] = (32, 64)
    form: str = "dot"
    """One of "dot", "block" and "amx"."""

    @property
    def is_arm(self) -> bool:
        """Says whether it is one of Arm's."""
        return self.vector_bytes == (16,)

    @property
    def group(self) -> int:
        """Returns how many elements fill 32 bits."""
        return 4 if self.first.endswith("8") else 2


def _arm(feature: str, first: str, second: str, name: str) -> Product:
    shape = "8h" if first == "bfloat16" else "16b"
    assembly = f"{name} %[c].4s, %[a].{shape}, %[b].{shape}"
    return Product(feature, first, second, assembly, (16,), "block" if name.endswith("mmla") else "dot")


def _vnni(feature: str, prefix: str, *vector_bytes: int) -> dict[str, Product]:
    return {
        f"{feature}_us": Product(feature, "uint8", "int8", f"{prefix}vpdpbusd %[b], %[a], %[c]", vector_bytes),
        f"{feature}_su": Product(feature, "int8", "uint8", f"{prefix}vpdpbusd %[a], %[b], %[c]", vector_bytes),
        f"{feature}_words": Product(feature, "int16", "int16", f"{prefix}vpdpwssd %[b], %[a], %[c]", vector_bytes),
    }


PRODUCTS = {
    # vpmaddubsw would do twice the work, but it saturates.
    "vpmaddwd": Product("avx2", "int16", "int16", "vpmaddwd %[b], %[a], %[t]\\n\\tvpaddd %[t], %[c], %[c]"),
    **_vnni("avx512_vnni", "", 64),
    **_vnni("avx_vnni", "%{vex%} ", 32),
    "vdpbf16ps": Product("avx512_bf16", "bfloat16", "bfloat16", "vdpbf16ps %[b], %[a], %[c]", (64,)),
    **{
        (name := f"tdpb{a[0]}{b[0]}d".replace("i", "s")): Product("amx_int8", a, b, name, (64,), "amx")
        for a, b in product(("int8", "uint8"), repeat=2)
    },
    "tdpbf16ps": Product("amx_bf16", "bfloat16", "bfloat16", "tdpbf16ps", (64,), "amx"),
    "sdot": _arm("asimddp", "int8", "int8", "sdot"),
    "udot": _arm("asimddp", "uint8", "uint8", "udot"),
    "smmla": _arm("i8mm", "int8", "int8", "smmla"),
    "ummla": _arm("i8mm", "uint8", "uint8", "ummla"),
    "usmmla": _arm("i8mm", "uint8", "int8", "usmmla"),
    "bfmmla": _arm("bf16", "bfloat16", "bfloat16", "bfmmla"),
}


def optional_features(target: Target) -> tuple[str, ...]:
    """Lists the features beyond a target's own that would give it further instructions for its vectors."""
    features = (row.feature for row in PRODUCTS.values() if target.vector_bytes in row.vector_bytes)
    return tuple(dict.fromkeys(feature for feature in features if feature not in target.features))


def product_family(target: Target, stem: str) -> Family:
    """Returns the register tiles of all sizes that a target has for an instruction."""
    members = [
        Member(dict(zip("ijk", shape, strict=True)), cycles, partial(product_tile, stem, *shape, target.vector_bytes))
        for shape, cycles in shapes(PRODUCTS[stem], target.vector_bytes, target.registers, target.core)
    ]
    sample = next(member for member in members if member.extents["i"] > 1)
    assert sample.make
    return Family(sample.make(), members)


def shapes(
    row: Product, vector_bytes: int, registers: int = 32, core: Core = _ANY_CORE
) -> Iterator[tuple[tuple[int, int, int], float]]:
    """Yields the extents of i, j and k of each tile, with its cycles."""
    if row.form == "amx":
        for tall, wide, steps in product((1, 2), (1, 2), (1, 2, 4, 8, 16)):
            work = max(16 * tall * wide, 12 * (tall + wide), 52) * steps
            yield (16 * tall, 16 * wide, 16 * row.group * steps), 200 + 32 * tall * wide + work
        return
    is_split = "%[t]" in row.assembly
    if row.first == "bfloat16":  # it adds its two products one after the other
        core = replace(core, latency=1.5 * core.latency)
    for tall, wide in tile_shapes(registers, 1 + is_split):
        cycles = tile_cycles(core, tall, wide, _SPLIT_COST if is_split else 1)
        if row.form == "dot":
            yield (tall, wide * vector_bytes // 4, row.group), cycles
        elif wide % 2 == 0:
            yield (2 * tall, 2 * wide, 2 * row.group), cycles


@cache
def product_tile(stem: str, rows: int, columns: int, depth: int, vector_bytes: int) -> Intrinsic:
    """Builds the intrinsic for one size of tile."""
    row = PRODUCTS[stem]
    is_float = PRODUCTS[stem].first == "bfloat16"
    name = f"{stem}_{rows}x{columns}x{depth}_{8 * vector_bytes}"
    wide = FLOAT32 if is_float else INT32
    arrays = {"A": (dtype_named(row.first), "ik"), "B": (dtype_named(row.second), "jk"), "C": (wide, "ij")}
    loops = meaning(
        name,
        {"i": rows, "j": columns, "k": depth},
        arrays,
        lambda a, b, c: Op("add", (c, Op("mul", (Cast(wide, a), Cast(wide, b))))),
    )
    write = _amx if row.form == "amx" else _in_registers
    operands, code = write(row, rows, columns, depth, vector_bytes)
    return Intrinsic(
        name,
        loops,
        operands,
        "\n".join(code),
        dict(shapes(row, vector_bytes))[rows, columns, depth],
        features=(row.feature, "avx512") if vector_bytes == 64 else (row.feature,),
        definitions=_AMX_DEFINITIONS if row.form == "amx" else "",
        flags=_FLAGS.get(row.feature, ()),
        flushes=is_float,
        setup='__asm__ volatile("ldtilecfg %0" :: "m"(tw_amx_shapes));' if row.form == "amx" else "",
        release='__asm__ volatile("tilerelease" ::);' if row.form == "amx" else "",
    )


def _in_registers(
    row: Product, rows: int, columns: int, depth: int, vector_bytes: int
) -> tuple[tuple[Operand, ...], list[str]]:
    lanes = vector_bytes // 4
    i, j = map(coordinate, range(2))
    tall, wide = (2, 2) if row.form == "block" else (1, lanes)
    kind = "w" if row.is_arm else "x" if "vex" in row.assembly else "v"  # VEX reaches only the first 16 registers
    code = [
        "typedef int32_t tw_word __attribute__((aligned(1), may_alias));",
        f"typedef int32_t tw_words __attribute__((vector_size({vector_bytes})));",
        "typedef tw_words tw_memory_words __attribute__((aligned(1), may_alias));",
        *(f"const tw_words tw_b{n} = *(const tw_memory_words *)&${{B[{n}, 0]}};" for n in range(0, columns, wide)),
    ]
    spare = ""
    if "%[t]" in row.assembly:
        spare = f', [t] "=&{kind}"(tw_t)'
        code.append("tw_words tw_t;")
    for m in range(0, rows, tall):
        first = "*(const tw_memory_words *)" if row.form == "block" else "(tw_words){0} + *(const tw_word *)"
        code.append(f"const tw_words tw_a{m} = {first}&${{A[{m}, 0]}};")
        for n in range(0, columns, wide):
            outputs, inputs = f'[c] "+{kind}"(${{C[{m}, {n}]}}){spare}', f'[a] "{kind}"(tw_a{m}), [b] "{kind}"(tw_b{n})'
            code.append(f'__asm__("{row.assembly}" : {outputs} : {inputs});')
    squares = Layout((i // 2, j // 2, i % 2, j % 2), addresses(4)) if row.form == "block" else None
    return (Operand("A", tall), Operand("B", 2), Operand("C", 2, REGISTER, lanes, layout=squares)), code


def _amx(row: Product, rows: int, columns: int, depth: int, _: int) -> tuple[tuple[Operand, ...], list[str]]:
    """Writes the code for AMX. Registers 0 to 3 hold C, 4 and 5 hold A, and 6 and 7 hold B."""

    def move(register: int, element: str, stride: str | int, load: bool = True) -> str:
        text = f"tileloadd (%0,%1,1), %%tmm{register}" if load else f"tilestored %%tmm{register}, (%0,%1,1)"
        return f'__asm__ volatile("{text}" :: "r"(&${{{element}}}), "r"((int64_t){stride}) : "memory");'

    def results(load: bool) -> list[str]:
        return [move(2 * m + n, f"C[{16 * m}, {16 * n}]", 4 * columns, load) for m, n in corners]

    corners = list(product(range(rows // 16), range(columns // 16)))
    j, k = map(coordinate, range(2))
    code = ["const int64_t tw_stride = (const char *)&${A[1, 0]} - (const char *)&${A[0, 0]};"]
    code += results(load=True)
    for step in range(0, depth, 16 * row.group):
        code += [move(4 + m, f"A[{16 * m}, {step}]", "tw_stride") for m in range(rows // 16)]
        code += [move(6 + n, f"B[{16 * n}, {step}]", 64) for n in range(columns // 16)]
        code += [
            f'__asm__ volatile("{row.assembly} %%tmm{6 + n}, %%tmm{4 + m}, %%tmm{2 * m + n}" ::);' for m, n in corners
        ]
    code += results(load=False)
    pairs = Layout((j // 16, k // row.group, j % 16, k % row.group), addresses(4))
    return (Operand("A", 1, strided=True), Operand("B", 2, layout=pairs), Operand("C", 2)), code
