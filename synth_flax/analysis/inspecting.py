"""Reads the attention of some models on some text, and writes the pictures of it."""

import collections
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from synth_flax import files
from synth_flax.analysis import plots
from synth_flax.analysis.plots import Histogram, draw_histograms, draw_map, draw_mixtures
from synth_flax.errors import UserError
from synth_flax.experiment.parts import task_sources
from synth_flax.experiment.trained_model import TrainedModel, load
from synth_flax.inference.attention_maps import AttentionMap
from synth_flax.layers.config import ModelConfig
from synth_flax.models.parameters import LayerAddress, layer_addresses
from synth_flax.parallel.hosts import is_lead_host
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


def inspect(
    models: Sequence[str], overrides: Sequence[str], texts: Texts, output: str
) -> dict[str, ModelAttention]:
    """Holds one model at a time, and writes nothing until all of them are read."""
    folder = files.absolute(output)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{output} is a file, and not a folder")
    found = {
        name: _read_attention(name, load(name, overrides), texts) for name in dict.fromkeys(models)
    }
    if is_lead_host():
        folder.mkdir(parents=True, exist_ok=True)
        earlier = {path.stem for path in folder.glob("*.png")}
        with plots.styled():
            for name, figure in _pictures(found):
                plots.save(figure, folder / f"{name}.png")
                earlier.discard(name)
        if earlier:
            log.warning(f"not drawn by this command: {', '.join(sorted(earlier))} in {output}")
        log.info(f"drew the pictures in {output}")
    return found


def _read_attention(name: str, model: TrainedModel, texts: Texts) -> ModelAttention:
    first: dict[str, AttentionMap] = {}
    histograms: dict[str, Histogram] = collections.defaultdict(Histogram)
    masks = {
        str(layer): _mask(layer, model.config.model) for layer in layer_addresses(model.network)
    }
    for maps in _maps(name, model, texts):
        first = first or maps
        for layer, attention in maps.items():
            histograms[layer].add(attention.weights, **masks[layer])
    if not first:
        raise UserError(f"{texts.file or name}: there is no text to read")
    return ModelAttention(first, histograms, model.mixture_weights())


def _mask(layer: LayerAddress, config: ModelConfig) -> dict[str, Any]:
    """What hides pairs of tokens from the layer, as `Histogram.add` takes it."""
    local = layer.mixture(config).local_part
    window = {"window": local.window, "sinks": local.sinks} if local else {}
    return {"causal": config.is_causal(layer.side), **window}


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


def _pictures(found: dict[str, ModelAttention]) -> Iterator[tuple[str, Figure]]:
    for number, (name, own) in enumerate(found.items(), start=1):
        prefix = f"model_{number}_" if len(found) > 1 else ""
        for layer, attention in own.first_maps.items():
            figure = draw_map(f"{name}, {layer}", attention)
            yield f"{prefix}attention_{layer.replace(':', '_')}", figure
    yield "histograms", draw_histograms({name: own.histograms for name, own in found.items()})
    if mixtures := {name: own.mixtures for name, own in found.items() if own.mixtures}:
        yield "mixture_weights", draw_mixtures(mixtures)
