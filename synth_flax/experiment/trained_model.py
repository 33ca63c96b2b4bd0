"""A trained model, opened from a run, an export or Hugging Face."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from synth_flax.config.building import config_to_open
from synth_flax.config.records import saved_config
from synth_flax.config.run import Config
from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import override_layer
from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.data.examples import PairList, in_turn
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.errors import UserError
from synth_flax.experiment.parts import (
    check_table_memory,
    data_record,
    task_sources,
    trained_sources,
)
from synth_flax.experiment.restoring import restore_variables, saved_vocabulary
from synth_flax.inference.attention_maps import AttentionMap, attention_maps, mixture_weights
from synth_flax.inference.evaluation import Evaluation, evaluate, transduce
from synth_flax.inference.predictor import Predictor, new_token_limit
from synth_flax.inference.prompt_encoder import PromptEncoder
from synth_flax.parallel.hosts import start_runtime
from synth_flax.parallel.mesh import build_mesh
from synth_flax.pretrained.locate import open_model
from synth_flax.runs.saved import SavedModel, newest_whole
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.task import Metrics

log = logging.getLogger(__name__)


def load(model: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "TrainedModel":
    """Opens a run, an export, a Hugging Face folder or `hf:NAME`, with `key=value` overrides."""
    _require_list("load", "overrides", overrides)
    layer = override_layer(overrides)

    def read(saved: SavedModel) -> TrainedModel:
        config, limits = config_to_open(saved, layer)
        start_runtime(config.parallel)
        return TrainedModel(saved, config, limits)

    return newest_whole(open_model(model), read)[1]


class TrainedModel:
    """What `load` returns.

    Attributes:
        config: the run's config, with the overrides.
        step: the step that the checkpoint was saved at.
        network, variables: the Linen module, and what to apply it with.
        tokenizer: has `encode(texts)` and `decode(ids)`.
        labels: a classifier's label names.
        base_model: the model on the Hugging Face Hub that it descends from, or None.
    """

    def __init__(self, saved: SavedModel, config: Config, limits: Shape) -> None:
        self.config, self.step, self._limits = config, saved.step, limits
        self._saved, self.base_model = saved, saved.lineage.get("base_model")
        self._vocabulary = saved_vocabulary(saved)
        self.tokenizer, self.labels = self._vocabulary
        self.network = config.network(self.tokenizer.size, len(self.labels))
        mesh = build_mesh(config.parallel)
        check_table_memory(config, mesh, training=False)
        self.variables = restore_variables(saved, self.network, mesh)
        self._predictor = Predictor(self.network, self.tokenizer, mesh, config.train.rows_at_once)

    def generate(self, prompts: Sequence[str], **decode: Any) -> list[str]:
        """For each prompt, its continuation (without the prompt), translation, reply or label.

        Keyword arguments replace keys of the config's `decode` section.
        """
        _require_list("generate", "prompts", prompts)
        settings = {"decode": dataclasses.asdict(self.config.decode) | decode}
        options = from_mapping(Config, settings).decode
        if not prompts:
            return []
        if "encoder" not in self.network.sides:
            return self._continue(prompts, options)
        sources = self._prompts(options).sources(prompts)
        if not self.labels:
            return transduce(self._predictor, self.variables, sources, options)
        examples = PairList([Pair(ids, np.zeros(1, int)) for ids in sources])
        return [
            self.labels[i] for i in self._predictor.score(self.variables, examples).first_choices
        ]

    def evaluate(self) -> Metrics:
        """Scores the config's evaluation data."""
        return self._evaluate()[0].metrics

    def evaluate_with_predictions(self) -> tuple[Metrics, list[dict[str, str | None]]]:
        """The scores, and each evaluation example with its prediction, in input order."""
        if {"language_modeling", "span_corruption"}.issuperset(self.config.objectives):
            raise UserError(
                f"task '{self.config.task}' is scored by its loss, and has no predictions"
            )
        (metrics, predictions), sets = self._evaluate()
        rows = [
            {
                "task": data.task.name,
                "source": text.source,
                "target": text.target,
                "prediction": prediction,
            }
            for data in sets
            for text, prediction in zip(
                data.texts, predictions.get(data.task.name, ()), strict=True
            )
        ]
        return metrics, rows

    def attention_maps(
        self, texts: Sequence[str] | None = None, targets: Sequence[str] | None = None
    ) -> Iterator[dict[str, AttentionMap]]:
        """For each text, or else each evaluation example, a map by layer, such as `decoder:0`.

        An encoder-decoder's decoder reads `targets`, or else what the model writes for each text.
        """
        _require_list("attention_maps", "texts", texts, targets)
        if targets is not None and len(self.network.sides) == 1:
            raise UserError("only an encoder-decoder takes targets")
        if targets is not None and len(targets) != len(texts or ()):
            raise UserError(f"there are {len(texts or ())} texts and {len(targets)} targets")
        if texts is None:
            pairs = in_turn([data.examples for data in self._evaluation_sets()])
        else:
            pairs = iter(self._pairs(texts, targets) if texts else ())
        mesh, spell = self._predictor.mesh, self.tokenizer.spell
        return attention_maps(self.network, self.variables, mesh, pairs, spell)

    def mixture_weights(self) -> dict[str, dict[str, float]]:
        """By layer and part, the α of each mixture that learns them."""
        return mixture_weights(self.network, self.variables)

    def _pairs(self, texts: Sequence[str], targets: Sequence[str] | None) -> list[Pair]:
        options = self.config.decode
        prompts = self._prompts(options)
        if "encoder" not in self.network.sides:
            return prompts.texts(texts)
        sources = prompts.sources(texts)
        if targets is not None:
            written = prompts.encode(targets, self._limits.target - 1, "target")
            return prompts.pairs(sources, written)
        starts = prompts.pairs(sources, [NO_TOKENS] * len(sources))
        if self.labels:
            return starts
        written = self._predictor.generate(self.variables, PairList(starts), options)
        return prompts.pairs(sources, written)

    def _prompts(self, options: DecodeConfig) -> PromptEncoder:
        source = task_sources(self.config)[0]
        prefix = source.prefix if source.task.name == self.config.task else ""
        encoder = dataclasses.replace(source.encoder(self._vocabulary, self._limits), prefix=prefix)
        return PromptEncoder(encoder, may_cut=options.long_prompt == "window")

    def _evaluation_sets(self) -> list[EvaluationSet]:
        sources = task_sources(self.config)
        return [source.evaluation_set(self._vocabulary, self._limits) for source in sources]

    def _evaluate(self) -> tuple[Evaluation, list[EvaluationSet]]:
        self._check_held_out()
        sets, decode = self._evaluation_sets(), self.config.decode
        return evaluate(self._predictor, self.variables, sets, self.labels, decode), sets

    def _check_held_out(self) -> None:
        """A tenth of the run's own training data is unseen only while that data is as it was."""
        config, trained = self.config, saved_config(self._saved)
        sources = trained_sources(config)
        if "data" not in self._saved.record:
            return
        if config.task != trained.task or all(source.eval for source in sources):
            return
        if [s.train for s in sources] != [s.train for s in trained_sources(trained)]:
            return
        sets = [s.training_set(self._vocabulary, trained.limits, trained.seed) for s in sources]
        if data_record(sets) != self._saved.record["data"]:
            log.warning(
                "the training data or its split has changed: these scores may be on seen text"
            )

    def _continue(self, prompts: Sequence[str], options: DecodeConfig) -> list[str]:
        tokenizer, limit = self.tokenizer, self._limits.target
        encoded = self._prompts(options).encode(prompts, limit)
        starts = [ids[-limit:] if len(ids) else np.array([tokenizer.eos_id]) for ids in encoded]
        # Prompts go together only if they leave room for as many tokens, so none limits another.
        limits = [new_token_limit(self.network, options, len(ids)) for ids in starts]
        outputs: dict[int, np.ndarray] = {}
        for room in sorted(set(limits)):
            group = [number for number, own in enumerate(limits) if own == room]
            examples = PairList([Pair(NO_TOKENS, np.append(starts[i], 0)) for i in group])
            numbered = self._predictor.generate(self.variables, examples, options)
            outputs.update(zip(group, numbered, strict=True))
        # Decoded after its prompt, a continuation keeps the space that it starts with.
        return [
            tokenizer.decode(np.append(ids, outputs[number]))[len(tokenizer.decode(ids)) :]
            for number, ids in enumerate(encoded)
        ]


def _require_list(function: str, what: str, *arguments: object) -> None:
    if any(isinstance(argument, str) for argument in arguments):
        raise UserError(f"{function} takes a list of {what}, not one string")
