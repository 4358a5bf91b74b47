"""Divides integers by multiplying, with NumPy's rules: round down, give 0 for a divisor of 0, and wrap around.

A divisor that a loop does not change is *prepared* before that loop, as a 64-bit reciprocal and a shift. The quotient
is then the high half of a product. Vectors of narrower integers use a reciprocal in floats, for any divisors.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tilewright.codegen.c.instructions import Instructions, mask_type
from tilewright.codegen.c.names import c_type, short_name
from tilewright.codegen.c.prelude import INLINE
from tilewright.codegen.c.scalar import ScalarPrinter, bare, constant
from tilewright.codegen.c.writer import Writer
from tilewright.ir.bounds import Ranges, interval
from tilewright.ir.dtypes import DTYPES, FLOAT32, FLOAT64, INT64, DType, is_integer
from tilewright.ir.expr import Load, Op, Select, Within, can_fail, constant_value
from tilewright.ir.index import Compound, Expr, Index, greatest
from tilewright.ir.node import contains, find
from tilewright.ir.stmt import Loop, Stmt, While, read_by
from tilewright.lower.flatten import is_task, written_in
from tilewright.lower.outlining import Outlined
from tilewright.lower.vectorize.nodes import Broadcast, SteppedLoop, VectorValue

DIVISIONS = ("floordiv", "mod")
_UINT64 = DTYPES["uint64"]
_MIN_ITERATIONS = 8
"""Preparing a divisor takes as long as a few divisions."""

_RECIPROCALS = {
    INT64: "(((unsigned __int128)1 << (63 + shift)) - 1) / size + 1",
    _UINT64: "((((unsigned __int128)1 << shift) - size) << 64) / size + 1",
}
_PREPARE = """struct tw_divisor {name}({kind} b) {{
  const uint64_t size = b > 0 ? b : b ? -(uint64_t)b : 1;
  const int shift = size > 1 ? 64 - __builtin_clzll(size - 1) : 0;
  return (struct tw_divisor){{{reciprocal}, shift}};
}}"""

# These hold for numbers and for vectors of the type V. U is that type without a sign.
_BY_POSITIVE = "(V)(HIGH((U)(a ^ a >> 63) << 1) >> d.shift) ^ a >> 63"
_QUOTIENTS = {
    INT64: f"""const V minus = (V)-(U)a, sign = (minus & ~a) >> 63;
  const V q = b > 0 ? {_BY_POSITIVE} : b < -1 ? (V)(HIGH((U)(minus ^ sign)) >> d.shift - 1) ^ sign : a * b;""",
    _UINT64: "const V high = HIGH(a), q = b > 1 ? ((a - high >> 1) + high) >> d.shift - 1 : a * b;",
}
_RESULTS = {"floordiv": "return q;", "mod": "return b ? a - q * b : q;"}


class Divisors:
    """Keeps track of the divisors that are prepared where a statement is being printed."""

    def __init__(self, printer: ScalarPrinter) -> None:
        self._printer = printer
        self._prelude = printer.prelude
        self._prepared: Mapping[Expr, str] = {}
        self._loop: Stmt | None = None

    @contextmanager
    def prepared_for(self, loop: Loop | SteppedLoop | While, writer: Writer) -> Iterator[None]:
        """Declares the divisors that a loop does not change. The loop has to be written meanwhile."""
        outer = self._prepared, self._loop
        wanted = [each for each in _divisors_in(loop) if each not in self._prepared]
        for divisor in wanted if wanted and _is_worth_preparing(loop, writer.ranges) else ():
            if _is_invariant(divisor, loop) and _is_safe(divisor, writer.ranges):
                name = writer.names.new("divisor")
                writer.line(f"const struct tw_divisor {name} = {self._preparation(divisor)};")
                self._prepared = {**self._prepared, divisor: name}
        self._loop = loop
        yield
        self._prepared, self._loop = outer

    def _preparation(self, divisor: Expr) -> str:
        dtype = _widest(divisor.dtype)
        name = f"tw_divisor_{short_name(dtype)}"
        text = _PREPARE.format(name=name, kind=c_type(dtype), reciprocal=_RECIPROCALS[dtype])
        self._prelude.define("tw_divisor", lambda: "struct tw_divisor { uint64_t reciprocal; int shift; };")
        return f"{self._prelude.define(name, lambda: f'{INLINE} {text}')}({bare(self._printer.value(divisor))})"

    def _prepared_form(self, dividend: Expr, divisor: Expr) -> str | None:
        """Names a prepared divisor, unless the whole division is better left for the C compiler to move out."""
        name = self._prepared.get(_unchecked(divisor))
        return name if name and self._loop and not _is_invariant(dividend, self._loop) else None

    def of_numbers(self, name: str, dividend: Expr, divisor: Expr) -> str | None:
        """Spells `floordiv` or `mod` on two numbers, if the divisor is prepared."""
        if not (prepared := self._prepared_form(dividend, divisor)):
            return None
        dtype = _widest(divisor.dtype)
        is_positive = isinstance(divisor, Index) and interval(divisor, self._printer.ranges)[0] > 0
        helper = f"tw_{name}_by_{'positive' if is_positive else short_name(dtype)}"
        quotient = f"const V q = {_BY_POSITIVE};" if is_positive else _QUOTIENTS[dtype]
        text = f"V {helper}(V a, V b, struct tw_divisor d) {{\n  {quotient}\n  {_RESULTS[name]}\n}}"
        high = self._prelude.helper("tw_high_product")
        self._prelude.define(helper, lambda: f"{INLINE} {_spelled(text, c_type(dtype), 'uint64_t', high)}")
        operands = ", ".join(bare(self._printer.value(each)) for each in (dividend, divisor))
        return f"({c_type(divisor.dtype)}){helper}({operands}, {prepared})"

    def of_index(self, atom: Compound) -> str | None:
        """Spells a quotient or a remainder inside an index, if the divisor is prepared."""
        name = "floordiv" if atom.form == "//" else "mod"
        return self.of_numbers(name, atom.indices[0], greatest(atom.indices[1], 1))

    def of_vectors(self, vectors: Instructions, name: str, divisor: Expr, first: str, second: str) -> str:
        """Spells `floordiv` or `mod` on two registers, of which the second holds a part of `divisor`."""
        dtype = divisor.dtype
        shared = divisor.value if isinstance(divisor, Broadcast) else None
        number = shared and constant_value(shared)
        if isinstance(number, int) and number > 0 and (dtype.itemsize < 8 or number.bit_count() == 1):
            return f"{_by_constant(vectors, name, dtype, number)}({bare(first)})"
        prepared = shared and (self._preparation(shared) if number else self._prepared.get(_unchecked(shared)))
        if dtype.itemsize < 8 or not prepared:
            return f"{_through_floats(vectors, name, dtype)}({bare(first)}, {bare(second)})"

        def body() -> str:
            text = f"{_QUOTIENTS[dtype]}\n  {_RESULTS[name]}"
            return _spelled(text, vectors.type(dtype), vectors.type(_UINT64), vectors.high_product())

        helper = vectors.function(f"{name}_by", dtype, "V (V a, T b, struct tw_divisor d)", body)
        return f"{helper}({bare(first)}, {second}[0], {prepared})"


def _widest(dtype: DType) -> DType:
    return _UINT64 if dtype == _UINT64 else INT64


def _spelled(text: str, own: str, unsigned: str, high_product: str) -> str:
    text = text.replace("HIGH(", f"{high_product}(d.reciprocal, ")
    return re.sub(r"\bU\b", unsigned, re.sub(r"\bV\b", own, text))


def _unchecked(divisor: Expr) -> Expr:
    """Takes the test for zero off a divisor. The division itself still makes it."""
    match divisor:
        case Within(value):
            return value
        case Select(_, value, Within(same)) if same == value:
            return value
    return divisor


def _divisors_in(loop: Stmt) -> list[Expr]:
    found: list[Expr] = []
    for op in find(Op, loop):
        if op.name in DIVISIONS and is_integer(op.dtype):
            divisor = op.operands[1]
            found.append(_unchecked(divisor.value if isinstance(divisor, Broadcast) else divisor))
    atoms = (atom for value in find(Index, loop) for atom in value.compounds if atom.form in ("//", "%"))
    found += [greatest(atom.indices[1], 1) for atom in atoms if atom.indices[1].terms]
    return [each for each in dict.fromkeys(found) if constant_value(each) is None]


def _is_worth_preparing(loop: Loop | SteppedLoop | While, ranges: Ranges) -> bool:
    """Tells whether a loop may be long, and is all in one C function."""
    inner = list(find(Loop, *loop.body))
    if isinstance(loop, While) or contains(Outlined, loop) or any(map(is_task, inner)):
        return False
    extent = loop.stop - loop.start if isinstance(loop, SteppedLoop) else loop.axes[0].extent
    return bool(inner or find(SteppedLoop, *loop.body)) or interval(extent, ranges)[1] >= _MIN_ITERATIONS


def _is_invariant(value: Expr, loop: Stmt) -> bool:
    is_fixed = value.variables <= loop.variables and read_by(value).isdisjoint(written_in(loop))
    return is_fixed and not contains(VectorValue, value)


def _is_safe(value: Expr, ranges: Ranges) -> bool:
    """Tells whether a value may be computed even if the program never gets to it."""
    sides = (side for load in find(Load, value) for side in zip(load.indices, load.buffer.shape, strict=True))
    is_inside = all(interval(n, ranges)[0] >= 0 and interval(size - n, ranges)[0] > 0 for n, size in sides)
    return is_inside and not can_fail(value)


def _by_constant(vectors: Instructions, name: str, dtype: DType, number: int) -> str:
    """Returns a helper for a positive constant. C compilers multiply by themselves, but round toward zero."""

    def body() -> str:
        own, unsigned = vectors.type(dtype), vectors.type(DTYPES[f"uint{8 * dtype.itemsize}"])
        divisor, last = constant(number, dtype), constant(number - 1, dtype)
        if number.bit_count() == 1:
            return f"return a & {last};" if name == "mod" else f"return a >> {number.bit_length() - 1};"
        sign = f"({own})(a < 0)" if dtype.kind == "i" else "0"
        quotient = f"({own})(({unsigned})(a ^ {sign}) / {divisor}) ^ {sign}"
        return f"return a - ({quotient}) * {divisor};" if name == "mod" else f"return {quotient};"

    return vectors.function(f"{name}_by_{number}", dtype, "V (V a)", body)


def _through_floats(vectors: Instructions, name: str, dtype: DType) -> str:
    """Returns a helper that rounds `a / b + 1 / abs(2 * b) - 1 / 2` to the nearest integer, which is far from a tie.

    Adding a large number does the rounding, and leaves the integer in the low bits. 64-bit integers must be small.
    """
    real = FLOAT64 if dtype.itemsize >= 4 else FLOAT32
    whole = mask_type(real.itemsize)

    def body() -> str:
        own, floats, bits = map(vectors.type, (dtype, real, whole))
        lines = [f"const {floats} large = {vectors.splat(real, '0x1.8p52' if real == FLOAT64 else '0x1.8p23f')};"]
        a, b = (vectors.convert(x, dtype, real) for x in "ab")
        if dtype.itemsize == 8:
            scalar = f"{vectors.prelude.function(name, dtype)}({{}}, {{}})".format
            middle = constant(1 << 47, dtype) if dtype.kind == "i" else 0
            is_large = vectors.any(dtype, f"({bits})(((a + {middle}) | (b + {middle})) >> 48 != 0)")
            lines.append(f"if ({is_large}) return {vectors.lane_by_lane(name, dtype, dtype, 2, scalar)}(a, b);")
            a, b = (f"({floats})(({bits}){x} + ({bits})large) - large" for x in "ab")
        lines += [
            f"const {floats} x = {a}, y = {b}, inverse = ({floats})(({bits})(1 / y) & ({bits})(y != 0));",
            f"const {floats} offset = ({floats})(({bits})inverse & INT{8 * real.itemsize}_MAX) / 2 - 0.5f;",
            f"const {floats} rounded = {vectors.multiply_add('add', real)}(x, inverse, offset) + large;",
            f"const {own} q = {vectors.convert(f'({bits})rounded - ({bits})large', whole, dtype)};",
            f"return (a - q * b) & ({own})(b != 0);" if name == "mod" else "return q;",
        ]
        return "\n  ".join(lines)

    return vectors.function(f"{name}_in_floats", dtype, "V (V a, V b)", body)
