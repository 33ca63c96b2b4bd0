"""Factorized Random Synthesizer: the logits are `(R1 R2ᵀ)[i, j]`, whatever the input."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from synth_flax.attention.logits import Features, Logits
from synth_flax.synthesizers.base import TABLE, TABLE_STDDEV, Cost, Synthesizer, Weights

QUERY, KEY = f"query_{TABLE}", f"key_{TABLE}"


class FactorizedRandom(Synthesizer):
    """A trained table of low rank."""

    rank: int = 8

    position_axes: ClassVar = {QUERY: (1,), KEY: (1,)}

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array) -> Logits:
        shape = (self.spec.num_heads, self.spec.max_length, self.rank)
        # The product then starts with the spread of Random's table.
        initializer = nn.initializers.normal((TABLE_STDDEV**2 / self.rank) ** 0.25)
        query = self.param(QUERY, initializer, shape).astype(self.spec.dtype)
        key = self.param(KEY, initializer, shape).astype(self.spec.dtype)
        return Logits(terms=((Features(query, key),),))

    def cost(self) -> Cost:
        return Cost(per_pair_of_positions=self.rank)

    def linear_in(self) -> tuple[str, ...]:
        return (QUERY,)

    def from_mean_attention(self, logits_HxLxL: jax.Array, weights: Weights) -> Weights:
        # A row's level means nothing to the softmax, and would use up a rank.
        centred = np.asarray(logits_HxLxL - logits_HxLxL.mean(-1, keepdims=True))
        left, strengths, right = np.linalg.svd(centred)
        roots = np.sqrt(strengths)[:, None]
        factors = {QUERY: left * roots, KEY: right.swapaxes(1, 2) * roots}
        factors = {name: factor[..., : self.rank] for name, factor in factors.items()}
        return {
            name: jnp.asarray(weights[name]).at[*map(slice, factor.shape)].set(factor)
            for name, factor in factors.items()
        }
