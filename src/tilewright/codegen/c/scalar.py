"""Prints scalar expressions as C."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tilewright.codegen.c.names import Identifiers, c_type
from tilewright.codegen.c.prelude import Prelude
from tilewright.ir.bounds import Ranges, interval, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    DType,
    is_bfloat16,
    is_float,
    is_integer,
    is_storage_only,
    reinterpreted,
)
from tilewright.ir.expr import Cast, Const, Constraint, Exact, Failure, Junction, Load, Op, Select, Within
from tilewright.ir.index import Atom, Expr, Index, greatest
from tilewright.ir.operators import library_name
from tilewright.lower.multiply_add import FusedProduct
from tilewright.lower.storage import offset_of

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bitand": "&", "bitor": "|", "bitxor": "^"}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
WRAPPING = {"add": "+", "sub": "-", "mul": "*", "neg": "-"}
"""On integers these are done without a sign, which C lets wrap."""
_PREFIX = {"neg": "-", "invert": "~", "not": "!"}
_REINTERPRETING = {"float32": "tw_bits", "int32": "tw_float", "float64": "tw_double_bits", "int64": "tw_double"}
_CLASSIFIERS = ("isnan", "isinf", "isfinite", "signbit")


def bare(text: str) -> str:
    """Strips the parentheses around the whole of an expression."""
    if not text.startswith("(") or text.startswith("({"):
        return text
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if not depth:
            return text[1:-1] if position == len(text) - 1 else text
    return text


class ScalarPrinter:
    """Prints scalar expressions. Each result can be the operand of any operator."""

    def __init__(self, prelude: Prelude, names: Identifiers, variables: Mapping[str, int] | None = None) -> None:
        self.prelude = prelude
        self.names = names
        self.variables = dict(variables or {})
        """The buffers that are held in C variables and have no address, each with the lanes of one variable."""
        self.ranges: Ranges = {}
        self.failures: dict[Failure, int] = {}
        self.own_functions: Mapping[tuple[str, DType], Callable[[], str]] = {}
        """Math functions that are not taken from the C library. Each entry defines one, and gives its name."""

    def offset(self, element: Load) -> Index:
        """Returns the position of an element in its buffer."""
        return simplify(offset_of(element), self.ranges)

    def variable(self, buffer: Buffer, number: int) -> str:
        """Returns the name of one of the variables that hold a buffer."""
        return self.names[f"{buffer.name}'{number}" if buffer.shape else buffer.name]

    def element(self, element: Load) -> str:
        """Spells an element so that it can be read or assigned."""
        offset = self.offset(element)
        if (lanes := self.variables.get(element.buffer.name)) is None:
            return f"{self.names[element.buffer.name]}[{bare(self.index(offset))}]"
        number, lane = divmod(offset.offset, lanes)
        return self.variable(element.buffer, number) + (f"[{lane}]" if lanes > 1 else "")

    def pointer(self, element: Load) -> str:
        """Spells the address of an element."""
        return f"&{self.element(element)}"

    def stop(self, failure: Failure) -> str:
        """Returns the statement that ends the kernel with a failure."""
        return f"return {self.status(failure)};"

    def status(self, failure: Failure) -> int:
        """Returns the number by which the kernel reports a failure."""
        return self.failures.setdefault(failure, len(self.failures) + 1)

    def value(self, expr: Expr) -> str:
        """Spells any scalar expression."""
        match expr:
            case Index():
                return self.index(expr)
            case Const(number, dtype):
                return constant(number, dtype)
            case Load():
                # A true element of an array may be any byte but zero.
                return f"({self.element(expr)} != 0)" if expr.dtype == BOOL else self.element(expr)
            case Op("add" | "sub" as name, (total, FusedProduct(_, (first, second)))) if self.prelude.target.has_fma:
                factor = self.operation("neg", expr.dtype, self.value(first)) if name == "sub" else self.value(first)
                return self.operation("fma", expr.dtype, factor, self.value(second), self.value(total))
            case Cast(dtype, inner):
                return self.cast(self.value(inner), inner.dtype, dtype)
            case Op(name, operands):
                return self.operation(name, operands[0].dtype, *map(self.operand, operands))
            case Select(condition, then, otherwise):
                return f"({self.value(condition)} ? {self.operand(then)} : {self.operand(otherwise)})"
            case Constraint(value, equality):
                plus = Index(tuple(term for term in value.terms if term[1] > 0), max(value.offset, 0))
                return f"({bare(self.index(plus))} {'==' if equality else '>='} {bare(self.index(plus - value))})"
            case Junction(word, operands):
                return f"({(' && ' if word == 'and' else ' || ').join(map(self.value, operands))})"
            case Within(inner, low, high, failure):
                test = f"if (!({self.value(low)} <= tw_x && tw_x <= {self.value(high)})) {self.stop(failure)}"
                return f"({{ {c_type(inner.dtype)} tw_x = {bare(self.value(inner))}; {test} tw_x; }})"
            case Exact(name, operands, failure):
                function = (
                    f"__builtin_{name}_overflow" if name in INFIX else self.prelude.helper(f"tw_overflows_{name}")
                )
                test = f"if ({function}({', '.join(map(self.operand, operands))}, &tw_x)) {self.stop(failure)}"
                return f"({{ int64_t tw_x; {test} tw_x; }})"
        raise TypeError(f"cannot print {expr!r}")

    def operand(self, expr: Expr) -> str:
        """Spells an expression so that it has exactly its own type in C."""
        text = self.value(expr)
        return f"(int64_t){text}" if isinstance(expr, Index) and not expr.terms else text

    def index(self, value: Index) -> str:
        """Spells an index as it is, without simplifying it."""
        terms = sorted(value.terms, key=lambda term: (term[1] < 0, -abs(term[1])))
        parts = [(f < 0, self._atom(atom) if abs(f) == 1 else f"{abs(f)} * {self._atom(atom)}") for atom, f in terms]
        if value.offset == -(1 << 63):
            parts.append((False, "INT64_MIN"))
        elif value.offset or not parts:
            parts.append((value.offset < 0, str(abs(value.offset))))
        (is_negative, first), *others = parts
        text = f"-{first}" if is_negative else first
        text += "".join(f" {'-' if minus else '+'} {part}" for minus, part in others)
        return text if not others and not is_negative and (not terms or terms[0][1] == 1) else f"({text})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self.names[atom]
        if atom.form == "data":
            return self.value(atom.operands[0])
        if atom.form == "*":
            return f"({' * '.join(map(self.index, atom.indices))})"
        if atom.form in ("min", "max"):
            *others, text = (bare(self.index(operand)) for operand in atom.indices)
            for other in reversed(others):
                text = f"{self.prelude.helper(f'tw_{atom.form}')}({other}, {text})"
            return text
        dividend, divisor = atom.indices
        if interval(divisor, self.ranges)[0] < 1:
            divisor = greatest(divisor, 1)
        if interval(dividend, self.ranges)[0] >= 0:
            return f"(int64_t)((uint64_t){self.index(dividend)} {atom.form[0]} {self.index(divisor)})"
        function = self.prelude.helper("tw_floor_div" if atom.form == "//" else "tw_floor_mod")
        return f"{function}({bare(self.index(dividend))}, {bare(self.index(divisor))})"

    def cast(self, text: str, source: DType, target: DType) -> str:
        """Spells a conversion as NumPy's `astype` does it."""
        helper = self.prelude.helper
        if is_storage_only(source) and source != target:
            text = f"{helper('tw_from_f16' if source == FLOAT16 else 'tw_from_bf16')}({bare(text)})"
            source = FLOAT32
        if source == target:
            return text
        if is_storage_only(target):
            if source.kind in "iu" and source.itemsize == 8:
                text = f"{self.prelude.function('sticky', source)}({bare(text)})"
            is_wide = source.itemsize >= 4 and source != FLOAT32
            single = f"{helper('tw_round_to_odd')}({bare(text)})" if is_wide else text
            return f"{helper('tw_to_bf16' if is_bfloat16(target) else 'tw_to_f16')}({bare(single)})"
        if target == BOOL:
            return f"({text} != 0)"
        if is_float(source) and target.name == "uint64":
            return f"{helper('tw_to_u64')}({bare(text)})"
        if is_float(source) and not is_float(target) and target.name not in ("int32", "int64"):
            text = f"({'int64_t' if target.itemsize == 4 else 'int32_t'}){text}"
        return f"({c_type(target)}){text}"

    def operation(self, name: str, dtype: DType, *operands: str) -> str:
        """Spells an operator on operands of some type."""
        if name in WRAPPING and is_integer(dtype):
            *first, last = (f"(uint{max(dtype.itemsize * 8, 32)}_t){operand}" for operand in operands)
            return f"({c_type(dtype)})({' '.join([*first, WRAPPING[name], last])})"
        narrowing = f"({c_type(dtype)})" if dtype.itemsize < 4 and dtype != BOOL else ""
        if name in COMPARISONS:
            return f"({operands[0]} {COMPARISONS[name]} {operands[1]})"
        if name in INFIX:
            return f"{narrowing}({operands[0]} {INFIX[name]} {operands[1]})"
        if name in _PREFIX:
            return f"{narrowing}({_PREFIX[name]}{operands[0]})"
        arguments = ", ".join(map(bare, operands))
        if name == "reinterpret":
            return f"({c_type(reinterpreted(dtype))}){self.prelude.helper(_REINTERPRETING[dtype.name])}({arguments})"
        if define := self.own_functions.get((name, dtype)):
            return f"{define()}({arguments})"
        if function := self.prelude.function(name, dtype):
            return f"{function}({arguments})"
        if name in _CLASSIFIERS:
            return f"(__builtin_{name}({arguments}) != 0)"
        return f"{library_function(name, dtype)}({arguments})"


def library_function(name: str, dtype: DType) -> str:
    """Returns the C library's function for an operator on floats."""
    return f"__builtin_{library_name(name)}{'f' if dtype == FLOAT32 else ''}"


def constant(number: bool | int | float, dtype: DType) -> str:
    """Spells a number."""
    if is_storage_only(dtype):
        return f"0x{int(np.array(number, dtype).view(np.uint16)):04x}"
    suffix = "f" if dtype == FLOAT32 else ""
    if not is_float(dtype):
        if dtype.kind == "u" and dtype.itemsize >= 4:
            return f"UINT{dtype.itemsize * 8}_C({number})"
        text = "INT32_MIN" if number == -(1 << 31) else str(int(number))
    elif math.isnan(number):
        text = f'__builtin_nan{suffix}("")'
    elif math.isinf(number):
        text = f"{'-' if number < 0 else ''}__builtin_inf{suffix}()"
    else:
        text = str(dtype.type(number)) + suffix
    return f"({text})" if text.startswith("-") else text
