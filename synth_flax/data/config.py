"""The `data` and `tokenizer` sections of a config."""

import dataclasses
from typing import Annotated, Literal

from synth_flax.ranges import Count, Natural, Positive, Probability, Share
from synth_flax.roles import Role


@dataclasses.dataclass(frozen=True)
class TaskData:
    """The data of one task in a mixture."""

    train: Annotated[str | None, Role.DATA | Role.LOCAL] = None
    eval: Annotated[str | None, Role.DATA | Role.LOCAL] = None
    prefix: str | None = None
    weight: Annotated[Positive | None, Role.BATCHES] = None


@dataclasses.dataclass(frozen=True)
class MqarConfig:
    """Zoology's `num_kv_pairs`, `power_a` and `random_non_queries`."""

    pairs: Count = 4
    power: Share = 0.01
    random_fill: bool = False


@dataclasses.dataclass(frozen=True)
class DataConfig:
    train: Annotated[str | None, Role.DATA | Role.LOCAL] = None
    eval: Annotated[str | None, Role.DATA | Role.LOCAL] = None
    prefix: str | None = None
    root: Annotated[str | None, Role.DATA | Role.LOCAL] = None
    tasks: dict[str, TaskData] = dataclasses.field(default_factory=dict)
    mixing_cap: Annotated[Count, Role.BATCHES] = 2**19
    mqar: MqarConfig = MqarConfig()

    encoding: str = "utf-8"
    quoted: bool | None = None
    columns: tuple[str, ...] = ()
    header: Natural | None = None
    text_column: str = "text"
    label_column: str = "label"
    source_column: str = "source"
    target_column: str = "target"
    messages_column: str = "messages"
    label_names: dict[str, str] = dataclasses.field(default_factory=dict)
    skip_bad_rows: bool = False

    buckets: Annotated[Count, Role.BATCHES] = 4
    packing: Annotated[bool, Role.BATCHES] = False
    retrieval_share: Annotated[Probability, Role.BATCHES] = 0.0
    eval_limit: Count | None = None
    cache_dir: Annotated[str | None, Role.MACHINE | Role.LOCAL] = None


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    kind: Literal["bytes", "sentencepiece", "pretrained"] = "bytes"
    vocab_size: Count = 8000
    path: Annotated[str | None, Role.SHAPE | Role.LOCAL] = None
    special_tokens: Annotated[Literal["masks", "all", "none"], Role.BATCHES] = "masks"
