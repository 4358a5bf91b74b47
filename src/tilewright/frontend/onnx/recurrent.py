"""ONNX's RNN, GRU and LSTM."""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.arrays.products import matmul
from tilewright.arrays.recurrent import recur, relu, sigmoid
from tilewright.arrays.shapes import concatenate, full, move_axis, pick, reshape, split, stack, transpose
from tilewright.frontend.onnx.registry import CONVERTERS, one_of
from tilewright.graph.values import Value
from tilewright.ir.dtypes import INT32

_ACTIVATIONS = {"sigmoid": sigmoid, "tanh": math.tanh, "relu": relu}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _layer(
    kind: str,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    state: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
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
) -> list[Value]:
    """None of the supported activations has an alpha or a beta."""
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backward = ways[one_of("direction", direction, *ways)]
    names = activations or _USUAL[kind] * len(backward)
    functions = [_ACTIVATIONS[one_of("an activation", name.lower(), *_ACTIVATIONS)] for name in names]
    if layout:
        x, state, cell = (
            move_axis(x, 0, 1),
            *(None if each is None else move_axis(each, 0, 1) for each in (state, cell)),
        )
    (count, batch, _), units, gates, wide, results = x.shape, r.shape[-1], _GATES[kind], x.widened().dtype, []
    lengths = full([batch], count, INT32) if lengths is None else reshape(lengths, [batch])
    for way, is_backward in enumerate(backward):

        def own(value: Value | None, *shape: int, way: int = way) -> Value:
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
    return [move_axis(states, 2, 0), *(move_axis(each, 0, 1) for each in last)] if layout else [states, *last]


CONVERTERS.update({kind: partial(_layer, kind) for kind in _GATES})
