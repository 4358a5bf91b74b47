"""A model as a graph of values. Each is an input, a constant, a formula for its elements, or the result of loops."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tilewright.analysis.contractions import Contraction, find_contraction
from tilewright.arrays.lazy import ArrayAssignment, ArrayBuilder, IndexFunction, LazyArray, compute, current_builder
from tilewright.arrays.shapes import Extents, Indices, Shape, as_shape, broadcast_shape, fixed, raveled, shape_text
from tilewright.arrays.terms import Term
from tilewright.errors import Error, require
from tilewright.graph.assignments import assignments_program
from tilewright.graph.folding import evaluated
from tilewright.graph.precision import always_rounding, has_excess_precision, with_wide_loads, without_narrowing
from tilewright.graph.size_arithmetic import MAX_TERMS, as_extent, chosen_by, folded_elements
from tilewright.graph.sizes import GraphSizes, SizesTied
from tilewright.ir.arguments import Array
from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import FLOAT32, INT64, TYPE_NAMES, DType, is_float, is_storage_only, is_supported
from tilewright.ir.expr import Const, Load, at_least, can_fail, cast_to, conjunction, const, constant_value
from tilewright.ir.float_mode import DEFAULT_MODE, FloatMode
from tilewright.ir.index import ONE, ZERO, Expr, Index, has_data, index
from tilewright.ir.interpreter import interpret
from tilewright.ir.node import find
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.reductions import starting_value
from tilewright.ir.substitute import substitute
from tilewright.ir.tensor import Tensor
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu

T = TypeVar("T")

Translator = Callable[[Callable[..., None], Sequence[Tensor], Sequence[Sequence[int]]], Program]
"""A front end for kernels in Python. It takes one, its arguments, and the symbolic axes of each argument."""

Runner = Callable[..., Any]
"""Runs a program on the arguments that follow it."""

Guard = tuple[tuple["Value", bool], ...]
"""The branches and loops around something, from the outermost.

A branch is a condition, and the truth for which it is taken. A loop has its marker for a condition.
"""

Readers = dict["Value", list["Value | None"]]
"""For each value in order, those that are computed from it directly. None stands for the user of an output."""

_FOLDED_AT_ONCE = 1 << 12
_MAX_FOLDED_TERMS = 1 << 24
"""A longer reduction of constants is left to a kernel."""
MAX_COMPILED_IN = 1 << 12
"""The most elements of an input whose values a shape may depend on."""
_MAX_DISCRETE = 8
"""The most elements of an input that is taken for a setting, and not for data."""
_MAX_ELEMENTS = 1 << 40
_DEPENDS = "a shape or a branch depends on the elements of the input"
_MAX_PASSED = 8
"""How many rearrangements a pointwise operator moves ahead of. Each one has to be made again."""


@dataclass(eq=False)
class Value(LazyArray):
    """An array of a graph. A formula is over the variables of `axes`, and with a `combiner` is reduced over `steps`."""

    sizes: GraphSizes = field(repr=False)
    buffer: Buffer
    shape: Shape
    label: str
    """The user's name for the node that made it."""
    operator: str
    formula: Expr | None = None
    combiner: str | None = None
    depths: Shape = ()
    routine: "Routine | None" = None
    loop: "GraphLoop | None" = field(default=None, repr=False)
    """The loop that it marks, is carried into an iteration of, or is a result of. No kernel writes such a value."""
    array: Array | None = field(default=None, repr=False)
    """A constant's elements, or an input's in the call that is being compiled."""
    is_constant: bool = False
    """Whether it depends on no input and no symbolic size."""
    is_unrounded: bool = False
    """Whether its type has 16 bits, but its elements are computed, and held in `array`, in float32."""
    is_stored: bool = False
    """Whether it must not be inlined into its readers."""
    is_precise: bool = False
    """Whether it is a product whose factors keep their type, whatever the precision."""
    nan_witness: "Value | None" = None
    """A smaller value that is NaN exactly where this one is."""
    aliased: "Value | None" = None
    """The value that it is another name for, once the graph is cut into stages."""
    folded_from: "Value | None" = field(default=None, repr=False)
    """For a small constant, a value whose formula gave its elements."""
    overwrites: "Value | None" = None
    """The input in whose memory it is written. It must be a routine's output, and the last to use that input."""
    whole: "Value | None" = None
    """The value in whose memory it lies, as the part along the first axis that a loop over the batch has reached."""
    guard: Guard = ()
    symbolic_elements: Sequence[Expr] | None = field(default=None, repr=False)
    """If it is small and depends on sizes alone, its elements in row-major order."""

    @property
    def name(self) -> str:
        """Its name in formulas."""
        return self.buffer.name

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.buffer.dtype

    @property
    def axes(self) -> dict[str, Index]:
        """The variable and the extent of each axis that has more than one element."""
        return _loops("i", self.shape)

    @property
    def steps(self) -> dict[str, Index]:
        """The variable and the extent of each loop of its reduction."""
        return _loops("k", self.depths)

    @property
    def ranges(self) -> Ranges:
        """The ranges of the variables in its formula."""
        return loop_ranges(self.axes | self.steps)

    @property
    def own(self) -> Indices:
        """The indices of the element that its formula defines."""
        return _variables("i", self.shape)

    @property
    def instances(self) -> int:
        """How often its formula is evaluated, at the expected sizes."""
        return math.prod(map(self.hint, self.shape + self.depths))

    @property
    def element_count(self) -> int:
        """The number of its elements at the expected sizes."""
        return math.prod(map(self.hint, self.shape))

    @property
    def nbytes(self) -> int:
        """The memory that it takes at the expected sizes."""
        return self.element_count * self.dtype.itemsize

    @property
    def part_count(self) -> int:
        """How many parts a typical batch has, if it is in a loop over those, and otherwise 1."""
        limits = (loop.limit for marker, _ in self.guard if (loop := marker.loop) and loop.tiles_batch)
        return math.prod(max(self.hint(limit), 1) for limit in limits if limit)

    @property
    def contraction(self) -> Contraction | None:
        """The roles of its loops, if it reduces and uses the elements of an operand several times."""
        if self.formula is None or not self.combiner:
            return None
        return find_contraction(self.formula, list(self.axes), list(self.steps))

    @property
    def is_input(self) -> bool:
        """Whether a run is given its elements."""
        return not self.is_constant and self.formula is None and not (self.routine or self.loop or self.whole)

    @property
    def variables(self) -> frozenset[str]:
        """The sizes that it depends on directly, and the variables of its loops."""
        program = self.routine.program.hints if self.routine else ()
        parts = (*self.shape, *self.depths, *([] if self.formula is None else [self.formula]))
        return frozenset(program).union(*(part.variables for part in parts))

    @property
    def is_number(self) -> bool:
        """Whether it is a constant with one element."""
        return self.is_constant and not self.axes

    def hint(self, extent: Index) -> int:
        """Evaluates an extent at the typical sizes, for estimates of cost."""
        return self.sizes.typical_value(extent)

    def at(self, indices: Sequence[Index]) -> Expr:
        """Returns its formula for other indices."""
        assert self.formula is not None
        return substitute(self.formula, {f"i{axis}": value for axis, value in enumerate(indices)})

    def element(self, at: Sequence[Index]) -> Expr:
        """Returns a load of one element, or the number itself if that is all the value holds."""
        if self.array is not None and self.is_number and not can_fail(*at):
            return Term(const(self.array.flat[0], self.array.dtype)).astype(self.dtype).expr
        if self.symbolic_elements and not self.axes and not can_fail(*at):
            return self.symbolic_elements[0]
        return Load(self.buffer, tuple(at))

    def constant_elements(self) -> Array | None:
        """Returns the elements of a constant."""
        return current_graph().elements(self) if self.is_constant else None

    def view(self, shape: Extents, source: IndexFunction) -> "Value":
        """Makes the value whose formula only reads this one."""
        return as_value(compute(shape, lambda at: self[source(at)]))

    def lift(self, function: Callable[..., Term], *operands: Any, passes: int = _MAX_PASSED) -> "Value":
        """Applies a function of terms. It moves ahead of rearrangements, so that it can join the kernel before them."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        large = {value for value in values if not value.is_number}
        only = large.pop() if len(large) == 1 else None
        if passes and only is not None and isinstance(view := only.formula, Load) and not only.combiner:
            source = current_graph().values[view.buffer.name]
            is_whole = only.shape == broadcast_shape(*(value.shape for value in values)) and source.size == only.size
            if is_whole and not any(map(has_data, view.indices)):
                earlier = {value: current_graph().folded(value, ()) for value in values if value is not only} | {
                    only: source
                }
                moved = (earlier[each] if isinstance(each, Value) else each for each in operands)
                return source.lift(function, *moved, passes=passes - 1).view(only.shape, lambda _: view.indices)
        return super().lift(function, *operands)


@dataclass(eq=False)
class Routine:
    """A kernel that an operator gives as loops. The program's arrays are the inputs and then the outputs."""

    program: Program
    inputs: Sequence[Value]
    outputs: list[Value]

    @property
    def sizes(self) -> dict[str, Index]:
        """The value of each of the program's sizes, in terms of the graph's."""
        arrays = zip(self.program.inputs, (*self.inputs, *self.outputs), strict=True)
        extents = {own.name: n for buffer, x in arrays for own, n in zip(buffer.shape, x.shape, strict=True)}
        return {name: extents.get(name, index(name)) for name in self.program.hints}


@dataclass(eq=False, repr=False)
class GraphLoop:
    """A part of a graph that runs repeatedly, while its `counter` is below the `limit` and its conditions hold."""

    marker: Value
    counter: str
    limit: Index | None
    starts: Value | None
    continues: Value | None = None
    initials: dict[Value, Value] = field(default_factory=dict)
    """For each value that is carried into an iteration, what it is in the first."""
    followings: dict[Value, Value] = field(default_factory=dict)
    """For each of those, what it is in the next."""
    rows: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    """What it carries in the end, and then each of its rows, stacked for all iterations."""
    recurrences: dict[str, tuple[Index, Index]] = field(default_factory=dict)
    """The sizes of carried values that change, each with its first value and its next one."""
    inner_sizes: set[str] = field(default_factory=set)
    """Those, the counter, and all other sizes that its body declares."""
    final_sizes: dict[str, str] = field(default_factory=dict)
    """The sizes of its results, each with the inner size whose last value it is."""
    body: list[Value] = field(default_factory=list)
    sources: list[Value] = field(default_factory=list)
    """The values from outside that it reads."""
    tiles_batch: bool = False
    """Whether it is not the model's own, and takes one part of a batch in each iteration."""

    @property
    def guard(self) -> Guard:
        """The guard of its body."""
        return (*self.marker.guard, (self.marker, True))

    @property
    def is_counted(self) -> bool:
        """Whether only its limit ends it."""
        return self.starts is None and self.continues is None

    @property
    def beginnings(self) -> list[Value]:
        """The values that a run reads as it enters the loop."""
        return [x for x in (self.starts, *self.initials.values()) if x is not None]

    @property
    def ends(self) -> list[Value]:
        """The values that a run reads after each iteration."""
        return [x for x in (self.continues, *self.followings.values(), *self.rows) if x is not None]


def as_value(array: LazyArray) -> Value:
    """Narrows the type of an array that a graph has built."""
    assert isinstance(array, Value)
    return array


def is_within(inner: Guard, outer: Guard) -> bool:
    """Returns whether each run that meets the first guard meets the second."""
    return inner[: len(outer)] == outer


def is_in_branch(guard: Guard) -> bool:
    """Returns whether a guard has a branch, and not only loops."""
    return any(not condition.loop for condition, _ in guard)


def _loops(stem: str, shape: Shape) -> dict[str, Index]:
    return {f"{stem}{axis}": extent for axis, extent in enumerate(shape) if extent != ONE}


def _variables(stem: str, shape: Shape) -> Indices:
    return tuple(ZERO if extent == ONE else index(f"{stem}{axis}") for axis, extent in enumerate(shape))


def loop_ranges(loops: Mapping[str, Index]) -> Ranges:
    """Returns the ranges of loops with these extents, and of the symbolic sizes in them."""
    sizes = sorted(frozenset().union(*(extent.variables for extent in loops.values())))
    return dict.fromkeys(sizes, (ZERO, index(MAX_SIZE))) | {name: (ZERO, n - 1) for name, n in loops.items()}


class Graph(ArrayBuilder):
    """Collects the values that operators define. Equal formulas become one value, and small constants are folded.

    Operators that are kernels in Python, such as a scatter, need a front end to `translate` them.
    """

    decides_clamps = True

    def __init__(
        self, target: Target | None = None, mode: FloatMode = DEFAULT_MODE, translate: Translator | None = None
    ) -> None:
        self.target = target
        self.mode = mode
        self.sizes: GraphSizes = GraphSizes()
        self._translate = translate
        self._clear()

    def _clear(self) -> None:
        self.values: dict[str, Value] = {}
        """Each value by its name."""
        self.shape_inputs: set[Value] = set()
        """The inputs whose elements have been compiled in."""
        self.checks: list[Value] = []
        """The values that are computed only to raise the error of a branch."""
        self.loops: list[GraphLoop] = []
        """Its native loops, each after those inside it."""
        self.guard: Guard = ()
        """The guard of the values that are being made."""
        self.label = ""
        self.operator = "copy"
        self._known: dict[object, Value] = {}
        self._checked_shapes: set[Shape] = set()
        self._routines: dict[object, Routine] = {}

    def build(self, fill: Callable[[], T]) -> T:
        """Calls a function that declares sizes and adds values, and again whenever two sizes turn out to be one."""
        while True:
            with suppress(SizesTied), self.building():
                return fill()
            self._clear()

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that takes back all later checks, loops and sizes. The later values must be dropped."""
        checks, loops, undo_sizes = len(self.checks), len(self.loops), self.sizes.checkpoint()

        def undo() -> None:
            del self.checks[checks:], self.loops[loops:]
            undo_sizes()

        return undo

    def add(self, key: object, extents: Extents, dtype: DType, **facts: Any) -> Value:
        """Adds a value, which without `facts` is an input. One with the same key, unless that is None, is reused."""
        if key in self._known and is_within(self.guard, self._known[key].guard):
            return self._known[key]
        shape = as_shape(extents)
        self._check_shape(shape)
        require(is_supported(dtype), f"the type {dtype} is not supported. The types are {', '.join(TYPE_NAMES)}")
        buffer = Buffer(f"v{len(self.values)}", dtype, shape)
        value = self.values[buffer.name] = Value(self.sizes, buffer, shape, self.label, self.operator, **facts)
        if not value.is_constant:
            value.guard = self.guard
        if key is not None:
            self._known[key] = value
        return value

    def _check_shape(self, shape: Shape) -> None:
        if shape in self._checked_shapes:
            return
        if any(extent.terms or extent.offset < 0 for extent in shape):
            problem = f"its result would have the shape {shape_text(shape)}"
            self.sizes.check(conjunction(at_least(extent, 0) for extent in shape), "range", problem)
        if math.prod(max(self.sizes.hint(extent), 1) for extent in shape) > _MAX_ELEMENTS:
            raise Error(f"the shape {shape_text(shape)} is too large")
        self._checked_shapes.add(shape)

    # What operators call

    def variables(self, shape: Shape, depths: Shape = ()) -> tuple[Indices, Indices]:
        """Returns `i0, i1, ...` and `k0, k1, ...`, with zero for each extent of 1."""
        return _variables("i", shape), _variables("k", depths)

    def define(self, shape: Shape, formula: Expr) -> Value:
        """Adds a value with a formula for each element."""
        return self._defined(shape, formula, None, ())

    def reduce(self, shape: Shape, formula: Expr, combiner: str, depths: Shape, unit_axes: Sequence[int]) -> Value:
        """Adds a reduction. One over a single term, or none, is a plain formula."""
        self._check_shape(depths)
        if ZERO in depths:
            return self.define(shape, starting_value(combiner, formula))
        return self._defined(shape, formula, combiner, depths) if _loops("k", depths) else self.define(shape, formula)

    def _defined(self, shape: Shape, formula: Expr, combiner: str | None, depths: Shape) -> Value:
        self._check_shape(shape)
        if ZERO in shape:
            return self._empty(shape, formula.dtype)
        loops = _loops("i", shape) | _loops("k", depths)
        ranges = {**self.sizes.ranges, **loop_ranges(loops)}
        formula = simplify(always_rounding(formula) if self.mode.strict else formula, ranges)
        self.sizes.check_loads(formula, loops)
        if isinstance(formula, Load) and not combiner:
            source = self.values[formula.buffer.name]
            if source.shape == shape and formula.indices == source.own:
                return source
        inputs = self.read_by(formula)
        terms = math.prod(map(self.sizes.hint, loops.values()))
        is_symbolic = any(extent.terms for extent in loops.values()) or not formula.variables <= loops.keys()
        is_foldable = not is_symbolic and (not combiner or terms <= _MAX_FOLDED_TERMS)
        if symbolic := self._size_arithmetic(shape, formula, combiner, depths, inputs):
            return self.of_sizes(shape, symbolic)
        value = self.add(
            (shape, formula, combiner, depths),
            shape,
            formula.dtype,
            formula=formula,
            combiner=combiner,
            depths=depths,
            is_constant=is_foldable and all(each.is_constant for each in inputs),
            is_unrounded=is_storage_only(formula.dtype) and has_excess_precision(self._reading_unrounded(formula)),
        )
        is_small = terms <= _FOLDED_AT_ONCE and all(each.array is not None for each in inputs)
        is_urgent = bool(self.guard) and can_fail(formula)  # the error would be the branch's
        if value.is_constant and (is_small or is_urgent) and not isinstance(formula, Const):
            folded = self.folded(value, self._numbers(shape))
            folded.folded_from = folded.folded_from or value
            return folded
        return value

    def _empty(self, shape: Shape, dtype: DType) -> Value:
        if any(extent.terms for extent in shape):
            return self.add((shape, dtype), shape, dtype, formula=const(0, dtype))
        return self.constant(np.empty(self._numbers(shape), dtype))

    def _size_arithmetic(
        self, shape: Shape, formula: Expr, combiner: str | None, depths: Shape, inputs: Sequence[Value]
    ) -> list[Expr] | None:
        """Computes the elements of a small value that depends on sizes, and on no other input."""
        if not (formula.variables & self.sizes.hints.keys() or any(x.symbolic_elements for x in inputs)):
            return None
        if any(n.terms for n in shape + depths) or math.prod(n.offset for n in shape + depths) > MAX_TERMS:
            return None
        if is_storage_only(formula.dtype) or not all(
            x.symbolic_elements or (x.is_constant and (x.array is not None or x.element_count <= MAX_TERMS))
            for x in inputs
        ):
            return None

        def read(name: str, at: Sequence[int]) -> Expr:
            source = self.values[name]
            if source.symbolic_elements:
                return source.symbolic_elements[raveled(as_shape(at), source.shape).offset]
            return const(self.elements(source)[tuple(at)], source.dtype)

        return folded_elements(formula, self._numbers(shape), combiner, self._numbers(depths), read, self.sizes)

    def of_sizes(self, extents: Extents, elements: Sequence[Expr]) -> Value:
        """Adds a small value whose elements, in row-major order, are expressions of the sizes."""
        shape = as_shape(extents)
        dtype = elements[0].dtype if elements else INT64
        if None not in (numbers := list(map(constant_value, elements))):
            return self.constant(np.array(numbers, dtype).reshape(self._numbers(shape)))
        formula = chosen_by(_variables("i", shape), shape, elements)
        return self.add((shape, formula), shape, dtype, formula=formula, symbolic_elements=elements)

    def stored(self, x: LazyArray) -> LazyArray:
        """Keeps a value from being inlined."""
        as_value(x).is_stored = True
        return x

    def precise(self, x: LazyArray) -> LazyArray:
        """Keeps the factors of a product from being rounded."""
        as_value(x).is_precise = True
        return x

    def note_nans(self, x: LazyArray, witness: LazyArray) -> None:
        """Keeps the witness with the value."""
        as_value(x).nan_witness = as_value(witness)

    def constant(self, array: Array) -> Value:
        """Adds a constant."""
        key = (array.shape, array.dtype, array.tobytes()) if array.size <= _FOLDED_AT_ONCE else None
        return self.add(key, array.shape, array.dtype, array=array, is_constant=True)

    def assemble(self, shape: Shape, dtype: DType, parts: Callable[[LazyArray], Sequence[ArrayAssignment]]) -> Value:
        """Adds the result of a routine that makes the assignments."""
        if ZERO in shape:
            return self.define(shape, const(0, dtype))
        result = self.add(None, shape, dtype)
        program, inputs = assignments_program(self.operator, result.buffer, parts(result))
        result.routine = Routine(self.sizes.declared_in(program), [self.values[x.name] for x in inputs], [result])
        is_known = all(x.is_constant for x in result.routine.inputs) and not any(extent.terms for extent in shape)
        is_small = result.element_count <= _FOLDED_AT_ONCE
        if isinstance(self.target, Gpu) and is_known and is_small and not is_float(dtype):
            return self.constant(self.elements(result))  # such as the positions that a mask is made of
        return result

    def run_loops(
        self, function: Callable[..., None], inputs: Sequence[LazyArray], outputs: Sequence[tuple[Shape, DType]]
    ) -> list[Value]:
        """Adds the outputs of a routine that is written in Python. Its sizes are those of its arrays."""
        assert self._translate
        kinds = [*((x.shape, x.dtype) for x in inputs), *outputs]
        stand_ins = [Tensor(tuple(map(self.sizes.hint, shape)), dtype) for shape, dtype in kinds]
        symbolic = [[axis for axis, extent in enumerate(shape) if extent.terms] for shape, _ in kinds]
        program = self._translate(function, stand_ins, symbolic)
        if (key := (program, *inputs, *outputs, self.guard)) not in self._routines:
            routine = self._routines[key] = Routine(program, list(map(as_value, inputs)), [])
            routine.outputs += (self.add(None, shape, dtype, routine=routine) for shape, dtype in outputs)
        return self._routines[key].outputs

    # Dependences

    def read_by(self, formula: Expr) -> list[Value]:
        """Returns the values that a formula reads."""
        return [self.values[name] for name in dict.fromkeys(load.buffer.name for load in find(Load, formula))]

    def inputs_of(self, value: Value) -> Sequence[Value]:
        """Returns the values that one is computed from directly."""
        if value.routine:
            return value.routine.inputs
        if loop := value.loop:
            return [loop.initials[value]] if value in loop.initials else loop.sources
        return () if value.formula is None else self.read_by(value.formula)

    def behind(self, roots: Sequence[Value], ends: Container[str] = ()) -> list[Value]:
        """Returns some values and all that they are computed from, in order. It stops at those named in `ends`."""
        inputs: dict[Value, Sequence[Value]] = {}
        pending = list(roots)
        while pending:
            if (value := pending.pop()) not in inputs:
                inputs[value] = () if value.name in ends else self.inputs_of(value)
                pending += inputs[value]
        # Values keep the order in which they were made, unless a pass has given an old one a new input.
        found: dict[Value, None] = {}
        pending = sorted(inputs, key=lambda value: -int(value.name[1:]))
        while pending:
            if missing := [value for value in inputs[pending[-1]] if value not in found]:
                pending += missing
            else:
                found[pending.pop()] = None
        return list(found)

    def readers(self, outputs: Sequence[Value]) -> Readers:
        """Returns the readers of all that some outputs are computed from."""
        found: Readers = {}
        for value in self.behind(outputs):
            found[value] = []
            for source in self.inputs_of(value):
                found[source].append(value)
        for value in outputs:
            found[value].append(None)
        return found

    def is_discrete(self, value: Value) -> bool:
        """Returns whether a value depends on no input but sizes and a few integers, which are likely to recur."""
        found = self.behind([value])
        if any(x.loop or (x.guard and x.variables & self.sizes.varying) for x in found):
            return False
        inputs = (x for x in found if x.is_input)
        return all(x.array is not None and x.array.size <= _MAX_DISCRETE and not is_float(x.dtype) for x in inputs)

    # Evaluating values while compiling

    def elements(self, value: Value, dtype: DType | None = None) -> Array:
        """Computes a value now. The inputs and the sizes that it depends on are then compiled in.

        An unrounded value may be asked for in float32.
        """
        arrays: dict[str, Array] = {}
        needed = self.behind([value])
        is_carried = any(x.loop and x in x.loop.initials for x in needed)
        require(not is_carried, "it needs a value that differs between iterations")
        self._compile_in([x for x in needed if x.is_input])
        for each in needed:
            if each.name not in arrays:
                arrays |= self.evaluate(each, arrays, self.sizes.specialized, interpret)
        return _converted(arrays[value.name], value.dtype if dtype is None else dtype)

    def extents(self, value: Value) -> list[Index]:
        """Returns the elements of an integer value. Those made of sizes stay symbolic, and others are compiled in."""
        found = [as_extent(element, self.sizes) for element in value.symbolic_elements or ()]
        return list(filter(None, found) if found and all(found) else as_shape(self.elements(value).ravel()))

    def numbers(self, value: Value) -> Array:
        """Returns the elements of a value, which the graph then requires of every run."""
        if value.symbolic_elements and not is_float(value.dtype):
            return np.array(list(map(fixed, self.extents(value))))
        return self.elements(value)

    def evaluate(
        self, value: Value, arrays: Mapping[str, Array], without_sizes: Callable[[Any], Any], run: Runner
    ) -> dict[str, Array]:
        """Computes a value from the arrays of its operands, and with it the other outputs of its routine."""

        def numbers(shape: Shape) -> tuple[int, ...]:
            return tuple((without_sizes(extent) if extent.terms else extent).offset for extent in shape)

        if self.is_skipped(value, arrays):
            return {value.name: np.zeros(numbers(value.shape), value.dtype)}
        if routine := value.routine:
            inputs = [np.array(_converted(arrays[x.name], x.dtype), order="C") for x in routine.inputs]
            outputs = {x.name: np.zeros(numbers(x.shape), x.dtype) for x in routine.outputs}
            given = routine.program.parameters[len(inputs) + len(outputs) :]
            run(routine.program, *inputs, *outputs.values(), *numbers(tuple(index(own.name) for own in given)))
            return outputs
        if value.loop and value in value.loop.initials:  # the hints are those of the first iteration
            return {value.name: arrays[value.loop.initials[value].name]}
        if value.formula is None:
            require(value.array is not None, f"{_DEPENDS} {value.label}, so that must be an array")
            return {value.name: np.asarray(value.array)}
        formula = self._reading_unrounded(without_sizes(value.formula))
        formula = without_narrowing(cast_to(FLOAT32, formula) if value.is_unrounded else formula)
        return {value.name: evaluated(formula, numbers(value.shape), value.combiner, numbers(value.depths), arrays)}

    def is_skipped(self, value: Value, arrays: Mapping[str, Array]) -> bool:
        """Returns whether a value is in a branch that some conditions rule out."""
        return any(own.name in arrays and bool(arrays[own.name]) != wanted for own, wanted in value.guard)

    def folded(self, value: Value, shape: tuple[int, ...]) -> Value:
        """Adds a constant with the elements of a value, which stay unrounded if they are."""
        array = self.elements(value, FLOAT32 if value.is_unrounded else None).reshape(shape)
        rounded = _converted(array, value.dtype)
        if not value.is_unrounded or np.array_equal(array, rounded):
            return self.constant(rounded)
        key = (shape, value.dtype, "unrounded", array.tobytes())
        return self.add(key, shape, value.dtype, array=array, is_constant=True, is_unrounded=True)

    def _numbers(self, shape: Shape) -> tuple[int, ...]:
        return tuple((self.sizes.specialized(extent) if extent.terms else extent).offset for extent in shape)

    def _reading_unrounded(self, formula: Expr) -> Expr:
        """Rewrites a formula's loads to show which 16-bit operands are known in float32."""
        names = {value.name for value in self.read_by(formula) if value.is_unrounded}
        return with_wide_loads(formula, names) if names else formula

    def _compile_in(self, inputs: Sequence[Value]) -> None:
        for each in inputs:
            require(each.element_count <= MAX_COMPILED_IN, f"{_DEPENDS} {each.label}, which has too many to compile in")
        self.shape_inputs.update(inputs)


def _converted(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)


def current_graph() -> Graph:
    """Returns the graph that is being built."""
    graph = current_builder()
    assert isinstance(graph, Graph)
    return graph
