"""What a checkpoint, an export and an imported model have in common."""

import dataclasses
import functools
import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from synth_flax.errors import UserError

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


# TensorStore's and JAX's words for a fault of the machine, and not of the files.
_MACHINE_FAULTS = re.compile(
    "RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED"
)


class Unreadable(UserError):
    def __init__(self, path: epath.Path, cause: object) -> None:
        first_line = str(cause).partition("\n")[0][:200]
        super().__init__(f"cannot read {path} ({first_line})")


class Damaged(Unreadable):
    """The fault is in the files, so trying again will not help."""


def unreadable(path: epath.Path, error: Exception) -> Unreadable:
    is_missing = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    of_system = isinstance(error, MemoryError | OSError) and not is_missing
    return (Unreadable if of_system or _MACHINE_FAULTS.search(str(error)) else Damaged)(path, error)


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """`record` has the `config`, the `tokenizer` and the `labels`."""

    path: epath.Path
    step: int
    record: dict[str, Any]

    @property
    def lineage(self) -> dict[str, Any]:
        """Its `base_model` on the Hub, and the `conversion` that began its run, if it has them."""
        return dict(self.record.get("lineage", {}))

    def restore(self, name: str, target: Any) -> Any:
        """Reads a tree straight into the shardings of `target`, whatever it was saved from."""
        raise NotImplementedError

    def earlier(self) -> Self | None:
        """What to use instead, if this one is damaged."""
        return None


@dataclasses.dataclass(frozen=True)
class NamedArrays(SavedModel):
    """Variables alone. `read` gives them by paths such as `params/embedding/tokens`."""

    read: Callable[[], Mapping[str, np.ndarray]]

    def restore(self, name: str, target: Any) -> Any:
        arrays, wanted = self.read(), flatten_dict(target, sep="/")
        for path in sorted(arrays.keys() | wanted.keys()):
            found = arrays[path].shape if path in arrays else None
            needed = wanted[path].shape if path in wanted else None
            if found != needed:
                raise Damaged(self.path, f"{path} is {found}, where its config needs {needed}")

        def place(array: np.ndarray, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.make_array_from_callback(
                leaf.shape, leaf.sharding, lambda index: np.asarray(array[index], leaf.dtype)
            )

        return unflatten_dict({path: place(arrays[path], wanted[path]) for path in wanted}, sep="/")


def read_record(file: epath.Path, owner: epath.Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(file.read_bytes())
        version = int(record["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(owner, error) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{owner} is in format version {version}, and this synth_flax reads "
            f"up to {FORMAT_VERSION}; upgrade synth_flax"
        )
    if not isinstance(record.get("config"), dict):
        raise Damaged(owner, f"{file.name} has no config")
    return record


Saved = TypeVar("Saved", bound=SavedModel)
Result = TypeVar("Result")


def newest_whole(saved: Saved, read: Callable[[Saved], Result]) -> tuple[Saved, Result]:
    """Reads `saved` or, if that proves damaged, the latest whole checkpoint before it."""
    try:
        return saved, read(saved)
    except Damaged as damage:
        if (earlier := saved.earlier()) is None:
            raise
        report_damage(str(damage))
    return newest_whole(earlier, read)


@functools.cache  # A command may look for the same checkpoint several times.
def report_damage(message: str) -> None:
    log.warning(f"{message}; it is damaged, so it is kept and the checkpoint before it is used")
