"""The fused activations, normalizations and products that ONNX Runtime's optimizers write."""

from collections.abc import Sequence

from tilewright.arrays.contract import matmul
from tilewright.arrays.elementwise import clip, gelu, leaky_relu
from tilewright.arrays.indexing import take
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import arange, full, move_axes, squeeze, swap_axes
from tilewright.arrays.normalization import affine, rms_normalized, standardized
from tilewright.arrays.reduce import reduce_axes
from tilewright.arrays.shapes import axis_of
from tilewright.arrays.terms import where
from tilewright.errors import Error, require
from tilewright.frontend.onnx.registry import CONVERTERS, Ints, converts_contrib, element_type, one_of
from tilewright.ir.dtypes import INT32, INT64


def rows_at(table: LazyArray, positions: LazyArray) -> LazyArray:
    """Looks up rows of a table. A negative position is out of range, and does not count from the end."""
    return take(table, where(positions < 0, table.shape[0], positions), 0)


@converts_contrib("Gelu")
def _gelu(x: LazyArray) -> LazyArray:
    return gelu(x, by_tanh=False)


@converts_contrib("BiasGelu")
def _bias_gelu(x: LazyArray, bias: LazyArray) -> LazyArray:
    return gelu(affine(x.widened(), None, bias), by_tanh=False).astype(x.dtype)


@converts_contrib("FastGelu")
def _fast_gelu(x: LazyArray, bias: LazyArray | None = None) -> LazyArray:
    return gelu(affine(x.widened(), None, bias), by_tanh=True).astype(x.dtype)


@converts_contrib("QuickGelu")
def _quick_gelu(x: LazyArray, *, alpha: float = 1.702) -> LazyArray:
    return (x.widened() * (x.widened() * alpha).apply("sigmoid")).astype(x.dtype)


@converts_contrib("FusedMatMul")
def _fused_matmul(
    a: LazyArray,
    b: LazyArray,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> LazyArray:
    def turned(x: LazyArray, has_batch_inside: int, is_transposed: int) -> LazyArray:
        x = move_axes(x, [0], [-2]) if has_batch_inside else x
        return swap_axes(x, -1, -2) if is_transposed and x.rank > 1 else x

    require(a.rank == b.rank > 2 or not (transBatchA or transBatchB), "transBatch needs operands of one rank above 2")
    result = matmul(turned(a, transBatchA, transA), turned(b, transBatchB, transB))
    return (result if alpha == 1 else result * alpha).astype(a.dtype)


def standard_operator(operator: str, *inputs: LazyArray | None, **attributes: object) -> LazyArray:
    """Applies one of ONNX's own operators that has one output."""
    result = CONVERTERS[operator](*inputs, **attributes)
    assert isinstance(result, LazyArray)
    return result


def _activated(x: LazyArray, activation: str, parameters: Sequence[float]) -> LazyArray:
    match activation, parameters:
        case "Relu" | "Tanh" | "Sigmoid", _:
            return standard_operator(activation, x)
        case "LeakyRelu", [alpha, *_]:
            return leaky_relu(x.widened(), alpha).astype(x.dtype)
        case "HardSigmoid", [alpha, beta]:
            return clip(x.widened() * alpha + beta, 0, 1).astype(x.dtype)
        case "Clip", [low, high]:
            return clip(x.widened(), low, high).astype(x.dtype)
    raise Error(f"the activation {activation} with the parameters {list(parameters)} is not supported")


@converts_contrib("FusedGemm")
def _fused_gemm(
    a: LazyArray,
    b: LazyArray,
    c: LazyArray | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> LazyArray:
    result = standard_operator("Gemm", a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = [] if activation_alpha is None else [activation_alpha, activation_beta]
    return _activated(result, activation, [each for each in parameters if each is not None])


@converts_contrib("FusedConv")
def _fused_conv(
    x: LazyArray,
    w: LazyArray,
    bias: LazyArray | None = None,
    residual: LazyArray | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> LazyArray:
    geometry = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    given = {name: value for name, value in geometry.items() if value is not None}
    result = affine(standard_operator("Conv", x, w, bias, auto_pad=auto_pad, group=group, **given), None, residual)
    return _activated(result, activation, activation_params) if activation else result


@converts_contrib("SimplifiedLayerNormalization", domain="")
def _simplified_layer_normalization(
    x: LazyArray, scale: LazyArray, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[LazyArray]:
    result, inverse = rms_normalized(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return [affine(result, scale, None).astype(scale.dtype), inverse.astype(element_type(stash_type))]


@converts_contrib("SkipLayerNormalization")
def _skip_layer_normalization(
    x: LazyArray,
    skip: LazyArray,
    gamma: LazyArray,
    beta: LazyArray | None = None,
    bias: LazyArray | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[LazyArray | None]:
    total = affine(x.widened() + skip.widened(), None, bias)
    result = affine(standardized(total, [x.rank - 1], epsilon)[0], gamma, beta)
    return [result.astype(x.dtype), None, None, total.astype(x.dtype)]


@converts_contrib("SkipSimplifiedLayerNormalization")
def _skip_simplified_layer_normalization(
    x: LazyArray, skip: LazyArray, gamma: LazyArray, bias: LazyArray | None = None, *, epsilon: float = 1e-12
) -> list[LazyArray | None]:
    total = affine(x.widened() + skip.widened(), None, bias)
    result = affine(rms_normalized(total, [x.rank - 1], epsilon)[0], gamma, None)
    return [result.astype(x.dtype), None, None, total.astype(x.dtype)]


@converts_contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: LazyArray,
    segment_ids: LazyArray | None = None,
    word_embedding: LazyArray | None = None,
    position_embedding: LazyArray | None = None,
    segment_embedding: LazyArray | None = None,
    gamma: LazyArray | None = None,
    beta: LazyArray | None = None,
    mask: LazyArray | None = None,
    position_ids: LazyArray | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[LazyArray]:
    """Converts `EmbedLayerNormalization`, whose second output counts the ones in each row of the mask."""
    one_of("mask_index_type", mask_index_type, 0, 1)
    if word_embedding is None or position_embedding is None or gamma is None or beta is None:
        raise Error("it needs word_embedding, position_embedding, gamma and beta")
    require((segment_ids is None) == (segment_embedding is None), "segment_ids and segment_embedding go together")
    batch, length = input_ids.shape
    positions = arange(0, 1, length, INT64) if position_ids is None else position_ids
    total = rows_at(word_embedding, input_ids).widened() + rows_at(position_embedding, positions).widened()
    if segment_ids is not None and segment_embedding is not None:
        total += rows_at(segment_embedding, segment_ids).widened()
    result = affine(standardized(total, [2], epsilon)[0], gamma, beta)
    if mask is None:
        counts = full([batch], 0, INT32)
    else:
        counts = squeeze(reduce_axes(mask.apply("eq", 1).astype(INT32), "add", [1]), [1])
    return [result.astype(word_embedding.dtype), counts, total.astype(word_embedding.dtype)]
