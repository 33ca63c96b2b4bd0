"""Ranges for the numbers in config classes, which are checked when a config is read."""

import math
from typing import Annotated

from annotated_types import Interval

Count = Annotated[int, Interval(ge=1)]
Natural = Annotated[int, Interval(ge=0)]
Seed = Annotated[int, Interval(ge=0, le=2**31 - 1)]
Positive = Annotated[float, Interval(gt=0, lt=math.inf)]
NonNegative = Annotated[float, Interval(ge=0, lt=math.inf)]
Rate = Annotated[float, Interval(ge=0, lt=1)]
Probability = Annotated[float, Interval(ge=0, le=1)]
Share = Annotated[float, Interval(gt=0, le=1)]

# A larger value is surely a typo, and would hang a command or exhaust its memory.
# They are not part of the types above, because a saved model must open whatever it was given.
LIMITS = {
    **dict.fromkeys(["model.num_layers", "model.num_decoder_layers", "model.num_heads"], 2**10),
    **dict.fromkeys(["decode.beam_size", "data.buckets"], 2**10),
    **dict.fromkeys(["model.width", "model.head_dim", "model.rank", "lora.rank"], 2**16),
    **dict.fromkeys(["train.batch_size", "model.feed_forward_width"], 2**20),
    **dict.fromkeys(["model.factor_size", "model.window", "model.sinks"], 2**20),
    **dict.fromkeys(["tokenizer.vocab_size", "model.embedding_rows"], 2**22),
    **dict.fromkeys(["model.max_length", "model.max_target_length"], 2**24),
    **dict.fromkeys(["model.context_length", "model.target_context_length"], 2**24),
    **dict.fromkeys(["decode.max_new_tokens", "convert.tokens", "convert.report_length"], 2**24),
    **dict.fromkeys(["train.steps", "convert.fit_steps", "convert.match_steps"], 2**31 - 1),
    "convert.gate_steps": 2**10,
}
