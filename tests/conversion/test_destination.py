"""What a conversion reuses, what it goes on with, and what it may replace."""

import dataclasses
import json
import logging
import types

import numpy as np
import pytest

from synth_flax.conversion import converting
from synth_flax.conversion.destination import Destination
from synth_flax.conversion.request import Request
from synth_flax.errors import UserError
from synth_flax.pretrained.locate import open_model
from tests.runs import TINY_GPT2, write_text

pytestmark = pytest.mark.usefixtures("devices")
TEACHER = str(TINY_GPT2)


def test_a_work_folder_is_reused_only_for_the_same_work(tmp_path):
    def is_computed(*keys, checksum=0, text="a", **teacher):
        keys = ["model.attention=local_dense", f"convert.work_folder={tmp_path}", *keys]
        request = Request.read(open_model(TEACHER), TEACHER, "out", keys)
        teacher = dataclasses.replace(request.teacher, **teacher)
        request, data = dataclasses.replace(request, teacher=teacher), types.SimpleNamespace()
        data.record, calls = text, []
        destination = Destination(request, data, checksum, None, False)
        destination.remembered("layer", np.zeros(1), lambda: calls.append(1) or np.ones(1))
        return bool(calls)

    assert is_computed() and is_computed(checksum=1) and is_computed(text="b")
    assert is_computed(attention=("local_dot_product",))
    assert is_computed(attention=("local_dot_product",), window=2)
    for key in "seed=1", "model.window=2", "data.retrieval_share=0", "data.mqar.pairs=2":
        assert is_computed(key)
    for key in "convert.count=1", "train.steps=3", "train.batch_size=3", "data.eval_limit=1":
        assert not is_computed(key)


@pytest.fixture
def begin(tmp_path):
    """Begins a conversion that needs no fitting, and tells whether it went on with OUT."""
    keys = [f"data.train={write_text(tmp_path / 'a.txt')}", "model.attention=local_dot_product"]

    def run(*more, overwrite=False):
        mark = tmp_path / "out" / "metrics.jsonl"
        job, _ = converting.begin(TEACHER, str(tmp_path / "out"), [*keys, *more], overwrite)
        resumed = mark.exists()
        mark.touch()
        return types.SimpleNamespace(resumed=resumed, config=job.request.config)

    return run


def rewrite_start(tmp_path, change, step=0):
    """Edits the record of step 0, and makes it that of a later step without any training."""
    folder = tmp_path / "out" / "checkpoints"
    file = folder / "0/run/metadata"
    record = json.loads(file.read_text())
    del record["record_checksum"]
    change(record)
    file.write_text(json.dumps(record))
    (folder / "0").rename(folder / str(step))


def as_trained(record):
    record["data"] = {}


def test_the_same_command_resumes_on_other_devices(tmp_path, begin, devices):
    keys = ["model.max_length=15"]
    assert begin(*keys).config.train.batch_size == 35
    devices(2)
    assert begin(*keys, overwrite=True).resumed

    def as_trained_on_two_devices(record):
        as_trained(record)
        record["config"]["train"]["batch_size"] = 36

    rewrite_start(tmp_path, as_trained_on_two_devices, step=3)
    devices(1)
    for overwrite in True, False:
        again = begin(*keys, overwrite=overwrite)
        assert again.resumed and again.config.train.batch_size == 36
    assert begin(*keys, "model.window=2", overwrite=True).config.train.batch_size == 35


def test_a_finished_recovery_is_not_overwritten_until_it_has_been_scored(tmp_path, begin):
    rewrite_start(tmp_path, as_trained, step=begin().config.train.steps)
    scores = tmp_path / "out/conversion_scores.json"
    scores.write_text(json.dumps({"unrecovered": {}}))
    assert begin(overwrite=True).resumed
    scores.write_text(json.dumps({"unrecovered": {}, "after": {}}))
    assert not begin(overwrite=True).resumed


def test_first_weights_are_not_kept_for_another_seed_or_other_rows(begin):
    keys = ["convert.match_steps=1", "convert.tokens=16", "convert.layers=0", "train.steps=0"]
    begin(*keys)
    assert begin(*keys, "train.batch_size=2").resumed
    for key in "seed", "data.retrieval_share":
        with pytest.raises(UserError, match=f"holds another run: {key} was"):
            begin(*keys, f"{key}=1")


def test_a_key_for_a_stage_that_does_not_run_is_named(begin, caplog):
    keys = ["convert.tokens=9", "convert.fit_steps=9", "convert.gate_steps=9"]
    with caplog.at_level(logging.WARNING):
        begin(*keys, "convert.match_steps=0", "train.steps=0")
    named = {line.split()[0] for line in caplog.messages if "has no effect" in line}
    assert named == {key.split("=")[0] for key in keys}
    keys += ["convert.count=1", "model.attention=dense", "convert.match_steps=9"]
    assert not Request.read(open_model(TEACHER), TEACHER, "out", keys).idle_keys()


def test_a_work_folder_that_is_a_file_is_refused(tmp_path, begin):
    with pytest.raises(UserError, match="work_folder must be a folder"):
        begin("convert.count=1", f"convert.work_folder={tmp_path}/a.txt")
