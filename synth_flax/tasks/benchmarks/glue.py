"""GLUE (Wang et al., 2019)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from synth_flax.data.records import Record
from synth_flax.tasks import scoring, values
from synth_flax.tasks.benchmarks.base import BenchmarkTask, Location
from synth_flax.tasks.task import Example, Metrics


def _location(dataset: str, folder: str) -> Location:
    return Location(dataset, (f"{folder}/train.tsv", f"{folder}/dev.tsv"))


def _mnli_location(genres: str) -> Location:
    files = ("MNLI/train.tsv", f"MNLI/dev_{genres}.tsv")
    return Location("glue/mnli", files, f"validation_{genres}")


class Cola(BenchmarkTask):
    name, tag = "glue/cola", "cola"
    location = _location(name, "CoLA")
    keys = ("sentence",)
    label_names = ("unacceptable", "acceptable")
    headerless = ("publication", "label", "mark", "sentence")
    headline = ("matthews",)


class Sst2(BenchmarkTask):
    name, tag = "glue/sst2", "sst2"
    location = _location(name, "SST-2")
    keys = ("sentence",)
    label_names = ("negative", "positive")


class Mrpc(BenchmarkTask):
    name, tag = "glue/mrpc", "mrpc"
    location = _location(name, "MRPC")
    keys = ("sentence1", "sentence2")
    label_names = ("not_equivalent", "equivalent")
    aliases: ClassVar = {
        "sentence1": ("#1 String",),
        "sentence2": ("#2 String",),
        "label": ("Quality",),
    }
    headline = ("f1", "accuracy")


class Qqp(BenchmarkTask):
    name, tag = "glue/qqp", "qqp"
    location = _location(name, "QQP")
    keys = ("question1", "question2")
    label_names = ("not_duplicate", "duplicate")
    aliases: ClassVar = {"label": ("is_duplicate",)}
    headline = ("f1", "accuracy")


class Stsb(BenchmarkTask):
    """The target is the rating rounded to 0.2; `details` keeps the exact one to score against."""

    name, tag = "glue/stsb", "stsb"
    location = _location(name, "STS-B")
    keys = ("sentence1", "sentence2")
    aliases: ClassVar = {"label": ("score",)}
    headline = ("pearson", "spearman")

    def examples(self, record: Record, training: bool) -> Iterator[Example]:
        label = record.fields.get("label")
        if label is None or _number(label) == -1:  # TFDS's test rows.
            yield Example(self.source(record))
            return
        if not 0 <= _number(label) <= 5:
            raise values.bad_value(record, "label", "a number from 0 to 5", label)
        rating = np.float32(label)  # TFDS's precision, which decides how T5 rounds a tie.
        yield Example(self.source(record), f"{round(rating * 5) / 5:.1f}", float(rating))

    def metrics(self, predictions: Sequence[str], examples: Sequence[Example]) -> Metrics:
        # As in T5, what is not a rating counts as -1.
        guesses = [number if 0 <= number <= 5 else -1.0 for number in map(_number, predictions)]
        ratings = [example.details for example in examples]
        return {
            "pearson": scoring.pearson(guesses, ratings),
            "spearman": scoring.spearman(guesses, ratings),
        }


class Mnli(BenchmarkTask):
    name, tag = "glue/mnli", "mnli"
    location = _mnli_location("matched")
    keys = ("hypothesis", "premise")
    label_names = ("entailment", "neutral", "contradiction")
    aliases: ClassVar = {
        "premise": ("sentence1",),
        "hypothesis": ("sentence2",),
        "label": ("gold_label",),
    }


class MnliMismatched(Mnli):
    name = "glue/mnli_mismatched"
    location = _mnli_location("mismatched")
    evaluation_only = True
    counts_as = Mnli.name


class Qnli(BenchmarkTask):
    name, tag = "glue/qnli", "qnli"
    location = _location(name, "QNLI")
    keys = ("question", "sentence")
    label_names = ("entailment", "not_entailment")


class Rte(BenchmarkTask):
    name, tag = "glue/rte", "rte"
    location = _location(name, "RTE")
    keys = ("sentence1", "sentence2")
    label_names = ("entailment", "not_entailment")


class Wnli(BenchmarkTask):
    name, tag = "glue/wnli", "wnli"
    location = _location(name, "WNLI")
    keys = ("sentence1", "sentence2")
    label_names = ("not_entailment", "entailment")


GLUE = (Cola, Sst2, Mrpc, Qqp, Stsb, Mnli, MnliMismatched, Qnli, Rte, Wnli)


def _number(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
