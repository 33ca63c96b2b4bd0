"""Biases that depend on the distance from query to key, for every variant alike."""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from synth_flax.attention.logits import Logits
from synth_flax.synthesizers.base import TABLE, TABLE_STDDEV

PositionBiasKind = Literal["none", "recency", "relative"]

RELATIVE_BUCKETS = 32
RELATIVE_MAX_DISTANCE = 128


class PositionBias(nn.Module):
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
        return Logits(offsets=table[:, relative_buckets(offsets, self.causal)])


def relative_buckets(offsets: np.ndarray, causal: bool) -> np.ndarray:
    """T5's buckets: one for each near distance, then logarithmically wider ones."""
    count = RELATIVE_BUCKETS if causal else RELATIVE_BUCKETS // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    near = count // 2
    growth = np.log2(np.maximum(distances, near) / near) / math.log2(RELATIVE_MAX_DISTANCE / near)
    far = np.minimum(near + (growth * (count - near)).astype(int), count - 1)
    buckets = np.where(distances < near, distances, far)
    return buckets if causal else buckets + count * (offsets > 0)
