"""Defines what `Model.stream` returns: runs of a model in which some outputs feed the inputs of the next run."""

from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any

import numpy as np

from tilewright.driver.model_variant import Attempts, ModelVariant, Request
from tilewright.driver.onnx_models import ModelVariants
from tilewright.errors import Error, require
from tilewright.ir.arguments import Array
from tilewright.ir.index import evaluate
from tilewright.runtime.cuda.device_arrays import DeviceArray, as_given, copy_on_same_device
from tilewright.runtime.growth import Growth, capacity_for, first_part, with_room


class Stream:
    """Runs a model again and again, and carries its state. Streams share nothing but the compiled model."""

    def __init__(self, model: ModelVariants, carry: Mapping[str, str], initial: Mapping[str, Any]) -> None:
        require(isinstance(carry, Mapping), "carry must be a dict from the names of outputs to those of inputs")
        model.check_outputs(list(carry))
        given = model.check_some_feeds(initial, runs=True)
        carried = list(carry.values())
        for name in carried:
            require(any(own.name == name for own in model.source.inputs), f"carry names {name!r}, which is no input")
            require(carried.count(name) == 1, f"carry feeds the input {name!r} from several outputs")
            require(name in given, f"initial lacks the input {name!r}")
        small = (own for own in (*model.source.inputs, *model.source.outputs) if own.is_small)
        if own := next((own for own in small if own.name in carry or own.name in carried), None):
            raise Error(f"a stream cannot carry {own.name!r}, which is of type {own.dtype}")
        if others := [name for name in given if name not in carried]:
            raise Error(f"initial gives the input {others[0]!r}, which no output is carried to")
        self._model = model
        self._carry = tuple(carry.items())
        self._state = model.check_some_feeds({name: _copy(array) for name, array in given.items()}, runs=True)
        self._buffers: dict[str, Array] = {}
        """The memory of the inputs that are appended to. The state of such an input is a view of its first part."""
        self._growths: Mapping[str, Growth] = {}
        """How those grew in the last run."""
        self._lock = Lock()

    @property
    def state(self) -> dict[str, Any]:
        """Returns a copy of each carried input's next value. Another stream can start from these."""
        with self._lock:
            return {name: _copy(array) for name, array in self._state.items()}

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Array]:
        """Returns the outputs with these names, or all of them, given the inputs that are not carried.

        If it raises, the state stays as it was.
        """
        request = Request(self._model.check_outputs(output_names), self._carry)
        with self._lock:
            arrays = self._model.check_feeds(feeds, runs=True, carried=self._state)
            return self._model.serve(request, arrays, self._advance)

    def _advance(
        self, variant: ModelVariant, arrays: dict[str, Array], sizes: tuple[int, ...], attempts: Attempts
    ) -> list[Array]:
        values = dict(zip(variant.network.size_names, sizes, strict=True))
        dense = {name: np.ascontiguousarray(arrays[name]) for name in self._buffers.keys() - variant.growths.keys()}
        kept = self._buffers
        if variant.growths is not self._growths:
            alike = variant.growths.keys() & kept.keys()
            kept = {name: kept[name] for name in alike if variant.growths[name].axis == self._growths[name].axis}
        buffers: dict[str, Array] = {}
        grown: dict[str, Array] = {}
        for growth, names in variant.growing.items():
            length = evaluate(growth.length, values)
            axis, capacity, part = growth.axis, capacity_for(length), first_part(growth.axis, length)
            for name in names:
                if (buffer := kept.get(name)) is None or buffer.shape[axis] != capacity:
                    buffer = with_room(arrays[name], axis, capacity)
                buffers[name], grown[name] = buffer, buffer[part]
        results = variant.run(arrays | dense | buffers, sizes, attempts)
        new = zip(variant.carried, results[len(variant.request.outputs) :], strict=True)
        state = self._model.check_some_feeds({name: x for name, x in new if name not in grown}, runs=True)
        self._state = self._state | dense | state | grown
        self._buffers, self._growths = buffers, variant.growths
        return results[: len(variant.request.outputs)]

    def __repr__(self) -> str:
        return f"<stream of {self._model.source.name} that carries {', '.join(self._state) or 'nothing'}>"


def _copy(array: Array) -> Any:
    return copy_on_same_device(array.owner, as_given(array)) if isinstance(array, DeviceArray) else array.copy()
