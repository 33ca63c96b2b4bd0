"""What `convert` was asked for, and whether its folder already holds that very conversion."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
from etils import epath

from synth_flax import files
from synth_flax.config.building import SIDE_KEYS, inherit_from, reusable_keys
from synth_flax.config.records import (
    changes_since,
    flat_record,
    model_record,
    saved_config,
    select,
    without,
)
from synth_flax.config.run import Config
from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import CONFIGS, file_layers, nest, override_layer
from synth_flax.errors import UserError, require_known
from synth_flax.experiment import parts
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import Network, Variables
from synth_flax.models.parameters import LayerAddress, layer_addresses
from synth_flax.parallel.agreement import failing_together, require_same
from synth_flax.parallel.hosts import is_lead_host
from synth_flax.ranges import Count
from synth_flax.runs.checkpoints import Checkpoint, CheckpointWriter, latest_checkpoint
from synth_flax.runs.folder import claimed, require_replaceable
from synth_flax.runs.saved import Damaged, SavedModel
from synth_flax.synthesizers.local import LocalSynthesizer
from synth_flax.tasks.datasets import Vocabulary

# How the teacher was trained says little about how to recover from a conversion.
_TEACHERS_OWN = (
    *("optimizer.*", "lora.*", "distill.*", "train.freeze", "train.label_smoothing"),
    *("train.keep_*", "train.*_every", "train.profile_steps"),
)


@dataclasses.dataclass(frozen=True)
class ConvertConfig:
    layers: tuple[str, ...] = ()
    count: Count | None = None
    tokens: Count = 8192
    fit_steps: Count = 200


@dataclasses.dataclass(frozen=True)
class ConvertKeys:
    convert: ConvertConfig = dataclasses.field(default_factory=ConvertConfig)


@dataclasses.dataclass(frozen=True)
class Request:
    """`config` has the new attention in every layer; `with_layers` narrows that down."""

    config: Config
    options: ConvertConfig
    teacher: ModelConfig
    names_data: bool

    @classmethod
    def read(cls, saved: SavedModel, model: str, out: str, overrides: Iterable[str]) -> "Request":
        asked = override_layer(overrides)
        if given := select(asked, ["workdir", "init_from"]):
            raise UserError(f"convert takes MODEL and OUT in place of {' and '.join(given)}")
        options = from_mapping(ConvertKeys, nest(select(asked, ["convert.*"]))).convert
        asked = without(asked, ["convert.*"])
        if not select(asked, ["model.*attention"]):
            raise UserError("say what to convert to, such as model.attention=random")
        before = saved_config(saved)
        sides = before.architecture.sides
        if absent := [key for key in select(asked, SIDE_KEYS) if not any(s in key for s in sides)]:
            raise UserError(f"{absent[0]} changes nothing, as {model} has only a {sides[0]} stack")
        if "model.attention" in asked:
            asked = dict.fromkeys(SIDE_KEYS) | asked
        layers = [
            without(reusable_keys(saved, asked), _TEACHERS_OWN),
            *file_layers(CONFIGS / "convert.yaml"),
            {"workdir": out, "init_from": model, "distill.teacher": model},
        ]
        config = inherit_from(saved, layers, asked)
        if config.architecture is not before.architecture:
            raise UserError("convert keeps the kind of model; train with init_from for another")
        if "model.sinks" not in asked and _has_local_part(config) and not _has_local_part(before):
            # Trained heads park their attention on the first token, so it must stay in sight.
            config = inherit_from(saved, layers, asked | {"model.sinks": 1})
        return cls(config, options, before.model, bool(select(asked, ["task", "data.*"])))

    def candidates(self, network: Network) -> list[LayerAddress]:
        """The layers that `convert.layers` names, if their variant would change."""
        layers, options = layer_addresses(network), self.options
        names = {layer: {layer.side, str(layer.number), str(layer)} for layer in layers}
        for name in options.layers:
            require_known("layer in convert.layers", name, sorted(set().union(*names.values())))
        changing = [
            layer
            for layer in layers
            if layer.variant(self.config.model) != layer.variant(self.teacher)
            and (not options.layers or names[layer].intersection(options.layers))
        ]
        if (options.count or 0) > len(changing):
            raise UserError(
                f"convert.count is {options.count}, but only {len(changing)} layers would change"
            )
        return changing

    def with_layers(self, converted: Collection[LayerAddress]) -> Config:
        """The student's config, if only these layers change."""
        wanted = self.config.model
        lists: dict[str, Any] = {}
        for side in self.config.architecture.sides:
            old = self.teacher.variants(side)
            variants = tuple(
                new if LayerAddress(side, number) in converted else old[number]
                for number, new in enumerate(wanted.variants(side))
            )
            if variants != wanted.variants(side):
                lists[f"{side}_attention"] = variants
        return dataclasses.replace(self.config, model=dataclasses.replace(wanted, **lists))


def _has_local_part(config: Config) -> bool:
    return any(
        isinstance(part, LocalSynthesizer)
        for side in config.architecture.sides
        for variant in set(config.model.variants(side))
        for part in config.model.mixture(side, variant).parts.values()
    )


@dataclasses.dataclass(frozen=True)
class Destination:
    path: epath.Path
    request: Request
    vocabulary: Vocabulary
    teacher_checksum: int
    overwrite: bool

    def layers_begun(self) -> list[LayerAddress] | None:
        """The layers of the conversion to go on with, or None if a new one may be saved."""
        with failing_together():
            layers = self._layers_to_resume()
            require_same({"the list of files in OUT": self._names()})
            if layers is None and is_lead_host():
                require_replaceable(self.path, self.overwrite)
        return layers

    def save_start(
        self,
        layers: Sequence[LayerAddress],
        variables: Variables,
        lineage: dict[str, Any],
        read_text: bool,
    ) -> None:
        config = self.request.with_layers(layers).without_adapters()
        made = {"layers": layers, **self._ingredients(read_text)}
        record = model_record(config, self.vocabulary, lineage | {"conversion": made})

        def save(folder: epath.Path) -> None:
            with contextlib.closing(CheckpointWriter(folder, keep=1)) as writer:
                writer.save(0, record, variables=variables)

        # Fitting takes a while, so either way the folder is looked at once more.
        if jax.process_count() == 1:
            with files.whole_folder(self.path) as folder:
                save(folder)
                require_replaceable(self.path, self.overwrite)
            return
        # Several hosts write straight into the folder, where Orbax makes a checkpoint appear whole.
        with failing_together():
            if is_lead_host():
                require_replaceable(self.path, self.overwrite)
                for entry in (self.path / name for name in self._names()):
                    entry.rmtree() if entry.is_dir() else entry.unlink()
        with claimed(os.fspath(self.path), None):
            save(self.path)

    def _layers_to_resume(self) -> list[LayerAddress] | None:
        begun = self._latest()
        if begun is not None:
            made = begun.lineage.get("conversion", {})
            layers = [LayerAddress(*layer) for layer in made.get("layers", ())]
            changes = self._changes(begun, made, layers)
            # A command that was interrupted resumes, even if it says to overwrite.
            if not changes and (not self.overwrite or self._was_interrupted(begun, layers)):
                return layers
            if not self.overwrite:
                raise UserError(
                    f"{self.path} holds another run: {'; '.join(changes)}. "
                    "Choose another folder, or give --overwrite"
                )
        return None

    def _names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir()) if self.path.is_dir() else []

    def _latest(self) -> Checkpoint | None:
        try:
            return latest_checkpoint(self.path)
        except Damaged:
            if self.overwrite:
                return None
            raise

    def _changes(
        self, begun: Checkpoint, made: dict[str, Any], layers: list[LayerAddress]
    ) -> list[str]:
        if not made:
            return ["it is not a conversion"]
        changes = changes_since(begun, self.request.with_layers(layers))
        now = self._ingredients(read_text="training data" in made)
        return changes + [f"the {name} changed" for name in now if now[name] != made.get(name)]

    def _ingredients(self, read_text: bool) -> dict[str, Any]:
        """What the first weights were made from, besides the config."""
        options = dataclasses.asdict(self.request.options)
        ingredients = {
            "teacher's weights": self.teacher_checksum,
            "convert keys": options | {"layers": list(options["layers"])},
        }
        if read_text:
            sets = parts.training_sets(self.request.config, self.vocabulary)
            ingredients["training data"] = parts.data_record(sets)
        return ingredients

    def _was_interrupted(self, begun: Checkpoint, layers: list[LayerAddress]) -> bool:
        before, now = (
            without(flat_record(config.without_adapters()), ["parallel.*"])
            for config in (saved_config(begun), self.request.with_layers(layers))
        )
        return before == now and begun.step < self.request.config.train.steps
