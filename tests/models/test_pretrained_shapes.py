"""The blocks express T5 and GPT-2: given their weights, they give their published outputs."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from synth_flax.data.batching import collate
from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.layers.config import ModelConfig
from synth_flax.models.decoder import Decoder
from synth_flax.models.encoder_decoder import EncoderDecoder

T5 = ModelConfig(
    size="base",
    attention=("dot_product",),
    position_bias="relative",
    position_embedding="none",
    embedding_scale="output",
    scale_logits=False,
    norm="rms",
    activation="relu",
)
GPT2 = ModelConfig(
    size="large",
    num_layers=6,
    max_length=1024,
    attention=("dot_product",),
    embedding_scale="none",
    norm_epsilon=1e-5,
    use_bias=True,
)
SELF = ("logits/dot_product/query", "logits/dot_product/key", "value")


def by_head(kernel):
    return kernel.reshape(len(kernel), -1, 64).swapaxes(0, 1)


def t5_parameters(weights):
    yield "embedding/tokens", weights["shared.weight"]
    for side in ("encoder", "decoder"):
        bias = weights[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        yield f"{side}/position_bias/table", bias.T
        yield f"{side}/norm/scale", weights[f"{side}.final_layer_norm.weight"]
        kinds = ["attention", *["cross_attention"] * (side == "decoder"), "feed_forward"]
        for layer, index in np.ndindex(6, len(kinds)):
            ours, theirs = (
                f"{side}/layer_{layer}/{kinds[index]}",
                f"{side}.block.{layer}.layer.{index}",
            )
            yield f"{ours}_norm/scale", weights[f"{theirs}.layer_norm.weight"]
            if kinds[index] == "feed_forward":
                yield f"{ours}/up/kernel", weights[f"{theirs}.DenseReluDense.wi.weight"].T
                yield f"{ours}/down/kernel", weights[f"{theirs}.DenseReluDense.wo.weight"].T
                continue
            theirs += ".EncDecAttention" if index else ".SelfAttention"
            for name in ("query", "key", "value") if index else SELF:
                letter = name.rpartition("/")[2][0]
                yield f"{ours}/{name}/kernel", by_head(weights[f"{theirs}.{letter}.weight"].T)
            yield f"{ours}/output/kernel", weights[f"{theirs}.o.weight"].T.reshape(8, 64, 512)


def gpt2_parameters(weights):
    def get(name):
        return (weights[f"transformer.{name}.{part}"] for part in ("weight", "bias"))

    yield "embedding/tokens", weights["transformer.wte.weight"]
    yield "decoder/positions", weights["transformer.wpe.weight"]
    yield from zip(("decoder/norm/scale", "decoder/norm/bias"), get("ln_f"), strict=True)
    for layer in range(6):
        parts = {
            "attention_norm/scale": get(f"h.{layer}.ln_1"),
            "feed_forward_norm/scale": get(f"h.{layer}.ln_2"),
            "feed_forward/up/kernel": get(f"h.{layer}.mlp.c_fc"),
            "feed_forward/down/kernel": get(f"h.{layer}.mlp.c_proj"),
        }
        kernel, bias = get(f"h.{layer}.attn.c_proj")
        parts["attention/output/kernel"] = kernel.reshape(12, 64, 768), bias
        kernels, biases = (np.split(x, 3, axis=-1) for x in get(f"h.{layer}.attn.c_attn"))
        for name, kernel, bias in zip(SELF, kernels, biases, strict=True):
            parts[f"attention/{name}/kernel"] = by_head(kernel), bias.reshape(12, 64)
        for name, (weight, bias) in parts.items():
            yield f"decoder/layer_{layer}/{name}", weight
            yield f"decoder/layer_{layer}/{name.rpartition('/')[0]}/bias", bias


@pytest.mark.parametrize(
    "name, network, parameters",
    [
        ("google-t5/t5-small", EncoderDecoder(T5, 32128), t5_parameters),
        ("distilbert/distilgpt2", Decoder(GPT2, 50257), gpt2_parameters),
    ],
    ids=["t5", "gpt2"],
)
def test_log_probabilities_match(shared_data, name, network, parameters):
    case = json.loads((shared_data / "pretrained_outputs.json").read_text())[name][0]
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    decoder = [*case["ids"], 0] if "ids" in case else [0, *case["target_ids"]]
    pair = Pair(np.array(case.get("source_ids", NO_TOKENS)), np.array(decoder))
    batch = collate([[pair]], Shape(len(pair.source), len(decoder) - 1))
    params = unflatten_dict(dict(parameters(weights)), sep="/")
    log_probabilities = jax.nn.log_softmax(jax.jit(network.apply)({"params": params}, batch))[0]
    top = np.take_along_axis(np.asarray(log_probabilities), np.array(case["top5_ids"]), axis=1)
    np.testing.assert_allclose(top, case["top5_log_probs"], atol=1e-3)
