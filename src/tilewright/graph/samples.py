"""Computes values of a graph in the call that is being compiled, to find the sizes that depend on data."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilewright.graph.values import Graph, Runner, Value
from tilewright.ir.arguments import Array
from tilewright.ir.interpreter import interpret
from tilewright.ir.program import Program

_SMALL = 1 << 10
"""An array of up to so many elements is never dropped."""
_MAX_INTERPRETED = 128
"""Loops over more elements take longer to interpret than to compile."""


class Samples:
    """Evaluates each value about once, however many sizes depend on it, and keeps only what later ones may need."""

    def __init__(self, graph: Graph, run: Runner) -> None:
        self._graph = graph
        self.run = run
        self._arrays: dict[str, Array] = {}
        self._scope: Mapping[str, object] = {}
        self._is_wanted: Callable[[str], bool] = bool
        self._by_name: dict[str, Array] = {}
        """What earlier builds of the graph have computed, by the model's names."""

    def watch(self, scope: Mapping[str, object], is_wanted: Callable[[str], bool]) -> None:
        """Follows a new build of the graph. `is_wanted` says whether a name in `scope` is still to be read."""
        self._by_name |= {name: self._arrays[x.name] for name, x in self._named() if x.name in self._arrays}
        self._arrays = {}
        self._scope = scope
        self._is_wanted = is_wanted

    def of(self, value: Value) -> Array:
        """Returns a value's elements. Nothing is compiled in."""
        graph = self._graph
        arrays = self._arrays
        wanted = {name: x for name, x in self._named() if self._is_wanted(name)}
        arrays |= {x.name: self._by_name.pop(name) for name, x in wanted.items() if name in self._by_name}
        pending = [x for x in graph.behind([value], arrays) if x.name not in arrays]
        known = {*arrays, *(x.name for x in pending)}
        uses = Counter(x.name for x in graph.behind([value, *wanted.values()], known))
        uses.update(source.name for x in pending for source in graph.inputs_of(x))
        self._drop(name for name in list(arrays) if not uses[name])
        for each in pending:
            if each.name not in arrays:
                arrays |= graph.evaluate(each, arrays, graph.sizes.at_hints, self.run_routine)
            sources = [source.name for source in graph.inputs_of(each)]
            uses.subtract(sources)
            self._drop(name for name in sources if not uses[name])
        return arrays[value.name]

    def _named(self) -> Iterable[tuple[str, Value]]:
        return ((name, x) for name, x in self._scope.items() if isinstance(x, Value))

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._arrays and self._arrays[name].size > _SMALL:
                del self._arrays[name]

    def run_routine(self, program: Program, *arguments: Any) -> None:
        """Runs a routine, which is compiled unless its arrays are small."""
        is_small = sum(each.size for each in arguments[: len(program.inputs)]) <= _MAX_INTERPRETED
        (interpret if is_small else self.run)(program, *arguments)
