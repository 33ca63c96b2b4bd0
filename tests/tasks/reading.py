"""Runs a task over a source, or over fields given directly."""

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Record
from synth_flax.data.sources.resolve import open_source
from synth_flax.tasks.datasets import TaskSources
from synth_flax.tasks.registry import TASKS

ORIGIN = "rows.jsonl, line 7"


def make_task(name, **data):
    return TASKS[name](DataConfig(**data))


def make_sources(name, **data):
    task = make_task(name, **data)
    return TaskSources(task, task.data)


def read_examples(task, source, training=False):
    parts = open_source(str(source), task.layout, task.data)
    records = (record for part in parts for record in part.read())
    return [example for record in records for example in task.examples(record, training)]


def examples_of(name, fields, training=False):
    return list(make_task(name).examples(Record(fields, ORIGIN), training))
