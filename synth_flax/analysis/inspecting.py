"""Reads the attention of some models on some text, and writes the pictures of it."""

import collections
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from tabulate import tabulate

from synth_flax.analysis.legends import Model, name_models
from synth_flax.analysis.plots import (
    EDGES,
    Histogram,
    draw_histograms,
    draw_map,
    draw_mixtures,
    layer_name,
)
from synth_flax.config.yaml_files import override_layer
from synth_flax.errors import UserError
from synth_flax.figures import label_of, save_figure
from synth_flax.inference.attention_maps import AttentionMap
from synth_flax.inference.trained_model import TrainedModel, open_with
from synth_flax.layers.config import ModelConfig
from synth_flax.models.parameters import LayerAddress, layer_addresses
from synth_flax.parallel.hosts import is_lead_host
from synth_flax.rounding import significant
from synth_flax.runtime.data import task_sources
from synth_flax.storage import files
from synth_flax.tasks.prompts import read_prompts

log = logging.getLogger(__name__)


class Texts(NamedTuple):
    """With no `sources` and no `file`, a model reads its first `examples` evaluation examples."""

    sources: Sequence[str]
    targets: Sequence[str]
    file: str | None
    examples: int


class ModelAttention(NamedTuple):
    """By layer: the maps of the first text, histograms over all texts, and mixtures' weights."""

    first_maps: dict[str, AttentionMap]
    histograms: dict[str, Histogram]
    mixtures: dict[str, dict[str, float]]
    variants: dict[str, str]
    model: Model


def inspect(
    models: Sequence[str], overrides: Sequence[str], texts: Texts, output: str
) -> dict[str, ModelAttention]:
    """Holds one model at a time, and writes nothing until all of them are read."""
    folder = files.absolute(output)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{output} is a file, and not a folder")
    keys = override_layer(overrides)
    found = {
        name: _read_attention(name, open_with(name, keys), texts) for name in dict.fromkeys(models)
    }
    if is_lead_host():
        folder.mkdir(parents=True, exist_ok=True)
        earlier = {path.stem for path in folder.glob("*.png")}
        for name, figure in _pictures(list(found.values())):
            save_figure(figure, folder / name)
            earlier.discard(name)
        if earlier:
            log.warning(f"not drawn by this command: {', '.join(sorted(earlier))} in {output}")
        log.info(f"drew the pictures in {output}")
    return found


def to_table(found: dict[str, ModelAttention]) -> str:
    rows = [
        (name, layer, significant(each.deviation, 2), f"{each.shares[0]:.3f}", own.variants[layer])
        for name, own in found.items()
        for layer, each in own.histograms.items()
    ]
    headings = ["model", "layer", "standard deviation", f"share below {EDGES[1]}", "variant"]
    return tabulate(rows, headings, "plain", disable_numparse=True)


def _read_attention(name: str, model: TrainedModel, texts: Texts) -> ModelAttention:
    first: dict[str, AttentionMap] = {}
    histograms: dict[str, Histogram] = collections.defaultdict(Histogram)
    layers, config = layer_addresses(model.network), model.config.model
    masks = {str(layer): _masks(layer, config) for layer in layers}
    for maps in _maps(name, model, texts):
        first = first or maps
        for layer, attention in maps.items():
            for heads, mask in masks[layer].items():
                histograms[layer].add(attention.weights[list(heads)], **mask)
    if not first:
        raise UserError(f"{texts.file or name}: there is no text to read")
    variants = {str(layer): layer.variant(config) for layer in layers}
    described = Model(model.config, model.step, model.base_model)
    return ModelAttention(first, histograms, model.mixture_weights(), variants, described)


def _masks(layer: LayerAddress, config: ModelConfig) -> dict[tuple[int, ...], dict[str, Any]]:
    """What hides pairs of tokens from each group of heads, as `Histogram.add` takes it."""
    masks = {}
    for group, mixture in layer.mixtures(config).items():
        local = mixture.local_part
        window = {"window": local.window, "sinks": local.sinks} if local else {}
        masks[group.heads] = {"causal": config.is_causal(layer.side), **window}
    return masks


def _maps(name: str, model: TrainedModel, texts: Texts) -> Iterable[dict[str, AttentionMap]]:
    if texts.file:
        prompts = read_prompts(texts.file, task_sources(model.config)[0].task)
        written = [prompt.text for prompt in prompts if prompt.text.strip()]
        return model.attention_maps(written[: texts.examples])
    if texts.sources:
        return model.attention_maps(texts.sources, texts.targets or None)
    try:
        return itertools.islice(model.attention_maps(), texts.examples)
    except UserError as error:
        raise UserError(f"{name}: {error}; or give --text, --input or data.eval") from error


def _pictures(found: Sequence[ModelAttention]) -> Iterator[tuple[str, Figure]]:
    named = dict(zip(name_models([own.model for own in found]), found, strict=True))
    for number, (entry, own) in enumerate(named.items(), start=1):
        prefix = f"model_{number}_" if len(found) > 1 else ""
        for layer, attention in own.first_maps.items():
            title = f"{entry.label}: {layer_name(layer)}"
            if len(set(own.variants.values())) > 1:
                title += f" ({label_of(own.variants[layer])})"
            yield f"{prefix}attention_{layer.replace(':', '_')}", draw_map(title, attention)
    yield "histograms", draw_histograms({entry: own.histograms for entry, own in named.items()})
    if mixtures := {entry: own.mixtures for entry, own in named.items() if own.mixtures}:
        yield "mixture_weights", draw_mixtures(mixtures)
