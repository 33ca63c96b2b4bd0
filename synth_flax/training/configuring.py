"""Makes a `Config` from a file or a saved run, with overrides, and compares two of them."""

import dataclasses
import fnmatch
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from synth_flax import files
from synth_flax.checkpoints.store import Checkpoint, latest_checkpoint, require_checkpoint
from synth_flax.data.sources.resolve import absolute_source
from synth_flax.settings.layers import Layer, file_layers, find_config, nest, override_layer
from synth_flax.settings.schema import flatten, from_mapping
from synth_flax.training.config import Config

# Keys of the model that leave its weights, and what they mean, alone.
RUNTIME_KEYS = tuple(
    f"model.{name}" for name in ("dropout", "attention_dropout", "dtype", "kernel", "remat", "scan")
)
_ARCHITECTURE = ("model.*", "tokenizer.*")


def read_config(name: str, overrides: Iterable[str] = (), *, inherit: bool = True) -> Config:
    """With `init_from`, that run's architecture replaces the file's, unless `inherit` is off."""
    path = find_config(name)
    layers, last = [{"workdir": f"runs/{path.stem}"}, *file_layers(path)], override_layer(overrides)
    config = build_config([*layers, last])
    if config.init_from is None or not inherit:
        return config
    # A run that has begun has its own copy, and no longer needs the run that it started from.
    source = latest_checkpoint(config.workdir) or require_checkpoint(config.init_from)
    architecture = _select(flatten(source.record["config"]), _ARCHITECTURE)
    return build_config([*layers, architecture, last])


def saved_config(checkpoint: Checkpoint) -> Config:
    return from_mapping(Config, checkpoint.record["config"])


def build_config(layers: Sequence[Layer]) -> Config:
    merged: Layer = {}
    for layer in layers:
        if "data.train" in layer:  # Held-out data from a layer below belongs to other data.
            merged.pop("data.eval", None)
        merged |= layer
    config = from_mapping(Config, nest(merged))
    config.check()
    return config


def to_record(config: Config) -> dict[str, Any]:
    """Every key with its value, so that no later default applies, and with absolute paths."""
    flat = flatten(dataclasses.asdict(config))
    for key, value in flat.items():
        if value and _matches(key, ("data.train", "data.eval", "data.*.train", "data.*.eval")):
            flat[key] = absolute_source(value)
        elif value and key in ("workdir", "init_from", "data.root", "tokenizer.path"):
            flat[key] = os.fspath(files.absolute(value))
        elif isinstance(value, tuple):
            flat[key] = list(value)
    return nest(flat)


def differences(before: Config, after: Config, more_keys: Sequence[str] = ()) -> list[str]:
    """How the architecture and `more_keys` differ, in words."""
    old, new = (flatten(dataclasses.asdict(config)) for config in (before, after))
    keys = [
        key for key in _select(old | new, (*_ARCHITECTURE, *more_keys)) if key != "tokenizer.path"
    ]

    def show(value: Any) -> str:
        return ",".join(value) or "unset" if isinstance(value, tuple) else str(value)

    return [
        f"{key} was {show(old.get(key))} and is now {show(new.get(key))}"
        for key in keys
        if old.get(key) != new.get(key)
    ]


def _select(flat: Mapping[str, Any], patterns: Sequence[str]) -> Layer:
    return {k: v for k, v in flat.items() if _matches(k, patterns) and k not in RUNTIME_KEYS}


def _matches(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
