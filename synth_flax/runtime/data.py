"""The data that a config names: its sources, its vocabulary, and its examples."""

import dataclasses
import functools
import hashlib
import logging
from typing import Any

import numpy as np

from synth_flax.config.run import Config
from synth_flax.data.examples import Examples, TrainingChunks, slices
from synth_flax.data.retrieval import WithRetrieval
from synth_flax.data.token_cache import CACHE_VERSION
from synth_flax.data.tokenizers.building import build_tokenizer
from synth_flax.errors import UserError
from synth_flax.models.networks import Classifier
from synth_flax.tasks.datasets import SyntheticSources, TaskSources, TrainingSet, Vocabulary
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.masking import sentinels_for
from synth_flax.tasks.registry import TASKS, task_names
from synth_flax.tasks.synthetic import SyntheticTask

TOKENIZER_SAMPLE_CHARACTERS = 20_000_000
LENGTH_RATIO_EXAMPLES = 2**13

log = logging.getLogger(__name__)


def task_sources(config: Config) -> list[TaskSources]:
    return [
        SyntheticSources(task, config.data, config.model.embedding_rows)
        if isinstance(task, SyntheticTask)
        else TaskSources(task, config.data)
        for task in (TASKS[name](config.data) for name in task_names(config.task))
    ]


def trained_sources(config: Config) -> list[TaskSources]:
    sources = task_sources(config)
    return [source for source in sources if not source.task.evaluation_only] or sources


def new_vocabulary(config: Config, inherited: Vocabulary | None = None) -> Vocabulary:
    """A new run takes the tokenizer of the model that it starts from, or builds one."""
    if inherited:
        special = config.tokenizer.special_tokens
        tokenizer = inherited.tokenizer.with_options(special_tokens=special, whole_chats=True)
        return Vocabulary(tokenizer, _labels(config, known=inherited.labels))
    sources, labels = trained_sources(config), _labels(config)
    share = TOKENIZER_SAMPLE_CHARACTERS // len(sources)
    tokenizer = build_tokenizer(
        config.tokenizer,
        lambda: (text for source in sources for text in source.sample(share)),
        sentinels_for(config.objectives),
        config.data.cache_dir,
    )
    return Vocabulary(tokenizer, labels)


def _labels(config: Config, known: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The `known` labels of a trained head are kept, as long as the data has no others."""
    if config.architecture is not Classifier:
        return ()
    sources = trained_sources(config)
    labels = {label for source in sources for label in source.labels()}
    if known and labels <= set(known):
        return known
    if len(labels) < 2:
        raise UserError(f"{sources[0].train} needs at least two labels, and has {list(labels)}")
    return tuple(sorted(labels))


def largest_vocabulary(config: Config) -> int:
    """The vocabulary's size, or its upper limit if only the data could tell."""
    if config.tokenizer.kind != "bytes" and config.tokenizer.path is None:
        return config.tokenizer.vocab_size
    return build_tokenizer(config.tokenizer, tuple, sentinels_for(config.objectives)).size


@dataclasses.dataclass(frozen=True)
class Data:
    """Each split is opened once, when it is first needed."""

    config: Config
    vocabulary: Vocabulary

    @functools.cached_property
    def training(self) -> list[TrainingSet]:
        sets = []
        for source in trained_sources(self.config):
            sets.append(source.training_set(self.vocabulary, self.config.limits, self.config.seed))
            log.info(f"{source.task.name}: {source.summary(sets[-1])}")
        return sets

    @functools.cached_property
    def evaluation(self) -> list[EvaluationSet]:
        sources = task_sources(self.config)
        return [source.evaluation_set(self.vocabulary, self.config.limits) for source in sources]

    def examples(self, config: Config) -> list[Examples]:
        """Each task's training examples, with the retrieval rows that this config asks for."""
        tasks = [each.examples for each in self.training]
        if not (share := config.data.retrieval_share):
            return tasks
        tokenizer, window = self.vocabulary.tokenizer, max(config.model.windows("decoder"))
        return [WithRetrieval(each, tokenizer, share, window, config.seed) for each in tasks]

    @property
    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps to notice that its training data has changed."""
        return {"cache_version": CACHE_VERSION, "digests": [data.digest for data in self.training]}

    @property
    def packs_documents(self) -> bool:
        return self.config.data.packing and any(
            source.task.objective == "language_modeling"
            and not isinstance(data.examples, TrainingChunks)
            for source, data in zip(trained_sources(self.config), self.training, strict=True)
        )

    @property
    def mixing_weights(self) -> list[float]:
        """As given, or else in proportion to each task's examples up to a cap, as in T5."""
        given = [source.weight for source in trained_sources(self.config)]
        if any(given):
            return [weight or 1.0 for weight in given]
        return [min(len(data.examples), self.config.data.mixing_cap) for data in self.training]

    def length_ratio(self) -> float:
        """Source tokens for each target token, with the tasks mixed as they are in training.

        The sample ignores the run's seed, so that runs with different seeds get the same ratio.
        """
        means = []
        for data in self.training:
            size = len(data.examples)
            draws = np.random.default_rng(0).choice(size, min(size, LENGTH_RATIO_EXAMPLES), False)
            means.append(data.examples.lengths(draws).clip(1).mean(0))
        source, target = np.average(means, axis=0, weights=self.mixing_weights)
        return float(f"{source / target:.4g}")


def digest_of_tokens(data: EvaluationSet) -> str:
    digest = hashlib.sha256()
    for examples in slices(data.examples, 2**12):
        for pair in examples.read(np.arange(len(examples))):
            for ids in (pair.source, pair.decoder):
                digest.update(np.append(ids, [-1]).astype(np.int32).tobytes())
    return digest.hexdigest()[:12]
