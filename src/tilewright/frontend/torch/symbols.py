"""Turns the symbolic numbers of Dynamo's graphs, which are expressions of SymPy, into a graph's sizes and inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from tilewright.arrays.lazy import compute
from tilewright.arrays.shapes import Shape, decide, fixed, same_extent
from tilewright.arrays.terms import number
from tilewright.frontend.torch.registry import OpenNumber
from tilewright.graph.values import Value, current_graph
from tilewright.ir.dtypes import BOOL, FLOAT64, INT64, DType
from tilewright.ir.expr import at_least
from tilewright.ir.index import ZERO, Index, evaluate, greatest, index, least, product
from tilewright.ir.program import MAX_SIZE

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
Evaluator = Callable[..., list[Any]]
"""Computes some expressions from the values of the symbols."""

_MEASURES = torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default


def is_number(node: Node) -> bool:
    """Returns whether a node's result is a number."""
    return isinstance(node.meta.get("val"), Symbolic | int | float)


def expression_of(given: Any) -> sympy.Basic:
    """Returns the expression of a number or a shape."""
    if isinstance(given, torch.Size):
        return sympy.Tuple(*map(expression_of, given))
    return given.node.expr if isinstance(given, Symbolic) else sympy.sympify(given)


def evaluator(symbols: Iterable[sympy.Symbol], expressions: Iterable[sympy.Basic]) -> Evaluator:
    """Compiles expressions into a function of Python, as Dynamo does for its guards."""
    body = ", ".join(map(PythonPrinter().doprint, expressions))
    found: Evaluator = eval(f"lambda {', '.join(map(str, symbols))}: [{body}]", dict(SYMPY_INTERP))
    return found


def symbols_in(example: Any) -> set[sympy.Symbol]:
    """Returns the symbols of a number, or of the shapes of some tensors."""
    if isinstance(example, torch.Tensor):
        return set() if example.is_nested else symbols_in(example.shape)
    if isinstance(example, tuple | list):
        return set().union(*map(symbols_in, example))
    return set(example.node.expr.free_symbols) if isinstance(example, Symbolic) else set()


@dataclass(frozen=True)
class SymbolSource:
    """Says where a symbol gets its value."""

    node: Node
    place: tuple[int, int] | None
    """The rank and the axis of the first tensor that has it as an extent."""


Sources = Mapping[sympy.Symbol, SymbolSource]


def find_symbols(graph: torch.fx.Graph) -> Sources:
    """Gives each symbol a node, and computes other extents from those, so that no tensor is made to be measured."""
    nodes = dict[sympy.Symbol, Node]()
    places = dict[sympy.Symbol, tuple[int, int]]()
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in sorted(graph.nodes, key=lambda node: not (node.op == "placeholder" and is_number(node))):
        example = node.meta.get("val")
        if not symbols_in(example):
            continue
        if isinstance(example, Symbolic):
            expression = expression_of(example)
            if node.target in _MEASURES and expression.free_symbols <= nodes.keys():
                _compute_from_symbols(node, expression, nodes)
            elif expression.is_Symbol and not (node.args and all(map(is_number, node.all_input_nodes))):
                nodes.setdefault(expression, node)
        for axis, extent in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
            if (symbol := expression_of(extent)).is_Symbol:
                places.setdefault(symbol, (example.ndim, axis))
                if symbol not in nodes:
                    with graph.inserting_before(first_call if node.op == "placeholder" else node.next):
                        nodes[symbol] = graph.call_function(torch.ops.aten.sym_size.int, (node, axis))
                    nodes[symbol].meta["val"] = extent
    return {symbol: SymbolSource(node, places.get(symbol)) for symbol, node in nodes.items()}


def _compute_from_symbols(node: Node, expression: sympy.Basic, nodes: Mapping[sympy.Symbol, Node]) -> None:
    symbols = list(expression.free_symbols)
    function = evaluator(symbols, [expression])
    node.target = lambda *values: function(*values)[0]
    node.args = tuple(nodes[symbol] for symbol in symbols)


@dataclass(frozen=True)
class NumberBinding:
    """Finds the sizes of a network, and the inputs that are numbers, from the values of the symbols."""

    integers: Evaluator
    indices: Sequence[Index]
    """What the network takes each of the integers for."""
    origins: Mapping[str, tuple[int, int]]
    """For each size, the position of an integer, and the sign that makes it the size."""
    pinned: Evaluator
    pinned_text: str
    """The values that are compiled in. Text tells zeros apart, and takes NaN for equal to itself."""
    operands: Evaluator
    operand_types: Sequence[DType]

    def inputs(self, numbers: Sequence[Any]) -> list[Any]:
        """Returns the arrays for the `inputs` of `Symbols`."""
        return list(map(np.array, self.operands(*numbers), self.operand_types))

    def sizes(self, numbers: Sequence[Any]) -> tuple[int, ...] | None:
        """Returns the sizes, or None if the network is compiled for other numbers."""
        integers = self.integers(*numbers)
        sizes = {name: integers[position] * sign for name, (position, sign) in self.origins.items()}
        if not all(0 <= size <= MAX_SIZE for size in sizes.values()) or repr(self.pinned(*numbers)) != self.pinned_text:
            return None
        claims = set(zip(self.indices, integers, strict=True))
        return tuple(sizes.values()) if all(evaluate(own, sizes) == value for own, value in claims) else None


class Symbols:
    """Gives the current graph a size for each symbol, and for each function of symbols that an index cannot express.

    `calls` are the values of the symbols in the call that is being compiled, and then in some earlier ones. Symbols in
    the same place that agree in all of them are one size, as the lengths of the caches of all layers are.
    """

    def __init__(self, sources: Sources, calls: Sequence[Sequence[Any]]) -> None:
        self.inputs: dict[sympy.Basic, Value] = {}
        """The numbers that the graph reads as data."""
        self._sources = sources
        self._calls = calls
        self._sizes: dict[tuple[tuple[int, ...], tuple[int, int] | None], Index] = {}
        self._integers: dict[sympy.Basic, Index] = {}
        self._origins: dict[str, tuple[int, int]] = {}
        self._pinned: dict[sympy.Basic, Any] = {}
        self._extents: dict[sympy.Basic, Index] = {}
        # A graph that is built again must find each size under its earlier name, whatever else has changed.
        for symbol in sources:
            if symbol.is_integer and symbol.is_nonnegative:
                self._index(symbol)

    def shape(self, example: torch.Tensor) -> Shape:
        """Converts the shape of a fake tensor."""
        return tuple(map(self._extent, example.shape))

    def index(self, given: torch.SymInt) -> Index:
        """Converts an integer."""
        return self._index(expression_of(given))

    def operand(self, given: Any) -> OpenNumber:
        """Converts a number that takes part in arithmetic with tensors."""
        expression = expression_of(given)
        example = self._values(expression)[0]
        dtype = BOOL if isinstance(given, torch.SymBool) else INT64 if isinstance(given, torch.SymInt) else FLOAT64
        if dtype == INT64 and expression.free_symbols <= self._integers.keys():
            return OpenNumber(compute((), lambda _: number(self._index(expression), INT64)), example)
        if expression not in self.inputs:
            self.inputs[expression] = current_graph().add(None, (), dtype)
        return OpenNumber(self.inputs[expression], example)

    def fixed(self, given: Any) -> Any:
        """Returns the value of a number, which is then compiled in."""
        return fixed(self.index(given)) if isinstance(given, torch.SymInt) else self._pin(expression_of(given))

    def is_between(self, given: Any, low: float, high: float) -> bool:
        """Says whether a number is in a range. The graph is then valid only for numbers with the same answer."""
        expression = expression_of(given)
        return bool(self._pin(sympy.And(expression >= low, expression <= high)))

    def typical(self, typical_extent: Callable[[int, bool], int]) -> dict[str, int]:
        """Returns the values to schedule for, given a function of an extent and of whether it is a batch's."""
        places = {source.place for source in self._sources.values()}
        found = {}
        for (values, place), size in self._sizes.items():
            if place and size.name:
                rank, axis = place
                found[size.name] = typical_extent(values[0], not axis and (rank > 2 or (rank, 1) in places))
        return found

    def binding(self, names: Sequence[str]) -> NumberBinding:
        """Returns what finds the sizes with some names, once the graph is complete."""
        return NumberBinding(
            evaluator(self._sources, self._integers),
            list(self._integers.values()),
            {name: self._origins[name] for name in names},
            evaluator(self._sources, self._pinned),
            repr(list(self._pinned.values())),
            evaluator(self._sources, self.inputs),
            [value.dtype for value in self.inputs.values()],
        )

    def _values(self, expression: sympy.Basic) -> tuple[Any, ...]:
        function = evaluator(self._sources, [expression])
        return tuple(function(*call)[0] for call in self._calls)

    def _pin(self, expression: sympy.Basic) -> Any:
        return self._pinned.setdefault(expression, self._values(expression)[0])

    def _extent(self, given: Any) -> Index:
        """Converts an extent. One of 0 or 1 is compiled in, since eager mode's strides and errors depend on that."""
        if isinstance(given, int):
            return index(given)
        if (expression := expression_of(given)) not in self._extents:
            extent = self._index(expression)
            if (hint := current_graph().sizes.hint(extent)) < 2:
                same_extent(extent, index(hint), "an extent is compiled in")
            self._extents[expression] = extent if decide(at_least(extent, 2)) else index(hint)
        return self._extents[expression]

    def _index(self, expression: sympy.Basic) -> Index:
        parts = map(self._index, expression.args)
        match expression:
            case sympy.Integer():
                return index(int(expression))
            case sympy.Add() | sympy.Mul() if all(each.is_integer for each in expression.args):
                return sum(parts, ZERO) if expression.is_Add else product(parts)
            case sympy.Pow(exp=sympy.Integer() as power) if power > 0:
                return product([next(parts)] * int(power))
            case functions.Max():
                return reduce(greatest, parts)
            case functions.Min():
                return reduce(least, parts)
            case functions.FloorDiv() | functions.Mod() | functions.PythonMod() if _is_positive(expression.args[1]):
                dividend, divisor = parts
                return dividend // divisor if isinstance(expression, functions.FloorDiv) else dividend % divisor
        if expression not in self._integers:
            self._integers[expression] = self._size(expression)
        return self._integers[expression]

    def _size(self, expression: sympy.Basic) -> Index:
        """Returns the size for an integer, or its negative."""
        values = self._values(expression)
        if abs(values[0]) > MAX_SIZE:
            return index(values[0])
        key = values, self._sources[expression].place if expression.is_Symbol else None
        if key not in self._sizes:
            name = f"size{len(self._sizes)}"
            sign = -1 if values[0] < 0 else 1
            self._origins[name] = len(self._integers), sign
            self._sizes[key] = current_graph().sizes.new(name, abs(values[0])) * sign
        return self._sizes[key]


def _is_positive(expression: sympy.Basic) -> bool:
    return bool(expression.is_Integer and expression > 0)
