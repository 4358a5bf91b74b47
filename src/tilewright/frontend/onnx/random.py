"""ONNX's random operators, and the hidden input that gives them new numbers in each run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

import numpy as np

from tilewright.arrays.lazy import LazyArray, compute
from tilewright.arrays.random import normal, random_word, uniform
from tilewright.arrays.shapes import Indices
from tilewright.arrays.terms import Term, number
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, element_type
from tilewright.graph.values import Graph, Value
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import DType, is_float
from tilewright.ir.index import index

KEY_LABEL = "random_key"

_WORD = np.dtype(np.uint64)


class RandomStreams:
    """Gives each random node of a graph its own stream. A node of a loop or a function gets one each time.

    `key` returns that of the run which is being compiled.
    """

    def __init__(self, graph: Graph, key: Callable[[], Array]) -> None:
        self._draw = key
        self.key: Value | None = None
        """The input that takes a run's key, once a node needs it."""
        self._graph = graph
        self._numbers = count()

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Serves the nodes that are converted inside, and refuses to have their numbers compiled in."""
        token = _streams.set(self)
        try:
            yield
        finally:
            _streams.reset(token)
            problem = "it would need random numbers to be known when compiling"
            require(self.key not in self._graph.shape_inputs, f"cannot compile the node {self._graph.label}: {problem}")

    def new_state(self, seed: float | None) -> LazyArray:
        """Returns the state of another stream."""
        if self.key is None:
            self.key = self._graph.add(None, [2], _WORD, array=self._draw())
            self.key.label = KEY_LABEL
            self.key.guard = ()
        key = self.key

        def state(_: Indices) -> Term:
            if seed is None:
                word = random_word(key[0], next(self._numbers))
            else:
                bits = number(int(np.float64(seed).view(_WORD)), _WORD)
                word = random_word(random_word(bits, next(self._numbers) + 1), key[1])
            for loop in (condition.loop for condition, _ in self._graph.guard if condition.loop):
                word = random_word(word, Term(index(loop.counter)).astype(_WORD))
            return word

        return compute((), state)


_streams: ContextVar[RandomStreams] = ContextVar("random_streams")


def _state(seed: float | None) -> LazyArray:
    return _streams.get().new_state(seed)


def _float_type(code: int | None, like: LazyArray | None) -> DType:
    dtype = like.dtype if like is not None and code is None else element_type(1 if code is None else code)
    require(is_float(dtype), f"it draws floats, and not {dtype}")
    return dtype


@converts("RandomUniform")
def _random_uniform(
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> LazyArray:
    own = _float_type(dtype, None)
    with np.errstate(over="ignore"):
        require(np.isfinite(np.array([low, high]).astype(own)).all(), f"{own} cannot hold its limits {low} and {high}")
    return uniform(_state(seed), shape, own, low, high)


@converts("RandomNormal", "RandomNormalLike")
def _random_normal(
    like: LazyArray | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> LazyArray:
    return normal(_state(seed), shape if like is None else like.shape, _float_type(dtype, like), mean, scale)
