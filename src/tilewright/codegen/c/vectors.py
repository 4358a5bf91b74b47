"""Vector types and the operations on them that C's operators lack.

A mask is a vector of signed integers, each all ones or all zeros.
"""

from collections.abc import Callable

from tilewright.codegen.c.names import c_type, short_name
from tilewright.codegen.c.prelude import INLINE, OUT_OF_LINE, Prelude
from tilewright.ir.dtypes import DTYPES, FLOAT32, DType, is_float


def mask_type(itemsize: int) -> DType:
    return DTYPES[f"int{8 * itemsize}"]


class Vectors:
    """The vectors with a given number of lanes."""

    def __init__(self, prelude: Prelude, lanes: int) -> None:
        self.prelude = prelude
        self.lanes = lanes

    def _suffix(self, dtype: DType) -> str:
        return f"{short_name(dtype)}x{self.lanes}"

    def type(self, dtype: DType) -> str:
        name = f"tw_{self._suffix(dtype)}"
        attributes = f"vector_size({self.lanes * dtype.itemsize})"
        return self.prelude.define(name, lambda: f"typedef {c_type(dtype)} {name} __attribute__(({attributes}));")

    def at(self, dtype: DType, pointer: str) -> str:
        """The vector in memory at a pointer, which can be read or assigned."""
        name = f"tw_{self._suffix(dtype)}_memory"
        attributes = f"vector_size({self.lanes * dtype.itemsize}), aligned({dtype.itemsize})"
        self.prelude.define(name, lambda: f"typedef {c_type(dtype)} {name} __attribute__(({attributes}));")
        return f"(*({name} *){pointer})"

    def of(self, dtype: DType, lane: Callable[[int], str]) -> str:
        return f"({self.type(dtype)}){{{', '.join(map(lane, range(self.lanes)))}}}"

    def function(
        self, stem: str, dtype: DType, parameters: str, body: Callable[[], str], result: str = "", inline: bool = True
    ) -> str:
        """Defines a helper. In `parameters`, T is the element type, V the vector type and M its mask type."""
        name = f"tw_{stem}_{self._suffix(dtype)}"

        def definition() -> str:
            types = {"T": c_type(dtype), "V": self.type(dtype), "M": self.type(mask_type(dtype.itemsize))}
            formals = " ".join(types.get(word, word) for word in parameters.split())
            return f"{INLINE if inline else OUT_OF_LINE} {result or types['V']} {name}({formals}) {{\n  {body()}\n}}"

        return self.prelude.define(name, definition)

    def splat(self, dtype: DType, value: str) -> str:
        body = f"return {self.of(dtype, lambda _: 'x')};"
        return f"{self.function('splat', dtype, 'T x', lambda: body)}({value})"

    def convert(self, value: str, source: DType, target: DType) -> str:
        if source == target:
            return value
        if source.itemsize < 4 and target.itemsize >= 4 and self._is_x86(wide := mask_type(4)):
            code = f"vpmov{'z' if source.kind != 'i' else 's'}x{'b' if source.itemsize == 1 else 'w'}d"
            body = f'{self.type(wide)} wide;\n  __asm__("{code} %1, %0" : "=v"(wide) : "m"(x));\n  return wide;'
            widen = self.function("widen", source, "V x", lambda: body, self.type(wide))
            return self.convert(f"{widen}({value})", wide, target)
        return f"__builtin_convertvector({value}, {self.type(target)})"

    def select(self, dtype: DType, mask: str, then: str, otherwise: str) -> str:
        def body() -> str:
            bits = self.type(mask_type(dtype.itemsize))
            return f"return ({self.type(dtype)})((mask & ({bits})a) | (~mask & ({bits})b));"

        return f"{self.function('select', dtype, 'M mask, V a, V b', body)}({mask}, {then}, {otherwise})"

    def any(self, dtype: DType, mask: str) -> str:
        """Whether some lane is set, in a mask for vectors of this type."""

        def body() -> str:
            if self._is_x86(dtype) and self.lanes * dtype.itemsize < 64:
                return 'int signs;\n  __asm__("vpmovmskb %1, %0" : "=r"(signs) : "x"(mask));\n  return signs != 0;'
            if self._is_x86(dtype):
                code = r'"vptestmd %1, %1, %%k1\n\tkmovw %%k1, %0" : "=r"(set) : "v"(mask) : "k1"'
                return f"int set;\n  __asm__({code});\n  return set != 0;"
            return f"return ({' | '.join(f'mask[{lane}]' for lane in range(self.lanes))}) != 0;"

        return f"{self.function('any', dtype, 'M mask', body, 'int')}({mask})"

    def extremum(self, name: str, dtype: DType, first: str, second: str) -> str:
        """Python's `max` or `min`, which x86 has with its operands swapped."""

        def body() -> str:
            if self._is_x86(dtype) and (is_float(dtype) or dtype.itemsize < 8):
                size = "bwd"[dtype.itemsize // 2] if dtype.itemsize < 8 else ""
                code = (
                    f"v{name}{_packed(dtype)}"
                    if is_float(dtype)
                    else f"vp{name}{'s' if dtype.kind == 'i' else 'u'}{size}"
                )
                return f'__asm__("{code} %1, %2, %0" : "=v"(a) : "v"(a), "v"(b));\n  return a;'
            mask = f"({self.type(mask_type(dtype.itemsize))})(b {'>' if name == 'max' else '<'} a)"
            return f"return {self.select(dtype, mask, 'b', 'a')};"

        return f"{self.function(name, dtype, 'V a, V b', body)}({first}, {second})"

    def instruction(self, name: str, dtype: DType, value: str) -> str | None:
        """A float function that the processor has an instruction for."""
        rounding = {"rint": 8, "floor": 9, "ceil": 10, "trunc": 11}
        if name != "sqrt" and name not in rounding:
            return None
        if self._is_x86(dtype):
            wide = self.lanes * dtype.itemsize == 64
            stem = "vsqrt" if name == "sqrt" else "vrndscale" if wide else "vround"
            immediate, register = f"${rounding[name]}, " if name in rounding else "", "v" if wide else "x"
            code = f'"{stem}{_packed(dtype)} {immediate}%1, %0" : "={register}"(x) : "{register}"(x)'
        elif "neon" in self.prelude.target.features and self.lanes * dtype.itemsize == 16:
            stem = {"sqrt": "fsqrt", "rint": "frintn", "floor": "frintm", "ceil": "frintp", "trunc": "frintz"}[name]
            shape = "4s" if dtype == FLOAT32 else "2d"
            code = f'"{stem} %0.{shape}, %1.{shape}" : "=w"(x) : "w"(x)'
        else:
            return None
        body = f"__asm__({code});\n  return x;"
        return f"{self.function(name, dtype, 'V x', lambda: body)}({value})"

    def multiply_add(self, combiner: str, dtype: DType, fused: bool = True) -> str:
        """A function of `(a, b, c)` for `c + a * b` or `c - a * b`, which rounds once if `fused` and if it can."""

        def body() -> str:
            plain, size = f"return c {'+' if combiner == 'add' else '-'} a * b;", self.lanes * dtype.itemsize
            if not fused or not is_float(dtype) or not self.prelude.target.has_fma:
                return plain
            sign = "-" if combiner == "sub" else ""
            if self._is_x86(dtype):
                stem = f"__builtin_ia32_vf{'n' if combiner == 'sub' else ''}madd{_packed(dtype)}"
                call = {16: f"{stem}(a, b, c)", 32: f"{stem}256(a, b, c)", 64: f"{stem}512_mask(a, b, c, -1, 4)"}[size]
            elif "neon" in self.prelude.target.features and size == 16:
                call = f"__builtin_aarch64_fma{'v4sf' if dtype == FLOAT32 else 'v2df'}({sign}a, b, c)"
            else:
                scalar = f"__builtin_fma{'f' if dtype == FLOAT32 else ''}"
                call = self.of(dtype, lambda n: f"{scalar}({sign}a[{n}], b[{n}], c[{n}])")
            return f"#ifdef __clang__\n  #pragma clang fp contract(on)\n  {plain}\n  #else\n  return {call};\n  #endif"

        return self.function(f"{'fused' if fused else 'multiply'}_{combiner}", dtype, "V a, V b, V c", body)

    def scaling(self, dtype: DType) -> str | None:
        """A function for `x * 2**n` with a float n, if that is one instruction."""
        if "avx512" not in self.prelude.target.features or not self._is_x86(dtype):
            return None
        body = f'__asm__("vscalef{_packed(dtype)} %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));\n  return x;'
        return self.function("scale", dtype, "V x, V n", lambda: body)

    def masked_load(self, dtype: DType, pointer: str, mask: str) -> str:
        """Touches only the lanes of the mask. The others are zero."""

        def body() -> str:
            vector, memory = self.type(dtype), self.at(dtype, "p")
            if dtype.itemsize < 4 or not self._is_x86(dtype):
                return f"return {self.of(dtype, lambda lane: f'mask[{lane}] ? p[{lane}] : 0')};"
            if self.lanes * dtype.itemsize == 64:
                code = f'"{_to_predicate(dtype, 2)} %1, %0%{{%%k1%}}%{{z%}}" : "=v"(x) : "m"{memory}, "v"(mask) : "k1"'
            else:
                code = f'"vmaskmov{_packed(dtype)} %1, %2, %0" : "=x"(x) : "m"{memory}, "x"(mask)'
            return f"{vector} x;\n  __asm__({code});\n  return x;"

        return f"{self.function('load', dtype, 'const T *p, M mask', body)}({pointer}, {mask})"

    def masked_store(self, dtype: DType, pointer: str, mask: str, value: str) -> str:
        def body() -> str:
            memory = self.at(dtype, "p")
            if dtype.itemsize < 4 or not self._is_x86(dtype):
                return f"for (int lane = 0; lane < {self.lanes}; lane++)\n    if (mask[lane]) p[lane] = x[lane];"
            if self.lanes * dtype.itemsize == 64:
                return (
                    f'__asm__("{_to_predicate(dtype, 2)} %1, %0%{{%%k1%}}" : "+m"{memory} : "v"(x), "v"(mask) : "k1");'
                )
            return f'__asm__("vmaskmov{_packed(dtype)} %1, %2, %0" : "+m"{memory} : "x"(x), "x"(mask));'

        return f"{self.function('store', dtype, 'T *p, M mask, V x', body, 'void')}({pointer}, {mask}, {value})"

    def _is_x86(self, dtype: DType) -> bool:
        """Whether these vectors fill an x86 register."""
        target = self.prelude.target
        return "avx2" in target.features and 16 <= self.lanes * dtype.itemsize <= target.vector_bytes


def _packed(dtype: DType) -> str:
    return "ps" if dtype.itemsize == 4 else "pd"


def _to_predicate(dtype: DType, operand: int) -> str:
    """Moves a mask into AVX-512's register k1, and starts a masked move."""
    return f"vpmov{'d' if dtype.itemsize == 4 else 'q'}2m %{operand}, %%k1\\n\\tvmovu{_packed(dtype)}"
