"""Compiles consecutive nodes of a PyTorch graph into a network, or into a few where one does not serve all calls."""

import logging
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.arrays.movement import transpose
from tilewright.arrays.shapes import expected
from tilewright.driver.checksums import Checksums
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import HOST, Machine
from tilewright.driver.networks import Network
from tilewright.driver.open_sizes import typical_extent
from tilewright.driver.torch_layouts import DenseInputs, InputLayouts, ResultLayout, dense, input_order, inverse
from tilewright.errors import BoundsError, Error, require
from tilewright.frontend.torch.nodes import NodeRun
from tilewright.frontend.torch.registry import element_type
from tilewright.frontend.torch.symbols import (
    Evaluator,
    NumberBinding,
    Symbols,
    evaluator,
    expression_of,
    is_number,
    symbols_in,
)
from tilewright.frontend.torch.tracing import Tracer
from tilewright.frontend.torch.updates import in_place
from tilewright.frontend.translate import translate_routine
from tilewright.graph.values import Graph, Value, as_value, current_graph
from tilewright.ir.float_mode import FloatMode
from tilewright.runtime.tensors import array_of, share_threads

Values = MutableMapping[Node, Any]
Rounding = tuple[bool, bool]
"""Whether a GPU's float32 products use TF32, and whether its convolutions do. PyTorch has two settings."""

_MAX_KEPT = 32
_MAX_REBUILDS = 3
"""Weights that have changed this often are ordinary inputs from then on."""
_PREPARING = ("convolution", "_native_batch_norm_legit_no_training")
"""The operators whose weights are worth folding and packing ahead of time. Others read theirs in place."""

logger = logging.getLogger("tilewright.fallback")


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


@dataclass(frozen=True)
class _Traced:
    """Holds the values of a run's graph."""

    fed: dict[Node, Value]
    outputs: dict[Node, Value]
    failed: Value | None
    symbols: Symbols


@dataclass(frozen=True)
class _TorchNetwork:
    """Runs a network on PyTorch's tensors."""

    network: Network
    """The network that computes the results, and checks the conditions under which eager mode raises."""
    inputs: DenseInputs
    numbers: NumberBinding
    results: Mapping[Node, ResultLayout]
    checksums: Checksums
    like: torch.Tensor
    """A tensor on the device of the results."""

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], sizes: Any, values: Values) -> bool:
        """Adds its outputs to the values, unless eager mode would raise. Returns whether it has."""
        try:
            found = self.network.run(self.inputs(tensors) + self.numbers.inputs(numbers), sizes, like=self.like)
        except BoundsError:
            return False
        except Error as error:
            if self.like.is_cpu or not torch.cuda.is_current_stream_capturing():
                raise
            logger.warning("A graph runs in PyTorch, since %s", error)
            return False
        values.update(zip(self.results, map(ResultLayout.tensor, self.results.values(), found), strict=True))
        return True


@dataclass(frozen=True, eq=False)
class _RunVariant:
    """Says which calls a network is compiled for. Without one, it says which call is left to PyTorch."""

    compiled: _TorchNetwork | None
    layouts: InputLayouts
    shapes: Evaluator
    """Computes the shapes of the inputs that may change."""
    rounding: Rounding
    numbers: Sequence[Any]
    """The values of the symbols in its first call."""

    def sizes_for(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], rounding: Rounding) -> Any:
        """Returns the network's sizes for a call, or None if it does not serve that call."""
        if rounding != self.rounding or not self.layouts.fit(tensors, self.shapes(*numbers)):
            return None
        if not self.compiled:
            return ()
        sizes = self.compiled.numbers.sizes(numbers)
        return sizes if sizes is not None and self.compiled.network.accepts(sizes) else None


class CompiledRun:
    """Computes the outputs of a run. On bad data PyTorch runs it again, and raises its own exception.

    The `static` inputs are weights. `updated` has the nodes that may take over the memory of an input, with that input.
    """

    def __init__(
        self, run: NodeRun, static: Collection[Node], updated: Mapping[Node, Node], mode: FloatMode, tf32: bool | None
    ) -> None:
        self._run = run
        self._updated = updated
        self._mode = mode
        self._tf32 = False if tf32 is None and mode.strict else tf32
        self._device = run.device or torch.device("cpu")
        self._is_cpu = self._device.type == "cpu"
        self._tensors = [node for node in run.inputs if not is_number(node)]
        self._numbers = [source.node for source in run.symbols.values()]
        self._changing = {n: node for n, node in enumerate(self._tensors) if symbols_in(node.meta["val"])}
        # A GPU could notice a change only by reading the weights, which is all that using them in place costs.
        prepared = [node for node in self._tensors if node in static and self._is_cpu]
        self._weights = {node for node in prepared if any(map(_prepares, node.users))} - {*self._changing.values()}
        self._rebuilds = 0
        self._variants: list[_RunVariant] = []
        share_threads()

    def __call__(self, values: Values) -> None:
        tensors = [values[node] for node in self._tensors]
        numbers = [values[node] for node in self._numbers]
        if not (found := self._find(tensors, numbers)):
            with compiler_lock():
                found = self._find(tensors, numbers) or self._add(tensors, numbers, values)
        compiled, sizes = found
        if compiled is None or not compiled.run(tensors, numbers, sizes, values):
            run_eagerly(self._run, values)

    def _rounding(self) -> Rounding:
        if self._tf32 is not None or self._is_cpu:
            return bool(self._tf32), bool(self._tf32)
        return torch.backends.cuda.matmul.fp32_precision == "tf32", torch.backends.cudnn.conv.fp32_precision == "tf32"

    def _find(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> tuple[_TorchNetwork | None, Any] | None:
        """Returns the network for a call and its sizes, unless one has to be compiled."""
        rounding = self._rounding()
        for variant in self._variants:
            if (sizes := variant.sizes_for(tensors, numbers, rounding)) is None:
                continue
            # PyTorch's own counter misses a change through `.data` or NumPy, so every call looks at the bytes.
            if not variant.compiled or variant.compiled.checksums.hold(tensors):
                return variant.compiled, sizes
            self._variants = [other for other in self._variants if other is not variant]
            self._rebuilds += 1
            break
        return None

    def _add(
        self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], values: Values
    ) -> tuple[_TorchNetwork | None, Any]:
        if self._rebuilds >= _MAX_REBUILDS and self._weights:
            self._weights = set()
            self._variants = []
        compiled = self._build(tensors, numbers, values)
        changing = self._changing if compiled else {}
        shapes = evaluator(self._run.symbols, [expression_of(node.meta["val"].shape) for node in changing.values()])
        variant = _RunVariant(compiled, InputLayouts(tensors, changing), shapes, self._rounding(), numbers)
        self._variants = [variant, *self._variants][:_MAX_KEPT]
        return compiled, compiled and compiled.numbers.sizes(numbers)

    def _build(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], values: Values) -> _TorchNetwork | None:
        """Compiles the nodes. PyTorch runs them first, which shows the results' strides and rejects bad arguments."""
        eager = dict(values)
        run_eagerly(self._run, eager)
        results = {node: ResultLayout(eager[node]) for node in self._run.outputs}
        plain = _machine(self._device)
        machine, convolving = (replace(plain, tf32=rounds and plain.is_gpu) for rounds in self._rounding())
        calls = [numbers, *(variant.numbers for variant in self._variants)]
        updated = {
            node: given
            for node, given in self._updated.items()
            if values[given].is_contiguous() and results[node].is_plain
        }
        while True:
            graph = Graph(machine.resolve(()), self._mode, translate_routine)
            try:
                with _disable_current_modes():
                    traced = graph.build(lambda: self._trace(eager, calls, updated, results))  # noqa: B023
            except Error as error:
                logger.warning("A graph runs in PyTorch for these shapes, since at %s %s.", graph.label, error)
                return None
            flags = [traced.failed] if traced.failed else []
            read = set(graph.behind([*flags, *traced.outputs.values()]))
            unsafe = [n for n in updated if traced.outputs[n].overwrites and traced.fed[updated[n]] in read]
            if not unsafe:
                break
            updated = {node: given for node, given in updated.items() if node not in unsafe}
        graph.sizes.expect(traced.symbols.typical(typical_extent))
        network = Network(
            "graph",
            graph,
            [*traced.fed.values(), *traced.symbols.inputs.values()],
            list(traced.outputs.values()),
            machine,
            across=True,
            progress=None,
            flags=flags,
            own_machines={"convolution": convolving},
        )
        return _TorchNetwork(
            network,
            DenseInputs(tensors, [n for n, node in enumerate(self._tensors) if node in traced.fed]),
            traced.symbols.binding(network.size_names),
            results,
            Checksums(tensors, [n for n, node in enumerate(self._tensors) if node in self._weights]),
            torch.empty(0, device=self._device),
        )

    def _trace(
        self,
        eager: Values,
        calls: Sequence[Sequence[Any]],
        updated: Mapping[Node, Node],
        results: Mapping[Node, ResultLayout],
    ) -> _Traced:
        """Builds the current graph, given the inputs and the outputs of one call in eager mode."""
        graph = current_graph()
        symbols = Symbols(self._run.symbols, calls)
        tracer = Tracer(symbols)
        fed = {}
        for node in (*self._tensors, *self._run.outputs):
            graph.label = node.name
            example, tensor = node.meta["val"], eager[node]
            is_alike = list(map(expected, symbols.shape(example))) == list(tensor.shape)
            require(
                is_alike and example.dtype == tensor.dtype, "a tensor's shape or type is not the one that was traced"
            )
            require(tensor.device == self._device, "a weight has moved to another device")
        for node in self._tensors:
            graph.label = node.name
            order = input_order(tensor := eager[node])
            if node in self._weights:
                stored = graph.constant(array_of(dense(tensor.detach())).copy())
            else:
                shape = symbols.shape(node.meta["val"])
                stored = fed[node] = graph.add(None, [shape[n] for n in order], element_type(tensor.dtype))
            tracer.values[node] = transpose(stored, inverse(order))
        for node in self._run.nodes:
            tracer.add(node)
            if updated.get(node) in fed:
                tracer.values[node] = in_place(tracer.values[node], fed[updated[node]], tracer.notes)
        outputs = {node: transpose(as_value(tracer.values[node]), layout.order) for node, layout in results.items()}
        failed = tracer.notes.failed
        return _Traced(fed, outputs, as_value(failed) if failed else None, symbols)


def _prepares(node: Node) -> bool:
    return str(node.target).startswith(tuple(f"aten.{name}." for name in _PREPARING))
