"""Tokens to vectors, and vectors to logits over the vocabulary."""

import flax.linen as nn
import jax

from synth_flax.attention.operands import matmul
from synth_flax.layers.config import ModelConfig
from synth_flax.mesh_axes import shard_activations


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

    @nn.compact
    def logits(self, x_BxLxW: jax.Array) -> jax.Array:
        config, matrix = self.config, self.tokens
        if not config.tie_embeddings:
            matrix = self.param("outputs", nn.initializers.normal(config.width**-0.5), matrix.shape)
        elif config.embedding_scale == "output":
            x_BxLxW *= config.width**-0.5
        logits = matmul("blw,vw->blv", x_BxLxW, matrix.astype(config.dtype))
        return shard_activations(logits, split_width=True)
