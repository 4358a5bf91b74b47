"""Scientific programs in NumPy's array style, of the kind that NPBench collects, beside NumPy and Numba.

Each returns its result, or leaves it in its last argument. Numba is a peer where it compiles the same text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import numpy as np

import tilewright as tw


def jacobi_2d(steps, B, A):
    for _ in range(steps):
        B[1:-1, 1:-1] = 0.2 * (A[1:-1, 1:-1] + A[1:-1, :-2] + A[1:-1, 2:] + A[2:, 1:-1] + A[:-2, 1:-1])
        A[1:-1, 1:-1] = 0.2 * (B[1:-1, 1:-1] + B[1:-1, :-2] + B[1:-1, 2:] + B[2:, 1:-1] + B[:-2, 1:-1])


def heat_3d(steps, u):
    for _ in range(steps):
        middle = u[1:-1, 1:-1, 1:-1]
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        middle += 0.1 * (around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * middle)


def maxwell_2d(source, ex, ey, hz):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def limited_diffusion(field, rate):
    curvature = 4 * field[1:-1, 1:-1] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    down = curvature[1:, 1:-1] - curvature[:-1, 1:-1]
    down = np.where(down * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0.0, down)
    across = curvature[1:-1, 1:] - curvature[1:-1, :-1]
    across = np.where(across * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0.0, across)
    return field[2:-2, 2:-2] - rate * (down[1:] - down[:-1] + across[:, 1:] - across[:, :-1])


def pressure(steps, b, p):
    for _ in range(steps):
        old = p.copy()
        p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - b[1:-1, 1:-1]) / 4
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[:, 0] = p[:, 1]
        p[-1, :] = 0


def tridiagonal(lower, middle, upper, x):
    factors = np.empty_like(x)
    factors[0] = upper[0] / (middle[0] + 4)
    x[0] /= middle[0] + 4
    for k in range(1, len(x)):
        pivot = 1 / (middle[k] + 4 - lower[k] * factors[k - 1])
        factors[k] = upper[k] * pivot
        x[k] = (x[k] - lower[k] * x[k - 1]) * pivot
    for k in range(len(x) - 2, -1, -1):
        x[k] -= factors[k] * x[k + 1]


def great_circles(lat1, lon1, lat2, lon2):
    h = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * np.arctan2(np.sqrt(h), np.sqrt(1 - h))


def clipped_sum(first, second, a, b):
    return np.clip(first, 0.2, 0.8) * a + second * b + 1


def softmax(x):
    weights = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def perceptron(x, w1, b1, w2, b2):
    return softmax(np.maximum((x - 0.5) @ w1 + b1, 0) @ (w2 - 0.5) / 64 + b2)


def convolution(image, weights):
    taps = weights.shape[0]
    rows, columns = image.shape[1] - taps + 1, image.shape[2] - taps + 1
    result = np.empty((image.shape[0], rows, columns, weights.shape[3]), image.dtype)
    for i in range(rows):
        for j in range(columns):
            result[:, i, j, :] = np.sum(image[:, i : i + taps, j : j + taps, :, None] * weights[None], axis=(1, 2, 3))
    return result


def gemm(alpha, beta, A, B, C):
    C[:] = alpha * A @ B + beta * C


def normal_product(A, x):
    return (A @ x) @ A


def rank_two_update(u1, v1, u2, v2, y, A):
    A += np.outer(u1, v1) + np.outer(u2, v2)
    return A @ (y @ A)


def covariance(data):
    centered = data - np.sum(data, axis=0) / len(data)
    result = np.zeros((data.shape[1], data.shape[1]))
    for i in range(data.shape[1]):
        result[i, i:] = centered[:, i] @ centered[:, i:] / (len(data) - 1)
        result[i:, i] = result[i, i:]
    return result


def rank_k_update(A, C):
    for i in range(len(A)):
        C[i, : i + 1] *= 0.5
        for k in range(A.shape[1]):
            C[i, : i + 1] += 1.5 * A[i, k] * A[: i + 1, k]


def cholesky(A):
    for i in range(len(A)):
        A[i, i] += len(A)
        for j in range(i):
            A[i, j] = (A[i, j] - np.dot(A[i, :j], A[j, :j])) / A[j, j]
        A[i, i] = np.sqrt(A[i, i] - np.dot(A[i, :i], A[i, :i]))


def shortest_paths(D):
    for k in range(len(D)):
        D[:] = np.minimum(D, D[:, k : k + 1] + D[k : k + 1, :])


def n_body(steps, mass, position):
    velocity = np.zeros_like(position)
    for _ in range(steps):
        x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        pull = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        velocity += 1e-4 * np.hstack(((dx * pull) @ mass, (dy * pull) @ mass, (dz * pull) @ mass))
        position += 1e-2 * velocity


def radial_means(count, radius, data):
    result = np.zeros(count)
    for i in range(count):
        ring = np.logical_and(i / count <= radius, radius < (i + 1) / count)
        result[i] = data[ring].mean()
    return result


def _running(function, *args):
    return lambda: args[-1] if (result := function(*args)) is None else result


def _under_numba(function, *args):
    return _running(import_module("numba").njit(function, fastmath=True, error_model="numpy"), *args)


@dataclass(frozen=True)
class Program:
    """It stands for a `Case` in a race. A tuple among the operands is the shape of a random array."""

    function: Callable
    operands: tuple
    dtype: type = np.float64
    has_numba: bool = True
    target = 0
    restore = True
    compared = staticmethod(np.asarray)

    def arguments(self, generator):
        return [generator.random(each, self.dtype) if isinstance(each, tuple) else each for each in self.operands]

    def ours(self, *args):
        return _running(tw.jit(self.function), *args)

    @property
    def peers(self):
        numba = {"numba": partial(_under_numba, self.function)} if self.has_numba else {}
        return {"numpy": partial(_running, self.function), **numba}


CASES = {
    program.function.__name__.replace("_", "-"): program
    for program in (
        Program(jacobi_2d, (20, *[(700, 700)] * 2)),
        Program(heat_3d, (10, (100, 100, 100))),
        Program(maxwell_2d, ((20,), *[(700, 800)] * 3)),
        Program(limited_diffusion, ((196, 196, 80), (192, 192, 80))),
        Program(pressure, (200, *[(200, 200)] * 2)),
        Program(tridiagonal, ((100, 128, 128),) * 4),
        Program(great_circles, ((1_000_000,),) * 4),
        Program(clipped_sum, ((2000, 2000), (2000, 2000), 4.0, 3.0)),
        Program(softmax, ((16, 16, 128, 128),), np.float32, has_numba=False),
        Program(perceptron, ((64, 1000), (1000, 2000), (2000,), (2000, 1000), (1000,)), np.float32, has_numba=False),
        Program(convolution, ((8, 32, 32, 8), (5, 5, 8, 16)), np.float32, has_numba=False),
        Program(gemm, (1.5, 1.2, (1000, 1200), (1200, 1100), (1000, 1100))),
        Program(normal_product, ((4000, 5000), (5000,))),
        Program(rank_two_update, (*[(3000,)] * 5, (3000, 3000))),
        Program(covariance, ((600, 500),)),
        Program(rank_k_update, ((200, 150), (200, 200))),
        Program(cholesky, ((300, 300),)),
        Program(shortest_paths, ((400, 400),)),
        Program(n_body, (10, (500, 1), (500, 3))),
        Program(radial_means, (100, (400_000,), (400_000,))),
    )
}
