"""Factorized Dense: token i gives key j the logit `A(x_i)[j // b] * B(x_i)[j % b]`."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.logits import Features, Logits
from synth_flax.synthesizers.base import Cost, Synthesizer


def factor_sizes(max_length: int, fine: int | None = None) -> tuple[int, int]:
    """`a` and `b` with `a · b ≥ N`, so that a prime N works too. Unless given, `b` is near √N."""
    fine = fine or math.isqrt(max_length - 1) + 1
    return -(-max_length // fine), fine


class FactorizedDense(Synthesizer):
    """Dense, with each row the outer product of two short ones."""

    factor_size: int | None = None

    position_axes: ClassVar = {"coarse/kernel": (2,), "coarse/bias": (1,)}

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array) -> Logits:
        heads, size, length = self.spec.num_heads, self.spec.head_dim, self.spec.max_length
        hidden = nn.relu(self.project("hidden", x_BxLxW, size))

        def factor(name: str, count: int, entries_N: jax.Array) -> Features:
            query = self.project(name, hidden, count)
            # A one-hot key picks the entry by a matrix product, which beats a gather.
            key = jax.nn.one_hot(entries_N, count, dtype=self.spec.dtype)
            return Features(query, jnp.broadcast_to(key, (heads, length, count)))

        coarse, fine = factor_sizes(length, self.factor_size)
        block, within = jnp.divmod(jnp.arange(length), fine)
        return Logits(terms=((factor("coarse", coarse, block), factor("fine", fine, within)),))

    def cost(self) -> Cost:
        outputs = sum(factor_sizes(self.spec.max_length, self.factor_size))
        return Cost(per_token=(self.spec.width + outputs) * self.spec.head_dim)

    def linear_in(self) -> tuple[str, ...]:
        return ("coarse",)

    def fixed_options(self) -> dict[str, Any]:
        # Left to its default, `b` would follow a change of length.
        return {"factor_size": factor_sizes(self.spec.max_length, self.factor_size)[1]}
