"""Exports a model: its weights, config and tokenizer, with a card that describes them."""

import base64
import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from synth_flax.config.keys import keys_of, without
from synth_flax.config.resolving import LENGTH_KEYS
from synth_flax.config.yaml_files import nest, override_layer
from synth_flax.data.tokenizers.sentence_piece import SentencePieceTokenizer
from synth_flax.errors import UserError, require_known
from synth_flax.inference.model_card import model_card
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Variables
from synth_flax.parallel.agreement import failing_together
from synth_flax.parallel.hosts import is_lead_host
from synth_flax.pretrained import sentence_transformers, writing
from synth_flax.roles import Role
from synth_flax.runtime.records import changes_from, inherited_lineage, model_record
from synth_flax.runtime.restoring import digest_of_model
from synth_flax.storage import files
from synth_flax.storage.checkpoints import Checkpoint
from synth_flax.storage.exports import CARD, EXPORT_FILES, write_export
from synth_flax.storage.folder import SCORES
from synth_flax.storage.formats import read_json
from synth_flax.tasks.datasets import Vocabulary

if TYPE_CHECKING:
    from synth_flax.inference.trained_model import TrainedModel

Format = Literal["synth_flax", "transformers"]
_FILES = {
    "synth_flax": EXPORT_FILES,
    "transformers": (*writing.FILES, *writing.CODE, *sentence_transformers.WRITTEN, CARD),
}


def check_request(
    out: str | os.PathLike[str], overrides: Sequence[str], overwrite: bool, format: Format
) -> None:
    """Refuses what it can before the model is opened, which may take long."""
    _free_folder(out, overwrite, format)
    if lengths := [key for key in override_layer(overrides) if key in LENGTH_KEYS]:
        raise UserError(f"export cannot change {' or '.join(lengths)}; init_from and convert can")


def save_model(
    trained: "TrainedModel",
    out: str | os.PathLike[str],
    variables: Variables,
    overwrite: bool,
    format: Format,
) -> None:
    """Every host must call it, and the lead writes."""
    _check_variables(variables, trained.variables)
    is_unchanged = variables is trained.variables
    if jax.process_count() > 1:
        variables = multihost_utils.process_allgather(variables, tiled=True)
    with failing_together():
        if is_lead_host():
            with files.whole_folder(_free_folder(out, overwrite, format)) as partial:
                scores = _conversion_scores(trained) if is_unchanged else {}
                _write(trained, partial, variables, format, scores)
                # Something may have been put there in the meantime.
                _free_folder(out, overwrite, format)


def _write(
    trained: "TrainedModel",
    folder: epath.Path,
    variables: Variables,
    format: Format,
    scores: dict[str, Any],
) -> None:
    config, vocabulary = trained.config, Vocabulary(trained.tokenizer, trained.labels)
    lineage = inherited_lineage(trained._saved)
    if format == "transformers":
        decode, is_chat = config.decode, "chat" in config.objectives
        writing.write_transformers(folder, trained.network, variables, *vocabulary, decode, is_chat)
        sentence_transformers.write_files(folder, lineage, config.model.width)
        has_code = any((folder / name).exists() for name in writing.CODE)
        (folder / CARD).write_bytes(model_card(trained, format, scores, has_code).encode())
        return
    config = config.without_adapters().with_model(scan=False)
    record = model_record(config, vocabulary, {"base_model": None} | lineage)
    record["tokenizer"] = _without_paths(record["tokenizer"])
    # If packed documents began with the end token, the saved tokenizer now begins with it too.
    record["packed_documents"] = False
    record["config"] = nest(without(keys_of(config), Role.LOCAL | Role.MACHINE))
    record["step"] = trained.step
    write_export(folder, record, unstack_layers(variables), model_card(trained, format, scores))


def _without_paths(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """A SentencePiece model remembers which files it was trained on, and where it was saved."""
    if tokenizer["kind"] != SentencePieceTokenizer.kind:
        return tokenizer
    schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    model = schema.ModelProto.FromString(base64.b64decode(tokenizer["model"]))
    for name in ("input", "model_prefix", "seed_sentencepieces_file"):
        model.trainer_spec.ClearField(name)
    for normalizer in (model.normalizer_spec, model.denormalizer_spec):
        if normalizer.normalization_rule_tsv:
            normalizer.ClearField("normalization_rule_tsv")
    return tokenizer | {"model": base64.b64encode(model.SerializeToString()).decode()}


def _free_folder(out: str | os.PathLike[str], overwrite: bool, format: Format) -> epath.Path:
    require_known("format", format, get_args(Format))
    folder = files.absolute(out)
    files.require_free(folder, overwrite, _FILES[format])
    return folder


def _check_variables(variables: Variables, own: Variables) -> None:
    """Variables of other names or shapes would make an export that cannot be opened."""
    given, needed = (
        {
            jax.tree_util.keystr(path, simple=True, separator="/"): np.shape(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (variables, own)
    )
    for name in [*needed, *given]:
        if given.get(name) != needed.get(name):
            raise UserError(
                f"the variables must be shaped like model.variables, where {name} is "
                f"{needed.get(name, 'absent')}; here it is {given.get(name, 'absent')}"
            )


def _conversion_scores(trained: "TrainedModel") -> dict[str, Any]:
    """What `convert` measured, unless the weights or the architecture have changed since."""
    saved = trained._saved
    if (
        not isinstance(saved, Checkpoint)
        or not (path := saved.path.parent.parent / SCORES).exists()
    ):
        return {}
    scores, is_changed = read_json(path), changes_from(saved, trained.config, Role.ARCHITECTURE)
    if is_changed or scores.get("model") != digest_of_model(saved):
        return {}
    return scores if scores.get("after") else {}
