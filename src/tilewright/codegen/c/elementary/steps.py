"""Turns formulas on vectors, written with Python's operators, into statements of C.

The fused steps are spelled out, so a function gives the same bits wherever it is inlined.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tilewright.codegen.c.instructions import Instructions, mask_type
from tilewright.codegen.c.prelude import OUT_OF_LINE
from tilewright.codegen.c.scalar import constant, library_function
from tilewright.ir.dtypes import DTYPES, DType

_MAX_HORNER = 5
"""A series with more terms is evaluated in pairs, which shortens the chain of steps that wait for each other."""


def _infix(symbol: str, is_reflected: bool = False) -> Callable[["Vector", "Operand"], "Vector"]:
    def apply(own: "Vector", other: "Operand") -> "Vector":
        texts = [own.text, other.text if isinstance(other, Vector) else constant(other, own.dtype)]
        text = f" {symbol} ".join(texts[::-1] if is_reflected else texts)
        if symbol in ("<", ">", ">=", "=="):
            return own.steps.let(f"({own.steps.vectors.type(own.steps.mask)})({text})", own.steps.mask)
        return own.steps.let(text, own.dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Vector:
    """Names a vector of floats, of their bits, or a mask. Each operator on it adds a statement."""

    steps: "Steps"
    dtype: DType
    text: str

    __add__, __radd__ = _infix("+"), _infix("+", True)
    __sub__, __rsub__ = _infix("-"), _infix("-", True)
    __mul__, __rmul__ = _infix("*"), _infix("*", True)
    __truediv__, __rtruediv__ = _infix("/"), _infix("/", True)
    __and__, __or__, __xor__ = _infix("&"), _infix("|"), _infix("^")
    __lshift__, __rshift__ = _infix("<<"), _infix(">>")
    __lt__, __gt__, __ge__, equals = _infix("<"), _infix(">"), _infix(">="), _infix("==")

    def __neg__(self) -> "Vector":
        return Vector(self.steps, self.dtype, f"(-{self.text})")

    def __invert__(self) -> "Vector":
        return Vector(self.steps, self.dtype, f"(~{self.text})")

    def __abs__(self) -> "Vector":
        return (self.bits & self.steps.sign_bit - 1).floats

    def viewed(self, dtype: DType) -> "Vector":
        """Takes the same bits for another type."""
        return Vector(self.steps, dtype, f"(({self.steps.vectors.type(dtype)}){self.text})")

    @property
    def bits(self) -> "Vector":
        """Takes the same bits for unsigned integers."""
        return self.viewed(DTYPES[f"uint{self.steps.info.bits}"])

    @property
    def floats(self) -> "Vector":
        """Takes the same bits for floats."""
        return self.viewed(self.steps.dtype)

    @property
    def has_sign(self) -> "Vector":
        """Tests the top bit, which is also set in -0.0."""
        return self.viewed(self.steps.mask) < 0


Operand = Vector | float


class Steps:
    """Collects the statements of one function on vectors of `dtype`. An `@` in them stands for a vector's number."""

    def __init__(self, vectors: Instructions, dtype: DType) -> None:
        self.vectors = vectors
        self.dtype = dtype
        self.mask = mask_type(dtype.itemsize)
        self.info = np.finfo(dtype)
        self.bias = self.info.maxexp - 1
        """What is added to an exponent in a float's bits."""
        self.sign_bit = 1 << self.info.bits - 1
        self.lines: list[str] = []
        self._count = 0

    # Statements

    def let(self, text: str, dtype: DType | None = None) -> Vector:
        """Declares a variable."""
        self._count += 1
        variable = Vector(self, dtype or self.dtype, f"t{self._count}_@")
        self.lines.append(f"{self.vectors.type(variable.dtype)} {variable.text} = {text};")
        return variable

    def assign(self, variable: Vector, value: Vector) -> None:
        """Changes a variable, from inside a branch or a loop."""
        self.lines.append(f"{variable.text} = {value.text};")

    @contextmanager
    def _braces(self, heading: str) -> Iterator[None]:
        outer, self.lines = self.lines, []
        yield
        self.lines = [*outer, "\n    ".join([f"{heading} {{", *self.lines]) + "\n  }"]

    @contextmanager
    def rarely(self, mask: Vector) -> Iterator[None]:
        """Skips the statements inside unless the mask holds in some lane."""
        with self._braces(f"if (__builtin_expect({self.vectors.any(self.dtype, mask.text)}, 0))"):
            yield

    @contextmanager
    def while_any(self, mask: Vector) -> Iterator[None]:
        """Repeats the statements inside as long as the mask holds in some lane."""
        with self._braces(f"while ({self.vectors.any(self.dtype, mask.text)})"):
            yield

    def ask_library(self, mask: Vector, result: Vector, name: str, *operands: Vector) -> Vector:
        """Replaces some lanes of a result, which are rare, by what the C library gives."""
        names = "xy"[: len(operands)]
        function = self.vectors.prelude.function(name, self.dtype) or library_function(name, self.dtype)
        call = f"{function}({', '.join(f'{x}[n]' for x in names)})"
        body = f"for (int n = 0; n < {self.vectors.lanes}; n++)\n    if (mask[n]) result[n] = {call};\n  return result;"
        signature = f"V (M mask, V result, {', '.join(f'V {x}' for x in names)})"
        helper = self.vectors.function(f"library_{name}", self.dtype, signature, lambda: body, OUT_OF_LINE)
        result = self.let(result.text)
        with self.rarely(mask):
            self.assign(result, self.call(helper, mask, result, *operands))
        return result

    # Single instructions

    def text(self, value: Operand) -> str:
        """Spells a vector, or a number in all lanes."""
        return value.text if isinstance(value, Vector) else self.vectors.splat(self.dtype, constant(value, self.dtype))

    def call(self, helper: str, *operands: Operand) -> Vector:
        """Applies a helper that gives floats."""
        return self.let(f"{helper}({', '.join(map(self.text, operands))})")

    def fma(self, first: Operand, second: Operand, third: Operand) -> Vector:
        """Computes `first * second + third`, in one instruction if there is one."""
        return self.call(self.vectors.multiply_add("add", self.dtype), first, second, third)

    def sqrt(self, x: Vector) -> Vector:
        """Takes a square root."""
        helper = self.vectors.float_instruction("sqrt", self.dtype)
        scalar = f"{library_function('sqrt', self.dtype)}({{}})".format
        return self.call(helper or self.vectors.lane_by_lane("sqrt", self.dtype, self.dtype, 1, scalar), x)

    def where(self, mask: Vector, then: Operand, otherwise: Operand) -> Vector:
        """Blends two vectors."""
        sides = self.text(then), self.text(otherwise)
        return self.let(self.vectors.select(self.dtype, mask.viewed(self.mask).text, *sides))

    def min(self, first: Operand, second: Operand) -> Vector:
        """Computes Python's `min`, which gives the first operand if either is NaN."""
        return self.let(self.vectors.extremum("min", self.dtype, self.text(first), self.text(second)))

    def max(self, first: Operand, second: Operand) -> Vector:
        """Computes Python's `max`, likewise."""
        return self.let(self.vectors.extremum("max", self.dtype, self.text(first), self.text(second)))

    # Bits

    def pattern(self, value: float) -> int:
        """Returns the bits of a float."""
        return int(np.array(value, self.dtype).view(f"uint{self.info.bits}"))

    def flipped(self, x: Vector, sign: Vector) -> Vector:
        """Negates the lanes in which `sign` has its top bit set."""
        return (x.bits ^ (sign.bits & self.sign_bit)).floats

    def head(self, x: Vector) -> Vector:
        """Rounds to half of the digits, so that products of such numbers and of what is left over are exact."""
        unit = 1 << self.info.nmant // 2 + 1
        return ((x.bits + unit // 2) & (1 << self.info.bits) - unit).floats

    def nearest(self, x: Vector, factor: float = 1, offset: int = 0) -> tuple[Vector, Vector]:
        """Rounds a moderate `x * factor` to a whole number. Also returns bits that end in that number plus `offset`."""
        rounder = 1.5 * 2**self.info.nmant + offset
        shifted = x + rounder if factor == 1 else self.fma(x, factor, rounder)
        return shifted - rounder, shifted.bits

    def power_of_two(self, biased: Vector) -> Vector:
        """Builds a power of two from bits that end in its exponent plus the bias."""
        return (biased << self.info.nmant).floats

    # Formulas

    def pieces(self, number: Fraction, count: int = 2, spare_bits: int = 0) -> list[float]:
        """Splits a positive number into floats that add up to it. With spare bits, the first has exact multiples."""
        if count == 1:
            return [float(number)]
        unit = Fraction(2) ** (math.frexp(number)[1] - self.info.nmant - 1 + spare_bits)
        return [float(number - number % unit), *self.pieces(number % unit, count - 1)]

    def exact_fma(self, first: Vector, second: Operand, third: Vector) -> Vector:
        """Computes `first * second + third` without rounding the product, even where no instruction does."""
        if self.vectors.prelude.target.has_fma:
            return self.fma(first, second, third)
        second = self.let(self.text(second))
        product, a, b = first * second, self.head(first), self.head(second)
        error = a * b - product + a * (second - b) + (first - a) * b + (first - a) * (second - b)
        return third + product + error

    def polynomial(self, x: Vector, coefficients: Sequence[Operand]) -> Vector:
        """Evaluates a polynomial by Horner's rule."""
        total = self.let(self.text(coefficients[-1]))
        for coefficient in coefficients[-2::-1]:
            total = self.fma(total, x, coefficient)
        return total

    def series(self, x: Vector, table: Mapping[DType, Sequence[float]]) -> Vector:
        """Evaluates a polynomial whose terms fall quickly, by Estrin's scheme."""
        terms: Sequence[Operand] = table[self.dtype]
        while len(terms) > _MAX_HORNER:
            terms = [self.polynomial(x, terms[n : n + 2]) for n in range(0, len(terms), 2)]
            x = x * x
        return self.polynomial(x, terms)
