"""A `Config` as a saved model records it, and whether a run may go on under another."""

import os
from collections.abc import Container
from typing import Any

from synth_flax.config.keys import differences, keys_of, select, without
from synth_flax.config.run import Config
from synth_flax.config.schema import flatten, from_mapping
from synth_flax.config.yaml_files import Layer, nest
from synth_flax.data.sources.resolve import absolute_source
from synth_flax.errors import UserError
from synth_flax.plugins import plugins_among, require_registered
from synth_flax.pretrained import sentence_transformers
from synth_flax.pretrained.hub import absolute_model
from synth_flax.roles import Role
from synth_flax.storage.checkpoints import Checkpoint
from synth_flax.storage.saved import SavedModel, Unreadable
from synth_flax.synthesizers.registry import registered_options, variant_parts
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.tasks.registry import task_names


def saved_config(saved: SavedModel) -> Config:
    keys, plugins = flatten(saved.record["config"]), saved.record.get("plugins", {})
    require_registered(os.fspath(saved.path), plugins)
    if saved.is_export:  # Its paths were on its owner's machine, and could name anything here.
        keys = without(keys, Role.LOCAL)
    if "attention variant" not in plugins:
        # A baseline of `compare` may have the options of a plugin that it does not need.
        known = {f"model.options.{name}" for name in registered_options()}
        keys = {k: v for k, v in keys.items() if k in known or not k.startswith("model.options.")}
    try:
        return from_mapping(Config, nest(keys), limits={})
    except UserError as error:
        raise Unreadable(saved.path, f"in its config, {error}") from error


def flat_record(config: Config) -> Layer:
    """Every key with its value, so that no later default applies, and with absolute paths."""
    keys = keys_of(config)
    for key, value in without(select(keys, Role.LOCAL), Role.MACHINE).items():
        if value and isinstance(value, str):
            is_source = key.endswith((".train", ".eval"))
            keys[key] = absolute_source(value) if is_source else absolute_model(value)
    return keys


def model_record(config: Config, vocabulary: Vocabulary, lineage: dict[str, Any]) -> dict[str, Any]:
    """All that it takes to open a model, besides its variables."""
    model = config.model
    names = model.attention + model.encoder_attention + model.decoder_attention
    variants = {part for name in names for part in variant_parts(name)}
    plugins = plugins_among(sorted(variants), task_names(config.task))
    return {
        "config": nest(flat_record(config)),
        "tokenizer": vocabulary.tokenizer.to_json(),
        "labels": list(vocabulary.labels),
        "lineage": lineage,
        **({"plugins": plugins} if plugins else {}),
    }


def inherited_lineage(saved: SavedModel) -> dict[str, Any]:
    """What a fine-tune, a conversion and an export keep of a model's lineage."""
    kept = ("base_model", "base_licence", sentence_transformers.KEY)
    return {key: value for key, value in saved.lineage.items() if key in kept}


def changes_from(
    saved: SavedModel, config: Config, roles: Role, ignored: Container[str] = ()
) -> list[str]:
    """How the keys of these roles differ from those that the model was saved with, in words."""
    before = saved_config(saved)
    after = config.with_length_ratio_of(before)
    return differences(flat_record(before), flat_record(after), roles, ignored)


def changes_since(checkpoint: Checkpoint, config: Config) -> list[str]:
    """What keeps the config from going on with the checkpoint's run, in words."""
    keys, begun = keys_of(config), Role.BATCHES | Role.STATE
    # A run can go on without its origin, its teacher or its tokenizer's file.
    ignored = {key for key, value in select(keys, Role.LOCAL).items() if value is None}
    if checkpoint.is_start:  # It has had no batch, and has no optimizer state.
        ignored |= without(select(keys, begun), Role.LOCAL).keys() - {"task"}
    return changes_from(checkpoint, config, Role.ARCHITECTURE | begun, ignored)


def changes_on_resume(checkpoint: Checkpoint, config: Config) -> list[str]:
    """What will make a resumed run differ from an undisturbed one. Its data may have moved."""
    sources = select(select(keys_of(config), Role.DATA), Role.LOCAL)
    return changes_from(checkpoint, config, Role.DECIDING, sources)


def changes_to_result(last: Checkpoint, config: Config) -> list[str]:
    """What would have given a finished run other weights."""
    ignored = ["train.steps"] if config.train.steps == last.step else []
    return changes_from(last, config, Role.ARCHITECTURE | Role.TRAINING, ignored)
