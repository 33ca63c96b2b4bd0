"""Decoding one token at a time against what earlier tokens left behind."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from synth_flax.attention.logits import Logits
from synth_flax.attention.operands import (
    at_indices,
    at_positions,
    feature_logits,
    matmul,
    place_terms,
)
from synth_flax.attention.tiles import masked_softmax

SHORTEST_READ = 128


@struct.dataclass
class Cache:
    """What one layer keeps between the steps of decoding.

    Attributes:
        values: `[B, H, slots, D]`; slot i belongs to position i.
        keys: likewise, one array for each dot product. Pure Synthesizers have none.
        lengths: `[B]`, the filled slots.
    """

    values: jax.Array
    keys: tuple[jax.Array, ...]
    lengths: jax.Array

    @classmethod
    def of_prompt(
        cls, logits: Logits, values: jax.Array, valid: jax.Array | None, slots: int
    ) -> "Cache":
        batch, _, length, _ = values.shape

        def widen(array: jax.Array) -> jax.Array:
            if valid is not None:
                array = jnp.where(valid[:, None, :, None], array, 0)
            return jnp.pad(array, ((0, 0), (0, 0), (0, slots - length), (0, 0)))

        lengths = jnp.full(batch, length) if valid is None else valid.sum(1)
        values, keys = jax.tree.map(widen, (values, logits.token_keys))
        return cls(values, keys, lengths.astype(jnp.int32))

    def shortened(self, slots: int) -> "Cache":
        values, keys = jax.tree.map(lambda array: array[:, :, :slots], (self.values, self.keys))
        return Cache(values, keys, self.lengths)


def attend_to_cache(
    logits: Logits, values_BxHx1xD: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """Appends one token to each row, and attends from it. A row with no free slot gets NaN."""
    batch, _, slots, _ = cache.values.shape
    positions = cache.lengths

    def append(stored: jax.Array, new: jax.Array) -> jax.Array:
        return stored.at[jnp.arange(batch), :, positions].set(new[:, :, 0], mode="drop")

    values = append(cache.values, values_BxHx1xD)
    keys = jax.tree.map(append, cache.keys, logits.token_keys)
    cache = Cache(values, keys, positions + 1)

    def read(size: int) -> Callable[[], jax.Array]:
        return lambda: _attend_from(positions, logits, cache.shortened(size))

    # A part of the cache has to be copied to be read, so only a small part is worth it.
    sizes = [size for size in (slots // 16, slots // 4) if size >= SHORTEST_READ]
    too_short = sum(positions.max() >= size for size in sizes)
    output = jax.lax.switch(too_short, [*map(read, sizes), read(slots)])
    # A traced length cannot raise, and a clamped position would be wrong in silence.
    return jnp.where(positions[:, None, None, None] < slots, output, jnp.nan), cache


def _attend_from(positions_B: jax.Array, logits: Logits, cache: Cache) -> jax.Array:
    values, slots, positions = cache.values, cache.values.shape[2], positions_B[:, None]
    scores = feature_logits(
        *place_terms(
            logits.with_token_keys(cache.keys).terms,
            lambda query: at_positions(query, positions),
            lambda key: at_indices(key, slots),
        )
    )
    offsets_BxK = jnp.arange(slots) - positions
    if logits.table is not None:
        scores += at_positions(logits.table, positions)[..., :slots]
    if logits.offsets is not None:
        zero = logits.offsets.shape[1] // 2
        scores += logits.offsets[:, zero + offsets_BxK[:, None]].swapaxes(0, 1)
    weights = masked_softmax(scores, offsets_BxK[:, None, None] <= 0).astype(values.dtype)
    return matmul("bhqk,bhkd->bhqd", weights, values).astype(values.dtype)
