"""A run's folder: what it may go on from, and what is saved in it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import yaml

from synth_flax import files
from synth_flax.checkpoints.store import Checkpoint, CheckpointWriter, latest_checkpoint
from synth_flax.errors import UserError, require_known
from synth_flax.parallel.hosts import is_lead_host
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.tasks.task import Metrics
from synth_flax.training.config import Config
from synth_flax.training.configuring import differences, saved_config, to_record
from synth_flax.training.logs import MetricsLog
from synth_flax.training.meter import diverged
from synth_flax.training.state import TrainState

# Besides the architecture, these decide the order of the data or the optimizer's state.
FIXED_FOR_A_RUN = (
    "task",
    "seed",
    "train.batch_size",
    "train.freeze",
    "optimizer.name",
    "data.buckets",
    "data.packing",
    "data.mixing_cap",
    "data.tasks.*.weight",
)


def checkpoint_to_resume(config: Config) -> Checkpoint | None:
    checkpoint = latest_checkpoint(config.workdir)
    if checkpoint and (changes := differences(saved_config(checkpoint), config, FIXED_FOR_A_RUN)):
        raise UserError(
            f"cannot resume {config.workdir}: {'; '.join(changes)}. Set another workdir"
        )
    return checkpoint


class RunFolder:
    """Every host saves its shards; the lead host alone writes the rest."""

    def __init__(self, config: Config, vocabulary: Vocabulary, digests: list[str]) -> None:
        self.path = files.absolute(config.workdir)
        self._config = config
        self._record = {
            "config": to_record(config),
            "tokenizer": vocabulary.tokenizer.to_json(),
            "labels": list(vocabulary.labels),
            "data_digests": digests,
        }

    @contextlib.contextmanager
    def opened(self, resumed: Checkpoint | None) -> Iterator[None]:
        if resumed and resumed.record["data_digests"] != self._record["data_digests"]:
            raise UserError(
                f"cannot resume {self._config.workdir}: its training data has changed. "
                "Put the data back, or start from it with init_from and another workdir"
            )
        with contextlib.ExitStack() as stack:
            self._log = self._best_writer = None
            if is_lead_host():
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._locked(resumed))
                text = yaml.safe_dump(self._record["config"], sort_keys=False, allow_unicode=True)
                files.write_whole(self.path / "config.yaml", text.encode())
                self._log = MetricsLog(self.path, resumed.step if resumed else None)
                stack.callback(self._log.close)
            self._writer = CheckpointWriter(self.path, self._config.train.keep_checkpoints)
            stack.callback(self._writer.close)
            if self._config.train.keep_best:
                best = latest_checkpoint(self.path / "best")
                self._best_metrics = best.record["metrics"] if best else {}
                self._best_writer = CheckpointWriter(self.path / "best", keep=1)
                stack.callback(self._best_writer.close)
            yield

    def log(self, step: int, row: Metrics) -> None:
        if self._log is not None:
            self._log.write(step, row)

    def save(self, step: int, state: TrainState, place: dict[str, int]) -> None:
        if not _all_finite(state):
            raise diverged(step, "the update overflowed the weights")
        record = {**self._record, "data_place": place}
        self._writer.save(step, record, variables=state.variables, optimizer=state.optimizer)

    def save_if_best(self, step: int, state: TrainState, metrics: Metrics) -> None:
        name = self._config.train.keep_best
        if name is None or self._best_writer is None:
            return
        name = name.removeprefix("eval/")
        require_known(
            "metric in train.keep_best",
            name,
            [k for k, v in metrics.items() if isinstance(v, float)],
        )
        sign = -1 if name.endswith(("loss", "perplexity")) else 1
        best = self._best_metrics.get(name)
        if best is None or sign * float(metrics[name]) > sign * best:
            self._best_metrics = metrics
            self._writer.wait()
            record = {**self._record, "metrics": metrics}
            self._best_writer.save(step, record, variables=state.variables)
            # Whole before the run's own checkpoint passes this step, after which it cannot recur.
            self._best_writer.wait()

    @contextlib.contextmanager
    def _locked(self, resumed: Checkpoint | None) -> Iterator[None]:
        """The system releases the lock however the process ends. Buckets have no locks."""
        busy = UserError(f"another run is using {self._config.workdir}; set another workdir")
        with contextlib.ExitStack() as stack:
            if not files.is_remote(self.path):
                try:
                    stack.enter_context(
                        filelock.FileLock(os.fspath(self.path / ".lock"), timeout=0)
                    )
                except filelock.Timeout:
                    raise busy from None
            if latest_checkpoint(self.path) != resumed:
                raise busy
            yield


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
