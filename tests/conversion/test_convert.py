"""`convert`, as a user runs it."""

import json
import shutil

import chex
import numpy as np
import pytest
from click.testing import CliRunner
from flax.traverse_util import flatten_dict, unflatten_dict

import synth_flax
from synth_flax.cli.main import main
from synth_flax.config.building import read_config
from synth_flax.config.records import saved_config
from synth_flax.conversion.converting import convert
from synth_flax.conversion.request import Request
from synth_flax.errors import UserError
from synth_flax.experiment.restoring import Origin, saved_vocabulary
from synth_flax.experiment.trainer import train
from synth_flax.pretrained.locate import open_model
from synth_flax.runs.checkpoints import CheckpointWriter
from tests.runs import FIXTURES, TINY_GPT2, logged, snapshot, write_text

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("devices")]
TEACHER = str(TINY_GPT2)


@pytest.fixture
def keys(tmp_path):
    return [f"data.train={write_text(tmp_path / 'a.txt')}", "convert.tokens=256"]


def test_a_mixture_needs_no_text_and_writes_what_the_teacher_does(tmp_path):
    out = tmp_path / "out"
    arguments = [
        "convert",
        TEACHER,
        str(out),
        "model.attention=random+dot_product",
        "train.steps=0",
    ]
    result = CliRunner().invoke(main, [*arguments, "convert.layers=decoder:1", "--json"])
    report = json.loads(result.stdout)
    assert report["layers"] == ["decoder:1"]
    assert report["after"]["parameters"] - report["before"]["parameters"] == 2 * 16 * 16 + 2
    student, teacher = synth_flax.load(out), synth_flax.load(TEACHER)
    assert student.config.model.variants("decoder") == ("dot_product", "random+dot_product")
    assert student.generate(["the"], max_new_tokens=9) == teacher.generate(
        ["the"], max_new_tokens=9
    )

    again = read_config("fine_tune", [f"init_from={out}", "model.attention=random+dot_product"])
    assert again.model.variants("decoder") == ("random+dot_product",) * 2

    before = snapshot(out)
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1 and "holds another run" in result.stderr
    assert snapshot(out) == before
    assert "tokens_per_second" in CliRunner().invoke(main, [*arguments, "--overwrite"]).stdout
    assert synth_flax.load(out).config.model.variants("decoder") == ("random+dot_product",) * 2
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_cheapest_layer_is_chosen_and_recovery_resumes_exactly(tmp_path, keys, devices):
    # With no queries, layer 1 attends evenly, which a table can do at no cost.
    teacher, original = tmp_path / "teacher", synth_flax.load(TEACHER)
    weights = flatten_dict(original.variables, sep="/")
    for name in ("kernel", "bias"):
        weights[f"params/decoder/layer_1/attention/logits/dot_product/query/{name}"] *= 0
    weights["params/decoder/layer_0/attention/logits/dot_product/query/kernel"] *= 5
    original.save(teacher, unflatten_dict(weights, sep="/"), overwrite=True)
    # On its own samples, any change to a model raises its loss.
    samples = synth_flax.load(teacher).generate(["the"] * 64, temperature=1, max_new_tokens=12)
    (tmp_path / "a.txt").write_text("".join(samples), "utf-8")

    out = tmp_path / "out"
    keys += ["model.attention=random", "convert.count=1", "train.steps=4", "train.log_every=1"]
    keys += ["train.checkpoint_every=2"]
    layers, before, after = convert(str(teacher), str(out), keys)
    assert list(map(str, layers)) == ["decoder:1"]
    assert after["cache_bytes"] == 3 / 4 * before["cache_bytes"] == 3 * 16 * 8 * 4
    assert after["loss"] == pytest.approx(before["loss"], abs=0.05)

    losses, variables = logged(out), synth_flax.load(out).variables
    copy = shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "4")
    devices(2)
    train(read_config(f"{out}/config.yaml", [f"workdir={copy}", "parallel.mode=pmap"]))
    np.testing.assert_allclose(logged(copy), losses, atol=1e-3)

    devices(1)
    shutil.rmtree(out / "checkpoints" / "4")
    earlier = snapshot(out / "checkpoints")
    convert(str(teacher), str(out), keys, overwrite=True)
    assert earlier.items() < snapshot(out / "checkpoints").items()
    assert logged(out) == losses and len(losses) == 4
    chex.assert_trees_all_equal(synth_flax.load(out).variables, variables)

    finished = snapshot(out)
    with pytest.raises(UserError, match="convert keys changed"):
        convert(str(teacher), str(out), [*keys, "convert.fit_steps=1"])
    with pytest.raises(UserError, match="typo"):
        convert(str(teacher), str(out), [*keys, "train.freeze=typo"], overwrite=True)
    write_text(tmp_path / "a.txt")
    weights["params/embedding/tokens"] += 1
    original.save(teacher, unflatten_dict(weights, sep="/"), overwrite=True)
    with pytest.raises(UserError, match="teacher's weights changed; the training data changed"):
        convert(str(teacher), str(out), keys)
    assert snapshot(out) == finished
    (tmp_path / "a.txt").write_text("".join(samples), "utf-8")
    with pytest.raises(UserError, match=r"weights of its teacher.* have changed"):
        train(read_config(f"{out}/config.yaml", ["train.steps=5"]))


def test_a_local_student_keeps_one_sink_unless_told_otherwise():
    def sinks(*keys):
        return Request.read(open_model(TEACHER), TEACHER, "out", keys).config.model.sinks

    assert sinks("model.attention=local_random") == sinks("model.attention=dense,local_dense") == 1
    assert sinks("model.attention=local_random", "model.sinks=0") == 0
    assert sinks("model.attention=random") == 0


def test_a_teacher_keeps_factors_of_two_sizes(tmp_path):
    synth_flax.export(str(FIXTURES / "format_1" / "translation"), tmp_path / "teacher")
    saved = open_model(tmp_path / "teacher")
    saved.record["config"]["model"] |= {"attention": ["factorized_dense"], "max_length": 30}
    (tmp_path / "teacher/config.json").write_text(json.dumps(saved.record))
    origin = Origin.for_teacher(tmp_path / "teacher", saved_config(saved), saved_vocabulary(saved))
    assert origin.transfer.changes_nothing


def test_an_encoder_alone_is_converted_on_a_mesh(tmp_path, devices):
    devices(2)
    run = FIXTURES / "format_1" / "translation"
    keys = [f"data.train={run}/data.jsonl", "model.encoder_attention=fixed_random"]
    keys += ["train.steps=0", "convert.tokens=400", "decode.max_new_tokens=1", "parallel.fsdp=2"]
    layers, before, after = convert(str(run), str(tmp_path / "out"), keys)
    assert list(map(str, layers)) == ["encoder:0", "encoder:1"]
    assert after["loss"] == pytest.approx(before["loss"], abs=0.01)
    assert before["parameters"] - after["parameters"] == 2 * 2 * 8 * 8


@pytest.mark.parametrize(
    "overrides, message",
    [
        ([], "say what to convert to"),
        (["model.encoder_attention=random"], "has only a decoder stack"),
        (["model.attention=random", "convert.layers=encoder"], "unknown layer in convert.layers"),
        (["model.attention=random", "convert.count=3"], "only 2 layers would change"),
        (["model.attention=random", "convert.cuont=1"], "did you mean 'convert.count'"),
        (["model.attention=random", "model.width=16"], "model.width was 8"),
        (["model.attention=random", "task=classification"], "keeps the kind of model"),
        (["model.attention=random", "model.max_length=3_000_000"], "factorized_random"),
        (["model.attention=random", "workdir=elsewhere"], "in place of workdir"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, keys, overrides, message):
    with pytest.raises(UserError, match=message):
        convert(TEACHER, str(tmp_path / "out"), [*keys, *overrides])
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_no_folder_is_overwritten_unasked_or_left_half_written(tmp_path, monkeypatch):
    keys, notes = ["model.attention=dense+dot_product", "train.steps=0"], tmp_path / "out/notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    for overwrite, message in [(False, "is not empty"), (True, r"would delete its notes\.txt")]:
        with pytest.raises(UserError, match=message):
            convert(TEACHER, str(notes.parent), keys, overwrite)
    with pytest.raises(UserError, match="holds the model to convert"):
        convert(TEACHER, str(TINY_GPT2.parent), keys, overwrite=True)

    def fail(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(CheckpointWriter, "save", fail)
    with pytest.raises(UserError, match=r"could not write .*new \(No space"):
        convert(TEACHER, str(tmp_path / "new"), keys)
    assert snapshot(tmp_path) == {notes: b"mine"} and len(list(tmp_path.iterdir())) == 1
