import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import synth_flax
from synth_flax.errors import UserError
from tests.runs import TINY_GPT2

pytestmark = pytest.mark.usefixtures("devices")
SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY_GPT2, tmp_path / "model")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "mamba"}, "architecture is 'mamba', and only bert, .* are supported"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClassification"),
        ({"activation_function": "mish"}, "activation_function mish is not supported"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx True"),
        ({"n_layer": 3}, "lacks the tensor h.2"),
        ({"n_layer": 1}, "nothing explains its tensor h.1"),
        ({"n_positions": 32}, r"positions is \(16, 8\), where its config needs \(32, 8\)"),
    ],
)
def test_a_config_that_does_not_explain_the_weights(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        synth_flax.load(folder)


def test_a_stray_tensor(folder):
    save_file(load_file(folder / SHARD) | {"score.weight": np.ones(2)}, folder / SHARD)
    with pytest.raises(UserError, match=r"nothing explains its tensor score\.weight"):
        synth_flax.load(folder)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("model.safetensors.index.json", None, "Pickled weights are never read"),
        (SHARD, b"cut short", f"cannot read .*{SHARD}"),
        ("merges.txt", None, "tokenizer of .*merges.txt"),
        ("config.json", b"[1]", "not a JSON object"),
        ("config.json", None, "is not a run or a model"),
    ],
)
def test_a_missing_or_broken_file(folder, name, content, message):
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        synth_flax.load(folder)


def test_with_no_network_the_model_that_is_not_cached_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="hf:someone/model is not cached"):
        synth_flax.load("hf:someone/model")
    with pytest.raises(UserError, match="is not a model's name"):
        synth_flax.load("hf:a/b/c")


def test_a_longer_length_needs_weights_that_do_not_depend_on_it():
    with pytest.raises(UserError, match=r"max_length was 16 and is now 17.*init_from can extend"):
        synth_flax.load(TINY_GPT2, ["model.max_length=17"])
