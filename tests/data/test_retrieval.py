"""Retrieval rows: what they ask, how far back the answer lies, and how much it weighs."""

import itertools

import numpy as np
import pytest

from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.data.examples import PairList
from synth_flax.data.loader import Schedule, load_batches
from synth_flax.data.retrieval import FORMS, WithRetrieval, retrieval_row
from synth_flax.data.tokenizers.base import ByteTokenizer
from tests.runs import sentences

BYTES = ByteTokenizer()
TEXTS = {
    "english": " ".join(sentences(200)),
    "chinese": "".join(map(chr, np.random.default_rng(0).integers(0x4E00, 0x9F00, 900))),
    "no words": "?! " * 900,
}


def pair_of(text, length):
    return Pair(NO_TOKENS, BYTES.encode(TEXTS[text])[: length + 1])


def answers_of(row):
    """The slices of `decoder` that weigh more than text does."""
    edges = np.flatnonzero(np.diff(np.r_[0, row.scored > 1, 0])) + 1
    return [slice(*each) for each in edges.reshape(-1, 2)]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("length, window", [(16, 4), (16, 99), (128, 32), (512, 128), (2000, 128)])
def test_each_answer_was_told_beyond_the_window_and_together_they_weigh_as_the_text(
    text, length, window
):
    pair = pair_of(text, length)
    for seed in range(20):
        row = retrieval_row(pair, BYTES, window, np.random.default_rng(seed))
        assert row.shape == pair.shape and row.decoder[0] == pair.decoder[0]
        is_text = row.scored == 1
        assert row.scored[~is_text].sum() == pytest.approx(is_text.sum(), rel=1e-4)
        kept = row.decoder[1:][is_text]
        np.testing.assert_array_equal(kept, pair.decoder[1 : 1 + len(kept)])
        assert len(kept) >= length // 2
        for answer in answers_of(row):
            out_of_sight = row.decoder[1 : answer.stop - min(window, length // 2)]
            assert row.decoder[answer].tobytes() in out_of_sight.tobytes()


def test_forms_and_distances_vary_and_none_is_a_pass_key():
    pair, rngs = pair_of("english", 700), map(np.random.default_rng, range(60))
    rows = [retrieval_row(pair, BYTES, 64, rng) for rng in rngs]
    texts = "".join(BYTES.decode(row.decoder) for row in rows)
    assert "pass key" not in texts
    assert all(piece in texts for form in FORMS for piece in form[1].split("{}"))
    answers = [(row.decoder, at) for row in rows for at in answers_of(row)]
    distances = [at.start - ids.tobytes().index(ids[at].tobytes()) // 4 for ids, at in answers]
    assert min(distances) < 150 and max(distances) > 550
    assert {BYTES.decode(ids[at]).strip().isdigit() for ids, at in answers} == {True, False}


def test_what_a_chat_does_not_score_stays_unscored():
    pair = pair_of("english", 300)._replace(scored=np.arange(300) >= 100)
    row = retrieval_row(pair, BYTES, 32, np.random.default_rng(0))
    kept = row.decoder[1:][row.scored == 1]
    np.testing.assert_array_equal(kept, pair.decoder[101 : 101 + len(kept)])


def test_a_row_that_is_too_short_or_has_targets_of_its_own_is_left_alone():
    for pair in pair_of("english", 10), pair_of("english", 99)._replace(targets=np.ones(99)):
        assert retrieval_row(pair, BYTES, 4, np.random.default_rng(0)) is pair


class Repeated(PairList):
    def read(self, draws):
        return super().read(draws % len(self))


def test_a_share_of_the_batches_rows_ask_and_a_resumed_stream_is_the_same():
    def stream(place):
        examples = WithRetrieval(Repeated([pair_of("english", 64)] * 8), BYTES, 0.25, 16, seed=0)
        schedule = Schedule([examples], [1], Shape(0, 64), 4, 0, 1, packing=False, weighted=True)
        return load_batches(schedule, np.arange(4), place, lambda rows: rows)

    batches = stream(None)
    first = list(itertools.islice(batches, 49))
    assert np.mean([batch["weights"].max(1) > 1 for batch in first]) == pytest.approx(0.25, abs=0.1)
    resumed = stream(batches.get_state())
    for _ in range(5):
        np.testing.assert_equal(next(resumed), next(batches))
    batches.close(), resumed.close()


@pytest.mark.parametrize("words", ["हिंदी भाषा किताब पानी", "தமிழ் புத்தகம் வீடு", "ที่นี่มีน้ำดี"])
def test_a_script_with_vowel_marks_has_named_facts(words):
    pair = Pair(NO_TOKENS, BYTES.encode(f"{words} " * 99)[:900])
    for seed in range(9):
        assert len(answers_of(retrieval_row(pair, BYTES, 64, np.random.default_rng(seed)))) > 1


class WithoutDigits(ByteTokenizer):
    unknown_id = 0

    def _encode(self, text):
        ids = super()._encode(text)
        return np.where(np.isin(ids, super()._encode("0123456789")), 0, ids)


def test_no_answer_is_an_unknown_token():
    for seed in range(9):
        row = retrieval_row(
            pair_of("english", 700), WithoutDigits(), 64, np.random.default_rng(seed)
        )
        assert row.decoder[1:][row.scored > 1].all()
