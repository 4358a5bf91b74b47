"""Lists that grow, lists as arguments, and recursion, which keeps its stack in one."""

import heapq

import numpy as np
import pytest

import tilewright as tw

from oracle import check, floats, integers, same

LABELS = integers(int, 50, low=0, high=8)


def test_appending_to_an_empty_list():
    def peaks(x):
        found = []
        for i in range(1, len(x) - 1):
            if x[i - 1] < x[i] > x[i + 1]:
                found.append(i)
        return np.array(found)

    check(same(peaks, floats(50)), peaks, np.zeros(50, np.float32))


def test_a_stack_and_the_other_methods():
    def kernel(heights):
        stack, taller = [], []
        for i, height in enumerate(heights):
            while stack and heights[stack[-1]] <= height:
                del stack[-1]
            taller.append(stack[-1] if stack else -1)
            stack.append(i)
        taller.remove(-1)
        taller.sort(reverse=True)
        return taller[1:] + stack * 2, sum(stack), max(taller), 3 in stack, taller.count(-1), stack == [1]

    same(kernel, LABELS)


def test_tuples_in_a_heap():
    def largest(x):
        heap = [(x[0], 0)]
        for i in range(1, len(x)):
            heapq.heappush(heap, (x[i], i))
            if len(heap) > 7:
                heapq.heappop(heap)
        heap.reverse()
        heap.insert(1, heap[-1])
        return heap, np.array(heap)

    same(largest, floats(50, dtype=float))


def test_arrays_in_a_list():
    def kernel(table, lengths):
        parts = [table[i, : lengths[i]] * 2 for i in range(len(table))]
        return parts, np.concatenate(parts), np.vstack([row + 1 for row in table if row[0] > 0])

    same(kernel, floats(12, 7), LABELS)


def test_a_search_through_lists_of_neighbours():
    def reached(path):
        neighbours = [[] for _ in range(9)]
        for i in range(len(path) - 1):
            neighbours[path[i]].append(int(path[i + 1]))
        queue, seen = [0], [False] * 9
        for node in queue:
            for other in neighbours[node]:
                if not seen[other]:
                    seen[other] = True
                    queue.append(other)
        return queue, neighbours, seen

    same(reached, LABELS)


def test_a_repeated_row_is_shared():
    def kernel(x):
        rows = [[0.0] * 3] * 2
        rows[0][1] = x[0]
        return rows, x[None].tolist()

    same(kernel, floats(1, dtype=float))


def test_an_array_that_is_changed_under_two_names_is_refused():
    def kernel(x):
        rows, row = [], np.zeros(2)
        for v in x:
            row[0] = v
            rows.append(row)
        return rows

    with pytest.raises(tw.Error, match="Put a copy into the list"):
        tw.jit(kernel)(floats(3))


def test_lists_as_arguments():
    def kernel(weights, series, groups, pairs):
        sums = [sum(weights[n] * series[n].sum() for n in group) for group in groups]
        return np.array(sums), np.array(weights) * 2, max(pairs), len(series[-1]), weights[1:]

    compiled = tw.jit(kernel)
    for n in 3, 5, 4:
        series = [floats(m, 2, dtype=float) for m in range(n)]
        check(compiled, kernel, [0.5] * n, series, [[0, 2], [n - 1]], [(m % 2, m / 2) for m in range(n)])


def test_a_list_argument_is_never_changed_in_secret():
    for change in (lambda items: items.append(items[0])), (lambda items: items[0].fill(1)):
        with pytest.raises(tw.Error, match="items is a list, which a kernel cannot change"):
            tw.jit(change)([floats(2)])
    with pytest.raises(tw.Error, match="of one type, but they are: float, int"):
        tw.jit(lambda items: len(items))([1, 2.5])


def quicksort(x, low, high):
    if high - low < 2:
        return 0
    end = low
    for i in range(low, high):
        if x[i] <= x[high - 1]:
            x[i], x[end] = x[end], x[i]
            end += 1
    return 1 + max(quicksort(x, low, end - 1), quicksort(x, end, high))


def root(parents, node):
    if parents[node] != node:
        parents[node] = root(parents, parents[node])
    return parents[node]


def test_recursion_that_depends_on_data():
    same(quicksort, floats(200), 0, 200)
    same(root, np.maximum(np.arange(30) - 2, 0), 27)
    same(fibonacci, 12)


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
