"""Local Gated: Local Dense with a score for each key, and a gate on the output.

Both come from the Attention Free Transformer (Zhai et al., 2021) and RWKV (Peng et al., 2023).
No query is multiplied by a key. This file uses only what a variant of your own can use.
"""

import flax.linen as nn
import jax

from synth_flax.attention.logits import Logits
from synth_flax.synthesizers.base import Cost
from synth_flax.synthesizers.local import LocalSynthesizer


class LocalGated(LocalSynthesizer):
    """Each token predicts the logits of its window, its own score as a key, and a gate."""

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array) -> Logits:
        def from_zero(name: str, inputs: jax.Array, features: int) -> jax.Array:
            """The scores start at 0 and the gate at 1, so the layer starts as Local Dense does."""
            zeros = nn.initializers.zeros
            return self.project(name, inputs, features, use_bias=False, kernel_init=zeros)

        hidden = nn.silu(self.project("hidden", x_BxLxW, self.spec.head_dim))
        scores = from_zero("hidden_score", hidden, 1) + from_zero("input_score", x_BxLxW, 1)
        # Unscaled, the scores learn first, and hide tokens before the layer has found their use.
        scores *= self.spec.width**-0.5
        gate = 2 * nn.sigmoid(from_zero("output_gate", hidden, self.spec.head_dim))
        return self.project_by_distance(hidden) + self.by_key(scores) + Logits(gate=gate)

    def cost(self) -> Cost:
        width, size = self.spec.width, self.spec.head_dim
        return Cost(per_token=width * (size + 1) + size * (self.entries + 1 + size))

    def fan_in(self, name: str, array: jax.Array) -> float:
        """The scores are scaled down, so `convert` takes larger steps on their weights."""
        return super().fan_in(name, array) / (self.spec.width if "score" in name else 1)

    def linear_in(self) -> tuple[str, ...]:
        return ("kernel", "bias", "hidden_score", "input_score")
