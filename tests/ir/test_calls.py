"""A block program can call only the listed functions, and only with operands that they can take."""

import numpy as np
import pytest

import tilewright as tw

TEXT = """def f(A, x):
    A = tw.array((4, 3), "float64")
    x = tw.array((4,), "float64")
    order = tw.alloc((), "bool")
    order = False
    for i in {loop}(1):
        tw.call({call})
"""
MATRIX, VECTOR = "lambda r, c: A[r, c], (4, 3)", "lambda r: x[r], (4,)"


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ('"os.system"', "not one of the functions"),
        ('"Generator.__init__", tw.update(order), generator="g"', "not one of the functions"),
        ('"random_standard_uniform", tw.write(x[0])', "needs a generator"),
        ('"random_gamma", tw.update(order), tw.write(x[0]), generator="g"', "must read 0-D float64"),
        (f'"linalg.inv", tw.read({VECTOR}), tw.write({VECTOR})', "must read 2-D"),
        ('"sort", tw.update(lambda r: x[r // 2], (4,))', "strides"),
        ('"sort", tw.update(lambda r: x[r], (5,))', "out of range"),
        (f'"partition", tw.update({VECTOR}), tw.read(1)', "one thread only"),
    ],
)
def test_refusals(call, problem):
    with pytest.raises(tw.Error, match=problem):
        tw.parse(TEXT.format(loop="tw.parallel", call=call))


def test_shapes_that_disagree_stop_the_kernel():
    kernel = tw.build(tw.parse(TEXT.format(loop="range", call=f'"linalg.svd", tw.read({MATRIX}), tw.write({VECTOR})')))
    with pytest.raises(tw.Error, match="shapes do not agree"):
        kernel(np.ones((4, 3)), np.ones(4))


def test_a_schedule_cannot_take_an_operand_out_of_memory():
    def order(x):
        doubled = x * 2
        return np.argsort(doubled)

    with pytest.raises(tw.ScheduleError, match="strides"):
        tw.Schedule(tw.program(order, np.ones(5))).compute_inline("doubled")
