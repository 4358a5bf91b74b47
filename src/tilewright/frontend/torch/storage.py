"""Finds which nodes of an FX graph share storage, and where more of it than their elements can be seen."""

import operator
from collections.abc import Iterable

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

_UNDECLARED_VIEWS = ("unsafe_split", "unsafe_split_with_sizes")
_STORAGE_COPIES = ("copy", "slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
"""Their result is a changed copy of the whole storage of their first operand, with its strides and offset."""
_STORAGE_READERS = ("as_strided", "as_strided_copy", "as_strided_scatter", "sym_storage_offset")


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else ""


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def is_view(node: Node) -> bool:
    """Returns whether a node shares the storage of its first operand, as a tuple of views and its items do too."""
    if node.target is operator.getitem:
        return is_view(_source(node))
    return isinstance(node.target, torch._ops.OpOverload) and (node.target.is_view or _name(node) in _UNDECLARED_VIEWS)


def only_restrides(node: Node) -> bool:
    """Returns whether a node is an `as_strided` that changes only the strides of axes with one element.

    Pooling an image with channels last to one pixel ends with that. Its mean is known to be contiguous.
    """
    if _name(node) != "as_strided" or _name(_source(node)) != "mean":
        return False
    old, new = _source(node).meta["val"], node.meta["val"]
    is_alike = sym_eq((new.shape, new.stride()[:2], new.storage_offset()), (old.shape, old.stride()[:2], 0))
    return statically_known_true(is_alike) and all(statically_known_true(extent == 1) for extent in old.shape[2:])


def relax_views(graph: torch.fx.Graph) -> None:
    """Lets each `view` copy where it must. Tracing turns a `reshape` into one, from strides that it may get wrong."""
    for node in graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default


def readers_of_storage(node: Node) -> set[Node]:
    """Returns the nodes that read a tensor or any view of it."""
    return set(node.users).union(*(readers_of_storage(user) for user in node.users if is_view(user)))


def _is_whole_storage(node: Node) -> bool:
    """Returns whether a node's elements are all of its storage, in every call."""
    while _name(node) in _STORAGE_COPIES:
        node = _source(node)
    is_new = node.op == "call_function" and not is_view(node)
    return is_new and bool(is_non_overlapping_and_dense_or_false(node.meta["val"]))


def exposed_copies(graph: torch.fx.Graph, results: Iterable[Node]) -> set[Node]:
    """Finds the copies of a storage with more than their own elements, whose rest a caller or `as_strided` may see."""
    pending = [*results, *(_source(node) for node in graph.nodes if _name(node) in _STORAGE_READERS)]
    seen = set[Node]()
    while pending:
        node = pending.pop()
        if node not in seen and (is_view(node) or _name(node) in _STORAGE_COPIES):
            seen.add(node)
            pending.append(_source(node))
    return {node for node in seen if not is_view(node) and not _is_whole_storage(node)}
