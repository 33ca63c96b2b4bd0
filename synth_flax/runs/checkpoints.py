"""The checkpoints of a run folder, through Orbax.

`checkpoints/STEP/` holds the trees `variables` and, once there is training to resume, `optimizer`;
and `run`, a JSON record of all else. Orbax renames a checkpoint into place once it is whole.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from synth_flax import files
from synth_flax.errors import UserError
from synth_flax.runs.saved import (
    FORMAT_VERSION,
    Damaged,
    SavedModel,
    read_record,
    report_damage,
    unreadable,
)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Checkpoint(SavedModel):
    @property
    def is_start(self) -> bool:
        """Whether it has only the weights to begin from, as `convert` leaves them."""
        return "data" not in self.record

    def restore(self, name: str, target: Any) -> Any:
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                tree = checkpointer.restore(self.path / name, target)
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise unreadable(self.path, error) from error
        # TensorStore checks its index, but not the arrays' bytes.
        expected = self.record.get("checksums", {}).get(name)
        if expected is not None and expected != int(checksum(tree)):
            raise Damaged(self.path, f"the checksum of its {name} is wrong")
        return tree

    def earlier(self) -> "Checkpoint | None":
        return latest_checkpoint(self.path.parent.parent, before=self.step)


@jax.jit
def checksum(tree: Any) -> jax.Array:
    """The sum of all 32-bit words, which is the same in any order and so on any mesh."""
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(tree))
    return sum((leaf.sum(dtype=jnp.uint32) for leaf in words), jnp.uint32(0))


def checkpoint_at(path: epath.Path) -> Checkpoint:
    return Checkpoint(path, int(path.name), read_record(path / "run" / "metadata", path))


def latest_checkpoint(folder: epath.PathLike, before: float = math.inf) -> Checkpoint | None:
    """Writes nothing and touches no device, so it may come before the hosts have joined."""
    paths = [path for path in _step_folders(files.absolute(folder)) if int(path.name) < before]
    for path in paths:
        try:
            return checkpoint_at(path)
        except Damaged as damage:
            if path == paths[-1]:
                raise
            report_damage(str(damage))
    return None


def set_aside_after(folder: epath.Path, step: int) -> None:
    """Moves the checkpoints that a run passed over to where no save replaces them."""
    for path in _step_folders(folder):
        if int(path.name) > step:
            place = place_aside(folder, path.name)
            path.rename(place)
            log.warning(f"moved {path} to {place}")


def place_aside(folder: epath.Path, name: str) -> epath.Path:
    """An unused path in the folder's `damaged/`."""
    (folder / "damaged").mkdir(exist_ok=True)
    places = (folder / "damaged" / f"{name}.{copy}" for copy in itertools.count(1))
    return next(place for place in places if not place.exists())


def _step_folders(folder: epath.Path) -> list[epath.Path]:
    """The newest first."""
    directory = folder / "checkpoints"
    paths = directory.iterdir() if directory.is_dir() else []
    saved = [p for p in paths if p.name.isdecimal() and ocp.utils.is_checkpoint_finalized(p)]
    return sorted(saved, key=lambda path: int(path.name), reverse=True)


class CheckpointWriter:
    """Saves in the background. An old checkpoint goes only after a newer one is whole."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder / "checkpoints", options=options)

    def save(self, step: int, record: dict[str, Any], **trees: Any) -> None:
        self.wait()
        if step in self._manager.all_steps():
            return
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        checksums = {name: int(checksum(tree)) for name, tree in trees.items()}
        record = {"format_version": FORMAT_VERSION, **record, "checksums": checksums}
        run = ocp.args.JsonSave(record)
        with self._failures_explained():
            self._manager.save(step, args=ocp.args.Composite(run=run, **items), force=True)

    def wait(self) -> None:
        with self._failures_explained():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._failures_explained():
            self._manager.close()

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore's are ValueErrors.
            cause = str(error).partition(" [source locations")[0][:600]
            raise UserError(
                f"could not save to {self._manager.directory} ({cause}). Earlier checkpoints are "
                "whole; if the disk is full, make room and run the same command again"
            ) from error
