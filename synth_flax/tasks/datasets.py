"""A task and its sources, turned into the examples that training and evaluation read."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from synth_flax.data.config import DataConfig, TaskData
from synth_flax.data.corpus import Corpus
from synth_flax.data.encoding import Encoder, Shape
from synth_flax.data.examples import Examples, ScoringWindows, TrainingWindows
from synth_flax.data.records import TRAINING_SHARE, Part, Skipped, shares
from synth_flax.data.sources.resolve import open_source
from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.errors import UserError
from synth_flax.tasks.evaluation_set import EvaluationSet, count_words, separate_examples
from synth_flax.tasks.reading import Reading
from synth_flax.tasks.span_masking import CorruptedSpans, longest_text
from synth_flax.tasks.task import Task


class Vocabulary(NamedTuple):
    """What a model's inputs and outputs mean."""

    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()


class TrainingSet(NamedTuple):
    examples: Examples
    corpus: Corpus

    @property
    def digest(self) -> str:
        """Changes with the tokens, and with how many of them are held out."""
        return f"{self.corpus.digest}/{len(self.examples)}"


class TaskSources:
    """Where one task's data is. With none for evaluation, a tenth of training's is held out."""

    def __init__(self, task: Task, data: DataConfig) -> None:
        self.task, self.data = task, data
        own = data.tasks.get(task.name, TaskData())
        self.prefix = own.prefix or data.prefix or ""
        self.weight = own.weight
        self._given_train, self._given_eval = own.train or data.train, own.eval or data.eval

    @functools.cached_property
    def train(self) -> str | None:
        return self._given_train or self.task.default_source(training=True)

    @functools.cached_property
    def eval(self) -> str | None:
        if self._given_eval or self._given_train:
            return self._given_eval
        return self.task.default_source(training=False)

    def training_set(self, vocabulary: Vocabulary, limits: Shape, seed: int) -> TrainingSet:
        reading = self._for_training(self._training_parts, vocabulary.labels)
        encoder = self.encoder(vocabulary, limits, reading.parts[0].running_text)
        corpus = reading.corpus(encoder)
        reading.require_examples(len(corpus), corpus.bad_rows)
        if not encoder.is_stream:
            return TrainingSet(corpus, corpus)
        stop, length = self._end_of_training(corpus), self._window_length(limits)
        if stop <= length:
            raise UserError(
                f"{self.train} has {stop} tokens to train on, too few for one sequence of "
                f"{length + 1}; add text, or lower model.max_length"
            )
        windows = TrainingWindows(corpus, stop, length, seed)
        return TrainingSet(self._corrupted(windows, vocabulary, seed), corpus)

    def evaluation_set(self, vocabulary: Vocabulary, limits: Shape) -> EvaluationSet:
        open_reading = functools.partial(self._for_evaluation, vocabulary.labels)
        reading = open_reading()
        encoder = self.encoder(vocabulary, limits, reading.parts[0].running_text)
        if encoder.is_stream:
            data = self._scoring_windows(reading, encoder, vocabulary)
        else:
            data = separate_examples(open_reading, encoder, self.data.eval_limit)
        if self.task.objective != "language_modeling":
            return data
        words = functools.partial(count_words, data.examples, vocabulary.tokenizer)
        return data._replace(texts=(), count_words=functools.cache(words))

    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, those of the held-out tenth included."""
        return self._for_training(self._open(self.train)).distinct_labels()

    def sample(self, characters: int) -> Iterator[str]:
        """About that much training text, from the start of every part, to train a tokenizer on."""
        reading, texts = self._for_training(self._training_parts), []
        for part in reading.parts:
            room = characters // len(reading.parts)
            for example in Skipped().good(reading.rows(part)):
                target = example.target if self.task.objective == "text_to_text" else None
                texts += [self.prefix + example.source, *([target] if target else [])]
                if (room := room - len(example.source) - len(target or "")) <= 0:
                    break
        if self._splits_text:
            text = "".join(texts)
            texts = [text[: int(len(text) * TRAINING_SHARE)]]
        return iter(texts)

    def encoder(self, vocabulary: Vocabulary, limits: Shape, running_text: bool = False) -> Encoder:
        make = functools.partial(Encoder, tokenizer=vocabulary.tokenizer, limits=limits)
        objective = self.task.objective
        if objective == "classification":
            return make("label", prefix=self.prefix, labels=vocabulary.labels)
        if objective == "text_to_text":
            return make("text", prefix=self.prefix, keep_end=self.task.keep_end)
        if running_text:
            return make("running_text")
        packed = self.data.packing and objective == "language_modeling"
        return make("pieces" if packed else "documents")

    def _open(self, source: str | None) -> list[Part]:
        if source is None:
            raise UserError(f"task '{self.task.name}' has no data; set data.train")
        return open_source(source, self.task.layout, self.data)

    @functools.cached_property
    def _training_parts(self) -> list[Part]:
        parts = self._open(self.train)
        return parts if self.eval or parts[0].running_text else shares(parts, held_out=False)

    def _for_training(self, parts: list[Part], labels: tuple[str, ...] = ()) -> Reading:
        make = functools.partial(Reading, self.task, training=True, labels=labels)
        return make(str(self.train), parts, needs_targets=self.task.is_supervised)

    def _for_evaluation(self, labels: tuple[str, ...]) -> Reading:
        parts = self._open(self.eval or self.train)
        make = functools.partial(Reading, self.task, training=False, labels=labels)
        if self.eval:
            return make(self.eval, parts, needs_targets=False)
        parts = parts if parts[0].running_text else shares(parts, held_out=True)
        # A row without a target counts as bad in either share of the file.
        needs_targets = self.task.is_supervised and self.data.skip_bad_rows
        name = f"the tenth of {self.train} that stands in for data.eval"
        return make(name, parts, needs_targets=needs_targets)

    def _scoring_windows(
        self, reading: Reading, encoder: Encoder, vocabulary: Vocabulary
    ) -> EvaluationSet:
        corpus, length = reading.corpus(encoder), self._window_length(encoder.limits)
        start = self._end_of_training(corpus) if self._splits_text else 0
        stop = min(corpus.num_tokens, start + (self.data.eval_limit or corpus.num_tokens) * length)
        windows = ScoringWindows(corpus, start, stop, length, vocabulary.tokenizer.eos_id)
        reading.require_examples(len(windows), corpus.bad_rows)
        examples = self._corrupted(windows, vocabulary, seed=0)
        return EvaluationSet(self.task, examples, skipped=corpus.skipped)

    @property
    def _splits_text(self) -> bool:
        return self.eval is None and self._training_parts[0].running_text

    def _end_of_training(self, corpus: Corpus) -> int:
        return int(corpus.num_tokens * TRAINING_SHARE) if self._splits_text else corpus.num_tokens

    def _window_length(self, limits: Shape) -> int:
        return longest_text(limits) if self.task.objective == "span_corruption" else limits.target

    def _corrupted(self, windows: Examples, vocabulary: Vocabulary, seed: int) -> Examples:
        if self.task.objective != "span_corruption":
            return windows
        if not vocabulary.tokenizer.sentinels:
            raise UserError("span corruption needs sentinel tokens, which this model lacks")
        return CorruptedSpans(windows, vocabulary.tokenizer, seed)
