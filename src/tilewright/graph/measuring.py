"""Sizes that depend on data. A kernel computes each as a scalar, which a run reads before it goes on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count

import numpy as np

from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.shapes import as_shape, raveled
from tilewright.arrays.terms import Term, number, where
from tilewright.errors import require
from tilewright.graph.branches import NeedsOutcome
from tilewright.graph.samples import Samples
from tilewright.graph.size_arithmetic import MAX_TERMS, as_extent, folded_elements
from tilewright.graph.sizes import measured_name
from tilewright.graph.values import MAX_COMPILED_IN, Graph, Guard, Runner, Translator, Value, is_in_branch
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import BOOL, INT64, is_float, is_integer
from tilewright.ir.expr import Load, at_least, cast_to, const, constant_value, distinct_loads
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.index import Atom, Expr, Index, index, of_atom
from tilewright.ir.program import MAX_SIZE
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target

_MAX_DEPTH = 16
"""How many steps of integer arithmetic are followed back to the numbers that they start from."""
_MAX_SETTING_WORK = 1 << 16
"""What takes more evaluations of formulas is data, and no setting."""


class MeasuringGraph(Graph):
    """A model's graph, in which integers that are computed from data can be sizes.

    The `changing` inputs, by their labels, are not compiled in for the sake of a size. The hint of each size is its
    value in the call that is being compiled, which is computed unless a run has `found` it.
    """

    def __init__(
        self,
        target: Target,
        mode: FloatMode,
        translate: Translator,
        run: Runner,
        changing: Collection[str],
        found: Mapping[str, int],
    ) -> None:
        super().__init__(target, mode, translate)
        self.samples = Samples(self, run)
        self._changing = changing
        self.found = dict(found)

    def _clear(self) -> None:
        super()._clear()
        self.start_node(0)
        self._measured: dict[tuple[Guard, Expr], Index] = {}
        """Each size, by the guard under which it holds its value."""
        self._elements: dict[tuple[Guard, Value, tuple[int, ...]], Expr] = {}

    def start_node(self, position: int) -> None:
        """Names the next sizes after a node's position, so that they keep their names when the graph is built again."""
        self.position = position
        self._names = (measured_name(position, n) for n in count())

    def new_name(self) -> str:
        """Returns the name of another size."""
        return next(self._names)

    def checkpoint(self) -> Callable[[], None]:
        """Also forgets what has been measured since."""
        undo_rest, measured, elements = super().checkpoint(), dict(self._measured), dict(self._elements)

        def undo() -> None:
            undo_rest()
            self._measured, self._elements = dict(measured), dict(elements)

        return undo

    def measured(self, x: LazyArray) -> Index:
        """Returns the only element of an integer value as a size, or as a negated one."""
        return self._measure(x[[0] * x.rank].astype(INT64))

    def extents(self, value: Value) -> list[Index]:
        """Returns the elements of an integer value, each as an expression of sizes."""
        if value.is_constant or is_float(value.dtype) or value.element_count > MAX_TERMS:
            return super().extents(value)
        elements = (self._element(value, at, _MAX_DEPTH) for at in np.ndindex(value.fixed_shape))
        return list(map(self._extent, elements))

    def _extent(self, element: Expr) -> Index:
        """Converts an element to an index.

        A minimum or a maximum of a measured size becomes a size too. Each would double the cases for the solver.
        """
        extent = as_extent(element, self.sizes)
        if extent is None:
            return self._measure(Term(element).astype(INT64))

        def plain(atom: Atom) -> Index | None:
            if isinstance(atom, str) or atom.form not in ("min", "max") or not self.sizes.are_measured(of_atom(atom)):
                return None
            size = self._measure(Term(of_atom(atom)))
            for bound in atom.indices:
                self.sizes.assume(at_least(bound, size) if atom.form == "min" else at_least(size, bound))
            return size

        return extent.replace_atoms(plain)

    def numbers(self, value: Value) -> Array:
        """Returns the elements of a value, which the graph then requires of every run.

        Computed integers are checked when they are known, so that the inputs behind them may change.
        """
        is_data = not (value.is_constant or value.symbolic_elements or self._is_given(value))
        if not is_data or is_float(value.dtype) or value.element_count > MAX_TERMS:
            return super().numbers(value)
        shape = value.fixed_shape
        found = [self._pinned(self._integer(value[at])) for at in np.ndindex(shape)]
        return np.array(found).astype(value.dtype).reshape(shape)

    def _is_given(self, value: Value) -> bool:
        """Returns whether a value is an input or a view of one."""
        while isinstance(value.formula, Load) and not value.combiner and len(self.inputs_of(value)) == 1:
            (value,) = self.inputs_of(value)
        return value.is_input

    def _pinned(self, extent: Index) -> int:
        """Requires an extent's hint by two bounds, since an equation would start building again."""
        require(not self._is_inner(extent), "it needs a number that may differ between iterations")
        hint = self.sizes.hint(extent)
        self.sizes.assume(at_least(extent, hint))
        self.sizes.assume(at_least(hint, extent))
        return hint

    def _is_inner(self, extent: Index) -> bool:
        """Returns whether an extent is found anew in each iteration of a loop."""
        scalars = (self.sizes.measured.get(name) for name in extent.variables)
        return any(scalar.guard for scalar in scalars if scalar is not None)

    # Following integer arithmetic, so that `k` and `k + 1` are expressions of one size

    def _element(self, value: Value, at: Sequence[int], depth: int) -> Expr:
        """Returns one element of a value as an expression of sizes."""
        if value.symbolic_elements:
            return value.symbolic_elements[raveled(as_shape(at), value.shape).offset]
        if value.is_constant:
            return const(self.elements(value)[tuple(at)], value.dtype)
        if (key := (self.guard, value, tuple(at))) not in self._elements:
            folded = None
            if self._is_arithmetic(value, depth):

                def read(name: str, place: Sequence[int]) -> Expr:
                    return self._element(self.values[name], place, depth - 1)

                folded = folded_elements(value.at(as_shape(at)), (), None, (), read, self.sizes)
            self._elements[key] = folded[0] if folded else cast_to(value.dtype, self._integer(value[at]))
        return self._elements[key]

    def _is_arithmetic(self, value: Value, depth: int) -> bool:
        """Returns whether a value's formula reads only integers, and tests on such, at known places."""
        if value.formula is None or value.combiner or not depth:
            return False
        places = (place for load in distinct_loads(value.formula) for place in load.indices)
        if any(not x.is_constant for place in places for x in self.read_by(place)):
            return False
        return all(
            not is_in_branch(x.guard)
            and not x.size.terms
            and (is_integer(x.dtype) or (x.dtype == BOOL and self._is_arithmetic(x, depth - 1)))
            for x in self.inputs_of(value)
            if not x.is_constant and not x.symbolic_elements
        )

    # Single integers

    def _integer(self, term: Term) -> Index:
        """Compiles a setting in, and measures any other integer."""
        wide = term.astype(INT64)
        if self._is_setting(wide.expr):
            return index(int(self.elements(self._scalar(wide))))
        return self._measure(wide)

    def _is_setting(self, expr: Expr) -> bool:
        """Returns whether a number follows with little work from small inputs that have not changed so far."""
        work = 0
        pending = self.read_by(expr)
        seen = set(pending)
        while pending:
            value = pending.pop()
            work += 0 if value.is_constant else value.instances
            is_symbolic = value.size.terms or (value.formula and value.formula.variables & self.sizes.hints.keys())
            is_changing = value.label in self._changing or value.element_count > MAX_COMPILED_IN
            if is_symbolic or value.loop or work > _MAX_SETTING_WORK or (value.is_input and is_changing):
                return False
            pending += (x for x in self.inputs_of(value) if x not in seen)
            seen.update(self.inputs_of(value))
        return not expr.variables

    def _scalar(self, term: Term) -> Value:
        return self.add(None, (), INT64, formula=term.expr)

    def _measure(self, term: Term) -> Index:
        name = self.new_name()
        keys = [(self.guard[:depth], term.expr) for depth in range(len(self.guard) + 1)]
        if not any(key in self._measured for key in keys):
            self._measured[keys[-1]] = self._new_size(name, term)
        return next(self._measured[key] for key in keys if key in self._measured)

    def _new_size(self, name: str, term: Term) -> Index:
        scalar = self._scalar(term)
        if constant_value(term.expr) is not None:
            return index(int(self.elements(scalar)))
        if self.guard and not self.guard[-1][0].loop:
            return self._size_in_branch(name, term)
        if is_in_branch(self.guard):
            raise NeedsOutcome
        if name not in self.found:
            self.found[name] = int(self.samples.of(scalar))
        hint = self.found[name]
        if abs(hint) > MAX_SIZE:  # such as the end of a slice that has none
            self._pinned(self._measure(term.apply("eq", number(hint, INT64)).astype(INT64)))
            return index(hint)
        if hint < 0:
            return -self._measure(-term)
        size = self.sizes.measure(name, hint, scalar)
        # An accelerator's kernels take no sizes, so each value gets a variant of the model.
        return index(self._pinned(size)) if isinstance(self.target, Accelerator) else size

    def _size_in_branch(self, name: str, term: Term) -> Index:
        """Measures a size outside the innermost branch, as zero if that is not taken."""
        guard = self.guard
        condition, wanted = guard[-1]
        inner = self._scalar(term)[()]
        self.guard = guard[:-1]
        try:
            return self._new_size(name, where(condition[[0] * condition.rank].apply("eq", wanted), inner, 0))
        finally:
            self.guard = guard
