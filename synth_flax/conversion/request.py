"""What `convert` was asked for: its own keys, the heads that may change, and the student."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from synth_flax.config.keys import without
from synth_flax.config.resolving import SIDE_KEYS, passed_on, resolve
from synth_flax.config.run import Config
from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import CONFIGS, Defaults, Layer, file_layers, nest, override_layer
from synth_flax.conversion.defaults import defaults_for, has_local_heads, is_local
from synth_flax.conversion.fitting import needs_fitting
from synth_flax.errors import UserError, require_known
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.layer_groups import group_layers
from synth_flax.models.parameters import LayerAddress
from synth_flax.parallel.mesh import batch_shards, build_mesh
from synth_flax.ranges import Count, Natural, NonNegative, Share
from synth_flax.roles import Role
from synth_flax.runtime.process import join_hosts
from synth_flax.runtime.records import saved_config
from synth_flax.storage.saved import SavedModel
from synth_flax.transfer.freezing import EXCEPT
from synth_flax.transfer.heads import weights_by_head
from synth_flax.transfer.mixtures import keeps_all_parts

# How the teacher was trained says little about how to recover from a conversion.
_TEACHERS_OWN = Role.STATE | Role.RECIPE | Role.LOGGING


class Unit(NamedTuple):
    """What is converted as one: a key-value head with its query heads, or else a whole layer."""

    side: Side
    number: int
    head: int | None = None

    @property
    def layer(self) -> LayerAddress:
        return LayerAddress(self.side, self.number)


@dataclasses.dataclass(frozen=True)
class ConvertConfig:
    layers: tuple[str, ...] = ()
    count: Count | None = None
    cache_share: Share | None = None
    perplexity_rise: NonNegative | None = None
    tokens: Count = 8192
    fit_steps: Count = 200
    match_steps: Natural = 0
    gate_steps: Count = 36
    report_length: Count | None = None
    work_folder: str | None = None

    def __post_init__(self) -> None:
        if len(given := self.budgets) > 1:
            raise UserError(f"{' and '.join(given)} each say how much changes; give one")
        if self.cache_share == 1:
            raise UserError("convert.cache_share=1 keeps the whole cache; give a smaller share")

    @property
    def budgets(self) -> list[str]:
        names = ("count", "cache_share", "perplexity_rise")
        return [f"convert.{name}" for name in names if getattr(self, name) is not None]

    def leaves_a_choice(self, candidates: int) -> bool:
        return bool(self.budgets) and self.count != candidates

    def deciding(self) -> dict[str, Any]:
        """The keys that the student's first weights depend on."""
        keys = dataclasses.asdict(self) | {"layers": list(self.layers)}
        ignored = ["work_folder"] if self.cache_share else ["work_folder", "report_length"]
        return {key: keys[key] for key in keys if key not in ignored}


@dataclasses.dataclass(frozen=True)
class ConvertKeys:
    convert: ConvertConfig = dataclasses.field(default_factory=ConvertConfig)


@dataclasses.dataclass(frozen=True)
class Request:
    """`config` has the new attention in every layer; `with_units` narrows that down.

    `asked` has the keys as the user gave them.
    """

    config: Config
    options: ConvertConfig
    teacher: ModelConfig
    asked: Layer = dataclasses.field(default_factory=dict)

    @classmethod
    def read(
        cls,
        saved: SavedModel,
        model: str,
        out: str,
        overrides: Iterable[str],
        tuned: bool = True,
        batch_size: int | None = None,
    ) -> "Request":
        """Unless it is `tuned`, it takes none of the defaults that depend on the model.

        `batch_size` replaces the default that depends on the devices.
        """
        asked, before = override_layer(overrides), saved_config(saved)
        if given := [key for key in asked if key in ("workdir", "init_from")]:
            raise UserError(f"convert takes MODEL and OUT in place of {' and '.join(given)}")
        sides = before.architecture.sides
        for key in asked.keys() & SIDE_KEYS:
            if not any(side in key for side in sides):
                raise UserError(f"{key} changes nothing, as {model} has only a {sides[0]} stack")
        lowest = [
            Defaults(without(passed_on(before, asked), _TEACHERS_OWN)),
            *file_layers(CONFIGS / "convert.yaml"),
        ]
        paths = {"workdir": out, "init_from": model, "distill.teacher": model}
        request = cls._resolved(before, lowest, paths, asked)
        if not tuned:
            return request
        config, old = request.config, before.model
        is_fitted = any(map(request.fits, request._changing_layers()))
        defaults = defaults_for(config, old, asked, is_fitted)
        if rows := defaults.get("train.batch_size"):  # Every device needs a whole number of rows.
            join_hosts(config.parallel)
            multiple = batch_shards(build_mesh(config.parallel)) * config.train.accumulation
            defaults["train.batch_size"] = batch_size or math.ceil(rows / multiple) * multiple
        return cls._resolved(before, lowest, paths | defaults, asked)

    @classmethod
    def _resolved(
        cls, before: Config, lowest: list[Layer], defaults: Layer, asked: Layer
    ) -> "Request":
        keys = defaults | asked
        own = {key: keys.pop(key) for key in list(keys) if key.startswith("convert.")}
        options = from_mapping(ConvertKeys, nest(own)).convert
        if not keys.keys() & {"model.attention", *SIDE_KEYS}:
            if not (options.budgets or options.layers):
                raise UserError(
                    "say what to convert to, such as model.attention=random, or how much of the "
                    "cache to keep, such as convert.cache_share=0.51"
                )
            keys["model.attention"] = "local_dot_product"
        config = resolve([*lowest, keys], before)
        if config.architecture is not before.architecture:
            raise UserError("convert keeps the kind of model; train with init_from for another")
        if config.model.cross_variants() != before.model.cross_variants():
            raise UserError(
                "convert changes self-attention only; train with init_from to change "
                "model.cross_attention"
            )
        was_local, becomes_local = (has_local_heads(x.model, config) for x in (before, config))
        if becomes_local and not was_local and "model.sinks" not in asked:
            # Trained heads use the first token as an attention sink, so they must still see it.
            config = config.with_model(sinks=1)
        _check_lengths(options, config, before.model)
        if options.cache_share and asked.get("model.encoder_attention"):
            raise UserError(
                "convert.cache_share converts only the decoder, so model.encoder_attention would "
                "change nothing; leave it out, or choose with convert.count or convert.layers"
            )
        return cls(config, options, before.model, asked)

    @property
    def names_data(self) -> bool:
        return any(key.partition(".")[0] in ("task", "data") for key in self.asked)

    @property
    def trains_attention_only(self) -> bool:
        return "train.freeze" not in self.asked and not self.config.lora.rank

    @property
    def report_length(self) -> int:
        """The length at which caches are compared. By default it is the context of both models."""
        model, side = self.config.model, self.config.architecture.sides[-1]
        context = min(model.length(side), self.teacher.length(side)) if side == "decoder" else 0
        return self.options.report_length or max(context, model.training_length(side))

    def candidates(self) -> list[Unit]:
        """What may be converted, in the network's order."""
        options, layers, old = self.options, self._changing_layers(), self.teacher
        if (options.count or 0) > len(layers):
            raise UserError(
                f"convert.count is {options.count}, but only {len(layers)} layers would change"
            )
        if options.budgets and not layers:
            raise UserError(f"{options.budgets[0]} is set, but no layer would change")
        narrowed = list(filter(self._is_narrowed, self._layers))
        is_shared = self.config.model.sinks != old.sinks or len(self.config.architecture.sides) > 1
        some_may_stay = options.leaves_a_choice(len(layers)) or set(narrowed) - set(layers)
        if narrowed and is_shared and some_may_stay:
            raise UserError(
                f"the teacher's {narrowed[0]} has model.window={narrowed[0].window(old)} and "
                f"model.sinks={old.sinks}; keep those, or convert every local layer"
            )
        heads = range(old.num_kv_heads or old.num_heads)
        return [
            Unit(*layer, head)
            for layer in layers
            for head in (heads if options.cache_share and self._can_split(layer) else [None])
        ]

    def fits(self, layer: LayerAddress) -> bool:
        return needs_fitting(layer.mixture(self.teacher), layer.mixture(self.config.model))

    def matches(self, layer: LayerAddress) -> bool:
        mixtures = layer.mixture(self.teacher), layer.mixture(self.config.model)
        return self.options.match_steps > 0 and not keeps_all_parts(*mixtures)

    def idle_keys(self) -> dict[str, str]:
        """The keys that were given for a stage that will not run, each with the reason."""
        layers, options = self._changing_layers(), self.options
        fits, matches = any(map(self.fits, layers)), any(map(self.matches, layers))
        chooses = options.leaves_a_choice(len(self.candidates()))
        stages = {
            "convert.fit_steps": (fits, "fitted"),
            "convert.match_steps": (matches or not options.match_steps, "matched"),
            "convert.tokens": (fits or matches, "fitted or matched"),
            "convert.gate_steps": (chooses, "chosen"),
            "convert.work_folder": (fits or matches or chooses, "fitted, matched or chosen"),
        }
        return {
            key: f"nothing has to be {stage}"
            for key, (runs, stage) in stages.items()
            if self.asked.get(key) is not None and not runs
        }

    @property
    def least_window(self) -> int:
        """Of the layers that may become local, or 0 if there are none."""
        model, layers = self.config.model, self._changing_layers()
        return min((x.window(model) for x in layers if x.mixture(model).local_part), default=0)

    @property
    def _layers(self) -> list[LayerAddress]:
        return [
            LayerAddress(side, number)
            for side in self.config.architecture.sides
            for number in range(len(self.teacher.variants(side)))
        ]

    def _changing_layers(self) -> list[LayerAddress]:
        """The layers that `convert.layers` names, if their variant or window would change."""
        options, wanted, old = self.options, self.config.model, self.teacher
        names = {layer: {layer.side, str(layer.number), str(layer)} for layer in self._layers}
        for name in options.layers:
            require_known("layer in convert.layers", name, sorted(set().union(*names.values())))
        changing = [
            layer
            for layer in self._layers
            if (layer.variant(wanted) != layer.variant(old) or self._is_narrowed(layer))
            and (not options.layers or names[layer].intersection(options.layers))
            and (not options.cache_share or layer.side == "decoder")
        ]
        for layer in changing:
            if len(layer.mixtures(old)) > 1:
                raise UserError(
                    f"the teacher's {layer} has heads of several variants, {layer.variant(old)}, "
                    "so it cannot be converted again; name only other layers in convert.layers, "
                    "or convert the model that it was made from"
                )
            if len(layer.mixtures(wanted)) > 1:
                raise UserError(
                    f"{layer} would go from {layer.variant(old)} to {layer.variant(wanted)}, but "
                    "convert needs one variant for all of a layer's heads, and chooses among them "
                    "by convert.cache_share. To name the heads yourself, train with init_from"
                )
        return changing

    def _is_narrowed(self, layer: LayerAddress) -> bool:
        """Whether the teacher's layer is local, and is given another window or other sinks."""
        before, after = ((layer.window(x), x.sinks) for x in (self.teacher, self.config.model))
        return before != after and any(map(is_local, layer.mixtures(self.teacher).values()))

    def _can_split(self, layer: LayerAddress) -> bool:
        """Whether the layer can have both old heads and new ones."""
        mixtures = [layer.mixture(model) for model in (self.teacher, self.config.model)]
        if self._is_narrowed(layer) or any(len(mixture.names) > 1 for mixture in mixtures):
            return False
        try:
            return all(map(weights_by_head, mixtures))
        except UserError:  # A user's variant may have weights that are not by head.
            return False

    def with_units(self, converted: Collection[Unit]) -> Config:
        """The student's config, if only these change."""
        wanted, old, sides = self.config.model, self.teacher, self.config.architecture.sides
        layers = {unit.layer for unit in converted}

        def variant(layer: LayerAddress) -> str:
            if layer not in layers:
                return layer.variant(old)
            return "|".join(
                layer.variant(wanted if {Unit(*layer), Unit(*layer, head)} & {*converted} else old)
                for head in range(old.num_kv_heads or old.num_heads)
            )

        def window(layer: LayerAddress) -> int:
            return layer.window(old if layer not in layers and self._is_narrowed(layer) else wanted)

        lists: dict[str, Any] = {}
        for side in sides:
            variants = tuple(variant(layer) for layer in self._layers if layer.side == side)
            own = self.config.with_model(**{f"{side}_attention": variants}).model
            if own.variants(side) != wanted.variants(side):
                lists[f"{side}_attention"] = variants
        if len(sides) == 1 and wanted.windows(*sides) != tuple(map(window, self._layers)):
            lists["window"] = tuple(map(window, self._layers))
        config = self.config.with_model(**lists)
        if not (self.trains_attention_only and converted):
            return config
        # Scanned layers are one array, so a converted layer's neighbours may be trained with it.
        trained = [
            f"{side}/layer_{number}/attention/*"
            for side in sides
            for group in group_layers(config.model.layer_kinds(side), config.model.scan)
            if any((side, number) in layers for number in group)
            for number in group
        ]
        if wanted.position_bias == "relative" != old.position_bias:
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
