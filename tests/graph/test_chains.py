"""One network runs at many sizes, which are given or read from data."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays import contract, reduce
from tilewright.arrays.lazy import compute, constant
from tilewright.arrays.terms import Term
from tilewright.driver.machine import HOST, Machine
from tilewright.driver.networks import Network
from tilewright.frontend.translate import translate_routine
from tilewright.graph.values import Graph
from tilewright.ir.dtypes import FLOAT32, INT64
from tilewright.ir.expr import at_least
from tilewright.runtime.instructions import SizesRefused

from oracle import assert_same, floats

MACHINES = {"cpu": HOST, "gpu": Machine("cuda", True, (), False)}


def network_of(fill, machine=HOST):
    graph = Graph(machine.resolve(()), translate=translate_routine)
    inputs, outputs = graph.build(lambda: fill(graph))
    return Network("model", graph, inputs, outputs, machine, across=True, progress=False)


@pytest.mark.parametrize("machine", MACHINES)
def test_sizes_that_are_given(machine):
    w = floats(6, 6)

    def fill(graph):
        n = graph.sizes.new("n", 3)
        graph.sizes.assume(at_least(50, n))
        x = graph.add(None, (n, 6), FLOAT32)
        h = graph.stored(contract.einsum("ij,jk->ik", [x, constant(w)]))
        scores = graph.stored(contract.einsum("ik,jk->ij", [h, x]))
        return [x], [contract.einsum("ij,jk->ik", [scores, h]), x]

    network = network_of(fill, MACHINES[machine])
    assert network.size_names == ("n",)
    assert pickle.loads(pickle.dumps(network.program)) == network.program
    for n in 3, 0, 1, 17:
        x = floats(n, 6)
        assert network.accepts((n,))
        assert_same(tuple(network.run([x], (n,))), (x @ w @ x.T @ (x @ w), x))
    assert not network.accepts((51,))
    assert not network.accepts((-1,))
    with pytest.raises(SizesRefused, match="'n': 51"):
        network.run([floats(51, 6)], (51,))


@pytest.mark.parametrize("machine", MACHINES)
def test_a_size_that_is_read_from_data(machine):
    def fill(graph):
        counts = graph.add(None, (graph.sizes.new("n", 2),), INT64)
        total = reduce.reduce_axes(counts, "add", [0])
        m = graph.sizes.new("m", 3)
        graph.sizes.measured["m"] = total
        graph.sizes.assume(at_least(m, 2))
        square = compute((m, m), lambda at: total[[0]] + Term(at[0] * 2))
        return [counts], [square, total]

    network = network_of(fill, MACHINES[machine])
    for counts in [1, 2], [40, 0, 60]:
        m = sum(counts)
        assert_same(
            tuple(network.run([np.int64(counts)], (len(counts),))),
            (np.tile(np.arange(m)[:, None] * 2 + m, m), np.array([m])),
        )
    for m in 1, -5, 1 << 60:
        with pytest.raises(SizesRefused) as caught:
            network.run([np.int64([m])], (1,))
        assert caught.value.sizes == {"n": 1, "m": m}
    for m in [1 << 45] if machine == "gpu" else [1 << 25, 1 << 45]:
        with pytest.raises(tw.Error, match=r"too large|cannot allocate"):
            network.run([np.int64([m])], (1,))
