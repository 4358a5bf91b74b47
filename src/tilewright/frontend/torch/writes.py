"""In-place writes in Dynamo's graphs. Tracing replaces them by copies, which is not always right."""

import re
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

_STORAGE_OPERATORS = ("as_strided", "slice_scatter", "select_scatter", "diagonal_scatter")
"""Their results depend on the strides and the offset of an operand, which a copy does not keep."""


def _storage(node: Node) -> StorageWeakRef | None:
    example = node.meta.get("example_value")
    is_strided = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return StorageWeakRef(node.meta["example_value"].untyped_storage()) if is_strided else None


def _written_storages(module: GraphModule) -> set[StorageWeakRef | None]:
    """Finds the storages that a graph writes to, by the version counters of Dynamo's examples.

    Those miss the in-place operators on lists, such as `_foreach_add_`.
    """
    written = []
    for node in module.graph.nodes:
        if _storage(node) is not None and node.meta["example_value"]._version:
            written.append(node)
        elif re.search(r"(_foreach|_fused)_\w+_\b", str(node.target)):
            written += node.all_input_nodes
    return set(map(_storage, written)) - {None}


def written_inputs(module: GraphModule) -> set[int]:
    """Returns the positions of the inputs whose storage a graph may write to."""
    written = _written_storages(module)
    return {n for n, node in enumerate(module.graph.find_nodes(op="placeholder")) if _storage(node) in written}


def writes_and_reads_storage(module: GraphModule) -> bool:
    """Returns whether a graph writes in place and also has an operator that depends on strides and offsets."""
    calls = (str(node.target) for node in module.graph.nodes if node.op in ("call_function", "call_method"))
    return any(name in call for call in calls for name in _STORAGE_OPERATORS) and bool(_written_storages(module))


def _in_place_tags(node: Node) -> list[Any] | None:
    """Returns the tags of a node's operator, if it calls an in-place method such as `masked_fill_`."""
    name = str(node.target)
    if node.op != "call_method" or not name.endswith("_") or name.endswith("__") or not hasattr(torch.ops.aten, name):
        return None
    packet = getattr(torch.ops.aten, name)
    return [tag for overload in packet.overloads() for tag in getattr(packet, overload).tags]


def keep_layouts(module: GraphModule) -> None:
    """Turns `x.method_()` into `x.copy_(x.clone().method_())` where tracing could change the strides of `x`."""
    graph = module.graph
    calls = {node: tags for node in graph.nodes if (tags := _in_place_tags(node)) is not None}
    # An example has the strides that its tensor ends with.
    restrides = any(torch.Tag.inplace_view in tags for tags in calls.values())
    for node, tags in calls.items():
        target = node.all_input_nodes[0]
        example = target.meta.get("example_value")
        if torch.Tag.inplace_view in tags or node.target in ("copy_", "requires_grad_", "share_memory_"):
            continue
        if isinstance(example, torch.Tensor) and (restrides or not is_contiguous_or_false(example)):
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_method("clone", (target,)))
            with graph.inserting_after(node):
                written = graph.call_method("copy_", (target,))
            node.replace_all_uses_with(written)
            written.insert_arg(1, node)
    module.recompile()
