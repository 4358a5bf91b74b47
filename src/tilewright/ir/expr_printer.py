"""Prints expressions in the block dialect, with no more parentheses and casts than reading them back needs."""

import math
from collections.abc import Sequence
from dataclasses import fields
from enum import IntEnum
from typing import Any, NamedTuple, cast

import numpy as np

from tilewright.ir.dtypes import (
    BOOL,
    FLOAT64,
    TYPE_NAMES,
    is_float,
)
from tilewright.ir.expr import (
    Cast,
    Const,
    Constraint,
    Exact,
    Failure,
    Fold,
    Junction,
    Load,
    Op,
    Select,
    Within,
    const,
    constant_value,
)
from tilewright.ir.index import Atom, Compound, Expr, Index
from tilewright.ir.node import Node
from tilewright.ir.spelling import CASTS, EXCEPTIONS, FUNCTIONS, INDEX_OPERATORS, identifier, quoted
from tilewright.ir.substitute import fold

Level = IntEnum("Level", "SELECT OR AND NOT COMPARE BITOR BITXOR BITAND SHIFT SUM PRODUCT SIGN POWER ATOM")
"""Python's precedences, loosest first."""

INFIX = {
    "add": ("+", Level.SUM),
    "sub": ("-", Level.SUM),
    "mul": ("*", Level.PRODUCT),
    "div": ("/", Level.PRODUCT),
    "floordiv": ("//", Level.PRODUCT),
    "mod": ("%", Level.PRODUCT),
    "pow": ("**", Level.POWER),
    "bitand": ("&", Level.BITAND),
    "bitor": ("|", Level.BITOR),
    "bitxor": ("^", Level.BITXOR),
    "lshift": ("<<", Level.SHIFT),
    "rshift": (">>", Level.SHIFT),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_PREFIX = {"neg": ("-", Level.SIGN), "invert": ("~", Level.SIGN), "not": ("not ", Level.NOT)}


class _Phrase(NamedTuple):
    """The text of an expression, with the precedence of its outermost operator."""

    text: str
    level: int = Level.ATOM

    def at(self, level: int) -> str:
        """Returns the text for a place where an expression of this precedence is expected."""
        return self.text if self.level >= level else f"({self.text})"


def expr_text(expr: Expr) -> str:
    """Prints an expression on its own. A constant shows its type unless Python's literal has that type already."""
    return (_phrase(expr) if isinstance(expr, Index) or expr.dtype == FLOAT64 else _typed(expr)).text


def value_text(expr: Expr) -> str:
    """Prints an expression whose type the reader knows, so that a constant is a bare literal."""
    return _phrase(expr).text


def index_text(value: Index) -> str:
    """Prints an index where only an index can stand, so that a lone run-time value needs no `tw.index`."""
    match value:
        case Index([(Compound("data", (inner,)), 1)], 0):
            return _phrase(inner).text
    return _index(value).text


def failure_text(failure: Failure) -> str:
    """Prints the exception of a failure."""
    return f"{EXCEPTIONS.get(failure.kind, failure.kind)}({quoted(failure.message)})"


def tuple_text(items: Sequence[str]) -> str:
    """Prints a Python tuple of some texts."""
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def python_text(value: object) -> str:
    """Prints the value of a fixed parameter, or a default."""
    match value:
        case np.generic() if value.dtype.name in TYPE_NAMES:
            return f"{CASTS[value.dtype.name]}({value_text(const(value, value.dtype))})"
        case np.complexfloating():
            return f"np.{value.dtype}({python_text(complex(value))})"
        case complex():
            return f"complex({python_text(value.real)}, {python_text(value.imag)})"
        case type() if issubclass(value, np.complexfloating):
            return f"np.{value.__name__}"
        case np.dtype():
            return f"np.dtype({quoted(value.name)})"
        case type() if issubclass(value, np.generic) and np.dtype(value).name in TYPE_NAMES:
            return CASTS[np.dtype(value).name]
        case type():
            return value.__name__
        case str():
            return quoted(value)
        case float():
            return _literal(value).text
        case tuple():
            return tuple_text([python_text(item) for item in value])
    return repr(value)


def _phrase(expr: Expr) -> _Phrase:
    match expr:
        case Index():
            return _index(expr)
        case Const():
            return _literal(_shortest(expr))
        case Load(buffer, indices) if type(expr) is Load:
            return _Phrase(identifier(buffer.name) + (f"[{', '.join(map(index_text, indices))}]" if indices else ""))
        case Cast(dtype, value) if dtype == value.dtype:
            return _call("tw.cast", _typed(value).text, quoted(dtype.name))
        case Cast(dtype, value):
            return _call(CASTS[dtype.name], _typed(value).text)
        case Op("not", (Constraint(value, True) as inner,)) if fold(inner) == inner:
            return _constraint(value, "!=")
        case Op():
            return _operation(expr)
        case Fold(combiner, term, axes):
            name = "sum" if combiner == "add" else combiner
            return _call(name, f"{_typed(term).text} over {', '.join(map(index_text, axes))}")
        case Select(condition, then, otherwise):
            first, second = _operands(then, otherwise)
            return _Phrase(
                f"{first.at(Level.OR)} if {_phrase(condition).at(Level.OR)} else {second.text}", Level.SELECT
            )
        case Within(value, low, high, failure):
            return _call("tw.within", *(part.text for part in _operands(value, low, high)), failure_text(failure))
        case Exact(name, (left, right), failure):
            return _call("tw.exact", _infix(name, _phrase(left), _phrase(right)).text, failure_text(failure))
        case Constraint(value, equality) if fold(expr) != expr:
            return _call("tw.constraint", index_text(value), quoted("==" if equality else ">="))
        case Constraint(value, equality):
            return _constraint(value, "==" if equality else ">=")
        case Junction(word, operands):
            level = Level.AND if word == "and" else Level.OR
            return _Phrase(f" {word} ".join(_phrase(operand).at(level + 1) for operand in operands), level)
    return _Phrase(node_text(expr))


def node_text(node: Node) -> str:
    """Prints a node that only lowering makes, as its class and fields. The dialect cannot read that back."""
    texts = []
    for field in fields(cast(Any, node)):
        value = getattr(node, field.name)
        if field.name not in ("origin", "body") and value not in (None, field.default):
            texts.append(f"{field.name}={_field_text(value)}")
    return f"{type(node).__name__}({', '.join(texts)})"


def _field_text(value: object) -> str:
    if isinstance(value, tuple):
        return tuple_text([_field_text(item) for item in value])
    return expr_text(value) if isinstance(value, Expr) else str(getattr(value, "name", value))


def _call(function: str, *arguments: str) -> _Phrase:
    return _Phrase(f"{function}({', '.join(arguments)})")


def _shortest(constant: Const) -> float:
    """Finds the number with the fewest digits that rounds to a constant in its type."""
    if not is_float(constant.dtype) or constant.dtype == FLOAT64 or not math.isfinite(constant.value):
        return constant.value
    candidates = (float(f"{constant.value:.{digits}g}") for digits in range(1, 18))
    return next((number for number in candidates if const(number, constant.dtype) == constant), constant.value)


def _literal(number: float) -> _Phrase:
    text = repr(number).replace("inf", "np.inf").replace("nan", "np.nan")
    if math.isnan(number) and math.copysign(1, number) < 0:
        text = "-np.nan"
    return _Phrase(text, Level.SIGN if text.startswith("-") else Level.ATOM)


def _typed(expr: Expr) -> _Phrase:
    if constant_value(expr) is None or expr.dtype == BOOL:
        return _phrase(expr)
    return _call(CASTS[expr.dtype.name], _phrase(expr).text)


def _operands(*operands: Expr) -> list[_Phrase]:
    """Prints values of one type. Literals take it from the others, if there are any."""
    anchored = any(constant_value(operand) is None for operand in operands)
    return [_phrase(operand) if anchored else _typed(operand) for operand in operands]


def _operation(op: Op) -> _Phrase:
    operands = _operands(*op.operands)
    if op.name not in INDEX_OPERATORS or not all(isinstance(operand, Index) for operand in op.operands):
        if op.name in INFIX or op.name in _COMPARISONS:
            return _infix(op.name, *operands)
        if op.name in _PREFIX:
            symbol, level = _PREFIX[op.name]
            return _Phrase(symbol + operands[0].at(level), level)
        if op.name in ("min", "max", "abs"):
            return _call(op.name, *(operand.text for operand in operands))
    return _call(FUNCTIONS[op.name], *(operand.text for operand in operands))


def _infix(name: str, left: _Phrase, right: _Phrase) -> _Phrase:
    if name in _COMPARISONS:
        return _Phrase(f"{left.at(Level.BITOR)} {_COMPARISONS[name]} {right.at(Level.BITOR)}", Level.COMPARE)
    symbol, level = INFIX[name]
    if name == "pow":
        return _Phrase(f"{left.at(Level.ATOM)} ** {right.at(Level.SIGN)}", level)
    return _Phrase(f"{left.at(level)} {symbol} {right.at(level + 1)}", level)


def _constraint(value: Index, relation: str) -> _Phrase:
    """Prints `value <relation> 0`, rearranged so that no term is negative."""
    plus = Index(tuple(term for term in value.terms if term[1] > 0), 0)
    minus = plus + value.offset - value
    if relation != ">=" or not minus.terms:
        left = plus
        right = minus - value.offset
    elif value.offset < 0 or not plus.terms:
        left = minus
        relation = "<"
        right = plus + value.offset + 1
    else:
        left = minus
        relation = "<="
        right = plus + value.offset
    return _Phrase(f"{_index(left).text} {relation} {_index(right).text}", Level.COMPARE)


def _index(value: Index) -> _Phrase:
    """Prints an index, with positive terms first and large strides before small ones."""
    terms = sorted(value.terms, key=lambda term: (term[1] < 0, -abs(term[1])))
    offset = value.offset
    if not terms or (terms[0][1] < 0 < offset):
        total = _literal(offset)
        offset = 0
    else:
        total = _term(*terms.pop(0))
    for atom, factor in terms:
        total = _infix("add" if factor > 0 else "sub", total, _term(atom, abs(factor)))
    return _infix("add" if offset > 0 else "sub", total, _literal(abs(offset))) if offset else total


def _term(atom: Atom, factor: int) -> _Phrase:
    product = isinstance(atom, Compound) and atom.form == "*"
    parts = [_index(part) for part in atom.indices] if product and isinstance(atom, Compound) else [_atom(atom)]
    if factor == -1:
        parts[0] = _Phrase(f"-{parts[0].at(Level.SIGN)}", Level.SIGN)
    elif factor != 1:
        parts.insert(0, _literal(factor))
    return parts[0] if len(parts) == 1 else _Phrase(" * ".join(part.at(Level.SIGN) for part in parts), Level.PRODUCT)


def _atom(atom: Atom) -> _Phrase:
    if isinstance(atom, str):
        return _Phrase(identifier(atom))
    if atom.form == "data":
        return _call("tw.index", _phrase(atom.operands[0]).text)
    if atom.form in ("//", "%"):
        return _infix("floordiv" if atom.form == "//" else "mod", *map(_index, atom.indices))
    return _call(atom.form, *(_index(operand).text for operand in atom.indices))
