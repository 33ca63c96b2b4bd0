"""The checkpoints of a run folder.

`checkpoints/STEP/` holds the trees `variables` and `optimizer`, and `run`, a JSON record of all
else that is needed to open it. Orbax renames a checkpoint into place once it is whole.
"""

import dataclasses
import json
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from synth_flax import files
from synth_flax.errors import UserError

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: epath.Path
    step: int
    record: dict[str, Any]

    def restore(self, name: str, target: Any) -> Any:
        """Reads a tree straight into the shardings of `target`, whatever it was saved from."""
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                return checkpointer.restore(self.path / name, target)
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise _unreadable(self.path, error) from error


def latest_checkpoint(folder: epath.PathLike) -> Checkpoint | None:
    """Writes nothing and touches no device, so it may come before the hosts have joined."""
    directory = files.absolute(folder) / "checkpoints"
    paths = directory.iterdir() if directory.is_dir() else []
    steps = [
        int(p.name) for p in paths if p.name.isdigit() and ocp.utils.is_checkpoint_finalized(p)
    ]
    if not steps:
        return None
    path = directory / str(max(steps))
    try:
        record = json.loads((path / "run" / "metadata").read_text())
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} is in format version {record['format_version']}, and this synth_flax reads "
            f"up to {FORMAT_VERSION}; upgrade synth_flax"
        )
    return Checkpoint(path, max(steps), record)


def require_checkpoint(folder: epath.PathLike) -> Checkpoint:
    checkpoint = latest_checkpoint(folder)
    if checkpoint is None:
        raise UserError(f"{folder} is not a run: it has no checkpoint")
    return checkpoint


class CheckpointWriter:
    """Saves in the background. An old checkpoint goes only after a newer one is whole."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder / "checkpoints", options=options)

    def save(self, step: int, record: dict[str, Any], **trees: Any) -> None:
        if step in self._manager.all_steps():
            return
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        run = ocp.args.JsonSave({"format_version": FORMAT_VERSION, **record})
        self._manager.save(step, args=ocp.args.Composite(run=run, **items), force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def close(self) -> None:
        self._manager.close()


def _unreadable(path: epath.Path, error: Exception) -> UserError:
    cause = str(error).partition("\n")[0][:200]
    return UserError(f"cannot read {path} ({cause}); move it away to use the checkpoint before it")
