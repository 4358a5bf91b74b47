"""ONNX's RNN, GRU and LSTM."""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.arrays.contract import matmul
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import concatenate, full, move_axes, pick, reshape, split, stack, swap_axes, transpose
from tilewright.arrays.recurrent import known_activations, recur
from tilewright.frontend.onnx.registry import CONVERTERS, one_of
from tilewright.ir.dtypes import INT32
from tilewright.ir.index import Index

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent_layer(
    kind: str,
    x: LazyArray,
    w: LazyArray,
    r: LazyArray,
    bias: LazyArray | None = None,
    lengths: LazyArray | None = None,
    state: LazyArray | None = None,
    cell: LazyArray | None = None,
    peepholes: LazyArray | None = None,
    /,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = math.inf,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[LazyArray]:
    """Converts a layer of one `kind`. None of the supported activations has an alpha or a beta."""
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backward = ways[one_of("direction", direction, *ways)]
    names = activations or _USUAL[kind] * len(backward)
    known = known_activations()
    functions = [known[one_of("an activation", name.lower(), *known)] for name in names]
    if layout:
        x = swap_axes(x, 0, 1)
        state, cell = (None if each is None else swap_axes(each, 0, 1) for each in (state, cell))
    count, batch, _ = x.shape
    units = r.shape[-1]
    gates = _GATES[kind]
    wide = x.widened().dtype
    results = []
    lengths = full([batch], count, INT32) if lengths is None else reshape(lengths, [batch])
    for way, is_backward in enumerate(backward):

        def own(value: LazyArray | None, *shape: Index | int, way: int = way) -> LazyArray:
            return full(shape, 0, wide) if value is None else reshape(pick(value, 0, way).widened(), shape)

        first, second = (pick(own(bias, 2, gates, units), 0, n) for n in range(2))
        extra = own(peepholes, 3, units)
        if kind == "GRU":
            second, extra = split(second, 0, [2, 1])
            second = concatenate([second, full([1, units], 0, wide)], 0)
        driven = reshape(matmul(x, transpose(pick(w, 0, way), [1, 0])), [count, batch, gates, units]) + (first + second)
        operands = [
            driven,
            own(r, gates, units, units),
            lengths,
            own(state, batch, units),
            own(cell, batch, units),
            extra,
        ]
        mine = functions[way * len(_USUAL[kind]) :][: len(_USUAL[kind])]
        results.append(recur(kind, operands, mine, clip, is_backward, bool(input_forget or linear_before_reset)))
    states, *last = (stack(parts, -3).astype(x.dtype) for parts in zip(*results, strict=True))
    return [move_axes(states, [2], [0]), *(swap_axes(each, 0, 1) for each in last)] if layout else [states, *last]


CONVERTERS.update({kind: partial(recurrent_layer, kind) for kind in _GATES})
