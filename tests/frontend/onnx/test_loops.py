"""Loops run natively, with one body for all iterations. ONNX Runtime is the reference."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.instructions import When, walk

from networks import expected, model_of
from oracle import assert_same, floats
from random_loops import check_loops

GPU = {"target": "cuda", "simulate": True}
NUMBERS = {"one": np.float32(1), "zero": np.float32(0), "first": [0], "second": [1], "unit": 1, "yes": True}


def agrees(text, calls, loops=1, options=None, variants=1, **weights):
    """The last variant has so many native loops, and at most so many `variants` are compiled."""
    proto = model_of(text, **NUMBERS, **weights)
    model = tw.load_onnx(proto, **options or {})
    for feeds in calls:
        feeds = {name: np.asarray(feed) for name, feed in feeds.items()}
        assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)))
    assert len(model._model.variants) <= variants
    bodies = (each.network.program.body for each in model._model.variants)
    assert max(sum(isinstance(each, When) and each.repeats for each in walk(body)) for body in bodies) == loops
    return model


RECURRENT = """g (float[2, 6] start, float[2, n, 6] x, float[6, 6] v) => (float[2, 6] last, float[2, n, 6] y) {
    last, y = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-2],
        body = step (float[2, 6] h, float[2, 6] now) => (float[2, 6] next, float[2, 6] row) {
        both = MatMul (w, v)  p = MatMul (h, both)  s = Add (p, now)  next = Tanh (s)  row = Identity (h)
    }> (start, x)
}"""


@pytest.mark.parametrize("options", [{}, GPU])
def test_a_scan_of_any_length(options):
    calls = [{"start": floats(2, 6), "x": floats(2, n, 6), "v": floats(6, 6) / 4} for n in (9, 5, 1, 40)]
    model = agrees(RECURRENT, calls, options=options, w=(6, 6))
    last, y = model.run(None, calls[0] | {"x": floats(2, 0, 6)})
    assert_same((last, y), (calls[0]["start"], floats(2, 0, 6)))
    (loop,) = (each for each in model._model.variants[-1].network.program.body if isinstance(each, When))
    assert sum(isinstance(each, When) for each in loop.body) == 1  # the product of the two weights


COUNTDOWN = """g (float x) => (float rest, float[?] rows) {
    starts = Greater (x, zero)
    rest, rows = Loop ("", starts, x) <body = step (int64 i, bool goes, float left) => (again, next, float r) {
        next = Sub (left, one)  again = Greater (next, zero)  number = Cast <to = 1> (i)  r = Mul (number, left)
    }>
}"""


@pytest.mark.parametrize("options", [{}, GPU])
def test_a_condition_in_the_body(options):
    counts = (3, 0, 1, 30) if options else (3, 0, 1, 100_000)
    agrees(COUNTDOWN, [{"x": np.float32(n)} for n in counts], options=options)


def test_a_count_from_data_and_values_that_swap():
    text = """g (int64 count, float[3] a, float[3] b) => (float[3] c, float[3] d, float[3] e) {
        c, d, e = Loop (count, yes, a, b, table) <body = step (int64 i, bool goes, float[3] p, float[3] q, float[3] k)
            => (bool again, float[3] r, float[3] s, float[3] l) {
            again = Identity (goes)  r = Identity (q)  m = Mul (p, k)  s = Sub (q, m)  l = Identity (k)
        }>
    }"""
    calls = [{"count": n, "a": floats(3), "b": floats(3)} for n in (2, 7, 0, 1, 20)]
    agrees(text, calls, variants=2, table=np.float32([0.1, 0.2, 0.3]))


GENERATION = """g (int64[1, n] prompt, int64 most) => (int64[1, ?] text) {
    text = Loop (most, yes, prompt) <body = step (int64 i, bool goes, int64[1, ?] ids) => (again, more) {
        x = Gather (table, ids)
        mean = ReduceMean (x, second)
        logits = MatMul (mean, w)
        next = ArgMax <axis = 2, keepdims = 0> (logits)
        more = Concat <axis = 1> (ids, next)
        again = Greater (next, unit)
    }>
}"""


@pytest.mark.parametrize("options", [{}, GPU])
def test_a_value_that_grows(options):
    calls = [{"prompt": np.arange(n)[None] * 7 % 11, "most": 12} for n in (3, 5, 1, 2, 8, 20)]
    agrees(GENERATION, calls, options=options, table=(11, 8), w=(8, 11))


def test_a_value_that_shrinks_by_its_data():
    text = """g (float[20] x) => (float[?] left, float[?] tops) {
        left, tops = Loop (six, yes, x) <body = step (int64 i, bool goes, float[?] v) => (again, w, float top) {
            top = ReduceMean <keepdims = 0> (v)  keep = Less (v, top)  w = Compress (v, keep)
            size = Size (w)  again = Greater (size, unit)
        }>
    }"""
    agrees(text, [{"x": floats(20) ** n} for n in (1, 2, 3)], six=6)


def test_loops_and_branches_in_loops():
    text = """g (float[n, 4] x) => (float[4] total, float[n, 4] rows) {
        lengths = Shape <end = 1> (x)  count = Squeeze (lengths)
        total, rows = Loop (count, yes, zeros) <body = outer (int64 i, bool g, float[4] sum) => (on, next, row) {
            on = Identity (g)
            row = Loop (i, yes, sum) <body = inner (int64 j, bool h, float[4] part) => (still, float[4] more) {
                still = Identity (h)  other = Gather (x, j)  half = Sin (part)  more = Add (half, other)
            }>
            rest = Mod (i, two)  is_odd = Equal (rest, unit)
            next = If (is_odd) <then_branch = t () => (float[4] a) { a = Cos (row) },
                                else_branch = e () => (float[4] b) { own = Gather (x, i)  b = Add (own, sum) }>
        }>
    }"""
    agrees(text, [{"x": floats(n, 4)} for n in (8, 6, 2, 11)], loops=2, zeros=np.zeros(4, "f"), two=2)


def test_a_first_iteration_that_changes_the_rank():
    text = """g (float[n, 4] x) => (float[4] total) {
        total = Scan <num_scan_inputs = 1, body = step (sum, row) => (next) { next = Add (sum, row) }> (zero, x)
    }"""
    model = tw.load_onnx(model_of(text, **NUMBERS)).compile({"x": floats(3, 4)}, dynamic=True)
    for x in floats(1, 4), floats(2000, 4):
        assert_same(model({"x": x})[0], np.cumsum(x, 0)[-1])


def test_a_shape_that_depends_on_the_number_of_iterations():
    text = COUNTDOWN.replace("float[?] rows)", "float[?, 2] y, int64[1, ?] places)")
    text = text[:-1] + "y = Reshape (rows, pairs)  places = NonZero (rows) }"
    agrees(text, [{"x": np.float32(n)} for n in (6, 10, 2)], pairs=[-1, 2])


def test_a_slice_at_a_carried_position():
    text = """g (float[30] x, int64[30] jumps) => (int64[1] end, float[?, 2] rows) {
        end, rows = Loop (six, yes, first) <body = step (int64 i, bool g, int64[1] at) => (on, next, float[2] row) {
            on = Identity (g)  stop = Add (at, two)  row = Slice (x, at, stop)
            jump = Gather (jumps, at)  next = Add (at, jump)
        }>
    }"""
    agrees(text, [{"x": floats(30), "jumps": np.arange(30) % n + 1} for n in (2, 3, 4)], six=6, two=[2])


def test_a_loop_whose_last_iteration_differs_is_unrolled():
    text = """g (float[11] x) => (float[6] sums) {
        sums = Loop (six, yes) <body = step (int64 i, bool g) => (on, float sum) {
            on = Identity (g)  at = Mul (i, two)  stop = Add (at, two)  part = Slice (x, at, stop)
            sum = ReduceSum <keepdims = 0> (part)
        }>
    }"""
    agrees(text, [{"x": floats(11)}], loops=0, six=6, two=[2])


@pytest.mark.parametrize("joining", ["axis = 1, new_axis = 1", "axis = -1"])
def test_a_list_that_is_only_appended_to(joining):
    text = f"""g (float[n, 2, 3] x) => (float[] y, float[2, 3] newest) {{
        steps = SplitToSequence <keepdims = 0> (x)  count = SequenceLength (steps)
        start = SequenceAt (steps, none)  begun = SequenceConstruct (start)
        list, last = Loop (count, yes, begun, start) <body = step (int64 i, bool g, seq(float[]) old, h)
            => (on, new, next) {{
            on = Identity (g)  now = SequenceAt (steps, i)  sum = Add (h, now)  next = Sin (sum)
            new = SequenceInsert (old, next)
        }}>
        y = ConcatFromSequence <{joining}> (list)  newest = SequenceAt (list, count)
    }}"""
    agrees(text, [{"x": floats(n, 2, 3)} for n in (6, 9, 2, 1500)], none=0)


def test_a_value_that_grows_in_some_iterations():
    text = """g (float[n] x) => (float[?] kept) {
        kept = Scan <num_scan_inputs = 1, body = step (float[?] old, float now) => (new) {
            wanted = Greater (now, zero)
            own = Unsqueeze (now, first)
            new = If (wanted) <then_branch = t () => (a) { a = Concat <axis = 0> (old, own) },
                               else_branch = e () => (b) { b = Identity (old) }>
        }> (nothing, x)
    }"""
    model = tw.load_onnx(model_of(text, nothing=floats(0), **NUMBERS)).compile({"x": floats(9)}, dynamic=True)
    for x in floats(2000), -np.ones(3, "f"):
        assert_same(model({"x": x})[0], x[x > 0])


@pytest.mark.parametrize("start, node, loops", [("x", "MatMul", 1), ("x", "Mul", 0), ("w", "MatMul", 0)])
def test_a_fixed_loop_is_unrolled_if_it_fuses_or_is_constant(start, node, loops):
    text = f"""g (float[3, 3] x) => (float[3, 3] y) {{
        last = Loop (six, yes, {start}) <body = step (int64 i, bool g, float[3, 3] v) => (on, next) {{
            on = Identity (g)  next = {node} (v, w)
        }}>
        y = Add (x, last)
    }}"""
    agrees(text, [{"x": floats(3, 3)}], loops, six=6, w=(3, 3))


def test_a_loop_without_an_end_is_refused():
    text = COUNTDOWN.replace("Greater (next, zero)", "Identity (goes)").replace('"", starts', '"", yes')
    with pytest.raises(tw.Error, match="never ends"):
        tw.load_onnx(model_of(text.replace("Sub (left, one)", "Identity (left)"), **NUMBERS)).compile({"x": floats()})


def test_a_compiled_model_runs_a_loop_that_turns_out_to_need_other_kernels():
    text = """g (float[11] x, int64[11] jumps) => (int64[1] end, float[?] sums) {
        end, sums = Loop (six, yes, first) <body = step (int64 i, bool g, int64[1] at) => (on, next, float sum) {
            on = Identity (g)  jump = Gather (jumps, at)  next = Add (at, jump)
            part = Slice (x, at, next)  sum = ReduceSum <keepdims = 0> (part)
        }>
    }"""
    proto, feeds = model_of(text, six=6, **NUMBERS), {"x": floats(11), "jumps": np.full(11, 2)}
    assert_same(tuple(tw.load_onnx(proto).compile(feeds)(feeds)), tuple(expected(proto, feeds)))


@pytest.mark.parametrize("seed", range(4))
def test_random_loops(seed):
    check_loops(seed)
