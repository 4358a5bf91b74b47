"""Consecutive nodes of a PyTorch graph as networks, one for each combination of shapes and weights."""

import logging
from collections.abc import Collection, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright.api.function import jit
from tilewright.api.kernel import Kernel
from tilewright.api.lock import compiler_lock
from tilewright.api.machine import HOST
from tilewright.api.networks import Network
from tilewright.errors import Error
from tilewright.graph.operators.shapes import transpose
from tilewright.graph.values import Graph, Value, constant
from tilewright.importers.torch.nodes import Run, convert
from tilewright.ir.calls import Array, address
from tilewright.language.tensor import Tensor
from tilewright.runtime.tensors import array_of, share_threads, tensor_of

Values = MutableMapping[Node, Any]

_MAX_KEPT = 32
_SHARED_BYTES = 1 << 16
_MAX_REBUILDS = 3
"""Weights that have changed this often are ordinary inputs from then on."""
_PREPARING = ("convolution", "_native_batch_norm_legit_no_training")
"""The operators whose weights are worth folding and packing ahead of time. Others read theirs in place."""

logger = logging.getLogger("tilewright.fallback")


def run_eagerly(nodes: Sequence[Node], values: Values) -> None:
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)


def _checksum(words: Array) -> Any:
    """Each word is mixed with its position, so that neither a swap nor opposite changes cancel."""
    total = np.uint64(0)
    for n in range(len(words)):
        word = words[n] + np.int64(n).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (word ^ word >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
        total += mixed ^ mixed >> np.uint64(29)
    return total


@cache
def _checksum_kernel(typical: int) -> Kernel:
    return jit(_checksum, dynamic=True).compile(Tensor(typical, np.uint64))


def _digest(array: Array) -> int:
    """PyTorch's own counter misses a change through `.data` or NumPy, so every call looks at the bytes."""
    flat = array.reshape(-1).view(np.uint8)
    start = min(-address(flat) % 8, len(flat))
    stop = start + (len(flat) - start) // 8 * 8
    kernel = _checksum_kernel(1 << 20 if stop - start > _SHARED_BYTES else 1 << 8)
    return hash((int(kernel(flat[start:stop].view(np.uint64))), flat[:start].tobytes(), flat[stop:].tobytes()))


def _order(strides: Sequence[Any]) -> tuple[int, ...]:
    """The axes, from the outermost in memory."""
    steps = [step.node.hint if isinstance(step, torch.SymInt) else step for step in strides]
    return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _dense(tensor: torch.Tensor) -> tuple[Array, tuple[int, ...] | None]:
    """Its elements with the axes in the order of memory, and that order if it is unusual. Only gaps cost a copy."""
    if (array := array_of(tensor)).flags.c_contiguous:
        return array, None
    order = _order(array.strides)
    return np.require(array.transpose(order), requirements="C"), order


@dataclass(frozen=True)
class _Version:
    network: Network
    digests: Sequence[int]
    numbers: dict[Node, Any]
    results: dict[Node, list[int]]
    """Each comes with what turns its axes back from the order of memory."""
    fed: Sequence[Node]


class CompiledRun:
    def __init__(self, run: Run, static: Collection[Node]) -> None:
        self._run, self._inputs, self._rebuilds = run, run.inputs, 0
        self._weights = [node for node in self._inputs if node in static and any(map(_prepares, node.users))]
        self._versions: dict[Hashable, _Version | None] = {}
        share_threads()

    def __call__(self, values: Values) -> None:
        with torch.no_grad():
            arrays = {node: _dense(values[node]) for node in self._inputs if isinstance(values[node], torch.Tensor)}
        key = tuple((arrays[n][0].shape, arrays[n][1]) if n in arrays else repr(values[n]) for n in self._inputs)
        digests, version = [_digest(arrays[node][0]) for node in self._weights], self._versions.get(key)
        if key not in self._versions or (version and version.digests != digests):
            with compiler_lock():
                version = self._add(key, values, arrays)
        if version is None:
            run_eagerly(self._run.nodes, values)
            return
        found = version.network.run([np.require(arrays[node][0], requirements="A") for node in version.fed])
        values.update(version.numbers)
        for (node, order), array in zip(version.results.items(), found, strict=True):
            values[node] = tensor_of(array.transpose(order))

    def _add(self, key: Hashable, values: Values, arrays: dict[Node, tuple[Array, Any]]) -> _Version | None:
        self._rebuilds += key in self._versions
        if self._rebuilds == _MAX_REBUILDS:
            self._weights, self._versions, self._rebuilds = [], {}, self._rebuilds + 1
        version = self._build(values, arrays)
        self._versions = dict([*self._versions.items()][1 - _MAX_KEPT :]) | {key: version}
        return version

    def _build(self, values: Values, arrays: dict[Node, tuple[Array, Any]]) -> _Version | None:
        graph, known, fed = (
            Graph(saves_products=True),
            {node: values[node] for node in self._inputs},
            dict[Node, Value](),
        )
        digests = [_digest(arrays[node][0]) for node in self._weights]
        copies = {node: arrays[node][0].copy() for node in self._weights}
        try:
            with graph.building():
                for node, (array, order) in arrays.items():
                    graph.label = node.name
                    value = (
                        constant(copies[node])
                        if node in copies
                        else fed.setdefault(node, graph.add(None, array.shape, array.dtype))
                    )
                    known[node] = value if order is None else transpose(value, _inverse(order))
                for node in self._run.nodes:
                    known[node] = convert(node, known)
                tensors = [node for node in self._run.outputs if isinstance(known[node], Value)]
                orders = {node: _order(node.meta["val"].stride()) for node in tensors}
                outputs = [transpose(known[node], order) for node, order in orders.items()]
        except Error as error:
            logger.warning("A graph runs in PyTorch for these shapes, since at %s %s.", graph.label, error)
            return None
        network = Network("graph", graph, list(fed.values()), outputs, HOST, across=True, progress=None)
        numbers = {node: known[node] for node in self._run.outputs if node not in orders}
        results = {node: _inverse(order) for node, order in orders.items()}
        return _Version(network, digests, numbers, results, list(fed))


def _prepares(node: Node) -> bool:
    return str(node.target).startswith(tuple(f"aten.{name}." for name in _PREPARING))
