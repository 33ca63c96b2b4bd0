"""Llama (Touvron et al., 2023), and Mistral and Qwen, which differ from it in a key or two.

`SynthesizerLlama` is any of them with local heads that `transformers` has no class for.
"""

import itertools
from collections.abc import Iterator
from typing import ClassVar

from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.pretrained.family import (
    LANGUAGE_MODELING,
    OUTPUTS,
    TOKENS,
    Family,
    Json,
    Tensor,
    by_head,
    from_heads,
    into_heads,
    linear,
    norm,
    to_heads,
)
from synth_flax.synthesizers.registry import head_groups

# Training and evaluation cut text to this, as a whole context could exhaust the memory.
DEFAULT_LENGTH = 2048
FULL, SLIDING = "full_attention", "sliding_attention"
_VARIANTS = {FULL: "dot_product", SLIDING: "local_dot_product"}
# For each Synthesizer, our path for each weight that the modelling file keeps in the same layout.
_DENSE = {"kernel": "kernel", "table": "bias"}
_GATES = {name: f"{name}/kernel" for name in ("hidden_score", "input_score", "output_gate")}
_SYNTHESIZERS = {
    "local_random": {"table": "table"},
    "local_dense": _DENSE,
    "local_gated": _DENSE | _GATES,
}
_IN_MODELLING_FILE = (*_VARIANTS.values(), *_SYNTHESIZERS)
# Our key for each parameter of each `rope_type`.
_SCALINGS = {
    "default": {},
    "linear": {"factor": "rope_factor"},
    "llama3": {
        "factor": "rope_factor",
        "original_max_position_embeddings": "rope_original_length",
        "low_freq_factor": "rope_low_frequency_factor",
        "high_freq_factor": "rope_high_frequency_factor",
    },
}


def _architectures(name: str) -> dict[str, str]:
    return dict.fromkeys([f"{name}ForCausalLM", f"{name}Model"], LANGUAGE_MODELING)


class _Rotary(Family):
    """What the families share. `group` is where a layer keeps the weights of a variant."""

    keys: ClassVar = {
        "hidden_size": "width",
        "num_hidden_layers": "num_layers",
        "num_attention_heads": "num_heads",
        "num_key_value_heads": "num_kv_heads",
        "head_dim": "head_dim",
        "intermediate_size": "feed_forward_width",
        "rms_norm_eps": "norm_epsilon",
        "max_position_embeddings": "max_length",
    }
    activation_key = "hidden_act"
    constants: ClassVar[Json] = {
        "position_embedding": "rotary",
        "norm": "rms",
        "feed_forward": "gated",
    }
    fixed: ClassVar[Json] = {
        "is_causal": True,
        "partial_rotary_factor": 1,
        "rope_interleaved": False,
    }
    prefix = "model."
    unused = ("*rotary_emb.inv_freq",)
    group: ClassVar = "self_attn"

    def _read_keys(self) -> Json:
        keys, kinds = super()._read_keys() | self._rotary_keys(), self._layer_types()
        if keys["max_length"] > DEFAULT_LENGTH:
            keys |= {"context_length": keys["max_length"], "max_length": DEFAULT_LENGTH}
        if SLIDING in kinds:
            variants = tuple(_VARIANTS[kind] for kind in kinds)
            keys["attention"] = variants if FULL in kinds else variants[:1]
            keys["window"] = self.config["sliding_window"]
        return keys

    def _rotary_keys(self) -> Json:
        rope = self.config["rope_parameters"]
        scaling = _SCALINGS.get(rope.get("rope_type"))
        if scaling is None or rope.get("partial_rotary_factor", 1) != 1:
            is_older = self.stated.get("rope_scaling")
            raise self.unsupported("rope_scaling" if is_older else "rope_parameters")
        return {"rope_theta": rope["rope_theta"], **{scaling[x]: rope[x] for x in scaling}}

    def _layer_types(self) -> list[str]:
        return [FULL]

    @classmethod
    def config_of(cls, model: ModelConfig, task: str, pad_id: int) -> Json:
        """The rotary keys get their older spelling, which every version of `transformers` reads."""
        kind = "linear" if model.rope_original_length is None else "llama3"
        scaling = {theirs: getattr(model, ours) for theirs, ours in _SCALINGS[kind].items()}
        return super().config_of(model, task, pad_id) | {
            "num_hidden_layers": model.num_decoder_layers,
            "num_key_value_heads": model.num_kv_heads or model.num_heads,
            "rope_theta": model.rope_theta,
            "rope_scaling": None if model.rope_factor == 1 else {"rope_type": kind, **scaling},
        }

    def tensors(self, model: ModelConfig) -> Iterator[Tensor]:
        yield Tensor("model.embed_tokens.weight", TOKENS)
        yield Tensor("lm_head.weight", OUTPUTS)
        yield from norm("model.norm", "decoder/norm")
        for index, variant in enumerate(model.variants("decoder")):
            theirs, ours = f"model.layers.{index}", f"decoder/layer_{index}"
            yield from _block(model, theirs, ours)
            for name, *_ in head_groups(variant, model.num_heads, model.num_kv_heads):
                group = f"{theirs}.{self.group.format(variant=name)}"
                yield from _logits(model, group, f"{ours}/attention/logits/{name}", name)


def _block(model: ModelConfig, theirs: str, ours: str) -> Iterator[Tensor]:
    """The weights that a layer has whatever its variants are."""
    yield from norm(f"{theirs}.input_layernorm", f"{ours}/attention_norm")
    yield from to_heads(model, f"{theirs}.self_attn.v_proj", f"{ours}/attention/value")
    yield from from_heads(model, f"{theirs}.self_attn.o_proj", f"{ours}/attention/output")
    yield from norm(f"{theirs}.post_attention_layernorm", f"{ours}/feed_forward_norm")
    # Our `up` is the matrix under the activation, which they call the gate.
    for name, path in ("gate_proj", "up"), ("up_proj", "gate"), ("down_proj", "down"):
        yield from linear(f"{theirs}.mlp.{name}", f"{ours}/feed_forward/{path}", model.use_bias)


def _logits(model: ModelConfig, theirs: str, ours: str, variant: str) -> Iterator[Tensor]:
    """The weights of the heads that have this variant."""
    if variant in _SYNTHESIZERS:
        for name, path in _SYNTHESIZERS[variant].items():
            yield Tensor(f"{theirs}.{name}", f"{ours}/{path}")
        if variant != "local_random":
            layouts = into_heads(model.head_dim), by_head(model.head_dim)
            yield from linear(f"{theirs}.hidden_proj", f"{ours}/hidden", True, *layouts)
        return
    for letter, name in ("q", "query"), ("k", "key"):
        yield from to_heads(model, f"{theirs}.{letter}_proj", f"{ours}/{name}")
        if model.query_key_norm:
            yield from norm(f"{theirs}.{letter}_norm", f"{ours}/{name}_norm")


def _windowed(model: ModelConfig) -> list[bool]:
    return [variant == _VARIANTS[SLIDING] for variant in model.variants("decoder")]


def _sliding_window(model: ModelConfig) -> int | None:
    """Mistral and Qwen have one window for all their sliding layers, so this is the first."""
    return next(itertools.compress(model.windows("decoder"), _windowed(model)), None)


class Llama(_Rotary):
    model_type = "llama"
    architectures: ClassVar = _architectures("Llama")

    def _read_keys(self) -> Json:
        has_bias = bool(self.config.get("attention_bias"))
        if has_bias != bool(self.config.get("mlp_bias")):
            raise UserError(f"cannot import {self.name}: attention_bias and mlp_bias differ")
        groups = self.stated.get("num_key_value_heads")  # Our key stays unset if theirs is.
        return super()._read_keys() | {"use_bias": has_bias, "num_kv_heads": groups}

    @classmethod
    def config_of(cls, model: ModelConfig, task: str, pad_id: int) -> Json:
        bias = model.use_bias or model.query_key_value_bias
        return super().config_of(model, task, pad_id) | {"attention_bias": bias, "mlp_bias": bias}


class Mistral(_Rotary):
    model_type = "mistral"
    architectures: ClassVar = _architectures("Mistral")
    # `transformers` opens a Mistral that has this key as another family.
    fixed: ClassVar = _Rotary.fixed | {"layer_types": None}

    def _layer_types(self) -> list[str]:
        return [SLIDING if self.has("sliding_window") else FULL]

    @classmethod
    def config_of(cls, model: ModelConfig, task: str, pad_id: int) -> Json:
        return super().config_of(model, task, pad_id) | {"sliding_window": _sliding_window(model)}


class Qwen2(_Rotary):
    model_type = "qwen2"
    architectures: ClassVar = _architectures("Qwen2")
    constants: ClassVar = _Rotary.constants | {"query_key_value_bias": True}

    def _layer_types(self) -> list[str]:
        kinds = self.config["layer_types"]
        if not set(kinds) <= ({FULL, SLIDING} if self.has("sliding_window") else {FULL}):
            raise self.unsupported("layer_types")
        return kinds

    @classmethod
    def config_of(cls, model: ModelConfig, task: str, pad_id: int) -> Json:
        windowed = _windowed(model)
        return super().config_of(model, task, pad_id) | {
            "use_sliding_window": any(windowed),
            "sliding_window": _sliding_window(model),
            "layer_types": [SLIDING if slides else FULL for slides in windowed],
        }


class Qwen3(Qwen2):
    model_type = "qwen3"
    architectures: ClassVar = _architectures("Qwen3")
    constants: ClassVar = _Rotary.constants | {"query_key_norm": True}
    fixed: ClassVar = _Rotary.fixed | {"attention_bias": False}


def _head_variants(model: ModelConfig, variant: str) -> list[str]:
    """A variant that the modelling file lacks becomes `dot_product`, so the export is refused."""
    groups = head_groups(variant, model.num_heads, model.num_kv_heads)
    names = {head: group.variant for group in groups for head in group.kv_heads}
    return [x if x in _IN_MODELLING_FILE else _VARIANTS[FULL] for _, x in sorted(names.items())]


class SynthesizerLlama(_Rotary):
    model_type, parsed_as, code = "synthesizer_llama", "llama", "modeling_synthesizer.py"
    architectures: ClassVar = {"SynthesizerLlamaForCausalLM": LANGUAGE_MODELING}
    keys: ClassVar = _Rotary.keys | {"mlp_bias": "use_bias", "query_key_norm": "query_key_norm"}
    group: ClassVar = "self_attn.groups.{variant}"
    fixed: ClassVar = _Rotary.fixed | {
        "auto_map": {
            "AutoConfig": "modeling_synthesizer.SynthesizerLlamaConfig",
            "AutoModelForCausalLM": "modeling_synthesizer.SynthesizerLlamaForCausalLM",
        }
    }

    def _read_keys(self) -> Json:
        keys = super()._read_keys()
        layers, windows, sinks = (self.config[x] for x in ("head_variants", "windows", "sinks"))
        is_whole = list(map(len, layers)) == [keys["num_kv_heads"]] * keys["num_layers"]
        if not is_whole or any(x not in _IN_MODELLING_FILE for heads in layers for x in heads):
            raise self.unsupported("head_variants")
        if len(windows) != keys["num_layers"]:
            raise self.unsupported("windows")
        keys["query_key_value_bias"] = self.config["attention_bias"] and not keys["use_bias"]
        return keys | {"attention": tuple(map("|".join, layers)), "window": windows, "sinks": sinks}

    @classmethod
    def config_of(cls, model: ModelConfig, task: str, pad_id: int) -> Json:
        return super().config_of(model, task, pad_id) | {
            "attention_bias": model.use_bias or model.query_key_value_bias,
            "head_variants": [_head_variants(model, x) for x in model.variants("decoder")],
            "windows": list(model.windows("decoder")),
            "sinks": model.sinks,
            "auto_map": cls.fixed["auto_map"],
        }
