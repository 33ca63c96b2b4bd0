"""Where a conversion is written, and what lets an interrupted one go on."""

import contextlib
import dataclasses
import functools
import io
import logging
import os
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from synth_flax.config.keys import keys_of, select, without
from synth_flax.config.run import Config
from synth_flax.conversion.ranking import Ranking
from synth_flax.conversion.report import write_ranking
from synth_flax.conversion.request import Request, Unit
from synth_flax.errors import UserError
from synth_flax.models.networks import Variables
from synth_flax.parallel.agreement import (
    digest_of_json,
    failing_together,
    gather,
    on_lead_host,
    require_same,
)
from synth_flax.parallel.hosts import is_lead_host
from synth_flax.roles import Role
from synth_flax.runtime.data import Data
from synth_flax.runtime.records import (
    changes_from,
    changes_since,
    flat_record,
    model_record,
    saved_config,
)
from synth_flax.storage import files
from synth_flax.storage.checkpoints import Checkpoint, CheckpointWriter, latest_checkpoint
from synth_flax.storage.folder import RANKING, SCORES, claimed, require_replaceable
from synth_flax.storage.formats import read_json
from synth_flax.storage.saved import Damaged, SavedModel
from synth_flax.tasks.datasets import continues
from synth_flax.training.start import Origin

# Fitted layers and the steps of the gates wait in a folder with this ending, beside OUT.
FITTING = ".synth-flax-fitting"
# Only the recovery and the report read these keys.
_AFTER_FITTING = ("train.batch_size", "data.buckets", "data.eval_limit")
log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """What was chosen, the ranking if there was a choice, and the recovery's config."""

    units: list[Unit]
    ranking: Ranking | None
    config: Config


def read_request(
    saved: SavedModel, model: str, out: str, overrides: Sequence[str], overwrite: bool
) -> Request:
    """A conversion keeps the defaults that it began with, on other devices or a later release."""
    with contextlib.suppress(Damaged):  # `Destination.begun` deals with that.
        if (begun := latest_checkpoint(out)) and (made := begun.lineage.get("conversion")):
            rows = None if begun.is_start else saved_config(begun).train.batch_size
            request = Request.read(saved, model, out, overrides, not made.get("cropped"), rows)
            if not overwrite or (
                made["convert keys"] == request.options.deciding()
                and _was_interrupted(begun, _as_made(request, made).config)
            ):
                return request
    return Request.read(saved, model, out, overrides)


@dataclasses.dataclass(frozen=True)
class Destination:
    request: Request
    data: Data
    teacher_checksum: int
    checksum_for: Callable[[Config], int]
    overwrite: bool

    @property
    def path(self) -> files.Path:
        return files.absolute(self.request.config.workdir)

    def begun(self) -> Choice | None:
        """The conversion to go on with, or None if a new one may be saved."""
        with failing_together():
            choice = self._choice_to_resume()
            require_same({"the list of files in OUT": self._names()})
            if choice is None and is_lead_host():
                require_replaceable(self.path, self.overwrite)
        return choice

    def remembered(self, name: str, like: Any, compute: Callable[[], Any]) -> Any:
        """Calls `compute`, unless an interrupted command saved a result shaped as `like` is."""
        path = self._fitting / f"{self._recipe}-{name}.npz"
        saved = on_lead_host(lambda: _read_arrays(path, like))
        if gather(saved is not None)[0]:
            log.debug(f"read {path}")
            if jax.process_count() == 1:
                return saved
            return multihost_utils.broadcast_one_to_all(like if saved is None else saved)
        result, content = compute(), io.BytesIO()
        np.savez(content, *jax.tree.leaves(result))
        on_lead_host(lambda: path.write_bytes(content.getvalue()))
        return result

    @property
    def _fitting(self) -> files.Path:
        kept = self.request.options.work_folder
        return files.absolute(kept) if kept else self.path.with_name(self.path.name + FITTING)

    @functools.cached_property
    def _recipe(self) -> str:
        """A digest of all that a fitted layer depends on, which excludes how many are chosen."""
        config, made = self.request.config, self._ingredients(read_text=True)
        options, teacher = self.request.options, self.request.teacher
        made["convert keys"] = [options.tokens, options.fit_steps, options.match_steps]
        # The same weights give other outputs under another variant or window.
        made["teacher"] = select(
            keys_of(dataclasses.replace(config, model=teacher)), Role.ADAPTABLE
        )
        roles = Role.ARCHITECTURE | Role.NUMERICS | Role.BATCHES | Role.DATA
        keys = without(select(flat_record(config), roles), Role.LOCAL)
        keys = {key: value for key, value in keys.items() if key not in _AFTER_FITTING}
        return gather(digest_of_json([made, keys]))[0]

    def save_start(
        self, choice: Choice, variables: Variables, origin: Origin, read_text: bool
    ) -> None:
        config = choice.config.without_adapters()
        made = {"layers": choice.units, **self._ingredients(read_text)}
        if choice.ranking:
            made["ranking"] = dataclasses.asdict(choice.ranking)
        record = model_record(config, self.data.vocabulary, origin.lineage | {"conversion": made})
        # Until it is trained, the student expects the first token that its teacher did.
        record["packed_documents"] = origin.saved.record.get("packed_documents", False)

        def save(folder: files.Path) -> None:
            if ranking := choice.ranking:
                on_lead_host(lambda: write_ranking(ranking, folder / RANKING))
            with contextlib.closing(CheckpointWriter(folder, keep=1)) as writer:
                writer.save(0, record, variables=variables)

        # Fitting takes a while, so we check once more that the folder may be replaced.
        if jax.process_count() == 1:
            with files.whole_folder(self.path) as folder:
                save(folder)
                require_replaceable(self.path, self.overwrite)
        else:  # Several hosts write in place, and Orbax makes the checkpoint appear whole.
            on_lead_host(self._empty)
            with claimed(os.fspath(self.path), None):
                save(self.path)
        if not self.request.options.work_folder:
            on_lead_host(lambda: self._fitting.rmtree(missing_ok=True))

    def _empty(self) -> None:
        require_replaceable(self.path, self.overwrite)
        for entry in (self.path / name for name in self._names()):
            entry.rmtree() if entry.is_dir() else entry.unlink()

    def _choice_to_resume(self) -> Choice | None:
        if (begun := self._latest()) is None:
            return None
        made = begun.lineage.get("conversion", {})
        choice = _as_made(self.request, made)
        changes = self._changes(begun, made, choice.config)
        if changes and not self.overwrite:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. "
                "Choose another folder, or give --overwrite"
            )
        # A command that was interrupted resumes, even if it says to overwrite.
        if changes or (self.overwrite and not _was_interrupted(begun, choice.config)):
            return None
        return choice

    def _names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir()) if self.path.is_dir() else []

    def _latest(self) -> Checkpoint | None:
        try:
            return latest_checkpoint(self.path)
        except Damaged:
            if self.overwrite:
                return None
            raise

    def _changes(self, begun: Checkpoint, made: dict[str, Any], config: Config) -> list[str]:
        if not made:
            return ["it is not a conversion"]
        changes = changes_since(begun, config)
        if begun.is_start:  # Its batches may still change, but these keys also made its weights.
            used = ["seed", "data.retrieval_share"] if "training data" in made else ["seed"]
            changes += changes_from(begun, config, Role.BATCHES, keys_of(config).keys() - used)
        now = self._ingredients(read_text=False)
        if made.get("cropped"):
            now["teacher's weights"] = self.checksum_for(config)
        changes += [f"the {name} changed" for name in now if now[name] != made.get(name)]
        if "training data" in made and not continues(made["training data"], self.data.training):
            changes.append("the training data changed")
        return changes

    def _ingredients(self, read_text: bool) -> dict[str, Any]:
        """What the first weights were made from, besides the config."""
        ingredients: dict[str, Any] = {
            "teacher's weights": self.teacher_checksum,
            "convert keys": self.request.options.deciding(),
        }
        if read_text:
            ingredients["training data"] = self.data.record
        return ingredients


def _as_made(request: Request, made: dict[str, Any]) -> Choice:
    """The choice that a conversion's lineage records, under this request's other keys."""
    units = [Unit(*unit) for unit in made.get("layers", ())]
    config = request.with_units(units)
    # These two marks come from migrations, and let a conversion end as its release began it.
    if made.get("trains_all") and request.trains_attention_only:
        config = config.with_train(freeze=())
    if made.get("cropped"):
        config = config.with_model(context_length=None, target_context_length=None)
    return Choice(units, Ranking(**made["ranking"]) if "ranking" in made else None, config)


def _was_interrupted(begun: Checkpoint, config: Config) -> bool:
    before, now = (
        without(flat_record(each.without_adapters()), Role.MACHINE)
        for each in (saved_config(begun), config)
    )
    if begun.is_start:  # It has had no batch, so any size will do.
        now["train.batch_size"] = before["train.batch_size"]
    return before == now and (begun.step < config.train.steps or _awaits_scores(config.workdir))


def _awaits_scores(out: str) -> bool:
    """The file has the scores before a recovery, and gains the others once they are measured."""
    path = files.absolute(out) / SCORES
    with contextlib.suppress(Damaged):
        return path.exists() and "after" not in read_json(path)
    return False


def _read_arrays(path: files.Path, like: Any) -> Any:
    """Returns None if the file is missing, damaged or of other shapes, as it can be made again."""
    try:
        with np.load(io.BytesIO(path.read_bytes())) as saved:
            arrays = list(saved.values())
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        return None
    leaves, structure = jax.tree.flatten(like)
    fits = list(map(np.shape, arrays)) == list(map(np.shape, leaves))
    return jax.tree.unflatten(structure, arrays) if fits else None
