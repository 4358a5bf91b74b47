"""Programs that reach a unit only after a rearrangement, and the reasons that the others are given."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.auto.accelerator import placement

from machines import product_of
from oracle import floats, integers, same

DAVINCI = tw.chip("davinci")
CUBE, VECTOR, SCALAR = DAVINCI.units


def chip(scalar=("GM", "UB"), cores=2, intrinsic=None, **capacities):
    """A Da Vinci with a float32 product of 2 x 4 x 2, whose scalar unit reaches some memories."""
    units = [
        replace(CUBE, intrinsics=[intrinsic or product_of(np.float32)]),
        replace(VECTOR, dtypes=["bool", "uint8", "int8", "int32", "float32"]),
        *([replace(SCALAR, memories=scalar)] if scalar else []),
    ]
    memories = [DAVINCI.memories[0], *(tw.Memory(m.name, capacities.get(m.name, 16384)) for m in DAVINCI.memories[1:])]
    return replace(DAVINCI, memories=memories, units=units, cores=cores)


def run(function, *args, target):
    return same(function, *args, target=target, simulate=True)


def bytes_product(A, B, C):
    for i, j, k in np.ndindex(4, 4, 8):
        C[i, j] += np.int32(A[i, k]) * np.int32(B[k, j])


def zero_point(A, B, Z, C):
    C[:] = (A.astype(np.int32) - 128) @ B.astype(np.int32)


def zero_points(A, B, Z, C):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] -= (np.int32(A[i, k]) - Z[i]) * (np.int32(2) + np.int32(B[k, j])) * np.int32(3)


@pytest.mark.parametrize("function", [zero_point, zero_points])
def test_offsets_leave_a_sum_of_bytes(function):
    tiles = tw.Tensor((4, 8), np.uint8), tw.Tensor((8, 4), np.int8), tw.Tensor((4, 4), np.int32)
    unit = tw.intrinsic(bytes_product, *tiles, operands={name: tw.Operand(memory=f"L0{name}") for name in "ABC"})
    factors = integers(np.uint8, 6, 19, low=0, high=255), integers(np.int8, 19, 7, low=-128, high=127)
    others = integers(np.int32, 6, low=0, high=255), integers(np.int32, 6, 7, low=-9, high=9)
    assert run(function, *factors, *others, target=chip(intrinsic=unit)).counts["multiply-adds"] == 6 * 7 * 19


def test_the_products_of_a_chain_get_room_beside_many_other_blocks():
    def attention(Q, K, V, a, b, c, d):
        scores = Q @ K.T * a + b
        weights = np.exp(scores - scores.max(1, keepdims=True)) * c
        return weights / (weights * d).sum(1, keepdims=True) @ V

    args = floats(16, 8), floats(12, 8), floats(12, 8), *(abs(floats(16, 12)) + 1 for _ in range(4))
    kernel = run(attention, *args, target=chip(cores=1, L0B=64))
    assert any("strips" in note for note in kernel.report.notes)
    assert kernel.counts["multiply-adds"] == 2 * 16 * 12 * 8


@pytest.mark.parametrize("weight", [1, np.inf])
def test_a_window_with_a_border_needs_no_scalar_unit(weight):
    def convolve(X, W, Y):
        for i, r, o, c in np.ndindex(len(Y), *W.shape):
            if 0 <= i + r - 1 < len(X):
                Y[i, o] += X[i + r - 1, c] * W[r, o, c]

    X, W = abs(floats(6, 4)), floats(3, 8, 4)
    W[0, 0, 0] = weight
    kernel = run(convolve, X, W, floats(6, 8), target=chip(scalar=(), cores=1))
    assert bool(kernel.counts.get("multiply-adds")) == (weight == 1)


def on_a_number(A, Y, number):
    if number > 0.5:
        Y[:] = A @ A
    elif number < 0:
        Y[0, 0] = 3
        Y[1:] = 2


def on_a_result(A, Y, number):
    T = A * np.float32(2)
    if T[0, 0] < np.float32(100 * number):
        Y[:] = T @ A
        T[0, 0] = 1000
    Y += T


def in_a_loop(A, Y, number):
    for t in range(3):
        Y[0] += 1
        if A[t, t] < np.float32(100 * number):
            Y[:] = np.tanh(Y @ A)


@pytest.mark.parametrize("function", [on_a_number, on_a_result, in_a_loop])
@pytest.mark.parametrize("target", [chip(), chip(scalar=(), cores=1)], ids=["scalar unit", "none"])
def test_the_control_core_decides_a_branch_around_a_product(function, target):
    for number in 1.0, -1.0:
        counts = run(function, floats(8, 8), floats(8, 8), number, target=target).counts
        assert bool(counts.get("multiply-adds")) == (number > 0)
        assert not counts.get("S busy")


def test_a_tpu_takes_a_branch_on_a_number():
    pytest.importorskip("jax")
    run(on_a_number, floats(8, 8), floats(8, 8), 1.0, target="tpu")


def gather(T, P):
    return T[P] * np.float32(2)


def scatter(T, P):
    for k in range(len(P)):
        T[P[k]] += np.float32(k)


def halve(T, P):
    while T.max() > np.float32(0.1):
        T *= np.float32(0.5)


@pytest.mark.parametrize("function, count", [(gather, 3), (gather, 60), (scatter, 5), (halve, 1)])
def test_arrays_are_copied_to_a_scalar_unit_that_lacks_the_main_memory(function, count):
    run(function, floats(9, 4), integers(np.int32, count, low=-9, high=8), target=chip(scalar=["UB"], UB=512))


def test_arrays_that_do_not_fit_it_ask_for_the_main_memory():
    with pytest.raises(tw.Error, match=r"(?s)scalar unit would need GM.*overflow UB"):
        run(halve, floats(90, 4), 0, target=chip(scalar=["UB"], UB=512))


def test_an_argmax_needs_no_int64():
    def positions(X):
        return X.argmax(-1).astype(np.int32), X.argmin(0).astype(np.float32)

    X = floats(5, 9)
    X[2, 3] = np.nan
    run(positions, X, target=chip(scalar=()))


def test_a_search_that_finds_nothing_keeps_its_value_in_int32():
    def first(X, Y):
        for i in range(len(X)):
            position = np.int64(2**63 - 1)
            for k in range(X.shape[1]):
                position = min(position, np.int64(k if X[i, k] > 1 else 2**63 - 1))
            Y[i] = np.float32(position)

    run(first, floats(9, 4), floats(9), target=chip(scalar=()))


def square(A):
    return A @ A


@pytest.mark.parametrize(
    "target, reason",
    [
        (chip(L0A=8), "its smallest tile takes 16 bytes or more of L0A, which has 8"),
        (replace(chip(), links=[n for n in DAVINCI.links if n.target != "L0B"]), "no links lead from GM to L0B"),
        (chip(UB=4), "is left to the scalar unit: the buffers overflow UB"),
    ],
)
def test_an_unused_intrinsic_is_told_why(target, reason):
    assert reason in run(square, floats(8, 8), target=target).report.notes[-1]


def test_tiles_do_not_shrink_for_more_buffers_than_a_memory_holds(monkeypatch):
    roots, place_nest = [], placement.place_nest

    def counted(planner, root, allowance):
        roots.append(root.node)
        place_nest(planner, root, allowance)

    def many(X):
        for i in range(len(X)):
            for _ in range(1):
                X[i, 0], X[i, 1], X[i, 2] = X[i, 1] + X[i, 2], X[i, 0] * X[i, 2], X[i, 0] - X[i, 1]

    base = chip(cores=1)
    memories = [tw.Memory("UB", 1024, rows=4, row_bytes=64) if m.name == "UB" else m for m in base.memories]
    monkeypatch.setattr(placement, "place_nest", counted)
    run(many, floats(5, 3), target=replace(base, memories=memories))
    assert len(roots) > 1 == roots.count(roots[0])
