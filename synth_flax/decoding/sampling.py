"""Greedy decoding and sampling, as one compiled loop over a step function.

Shapes: B rows, P prompt width, T new tokens, C cache capacity, V vocabulary.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from synth_flax.ranges import Count, NonNegative, Seed, Share

# Any pytree whose leaves all have the batch as their first axis.
Cache = Any
# (right-padded tokens_BxL, valid_BxL) -> (logits_BxV after each row's last valid token, cache)
Prefill = Callable[[jax.Array, jax.Array], tuple[jax.Array, Cache]]
# (tokens_B, cache) -> (logits_BxV, cache). A row whose cache was already full gets NaN logits.
Step = Callable[[jax.Array, Cache], tuple[jax.Array, Cache]]


@dataclasses.dataclass(frozen=True)
class DecodeConfig:
    max_new_tokens: Count | None = None
    temperature: NonNegative = 0.0
    top_k: Count | None = None
    top_p: Share = 1.0
    seed: Seed = 0
    beam_size: Count = 1
    length_penalty: NonNegative = 0.6
    long_prompt: Literal["refuse", "window"] = "refuse"


class _Progress(NamedTuple):
    steps: jax.Array
    tokens_BxT: jax.Array
    ended_B: jax.Array


def sample(
    prefill: Prefill,
    step: Step,
    prompts_BxP: jax.Array,
    lengths_B: jax.Array,
    keys_B: jax.Array,
    *,
    config: DecodeConfig,
    max_new_tokens: int,
    capacity: int,
    eos_id: int,
) -> jax.Array:
    """Returns the new tokens, [B, T], filled with `eos_id` from each row's end on.

    A row's output depends on its prompt and its key, never on the rest of the batch. A row that
    has filled the cache's `capacity` goes on from its latest `capacity // 2` tokens.
    """
    batch, prompt_width = prompts_BxP.shape
    if prompt_width > capacity:
        raise ValueError(f"Prompts of {prompt_width} tokens don't fit a cache of {capacity}.")
    # The last new token is never fed back, so it needs no slot.
    always_fits = prompt_width + max_new_tokens - 1 <= capacity

    def append_token(progress: _Progress, logits_BxV: jax.Array) -> _Progress:
        step_keys_B = jax.vmap(jax.random.fold_in, (0, None))(keys_B, progress.steps)
        chosen_B = choose_tokens(logits_BxV, step_keys_B, config)
        chosen_B = jnp.where(progress.ended_B, eos_id, chosen_B)
        return _Progress(
            progress.steps + 1,
            progress.tokens_BxT.at[:, progress.steps].set(chosen_B),
            progress.ended_B | (chosen_B == eos_id),
        )

    def unfinished(progress: _Progress) -> jax.Array:
        return (progress.steps < max_new_tokens) & ~progress.ended_B.all()

    def can_step(state: tuple[_Progress, Cache]) -> jax.Array:
        progress, _ = state
        full_B = _window_length(lengths_B + progress.steps - 1, capacity) == capacity
        return unfinished(progress) & ~(full_B & ~progress.ended_B).any()

    def take_step(state: tuple[_Progress, Cache]) -> tuple[_Progress, Cache]:
        progress, cache = state
        logits_BxV, cache = step(progress.tokens_BxT[:, progress.steps - 1], cache)
        return append_token(progress, logits_BxV), cache

    def run_until_full(progress: _Progress) -> _Progress:
        width = prompt_width if always_fits else capacity
        windows = _windows(prompts_BxP, lengths_B, progress, capacity, width)
        logits_BxV, cache = prefill(*windows)
        state = append_token(progress, logits_BxV), cache
        return jax.lax.while_loop(can_step, take_step, state)[0]

    start = _Progress(
        steps=jnp.zeros((), jnp.int32),
        tokens_BxT=jnp.full((batch, max_new_tokens), eos_id, jnp.int32),
        ended_B=jnp.zeros(batch, bool),
    )
    if always_fits:
        return run_until_full(start).tokens_BxT
    return jax.lax.while_loop(unfinished, run_until_full, start).tokens_BxT


def choose_tokens(logits_BxV: jax.Array, keys_B: jax.Array, config: DecodeConfig) -> jax.Array:
    """Picks a token a row: temperature first, then top-k, then top-p among those k."""
    if config.temperature == 0:
        return jnp.argmax(logits_BxV, axis=-1).astype(jnp.int32)
    logits_BxV = logits_BxV.astype(jnp.float32)
    # Shifted first, so that a tiny temperature can't overflow.
    logits_BxV = (logits_BxV - logits_BxV.max(axis=-1, keepdims=True)) / config.temperature
    draw = jax.vmap(jax.random.categorical)
    if config.top_k is None and config.top_p >= 1:
        return draw(keys_B, logits_BxV).astype(jnp.int32)

    vocabulary = logits_BxV.shape[-1]
    logits_BxK, tokens_BxK = jax.lax.top_k(logits_BxV, min(config.top_k or vocabulary, vocabulary))
    if config.top_p < 1:
        probabilities_BxK = jax.nn.softmax(logits_BxK)
        mass_before_BxK = jnp.cumsum(probabilities_BxK, axis=-1) - probabilities_BxK
        kept_BxK = (mass_before_BxK < config.top_p).at[:, 0].set(True)
        logits_BxK = jnp.where(kept_BxK, logits_BxK, -jnp.inf)
    return jnp.take_along_axis(tokens_BxK, draw(keys_B, logits_BxK)[:, None], axis=-1)[:, 0]


def _window_length(total_B: jax.Array, capacity: int) -> jax.Array:
    """How many of a row's `total` tokens the model sees: 1 … C, then C/2 … C over and over."""
    kept = max(capacity // 2, 1)
    after_refill_B = kept + (total_B - capacity - 1) % (capacity - kept + 1)
    return jnp.where(total_B <= capacity, total_B, after_refill_B)


def _windows(
    prompts_BxP: jax.Array, lengths_B: jax.Array, progress: _Progress, capacity: int, width: int
) -> tuple[jax.Array, jax.Array]:
    """Each row's current window of prompt and new tokens, right-padded, and where it is valid."""
    total_B = lengths_B + progress.steps
    start_B = total_B - _window_length(total_B, capacity)
    positions_BxL = start_B[:, None] + jnp.arange(width)
    # The prompt's padding lies between its tokens and the new ones.
    padding_B = prompts_BxP.shape[1] - lengths_B
    columns_BxL = positions_BxL + (positions_BxL >= lengths_B[:, None]) * padding_B[:, None]
    history = jnp.concatenate([prompts_BxP, progress.tokens_BxT], axis=1)
    tokens_BxL = jnp.take_along_axis(history, columns_BxL, axis=1, mode="clip")
    valid_BxL = positions_BxL < total_B[:, None]
    return jnp.where(valid_BxL, tokens_BxL, 0), valid_BxL
