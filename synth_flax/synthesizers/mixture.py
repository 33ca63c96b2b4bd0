"""Any variant or mixture of them: `Σ α_n S_n(X)`."""

import functools
import operator
from typing import Literal

import flax.linen as nn
import jax

from synth_flax.attention.logits import Logits
from synth_flax.synthesizers.base import LayerSpec
from synth_flax.synthesizers.registry import VARIANTS, parse_variant

Mixing = Literal["learned", "sum"]


class Mixture(nn.Module):
    """Adds its parts' logits. Learned weights are a softmax, so they always sum to 1."""

    variant: str
    mixing: Mixing
    spec: LayerSpec

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array) -> Logits:
        parts = [
            VARIANTS[name](self.spec, name=name)(x_BxLxW) for name in parse_variant(self.variant)
        ]
        if self.mixing == "learned" and len(parts) > 1:
            alpha = jax.nn.softmax(self.param("mixing", nn.initializers.zeros, (len(parts),)))
            parts = [part.scaled(weight) for part, weight in zip(parts, alpha, strict=True)]
        return functools.reduce(operator.add, parts)
