"""The program after each lowering pass can be looked at."""

import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.driver.machine import Machine
from tilewright.lower.pipeline import after_each_pass
from tilewright.targets.cpu import AVX2

from emulation import scheduled_for


def test_a_vector_is_not_printed_as_one_element():
    def double(X):
        for i in range(len(X)):
            X[i] *= 2

    s = tw.Schedule(tw.program(double, tw.Tensor(8)))
    s.vectorize("i")
    after = after_each_pass(s.program, AVX2)
    assert "X[i] *= 2.0" in str(after["unroll"])
    assert "VectorStore(buffer=X" in str(after["vectorize"])
    assert "VectorLoad(buffer=X" in str(after["vectorize"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_product_prints_after_every_pass(device):
    arguments = tw.Tensor((30, 40), "float16"), tw.Tensor((40, 70), "float16"), tw.Tensor((30, 70))
    target = AVX2 if device == "cpu" else Machine(device, simulate=True).resolve(())
    after = after_each_pass(scheduled_for(target, kernels.widening_matmul, *arguments), target)
    assert "IntrinsicCall(intrinsic=" in str(after["flatten"])
    assert ("synchronized" in after) == (device == "cuda")
    assert all(map(str, after.values()))
