"""Defines the float32 functions that take fewer instructions than CUDA's, which decides the speed on 16-bit arrays."""

import math

import numpy as np

from tilewright.codegen.c.elementary.coefficients import ERFC_SERIES
from tilewright.codegen.c.scalar import constant
from tilewright.ir.dtypes import FLOAT16, FLOAT32
from tilewright.ir.expr import Cast, Const, Op, cast_to, constant_value
from tilewright.ir.index import Expr
from tilewright.ir.interning import immutable

_SERIES = [constant(number, FLOAT32) for number in reversed(ERFC_SERIES[FLOAT32])]
_HORNER = "".join(f"\n  sum = fmaf(sum, ratio, {number});" for number in _SERIES[1:])

_APPROXIMATE = ("erf", "erfc", "exp", "tanh", "sigmoid")
"""The functions whose own errors cover an argument that is, very rarely, rounded the other way."""


@immutable
class NearQuotient(Op):
    """Marks a `div` in float32 by a constant that needs no branch, since it need not be rounded correctly."""

    @property
    def reciprocal(self) -> tuple[str, str]:
        """The two parts of the divisor's reciprocal."""
        whole = 1 / float(np.float32(constant_value(self.operands[1])))
        high = float(np.nextafter(np.float32(whole), np.float32(0)))
        return constant(high, FLOAT32), constant(float(np.float32(whole - high)), FLOAT32)


def with_near_quotient(call: Op) -> Op:
    """Marks the argument of a function such as `erf(x / c)`, if that may be nearly right."""

    def marked(value: Expr) -> Expr:
        match value:
            case Op("neg", (operand,)):
                return Op("neg", (marked(operand),))
            case Op("div", (_, Const(number))) if 2**-60 < abs(number) < 2**60 and abs(math.frexp(number)[0]) != 0.5:
                return NearQuotient("div", value.operands)
        return value

    return call.map(marked) if call.name in _APPROXIMATE and call.dtype == FLOAT32 else call


ELEMENTARY_HELPERS = {
    # With a correctly rounded reciprocal, one correction rounds the quotient correctly, unless something underflows.
    # All that depends on the divisor alone is computed once for the quotients that share it.
    "tw_quotient": """float tw_quotient(float a, float b) {
  float inverse = 1.0f / b, size = fabsf(inverse);
  float least = size >= 0x1p-125f ? 0x1p-100f * (size > 1 ? size : 1) : __builtin_nanf("");
  float first = a * inverse, better = fmaf(-fmaf(b, first, -a), inverse, first);
  if (__builtin_expect(fabsf(better) >= least, 1)) return better;
  return a == 0 && first == 0 ? first : a / b;
}""",
    # The reciprocal of a constant is given in two parts of one sign.
    "tw_times": "float tw_times(float a, float high, float low) { return fmaf(a, high, a * low); }",
    "tw_erfc": f"""float tw_erfc(float x) {{
  float size = fabsf(x) > 10.5f ? 10.5f : fabsf(x), square = size * size, inverse, sum = {_SERIES[0]};
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(size + 2));
  float ratio = (size - 2) * inverse;{_HORNER}
  sum *= inverse;
  float small = fmaf(sum, fmaf(-size, size, square), sum) * expf(-square);
  return x < 0 ? 2 - small : small;
}}""",
}

AMPERE_HELPERS = {
    "tw_to_bf16": """uint16_t tw_to_bf16(float x) {
  uint16_t y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}""",
    **{
        f"tw_{name}_f16": f"""uint16_t tw_{name}_f16(uint16_t a, uint16_t b) {{
  uint16_t y;
  asm("{name}.rn.f16 %0, %1, %2;" : "=h"(y) : "h"(a), "h"(b));
  return y;
}}"""
        for name in ("add", "sub", "mul")
    },
    **{
        f"tw_{name}imum": f"""float tw_{name}imum(float a, float b) {{
  float y;
  asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}}"""
        for name in ("max", "min")
    },
}
"""These need capability 8.0."""


def as_half(value: Expr) -> Expr | None:
    """Returns the float16 that a float32 is exactly, if that is known.

    A sum or a product of two of them, rounded to float32 and then to float16, is the same as if rounded just once.
    """
    if isinstance(value, Const) and cast_to(FLOAT32, half := cast_to(FLOAT16, value)) == value:
        return half
    return value.value if isinstance(value, Cast) and value.value.dtype == FLOAT16 else None
