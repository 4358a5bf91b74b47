"""Tuples and named tuples of arrays, as arguments, globals and results."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw

from oracle import check, floats


class Graph(NamedTuple):
    starts: np.ndarray
    weights: tuple
    count: int


TABLES = np.arange(3.0), (np.ones(2), 4)


def scaled(graph, *factors):
    weights, label = graph.weights
    for i in range(graph.count):
        weights[graph.starts[i]] *= factors[0] + TABLES[0][i % 3] * TABLES[1][1]
    return Graph(graph.starts, weights=(weights + 1, label), count=graph.count), None


def test_items_count_as_arguments_of_their_own():
    jitted = tw.jit(scaled)
    for n in range(2, 9):
        graph = Graph(np.arange(n)[::-1].copy(), (floats(n), "edges"), n - 1)
        check(jitted, scaled, graph, 0.5)
    assert len(jitted._variants.loaded) == 5
    result, _ = jitted(graph, 0.5)
    assert type(result) is Graph
    assert result.starts is graph.starts
    check(pickle.loads(pickle.dumps(jitted.compile(graph, 0.5))), scaled, graph, 0.5)
    with pytest.raises(tw.Error, match="one by one"):
        tw.program(scaled, graph, 0.5)


def test_each_path_returns_its_own_form():
    def kernel(x):
        if len(x) < 2:
            return np.zeros(0, np.int8), 0
        for i in range(len(x)):
            twice = x * 2
            if x[i] > 1:
                return twice, (i, [x[i], 2])
        if x[0] > 0:
            return x
        return None

    jitted = tw.jit(kernel, dynamic=True)
    for values in [1.0], [0.0, 3.0], [0.5, 0.5, 0], [0.0, 0.0]:
        check(jitted, kernel, np.array(values))
