"""`torch.compile(model, backend="tilewright")`."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tilewright.api.torch_operators import REGISTERED
from tilewright.api.torch_runs import CompiledRun, run_eagerly
from tilewright.importers.torch.nodes import decompositions, runs_of

logger = logging.getLogger("tilewright.fallback")


def backend(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    if torch.is_grad_enabled() and any(isinstance(each, torch.Tensor) and each.requires_grad for each in examples):
        return _with_gradients(module, examples)
    options = {"inference_compiler": _compile, "decompositions": decompositions()}
    compiler = aot_autograd(fw_compiler=_with_gradients, bw_compiler=_as_it_is, **options)
    return cast(Callable[..., Any], compiler(module, examples))


def _as_it_is(module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], module.forward)


def _with_gradients(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    logger.warning("A graph needs gradients, so it runs in PyTorch. For inference, call it under torch.no_grad().")
    return _as_it_is(module, examples)


def _compile(module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    graph, problems = module.graph, dict[Node, str]()
    runs = runs_of(graph, problems)
    foreign = {node: why for node, why in problems.items() if not _is_bookkeeping(node)}
    if names := dict.fromkeys(f"{node.target}{f' ({why})' * bool(why)}" for node, why in foreign.items()):
        logger.warning("These operators run in PyTorch: %s.", ", ".join(names))
    parameters = [node for node in graph.nodes if node.op == "placeholder"]
    attributes = {
        node: torch.fx.graph_module._get_attr(module, str(node.target)) for node in graph.find_nodes(op="get_attr")
    }
    static = {
        parameters[n] for n in torch._guards.TracingContext.get().fw_metadata.static_input_indices
    } | attributes.keys()
    steps = [CompiledRun(run, static) if run.is_ours else partial(run_eagerly, run.nodes) for run in runs]

    def call(args: list[Any]) -> Any:
        values = attributes | dict(zip(parameters, args, strict=True))
        for step in steps:
            step(values)
        return map_arg(graph.output_node().args[0], values.__getitem__)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _is_bookkeeping(node: Node) -> bool:
    """Or a kernel of ours, which PyTorch only calls."""
    return "assert" in str(node.target) or any(
        getattr(each, "_name", None) in REGISTERED for each in (node.target, *node.args[:1])
    )
