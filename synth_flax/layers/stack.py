"""From tokens to logits: the embedding, and a stack of blocks that is an encoder or a decoder."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.cache import Cache
from synth_flax.attention.mask import Mask
from synth_flax.errors import UserError
from synth_flax.layers.block import SOWN, Block, BlockState, SharedInputs, dropout, norm
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.cross_attention import Memory
from synth_flax.layers.head_groups import caches_in
from synth_flax.layers.layer_groups import group_layers, group_name
from synth_flax.layers.positions import LEAST_REACH, PositionBias, positions_in, sinusoids
from synth_flax.mesh_axes import shard_activations
from synth_flax.synthesizers.linear import linear
from synth_flax.synthesizers.random import CONSTANTS

States = tuple[BlockState, ...]

# A caller that runs the blocks itself passes their result to `apply` in this collection, as
# `{side: {"result": x}}`. That stack then skips its blocks. With None, it uses their input.
SKIPPED = "skipped_blocks"


class Readout(NamedTuple):
    """The two factors of the logits, which a loss can multiply a part at a time."""

    x_BxLxW: jax.Array
    matrix_VxW: jax.Array

    def logits(self) -> jax.Array:
        matrix = self.matrix_VxW.astype(self.x_BxLxW.dtype)
        logits = linear(self.x_BxLxW, matrix.T, dtype=jnp.float32)
        return shard_activations(logits, split_width=True)


class Embedding(nn.Module):
    """Inputs and logits want a tied matrix at different scales, so `embedding_scale` adjusts one.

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
        return shard_activations(self.tokens[tokens_BxL].astype(jnp.float32) * scale)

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
    """It sows its first block's arguments as `entered`, and its own result as `output`."""

    config: ModelConfig
    side: Side

    @nn.compact
    def __call__(
        self,
        x_BxLxW: jax.Array,
        mask: Mask,
        memory: Memory | None = None,
        states: States | None = None,
        slots: int | None = None,
    ) -> tuple[jax.Array, States]:
        """Runs a full pass, or goes on from the `states` that an earlier call returned.

        A full pass returns states only if it is given the `slots` of their caches. Scanned layers
        return none: decoding unstacks them, so that caches change in place.
        """
        config, length = self.config, x_BxLxW.shape[1]
        x = x_BxLxW + self._position_embeddings(
            length, caches_in(states[0].cache.attention)[0] if states else mask
        )
        if config.norm_position == "after":
            x = norm(config, "norm")(x)
        x = shard_activations(dropout(self, config.dropout, x.astype(config.dtype)))
        # One bias serves every layer, as in T5.
        usual = config.training_length if config.is_length_free(self.side) else config.length
        reach = max(usual(self.side), length, *config.windows(self.side), LEAST_REACH)
        bias = PositionBias(
            config.position_bias, config.num_heads, reach, mask.causal, name="position_bias"
        )
        shared = SharedInputs(mask, bias(), memory)
        self.sow(SOWN, "entered", (x, shared))

        result: jax.Array | None = self.get_variable(SKIPPED, "result")
        if not self.has_variable(SKIPPED, "result"):
            x, states = self._blocks(x, shared, states, slots)
        elif result is not None:
            x = result
        if config.norm_position == "before":
            x = norm(config, "norm")(x)
        self.sow(SOWN, "output", x)
        return x, states or ()

    @nn.nowrap
    def _blocks(
        self, x: jax.Array, shared: SharedInputs, states: States | None, slots: int | None
    ) -> tuple[jax.Array, States]:
        config, kinds, new_states = self.config, self.config.layer_kinds(self.side), []
        for layers in group_layers(kinds, config.scan):
            scanned, (variant, window, cross_variant) = len(layers) > 1, kinds[layers[0]]
            block_class = nn.remat(Block, prevent_cse=not scanned) if config.remat else Block
            block = block_class(
                config, self.side, variant, window, slots, cross_variant, name=group_name(layers)
            )
            if scanned:
                x, _ = nn.scan(
                    lambda block, x, _: (block(x, shared)[0], None),
                    variable_axes={"params": 0, CONSTANTS: 0, SOWN: 0},
                    split_rngs={"params": True, "dropout": True},
                    length=len(layers),
                )(block, x, None)
            else:
                x, state = block(x, shared, states[layers[0]] if states else None)
                new_states += [state] if state else []
        return x, tuple(new_states)

    def _position_embeddings(self, length: int, context: Mask | Cache) -> jax.Array | float:
        config, max_length = self.config, self.config.length(self.side)
        if config.position_embedding == "sinusoidal":
            return sinusoids(positions_in(context, length), config.width)
        if config.position_embedding != "learned":
            return 0.0
        if length > max_length:
            raise UserError(f"the input's length {length} exceeds max_length {max_length}")
        stddev = 0.02 if config.embedding_scale == "none" else 1.0
        table = self.param("positions", nn.initializers.normal(stddev), (max_length, config.width))
        if isinstance(context, Mask) and context.positions is None:
            return table[:length]
        # A local layer's cache never overflows, so a position past the table gives the NaN instead.
        is_ring = isinstance(context, Cache) and context.window is not None and length == 1
        return table.at[positions_in(context, length)].get(mode="fill" if is_ring else "clip")
