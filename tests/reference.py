"""Synthesizer attention in float64 NumPy, one sequence and one head at a time.

It follows the formulas of Tay et al. (2020), Wu et al. (2019) and docs/attention.md, and shares
nothing with the package but the names of parameters. A new variant needs its formula in `LOGITS`,
and its size in `parameter_count`.
"""

import itertools
import math

import numpy as np

IGNORE_INPUT = {"random", "fixed_random", "factorized_random", "local_random"}

# The least distance in each of T5's buckets (32 of them, up to a distance of 128).
T5_ONE_WAY = [*range(16), 16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
T5_EACH_WAY = [*range(8), 8, 12, 16, 23, 32, 46, 64, 91]


def _linear(weights, head, x):
    return x @ weights["kernel"][head] + (weights["bias"][head] if "bias" in weights else 0)


def _hidden(weights, head, x):
    return np.maximum(_linear(weights["hidden"], head, x), 0)


def _group(layer, head):
    return head // (layer.num_heads // (layer.num_kv_heads or layer.num_heads))


def _rotated(side):
    half = side.shape[1] // 2
    angles = np.outer(np.arange(len(side)), 10_000 ** (-np.arange(half) / half))
    turned = (side[:, :half] + 1j * side[:, half : 2 * half]) * np.exp(1j * angles)
    return np.hstack([turned.real, turned.imag, side[:, 2 * half :]])


def _dot_product(layer, weights, head, x):
    def side(name, head):
        y = _linear(weights[name], head, x)
        if layer.query_key_norm:
            y = y / np.sqrt((y**2).mean(1, keepdims=True) + 1e-6) * weights[f"{name}_norm"]["scale"]
        return _rotated(y) if layer.rotary else y

    query, key = side("query", head), side("key", _group(layer, head))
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


def _reached(layer, length):
    queries, keys = np.indices((length, length))
    return (np.abs(queries - keys) < layer.window) | (keys < layer.sinks)


def _by_distance(layer, rows):
    """Spells out each query's entries: one for each distance, and then one for each sink."""
    logits, least = np.zeros((len(rows), len(rows))), 0 if layer.causal else 1 - layer.window
    for i, j in np.ndindex(logits.shape):
        if least <= i - j < layer.window:
            logits[i, j] = rows[i, i - j - least]
        elif j < layer.sinks:
            logits[i, j] = rows[i, layer.window - least + j]
    return logits


def _local_random(layer, weights, head, x):
    return _by_distance(layer, np.tile(weights["table"][head], (len(x), 1)))


def _local_dense(layer, weights, head, x):
    return _by_distance(layer, _linear(weights, head, _hidden(weights, head, x)))


def _silu_hidden(weights, head, x):
    y = _linear(weights["hidden"], head, x)
    return y * _sigmoid(y)


def _sigmoid(y):
    return (1 + np.tanh(y / 2)) / 2


def _local_gated(layer, weights, head, x):
    hidden = _silu_hidden(weights, head, x)
    scores = _linear(weights["hidden_score"], head, hidden)
    scores = (scores + _linear(weights["input_score"], head, x)) / np.sqrt(x.shape[-1])
    queries, keys = np.indices((len(x), len(x)))
    in_window = np.abs(queries - keys) < layer.window
    return _by_distance(layer, _linear(weights, head, hidden)) + scores.T * in_window


def _gate(layer, params, head, x):
    layer, head = _own_layer(layer, head)
    if "local_gated" not in layer.variant.split("+"):
        return 1
    weights = params["logits"]["local_gated"]
    return 2 * _sigmoid(_linear(weights["output_gate"], head, _silu_hidden(weights, head, x)))


def _local_dot_product(layer, weights, head, x):
    return _dot_product(layer, weights, head, x) * _reached(layer, len(x))


def _own_layer(layer, head):
    """A layer of only the heads that have this head's variant, and its place among them."""
    names = layer.variant.split("|")
    variants = [names[_group(layer, each) % len(names)] for each in range(layer.num_heads)]
    alike = [each for each, variant in enumerate(variants) if variant == variants[head]]
    sizes = {"num_heads": len(alike), "num_kv_heads": len({_group(layer, each) for each in alike})}
    return layer.clone(variant=variants[head], **sizes), alike.index(head)


def is_windowed(layer):
    return all(part.startswith("local_") for part in layer.variant.split("+"))


LOGITS = {
    "local_random": _local_random,
    "local_dense": _local_dense,
    "local_gated": _local_gated,
    "local_dot_product": _local_dot_product,
    "dot_product": _dot_product,
    "dense": _dense,
    "factorized_dense": _factorized_dense,
    "random": _random,
    "fixed_random": _random,
    "factorized_random": _factorized_random,
}


def parameter_count(variant, width, heads, max_length, rank, factors, entries):
    """The trained parameters behind one variant's logits: the paper's count, plus biases."""
    local_dense = width**2 + width * entries + width + heads * entries
    return {
        "dot_product": 2 * width**2,
        "dense": width**2 + width * max_length + width + heads * max_length,
        "factorized_dense": width**2 + width * sum(factors) + width + heads * sum(factors),
        "random": heads * max_length**2,
        "fixed_random": 0,
        "factorized_random": heads * 2 * max_length * rank,
        "local_random": heads * entries,
        "local_dense": local_dense,
        "local_gated": local_dense + width + heads * width + width**2 // heads,
        "local_dot_product": 2 * width**2,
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
    bias = _position_bias(layer, variables["params"], head, len(x))
    (layer, head), weights = _own_layer(layer, head), {}
    for collection in variables.values():
        weights |= collection.get("logits", {})
    names = layer.variant.split("+")
    learned = layer.mixing == "learned" and len(names) > 1
    alpha = _softmax(weights["mixing"]) if learned else np.ones(len(names))
    parts = np.array([LOGITS[name](layer, weights[name], head, x) for name in names])
    return np.tensordot(alpha, parts, 1) + bias


def _kept(layer, dropout, head, span):
    """A windowed layer's pattern is a band from the first key to the last, and then the sinks."""
    if dropout is None:
        return 1
    if not is_windowed(layer):
        return dropout[head, span, span]
    near, sinks = np.split(dropout[head, span], [dropout.shape[2] - layer.sinks], axis=1)
    return _by_distance(layer, np.hstack([near[:, ::-1], sinks]))


def weights(layer, variables, x, valid=True, allowed=True, bias=0):
    """`[heads, length, length]` for one sequence."""
    variables, x = _float64(variables), _float64(x)
    visible = valid & allowed & (np.tri(len(x), dtype=bool) if layer.causal else True)
    is_local = [is_windowed(_own_layer(layer, head)[0]) for head in range(layer.num_heads)]
    visible = visible & (_reached(layer, len(x)) | ~np.array(is_local)[:, None, None])
    logits = np.array([_logits(layer, variables, head, x) for head in range(layer.num_heads)])
    return _softmax(logits + bias, np.broadcast_to(visible, logits.shape))


def output(layer, variables, x, weights):
    params, x = _float64(variables["params"]), _float64(x)
    y = np.zeros(x.shape) + params["output"].get("bias", 0)
    for head in range(layer.num_heads):
        values = _linear(params["value"], _group(layer, head), x)
        gate = _gate(layer, params, head, x)
        y += (weights[head] @ values * gate) @ params["output"]["kernel"][head]
    return y


def _float64(tree):
    if isinstance(tree, dict):
        return {name: _float64(branch) for name, branch in tree.items()}
    return np.asarray(tree, np.float64)


def _counts_positions(layer):
    by_distance = {"dot_product"} | {name for name in LOGITS if "local" in name and not layer.sinks}
    return not set(layer.variant.replace("|", "+").split("+")) <= by_distance


def attention(layer, variables, x, valid=None, segment_ids=None, dropout=None):
    """What `layer` should give. `dropout` is the layer's pattern, which multiplies the weights."""
    variables, x = _float64(variables), _float64(x)
    batch, length, _ = x.shape
    valid = np.ones((batch, length), bool) if valid is None else valid
    is_packed = segment_ids is not None
    segment_ids = segment_ids if is_packed else np.ones((batch, length), int)
    y = np.empty(x.shape)
    for row in range(batch):
        span = slice(0, 0)
        for segment, tokens in itertools.groupby(segment_ids[row]):
            span = slice(span.stop, span.stop + len(list(tokens)))
            keys = valid[row, span] & (segment != 0)
            # An example starts at its first real token. Unless that could change a logit, the
            # padding before it stays part of it.
            lead = keys.argmax() if is_packed or _counts_positions(layer) else 0
            real = slice(span.start + lead, span.stop)
            own = weights(layer, variables, x[row, real], keys[lead:])
            drawn = real if is_packed else slice(length - lead)
            kept = [own[head] * _kept(layer, dropout, head, drawn) for head in range(len(own))]
            y[row, span] = variables["params"]["output"].get("bias", 0)
            y[row, real] = output(layer, variables, x[row, real], kept)
    return y
