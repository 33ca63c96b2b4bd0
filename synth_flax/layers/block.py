"""One block: self-attention, cross-attention if there is a memory, and feed-forward."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.cross_attention import CrossAttention, KeysAndValues, Memory
from synth_flax.layers.head_groups import LayerCache, caches_in
from synth_flax.layers.positions import positions_in
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.mesh_axes import shard_activations
from synth_flax.synthesizers.linear import dot_general
from synth_flax.synthesizers.registry import parse_variant

# Blocks and stacks sow their activations here. Pass `mutable=SOWN` to `apply` to get them.
SOWN = "intermediates"
CONVOLUTION_WIDTH = 3
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "gelu_exact": functools.partial(nn.gelu, approximate=False),
    "silu": nn.silu,
}


class FeedForward(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self, x_BxLxW: jax.Array, mask: Mask, history: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """The history is a convolution's last inputs, `[B, CONVOLUTION_WIDTH - 1, W]`."""
        config = self.config

        def dense(name: str, features: int, x: jax.Array) -> jax.Array:
            layer = nn.Dense(
                features, config.use_bias, config.dtype, dot_general=dot_general, name=name
            )
            return layer(x)

        if config.feed_forward == "convolutional":
            x_BxLxW, history = _with_earlier_tokens(x_BxLxW, mask, history)
        hidden = ACTIVATIONS[config.activation](dense("up", config.feed_forward_width, x_BxLxW))
        if config.feed_forward == "gated":
            hidden *= dense("gate", config.feed_forward_width, x_BxLxW)
        return dense("down", config.width, shard_activations(hidden, split_width=True)), history


def _with_earlier_tokens(
    x: jax.Array, mask: Mask, history: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Concatenates each token with those before it, so that a dense layer is a convolution."""
    batch, length, _ = x.shape
    earlier = CONVOLUTION_WIDTH - 1
    if history is None:
        history = jnp.zeros_like(x, shape=(batch, earlier, x.shape[2]))
    padded = jnp.concatenate([history, x], axis=1)
    taps = [padded[:, tap : tap + length] for tap in range(CONVOLUTION_WIDTH)]
    if mask.positions is not None:
        positions = mask.positions[..., None]
        taps = [jnp.where(positions >= earlier - tap, y, 0) for tap, y in enumerate(taps)]
    lengths = jnp.full(batch, length) if mask.valid is None else mask.valid.sum(1)
    last = (lengths[:, None] + jnp.arange(earlier))[..., None]
    return jnp.concatenate(taps, axis=-1), jnp.take_along_axis(padded, last, axis=1)


class BlockCache(NamedTuple):
    attention: LayerCache
    convolution: jax.Array | None


class BlockState(NamedTuple):
    """What a block keeps for decoding. The cache changes with each token; the memory does not."""

    cache: BlockCache
    memory: KeysAndValues | None


class SharedInputs(NamedTuple):
    """What all the blocks of a stack are given. In decoding, the mask is that of the new tokens."""

    mask: Mask
    position_bias: Logits
    memory: Memory | None


class Attention(NamedTuple):
    """What a block's self-attention read and wrote, `[B, L, W]` each."""

    x: jax.Array
    output: jax.Array


def norm(config: ModelConfig, name: str) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.norm_epsilon, config.dtype, name=name)
    return nn.LayerNorm(config.norm_epsilon, config.dtype, use_bias=config.use_bias, name=name)


def dropout(module: nn.Module, rate: float, x: jax.Array) -> jax.Array:
    """Drops out only when the model is applied with a `dropout` rng."""
    if rate == 0 or not module.has_rng("dropout"):
        return x
    # Each random word decides two elements: on a CPU, drawing them is a large share of a step.
    words = jax.random.bits(module.make_rng("dropout"), (*x.shape[:-1], -(-x.shape[-1] // 2)))
    halves = jnp.concatenate([words >> 16, words & 0xFFFF], axis=-1)[..., : x.shape[-1]]
    return jnp.where(halves >= round(rate * 2**16), x / (1 - rate), 0)


class Block(nn.Module):
    """With `slots`, a full pass also returns a state with a cache of that size to decode from.

    It sows its `Attention` as `attended`.
    """

    config: ModelConfig
    side: Side
    variant: str
    window: int
    slots: int | None = None
    cross_variant: str = "dot_product"

    @nn.compact
    def __call__(
        self, x_BxLxW: jax.Array, shared: SharedInputs, state: BlockState | None = None
    ) -> tuple[jax.Array, BlockState | None]:
        config, x, deterministic = self.config, x_BxLxW, not self.has_rng("dropout")
        (cache, history), projected = state or ((None, None), None)

        def before(name: str, x: jax.Array) -> jax.Array:
            return norm(config, f"{name}_norm")(x) if config.norm_position == "before" else x

        def add(name: str, x: jax.Array, branch: jax.Array) -> jax.Array:
            x = shard_activations(x + dropout(self, config.dropout, branch))
            return norm(config, f"{name}_norm")(x) if config.norm_position == "after" else x

        arguments = config.attention_arguments(self.side, self.window)
        context, counted = (cache, caches_in(cache)[0]) if cache else (shared.mask, shared.mask)
        attention = SynthesizerAttention(self.variant, **arguments, name="attention")
        read, bias = before("attention", x), shared.position_bias
        y, cache, _ = attention.attend(
            read, context, deterministic, bias, valid=shared.mask.valid, slots=self.slots
        )
        self.sow(SOWN, "attended", Attention(read, y))
        x = add("attention", x, y)

        if shared.memory is not None and parse_variant(self.cross_variant, cross=True):
            cross_attention = CrossAttention(config, self.cross_variant, name="cross_attention")
            positions = positions_in(counted, x.shape[1])
            y = before("cross_attention", x)
            y, projected = cross_attention(y, shared.memory, projected, deterministic, positions)
            x = add("cross_attention", x, y)

        feed_forward = FeedForward(config, name="feed_forward")
        y, history = feed_forward(before("feed_forward", x), shared.mask, history)
        x = add("feed_forward", x, y)
        return x, None if cache is None else BlockState(BlockCache(cache, history), projected)
