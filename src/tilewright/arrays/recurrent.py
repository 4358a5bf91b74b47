"""Recurrent layers in one direction, as loops over time.

Each takes what the inputs add to the gates, of shape (time, batch, gate, unit); the weights of the state, of shape
(gate, unit, unit); each sequence's length; and states of shape (batch, unit). Beyond its length a sequence keeps its
state, and gives zeros.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.arrays.lazy import LazyArray, current_builder, looped
from tilewright.ir.arguments import Array
from tilewright.targets.accelerator import Accelerator

Activation = Callable[[Any], Any]


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + math.exp(-x))


def _typed_sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _relu(x: Any) -> Any:
    return max(x, 0)


def known_activations() -> dict[str, Activation]:
    """Returns the activations by name. An accelerator's keep their argument's type, where those of `math` widen it."""
    if isinstance(current_builder().target, Accelerator):
        return {"sigmoid": _typed_sigmoid, "tanh": np.tanh, "relu": _relu}
    return {"sigmoid": _sigmoid, "tanh": math.tanh, "relu": _relu}


def recur(
    kind: str,
    operands: Sequence[LazyArray],
    activations: Sequence[Activation],
    limit: float,
    backward: bool,
    variant: bool,
) -> Sequence[LazyArray]:
    """Runs a layer, and returns its states at all times and its last state and cell.

    The operands are those of `steps`.
    `kind` is "RNN", "GRU" or "LSTM". `variant` resets a GRU after the product, or couples an LSTM's first two gates.
    """
    f, g, h = (*activations, *activations, *activations)[:3]
    is_plain = kind == "RNN"
    is_gated = kind == "GRU"
    is_limited = math.isfinite(limit)

    def bounded(x: Any) -> Any:
        return min(max(x, -limit), limit) if is_limited else x

    def steps(G: Array, R: Array, lengths: Array, H0: Array, C0: Array, P: Array, Y: Array, H: Array, C: Array) -> None:
        """Steps through time. `P` has an LSTM's peepholes, or the bias of a GRU's last gate."""
        count, batch, gates, units = G.shape
        S = np.empty((batch, gates, units), G.dtype)
        reset = np.empty((batch, units), G.dtype)
        for b, j in np.ndindex(H.shape):
            H[b, j], C[b, j] = H0[b, j], C0[b, j]
        for n in range(count):
            t = count - 1 - n if backward else n
            for b, gate, j in np.ndindex(S.shape):
                S[b, gate, j] = 0
                for k in range(units):
                    S[b, gate, j] += H[b, k] * R[gate, j, k]
            if is_gated and not variant:
                for b, j in np.ndindex(H.shape):
                    reset[b, j] = f(bounded(G[t, b, 1, j] + S[b, 1, j])) * H[b, j]
                for b, j in np.ndindex(H.shape):
                    S[b, 2, j] = 0
                    for k in range(units):
                        S[b, 2, j] += reset[b, k] * R[2, j, k]
            for b, j in np.ndindex(H.shape):
                first = G[t, b, 0, j] + S[b, 0, j]
                cell = C[b, j]
                if is_plain:
                    state = f(bounded(first))
                elif is_gated:
                    kept = f(bounded(first))
                    recalled = S[b, 2, j] + P[0, j]
                    if variant:
                        recalled *= f(bounded(G[t, b, 1, j] + S[b, 1, j]))
                    state = (1 - kept) * g(bounded(G[t, b, 2, j] + recalled)) + kept * H[b, j]
                else:
                    taken = f(bounded(first + P[0, j] * cell))
                    kept = 1 - taken if variant else f(bounded(G[t, b, 2, j] + S[b, 2, j] + P[2, j] * cell))
                    cell = kept * cell + taken * g(bounded(G[t, b, 3, j] + S[b, 3, j]))
                    state = f(bounded(G[t, b, 1, j] + S[b, 1, j] + P[1, j] * cell)) * h(cell)
                Y[t, b, j] = state if t < lengths[b] else 0
                H[b, j] = state if t < lengths[b] else H[b, j]
                C[b, j] = cell if t < lengths[b] else C[b, j]

    count, batch, _, units = operands[0].shape
    dtype = operands[0].dtype
    return looped(steps, operands, ((count, batch, units), dtype), ((batch, units), dtype), ((batch, units), dtype))
