"""C's constants, conversions and operators."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass

from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.source import Refusal
from tilewright.ir.conditions import INDEX_COMPARISONS
from tilewright.ir.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, INT64, DType, is_float, is_integer, limits
from tilewright.ir.expr import (
    Constraint,
    Op,
    at_least,
    cast_to,
    conjunction,
    const,
    equal,
    is_affine,
    less,
    negation,
    select,
)
from tilewright.ir.index import Expr, Index, data_index, greatest, has_data, index, least
from tilewright.ir.operators import OPERATORS, library_name

_NAMES = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod", "&": "bitand", "|": "bitor", "^": "bitxor"}
_SHIFTS = {"<<": "lshift", ">>": "rshift"}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_FUNCTIONS = {
    library_name(name): name
    for name, operator in OPERATORS.items()
    if operator.kinds == "f" and not operator.predicate and name not in ("div", "maximum", "minimum", "sigmoid")
} | {"pow": "pow", "fabs": "abs"}


@dataclass(frozen=True)
class CValue:
    """Holds an expression with its C type. An integer may be kept as an index, and a truth value as a condition."""

    expr: Expr
    dtype: DType

    @property
    def index(self) -> Index | None:
        """Returns the value as an index of loop variables and sizes, or None if it is not one."""
        return self.expr if isinstance(self.expr, Index) and not has_data(self.expr) else None

    @property
    def exact(self) -> Expr:
        """Returns the expression in its C type."""
        return cast_to(self.dtype, self.expr)

    @property
    def truth(self) -> Expr:
        """Returns the condition that the value is not zero."""
        if self.index is not None:
            return negation(equal(self.index, 0))
        return self.expr if self.expr.dtype == BOOL else Op("ne", (self.expr, const(0, self.expr.dtype)))

    @property
    def position(self) -> Index:
        """Returns the value as a subscript or a bound, which may depend on data."""
        if is_float(self.dtype):
            raise Refusal("a subscript or a bound must be an integer")
        return data_index(cast_to(INT64, self.expr))


def constant(kind: str, text: str) -> CValue:
    """Parses a literal, and gives it the type that C does."""
    if kind in ("float", "double"):
        is_hexadecimal = text[:2].lower() == "0x"
        digits = text.rstrip("fF") if kind == "float" else text
        dtype = FLOAT32 if kind == "float" else FLOAT64
        return CValue(const(float.fromhex(digits) if is_hexadecimal else float(digits), dtype), dtype)
    if kind == "char" and len(character := ast.literal_eval(text.lstrip("LuU8"))) == 1 and character.isascii():
        return CValue(index(ord(character)), INT32)
    if not (parts := re.fullmatch(r"(0[xX][\da-fA-F]+|0[bB][01]+|\d+)([uUlL]*)", text)):
        raise Refusal(f"the constant {text} is not supported")
    digits = parts[1]
    suffix = parts[2].lower()
    number = int(digits, 8) if digits[0] == "0" and digits.isdecimal() else int(digits, 0)
    signs = ["u"] if "u" in suffix else ["", "u"] if digits[0] == "0" else [""]
    widths = (64,) if "l" in suffix else (32, 64)
    candidates = [DTYPES[f"{sign}int{bits}"] for bits in widths for sign in signs]
    dtype = next((dtype for dtype in candidates if number <= limits(dtype)[1]), DTYPES["uint64"])
    if number > limits(dtype)[1]:
        raise Refusal(f"the constant {text} does not fit its type")
    return CValue(index(number) if number < 1 << 31 else const(dtype.type(number), dtype), dtype)


def converted(builder: Builder, value: CValue, dtype: DType) -> CValue:
    """Converts a value to another C type."""
    if dtype == BOOL:
        return CValue(value.truth, BOOL)
    if value.index is not None and is_integer(dtype) and dtype.itemsize >= 4:
        return _as_index(builder, value.index, dtype, dtype.itemsize < value.dtype.itemsize)
    return CValue(cast_to(dtype, value.exact), dtype)


def _as_index(builder: Builder, value: Index, dtype: DType, narrows: bool = False) -> CValue:
    """Keeps a value as an index unless it may wrap around. Signed arithmetic cannot overflow in a valid program."""
    if dtype.kind != "u" and not narrows:
        return CValue(value, dtype)
    bounds = [at_least(value, limits(dtype)[0])]
    if dtype.itemsize == 4:
        bounds.append(less(value, 1 << 31))
    fits = conjunction(bounds)
    with suppress(Refusal):
        if builder.proves(fits) or builder.demand(fits, "range", "an index wraps around"):
            return CValue(value, dtype)
    return CValue(cast_to(dtype, value), dtype)


def common_type(*values: CValue) -> DType:
    """Returns the type that C's usual arithmetic conversions give some operands."""
    dtypes = [INT32 if value.dtype.itemsize < 4 else value.dtype for value in values]
    return max(dtypes, key=lambda dtype: (is_float(dtype), dtype.itemsize, dtype.kind == "u"))


def binary(builder: Builder, symbol: str, left: CValue, right: CValue) -> CValue:
    """Applies one of C's binary operators, other than `&&` and `||`."""
    dtype = common_type(left) if symbol in _SHIFTS else common_type(left, right)
    left, right = converted(builder, left, dtype), converted(builder, right, dtype)
    if left.index is not None and right.index is not None:
        if symbol in _COMPARISONS:
            return CValue(INDEX_COMPARISONS[_COMPARISONS[symbol]](left.index, right.index), INT32)
        if (result := _on_indices(builder, symbol, left.index, right.index)) is not None:
            return _as_index(builder, result, dtype)
    name = {**_NAMES, **_SHIFTS, **_COMPARISONS}[symbol]
    operands = left.exact, right.exact
    if name in ("div", "mod") and not is_float(dtype):
        return CValue(_truncating(name, *operands), dtype)
    if dtype.kind not in OPERATORS[name].kinds or name == "mod":
        raise Refusal(f"{symbol} needs integers")
    return CValue(Op(name, operands), INT32 if symbol in _COMPARISONS else dtype)


def _on_indices(builder: Builder, symbol: str, a: Index, b: Index) -> Index | None:
    match symbol:
        case "+" | "-" | "*":
            return a + b if symbol == "+" else a - b if symbol == "-" else a * b
        case "<<" | ">>" if b.constant in range(31):
            return a * (1 << b.offset) if symbol == "<<" else a // (1 << b.offset)
        case "/" | "%" if (b.constant or 0) > 0:
            if builder.proves(at_least(a, 0)):
                return a // b if symbol == "/" else a % b
            quotient = greatest(a, 0) // b - greatest(-a, 0) // b
            return quotient if symbol == "/" else a - quotient * b
        case "%" if builder.is_on_sizes(less(0, b)) and builder.proves(conjunction([at_least(a, 0), less(0, b)])):
            return a % b
    return None


def _truncating(name: str, a: Expr, b: Expr) -> Expr:
    """Builds C's `/` or `%` on integers, which rounds toward zero, from the IR's, which rounds down."""
    quotient: Expr = Op("floordiv", (a, b))
    if a.dtype.kind == "i":
        zero = const(0, a.dtype)
        rounded = conjunction([Op("lt", (quotient, zero)), Op("ne", (Op("mod", (a, b)), zero))])
        quotient = Op("add", (quotient, cast_to(a.dtype, rounded)))
    return quotient if name == "div" else Op("sub", (a, Op("mul", (quotient, b))))


def conditional(builder: Builder, condition: Expr, then: CValue, otherwise: CValue) -> CValue:
    """Applies C's `?:`. The usual expansions of macros for `min` and `max` are recognized as those."""
    dtype = common_type(then, otherwise)
    then, otherwise = converted(builder, then, dtype), converted(builder, otherwise, dtype)
    if (
        then.index is not None
        and otherwise.index is not None
        and isinstance(condition, Constraint)
        and not condition.equality
    ):
        for pick, gap in (greatest, then.index - otherwise.index), (least, otherwise.index - then.index):
            if condition.index in (gap, gap - 1):
                return CValue(pick(then.index, otherwise.index), dtype)
    if then.index is not None and otherwise.index is not None and is_affine(condition):
        return CValue(select(condition, then.index, otherwise.index), dtype)  # A cast would hide a subscript's cases.
    a, b = then.exact, otherwise.exact
    # With floats, only the strict comparisons agree with `max` and `min` on NaN and on zeros.
    orders = ("lt", "gt") if is_float(dtype) else ("lt", "gt", "le", "ge")
    if isinstance(condition, Op) and condition.name in orders and condition.operands in ((a, b), (b, a)):
        is_max = (condition.name[0] == "g") == (condition.operands == (a, b))
        return CValue(Op("max" if is_max else "min", (b, a)), dtype)
    return CValue(select(condition, a, b), dtype)


def call(builder: Builder, name: str, args: list[CValue]) -> CValue:
    """Applies a function of `math.h`, or `abs`."""
    if name.removesuffix("f") in ("__builtin_huge_val", "__builtin_in", "__builtin_inf"):
        dtype = FLOAT32 if name.endswith(("valf", "inff")) else FLOAT64
        return CValue(const(float("inf"), dtype), dtype)
    if name in ("abs", "labs", "llabs"):
        operator, dtype = "abs", INT32 if name == "abs" else INT64
    elif name in _FUNCTIONS or name.removesuffix("f") in _FUNCTIONS:
        operator, dtype = (_FUNCTIONS[name], FLOAT64) if name in _FUNCTIONS else (_FUNCTIONS[name[:-1]], FLOAT32)
    else:
        advice = f"A region can call abs, and these functions of math.h: {', '.join(sorted(_FUNCTIONS))}."
        raise Refusal(f"a call of {name.removeprefix('__builtin_')} cannot be modelled", advice)
    if len(args) != OPERATORS[operator].arity:
        raise Refusal(f"{name} takes {OPERATORS[operator].arity} arguments")
    return CValue(Op(operator, tuple(converted(builder, arg, dtype).exact for arg in args)), dtype)
