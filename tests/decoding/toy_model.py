"""A model whose logits are a table looked up by a hash of everything in its cache."""

import jax
import jax.numpy as jnp
import numpy as np

STATES = 251


def random_table(seed, vocabulary):
    return np.random.default_rng(seed).normal(0, 1.5, (STATES, vocabulary)).astype(np.float32)


def _advance(state, token):
    return (state * 17 + token + 1) % STATES


def logits_after(table, tokens):
    state = 0
    for token in tokens:
        state = _advance(state, int(token))
    return table[state]


def prefill_and_step(table, capacity):
    table = jnp.asarray(table)

    def prefill(tokens_BxL, valid_BxL):
        assert tokens_BxL.shape[1] <= capacity
        state_B = jnp.zeros(len(tokens_BxL), jnp.int32)
        for tokens_B, valid_B in zip(tokens_BxL.T, valid_BxL.T, strict=True):
            state_B = jnp.where(valid_B, _advance(state_B, tokens_B), state_B)
        return table[state_B], {"state": state_B, "length": valid_BxL.sum(axis=1)}

    def step(tokens_B, cache):
        state_B = _advance(cache["state"], tokens_B)
        logits_BxV = jnp.where(cache["length"][:, None] < capacity, table[state_B], jnp.nan)
        return logits_BxV, {"state": state_B, "length": cache["length"] + 1}

    return prefill, step


def recording(function, calls):
    """Appends the first argument to `calls` each time the compiled program runs `function`."""

    def recorded(tokens, other):
        jax.debug.callback(lambda value: calls.append(np.asarray(value)), tokens)
        return function(tokens, other)

    return recorded
