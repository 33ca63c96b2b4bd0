"""Synthesizer attention in float64 NumPy, one sequence and one head at a time.

It follows the formulas of Tay et al. (2020), and shares nothing with the package but the names of
parameters. A new variant needs its formula in `LOGITS`, and its size in `parameter_count`.
"""

import itertools
import math

import numpy as np

IGNORE_INPUT = {"random", "fixed_random", "factorized_random"}

# The least distance in each of T5's buckets (32 of them, up to a distance of 128).
T5_ONE_WAY = [*range(16), 16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
T5_EACH_WAY = [*range(8), 8, 12, 16, 23, 32, 46, 64, 91]


def _linear(weights, head, x):
    return x @ weights["kernel"][head] + (weights["bias"][head] if "bias" in weights else 0)


def _hidden(weights, head, x):
    return np.maximum(_linear(weights["hidden"], head, x), 0)


def _dot_product(layer, weights, head, x):
    query, key = _linear(weights["query"], head, x), _linear(weights["key"], head, x)
    return query @ key.T / (math.sqrt(query.shape[1]) if layer.scale_logits else 1)


def _dense(layer, weights, head, x):
    rows = _hidden(weights, head, x) @ weights["kernel"][head].T + weights["bias"][head]
    return rows[:, : len(x)]


def _factorized_dense(layer, weights, head, x):
    hidden = _hidden(weights, head, x)
    a, b = _linear(weights["coarse"], head, hidden), _linear(weights["fine"], head, hidden)
    return (a[:, :, None] * b[:, None, :]).reshape(len(x), -1)[:, : len(x)]


def _random(layer, weights, head, x):
    return weights["table"][head, : len(x), : len(x)]


def _factorized_random(layer, weights, head, x):
    return (weights["query_table"][head] @ weights["key_table"][head].T)[: len(x), : len(x)]


LOGITS = {
    "dot_product": _dot_product,
    "dense": _dense,
    "factorized_dense": _factorized_dense,
    "random": _random,
    "fixed_random": _random,
    "factorized_random": _factorized_random,
}


def parameter_count(variant, width, heads, max_length, rank, factors):
    """The trained parameters behind one variant's logits: the paper's count, plus biases."""
    return {
        "dot_product": 2 * width**2,
        "dense": width**2 + width * max_length + width + heads * max_length,
        "factorized_dense": width**2 + width * sum(factors) + width + heads * sum(factors),
        "random": heads * max_length**2,
        "fixed_random": 0,
        "factorized_random": heads * 2 * max_length * rank,
    }[variant]


def t5_buckets(key_minus_query, causal):
    if causal:
        return np.searchsorted(T5_ONE_WAY, np.maximum(-key_minus_query, 0), "right") - 1
    by_distance = np.searchsorted(T5_EACH_WAY, np.abs(key_minus_query), "right") - 1
    return by_distance + 16 * (key_minus_query > 0)


def _position_bias(layer, params, head, length):
    key_minus_query = np.arange(length) - np.arange(length)[:, None]
    if layer.position_bias == "recency":
        return -np.abs(key_minus_query) / 64 ** (head / layer.num_heads)
    if layer.position_bias == "relative":
        return params["position_bias"]["table"][head, t5_buckets(key_minus_query, layer.causal)]
    return 0


def _softmax(logits, visible=True):
    """Zeros in a row with nothing visible."""
    peak = np.max(logits, axis=-1, keepdims=True, where=visible, initial=-np.inf)
    exponentials = np.exp(np.where(visible, logits - peak, -np.inf))
    return exponentials / np.maximum(exponentials.sum(axis=-1, keepdims=True), 1)


def _logits(layer, variables, head, x):
    weights = {}
    for collection in variables.values():
        weights |= collection.get("logits", {})
    names = layer.variant.split("+")
    learned = layer.mixing == "learned" and len(names) > 1
    alpha = _softmax(weights["mixing"]) if learned else np.ones(len(names))
    parts = np.array([LOGITS[name](layer, weights[name], head, x) for name in names])
    return np.tensordot(alpha, parts, 1) + _position_bias(layer, variables["params"], head, len(x))


def _one_sequence(layer, variables, x, valid, dropout):
    params = variables["params"]
    visible = valid & (np.tri(len(x), dtype=bool) if layer.causal else True)
    y = np.zeros(x.shape) + params["output"].get("bias", 0)
    for head in range(layer.num_heads):
        weights = _softmax(_logits(layer, variables, head, x), visible) * dropout[head]
        y += weights @ _linear(params["value"], head, x) @ params["output"]["kernel"][head]
    return y


def _float64(tree):
    if isinstance(tree, dict):
        return {name: _float64(branch) for name, branch in tree.items()}
    return np.asarray(tree, np.float64)


def attention(layer, variables, x, valid=None, segment_ids=None, dropout=None):
    """What `layer` should give. `dropout`, [heads, length, length], multiplies the weights."""
    variables, x = _float64(variables), _float64(x)
    batch, length, _ = x.shape
    valid = np.ones((batch, length), bool) if valid is None else valid
    segment_ids = np.ones((batch, length), int) if segment_ids is None else segment_ids
    dropout = np.ones((layer.num_heads, length, length)) if dropout is None else dropout
    y = np.empty(x.shape)
    for row in range(batch):
        span = slice(0, 0)
        for segment, tokens in itertools.groupby(segment_ids[row]):
            span = slice(span.stop, span.stop + len(list(tokens)))
            keys = valid[row, span] & (segment != 0)
            y[row, span] = _one_sequence(
                layer, variables, x[row, span], keys, dropout[:, span, span]
            )
    return y
