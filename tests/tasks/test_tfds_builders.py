"""Each task reads what the installed TFDS builder writes; only the download is replaced."""

import sys

import numpy as np
import pytest

from synth_flax.data.encoding import Shape
from synth_flax.data.sources.tfds import parse_source
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.tasks.registry import task_names
from synth_flax.tasks.task import Example
from tests.tasks.benchmark_files import write_original
from tests.tasks.reading import make_sources, make_task, read_examples


@pytest.fixture
def stock_builder(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    def make(name):
        family = name.partition("/")[0]
        if family == "super_glue":  # All that it takes from TensorFlow is `tf.int32`.
            monkeypatch.setattr(sys.modules[tfds.builder_cls(family).__module__], "tf", np)
        return tfds.builder(name, data_dir=tmp_path, file_format="array_record")

    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
        yield make


def prepare(builder, splits):
    import tensorflow_datasets as tfds

    builder._split_generators = lambda dl_manager: splits
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


def generate(builder, path, split):
    if builder.builder_config.name != "mrpc":
        return list(builder._generate_examples(path, split))
    held_out = path.with_name("dev_ids.tsv")
    held_out.touch()
    return list(builder._generate_examples(None, split, {split: path, "dev_ids": held_out}))


def as_multiset(examples):
    """TFDS shuffles what it writes."""
    return sorted(map(repr, examples))


@pytest.mark.parametrize("name", task_names("glue+super_glue"))
def test_tfds_and_the_original_files_give_the_same_examples(name, stock_builder, tmp_path):
    task = make_task(name)
    dataset, _ = parse_source(task.default_source(training=False))
    builder, splits, expected = stock_builder(dataset), {}, {}
    for split in ("train", "test"):
        path = write_original(name, tmp_path, labelled=split == "train")
        splits[split], expected[split] = generate(builder, path, split), read_examples(task, path)
    prepare(builder, splits)
    for split in splits:
        examples = read_examples(task, f"tfds:{dataset}:{split}")
        assert as_multiset(examples) == as_multiset(expected[split])
    if hasattr(task, "label_names"):
        assert list(task.label_names) == builder.info.features["label"].names


@pytest.mark.parametrize("name", ["super_glue/multirc", "super_glue/record", "super_glue/wsc"])
def test_real_nested_files_flatten_as_in_tfds(name, stock_builder, shared_data):
    task = make_task(name, root=str(shared_data))
    path = task.default_source(training=name == "super_glue/record")
    builder = stock_builder(task.location.dataset)
    prepare(builder, {"train": generate(builder, path, "train")})
    examples = read_examples(task, f"tfds:{task.location.dataset}:train")
    assert as_multiset(examples) == as_multiset(read_examples(task, path))


def test_a_blank_sentence_in_a_stock_set_is_skipped_and_counted(stock_builder, caplog):
    rows = [{"en": "yes", "de": "ja"}, {"en": "no", "de": "\xa0 "}, {"en": "", "de": "nein"}]
    prepare(stock_builder("wmt14_translate/de-en"), {"train": list(enumerate(rows))})
    name = "tfds:wmt14_translate/de-en:train"
    pairs = make_sources(
        "translation", train=name, eval=name, source_column="en", target_column="de"
    )
    arguments = Vocabulary(ByteTokenizer()), Shape(8, 8)
    assert len(pairs.training_set(*arguments, 0).examples) == 1
    assert pairs.evaluation_set(*arguments).texts == [Example("yes", "ja")]
    assert ["skipped 2 bad rows" in line for line in caplog.messages].count(True) == 2


@pytest.mark.parametrize(
    ("dataset", "name", "source", "target"),
    [
        ("wmt14_translate/de-en", "translation", "en", "de"),
        ("wmt14_translate/fr-en", "translation", "en", "fr"),
        ("cnn_dailymail", "summarization", "article", "highlights"),
        ("lm1b", "language_modeling", "text", None),
        ("c4/en", "span_corruption", "text", None),
        ("ag_news_subset", "classification", "description", "Sports"),
        ("imdb_reviews", "classification", "text", "pos"),
    ],
)
def test_general_tasks_read_the_papers_data_sets(dataset, name, source, target, stock_builder):
    builder = stock_builder(dataset)
    # Each text feature holds its own name.
    row = {key: target if key == "label" else key for key in builder.info.features}
    prepare(builder, {"train": [(0, row)]})
    task = make_task(name, text_column=source, source_column=source, target_column=str(target))
    assert read_examples(task, f"tfds:{dataset}:train") == [Example(source, target)]
