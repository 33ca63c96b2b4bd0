"""Makes a `Config` from a file or a saved model, with overrides."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence

from synth_flax.config.records import (
    architecture_keys,
    differences,
    flat_record,
    saved_config,
    without,
)
from synth_flax.config.run import Config
from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import Layer, file_layers, find_config, nest, override_layer
from synth_flax.data.encoding import Shape
from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.models.networks import Classifier, Decoder
from synth_flax.models.shapes import variable_shapes
from synth_flax.pretrained.locate import may_exist, open_model
from synth_flax.runs.checkpoints import latest_checkpoint
from synth_flax.runs.saved import SavedModel
from synth_flax.synthesizers.factorized_dense import factor_sizes

log = logging.getLogger(__name__)

SIDE_KEYS = ("model.encoder_attention", "model.decoder_attention")
LENGTH_KEYS = ("model.max_length", "model.max_target_length")
CHANGEABLE_KEYS = (
    *("model.attention", *SIDE_KEYS, *LENGTH_KEYS),
    *("model.mixing", "model.rank", "model.factor_size", "model.position_bias"),
)


class OtherKind(UserError):
    def __init__(self, task: str, before: Config) -> None:
        super().__init__(f"task '{task}' needs another kind of model than '{before.task}'")


def read_config(name: str, overrides: Iterable[str] = (), *, needs_origin: bool = True) -> Config:
    """With `init_from`, that model's architecture replaces the file's.

    Without `needs_origin`, it may be a run that is yet to be trained, and the file's then stands.
    """
    layers, last = _file_layers(name), override_layer(overrides)
    workdir, init_from = (_last(key, [*layers, last]) for key in ("workdir", "init_from"))
    if not (workdir and init_from and (needs_origin or may_exist(init_from))):
        return build_config([*layers, last])
    if own := latest_checkpoint(workdir):  # It has its own copy of all that it took.
        try:
            return inherit_from(own, [*layers, architecture_keys(saved_config(own))], last)
        except OtherKind as error:
            raise UserError(f"cannot resume {workdir}: {error}. Set another workdir") from error
    config = inherit_from(open_model(init_from), layers, last)
    if layers[-1].get("init_from"):
        _warn_of_replaced(without(layers[-1], list(last)), config)
    return config


def read_workdir(name: str, overrides: Layer) -> str:
    return _last("workdir", [*_file_layers(name), overrides]) or Config.workdir


def _file_layers(name: str) -> list[Layer]:
    path = find_config(name)
    return [{"workdir": f"runs/{path.stem}"}, *file_layers(path)]


def _warn_of_replaced(file: Layer, config: Config) -> None:
    replaced = [
        key
        for key, value in architecture_keys(config).items()
        if key in file and _spelled(file[key]) != _spelled(value)
    ]
    if replaced:
        log.warning(f"init_from replaces {', '.join(replaced)}, unless given as overrides")


def build_config(layers: Sequence[Layer]) -> Config:
    merged: Layer = {}
    for layer in layers:
        if "data.train" in layer:  # Held-out data from a layer below belongs to other data.
            merged.pop("data.eval", None)
        merged |= layer
    config = from_mapping(Config, nest(merged))
    config.check()
    return config


def reusable_keys(saved: SavedModel, overrides: Layer) -> Layer:
    """A saved config, less what belongs to the machines that trained it or to other data."""
    kept = flat_record(saved_config(saved))
    dropped = ["parallel.*", "data.cache_dir", "model.kernel"]
    if overrides.get("task", kept["task"]) != kept["task"]:
        dropped += ["data.train", "data.eval*", "data.prefix", "data.*column*", "data.quoted"]
        dropped += ["data.label_names.*"]
    if "data.train" in overrides or "data.eval" in overrides:
        dropped += ["data.tasks.*.train", "data.tasks.*.eval", "data.eval_limit"]
    return without(kept, dropped)


def inherit_from(source: SavedModel, layers: Sequence[Layer], overrides: Layer) -> Config:
    """The source's architecture replaces that of `layers`; only `overrides` can change it."""
    before = saved_config(source)
    if before.architecture is not Decoder:
        layers = [{"task": before.task}, *layers]
    before = carried_over(before, _last("task", [*layers, overrides]) or Config.task)
    inherited = architecture_keys(before)
    overrides = with_one_length(before, overrides)
    if "model.attention" in overrides:
        # It is for every layer, unless the command only repeats how the source was configured.
        repeated = overrides["model.attention"] == _spelled(inherited["model.attention"])
        inherited |= {key: None for key in SIDE_KEYS if not (repeated and _last(key, layers))}
    if any(str(overrides.get(key, inherited[key])) != str(inherited[key]) for key in LENGTH_KEYS):
        kept = with_factors_kept(before.model, before.architecture.sides)
        inherited["model.factor_size"] = kept.factor_size
    return build_config([*layers, inherited, overrides])


def config_to_open(saved: SavedModel, overrides: Layer) -> tuple[Config, Shape]:
    """The config to open the model with, and the lengths to feed it, which may be shorter."""
    kept, trained = reusable_keys(saved, overrides), saved_config(saved)
    overrides = with_one_length(trained, overrides)
    asked = build_config([kept, overrides])
    lengths = {key: max(kept[key], flat_record(asked)[key]) for key in LENGTH_KEYS}
    config = build_config([kept, overrides, lengths])

    if config.architecture is not trained.architecture:
        raise OtherKind(config.task, trained)
    changes = differences(trained, config, ("lora.*",), ignored=LENGTH_KEYS)
    if not changes and (longer := differences(trained, config)):
        # T5, for one, has no weight that depends on its lengths.
        before, after = (variable_shapes(each.network(2, 2)) for each in (trained, config))
        changes = [] if before == after else [*longer, "init_from can extend it"]
    if changes:
        raise UserError(f"that would change the trained model: {'; '.join(changes)}")
    return config, asked.limits


def with_one_length(config: Config, overrides: Layer) -> Layer:
    """A language model's target length follows an override of `model.max_length`."""
    if config.architecture is not Decoder or "model.max_length" not in overrides:
        return overrides
    return {"model.max_target_length": overrides["model.max_length"], **overrides}


def carried_over(before: Config, task: str) -> Config:
    """A saved config, as it reads for another task. Any model can become a classifier."""
    after = dataclasses.replace(before, task=task)
    if after.architecture not in (before.architecture, Classifier):
        raise OtherKind(task, before)
    if (before.architecture, after.architecture) != (Decoder, Classifier):
        return after
    model = dataclasses.replace(
        before.model,
        causal_encoder=True,
        num_layers=before.model.num_decoder_layers,
        encoder_attention=before.model.decoder_attention,
    )
    return dataclasses.replace(after, model=model)


def with_factors_kept(model: ModelConfig, sides: Sequence[Side]) -> ModelConfig:
    """Pins Factorized Dense's `b`, which would otherwise follow a change of length."""
    for side in sides:
        if any("factorized_dense" in variant for variant in model.variants(side)):
            _, size = factor_sizes(model.length(side), model.factor_size)
            return dataclasses.replace(model, factor_size=size)
    return model


def _last(key: str, layers: Sequence[Layer]) -> str | None:
    value = next((layer[key] for layer in reversed(layers) if key in layer), None)
    return None if value is None else str(value)


def _spelled(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value).lower()
