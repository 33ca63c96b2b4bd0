"""MQAR's rows against Zoology's definition, and synthetic tasks from the config to the scores."""

from unittest import mock

import numpy as np
import pytest

import synth_flax
from synth_flax.data.config import DataConfig, MqarConfig
from synth_flax.data.encoding import Shape
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.errors import UserError
from synth_flax.tasks.datasets import SyntheticSources, Vocabulary
from synth_flax.tasks.registry import TASKS
from synth_flax.tasks.synthetic import DrawnRows, Mqar
from tests.runs import SMALL

pytestmark = pytest.mark.usefixtures("devices")
BYTES, LIMITS = Vocabulary(ByteTokenizer()), Shape(0, 64)


def mqar(**options):
    return Mqar(DataConfig(mqar=MqarConfig(**options)))


def sources(embedding_rows=None, **data):
    return SyntheticSources(Mqar(DataConfig(**data)), DataConfig(**data), embedding_rows)


def rows_of(examples, draws):
    return [tuple(pair.decoder.tolist()) for pair in examples.read(np.array(draws))]


@pytest.mark.parametrize("seed", range(20))
def test_each_key_is_asked_once_and_its_value_is_the_answer(seed):
    rng = np.random.default_rng(seed)
    pairs = int(rng.integers(1, 9))
    length, size = 4 * pairs + int(rng.integers(20)), 2 * pairs + 2 + int(rng.integers(20))
    inputs, answers = mqar(pairs=pairs).draw(rng, length, size)
    keys, values = inputs[: 2 * pairs : 2], inputs[1 : 2 * pairs : 2]
    assert len(inputs) == length and len(set(keys)) == len(set(values)) == pairs
    assert 1 <= keys.min() <= keys.max() < size // 2 <= values.min() <= values.max() < size
    asked = np.flatnonzero(answers != -100)
    assert asked.min() >= 2 * pairs and not (asked % 2).any()
    assert sorted(zip(inputs[asked], answers[asked], strict=True)) == sorted(
        zip(keys, values, strict=True)
    )
    assert not np.delete(inputs, asked)[2 * pairs :].any()


@pytest.mark.parametrize("power", [0.01, 0.5, 1])
def test_the_gaps_follow_the_power_law(power):
    task, rng = mqar(pairs=1, power=power), np.random.default_rng(0)
    places = [task.draw(rng, 10, 8)[1].argmax() for _ in range(2000)]
    odds = np.arange(1, 5) ** (power - 1.0)
    assert np.bincount(places)[2::2] / 2000 == pytest.approx(odds / odds.sum(), abs=0.035)


def test_random_fill_draws_from_the_whole_vocabulary():
    inputs, _ = mqar(random_fill=True).draw(np.random.default_rng(0), 400, 16)
    assert set(inputs[9::2]) == set(range(16))


def test_rows_are_new_in_each_epoch_and_seed_and_none_is_held_out():
    first, again, other = (sources().training_set(BYTES, LIMITS, s).examples for s in (0, 0, 1))
    held_out, draws = sources().evaluation_set(BYTES, LIMITS).examples, np.arange(50)
    assert rows_of(first, draws) == rows_of(again, draws) and len(held_out) == 3000
    later = rows_of(first, draws + len(first))
    rows = [*later, *(row for each in (first, other, held_out) for row in rows_of(each, draws))]
    assert len(set(rows)) == 200


def test_the_vocabulary_is_the_embeddings():
    rows = rows_of(sources(8192).evaluation_set(BYTES, LIMITS).examples, range(50))
    assert 8000 < np.max(rows) < 8192 and ByteTokenizer().spell(8191) == "<8191>"


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data.mqar.pairs=5", "max_length of at least 20"),
        ("data.mqar.power=2", "at most 1"),
        ("data.train=book.txt", "draws its own rows"),
        ("tokenizer.kind=sentencepiece", "no text to learn a tokenizer from"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(key, message):
    with pytest.raises(UserError, match=message):
        synth_flax.train("mqar", [*SMALL, key])


@pytest.mark.parametrize(
    "row", [([1], [1]), ([1, 9], [1, 1]), ([1, 1], [-1, 1]), ([0.5, 1], [1, 1]), ([1, 1], [1])]
)
def test_a_bad_row_is_refused(row):
    task = mock.Mock(draw=lambda *_: row)
    with pytest.raises(UserError, match="must give 2 inputs and as many answers"):
        DrawnRows(task, count=1, length=2, vocab_size=9, seed=(0,))


@mock.patch.dict(TASKS)
def test_a_users_task_learns_its_answers_and_is_scored_on_them():
    @synth_flax.register_task
    class Successor(synth_flax.SyntheticTask):
        """Even positions have an answer that can be learned, and position 1 one that cannot."""

        name = "successor"

        def draw(self, rng, length, vocab_size):
            inputs = rng.integers(4, size=length)
            answers = np.where(np.arange(length) % 2, -100, inputs + 1)
            answers[1] = rng.integers(vocab_size)
            return inputs, answers

    keys = ["task=successor", "model.num_layers=1", "train.steps=60", "data.eval_limit=20"]
    model = synth_flax.train("mqar", [*SMALL, *keys, "optimizer.learning_rate=0.02"])
    scores = model.evaluate()
    rows = [
        Successor(None).draw(np.random.default_rng([1, 0, draw]), 16, 258) for draw in range(20)
    ]
    inputs, answers = np.swapaxes(rows, 0, 1)
    right = (np.asarray(model.logits(inputs)).argmax(-1) == answers)[answers != -100]
    assert (scores["examples"], scores["tokens"]) == (20, 20 * 9)
    assert 85 < scores["accuracy"] == pytest.approx(100 * right.mean()) and not right.all()


@pytest.mark.slow
def test_local_gated_below_a_dot_product_learns_recall_and_not_the_shortcut():
    """Key scores that learn too fast hide the keys, and the model then guesses among the values."""
    keys = ["model.attention=local_gated,dot_product", "model.window=8", "train.steps=450"]
    model = synth_flax.train("mqar", [*keys, "data.eval_limit=200"])
    assert model.evaluate()["accuracy"] > 90
