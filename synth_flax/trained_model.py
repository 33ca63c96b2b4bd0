"""A trained model, opened from its run folder."""

import dataclasses
import fnmatch
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from synth_flax.checkpoints.store import Checkpoint, require_checkpoint
from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.data.examples import PairList
from synth_flax.decoding.config import DecodeConfig
from synth_flax.errors import UserError
from synth_flax.inference.evaluation import Evaluation, evaluate, transduce
from synth_flax.inference.generation import new_token_limit
from synth_flax.inference.predictor import Predictor
from synth_flax.parallel.hosts import start_runtime
from synth_flax.parallel.mesh import build_mesh
from synth_flax.settings.layers import Layer, override_layer
from synth_flax.settings.schema import flatten, from_mapping
from synth_flax.tasks.datasets import EvaluationSet
from synth_flax.tasks.task import Metrics
from synth_flax.training.config import Config
from synth_flax.training.configuring import build_config, differences, saved_config
from synth_flax.training.experiment import (
    data_record,
    task_sources,
    trained_sources,
    vocabulary_for,
)
from synth_flax.training.state import restore_variables

log = logging.getLogger(__name__)


def load(model: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "TrainedModel":
    """Opens the latest checkpoint of a run. `overrides` are `key=value` strings."""
    if isinstance(overrides, str):
        raise UserError("load takes a list of overrides, not one string")
    checkpoint = require_checkpoint(model)
    config, limits = _configure(checkpoint, override_layer(overrides))
    start_runtime(config.parallel)
    return TrainedModel(checkpoint, config, limits)


class TrainedModel:
    """Attributes:
    config: the run's config, with the overrides.
    step: the step that the checkpoint was saved at.
    network, variables: the Linen module, and what to apply it with.
    tokenizer: has `encode(texts)` and `decode(ids)`.
    labels: a classifier's label names.
    """

    def __init__(self, checkpoint: Checkpoint, config: Config, limits: Shape) -> None:
        self.config, self.step, self._limits = config, checkpoint.step, limits
        self._checkpoint = checkpoint
        self._vocabulary = vocabulary_for(config, checkpoint)
        self.tokenizer, self.labels = self._vocabulary
        self.network = config.architecture(config.model, self.tokenizer.size, len(self.labels))
        mesh = build_mesh(config.parallel)
        self.variables = restore_variables(checkpoint, self.network, mesh)
        rows = max(config.train.batch_size // config.train.accumulation, 1)
        self._predictor = Predictor(self.network, self.tokenizer, mesh, rows)

    def generate(self, prompts: Sequence[str], **decode: Any) -> list[str]:
        """For each prompt, its continuation (without the prompt), translation, reply or label.

        Keyword arguments replace keys of the config's `decode` section.
        """
        if isinstance(prompts, str):
            raise UserError("generate takes a list of prompts, not one string")
        settings = {"decode": dataclasses.asdict(self.config.decode) | decode}
        options = from_mapping(Config, settings).decode
        if not prompts:
            return []
        if "encoder" not in self.network.sides:
            return self._continue(prompts, options)
        source = task_sources(self.config)[0]
        prefix = source.prefix if source.task.name == self.config.task else ""
        encoder = dataclasses.replace(source.encoder(self._vocabulary, self._limits), prefix=prefix)
        encoded = self._encode(
            [prefix + text for text in prompts], self._limits.source - 1, options
        )
        sources = [encoder.source(ids) for ids in encoded]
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

    def _evaluate(self) -> tuple[Evaluation, list[EvaluationSet]]:
        self._check_held_out()
        sources = task_sources(self.config)
        sets = [source.evaluation_set(self._vocabulary, self._limits) for source in sources]
        return evaluate(
            self._predictor, self.variables, sets, self.labels, self.config.decode
        ), sets

    def _check_held_out(self) -> None:
        """A tenth of the run's own training data is unseen only while that data is as it was."""
        config, trained = self.config, saved_config(self._checkpoint)
        sources = trained_sources(config)
        if config.task != trained.task or all(source.eval for source in sources):
            return
        if [s.train for s in sources] != [s.train for s in trained_sources(trained)]:
            return
        sets = [s.training_set(self._vocabulary, trained.limits, trained.seed) for s in sources]
        if data_record(sets) != self._checkpoint.record["data"]:
            log.warning(
                "the training data or its split has changed: these scores may be on seen text"
            )

    def _continue(self, prompts: Sequence[str], options: DecodeConfig) -> list[str]:
        tokenizer, limit = self.tokenizer, self._limits.target
        encoded = self._encode(prompts, limit, options)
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

    def _encode(
        self, prompts: Sequence[str], limit: int, options: DecodeConfig
    ) -> list[np.ndarray]:
        encoded = [self.tokenizer.encode_prompt(prompt) for prompt in prompts]
        long = [number for number, ids in enumerate(encoded) if len(ids) > limit]
        if long and options.long_prompt == "refuse":
            raise UserError(
                f"prompt {long[0] + 1} has {len(encoded[long[0]])} tokens, and the model takes "
                f"{limit}; shorten it, or set decode.long_prompt=window"
            )
        if long:
            log.warning(f"{len(long)} of {len(prompts)} prompts were cut to {limit} tokens")
        return encoded


def _configure(checkpoint: Checkpoint, overrides: Layer) -> tuple[Config, Shape]:
    """The config to open the checkpoint with, and the lengths to feed it, which may be shorter."""
    saved = flatten(checkpoint.record["config"])
    # These belong to the machines that trained it.
    dropped = ["parallel.*", "data.cache_dir", "model.kernel"]
    if overrides.get("task", saved["task"]) != saved["task"]:
        dropped += ["data.train", "data.eval*", "data.prefix", "data.*column*", "data.quoted"]
    if "data.train" in overrides or "data.eval" in overrides:
        dropped += ["data.tasks.*.train", "data.tasks.*.eval", "data.eval_limit"]
    kept = {k: v for k, v in saved.items() if not any(fnmatch.fnmatchcase(k, p) for p in dropped)}
    trained = saved_config(checkpoint)
    if "encoder" not in trained.architecture.sides and "model.max_length" in overrides:
        overrides = {"model.max_target_length": overrides["model.max_length"], **overrides}
    asked = build_config([kept, overrides])
    lengths = {key: saved[key] for key in ("model.max_length", "model.max_target_length")}
    config = build_config([kept, overrides, lengths])

    changes = differences(trained, config)
    if config.architecture is not trained.architecture:
        changes.append(f"task '{config.task}' needs another kind of model than '{trained.task}'")
    if np.greater(asked.limits, trained.limits).any():
        changes += differences(config, asked)
    if changes:
        raise UserError(f"that would change the trained model: {'; '.join(changes)}")
    return config, asked.limits
