"""Every way to read a text gives the model what its training did, within its context."""

import dataclasses

import numpy as np
import pytest

import synth_flax
from synth_flax.conversion import converting
from synth_flax.errors import UserError
from synth_flax.inference import outputs
from tests.inference.conftest import SAVED, load_on_one_device
from tests.inference.test_generation import greedy, written
from tests.inference.test_model_object import LONG, by_logits, expected_scores
from tests.runs import FIXTURES, train_small, write_rows

pytestmark = pytest.mark.usefixtures("devices")
DOCUMENTS = ["abcdefgh", "stuvwxyz", "01234567", "ABCDEFGH"]


def test_a_packed_model_and_its_copies_read_the_token_that_began_each_document(
    tmp_path, monkeypatch
):
    data = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in DOCUMENTS * 10])
    keys = ["data.packing=true", "train.steps=100", "optimizer.learning_rate=0.02"]
    train_small(tmp_path / "run", data, *keys, "model.num_layers=1", "train.log_every=100")
    model = synth_flax.load(tmp_path / "run", ["decode.temperature=0"])
    assert model.generate([text[:3] for text in DOCUMENTS]) == [text[3:] for text in DOCUMENTS]

    as_trained = np.append(model.tokenizer.eos_id, model.tokenizer.encode("abcdefgh"))
    scores = model.score(["", "abc"], ["abcdefgh", "defgh"])
    np.testing.assert_allclose(scores[0], by_logits(model, as_trained), atol=1e-5)
    np.testing.assert_allclose(scores[1], scores[0][3:], atol=1e-5)
    assert next(model.attention_maps(["abc"]))["decoder:0"].tokens == ["</s>", "a", "b", "c"]

    model.save(tmp_path / "export")
    exported = synth_flax.load(tmp_path / "export").tokenizer
    assert exported.begin(exported.encode("abcdefgh")).tolist() == as_trained.tolist()

    # A part that joins a mixture starts silent, so the student must score as its teacher does.
    keys = ["model.attention=" + "+".join([*model.config.model.variants("decoder"), "dense"])]
    converting.begin(f"{tmp_path}/run", f"{tmp_path}/student", [*keys, "train.steps=0"])
    (converted,) = synth_flax.load(tmp_path / "student").score(["abc"], ["defgh"])
    np.testing.assert_allclose(converted, scores[1], atol=1e-5)


def test_a_model_with_no_start_token_scores_a_target_from_its_text_alone():
    model = synth_flax.load(FIXTURES / "hugging_face" / "tiny_qwen2")
    assert model.tokenizer.bos_id is None
    text, whole = model.tokenizer.encode(["the cat", "the cat in the hat"])
    (scores,) = model.score(["the cat"], [" in the hat"])
    np.testing.assert_allclose(scores, by_logits(model, whole)[len(text) - 1 :], atol=1e-4)


def test_a_rotary_model_reads_no_more_than_it_was_trained_at(random_model):
    model = random_model("model.attention=dot_product", "model.position_embedding=rotary")
    np.testing.assert_allclose(model.score([LONG])[0], expected_scores(model, LONG), atol=1e-4)
    for call in (lambda: model.logits([[5] * 17]), lambda: model.embed(["a" * 17])):
        with pytest.raises(UserError, match=r"17 tokens, and (the model )?takes 16"):
            call()


@pytest.fixture(scope="module")
def fine_tuned(random_model):
    """Its training cut text to 16 tokens, and it takes 48."""
    return random_model("model.attention=dot_product", "model.context_length=48")


def test_a_fine_tuned_model_scores_and_writes_within_its_whole_context(fine_tuned):
    model, prompts = fine_tuned, ["red", "the red cat sits now"]
    np.testing.assert_allclose(model.score([LONG])[0], expected_scores(model, LONG, 48), atol=1e-4)
    expected = [greedy(model, ids, 24, width=48) for ids in model.tokenizer.encode(prompts)]
    assert written(model, prompts, max_new_tokens=24) == expected
    assert len(next(model.attention_maps(prompts[1:]))["decoder:0"].tokens) == 20


def test_beams_of_any_prompts_fill_the_context_in_one_program(fine_tuned):
    prompts = ["a" * length for length in (17, 19, 22, 24)]
    # So great a reward for length keeps the search from ending early.
    options = {"beam_size": 2, "length_penalty": 9, "max_new_tokens": 30}
    before = fine_tuned.predictor._generate._cache_size()
    found = [written(fine_tuned, [prompt], **options)[0] for prompt in prompts]
    assert list(map(len, found)) == [30, 30, 27, 25]
    assert fine_tuned.predictor._generate._cache_size() == before + 1


def test_maps_that_cannot_fit_are_refused():
    model = load_on_one_device(FIXTURES / "format_2" / "local")
    with pytest.raises(UserError, match="the attention maps of 1,000,000 tokens would take"):
        next(model.attention_maps(["a" * 10**6]))


def test_a_local_model_scores_in_chunks_what_it_would_in_one_pass(random_model, monkeypatch):
    monkeypatch.setattr(outputs, "LONGEST_PASS", 16)
    monkeypatch.setattr(outputs, "CHUNK", 7)
    model = random_model(
        *("model.position_embedding=rotary", "model.window=4", "model.sinks=2", "model.scan=true"),
        *("model.attention=local_dense+local_dot_product", "model.feed_forward=convolutional"),
    )
    expected = expected_scores(model, LONG, window=48)
    scores = model.score(["", LONG[:20], ""], [LONG, LONG[20:], LONG[:9]])
    for own, part in zip(scores, [expected, expected[20:], expected[:9]], strict=True):
        np.testing.assert_allclose(own, part, atol=1e-4)


def test_a_model_that_names_no_data_asks_for_it(random_model):
    with pytest.raises(UserError, match=r"names no data to be scored on; set data\.eval"):
        random_model("data.train=").evaluate()


def test_an_opened_model_runs_with_the_kernel_that_passed_its_check(monkeypatch):
    def fall_back(config):
        return dataclasses.replace(config, model=dataclasses.replace(config.model, kernel="xla"))

    monkeypatch.setattr("synth_flax.inference.trained_model.with_checked_kernel", fall_back)
    model = synth_flax.load(SAVED / "export")
    assert model.config.model.kernel == model.predictor.network.config.kernel == "xla"
