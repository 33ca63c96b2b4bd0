"""`convert`, as a user runs it."""

import dataclasses
import json
import shutil

import chex
import numpy as np
import pytest
from click.testing import CliRunner
from flax.traverse_util import flatten_dict, unflatten_dict

import synth_flax
from synth_flax.cli.main import main
from synth_flax.conversion import converting, gates, surgery
from synth_flax.conversion.converting import convert
from synth_flax.conversion.request import Request, Unit
from synth_flax.errors import UserError
from synth_flax.pretrained.locate import open_model
from synth_flax.runtime.configuring import read_config
from synth_flax.runtime.records import saved_config
from synth_flax.runtime.restoring import saved_vocabulary
from synth_flax.storage.checkpoints import CheckpointWriter
from synth_flax.training.start import Origin
from synth_flax.training.trainer import train
from tests.runs import FIXTURES, TINY_GPT2, logged, sentences, snapshot, write_rows, write_text

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("devices")]
TEACHER, HUGGING_FACE = str(TINY_GPT2), TINY_GPT2.parent


@pytest.fixture
def keys(tmp_path):
    text = write_text(tmp_path / "a.txt")
    return [f"data.train={text}", "convert.tokens=256", "convert.gate_steps=8"]


@pytest.fixture
def untimed(monkeypatch):
    """Timing compiles four more programs, so only the tests of the report have it."""
    return lambda: monkeypatch.setattr(converting, "compare_costs", lambda *_: [{}, {}])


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


def test_the_cheapest_layer_is_chosen_and_recovery_resumes_exactly(
    tmp_path, keys, devices, untimed
):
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
    keys += ["train.checkpoint_every=2", "train.batch_size=4", "convert.match_steps=0"]
    done = convert(str(teacher), str(out), keys)
    layers, before, after = done.layers, done.before, done.after
    assert list(map(str, layers)) == ["decoder:1"]
    assert after["cache_bytes"] == 3 / 4 * before["cache_bytes"] == 3 * 16 * 8 * 4
    assert after["loss"] == pytest.approx(before["loss"], abs=0.05)
    assert after["length"] == 16 and done.unrecovered["loss"] != after["loss"]
    assert after["prefill_tokens_per_second"] > 0 < after["decode_tokens_per_second"]
    untimed()
    trained = flatten_dict(synth_flax.load(out).variables, sep="/")
    moved = {k for k in weights.keys() & trained.keys() if (weights[k] != trained[k]).any()}
    assert {name.rsplit("/", 2)[0] for name in moved} == {"params/decoder/layer_1/attention"}

    losses, variables = logged(out), synth_flax.load(out).variables
    copy = shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "4")
    devices(2)
    train(read_config(f"{out}/config.yaml", [f"workdir={copy}", "parallel.mode=pmap"]))
    np.testing.assert_allclose(logged(copy), losses, atol=1e-3)

    devices(1)
    shutil.rmtree(out / "checkpoints" / "4")
    earlier = snapshot(out / "checkpoints")
    again = convert(str(teacher), str(out), keys, overwrite=True)
    assert (again.ranking, again.unrecovered) == (done.ranking, done.unrecovered)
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


def test_choosing_resumes_where_it_stopped_and_ends_as_if_it_had_not(
    tmp_path, keys, monkeypatch, untimed
):
    untimed()
    teacher, calls = str(HUGGING_FACE / "tiny_llama"), []
    keys += ["model.attention=local_dense", "model.window=4", "model.max_length=16"]
    keys += ["convert.cache_share=0.6", "convert.report_length=64", "train.steps=0"]
    keys += ["convert.fit_steps=3", "convert.match_steps=3", "convert.gate_steps=3"]

    def noted(owner, name):
        method = getattr(owner, name)

        def call(*arguments):
            calls.append(name)
            if len(calls) in stops:
                raise KeyboardInterrupt
            return method(*arguments)

        monkeypatch.setattr(owner, name, call)

    noted(surgery.Surgery, "_fit"), noted(gates.Gated, "gradient")
    out, stops = tmp_path / "out", (2, 5)
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            convert(teacher, str(out), keys)
    assert not out.exists()
    # A file that a full disk cut short is made again.
    next(tmp_path.glob("out.*/*decoder-0-*.npz")).write_bytes(b"PK\3\4")
    result = CliRunner().invoke(main, ["convert", teacher, str(out), *keys])
    assert calls == ["_fit"] * 3 + ["gradient"] * 2 + ["_fit"] + ["gradient"] * 2
    assert "head 0" in result.stdout and "that became local_dense" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "out"]
    assert {path.suffix for path in (out / "ranking").iterdir()} == {".csv", ".png", ".pdf", ".svg"}

    convert(teacher, str(tmp_path / "whole"), keys)
    tables = {(tmp_path / run / "ranking/gates.csv").read_text() for run in ("out", "whole")}
    assert len(tables) == 1
    student = synth_flax.load(out, ["model.max_length=4096"])
    chex.assert_trees_all_equal(student.variables, synth_flax.load(tmp_path / "whole").variables)


@pytest.mark.parametrize("name", ["t5", "distilbert_masked", "roberta_classifier"])
def test_a_window_that_spans_the_input_changes_no_output(tmp_path, name, untimed):
    untimed()
    folder = HUGGING_FACE / f"tiny_{name}"
    teacher, out = synth_flax.load(folder), tmp_path / "out"
    rows = [{"text": text, "source": text, "target": text} for text in sentences(30)]
    labels = teacher.labels or [""]
    rows = [row | {"label": labels[n % len(labels)]} for n, row in enumerate(rows)]
    keys = [f"data.train={write_rows(tmp_path / 'a.jsonl', rows)}", "model.max_length=16"]
    keys += [
        "model.attention=local_dot_product",
        "convert.gate_steps=2",
        "convert.perplexity_rise=1e-3",
    ]
    keys += ["train.steps=0", "data.eval_limit=1", "decode.max_new_tokens=1"]
    done = convert(str(folder), str(out), keys)
    perplexities = [row["perplexity"] for row in done.ranking.curve]
    assert len(perplexities) > 1 and max(perplexities) == pytest.approx(min(perplexities), 1e-4)
    assert all(row["converted"] for row in done.ranking.gates)
    ids = [np.arange(3, 11)[None]] * (2 if name == "t5" else 1)
    np.testing.assert_allclose(synth_flax.load(out).logits(*ids), teacher.logits(*ids), atol=1e-4)


def test_a_recovery_that_began_on_every_weight_goes_on_so(tmp_path, keys, untimed):
    untimed()
    out, keys = str(tmp_path / "out"), [*keys, "model.attention=random+dot_product"]
    old_defaults = ["data.retrieval_share=0", "train.batch_size=4", "convert.gate_steps=36"]
    convert(TEACHER, out, [*keys, *old_defaults, "train.steps=1", "train.freeze="])
    # As version 0.1 saved it: with nothing frozen, and with fewer keys.
    file = tmp_path / "out/checkpoints/1/run/metadata"
    record = json.loads(file.read_text()) | {"format_version": 2}
    del record["record_checksum"]
    fewer = {"layers": [], "count": None, "tokens": 256, "fit_steps": 200}
    record["lineage"]["conversion"]["convert keys"] = fewer
    file.write_text(json.dumps(record))
    convert(TEACHER, out, [*keys, "convert.gate_steps=36", "train.steps=2"])
    saved = open_model(out)
    assert saved.step == 2 and saved_config(saved).train.freeze == ()


def test_a_local_student_keeps_one_sink_unless_told_otherwise():
    def sinks(*keys):
        return Request.read(open_model(TEACHER), TEACHER, "out", keys).config.model.sinks

    assert sinks("model.attention=local_random") == sinks("model.attention=dense,local_dense") == 1
    assert sinks("model.attention=local_random", "model.sinks=0") == 0
    assert sinks("model.attention=random") == 0


def test_a_layer_that_stays_keeps_its_window_and_new_sinks_are_for_all_local_layers():
    saved = open_model(HUGGING_FACE / "tiny_mistral")

    def read(*keys):
        return Request.read(saved, str(saved.path), "out", keys)

    request = read("model.window=2", "convert.cache_share=0.8")
    first, second = request.candidates()
    assert (first.head, request.with_units([second]).model.window) == (None, (4, 2))
    assert len(read("model.attention=local_dot_product", "model.sinks=1").candidates()) == 2
    for key in "convert.count=1", "convert.layers=0", "convert.cache_share=0.7":
        with pytest.raises(UserError, match=r"has model\.window=4 .* convert every local layer"):
            read("model.attention=local_random", "model.sinks=1", key).candidates()


def test_recovery_trains_what_scanning_stacks_with_a_converted_layer():
    def freeze(*keys):
        request = Request.read(
            open_model(TEACHER), TEACHER, "out", ["model.attention=dense", *keys]
        )
        teacher = dataclasses.replace(request.teacher, attention=("dot_product", "dense"))
        request = dataclasses.replace(request, teacher=teacher)
        return request.with_units([Unit("decoder", 0)]).train.freeze

    first, second = (f"!decoder/layer_{number}/attention/*" for number in (0, 1))
    assert (freeze(), freeze("model.scan=true")) == (("*", first), ("*", first, second))
    assert freeze("train.freeze=") == freeze("lora.rank=2") == ()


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
    keys += ["convert.match_steps=2"]
    done = convert(str(run), str(tmp_path / "out"), keys)
    layers, before, after = done.layers, done.before, done.after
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
        (["model.attention=random", "convert.count=1", "convert.cache_share=1"], "give one"),
        (["model.attention=random", "convert.cache_share=0.4"], r"still be 0\.5 of the teacher's"),
        (["model.attention=local_dense", "convert.report_length=17"], "at most 16 tokens"),
        (["model.attention=dot_product", "convert.cache_share=0.5"], "no layer would change"),
        (["model.attention=random", "convert.cuont=1"], "did you mean 'convert.count'"),
        (["model.attention=random", "model.width=16"], "model.width was 8"),
        (["model.attention=random", "task=classification"], "keeps the kind of model"),
        (["model.attention=random", "model.max_length=3_000_000"], "factorized_random"),
        (["model.attention=random|dot_product"], "one variant for all of a layer's heads"),
        (["convert.cache_share=0.1"], "a smaller model.window"),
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
