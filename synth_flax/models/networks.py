"""The three networks: a decoder, an encoder-decoder and a classifier."""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.mask import Mask
from synth_flax.layers.block import Memory
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.stack import Embedding, Readout, Stack, States

Variables = Mapping[str, Any]

# Arrays `[B, L]` by name. The decoder reads `inputs` and is scored on `targets` where `weights` is
# true. An encoder reads `source` where `source_valid` is true. Packed rows also have `segments`
# and `source_segments`.
Batch = Mapping[str, jax.Array]


class Network(nn.Module):
    """Maps a batch to float32 logits for its targets. Dropout is on if given a `dropout` rng."""

    config: ModelConfig
    vocab_size: int
    num_classes: int = 0

    sides: ClassVar[tuple[Side, ...]]

    def __call__(self, batch: Batch) -> jax.Array:
        raise NotImplementedError


class Decoder(Network):
    sides: ClassVar[tuple[Side, ...]] = ("decoder",)

    def setup(self) -> None:
        self.embedding = Embedding(self.config, self.vocab_size)
        self.decoder = Stack(self.config, "decoder")

    def __call__(self, batch: Batch) -> jax.Array:
        return self.readout(batch).logits()

    def readout(self, batch: Batch) -> Readout:
        # Padding is on the right, where causality already hides it.
        mask = Mask.create(causal=True, segment_ids=batch.get("segments"))
        x, _ = self.decoder(self.embedding(batch["inputs"]), mask, self.encode(batch))
        return self.embedding.readout(x)

    def encode(self, batch: Batch) -> Memory | None:
        return None

    def prefill(
        self, tokens_BxL: jax.Array, valid_BxL: jax.Array, memory: Memory | None = None
    ) -> tuple[jax.Array, States]:
        """The logits that follow each right-padded prompt, and the states to go on from."""
        x, states = self.decoder(self.embedding(tokens_BxL), Mask(True, valid_BxL), memory)
        last = jnp.take_along_axis(x, valid_BxL.sum(1)[:, None, None] - 1, axis=1)
        return self.embedding.logits(last)[:, 0], states

    def step(
        self, tokens_B: jax.Array, states: States, memory: Memory | None = None
    ) -> tuple[jax.Array, States]:
        x, states = self.decoder(self.embedding(tokens_B[:, None]), states, memory)
        return self.embedding.logits(x)[:, 0], states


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
            visible &= batch["segments"][:, :, None] == segments[:, None]
        return Memory(encoded, visible)


class Classifier(Network):
    sides = ("encoder",)

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        """Logits `[B, 1, classes]`: the label is scored as a target of one token."""
        valid = batch["source_valid"]
        mask = Mask(self.config.is_causal("encoder"), valid)
        x = Embedding(self.config, self.vocab_size, name="embedding")(batch["source"])
        x, _ = Stack(self.config, "encoder", name="encoder")(x, mask)
        total = jnp.where(valid[..., None], x, 0).sum(1, keepdims=True, dtype=jnp.float32)
        mean = total / jnp.maximum(valid.sum(1), 1)[:, None, None]
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="head")(mean)
