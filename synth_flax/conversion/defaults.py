"""The defaults of `convert` that depend on the model. `configs/convert.yaml` has the others."""

import math

from synth_flax.config.run import Config
from synth_flax.config.yaml_files import Layer
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import Decoder
from synth_flax.synthesizers.local import LocalSynthesizer
from synth_flax.synthesizers.registry import Mixture, is_tied_to_length

LENGTH, SCORED_TOKENS = 512, 8192
# A wider window loses less, but a fitted variant has weights to learn for each place in it.
WINDOW, FITTED_WINDOW = 256, 128
# A row must reach well beyond the window, and a local head must save most of its cache.
WINDOWS_IN_A_ROW, WINDOWS_IN_A_CONTEXT = 2, 4


def defaults_for(config: Config, teacher: ModelConfig, asked: Layer, is_fitted: bool) -> Layer:
    """`config` has the user's keys. A student `is_fitted` unless it takes the teacher's weights."""
    keys: Layer = {"convert.match_steps": 200 * is_fitted}
    if config.architecture is not Decoder:
        return keys
    keys |= {"data.retrieval_share": 0.5, "distill.weight": 1.0}
    if is_fitted:
        best_window = FITTED_WINDOW
        keys |= {"convert.tokens": 32768, "convert.fit_steps": 60}
        keys |= {"train.steps": 200, "optimizer.learning_rate": 1.5e-4}
    else:
        best_window = WINDOW
        # It starts so near its teacher that larger steps take it further away.
        keys |= {"train.steps": 40, "optimizer.learning_rate": 5e-5}

    model, length = config.model, config.model.max_length
    has_window = "model.window" in asked or has_local_heads(teacher, config)
    # Weights for each position would be cropped to a shorter length.
    is_tied = any(map(is_tied_to_length, model.variants("decoder")))
    window = max(model.windows("decoder")) if has_window else best_window
    if "model.max_length" not in asked and not is_tied:
        keys["model.max_length"] = length = min(length, max(LENGTH, WINDOWS_IN_A_ROW * window))
    if not has_window and has_local_heads(model, config):
        context = max(teacher.length("decoder"), length)
        widest = min(length / WINDOWS_IN_A_ROW, context / WINDOWS_IN_A_CONTEXT)
        keys["model.window"] = min(window, math.ceil(widest))
    keys["train.batch_size"] = math.ceil(LENGTH / length)
    keys["data.eval_limit"] = math.ceil(SCORED_TOKENS / length)
    return keys


def has_local_heads(model: ModelConfig, config: Config) -> bool:
    """Whether any part of `model` has a window. `config` says which stacks there are."""
    return any(is_local(x) for side in config.architecture.sides for x in model.mixtures(side))


def is_local(mixture: Mixture) -> bool:
    return any(isinstance(part, LocalSynthesizer) for part in mixture.parts.values())
