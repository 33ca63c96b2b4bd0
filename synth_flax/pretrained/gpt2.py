"""GPT-2 (Radford et al., 2019)."""

import json
from typing import Any, ClassVar

import numpy as np
from etils import epath

from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.data.tokenizers.hugging_face import HuggingFaceTokenizer
from synth_flax.pretrained.family import (
    DOT_PRODUCT,
    Family,
    Parameters,
    Take,
    join_heads,
    split_heads,
)
from synth_flax.runs.exports import read_json


class Gpt2(Family):
    architectures = ("GPT2LMHeadModel", "GPT2Model")
    defaults: ClassVar = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "eos_token_id": 50256,
    }
    fixed: ClassVar = {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    prefix = "transformer."
    embedding = "wte.weight"
    unused = ("h.*.attn.bias", "h.*.attn.masked_bias")

    def settings(self, untied: bool) -> dict[str, Any]:
        config = self.config
        model = {
            "width": config["n_embd"],
            "num_layers": config["n_layer"],
            "num_heads": config["n_head"],
            "feed_forward_width": config.get("n_inner", 4 * config["n_embd"]),
            "activation": self.activation("activation_function", config["activation_function"]),
            "max_length": config["n_positions"],
            "scale_logits": config["scale_attn_weights"],
            "embedding_scale": "none",
            "norm_epsilon": config["layer_norm_epsilon"],
            "use_bias": True,
        }
        return {"task": "language_modeling", "model": model, "train": {"batch_size": 4}}

    def tokenizer(self, folder: epath.Path) -> Tokenizer:
        path, eos = folder / "tokenizer.json", self.config["eos_token_id"]
        definition = path.read_bytes().decode() if path.exists() else _from_merges(folder)
        return HuggingFaceTokenizer(definition, eos_id=eos, start_id=eos)

    def parameters(self, take: Take) -> Parameters:
        yield "decoder/positions", take("wpe.weight")
        modules = {"norm": (take("ln_f.weight"), take("ln_f.bias"))}
        for index in range(self.config["n_layer"]):
            block = self._block(take, index)
            modules |= {f"layer_{index}/{path}": pair for path, pair in block.items()}
        for path, (weight, bias) in modules.items():
            yield f"decoder/{path}/{'scale' if path.endswith('norm') else 'kernel'}", weight
            yield f"decoder/{path}/bias", bias

    def _block(self, take: Take, index: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        def module(name: str) -> tuple[np.ndarray, np.ndarray]:
            return take(f"h.{index}.{name}.weight"), take(f"h.{index}.{name}.bias")

        heads, (kernel, bias) = self.config["n_head"], module("attn.c_proj")
        block = {
            "attention_norm": module("ln_1"),
            "attention/output": (join_heads(kernel, heads), bias),
            "feed_forward_norm": module("ln_2"),
            "feed_forward/up": module("mlp.c_fc"),
            "feed_forward/down": module("mlp.c_proj"),
        }
        fused = (np.split(array, 3, axis=-1) for array in module("attn.c_attn"))
        names = (f"{DOT_PRODUCT}/query", f"{DOT_PRODUCT}/key", "value")
        for name, kernel, bias in zip(names, *fused, strict=True):
            block[f"attention/{name}"] = split_heads(kernel, heads), bias.reshape(heads, -1)
        return block


def _from_merges(folder: epath.Path) -> str:
    """The `tokenizer.json` that an older folder's two files stand for."""
    lines = (folder / "merges.txt").read_bytes().decode().splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges}
    return json.dumps(
        {"version": "1.0", "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    )
