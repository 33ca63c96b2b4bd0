"""Runs whose examples are split over devices, and the pod's configs on an accelerator's code."""

import re

import jax
import numpy as np
import pytest

from synth_flax.benchmark.planning import lower_train_step
from synth_flax.errors import UserError
from synth_flax.parallel.mesh import build_mesh
from synth_flax.runtime.devices import check_mesh
from synth_flax.training import loss
from tests.attention import harness
from tests.runs import logged, small_config, train_small, write_pairs, write_text

HYBRID = (
    *("model.attention=local_dense,dot_product", "model.position_embedding=rotary"),
    *("model.max_length=32", "model.window=4", "model.sinks=2", "data.packing=true"),
)


@pytest.mark.slow
def test_losses_equal_one_devices_and_a_run_resumes_with_another_split(
    tmp_path, devices, monkeypatch
):
    text, one, split = write_text(tmp_path / "a.txt"), tmp_path / "one", tmp_path / "split"
    keys = [*HYBRID, "optimizer.schedule=constant", "optimizer.warmup_fraction=0"]
    train_small(one, text, *keys, "train.steps=6")
    devices(8)
    # The loss goes in parts, which do not divide a device's tokens.
    monkeypatch.setattr(loss, "CPU_LOGITS", 1)
    monkeypatch.setattr(loss, "MIN_TOKENS", 12)
    train_small(split, text, *keys, "train.steps=3", "parallel.sequence=4", "parallel.fsdp=2")
    train_small(split, text, *keys, "train.steps=6", "parallel.sequence=2", "parallel.tensor=2")
    np.testing.assert_allclose(logged(split), logged(one), atol=1e-4)
    ends = [logged(run, "eval/loss")[-1] for run in (split, one)]
    np.testing.assert_allclose(*ends, atol=1e-4)


@pytest.mark.slow
def test_an_encoder_decoder_is_split_too(tmp_path, devices):
    pairs = write_pairs(tmp_path / "a.jsonl")
    keys = [*HYBRID, "task=translation", "train.steps=3", "decode.max_new_tokens=2"]
    train_small(tmp_path / "one", pairs, *keys)
    devices(2)
    train_small(tmp_path / "split", pairs, *keys, "parallel.sequence=2")
    np.testing.assert_allclose(logged(tmp_path / "split"), logged(tmp_path / "one"), atol=1e-4)


def test_no_device_of_a_local_model_holds_a_whole_examples_activations(tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "CPU_LOGITS", 1)
    keys = [*HYBRID, "model.attention=local_dense", "model.num_layers=1", "model.max_length=1000"]
    config = small_config(tmp_path, "unread", *keys, "parallel.sequence=4")
    *_, lowered = lower_train_step(config, build_mesh(config.parallel, jax.devices()[:4]))
    text = lowered.compile().as_text()
    assert re.search(r"f32\[8,250,16\]", text) and "collective-permute" in text
    assert not re.search(r"f32\[[\d,]*\b(1000|8000)\b[\d,]*16\]", text)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            ["model.attention=local_random,random+dot_product"],
            "cannot split 'random\\+dot_product'",
        ),
        (
            ["model.attention=local_random", "model.max_length=30"],
            "must divide the decoder's length",
        ),
        (["parallel.mode=pmap"], "sequence axis"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        config = small_config(tmp_path, "unread", *keys, "parallel.sequence=4")
        check_mesh(config, build_mesh(config.parallel))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("pod_1b", []),
        ("pod_1b_long", ["model.num_kv_heads=2"]),
        ("pod_1b_long", ["model.num_kv_heads=2", "parallel.sequence=4", "model.max_length=256"]),
    ],
)
def test_the_pod_configs_learn_real_text_on_a_gpus_code(tmp_path, shared_data, devices, name, keys):
    devices(4)
    text = shared_data / "tiny_shakespeare/input.txt.gz"
    small = [
        *("model.width=32", "model.num_layers=4", "model.num_heads=4", "model.max_length=128"),
        *("tokenizer.kind=bytes", "data.eval=null", "data.eval_limit=8", "train.steps=40"),
        *("optimizer.learning_rate=1e-2", *keys),
    ]
    with harness.taking("cudnn"):
        scores = train_small(tmp_path / "run", text, *small, name=name)
    # The bytes' frequencies alone give 3.31 nats.
    assert logged(tmp_path / "run")[0][1] > 5 and scores["loss"] < 3.2
