"""Dense Synthesizer: the logits of token i are `W2 · relu(W1 x_i + b1) + b2`."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.logits import Features, Logits
from synth_flax.synthesizers.base import Cost, Synthesizer, per_head


class Dense(Synthesizer):
    """Each token predicts its own row of logits."""

    position_axes: ClassVar = {"kernel": (1,), "bias": (1,)}

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array) -> Logits:
        heads, size, length = self.spec.num_heads, self.spec.head_dim, self.spec.max_length
        hidden = nn.relu(self.project("hidden", x_BxLxW, size))
        kernel = self.param("kernel", self._draw_kernel, (heads, length, size))
        bias = self.param("bias", nn.initializers.zeros, (heads, length))
        # Row j of W2 serves as key j, and b2 as a feature of its own: flash kernels can run that.
        ones = jnp.ones((heads, length, 1))
        return Logits(terms=((Features(hidden, kernel),), (Features(ones, bias[..., None]),)))

    @nn.nowrap
    def _draw_kernel(self, key: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
        if self.spec.kernel_init is None:
            return nn.initializers.lecun_normal(in_axis=2, out_axis=1, batch_axis=(0,))(key, shape)
        heads, length, size = shape
        return per_head(self.spec.kernel_init)(key, (heads, size, length)).swapaxes(1, 2)

    def cost(self) -> Cost:
        return Cost(per_token=self.spec.width * self.spec.head_dim, per_pair=self.spec.head_dim)

    def linear_in(self) -> tuple[str, ...]:
        return ("kernel", "bias")

    def fan_in(self, name: str, array: jax.Array) -> float:
        return self.spec.head_dim if name == "kernel" else super().fan_in(name, array)
