import concurrent.futures
import io
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece

from synth_flax.data.config import TokenizerConfig
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.data.tokenizers.building import build_tokenizer, tokenizer_from_json
from synth_flax.errors import UserError

CORPUS = ["the cat walks in the park.\nthe dog sees the cat\n    and walks home.\n" * 20]
AWKWARD = [
    *["the", " cat", " ", "  ", "\n", "\r", "\t", "\0", "\u2581", "\u2585", "\u2028", "\ufeff"],
    *["\ufffd", "\xa0", "e\u0301", "ﬁ", "語", "Жук", "مرحبا", "👩\u200d💻", "</s>", "<unk>"],
    *["<pad>", "<0x41>", "<extra_id_0>"],
]


def learn(texts, vocab_size=400, sentinels=10):
    return build_tokenizer(TokenizerConfig("sentencepiece", vocab_size), lambda: texts, sentinels)


def never():
    pytest.fail("no text is needed")


def stock_model(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS[0].splitlines()),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    return TokenizerConfig(path=str(path))


@pytest.fixture(scope="module")
def learned():
    return learn([*CORPUS, "".join(AWKWARD) * 5])


@pytest.fixture(params=["bytes", "learned"])
def tokenizer(request, learned):
    return learned if request.param == "learned" else build_tokenizer(TokenizerConfig(), never, 10)


def test_any_text_survives_and_stays_text(tokenizer):
    tokenizer = tokenizer.with_options(special_tokens="none")
    rng = random.Random(0)
    texts = ["".join(rng.choices([*AWKWARD, "ᚠ"], k=rng.randrange(12))) for _ in range(1000)]
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert tokenizer.decode(ids) == text
        assert ids.dtype == np.int32 and np.all((ids > 1) & (ids < tokenizer.size - 10))


def test_one_text_gives_one_array(tokenizer):
    assert tokenizer.encode("To be").tolist() == tokenizer.encode(["To be"])[0].tolist()


@pytest.mark.parametrize(("rule", "read"), [("none", []), ("masks", [-1]), ("all", [-1, 1, 0])])
def test_prompts_and_data_follow_one_rule(tokenizer, rule, read):
    text = "the<extra_id_0> cat</s><pad>"
    saved = json.dumps(tokenizer.with_options(special_tokens=rule).to_json())
    restored = tokenizer_from_json(json.loads(saved))
    ids = restored.encode(text).tolist()
    assert ids == restored.encode_prompt(text).tolist()
    assert [i for i in ids if i in tokenizer.special_ids] == [i % tokenizer.size for i in read]


def test_a_tokenizer_of_the_first_release_reads_data_as_it_did():
    saved = {"kind": "bytes", "sentinels": 2}
    restored = tokenizer_from_json(saved)
    assert len(restored.encode("<extra_id_0>")) == 12
    assert restored.to_json() == saved
    assert restored.has_same_ids(build_tokenizer(TokenizerConfig(), never, 2))
    assert not restored.has_same_ids(ByteTokenizer(3))


def test_ids_that_frame_a_text():
    plain = ByteTokenizer(2)
    assert (plain.bos_id, plain.unknown_id, plain.mask_id, plain.end_ids) == (None, None, 259, (1,))
    framed = plain.with_options(bos_id=0, other_end_ids=[258])
    ids = framed.begin(framed.encode("a"))
    assert ids.tolist() == framed.begin(ids).tolist() == [0, 99]
    assert framed.decode([*ids, 258]) == "a"


def test_text_cut_at_line_ends_gives_the_same_ids(tokenizer):
    lines = ["the cat\n", "\n", "  the dog\n", "home"]
    whole, *parts = tokenizer.encode(["".join(lines), *lines])
    assert whole.tolist() == np.concatenate(parts).tolist()


def test_threads_agree(tokenizer):
    texts = [[CORPUS[0][start:]] for start in range(64)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = [ids.tolist() for (ids,) in pool.map(tokenizer.encode, texts)]
    assert together == [tokenizer.encode(text)[0].tolist() for text in texts]


def test_special_ids(tokenizer):
    assert (tokenizer.start_id, tokenizer.eos_id) == (0, 1)
    ids = [0, tokenizer.size - 1, tokenizer.sentinel_id(9), 1, tokenizer.size + 3]
    assert tokenizer.decode(ids) == "<extra_id_0><extra_id_9>"
    assert tokenizer.decode(tokenizer.encode(["ᚠ"])[0][:-1]) == "\ufffd"


def test_saved_form_restores(tokenizer):
    restored = tokenizer_from_json(json.loads(json.dumps(tokenizer.to_json())))
    prompt = "the cat<extra_id_3>\n語\u2581"
    assert restored.encode_prompt(prompt).tolist() == tokenizer.encode_prompt(prompt).tolist()
    assert restored.decode(restored.encode_prompt(prompt)) == prompt


def test_saved_formats_are_permanent(learned):
    restored = tokenizer_from_json({"kind": "bytes", "sentinels": 2})
    assert restored.encode_prompt("\0é<extra_id_1>").tolist() == [2, 0xC5, 0xAB, 258]
    assert learned.to_json()["kind"] == "lossless_sentencepiece"
    with pytest.raises(UserError, match="unknown tokenizer kind 'future'"):
        tokenizer_from_json({"kind": "future"})


def test_a_prompt_looks_like_a_corrupted_span(learned):
    the, _, walks = learned.encode(["the cat walks"])[0]
    ids = learned.encode_prompt("the <extra_id_0> walks")
    assert ids.tolist() == [the, learned.sentinel_id(0), walks]


def test_prompt_mistakes(tokenizer):
    with pytest.raises(UserError, match="last sentinel is <extra_id_9>"):
        tokenizer.encode_prompt("<extra_id_10>")
    with pytest.raises(UserError, match="not valid UTF-8"):
        tokenizer.encode_prompt("caf\udce9")


def test_without_sentinels_their_names_are_text():
    assert len(ByteTokenizer().encode_prompt("<extra_id_0>")) == 12


def test_a_word_has_the_same_pieces_anywhere(learned):
    first, middle, next_line = learned.encode(["walks", "cat walks", "cat\nwalks"])
    assert first.tolist() == [middle[-1]] == [next_line[-1]]


def test_another_process_learns_the_same_model_quietly():
    words = ["".join(random.Random(i).choices("abcdefgh語ж", k=5)) for i in range(2000)]
    script = (
        "import json, sys\n"
        "from synth_flax.data.tokenizers.building import TokenizerConfig, build_tokenizer\n"
        "config = TokenizerConfig('sentencepiece', 1500)\n"
        "print(json.dumps(build_tokenizer(config, lambda: json.load(sys.stdin), 10).to_json()))"
    )
    other = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(words), capture_output=True, text=True
    )
    assert other.stderr == ""
    assert json.loads(other.stdout) == learn(words, 1500).to_json()


@pytest.mark.parametrize("limit", [270, 271, 300, 8000])
@pytest.mark.parametrize(
    "texts",
    [[], ["\n"], ["a"], ["ab" * 40_000], ["".join(map(chr, range(0x4E00, 0x5200)))]],
    ids=["nothing", "blank", "one letter", "one long word", "many characters"],
)
def test_the_size_is_an_upper_limit(texts, limit):
    tokenizer = learn(texts, limit)
    text = " unseen  語 " + "".join(texts)[:2000]
    assert tokenizer.size <= limit
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_long_lines_are_learned_from():
    assert len(learn(["walks home " * 2000]).encode(["walks home"])[0]) == 2


def test_too_small_a_limit():
    with pytest.raises(UserError, match=r"vocab_size is 269.*at least 270"):
        learn(CORPUS, 269)


@pytest.mark.parametrize(("pad_id", "start_id"), [(3, 3), (-1, 2)])
def test_a_given_model_keeps_its_own_ids(pad_id, start_id, tmp_path):
    config = stock_model(tmp_path / "a.model", pad_id=pad_id)
    stock = sentencepiece.SentencePieceProcessor(model_file=config.path)
    given = tokenizer_from_json(build_tokenizer(config, never, 4).to_json())
    assert (given.size, given.eos_id, given.start_id) == (len(stock) + 4, 2, start_id)
    (ids,) = given.encode(["the  cat 語 walks"])
    assert ids.tolist() == stock.encode("the  cat 語 walks")
    assert given.unknown_id in ids
    assert given.decode([start_id, *ids, 2]) == stock.decode(ids.tolist())
    expected = [*stock.encode("the"), given.size - 1, *stock.encode("walks")]
    assert given.encode_prompt("the <extra_id_0> walks").tolist() == expected


def test_a_given_model_needs_an_end(tmp_path):
    with pytest.raises(UserError, match="no end-of-sequence"):
        build_tokenizer(stock_model(tmp_path / "a.model", eos_id=-1), never, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "not a SentencePiece"), (b'{"a": 1}', "not a SentencePiece")],
)
def test_a_file_that_is_no_model(content, message, tmp_path, capfd):
    path = tmp_path / "a.model"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=f"a.model: {message}"):
        build_tokenizer(TokenizerConfig(path=str(path)), never, 0)
    assert capfd.readouterr().err == ""
