"""`np.mgrid` and `np.ogrid`, whose handlers take the key of a subscript."""

import math
from functools import partial

import numpy as np

from tilewright.arrays import movement
from tilewright.arrays.shapes import broadcast_shape
from tilewright.frontend.python.arithmetic import operate
from tilewright.frontend.python.arrays import converted, shape_of
from tilewright.frontend.python.broadcasting import operator
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call
from tilewright.frontend.python.registry import FUNCTIONS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View, common_type, has_complex, is_known, position, positions
from tilewright.ir.dtypes import INT64, DType, is_float
from tilewright.ir.expr import equal, select
from tilewright.ir.index import index


def _grid(is_dense: bool, builder: Builder, key: Value) -> Value:
    keys = key if isinstance(key, tuple) else (key,)
    if not keys or not all(isinstance(each, slice) and each.stop is not None for each in keys):
        raise Refusal("np.mgrid and np.ogrid take slices that have a stop")
    bounds = [(0 if s.start is None else s.start, s.stop, 1 if s.step is None else s.step) for s in keys]
    dtype = common_type(0.0 if has_complex(n) else n for each in bounds for n in each).dtype
    if not isinstance(key, tuple):
        is_counted = has_complex(key.step)
        return _points(builder, *bounds[0], dtype) if is_counted else FUNCTIONS[np.arange](builder, *bounds[0])
    axes = range(len(keys))
    sparse = tuple(
        movement.unsqueeze(_points(builder, *own, dtype), [n for n in axes if n != axis])
        for axis, own in enumerate(bounds)
    )
    if not is_dense:
        return sparse
    shape = broadcast_shape(*(view.shape for view in sparse))
    at = positions(len(keys) + 1)[1:]
    formula = sparse[-1].broadcast(at).expr
    for axis in axes[:-1]:
        formula = select(equal(position(0), axis), sparse[axis].broadcast(at).expr, formula)
    return View("the grid", (index(len(keys)), *shape), formula)


def _points(builder: Builder, start: Value, stop: Value, step: Value, dtype: DType) -> View:
    """Returns the points along one axis. A complex step gives their number, and includes the stop."""
    if not is_float(common_type([start, stop, step]).dtype) and not has_complex(step):
        return converted(builder, FUNCTIONS[np.arange](builder, start, stop, step, INT64), dtype)
    if not is_known(step if has_complex(step) else (start, stop, step)):
        raise Refusal("the length of a range of floats must be known when the kernel is compiled", "Use np.linspace.")
    if has_complex(step):
        count = int(abs(step))
        step = operate(builder, "div", operate(builder, "sub", stop, start), max(count - 1, 1))
    else:
        count = fold_call(lambda: math.ceil((stop - start) / step))
    counts = movement.arange(0, 1, shape_of(builder, count)[0], dtype)
    return converted(builder, operator(builder, "add", operator(builder, "mul", counts, step), start), dtype)


handles(np.mgrid)(partial(_grid, True))
handles(np.ogrid)(partial(_grid, False))
