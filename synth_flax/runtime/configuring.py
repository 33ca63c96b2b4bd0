"""Gives `resolve` what is on a disk: the configs of the run so far, and of the model it is from."""

import contextlib
from collections.abc import Iterable

from synth_flax.config.keys import differences, keys_of
from synth_flax.config.resolving import CONTEXT_KEYS, LENGTH_KEYS, OtherKind, passed_on, resolve
from synth_flax.config.run import Config
from synth_flax.config.yaml_files import (
    ConfigSource,
    Defaults,
    Layer,
    last_value,
    override_layer,
    source_layers,
)
from synth_flax.errors import UserError
from synth_flax.models.shapes import unscanned, variable_shapes
from synth_flax.pretrained.locate import may_exist, open_model
from synth_flax.roles import Role
from synth_flax.runtime.records import saved_config
from synth_flax.storage.checkpoints import Checkpoint, latest_checkpoint
from synth_flax.storage.saved import SavedModel
from synth_flax.synthesizers.registry import BUILT_IN, VARIANTS, variant_parts


def read_config(
    source: ConfigSource, overrides: Iterable[str] = (), *, needs_origin: bool = True
) -> Config:
    """The config of a run. With `init_from`, that model's architecture replaces a named config's.

    Without `needs_origin`, `init_from` may name a run that does not exist yet, and the file's
    architecture is then used.
    """
    layers = [*source_layers(source), override_layer(overrides)]
    workdir, init_from = last_value("workdir", layers), last_value("init_from", layers)
    if not (workdir and init_from and (needs_origin or may_exist(init_from))):
        return resolve(layers, begun=_begun(workdir) if workdir and needs_origin else None)
    own, branch = latest_checkpoint(workdir), last_value("train.branch_from", layers)
    saved = own or (open_model(branch) if branch and may_exist(branch) else None)
    if not isinstance(saved, Checkpoint):
        return resolve(layers, saved_config(open_model(init_from)))
    if saved.lineage.get("replaced_file"):
        layers[:-1] = map(Defaults, layers[:-1])
    # A run that has begun holds all that it took from its origin, which may be gone by now.
    begun = saved_config(saved)
    try:
        return resolve(layers, begun, begun)
    except OtherKind as error:
        if not own:
            raise UserError(f"cannot branch from {branch}: {error}") from error
        raise UserError(f"cannot resume {workdir}: {error}. Set another workdir") from error


def _begun(workdir: str) -> Config | None:
    """An unreadable folder is not an error yet. Training reports it once all hosts have joined."""
    with contextlib.suppress(UserError, OSError):
        if checkpoint := latest_checkpoint(workdir):
            return saved_config(checkpoint)
    return None


def config_to_open(saved: SavedModel, overrides: Layer) -> Config:
    """The saved config with the overrides, which must fit the weights as they are."""
    trained = saved_config(saved)
    config = resolve([passed_on(trained, overrides), overrides], trained, trained)
    if config.architecture is not trained.architecture:
        raise OtherKind(config.task, trained)
    before, after = keys_of(trained), keys_of(config)
    asked = before | {key: after.get(key) for key in overrides}
    checked_below = (*LENGTH_KEYS, *CONTEXT_KEYS, "tokenizer.path")
    changes = differences(before, asked, Role.ARCHITECTURE, checked_below)
    changes += [each for each in differences(before, asked, Role.STATE) if each.startswith("lora.")]
    if not changes and not _weights_fit(trained, config):
        changes = [*differences(before, asked, Role.ADAPTABLE), "init_from can extend it"]
    if config.tokenizer.path not in (None, trained.tokenizer.path):
        changes.append("it has its own tokenizer, so leave tokenizer.path out")
    if changes:
        raise UserError(f"that would change the trained model: {'; '.join(changes)}")
    return config


def _weights_fit(trained: Config, asked: Config) -> bool:
    """Whether the trained weights mean the same at the other lengths, as T5's do."""
    model = trained.model
    grown = [s for s in trained.architecture.sides if asked.model.length(s) != model.length(s)]
    if all(map(model.is_length_free, grown)):
        return True
    # For a built-in variant, equal shapes mean equal weights. We cannot know that of a plugin's.
    parts = {
        part for side in grown for name in model.variants(side) for part in variant_parts(name)
    }
    before, after = (variable_shapes(unscanned(each.network(2, 2))) for each in (trained, asked))
    return before == after and all(VARIANTS[part] in BUILT_IN for part in parts)
