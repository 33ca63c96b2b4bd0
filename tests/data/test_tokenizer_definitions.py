"""Our own tokenizers give the same ids once they are written as a `tokenizer.json`."""

import json
import random

import pytest

import synth_flax
from synth_flax.data.config import TokenizerConfig
from synth_flax.data.tokenizers.building import build_tokenizer
from synth_flax.data.tokenizers.definitions import definition_of
from synth_flax.data.tokenizers.hugging_face import HuggingFaceTokenizer
from tests.data.test_tokenizers import CORPUS, stock_model
from tests.runs import TINY_GPT2

WORDS = [
    "the",
    " cat",
    " walks",
    "home.",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "語",
    "ﬁ",
    "</s>",
    "<unk>",
]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "unigram", "bpe"])
def test_the_same_ids_and_text(kind, tmp_path):
    is_stock = kind in ("unigram", "bpe")
    config = (
        stock_model(tmp_path / "a", model_type=kind) if is_stock else TokenizerConfig(kind, 400)
    )
    own = build_tokenizer(config, lambda: CORPUS, 3)
    written = HuggingFaceTokenizer(json.dumps(definition_of(own)), own.eos_id, own.start_id)
    written = written.with_options(special_tokens="masks")
    assert (written.size, written.special_ids) == (own.size, own.special_ids)
    assert written.unknown_id == own.unknown_id
    ordinary = set(range(own.size)) - own.special_ids - {own.unknown_id}
    assert list(map(written.spell, ordinary)) == list(map(own.spell, ordinary))
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(WORDS, k=rng.randrange(8)))
        ids = own.encode(text)
        assert written.encode(text).tolist() == ids.tolist(), repr(text)
        if own.unknown_id not in ids.tolist():
            assert written.decode(ids) == own.decode(ids)
    if kind != "bytes":
        text = "the <extra_id_1> walks"
        assert written.encode(text).tolist() == own.encode(text).tolist()


def test_the_labels_of_a_byte_level_vocabulary_lose_no_part_of_a_character():
    tokenizer = synth_flax.load(TINY_GPT2).tokenizer
    labels = map(tokenizer.spell, tokenizer.encode("a b\n\x7f\xad語").tolist())
    assert "".join(labels) == "a b\n\x7f" + r"\xc2\xad\xe8\xaa\x9e"
