"""A network's attention spelled out as `[B, H, L, L]`, and the weights of its mixtures."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from synth_flax.attention.explicit import spell_out, visible_pairs
from synth_flax.attention.mask import Mask
from synth_flax.data.batching import collate
from synth_flax.data.encoding import Pair, Shape
from synth_flax.errors import UserError
from synth_flax.layers.block import SOWN
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.head_groups import in_head_order, take_heads
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.layers.positions import LEAST_REACH, PositionBias, Rotary, positions_in
from synth_flax.models.networks import Batch, Network, Variables
from synth_flax.models.parameters import LayerAddress, Path, layer_addresses
from synth_flax.parallel.hardware import GIB
from synth_flax.parallel.mesh import replicated
from synth_flax.synthesizers.registry import Mixture
from synth_flax.transfer.mixtures import part_weights

SHORTEST_PADDED = 32


class LayerInput(NamedTuple):
    """What a layer attends over, `[B, L, W]`, and which of its tokens are real, `[B, L]`."""

    x: jax.Array
    valid: jax.Array


def real_tokens(batch: Batch, side: Side) -> jax.Array:
    if side == "encoder":
        return batch["source_valid"]
    # A chat's questions have no weight, so only what follows the last scored token is padding.
    return jax.lax.cummax(batch["weights"].astype(jnp.int32), axis=1, reverse=True) > 0


@dataclasses.dataclass(frozen=True)
class LayerMaps:
    """The logits of a group of heads, apart from its network. Equal groups share programs."""

    mixture: Mixture
    bias: PositionBias
    rotary: Rotary | None

    @classmethod
    def of(cls, config: ModelConfig, layer: LayerAddress) -> "LayerMaps":
        """For a layer whose heads all have one variant."""
        return cls.of_group(config, layer, layer.mixture(config))

    @classmethod
    def of_group(cls, config: ModelConfig, layer: LayerAddress, mixture: Mixture) -> "LayerMaps":
        mixture = mixture.clone(spec=dataclasses.replace(mixture.spec, dtype="float32"))
        length, causal = config.length(layer.side), mixture.spec.causal
        bias = PositionBias(
            config.position_bias, config.num_heads, max(length, LEAST_REACH), causal
        )
        return cls(mixture, bias, config.rotary)

    def position_bias(self, stack_params: Mapping[str, Any], length: int) -> jax.Array:
        """`[H or 1, L, L]`, from the parameters of the layer's encoder or decoder."""
        logits: Any = self.bias.apply({"params": stack_params.get("position_bias", {})})
        spelled = spell_out(logits, Mask(causal=False), length)[0]
        return jnp.broadcast_to(spelled, (len(spelled), length, length))

    def log_weights(
        self, own: Mapping[Path, Any], bias: jax.Array, inputs: LayerInput
    ) -> jax.Array:
        """`own` are the variables that `LayerAddress.select` gives. Hidden pairs get zero."""
        mask, length = Mask(self.bias.causal, inputs.valid), inputs.x.shape[1]
        logits: Any = self.mixture.apply(
            unflatten_dict(own), self.mixture.checked_input(inputs.x, mask)
        )
        if self.rotary:
            logits = self.rotary(logits, positions_in(mask, length))
        spelled, seen = spell_out(logits, mask, length) + bias, self.pairs(inputs.valid)
        return jnp.where(seen, jax.nn.log_softmax(jnp.where(seen, spelled, -1e30)), 0)

    def weights(self, own: Mapping[Path, Any], bias: jax.Array, inputs: LayerInput) -> jax.Array:
        return jnp.exp(self.log_weights(own, bias, inputs)) * self.pairs(inputs.valid)

    def pairs(self, valid_BxL: jax.Array) -> jax.Array:
        """`[B, 1, L, L]`: true where a real query sees a real key."""
        mask = self.mixture.windowed(Mask(self.bias.causal, valid_BxL))
        return visible_pairs(mask, *valid_BxL.shape) & valid_BxL[:, None, :, None]


class AttentionMap(NamedTuple):
    """`weights[head, i, j]` is what token i takes from token j. Each row sums to 1."""

    tokens: list[str]
    weights: np.ndarray


def attention_maps(
    network: Network,
    variables: Variables,
    mesh: Mesh,
    examples: Iterable[Pair],
    spell: Callable[[int], str],
    memory: float = math.inf,
) -> Iterator[dict[str, AttentionMap]]:
    """For each example, the map of each self-attention layer. A device has `memory` bytes."""
    compute = jax.jit(functools.partial(_weights, network), out_shardings=replicated(mesh))
    for pair in examples:
        ids = {"encoder": pair.source, "decoder": pair.decoder[:-1]}
        source = _padded(len(pair.source), network.config, "encoder") if len(pair.source) else 0
        target = _padded(len(ids["decoder"]), network.config, network.sides[-1])
        lengths = {"encoder": source, "decoder": target}
        pairs = sum(lengths[layer.side] ** 2 for layer in layer_addresses(network))
        if (needed := 4 * network.config.num_heads * pairs) > memory:
            raise UserError(
                f"the attention maps of {max(pair.shape):,} tokens would take {needed / GIB:,.1f} "
                f"GiB, on a device that has {memory / GIB:,.1f}; give a shorter text"
            )
        batch = collate([[pair._replace(scored=None)]], Shape(source, target))
        with jax.set_mesh(mesh):
            weights = jax.device_get(compute(variables, batch))
        tokens = {side: [spell(int(i)) for i in ids[side]] for side in network.sides}
        yield {
            str(layer): AttentionMap(own, weights[layer][0, :, : len(own), : len(own)])
            for layer in layer_addresses(network)
            if (own := tokens[layer.side])
        }


def mixture_weights(network: Network, variables: Variables) -> dict[str, dict[str, float]]:
    """Each part's α, for the layers that learn them."""
    flat, config, found = flatten_dict(unstack_layers(variables)), network.config, {}
    for layer in layer_addresses(network):
        for mixture in layer.mixtures(config).values():
            if mixture.learns_weights:
                weights = part_weights(mixture, layer.select(flat))
                found[str(layer)] = {part: float(weight) for part, weight in weights.items()}
    return found


def _weights(network: Network, variables: Variables, batch: Batch) -> dict[LayerAddress, jax.Array]:
    """For a batch that is not packed."""
    sown = unstack_layers(network.apply(variables, batch, mutable=SOWN)[1][SOWN])
    flat, weights = flatten_dict(unstack_layers(variables)), {}
    for layer in layer_addresses(network):
        (attended,) = sown[layer.side][f"layer_{layer.number}"]["attended"]
        inputs = LayerInput(attended.x, real_tokens(batch, layer.side))
        mixtures, by_group = layer.mixtures(network.config), []
        for group, mixture in mixtures.items():
            maps = LayerMaps.of_group(network.config, layer, mixture)
            bias = maps.position_bias(variables["params"][layer.side], inputs.x.shape[1])
            with network.config.matmul_precision():
                own_bias = take_heads(bias, group.heads)
                by_group.append(maps.weights(layer.select(flat), own_bias, inputs))
        weights[layer] = in_head_order(by_group, [group.heads for group in mixtures])
    return weights


def _padded(length: int, config: ModelConfig, side: Side) -> int:
    """A power of two, so that few shapes are compiled."""
    padded = max(1 << (length - 1).bit_length(), SHORTEST_PADDED)
    return min(padded, config.context(side) or padded)
