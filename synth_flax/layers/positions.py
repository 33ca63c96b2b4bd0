"""What tells attention where tokens are: biases by distance, rotation, and sinusoids."""

import dataclasses
import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from synth_flax.attention.cache import Cache
from synth_flax.attention.logits import Features, Logits, by_position
from synth_flax.attention.mask import Mask
from synth_flax.synthesizers.base import TABLE, TABLE_STDDEV

PositionBiasKind = Literal["none", "recency", "relative"]

RELATIVE_BUCKETS = 32
RELATIVE_MAX_DISTANCE = 128
# From here on both biases are straight lines, so `offsets_at` can extend them to any distance.
LEAST_REACH = RELATIVE_MAX_DISTANCE + 2


class PositionBias(nn.Module):
    """A bias for every distance below `max_length`, which any variant can take."""

    kind: PositionBiasKind
    num_heads: int
    max_length: int
    causal: bool

    @nn.compact
    def __call__(self) -> Logits:
        if self.kind == "none":
            return Logits()
        offsets = np.arange(1 - self.max_length, self.max_length)
        if self.kind == "recency":
            slopes = 2.0 ** (-6 * np.arange(self.num_heads) / self.num_heads)
            return Logits(offsets=jnp.asarray(-slopes[:, None] * np.abs(offsets), jnp.float32))
        shape = (self.num_heads, RELATIVE_BUCKETS)
        table = self.param(TABLE, nn.initializers.normal(TABLE_STDDEV), shape)
        return Logits(offsets=table[:, relative_buckets(offsets, self.causal)].astype(jnp.float32))


def relative_buckets(offsets: np.ndarray, causal: bool) -> np.ndarray:
    """T5's buckets: one for each near distance, then logarithmically wider ones."""
    count = RELATIVE_BUCKETS if causal else RELATIVE_BUCKETS // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    near = count // 2
    growth = np.log2(np.maximum(distances, near) / near) / math.log2(RELATIVE_MAX_DISTANCE / near)
    far = np.minimum(near + (growth * (count - near)).astype(int), count - 1)
    buckets = np.where(distances < near, distances, far)
    return buckets if causal else buckets + count * (offsets > 0)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotary positions (Su et al., 2021), which pair each feature with the one half a head on.

    With an `original_length`, the scaling is Llama 3's: frequencies that turn fewer than
    `low_frequency_factor` times in that length are divided by `factor`, those that turn more than
    `high_frequency_factor` times are kept, and those between are blended. Without, all are divided.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    original_length: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0

    def frequencies(self, pairs: int) -> np.ndarray:
        frequencies, kept = self.theta ** -(np.arange(pairs) / pairs), np.zeros(pairs)
        if self.original_length is not None:
            turns = self.original_length * frequencies / (2 * math.pi)
            kept = np.interp(turns, [self.low_frequency_factor, self.high_frequency_factor], [0, 1])
        return (frequencies * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def __call__(self, logits: Logits, positions_BxL: jax.Array) -> Logits:
        """Rotates the dot products whose queries and keys are both made from tokens."""

        def rotate(side: jax.Array) -> jax.Array:
            pairs = side.shape[-1] // 2
            angles = positions_BxL[:, None, :, None] * self.frequencies(pairs)
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            first, second, odd_one = jnp.split(side, [pairs, 2 * pairs], axis=-1)
            turned = [first * cos - second * sin, second * cos + first * sin, odd_one]
            return jnp.concatenate(turned, axis=-1).astype(side.dtype)

        def rotate_both(features: Features) -> Features:
            if by_position(features.query) or by_position(features.key):
                return features
            return Features(rotate(features.query), rotate(features.key))

        return logits.map_features(rotate_both)


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    angles = positions[..., None] * 10_000 ** -jnp.linspace(0, 1, -(-width // 2))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :width]


def positions_in(context: Mask | Cache, length: int) -> jax.Array:
    """`[B or 1, L]`, each token's position in its segment, or after what its row has cached."""
    if isinstance(context, Cache):
        return context.positions_of(length)
    return jnp.arange(length)[None] if context.positions is None else context.positions
