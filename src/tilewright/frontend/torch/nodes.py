"""Cuts an FX graph into the runs of nodes that we compile and those that PyTorch has to execute."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tilewright.errors import Error, require
from tilewright.frontend.torch.definitions import Definition, UnknownOperatorError, definition_of
from tilewright.frontend.torch.registry import converter_of, element_type
from tilewright.frontend.torch.storage import exposed_copies, is_view, only_restrides
from tilewright.frontend.torch.symbols import Sources, Symbols, is_number, symbols_in
from tilewright.frontend.torch.tracing import Tracer, is_strided
from tilewright.frontend.translate import translate_routine
from tilewright.graph.values import Graph, current_graph

_TRIAL_NUMBER = 8
"""What a trial takes a number for that depends on data."""


@dataclass(frozen=True)
class NodeRun:
    """Holds consecutive nodes that are all ours and on one device, or all PyTorch's, with the views that they read."""

    nodes: Sequence[Node]
    device: torch.device | None
    """Where our kernels run, or None if the nodes are PyTorch's."""
    outputs: Sequence[Node]
    """The nodes that are read later. None of ours is a view, so each has a storage of its own."""
    symbols: Sources
    """The symbols that its kernels depend on."""

    @cached_property
    def tensors(self) -> list[Node]:
        """The earlier nodes that it reads, except for numbers."""
        return [node for node in _inputs(self.nodes) if not is_number(node)]

    @cached_property
    def last_uses(self) -> dict[Node, list[Node]]:
        """For each node, those of the run that are not needed after it."""
        last_readers = {given: node for node in self.nodes for given in node.all_input_nodes}
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in set(self.nodes).difference(self.outputs):
            found[last_readers.get(node, node)].append(node)
        return found


def _inputs(nodes: Sequence[Node]) -> list[Node]:
    own = set(nodes)
    return list(dict.fromkeys(given for node in nodes for given in node.all_input_nodes if given not in own))


def _symbols_of(nodes: Sequence[Node]) -> set[Any]:
    return symbols_in([each.meta.get("val") for each in (*nodes, *_inputs(nodes))])


def _hint(node: Node) -> Any:
    """Returns the value of a symbol's node in the first call, or a guess if that depends on data."""
    number = node.meta["val"].node
    if number.hint is not None:
        return number.hint
    bounds = number.shape_env.bound_sympy(number.expr)
    return number.pytype(min(max(_TRIAL_NUMBER, bounds.lower), bounds.upper))


def _used_items(node: Node) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem and user.users]


def _devices(node: Node) -> set[torch.device]:
    """Returns the devices of the tensors that a node reads, and of those of its results that are used."""
    examples = tree_leaves([each.meta.get("val") for each in (*node.all_input_nodes, *(_used_items(node) or [node]))])
    return {example.device for example in examples if isinstance(example, torch.Tensor)}


def _signature(node: Node) -> tuple[Any, str]:
    """Returns all that a trial of a node depends on, which is the same in each of a model's equal layers."""

    def described(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example
        return is_strided(example) and (example.dtype, example.shape)

    arguments = map_arg((node.args, node.kwargs), lambda given: map_aggregate(given.meta.get("val"), described))
    arguments = arguments, map_arg((node.args, node.kwargs), node.all_input_nodes.index)
    return node.target, repr((arguments, [item.args[1] for item in _used_items(node)]))


def _problem_with(sources: Sources, tried: dict[tuple[Any, str], Definition | str | None], node: Node) -> str | None:
    """Tries a node at the sizes of the first call, and returns why it is left to PyTorch, or None if it is not.

    The reason is empty if we lack its operator. A node without a converter is given its definition.
    """
    if is_number(node):
        is_arithmetic = all(map(is_number, node.all_input_nodes)) and symbols_in(node.meta["val"]) <= sources.keys()
        return None if is_arithmetic and not isinstance(node.target, torch._ops.OperatorBase) else ""
    if not isinstance(node.target, torch._ops.OpOverload):
        return ""
    devices = _devices(node)
    if len(devices) > 1:
        return "its tensors are on different devices"
    if any(device.type not in ("cpu", "cuda") for device in devices):
        return "it is neither on the CPU nor on a CUDA device"
    if only_restrides(node):
        return None
    if (signature := _signature(node)) not in tried:
        tried[signature] = _trial(sources, node)
    if isinstance(outcome := tried[signature], str):
        return outcome
    node.meta["definition"] = outcome
    return None


def _trial(sources: Sources, node: Node) -> Definition | str | None:
    """Returns the problem with a node, or else its definition if it needs one."""
    tensors = {given: given.meta.get("val") for given in node.all_input_nodes if not is_number(given)}
    nodes = [node, *_used_items(node)]

    def fill() -> None:
        own = {symbol: source for symbol, source in sources.items() if symbol in used}
        symbols = Symbols(own, [[_hint(source.node) for source in own.values()]])
        tracer = Tracer(symbols)
        for given, example in tensors.items():
            tracer.values[given] = current_graph().add(None, symbols.shape(example), element_type(example.dtype))
        for each in nodes:
            tracer.add(each)

    try:
        require(
            all(isinstance(each, torch.Tensor) and is_strided(each) for each in tensors.values()), "it is not strided"
        )
        definition = node.meta["definition"] = None if converter_of(node.target) else definition_of(node)
        require((used := _symbols_of(nodes)) <= sources.keys(), "a shape depends on data")
        Graph(translate=translate_routine).build(fill)
    except UnknownOperatorError:
        return ""
    except Error as error:
        return str(error)
    return definition


def problems_of(graph: torch.fx.Graph, results: Iterable[Node], sources: Sources) -> dict[Node, str]:
    """Returns the nodes that are left to PyTorch, each with the reason. The caller sees the outputs `results`."""
    exposed = exposed_copies(graph, results)
    problems = {}
    with _disable_current_modes():
        problem_with = partial(_problem_with, sources, {})
        for node in graph.nodes:
            if node.op == "call_function" and node.target is not operator.getitem:
                problem = "the rest of its storage can be seen" if node in exposed else problem_with(node)
                if problem is not None:
                    problems[node] = problem
    return problems


def _ownership(graph: torch.fx.Graph, problems: Collection[Node]) -> dict[Node, bool]:
    """Returns whether each node is ours, in order. The items of a tuple follow what makes it."""
    found = dict[Node, bool]()
    for node in graph.nodes:
        if node.op == "call_function" and node not in found:
            if node.target is not operator.getitem:
                found |= dict.fromkeys([node, *_used_items(node)], node not in problems)
            elif node.users:
                found[node] = False
    return found


def _placement(is_ours: Mapping[Node, bool], node: Node) -> torch.device | None:
    """Returns the device of one of our nodes, and None for any other."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return next(iter(_devices(maker))) if is_ours[node] else None


def _with_views(nodes: Sequence[Node], views: Collection[Node], places: Mapping[Node, int]) -> list[Node]:
    """Returns some nodes and those of the views that they read, in order."""
    found = set(nodes)
    pending = list(nodes)
    while pending:
        new = {given for given in pending.pop().all_input_nodes if given in views} - found
        found |= new
        pending += new
    return sorted(found, key=places.__getitem__)


def runs_of(graph: torch.fx.Graph, problems: Collection[Node], sources: Sources) -> list[NodeRun]:
    """Cuts a graph into runs.

    A view that we can compile belongs to each run that reads it. In ours it is an index map. For other operators and
    for the caller, PyTorch makes it from its base, so that it has the storage, strides and offset of eager mode.
    Arithmetic on numbers is shared in the same way.
    """
    is_ours = _ownership(graph, problems) | {graph.output_node(): False}
    places = {node: place for place, node in enumerate(is_ours)}
    views = {node for node in is_ours if is_ours[node] and (is_view(node) or is_number(node))}
    unmade = set(views)
    groups: list[tuple[list[Node], torch.device | None, Sources]] = []
    for device, group in groupby((node for node in is_ours if node not in views), partial(_placement, is_ours)):
        nodes = _with_views(list(group), views if device else unmade, places)
        if not device:
            unmade.difference_update(nodes)
        used = _symbols_of(nodes) if device else set()
        groups.append((nodes, device, {symbol: source for symbol, source in sources.items() if symbol in used}))
    read = {given for nodes, *_ in groups for given in _inputs(nodes)}.union(graph.output_node().all_input_nodes)
    read |= {source.node for source in sources.values()}
    return [
        NodeRun(
            [node for node in nodes if node.op != "output"],
            device,
            [node for node in nodes if node in read and not (device and node in views)],
            symbols,
        )
        for nodes, device, symbols in groups
    ]
