"""Says how the block dialect spells names, types and operators, for both the printer and the parser."""

import keyword
import re
import unicodedata

from tilewright.ir.dtypes import TYPE_NAMES
from tilewright.ir.failures import FailureKind
from tilewright.ir.operators import OPERATORS
from tilewright.ir.stmt import LoopKind

_NUMPY_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "neg": "negative",
    "bitand": "bitwise_and",
    "bitor": "bitwise_or",
    "bitxor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "not": "logical_not",
}
_NOT_IN_NUMPY = ("max", "min", "wrap", "reinterpret", "erf", "erfc", "gamma", "lgamma", "sigmoid")

FUNCTIONS = {
    name: f"tw.{name}" if name in _NOT_IN_NUMPY else f"np.{_NUMPY_NAMES.get(name, name)}" for name in OPERATORS
}
"""Each operator as a function. A call of one is always an `Op`, even on indices."""

INDEX_OPERATORS = frozenset(
    {"add", "sub", "mul", "floordiv", "mod", "neg", "min", "max", "lt", "le", "gt", "ge", "eq", "ne"}
)
"""Operators whose Python spelling means index algebra when every operand is an index."""

CASTS = {name: "tw.bfloat16" if name == "bfloat16" else f"np.{name}" for name in TYPE_NAMES}

EXCEPTIONS: dict[FailureKind, str] = {
    "index": "IndexError",
    "range": "OverflowError",
    "division": "ZeroDivisionError",
    "memory": "MemoryError",
    "assert": "AssertionError",
}

LOOPS: dict[LoopKind, str] = {
    "serial": "range",
    "parallel": "tw.parallel",
    "vector": "tw.vectorized",
    "unrolled": "tw.unrolled",
    "thread": "tw.thread",
    "guarded": "tw.guarded",
}

_ESCAPED = "_tw_"


def identifier(name: str) -> str:
    """Returns a Python identifier for any name, which is the name itself if Python would read that back."""
    plain = name.isidentifier() and not keyword.iskeyword(name) and unicodedata.is_normalized("NFKC", name)
    if plain and not name.startswith(_ESCAPED):
        return name
    return _ESCAPED + re.sub("[^a-zA-Z0-9]", lambda found: "__" if found[0] == "_" else f"_{ord(found[0]):x}_", name)


def name_of(spelled: str) -> str:
    """Returns the name that an `identifier` stands for."""
    if not spelled.startswith(_ESCAPED):
        return spelled
    return re.sub(
        "_((?:10|[0-9a-f])?[0-9a-f]{0,4})_",
        lambda found: chr(int(found[1], 16)) if found[1] else "_",
        spelled.removeprefix(_ESCAPED),
    )


def quoted(text: str) -> str:
    """Prints a string literal, in double quotes where possible."""
    literal = repr(text)
    return literal if '"' in text or "'" in text else f'"{literal[1:-1]}"'
