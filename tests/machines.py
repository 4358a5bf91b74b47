"""Draws small accelerators."""

from dataclasses import replace

import numpy as np

import tilewright as tw


def product_of(dtype):
    def multiply(A, B, C):
        for i, j, k in np.ndindex(2, 4, 2):
            C[i, j] += A[i, k] * B[k, j]

    shapes = (2, 2), (2, 4), (2, 4)
    operands = {name: tw.Operand(memory=f"L0{name}") for name in "ABC"}
    return tw.intrinsic(multiply, *(tw.Tensor(shape, dtype) for shape in shapes), operands=operands)


def small_machine(draw, dtype):
    """A Da Vinci with so little room that short loops need tiles."""
    base, room = tw.chip(draw.choice(["davinci", "davinci-910b"])), draw.choice([512, 1024, 4096, 65536])
    memories = [base.memories[0], *(tw.Memory(each.name, room) for each in base.memories[1:])]
    cube, vector, scalar = base.units
    units = [
        replace(cube, intrinsics=[product_of(dtype)]),
        replace(vector, dtypes=["bool", np.dtype(dtype).name]),
        scalar,
    ]
    links = [replace(link, latency=0) for link in base.links]
    return replace(
        base, memories=memories, links=links, units=units, cores=draw.choice([1, 3]), flag_ids=draw.choice([2, 8])
    )
