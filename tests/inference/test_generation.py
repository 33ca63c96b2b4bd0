"""Generating from a network's cache, against its full pass: streams, chats and end tokens."""

import copy

import numpy as np
import pytest

from synth_flax.errors import UserError
from synth_flax.experiment.trained_model import _new_pieces

pytestmark = pytest.mark.usefixtures("devices")


def greedy(model, ids, count, width=16):
    """The ids that follow, each from a full pass."""
    ids, start = list(ids), len(ids)
    while len(ids) < start + count:
        logits = np.asarray(model.logits([np.pad(ids, (0, width - len(ids)))]))
        token = logits[0, len(ids) - 1].argmax()
        if token in model.tokenizer.end_ids:
            break
        ids.append(token)
    return ids[start:]


def test_a_stream_gives_the_same_text_in_pieces_and_goes_past_the_maximum_length(chatty):
    options = {"max_new_tokens": 40, "temperature": 1.5, "seed": 3}
    pieces = list(chatty.stream("red", **options))
    assert len(pieces) > 10
    assert ["".join(pieces)] == chatty.generate(["red"], **options)


@pytest.mark.parametrize("beam_size", [1, 2])
def test_an_encoder_decoder_streams_what_it_generates(translator, beam_size):
    streamed = "".join(translator.stream("red cat", beam_size=beam_size))
    assert [streamed] == translator.generate(["red cat"], beam_size=beam_size) != [""]


def test_a_stream_never_splits_a_character():
    data = "é 日本 🙂\n".encode() + b"\xff!\xe6"
    pieces = list(_new_pieces(data[:end].decode(errors="replace") for end in range(len(data) + 1)))
    assert pieces == ["é", " 日", "本", " 🙂", "\n\ufffd!", "\ufffd"]


def test_a_chat_is_framed_by_the_template_and_stops_at_any_end_token(chatty):
    tokenizer, options = chatty.tokenizer, {"chat": True, "max_new_tokens": 5, "temperature": 0}
    reply = greedy(
        chatty, [*tokenizer.encode("u:hi"), tokenizer.eos_id, *tokenizer.encode("a:")], 5
    )
    prompts = ["hi", [{"role": "user", "content": "hi"}]]
    assert chatty.generate(prompts, **options) == [tokenizer.decode(reply)] * 2

    early = copy.copy(chatty)
    early.predictor = copy.copy(chatty.predictor)
    early.predictor.tokenizer = tokenizer.with_options(other_end_ids=[int(reply[-1])])
    kept = reply[: reply.index(reply[-1])]
    assert kept
    assert early.generate(["hi"], **options) == [tokenizer.decode(kept)]


def test_what_cannot_be_honoured_is_refused(language_model):
    with pytest.raises(UserError, match="no chat template"):
        language_model.generate(["hi"], chat=True)
    with pytest.raises(UserError, match="have min_length, which cannot be honoured"):
        language_model.generate(["hi"], unsupported=["min_length"])
