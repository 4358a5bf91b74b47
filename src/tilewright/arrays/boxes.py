"""The operators of object detectors: choosing among boxes that overlap, and pooling the image inside each box."""

from typing import NamedTuple

import numpy as np

from tilewright.arrays.elementwise import clip, maximum, minimum
from tilewright.arrays.indexing import checked_index
from tilewright.arrays.lazy import LazyArray, compute, looped, measured, reduced
from tilewright.arrays.movement import full, pick, reshape, stack
from tilewright.arrays.reduce import reduce_axes
from tilewright.arrays.selection import coordinates, leading
from tilewright.arrays.shapes import Indices, check_sizes, same_shape
from tilewright.arrays.sorting import is_after, make_heap, pop_heap
from tilewright.arrays.terms import Term, number, where
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import at_least, conjunction
from tilewright.ir.index import ONE, Index, index

_AT_ONCE = 32
"""A box is compared with so many others without a branch, which lets vectors do it."""


def box_edges(boxes: LazyArray, is_centered: bool) -> LazyArray:
    """Converts two opposite corners, or a centre and a size, to the two lower edges and the two upper ones."""
    first, second = ([pick(boxes, boxes.rank - 1, n) for n in pair] for pair in ((0, 1), (2, 3)))
    if is_centered:
        lows = [middle - size / 2 for middle, size in zip(first, second, strict=True)]
        highs = [middle + size / 2 for middle, size in zip(first, second, strict=True)]
        return stack([*lows, *highs], -1)
    return stack([*map(minimum, first, second), *map(maximum, first, second)], -1)


def unsuppressed(
    edges: LazyArray, scores: LazyArray, most: LazyArray, overlap: LazyArray, threshold: LazyArray | None
) -> LazyArray:
    """Suppresses non-maxima, and lists the image, the class and the number of each box that is left.

    For each image and class it goes through the boxes with scores above the `threshold`, from the best on. It keeps
    the `most` that it can, but none whose intersection over union with a kept one is above `overlap`.
    """
    same_shape(edges.shape, (scores.shape[0], scores.shape[2], index(4)), "each score needs a box of four numbers")
    takes_all = threshold is None

    def suppress(E: Array, S: Array, limit: Array, ratio: Array, floor: Array, chosen: Array, count: Array) -> None:
        images, classes, boxes = S.shape
        heap, places = np.empty(boxes, S.dtype), np.empty(boxes, np.int64)
        kept = np.zeros((boxes // _AT_ONCE + 1, 4, _AT_ONCE), E.dtype)
        total = 0
        for image, kind in np.ndindex(images, classes):
            waiting = 0
            for n in range(boxes):
                if takes_all or S[image, kind, n] > floor[0]:
                    heap[waiting], places[waiting] = S[image, kind, n], n
                    waiting += 1
            make_heap(heap, places, waiting, is_after)
            taken = 0
            while waiting > 0 and taken < limit[0]:
                best = pop_heap(heap, places, waiting, is_after)
                waiting -= 1
                passed = 0
                while passed < taken and not _overlaps(
                    E[image, best], kept[passed // _AT_ONCE], taken - passed, ratio[0]
                ):
                    passed += _AT_ONCE
                if passed >= taken:
                    kept[taken // _AT_ONCE, :, taken % _AT_ONCE] = E[image, best]
                    chosen[total + taken] = (image * classes + kind) * boxes + best
                    taken += 1
            total += taken
        count[0] = total

    settings = (reshape(x, [1]) for x in (most, overlap, overlap if threshold is None else threshold))
    chosen, count = looped(suppress, [edges, scores, *settings], ((scores.size,), INT64), ((ONE,), INT64))
    return coordinates(leading(chosen, measured(count)), scores.shape, 1)


def _overlaps(box: Array, others: Array, count: int, ratio: float) -> np.int32:
    """Counts those of the first columns of `others` whose intersection over union with a box is above a ratio."""
    top, left, bottom, right = box[0], box[1], box[2], box[3]
    area = (bottom - top) * (right - left)
    found = np.int32(0)
    for n in range(_AT_ONCE):
        height = min(bottom, others[2, n]) - max(top, others[0, n])
        width = min(right, others[3, n]) - max(left, others[1, n])
        union = area + (others[2, n] - others[0, n]) * (others[3, n] - others[1, n]) - height * width
        found += np.int32((n < count) & (height > 0) & (width > 0) & (height * width / union > ratio))
    return found


class _Taps(NamedTuple):
    """Holds the pixels along one axis that `pooled_regions` reads, by box, bin, sample and side of the sample."""

    positions: LazyArray
    weights: LazyArray
    samples: LazyArray
    """For each box, how many samples a bin has. The tables are as long as the most that any has."""


def pooled_regions(
    x: LazyArray, boxes: LazyArray, images: LazyArray, bins: tuple[int, int], samples: int, is_aligned: bool, mode: str
) -> LazyArray:
    """Divides each box of `x1, y1, x2, y2` into bins, and pools bilinear samples of its image in each (RoIAlign).

    A bin has so many `samples` along each axis, or with 0 one for each pixel. The `mode` is "avg" or "max".
    """
    same_shape(boxes.shape, (images.size, index(4)), "each image number needs a box of four numbers")
    check_sizes(conjunction(at_least(extent, 1) for extent in x.shape[2:]), "its images are empty")
    corners = boxes.widened() - 0.5 if is_aligned else boxes.widened()

    def taps(axis: int) -> _Taps:
        starts = pick(corners, 1, 1 - axis)
        lengths = pick(corners, 1, 3 - axis) - starts
        steps = (lengths if is_aligned else maximum(lengths, 1)) / bins[axis]
        return _bilinear_taps(starts, steps, bins[axis], samples, x.shape[2 + axis])

    rows, columns = taps(0), taps(1)
    owners = compute(images.shape, lambda at: Term(checked_index(images[at], x.shape[0])))

    def term(at: Indices, step: Indices) -> Term:
        box, channel, i, j = at
        row, column = (box, i, step[0], step[2]), (box, j, step[1], step[3])
        pixel = x[owners[box].as_index(), channel, rows.positions[row].as_index(), columns.positions[column].as_index()]
        weighted = rows.weights[row] * columns.weights[column] * pixel.widened()
        if samples:
            return weighted
        counts = (Term(step[0]) < rows.samples[box]) & (Term(step[1]) < columns.samples[box])
        return where(counts, weighted, 0 if mode == "avg" else -np.inf)

    depths = rows.weights.shape[2], columns.weights.shape[2], 2, 2
    pooled = reduced([images.size, x.shape[1], *bins], "add" if mode == "avg" else "max", depths, term)
    counts = reshape(rows.samples * columns.samples, [images.size, 1, 1, 1])
    return where(counts > 0, pooled / counts.astype(pooled.dtype) if mode == "avg" else pooled, 0).astype(x.dtype)


def _bilinear_taps(starts: LazyArray, steps: LazyArray, bins: int, samples: int, extent: Index) -> _Taps:
    """Places samples evenly in bins of some length. One that is over a pixel away from the image has no weight."""
    counts = full(starts.shape, samples, INT64) if samples else maximum(steps.apply("ceil").astype(INT64), 0)
    most = index(samples) if samples else measured(maximum(reduce_axes(counts, "maximum", [0]), 1))

    def tap(at: Indices) -> tuple[Term, Term]:
        box, part, sample, side = at
        step, dtype = steps[box], steps.dtype
        place = starts[box] + step * part + (number(sample, dtype) + 0.5) * step / counts[box].astype(dtype)
        inside = place.apply("fmax", 0).apply("min", extent - 1)
        below = inside.apply("floor")
        weight = where(Term(at_least(side, 1)), inside - below, 1 - (inside - below))
        return clip(below.astype(INT64) + side, 0, extent - 1), where((place < -1) | (place > extent), 0, weight)

    shape = starts.size, bins, most, 2
    return _Taps(compute(shape, lambda at: tap(at)[0]), compute(shape, lambda at: tap(at)[1]), counts)
