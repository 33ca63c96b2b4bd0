"""The useful work of a training step.

Only matrix products count, at two FLOPs a multiply-add, and the backward pass as twice the
forward. Causal attention counts the pairs on and below the diagonal, and local attention those
in the window. Padding counts as tokens; recomputation and the layout of a kernel do not count.
Six times the parameters would be wrong, as a Random table is large but is never multiplied.
"""

from typing import Any

from synth_flax.layers.block import CONVOLUTION_WIDTH
from synth_flax.layers.config import ModelConfig
from synth_flax.layers.cross_attention import cross_mixture
from synth_flax.models.networks import Network
from synth_flax.synthesizers.base import Synthesizer
from synth_flax.synthesizers.local import LocalSynthesizer
from synth_flax.synthesizers.registry import Mixture

FLOPS_PER_FORWARD_MULTIPLY_ADD = 6


def attention_flops(mixture: Mixture, batch: int, length: int) -> int:
    """One group of heads in a self-attention layer, forward and backward."""
    spec, tokens = mixture.spec, batch * length
    projections = (1 + spec.groups / spec.num_heads) * spec.width * spec.head_dim
    mixed = _pairs(mixture.local_part, length, spec.causal)
    per_head = tokens * projections + batch * mixed * spec.head_dim
    for part in mixture.parts.values():
        cost = part.cost()
        per_pair = batch * cost.per_pair + cost.per_pair_of_positions
        per_head += tokens * cost.per_token + _pairs(part, length, spec.causal) * per_pair
    return round(FLOPS_PER_FORWARD_MULTIPLY_ADD * spec.num_heads * per_head)


def _pairs(variant: Synthesizer | None, length: int, causal: bool) -> int:
    """How many pairs of a query and a key the variant has logits for."""
    window, sinks = length, 0
    if isinstance(variant, LocalSynthesizer):
        window, sinks = min(variant.window, length), min(variant.sinks, length)
    earlier = (window - 1) * length - window * (window - 1) // 2
    far = sum(max(length - window - sink, 0) for sink in range(sinks))
    far_ahead = sum(max(sink - window + 1, 0) for sink in range(sinks))
    return length + earlier + far + (0 if causal else earlier + far_ahead)


def training_flops(network: Network, batch: int, source_length: int, target_length: int) -> int:
    config, attention, products = network.config, 0, 0
    sides = network.sides
    if len(sides) == 2:
        for variant in config.cross_variants():
            products += _cross_attention(config, variant, source_length, target_length)
        if not config.cross_parts:  # Nothing reads the encoder, so it is compiled away.
            sides = ("decoder",)
    for side in sides:
        length = target_length if side == "decoder" else source_length
        for variant, window, _ in config.layer_kinds(side):
            for mixture in config.group_mixtures(side, variant, window).values():
                attention += attention_flops(mixture, batch, length)
            products += length * _feed_forward(config)
    products += target_length * config.width * (network.num_classes or network.vocab_size)
    return attention + FLOPS_PER_FORWARD_MULTIPLY_ADD * batch * products


def _cross_attention(config: ModelConfig, variant: str, source: int, target: int) -> int:
    """One layer's multiply-adds for an example. Looking a logit up in a row is no product."""
    costs: list[Any] = [part.cost() for part in cross_mixture(config, variant).parts.values()]
    if not costs:
        return 0
    per_head = ((source + target) * config.width + source * target) * config.head_dim
    for cost in costs:
        per_head += target * (cost.per_token + source * cost.per_pair)
        per_head += source * cost.per_source_token
    return config.num_heads * per_head


def _feed_forward(config: ModelConfig) -> int:
    matrices = {"plain": 2, "gated": 3, "convolutional": CONVOLUTION_WIDTH + 1}
    return matrices[config.feed_forward] * config.width * config.feed_forward_width
