"""What each migration makes of a released record. `test_formats.py` resumes whole runs."""

import json

import pytest

from synth_flax.storage import files
from synth_flax.storage.formats import read_record
from synth_flax.storage.saved import Damaged
from tests.runs import FIXTURES


@pytest.fixture
def migrated(tmp_path):
    """Reads a fixture's record, with some keys of its config and of itself replaced."""

    def migrated(run, config=(), without=(), **changes):
        *_, file = sorted((FIXTURES / run).glob("checkpoints/*/run/metadata"))
        record = json.loads(file.read_text()) | changes
        record["config"].update(config)
        kept = {key: record[key] for key in record.keys() - {"record_checksum", *without}}
        (tmp_path / "record").write_text(json.dumps(kept))
        return read_record(files.absolute(tmp_path / "record"), files.absolute(tmp_path))

    return migrated


ROWS = ("/a.jsonl", "/a/*.CSV.gz", "/a.rows", "/a/*", "tfds:lm1b", "hf://datasets/a/b", "hf:a/b")
TEXTS = ("/a.txt", "/a/*.txt.gz", "/corpus", "/a.csv/b", "hf:a/b/c.txt", "builtin:python_manual")


@pytest.mark.parametrize("source", ROWS + TEXTS)
def test_a_run_packed_documents_unless_it_read_running_text(migrated, source):
    own = {"train": "/other.txt", "tasks": {"language_modeling": {"train": source}}}
    for data in ({"train": source}, own):
        for packing in (False, True):
            record = migrated("format_1/packed", {"data": data | {"packing": packing}})
            assert record["packed_documents"] is (packing and source in ROWS)


def test_only_a_language_model_or_a_plugin_can_have_packed_documents(migrated):
    data, plugins = {"packing": True, "train": "/a.jsonl"}, {"task": {"own": "own.py"}}
    for task, expected in [("chat", False), ("own", True)]:
        record = migrated("format_2/local", {"task": task, "data": data}, plugins=plugins)
        assert record["packed_documents"] is expected


def test_any_task_of_format_1_may_need_a_plugin(migrated):
    record = migrated("format_1/classifier", {"task": "a + b"})
    assert record["plugins"] == {"task": {"a": None, "b": None}}


def test_a_first_release_conversion_that_has_trained_goes_on_with_every_weight(migrated):
    def conversion(keys, *arguments, **options):
        lineage = {"conversion": {"convert keys": keys, "ranking": {"chosen": 1}}}
        record = migrated("format_1/converted", *arguments, lineage=lineage, **options)
        return record["lineage"]["conversion"]

    made = conversion({"tokens": 16})
    assert made["trains_all"] and made["cropped"] and "ranking" not in made
    assert (made["convert keys"]["tokens"], made["convert keys"]["match_steps"]) == (16, 0)
    assert "trains_all" not in conversion({"match_steps": 0})
    assert "trains_all" not in conversion({}, without=["data"])
    assert "trains_all" not in conversion({}, {"train": {"freeze": ["*/norm"]}})


@pytest.mark.parametrize("config", [{"task": 3}, {"data": []}])
def test_a_record_that_cannot_be_migrated_is_damaged(migrated, config):
    with pytest.raises(Damaged):
        migrated("format_1/packed", config)
