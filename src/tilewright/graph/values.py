"""The tensors of a graph. Each is an input, a constant, a formula for its elements, or the result of some loops."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.analysis.proofs import holds
from tilewright.arrays.terms import Arithmetic, Number, Term
from tilewright.errors import Error, require
from tilewright.frontend.python.translate import translate
from tilewright.graph.folding import evaluated
from tilewright.graph.precision import always_rounding, has_excess_precision, with_wide_loads, without_narrowing
from tilewright.ir.accesses import Context, loads
from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import FLOAT32, TYPE_NAMES, DType, is_float, is_storage_only, is_supported
from tilewright.ir.expr import Const, Load, can_fail, cast_to, conjunction, const, in_range
from tilewright.ir.float_mode import DEFAULT_MODE, FloatMode
from tilewright.ir.index import ZERO, Expr, Index, evaluate, has_data, index
from tilewright.ir.interpreter import interpret
from tilewright.ir.node import find
from tilewright.ir.operators import OPERATORS
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.reductions import starting_value
from tilewright.ir.stmt import Axis
from tilewright.ir.substitute import substitute
from tilewright.ir.tensor import Tensor

Shape = tuple[int, ...]
Indices = tuple[Index, ...]
Guard = tuple[tuple["Value", bool], ...]
"""The branches around something, from the outermost. Each is a condition, and the truth for which it is taken."""

_FOLDED_AT_ONCE = 1 << 12
_MAX_FOLDED_TERMS = 1 << 24
"""A longer reduction of constants is left to a kernel."""
_MAX_STEERING = 1 << 12
"""The most elements of an input whose values a shape may depend on."""
_MAX_DISCRETE = 8
"""The most elements of an input that is taken for a setting, and not for data."""
_MAX_ELEMENTS = 1 << 40
_MAX_PASSED = 8
"""How many rearrangements a pointwise operator moves ahead of. Each one has to be made again."""

_current: ContextVar["Graph"] = ContextVar("graph")


@dataclass(eq=False)
class Value(Arithmetic):
    """A formula is over the variables of `axes`. With a `combiner`, it is a term of a reduction over `steps`."""

    buffer: Buffer
    shape: Shape
    dtype: DType
    label: str
    """The user's name for what made it."""
    operator: str
    formula: Expr | None = None
    combiner: str | None = None
    depths: Shape = ()
    routine: "Routine | None" = None
    array: Array | None = field(default=None, repr=False)
    """A constant's elements, or an input's in the call that is being compiled."""
    is_constant: bool = False
    is_unrounded: bool = False
    """Whether its type has 16 bits, but its elements are computed, and held in `array`, in float32."""
    guard: Guard = ()
    hints: Mapping[str, int] = field(default_factory=dict, repr=False)
    """The expected value of each symbolic size of its graph."""

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def instances(self) -> int:
        """How often its formula is evaluated, at the expected sizes."""
        return math.prod(map(self.hint, (self.axes | self.steps).values()))

    @property
    def element_count(self) -> int:
        """The number of its elements at the expected sizes."""
        return math.prod(map(self.hint, self.axes.values()))

    @property
    def nbytes(self) -> int:
        """The memory that it takes at the expected sizes."""
        return self.element_count * self.dtype.itemsize

    def hint(self, extent: Index) -> int:
        """Evaluates an extent at the expected sizes, for estimates of cost."""
        return evaluate(extent, self.hints)

    @property
    def axes(self) -> dict[str, Index]:
        return _axes("i", self.shape)

    @property
    def steps(self) -> dict[str, Index]:
        return _axes("k", self.depths)

    @property
    def ranges(self) -> Ranges:
        return loop_ranges(self.axes | self.steps)

    @property
    def own(self) -> Indices:
        return _variables("i", self.shape)

    def at(self, indices: Sequence[Index]) -> Expr:
        """Its formula for other indices."""
        assert self.formula is not None
        return substitute(self.formula, {f"i{axis}": value for axis, value in enumerate(indices)})

    def __getitem__(self, key: Index | int | Sequence[Index | int]) -> Term:
        indices = tuple(map(index, key if isinstance(key, Sequence) else (key,)))
        require(len(indices) == self.rank, f"an operand has {self.rank} axes, where {len(indices)} are expected")
        if self.is_constant and self.array is not None and self.size == 1 and not can_fail(*indices):
            return Term(const(self.array.flat[0], self.array.dtype)).astype(self.dtype)
        return Term(Load(self.buffer, indices))

    def broadcast(self, indices: Sequence[Index]) -> Term:
        """Its element for one of a larger tensor."""
        own = indices[len(indices) - self.rank :]
        return self[[ZERO if extent == 1 else value for extent, value in zip(self.shape, own, strict=True)]]

    def lift(self, function: Callable[..., Term], *operands: Any) -> "Value":
        return pointwise(function, *operands)


@dataclass(eq=False)
class Routine:
    """Loops in Python. The program's parameters are the inputs and then the outputs."""

    program: Program
    inputs: Sequence[Value]
    outputs: list[Value]


def is_within(inner: Guard, outer: Guard) -> bool:
    """Whether each run that meets the first guard meets the second."""
    return inner[: len(outer)] == outer


def _axes(stem: str, shape: Shape) -> dict[str, Index]:
    """An axis of one element has no variable."""
    return {f"{stem}{axis}": index(extent) for axis, extent in enumerate(shape) if extent != 1}


def _variables(stem: str, shape: Shape) -> Indices:
    return tuple(ZERO if extent == 1 else index(f"{stem}{axis}") for axis, extent in enumerate(shape))


def loop_ranges(loops: Mapping[str, Index]) -> Ranges:
    """Returns the ranges of loops with these extents, and of the symbolic sizes in them."""
    sizes = sorted(frozenset().union(*(extent.variables for extent in loops.values())))
    return dict.fromkeys(sizes, (ZERO, index(MAX_SIZE))) | {name: (ZERO, n - 1) for name, n in loops.items()}


class Graph:
    """Values are made inside `with graph.building()`. Equal formulas become one value."""

    def __init__(self, saves_products: bool = False, mode: FloatMode = DEFAULT_MODE) -> None:
        self.saves_products = saves_products
        """Whether it is for a target on which fewer multiplications are worth more traffic."""
        self.mode = mode
        """It decides which rewrites are allowed, and holds for each kernel."""
        self.values: dict[str, Value] = {}
        """Each comes after those that it reads."""
        self.steering: set[Value] = set()
        """The inputs whose elements have been compiled in."""
        self.checks: list[Value] = []
        """The values that are computed only to raise the error of a branch."""
        self.guard: Guard = ()
        """Of the values that are being made."""
        self.label, self.operator = "", "copy"
        self._known: dict[object, Value] = {}

    @contextmanager
    def building(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add(self, key: object, shape: Sequence[int], dtype: DType, **facts: Any) -> Value:
        """Returns the earlier value with this key, unless that is None or the value is another branch's."""
        if key in self._known and is_within(self.guard, self._known[key].guard):
            return self._known[key]
        shape = tuple(map(int, shape))
        require(min(shape, default=0) >= 0, f"its result would have the shape {shape}")
        require(math.prod(max(n, 1) for n in shape) <= _MAX_ELEMENTS, f"the shape {shape} is too large")
        require(is_supported(dtype), f"the type {dtype} is not supported. The types are {', '.join(TYPE_NAMES)}")
        buffer = Buffer(f"v{len(self.values)}", dtype, tuple(map(index, shape)))
        value = self.values[buffer.name] = Value(buffer, shape, dtype, self.label, self.operator, **facts)
        if not value.is_constant:
            value.guard = self.guard
        if key is not None:
            self._known[key] = value
        return value

    def read_by(self, formula: Expr) -> list[Value]:
        return [self.values[name] for name in dict.fromkeys(load.buffer.name for load in find(Load, formula))]

    def inputs_of(self, value: Value) -> Sequence[Value]:
        return (
            value.routine.inputs if value.routine else self.read_by(value.formula) if value.formula is not None else ()
        )

    def behind(self, roots: Sequence[Value]) -> list[Value]:
        """Some values and all that they are made from, in order."""
        found, pending = set(roots), list(roots)
        while pending:
            new = set(self.inputs_of(pending.pop())) - found
            found |= new
            pending += new
        return sorted(found, key=lambda value: int(value.name[1:]))

    def is_discrete(self, value: Value) -> bool:
        """Whether it depends on no input but a few integers, whose values are likely to recur."""
        inputs = (each for each in self.behind([value]) if not each.is_constant and not self.inputs_of(each))
        return all(
            each.array is not None and each.size <= _MAX_DISCRETE and not is_float(each.dtype) for each in inputs
        )

    def reading_unrounded(self, formula: Expr) -> Expr:
        """The formula, with loads that show which 16-bit operands are known in float32."""
        names = {value.name for value in self.read_by(formula) if value.is_unrounded}
        return with_wide_loads(formula, names) if names else formula

    def elements(self, value: Value, dtype: DType | None = None) -> Array:
        """Computes a value now, from constants and small inputs. An unrounded one may be asked for in float32."""
        arrays: dict[str, Array] = {}
        needed = self.behind([value])
        self._steer([each for each in needed if not each.is_constant and each.formula is None and not each.routine])
        for each in needed:
            if any(own.name in arrays and bool(arrays[own.name]) != wanted for own, wanted in each.guard):
                arrays[each.name] = np.zeros(each.shape, each.dtype)
            elif each.routine:
                outputs = {output.name: np.empty(output.shape, output.dtype) for output in each.routine.outputs}
                inputs = (
                    np.ascontiguousarray(_converted(arrays[given.name], given.dtype)).reshape(given.shape)
                    for given in each.routine.inputs
                )
                interpret(each.routine.program, *inputs, *outputs.values())
                arrays |= outputs
            elif each.formula is not None:
                formula = self.reading_unrounded(each.formula)
                formula = without_narrowing(cast_to(FLOAT32, formula) if each.is_unrounded else formula)
                arrays[each.name] = evaluated(formula, each.shape, each.combiner, each.depths, arrays)
            else:
                arrays[each.name] = np.asarray(each.array)
        return _converted(arrays[value.name], value.dtype if dtype is None else dtype)

    def _steer(self, inputs: Sequence[Value]) -> None:
        problem = "a shape or a branch depends on the elements of the input"
        for each in inputs:
            require(each.size <= _MAX_STEERING, f"{problem} {each.label}, which has too many to compile in")
        self.steering.update(inputs)
        for each in inputs:
            require(each.array is not None, f"{problem} {each.label}, so that must be an array")


def _converted(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)


def current_graph() -> Graph:
    return _current.get()


def constant(array: Any, dtype: DType | None = None) -> Value:
    """The array must never change."""
    array = np.asarray(array, dtype)
    key = (array.shape, array.dtype, array.tobytes()) if array.size <= _FOLDED_AT_ONCE else None
    return current_graph().add(key, array.shape, array.dtype, array=array, is_constant=True)


def _folded(value: Value, shape: Shape) -> Value:
    """A constant with a value's elements, which stay unrounded if they are."""
    graph = current_graph()
    array = graph.elements(value, FLOAT32 if value.is_unrounded else None).reshape(shape)
    rounded = _converted(array, value.dtype)
    if not value.is_unrounded or np.array_equal(array, rounded):
        return constant(rounded)
    key = (shape, value.dtype, "unrounded", array.tobytes())
    return graph.add(key, shape, value.dtype, array=array, is_constant=True, is_unrounded=True)


def compute(shape: Sequence[int], element: Callable[[Indices], Term]) -> Value:
    return _defined(tuple(shape), element(_variables("i", tuple(shape))).expr, None, ())


def reduced(
    shape: Sequence[int], combiner: str, depths: Sequence[int], term: Callable[[Indices, Indices], Term]
) -> Value:
    """`term` takes the indices of a result and of a step. A type of 16 bits is combined in float32."""
    element = term(_variables("i", tuple(shape)), _variables("k", tuple(depths)))
    formula = element.widened().expr
    require(formula.dtype.kind in OPERATORS[combiner].kinds, f"it does not take {element.dtype}")
    if not math.prod(depths):
        return compute(shape, lambda _: Term(starting_value(combiner, formula)).astype(element.dtype))
    is_single = math.prod(depths) == 1
    total = _defined(tuple(shape), formula, *((None, ()) if is_single else (combiner, tuple(depths))))
    return total.astype(element.dtype)


def _defined(shape: Shape, formula: Expr, combiner: str | None, depths: Shape) -> Value:
    graph = current_graph()
    if min(shape, default=1) <= 0:
        require(min(shape) == 0, f"its result would have the shape {shape}")
        return constant(np.empty(shape, formula.dtype))
    axes = _axes("i", shape) | _axes("k", depths)
    formula = simplify(always_rounding(formula) if graph.mode.strict else formula, loop_ranges(axes))
    _check_bounds(formula, axes)
    inputs = graph.read_by(formula)
    if (
        not combiner
        and isinstance(formula, Load)
        and (inputs[-1].shape, formula.indices) == (shape, _variables("i", shape))
    ):
        return graph.values[formula.buffer.name]
    terms = math.prod((*shape, *depths))
    is_constant = all(value.is_constant for value in inputs) and (not combiner or terms <= _MAX_FOLDED_TERMS)
    facts = {"formula": formula, "combiner": combiner, "depths": depths, "is_constant": is_constant}
    facts["is_unrounded"] = is_storage_only(formula.dtype) and has_excess_precision(graph.reading_unrounded(formula))
    value = graph.add((shape, formula, combiner, depths), shape, formula.dtype, **facts)
    is_small = terms <= _FOLDED_AT_ONCE and all(each.array is not None for each in inputs)
    is_urgent = bool(graph.guard) and can_fail(formula)  # the error would be the branch's
    if is_constant and (is_small or is_urgent) and not isinstance(formula, Const):
        return _folded(value, shape)
    return value


def _check_bounds(formula: Expr, axes: Mapping[str, Index]) -> None:
    """Whatever an operator's definition forgets to ask of its operands, no kernel reads outside them."""
    context = Context().counting([Axis(name, ZERO, extent) for name, extent in axes.items()])
    for read in loads(context, formula):
        for value, extent in zip(read.indices, read.buffer.shape, strict=True):
            fits = has_data(value) or holds(
                conjunction(in_range(value, 0, extent)), context.ranges, read.context.conditions
            )
            require(fits, f"an operand of shape {tuple(n.offset for n in read.buffer.shape)} is too small")


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"the shapes {' and '.join(map(str, shapes))} cannot be broadcast") from None


def pointwise(function: Callable[..., Term], *operands: Value | Number) -> Value:
    """With NumPy's broadcasting. It moves ahead of rearrangements, so that it can join the kernel before these."""
    return _pointwise(function, operands, _MAX_PASSED)


def _pointwise(function: Callable[..., Term], operands: Sequence[Value | Number], passes: int) -> Value:
    graph, values = current_graph(), [operand for operand in operands if isinstance(operand, Value)]
    shape = broadcast_shape(*(value.shape for value in values))
    large = {value for value in values if value.size != 1 or not value.is_constant}
    if passes and len(large) == 1 and isinstance(view := (only := large.pop()).formula, Load) and not only.combiner:
        source = graph.values[view.buffer.name]
        if only.shape == shape and source.size == only.size and not any(map(has_data, view.indices)):
            scalars = {n: _folded(n, ()) for n in values if n is not only}
            earlier = [(scalars | {only: source})[n] if isinstance(n, Value) else n for n in operands]
            result = _pointwise(function, earlier, passes - 1)
            return compute(shape, lambda _: result[view.indices])
    return compute(shape, lambda at: function(*(n.broadcast(at) if isinstance(n, Value) else n for n in operands)))


def looped(function: Callable[..., None], inputs: Sequence[Value], *outputs: tuple[Shape, DType]) -> list[Value]:
    """The outputs of a function of loops, which takes the inputs and then these."""
    graph = current_graph()
    stand_ins = [*(Tensor(value.shape, value.dtype) for value in inputs), *(Tensor(*output) for output in outputs)]
    routine = Routine(translate(function, stand_ins, {}).program, inputs, [])
    routine.outputs += (graph.add(None, shape, dtype, routine=routine) for shape, dtype in outputs)
    return routine.outputs
