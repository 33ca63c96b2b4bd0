"""The `decode` section of a config."""

import dataclasses
from typing import Literal

from synth_flax.settings.ranges import Count, NonNegative, Seed, Share


@dataclasses.dataclass(frozen=True)
class DecodeConfig:
    max_new_tokens: Count | None = None
    temperature: NonNegative = 0.0
    top_k: Count | None = None
    top_p: Share = 1.0
    seed: Seed = 0
    beam_size: Count = 1
    length_penalty: NonNegative = 0.6
    long_prompt: Literal["refuse", "window"] = "refuse"
