"""Defines `tw.einsum`."""

from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.arrays import contract
from tilewright.arrays.subscripts import equation_of
from tilewright.driver.lock import compiler_lock
from tilewright.driver.machine import HOST
from tilewright.driver.networks import Network
from tilewright.errors import Error
from tilewright.graph.values import Graph, as_value
from tilewright.ir.dtypes import DType
from tilewright.runtime.tensors import as_arrays, mark_changed

_MAX_KEPT = 256


def einsum(*operands: Any, out: Any = None, optimize: object = True) -> Any:
    """Computes what `np.einsum` does, with code compiled for these shapes. It contracts in the cheapest order."""
    equation, given = equation_of(operands)
    given, wrap = as_arrays(given)
    if any(isinstance(each, np.ma.MaskedArray) for each in given):
        raise Error("an operand of einsum is a MaskedArray. Pass a plain NumPy array.")
    arrays = [np.require(np.asarray(each), requirements=["C", "A"]) for each in given]
    result = _network(equation, tuple((array.shape, array.dtype) for array in arrays)).run(arrays)[0]
    if out is None:
        return wrap(result if result.ndim else result[()])
    (target,), _ = as_arrays([out])
    if (
        not isinstance(target, np.ndarray)
        or target.shape != result.shape
        or not np.can_cast(result.dtype, target.dtype)
    ):
        raise Error(f"out must be an array that holds {result.dtype}{list(result.shape)}")
    target[...] = result
    mark_changed([out])
    return out


einsum.__tilewright_as__ = np.einsum  # type: ignore[attr-defined]


@lru_cache(maxsize=_MAX_KEPT)
def _network(equation: str, kinds: tuple[tuple[tuple[int, ...], DType], ...]) -> Network:
    graph = Graph()
    graph.label = graph.operator = "einsum"
    with compiler_lock():
        try:
            with graph.building():
                inputs = [graph.add(None, *kind) for kind in kinds]
                dtype = np.result_type(*(value.dtype for value in inputs))
                result = as_value(contract.einsum(equation, [x.astype(dtype) for x in inputs]).astype(dtype))
        except (Error, TypeError) as error:
            raise Error(
                f"cannot compute einsum({equation!r}) of {', '.join(f'{d}{list(s)}' for s, d in kinds)}: {error}"
            ) from None
        return Network("einsum", graph, inputs, [result], HOST, across=True, progress=False)
