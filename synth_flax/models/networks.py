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

    def hidden(self, batch: Batch) -> jax.Array:
        """The last layer's states, `[B, L, W]`: the decoder's if there is one."""
        raise NotImplementedError

    @nn.nowrap
    def apply(self, *arguments: Any, **keywords: Any) -> Any:
        with self.config.matmul_precision():
            return super().apply(*arguments, **keywords)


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
            visible &= batch["segments"][:, :, None] == segments[:, None]
        return Memory(encoded, visible)


class Classifier(Network):
    sides = ("encoder",)

    def setup(self) -> None:
        self.embedding = Embedding(self.config, self.vocab_size)
        self.encoder = Stack(self.config, "encoder")
        self.head = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros)

    def __call__(self, batch: Batch) -> jax.Array:
        """Logits `[B, 1, classes]`: the label is scored as a target of one token."""
        valid, x = batch["source_valid"], self.hidden(batch)
        total = jnp.where(valid[..., None], x, 0).sum(1, keepdims=True, dtype=jnp.float32)
        return self.head(total / jnp.maximum(valid.sum(1), 1)[:, None, None])

    def hidden(self, batch: Batch) -> jax.Array:
        mask = Mask(self.config.is_causal("encoder"), batch["source_valid"])
        return self.encoder(self.embedding(batch["source"]), mask)[0]
