"""Any of our tokenizers as the content of a `tokenizer.json`."""

import base64
import importlib
import json
from collections.abc import Sequence
from typing import Any

from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.data.tokenizers.hugging_face import HuggingFaceTokenizer
from synth_flax.data.tokenizers.sentence_piece import (
    SPACE_MARK,
    LosslessTokenizer,
    SentencePieceTokenizer,
)
from synth_flax.errors import UserError

Json = dict[str, Any]

JOIN_BYTES = [{"type": "ByteFallback"}, {"type": "Fuse"}]
STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def replace(text: str, content: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: text}, "content": content}


def added_token(number: int, content: str, special: bool = True, **flags: bool) -> Json:
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"id": number, "content": content, "special": special, **plain, **flags}


def framing(before: Sequence[tuple[str, int]], after: Sequence[tuple[str, int]]) -> Json:
    """The post-processor that sets these tokens around a text. A second text has type 1."""

    def tokens(names: Sequence[tuple[str, int]], kind: int) -> list[Json]:
        return [{"SpecialToken": {"id": name, "type_id": kind}} for name, _ in names]

    first = [*tokens(before, 0), {"Sequence": {"id": "A", "type_id": 0}}, *tokens(after, 0)]
    pair = [*first, {"Sequence": {"id": "B", "type_id": 1}}, *tokens(after, 1)]
    ids = {name: {"id": name, "ids": [i], "tokens": [name]} for name, i in [*before, *after]}
    return {"type": "TemplateProcessing", "single": first, "pair": pair, "special_tokens": ids}


def definition_of(tokenizer: Tokenizer) -> Json:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return json.loads(tokenizer.definition)
    if not isinstance(tokenizer, SentencePieceTokenizer):
        return _with_sentinels(_of_bytes(), tokenizer, strip=False)
    definition = of_sentence_piece(tokenizer.model)
    if isinstance(tokenizer, LosslessTokenizer):
        # Every line gets a space, and the first line is found by a line end that is lent to it.
        spaces = [replace("\n(?=[^\n])", "\n ", "Regex"), replace(r"\A\n", "", "Regex")]
        definition["normalizer"]["normalizers"][:0] = [
            {"type": "Prepend", "prepend": "\n"},
            *spaces,
        ]
        definition["decoder"]["decoders"] += [STRIP_FIRST_SPACE, replace("\n ", "\n")]
    return _with_sentinels(definition, tokenizer, strip=True)


def _with_sentinels(definition: Json, tokenizer: Tokenizer, strip: bool) -> Json:
    definition["added_tokens"] += [
        added_token(tokenizer.sentinel_id(n), f"<extra_id_{n}>", lstrip=strip, rstrip=strip)
        for n in reversed(range(tokenizer.sentinels))
    ]
    return definition


def _of_bytes() -> Json:
    pieces = ["<pad>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    return {
        "version": "1.0",
        "added_tokens": [added_token(0, "<pad>"), added_token(1, "</s>")],
        "decoder": {"type": "Sequence", "decoders": JOIN_BYTES},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
    }


def of_sentence_piece(serialised: bytes) -> Json:
    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")  # Slow to import.
    SentencePieceTokenizer(serialised)  # Refuses a file that is no model.
    proto = messages.ModelProto.FromString(serialised)
    spec, kinds = proto.normalizer_spec, proto.SentencePiece
    steps, decoders = [], [replace(SPACE_MARK, " "), *JOIN_BYTES]
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        steps += [{"type": "Precompiled", "precompiled_charsmap": table}]
    if spec.remove_extra_whitespaces:
        steps += [replace(r"\A +| +\z", "", "Regex"), replace(" {2,}", " ", "Regex")]
    if spec.add_dummy_prefix:
        steps += [{"type": "Prepend", "prepend": " "}]
        decoders += [STRIP_FIRST_SPACE]
    added = [
        added_token(number, piece.piece, piece.type != kinds.USER_DEFINED, normalized=False)
        for number, piece in enumerate(proto.pieces)
        if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
    ]
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace(" ", SPACE_MARK)]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _model(proto) | {"byte_fallback": proto.trainer_spec.byte_fallback},
    }


def _model(proto: Any) -> Json:
    spec, scores = proto.trainer_spec, {piece.piece: piece.score for piece in proto.pieces}
    if spec.model_type == spec.UNIGRAM:
        return {"type": "Unigram", "vocab": list(map(list, scores.items())), "unk_id": spec.unk_id}
    if spec.model_type != spec.BPE:
        raise UserError("the SentencePiece model's model_type is neither unigram nor bpe")
    # SentencePiece joins the two neighbours that make the piece of the highest score.
    ordinary = [piece.piece for piece in proto.pieces if piece.type == piece.NORMAL]
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(ordinary, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    vocab = {piece: number for number, piece in enumerate(scores)}
    unknown = {"unk_token": proto.pieces[spec.unk_id].piece, "fuse_unk": True}
    return {"type": "BPE", "vocab": vocab, "merges": merges, **unknown}
