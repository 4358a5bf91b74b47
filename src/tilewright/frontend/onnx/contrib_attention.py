"""ONNX Runtime's operators for attention and rotary embeddings, as its kernels for the CPU define them.

Heads are computed on the axes (batch, head, position, feature).
"""

import math

import numpy as np

from tilewright.arrays.contract import matmul
from tilewright.arrays.indexing import checked_index, overwritten
from tilewright.arrays.lazy import LazyArray, compute, measured
from tilewright.arrays.movement import (
    along,
    arange,
    broadcast_to,
    concatenate,
    full,
    pad,
    pick,
    reshape,
    split,
    stack,
    swap_axes,
    triangle,
    unsqueeze,
)
from tilewright.arrays.normalization import affine, attention
from tilewright.arrays.reduce import reduce_axes
from tilewright.arrays.shapes import Indices, decide, fixed, is_one, replaced, same_extent, same_shape, shape_text
from tilewright.arrays.terms import Term, number, where
from tilewright.errors import Error, require
from tilewright.frontend.onnx.contrib import rows_at
from tilewright.frontend.onnx.registry import Ints, converts_contrib, extent, one_of
from tilewright.ir.dtypes import FLOAT32, INT64
from tilewright.ir.expr import at_least, equal
from tilewright.ir.index import ONE, ZERO, Index

_LOWEST = float(np.finfo(FLOAT32).min)


def _split_heads(x: LazyArray, heads: int) -> LazyArray:
    require(x.rank == 3, f"an input has the shape {shape_text(x.shape)}, where (batch, position, feature) is expected")
    width = fixed(x.shape[2])
    require(heads > 0 and width % heads == 0, f"{width} features cannot be split into {heads} heads")
    return swap_axes(reshape(x, [*x.shape[:2], heads, width // heads]), 1, 2)


def _merge_heads(x: LazyArray) -> LazyArray:
    batch, heads, length, width = x.shape
    return reshape(swap_axes(x, 1, 2), [batch, length, heads * width])


def _padding_mask(mask: LazyArray, batch: Index, keys: Index, filter_value: float) -> LazyArray:
    """Converts a mask to what is added to the scores. A vector has the rows' ends, then perhaps their starts."""
    form = f"a mask of shape {shape_text(mask.shape)} is not supported"
    require(mask.rank in (1, 2, 3), form)
    if mask.rank == 1:
        has_starts = not decide(equal(mask.size, batch))
        require(not has_starts or decide(equal(mask.size, batch * 2)), form)
        bounds = reshape(mask.astype(INT64), [1 + has_starts, batch, 1, 1, 1])
        columns = arange(0, 1, keys, INT64)
        is_kept = columns < pick(bounds, 0, 0)
        if has_starts:
            is_kept &= columns >= pick(bounds, 0, 1)
    else:
        same_shape((mask.shape[0], mask.shape[-1]), (batch, keys), "the mask's batch and length must be the keys'")
        is_kept = unsqueeze(mask, range(1, 5 - mask.rank)) > 0
    return where(is_kept, full([], 0, FLOAT32), filter_value)


def _with_bias(mask: LazyArray | None, bias: LazyArray | None) -> LazyArray | None:
    if bias is None:
        return mask
    require(bias.rank == 4, f"an attention_bias of shape {shape_text(bias.shape)} is not supported")
    return bias if mask is None else mask + bias.astype(mask.dtype)


def _masked_attention(
    q: LazyArray,
    k: LazyArray,
    v: LazyArray,
    past_length: Index,
    *,
    mask: LazyArray | None,
    bias: LazyArray | None,
    filter_value: float,
    scale: float,
    unidirectional: int,
) -> LazyArray:
    """Computes what `Attention` and `MultiHeadAttention` have in common. The keys and values include the past ones."""
    queries, keys = q.shape[2], k.shape[2]
    added = None if mask is None else _padding_mask(mask, q.shape[0], keys, filter_value)
    is_causal = one_of("unidirectional", unidirectional, 0, 1) == 1
    if is_causal:
        same_extent(past_length + queries, keys, "unidirectional attention needs as many new keys as queries")
    if is_causal and (added is not None or bias is not None or decide(at_least(past_length, 1))):
        # The future gets a finite number, which shows in a row whose other keys are all masked as strongly.
        added = full([1, 1], 0, FLOAT32) if added is None else added
        added = triangle(broadcast_to(added, [*added.shape[:-2], queries, keys]), past_length, False, _LOWEST)
    result = attention(q, k, v, scale or None, _with_bias(added, bias), is_causal and added is None)
    return _merge_heads(result).astype(q.dtype)


@converts_contrib("Attention")
def fused_attention(
    x: LazyArray,
    weights: LazyArray,
    bias: LazyArray | None = None,
    mask_index: LazyArray | None = None,
    past: LazyArray | None = None,
    attention_bias: LazyArray | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = None,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[LazyArray | None]:
    """Converts `Attention`, which also projects its input to queries, keys and values."""
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    widths = qkv_hidden_sizes or [fixed(weights.shape[1]) // 3] * 3
    biases = [None] * 3 if bias is None else split(bias, 0, widths)
    q, k, v = (
        _split_heads(affine(matmul(x, part), None, own).astype(x.dtype), num_heads)
        for part, own in zip(split(weights, 1, widths), biases, strict=True)
    )
    if past is not None:
        k, v = (concatenate([pick(past, 0, n), new], 2) for n, new in enumerate((k, v)))
    result = _masked_attention(
        q,
        k,
        v,
        ZERO if past is None else past.shape[3],
        mask=mask_index,
        bias=attention_bias,
        filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [result, stack([k, v], 0) if widths[1] == widths[2] else None]


@converts_contrib("MultiHeadAttention")
def _multi_head_attention(
    query: LazyArray,
    key: LazyArray | None = None,
    value: LazyArray | None = None,
    bias: LazyArray | None = None,
    key_padding_mask: LazyArray | None = None,
    attention_bias: LazyArray | None = None,
    past_key: LazyArray | None = None,
    past_value: LazyArray | None = None,
    *,
    outputs: int,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[LazyArray | None]:
    """Converts `MultiHeadAttention`. Keys and values that are already split into heads get no bias."""
    if key is None or value is None:
        raise Error("packed queries, keys or values are not supported")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    require(past_key is None or outputs >= 3, "a past needs the outputs present_key and present_value")
    is_split = key.rank == value.rank == 4
    require(not is_split or past_key is None, "a past is not supported with keys that are split into heads")
    widths = [query.shape[-1], *(x.shape[-1] * (num_heads if is_split else 1) for x in (key, value))]
    biases = [None] * 3 if bias is None else split(bias, 0, widths)
    q = _split_heads(affine(query, None, biases[0]), num_heads)
    k, v = key, value
    if not is_split:
        k = _split_heads(affine(key, None, biases[1]), num_heads)
        v = _split_heads(affine(value, None, biases[2]), num_heads)
    if past_key is not None and past_value is not None:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    result = _masked_attention(
        q,
        k,
        v,
        ZERO if past_key is None else past_key.shape[2],
        mask=key_padding_mask,
        bias=attention_bias,
        filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [result] if is_split else [result, k, v]


def _rotated(x: LazyArray, positions: LazyArray, cos: LazyArray, sin: LazyArray, interleaved: int) -> LazyArray:
    """Rotates pairs of each head's first features, by angles that are looked up for each (batch, position)."""
    half = fixed(cos.shape[1])
    require(2 * half <= fixed(x.shape[3]), f"cos_cache has {half} columns, which is over half of a head")
    cosines, sines = (unsqueeze(rows_at(table, positions), [1]).widened() for table in (cos, sin))
    turning, rest = split(x, 3, [2 * half, x.shape[3] - 2 * half])

    def element(at: Indices) -> Term:
        if interleaved:
            pair, side = at[3] // 2, at[3] % 2
            partner = pair * 2 + 1 - side
        else:
            pair, side = at[3] % half, at[3] // half
            partner = (ONE - side) * half + pair
        angle = replaced(at, 3, pair)
        cross = turning[replaced(at, 3, partner)].widened() * sines.broadcast(angle)
        return turning[at].widened() * cosines.broadcast(angle) + where(Term(equal(side, 0)), -cross, cross)

    result = compute(turning.shape, element).astype(x.dtype)
    return result if rest.shape[3] == ZERO else concatenate([result, rest], 3)


@converts_contrib("RotaryEmbedding")
def _rotary_embedding(
    x: LazyArray,
    position_ids: LazyArray,
    cos_cache: LazyArray,
    sin_cache: LazyArray,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> LazyArray:
    """Converts `RotaryEmbedding`. A single position is that of the first token."""
    one_of("scale", scale, 1.0)
    one_of("is_packed_batching", is_packed_batching, 0)
    require(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    width = 2 * fixed(cos_cache.shape[1])
    heads = x if x.rank == 4 else _split_heads(x, num_heads or fixed(x.shape[-1]) // width)
    batch, _, length, features = heads.shape
    turned = rotary_embedding_dim or fixed(features)
    require(turned == width, f"it rotates {turned} features, so cos_cache must have half as many columns")
    if position_ids.rank < 2 and is_one(position_ids.size):
        position_ids = along(arange(0, 1, length, position_ids.dtype), 1, 2) + position_ids
    else:
        same_shape(position_ids.shape, (batch, length), "position_ids must have an element for each token")
    result = _rotated(heads, position_ids, cos_cache, sin_cache, one_of("interleaved", interleaved, 0, 1))
    return result if x.rank == 4 else _merge_heads(result)


def _checked_counts(counts: LazyArray, most: Index) -> LazyArray:
    """Makes the kernel stop unless each number that comes from `seqlens_k` is from 0 to `most`."""

    def element(at: Indices) -> Term:
        count = where(counts[at] < 0, number(most + 1, INT64), counts[at])
        return Term(checked_index(count, most + 1, "seqlens_k does not suit the lengths of the query and the past"))

    return compute(counts.shape, element)


def _all_equal(counts: LazyArray, value: Index) -> bool:
    """Decides whether no row is padded. A run for which the answer differs takes another variant of the model."""
    others = reduce_axes(counts.apply("ne", value).astype(INT64), "add", [0])
    return not decide(at_least(measured(others), 1))


def _updated_cache(past: LazyArray | None, new: LazyArray, starts: LazyArray, capacity: Index) -> LazyArray:
    """Writes new keys or values after the first `starts` of each row's past ones, and zeros after them."""
    if past is None:
        return pad(new, {2: (ZERO, capacity - new.shape[2])})
    same_shape(replaced(past.shape, 2), replaced(new.shape, 2), "past and new heads must differ only in length")
    is_kept = along(arange(0, 1, capacity, INT64), 2, 4) < along(starts, 0, 4)
    kept = where(is_kept, pad(past, {2: (ZERO, capacity - past.shape[2])}), 0)
    return overwritten(kept, new, starts, 2, is_ring=False)


@converts_contrib("GroupQueryAttention")
def _group_query_attention(
    query: LazyArray,
    key: LazyArray | None = None,
    value: LazyArray | None = None,
    past_key: LazyArray | None = None,
    past_value: LazyArray | None = None,
    seqlens_k: LazyArray | None = None,
    total_sequence_length: LazyArray | None = None,
    cos_cache: LazyArray | None = None,
    sin_cache: LazyArray | None = None,
    position_ids: LazyArray | None = None,
    attention_bias: LazyArray | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    causal: int = 1,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> list[LazyArray]:
    """Converts `GroupQueryAttention`, which keeps each row's keys and values at the front of a cache.

    `seqlens_k` has the position of each row's last token. A query of the total length is a prompt, which has no past
    and may be padded at its end.
    """
    one_of("causal", causal, 1)
    one_of("softcap", softcap, 0)
    one_of("smooth_softmax", smooth_softmax, 0, -1)
    one_of("qk_output", qk_output, 0)
    require(local_window_size == -1 or local_window_size > 0, "local_window_size must be positive or -1")
    require(kv_num_heads > 0 and num_heads % kv_num_heads == 0, "num_heads must be a multiple of kv_num_heads")
    require((key is None) == (value is None), "key and value go together")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    if seqlens_k is None or total_sequence_length is None:
        raise Error("it needs seqlens_k and total_sequence_length")
    if key is None or value is None:
        q, k, v = split(_split_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        q, k, v = _split_heads(query, num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    batch, _, length, _ = q.shape
    same_extent(k.shape[2], length, "keys of another length than the queries are not supported")

    total = extent(total_sequence_length)
    require(decide(at_least(total, length)), "total_sequence_length is less than the length of the query")
    past_length = ZERO if past_key is None else past_key.shape[2]
    capacity = past_length if decide(at_least(past_length, total)) else total
    last = _checked_counts(reshape(seqlens_k, [batch]).astype(INT64), total - 1)
    is_prompt = decide(equal(total, length))
    require(
        is_prompt or decide(at_least(past_length, 1)),
        "total_sequence_length exceeds the length of the query, without a past",
    )
    appends = bool(total.terms) and decide(equal(total, past_length + length)) and _all_equal(last, total - 1)
    if appends:
        starts, last = full([batch], past_length, INT64), full([batch], total - 1, INT64)
    else:
        starts = full([batch], 0, INT64) if is_prompt else _checked_counts(last + 1 - length, past_length)
    positions = along(starts, 0, 2) + arange(0, 1, length, INT64)
    if one_of("do_rotary", do_rotary, 0, 1):
        if cos_cache is None or sin_cache is None:
            raise Error("do_rotary needs cos_cache and sin_cache")
        interleaved = one_of("rotary_interleaved", rotary_interleaved, 0, 1)
        angles = positions if position_ids is None else position_ids
        same_shape(angles.shape, (batch, length), "position_ids must have an element for each token")
        if is_prompt and position_ids is not None:  # All rows count on from the very first position.
            angles = positions + pick(pick(position_ids, 0, 0), 0, 0).astype(INT64)
        q, k = (_rotated(x, angles, cos_cache, sin_cache, interleaved) for x in (q, k))
    pairs = (past_key, k), (past_value, v)
    k, v = (
        concatenate([past, new], 2) if appends and past is not None else _updated_cache(past, new, starts, capacity)
        for past, new in pairs
    )

    rows, columns = unsqueeze(positions, [1, 3]), arange(0, 1, total, INT64)
    is_seen = (columns <= rows) & (columns <= along(last, 0, 4))
    if local_window_size > 0:
        is_seen &= columns > rows - local_window_size
    keys, values = (split(x, 2, [total, capacity - total])[0] for x in (k, v))
    mask = _with_bias(where(is_seen, full([], 0, FLOAT32), -math.inf), attention_bias)
    result = attention(q, keys, values, scale or None, mask, False)
    return [_merge_heads(result).astype(query.dtype), k, v]
