"""Runs consecutive nodes of a PyTorch graph on the one of a few networks that serves a call, or else in PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import HOST, Machine
from tilewright.driver.torch_layouts import InputLayouts
from tilewright.driver.torch_networks import ExampleCall, TorchNetwork, Values, compile_run
from tilewright.frontend.torch.nodes import NodeRun
from tilewright.frontend.torch.symbols import Evaluator, evaluator, expression_of, symbols_in
from tilewright.ir.float_mode import FloatMode
from tilewright.runtime.tensors import share_threads

Rounding = tuple[bool, bool]
"""Whether a GPU's float32 products use TF32, and whether its convolutions do. PyTorch has two settings."""
Found = tuple[TorchNetwork | None, tuple[int, ...]]
"""The network for a call, unless that is left to PyTorch, and its sizes."""

_MAX_KEPT = 32
_MAX_REBUILDS = 3
"""Weights that have changed this often are ordinary inputs from then on."""
_PREPARING = ("convolution", "_native_batch_norm_legit_no_training")
"""The operators whose weights are worth folding and packing ahead of time. Others read theirs in place."""


def run_eagerly(run: NodeRun, values: Values) -> None:
    """Runs some nodes in PyTorch, and adds their outputs to the values."""
    own = dict[Node, Any]()
    for node, unneeded in run.last_uses.items():
        args, kwargs = map_arg((node.args, node.kwargs), lambda given: own[given] if given in own else values[given])
        own[node] = node.target(*args, **kwargs)
        for given in unneeded:
            del own[given]
    values.update(own)


def _machine(device: torch.device) -> Machine:
    return HOST if device.type == "cpu" else Machine("cuda")


@dataclass(frozen=True, eq=False)
class _RunVariant:
    """Says which calls a network is compiled for. Without one, it says which shapes are left to PyTorch."""

    compiled: TorchNetwork | None
    layouts: InputLayouts
    shapes: Evaluator
    """Computes the shapes of the inputs that may change."""
    rounding: Rounding
    numbers: Sequence[Any]
    """The values of the symbols in its first call."""


class CompiledRun:
    """Computes the outputs of a run. On bad data PyTorch runs it again, and raises its own exception.

    The `static` inputs are weights. `updated` has the outputs that may take over an input's memory, with that input.
    """

    def __init__(
        self, run: NodeRun, static: Collection[Node], updated: Mapping[Node, Node], mode: FloatMode, tf32: bool | None
    ) -> None:
        self._run = run
        self._updated = updated
        self._mode = mode
        self._device = run.device or torch.device("cpu")
        is_cpu = self._device.type == "cpu"
        self._tf32 = False if tf32 is None and (mode.strict or is_cpu) else tf32
        self._numbers = [source.node for source in run.symbols.values()]
        # A GPU could notice a change only by reading the weights, which is all that using them in place costs.
        prepared = [node for node in run.tensors if node in static and is_cpu and not _may_change(node)]
        self._weights = {node for node in prepared if any(map(_prepares, node.users))}
        self._rebuilds = 0
        self._variants: list[_RunVariant] = []
        share_threads()

    def __call__(self, values: Values) -> None:
        tensors = [values[node] for node in self._run.tensors]
        numbers = [values[node] for node in self._numbers]
        if not (found := self._find(tensors, numbers)):
            with compiler_lock():
                found = self._find(tensors, numbers) or self._add(tensors, numbers, values)
        compiled, sizes = found
        if compiled is None or not compiled.run(tensors, numbers, sizes, values):
            run_eagerly(self._run, values)

    def _rounding(self) -> Rounding:
        if self._tf32 is not None:
            return self._tf32, self._tf32
        return torch.backends.cuda.matmul.fp32_precision == "tf32", torch.backends.cudnn.conv.fp32_precision == "tf32"

    def _find(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Found | None:
        rounding = self._rounding()
        for variant in self._variants:
            if variant.rounding != rounding or not variant.layouts.fit(tensors, variant.shapes(*numbers)):
                continue
            if not (compiled := variant.compiled):
                return None, ()
            if (sizes := compiled.sizes(numbers)) is None:
                continue
            # PyTorch's own counter misses a change through `.data` or NumPy, so every call looks at the bytes.
            if compiled.checksums.hold(tensors):
                return compiled, sizes
            self._variants = []
            self._rebuilds += 1
            break
        return None

    def _add(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], values: Values) -> Found:
        """Compiles the nodes. PyTorch runs them first, which shows the results' strides and rejects bad arguments."""
        eager = dict(values)
        run_eagerly(self._run, eager)
        earlier = (variant.numbers for variant in self._variants)
        weights = self._weights if self._rebuilds < _MAX_REBUILDS else ()
        call = ExampleCall(self._run, eager, [numbers, *earlier], weights, self._updated)
        plain = _machine(self._device)
        rounding = self._rounding()
        machine, convolving = (replace(plain, tf32=rounds and plain.is_gpu) for rounds in rounding)
        compiled = compile_run(call, self._mode, machine, convolving)
        changing = {n: node for n, node in enumerate(self._run.tensors) if compiled and _may_change(node)}
        shapes = evaluator(self._run.symbols, [expression_of(node.meta["val"].shape) for node in changing.values()])
        variant = _RunVariant(compiled, InputLayouts(tensors, changing), shapes, rounding, numbers)
        self._variants = [variant, *self._variants][:_MAX_KEPT]
        return compiled, (compiled.sizes(numbers) if compiled else None) or ()


def _may_change(node: Node) -> bool:
    """Says whether a tensor's shape or strides are symbolic."""
    return bool(symbols_in([node.meta["val"], node.meta["val"].stride()]))


def _prepares(node: Node) -> bool:
    """Says whether a node is such an operator, or only converts a weight for some, as autocast does."""
    if str(node.target).startswith("aten._to_copy."):
        return any(map(_prepares, node.users))
    return str(node.target).startswith(tuple(f"aten.{name}." for name in _PREPARING))
