"""Beam search, as one compiled loop over a step function.

Shapes: B examples, K beams, N candidates, P prompt width, T new tokens, V vocabulary.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from synth_flax.decoding.sampling import Cache, Prefill, Step


class _Search(NamedTuple):
    steps: jax.Array
    live_tokens_BxKxT: jax.Array
    # Minus infinity marks an unused beam.
    live_log_probs_BxK: jax.Array
    # The beam that each live one grew from, whose cache it has yet to take over.
    parents_BxK: jax.Array
    # Only the best finished hypothesis can be the answer, so no other is kept.
    best_tokens_BxT: jax.Array
    best_score_B: jax.Array


def beam_search(
    prefill: Prefill,
    step: Step,
    prompts_BxP: jax.Array,
    lengths_B: jax.Array,
    *,
    beam_size: int,
    length_penalty: float,
    max_new_tokens: int,
    eos_id: int,
) -> jax.Array:
    """Returns each example's best new tokens, [B, T], filled with `eos_id` from their end on.

    A hypothesis scores its log-probability over `((5 + length) / 6) ** length_penalty`, where the
    length counts the EOS. `prefill` gets B rows and `step` B·K, with row = example·K + beam. The
    cache must have room for P + T − 1 tokens.
    """
    batch, prompt_width = prompts_BxP.shape
    examples_Bx1 = jnp.arange(batch)[:, None]

    def extend(search: _Search, logits_BxKxV: jax.Array) -> _Search:
        return _extend(search, logits_BxKxV, length_penalty, eos_id)

    def a_live_beam_can_win(state: tuple[_Search, Cache]) -> jax.Array:
        search, _ = state
        # Log-probability only falls, so at best a beam keeps it up to the kindest length.
        divisor = jnp.maximum(
            _penalty(search.steps + 1, length_penalty), _penalty(max_new_tokens, length_penalty)
        )
        bound_B = search.live_log_probs_BxK.max(axis=1) / divisor
        return (search.steps < max_new_tokens) & (bound_B > search.best_score_B).any()

    def take_step(state: tuple[_Search, Cache]) -> tuple[_Search, Cache]:
        search, cache = state

        def follow_parents(leaf: jax.Array) -> jax.Array:
            # Indexing within each example keeps a batch that is split over devices where it is.
            by_example = leaf.reshape(batch, beam_size, *leaf.shape[1:])
            return by_example[examples_Bx1, search.parents_BxK].reshape(leaf.shape)

        latest_BxK = search.live_tokens_BxKxT[:, :, search.steps - 1]
        logits, cache = step(latest_BxK.reshape(-1), jax.tree.map(follow_parents, cache))
        return extend(search, logits.reshape(batch, beam_size, -1)), cache

    logits_BxV, cache = prefill(prompts_BxP, jnp.arange(prompt_width) < lengths_B[:, None])
    cache = jax.tree.map(lambda leaf: jnp.repeat(leaf, beam_size, axis=0), cache)
    start = _Search(
        steps=jnp.zeros((), jnp.int32),
        live_tokens_BxKxT=jnp.full((batch, beam_size, max_new_tokens), eos_id, jnp.int32),
        # One beam starts, or all K would pick the same tokens.
        live_log_probs_BxK=jnp.full((batch, beam_size), -jnp.inf, jnp.float32).at[:, 0].set(0),
        parents_BxK=jnp.zeros((batch, beam_size), jnp.int32),
        best_tokens_BxT=jnp.full((batch, max_new_tokens), eos_id, jnp.int32),
        best_score_B=jnp.full(batch, -jnp.inf, jnp.float32),
    )
    first = extend(start, logits_BxV[:, None, :])
    search, _ = jax.lax.while_loop(a_live_beam_can_win, take_step, (first, cache))
    return search.best_tokens_BxT


def _extend(
    search: _Search, logits_BxKxV: jax.Array, length_penalty: float, eos_id: int
) -> _Search:
    """Grows the live beams by one token, and sets aside the candidates that end with it."""
    batch, beam_size, max_new_tokens = search.live_tokens_BxKxT.shape
    vocabulary = logits_BxKxV.shape[-1]
    examples_B = jnp.arange(batch)
    examples_Bx1 = examples_B[:, None]
    length = search.steps + 1

    so_far_BxKx1 = search.live_log_probs_BxK[:, :, None]
    log_probs_BxKxV = so_far_BxKx1 + jax.nn.log_softmax(logits_BxKxV.astype(jnp.float32))
    # An unused beam was fed arbitrary tokens, so its logits may be NaN.
    log_probs_BxKxV = jnp.where(jnp.isneginf(so_far_BxKx1), -jnp.inf, log_probs_BxKxV)
    # At most K candidates end in EOS, so 2K leave K to go on with.
    log_probs_BxN, choices_BxN = jax.lax.top_k(
        log_probs_BxKxV.reshape(batch, -1), beam_size * min(2, vocabulary)
    )
    parents_BxN, latest_BxN = jnp.divmod(choices_BxN, vocabulary)
    tokens_BxNxT = search.live_tokens_BxKxT[examples_Bx1, parents_BxN]
    tokens_BxNxT = tokens_BxNxT.at[:, :, search.steps].set(latest_BxN)
    ended_BxN = (latest_BxN == eos_id) | (length == max_new_tokens)

    scores_BxN = jnp.where(ended_BxN, log_probs_BxN / _penalty(length, length_penalty), -jnp.inf)
    score_B = scores_BxN.max(axis=1)
    improved_B = score_B > search.best_score_B
    finished_BxT = tokens_BxNxT[examples_B, scores_BxN.argmax(axis=1)]

    live_log_probs_BxK, live_BxK = jax.lax.top_k(
        jnp.where(ended_BxN, -jnp.inf, log_probs_BxN), beam_size
    )
    return _Search(
        steps=length,
        live_tokens_BxKxT=tokens_BxNxT[examples_Bx1, live_BxK],
        live_log_probs_BxK=live_log_probs_BxK,
        parents_BxK=parents_BxN[examples_Bx1, live_BxK],
        best_tokens_BxT=jnp.where(improved_B[:, None], finished_BxT, search.best_tokens_BxT),
        best_score_B=jnp.where(improved_B, score_B, search.best_score_B),
    )


def _penalty(length: jax.Array | int, length_penalty: float) -> jax.Array:
    return ((5 + jnp.asarray(length, jnp.float32)) / 6) ** length_penalty
