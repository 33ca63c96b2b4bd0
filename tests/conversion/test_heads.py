"""`convert.cache_share` with no other key, and the report that it gives."""

import collections
import json
import logging

import pytest
from click.testing import CliRunner

import synth_flax
from synth_flax.cli.main import main
from synth_flax.conversion import converting, gates, surgery
from synth_flax.conversion.quality import warn_of_lost_keys
from synth_flax.conversion.request import Request
from synth_flax.errors import UserError
from synth_flax.pretrained.locate import open_model
from synth_flax.tasks.datasets import TaskSources
from tests.runs import TINY_GPT2, write_rows, write_text

pytestmark = pytest.mark.usefixtures("devices")
LLAMA = str(TINY_GPT2.parent / "tiny_llama")


@pytest.fixture
def count_calls(monkeypatch):
    calls = collections.Counter()

    def count(*methods):
        for owner, name in methods:

            def call(*arguments, name=name, method=getattr(owner, name)):  # noqa: B008
                calls[name] += 1
                return method(*arguments)

            monkeypatch.setattr(owner, name, call)
        return calls

    return count


def read(context, *keys):
    saved = open_model(LLAMA)
    saved.record["config"]["model"] |= {"max_length": context, "max_target_length": context}
    return Request.read(saved, LLAMA, "out", ["convert.cache_share=0.51", *keys])


def test_the_defaults_follow_the_teachers_context_and_the_variant(devices):
    request = read(8192)
    model, config = request.config.model, request.config
    assert (model.attention, model.window, model.sinks) == (("local_dot_product",), 256, 1)
    assert (model.max_length, request.report_length, config.train.batch_size) == (512, 8192, 1)
    assert (request.options.match_steps, config.distill.weight) == (0, 1)
    assert read(8192, "model.attention=local_gated").options.match_steps == 200
    assert read(8192, "model.window=512").config.model.max_length == 1024
    assert read(1024, "model.attention=random").config.model.max_length == 1024
    assert read(8192, "model.attention=local_gated").config.model.window == 128
    assert read(8192, "model.max_length=128").config.model.window == 64
    assert read(64).config.model.window == 16
    devices(2)
    assert read(8192, "train.accumulation=3").config.train.batch_size == 6


@pytest.mark.slow
def test_one_key_converts_heads_opens_the_data_once_and_reports_pass_keys(tmp_path, count_calls):
    calls = count_calls((TaskSources, "training_set"), (TaskSources, "evaluation_set"))
    out, text = tmp_path / "out", write_text(tmp_path / "a.txt")
    keys = [f"data.train={text}", "convert.cache_share=0.7", "model.max_length=160"]
    keys += ["convert.gate_steps=2", "train.steps=2", "model.scan=true"]
    result = CliRunner().invoke(main, ["convert", LLAMA, str(out), *keys, "--json"])
    report = json.loads(result.stdout)
    assert calls == {"training_set": 1, "evaluation_set": 1}
    assert 0.6 < report["after"]["cache_bytes"] / report["before"]["cache_bytes"] <= 0.7
    variants = synth_flax.load(out).config.model.variants("decoder")
    for row in report["ranking"]["gates"]:
        by_head = variants[int(row["layer"].removeprefix("decoder:"))].split("|")
        assert (by_head[row["head"] % len(by_head)] == "local_dot_product") == row["converted"]
    saved = json.loads((out / "conversion_scores.json").read_text())
    for when in ("before", "unrecovered", "after"):
        assert saved[when].items() <= report[when].items()
        assert saved[when]["pass_keys_distance"] >= 80 and "pass_keys" in saved[when]


@pytest.mark.slow
def test_one_fitting_and_one_set_of_gates_serve_several_shares(tmp_path, count_calls):
    calls = count_calls((surgery.Surgery, "_fit"), (gates.Gated, "gradient"))
    keys = [f"data.train={write_text(tmp_path / 'a.txt')}", f"convert.work_folder={tmp_path}/work"]
    keys += ["model.attention=local_dense", "model.window=4", "model.max_length=16"]
    keys += ["convert.report_length=64", "convert.tokens=256", "train.steps=0"]
    keys += ["convert.fit_steps=3", "convert.match_steps=3", "convert.gate_steps=3"]
    few, many = (
        converting.begin(LLAMA, f"{tmp_path}/{share}", [*keys, f"convert.cache_share={share}"])[1]
        for share in (0.8, 0.3)
    )
    assert calls == {"_fit": 2, "gradient": 3} and set(few.units) < set(many.units)


@pytest.mark.parametrize("after, is_warned", [(49.0, True), (50.0, False)])
def test_a_recovery_that_loses_pass_keys_is_pointed_out(caplog, after, is_warned):
    with caplog.at_level(logging.WARNING):
        warn_of_lost_keys({"pass_keys": 50.0}, {"pass_keys": after})
        warn_of_lost_keys({}, {"pass_keys": after})
    assert ("found 50% of the pass keys before" in caplog.text) == is_warned


def choose_without_gradients(monkeypatch, model, out, *keys):
    """Returns how many steps the gates took."""
    steps = []
    monkeypatch.setattr(gates.Gated, "gradient", lambda _, at, batch: steps.append(1) or 0 * at)
    converting.begin(model, str(out), [*keys, "convert.count=1", "train.steps=0"])
    return len(steps)


def test_an_encoder_decoder_takes_every_step_of_the_gates(tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "a.jsonl", [{"source": "red cat", "target": "red cat"}] * 20)
    keys = [f"data.train={rows}", "convert.gate_steps=6", "model.window=2"]
    t5 = str(TINY_GPT2.parent / "tiny_t5")
    assert choose_without_gradients(monkeypatch, t5, tmp_path / "out", *keys) == 6


def test_rows_that_all_fit_in_the_window_are_pointed_out(tmp_path, monkeypatch, caplog):
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "red cat"}] * 20)
    keys = [f"data.train={rows}", "data.packing=true", "convert.gate_steps=1"]
    with caplog.at_level(logging.WARNING):
        choose_without_gradients(monkeypatch, LLAMA, tmp_path / "out", *keys)
    assert "fit within model.window 12, so they cannot tell" in caplog.text


@pytest.mark.parametrize(
    "keys, message",
    [
        (["convert.cache_share=1"], "keeps the whole cache"),
        (["convert.cache_share=0.9", "model.encoder_attention=random"], "only the decoder"),
        (["convert.layers=0", "data.retrieval_share=0.5"], "is for language models"),
    ],
)
def test_a_key_that_cannot_be_obeyed_is_refused_at_once(keys, message):
    t5 = str(TINY_GPT2.parent / "tiny_t5")
    with pytest.raises(UserError, match=message):
        Request.read(open_model(t5), t5, "out", keys)


def test_a_teacher_with_mixed_heads_is_told_what_can_still_be_converted():
    saved = open_model(LLAMA)
    saved.record["config"]["model"]["attention"] = ["dot_product|local_dot_product", "dot_product"]
    keys = ["convert.cache_share=0.9"]
    with pytest.raises(UserError, match="decoder:0 has heads of several variants"):
        Request.read(saved, LLAMA, "out", keys)
    assert len(Request.read(saved, LLAMA, "out", [*keys, "convert.layers=1"]).candidates()) == 2
