"""Defines the helper functions that generated code calls. A module gets only those that it uses."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

from tilewright.codegen.c.names import c_type, short_name
from tilewright.ir.dtypes import BOOL, FLOAT32, DType, is_float
from tilewright.targets.base import Target

INLINE = "static inline __attribute__((always_inline))"
OUT_OF_LINE = "static __attribute__((noinline))"

HELPERS = {
    "tw_min": "int64_t tw_min(int64_t a, int64_t b) { return a < b ? a : b; }",
    "tw_max": "int64_t tw_max(int64_t a, int64_t b) { return a > b ? a : b; }",
    "tw_floor_div": "int64_t tw_floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }",
    "tw_floor_mod": "int64_t tw_floor_mod(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }",
    "tw_high_product": "uint64_t tw_high_product(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }",
    "tw_bits": "uint32_t tw_bits(float x) { union { float f; uint32_t u; } v = {x}; return v.u; }",
    "tw_float": "float tw_float(uint32_t x) { union { uint32_t u; float f; } v = {x}; return v.f; }",
    "tw_double_bits": "uint64_t tw_double_bits(double x) { union { double f; uint64_t u; } v = {x}; return v.u; }",
    "tw_double": "double tw_double(uint64_t x) { union { uint64_t u; double f; } v = {x}; return v.f; }",
    "tw_to_u64": "uint64_t tw_to_u64(double x) { return x < 0 ? (uint64_t)(int64_t)x : (uint64_t)x; }",
    "tw_from_bf16": "float tw_from_bf16(uint16_t x) { return tw_float((uint32_t)x << 16); }",
    "tw_to_bf16": """uint16_t tw_to_bf16(float x) {
  uint32_t bits = tw_bits(x);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}""",
    "tw_from_f16": """float tw_from_f16(uint16_t x) {
  uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = x & 0x7fff;
  if (rest >= 0x7c00) return tw_float(sign | 0x7f800000 | rest << 13);
  return tw_float(sign | (rest < 0x400 ? tw_bits(rest * 0x1p-24f) : (rest << 13) + 0x38000000));
}""",
    "tw_to_f16": """uint16_t tw_to_f16(float x) {
  uint32_t sign = tw_bits(x) >> 16 & 0x8000, rest = tw_bits(x) & 0x7fffffff;
  if (rest >= 0x47800000) return sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (rest < 0x38800000) return sign | (tw_bits(tw_float(rest) + 0.5f) - 0x3f000000);
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}""",
    # Rounding to odd keeps what a second rounding needs to know.
    "tw_round_to_odd": """float tw_round_to_odd(double x) {
  float near = x;
  return near == x || x != x ? near : tw_float((tw_bits(near) - (__builtin_fabsf(near) > __builtin_fabs(x))) | 1);
}""",
    "tw_overflows_floordiv": """int tw_overflows_floordiv(int64_t a, int64_t b, int64_t *result) {
  if (b == -1) return __builtin_sub_overflow((int64_t)0, a, result);
  *result = b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
  return 0;
}""",
    "tw_overflows_lshift": """int tw_overflows_lshift(int64_t a, int64_t b, int64_t *result) {
  *result = (uint64_t)b < 64 ? (int64_t)((uint64_t)a << b) : 0;
  return b < 0 || (b < 64 ? *result >> b != a : a != 0);
}""",
    "tw_overflows_pow": """int tw_overflows_pow(int64_t a, int64_t b, int64_t *result) {
  for (*result = 1; b > 0; b >>= 1)
    if ((b & 1 && __builtin_mul_overflow(*result, a, result)) || (b > 1 && __builtin_mul_overflow(a, a, &a))) return 1;
  return b < 0;
}""",
}

_ANY = {"max": "return b > a ? b : a;", "min": "return b < a ? b : a;"}
_FLOAT = {
    "sigmoid": "T small = __builtin_exp$(-__builtin_fabs$(a));\n  return (a < 0 ? small : 1) / (1 + small);",
    "maximum": "return b != b ? b : b > a ? b : a;",
    "minimum": "return b != b ? b : b < a ? b : a;",
    "mod": """T rest = __builtin_fmod$(a, b);
  return !b ? rest : !rest ? __builtin_copysign$(0, b) : (b < 0) != (rest < 0) ? rest + b : rest;""",
    "floordiv": """if (!b) return a / b;
  T rest = __builtin_fmod$(a, b), quotient = (a - rest) / b - (rest && (b < 0) != (rest < 0));
  if (!quotient) return __builtin_copysign$(0, a / b);
  T whole = __builtin_floor$(quotient);
  return quotient - whole > 0.5 ? whole + 1 : whole;""",
}
_INTEGER = {
    "abs": "return a < 0 ? (T)(0 - (uint64_t)a) : a;",
    # What a double would drop must still break a tie.
    "sticky": "return (uint64_t)(a >> 53) + 1 > 1 && a & 4095 ? (T)((uint64_t)a & ~4095ull) | 2048 : a;",
    "lshift": "return (uint64_t)b < 8 * sizeof a ? (T)((uint64_t)a << b) : 0;",
    "rshift": "return (uint64_t)b < 8 * sizeof a ? a >> b : a < 0 ? -1 : 0;",
    "pow": """uint64_t result = b >= 0, base = a;
  for (; b > 0; b >>= 1, base *= base) result *= b & 1 ? base : 1;
  return result;""",
}
_SIGNED = {
    "floordiv": "return !b ? 0 : b == -1 ? (T)(0 - (uint64_t)a) : a / b - (a % b && (a < 0) != (b < 0));",
    "mod": "T rest = b && b != -1 ? a % b : 0;\n  return rest && (rest < 0) != (b < 0) ? rest + b : rest;",
    "wrap": "return a < 0 ? a + b : a;",
}
_UNSIGNED = {"floordiv": "return b ? a / b : 0;", "mod": "return b ? a % b : 0;"}


class Prelude:
    """Collects the definitions that stand before a module's own functions."""

    qualifiers = INLINE
    helpers: Mapping[str, str] = HELPERS

    def __init__(self, target: Target, flushes: bool = False) -> None:
        self.target = target
        self.flushes = flushes
        """Whether a rounding to bfloat16 may take subnormal numbers for zero."""
        self._definitions: dict[str, str] = {}
        self.calls = Counter[str]()
        """The number of calls of each math function so far."""

    @property
    def text(self) -> str:
        """Returns the definitions so far."""
        return "\n".join(self._definitions.values())

    def define(self, name: str, definition: Callable[[], str]) -> str:
        """Adds a definition, after those that making it adds, unless it is there already."""
        if name not in self._definitions:
            text = definition()
            self._definitions[name] = text
        return name

    def helper(self, name: str) -> str:
        """Defines one of the fixed helpers, and returns its name."""

        def definition() -> str:
            for other in re.findall(r"tw_\w+(?=\()", self.helpers[name])[1:]:
                self.helper(other)
            return f"{self.qualifiers} {self.helpers[name]}"

        return self.define(name, definition)

    def choice(self, dtype: DType) -> str:
        """Returns a function that selects without a jump on x86, whose compilers would often make one."""
        name = f"tw_choose_{short_name(dtype)}"
        if c_type(dtype) in ("float", "double"):
            mask = "union { int64_t bits; double held; } mask = {-(int64_t)is_first};"
            body = f'{mask}\n  __asm__("vblendvps %2, %1, %0, %0" : "+x"(b) : "x"(a), "x"(mask.held));\n  return b;'
        else:
            code = '"test %k2, %k2\\n\\tcmovne %1, %0" : "+r"(x) : "r"((int64_t)a), "r"(is_first) : "cc"'
            body = f"int64_t x = b;\n  __asm__({code});\n  return x;"
        text = f"{self.qualifiers} T {name}(int is_first, T a, T b) {{\n  {body}\n}}"
        return self.define(name, lambda: re.sub(r"\bT\b", c_type(dtype), text))

    def function(self, operator: str, dtype: DType) -> str | None:
        """Returns the function for an operator, if C does not have that or defines it differently."""
        integer = _INTEGER | (_SIGNED if dtype.kind == "i" else _UNSIGNED)
        if operator not in (bodies := _ANY | (_FLOAT if is_float(dtype) else {} if dtype == BOOL else integer)):
            return None
        name = f"tw_{operator}_{short_name(dtype)}"
        body = bodies[operator].replace("$", "f" if dtype == FLOAT32 else "")
        parameters = "T a, T b" if re.search(r"\bb\b", body) else "T a"
        text = f"{self.qualifiers} T {name}({parameters}) {{\n  {body}\n}}"
        return self.define(name, lambda: re.sub(r"\bT\b", c_type(dtype), text))
