"""Finds hints for the sizes that a native loop decides, such as the number of its iterations.

Running a loop while compiling is slow, so such a hint is first a guess. If anything turns out to depend on it, the
graph is built again with the true one.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import numpy as np

from tilewright.errors import Error, require
from tilewright.graph.measuring import MeasuringGraph
from tilewright.graph.samples import Samples
from tilewright.graph.sizes import GraphSizes
from tilewright.graph.values import GraphLoop, Runner, Value
from tilewright.ir.arguments import Array
from tilewright.ir.index import Index, index
from tilewright.ir.substitute import substitute

T = TypeVar("T")

_GUESS = 2


class _NeedsTrueHints(Exception):
    """Says that a value is to be computed from a size that is only a guess."""


class LoopingGraph(MeasuringGraph):
    """A model's graph that may have native loops."""

    _may_guess = True

    def _clear(self) -> None:
        super()._clear()
        self._guessed: set[str] = set()

    def build(self, fill: Callable[[], T]) -> T:
        """Builds the graph with guesses, and again without them if they have had any effect."""
        found = dict(self.found)
        try:
            result = super().build(fill)
            if not any(claim.variables & self._guessed for claim in self.sizes.requirements):
                return result
        except (Error, _NeedsTrueHints):
            if not self._guessed:
                raise
        self._may_guess = False
        self.found = found
        self.sizes = GraphSizes()
        self.samples = Samples(self, self.samples.run)
        self._clear()
        return super().build(fill)

    @contextmanager
    def inside_loop(self) -> Iterator[str]:
        """Yields the name of a loop's counter. The sizes that are measured meanwhile are known only in that loop."""
        counter = self.new_name()
        require(counter not in self.found, "its iterations need different kernels")
        outer = self._names, dict(self._measured), dict(self._elements)
        self._names = (f"{counter}_{n}" for n in count())
        try:
            yield counter
        finally:
            self._names, self._measured, self._elements = outer

    def sizes_after(self, loop: GraphLoop, inner: Sequence[str]) -> dict[str, Index]:
        """Declares sizes for the last values of some of a loop's own."""
        loop.final_sizes = {f"{loop.counter}_0{n}": own for n, own in enumerate(inner)}
        unknown = loop.final_sizes.keys() - self.found.keys()
        if self._may_guess:
            self._guessed |= unknown
        elif unknown:
            arrays = {source.name: self.samples.of(source) for source in loop.sources}
            last = self._run_loop(loop, arrays, self.sizes.at_hints, self.samples.run_routine)
            self.found |= {name: int(last[name]) for name in unknown}
        pairs = loop.final_sizes.items()
        return {own: self.sizes.measure(name, self.found.get(name, _GUESS), None) for name, own in pairs}

    def evaluate(
        self, value: Value, arrays: Mapping[str, Array], without_sizes: Callable[[Any], Any], run: Runner
    ) -> dict[str, Array]:
        """Also computes the results of a loop, with the sizes that it decides."""
        if value.variables & self._guessed:
            raise _NeedsTrueHints
        if value.loop and value in value.loop.results and not self.is_skipped(value, arrays):
            return self._run_loop(value.loop, arrays, without_sizes, run)
        return super().evaluate(value, arrays, without_sizes, run)

    def _run_loop(
        self, loop: GraphLoop, arrays: Mapping[str, Array], without_sizes: Callable[[Any], Any], run: Runner
    ) -> dict[str, Array]:
        sizes = {name: without_sizes(first) for name, (first, _) in loop.recurrences.items()}
        sizes[loop.counter] = index(0)
        measures = {x.name: name for name, x in self.sizes.measured.items() if x is not None}

        def in_iteration(node: Any) -> Any:
            return without_sizes(substitute(node, sizes))

        limit = np.inf if loop.limit is None else without_sizes(loop.limit).offset
        goes = loop.starts is None or arrays[loop.starts.name]
        state = {current.name: arrays[initial.name] for current, initial in loop.initials.items()}
        rows: list[list[Array]] = []
        while goes and len(rows) < limit:
            known = ChainMap(state, dict(arrays))
            for value in (value for value in loop.body if value.name not in known):
                for name, array in self.evaluate(value, known, in_iteration, run).items():
                    known[name] = array
                    if (size := measures.get(name, name)) in loop.inner_sizes:
                        sizes[size] = index(int(array))
            rows.append([known[row.name] for row in loop.rows])
            goes = loop.continues is None or known[loop.continues.name]
            state = {current.name: known[following.name] for current, following in loop.followings.items()}
            sizes |= {name: in_iteration(then) for name, (_, then) in loop.recurrences.items()}
            sizes[loop.counter] = index(len(rows))
        shapes = ([len(rows), *(without_sizes(extent).offset for extent in row.shape)] for row in loop.rows)
        stacks = (np.reshape([own[n] for own in rows], shape) for n, shape in enumerate(shapes))
        results = {
            x.name: np.asarray(y, x.dtype) for x, y in zip(loop.results, (*state.values(), *stacks), strict=False)
        }
        return results | {name: np.array(sizes[own].offset) for name, own in loop.final_sizes.items()}
