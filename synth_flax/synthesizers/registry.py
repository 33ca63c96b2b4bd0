"""The variants by name. One that is added here inherits every contract test."""

from synth_flax.errors import UserError, require_known
from synth_flax.synthesizers.base import Synthesizer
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


def parse_variant(variant: str) -> tuple[str, ...]:
    """The parts of a name such as `random+dot_product`."""
    parts = tuple(part.strip() for part in variant.split("+"))
    for part in parts:
        require_known("attention variant", part, VARIANTS)
        if parts.count(part) > 1:
            raise UserError(f"attention variant '{variant}' names '{part}' twice")
    return parts
