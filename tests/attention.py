"""Many ways to write attention and log-sum-exp, and inputs with every kind of score that is not finite.

Each function takes queries, keys, values and an additive mask, whether it uses them all or not.
"""

import math

import numpy as np


def normalized_first(q, k, v, bias):
    scores = q @ k.T * 0.25 + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)) @ v


def normalized_last(q, k, v, bias):
    scores = np.einsum("id,jd->ij", q, k) / 4 + bias
    weights = np.exp(scores - np.max(scores, axis=1)[:, None])
    return np.einsum("ij,jd->id", weights, v) * (1 / weights.sum(1))[:, None]


def in_place(q, k, v, bias):
    s = q @ k.T
    s += bias
    s -= s.max(-1, keepdims=True)
    s *= 0.5
    np.exp(s, out=s)
    s *= 1 / s.sum(-1, keepdims=True)
    return s @ v


def boolean_mask(q, k, v, bias):
    scores = np.where(bias > -1, q @ k.T, -np.inf)
    weights = np.exp2(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def zeros_for_masked_rows(q, k, v, bias):
    scores = q @ k.T + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.where(bias > -1, weights / weights.sum(-1, keepdims=True), 0) @ v


def through_logarithms(q, k, v, bias):
    scores = q @ k.T + bias
    lowered = scores - scores.max(-1, keepdims=True)
    return np.exp(lowered - np.log(np.exp(lowered).sum(-1, keepdims=True))) @ v


def values_made_between(q, k, v, bias):
    scores = q @ k.T + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    lowered = v - v.min(0)
    return weights @ lowered / weights.sum(-1, keepdims=True)


def transposed(q, k, v, bias):
    scores = k @ q.T + bias.T
    weights = np.exp(scores - scores.max(0))
    return (v.T @ (weights / weights.sum(0))).T.copy()


def log_sum_exp(q, k, v, bias):
    scores = q @ k.T + bias
    top = scores.max(-1)
    top = np.where(np.isfinite(top), top, 0)
    return np.log(np.exp(scores - top[:, None]).sum(-1)) + top


def cross_entropy(q, k, v, bias):
    logits = q @ k.T + bias
    labels = (np.abs(q[:, 0]) * 20).astype(np.int64) % len(k)
    top = logits.max(-1)
    return np.log(np.exp(logits - top[:, None]).sum(-1)) + top - logits[np.arange(len(q)), labels]


def row_buffer(q, k, v, bias):
    out = np.empty((len(q), v.shape[1]), np.float32)
    s = np.empty(len(k), np.float32)
    for i in range(len(q)):
        top = np.float32(-math.inf)
        for j in range(len(k)):
            dot = np.float32(0)
            for d in range(q.shape[1]):
                dot += q[i, d] * k[j, d]
            s[j] = dot + bias[i, j]
            if s[j] > top:
                top = s[j]
        total = np.float32(0)
        for j in range(len(k)):
            s[j] = np.exp(s[j] - top)
            total += s[j]
        for d in range(v.shape[1]):
            mixed = np.float32(0)
            for j in range(len(k)):
                mixed += s[j] * v[j, d]
            out[i, d] = mixed / total
    return out


def causal_loops(q, k, v, bias):
    out = np.zeros((len(q), v.shape[1]), np.float32)
    for i in range(len(q)):
        s = np.empty(len(k), np.float32)
        seen = len(k) - len(q) + i + 1
        for j in range(seen):
            s[j] = bias[i, j]
            for d in range(q.shape[1]):
                s[j] += q[i, d] * k[j, d]
        top = s[0]
        for j in range(1, seen):
            top = max(top, s[j])
        total = np.float32(0)
        for j in range(seen):
            total += np.exp(s[j] - top)
        for j in range(seen):
            weight = np.exp(s[j] - top) / total
            for d in range(v.shape[1]):
                out[i, d] += weight * v[j, d]
    return out


def whole_matrix(q, k, v, bias):
    rows, keys = bias.shape
    s = np.zeros((rows, keys), np.float32)
    top = np.full(rows, -1e30, np.float32)
    total = np.zeros(rows, np.float32)
    out = np.zeros((rows, v.shape[1]), np.float32)
    for i, j, d in np.ndindex(rows, keys, q.shape[1]):
        s[i, j] += q[i, d] * k[j, d]
    for i, j in np.ndindex(rows, keys):
        s[i, j] = s[i, j] + bias[i, j] if j <= i + keys - rows else -np.inf
    for i, j in np.ndindex(rows, keys):
        top[i] = max(top[i], s[i, j])
    for i, j in np.ndindex(rows, keys):
        s[i, j] = np.exp(s[i, j] - top[i])
        total[i] += s[i, j]
    for i, j, d in np.ndindex(rows, keys, v.shape[1]):
        out[i, d] += s[i, j] * v[j, d] / total[i]
    return out


def row_by_row(q, k, v, bias):
    out = np.empty((len(q), v.shape[1]), np.float32)
    for i in range(len(q)):
        scores = k @ q[i] + bias[i]
        weights = np.exp(scores - scores.max())
        out[i] = weights @ v / weights.sum()
    return out


SPELLINGS = [
    normalized_first,
    normalized_last,
    in_place,
    boolean_mask,
    zeros_for_masked_rows,
    through_logarithms,
    values_made_between,
    transposed,
    log_sum_exp,
    cross_entropy,
    row_buffer,
    causal_loops,
    whole_matrix,
    row_by_row,
]


def arguments(rows, keys, depth, seed=0):
    """The first rows have masked tiles, nothing but masked keys, an infinity, a NaN, and scores far apart."""
    generator = np.random.default_rng(seed)
    q, k, v = (generator.standard_normal((count, depth), np.float32) for count in (rows, keys, keys))
    bias = generator.standard_normal((rows, keys), np.float32)
    bias[0, : keys // 2] = -np.inf
    bias[1, keys // 3 :] = -np.inf
    bias[2] = -np.inf
    bias[3, keys // 2] = np.inf
    bias[4, keys // 2] = np.nan
    bias[5] = np.linspace(-200, 200, keys)
    bias[6, :3] = np.finfo(np.float32).min
    bias[7, 0] = np.nan
    return q, k, v, bias
