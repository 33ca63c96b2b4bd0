"""What the three architectures have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax

from synth_flax.layers.config import ModelConfig, Side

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
