"""Turns the user's names into C identifiers, and gives C's names for types."""

import re
from functools import cache

from tilewright.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    DType,
    is_storage_only,
)
from tilewright.ir.names import Namespace

_WORDS = """
alignas alignof asm auto bool break case char const constexpr continue default do double else enum extern false float
for goto i386 if inline int linux long main nullptr register restrict return short signed sizeof static static_assert
struct switch thread_local true typedef typeof typeof_unqual union unix unsigned void volatile while NULL
"""
_RESERVED = re.compile(rf"(?:{'|'.join(_WORDS.split())}|_.*|tw_.*|.*_t|[A-Z\d_]+_(?:MAX|MIN|C|WIDTH))")


class Identifiers:
    """Gives each name of the IR an identifier of its own."""

    def __init__(self, foreign: str = "") -> None:
        """Reserves every word of the C code `foreign`."""
        self._known: dict[str, str] = {}
        self._foreign = frozenset(re.findall(r"\w+", foreign))
        self._names = Namespace(self._foreign)

    @property
    def given(self) -> list[str]:
        """Returns the identifiers that have been handed out."""
        return sorted(self._names.taken - self._foreign)

    def __getitem__(self, name: str) -> str:
        if name not in self._known:
            self._known[name] = self.new(name)
        return self._known[name]

    def numbered(self, text: str) -> str:
        """Replaces the given identifiers in some code by numbers, in the order in which they first occur."""
        numbers: dict[str, str] = {}

        def number(found: re.Match[str]) -> str:
            word = found[0]
            is_given = word in self._names.taken and word not in self._foreign
            return numbers.setdefault(word, f"@{len(numbers)}") if is_given else word

        return re.sub(r"(?<![\w.])[A-Za-z]\w*", number, text)

    def new(self, stem: str) -> str:
        """Returns an identifier that nothing else has."""
        stem = re.sub(r"[^A-Za-z0-9_]", "_", stem)
        if _RESERVED.fullmatch(stem) or not stem[:1].isalpha():
            stem = f"v{stem}_"
        return self._names.new(stem)


def c_type(dtype: DType) -> str:
    """Returns the C type of an element. Half-precision floats are held as their bits."""
    special = {FLOAT32: "float", FLOAT64: "double", BOOL: "uint8_t"}
    return "uint16_t" if is_storage_only(dtype) else special.get(dtype, f"{dtype.name}_t")


@cache
def short_name(dtype: DType) -> str:
    """Abbreviates a type for the name of a helper, as in `f32`."""
    if dtype == BOOL:
        return "bool"
    kind = "bf" if dtype.name == "bfloat16" else dtype.name[0]
    return f"{kind}{dtype.itemsize * 8}"
