"""Slices that do not lie on tiles, in copies and in the vector unit's accesses."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw

from oracle import define, same

pl = pytest.importorskip("jax.experimental.pallas")


def with_small_tiles(capacity):
    """A TPU whose tiles are 2 x 4, so that small arrays have many."""
    base = tw.chip("tpu")
    return replace(base, memories=[base.memories[0], tw.Memory("VMEM", capacity, rows=2, row_bytes=16)])


def check_slices(seed):
    """Adds two strided and transposed parts of arrays into a third."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    extents = dict(zip("ijk", (draw.choice([1, 2, 3, 5, 9]) for _ in range(draw.choice([1, 2, 2, 3]))), strict=False))
    dtype = draw.choice([np.int32, np.int32, np.int16, np.int8])
    elements, arrays = [], []
    for name in "YAB":
        loops = draw.sample(list(extents), len(extents) if name == "Y" else draw.randint(1, len(extents)))
        sides = [(draw.choice([1, 1, 2, 3]), loop, draw.randrange(5)) for loop in loops]
        elements.append(f"{name}[{', '.join(f'{step} * {loop} + {start}' for step, loop, start in sides)}]")
        shape = [step * extents[loop] + start + draw.randrange(3) for step, loop, start in sides]
        arrays.append(numbers.integers(-100, 100, shape).astype(dtype))
    loops = f"for {', '.join(extents)}, in np.ndindex{(*extents.values(),)}"
    source = f"def kernel(Y, A, B):\n    {loops}:\n        {elements[0]} = {elements[1]} ^ {elements[2]}\n"
    same(define(source), *arrays, target=with_small_tiles(draw.choice([2048, 4096, 65536])), simulate=True)


@pytest.mark.parametrize("seed", range(4))
def test_random_slices(seed, monkeypatch):
    promise = pl.multiple_of  # which nothing checks, so a false one is made to go out of bounds
    monkeypatch.setattr(pl, "multiple_of", lambda value, side: promise(value + value % side * 1000, side))
    check_slices(seed)
