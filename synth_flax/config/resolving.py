"""Resolves layers of keys into a typed `Config`. The result depends on the arguments alone."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence

from synth_flax.config.keys import keys_of, select, without
from synth_flax.config.run import Config
from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import Defaults, Layer, as_text, last_value, nest
from synth_flax.errors import UnknownName, UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import Classifier, Decoder
from synth_flax.plugins import REGISTRIES
from synth_flax.ranges import LIMITS
from synth_flax.roles import Role
from synth_flax.synthesizers.registry import NAMED_OPTIONS, is_tied_to_length, variant_parts

log = logging.getLogger(__name__)

SIDE_KEYS = ("model.encoder_attention", "model.decoder_attention")
LENGTH_KEYS = ("model.max_length", "model.max_target_length")
CONTEXT_KEYS = ("model.context_length", "model.target_context_length")
# The keys on the right follow the one on the left, unless they are set themselves.
_FOLLOWERS = {
    "model.num_layers": ("model.num_decoder_layers",),
    "model.width": ("model.head_dim", "model.feed_forward_width"),
    "model.num_heads": ("model.head_dim",),
    "model.attention": SIDE_KEYS,
}
_SET_BY_SIZE = (
    *("model.width", "model.num_layers", "model.num_heads"),
    *("model.num_decoder_layers", "model.head_dim", "model.feed_forward_width"),
)
# These serve every task of a mixture, so they still apply when a model is given another task.
_FOR_ANY_TASK = ("data.root", "data.tasks.", "data.encoding", "data.skip_bad_rows")


class OtherKind(UserError):
    def __init__(self, task: str, before: Config) -> None:
        super().__init__(f"task '{task}' needs another kind of model than '{before.task}'")


def resolve(
    layers: Sequence[Layer], origin: Config | None = None, begun: Config | None = None
) -> Config:
    """Each layer replaces the keys of those before it, and the last one holds the overrides.

    Args:
        origin: the config of a model whose weights are used. Its architecture replaces that of
            any `Defaults`, so that only the user's own layers can change it.
        begun: the config that this run was last saved with. The command that began a run must
            resume it, even where that command would be refused or read otherwise today.
    """
    chosen = [layer for layer in layers if not isinstance(layer, Defaults)]
    if origin is None:
        keys = _merged(layers, begun)
        config = _typed(keys, chosen)
        _check_followers(config, keys, layers[-1], is_new=begun is None)
    else:
        defaults = [layer for layer in layers if isinstance(layer, Defaults)]
        config = _derived(origin, defaults, chosen, begun)
    if begun is not None:
        return config.with_length_ratio_of(begun)
    _check_sides(config, chosen if origin else layers)
    return config


def passed_on(saved: Config, overrides: Layer) -> Defaults:
    """A saved config, without the keys of its machines, or of data that the overrides replace."""
    kept = without(keys_of(saved), Role.MACHINE)
    data, dropped = select(kept, Role.DATA), []
    if overrides.get("task", saved.task) != saved.task:
        dropped += [key for key in data if not key.startswith(_FOR_ANY_TASK)]
    if "data.train" in overrides or "data.eval" in overrides:
        dropped += [key for key in select(data, Role.LOCAL) if key.startswith("data.tasks.")]
        dropped += ["data.eval_limit"]
    return Defaults(_except(kept, dropped))


def carried_over(before: Config, task: str) -> Config:
    """A saved config, as it reads for another task. Any model can become a classifier."""
    after = dataclasses.replace(before, task=task)
    if after.architecture not in (before.architecture, Classifier):
        raise OtherKind(task, before)
    if after.architecture is not Classifier:
        return after
    after = after.with_model(
        cross_attention=ModelConfig.cross_attention, length_ratio=None, target_context_length=None
    )
    if before.architecture is not Decoder:
        return after
    return after.with_model(
        causal_encoder=True,
        num_layers=before.model.num_decoder_layers,
        encoder_attention=before.model.decoder_attention,
    )


def _merged(layers: Iterable[Layer], begun: Config | None, resets_sides: bool = False) -> Layer:
    """Later layers win. Some keys unset others, as `data.train` does an earlier `data.eval`."""
    keys: Layer = {}
    for layer in layers:
        stale = ["data.eval"] if "data.train" in layer else []
        if "model.size" in layer:
            stale += _replaced_by_size(keys, layer, keys_of(begun) if begun else {})
        if resets_sides and _changes("model.attention", keys, layer):
            stale += SIDE_KEYS
        keys = _except(keys, stale) | layer
    return keys


def _replaced_by_size(earlier: Layer, layer: Layer, begun: Layer) -> list[str]:
    """The widths and depths that were set before `model.size`, unless the run began with them."""
    replaced = [
        key
        for key in _SET_BY_SIZE
        if earlier.get(key) and key not in layer and _changes(key, begun, earlier)
    ]
    if replaced:
        names = ", ".join(f"{key}={earlier[key]}" for key in replaced)
        log.info(f"model.size={layer['model.size']} replaces the config's {names}")
    return replaced


def _typed(keys: Layer, chosen: Sequence[Layer]) -> Config:
    """Limits apply only to the keys that the user chose, as a saved model must always open."""
    limits = {key: LIMITS[key] for layer in chosen for key in layer if key in LIMITS}
    try:
        config = from_mapping(Config, nest(keys), limits)
        config.check()
    except UnknownName as error:
        if error.kind in REGISTRIES:
            raise UserError(f"{error} (one of your own needs --plugin FILE)") from None
        raise
    return config


def _derived(
    origin: Config, defaults: Sequence[Layer], chosen: Sequence[Layer], begun: Config | None
) -> Config:
    """The config of a model that is made from the weights of `origin`."""
    lowest: Layer = {"tokenizer.special_tokens": origin.tokenizer.special_tokens}
    if origin.architecture is not Decoder:
        lowest["task"] = origin.task
    defaults = [lowest, *(without(layer, Role.ARCHITECTURE) for layer in defaults)]
    origin = carried_over(origin, last_value("task", [*defaults, *chosen]) or Config.task)
    asked = _merged([_with_one_length(origin, layer) for layer in chosen], begun, resets_sides=True)
    asked = _except(asked, [key for key in CONTEXT_KEYS if asked.get(key) is None])
    config = _typed(_merged([*defaults, _inherited(origin, asked, begun), asked], begun), chosen)
    contexts = _except(_kept_context(origin, config), asked)
    return config.with_model(**nest(contexts).get("model", {}))


def _with_one_length(origin: Config, layer: Layer) -> Layer:
    """A language model's target length follows its `model.max_length`."""
    if origin.architecture is not Decoder or "model.max_length" not in layer:
        return layer
    return {"model.max_target_length": layer["model.max_length"], **layer}


def _inherited(origin: Config, asked: Layer, begun: Config | None) -> Layer:
    """The origin's architecture. Its context is left out, as that depends on the new lengths."""
    keys = select(keys_of(origin), Role.ARCHITECTURE)
    if any(_changes(key, keys, asked) for key in (*LENGTH_KEYS, *CONTEXT_KEYS)):
        fixed = origin.model.with_options_fixed(origin.architecture.sides)
        keys |= {f"model.{name}": getattr(fixed, name) for name in NAMED_OPTIONS}
    # `model.attention` replaces each side's own list, unless a resumed run only repeats the key.
    if "model.attention" in asked and (not begun or _changes("model.attention", keys, asked)):
        keys = _except(keys, SIDE_KEYS)
    return _except(keys, CONTEXT_KEYS)


def _kept_context(before: Config, after: Config) -> Layer:
    """A model keeps its context when it is given shorter texts.

    New weights for each position are the exception, as they learn only the positions in the texts.
    """
    old, new, sides = before.model, after.model, after.architecture.sides
    lengths = {side: max(old.length(side), new.training_length(side)) for side in sides}
    for side in sides:
        for was, now in zip(old.variants(side), new.variants(side), strict=False):
            if any(map(is_tied_to_length, set(variant_parts(now)) - set(variant_parts(was)))):
                lengths[side] = new.training_length(side)
    if after.limits == before.limits and all(lengths[side] == old.length(side) for side in sides):
        return dict(zip(CONTEXT_KEYS, (old.context_length, old.target_context_length), strict=True))
    is_longer = any(lengths[side] > new.training_length(side) for side in sides)
    return dict(zip(CONTEXT_KEYS, lengths.values(), strict=False)) if is_longer else {}


def _check_followers(config: Config, keys: Layer, overrides: Layer, is_new: bool) -> None:
    """Warns of an override whose followers the file sets, and refuses one that does nothing."""
    sides, model = config.architecture.sides, config.model
    idle = {
        "model.attention": model.ignores_attention(sides),
        "model.num_layers": "encoder" not in sides and model.num_layers != model.num_decoder_layers,
    }
    for key in overrides:
        for follower in _FOLLOWERS.get(key, ()):
            if keys.get(follower) and follower not in overrides:
                cause = f"the config sets {follower} to {as_text(keys[follower])}"
                if idle.get(key) and is_new:
                    raise UserError(f"{key} would change nothing, as {cause}; set that instead")
                log.warning(f"{key} does not change every part, as {cause}")


def _check_sides(config: Config, layers: Sequence[Layer]) -> None:
    """Refuses attention that would go to no layer, because the model lacks that stack."""
    model, (own, *others) = config.model, config.architecture.sides
    absent = "encoder" if own == "decoder" else "decoder"
    key, asked = f"model.{absent}_attention", getattr(model, f"{absent}_attention")
    if asked and not others and set(asked) != set(model.variants(own)) and last_value(key, layers):
        raise UserError(
            f"{key} would change nothing, as the model of task '{config.task}' has no {absent}; "
            "set model.attention"
        )


def _changes(key: str, earlier: Layer, layer: Layer) -> bool:
    """Whether the layer gives the key another value. Either value may be typed, or still text."""
    return key in layer and as_text(layer[key]) != as_text(earlier.get(key))


def _except(keys: Layer, dropped: Iterable[str]) -> Layer:
    unwanted = set(dropped)
    return {key: value for key, value in keys.items() if key not in unwanted}
