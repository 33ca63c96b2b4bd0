"""What a config stands for: its vocabulary, data, network and step."""

import logging
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from synth_flax.checkpoints.store import Checkpoint
from synth_flax.data.preparation import CACHE_VERSION
from synth_flax.data.tokenizers import build_tokenizer, tokenizer_from_json
from synth_flax.errors import UserError
from synth_flax.models.classifier import Classifier
from synth_flax.parallel.mesh import batch_shards
from synth_flax.tasks.datasets import TaskSources, TrainingSet, Vocabulary
from synth_flax.tasks.registry import TASKS, task_names
from synth_flax.tasks.span_masking import SENTINELS
from synth_flax.training.config import Config
from synth_flax.training.optimizer import Optimizer
from synth_flax.training.step import TrainStep

TOKENIZER_SAMPLE_CHARACTERS = 20_000_000

log = logging.getLogger(__name__)


def task_sources(config: Config) -> list[TaskSources]:
    return [TaskSources(TASKS[name](config.data), config.data) for name in task_names(config.task)]


def trained_sources(config: Config) -> list[TaskSources]:
    sources = task_sources(config)
    return [source for source in sources if not source.task.evaluation_only] or sources


def vocabulary_for(config: Config, origin: Checkpoint | None) -> Vocabulary:
    """That of the checkpoint that a run starts from, or else a new one made from its data."""
    if origin is not None:
        record = origin.record
        return Vocabulary(tokenizer_from_json(record["tokenizer"]), tuple(record["labels"]))
    sources = trained_sources(config)
    labels: tuple[str, ...] = ()
    if config.architecture is Classifier:
        labels = tuple(sorted({label for source in sources for label in source.labels()}))
        if len(labels) < 2:
            raise UserError(f"{sources[0].train} needs at least two labels, and has {list(labels)}")
    share = TOKENIZER_SAMPLE_CHARACTERS // len(sources)
    tokenizer = build_tokenizer(
        config.tokenizer,
        lambda: (text for source in sources for text in source.sample(share)),
        _sentinels(config),
    )
    return Vocabulary(tokenizer, labels)


def largest_vocabulary(config: Config) -> int:
    """The vocabulary's size, or its upper limit if only the data could tell."""
    if config.tokenizer.kind == "sentencepiece" and config.tokenizer.path is None:
        return config.tokenizer.vocab_size
    return build_tokenizer(config.tokenizer, tuple, _sentinels(config)).size


def _sentinels(config: Config) -> int:
    return SENTINELS if "span_corruption" in config.objectives else 0


def training_sets(config: Config, vocabulary: Vocabulary) -> list[TrainingSet]:
    sets = []
    for source in trained_sources(config):
        examples, corpus = source.training_set(vocabulary, config.limits, config.seed)
        cut = f"; {corpus.truncated:,} were truncated" if corpus.truncated else ""
        log.info(f"{source.task.name}: {len(examples):,} training examples{cut}")
        sets.append(TrainingSet(examples, corpus))
    return sets


def data_record(sets: Sequence[TrainingSet]) -> dict[str, Any]:
    """What a checkpoint keeps to notice that its training data has changed."""
    return {"cache_version": CACHE_VERSION, "digests": [data.digest for data in sets]}


def mixing_weights(config: Config, sets: Sequence[TrainingSet]) -> list[float]:
    """As given, or else in proportion to each task's examples up to a cap, as in T5."""
    given = [source.weight for source in trained_sources(config)]
    if any(given):
        return [weight or 1.0 for weight in given]
    return [min(len(data.examples), config.data.mixing_cap) for data in sets]


def build_step(config: Config, vocab_size: int, num_classes: int) -> TrainStep:
    train = config.train
    network = config.architecture(config.model, vocab_size, num_classes)
    optimizer = Optimizer(config.optimizer, train.steps, train.freeze)
    return TrainStep(network, optimizer, config.seed, train.accumulation, train.label_smoothing)


def check_mesh(config: Config, mesh: Mesh) -> None:
    train, shards = config.train, batch_shards(mesh)
    if train.batch_size % (multiple := shards * train.accumulation):
        raise UserError(
            f"train.batch_size {train.batch_size} must be a multiple of {multiple}: "
            f"{shards} devices share its rows, times train.accumulation {train.accumulation}"
        )
    if config.model.num_heads % config.parallel.tensor:
        raise UserError(
            f"parallel.tensor {config.parallel.tensor} does not divide "
            f"model.num_heads {config.model.num_heads}"
        )
    platform = mesh.devices.flat[0].platform
    if (needed := {"pallas": "tpu", "cudnn": "gpu"}.get(config.model.kernel, platform)) != platform:
        raise UserError(f"model.kernel={config.model.kernel} needs a {needed.upper()}")
