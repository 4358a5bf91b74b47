"""Shapes, whose extents are index expressions: comparing them, broadcasting them, and asking for their values.

An extent is always true and never equals an `int`. Compare it with `ZERO` or `ONE`, or use `decide`.
"""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Protocol, TypeVar

from tilewright.errors import BoundsError, Error
from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.conditions import slack
from tilewright.ir.expr import Const, Failure, conjunction, disjunction, equal, negation
from tilewright.ir.expr_printer import expr_text, index_text, tuple_text
from tilewright.ir.failures import FailureKind
from tilewright.ir.index import ONE, ZERO, Compound, Expr, Index, index, product

T = TypeVar("T")

Shape = tuple[Index, ...]
Indices = tuple[Index, ...]
Extents = Sequence[Index | int]
"""A shape as a caller may write it."""


class SizeContext(Protocol):
    """Answers questions about the sizes of the program or graph that is being built, and reports errors in it."""

    @property
    def ranges(self) -> Ranges:
        """The bounds of the symbolic sizes, and of the enclosing loops."""

    def hint(self, value: Index) -> int | None:
        """Evaluates an extent at the expected sizes. Returns None if it depends on a loop or on data."""

    def counterexample(self, claim: Expr) -> dict[str, int] | None:
        """Returns values for which a claim may fail, or None if it always holds."""

    def proves(self, claim: Expr) -> bool:
        """Returns whether a claim may be relied on."""

    def check(self, claim: Expr, kind: FailureKind, problem: str) -> None:
        """Makes sure of a claim, now if it can, and otherwise when the program runs."""

    def assume(self, condition: Expr) -> None:
        """Notes that the program is right only for sizes that meet a condition."""

    def tie(self, first: Index, second: Index) -> None:
        """Starts building again with one symbolic size less, if that makes two extents the same expression."""

    def failure(self, kind: FailureKind, problem: str) -> Failure:
        """Returns an error for the running program to report."""

    def refusal(self, problem: str, kind: type[Error]) -> Exception:
        """Returns the exception that rejects the user's program now."""


size_context: ContextVar[SizeContext] = ContextVar("size_context")


def expect(condition: bool, problem: str, kind: type[Error] = Error) -> None:
    """Rejects the user's program unless something holds that does not depend on the sizes."""
    if not condition:
        raise size_context.get().refusal(problem, kind)


def check_sizes(claim: Expr, problem: str, kind: FailureKind = "range") -> None:
    """Makes sure of a condition on sizes, which for symbolic ones becomes a requirement of the program."""
    size_context.get().check(claim, kind, problem)


def expected(extent: Index) -> int:
    """Returns the value that an extent probably has, for estimates of cost."""
    hint = size_context.get().hint(extent)
    if hint is None:
        raise size_context.get().refusal(f"the extent {index_text(extent)} must be known when compiling", Error)
    return hint


def fixed(extent: Index) -> int:
    """Returns an extent as a number. If it is symbolic, the program is then valid only for that value."""
    if extent.constant is not None:
        return extent.constant
    value = expected(extent)
    check_sizes(equal(extent, value), f"this is compiled for {index_text(extent)} == {value}")
    return value


def decide(condition: Expr) -> bool:
    """Answers a question about sizes. The program is then valid only for sizes that give the same answer."""
    if isinstance(condition, Const):
        return bool(condition.value)
    holds = expected(slack(condition)) >= 0
    outcome = condition if holds else negation(condition)
    check_sizes(outcome, f"this is compiled for sizes with {expr_text(outcome)}")
    return holds


def is_one(extent: Index) -> bool:
    """Decides whether an extent is 1."""
    return decide(equal(extent, 1))


def simplified(extent: Index) -> Index:
    """Simplifies an extent with what is known of the sizes."""
    return simplify(extent, size_context.get().ranges)


def as_shape(extents: Iterable[Index | int]) -> Shape:
    """Converts the numbers among some extents."""
    return tuple(extent if isinstance(extent, Index) else index(int(extent)) for extent in extents)


def shape_text(shape: Extents) -> str:
    """Prints a shape like a tuple."""
    return tuple_text(list(map(index_text, as_shape(shape))))


def unclamped(extent: Index) -> Index:
    """Returns a count without its `max(..., 0)`, which a loop does not need."""
    match extent.terms:
        case [(Compound("max", (Index() as count, Index((), 0))), 1)] if not extent.offset:
            return count
    return extent


def same_extent(first: Index, second: Index, problem: str, kind: FailureKind = "range") -> None:
    """Makes sure that two extents are equal."""
    sizes = size_context.get()
    if first != second and sizes.counterexample(equal(first, second)) is not None:
        sizes.tie(unclamped(first), unclamped(second))
        sizes.check(equal(first, second), kind, problem)


def same_shape(first: Shape, second: Shape, problem: str) -> None:
    """Makes sure that two shapes are equal."""
    if first == second:
        return
    problem = f"{problem}, but they are {shape_text(first)} and {shape_text(second)}"
    expect(len(first) == len(second), problem)
    for pair in zip(first, second, strict=True):
        same_extent(*pair, problem)


def broadcast_extent(first: Index, second: Index, problem: str) -> Index:
    """Returns the extent that two broadcast to. A symbolic one is repeated only if it is expected to be 1."""
    sizes = size_context.get()
    for own, other in (first, second), (second, first):
        if own in (ONE, other):
            return other
        if sizes.hint(own) == 1 and sizes.hint(other) != 1:
            sizes.tie(unclamped(own), ONE)
    same_extent(first, second, problem)
    if (first - second).terms and sizes.hint(first - second) is not None:  # a known extent of 1 would be repeated
        neither_is_one = conjunction(negation(equal(own, 1)) for own in (first, second))
        sizes.assume(disjunction([equal(first, second), neither_is_one]))
    return second if first.terms and not second.terms else first


def broadcast_shape(*shapes: Shape) -> Shape:
    """Returns the shape that some broadcast to, by NumPy's rules."""
    result: Shape = ()
    for shape in shapes:
        if not result or result == shape:
            result = shape
        elif shape:
            problem = f"the shapes {shape_text(result)} and {shape_text(shape)} cannot be broadcast together"
            pair = [(ONE,) * (max(len(result), len(shape)) - len(own)) + own for own in (result, shape)]
            result = tuple(broadcast_extent(a, b, problem) for a, b in zip(*pair, strict=True))
    return result


def axis_of(axis: int, rank: int) -> int:
    """Checks an axis, which may count from the end, and counts it from the start."""
    expect(-rank <= axis < rank, f"there is no axis {axis} among {rank}", BoundsError)
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    """Checks some distinct axes, and counts them from the start."""
    found = [axis_of(axis, rank) for axis in axes]
    expect(len(set(found)) == len(found), f"the axes {found} are not distinct")
    return found


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    """Replaces the extent or index of one axis by any number of others."""
    return *items[:axis], *new, *items[axis + 1 :]


def quotient(value: Index, extent: Index) -> Index:
    """Divides an index by an extent. If that is zero, no element has the index."""
    return value if extent == ZERO else value // extent


def wrapped(value: Index, extent: Index) -> Index:
    """Takes an index modulo an extent. If that is zero, no element has the index."""
    return value if extent == ZERO else value % extent


def raveled(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """Returns the position of an element in row-major order."""
    return sum((value * product(shape[axis + 1 :]) for axis, value in enumerate(indices)), ZERO)


def unraveled(position: Index, shape: Sequence[Index]) -> list[Index]:
    """Returns the indices of the element at a position in row-major order."""
    digits = [quotient(position, product(shape[axis + 1 :])) for axis in range(len(shape))]
    return digits[:1] + list(map(wrapped, digits[1:], shape[1:]))
