"""Imported models give the ids, log-probabilities and greedy outputs of `transformers`."""

import json

import jax
import numpy as np
import pytest

import synth_flax
from synth_flax.data.batching import collate
from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.data.tokenizers.hugging_face import HuggingFaceTokenizer
from synth_flax.pretrained import hub
from tests.pretrained.folders import REFERENCES
from tests.runs import FIXTURES, TINY_GPT2

pytestmark = pytest.mark.usefixtures("devices")
OWN_OUTPUTS = json.loads((FIXTURES / "hugging_face/outputs.json").read_text("utf-8"))
T5 = "google-t5/t5-small"


@pytest.fixture
def outputs(shared_data):
    return OWN_OUTPUTS | json.loads((shared_data / "pretrained_outputs.json").read_text("utf-8"))


def assert_matches(model, cases):
    pairs = []
    for case in cases:
        if "text" in case:
            assert model.tokenizer.encode([case["text"]])[0].tolist() == case["ids"]
            pairs.append(Pair(NO_TOKENS, np.array([*case["ids"], 0])))
            continue
        for side in ("source", "target"):
            assert [*model.tokenizer.encode([case[side]])[0], 1] == case[f"{side}_ids"]
        pairs.append(Pair(np.array(case["source_ids"]), np.array([0, *case["target_ids"]])))
    shape = Shape(max(len(p.source) for p in pairs), max(len(p.decoder) - 1 for p in pairs))
    logits = jax.jit(model.network.apply)(model.variables, collate([[p] for p in pairs], shape))
    for row, case in zip(np.asarray(jax.nn.log_softmax(logits)), cases, strict=True):
        ids = np.array(case["top5_ids"])
        found = np.take_along_axis(row[: len(ids)], ids, axis=1)
        np.testing.assert_allclose(found, case["top5_log_probs"], atol=1e-3)


def test_a_sharded_untied_bfloat16_folder_with_the_older_tokenizer_files():
    model = synth_flax.load(TINY_GPT2)
    assert_matches(model, OWN_OUTPUTS["tiny_gpt2"])
    text = "日本 naïve <|endoftext|>\n\t 007"
    assert model.tokenizer.decode(model.tokenizer.encode([text])[0]) == text


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_gpt2(outputs, name):
    model, cases = synth_flax.load(f"hf:{name}", ["model.max_length=64"]), outputs[name]
    assert_matches(model, cases)
    written = model.generate([case["text"] for case in cases], max_new_tokens=20)
    assert written == [model.tokenizer.decode(case["greedy_20_ids"]) for case in cases]


def test_flan_t5(outputs):
    assert_matches(synth_flax.load("hf:google/flan-t5-small"), outputs["google/flan-t5-small"])


def test_t5(outputs, shared_data):
    model = synth_flax.load(f"hf:{T5}", ["data.prefix=translate English to German: "])
    assert_matches(model, outputs[T5])
    lines = (shared_data / "wmt14/newstest2014_raw500.en-de.en").read_text("utf-8").split("\n")
    assert (
        model.generate(lines[:2], max_new_tokens=32)
        == outputs["t5_small_greedy_en_de_first_100"][:2]
    )

    # A folder that has only `tokenizer.json` must give the same ids, sentinels included.
    definition = (hub.download(f"hf:{T5}", ["tokenizer.json"]) / "tokenizer.json").read_bytes()
    converted = HuggingFaceTokenizer(definition.decode(), eos_id=1, start_id=0)
    for prompt in [*lines[:50], "The <extra_id_0> walks in <extra_id_1> park"]:
        expected = model.tokenizer.encode_prompt(prompt)
        np.testing.assert_array_equal(converted.encode_prompt(prompt), expected)


def test_every_listed_model_is_checked_here(outputs):
    assert set(hub.TESTED) <= {*outputs, *REFERENCES}
