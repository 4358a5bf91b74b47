"""Irregular loops beside Numba with and without its threads, and short array programs beside NumPy.

Each returns its result. The loops are written as for Numba, so `prange` marks those that it may run on threads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import FunctionType

import numpy as np

import tilewright as tw

prange = range


def collatz_lengths(starts):
    lengths = np.zeros(len(starts), np.int64)
    for i in prange(len(starts)):
        n, steps = starts[i], 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        lengths[i] = steps
    return lengths


def kepler_anomalies(mean, eccentricity):
    found = np.empty_like(mean)
    for i in prange(len(mean)):
        anomaly = mean[i]
        for _ in range(50):
            error = anomaly - eccentricity[i] * math.sin(anomaly) - mean[i]
            if abs(error) < 1e-13:
                break
            anomaly -= error / (1 - eccentricity[i] * math.cos(anomaly))
        found[i] = anomaly
    return found


def page_rank_step(offsets, sources, rank):
    new = np.empty_like(rank)
    for page in prange(len(rank)):
        received = 0.0
        for link in range(offsets[page], offsets[page + 1]):
            received += rank[sources[link]]
        new[page] = 0.15 + 0.85 * received
    return new


def joint_histogram(first, second):
    counts = np.zeros((64, 64), np.int64)
    for i in range(len(first)):
        counts[first[i] // 4, second[i] // 4] += 1
    return counts


def smoothed_rows(prices, weight):
    smooth = np.empty_like(prices)
    for row in prange(prices.shape[0]):
        level = prices[row, 0]
        for t in range(prices.shape[1]):
            level += weight * (prices[row, t] - level)
            smooth[row, t] = level
    return smooth


def nearest_colours(pixels, palette):
    chosen = np.empty(len(pixels), np.int64)
    for i in prange(len(pixels)):
        least, which = np.inf, 0
        for k in range(len(palette)):
            distance = 0.0
            for channel in range(3):
                distance += abs(pixels[i, channel] - palette[k, channel])
            if distance < least:
                least, which = distance, k
        chosen[i] = which
    return chosen


def warping_distance(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(len(a)):
        for j in range(len(b)):
            cost[i + 1, j + 1] = (a[i] - b[j]) ** 2 + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1]


def life_on_a_torus(cells, generations):
    height, width = cells.shape
    for _ in range(generations):
        new = np.empty_like(cells)
        for y in prange(height):
            for x in range(width):
                around = 0
                for dy in range(-1, 2):
                    for dx in range(-1, 2):
                        around += int(cells[(y + dy) % height, (x + dx) % width])
                new[y, x] = around == 3 or (around == 4 and cells[y, x] == 1)
        cells = new
    return cells


def connected_components(edges, count):
    parent = np.arange(count)
    for edge in range(len(edges)):
        a, b = edges[edge, 0], edges[edge, 1]
        while parent[a] != a:
            parent[a] = parent[parent[a]]
            a = parent[a]
        while parent[b] != b:
            parent[b] = parent[parent[b]]
            b = parent[b]
        parent[max(a, b)] = min(a, b)
    return parent


def zero_crossings(signal):
    found = []
    for t in range(1, len(signal)):
        if signal[t - 1] < 0 <= signal[t]:
            found.append(t)
    return np.array(found)


def julia_set(side, c):
    counts = np.zeros((side, side), np.int32)
    for y in prange(side):
        for x in range(side):
            z = complex(3 * x / side - 1.5, 3 * y / side - 1.5)
            while counts[y, x] < 100 and z.real**2 + z.imag**2 < 4:
                z = z * z + c
                counts[y, x] += 1
    return counts


def option_price(generator, paths):
    payoff = 0.0
    for _ in range(paths):
        price = 100.0
        for _ in range(20):
            price *= math.exp(0.04 * generator.standard_normal())
        payoff += max(price - 100.0, 0.0)
    return payoff / paths


def quartile_range(x):
    return np.percentile(x, 75) - np.percentile(x, 25)


def has_outlier(x):
    return (np.abs(x) > 4).any()


def decibels_and_phase(x, y):
    return 20 * np.log10(np.hypot(x, y)) + np.arctan2(y, x)


def standardized(table):
    return (table - table.mean(0)) / table.std(0)


def hash_slots(keys, size):
    return keys * 2654435761 % size


def points_inside(points):
    return points[(points**2).sum(1) < 1]


def complex_product(a, b):
    return a @ b


def low_pass(signal):
    spectrum = np.fft.rfft(signal - signal.mean())
    return np.fft.irfft(spectrum * np.exp(-((np.arange(len(spectrum)) / 5000) ** 2)))


def column_means(table):
    return np.nanmean(table, axis=0)


def distribution(x):
    return np.histogram(x, 100)[0]


def _under_numba(function, parallel, *args):
    numba = import_module("numba")
    own = FunctionType(function.__code__, function.__globals__ | {"prange": numba.prange})
    return partial(numba.njit(own, parallel=parallel, fastmath={"reassoc", "contract"}, error_model="numpy"), *args)


@dataclass(frozen=True)
class ArrayProgram:
    """It stands for a `Case` in a race."""

    function: Callable
    arguments: Callable
    compared: Callable = np.asarray
    target = 0.9
    restore = False

    def ours(self, *args):
        return partial(tw.jit(self.function), *args)

    @property
    def peers(self):
        return {"numpy": partial(partial, self.function)}


class LoopProgram(ArrayProgram):
    @property
    def peers(self):
        settings = {"numba": False, "numba-threads": True}
        if "prange" not in self.function.__code__.co_names:
            del settings["numba-threads"]
        return {name: partial(_under_numba, self.function, parallel) for name, parallel in settings.items()}


def _links(generator):
    offsets = np.append(0, np.minimum(generator.zipf(1.7, 200_000), 2000).cumsum())
    return offsets, generator.integers(0, 200_000, offsets[-1], np.int32), generator.random(200_000)


def _normal(*shapes, dtype=np.float64):
    return lambda generator: [generator.standard_normal(shape, dtype) for shape in shapes]


CASES = {
    program.function.__name__.replace("_", "-"): program
    for program in (
        LoopProgram(collatz_lengths, lambda _: [np.arange(1, 100_000)]),
        LoopProgram(kepler_anomalies, lambda g: [3 * g.random(200_000), 0.8 * g.random(200_000)]),
        LoopProgram(page_rank_step, _links),
        LoopProgram(joint_histogram, lambda g: list(g.integers(0, 256, (2, 4_000_000), np.uint8))),
        LoopProgram(smoothed_rows, lambda g: [g.random((500, 2000)), 0.1]),
        LoopProgram(nearest_colours, lambda g: [g.random((200_000, 3)), g.random((32, 3))]),
        LoopProgram(warping_distance, _normal(2000, 1800)),
        LoopProgram(life_on_a_torus, lambda g: [g.integers(0, 2, (700, 900), np.uint8), 10]),
        LoopProgram(connected_components, lambda g: [g.integers(0, 200_000, (300_000, 2)), 200_000]),
        LoopProgram(zero_crossings, _normal(2_000_000)),
        # Numba fuses products into additions, which moves a few points across the border.
        LoopProgram(julia_set, lambda _: [700, -0.8 + 0.156j], compared=lambda counts: np.float32(counts.mean())),
        LoopProgram(option_price, lambda g: [g, 50_000]),
        ArrayProgram(quartile_range, _normal(1_000_000)),
        ArrayProgram(has_outlier, _normal(4_000_000)),
        ArrayProgram(decibels_and_phase, _normal(1_000_000, 1_000_000, dtype=np.float32)),
        ArrayProgram(standardized, lambda g: [np.asfortranarray(g.random((100_000, 30)))]),
        ArrayProgram(hash_slots, lambda g: [g.integers(0, 1 << 31, 2_000_000), 1_000_003]),
        ArrayProgram(points_inside, _normal((1_000_000, 3))),
        ArrayProgram(complex_product, lambda g: list(g.random((2, 600, 600)) + 1j * g.random((2, 600, 600))), np.abs),
        ArrayProgram(low_pass, _normal(1 << 18)),
        ArrayProgram(column_means, lambda g: [np.where(g.random((20_000, 100)) < 0.1, np.nan, g.random(100))]),
        ArrayProgram(distribution, _normal(2_000_000)),
    )
}
