"""Spells the rounding of floats to 8-bit integers with instructions that saturate, several registers at a time.

Written out, `uint8(min(fmax(rint(x) + zero, 0), 255))` takes eight instructions for a register. This takes three.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.c.instructions import Instructions
from tilewright.ir.dtypes import DTYPES, FLOAT32, INT32, DType, is_integer, limits
from tilewright.ir.expr import Cast, Op, const, constant_value
from tilewright.ir.index import Expr
from tilewright.lower.vectorize.nodes import Broadcast, broadcast, shape_of

_INT16 = DTYPES["int16"]


@dataclass(frozen=True)
class Saturation:
    """Stands for `rint(value) + zero` as an 8-bit integer from `low` to `high`. NaN becomes `low`."""

    dtype: DType
    value: Expr
    zero: int
    low: int
    high: int

    def clamped(self, instructions: Instructions, is_packed: bool) -> Expr:
        """Returns the floats to convert. If x86 packs them, it makes NaN and all that is too small the least number."""
        shape = shape_of(self.value)
        assert shape
        low, high = (broadcast(const(limit - self.zero, FLOAT32), shape) for limit in (self.low, self.high))
        is_implied = is_packed and instructions.is_x86(FLOAT32) and self.low == limits(self.dtype)[0]
        return Op("min", (self.value if is_implied else Op("max", (low, self.value)), high))

    def as_words(self, instructions: Instructions, register: str) -> str:
        """Converts a clamped register to int32, for a reader that would only widen the bytes again."""
        words = instructions.type(INT32)
        body = f"{words} w0;\n  {_rounding(instructions, 0)}\n  return w0;"
        return (
            f"({instructions.function('rounded', FLOAT32, f'{words} (V x0)', lambda: body)}({register}) + {self.zero})"
        )

    def packed(self, instructions: Instructions, registers: Sequence[str]) -> str:
        """Converts one, two or four clamped registers into one vector of bytes."""
        count = len(registers)
        result = Instructions(instructions.prelude, count * instructions.lanes).type(self.dtype)
        words = instructions.type(INT32)

        def body() -> str:
            steps = _x86_steps if instructions.is_x86(FLOAT32) else _arm_steps
            lines = [f"{words} {', '.join(f'w{n}' for n in range(count))};"]
            lines += [*(_rounding(instructions, n) for n in range(count)), *steps(instructions, self, count)]
            lines.append(f"return (union {{ {words} whole; {result} first; }}){{w0}}.first;")
            return "\n  ".join(lines)

        signature = f"{result} ({''.join(f'V x{n}, ' for n in range(count))}int16_t zero)"
        stem = f"{self.dtype.name}_{'shifted' if self.zero else 'from'}_{count}"
        return f"{instructions.function(stem, FLOAT32, signature, body)}({', '.join(registers)}, {self.zero})"


def saturation_of(vector: Expr, instructions: Instructions) -> Saturation | None:
    """Returns what a vector computes, if it rounds floats and clamps them to 8 bits, and the target can do that."""
    match vector:
        case Cast(dtype, Op("min", (Op("fmax", (whole, Broadcast() as bottom)), Broadcast() as top))):
            low, high = _small_integer(bottom), _small_integer(top)
        case _:
            return None
    zero: int | None = 0
    if isinstance(whole, Op) and whole.name == "add":
        zero = _small_integer(whole.operands[1])
        whole = whole.operands[0]
    if zero is None or low is None or high is None or not isinstance(whole, Op) or whole.name != "rint":
        return None
    if whole.dtype != FLOAT32 or not (instructions.is_x86(FLOAT32) or instructions.is_neon(FLOAT32)):
        return None
    if not is_integer(dtype) or dtype.itemsize > 1 or not limits(dtype)[0] <= low <= high <= limits(dtype)[1]:
        return None
    return Saturation(dtype, whole.operands[0], zero, low, high)


def _small_integer(vector: Expr) -> int | None:
    number = constant_value(vector.value) if isinstance(vector, Broadcast) else None
    return int(number) if number is not None and abs(number) < 1 << 10 and number == int(number) else None


def _rounding(instructions: Instructions, number: int) -> str:
    if instructions.is_x86(FLOAT32):
        return f'__asm__("vcvtps2dq %1, %0" : "=v"(w{number}) : "v"(x{number}));'
    return f'__asm__("fcvtns %0.4s, %1.4s" : "=w"(w{number}) : "w"(x{number}));'


def _x86_steps(instructions: Instructions, saturation: Saturation, count: int) -> list[str]:
    """Leaves the bytes in `w0`. A pack works on each 16 bytes by themselves, so the words are sorted at the end."""
    lanes = instructions.lanes

    def step(code: str, target: int, first: str, second: str) -> str:
        return f'__asm__("{code} %2, %1, %0" : "=v"(w{target}) : "v"({first}), "v"({second}));'

    halves = range(0, count, 2)
    lines = [step("vpackssdw", n, f"w{n}", f"w{min(n + 1, count - 1)}") for n in halves]
    if saturation.zero:
        zeros = Instructions(instructions.prelude, 2 * lanes).splat(_INT16, "zero")
        lines += [step("vpaddsw", n, f"w{n}", zeros) for n in halves]
    lines.append(step("vpackuswb" if saturation.dtype.kind == "u" else "vpacksswb", 0, "w0", f"w{halves[-1]}"))
    if lanes > 4:
        order = instructions.of(INT32, lambda lane: str(4 * lane % lanes + 4 * lane // lanes))
        lines.append(step("vpermd", 0, f"({order})", "w0"))
    return lines


def _arm_steps(instructions: Instructions, saturation: Saturation, count: int) -> list[str]:
    """Leaves the bytes in `w0`."""

    def narrowed(code: str, shapes: Sequence[str], sources: Sequence[int]) -> list[str]:
        half, whole, wide = shapes
        first, *others = sources
        return [
            f'__asm__("{code} %0.{half}, %0.{wide}" : "+w"(w{first}));',
            *(f'__asm__("{code}2 %0.{whole}, %1.{wide}" : "+w"(w{first}) : "w"(w{n}));' for n in others),
        ]

    halves = range(0, count, 2)
    lines = []
    for n in halves:
        lines += narrowed("sqxtn", ("4h", "8h", "4s"), range(n, count)[:2])
        if saturation.zero:
            zeros = Instructions(instructions.prelude, 8).splat(_INT16, "zero")
            lines.append(f'__asm__("add %0.8h, %0.8h, %1.8h" : "+w"(w{n}) : "w"({zeros}));')
    return lines + narrowed("sqxtun" if saturation.dtype.kind == "u" else "sqxtn", ("8b", "16b", "8h"), halves)
