"""Random Synthesizers: the logits are a table `R[i, j]`, whatever the input."""

from typing import ClassVar

import flax.linen as nn
import jax

from synth_flax.attention.logits import Logits
from synth_flax.synthesizers.base import TABLE, TABLE_STDDEV, Synthesizer, Weights

CONSTANTS = "constants"


class Random(Synthesizer):
    """One trained table a head."""

    position_axes: ClassVar = {TABLE: (1, 2)}
    leaner = "factorized_random"
    holds_any_table = True

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array) -> Logits:
        shape = (self.spec.num_heads, self.spec.max_length, self.spec.max_length)
        return Logits(table=self.table(shape))

    def table(self, shape: tuple[int, ...]) -> jax.Array:
        return self.param(TABLE, nn.initializers.normal(TABLE_STDDEV), shape)

    def linear_in(self) -> tuple[str, ...]:
        return (TABLE,)

    def from_mean_attention(self, logits_HxLxL: jax.Array, weights: Weights) -> Weights:
        return {TABLE: self.resize(TABLE, logits_HxLxL, weights[TABLE].shape)}


class FixedRandom(Random):
    """One table a head, never trained."""

    def table(self, shape: tuple[int, ...]) -> jax.Array:
        # Unit variance: a small table that never grows would be a plain average, not random.
        def draw() -> jax.Array:
            return jax.random.normal(self.make_rng("params"), shape, "float32")

        # Outside `params`, where no optimizer and no weight decay can reach it.
        return jax.lax.stop_gradient(self.variable(CONSTANTS, TABLE, draw).value)
