"""Defines a chain: the small program that gives a model's kernels their sizes and their memory, and calls them.

Its variables hold int64 numbers, which are sizes and addresses. Each operand is an index over them. A chain refers to
no graph and no kernel, so it can be pickled, and each kind of target translates it in its own way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Failure
from tilewright.ir.index import Index, product


@dataclass(frozen=True)
class Assign:
    """Sets a variable."""

    name: str
    value: Index


@dataclass(frozen=True)
class Read:
    """Sets a variable to the bool or the int64 at an address."""

    name: str
    address: Index
    dtype: DType


@dataclass(frozen=True)
class Reserve:
    """Makes a variable the address of some memory, which lasts until the run ends or it is reserved again."""

    name: str
    bytes: Index
    alternates: bool = False
    """Whether two blocks take turns, so that each lasts until the time after the next."""


@dataclass(frozen=True)
class Allocate:
    """Makes a variable the address of a new array, which the run returns."""

    name: str
    shape: tuple[Index, ...]
    dtype: DType

    @property
    def bytes(self) -> Index:
        """Returns the array's size."""
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Copy:
    """Copies some bytes from one address to another."""

    target: Index
    source: Index
    bytes: Index


@dataclass(frozen=True)
class Require:
    """Stops the run if a number is negative. Without a failure, it raises `SizesRefused` for some sizes."""

    slack: Index
    failure: Failure | None = None
    sizes: tuple[str, ...] = ()

    def exception(self, value_of: Callable[[str], int]) -> Error:
        """Returns what a run raises, given a function that reads its variables."""
        return self.failure.exception() if self.failure else SizesRefused({n: value_of(n) for n in self.sizes})


@dataclass(frozen=True)
class Invoke:
    """Calls the kernel with some number. A constant argument has no address, since the kernel is loaded with it."""

    kernel: int
    sizes: tuple[Index, ...]
    addresses: tuple[Index | None, ...]


@dataclass(frozen=True)
class When:
    """Runs its body unless a number is negative."""

    slack: Index
    body: "Instructions"
    repeats: bool = False
    """Whether it does so again and again, until the number is negative."""


Instruction = Assign | Read | Reserve | Allocate | Copy | Require | Invoke | When
Instructions = Sequence[Instruction]


@dataclass(frozen=True)
class ChainInput:
    """Describes an array that a run is given. Its variable holds the address."""

    name: str
    bytes: Index
    is_written: bool


@dataclass(frozen=True)
class ChainProgram:
    """Holds a chain's instructions, and names the variables that a run is given and those that it returns."""

    name: str
    inputs: Sequence[ChainInput]
    sizes: Sequence[str]
    """The sizes that a run is given."""
    body: Instructions
    head_length: int
    """How many of its first instructions only check the given sizes, compute offsets from them, and allocate."""
    results: Sequence[str]
    arena_bytes: int
    """The memory that it reserves at typical sizes."""


class SizesRefused(Error):
    """Stops a run whose sizes break a requirement of the graph. Another graph may take them."""

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__(sizes)
        self.sizes = sizes
        """The sizes that the run was given, and those that it had read by then."""

    def __str__(self) -> str:
        return f"the model is compiled for other sizes than these inputs lead to, which are {self.sizes}"


def walk(body: Instructions) -> Iterator[Instruction]:
    """Yields some instructions, and all that are nested in them."""
    for instruction in body:
        yield instruction
        if isinstance(instruction, When):
            yield from walk(instruction.body)
