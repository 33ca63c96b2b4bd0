"""The useful work of a training step.

Only matrix products count, at two FLOPs a multiply-add, and the backward pass as twice the
forward. Causal attention counts the pairs on and below the diagonal. Padding counts as tokens;
recomputation and the layout of a kernel do not count. Six times the parameters would be wrong: a
Random table is large, yet takes part in no product as a weight.
"""

from synth_flax.layers.block import CONVOLUTION_WIDTH
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import Network
from synth_flax.synthesizers.base import LayerSpec
from synth_flax.synthesizers.registry import VARIANTS, parse_variant

FLOPS_PER_FORWARD_MULTIPLY_ADD = 6


def attention_flops(variant: str, spec: LayerSpec, batch: int, length: int, causal: bool) -> int:
    """One self-attention layer, forward and backward."""
    tokens = batch * length
    pairs = length * (length + 1) // 2 if causal else length**2
    per_head = tokens * 2 * spec.width * spec.head_dim + batch * pairs * spec.head_dim
    for name in parse_variant(variant):
        cost = VARIANTS[name].cost(spec)
        per_pair = batch * cost.per_pair + cost.per_pair_of_positions
        per_head += tokens * cost.per_token + pairs * per_pair
    return FLOPS_PER_FORWARD_MULTIPLY_ADD * spec.num_heads * per_head


def training_flops(network: Network, batch: int, source_length: int, target_length: int) -> int:
    config, attention, products = network.config, 0, 0
    for side in network.sides:
        length = target_length if side == "decoder" else source_length
        spec, causal = config.layer_spec(side), config.is_causal(side)
        for variant in config.variants(side):
            attention += attention_flops(variant, spec, batch, length, causal)
            products += length * _feed_forward(config)
            if side == "decoder" and "encoder" in network.sides:
                per_feature = (source_length + length) * config.width + source_length * length
                products += 2 * config.num_heads * config.head_dim * per_feature
    products += target_length * config.width * (network.num_classes or network.vocab_size)
    return attention + FLOPS_PER_FORWARD_MULTIPLY_ADD * batch * products


def _feed_forward(config: ModelConfig) -> int:
    matrices = {"plain": 2, "gated": 3, "convolutional": CONVOLUTION_WIDTH + 1}
    return matrices[config.feed_forward] * config.width * config.feed_forward_width
