"""The two tasks that score only some of their tokens, from the file to the scores."""

import pytest

import synth_flax
from tests.runs import FIXTURES, SMALL, logged, sentences

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("devices")]
BRIEF = ["train.steps=30", "train.log_every=1", "optimizer.learning_rate=1e-2", "data.buckets=1"]


def test_a_masked_model_learns_and_is_scored_on_the_hidden_tokens(tmp_path):
    keys = [*SMALL, *BRIEF, "model.num_layers=1", "tokenizer.kind=bytes", f"workdir={tmp_path}"]
    rows = [{"text": "abcabcabcabcab"}] * 40  # With its end token, each fills one window.
    model = synth_flax.train("masked_language_modeling", keys, train_data=rows, eval_data=rows)
    scores = model.evaluate()
    assert (scores["examples"], scores["tokens"]) == (40, 40 * round(0.15 * 14))
    assert scores["loss"] < logged(tmp_path)[0][1] / 2


def test_a_chat_model_learns_the_replies_and_is_scored_on_them_alone(tmp_path):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]
        for text in sentences(16, longest=1)
    ]
    keys = [*BRIEF, "task=chat", "data.packing=true", "train.batch_size=2", f"workdir={tmp_path}"]
    keys.append(f"init_from={FIXTURES}/hugging_face/tiny_llama")
    rows = [{"messages": messages} for messages in chats]
    model = synth_flax.train("fine_tune", keys, train_data=rows, eval_data=rows)
    scores = model.evaluate()
    assert scores["tokens"] == sum(model.tokenizer.encode_chat(chat)[1].sum() for chat in chats)
    assert scores["loss"] < logged(tmp_path)[0][1] / 2
