"""Reading the nodes of an FX graph, and cutting it where PyTorch has to step in."""

import operator
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from tilewright.errors import Error, require
from tilewright.graph.values import Graph, Value, current_graph
from tilewright.importers.torch import elementwise, reductions, shapes  # noqa: F401 (they register)
from tilewright.importers.torch.registry import converter_of, element_type, result_type

_WHOLE = ("_scaled_dot_product_flash_attention_for_cpu", "_native_batch_norm_legit_no_training", "_unsafe_view", "fill")


def decompositions() -> dict[Any, Any]:
    """To core ATen, except for some operators that fuse better as they are."""
    table = torch._decomp.core_aten_decompositions()
    return {op: rule for op, rule in table.items() if getattr(op, "__name__", "").partition(".")[0] not in _WHOLE}


def is_number(node: Node) -> bool:
    """Whether it is arithmetic on sizes."""
    is_python = not isinstance(node.target, torch._ops.OperatorBase) or "sym_" in str(node.target)
    kinds = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    return is_python and node.target is not operator.getitem and isinstance(node.meta.get("val"), kinds)


def convert(node: Node, known: Mapping[Node, Any]) -> Any:
    """A value, a number, or a tuple of those results that are supported."""
    args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if is_number(node):
        if "sym_size" in str(node.target):
            return args[0].shape[args[1]]
        require(not any(isinstance(each, Value) for each in args), "it asks how a tensor is stored")
        return node.target(*args, **kwargs)
    converter, expected = converter_of(node.target), node.meta.get("val")
    if converter is None:
        raise Error("")
    graph, kinds = current_graph(), expected if isinstance(expected, list | tuple) else [expected]
    require(all(each.is_cpu and each.layout == torch.strided for each in kinds), "it is not on the CPU")
    graph.label, graph.operator = node.name, str(node.target).split(".")[1].strip("_")
    token = result_type.set(element_type(kinds[0].dtype))
    try:
        found = converter(*args, **kwargs)
    finally:
        result_type.reset(token)
    if isinstance(found, Value):
        return found.astype(element_type(kinds[0].dtype))
    return tuple(value.astype(element_type(kind.dtype)) for value, kind in zip(found, kinds, strict=False))


def _hint(number: Any) -> Any:
    hint = number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number
    require(hint is not None or number is None, "a shape depends on data")
    return hint


def _stand_in(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return _hint(example)
    require(example.is_cpu and example.layout == torch.strided, "it is not on the CPU")
    return current_graph().add(None, list(map(_hint, example.shape)), element_type(example.dtype))


def problem_with(node: Node) -> str | None:
    """Why it is left to PyTorch, from a trial at the sizes of the first call. Empty if we lack its operator."""
    try:
        with Graph().building():
            known = {each: map_aggregate(each.meta.get("val"), _stand_in) for each in node.all_input_nodes}
            found, expected = convert(node, known), map_aggregate(node.meta.get("val"), _stand_in)
    except (Error, TypeError) as error:
        return str(error)
    if isinstance(found, tuple):
        if any(user.users and user.args[1] >= len(found) for user in node.users):
            return "another of its results is used"
        found, expected = found[0], expected[0]
    return None if getattr(found, "shape", ()) == getattr(expected, "shape", ()) else "its shape is unusual"


@dataclass(frozen=True)
class Run:
    """Consecutive nodes that are all ours or all PyTorch's."""

    nodes: Sequence[Node]
    is_ours: bool

    @property
    def inputs(self) -> list[Node]:
        own = set(self.nodes)
        return list(dict.fromkeys(given for node in self.nodes for given in node.all_input_nodes if given not in own))

    @property
    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]


def runs_of(graph: torch.fx.Graph, problems: MutableMapping[Node, str]) -> list[Run]:
    """Fills in why each of PyTorch's nodes is so. An item of a tuple goes with what makes it."""
    ordered, ours = dict[Node, None](), set[Node]()
    for node in (node for node in graph.nodes if node.op == "call_function" and node not in ordered):
        items = [user for user in node.users if user.target is operator.getitem and user.users]
        if node.target is operator.getitem and not node.users:
            continue
        ordered |= dict.fromkeys([node, *items])
        if (problem := "" if node.target is operator.getitem else problem_with(node)) is None:
            ours.update([node, *items])
        elif not is_number(node) and node.target is not operator.getitem:
            problems[node] = problem
    return [Run(list(nodes), is_ours) for is_ours, nodes in groupby(ordered, ours.__contains__)]
