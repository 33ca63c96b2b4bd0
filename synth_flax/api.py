"""The functions that users call from Python, and that the commands call in turn.

Each imports its work when it is called, so that loading a model does not import the plots,
and so that importing Orbax, which logs, cannot set up the caller's root logger.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from synth_flax.errors import UserError

if TYPE_CHECKING:
    import optax

    from synth_flax.analysis.results import Result
    from synth_flax.config.run import Config
    from synth_flax.config.yaml_files import ConfigSource
    from synth_flax.conversion.converting import Converted
    from synth_flax.inference.exporting import Format
    from synth_flax.inference.trained_model import TrainedModel
    from synth_flax.training.loop import Callback

Path = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]


@contextlib.contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """Orbax and Grain log through absl, which sets the root logger up if it has no handler.

    Python's own fallback, which prints warnings and errors, stands in until the call returns.
    """
    root, fallback = logging.getLogger(), logging.lastResort
    with contextlib.ExitStack() as stack:
        if fallback and not root.handlers:
            root.addHandler(fallback)
            stack.callback(root.removeHandler, fallback)
        yield


@_root_logger_left_alone()
def load(model: Path, overrides: Iterable[str] = ()) -> TrainedModel:
    """Opens a run, an export, a Hugging Face folder or `hf:NAME`, with `key=value` overrides."""
    from synth_flax.config.yaml_files import override_layer
    from synth_flax.inference.trained_model import open_with

    return open_with(model, override_layer(overrides))


@_root_logger_left_alone()
def train(
    config: ConfigSource = "demo",
    overrides: Iterable[str] = (),
    *,
    train_data: Rows | None = None,
    eval_data: Rows | None = None,
    callbacks: Iterable[Callback] = (),
    optimizer: optax.GradientTransformation | None = None,
) -> TrainedModel:
    """Trains a model, or resumes the run in its `workdir`, and returns what `load` would.

    Args:
        config: a named config, the path of a YAML file, or a dict of the same keys.
        overrides: strings such as `"train.steps=50"`, which replace keys of the config.
        train_data, eval_data: dicts with the task's columns, in place of `data.train` and
            `data.eval`.
        callbacks: functions that get each logged row. One that returns True stops the run, which
            is then scored and saved.
        optimizer: any optax transformation, in place of all the `optimizer` keys.
    """
    from synth_flax.config.keys import select
    from synth_flax.inference.trained_model import open_with
    from synth_flax.roles import Role
    from synth_flax.runtime.records import flat_record
    from synth_flax.training.run import prepare_run
    from synth_flax.training.trainer import train_run

    callbacks = (callbacks,) if callable(callbacks) else tuple(callbacks)
    if not all(map(callable, callbacks)):
        raise UserError(f"callbacks must be functions that take a logged row, not {callbacks!r}")
    given = {"train": train_data, "eval": eval_data}
    in_memory = {split: rows for split, rows in given.items() if rows is not None}
    if optimizer is not None:
        overrides = _with_custom_optimizer(config, overrides, optimizer)
    run = prepare_run(_config_with_rows(config, overrides, in_memory), optimizer)
    train_run(run, callbacks)
    # The model runs as this call's run did, whatever an earlier call saved with the weights.
    own = Role.MACHINE | Role.DATA | Role.USAGE
    return open_with(run.config.workdir, select(flat_record(run.config), own))


def _with_custom_optimizer(
    source: ConfigSource, overrides: Iterable[str], optimizer: object
) -> list[str]:
    """The optimizer replaces a named config's `optimizer` keys. The user's own are refused."""
    import optax

    from synth_flax.config.training import OptimizerConfig
    from synth_flax.config.yaml_files import Defaults, override_layer, source_layers, to_overrides

    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
        raise UserError(
            f"optimizer must be an optax transformation like optax.lion(1e-4), not {optimizer!r}"
        )
    layers = [*source_layers(source), override_layer(overrides)]
    chosen = [layer for layer in layers if not isinstance(layer, Defaults)]
    own = {k: v for layer in chosen for k, v in layer.items() if k.startswith("optimizer.")}
    # The `config.yaml` of such a run has every key, and may be given back.
    if own and own.get("optimizer.name") != "custom":
        raise UserError(f"give either optimizer= or {' and '.join(own)}, and not both")
    unset = {f"optimizer.{key}": value for key, value in vars(OptimizerConfig("custom")).items()}
    return to_overrides(unset | own | layers[-1])


def _config_with_rows(
    source: ConfigSource, overrides: Iterable[str], rows: Mapping[str, Rows]
) -> Config:
    """Saves the rows in the run's folder, so that it can be resumed and scored like any other."""
    from synth_flax.config.yaml_files import override_layer, to_overrides
    from synth_flax.data.sources.json_files import store_rows
    from synth_flax.runtime.configuring import read_config
    from synth_flax.storage import files

    keys = override_layer(overrides)
    for split in rows:
        if f"data.{split}" in keys:
            raise UserError(f"give either {split}_data or data.{split}, and not both")
        # A name stands in for the file, so that a bad config is refused before any is written.
        keys[f"data.{split}"] = f"{split}_data"
    config = read_config(source, to_overrides(keys))
    folder = files.absolute(config.workdir) / "data"
    stored: Any = {split: store_rows(rows[split], f"{split}_data", folder) for split in rows}
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **stored))


@_root_logger_left_alone()
def convert(
    model: Path, out: Path, overrides: Iterable[str] = (), *, overwrite: bool = False
) -> Converted:
    """Changes a model's attention to `model.attention=VARIANT`, and trains it to recover in `out`.

    `convert.cache_share=S` chooses the heads to change. Returns the `layers` that changed, the
    scores and costs `before` and `after`, the scores when `unrecovered`, and any `ranking`.
    """
    from synth_flax.conversion import converting

    return converting.convert(os.fspath(model), os.fspath(out), overrides, overwrite)


@_root_logger_left_alone()
def compare(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    over: Mapping[str, Iterable[Any]] | Sequence[str],
) -> list[Result]:
    """Trains every combination of the values in `over`, and writes tables and plots to `workdir`.

    `over` is a dict such as `{"seed": [0, 1]}`, or a list such as `["seed=0,1"]`. A run that fails
    has its `error` in its result, and the others go on.
    """
    from synth_flax.analysis import comparing

    return comparing.compare(config, over, overrides)


@_root_logger_left_alone()
def export(
    model: Path,
    out: Path,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    format: Format = "synth_flax",
) -> None:
    """Writes a model to the folder `out` as safetensors, with its config, tokenizer and a card.

    With `format="transformers"`, the folder is one that `transformers` opens.
    """
    from synth_flax.inference import exporting

    exporting.check_request(out, overrides, overwrite, format)
    load(model, overrides).save(out, overwrite=overwrite, format=format)
