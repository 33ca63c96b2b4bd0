"""The networks: a decoder, an encoder-decoder, a classifier and a masked language model."""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.mask import Mask
from synth_flax.layers.block import ACTIVATIONS, norm
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.cross_attention import Memory
from synth_flax.layers.stack import Embedding, Readout, Stack, States

Variables = Mapping[str, Any]

# Arrays `[B, L]` by name. The decoder reads `inputs` and is scored on `targets` where `weights` is
# true. An encoder reads `source` where `source_valid` is true. Packed rows also have `segments`
# and `source_segments`. A masked language model's `targets` line up with its `source`.
Batch = Mapping[str, jax.Array]


class Network(nn.Module):
    """Maps a batch to float32 logits for its targets. Dropout is on if given a `dropout` rng."""

    config: ModelConfig
    vocab_size: int
    num_classes: int = 0

    sides: ClassVar[tuple[Side, ...]]

    def __call__(self, batch: Batch) -> jax.Array:
        raise NotImplementedError

    def hidden(self, batch: Batch) -> jax.Array:
        """The last layer's states, `[B, L, W]`: the decoder's if there is one."""
        raise NotImplementedError

    @nn.nowrap
    def apply(self, *arguments: Any, **keywords: Any) -> Any:
        with self.config.matmul_precision():
            return super().apply(*arguments, **keywords)

    @nn.nowrap
    def init(self, *arguments: Any, **keywords: Any) -> Any:
        variables = super().init(*arguments, **keywords)
        params = jax.tree.map(lambda x: x.astype(self.config.param_dtype), variables["params"])
        return {**variables, "params": params}


class Decoder(Network):
    sides: ClassVar[tuple[Side, ...]] = ("decoder",)

    def setup(self) -> None:
        self.embedding = Embedding(self.config, self.vocab_size)
        self.decoder = Stack(self.config, "decoder")

    def __call__(self, batch: Batch) -> jax.Array:
        return self.readout(batch).logits()

    def readout(self, batch: Batch) -> Readout:
        return self.embedding.readout(self.hidden(batch))

    def hidden(self, batch: Batch) -> jax.Array:
        # Padding is on the right, where causality already hides it.
        mask = Mask.create(causal=True, segment_ids=batch.get("segments"))
        return self.decoder(self.embedding(batch["inputs"]), mask, self.encode(batch))[0]

    def encode(self, batch: Batch) -> Memory | None:
        return None

    def prefill(
        self,
        tokens_BxL: jax.Array,
        valid_BxL: jax.Array,
        memory: Memory | None = None,
        slots: int | None = None,
    ) -> tuple[jax.Array, States]:
        """The logits that follow each right-padded prompt, and the states to go on from.

        A global layer's cache holds `slots` tokens, by default the longest target.
        """
        slots = slots or self.config.max_target_length
        x, mask = self.embedding(tokens_BxL), Mask(True, valid_BxL)
        x, states = self.decoder(x, mask, memory, slots=slots)
        return self._following(x, valid_BxL), states

    def extend(
        self,
        tokens_BxL: jax.Array,
        valid_BxL: jax.Array,
        states: States,
        memory: Memory | None = None,
    ) -> tuple[jax.Array, States]:
        """`prefill` for a later chunk. A row with no valid token keeps its state."""
        x, states = self.decoder(self.embedding(tokens_BxL), Mask(True, valid_BxL), memory, states)
        return self._following(x, valid_BxL), states

    def step(
        self, tokens_B: jax.Array, states: States, memory: Memory | None = None
    ) -> tuple[jax.Array, States]:
        x, states = self.decoder(self.embedding(tokens_B[:, None]), Mask(True), memory, states)
        return self.embedding.logits(x)[:, 0], states

    def _following(self, x_BxLxW: jax.Array, valid_BxL: jax.Array) -> jax.Array:
        last = jnp.take_along_axis(x_BxLxW, valid_BxL.sum(1)[:, None, None] - 1, axis=1)
        return self.embedding.logits(last)[:, 0]


class EncoderDecoder(Decoder):
    sides = ("encoder", "decoder")

    def setup(self) -> None:
        super().setup()
        self.encoder = Stack(self.config, "encoder")

    def encode(self, batch: Batch) -> Memory:
        valid, segments = batch["source_valid"], batch.get("source_segments")
        mask = Mask.create(self.config.is_causal("encoder"), valid, segments)
        encoded, _ = self.encoder(self.embedding(batch["source"]), mask)
        visible = valid[:, None]
        if segments is not None:
            visible = visible & (batch["segments"][:, :, None] == segments[:, None])
        return Memory(encoded, visible)


class Encoder(Network):
    """What the two networks that are an encoder with a head share."""

    sides = ("encoder",)

    def setup(self) -> None:
        config = self.config
        self.embedding = Embedding(config, self.vocab_size)
        self.encoder = Stack(config, "encoder")
        if config.token_types:
            initializer = nn.initializers.normal(0.02)
            self.token_types = nn.Embed(
                config.token_types, config.width, embedding_init=initializer
            )

    def hidden(self, batch: Batch) -> jax.Array:
        config, tokens, segments = self.config, batch["source"], batch.get("source_segments")
        x = self.embedding(tokens)
        if config.token_types:
            x += self.token_types(_token_types(tokens, config.separator_id, segments))
        mask = Mask.create(config.is_causal("encoder"), batch["source_valid"], segments)
        return self.encoder(x, mask)[0]


def _token_types(
    tokens_BxL: jax.Array, separator: int | None, segments: jax.Array | None
) -> jax.Array:
    """BERT's second type, 1, is for the tokens that have a separator earlier in their text."""
    if separator is None:
        return jnp.zeros_like(tokens_BxL)
    places = jnp.where(tokens_BxL == separator, jnp.arange(tokens_BxL.shape[1]), -1)
    latest = jnp.pad(jax.lax.cummax(places, 1), ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    is_second = latest >= 0
    if segments is not None:
        is_second &= jnp.take_along_axis(segments, latest, axis=1) == segments
    return is_second.astype(jnp.int32)


class LabelHead(nn.Module):
    config: ModelConfig
    num_classes: int

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array, valid_BxL: jax.Array) -> jax.Array:
        config = self.config
        if config.pooling == "first":
            x = x_BxLxW[:, :1].astype(jnp.float32)
        else:
            total = jnp.where(valid_BxL[..., None], x_BxLxW, 0).sum(1, jnp.float32, keepdims=True)
            x = total / jnp.maximum(valid_BxL.sum(1), 1)[:, None, None]
        if config.pooler != "none":
            activation = jnp.tanh if config.pooler == "tanh" else nn.relu
            x = activation(nn.Dense(config.width, name="pooler")(x))
        kernel = self.param("kernel", nn.initializers.zeros, (config.width, self.num_classes))
        return x @ kernel + self.param("bias", nn.initializers.zeros, (self.num_classes,))


class Classifier(Encoder):
    def setup(self) -> None:
        super().setup()
        self.head = LabelHead(self.config, self.num_classes)

    def __call__(self, batch: Batch) -> jax.Array:
        """Logits `[B, 1, classes]`: the label is scored as a target of one token."""
        return self.head(self.hidden(batch), batch["source_valid"])


class TokenHead(nn.Module):
    """BERT's layer before its output matrix, and its bias for each token."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x_BxLxW: jax.Array, embedding: Embedding) -> Readout:
        config = self.config
        x = nn.Dense(config.width, config.use_bias, config.dtype, name="transform")(x_BxLxW)
        x, matrix = embedding.readout(norm(config, "norm")(ACTIVATIONS[config.activation](x)))
        bias = self.param("bias", nn.initializers.zeros, (len(matrix),))
        # The bias is the weight of one more feature that is always 1, so the logits stay a product.
        x = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
        return Readout(x, jnp.concatenate([matrix, bias[:, None]], axis=1))


class MaskedLanguageModel(Encoder):
    def setup(self) -> None:
        super().setup()
        self.head = TokenHead(self.config)

    def __call__(self, batch: Batch) -> jax.Array:
        return self.readout(batch).logits()

    def readout(self, batch: Batch) -> Readout:
        x = self.hidden(batch)
        if self.config.output_transform:
            return self.head(x, self.embedding)
        return self.embedding.readout(x)
