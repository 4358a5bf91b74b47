"""The abstract array that operators work on, and the ways in which they define one.

An operator gives its result as a shape and a formula for one element. The builder in force decides what becomes of
that: a value of a model's graph, or a view and statements of a Python kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from tilewright.arrays.shapes import (
    Extents,
    Indices,
    Shape,
    SizeContext,
    as_shape,
    broadcast_shape,
    expect,
    fixed,
    size_context,
)
from tilewright.arrays.terms import Arithmetic, Term, operator_for
from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import DType, part_type
from tilewright.ir.float_mode import DEFAULT_MODE, FloatMode
from tilewright.ir.index import ONE, ZERO, Expr, Index, product
from tilewright.ir.operators import OPERATORS
from tilewright.targets.base import Target
from tilewright.targets.intrinsics.catalog import multiplies

IndexFunction = Callable[[Indices], Sequence[Index]]


class LazyArray(Arithmetic):
    """An array that is still to be computed, of which an operator sees the shape, the type and single elements."""

    shape: Shape
    label: str
    """What messages call it."""

    __iter__ = None

    @abstractmethod
    def element(self, at: Sequence[Index]) -> Expr:
        """Returns the expression that reads one element."""

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Index:
        """The number of elements."""
        return product(self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape in numbers, as `fixed` gives them."""
        return tuple(map(fixed, self.shape))

    def constant_elements(self) -> Array | None:
        """Returns the elements, if they are the same in every run."""
        return None

    def __getitem__(self, key: Index | int | Extents) -> Term:
        at = as_shape(key if isinstance(key, Sequence) else (key,))
        expect(len(at) == self.rank, f"an operand has {self.rank} axes, where {len(at)} are expected")
        return Term(self.element(at))

    def broadcast_indices(self, at: Sequence[Index]) -> list[Index]:
        """Returns the indices of its element for one of a larger array."""
        own = at[len(at) - self.rank :]
        return [ZERO if extent == ONE else value for extent, value in zip(self.shape, own, strict=True)]

    def broadcast(self, at: Sequence[Index]) -> Term:
        """Returns its element for one of a larger array."""
        return Term(self.element(self.broadcast_indices(at)))

    @abstractmethod
    def view(self, shape: Extents, source: IndexFunction) -> Self:
        """Rearranges it. `source` maps the indices of a new element to those of the old one."""

    def lift(self, function: Callable[..., Term], *operands: Any) -> Self:
        """Applies a function of terms to arrays and numbers, with NumPy's broadcasting."""

        def element(at: Indices) -> Term:
            return function(*(each.broadcast(at) if isinstance(each, LazyArray) else each for each in operands))

        shape = broadcast_shape(*(each.shape for each in operands if isinstance(each, LazyArray)))
        return cast(Self, compute(shape, element))


L = TypeVar("L", bound=LazyArray)


class ArrayAssignment(NamedTuple):
    """A loop nest that stores one element of an array for each point of a shape, in row-major order."""

    shape: Shape
    target: IndexFunction
    value: Callable[[Indices], Term]


class ArrayBuilder(ABC):
    """Turns the definitions of operators into a graph or into statements. They reach it through `current_builder`."""

    sizes: SizeContext
    mode: FloatMode = DEFAULT_MODE
    """Which rewrites of floating-point arithmetic are allowed."""
    target: Target | None = None
    """The hardware for which operators may choose another form than the plain one."""
    stores_parts = False
    """Whether a concatenation is stored part by part. Otherwise it is a formula that chooses among the parts."""
    decides_clamps = False
    """Whether a slice's ends are clamped as at the expected sizes. Otherwise its length is a minimum or a maximum."""

    @property
    def rounds_factors(self) -> bool:
        """Whether float32 products get bfloat16 factors: the user asks for that, and the target has such products."""
        return self.mode.precision == "bfloat16" and multiplies(self.target, "bfloat16")

    @contextmanager
    def building(self) -> Iterator[None]:
        """Makes it the builder of the operators that are called inside."""
        builder_token = _current.set(self)
        sizes_token = size_context.set(self.sizes)
        try:
            yield
        finally:
            size_context.reset(sizes_token)
            _current.reset(builder_token)

    @abstractmethod
    def variables(self, shape: Shape, depths: Shape = ()) -> tuple[Indices, Indices]:
        """Returns the indices that stand in a formula for an element, and for a step of its reduction."""

    @abstractmethod
    def define(self, shape: Shape, formula: Expr) -> LazyArray:
        """Makes the array that has this formula for each element."""

    @abstractmethod
    def reduce(self, shape: Shape, formula: Expr, combiner: str, depths: Shape, unit_axes: Sequence[int]) -> LazyArray:
        """Makes the array in which each element combines the formula's values over loops of the extents `depths`."""

    @abstractmethod
    def assemble(
        self, shape: Shape, dtype: DType, parts: Callable[[LazyArray], Sequence[ArrayAssignment]]
    ) -> LazyArray:
        """Makes an array by assignments, one after another. `parts` gets the array, so that they can read it."""

    def reused(self, x: LazyArray) -> LazyArray:
        """Prepares an operand whose elements are each read several times."""
        return x

    def stored(self, x: LazyArray) -> LazyArray:
        """Asks for an array to exist in memory, even if its readers could compute its elements."""
        return x

    def precise(self, x: LazyArray) -> LazyArray:
        """Marks a product that is a step of another operator, so that `precision` does not apply to it."""
        return x

    def note_nans(self, x: LazyArray, witness: LazyArray) -> None:  # noqa: B027 (a builder may ignore it)
        """Records that an array is NaN exactly where a smaller one is, which is broadcast."""

    def constant(self, array: Array) -> LazyArray:
        """Makes an array of given elements."""
        raise self.sizes.refusal("this operator needs a table, which only a model can hold", Error)

    def run_loops(
        self, function: Callable[..., None], inputs: Sequence[LazyArray], outputs: Sequence[tuple[Shape, DType]]
    ) -> Sequence[LazyArray]:
        """Makes the outputs of a kernel in Python, which takes the inputs and then the outputs."""
        raise self.sizes.refusal("this operator is a kernel of its own, which only a model can call", Error)

    def measured(self, x: LazyArray) -> Index:
        """Makes an extent of the only element of an array of integers."""
        raise self.sizes.refusal("the shape of this result depends on data, which only an ONNX model's can", Error)


_current: ContextVar[ArrayBuilder] = ContextVar("array_builder")


def current_builder() -> ArrayBuilder:
    """Returns the builder in force."""
    return _current.get()


def compute(extents: Extents, element: Callable[[Indices], Term]) -> LazyArray:
    """Defines an array by a function from indices to the element there."""
    builder = current_builder()
    shape = as_shape(extents)
    return builder.define(shape, element(builder.variables(shape)[0]).expr)


def reduced(
    extents: Extents,
    combiner: str,
    depths: Extents,
    term: Callable[[Indices, Indices], Term],
    unit_axes: Sequence[int] = (),
) -> LazyArray:
    """Defines an array whose elements each combine the terms of a loop nest with the extents `depths`.

    `term` takes the indices of an element and of a step. A float of 16 bits is combined in float32. `unit_axes` are
    axes of the result that only keep the place of reduced ones, and need no storage.
    """
    builder = current_builder()
    shape = as_shape(extents)
    loops = as_shape(depths)
    element = term(*builder.variables(shape, loops))
    formula = element.widened().expr
    combiner = operator_for(combiner, formula.dtype)
    expect(part_type(formula.dtype).kind in OPERATORS[combiner].kinds, f"it does not take {element.dtype}")
    return builder.reduce(shape, formula, combiner, loops, unit_axes).astype(element.dtype)


def constant(elements: Any, dtype: DType | None = None) -> LazyArray:
    """Defines an array by its elements, which must never change."""
    return current_builder().constant(np.asarray(elements, dtype))


def measured(x: LazyArray) -> Index:
    """Turns the only element of an array of integers into an extent, which is known once a run has computed it."""
    return current_builder().measured(x)


def looped(
    function: Callable[..., None], inputs: Sequence[LazyArray], *outputs: tuple[Shape, DType]
) -> Sequence[LazyArray]:
    """Defines arrays of the given shapes and types by a kernel in Python, which takes the inputs and then these."""
    return current_builder().run_loops(function, inputs, outputs)
