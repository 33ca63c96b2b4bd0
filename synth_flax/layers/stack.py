"""From tokens to logits: the embedding, and a stack of blocks that is an encoder or a decoder."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.mask import Mask
from synth_flax.layers.block import Block, BlockState, Memory, SharedInputs, dropout, norm
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.layer_groups import group_layers, group_name
from synth_flax.layers.positions import PositionBias
from synth_flax.mesh_axes import shard_activations
from synth_flax.synthesizers.linear import linear
from synth_flax.synthesizers.random import CONSTANTS

States = tuple[BlockState, ...]


class Readout(NamedTuple):
    """The two factors of the logits, which a loss can multiply a part at a time."""

    x_BxLxW: jax.Array
    matrix_VxW: jax.Array

    def logits(self) -> jax.Array:
        matrix = self.matrix_VxW.astype(self.x_BxLxW.dtype)
        logits = linear(self.x_BxLxW, matrix.T, dtype=jnp.float32)
        return shard_activations(logits, split_width=True)


class Embedding(nn.Module):
    """A tied matrix cannot suit both ends, so `embedding_scale` says which is rescaled.

    `input` multiplies by √width (the Transformer), `output` divides by it (T5), `none` is GPT-2.
    """

    config: ModelConfig
    vocab_size: int

    def setup(self) -> None:
        config, shape = self.config, (self.vocab_size, self.config.width)
        stddev = {"none": 0.02, "input": config.width**-0.5, "output": 1.0}[config.embedding_scale]
        self.tokens = self.param("tokens", nn.initializers.normal(stddev), shape)

    def __call__(self, tokens_BxL: jax.Array) -> jax.Array:
        scale = self.config.width**0.5 if self.config.embedding_scale == "input" else 1
        return shard_activations(self.tokens[tokens_BxL] * scale)

    def logits(self, x_BxLxW: jax.Array) -> jax.Array:
        return self.readout(x_BxLxW).logits()

    @nn.compact
    def readout(self, x_BxLxW: jax.Array) -> Readout:
        config, matrix = self.config, self.tokens
        if not config.tie_embeddings:
            matrix = self.param("outputs", nn.initializers.normal(config.width**-0.5), matrix.shape)
        elif config.embedding_scale == "output":
            x_BxLxW *= config.width**-0.5
        return Readout(x_BxLxW, matrix)


class Stack(nn.Module):
    config: ModelConfig
    side: Side

    @nn.compact
    def __call__(
        self, x_BxLxW: jax.Array, context: Mask | States, memory: Memory | None = None
    ) -> tuple[jax.Array, States]:
        """Runs a full pass under a mask, or one decoding step from the states returned before.

        Scanned layers return no states: decoding unstacks them, so that caches change in place.
        """
        config, causal = self.config, self.config.is_causal(self.side)
        max_length = config.length(self.side)
        x = x_BxLxW + self._position_embeddings(x_BxLxW.shape[1], context, max_length)
        x = shard_activations(dropout(self, config.dropout, x.astype(config.dtype)))
        # One bias serves every layer, as in T5.
        bias = PositionBias(
            config.position_bias, config.num_heads, max_length, causal, name="position_bias"
        )
        shared = SharedInputs(context if isinstance(context, Mask) else None, bias(), memory)

        variants, states = config.variants(self.side), []
        for layers in group_layers(variants, config.scan):
            scanned = len(layers) > 1
            block_class = nn.remat(Block, prevent_cse=not scanned) if config.remat else Block
            block = block_class(
                config, variants[layers[0]], max_length, causal, name=group_name(layers)
            )
            if scanned:
                x, _ = nn.scan(
                    lambda block, x, _: (block(x, shared)[0], None),
                    variable_axes={"params": 0, CONSTANTS: 0},
                    split_rngs={"params": True, "dropout": True},
                    length=len(layers),
                )(block, x, None)
            else:
                state = None if isinstance(context, Mask) else context[layers[0]]
                x, state = block(x, shared, state)
                states.append(state)
        return norm(config, "norm")(x), tuple(states)

    def _position_embeddings(
        self, length: int, context: Mask | States, max_length: int
    ) -> jax.Array | float:
        config = self.config
        if config.position_embedding == "none":
            return 0.0
        if config.position_embedding == "sinusoidal":
            table = _sinusoids(max_length, config.width)
        else:
            stddev = 0.02 if config.embedding_scale == "none" else 1.0
            shape = (max_length, config.width)
            table = self.param("positions", nn.initializers.normal(stddev), shape)
        if not isinstance(context, Mask):
            return table[context[0].cache.attention.lengths[:, None]]
        return table[:length] if context.positions is None else table[context.positions]


def _sinusoids(length: int, width: int) -> jax.Array:
    frequencies = 10_000 ** -jnp.linspace(0, 1, -(-width // 2))
    angles = jnp.arange(length)[:, None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)[:, :width]
