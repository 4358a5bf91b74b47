"""Loads a network's kernels with their constants, and folds or packs only those that no other network has."""

from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from tilewright.codegen.c.module import Module
from tilewright.driver.backends import Binary
from tilewright.driver.jobs import CompileJob
from tilewright.driver.pipeline import LoadedKernel
from tilewright.graph.plan import PlannedCall
from tilewright.graph.values import Graph, Value
from tilewright.ir.arguments import Array
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.node import rewrite
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.runtime.interface import Interface, signature_of
from tilewright.runtime.loading import NativeKernel
from tilewright.runtime.weights import WeightStore, array_digest, page_out


class ConstantLoader:
    """Gives the kernels of one graph their constants from a store.

    It asks the store by *recipe*: a digest of all that an array is computed from, which is the same in every graph.
    """

    def __init__(self, graph: Graph, store: WeightStore) -> None:
        self._graph = graph
        self._store = store
        self._recipes: dict[Value, str] = {}
        self.sizes: dict[str, int] = {}
        """The bytes of each pack and constant that the kernels hold, by its digest."""

    def load(self, step: PlannedCall, job: CompileJob, binary: Binary) -> tuple[LoadedKernel, dict[str, Array]]:
        """Loads the kernel of a step. Also returns the constants that it reads in place, and not from a packed copy."""
        kernel = LoadedKernel(job, binary, Interface(signature_of(job.program)), None)
        library = kernel.library
        module = binary.module
        if isinstance(library, AcceleratorKernel):
            arguments = library.program.arguments
            library.frozen = [self._tiled(step, library, own) if own.name in job.frozen else None for own in arguments]
            return kernel, {}
        if not isinstance(module, Module):
            kernel.pack({name: self._shared(step, name) for name in job.frozen})
            return kernel, {}
        in_place = {name: self._shared(step, name) for name in job.frozen if name in module.reads}
        if packing := module.packing:
            assert isinstance(library, NativeKernel)

            def pack() -> Array:
                arrays = {name: laid_out(self._graph, step, name) for name in packing.sources if name not in in_place}
                kernel.pack(in_place | arrays)
                return library.packed

            recipe = _digest(packing.digest, [self._operand_recipe(step, name) for name in packing.sources])
            library.use_packed(self._computed(recipe, pack))
        for value in self._graph.behind([step.call.named[name] for name in job.frozen]):
            if value.array is not None:
                page_out(value.array)
        return kernel, in_place

    def _computed(self, recipe: str, make: Callable[[], Array]) -> Array:
        content = self._store.computed(recipe, make)
        self.sizes[array_digest(content)] = content.nbytes
        return content

    def _shared(self, step: PlannedCall, parameter: str) -> Array:
        """Returns what `laid_out` does, from the store."""
        content = self._computed(self._operand_recipe(step, parameter), lambda: laid_out(self._graph, step, parameter))
        return _as_array(content, step.call.program.buffers[parameter])

    def _tiled(self, step: PlannedCall, kernel: AcceleratorKernel, buffer: Buffer) -> Array:
        """Returns a constant as an accelerator's kernel reads it, from the store."""
        if not (tiling := kernel.tilings.get(buffer.name)):
            return self._shared(step, buffer.name)
        recipe = _digest(tiling, self._operand_recipe(step, buffer.name))
        return _as_array(self._computed(recipe, lambda: tiling.pack(laid_out(self._graph, step, buffer.name))), buffer)

    def _operand_recipe(self, step: PlannedCall, parameter: str) -> str:
        value, order = dict(zip(step.call.named, step.operands, strict=True))[parameter]
        for each in self._graph.behind([value]):
            if each not in self._recipes:
                self._recipes[each] = self._recipe(each)
        return _digest(self._recipes[value], order, step.call.program.buffers[parameter].dtype)

    def _recipe(self, value: Value) -> str:
        """Returns the recipe of a constant, once those of its inputs are known."""

        def by_recipe(node: Any) -> Any:
            if not isinstance(node, Load):
                return node
            return Load(replace(node.buffer, name=self._recipes[self._graph.values[node.buffer.name]]), node.indices)

        facts = value.shape, value.dtype, value.is_unrounded
        if value.formula is not None:
            return _digest(facts, rewrite(value.formula, by_recipe), value.combiner, value.depths)
        assert value.array is not None
        return _digest(facts, value.array.dtype, array_digest(value.array))


def laid_out(graph: Graph, step: PlannedCall, parameter: str) -> Array:
    """Returns the constant that a step passes for a parameter, in its layout and in the type of its buffer."""
    value, order = dict(zip(step.call.named, step.operands, strict=True))[parameter]
    elements = graph.elements(value, step.call.program.buffers[parameter].dtype)
    return np.require(elements.squeeze().transpose(order), requirements=["C", "A"])


def _as_array(content: Array, buffer: Buffer) -> Array:
    return np.require(content.view(buffer.dtype), requirements="A").reshape([n.offset for n in buffer.shape])


def _digest(*facts: object) -> str:
    return sha256(ascii(facts).encode()).hexdigest()
