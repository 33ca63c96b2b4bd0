"""Folders written for `transformers` open as the same model, here and there."""

import json
import os
import runpy

import jax
import numpy as np
import pytest
from etils import epath

import synth_flax
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.data.tokenizers.building import tokenizer_from_json
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import Classifier, Decoder, EncoderDecoder, MaskedLanguageModel
from synth_flax.models.shapes import variable_shapes
from synth_flax.pretrained.writing import CODE, FILES, write_transformers
from tests.data.test_released_tokenizers import RELEASED
from tests.pretrained.folders import (
    FOLDERS,
    REFERENCES,
    TINY,
    Opened,
    assert_same_ids,
    assert_same_outputs,
    log_probs,
    opened,
)

MODERN = {"position_embedding": "rotary", "norm": "rms", "feed_forward": "gated"}
GATED = {"attention": ("local_gated",)}
T5 = {"position_embedding": "none", "position_bias": "relative", "scale_logits": False}
OWN = {
    "gpt2": (Decoder, {"position_embedding": "sinusoidal", "scan": True}),
    "llama": (Decoder, MODERN | {"query_key_value_bias": True, "embedding_scale": "output"}),
    "mistral": (Decoder, MODERN | {"attention": ("local_dot_product",), "window": 4}),
    "qwen3": (Decoder, MODERN | {"query_key_norm": True, "num_kv_heads": 1, "rope_factor": 2}),
    "t5": (
        EncoderDecoder,
        T5 | {"norm": "rms", "feed_forward": "gated", "activation": "gelu_exact"},
    ),
    "roberta": (Classifier, {"norm_position": "after", "pooling": "first", "pooler": "tanh"}),
}


def own_model(kind, keys):
    sizes = {"width": 8, "num_layers": 2, "num_heads": 2, "max_length": 64}
    config = ModelConfig(**{"attention": ("dot_product",), **sizes, **keys})
    labels = ("no", "yes") * (kind is Classifier)
    tokenizer = ByteTokenizer(2).with_options(special_tokens="masks")
    network, rng = kind(config, tokenizer.size, len(labels)), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda leaf: rng.normal(0, 0.4, leaf.shape).astype(np.float32), variable_shapes(network)
    )
    return Opened(network, variables, tokenizer, labels, DecodeConfig(temperature=0.7, top_p=0.9))


def written(model, folder):
    folder.mkdir()
    write_transformers(epath.Path(folder), *model)
    assert set(os.listdir(folder)) <= {*FILES, *CODE}
    return folder


def model_type(folder):
    return json.loads((folder / "config.json").read_text("utf-8"))["model_type"]


@pytest.mark.parametrize("name", [*TINY, "tiny_gpt2"])
def test_an_imported_model_comes_back_unchanged(name, tmp_path):
    before = opened(FOLDERS / name)
    after = opened(written(before, tmp_path / "out"))
    assert (after.network, after.labels) == (before.network, before.labels)
    assert model_type(tmp_path / "out") == model_type(FOLDERS / name)
    assert after.tokenizer.end_ids == before.tokenizer.end_ids
    jax.tree.map(np.testing.assert_array_equal, after.variables, before.variables)
    if name in REFERENCES:
        assert_same_ids(after, REFERENCES[name])


@pytest.mark.parametrize("family", OWN)
def test_a_model_trained_here_keeps_its_outputs(family, tmp_path):
    before, text = own_model(*OWN[family]), "naïve <extra_id_1></s>"
    after = opened(written(before, tmp_path / "out"))
    assert model_type(tmp_path / "out") == family
    ids = before.tokenizer.encode(text).tolist()
    assert after.tokenizer.encode(text).tolist() == ids
    assert after.decode == (DecodeConfig() if before.labels else before.decode)
    np.testing.assert_allclose(log_probs(after, [ids]), log_probs(before, [ids]), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        (Decoder, {"attention": ("random",)}, r"model.attention=dot_product \(it is random\)"),
        (Decoder, {"position_bias": "relative"}, "gpt2, needs model.position_bias=none"),
        (Decoder, {"head_dim": 3}, "model.head_dim=4"),
        (Decoder, MODERN | {"scale_logits": False}, "llama, needs model.scale_logits=True"),
        (Decoder, MODERN | {"attention": ("local_dense+local_random",)}, r"is local_dense\+local"),
        (Decoder, MODERN | {"attention": ("random|local_gated",)}, r"it is random\|local_gated"),
        (Decoder, MODERN | GATED | {"position_bias": "recency"}, "needs model.position_bias=none"),
        (Decoder, GATED, r"gpt2, needs model.attention=dot_product \(it is local_gated"),
        (EncoderDecoder, T5, "t5, needs model.norm=rms"),
        (Classifier, {"norm_position": "after", "pooler": "tanh"}, "model.pooling=first"),
        (MaskedLanguageModel, {"norm_position": "after"}, "model.output_transform=True"),
    ],
)
def test_the_key_that_prevents_it_is_named(kind, keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        write_transformers(epath.Path(tmp_path), *own_model(kind, keys))
    assert not os.listdir(tmp_path)


@pytest.mark.usefixtures("devices")
def test_a_masked_language_model_is_fine_tuned_as_a_classifier_and_served(tmp_path):
    rows = [{"text": "the cat", "label": "no"}, {"text": "walks", "label": "yes"}] * 4
    overrides = [f"init_from={FOLDERS / 'tiny_bert_masked'}", f"workdir={tmp_path / 'run'}"]
    overrides += ["task=classification", "lora.rank=2", "model.param_dtype=bfloat16"]
    overrides += ["train.steps=20", "train.batch_size=8", "optimizer.learning_rate=0.03"]
    model = synth_flax.train("fine_tune", overrides, train_data=rows, eval_data=rows)
    model.save(tmp_path / "out", format="transformers")
    assert model_type(tmp_path / "out") == "bert"
    served, texts = opened(tmp_path / "out"), ["the cat", "walks"]
    ids = [[*served.tokenizer.begin(x), 3] for x in served.tokenizer.encode(texts)]
    probabilities = np.exp(log_probs(served, ids)[:, 0])
    assert [served.labels[i] for i in probabilities.argmax(1)] == ["no", "yes"]
    np.testing.assert_allclose(probabilities, model.probabilities(texts), atol=0.02)


def test_a_qwen2_needs_the_tokenizer_that_transformers_would_give_it(tmp_path):
    model = opened(FOLDERS / "tiny_qwen2")
    released = tokenizer_from_json(RELEASED["tiny_qwen2"][0])
    assert model_type(written(model._replace(tokenizer=released), tmp_path / "a")) == "qwen2"
    other = model._replace(tokenizer=opened(FOLDERS / "tiny_gpt2").tokenizer)
    assert model_type(written(other, tmp_path / "b")) == "synthesizer_llama"
    assert opened(tmp_path / "b").tokenizer.encode("a 123").tolist() == [
        *other.tokenizer.encode("a 123")
    ]


@pytest.mark.torch
@pytest.mark.parametrize("name", [*TINY, *OWN])
def test_transformers_opens_the_export_as_the_same_model(name, tmp_path):
    pytest.importorskip("torch")
    model = own_model(*OWN[name]) if name in OWN else opened(FOLDERS / name)
    references = runpy.run_path(FOLDERS / "make.py")["references"]
    reference = references(written(model, tmp_path / "out"))
    assert_same_ids(model, reference)
    assert_same_outputs(model, reference, 1e-4)
