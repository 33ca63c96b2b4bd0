"""The whole config of a run."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from synth_flax.config.training import DistillConfig, OptimizerConfig, TrainConfig
from synth_flax.data.config import DataConfig, TokenizerConfig
from synth_flax.data.encoding import Shape
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.errors import UserError, require_known
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import (
    Classifier,
    Decoder,
    EncoderDecoder,
    MaskedLanguageModel,
    Network,
)
from synth_flax.parallel.mesh import ParallelConfig
from synth_flax.ranges import Seed
from synth_flax.roles import Role
from synth_flax.tasks.registry import TASKS, task_names
from synth_flax.transfer.lora import LoraConfig

ARCHITECTURES: dict[str, type[Network]] = {
    "language_modeling": Decoder,
    "chat": Decoder,
    "completion": Decoder,
    "masked_language_modeling": MaskedLanguageModel,
    "span_corruption": EncoderDecoder,
    "text_to_text": EncoderDecoder,
    "classification": Classifier,
}


@dataclass(frozen=True)
class Config:
    task: Annotated[str, Role.BATCHES] = "language_modeling"
    workdir: Annotated[str, Role.LOGGING | Role.LOCAL] = "runs/default"
    seed: Annotated[Seed, Role.BATCHES] = 0
    init_from: Annotated[str | None, Role.STATE | Role.LOCAL] = None
    model: Annotated[ModelConfig, Role.SHAPE] = field(default_factory=ModelConfig)
    tokenizer: Annotated[TokenizerConfig, Role.SHAPE] = field(default_factory=TokenizerConfig)
    data: Annotated[DataConfig, Role.DATA] = field(default_factory=DataConfig)
    train: Annotated[TrainConfig, Role.RECIPE] = field(default_factory=TrainConfig)
    optimizer: Annotated[OptimizerConfig, Role.RECIPE] = field(default_factory=OptimizerConfig)
    lora: Annotated[LoraConfig, Role.STATE] = field(default_factory=LoraConfig)
    distill: Annotated[DistillConfig, Role.RECIPE] = field(default_factory=DistillConfig)
    parallel: Annotated[ParallelConfig, Role.MACHINE] = field(default_factory=ParallelConfig)
    decode: Annotated[DecodeConfig, Role.USAGE] = field(default_factory=DecodeConfig)

    @property
    def objectives(self) -> list[str]:
        return [TASKS[name].objective for name in task_names(self.task)]

    @property
    def architecture(self) -> type[Network]:
        return ARCHITECTURES[self.objectives[0]]

    @property
    def limits(self) -> Shape:
        """The longest source and target. A classifier's target is its label."""
        if self.architecture is MaskedLanguageModel:
            return Shape(self.model.max_length, self.model.max_length)
        sides = self.architecture.sides
        return Shape(
            self.model.max_length if "encoder" in sides else 0,
            self.model.max_target_length if "decoder" in sides else 1,
        )

    def network(self, vocab_size: int, num_classes: int) -> Network:
        rows = max(vocab_size, self.model.embedding_rows or 0)
        return self.architecture(self.model, rows, num_classes)

    def without_adapters(self) -> "Config":
        return replace(self, lora=LoraConfig())

    def with_model(self, **changes: Any) -> "Config":
        return replace(self, model=replace(self.model, **changes))

    def with_train(self, **changes: Any) -> "Config":
        return replace(self, train=replace(self.train, **changes))

    def with_length_ratio_of(self, begun: "Config") -> "Config":
        """A run that has begun keeps the length ratio that it measured."""
        lacks_ratio = self.model.lacks_length_ratio
        return self.with_model(length_ratio=begun.model.length_ratio) if lacks_ratio else self

    def check(self) -> None:
        """Refuses keys that contradict one another."""
        names, data, model = task_names(self.task), self.data, self.model
        if len({ARCHITECTURES[objective] for objective in self.objectives}) > 1:
            raise UserError(f"the tasks of '{self.task}' need different kinds of model")
        if len(names) > 1 and (data.train or data.eval or data.prefix):
            raise UserError(
                f"'{self.task}' is a mixture: set data.root, or each task's own "
                f"data.tasks.{names[0]}.train, .eval and .prefix"
            )
        for name in data.tasks:
            require_known("task under data.tasks", name, TASKS)
        if "decoder" not in self.architecture.sides and data.packing:
            raise UserError(
                f"data.packing is for tasks that write text, not for {self.objectives[0]}"
            )
        if self.architecture is not Decoder and data.retrieval_share:
            raise UserError(f"data.retrieval_share is for language models, not for '{self.task}'")
        if self.architecture is Decoder and model.max_target_length != model.max_length:
            raise UserError("a language model has one length: set model.max_length alone")
        for key, context, length in [
            ("context_length", model.context_length, model.max_length),
            ("target_context_length", model.target_context_length, model.max_target_length),
        ]:
            if context and context < length:
                raise UserError(
                    f"model.{key} is {context}, and texts are cut to {length} tokens; "
                    f"raise it, or lower model.max_{key.replace('context_', '')}"
                )
        for side in self.architecture.sides:
            model.variants(side)
            model.windows(side)
        if self.architecture is not EncoderDecoder:
            absent = "encoder" if self.architecture is Decoder else "decoder"
            for key, is_set in [
                ("cross_attention", model.cross_attention != ModelConfig.cross_attention),
                ("length_ratio", model.length_ratio is not None),
                ("target_context_length", model.target_context_length is not None),
            ]:
                if is_set:
                    raise UserError(
                        f"model.{key} is for an encoder-decoder, and the model of task "
                        f"'{self.task}' has no {absent}"
                    )
        model.cross_variants()
