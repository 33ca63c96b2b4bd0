"""One block: self-attention, cross-attention if there is a memory, and feed-forward."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from synth_flax.attention.cache import Cache
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import matmul
from synth_flax.attention.tiles import masked_softmax
from synth_flax.layers.config import ModelConfig
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.mesh_axes import shard_activations
from synth_flax.synthesizers.base import HeadProjection
from synth_flax.synthesizers.linear import dot_general

KeysAndValues = tuple[jax.Array, jax.Array]
CONVOLUTION_WIDTH = 3
ACTIVATIONS = {"relu": nn.relu, "gelu": nn.gelu}


@struct.dataclass
class Memory:
    """The encoder's output, `[B, K, W]`, and which of it each query sees, `[B, Q or 1, K]`."""

    encoded: jax.Array
    visible: jax.Array


class CrossAttention(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        x_BxLxW: jax.Array,
        memory: Memory,
        projected: KeysAndValues | None,
        deterministic: bool,
    ) -> tuple[jax.Array, KeysAndValues]:
        """Also returns the memory's keys and values, so that decoding projects it only once."""
        config = self.config

        def project(name: str, x: jax.Array) -> jax.Array:
            heads, size = config.num_heads, config.head_dim
            return HeadProjection(heads, size, config.use_bias, config.dtype, name=name)(x)

        if projected is None:
            projected = project("key", memory.encoded), project("value", memory.encoded)
        keys, values = projected
        # The beams of one example are queries of one memory, which is so never copied.
        queries = project("query", x_BxLxW.reshape(keys.shape[0], -1, config.width))
        if config.scale_logits:
            queries *= config.head_dim**-0.5
        weights = masked_softmax(matmul("bhqd,bhkd->bhqk", queries, keys), memory.visible[:, None])
        weights = nn.Dropout(config.attention_dropout, broadcast_dims=(0,))(weights, deterministic)
        mixed = matmul("bhqk,bhkd->bhqd", weights.astype(values.dtype), values)
        output = nn.DenseGeneral(
            config.width,
            (-2, -1),
            use_bias=config.use_bias,
            dtype=config.dtype,
            dot_general=dot_general,
            name="output",
        )
        return output(mixed.swapaxes(1, 2)).reshape(x_BxLxW.shape), projected


class FeedForward(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self, x_BxLxW: jax.Array, context: Mask | jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """`context` is the mask of a full pass or, in decoding, the history returned before.

        The history is a convolution's last inputs, `[B, CONVOLUTION_WIDTH - 1, W]`.
        """
        config, history = self.config, None

        def dense(name: str, features: int, x: jax.Array) -> jax.Array:
            layer = nn.Dense(
                features, config.use_bias, config.dtype, dot_general=dot_general, name=name
            )
            return layer(x)

        if config.feed_forward == "convolutional":
            assert context is not None
            x_BxLxW, history = _with_earlier_tokens(x_BxLxW, context)
        hidden = ACTIVATIONS[config.activation](dense("up", config.feed_forward_width, x_BxLxW))
        if config.feed_forward == "gated":
            hidden *= dense("gate", config.feed_forward_width, x_BxLxW)
        return dense("down", config.width, shard_activations(hidden, split_width=True)), history


def _with_earlier_tokens(x: jax.Array, context: Mask | jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sets each token beside those before it, so that one dense layer is the convolution."""
    batch, length, _ = x.shape
    earlier = CONVOLUTION_WIDTH - 1
    if not isinstance(context, Mask):
        recent = jnp.concatenate([context, x], axis=1)
        return recent.reshape(batch, 1, -1), recent[:, 1:]
    padded = jnp.pad(x, ((0, 0), (earlier, 0), (0, 0)))
    taps = [padded[:, tap : tap + length] for tap in range(CONVOLUTION_WIDTH)]
    if context.positions is not None:
        positions = context.positions[..., None]
        taps = [jnp.where(positions >= earlier - tap, y, 0) for tap, y in enumerate(taps)]
    lengths = jnp.full(batch, length) if context.valid is None else context.valid.sum(1)
    last = (lengths[:, None] + jnp.arange(earlier))[..., None]
    return jnp.concatenate(taps, axis=-1), jnp.take_along_axis(padded, last, axis=1)


class BlockCache(NamedTuple):
    attention: Cache
    convolution: jax.Array | None


class BlockState(NamedTuple):
    """What a block keeps for decoding. The cache changes with each token; the memory does not."""

    cache: BlockCache
    memory: KeysAndValues | None


class SharedInputs(NamedTuple):
    """What all the blocks of a stack share. A decoding step has no mask."""

    mask: Mask | None
    position_bias: Logits
    memory: Memory | None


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
    config: ModelConfig
    variant: str
    max_length: int
    causal: bool

    @nn.compact
    def __call__(
        self, x_BxLxW: jax.Array, shared: SharedInputs, state: BlockState | None = None
    ) -> tuple[jax.Array, BlockState]:
        config, x, deterministic = self.config, x_BxLxW, not self.has_rng("dropout")

        def add(x: jax.Array, branch: jax.Array) -> jax.Array:
            return shard_activations(x + dropout(self, config.dropout, branch))

        attention = SynthesizerAttention(
            self.variant,
            config.num_heads,
            self.max_length,
            self.causal,
            head_dim=config.head_dim,
            mixing=config.mixing,
            rank=config.rank,
            dropout_rate=config.attention_dropout,
            use_bias=config.use_bias,
            scale_logits=config.scale_logits,
            dtype=config.dtype,
            kernel=config.kernel,
            factor_size=config.factor_size,
            name="attention",
        )
        context = shared.mask if state is None else state.cache.attention
        assert context is not None
        y = norm(config, "attention_norm")(x)
        y, cache = attention.attend(y, context, deterministic, shared.position_bias)
        x = add(x, y)

        projected = None if state is None else state.memory
        if shared.memory is not None:
            y = norm(config, "cross_attention_norm")(x)
            cross_attention = CrossAttention(config, name="cross_attention")
            y, projected = cross_attention(y, shared.memory, projected, deterministic)
            x = add(x, y)

        y = norm(config, "feed_forward_norm")(x)
        earlier = shared.mask if state is None else state.cache.convolution
        y, history = FeedForward(config, name="feed_forward")(y, earlier)
        return add(x, y), BlockState(BlockCache(cache, history), projected)
