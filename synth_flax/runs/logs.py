"""What a run reports: `metrics.jsonl` and TensorBoard."""

import json
import logging
import math
import os
from collections.abc import Iterator

from etils import epath

from synth_flax import files
from synth_flax.runs.checkpoints import place_aside
from synth_flax.tasks.task import Metrics

LOG = "metrics.jsonl"

log = logging.getLogger(__name__)


def finite(metrics: Metrics) -> dict[str, float | str | None]:
    """For strict JSON, in which an infinite perplexity is null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in metrics.items()
    }


def to_json(metrics: Metrics) -> str:
    return json.dumps(finite(metrics))


def read_log(workdir: epath.Path) -> list[Metrics]:
    return [row for row in _rows(workdir / LOG) if row is not None]


def _rows(path: epath.Path) -> Iterator[Metrics | None]:
    """None for a line that is no row, as a power cut can leave."""
    content = path.read_bytes() if path.exists() else b""
    # What follows the last newline is empty, or was torn by a crash.
    for line in content.split(b"\n")[:-1]:
        try:
            row = json.loads(line)
            yield row | {"step": int(row["step"])}
        except (ValueError, KeyError, TypeError):
            yield None


class MetricsLog:
    """Opening it forgets the rows after `resumed_step`, whose steps are about to be run again."""

    def __init__(self, workdir: epath.Path, resumed_step: int | None) -> None:
        from tensorboardX import SummaryWriter  # Slow to import.

        self._path = workdir / LOG
        if None in _rows(self._path):
            copy = place_aside(workdir, LOG)
            self._path.copy(copy)
            log.warning(f"dropped the unreadable lines of {self._path}; it is kept whole in {copy}")
        last = -1 if resumed_step is None else resumed_step
        self._lines = [to_json(row) for row in read_log(workdir) if int(row["step"]) <= last]
        self._rewrite()
        self._board = SummaryWriter(os.fspath(workdir / "tensorboard"), purge_step=last + 1)

    def write(self, step: int, metrics: Metrics) -> None:
        self._lines.append(to_json({"step": step, **metrics}))
        if files.is_remote(self._path):  # A bucket's objects cannot be appended to.
            self._rewrite()
        else:
            with self._path.open("a") as file:
                file.write(self._lines[-1] + "\n")
        for key, value in metrics.items():
            if not isinstance(value, str) and math.isfinite(value):
                self._board.add_scalar(key, value, step)

    def close(self) -> None:
        self._board.close()

    def _rewrite(self) -> None:
        files.write_whole(self._path, "".join(line + "\n" for line in self._lines).encode())
