"""Calls: specialization, argument checks, captured values, freezing, threads and forks."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.runtime import cache

from oracle import assert_same, check, define, floats, same


def scale(X, Y, by=2.0):
    for i in range(len(X)):
        Y[i] = by * X[i]


def test_a_kernel_is_reused_until_the_arguments_differ():
    f = tw.jit(scale)
    kernel = f.compile(floats(5), floats(5))
    assert f.compile(tw.Tensor(5), Y=tw.Tensor(5), by=3.5) is kernel
    others = [(floats(6), floats(6)), (floats(10)[::2], floats(5)), (floats(5, dtype=np.float64), floats(5))]
    assert len({kernel, *(f.compile(*args) for args in others), f.compile(floats(5), floats(5), 2)}) == 5
    for args in others:
        check(f, scale, *args)


@pytest.mark.parametrize(
    "args, problem",
    [
        ((floats(6), floats(5)), "argument X of scale must be of shape"),
        ((floats(5, dtype=np.float64), floats(5)), "1-D float32"),
        ((floats(10)[::2], floats(5)), "strides"),
        (([1.0] * 5, floats(5)), "NumPy array"),
        ((floats(5), floats(5), 2), "of type float"),
        ((floats(5),), "missing"),
        ((floats(5), np.broadcast_to(floats(5), 5)), "read-only"),
        ((np.ma.array(floats(5)), floats(5)), "MaskedArray"),
        ((np.frombuffer(bytes(21), np.float32, 5, 1), floats(5)), "not aligned"),
    ],
)
def test_a_kernel_validates_its_arguments(args, problem):
    with pytest.raises(tw.Error, match=problem):
        tw.jit(scale).compile(floats(5), floats(5))(*args)


def test_overlap_is_refused_unless_the_views_are_the_same_or_disjoint():
    base, f = floats(40), tw.jit(scale)
    check(f, scale, base[:20], base[20:])
    check(f, scale, base[::2], base[1::2])
    check(f, scale, base, base)
    with pytest.raises(tw.Error, match="overlap"):
        f(base[:20], base[1:21])
    with pytest.raises(tw.Error, match="overlap"):
        f(base[:20], np.lib.stride_tricks.as_strided(floats(1), (20,), (0,)))
    with pytest.raises(tw.Error, match="same array"):
        f.compile(floats(40), floats(40))(base, base)


def test_captured_values_are_read_on_every_call():
    settings = SimpleNamespace(gain=2.0, table=floats(4))
    offset = 1

    def kernel(X):
        for i in range(3):
            X[i] = settings.gain * settings.table[i + offset]

    f = tw.jit(kernel)
    check(f, kernel, floats(3))
    for change in {"gain": -0.0}, {"gain": 3}, {"table": floats(4)}, {"table": floats(9)}:
        vars(settings).update(change)
        check(f, kernel, floats(3))
    offset = 0
    settings.table[:] = 5
    check(f, kernel, floats(3))


def test_a_size_that_keeps_changing_stops_causing_compiles():
    def head(X, n):
        for i in range(n):
            X[i] = i

    f = tw.jit(head)
    for n in range(2, 20):
        check(f, head, floats(n + 3), n)
    assert len(cache.entry_sizes()) == 5
    with pytest.raises(IndexError):
        f(floats(3), 4)


def test_sizes_that_keep_changing_are_scheduled_for_larger_ones():
    f = tw.jit(kernels.matmul)
    for n in 1, 2, 3, 4, 5, 6, 70:
        check(f, kernels.matmul, floats(n, n), floats(n, n), floats(n, n))
    assert min(f.compile(*[tw.Tensor((900, 900))] * 3).program.hints.values()) >= 256


def test_a_dynamic_kernel_serves_every_size():
    kernel = tw.jit(kernels.matmul, dynamic=True).compile(*[tw.Tensor((300, 300)) for _ in range(3)])
    for m, k, n in (0, 3, 2), (3, 0, 2), (1, 1, 1), (13, 400, 7), (31, 5, 70):
        check(kernel, kernels.matmul, floats(m, k), floats(k, n), floats(m, n))
    result = floats(4, 4)
    before = result.copy()
    with pytest.raises(IndexError, match="axis 0 of B"):
        kernel(floats(4, 5), floats(4, 4), result)
    assert (result == before).all()


def test_frozen_arrays_are_copied_and_packed_once():
    a, b, c = floats(20, 30), floats(30, 50), floats(20, 50)
    expected, layer = a @ b, tw.jit(kernels.matmul).freeze(B=b)
    other = tw.jit(kernels.matmul).freeze(B=2 * b)
    b[...] = 0
    layer(a, c)
    assert_same(c, expected)
    other(a, C=c)
    assert_same(c, 2 * expected)
    assert "tw_pack(" in layer.compile(a, c).source
    assert len(cache.entry_sizes()) == 1
    with pytest.raises(tw.Error, match="writes to it"):
        tw.jit(kernels.matmul).freeze(C=c)(a, b)
    with pytest.raises(tw.Error, match="cannot freeze D"):
        layer.freeze(D=b)


def test_the_report_says_what_was_done():
    a, b, c = floats(3, 96, 96)
    report = tw.jit(kernels.matmul).compile(a, b.T, c).report  # b has to be packed
    facts = json.loads(json.dumps(report.to_dict()))
    assert facts["intrinsics"][-1].startswith("outer_add_float32")
    assert facts["traffic"]["register->global"] == 96 * 96 * 4
    assert facts["trials"] == 0
    assert facts["workspace_bytes"] > 0
    assert all(word in facts["schedule_tree"] for word in ("domain", "band", "coincident", "extension", "mark"))
    assert "register tiles" in str(report)
    assert "register tiles" in report._repr_html_()


def test_hostile_names_stay_names():
    function = define("""
        def int(float, tw_pool, é, INT64_MAX):
            for asm in range(3):
                _x = é / 3
                float[asm] = tw_pool[asm] * _x + INT64_MAX * _x
    """)
    same(function, floats(3), floats(3), 2.0, 1.0)
    function.__name__ = "x */ #error <b>"
    page = same(function, floats(3), floats(3), 2.0, 1.0).report._repr_html_()
    assert "#error &lt;b&gt;" in page and "#error <b>" not in page


def test_threads_share_a_function_and_get_the_same_bits(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    f, a = tw.jit(kernels.matmul), floats(200, 200)

    def run(_):
        f(a, a, c := np.empty_like(a))
        return c

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(24)))
    assert_same(results[0], a @ a)
    assert all(np.array_equal(result, results[0]) for result in results)


def test_a_forked_child_has_threads_of_its_own():
    script = """
import os, numpy as np, tilewright as tw
from benchmarks.kernels import matmul
f, a, c, d = tw.jit(matmul), np.ones((200, 200)), np.zeros((200, 200)), np.zeros((200, 200))
f(a, a, c)
if not os.fork():
    f(a, a, d)
    os._exit(int(not (d == 200).all()))
raise SystemExit(os.wait()[1])
"""
    root = os.path.dirname(os.path.dirname(kernels.__file__))
    subprocess.run(
        [sys.executable, "-c", script], cwd=root, env=os.environ | {"TILEWRIGHT_THREADS": "2"}, check=True, timeout=120
    )


def test_an_error_in_a_parallel_loop_reaches_the_caller(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")

    def gather(X, order, Y):
        for i in range(len(Y)):
            Y[i] = X[order[i]]

    order = np.zeros(100_000, np.int64)
    kernel = same(gather, floats(3), order, floats(100_000))
    assert "parallel_for(" in kernel.source
    order[-5] = 3
    with pytest.raises(IndexError, match="axis 0 of X"):
        kernel(floats(3), order, floats(100_000))


def test_a_function_can_be_pickled():
    check(pickle.loads(pickle.dumps(tw.jit(scale))), scale, floats(4), floats(4))


def test_a_temporary_that_no_memory_can_hold_is_an_error():
    def kernel(X, n):
        T = np.zeros((n, n, n))
        X[0] = T[0, 0, 0]

    with pytest.raises(tw.Error, match="working memory"):
        tw.jit(kernel, dynamic=True)(np.ones(1), 2**30)
