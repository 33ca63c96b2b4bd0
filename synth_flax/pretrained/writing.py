"""Writes a model as a folder that `transformers` opens, from the tables that import one."""

import collections
import dataclasses
import fnmatch
import importlib.resources
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.data.tokenizers.hugging_face import token_ids
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.layers.positions import sinusoids
from synth_flax.models import networks
from synth_flax.models.networks import Network, Variables
from synth_flax.models.shapes import variable_shapes
from synth_flax.pretrained import generation, tokenizer_files
from synth_flax.pretrained.family import (
    CLASSIFICATION,
    LANGUAGE_MODELING,
    MASKED,
    OUTPUTS,
    TOKENS,
    TRANSLATION,
    Family,
    Json,
)
from synth_flax.pretrained.importing import FAMILIES, Rearranged
from synth_flax.storage.exports import CONFIG, WEIGHTS, write_json, write_tensors

FILES = (CONFIG, WEIGHTS, generation.FILE, tokenizer_files.DEFINITION, tokenizer_files.SETTINGS)
CODE = [family.code for family in FAMILIES.values() if family.code]

Parameters = dict[str, Any]

_INEXPRESSIBLE = "transformers cannot express this model"
_TASKS = {
    networks.Decoder: LANGUAGE_MODELING,
    networks.EncoderDecoder: TRANSLATION,
    networks.Classifier: CLASSIFICATION,
    networks.MaskedLanguageModel: MASKED,
}
# A family need not match these keys of `model`. They change nothing that a dot-product model
# computes, or `_what_matters` compares them in another form.
_NOT_COMPARED = (
    *("size", "mixing", "rank", "factor_size", "options", "*dropout", "*dtype"),
    *("precision", "kernel", "remat", "scan"),
    *("embedding_rows", "separator_id", "num_*layers", "length_ratio"),
    *("max_*length", "*context_length"),
    *("attention", "*coder_attention", "cross_attention"),
)
# If the family has one of these and our model does not, the export gives it weights of zero.
_MAY_BE_ZERO = ("use_bias", "query_key_value_bias", "token_types")


class _Candidate(NamedTuple):
    family: Family
    config: Json
    model: ModelConfig
    obstacles: list[str]
    zeros: int

    def distance(self) -> tuple[int, bool, bool, int]:
        lacks_variant = "attention=" in str(self.obstacles)
        return len(self.obstacles), lacks_variant, bool(self.family.code), self.zeros


def write_transformers(
    folder: epath.Path,
    network: Network,
    variables: Variables,
    tokenizer: Tokenizer,
    labels: Sequence[str],
    decode: DecodeConfig,
    is_chat: bool = False,
) -> None:
    """Fills the folder. A model that no family can express is refused before any write."""
    task = _TASKS[type(network)]
    definition, settings = tokenizer_files.files_of(tokenizer, task)
    pad_id = token_ids(definition)[settings["pad_token"]]
    parameters = flatten_dict(unstack_layers(variables["params"]), sep="/")
    # A classifier's tokenizer truncates as training did, but the config has the whole context.
    cut, source, target = network.config.max_length, *map(network.config.length, get_args(Side))
    whole = dataclasses.replace(network.config, max_length=source, max_target_length=target)
    network, parameters = _with_constants_folded(network.clone(config=whole), parameters)
    family, config, model, *_ = _best_fit(network, (definition, settings), pad_id)

    ends = list(tokenizer.reply_end_ids if is_chat else tokenizer.end_ids)
    ids: Json = {"bos_token_id": tokenizer.bos_id, "pad_token_id": pad_id}
    ids["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    if task == TRANSLATION:
        ids["decoder_start_token_id"] = tokenizer.start_id
    dtype = network.config.param_dtype
    config |= ids | {"vocab_size": network.vocab_size, "dtype": dtype}
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    if family.has_separator:
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    if "decoder" not in network.sides:
        settings["model_max_length"] = cut if labels else source
    contents = {
        CONFIG: config,
        tokenizer_files.DEFINITION: definition,
        tokenizer_files.SETTINGS: settings,
    }
    if "decoder" in network.sides:
        contents[generation.FILE] = ids | generation.generation_of(decode)

    tensors = _tensors(family, network.clone(config=model), parameters, dtype)
    write_tensors(folder / WEIGHTS, tensors, metadata={"format": "pt"})
    for name, content in contents.items():
        write_json(folder / name, content)
    if family.code:
        code = importlib.resources.files("synth_flax.pretrained") / family.code
        (folder / family.code).write_bytes(code.read_bytes())


def _with_constants_folded(network: Network, parameters: Parameters) -> tuple[Network, Parameters]:
    """Turns an embedding scale and sinusoids, which the families lack, into equal weights."""
    model, parameters, changes = network.config, dict(parameters), dict[str, Any]()
    is_t5_scale = model.tie_embeddings and isinstance(network, networks.EncoderDecoder)
    if model.embedding_scale == "input" or (model.embedding_scale == "output" and not is_t5_scale):
        tokens, root = np.asarray(parameters[TOKENS], np.float32), model.width**0.5
        changes = {"embedding_scale": "none", "tie_embeddings": False}
        if model.embedding_scale == "input":
            parameters = {OUTPUTS: tokens} | parameters | {TOKENS: tokens * root}
        else:
            parameters = {OUTPUTS: tokens / root} | parameters
    if model.position_embedding == "sinusoidal":
        changes["position_embedding"] = "learned"
        for side in network.sides:
            positions = jnp.arange(model.length(side))
            parameters[f"{side}/positions"] = sinusoids(positions, model.width)
    return network.clone(config=dataclasses.replace(model, **changes)), parameters


def _best_fit(network: Network, tokenizer: tuple[Json, Json], pad_id: int) -> _Candidate:
    task = _TASKS[type(network)]
    families = [family for family in FAMILIES.values() if task in family.architectures.values()]
    # `transformers` refuses such heads, in its config or in its model.
    if network.config.width % network.config.num_heads and task != TRANSLATION:
        raise UserError(f"{_INEXPRESSIBLE}; it needs model.num_heads to divide model.width")
    candidates = [_candidate(family, network, tokenizer, pad_id) for family in families]
    best = min(candidates, key=_Candidate.distance)
    if best.obstacles:
        raise UserError(
            f"{_INEXPRESSIBLE}; the nearest family, "
            f"{best.family.model_type}, needs {' and '.join(best.obstacles)}"
        )
    return best


def _candidate(
    kind: type[Family], network: Network, tokenizer: tuple[Json, Json], pad_id: int
) -> _Candidate:
    """Writes the family's config and reads it back, to see what was lost on the way."""
    model = network.config
    config = kind.config_of(model, _TASKS[type(network)], pad_id)
    family = kind("the exported config", config)
    theirs = ModelConfig(**family.model_keys)
    theirs = dataclasses.replace(theirs, tie_embeddings=model.tie_embeddings)
    ours, needed = (_what_matters(network, each) for each in (model, theirs))
    differing = [key for key in ours if key in needed and ours[key] != needed[key]]
    zeros = [key for key in differing if key in _MAY_BE_ZERO and not ours[key]]
    obstacles = [
        f"model.{key}={needed[key]} (it is {ours[key]})" for key in differing if key not in zeros
    ]
    if family.has_separator != (model.separator_id is not None):
        obstacles.append(f"model.separator_id {'set' if family.has_separator else 'unset'}")
    if not obstacles and not tokenizer_files.opens_unchanged(family, *tokenizer):
        obstacles.append("a tokenizer of its own kind")
    return _Candidate(family, config, theirs, obstacles, len(zeros))


def _what_matters(network: Network, model: ModelConfig) -> Json:
    """The keys of `model` that decide what this kind of network computes."""
    ignored, variants = [*_NOT_COMPARED], {side: model.variants(side) for side in network.sides}
    for patterns, matter in [
        (["rope_*"], model.position_embedding == "rotary"),
        (["rope_original_length", "rope_*_frequency_factor"], model.rope_factor != 1),
        (["rope_*_frequency_factor"], model.rope_original_length is not None),
        (["window", "sinks"], "local_" in str(variants)),
        (["causal_encoder"], "encoder" in network.sides),
        (["pool*"], isinstance(network, networks.Classifier)),
        (["output_transform"], isinstance(network, networks.MaskedLanguageModel)),
    ]:
        ignored += [] if matter else patterns
    keys = vars(model) | {"num_kv_heads": model.num_kv_heads or model.num_heads}
    keys["query_key_value_bias"] |= model.use_bias
    # The window of a layer with no local head changes nothing.
    layers = [x for side in variants for x in zip(variants[side], model.windows(side), strict=True)]
    keys["window"] = _as_override([window for variant, window in layers if "local_" in variant])
    keys = {key: keys[key] for key in keys if not any(fnmatch.fnmatch(key, x) for x in ignored)}
    by_key = {f"{side}_attention": names for side, names in variants.items()}
    by_key["cross_attention"] = model.cross_variants()
    if len(variants) == 1:
        by_key = {"attention": variants[network.sides[0]]}
    return keys | {key: _as_override(names) for key, names in by_key.items()}


def _as_override(by_layer: Sequence[object]) -> str:
    return ",".join(map(str, by_layer if len(set(by_layer)) > 1 else by_layer[:1]))


def _tensors(family: Family, network: Network, parameters: Parameters, dtype: str) -> Parameters:
    """`network` is the family's version, so it may have biases that the parameters lack."""
    shapes = flatten_dict(variable_shapes(network)["params"], sep="/")
    parts = collections.defaultdict(list)
    for tensor in family.tensors(network.config):
        if tensor.ours in shapes:
            parameter = parameters.get(tensor.ours, np.broadcast_to(0, shapes[tensor.ours].shape))
            parts[tensor.theirs].append(Rearranged(parameter, tensor.layout.write, dtype))
            if tensor.ours == "head/bias":  # An untied BERT wants it under both of its names.
                parts.update(dict.fromkeys(tensor.other_names, parts[tensor.theirs]))
    return {
        name: np.concatenate(each, axis=-1).astype(dtype) if len(each) > 1 else each[0]
        for name, each in parts.items()
    }
