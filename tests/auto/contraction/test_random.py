"""Random products with random conditions give what their loops give as written, also on data that is not finite."""

import random

import numpy as np
import pytest

import tilewright as tw

from oracle import assert_same, define

CONDITIONS = (
    *("k <= i", "k > j", "j <= i", "k != i", "abs(k - j) < 14", "i + k >= 30", "2 * k < i + 9", "b != 1", "k % 2 == 0"),
    *("M[i, k]", "M[k, j]", "M[i, j]", "M[0, k]", "M[b, k]", "not M[i, 0]", "A[b, i, k] > 0"),
    *("k < L[i]", "L[i] < L[j]", "(M[i, k] or k < 3)"),
)
FACTORS = (
    ("A[b, i, k]", "A[b, k, i]", "A[0, i, k]", "A[b, i // 4, k]", "2 * A[b, i, k]", "A[b, i, i + k]"),
    ("B[b, k, j]", "B[b, j, k]", "B[b // 2, k, j]", "B[j // 8 % 2, k, j]", "A[b, j, k]", "B[b, i + k, j]"),
)
UPDATES = "{t} + {a} * {b}", "{t} - {a} * {b}", "min({t}, {a} + {b})", "np.maximum({t}, {a} + {b})"


def random_product(draw):
    """Returns the source of a nest in which each condition stands somewhere inside the loops that it needs."""
    extents = {"b": draw.choice([1, 2, 4]), **{name: draw.choice([9, 24, 33, 56, 61]) for name in "ijk"}}
    order, has_variable = draw.sample("bijk", 4), draw.random() < 0.3
    if has_variable:
        order.sort(key=lambda name: name == "k")
    lines = [f"for {name} in range({extents[name]}):" for name in order]
    for condition in draw.sample(CONDITIONS, draw.choice([1, 1, 2])):
        names = compile(condition, "", "eval").co_names
        needed = max(n for n, line in enumerate(lines) if line.startswith("for") and line.split()[1] in names)
        lines.insert(draw.randint(needed + 1, len(lines)), f"if {condition}:")
    target = "t" if has_variable else "C[b, i, j]"
    update = draw.choice(UPDATES).format(t=target, a=draw.choice(FACTORS[0]), b=draw.choice(FACTORS[1]))
    lines = [" " * (n + 1) + line for n, line in enumerate([*lines, f"{target} = {update}"])]
    if has_variable:
        depth = next(n for n, line in enumerate(lines) if "for k" in line)
        lines.insert(depth, " " * (depth + 1) + draw.choice(["t = A[1, 1, 1]", "t = C[b, i, j]"]))
        lines.append(" " * (depth + 1) + "C[b, i, j] = t")
    return "def product(A, B, C, M, L):\n" + "\n".join(lines)


def check_product(seed, target="cpu"):
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    source, dtype = random_product(draw), draw.choice([np.float32, np.float32, np.float64, np.int32])
    function, kernels = define(source), []
    for density, is_finite in (0.5, True), (0.5, False), (0.003, True):
        a, b, c = (generator.integers(-9, 9, (4, 128, 128)).astype(dtype, order="CF"[seed % 5 == 0]) for _ in range(3))
        if not is_finite and dtype != np.int32:
            for array in draw.choice([[a], [b], [a, b]]):
                array[:, *generator.integers(2, 33, (2, 4))] = np.inf, -np.inf, np.nan, np.inf
        args = a, b, c, generator.random((64, 64)) < density, generator.integers(0, 64, 64)
        if not kernels:
            options = {"strict": seed % 7 == 0} if target == "cpu" else {"target": target, "simulate": True}
            kernels = [tw.jit(function, **options), tw.build(tw.program(function, *args))]
        kernels[1](a, b, expected := c.copy("K"), *args[3:])
        kernels[0](*args)
        assert_same(c, expected, exact=True)


@pytest.mark.parametrize("seed", range(16))
def test_random_products(seed):
    check_product(seed)
