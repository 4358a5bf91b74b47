"""A matmul scheduled by hand. docs/tutorial.md explains each step."""

import numpy as np

import tilewright as tw


def matmul(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            C[i, j] = 0
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def schedule(program):
    s = tw.Schedule(program)
    (block,) = s.blocks(writes="C")
    i, j, k = s.loops(block)

    # Tile for the registers and the caches.
    rows, columns = 6, 2 * tw.host_target().lanes("float32")
    i_tile, i_point = s.split(i, rows)
    j_block, j_tile, j_point = s.split(j, 128 // columns, columns)
    k_block, k_point = s.split(k, 384)
    s.reorder(j_block, k_block, i_tile, j_tile, k_point, i_point, j_point)

    # Keep a tile of C in registers, and pack a block of B.
    c_tile = s.reindex(block, "C", at=j_tile, memory="register")
    b_packed = s.reindex(block, "B", at=k_block)
    s.pad(block, i_point, j_point)

    # Unroll and vectorize whatever touches the registers.
    for name in c_tile, block, f"{c_tile}_store":
        *_, row, column = s.loops(name)
        s.unroll(row)
        s.vectorize(column)

    # Read B row by row, and give each thread blocks of columns.
    *_, panel, step, column = s.loops(b_packed)
    s.reorder(step, panel)
    s.vectorize(column)
    s.parallel(j_block)
    return s


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 500, 500), np.float32)
    c = np.empty_like(a)
    s = schedule(tw.program(matmul, a, b, c))
    tw.build(s.program)(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-3)
    print(s)
