"""A run's folder: its lock, its config, its log, its checkpoints and the best of them."""

import contextlib
import logging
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
from synth_flax.config.records import is_finished
from synth_flax.config.run import Config
from synth_flax.errors import UserError
from synth_flax.parallel.hosts import from_every_host, is_lead_host
from synth_flax.runs.checkpoints import (
    Checkpoint,
    CheckpointWriter,
    checksum,
    latest_checkpoint,
    set_aside_after,
)
from synth_flax.runs.logs import LOG, MetricsLog
from synth_flax.runs.saved import Damaged
from synth_flax.tasks.task import Metrics
from synth_flax.training.loop import diverged
from synth_flax.training.step import TrainState

SHARING_PATIENCE_SECONDS = 15
LOCK, MARKER = ".lock", ".hosts"
RUN_FILES = ("checkpoints", "best", "damaged", "config.yaml", "tensorboard", LOG, LOCK, MARKER)
log = logging.getLogger(__name__)
_IN_EVERY_FULL_CONFIG = {"task", "workdir", "seed", "init_from", "model", "parallel", "decode"}


@contextlib.contextmanager
def claimed(workdir: str, newest: Checkpoint | None) -> Iterator[None]:
    """Makes sure, on every host, that the folder is this run's alone and that all see it."""
    path, ticket = files.absolute(workdir), 0
    with contextlib.ExitStack() as stack:
        if is_lead_host() and _lock(path, stack) and latest_checkpoint(path) == newest:
            ticket = 1 + secrets.randbelow(2**30)
            if jax.process_count() > 1:
                (path / MARKER).write_text(str(ticket))
        ticket = from_every_host(ticket)[0]
        if not ticket:
            raise UserError(f"another run is using {workdir}; set another workdir")
        if jax.process_count() > 1 and not all(from_every_host(_appears(path / MARKER, ticket))):
            raise UserError(f"workdir {workdir} must be a folder that all hosts share")
        yield


def require_replaceable(path: epath.Path, overwrite: bool) -> None:
    """The folder must be empty or, with `overwrite`, a local run that nothing is using."""
    can_swap = not files.is_remote(path) and jax.process_count() == 1
    files.require_free(path, overwrite, RUN_FILES if can_swap else ())
    with contextlib.ExitStack() as stack:
        if (path / LOCK).exists() and not _lock(path, stack):
            raise UserError(f"another run is using {path}; choose another folder")


def _lock(folder: epath.Path, stack: contextlib.ExitStack) -> bool:
    """The system releases the lock however the process ends. Buckets have no locks."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if not files.is_remote(folder):
            stack.enter_context(filelock.FileLock(os.fspath(folder / LOCK), timeout=0))
    except filelock.Timeout:
        return False
    return True


def _appears(path: epath.Path, ticket: int) -> bool:
    """A network's file system may show another host's write late."""
    for _ in range(SHARING_PATIENCE_SECONDS):
        with contextlib.suppress(OSError):
            if path.read_text() == str(ticket):
                return True
        time.sleep(1)
    return False


class RunFolder:
    """Every host saves its shards; the lead host alone writes the rest."""

    def __init__(self, config: Config, record: dict[str, Any]) -> None:
        self.path = files.absolute(config.workdir)
        self._config = config
        self._record = record

    def check_data(self, resumed: Checkpoint | None) -> None:
        if resumed and not resumed.is_start and resumed.record["data"] != self._record["data"]:
            raise UserError(
                f"cannot resume {self._config.workdir}: its training data has changed, or the part "
                "that is held out. Put it back, or fine-tune with init_from in another workdir"
            )

    @contextlib.contextmanager
    def opened(self, resumed: Checkpoint | None, state: TrainState) -> Iterator[None]:
        """`resumed` is the checkpoint that `state` came from; any later one was damaged."""
        self._check_teacher(resumed, state)
        if resumed and is_lead_host():
            set_aside_after(self.path, resumed.step)
            _set_aside_if_damaged(self.path / "best")
        elif is_lead_host() and self._config.train.keep_best:
            # Left by a run that died before its first checkpoint, and that may be another model.
            set_aside_after(self.path / "best", step=-1)
        from_every_host(0)  # No host lists the checkpoints before that is done.
        with contextlib.ExitStack() as stack:
            self._log = self._best_writer = None
            if is_lead_host() and not is_finished(resumed, self._config):
                _write_config(self.path / "config.yaml", self._record["config"])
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
        name = self._config.train.best_metric
        if name is None or self._best_writer is None:
            return
        sign = -1 if self._config.train.best_is_a_loss else 1
        best = self._best_metrics.get(name)
        if best is None or sign * float(metrics[name]) > sign * best:
            self._best_metrics = metrics
            self._writer.wait()
            record = {**self._record, "metrics": metrics}
            self._best_writer.save(step, record, variables=state.variables)
            # Whole before the run's own checkpoint passes this step, after which it cannot recur.
            self._best_writer.wait()

    def _check_teacher(self, resumed: Checkpoint | None, state: TrainState) -> None:
        if state.teacher is None:
            if resumed and "teacher" in resumed.record and not is_finished(resumed, self._config):
                log.warning("this run had a distill.teacher, and now goes on without one")
            return
        self._record["teacher"] = now = int(checksum(state.teacher))
        if resumed and resumed.record.get("teacher", now) != now:
            raise UserError(
                f"cannot resume {self._config.workdir}: the weights of its teacher, "
                f"{self._config.distill.teacher}, have changed. Set distill.teacher=null to go on "
                "without one"
            )


def _write_config(path: epath.Path, config: dict[str, Any]) -> None:
    if path.exists() and not _is_as_a_run_writes_it(path.read_bytes()):
        log.warning(f"{path} is your own, so it is kept; the checkpoints have the full config")
    else:
        files.write_whole(path, _as_yaml(config))


def _is_as_a_run_writes_it(content: bytes) -> bool:
    try:
        config = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError):
        return False
    is_full = isinstance(config, dict) and config.keys() >= _IN_EVERY_FULL_CONFIG
    return is_full and content == _as_yaml(config)


def _as_yaml(config: dict[str, Any]) -> bytes:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()


def _set_aside_if_damaged(folder: epath.Path) -> None:
    try:
        latest_checkpoint(folder)
    except Damaged as damage:
        log.warning(damage)
        set_aside_after(folder, step=-1)


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
