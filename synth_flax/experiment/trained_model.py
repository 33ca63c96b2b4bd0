"""A trained model, opened from a run, an export or Hugging Face."""

import dataclasses
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

import jax
import numpy as np

from synth_flax.config.building import LENGTH_KEYS, config_to_open
from synth_flax.config.records import saved_config
from synth_flax.config.run import Config
from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import override_layer
from synth_flax.data.encoding import Pair, Shape
from synth_flax.data.examples import PairList, in_turn
from synth_flax.data.tokenizers.chat import Messages
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.errors import UserError, require_known
from synth_flax.experiment.exporting import Format, save_model
from synth_flax.experiment.parts import (
    check_memory,
    data_record,
    digest_of_model,
    digest_of_tokens,
    require_same_config,
    task_sources,
    trained_sources,
)
from synth_flax.experiment.restoring import restore_variables, saved_vocabulary
from synth_flax.inference import outputs
from synth_flax.inference.attention_maps import AttentionMap, attention_maps, mixture_weights
from synth_flax.inference.evaluation import Evaluation, evaluate, prediction_rows
from synth_flax.inference.generation import never_runs_out
from synth_flax.inference.outputs import Pooling
from synth_flax.inference.predictor import Predictor, require_finite
from synth_flax.inference.prompt_encoder import PromptEncoder, new_pieces
from synth_flax.models.networks import Variables
from synth_flax.parallel.agreement import failing_together, require_same
from synth_flax.parallel.hosts import join_hosts
from synth_flax.parallel.mesh import build_mesh
from synth_flax.pretrained.locate import open_model
from synth_flax.runs.saved import SavedModel, newest_whole
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.task import Metrics

Prompt = str | Messages

log = logging.getLogger(__name__)


def load(model: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "TrainedModel":
    """Opens a run, an export, a Hugging Face folder or `hf:NAME`, with `key=value` overrides."""
    layer = override_layer(_listed("load", "overrides", overrides))

    def read(saved: SavedModel) -> TrainedModel:
        config, limits = config_to_open(saved, layer)
        join_hosts(config.parallel)
        require_same_config(config)
        require_same({"the digest of MODEL": digest_of_model(saved)})
        return TrainedModel(saved, config, limits, capped=not layer.keys().isdisjoint(LENGTH_KEYS))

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

    def __init__(self, saved: SavedModel, config: Config, limits: Shape, capped: bool) -> None:
        """`capped` holds even a model that takes any length to the `limits`."""
        self._capped = capped
        self.config, self.step, self.limits = config, saved.step, limits
        self._saved, self.base_model = saved, saved.lineage.get("base_model")
        tokenizer, self.labels = saved_vocabulary(saved)
        self.tokenizer = tokenizer.with_options(special_tokens=config.tokenizer.special_tokens)
        self._vocabulary = Vocabulary(self.tokenizer, self.labels)
        self.network = config.network(self.tokenizer.size, len(self.labels))
        mesh = build_mesh(config.parallel)
        check_memory(config, mesh, training=False)
        self.variables = restore_variables(saved, self.network, mesh)
        self.predictor = Predictor(self.network, self.tokenizer, mesh, config.train.rows_at_once)

    def apply(
        self,
        variables: Variables,
        ids: Any,
        target_ids: Any = None,
        *,
        valid: Any = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        """The pure function behind `logits`, for `jit`, `grad` and `vmap`. A key adds dropout."""
        batch = outputs.batch_of_ids(self.network, ids, target_ids, valid)
        return outputs.logits(self.network, variables, batch, dropout_key)

    def logits(self, ids: Any, target_ids: Any = None, *, valid: Any = None) -> jax.Array:
        """From `[batch, length]` ids, `[batch, length, vocabulary]` or `[batch, labels]`.

        The decoder of an encoder-decoder reads `target_ids`, which begin with `tokenizer.start_id`.
        `valid` is false where `ids` is padding, which goes on the right.
        """
        batch = jax.device_get(outputs.batch_of_ids(self.network, ids, target_ids, valid))
        if valid is not None and (np.diff(np.asarray(valid, bool).astype(int)) > 0).any():
            raise UserError("padding goes on the right, but a row of valid has a token after it")
        size = self.network.vocab_size
        if any(array.min() < 0 or array.max() >= size for array in batch.values()):
            raise UserError(f"token ids must be from 0 to {size - 1}")
        return self.predictor.logits(self.variables, batch)

    def score(self, texts: Iterable[str], targets: Iterable[str] | None = None) -> list[np.ndarray]:
        """The log-probability of each token of each text, or of each target given its text."""
        texts = _listed("score", "texts", texts)
        if self._is_masked:
            raise UserError("a masked language model cannot score a text; use logits or evaluate")
        prompts = self._prompts(self.config.decode, any_length=True)
        if targets is None:
            if not self._is_language_model:
                raise UserError("this model scores targets given texts: call score(texts, targets)")
            return self._score_whole(texts, prompts)
        targets = _one_each(texts, _listed("score", "targets", targets))
        if self.labels:
            return self._score_labels(texts, targets)
        encode = prompts.continuations if self._is_language_model else prompts.transductions
        scores = self.predictor.token_scores(self.variables, encode(texts, targets))
        return [each.log_probs for each in scores]

    def embed(self, texts: Iterable[str], pooling: Pooling = "mean") -> Any:
        """`[texts, width]`: the last layer's states, pooled over each text's tokens.

        `pooling` is `mean`, `max`, `first` or `last`. `none` gives a `[tokens, width]` for each.
        """
        require_known("pooling", pooling, get_args(Pooling))
        prompts = self._prompts(self.config.decode, any_length=True)
        pairs = prompts.texts(_listed("embed", "texts", texts))
        states = self.predictor.states(self.variables, PairList(pairs), pooling)
        if pooling == "none":
            return [rows[: max(pair.shape)] for rows, pair in zip(states, pairs, strict=True)]
        return np.array(states, np.float32).reshape(-1, self.config.model.width)

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """A classifier's `[texts, labels]`, in the order of `labels`."""
        if not self.labels:
            raise UserError(f"only a classifier has probabilities; this is for {self.config.task}")
        prompts = self._prompts(self.config.decode)
        pairs = prompts.texts(_listed("probabilities", "texts", texts))
        probabilities = self.predictor.score(self.variables, PairList(pairs)).probabilities
        require_finite("a label's probability", probabilities)
        return probabilities

    def generate(
        self, prompts: Iterable[Prompt], *, chat: bool = False, **decode: Any
    ) -> list[str]:
        """For each prompt, its continuation (without the prompt), translation, reply or label.

        With `chat`, a prompt is a user's message or a list of messages, and the model's template
        frames it. Other keyword arguments replace keys of the config's `decode` section.
        """
        given, options = _listed("generate", "prompts", prompts, chat), self.decode_options(decode)
        if self.labels and not chat:
            return [self.labels[choice] for choice in self.probabilities(given).argmax(1)]
        encoder = self._prompts_to_continue(options)
        starts = encoder.prompts(given, chat)
        written = self.predictor.generate(self.variables, PairList(starts), options)
        return [encoder.written_text(*each, chat) for each in zip(starts, written, strict=True)]

    def stream(self, prompt: Prompt, *, chat: bool = False, **decode: Any) -> Iterator[str]:
        """What `generate` gives for one prompt, in pieces of whole characters as it is written."""
        given, options = _listed("stream", "prompts", [prompt], chat), self.decode_options(decode)
        if self.labels:
            return iter(self.generate(given, chat=chat))
        encoder = self._prompts_to_continue(options)
        (start,) = encoder.prompts(given, chat)
        so_far = self.predictor.stream(self.variables, start, options)
        return new_pieces(encoder.written_text(start, ids, chat) for ids in so_far)

    def evaluate(self) -> Metrics:
        """Scores the config's evaluation data."""
        return self._evaluate()[0].metrics

    def evaluate_with_predictions(self) -> tuple[Metrics, list[dict[str, Any]]]:
        """The scores, and each evaluation example with its prediction, in input order."""
        if not any(source.task.is_supervised for source in task_sources(self.config)):
            raise UserError(
                f"task '{self.config.task}' is scored by its loss, and has no predictions"
            )
        evaluation, sets = self._evaluate()
        return evaluation.metrics, prediction_rows(evaluation, sets, self.labels)

    def attention_maps(
        self, texts: Iterable[str] | None = None, targets: Iterable[str] | None = None
    ) -> Iterator[dict[str, AttentionMap]]:
        """For each text, or else each evaluation example, a map by layer, such as `decoder:0`.

        An encoder-decoder's decoder reads `targets`, or else what the model writes for each text.
        """
        given = [] if texts is None else _listed("attention_maps", "texts", texts)
        if targets is not None:
            if len(self.network.sides) == 1:
                raise UserError("only an encoder-decoder takes targets")
            targets = _one_each(given, _listed("attention_maps", "targets", targets))
        if texts is None:
            pairs = in_turn([data.examples for data in self._evaluation_sets()])
        else:
            pairs = iter(self._attended(given, targets))
        mesh, spell = self.predictor.mesh, self.tokenizer.spell
        return attention_maps(self.network, self.variables, mesh, pairs, spell)

    def mixture_weights(self) -> dict[str, dict[str, float]]:
        """By layer and part, the α of each mixture that learns them."""
        return mixture_weights(self.network, self.variables)

    def save(
        self,
        folder: str | os.PathLike[str],
        variables: Variables | None = None,
        *,
        overwrite: bool = False,
        format: Format = "synth_flax",
    ) -> None:
        """Writes an export that `load` opens, with `variables` in place of the model's own."""
        save_model(
            self, folder, self.variables if variables is None else variables, overwrite, format
        )

    def decode_options(self, changes: dict[str, Any]) -> DecodeConfig:
        """The config's `decode` section with these changes, checked. It is not public."""
        settings = {"decode": dataclasses.asdict(self.config.decode) | changes}
        return from_mapping(Config, settings).decode

    @property
    def _is_language_model(self) -> bool:
        return self.network.sides == ("decoder",)

    @property
    def _is_masked(self) -> bool:
        return self.network.sides == ("encoder",) and not self.labels

    def _prompts(self, options: DecodeConfig, any_length: bool = False) -> PromptEncoder:
        """With `any_length`, a side that has no weight tied to position has no limit."""
        source, limits = task_sources(self.config)[0], self.limits
        # A classifier reads what it was trained to read, and no more.
        if any_length and not (self.labels or self._capped):
            free = [side for side in self.network.sides if self.config.model.is_length_free(side)]
            limits = Shape(
                sys.maxsize if "encoder" in free else limits.source,
                sys.maxsize if "decoder" in free else limits.target,
            )
        prefix = source.prefix if source.task.name == self.config.task else ""
        encoder = dataclasses.replace(source.encoder(self._vocabulary, limits), prefix=prefix)
        return PromptEncoder(encoder, may_cut=options.long_prompt == "window" or bool(self.labels))

    def _prompts_to_continue(self, options: DecodeConfig) -> PromptEncoder:
        if self._is_masked:
            raise UserError("a masked language model cannot generate; use logits or embed")
        return self._prompts(options, self._is_language_model and never_runs_out(self.config.model))

    def _attended(self, texts: Sequence[str], targets: Sequence[str] | None) -> list[Pair]:
        prompts = self._prompts(self.config.decode)
        pairs = prompts.texts(texts)
        if len(self.network.sides) == 1:
            return pairs
        if targets is None:
            written = self.predictor.generate(self.variables, PairList(pairs), self.config.decode)
        else:
            written = prompts.targets(targets)
        return prompts.pairs([pair.source for pair in pairs], written)

    def _score_whole(self, texts: Sequence[str], prompts: PromptEncoder) -> list[np.ndarray]:
        windows = [prompts.windows(text) for text in texts]
        every = [window for own in windows for window in own]
        scores = (each.log_probs for each in self.predictor.token_scores(self.variables, every))
        nothing = np.zeros(0, np.float32)
        return [np.concatenate([nothing, *(next(scores) for _ in own)]) for own in windows]

    def _score_labels(self, texts: Sequence[str], labels: Sequence[str]) -> list[np.ndarray]:
        for label in labels:
            require_known("label", label, self.labels)
        sources = self._prompts(self.config.decode).sources(texts, "text")
        targets = [np.array([0, self.labels.index(label)]) for label in labels]
        examples = PairList(list(map(Pair, sources, targets)))
        losses = self.predictor.score(self.variables, examples).losses
        require_finite("a log-probability", losses)
        return list(-losses[:, None])

    def _evaluation_sets(self) -> list[EvaluationSet]:
        sources = task_sources(self.config)
        return [source.evaluation_set(self._vocabulary, self.limits) for source in sources]

    def _evaluate(self) -> tuple[Evaluation, list[EvaluationSet]]:
        with failing_together():
            self._check_held_out()
            sets, decode = self._evaluation_sets(), self.config.decode
            if jax.process_count() > 1:
                require_same({"the digest of data.eval": list(map(digest_of_tokens, sets))})
        return evaluate(self.predictor, self.variables, sets, self.labels, decode), sets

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


def _listed(function: str, what: str, items: Iterable[Any], chat: bool = False) -> list[Any]:
    """A list of texts from any iterable of them. A chat's prompts may be lists of messages too."""
    if isinstance(items, str):
        raise UserError(f"{function} takes a list of {what}, not one string")
    listed = list(items)
    for number, item in enumerate(listed, start=1):
        if not isinstance(item, str | list if chat else str):
            kinds = "texts or lists of messages" if chat else "texts"
            raise UserError(f"{function}'s {what} must be {kinds}; number {number} is {item!r:.60}")
    return listed


def _one_each(texts: Sequence[str], targets: list[str]) -> list[str]:
    if len(targets) != len(texts):
        raise UserError(f"there are {len(texts)} texts and {len(targets)} targets")
    return targets
