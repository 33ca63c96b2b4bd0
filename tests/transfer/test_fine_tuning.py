"""`init_from`, as a user gives it."""

import logging
import shutil

import jax
import numpy as np
import pytest
import yaml

import synth_flax
from synth_flax.conversion import converting
from synth_flax.errors import UserError
from synth_flax.runtime.configuring import read_config
from synth_flax.training.run import prepare_run
from synth_flax.training.trainer import train, train_run
from tests.runs import (
    FIXTURES,
    TINY_GPT2,
    named_leaves,
    sentences,
    small_config,
    write_rows,
    write_text,
)

pytestmark = pytest.mark.usefixtures("devices")


def tuning(tmp_path, source, data, *keys, name="run"):
    places = [f"init_from={source}", f"workdir={tmp_path / name}", f"data.train={data}"]
    return read_config(
        "fine_tune", [*places, "train.steps=3", "optimizer.learning_rate=0.01", *keys]
    )


def labelled(path, labels):
    rows = [{"text": t, "label": labels[n % len(labels)]} for n, t in enumerate(sentences(30))]
    return write_rows(path, rows)


def test_lora_trains_adapters_alone_resumes_and_exports_merged(tmp_path, devices):
    devices(2)
    keys = ("lora.rank=2", "lora.targets=*/value/*", "model.scan=true", "parallel.fsdp=2")
    config = tuning(tmp_path, TINY_GPT2, write_text(tmp_path / "a.txt"), *keys)
    prepared = prepare_run(config)
    assert all(name.startswith("lora/") for name in named_leaves(prepared.plan.abstract.optimizer))
    loss = train_run(prepared)["loss"]
    assert train(config)["loss"] == loss

    synth_flax.export(str(tmp_path / "run"), tmp_path / "export")
    before = synth_flax.load(TINY_GPT2)
    after = synth_flax.load(tmp_path / "export", [f"data.train={tmp_path}/a.txt"])
    assert after.evaluate()["loss"] == pytest.approx(loss, abs=1e-5)
    was, now = named_leaves(before.variables), named_leaves(after.variables)
    assert [name for name in was if not np.array_equal(was[name], now[name])] == [
        f"params/decoder/layer_{number}/attention/value/kernel" for number in range(2)
    ]


def test_the_adapters_of_a_frozen_matrix_are_frozen(tmp_path):
    keys = ("lora.rank=2", "lora.targets=*/value/*", "train.freeze=decoder/layer_0/*")
    prepared = prepare_run(tuning(tmp_path, TINY_GPT2, write_text(tmp_path / "a.txt"), *keys))
    assert {name.split("/")[2] for name in named_leaves(prepared.plan.abstract.optimizer)} == {
        "layer_1"
    }


@pytest.mark.parametrize("key", ["train.freeze", "lora.targets", "lora.also_train"])
def test_scanning_hides_no_layer_from_a_pattern(tmp_path, key):
    keys = ("model.num_layers=3", "model.attention=dense,dense,random", "model.scan=true")
    keys += ("lora.rank=1", f"{key}=decoder/layer_*")
    with pytest.raises(UserError, match=f"{key} matches decoder/layer_0/.*layers_0_to_1"):
        prepare_run(small_config(tmp_path / "run", write_text(tmp_path / "a.txt"), *keys))


def test_a_new_head_is_never_frozen(tmp_path):
    data, keys = (
        labelled(tmp_path / "a.jsonl", ["no", "yes"]),
        ("task=classification", "lora.rank=1"),
    )
    with pytest.raises(UserError, match="head is new, and cannot learn"):
        prepare_run(tuning(tmp_path, TINY_GPT2, data, *keys, "train.freeze=head/*"))
    prepared = prepare_run(tuning(tmp_path, TINY_GPT2, data, *keys, "lora.also_train=*/scale"))
    assert not prepared.plan.step.optimizer.freezing.is_frozen(("head", "kernel"))


def test_lora_trains_new_and_grown_weights_also_once_its_origin_is_gone(tmp_path):
    origin = shutil.copytree(TINY_GPT2, tmp_path / "origin")
    keys = ("lora.rank=1", "model.attention=dot_product,random", "model.max_length=20")
    config = tuning(tmp_path, origin, write_text(tmp_path / "a.txt"), *keys)
    train(config, [lambda row: True])
    shutil.rmtree(origin)
    train(tuning(tmp_path, origin, tmp_path / "a.txt", *keys, "train.steps=4"))
    was, now = (
        named_leaves(synth_flax.load(tmp_path / "run" / "checkpoints" / step).variables)
        for step in "34"
    )
    changed = {name for name in was if not np.array_equal(was[name], now[name])}
    assert {name for name in changed if not name.endswith("kernel")} == {
        "params/decoder/layer_1/attention/logits/random/table",
        "params/decoder/positions",
    }
    assert not any("feed_forward" in name for name in changed)


def test_lora_trains_the_new_weights_of_a_conversion(tmp_path):
    keys = ["model.attention=random+dot_product", "lora.rank=1", "train.steps=2"]
    keys += [f"data.train={write_text(tmp_path / 'a.txt')}", "train.batch_size=2"]
    config = converting.begin(str(TINY_GPT2), f"{tmp_path}/run", keys)[1].config
    trained = named_leaves(prepare_run(config).plan.abstract.optimizer)
    assert any(name.startswith("decoder/layer_0/attention/logits/random/") for name in trained)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.attention": "local_dense", "model.window": "4"},
        {"model.attention": "random,dot_product", "model.max_length": "8"},
        {"model.decoder_attention": "dense", "model.position_bias": "recency"},
    ],
)
def test_what_a_users_own_file_sets_counts_as_an_override_does(tmp_path, keys):
    origin, own = f"init_from={TINY_GPT2}", {"extends": "demo", **keys}
    expected = read_config("demo", [origin, *(f"{key}={keys[key]}" for key in keys)]).model
    assert expected != read_config("demo", [origin]).model and expected.width == 8
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(own))
    (tmp_path / "mine.yaml").write_text("extends: base")
    for source in (own, tmp_path / "base.yaml", tmp_path / "mine.yaml"):
        assert read_config(source, [origin]).model == expected
        later = read_config(source, [origin, "model.attention=local_random", "model.max_length=9"])
        assert set(later.model.variants("decoder")) == {"local_random"} and later.limits.target == 9


@pytest.mark.parametrize("keys", [{"model.size": "tiny"}, {"model.width": 16}])
def test_a_shape_in_a_users_own_file_is_refused(tmp_path, keys):
    places = [f"init_from={TINY_GPT2}", f"workdir={tmp_path}/run", "data.train=unread.txt"]
    with pytest.raises(UserError, match=r"cannot start from .*model\.width was 8"):
        prepare_run(read_config(keys, places))


def test_a_language_model_becomes_a_classifier_whose_head_follows_the_labels(tmp_path, caplog):
    caplog.set_level(logging.INFO, "synth_flax")
    keys = ("task=classification", "model.attention=random", "model.max_length=24")
    keys += ("train.freeze=encoder/*", "data.buckets=1")
    train(tuning(tmp_path, TINY_GPT2, labelled(tmp_path / "a.jsonl", ["no", "yes", "007"]), *keys))
    for words in ["resized: encoder/positions", "head/kernel", "dropped: ", "new, yet frozen"]:
        assert words in caplog.text
    model, original = synth_flax.load(tmp_path / "run"), synth_flax.load(TINY_GPT2)
    assert model.labels == ("007", "no", "yes") and model.config.model.causal_encoder
    jax.tree.map(
        np.testing.assert_array_equal,
        model.variables["params"]["encoder"]["layer_1"]["feed_forward"],
        original.variables["params"]["decoder"]["layer_1"]["feed_forward"],
    )

    for labels, kept in [(["no", "yes"], True), (["a", "b", "c"], False)]:
        data = labelled(tmp_path / f"{kept}.jsonl", labels)
        again = prepare_run(tuning(tmp_path, tmp_path / "run", data, name="again"))
        assert again.data.vocabulary.labels == (model.labels if kept else tuple(labels))
        assert [path[1] for path in again.start.origin.transfer.new] == (
            [] if kept else ["head"] * 2
        )


def test_a_plan_takes_the_architecture_of_an_origin_that_exists():
    for origin, width in [(TINY_GPT2, 8), ("runs/not_yet", 128)]:
        assert read_config("demo", [f"init_from={origin}"], needs_origin=False).model.width == width


@pytest.mark.parametrize(
    "key, message",
    [
        ("model.num_heads=4", "cannot start from .*num_heads was 2 and is now 4"),
        ("task=translation", "needs another kind of model"),
        ("tokenizer.vocab_size=999", "tokenizer.vocab_size was 260"),
        ("lora.also_train=*/tabel", "lora.also_train .*tabel matches no"),
        ("lora.targets=*/valeu/*", "lora.targets .*valeu.* matches no"),
        (f"distill.teacher={FIXTURES}/format_1/language_model", "same tokenizer"),
    ],
)
def test_a_refusal_comes_before_anything_is_written(tmp_path, key, message):
    with pytest.raises(UserError, match=message):
        train(tuning(tmp_path, TINY_GPT2, write_text(tmp_path / "a.txt"), "lora.rank=1", key))
    assert not (tmp_path / "run").exists()
