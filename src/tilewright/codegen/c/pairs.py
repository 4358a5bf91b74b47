"""Spells the moves between two vectors and the pairs that interleave them in memory, such as complex numbers.

Each is two whole loads or stores, and permutes. The C compiler shares the loads between the two parts.
"""

from tilewright.codegen.c.instructions import Instructions, mask_type
from tilewright.ir.arguments import argument_strides
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, index

_IN_REGISTERS = '__asm__("" : "+v"(low));\n  __asm__("" : "+v"(high));\n  '
"""Keeps gcc from loading a vector again for each permute, which is slow where it crosses a cache line."""


def part_of_pair(element: Load) -> int | None:
    """Returns 0 or 1 if that is an element's last index, in an array whose rows are adjacent pairs."""
    is_pair = element.buffer.shape[-1:] == (index(2),) and argument_strides(element.buffer)[-1] == ONE
    return element.indices[-1].constant if is_pair else None


def load_part(instructions: Instructions, dtype: DType, pointer: str, part: int, mask: str | None) -> str:
    """Loads the first (0) or the second (1) element of each of the pairs from a pointer on."""
    lanes = instructions.lanes

    def half(number: int) -> str:
        place = f"(p + {number * lanes})"
        if mask:
            return instructions.masked_load(dtype, place, _doubled(instructions, dtype, number))
        return instructions.at(dtype, place)

    def body() -> str:
        picked = instructions.of(dtype, lambda lane: "{}[{}]".format(*_position(2 * lane + part, lanes)))
        pinned = _IN_REGISTERS if instructions.is_x86(dtype) else ""
        return f"{instructions.type(dtype)} low = {half(0)}, high = {half(1)};\n  {pinned}return {picked};"

    stem = f"load_{('first', 'second')[part]}"
    if mask:
        return f"{instructions.function(f'{stem}_masked', dtype, 'V (const T *p, M mask)', body)}({pointer}, {mask})"
    return f"{instructions.function(stem, dtype, 'V (const T *p)', body)}({pointer})"


def store_pairs(instructions: Instructions, dtype: DType, pointer: str, mask: str | None, vectors: str) -> str:
    """Stores the lanes of two vectors, which are given as arguments of a call, in turns."""
    lanes = instructions.lanes

    def half(number: int) -> str:
        place = f"(p + {number * lanes})"
        elements = range(number * lanes, (number + 1) * lanes)
        value = instructions.of(dtype, lambda lane: f"{'ab'[elements[lane] % 2]}[{elements[lane] // 2}]")
        if mask:
            return f"{instructions.masked_store(dtype, place, _doubled(instructions, dtype, number), value)};"
        return f"{instructions.at(dtype, place)} = {value};"

    def body() -> str:
        return f"{half(0)}\n  {half(1)}"

    if mask:
        helper = instructions.function("store_pairs_masked", dtype, "void (T *p, M mask, V a, V b)", body)
        return f"{helper}({pointer}, {mask}, {vectors})"
    return f"{instructions.function('store_pairs', dtype, 'void (T *p, V a, V b)', body)}({pointer}, {vectors})"


def _position(element: int, lanes: int) -> tuple[str, int]:
    return ("low", "high")[element // lanes], element % lanes


def _doubled(instructions: Instructions, dtype: DType, half: int) -> str:
    """Returns the mask for the elements of the lower (0) or the upper (1) half of the pairs."""
    return instructions.of(mask_type(dtype.itemsize), lambda lane: f"mask[{(half * instructions.lanes + lane) // 2}]")
