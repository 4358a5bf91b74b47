"""Defines a whole program: its parameters, sizes, body and results."""

from collections.abc import Collection, Mapping
from dataclasses import field
from functools import singledispatch
from typing import Literal

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Failure
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.interning import Immutable, immutable
from tilewright.ir.memoization import lazy_property
from tilewright.ir.node import Node, find
from tilewright.ir.stmt_base import Body, Measure, Origin, temporaries_of

MAX_SIZE = 1 << 47
"""No symbolic size exceeds this, which lets sums of sizes be proven to fit 64 bits."""

REQUIRED = object()


@immutable
class Parameter(Immutable):
    """A parameter of the function that a program stands for."""

    name: str
    default: object = field(default=REQUIRED, kw_only=True, repr=False)
    """Used when a call leaves the argument out; captured arrays are trailing parameters with one."""


@immutable
class ArrayParameter(Parameter):
    """An array argument. One that repeats an earlier argument has that parameter's buffer."""

    buffer: Buffer


@immutable
class ScalarParameter(Parameter):
    """A number that may differ from call to call, read from a buffer without axes."""

    buffer: Buffer
    python: bool
    """Whether it is a Python bool, int or float rather than a NumPy scalar."""
    bounds: tuple[int, int] | None = field(default=None, kw_only=True)
    """For a Python int that the program checks against these. A call with another value needs another program."""


@immutable
class FixedParameter(Parameter):
    """An argument whose value is compiled in: a number, None, a string, a dtype or a tuple of these."""

    value: object

    def identity(self) -> tuple[object, ...]:
        return self.name, repr(self.value)


@immutable
class SizeParameter(Parameter):
    """A Python integer that gives the symbolic size of the same name."""


@immutable
class GeneratorParameter(Parameter):
    """A generator of random numbers, which calls refer to by its name."""

    kind: str
    """The name of its class."""


@immutable
class Size(Immutable):
    """A symbolic size, from 0 to `MAX_SIZE`. A call takes it from a shape, a stride or a `SizeParameter`."""

    name: str
    hint: int


@immutable
class Requirement(Node):
    """A condition on the sizes that is checked before anything is written, and assumed afterwards."""

    condition: Expr
    failure: Failure


@immutable
class Result(Immutable):
    """A returned array, or the NumPy or Python scalar in a buffer without axes.

    The caller allocates its buffer, dense and uninitialized, unless that is a parameter's or has a measured shape.
    """

    buffer: Buffer
    form: Literal["array", "numpy", "python"]
    alternatives: tuple[tuple[Buffer, "Result | Expr"], ...] = ()
    """Other values, each after its flag. The first whose flag is true is returned instead, a constant as Python's."""
    geometry: Buffer | None = None
    """If a view of the buffer is returned, the kernel stores its integers here: whether it is writable, its offset,
    its extents and its strides. Offsets and strides are in bytes."""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """All the buffers that it is made from, with the flags of its alternatives."""
        buffers = [self.buffer, *filter(None, [self.geometry])]
        for flag, other in self.alternatives:
            buffers += (flag, *other.buffers) if isinstance(other, Result) else (flag,)
        return tuple(buffers)

    @property
    def arrays(self) -> tuple[Buffer, ...]:
        """The buffers that may be returned whole."""
        results = self, *(other for _, other in self.alternatives)
        return tuple(each.buffer for each in results if isinstance(each, Result) and each.form == "array")


@immutable
class Program(Node):
    """A function over arrays, as a tree of loops and blocks. `print` shows it in the block dialect."""

    name: str
    parameters: tuple[Parameter, ...]
    body: Body
    temporaries: tuple[Buffer, ...] = ()
    sizes: tuple[Size, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    results: tuple[Result, ...] = ()
    returns_tuple: bool = False
    strict: bool = False
    """Whether floating-point operations must keep their order and their roundings."""
    fastmath: bool = False
    """Whether any product may fuse into the addition that takes it, and not only a term of a sum over a loop."""
    flushes: bool = False
    """Whether products of bfloat16 numbers, and roundings to bfloat16, may take subnormal numbers for zero."""
    origin: Origin | None = field(default=None, kw_only=True)
    reserved: tuple[Collection[str], Collection[str]] = field(default=((), ()), kw_only=True, repr=False)
    """For a section of a longer program, the names that the other sections give to values and to blocks."""

    @lazy_property
    def inputs(self) -> tuple[Buffer, ...]:
        """The parameters' buffers, each once."""
        return tuple(
            dict.fromkeys(p.buffer for p in self.parameters if isinstance(p, ArrayParameter | ScalarParameter))
        )

    @lazy_property
    def arguments(self) -> tuple[Buffer, ...]:
        """The buffers that the caller provides, in the order of the calling convention."""
        return tuple(dict.fromkeys((*self.inputs, *(buffer for result in self.results for buffer in result.buffers))))

    @lazy_property
    def generators(self) -> tuple[str, ...]:
        """The names of the parameters that are generators of random numbers."""
        return tuple(p.name for p in self.parameters if isinstance(p, GeneratorParameter))

    @lazy_property
    def buffers(self) -> Mapping[str, Buffer]:
        """Every buffer, by name."""
        return {buffer.name: buffer for buffer in (*self.arguments, *self.temporaries, *temporaries_of(self))}

    @lazy_property
    def measured(self) -> Mapping[str, int]:
        """The greatest hint of each size that the program measures."""
        return dict(sorted((measure.size, measure.hint) for measure in find(Measure, self)))

    def has_measured_shape(self, buffer: Buffer) -> bool:
        """Tells whether the room that a buffer takes is known only while the kernel runs."""
        return any(not extent.variables.isdisjoint(self.measured) for extent in buffer.shape)

    @lazy_property
    def given(self) -> Mapping[str, int]:
        """The value that each of the caller's sizes had in the call that the program was made for."""
        return {size.name: size.hint for size in self.sizes}

    @lazy_property
    def hints(self) -> dict[str, int]:
        """The expected value of each size, given or measured. Callers must not change it."""
        return {**self.given, **self.measured}

    @lazy_property
    def hinted(self) -> dict[str, Index]:
        """The same values, in the form that `substitute` takes."""
        return {name: index(hint) for name, hint in self.hints.items()}

    def __str__(self) -> str:
        return dialect_text(self)


@singledispatch
def dialect_text(node: Node) -> str:
    """Prints a node in the block dialect. `printer.py`, which needs most of this package, registers how."""
    raise NotImplementedError(f"cannot print {type(node).__name__}")
