"""Gets a config's data ready ahead of training, on a machine that needs no accelerator."""

from synth_flax.checkpoints.store import latest_checkpoint, require_checkpoint
from synth_flax.data.sources.tfds import TFDS_PREFIX
from synth_flax.data.sources.tfds_prepare import prepare_tfds
from synth_flax.training import experiment
from synth_flax.training.config import Config


def prepare_data(config: Config) -> None:
    sources = experiment.task_sources(config)
    for name in sorted(
        {name for source in sources for name in (source.train, source.eval) if name}
    ):
        if name.startswith(TFDS_PREFIX):
            prepare_tfds(name)
    origin = latest_checkpoint(config.workdir)
    if origin is None and config.init_from:
        origin = require_checkpoint(config.init_from)
    vocabulary = experiment.vocabulary_for(config, origin)
    experiment.training_sets(config, vocabulary)
    for source in sources:
        source.evaluation_set(vocabulary, config.limits)
