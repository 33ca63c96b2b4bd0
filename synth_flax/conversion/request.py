"""What `convert` was asked for: its own keys, the layers that may change, and the student."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from synth_flax.config.keys import without
from synth_flax.config.resolving import SIDE_KEYS, passed_on, resolve
from synth_flax.config.run import Config
from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import CONFIGS, Defaults, file_layers, nest, override_layer
from synth_flax.data.encoding import Shape
from synth_flax.errors import UserError, require_known
from synth_flax.layers.config import ModelConfig
from synth_flax.layers.layer_groups import group_layers
from synth_flax.models.networks import MaskedLanguageModel, Network
from synth_flax.models.parameters import LayerAddress, layer_addresses
from synth_flax.ranges import Count, Natural, NonNegative, Share
from synth_flax.roles import Role
from synth_flax.runtime.records import saved_config
from synth_flax.storage.saved import SavedModel
from synth_flax.synthesizers.local import LocalSynthesizer
from synth_flax.synthesizers.registry import Mixture
from synth_flax.transfer.freezing import EXCEPT

# How the teacher was trained says little about how to recover from a conversion.
_TEACHERS_OWN = Role.STATE | Role.RECIPE | Role.LOGGING


@dataclasses.dataclass(frozen=True)
class ConvertConfig:
    layers: tuple[str, ...] = ()
    count: Count | None = None
    cache_share: Share | None = None
    perplexity_rise: NonNegative | None = None
    tokens: Count = 8192
    fit_steps: Count = 200
    match_steps: Natural = 0
    report_length: Count | None = None

    def __post_init__(self) -> None:
        if len(given := self.budgets) > 1:
            raise UserError(f"{' and '.join(given)} each say how many layers change; give one")

    @property
    def budgets(self) -> list[str]:
        names = ("count", "cache_share", "perplexity_rise")
        return [f"convert.{name}" for name in names if getattr(self, name) is not None]

    def leaves_a_choice(self, candidates: int) -> bool:
        return bool(self.budgets) and self.count != candidates

    def deciding(self) -> dict[str, Any]:
        """The keys that the student's first weights depend on."""
        keys = dataclasses.asdict(self) | {"layers": list(self.layers)}
        return {key: keys[key] for key in keys if self.cache_share or key != "report_length"}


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
    trains_attention_only: bool = False

    @classmethod
    def read(cls, saved: SavedModel, model: str, out: str, overrides: Iterable[str]) -> "Request":
        asked = override_layer(overrides)
        if given := [key for key in asked if key in ("workdir", "init_from")]:
            raise UserError(f"convert takes MODEL and OUT in place of {' and '.join(given)}")
        own = {key: asked.pop(key) for key in list(asked) if key.startswith("convert.")}
        options = from_mapping(ConvertKeys, nest(own)).convert
        if not asked.keys() & {"model.attention", *SIDE_KEYS}:
            raise UserError("say what to convert to, such as model.attention=random")
        before = saved_config(saved)
        sides = before.architecture.sides
        for key in asked.keys() & SIDE_KEYS:
            if not any(side in key for side in sides):
                raise UserError(f"{key} changes nothing, as {model} has only a {sides[0]} stack")
        layers = [
            Defaults(without(passed_on(before, asked), _TEACHERS_OWN)),
            *file_layers(CONFIGS / "convert.yaml"),
            {"workdir": out, "init_from": model, "distill.teacher": model},
        ]
        config = resolve([*layers, asked], before)
        if config.architecture is not before.architecture:
            raise UserError("convert keeps the kind of model; train with init_from for another")
        if config.model.cross_variants() != before.model.cross_variants():
            raise UserError(
                "convert changes self-attention only; train with init_from to change "
                "model.cross_attention"
            )
        if "model.sinks" not in asked and _has_local_part(config) and not _has_local_part(before):
            # Trained heads use the first token as an attention sink, so they must still see it.
            config = config.with_model(sinks=1)
        _check_lengths(options, config, before.model)
        names_data = any(key.partition(".")[0] in ("task", "data") for key in asked)
        says_what_to_train = "train.freeze" in asked or config.lora.rank
        return cls(config, options, before.model, names_data, not says_what_to_train)

    @property
    def report_length(self) -> int:
        side = self.config.architecture.sides[-1]
        return self.options.report_length or self.config.model.training_length(side)

    @property
    def timed_shape(self) -> Shape:
        config, length = self.config, self.report_length
        if "decoder" in config.architecture.sides:
            return config.limits._replace(target=length)
        return Shape(length, length if config.architecture is MaskedLanguageModel else 1)

    def candidates(self, network: Network) -> list[LayerAddress]:
        """The layers that `convert.layers` names, if their variant or window would change."""
        layers, options = layer_addresses(network), self.options
        names = {layer: {layer.side, str(layer.number), str(layer)} for layer in layers}
        for name in options.layers:
            require_known("layer in convert.layers", name, sorted(set().union(*names.values())))
        wanted, old = self.config.model, self.teacher
        has_new_window = (wanted.window, wanted.sinks) != (old.window, old.sinks)
        narrowed = [layer for layer in layers if has_new_window and _is_local(layer.mixture(old))]
        changing = [
            layer
            for layer in layers
            if (layer.variant(wanted) != layer.variant(old) or layer in narrowed)
            and (not options.layers or names[layer].intersection(options.layers))
            and (not options.cache_share or layer.side == "decoder")
        ]
        if (options.count or 0) > len(changing):
            raise UserError(
                f"convert.count is {options.count}, but only {len(changing)} layers would change"
            )
        if options.budgets and not changing:
            raise UserError(f"{options.budgets[0]} is set, but no layer would change")
        if narrowed and (options.leaves_a_choice(len(changing)) or set(narrowed) - set(changing)):
            raise UserError(
                f"a model has one window, and the teacher's {narrowed[0]} has model.window="
                f"{old.window} and model.sinks={old.sinks}; keep those, or convert every "
                "local layer"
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
        config = self.config.with_model(**lists)
        if not (self.trains_attention_only and converted):
            return config
        # Scanned layers are one array, so a converted layer's neighbours may be trained with it.
        trained = [
            f"{side}/layer_{number}/attention/*"
            for side in config.architecture.sides
            for group in group_layers(config.model.variants(side), config.model.scan)
            if any((side, number) in converted for number in group)
            for number in group
        ]
        if wanted.position_bias == "relative" != self.teacher.position_bias:
            trained.append("*/position_bias/*")
        return config.with_train(freeze=("*", *(EXCEPT + pattern for pattern in trained)))


def _check_lengths(options: ConvertConfig, config: Config, teacher: ModelConfig) -> None:
    side = config.architecture.sides[-1]
    if options.cache_share and side != "decoder":
        raise UserError("convert.cache_share needs a model that decodes, as no other has a cache")
    longest, is_free = config.model.length(side), config.model.is_length_free(side)
    if (options.report_length or 0) > longest and not (is_free and teacher.is_length_free(side)):
        raise UserError(
            f"convert.report_length is {options.report_length}, but the teacher or the student "
            f"has weights for each position, and takes at most {longest} tokens"
        )


def _is_local(mixture: Mixture) -> bool:
    return any(isinstance(part, LocalSynthesizer) for part in mixture.parts.values())


def _has_local_part(config: Config) -> bool:
    return any(
        _is_local(mixture)
        for side in config.architecture.sides
        for mixture in config.model.mixtures(side)
    )
