"""Implements `torch.compile(model, backend="tilewright")`."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, cast

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tilewright.api.torch_operators import REGISTERED
from tilewright.driver.parallel import start_workers
from tilewright.driver.torch_runs import CompiledRun, run_eagerly
from tilewright.errors import Error, require
from tilewright.frontend.torch.decompositions import eager_definitions
from tilewright.frontend.torch.nodes import NodeRun, problems_of, runs_of
from tilewright.frontend.torch.storage import readers_of_storage, relax_views
from tilewright.frontend.torch.symbols import find_symbols, is_number
from tilewright.frontend.torch.tracing import is_strided
from tilewright.frontend.torch.writes import keep_layouts, writes_and_reads_storage, written_inputs
from tilewright.ir.float_mode import FloatMode
from tilewright.runtime.tensors import are_apart, overlaps_another, overlaps_itself

logger = logging.getLogger("tilewright.fallback")

Compiled = Callable[..., Any]

_OPTIONS = "strict", "fastmath", "tf32"


def backend(
    module: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Compiled:
    """Compiles a graph for `torch.compile`.

    The options are `strict`, `fastmath` and `tf32`, as for `tw.jit`. Inductor's options and `mode` have no effect.
    """
    float_mode, tf32 = _read_options(options or {})
    if torch.is_grad_enabled() and any(isinstance(each, torch.Tensor) and each.requires_grad for each in examples):
        return _with_gradients(module, examples)
    written = written_inputs(module)
    if _overlap(examples, written):
        return _in_pytorch(module, "writes to an input that overlaps itself or another")
    if writes_and_reads_storage(module):
        return _in_pytorch(module, "has both in-place writes and operators that depend on strides")
    start_workers((module.code, [getattr(each, "shape", None) for each in examples]), len(module.graph.nodes))
    keep_layouts(module)
    compiler = aot_autograd(
        fw_compiler=_with_gradients, bw_compiler=_as_it_is, inference_compiler=partial(_compile, float_mode, tf32)
    )
    with eager_definitions():
        compiled = cast(Compiled, compiler(module, examples))
    if not written:
        return compiled
    tensors = [n for n, each in enumerate(examples) if isinstance(each, torch.Tensor)]
    are_plain = all(
        type(examples[n]) in (torch.Tensor, torch.nn.Parameter) and is_strided(examples[n]) for n in tensors
    )

    def call(*args: Any) -> Any:
        """Runs the compiled graph, unless its inputs overlap now, which Dynamo does not check."""
        is_safe = (are_plain and are_apart([args[n] for n in tensors])) or not _overlap(args, written)
        return (compiled if is_safe else module.forward)(*args)

    return call


def _read_options(options: Mapping[str, Any]) -> tuple[FloatMode, bool | None]:
    """Reads our options, and refuses a name that Inductor does not know either."""
    for name in (str(name) for name in options if name not in _OPTIONS):
        if name.replace("-", "_") not in (others := torch._inductor.list_options()):
            problem = f"there is no option {name!r}. The options are {', '.join(_OPTIONS)}; Inductor's are ignored."
            close = get_close_matches(name, [*_OPTIONS, *others], 1)
            raise Error(f"{problem} Did you mean {close[0]!r}?" if close else problem)
    tf32 = options.get("tf32")
    require(isinstance(tf32, bool | None), f"tf32 must be True or False, but it is {tf32!r}")
    strict = options.get("strict", False)
    return FloatMode(strict, options.get("fastmath", False), flushes=not strict), tf32  # eager mode flushes too


def _overlap(args: Sequence[Any], written: Collection[int]) -> bool:
    return overlaps_another(args, written) or any(overlaps_itself(args[n]) for n in written)


def _as_it_is(module: GraphModule, _: Sequence[Any]) -> Compiled:
    return cast(Compiled, module.forward)


def _in_pytorch(module: GraphModule, reason: str) -> Compiled:
    logger.warning("A graph runs in PyTorch, since it %s.", reason)
    return cast(Compiled, module.forward)


def _with_gradients(module: GraphModule, _: Sequence[Any]) -> Compiled:
    return _in_pytorch(module, "needs gradients. For inference, call it under torch.no_grad()")


def _compile(mode: FloatMode, tf32: bool | None, module: GraphModule, _: Sequence[Any]) -> Compiled:
    graph, metadata = module.graph, torch._guards.TracingContext.get().fw_metadata
    outputs = graph.output_node().args[0]
    results = [each for each in outputs[metadata.num_mutated_inp_runtime_indices :] if isinstance(each, Node)]
    relax_views(graph)
    sources = find_symbols(graph)
    problems = problems_of(graph, results, sources)
    _report(problems)
    parameters = graph.find_nodes(op="placeholder")
    attributes = {
        node: torch.fx.graph_module._get_attr(module, str(node.target)) for node in graph.find_nodes(op="get_attr")
    }
    static = {parameters[n] for n in metadata.static_input_indices} | attributes.keys()
    mutations = zip(outputs, metadata.mutated_inp_runtime_indices, strict=False)
    updated = {new: parameters[n] for new, n in mutations if not metadata.input_info[n].mutates_metadata}
    steps = [
        CompiledRun(run, static, _own_updates(run, updated), mode, tf32) if run.device else partial(run_eagerly, run)
        for run in runs_of(graph, problems, sources)
    ]

    def call(args: list[Any]) -> Any:
        values = attributes | dict(zip(parameters, args, strict=True))
        for step in steps:
            step(values)
        return map_arg(outputs, values.__getitem__)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _own_updates(run: NodeRun, updated: Mapping[Node, Node]) -> dict[Node, Node]:
    """Returns those new contents of inputs that a run computes, if nothing outside it reads the old ones."""
    nodes = set(run.nodes)
    return {new: old for new in run.outputs if (old := updated.get(new)) and readers_of_storage(old) <= nodes}


def _report(problems: Mapping[Node, str]) -> None:
    names = dict.fromkeys(
        f"{node.target} ({problem})" if problem else str(node.target)
        for node, problem in problems.items()
        if not _is_bookkeeping(node)
    )
    if names:
        logger.warning("These operators run in PyTorch: %s.", ", ".join(names))


def _is_bookkeeping(node: Node) -> bool:
    """Says whether a node is arithmetic on sizes, an assertion, or a kernel of ours that PyTorch only calls."""
    is_own = any(getattr(each, "_name", None) in REGISTERED for each in (node.target, *node.args[:1]))
    return is_own or is_number(node) or "assert" in str(node.target)
