"""ONNX's reductions, normalizations and products."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.arrays import products, reductions
from tilewright.arrays.indexing import gather_elements
from tilewright.arrays.reductions import centered, mean, reduce_axes, standardized
from tilewright.arrays.shapes import along, axis_of, reshape, squeeze, transpose
from tilewright.arrays.terms import Term, where
from tilewright.arrays.windows import Window, pool
from tilewright.errors import require
from tilewright.frontend.onnx.registry import CONVERTERS, converts, element_type, numbers, one_of, single
from tilewright.graph.values import Value, compute
from tilewright.ir.dtypes import FLOAT64, is_float, is_integer

Reducer = Callable[[Value, Sequence[int]], Value]


def _sum_of(before: Callable[[Value], Value], after: str | None = None) -> Reducer:
    def total(x: Value, axes: Sequence[int]) -> Value:
        result = reduce_axes(before(x.astype(FLOAT64) if after and is_integer(x.dtype) else x.widened()), "add", axes)
        return (result.apply(after) if after else result).astype(x.dtype)

    return total


def _combining(combiner: str) -> Reducer:
    return lambda x, axes: reduce_axes(x, combiner, axes)


_REDUCERS = {
    "Sum": _combining("add"),
    "Prod": _combining("mul"),
    "Max": _combining("maximum"),
    "Min": _combining("minimum"),
    "Mean": mean,
    "L1": _sum_of(abs),
    "L2": _sum_of(lambda x: x * x, "sqrt"),
    "SumSquare": _sum_of(lambda x: x * x),
    "LogSum": _sum_of(lambda x: x, "log"),
    "LogSumExp": reductions.log_sum_exp,
}


def _reduce(
    reducer: Reducer,
    x: Value,
    given: Value | None = None,
    /,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    own = numbers(given, axes) or ([] if noop_with_empty_axes else list(range(x.rank)))
    return reducer(x, own) if keepdims else squeeze(reducer(x, own), own)


def _position(combiner: str, x: Value, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = axis_of(axis, x.rank)
    found = reductions.position_of(x, reduce_axes(x, combiner, [axis]), axis, bool(select_last_index))
    return found if keepdims else squeeze(found, [axis])


def _hardmax(x: Value, axes: Sequence[int]) -> Value:
    flat = reshape(x, (*x.shape[: axes[0]], -1, *x.shape[axes[-1] + 1 :]))
    best = _position("maximum", flat, axis=axes[0])
    return reshape(compute(flat.shape, lambda at: best.broadcast(at).apply("eq", Term(at[axes[0]]))), x.shape).astype(
        x.dtype
    )


def _normalize(function: Reducer, x: Value, /, *, opset: int, axis: int | None = None) -> Value:
    """Before opset 13, it runs over all axes from one on."""
    first = axis_of((1 if opset < 13 else -1) if axis is None else axis, x.rank)
    return function(x, range(first, x.rank if opset < 13 else first + 1)) if x.size else x


def _cumulate(multiplies: bool, x: Value, axis: Value, /, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return reductions.running(x, axis_of(single(axis), x.rank), multiplies, bool(exclusive), bool(reverse))


CONVERTERS.update({f"Reduce{name}": partial(_reduce, reducer) for name, reducer in _REDUCERS.items()})
CONVERTERS.update(
    ArgMax=partial(_position, "maximum"),
    ArgMin=partial(_position, "minimum"),
    Softmax=partial(_normalize, reductions.softmax),
    LogSoftmax=partial(_normalize, reductions.log_softmax),
    Hardmax=partial(_normalize, _hardmax),
    CumSum=partial(_cumulate, False),
    CumProd=partial(_cumulate, True),
    GlobalAveragePool=lambda x: mean(x, range(2, x.rank)),
    GlobalMaxPool=lambda x: reduce_axes(x, "maximum", range(2, x.rank)),
    MatMul=lambda a, b: products.matmul(a, b).astype(a.dtype),
)


@converts("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return reduce_axes(abs(x.widened()).apply("pow", p), "add", range(2, x.rank)).apply("pow", 1 / p).astype(x.dtype)


@converts("TopK")
def top_k(x: Value, count: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    positions = reductions.top_positions(x, axis := axis_of(axis, x.rank), single(count), bool(largest))
    return [gather_elements(x, positions, axis), positions]


@converts("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = _REDUCERS[f"L{one_of('p', p, 1, 2)}"](x.widened(), [axis])
    return where(norm.apply("eq", 0), 0, x.widened() / norm).astype(x.dtype)


@converts("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    result, *statistics = standardized(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    result = result.astype(x.dtype) * scale
    return [result if bias is None else result + bias, *(each.astype(element_type(stash_type)) for each in statistics)]


@converts("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    scale, bias = (along(each.widened(), 1, x.rank) for each in (scale, bias))
    return (standardized(x, range(2, x.rank), epsilon)[0] * scale + bias).astype(x.dtype)


@converts("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """ONNX's own definition subtracts the square of the mean from the mean square, which cancels."""
    grouped = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    result = reshape(standardized(grouped, range(2, grouped.rank), epsilon)[0], x.shape)
    return (result * along(scale.widened(), 1, x.rank) + along(bias.widened(), 1, x.rank)).astype(x.dtype)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """ONNX's older definitions cancel as that of `GroupNormalization` does."""
    axes = axes or range(x.rank)
    gaps, _ = centered(x, axes)
    return (gaps / (mean(gaps * gaps, axes).apply("sqrt") + epsilon)).astype(x.dtype)


@converts("BatchNormalization")
def batch_normalization(
    x: Value,
    *given: Value,
    outputs: int,
    opset: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    require(outputs == 1 or opset >= 14, "its outputs for training are supported from opset 14 on")
    wide, axes = x.widened(), [axis for axis in range(x.rank) if axis != 1]
    scale, bias, *known = (along(each.astype(wide.dtype), min(x.rank - 1, 1), x.rank) for each in given)
    middle, variance = known
    if training_mode:
        gaps, middle = centered(wide, axes)
        variance = mean(gaps * gaps, axes)
    running = (old * momentum + new * (1 - momentum) for old, new in zip(known, (middle, variance), strict=True))
    result = reductions.batch_normalized(wide, middle, variance, epsilon, scale, bias)
    return [result.astype(x.dtype), *(reshape(each, [-1]).astype(given[-1].dtype) for each in running)]


@converts("LRN")
def local_response(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    squares = reshape(x.widened() * x.widened(), (x.shape[0], 1, x.shape[1], -1))
    sums = pool(squares, [Window(size, before=(size - 1) // 2, after=size // 2), Window(1)], "add")
    return (x.widened() / (bias + alpha / size * reshape(sums, x.shape)).apply("pow", beta)).astype(x.dtype)


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def turned(x: Value, wanted: int) -> Value:
        return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if wanted and x.rank > 1 else x

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else x * factor if is_float(x.dtype) else (x.astype(FLOAT64) * factor).astype(x.dtype)

    require(b.rank == 2, "its second operand must be a matrix")
    result = scaled(products.matmul(turned(a, transA), turned(b, transB)), alpha)
    return (result if c is None or not beta else result + scaled(c.widened(), beta)).astype(a.dtype)


@converts("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return products.einsum(equation, operands)
