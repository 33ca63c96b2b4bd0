"""A run's folder: what it may go on from, and what is saved in it."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import yaml
from etils import epath

from synth_flax import files
from synth_flax.checkpoints.store import Checkpoint, CheckpointWriter, latest_checkpoint
from synth_flax.errors import UserError
from synth_flax.parallel.hosts import from_every_host, is_lead_host
from synth_flax.settings.schema import flatten
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.tasks.task import Metrics
from synth_flax.training.config import Config
from synth_flax.training.configuring import differences, saved_config, to_record
from synth_flax.training.logs import MetricsLog
from synth_flax.training.meter import diverged
from synth_flax.training.state import TrainState

SHARING_PATIENCE_SECONDS = 15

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
    if checkpoint is None:
        return None
    changes = differences(saved_config(checkpoint), config, FIXED_FOR_A_RUN)
    before, now = flatten(checkpoint.record["config"]), flatten(to_record(config))
    # The run has its own copy of what these gave it, so they may be left out, but not changed.
    for key in ("init_from", "tokenizer.path"):
        if now[key] not in (None, before[key]):
            changes.append(f"{key} was {before[key]} and is now {now[key]}")
    if changes:
        raise UserError(
            f"cannot resume {config.workdir}: {'; '.join(changes)}. Set another workdir"
        )
    return checkpoint


class RunFolder:
    """Every host saves its shards; the lead host alone writes the rest."""

    def __init__(self, config: Config, vocabulary: Vocabulary, data: dict[str, Any]) -> None:
        self.path = files.absolute(config.workdir)
        self._config = config
        self._record = {
            "config": to_record(config),
            "tokenizer": vocabulary.tokenizer.to_json(),
            "labels": list(vocabulary.labels),
            "data": data,
        }

    @contextlib.contextmanager
    def opened(self, resumed: Checkpoint | None) -> Iterator[None]:
        if resumed and resumed.record["data"] != self._record["data"]:
            raise UserError(
                f"cannot resume {self._config.workdir}: its training data has changed, or the part "
                "that is held out. Put it back, or fine-tune with init_from in another workdir"
            )
        with contextlib.ExitStack() as stack:
            self._claim(resumed, stack)
            self._log = self._best_writer = None
            if is_lead_host() and (resumed is None or resumed.step < self._config.train.steps):
                text = yaml.safe_dump(self._record["config"], sort_keys=False, allow_unicode=True)
                files.write_whole(self.path / "config.yaml", text.encode())
                self._log = MetricsLog(self.path, resumed.step if resumed else None)
                stack.callback(self._log.close)
            self._writer = CheckpointWriter(self.path, self._config.train.keep_checkpoints)
            stack.callback(self._writer.close)
            if self._config.train.keep_best:
                best = latest_checkpoint(self.path / "best") if resumed else None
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
        sign = -1 if name.endswith(("loss", "perplexity")) else 1
        best = self._best_metrics.get(name)
        if best is None or sign * float(metrics[name]) > sign * best:
            self._best_metrics = metrics
            self._writer.wait()
            record = {**self._record, "metrics": metrics}
            self._best_writer.save(step, record, variables=state.variables)
            # Whole before the run's own checkpoint passes this step, after which it cannot recur.
            self._best_writer.wait()

    def _claim(self, resumed: Checkpoint | None, stack: contextlib.ExitStack) -> None:
        """Makes sure, on every host, that the folder is this run's alone and that all see it."""
        marker, ticket = self.path / ".hosts", 0
        if is_lead_host() and self._lock(stack) and latest_checkpoint(self.path) == resumed:
            ticket = 1 + secrets.randbelow(2**30)
            if jax.process_count() > 1:
                marker.write_text(str(ticket))
        ticket = from_every_host(ticket)[0]
        if not ticket:
            raise UserError(f"another run is using {self._config.workdir}; set another workdir")
        if jax.process_count() > 1 and not all(from_every_host(_appears(marker, str(ticket)))):
            raise UserError(f"workdir {self._config.workdir} must be a folder that all hosts share")

    def _lock(self, stack: contextlib.ExitStack) -> bool:
        """The system releases the lock however the process ends. Buckets have no locks."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            if not files.is_remote(self.path):
                stack.enter_context(filelock.FileLock(os.fspath(self.path / ".lock"), timeout=0))
        except filelock.Timeout:
            return False
        return True


def _appears(path: epath.Path, text: str) -> bool:
    """A network's file system may show another host's write late."""
    for _ in range(SHARING_PATIENCE_SECONDS):
        with contextlib.suppress(OSError):
            if path.read_text() == text:
                return True
        time.sleep(1)
    return False


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
