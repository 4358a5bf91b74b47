"""Defines intrinsics, which describe a hardware instruction by what it computes."""

import re
from collections.abc import Mapping
from typing import Literal

from tilewright.ir.buffer import GLOBAL, Layout
from tilewright.ir.index import Index
from tilewright.ir.interning import Immutable, immutable
from tilewright.ir.memoization import lazy_property
from tilewright.ir.program import Program, ScalarParameter

PLACEHOLDER = re.compile(r"\$(?:(?P<pointer>[^\W\d]\w*)|\{(?P<name>\w+)\[(?P<coordinates>[\d, ]*)\]\})")
DISTANCE = re.compile(r"\(&\$\{[^}]*\} - &\$\{[^}]*\}\)")
"""Stands for the elements from one place to another, which is how the code holds a stride."""
VALUE = re.compile(r"\$\{(?P<value>(?P<name>\w+)(?:\.stride\[(?P<axis>\d+)\])?)\}")
"""Stands for an extent or a scalar, or in a setup also for a stride."""

MULTIPLY_ADD = {"add": "tw_multiply_add", "sub": "tw_multiply_sub"}
"""In an intrinsic's code: functions of `(a, b, c)` for `c + a * b` and `c - a * b`, on vectors of its last operand.
They round once where the processor and the program allow it."""

LANE = "lane'"
"""The variable for a thread's number in its warp."""

STEP = "step'"
"""The variable for an element's number in an operand's run."""


@immutable
class Operand(Immutable):
    """The requirements that an instruction places on one of the arrays of its meaning."""

    name: str
    contiguous: int
    """How many trailing axes must be dense and row-major. Along the others, elements may lie anywhere."""
    memory: str = GLOBAL
    """`global` takes any addressable memory."""
    lanes: int = 1
    """How many elements the code takes at a time, as one vector."""
    strided: bool = False
    """Whether the elements must be evenly spaced along the axes that are not contiguous."""
    layout: Layout | None = None
    """The order in which all its elements are stored, if that is not row-major."""
    start: tuple[Index, ...] | None = None
    """If its pointer is to an aligned run of `lanes` elements: the coordinates of that, in terms of `LANE`."""
    swizzle: int = 0
    """As for a buffer."""


@immutable
class Extent(Immutable):
    """An extent that each call gives, from 1 to `most`."""

    name: str
    loops: tuple[str, ...]
    """The loops of the meaning that stop there. In the meaning itself, they run to `most`."""
    most: int
    places: tuple[tuple[str, int], ...]
    """The arrays that have it, each with the axis."""


@immutable
class Intrinsic(Immutable):
    """An instruction, as a program that gives its meaning and the code that runs it.

    In `code`, `$A` points to the first element of operand A, and `${A[1, 16]}` is the element at those coordinates. For
    an operand with lanes, it is the vector that starts there. `${m}` is the value of an extent or of a scalar.
    """

    name: str
    meaning: Program
    operands: tuple[Operand, ...]
    code: str
    cycles: float = 1.0
    """The estimated time of one call in a steady stream of them."""
    scope: Literal["thread", "warp", "warpgroup", "unit"] = "thread"
    features: tuple[str, ...] = ()
    """What the processor must have, in the words of Linux's /proc/cpuinfo."""
    headers: tuple[str, ...] = ()
    """The headers that the code needs, spelled as after `#include`."""
    definitions: str = ""
    """C that the code needs outside any function."""
    flags: tuple[str, ...] = ()
    link: tuple[str, ...] = ()
    flushes: bool = False
    """Whether it takes subnormal numbers for zero."""
    asynchronous: bool = False
    """Whether it only starts its work, which has to be waited for."""
    is_cuda: bool = False
    """Whether a user has written its code for a GPU. There, an operand's `lanes` are also its alignment."""
    extents: tuple[Extent, ...] = ()
    setup: str = ""
    """Code that has to run on a thread before calls, and again when the values in it change."""
    release: str = ""
    """Code that undoes the setup."""

    def __str__(self) -> str:
        return f"<intrinsic {self.name}>"

    @property
    def lanes(self) -> int:
        """How many threads of a GPU run it together."""
        return {"warp": 32, "warpgroup": 128}.get(self.scope, 1)

    @property
    def uses_files(self) -> bool:
        """Whether what it does can change without a change in its declaration or in the compiler."""
        return bool(self.link) or any(not header.startswith("<") for header in self.headers)

    def operand(self, name: str) -> Operand:
        """Returns the operand of this name."""
        return next(operand for operand in self.operands if operand.name == name)

    def extent_of(self, loop: str) -> Extent | None:
        """Returns the extent at which one of the meaning's loops stops, if calls give it."""
        return next((extent for extent in self.extents if loop in extent.loops), None)

    def extent_along(self, name: str, axis: int) -> Extent | None:
        """Returns the extent of an operand's axis, if calls give it."""
        return next((extent for extent in self.extents if (name, axis) in extent.places), None)

    @lazy_property
    def scalars(self) -> tuple[str, ...]:
        """The names of the meaning's numbers, which are not among `operands`."""
        return tuple(each.name for each in self.meaning.parameters if isinstance(each, ScalarParameter))

    @lazy_property
    def values(self) -> tuple[str, ...]:
        """The names of all that a call passes by value."""
        return (*(extent.name for extent in self.extents), *self.scalars)

    @lazy_property
    def setup_values(self) -> list[str]:
        """What each `${...}` in the setup holds, in order."""
        return [found["value"] for found in VALUE.finditer(self.setup)]

    @lazy_property
    def setup_strides(self) -> dict[str, tuple[str, int]]:
        """The operand and the axis of those that are strides."""
        return {each["value"]: (each["name"], int(each["axis"])) for each in VALUE.finditer(self.setup) if each["axis"]}

    def stride_ends(self, name: str, axis: int) -> list[tuple[int, ...]]:
        """Returns the coordinates of two elements of an operand whose distance is a stride."""
        shape = self.meaning.buffers[name].shape
        return [tuple(step * (n == axis) for n in range(len(shape))) for step in (0, int(shape[axis].offset > 1))]

    @lazy_property
    def placeholders(self) -> list[tuple[str, tuple[int, ...] | None]]:
        """The operand and the coordinates of each array's `$` in the code, in order. A pointer has no coordinates.

        The ends of the setup's strides come last.
        """
        in_code: list[tuple[str, tuple[int, ...] | None]] = [
            (found["pointer"], None)
            if found["pointer"]
            else (found["name"], tuple(map(int, found["coordinates"].replace(",", " ").split())))
            for found in PLACEHOLDER.finditer(self.code)
        ]
        return in_code + [(n, end) for n, axis in self.setup_strides.values() for end in self.stride_ends(n, axis)]


def with_values(code: str, texts: Mapping[str, str]) -> str:
    """Fills in the extents and the scalars of some code."""
    return VALUE.sub(lambda found: f"({texts[found['value']]})", code)
