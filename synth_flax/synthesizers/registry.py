"""The variants by name, and their mixtures: `Σ α_n S_n(X)`."""

import functools
import operator
from typing import Literal

import flax.linen as nn
import jax

from synth_flax.attention.logits import Logits
from synth_flax.errors import UserError, require_known
from synth_flax.synthesizers.base import LayerSpec, Synthesizer
from synth_flax.synthesizers.dense import Dense
from synth_flax.synthesizers.dot_product import DotProduct
from synth_flax.synthesizers.factorized_dense import FactorizedDense
from synth_flax.synthesizers.factorized_random import FactorizedRandom
from synth_flax.synthesizers.random import FixedRandom, Random

VARIANTS: dict[str, type[Synthesizer]] = {
    "dot_product": DotProduct,
    "dense": Dense,
    "factorized_dense": FactorizedDense,
    "random": Random,
    "fixed_random": FixedRandom,
    "factorized_random": FactorizedRandom,
}
Mixing = Literal["learned", "sum"]


def parse_variant(variant: str) -> tuple[str, ...]:
    """The parts of a name such as `random+dot_product`."""
    parts = tuple(part.strip() for part in variant.split("+"))
    for part in parts:
        require_known("attention variant", part, VARIANTS)
        if parts.count(part) > 1:
            raise UserError(f"attention variant '{variant}' names '{part}' twice")
    return parts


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
