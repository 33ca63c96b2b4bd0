"""The Transformer's logits: `Q(x_i) · K(x_j) / √head_dim`."""

import flax.linen as nn
import jax

from synth_flax.attention.logits import Features, Logits
from synth_flax.synthesizers.base import Cost, Dimensions, HeadProjection, Synthesizer


class DotProduct(Synthesizer):
    """The Transformer: queries times keys."""

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array) -> Logits:
        heads, size = self.dims.num_heads, self.dims.head_dim
        query = HeadProjection(heads, size, self.use_bias, self.dtype, name="query")(x_BxLxW)
        key = HeadProjection(heads, size, self.use_bias, self.dtype, name="key")(x_BxLxW)
        return Logits(terms=((Features(query * size**-0.5, key),),))

    @staticmethod
    def cost(dims: Dimensions) -> Cost:
        return Cost(per_token=2 * dims.width * dims.head_dim, per_pair=dims.head_dim)
