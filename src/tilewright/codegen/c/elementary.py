"""Defines the math functions on vectors, as straight-line C that is accurate with or without fused multiply-add.

The fused steps are spelled out, so a function gives the same bits wherever it is inlined.
A helper takes several vectors and does each step for all of them before the next, which hides the steps' latency.
Polynomials are Taylor series, except for the tables below: those are fits at Chebyshev points.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial

import numpy as np

from tilewright.codegen.c.instructions import TABLE_LENGTH, Instructions, mask_type
from tilewright.codegen.c.names import c_type, short_name
from tilewright.codegen.c.prelude import INLINE, OUT_OF_LINE, Prelude
from tilewright.codegen.c.scalar import constant
from tilewright.ir.dtypes import DTYPES, FLOAT32, FLOAT64, DType, is_float
from tilewright.ir.expr import Op
from tilewright.ir.node import find
from tilewright.ir.operators import OPERATORS
from tilewright.ir.program import Program
from tilewright.lower.vectorize.nodes import shape_of
from tilewright.lower.vectorize.widening import COMPUTED_IN_FLOAT64

_EXP = (0.5, 0.16666577, 0.0416665546, 0.00836317763, 0.00139261818)
"""(exp(r) - 1 - r) / r**2 for float32, up to half of log(2)."""

# fmt: off
_ERF_NEAR = {
    FLOAT32: (0.128379166, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429, 7.87587506e-05),
    FLOAT64: (
        0.1283791670955126, -0.3761263890318375, 0.11283791670954882, -0.026866170645077334, 0.005223977624823223,
        -0.0008548326981129666, 0.00012055331122299266, -1.4925595519506043e-05, 1.6461004480962034e-06,
        -1.6350354461959655e-07, 1.4660051998394848e-08, -1.1373902296430911e-09, 5.958930743134941e-11,
    ),
}
"""erf(x) / x - 1 in terms of x**2, up to 1."""

_ERF_FAR = {
    FLOAT32: (
        -1.84960551, -2.6389677, -0.843104742, -0.0415757404, 0.010077808, -0.00205430096, 0.000320239566,
        -3.29608314e-05, 1.63715141e-06,
    ),
    FLOAT64: (
        -1.8496055099332482, -2.6389675142347744, -0.8431072563594868, -0.04156109802356125, 0.010033825163216803,
        -0.001977901117529822, 0.00023731604488850123, 2.6297375124214334e-05, -2.720095113932413e-05,
        9.67405896444351e-06, -2.134585285128484e-06, 2.0671940943277644e-07, 5.7010203325599016e-08,
        -3.3013941449174867e-08, 8.419664887250823e-09, -1.3019201033622317e-09, 1.1756291244225365e-10,
        -4.7841387941070134e-12,
    ),
}
"""log(erfc(x)) in terms of x - 1, up to where erf(x) rounds to 1."""

ERFC_SERIES = {
    FLOAT32: (
        1.0215827, -0.687160938, 0.279472628, -0.036435608, -0.0215135476, 0.00643105644, 0.00307681041,
        -0.000707082202, -0.000563434307, -7.22638467e-05,
    ),
    FLOAT64: (
        1.021582705242023, -0.6871606844138107, 0.2794720925560551, -0.03644223150686653, -0.021510661889505175,
        0.006479185067224512, 0.003090612059619391, -0.0008372960525566662, -0.0006630735099608614,
        3.437132827841658e-05, 0.00014447077014474884, 3.414961962082508e-05, -2.1696188180113063e-05,
        -1.612404176535002e-05, -1.1264619816394563e-06, 3.652653951273225e-06, 2.006658729733532e-06,
        -1.4396370397472251e-08, -5.841353342745599e-07, -3.051009797000878e-07, 1.7320311003509217e-08,
        9.74199235772727e-08, 3.8310731008226267e-08, -6.895925734990516e-09, -8.961272592219717e-09,
        -1.9093442555635606e-09,
    ),
}
"""erfc(x) * exp(x**2) * (x + 2) in terms of (x - 2) / (x + 2), up to where erfc(x) rounds to 0."""
# fmt: on

_ERF_STEP = 17 / 64
"""Sixteen pieces of this width reach to where erf rounds to 1 in float32."""
_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436025525")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")
_LARGEST_ANGLE = 2.0**20


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Splits a number into floats that add up to it. All but the last are short, so their multiples are exact."""
    if count == 1:
        return [float(number)]
    unit = Fraction(2) ** (math.frexp(number)[1] - bits)
    return [float(number - number % unit), *_pieces(number % unit, bits, count - 1)]


class _Steps:
    """Collects statements on vectors of `dtype`, for a result of type `result`. An `@` stands for a vector's number."""

    def __init__(self, vectors: Instructions, dtype: DType, result: DType) -> None:
        self.vectors, self.dtype, self.result = vectors, dtype, result
        self.info = np.finfo(dtype)
        self.floats, self.masks = vectors.type(dtype), vectors.type(mask_type(dtype.itemsize))
        self.bits = vectors.type(DTYPES[f"uint{self.info.bits}"])
        self.lines: list[str] = []

    def let(self, stem: str, text: str, kind: str = "") -> str:
        name = f"{stem}{len(self.lines)}_@"
        self.lines.append(f"{kind or self.floats} {name} = {text};")
        return name

    def number(self, value: float) -> str:
        return constant(value, self.dtype)

    def all(self, value: float) -> str:
        return self.vectors.splat(self.dtype, self.number(value))

    def fma(self, first: str | float, second: str | float, third: str | float) -> str:
        """Computes `first * second + third`, in one instruction if there is one."""
        operands = (each if isinstance(each, str) else self.all(each) for each in (first, second, third))
        return f"{self.vectors.multiply_add('add', self.dtype)}({', '.join(operands)})"

    def pattern(self, value: float) -> int:
        return int(np.array(value, self.dtype).view(f"uint{self.info.bits}"))

    def where(self, condition: str, then: str, otherwise: str) -> str:
        return self.let("pick", self.vectors.select(self.dtype, f"({self.masks})({condition})", then, otherwise))

    def bounded(self, name: str, x: str, limit: float) -> str:
        """Clamps a value with `min` or `max`. A NaN stays."""
        return self.let(name, self.vectors.extremum(name, self.dtype, x, self.all(limit)))

    def masked(self, stem: str, x: str, pattern: int) -> str:
        return self.let(stem, f"({self.floats})(({self.bits}){x} & {pattern:#x}u)")

    def magnitude(self, x: str) -> str:
        return self.masked("size", x, self.pattern(-0.0) - 1)

    def head(self, x: str, bits: int) -> str:
        """Keeps the leading bits of a number."""
        return self.masked("head", x, (1 << self.info.bits) - (1 << self.info.nmant + 1 - bits))

    def flipped(self, x: str, sign: str) -> str:
        """Negates the lanes in which `sign` has its top bit set."""
        flips = f"({self.bits})({sign}) & {self.pattern(-0.0):#x}u"
        return self.let("signed", f"({self.floats})(({self.bits}){x} ^ ({flips}))")

    def polynomial(self, x: str, coefficients: Sequence[str | float]) -> str:
        total = last if isinstance(last := coefficients[-1], str) else self.all(last)
        for coefficient in coefficients[-2::-1]:
            total = self.let("p", self.fma(total, x, coefficient))
        return total

    def terms(self, single: int, double: int) -> range:
        return range(single if self.result == FLOAT32 else double)

    def reduced(self, x: str, period: Sequence[float], offset: int = 0) -> tuple[str, str]:
        """Returns x less the nearest multiple of a period, and bits that end in that number plus `offset`."""
        rounder = 1.5 * 2**self.info.nmant + offset
        shifted = self.let("shifted", self.fma(x, 1 / sum(period), rounder))
        count = self.let("count", f"{shifted} - {self.number(rounder)}")
        for piece in period:
            x = self.let("rest", self.fma(count, -piece, x))
        return x, f"({self.bits}){shifted}"

    @property
    def log_2(self) -> list[float]:
        return _pieces(_LOG_2, self.info.nmant - self.info.nexp, 2)


def _exponential(s: _Steps, x: str, biases: int, tail: str = "") -> tuple[str, str]:
    """Returns (q, n) with exp(x + tail) = (1 + q) * 2**n. The exponent's bias is added to n `biases` times."""
    rest, count = s.reduced(x, s.log_2, biases * (s.info.maxexp - 1))
    rest = s.let("rest", f"{rest} + {tail}") if tail else rest
    series = _EXP if s.dtype == FLOAT32 else [1 / math.factorial(n + 2) for n in s.terms(7, 12)]
    return s.let("q", s.fma(f"{rest} * {rest}", s.polynomial(rest, series), rest)), count


def _power_of_two(s: _Steps, biased: str) -> str:
    return s.let("scale", f"({s.floats})(({biased}) << {s.info.nmant})")


def _exp(s: _Steps, x: str, tail: str = "") -> str:
    """Computes exp(x + tail). Scaling in two halves, if no instruction does it, reaches subnormals and infinity."""
    low, high = (-104, 89) if s.dtype == FLOAT32 else (-746, 710)
    x = s.bounded("min", s.bounded("max", x, low), high)
    scale = s.vectors.scaling(s.dtype)
    q, count = _exponential(s, x, 0 if scale else 2, tail)
    if scale:
        return s.let("exp", f"{scale}({q} + 1, ({s.floats}){count} - {s.number(1.5 * 2**s.info.nmant)})")
    half = s.let("half", f"{count} >> 1", s.bits)
    first, second = _power_of_two(s, half), _power_of_two(s, f"{count} - {half}")
    return s.let("exp", f"{s.fma(q, first, first)} * {second}")


def _sigmoid(s: _Steps, x: str) -> str:
    small = _exp(s, s.let("minus", f"-{s.magnitude(x)}"))
    return s.let("sigmoid", f"{s.where(f'{x} < 0', small, s.all(1))} / (1 + {small})")


def _tanh(s: _Steps, x: str) -> str:
    size = s.bounded("min", s.magnitude(x), 20)
    q, count = _exponential(s, s.let("twice", f"{size} + {size}"), 1)
    scale = _power_of_two(s, count)
    grown = s.let("expm1", s.fma(q, scale, f"{scale} - 1"))
    return s.flipped(s.let("tanh", f"{grown} / ({grown} + 2)"), x)


@cache
def _erf_pieces() -> list[list[float]]:
    """Fits `erf(c + t) - t` by a polynomial for each multiple `c` of `_ERF_STEP`. Returns a table for each power.

    Leaving `t` out keeps the error small near zero. Each coefficient makes up for the rounding of those before it.
    """
    rows = np.zeros((TABLE_LENGTH, 6))
    for number, row in enumerate(rows):
        offsets = np.polynomial.chebyshev.chebpts1(64) * _ERF_STEP / 2
        offsets = offsets if number else abs(offsets)
        values = np.array([math.erf(number * _ERF_STEP + offset) for offset in offsets])
        terms = np.vander(offsets, len(row), increasing=True) / values[:, None]
        for power in range(0 if number else 1, len(row)):
            row[power] = np.float32(np.linalg.lstsq(terms[:, power:], 1 - terms[:, 1] - terms @ row)[0][0])
    return list(rows.T.tolist())


def _erf(s: _Steps, x: str) -> str:
    size = s.bounded("min", s.magnitude(x), 4 if s.dtype == FLOAT32 else 6)
    if s.dtype == FLOAT32 and s.vectors.has_lookups:
        offset, piece = s.reduced(size, [_ERF_STEP])
        start, *rest = (s.vectors.lookup(f"erf_table{n}", table, piece) for n, table in enumerate(_erf_pieces()))
        return s.flipped(s.let("erf", f"{start} + {s.fma(offset, s.polynomial(offset, rest), offset)}"), x)
    near = s.let("near", s.fma(size, s.polynomial(s.let("square", f"{size} * {size}"), _ERF_NEAR[s.dtype]), size))
    q, count = _exponential(s, s.polynomial(s.let("beyond", f"{size} - 1"), _ERF_FAR[s.dtype]), 1)
    scale = _power_of_two(s, count)
    return s.flipped(s.where(f"{size} < 1", near, s.fma(f"-{q}", scale, f"1 - {scale}")), x)


def _erfc(s: _Steps, x: str) -> str:
    """Computes erfc(x). It carries the rounding error of the square along, which the exponential would magnify."""
    size = s.bounded("min", s.magnitude(x), 10.5 if s.dtype == FLOAT32 else 27.5)
    head = s.head(size, (s.info.nmant + 1) // 2)
    square = s.let("square", f"{size} * {size}")
    tail = s.let("tail", s.fma(f"({head} - {size})", f"({head} + {size})", s.fma(f"-{head}", head, square)))
    inverse = s.let("inverse", f"1 / ({size} + 2)")
    factor = s.polynomial(s.let("ratio", f"({size} - 2) * {inverse}"), ERFC_SERIES[s.dtype])
    small = s.let("erfc", f"{factor} * {inverse} * {_exp(s, s.let('minus', f'-{square}'), tail)}")
    return s.where(f"{x} < 0", f"2 - {small}", small)


def _mantissa(s: _Steps, x: str) -> tuple[str, str]:
    """Returns (f, e) with x = (1 + f) * 2**e, and 1 + f within a factor of sqrt(2) of 1."""
    digits = s.info.nmant
    root = s.pattern(math.sqrt(0.5))
    is_tiny = f"{x} < {s.number(float(s.info.smallest_normal))}"
    unit = 2.0**digits
    normal = s.where(is_tiny, f"{x} * {s.number(unit)}", x)
    bias = s.where(is_tiny, s.all(unit + s.info.maxexp - 1 + digits), s.all(unit + s.info.maxexp - 1))
    bits = s.let("bits", f"({s.bits}){normal} + {s.pattern(1) - root:#x}u", s.bits)
    fraction = s.let("f", f"({s.floats})(({bits} & {(1 << digits) - 1:#x}u) + {root:#x}u) - 1")
    return fraction, s.let("e", f"({s.floats})({bits} >> {digits} | {s.pattern(unit):#x}u) - {bias}")


def _log_limits(s: _Steps, x: str, usual: str) -> str:
    unusual = s.where(f"{x} == 0", s.all(-math.inf), s.where(f"{x} < 0", s.all(math.nan), x))
    return s.where(f"({x} > 0) & ({x} < {s.number(math.inf)})", usual, unusual)


def _log(s: _Steps, x: str) -> str:
    """Computes log(x), with log(1 + f) as 2 * atanh(f / (2 + f))."""
    f, e = _mantissa(s, x)
    high, low = s.log_2
    ratio = s.let("ratio", f"{f} / (2 + {f})")
    square = s.let("square", f"{ratio} * {ratio}")
    series = s.polynomial(square, [2 / (2 * n + 3) for n in s.terms(4 if s.dtype == FLOAT32 else 6, 10)])
    rest = s.let("rest", s.fma(e, low, f"{ratio} * {s.fma(square, series, f'-{f}')}"))
    return _log_limits(s, x, s.let("log", s.fma(e, high, f"{f} + {rest}")))


def _long_log(s: _Steps, x: str) -> tuple[str, str]:
    """Computes log(x) to about 64 bits, as 26 leading ones and the rest. The series starts from an exact cube."""
    f, e = _mantissa(s, x)
    high, low = map(s.number, s.log_2)
    ratio, leading = s.head(s.let("ratio", f"{f} / (2 + {f})"), 17), s.head(f, 32)
    minus = s.let("minus", f"-{ratio}")
    error = s.fma(minus, f"{f} - {leading}", s.fma(minus, leading, s.fma(minus, 2, f)))
    gap = s.let("gap", f"{error} / {s.fma(minus, f, f'2 + {f}')}")
    square = s.let("square", f"{ratio} * {ratio}")
    cube = s.let("cube", f"{square} * {ratio}")
    third = s.head(s.let("third", f"{cube} * {s.number(1 / 3)}"), 26)
    series = s.polynomial(square, [1 / (2 * n + 5) for n in range(11)])
    thirds = f"(({cube} - 3 * {third}) + {gap} * {gap} * {gap}) * {s.number(1 / 3)}"
    rest = s.let("rest", f"2 * ({gap} + ({thirds} + {cube} * {square} * {series})) + {e} * {low}")
    total = s.let("total", f"{e} * {high}")
    for term in f"2 * {ratio}", f"2 * {third}":
        before = total
        total = s.let("total", f"{total} + {term}")
        rest = s.let("rest", f"{rest} + (({before} - {total}) + {term})")
    head = s.head(s.let("log", f"{total} + {rest}"), 26)
    return head, s.let("rest", f"({total} - {head}) + {rest}")


def _pow(s: _Steps, x: str, y: str) -> str:
    size = s.magnitude(x)
    large = s.number(2.0**s.info.nmant)
    infinity = s.number(math.inf)
    if s.result == FLOAT32:
        power = _exp(s, s.let("product", f"{y} * {_log(s, size)}"))
    else:
        high, low = _long_log(s, size)
        leading = s.head(y, 26)
        rough = s.let("rough", f"{y} * {_log_limits(s, size, f'{high} + {low}')}")
        fits = f"{s.magnitude(rough)} < 750"
        tail = s.where(fits, f"({y} - {leading}) * {high} + {y} * {low}", s.all(0))
        power = _exp(s, s.where(fits, f"{leading} * {high}", rough), tail)

    def is_whole(value: str) -> str:
        return s.let("whole", f"({s.masks})(({value} >= {large}) | ({value} + {large} - {large} == {value}))", s.masks)

    exponent = s.magnitude(y)
    whole, even = is_whole(exponent), is_whole(s.let("half", f"{exponent} * 0.5"))
    power = s.flipped(
        s.where(f"({y} == 0) | ({size} == 1) & ({y} == {y}) | ({x} == 1)", s.all(1), power),
        f"({s.masks}){x} & {whole} & ~{even}",
    )
    return s.where(f"({s.masks})(({x} < 0) & ({size} < {infinity})) & ~{whole}", s.all(math.nan), power)


def _circular(s: _Steps, x: str, name: str) -> str:
    """Computes a sine or a cosine. A huge angle goes to the C library, which knows enough digits of pi."""
    size = s.magnitude(x)
    rest, quadrant = s.reduced(size, _pieces(_HALF_PI, 33, len(s.terms(2, 4))), name == "cos")
    square = s.let("square", f"{rest} * {rest}")
    sine = s.polynomial(square, [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in s.terms(4, 8)])
    cosine = s.polynomial(square, [(-1) ** (n + 1) / math.factorial(2 * n + 2) for n in s.terms(5, 8)])
    value = s.where(f"-({quadrant} & 1)", s.fma(square, cosine, 1), s.fma(f"{rest} * {square}", sine, rest))
    sign = f"{quadrant} << {s.info.bits - 2}"
    value = s.flipped(value, f"{sign} ^ ({s.bits}){x}" if name == "sin" else sign)
    huge = s.let("huge", f"({s.masks})({size} > {s.number(_LARGEST_ANGLE)})", s.masks)
    s.lines.append(
        f"if (__builtin_expect({s.vectors.any(s.dtype, huge)}, 0)) for (int n = 0; n < {s.vectors.lanes}; n++) "
        f"if ({huge}[n]) {value}[n] = __builtin_{name}({x}[n]);"
    )
    return value


FUNCTIONS: dict[str, Callable[..., str]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "sigmoid": _sigmoid,
    "sin": lambda s, x: _circular(s, x, "sin"),
    "cos": lambda s, x: _circular(s, x, "cos"),
    "pow": _pow,
}


_MAX_INLINED = 192
"""Copies of one function in a kernel, each of which takes the C compiler some milliseconds. Further uses call it."""


def elementary(vectors: Instructions, name: str, dtype: DType, count: int) -> str:
    """Returns a helper for `count` vectors. It takes a pointer to the result and the operands of each."""
    operands = "xy"[: OPERATORS[name].arity]
    inner = FLOAT64 if name in COMPUTED_IN_FLOAT64 else dtype

    def body() -> str:
        steps = _Steps(vectors, inner, dtype)
        values = [
            f"{x}_@" if inner == dtype else steps.let(x, vectors.convert(f"{x}_@", dtype, inner)) for x in operands
        ]
        steps.lines.append(f"*result_@ = {vectors.convert(FUNCTIONS[name](steps, *values), inner, dtype)};")
        return "\n  ".join(line.replace("@", str(n)) for line in steps.lines for n in range(count))

    parameters = ", ".join(f"V *result_{n}, {', '.join(f'V {x}_{n}' for x in operands)}" for n in range(count))
    vectors.prelude.calls[name] += count
    if vectors.prelude.calls[name] > _MAX_INLINED:
        return vectors.function(f"{name}{count}_called", dtype, f"void ({parameters})", body, OUT_OF_LINE)
    return vectors.function(f"{name}{count}", dtype, f"void ({parameters})", body, INLINE)


def _scalar_form(prelude: Prelude, name: str, dtype: DType) -> str:
    vectors = Instructions(prelude, 16 // dtype.itemsize)
    kind = c_type(dtype)
    function = f"tw_{name}_{short_name(dtype)}_scalar"
    operands = "xy"[: OPERATORS[name].arity]
    parameters = ", ".join(f"{kind} {x}" for x in operands)
    arguments = ", ".join(vectors.splat(dtype, x) for x in operands)
    text = f"""static __attribute__((const, noinline)) {kind} {function}({parameters}) {{
  {vectors.type(dtype)} result;
  {elementary(vectors, name, dtype, 1)}(&result, {arguments});
  return result[0];
}}"""
    return prelude.define(function, lambda: text)


def scalar_forms(prelude: Prelude, program: Program) -> dict[tuple[str, DType], Callable[[], str]]:
    """Returns, for each function that is used on vectors, a way to define it on one number.

    The C library's would differ in the last place, and a value that is computed twice must have the same bits.
    """
    used = {
        (op.name, op.dtype) for op in find(Op, program) if op.name in FUNCTIONS and is_float(op.dtype) and shape_of(op)
    }
    return {key: partial(_scalar_form, prelude, *key) for key in used}
