"""What the tokenizer classes of `transformers` make of the keys in `tokenizer_config.json`.

Of a `tokenizer.json`, a class such as `BertTokenizer` takes only the vocabulary. It builds the
other steps from those keys, and so do we, in order to give the same ids.
"""

from collections.abc import Callable
from typing import NamedTuple

from synth_flax.data.tokenizers import definitions
from synth_flax.data.tokenizers.definitions import Json
from synth_flax.data.tokenizers.hugging_face import is_byte_level
from synth_flax.data.tokenizers.sentence_piece import SPACE_MARK

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    """Its kind of vocabulary, the steps around that, and the special tokens that it assumes."""

    vocabulary: str
    steps: Callable[[Json], Json]
    tokens: Json

    def rebuilt(self, definition: Json, settings: Json) -> Json:
        """A class that is wrong for the vocabulary could only garble text, so it is ignored."""
        model = definition["model"]
        if isinstance(model["vocab"], list):
            vocabulary = "Unigram"
        elif "merges" in model:
            vocabulary = "bytes" if is_byte_level(definition) else "BPE"
        else:
            vocabulary = model.get("type", "WordPiece")
        if vocabulary != self.vocabulary:
            return definition
        if "merges" in model:
            model = model | {"dropout": None, "ignore_merges": False}
        elif vocabulary == "Unigram":  # Of its normalizer, only SentencePiece's table stays.
            steps = definition.get("normalizer") or {"normalizers": []}
            tables = (x for x in steps.get("normalizers", [steps]) if x["type"] == "Precompiled")
            definition = definition | {"normalizer": next(tables, None)}
        return definition | self.steps(settings) | {"model": model}


def _byte_level(settings: Json, **more: bool) -> Json:
    space = bool(settings.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True, **more}


def _gpt2_steps(settings: Json) -> Json:
    step = _byte_level(settings)
    return {"normalizer": None, "pre_tokenizer": step, "decoder": step}


def _qwen_steps(settings: Json) -> Json:
    pattern = {"Regex": _QWEN_WORDS}
    words = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    both = {"type": "Sequence", "pretokenizers": [words, _byte_level(settings, use_regex=False)]}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": both, "decoder": _byte_level(settings)}


def _bert_steps(settings: Json) -> Json:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _metaspace(scheme: str, split: bool) -> Json:
    step = {"type": "Metaspace", "replacement": SPACE_MARK}
    return step | {"prepend_scheme": scheme, "split": split}


def _t5_steps(settings: Json) -> Json:
    spaces = _metaspace("always", split=True)
    both = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
    return {"pre_tokenizer": both, "decoder": spaces}


def _llama_steps(settings: Json) -> Json:
    scheme = "always" if settings.get("legacy") else "first"
    steps = [definitions.replace(SPACE_MARK, " "), *definitions.JOIN_BYTES]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        steps += [definitions.STRIP_FIRST_SPACE]
    decoder = {"type": "Sequence", "decoders": steps}
    return {"normalizer": None, "pre_tokenizer": _metaspace(scheme, False), "decoder": decoder}


def _named(**tokens: str) -> Json:
    return {f"{role}_token": token for role, token in tokens.items()}


_END_OF_TEXT = "<|endoftext|>"
_BERT_TOKENS = _named(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_LLAMA_TOKENS = _named(unk="<unk>", bos="<s>", eos="</s>")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _named(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>")
CLASSES = {
    "GPT2Tokenizer": TokenizerClass("bytes", _gpt2_steps, _named(eos=_END_OF_TEXT)),
    "RobertaTokenizer": TokenizerClass("bytes", _gpt2_steps, _ROBERTA_TOKENS),
    "Qwen2Tokenizer": TokenizerClass("bytes", _qwen_steps, _named(eos=_END_OF_TEXT)),
    "BertTokenizer": TokenizerClass("WordPiece", _bert_steps, _BERT_TOKENS),
    "DistilBertTokenizer": TokenizerClass("WordPiece", _bert_steps, _BERT_TOKENS),
    "T5Tokenizer": TokenizerClass(
        "Unigram", _t5_steps, _named(eos="</s>", unk="<unk>", pad="<pad>")
    ),
    "LlamaTokenizer": TokenizerClass("BPE", _llama_steps, _LLAMA_TOKENS),
    # These two take a `tokenizer.json` as it is.
    "PreTrainedTokenizer": TokenizerClass("", lambda _: {}, {}),
    "TokenizersBackend": TokenizerClass("", lambda _: {}, {}),
}
