import subprocess
import sys
from unittest import mock

import pytest

from synth_flax.data.records import Layout
from synth_flax.errors import UserError
from synth_flax.tasks.registry import TASKS, benchmark_averages, register_task, task_names
from synth_flax.tasks.task import Example, Task
from tests.tasks.reading import make_task, read_examples


@pytest.fixture(autouse=True)
def restored_registry():
    with mock.patch.dict(TASKS):
        yield


def test_a_users_task_joins_a_mixture(tmp_path):
    @register_task
    class Reverse(Task):
        name = "reverse"
        layout = Layout(("text",))

        def examples(self, record, training):
            yield Example(record.fields["text"], record.fields["text"][::-1])

    (tmp_path / "words.txt").write_text("stop\n")
    assert task_names("reverse + glue/rte") == ("reverse", "glue/rte")
    assert read_examples(make_task("reverse"), tmp_path / "words.txt") == [Example("stop", "pots")]


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        (object, {"name": "mine"}, "subclass of Task"),
        (Task, {}, "needs a name"),
        (Task, {"name": "a+b"}, "needs a name"),
        (Task, {"name": "glue"}, "'glue' is taken"),
        (TASKS["translation"], {}, "'translation' is taken"),
        (Task, {"name": "mine"}, "needs a method examples"),
        (TASKS["translation"], {"name": "mine", "objective": "text2text"}, "'text_to_text'"),
    ],
)
def test_a_bad_task_is_refused(base, attributes, message):
    before = dict(TASKS)
    with pytest.raises(UserError, match=message):
        register_task(type("Mine", (base,), attributes))
    assert before == TASKS


def test_groups_expand_in_place():
    names = task_names("glue+dialogue+super_glue")
    assert (len(names), names[0], names[10]) == (19, "glue/cola", "dialogue")
    assert [name for name in names if TASKS[name].evaluation_only] == ["glue/mnli_mismatched"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("glue/sst-2", "did you mean 'glue/sst2'"),
        ("dialogue+superglue", "did you mean 'super_glue'"),
        ("glue+", "empty name"),
        ("glue+glue/rte", "glue/rte more than once"),
    ],
)
def test_a_bad_spec_is_refused(spec, message):
    with pytest.raises(UserError, match=message):
        task_names(spec)


def test_averages_weigh_each_scored_task_once():
    scores = {
        "glue/cola": {"matthews": 30, "accuracy": 99},
        "glue/mrpc": {"f1": 70, "accuracy": 50},
        "glue/mnli": {"accuracy": 80},
        "glue/mnli_mismatched": {"accuracy": 100},
        "glue/wnli": {"accuracy": 0},
        "glue/rte": {"examples": 3000},
        "super_glue/record": {"f1": 20, "exact_match": 10},
        "translation": {"bleu": 5},
    }
    assert benchmark_averages(scores) == {
        "glue/average": 45,
        "glue/average_without_wnli": 60,
        "super_glue/average": 15,
    }
    assert benchmark_averages({"translation": {"bleu": 5}}) == {}


def test_the_metrics_libraries_are_not_imported_at_start_up():
    code = "import sys, synth_flax.tasks.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "sacrebleu", "rouge_score", "nltk", "scipy.stats"} & set(modules)
