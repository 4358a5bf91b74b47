"""ONNX's reductions, normalizations and products."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.arrays import contract, normalization
from tilewright.arrays.elementwise import log_add_exp
from tilewright.arrays.indexing import take_along_axis
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import reshape, squeeze, swap_axes
from tilewright.arrays.normalization import affine, moments, standardized
from tilewright.arrays.reduce import (
    as_float,
    extreme_and_position,
    log_sum_exp,
    mean,
    norm,
    reduce_axes,
    scan,
)
from tilewright.arrays.shapes import axis_of
from tilewright.arrays.terms import where
from tilewright.arrays.top import top_positions
from tilewright.errors import require
from tilewright.frontend.onnx.registry import CONVERTERS, converts, element_type, extent, numbers, one_of, single
from tilewright.graph.values import as_value, current_graph
from tilewright.ir.dtypes import FLOAT64, is_float
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO

Reducer = Callable[[LazyArray, Sequence[int]], LazyArray]


def _combining(combiner: str) -> Reducer:
    return lambda x, axes: reduce_axes(x, combiner, axes)


_REDUCERS = {
    "Sum": _combining("add"),
    "Prod": _combining("mul"),
    "Max": _combining("maximum"),
    "Min": _combining("minimum"),
    "Mean": mean,
    "L1": lambda x, axes: norm(x, 1, axes),
    "L2": lambda x, axes: norm(as_float(x), 2, axes),
    "SumSquare": lambda x, axes: reduce_axes(x.widened() * x.widened(), "add", axes),
    "LogSum": lambda x, axes: reduce_axes(as_float(x), "add", axes).apply("log"),
    "LogSumExp": log_sum_exp,
}


def _reduce(
    reducer: Reducer,
    x: LazyArray,
    given: LazyArray | None = None,
    /,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> LazyArray:
    own = numbers(given, axes) or ([] if noop_with_empty_axes else list(range(x.rank)))
    result = reducer(x, own).astype(x.dtype)
    return result if keepdims else squeeze(result, own)


def _position(
    combiner: str, x: LazyArray, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> LazyArray:
    _, found = extreme_and_position(x, combiner, [axis], bool(select_last_index))
    return found if keepdims else squeeze(found, [axis])


def _normalize(function: Reducer, x: LazyArray, /, *, opset: int, axis: int | None = None) -> LazyArray:
    """Converts `Softmax` or one of its kin. Before opset 13, it runs over all axes from one on."""
    first = axis_of((1 if opset < 13 else -1) if axis is None else axis, x.rank)
    if ZERO in x.shape:
        return x
    if (x.rank, first) == (2, 1) and (source := _unflattened(x)):
        return reshape(function(source, [source.rank - 1]), x.shape)
    return function(x, range(first, x.rank if opset < 13 else first + 1))


def _unflattened(x: LazyArray) -> LazyArray | None:
    """Returns the array whose rows a matrix lists, so that their axes can be shared with the operators around.

    ONNX's converter to opset 13 flattens the operand of each softmax in that way.
    """
    graph, matrix = current_graph(), as_value(x)
    if not isinstance(matrix.formula, Load) or matrix.combiner:
        return None
    (source, *_) = graph.read_by(matrix.formula)
    has_rows = source.rank > 2 and (source.size, source.shape[-1]) == (x.size, x.shape[-1])
    return source if has_rows and reshape(source, x.shape) is x else None


def _cumulate(combiner: str, x: LazyArray, axis: LazyArray, /, *, exclusive: int = 0, reverse: int = 0) -> LazyArray:
    return scan(x.widened(), combiner, axis_of(single(axis), x.rank), bool(exclusive), bool(reverse)).astype(x.dtype)


CONVERTERS.update({f"Reduce{name}": partial(_reduce, reducer) for name, reducer in _REDUCERS.items()})
CONVERTERS.update(
    ArgMax=partial(_position, "maximum"),
    ArgMin=partial(_position, "minimum"),
    Softmax=partial(_normalize, normalization.softmax),
    LogSoftmax=partial(_normalize, normalization.log_softmax),
    Hardmax=partial(_normalize, normalization.hardmax),
    CumSum=partial(_cumulate, "add"),
    CumProd=partial(_cumulate, "mul"),
    GlobalAveragePool=lambda x: mean(x, range(2, x.rank)),
    GlobalMaxPool=lambda x: reduce_axes(x, "maximum", range(2, x.rank)),
    MatMul=lambda a, b: contract.matmul(a, b).astype(a.dtype),
)


@converts("LogCumSumExp")
def _log_cumulative_sum_exp(x: LazyArray, *, axis: int = 0) -> LazyArray:
    return scan(x.widened(), log_add_exp, axis_of(axis, x.rank)).astype(x.dtype)


@converts("GlobalLpPool")
def _global_lp_pool(x: LazyArray, *, p: int = 2) -> LazyArray:
    return norm(x, p, range(2, x.rank)).astype(x.dtype)


@converts("TopK")
def top_k(x: LazyArray, count: LazyArray, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[LazyArray]:
    """Converts `TopK`."""
    positions = top_positions(x, axis := axis_of(axis, x.rank), extent(count), bool(largest))
    return [take_along_axis(x, positions, axis), positions]


@converts("LpNormalization")
def _lp_normalization(x: LazyArray, *, axis: int = -1, p: int = 2) -> LazyArray:
    length = norm(x, one_of("p", p, 1, 2), [axis])
    return where(length.apply("eq", 0), 0, x.widened() / length).astype(x.dtype)


@converts("LayerNormalization")
def _layer_normalization(
    x: LazyArray,
    scale: LazyArray,
    bias: LazyArray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[LazyArray]:
    result, *statistics = standardized(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return [
        affine(result.astype(x.dtype), scale, bias),
        *(each.astype(element_type(stash_type)) for each in statistics),
    ]


@converts("InstanceNormalization")
def _instance_normalization(x: LazyArray, scale: LazyArray, bias: LazyArray, *, epsilon: float = 1e-5) -> LazyArray:
    return affine(standardized(x, range(2, x.rank), epsilon)[0], scale, bias, 1).astype(x.dtype)


@converts("GroupNormalization")
def _group_normalization(
    x: LazyArray, scale: LazyArray, bias: LazyArray, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> LazyArray:
    """Replaces ONNX's own definition, which subtracts the square of the mean from the mean square, and so cancels."""
    return normalization.group_normalized(x, num_groups, epsilon, scale, bias)[0].astype(x.dtype)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(x: LazyArray, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> LazyArray:
    """Replaces ONNX's older definitions, which cancel as that of `GroupNormalization` does."""
    gaps, _, variance = moments(x, axes or range(x.rank))
    return (gaps / (variance.apply("sqrt") + epsilon)).astype(x.dtype)


@converts("BatchNormalization")
def batch_normalization(
    x: LazyArray,
    *given: LazyArray,
    outputs: int,
    opset: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[LazyArray]:
    """Converts `BatchNormalization`, which in training mode also gives the running statistics."""
    require(outputs == 1 or opset >= 14, "its outputs for training are supported from opset 14 on")
    scale, bias, *known = (each.astype(x.widened().dtype) for each in given)
    middle, variance = known
    if training_mode:
        _, *found = moments(x, [axis for axis in range(x.rank) if axis != 1])
        middle, variance = (reshape(each, [each.size]) for each in found)
    running = (old * momentum + new * (1 - momentum) for old, new in zip(known, (middle, variance), strict=True))
    result = normalization.batch_normalized(x, middle, variance, epsilon, scale, bias)
    return [result.astype(x.dtype), *(each.astype(given[-1].dtype) for each in running)]


@converts("LRN")
def _local_response(
    x: LazyArray, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> LazyArray:
    return normalization.response_normalized(x, size, alpha, beta, bias).astype(x.dtype)


@converts("Gemm")
def _gemm(
    a: LazyArray,
    b: LazyArray,
    c: LazyArray | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> LazyArray:
    def turned(x: LazyArray, wanted: int) -> LazyArray:
        return swap_axes(x, -1, -2) if wanted and x.rank > 1 else x

    def scaled(x: LazyArray, factor: float) -> LazyArray:
        return x if factor == 1 else x * factor if is_float(x.dtype) else (x.astype(FLOAT64) * factor).astype(x.dtype)

    require(b.rank == 2, "its second operand must be a matrix")
    result = scaled(contract.matmul(turned(a, transA), turned(b, transB)), alpha)
    return (result if c is None or not beta else result + scaled(c.widened(), beta)).astype(a.dtype)


@converts("Einsum")
def _einsum(*operands: LazyArray, equation: str) -> LazyArray:
    return contract.einsum(equation, operands).astype(operands[0].dtype)
