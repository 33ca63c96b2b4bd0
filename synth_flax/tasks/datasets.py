"""A task and its sources, turned into the examples that training and evaluation read."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from synth_flax import files
from synth_flax.data.config import DataConfig, TaskData
from synth_flax.data.corpus import Corpus
from synth_flax.data.encoding import Encoder, Shape, Text
from synth_flax.data.examples import Examples, PairList, ScoringWindows, TrainingWindows
from synth_flax.data.preparation import prepare_corpus
from synth_flax.data.records import Part, Record
from synth_flax.data.sources.resolve import open_source
from synth_flax.data.tokenizers import Tokenizer
from synth_flax.errors import UserError
from synth_flax.tasks.span_masking import CorruptedSpans, longest_text
from synth_flax.tasks.task import Example, Task
from synth_flax.tasks.word_count import count_words

TRAINING_SHARE = 0.9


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


class EvaluationSet(NamedTuple):
    """`texts` are the examples as the task made them, where it has predictions to score."""

    task: Task
    examples: Examples
    texts: Sequence[Example] = ()
    truncated: int = 0
    words: int = 0

    @property
    def is_unlabelled(self) -> bool:
        return bool(self.texts) and all(text.target is None for text in self.texts)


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
        parts = self._training_parts
        encoder = self.encoder(vocabulary, limits, parts[0].running_text)
        corpus = self._prepare(parts, encoder, training=True)
        if not encoder.is_stream:
            return TrainingSet(self._not_empty(corpus, self.train), corpus)
        stop, length = self._end_of_training(corpus), self._window_length(limits)
        if stop <= length:
            raise UserError(
                f"{self.train} has {stop} tokens to train on, too few for one sequence of "
                f"{length + 1}; add text, or lower model.max_length"
            )
        windows = TrainingWindows(corpus, stop, length, seed)
        return TrainingSet(self._corrupted(windows, vocabulary, seed), corpus)

    def evaluation_set(self, vocabulary: Vocabulary, limits: Shape) -> EvaluationSet:
        parts, limit = self._evaluation_parts, self.data.eval_limit
        encoder = self.encoder(vocabulary, limits, parts[0].running_text)
        origin = self.eval or f"with no data.eval, the held-out tenth of {self.train}"
        if encoder.is_stream:
            corpus, length = self._prepare(parts, encoder, False), self._window_length(limits)
            start = self._end_of_training(corpus) if self._splits_text else 0
            stop = min(corpus.num_tokens, start + (limit or corpus.num_tokens) * length)
            windows = ScoringWindows(corpus, start, stop, length, vocabulary.tokenizer.eos_id)
            examples = self._corrupted(self._not_empty(windows, origin), vocabulary, seed=0)
            return EvaluationSet(self.task, examples, words=self._words(examples, vocabulary))
        everything = (self._examples(part, False, vocabulary.labels) for part in parts)
        texts = list(itertools.islice(itertools.chain.from_iterable(everything), limit))
        pairs, truncated = encoder([(text.source, text.target) for text in texts])
        examples = self._not_empty(PairList(pairs), origin)
        if encoder.form == "pieces":
            return EvaluationSet(self.task, examples, words=self._words(examples, vocabulary))
        return EvaluationSet(self.task, examples, texts, truncated)

    def _words(self, examples: Examples, vocabulary: Vocabulary) -> int:
        is_language_model = self.task.objective == "language_modeling"
        return count_words(examples, vocabulary.tokenizer) if is_language_model else 0

    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, those of the held-out tenth included."""
        parts = self._open(self.train)
        names = {example.target for part in parts for example in self._examples(part, True)}
        return tuple(sorted(name for name in names if name is not None))

    def sample(self, characters: int) -> Iterator[str]:
        """About that much training text, from the start of every part, to train a tokenizer on."""
        parts, texts = self._training_parts, []
        for part in parts:
            room = characters // len(parts)
            for example in self._examples(part, training=True):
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
        return make(
            "pieces" if self.data.packing and objective == "language_modeling" else "documents"
        )

    def _open(self, source: str | None) -> list[Part]:
        if source is None:
            raise UserError(f"task '{self.task.name}' has no data; set data.train")
        return open_source(source, self.task.layout, self.data)

    @functools.cached_property
    def _training_parts(self) -> list[Part]:
        parts = self._open(self.train)
        return parts if self.eval or parts[0].running_text else _shares(parts, held_out=False)

    @property
    def _evaluation_parts(self) -> list[Part]:
        parts = self._open(self.eval or self.train)
        return parts if self.eval or parts[0].running_text else _shares(parts, held_out=True)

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

    def _examples(
        self, part: Part, training: bool, labels: Sequence[str] = ()
    ) -> Iterator[Example]:
        supervised = self.task.objective in ("text_to_text", "classification")
        for record in part.read():
            for example in self.task.examples(record, training):
                if example.target is None:
                    if training and supervised:
                        raise UserError(f"{record.origin}: no {self.task.target_field} to train on")
                elif labels and example.target not in labels:
                    raise UserError(
                        f"{record.origin}: the label {example.target!r} was not seen in training, "
                        f"which had {', '.join(labels)}"
                    )
                yield example

    def _prepare(self, parts: list[Part], encoder: Encoder, training: bool) -> Corpus:
        def read(part: Part) -> Iterator[Text]:
            examples = self._examples(part, training, encoder.labels)
            return ((example.source, example.target) for example in examples)

        recipe = repr((self.task.name, self.task.layout))
        cache = files.absolute(self.data.cache_dir or files.cache_root())
        return prepare_corpus(parts, read, encoder, recipe, cache)

    @staticmethod
    def _not_empty(examples: Examples, origin: str | None) -> Examples:
        if not len(examples):
            raise UserError(f"{origin} has no examples")
        return examples


def _shares(parts: Sequence[Part], held_out: bool) -> list[Part]:
    """One record of every ten, or the other nine. Its place varies, as labels may alternate."""

    def read(part: Part, first: int) -> Iterator[Record]:
        # Counting from the part's own number also splits files of one record each.
        for number, record in enumerate(part.read(), first):
            decade, place = divmod(number, 10)
            if (place == (7 * decade + 1) % 10) == held_out:
                yield record

    return [
        Part(f"{part.identity} {first} held_out={held_out}", functools.partial(read, part, first))
        for first, part in enumerate(parts)
    ]
