"""Builds loops whose body is compiled once, and which a chain runs natively.

The values of a body have the loop's marker in their guard. The iteration's number is a size, and so is each extent that
changes from one iteration to the next, unless it grows by the same amount each time.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.shapes import Shape, replaced
from tilewright.auto.fusion.policy import is_view
from tilewright.errors import Error, require
from tilewright.graph.branches import NeedsOutcome
from tilewright.graph.loop_hints import LoopingGraph
from tilewright.graph.values import Graph, GraphLoop, Value, as_value, current_graph, is_in_branch, is_within
from tilewright.ir.conditions import holds_at
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import TRUE, at_least, less
from tilewright.ir.index import ZERO, Index, greatest, index
from tilewright.ir.substitute import substitute
from tilewright.targets.accelerator import Accelerator

MAX_UNROLLED = 1000
_SHORT = 4
"""So few iterations are better unrolled, since kernels then fuse across them."""

CarriedAxis = tuple[int, int]
"""The position of a carried value, and one of its axes."""


@dataclass(frozen=True)
class Iteration:
    """Holds what a loop's body gives."""

    continues: LazyArray | None
    state: Sequence[LazyArray]
    rows: Sequence[LazyArray]


Body = Callable[[Index, Sequence[LazyArray]], Iteration]
"""Builds a loop's body, given the iteration's number and the values that are carried into it."""


@dataclass(frozen=True)
class _Hypothesis:
    """Says how the carried values change. A body is built for one, and confirms it or suggests the next."""

    unchanged: Collection[int] = ()
    """The positions of those that each iteration passes on as they are."""
    increments: Mapping[CarriedAxis, Index] = field(default_factory=dict)
    classes: Mapping[CarriedAxis, Hashable] = field(default_factory=dict)
    """The axes that change in any other way. Those of one class share a size."""


def native_loop(
    body: Body, limit: Index | None, starts: LazyArray | None, state: Sequence[LazyArray]
) -> list[LazyArray] | None:
    """Returns what a loop carries in the end, followed by its stacked rows, or None if it is better unrolled.

    The `limit` must be positive at the hints. An `Error` says why one body cannot serve all iterations.
    """
    graph = current_graph()
    assert isinstance(graph, LoopingGraph)
    require(not isinstance(graph.target, Accelerator), "an accelerator's kernels take no sizes")
    undo = graph.checkpoint()
    hypothesis = _Hypothesis()
    try:
        while True:
            with graph.inside_loop() as counter:
                trial = _Trial(graph, counter, hypothesis, limit, starts, list(map(as_value, state)))
                trial.build(body)
            if (hypothesis := trial.revised()) == trial.hypothesis and not trial.is_better_unrolled():
                return trial.finish()
            undo()
            if hypothesis == trial.hypothesis:
                return None
    except Error:
        undo()
        raise


class _Trial:
    """Builds a loop under one hypothesis. It raises an `Error` if the loop cannot be native."""

    def __init__(
        self,
        graph: LoopingGraph,
        counter: str,
        hypothesis: _Hypothesis,
        limit: Index | None,
        starts: LazyArray | None,
        state: Sequence[Value],
    ) -> None:
        self.hypothesis = hypothesis
        self._graph = graph
        self._state = state
        self._initials = {n: _addressable(x) for n, x in enumerate(state) if n not in hypothesis.unchanged}
        self._outer_sizes = set(graph.sizes.hints)
        self._loop = GraphLoop(graph.add(None, (), BOOL), counter, limit, _condition(starts, _addressable))
        self._loop.marker.loop = self._loop
        self._names = {key: graph.new_name() for key in dict.fromkeys(hypothesis.classes.values())}
        self._followings: dict[int, Value] = {}

    def build(self, body: Body) -> None:
        """Adds the values of the body."""
        graph, loop = self._graph, self._loop
        counter = graph.sizes.vary(loop.counter, 0)
        if loop.limit is not None:
            graph.sizes.assume(less(counter, loop.limit))
        for (n, axis), key in self.hypothesis.classes.items():
            graph.sizes.vary(self._names[key], graph.sizes.hint(self._state[n].shape[axis]))
        outer = graph.guard
        graph.guard = (*outer, (loop.marker, True))
        try:
            self._currents = {n: graph.add(None, self._shape(n), x.dtype, loop=loop) for n, x in self._initials.items()}
            loop.initials = {current: self._initials[n] for n, current in self._currents.items()}
            given = [self._currents.get(n, x) for n, x in enumerate(self._state)]
            iteration = body(counter, given)
            self._passed = [n for n, (x, y) in enumerate(zip(given, iteration.state, strict=True)) if x is y]
            self._followings = {n: self._computed_here(iteration.state[n]) for n in self._initials}
            for n, following in self._followings.items():
                require((following.rank, following.dtype) == (given[n].rank, given[n].dtype), "its state changes kind")
            loop.rows = list(map(self._computed_here, iteration.rows))
            loop.continues = _condition(iteration.continues, self._computed_here)
        finally:
            graph.guard = outer
        loop.inner_sizes = graph.sizes.hints.keys() - self._outer_sizes
        graph.sizes.ended |= loop.inner_sizes
        self._complete()

    def revised(self) -> _Hypothesis:
        """Returns the hypothesis if the body confirms it, and otherwise a better one."""
        old = self.hypothesis
        require(set(old.unchanged) <= set(self._passed), "a carried value changes only at times")
        ends: dict[CarriedAxis, tuple[Index, Index]] = {}
        for n, following in self._followings.items():
            current = self._currents[n]
            ends |= {(n, axis): pair for axis, pair in enumerate(zip(current.shape, following.shape, strict=True))}
        step = {self._loop.counter: index(self._loop.counter) + 1}
        wrong = [key for key, (now, then) in ends.items() if key not in old.classes and substitute(now, step) != then]
        unchanged = sorted(self._passed)
        increments = {key: ends[key][1] - ends[key][0] for key in wrong}
        is_steady = all(each.variables <= self._outer_sizes for each in increments.values())
        if not old.classes and (not wrong or (is_steady and not old.increments)):
            return replace(old, unchanged=unchanged, increments=old.increments or increments)
        changing = sorted({*old.classes, *old.increments, *wrong})
        kinds = [(old.classes.get(key, self._state[key[0]].shape[key[1]]), ends[key][1]) for key in changing]
        classes = {key: kinds.index(kind) for key, kind in zip(changing, kinds, strict=True)}
        return _Hypothesis(unchanged, classes=classes)

    def is_better_unrolled(self) -> bool:
        """Says whether a loop of fixed length is short, can be computed while compiling, or fuses into one kernel."""
        loop = self._loop
        if loop.limit is None or loop.limit.terms or not loop.is_counted:
            return False
        others = (x for x in loop.sources if x not in loop.initials.values())  # those may be copies of constants
        is_constant = all(x.is_constant for x in (*self._state, *others))
        is_pointwise = all(x.formula is not None and not x.combiner for x in loop.body if x not in loop.initials)
        fuses = is_pointwise and not loop.rows and loop.inner_sizes == {loop.counter}
        return loop.limit.offset <= (MAX_UNROLLED if is_constant or fuses else _SHORT)

    def finish(self) -> list[LazyArray]:
        """Adds the loop to the graph, and returns its results."""
        graph, loop = self._graph, self._loop
        require(loop.limit is not None or loop.continues is not None, "it never ends")
        require(all(x.size.variables <= self._outer_sizes for x in loop.rows), "its rows differ in shape")
        self._check_later_iterations()
        extents = [extent for x in self._currents.values() for extent in x.shape]
        wanted = {loop.counter} if loop.rows else set()
        wanted |= loop.inner_sizes.intersection(name for extent in extents for name in extent.variables)
        final = {}
        if loop.is_counted and loop.limit is not None:
            final[loop.counter] = loop.limit if graph.sizes.proves(at_least(loop.limit, 0)) else greatest(loop.limit, 0)
        if unknown := sorted(wanted - final.keys()):
            if is_in_branch(graph.guard):
                raise NeedsOutcome
            final |= graph.sizes_after(loop, unknown)
        shapes = [tuple(substitute(extent, final) for extent in x.shape) for x in self._currents.values()]
        shapes += ((final[loop.counter], *x.shape) for x in loop.rows)
        kinds = zip(shapes, (*self._currents.values(), *loop.rows), strict=True)
        loop.results = [graph.add(None, shape, x.dtype, loop=loop) for shape, x in kinds]
        graph.loops.append(loop)
        rest = iter(loop.results)
        return [*(next(rest) if n in self._currents else x for n, x in enumerate(self._state)), *rest]

    def _shape(self, position: int) -> Shape:
        shape = self._state[position].shape
        for axis, extent in enumerate(shape):
            if (key := (position, axis)) in self.hypothesis.classes:
                shape = replaced(shape, axis, index(self._names[self.hypothesis.classes[key]]))
            else:
                growth = index(self._loop.counter) * self.hypothesis.increments.get(key, ZERO)
                shape = replaced(shape, axis, extent + growth)
        return shape

    def _computed_here(self, x: LazyArray) -> Value:
        """Returns a value that one of the body's own kernels writes, which may be a copy."""
        value = as_value(x)
        return value if value.guard == self._graph.guard and not value.loop else _copy(value)

    def _complete(self) -> None:
        """Tells the loop what it carries, and which values are its own."""
        graph, loop = self._graph, self._loop
        loop.followings = {current: self._followings[n] for n, current in self._currents.items()}
        for (n, axis), key in self.hypothesis.classes.items():
            loop.recurrences[self._names[key]] = self._state[n].shape[axis], self._followings[n].shape[axis]
        scalars = (x for name, x in graph.sizes.measured.items() if name in loop.inner_sizes and x is not None)
        nested = (x for inner in graph.loops if inner.marker.guard == loop.guard for x in inner.results)
        found = graph.behind([*loop.ends, *scalars, *nested])
        loop.body = [x for x in found if is_within(x.guard, loop.guard)]
        reads = (x for value in loop.body for x in graph.inputs_of(value) if not is_within(x.guard, loop.guard))
        loop.sources = list(dict.fromkeys((*loop.beginnings, *reads)))

    def _check_later_iterations(self) -> None:
        """Tries the requirements on the second and the last iteration. The hints are those of the first."""
        sizes, loop = self._graph.sizes, self._loop
        count = None if loop.limit is None else sizes.hint(loop.limit)
        later = [{loop.counter: 1} | {name: sizes.hint(then) for name, (_, then) in loop.recurrences.items()}]
        if count and loop.is_counted and not loop.recurrences:
            later.append({loop.counter: count - 1})
        foreseen = self._outer_sizes | later[0].keys()
        claims = [claim for claim in sizes.requirements if claim.variables <= foreseen]
        holds = (holds_at(claim, sizes.hints | values) for values in later for claim in claims)
        require(count == 1 or all(holds), "its iterations need different kernels")


def _copy(value: Value) -> Value:
    return current_graph().add(None, value.shape, value.dtype, formula=value.element(value.own))


def _addressable(x: LazyArray) -> Value:
    """Returns a value that a run has in its memory, which a constant is not."""
    value = as_value(x)
    return _copy(value) if value.is_constant else value


def _condition(x: LazyArray | None, stored: Callable[[LazyArray], Value]) -> Value | None:
    """Returns a loop's condition as a value that a chain can read, or None if it always holds."""
    if x is None:
        return None
    value = as_value(x)
    require(value.dtype == BOOL and not value.axes, "its condition must be one bool")
    return None if value.element(value.own) == TRUE else stored(value)


def invariant_values(graph: Graph) -> Iterator[Value]:
    """Yields what the loops read that is the same in each iteration, unless it costs nothing to inline."""
    for loop in graph.loops:
        changing: set[Value] = set()
        for value in loop.body:
            if value.loop or value.variables & loop.inner_sizes or changing.intersection(graph.inputs_of(value)):
                changing.add(value)
        pending = [x for value in loop.body if value in changing for x in graph.inputs_of(value) if x not in changing]
        for value in pending:
            if value.is_constant or value.formula is None:
                continue
            if value.combiner or (value.axes and not is_view(value.formula)):
                yield value
            else:
                pending += (x for x in graph.inputs_of(value) if x not in pending)
