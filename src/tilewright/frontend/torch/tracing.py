"""Turns calls of ATen operators into values of a graph."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.shapes import Shape, expected, same_shape
from tilewright.errors import require
from tilewright.frontend.torch import elementwise, reductions, resampling, shapes, updates  # noqa: F401 (they register)
from tilewright.frontend.torch.definitions import Definition
from tilewright.frontend.torch.registry import Conversion, Notes, conversion, converter_of, element_type
from tilewright.frontend.torch.storage import only_restrides
from tilewright.frontend.torch.symbols import Symbolic, Symbols, is_number
from tilewright.graph.values import current_graph
from tilewright.runtime.tensors import array_of

Results = list[LazyArray | None]
"""The values of an operator's results, as far as its converter makes them."""

# The names of the parameters whose symbolic arguments stay open. Any other is compiled in.
_EXTENTS = {
    *("size", "shape", "normalized_shape", "output_size", "split_sizes", "repeats", "pad"),
    *("start", "end", "index", "padding_idx", "N", "C", "HxW"),
}
"""A converter gets indices for these."""
_OPERANDS = {"self", "other"}
"""It gets an `OpenNumber` for these."""
_CHECKED_OPERANDS = {"value", "fill_value", "s", "min", "max"}
"""So it does for these, which eager mode refuses unless they fit the result's type."""


class Tracer:
    """Adds the values of nodes to the current graph. They have the shapes and types of Dynamo's examples."""

    def __init__(self, symbols: Symbols) -> None:
        self.values: dict[Node, Any] = {}
        """The value of each node with a tensor, and the `Results` of each with several."""
        self.notes = Notes()
        self.symbols = symbols

    def add(self, node: Node) -> None:
        """Converts a node, whose inputs have their values. Arithmetic on numbers needs none."""
        if is_number(node):
            return
        current_graph().label = node.name
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        example = node.meta["val"]
        examples = [example] if isinstance(example, torch.Tensor) else example
        if node.target is operator.getitem:
            found = args[0][args[1] :]
        elif only_restrides(node):
            found = [args[0]]
        elif definition := node.meta.get("definition"):
            found = self._fitted(self._replay(definition, map(self._operand, node.all_input_nodes)), examples)
        else:
            found = self._convert(node.target, args, kwargs, examples)
        self.values[node] = _present(found[0] if found else None) if isinstance(example, torch.Tensor) else found

    def _operand(self, node: Node) -> Any:
        return self.values[node] if node in self.values else node.meta["val"]

    def _replay(self, definition: Definition, operands: Iterable[Any]) -> Results:
        values = {id(fake): value for fake, value in zip(definition.inputs, operands, strict=True)}

        def value_of(given: Any) -> LazyArray | None:
            is_literal = isinstance(given, torch.Tensor) and not isinstance(given, FakeTensor)
            return constant(array_of(given)) if is_literal else values.get(id(given))

        def operand(given: Any) -> Any:
            return _present(value_of(given)) if isinstance(given, torch.Tensor) else given

        for call in definition.calls:
            if call.target is None:
                found = self._fitted(map(value_of, call.args), call.results)
            else:
                args, kwargs = map_aggregate((call.args, call.kwargs), operand)
                found = self._convert(call.target, args, kwargs, call.results)
            values.update(zip(map(id, call.results), found, strict=False))
        return list(map(value_of, definition.results))

    def _convert(self, target: torch._ops.OpOverload, args: Any, kwargs: Any, examples: Sequence[Any]) -> Results:
        first = examples[0]
        require(all(is_strided(each) for each in examples if isinstance(each, torch.Tensor)), "it is not strided")
        current_graph().operator = target.overloadpacket.__name__.strip("_")
        parameters = zip(target._schema.arguments, args, strict=False)
        args = [self._argument(parameter.name, given, first.dtype) for parameter, given in parameters]
        kwargs = {name: self._argument(name, given, first.dtype) for name, given in kwargs.items()}
        converter = converter_of(target)
        assert converter
        is_on_cpu = first.device.type == "cpu"
        token = conversion.set(Conversion(element_type(first.dtype), self.symbols.shape(first), self.notes, is_on_cpu))
        try:
            found = converter(*args, **kwargs)
        finally:
            conversion.reset(token)
        return self._fitted([found] if isinstance(found, LazyArray) else found, examples)

    def _argument(self, name: str, given: Any, dtype: torch.dtype) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(name, each, dtype) for each in given]
        if not isinstance(given, Symbolic):
            return given
        if name in _EXTENTS and isinstance(given, torch.SymInt):
            return self.symbols.index(given)
        if name in _OPERANDS or (name in _CHECKED_OPERANDS and self._fits(given, dtype)):
            return self.symbols.operand(given)
        return self.symbols.fixed(given)

    def _fits(self, given: Any, dtype: torch.dtype) -> bool:
        if dtype == torch.bool or isinstance(given, torch.SymBool):
            return True
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return self.symbols.is_between(given, limits.min, limits.max)

    def _fitted(self, values: Iterable[LazyArray | None], examples: Sequence[Any]) -> Results:
        """Gives results the types and the shapes of their examples. One with another shape is dropped."""
        found: Results = []
        for value, example in zip(values, examples, strict=False):
            if value is not None and (value := _with_shape(value, self.symbols.shape(example))) is not None:
                value = value.astype(element_type(example.dtype))
            found.append(value)
        require(found[0] is not None, "its shape is unusual")
        return found


def _with_shape(value: LazyArray, shape: Shape) -> LazyArray | None:
    """Writes a value's extents as Dynamo does, whose guards may have made them simpler."""
    if value.shape == shape:
        return value
    if list(map(expected, value.shape)) != list(map(expected, shape)):
        return None
    same_shape(value.shape, shape, "a result must have the shape that PyTorch gives it")
    return value.view(shape, lambda at: at)


def _present(value: LazyArray | None) -> LazyArray:
    require(value is not None, "another of its results is used")
    assert value is not None
    return value


def is_strided(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is of the only kind that kernels take."""
    return tensor.layout == torch.strided and not tensor.is_nested
