"""Spells the operations on one vector register in C, with the target's own instructions where C has no operator.

Vectors are GNU C's. A mask is a vector of signed integers, each all ones or all zeros. Whatever needs an operand twice
or a temporary is a helper function, so every result is an expression. `<immintrin.h>` would triple the compile time, so
instructions are inline assembly, or those built-in functions that gcc and clang share.
"""

import re
from collections.abc import Callable, Sequence

from tilewright.codegen.c.names import c_type, short_name
from tilewright.codegen.c.prelude import INLINE, Prelude
from tilewright.codegen.c.scalar import constant
from tilewright.ir.dtypes import DTYPES, FLOAT32, INT32, INT64, DType, is_bfloat16, is_float

_INT8 = DTYPES["int8"]
_ROUNDING = {"rint": 8, "floor": 9, "ceil": 10, "trunc": 11}
_ARM_FUNCTIONS = {"sqrt": "fsqrt", "rint": "frintn", "floor": "frintm", "ceil": "frintp", "trunc": "frintz"}
_EXPONENT_INSTRUCTIONS = {
    "scale": "vscalef{} %2, %1, %0",  # x * 2**n, for a float n
    "exponent": "vgetexp{} %1, %0",  # floor(log2(abs(x)))
    "mantissa": "vgetmant{} $15, %1, %0",  # x scaled to between 3/4 and 3/2, or NaN if it is negative
}
_MOVES = {1: ("dquqi", "char"), 2: ("dquhi", "short"), 4: ("ups", "float"), 8: ("upd", "double")}
"""For each size of element, the suffix of AVX-512's masked moves, and the type that they take."""
_MAX_WRITTEN_OUT = 16
"""More lanes than this are stored by a loop, since gcc is very slow to combine their extractions."""
_OPTIONAL = "static inline"
"""The compiler decides whether to inline such a helper."""


def mask_type(itemsize: int) -> DType:
    """Returns the type of the lanes of a mask for elements of some size."""
    return DTYPES[f"int{8 * itemsize}"]


TABLE_LENGTH = 16
"""So many floats of a table fit a register of AVX-512."""


class Instructions:
    """Spells operations on the vectors that have a given number of lanes."""

    def __init__(self, prelude: Prelude, lanes: int) -> None:
        self.prelude = prelude
        self.lanes = lanes
        self._target = prelude.target

    # Types and helpers

    def type(self, dtype: DType) -> str:
        """Returns the name of the vector type."""
        name = f"tw_{short_name(dtype)}x{self.lanes}"
        size = self.lanes * dtype.itemsize
        return self.prelude.define(
            name, lambda: f"typedef {c_type(dtype)} {name} __attribute__((vector_size({size})));"
        )

    def at(self, dtype: DType, pointer: str) -> str:
        """Returns the vector in memory at a pointer, which can be read or assigned."""
        name = f"tw_{short_name(dtype)}x{self.lanes}_memory"
        attributes = f"vector_size({self.lanes * dtype.itemsize}), aligned({dtype.itemsize})"
        self.prelude.define(name, lambda: f"typedef {c_type(dtype)} {name} __attribute__(({attributes}));")
        return f"(*({name} *){pointer})"

    def of(self, dtype: DType, lane: Callable[[int], str]) -> str:
        """Builds a vector from the text of each lane."""
        return f"({self.type(dtype)}){{{', '.join(map(lane, range(self.lanes)))}}}"

    def function(
        self, stem: str, dtype: DType, signature: str, body: Callable[[], str], qualifiers: str = INLINE
    ) -> str:
        """Defines a helper and returns its name.

        The signature reads like `V (M mask, T x)`: T is the element type, V the vector type, M that of its masks, and
        O that of a vector of offsets.
        """
        name = f"tw_{stem}_{short_name(dtype)}x{self.lanes}"

        def spelled(word: str) -> str:
            vectors = {"V": dtype, "M": mask_type(dtype.itemsize), "O": INT64}
            return c_type(dtype) if word == "T" else self.type(vectors[word])

        def definition() -> str:
            heading = re.sub(r"\b[TVMO]\b", lambda found: spelled(found[0]), signature).replace(" (", f" {name}(", 1)
            return f"{qualifiers} {heading} {{\n  {body()}\n}}"

        return self.prelude.define(name, definition)

    def is_x86(self, dtype: DType) -> bool:
        """Tells whether these vectors fill an x86 register."""
        return "avx2" in self._target.features and 16 <= self.lanes * dtype.itemsize <= self._target.vector_bytes

    def _is_avx512(self, dtype: DType) -> bool:
        return "avx512" in self._target.features and self.is_x86(dtype)

    def is_neon(self, dtype: DType) -> bool:
        """Tells whether these vectors fill an Arm register."""
        return "neon" in self._target.features and self.lanes * dtype.itemsize == 16

    # Moving lanes

    def splat(self, dtype: DType, value: str) -> str:
        """Copies a scalar to every lane."""
        helper = self.function("splat", dtype, "V (T x)", lambda: f"return {self.of(dtype, lambda _: 'x')};")
        return f"{helper}({value})"

    def reverse(self, dtype: DType, value: str) -> str:
        """Turns the order of the lanes around."""

        def body() -> str:
            return f"return {self.of(dtype, lambda lane: f'x[{self.lanes - 1 - lane}]')};"

        return f"{self.function('reverse', dtype, 'V (V x)', body)}({value})"

    def window(self, dtype: DType, start: int, low: str, high: str) -> str:
        """Takes the lanes of two vectors of AVX-512 from one on."""

        def body() -> str:
            code = f'"valign{"dq"[dtype.itemsize // 8]} ${start}, %1, %2, %0" : "=v"(found) : "v"(low), "v"(high)'
            return f"{self.type(dtype)} found;\n  __asm__({code});\n  return found;"

        return f"{self.function(f'from_lane_{start}', dtype, 'V (V low, V high)', body)}({low}, {high})"

    def compress(self, dtype: DType, count: int) -> str:
        """Returns the helper that copies those of some elements whose bits are set, and writes no others."""

        def body() -> str:
            if not self._is_avx512(dtype) or dtype.itemsize < 4:
                heading = "for (int n = 0, end = 64 - __builtin_clzll(bits); n < end; n++)"
                return f"{heading} {{ *to = from[n]; to += bits >> n & 1; }}"
            letter, width = "dq"[dtype.itemsize // 8], 8 * dtype.itemsize
            return f"""for (int n = 0; n < {count}; n += {self.lanes}) {{
    uint16_t mask = bits >> n & {(1 << self.lanes) - 1}, kept = __builtin_popcount(mask);
    {self.type(dtype)} x = {self.at(dtype, "(from + n)")};
    __asm__("vpcompress{letter} %0, %0%{{%1%}}" : "+v"(x) : "Yk"(mask));
    __asm__("vmovdqu{width} %1, %0%{{%2%}}" : "+m"{self.at(dtype, "to")} : "v"(x), "Yk"((uint16_t)((1 << kept) - 1)));
    to += kept;
  }}"""

        return self.function("compress", dtype, "void (T *to, const T *from, uint64_t bits)", body)

    @property
    def has_lookups(self) -> bool:
        """Says whether one instruction picks from a table. It holds for all widths, so that they compute alike."""
        return "avx512" in self._target.features

    def lookup(self, name: str, table: Sequence[float], positions: str) -> str:
        """Picks from a table of float32, by the last four bits of each lane."""

        def body() -> str:
            numbers = ", ".join(constant(number, FLOAT32) for number in table)
            start = f"static const float table[] __attribute__((aligned(64))) = {{{numbers}}};\n  "
            if not self._is_avx512(FLOAT32):
                return f"{start}return {self.of(FLOAT32, lambda lane: f'table[at[{lane}] & {TABLE_LENGTH - 1}]')};"
            operands = f'"=v"(found) : "v"(at), "m"(*(const float (*)[{TABLE_LENGTH}])table)'
            return (
                f'{start}{self.type(FLOAT32)} found;\n  __asm__("vpermps %2, %g1, %g0" : {operands});\n  return found;'
            )

        helper = self.function(name, FLOAT32, "V (M at)", body)
        return f"{helper}(({self.type(mask_type(4))}){positions})"

    def convert(self, value: str, source: DType, target: DType) -> str:
        """Converts each lane as C's cast would."""
        if source == target:
            return value
        is_native = self.is_x86(INT32) or self.is_neon(INT32)
        is_to_64_bits = source.itemsize < target.itemsize == 8 and not is_float(source) and not is_float(target)
        if is_to_64_bits and self.is_x86(target) and self.lanes > 2:
            return self._widened(value, source, target)
        if source.itemsize < 4 <= target.itemsize and is_native:
            return self.convert(self._widened(value, source, INT32), INT32, target)
        if source.itemsize < target.itemsize == 2 and self.is_x86(target):
            return self._widened(value, source, target)
        if target.itemsize < source.itemsize == 4 and not is_float(source) and is_native:
            return self._truncated(value, source, target)
        return f"__builtin_convertvector({value}, {self.type(target)})"

    def _widened(self, value: str, source: DType, target: DType) -> str:
        """Extends integers to fill a register. Fewer than 16 bytes are passed as a float, which any compiler can do."""

        def body() -> str:
            holder = {4: "float", 8: "double"}.get(self.lanes * source.itemsize, self.type(source))
            if self.is_x86(target):
                letters = "".join("bwdq"[dtype.itemsize.bit_length() - 1] for dtype in (source, target))
                code = f'"vpmov{"s" if source.kind == "i" else "z"}x{letters} %1, %0" : "=v"(wide) : "vm"(x.held)'
            else:
                name = "sxtl" if source.kind == "i" else "uxtl"
                steps = f"%0.8h, %1.8b\\n\\t{name} %0.4s, %0.4h" if source.itemsize == 1 else "%0.4s, %1.4h"
                code = f'"{name} {steps}" : "=w"(wide) : "w"(x.held)'
            union = f"union {{ {self.type(source)} lanes; {holder} held; }} x = {{narrow}};"
            return f"{union}\n  {self.type(target)} wide;\n  __asm__({code});\n  return wide;"

        stem = f"{short_name(target)}_from"
        return f"{self.function(stem, source, f'{self.type(target)} (V narrow)', body)}({value})"

    def _truncated(self, value: str, source: DType, target: DType) -> str:
        """Keeps the low bytes of 32-bit integers. Without AVX-512, a compiler would move them one by one."""

        def body() -> str:
            if self._is_avx512(source):
                return f"return __builtin_convertvector(x, {self.type(target)});"
            size = target.itemsize
            if self.is_neon(source):
                second = "\\n\\txtn %0.8b, %0.8h" if size == 1 else ""
                steps = [f'__asm__("xtn %0.4h, %0.4s{second}" : "+w"(x));']
            else:
                picks = Instructions(self.prelude, 4 * self.lanes).of(
                    _INT8, lambda n: str(n // size % 4 * 4 + n % size)
                )
                steps = [f'__asm__("vpshufb %1, %0, %0" : "+x"(x) : "x"(({picks})));']
            if self.lanes == 8:
                order = self.of(INT32, lambda n: str(n // size % 2 * 4 + n % size))
                steps.append(f'__asm__("vpermd %0, %1, %0" : "+x"(x) : "x"(({order})));')
            result = f"return (union {{ {self.type(source)} whole; {self.type(target)} first; }}){{x}}.first;"
            return "\n  ".join([*steps, result])

        return f"{self.function(f'{short_name(target)}_from', source, f'{self.type(target)} (V x)', body)}({value})"

    def widen_floats(self, value: str, source: DType) -> str | None:
        """Converts floats of 16 bits to float32, unless that has to be done lane by lane."""
        if is_bfloat16(source):
            return f"({self.type(FLOAT32)})({self.convert(value, DTYPES['uint16'], DTYPES['uint32'])} << 16)"
        if self.is_x86(FLOAT32):
            code = f'"vcvtph2ps %1, %0" : "={"v" if self.lanes == 16 else "x"}"(wide) : "m"(x)'
        elif self.is_neon(FLOAT32):
            code = '"fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x)'
        else:
            return None
        body = f"{self.type(FLOAT32)} wide;\n  __asm__({code});\n  return wide;"
        return f"{self.function('widen', source, f'{self.type(FLOAT32)} (V x)', lambda: body)}({value})"

    def narrow_floats(self, value: str, target: DType) -> str | None:
        """Rounds float32 to floats of 16 bits, unless that has to be done lane by lane."""
        is_x86 = self.is_x86(FLOAT32) and self.is_x86(target)
        register = "v" if self.lanes == 16 else "x"
        if not is_bfloat16(target):
            if not is_x86 and not self.is_neon(FLOAT32):
                return None
            x86 = f'"vcvtps2ph $0, %1, %0" : "={register}"(y) : "{register}"(x)'
            code = x86 if is_x86 else '"fcvtn %0.4h, %1.4s" : "=w"(y) : "w"(x)'
            body = f"{self.type(target)} y;\n  __asm__({code});\n  return y;"
        elif is_x86 and self.prelude.flushes and "avx512_bf16" in self._target.features:
            body = f'{self.type(target)} y;\n  __asm__("vcvtneps2bf16 %1, %0" : "=v"(y) : "v"(x));\n  return y;'
        else:
            words = DTYPES["uint32"]
            is_nan = f"({self.type(INT32)})(x != x)"
            rounded = self.select(words, is_nan, "bits | 0x400000", "bits + 0x7fff + (bits >> 16 & 1)")
            result = self.convert(f"{rounded} >> 16", words, target)
            body = f"const {self.type(words)} bits = ({self.type(words)})x;\n  return {result};"
        return f"{self.function('narrow', target, f'V ({self.type(FLOAT32)} x)', lambda: body)}({value})"

    # Masks

    def first_lanes(self, dtype: DType, count: str) -> str:
        """Returns the mask, with lanes of this type, of those whose number is less than a count."""

        def body() -> str:
            limit = "count" if dtype == INT64 else f"count < 0 ? 0 : count < {self.lanes} ? count : {self.lanes}"
            return f"return ({self.type(dtype)})({self.of(dtype, str)} < {self.splat(dtype, limit)});"

        return f"{self.function('first_lanes', dtype, 'V (int64_t count)', body)}({count})"

    def select(self, dtype: DType, mask: str, then: str, otherwise: str) -> str:
        """Blends two vectors."""

        def body() -> str:
            bits = self.type(mask_type(dtype.itemsize))
            return f"return ({self.type(dtype)})((mask & ({bits})a) | (~mask & ({bits})b));"

        return f"{self.function('select', dtype, 'V (M mask, V a, V b)', body)}({mask}, {then}, {otherwise})"

    def any(self, dtype: DType, mask: str) -> str:
        """Tests whether some lane is set, in a mask for vectors of this type."""

        def body() -> str:
            if self._is_avx512(dtype):
                return f"return {self._bits(dtype, 'mask')} != 0;"
            if self.is_x86(dtype):
                return 'int signs;\n  __asm__("vpmovmskb %1, %0" : "=r"(signs) : "x"(mask));\n  return signs != 0;'
            return f"return ({' | '.join(f'mask[{lane}]' for lane in range(self.lanes))}) != 0;"

        return f"{self.function('any', dtype, 'int (M mask)', body)}({mask})"

    def _bits(self, dtype: DType, mask: str) -> str:
        """Turns a mask into AVX-512's form, with a bit for each lane."""
        size = self.lanes * dtype.itemsize
        letter, kind = {1: ("b", "char"), 2: ("w", "short"), 4: ("d", "int"), 8: ("q", "long long")}[dtype.itemsize]
        return f"__builtin_ia32_cvt{letter}2mask{8 * size}(({self._builtin_type(kind, size)}){mask})"

    def _builtin_type(self, kind: str, size: int) -> str:
        """Returns a vector type in the spelling that the built-in functions insist on."""
        name = f"tw_{kind.replace(' ', '_')}_{size}_bytes"
        return self.prelude.define(name, lambda: f"typedef {kind} {name} __attribute__((vector_size({size})));")

    # Arithmetic

    def extremum(self, name: str, dtype: DType, first: str, second: str) -> str:
        """Computes Python's `max` or `min`, which x86 has with its operands swapped."""

        def body() -> str:
            if not self.is_x86(dtype) or (dtype.itemsize == 8 and not is_float(dtype)):
                mask = f"({self.type(mask_type(dtype.itemsize))})(b {'>' if name == 'max' else '<'} a)"
                return f"return {self.select(dtype, mask, 'b', 'a')};"
            if is_float(dtype):
                code = f"v{name}{_packed(dtype)}"
            else:
                code = f"vp{name}{'s' if dtype.kind == 'i' else 'u'}{'bwd'[dtype.itemsize // 2]}"
            return f'__asm__("{code} %1, %2, %0" : "=v"(a) : "v"(a), "v"(b));\n  return a;'

        return f"{self.function(name, dtype, 'V (V a, V b)', body)}({first}, {second})"

    def float_instruction(self, name: str, dtype: DType) -> str | None:
        """Returns a helper for a square root or a rounding, if the processor has an instruction for it."""
        if name not in _ARM_FUNCTIONS:
            return None
        if self.is_x86(dtype):
            is_wide = self.lanes * dtype.itemsize == 64
            stem = "vsqrt" if name == "sqrt" else "vrndscale" if is_wide else "vround"
            immediate = f"${_ROUNDING[name]}, " if name in _ROUNDING else ""
            register = "v" if is_wide else "x"
            code = f'"{stem}{_packed(dtype)} {immediate}%1, %0" : "={register}"(x) : "{register}"(x)'
        elif self.is_neon(dtype):
            shape = "4s" if dtype == FLOAT32 else "2d"
            code = f'"{_ARM_FUNCTIONS[name]} %0.{shape}, %1.{shape}" : "=w"(x) : "w"(x)'
        else:
            return None
        return self.function(name, dtype, "V (V x)", lambda: f"__asm__({code});\n  return x;")

    def multiply_add(self, combiner: str, dtype: DType, fused: bool = True) -> str:
        """Returns a helper of `(a, b, c)` for `c + a * b` or `c - a * b`, which may round once if `fused`."""

        def body() -> str:
            plain = f"return c {'+' if combiner == 'add' else '-'} a * b;"
            if not fused or not is_float(dtype) or not self._target.has_fma:
                return plain
            sign = "-" if combiner == "sub" else ""
            if self.is_x86(dtype):
                stem = f"__builtin_ia32_vf{'n' if combiner == 'sub' else ''}madd{_packed(dtype)}"
                calls = {16: f"{stem}(a, b, c)", 32: f"{stem}256(a, b, c)", 64: f"{stem}512_mask(a, b, c, -1, 4)"}
                call = calls[self.lanes * dtype.itemsize]
            elif self.is_neon(dtype):
                call = f"__builtin_aarch64_fma{'v4sf' if dtype == FLOAT32 else 'v2df'}({sign}a, b, c)"
            else:
                scalar = "__builtin_fmaf" if dtype == FLOAT32 else "__builtin_fma"
                call = self.of(dtype, lambda n: f"{scalar}({sign}a[{n}], b[{n}], c[{n}])")
            return f"#ifdef __clang__\n  #pragma clang fp contract(on)\n  {plain}\n  #else\n  return {call};\n  #endif"

        return self.function(f"{'fused' if fused else 'multiply'}_{combiner}", dtype, "V (V a, V b, V c)", body)

    def high_product(self) -> str:
        """Returns a helper for the high halves of the products of a uint64 and a vector of them."""
        wide = DTYPES["uint64"]

        def body() -> str:
            if not self.is_x86(wide):
                scalar = self.prelude.helper("tw_high_product")
                return f"return {self.of(wide, lambda lane: f'{scalar}(a, b[{lane}])')};"
            code = '__asm__("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));\n  return a;'
            times = self.function("times_low_halves", wide, "V (V a, V b)", lambda: code)
            return f"""const {self.type(wide)} low = {self.splat(wide, "a")}, high = low >> 32,
    first = {times}(low, b >> 32) + ({times}(low, b) >> 32), second = {times}(high, b) + (first & 0xffffffff);
  return {times}(high, b >> 32) + (first >> 32) + (second >> 32);"""

        return self.function("high_product", wide, "V (T a, V b)", body)

    def exponent_instruction(self, name: str, dtype: DType) -> str | None:
        """Returns a helper for one of the `_EXPONENT_INSTRUCTIONS`, if the processor has them."""
        if not self._is_avx512(dtype):
            return None
        operands = "xn"[: 1 + (name == "scale")]
        inputs = ", ".join(f'"v"({x})' for x in operands)
        body = f'__asm__("{_EXPONENT_INSTRUCTIONS[name].format(_packed(dtype))}" : "=v"(x) : {inputs});\n  return x;'
        return self.function(name, dtype, f"V ({', '.join(f'V {x}' for x in operands)})", lambda: body)

    def lane_by_lane(self, stem: str, dtype: DType, result: DType, arity: int, scalar: Callable[..., str]) -> str:
        """Returns a helper that applies scalar code to each lane of its operands."""
        operands = "ab"[:arity]

        def body() -> str:
            value = scalar(*(f"{name}[tw_lane]" for name in operands))
            loop = f"for (int tw_lane = 0; tw_lane < {self.lanes}; tw_lane++)"
            return f"{self.type(result)} x;\n  {loop} x[tw_lane] = {value};\n  return x;"

        signature = f"{self.type(result)} ({', '.join(f'V {name}' for name in operands)})"
        return self.function(stem, dtype, signature, body, _OPTIONAL)

    # Memory. With a mask, only its lanes are touched, and a load gives zero in the others.

    def masked_load(self, dtype: DType, pointer: str, mask: str) -> str:
        """Loads consecutive elements."""

        def body() -> str:
            suffix, kind = _MOVES[dtype.itemsize]
            size = self.lanes * dtype.itemsize
            if self._is_avx512(dtype):
                zeros = f"({self._builtin_type(kind, size)}){{0}}"
                call = f"__builtin_ia32_load{suffix}{8 * size}_mask((void *)p, {zeros}, {self._bits(dtype, 'mask')})"
            elif self.is_x86(dtype) and dtype.itemsize >= 4:
                call = f"{self._avx_move('load', dtype)})"
            else:
                return f"return {self.of(dtype, lambda lane: f'mask[{lane}] ? p[{lane}] : 0')};"
            return f"return ({self.type(dtype)}){call};"

        return f"{self.function('load', dtype, 'V (const T *p, M mask)', body)}({pointer}, {mask})"

    def masked_store(self, dtype: DType, pointer: str, mask: str, value: str) -> str:
        """Stores to consecutive elements. Assembly with a memory operand would make gcc forget `restrict`."""

        def body() -> str:
            suffix, kind = _MOVES[dtype.itemsize]
            size = self.lanes * dtype.itemsize
            if self._is_avx512(dtype):
                lanes = f"({self._builtin_type(kind, size)})x"
                return f"__builtin_ia32_store{suffix}{8 * size}_mask((void *)p, {lanes}, {self._bits(dtype, 'mask')});"
            if self.is_x86(dtype) and dtype.itemsize >= 4:
                return f"{self._avx_move('store', dtype)}, ({self._builtin_type(kind, size)})x);"
            return self._lane_stores("lane", is_masked=True)

        return f"{self.function('store', dtype, 'void (T *p, M mask, V x)', body)}({pointer}, {mask}, {value})"

    def _avx_move(self, verb: str, dtype: DType) -> str:
        """Returns the start of a call of AVX's masked load or store."""
        size = self.lanes * dtype.itemsize
        mask = f"({self._builtin_type('int' if dtype.itemsize == 4 else 'long long', size)})mask"
        return f"__builtin_ia32_mask{verb}{_packed(dtype)}{'256' if size == 32 else ''}((void *)p, {mask}"

    def even_load(self, dtype: DType, pointer: str) -> str:
        """Loads every second element, with two vectors that end at the last one."""

        def body() -> str:
            def lane(n: int) -> str:
                return f"low[{2 * n}]" if 2 * n < self.lanes else f"high[{2 * n - self.lanes + 1}]"

            halves = f"low = {self.at(dtype, 'p')}, high = {self.at(dtype, f'(p + {self.lanes - 1})')}"
            return f"const {self.type(dtype)} {halves};\n  return {self.of(dtype, lane)};"

        return f"{self.function('load_even', dtype, 'V (const T *p)', body)}({pointer})"

    def strided_load(self, dtype: DType, pointer: str, stride: str, mask: str | None) -> str:
        """Loads evenly spaced elements."""
        return self._scattered_load("load_strided", dtype, "int64_t stride", "{} * stride", (pointer, stride), mask)

    def gather(self, dtype: DType, pointer: str, offsets: str) -> str:
        """Loads the elements at some offsets."""
        if not self._has_gathers(dtype) or not self._target.core.has_fast_gathers:
            return self._scattered_load("gather", dtype, "O offsets", "offsets[{}]", (pointer, offsets), None)

        def body() -> str:
            suffix, vector, offsets, bits = self._gather_operands(dtype)
            call = f"__builtin_ia32_gatherdiv{suffix}(({vector}){{0}}, p, {offsets}, {bits}, {dtype.itemsize})"
            return f"return ({self.type(dtype)}){call};"

        helper = self.function("gather_masked", dtype, "V (const T *p, O offsets, M mask)", body)
        return f"{helper}({pointer}, {offsets}, {self.splat(mask_type(dtype.itemsize), '-1')})"

    def strided_store(self, dtype: DType, pointer: str, stride: str, mask: str | None, value: str) -> str:
        """Stores to evenly spaced elements."""
        operands = pointer, stride, value
        return self._scattered_store("store_strided", dtype, "int64_t stride", "{} * stride", operands, mask)

    def scatter(self, dtype: DType, pointer: str, offsets: str, mask: str | None, value: str) -> str:
        """Stores to the elements at some offsets, from the first lane to the last, as the instruction does too."""
        if not self._has_gathers(dtype):
            return self._scattered_store("scatter", dtype, "O offsets", "offsets[{}]", (pointer, offsets, value), mask)

        def body() -> str:
            suffix, vector, offsets, bits = self._gather_operands(dtype)
            return f"__builtin_ia32_scatterdiv{suffix}(p, {bits}, {offsets}, ({vector})x, {dtype.itemsize});"

        helper = self.function("scatter_masked", dtype, "void (T *p, O offsets, V x, M mask)", body)
        return f"{helper}({pointer}, {offsets}, {value}, {mask or self.splat(mask_type(dtype.itemsize), '-1')})"

    def _has_gathers(self, dtype: DType) -> bool:
        return self._is_avx512(dtype) and self.lanes == 8 and dtype.itemsize >= 4

    def _gather_operands(self, dtype: DType) -> tuple[str, str, str, str]:
        """Returns the suffix of the built-in function, its vector type, and its offsets and mask."""
        suffix, kind = ("16sf", "float") if dtype.itemsize == 4 else ("8df", "double")
        offsets = f"({self._builtin_type('long long', 64)})offsets"
        return suffix, self._builtin_type(kind, 8 * dtype.itemsize), offsets, self._bits(dtype, "mask")

    def _scattered_load(
        self, stem: str, dtype: DType, parameter: str, offset: str, operands: tuple[str, ...], mask: str | None
    ) -> str:
        def lane(n: int) -> str:
            return f"mask[{n}] ? p[{offset.format(n)}] : 0" if mask else f"p[{offset.format(n)}]"

        def body() -> str:
            empty = f"if (!{self.any(dtype, 'mask')}) return {self.splat(dtype, '0')};\n  " if mask else ""
            return f"{empty}return {self.of(dtype, lane)};"

        if mask is None:
            return f"{self.function(stem, dtype, f'V (const T *p, {parameter})', body)}({', '.join(operands)})"
        helper = self.function(f"{stem}_masked", dtype, f"V (const T *p, {parameter}, M mask)", body, _OPTIONAL)
        return f"{helper}({', '.join(operands)}, {mask})"

    def _scattered_store(
        self, stem: str, dtype: DType, parameter: str, offset: str, operands: tuple[str, ...], mask: str | None
    ) -> str:
        def body() -> str:
            if mask or self.lanes > _MAX_WRITTEN_OUT:
                return self._lane_stores(offset.format("lane"), mask is not None)
            return "\n  ".join(f"p[{offset.format(n)}] = x[{n}];" for n in range(self.lanes))

        if mask is None:
            return f"{self.function(stem, dtype, f'void (T *p, {parameter}, V x)', body)}({', '.join(operands)})"
        helper = self.function(f"{stem}_masked", dtype, f"void (T *p, {parameter}, V x, M mask)", body)
        return f"{helper}({', '.join(operands)}, {mask})"

    def _lane_stores(self, offset: str, is_masked: bool) -> str:
        guard = "if (mask[lane]) " if is_masked else ""
        return f"for (int lane = 0; lane < {self.lanes}; lane++)\n    {guard}p[{offset}] = x[lane];"


def _packed(dtype: DType) -> str:
    return "ps" if dtype.itemsize == 4 else "pd"
