"""Turns texts into the token ids that a model reads and is scored on."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np

from synth_flax.data.tokenizers.base import Tokenizer

Text = tuple[str, str | None]  # A source, and its target if it has one.
NO_TOKENS = np.zeros(0, np.int32)
# Of a huge text, at least this much of each end is tokenised.
END_CHARACTERS = 2**14
# A cut changes the tokens near it, so it is made this many tokens past the last one used.
_SPARE_TOKENS = 1024
# How a repeated character is tokenised depends on its count modulo a token's length. So we drop a
# multiple of every length up to 16, which is the longest that SentencePiece makes.
_CUT_MULTIPLE = math.lcm(*range(1, 17))


class Tokenised(str):
    """A text that has its ids already. As a string, it is the JSON that they came from.

    `scored` says which of the ids count towards the loss, if not all do.
    """

    ids: np.ndarray
    scored: np.ndarray | None

    @classmethod
    def of(cls, text: str, ids: np.ndarray, scored: np.ndarray | None = None) -> "Tokenised":
        made = cls(text)
        made.ids, made.scored = ids, scored
        return made


class Shape(NamedTuple):
    source: int
    target: int


class Pair(NamedTuple):
    """The encoder reads `source`. The decoder reads `decoder[:-1]` and predicts `decoder[1:]`.

    `scored` says which of those predictions count towards the loss, if not all do, or gives each
    one's weight. A task whose answers are not the next inputs gives them as `targets`.
    """

    source: np.ndarray
    decoder: np.ndarray
    scored: np.ndarray | None = None
    targets: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return Shape(len(self.source), len(self.decoder) - 1)


class Encoded(NamedTuple):
    pairs: list[Pair]
    truncated: int = 0


def encode_ends(encode: Callable[[str], np.ndarray], text: str, count: int) -> np.ndarray:
    """Ids whose first and last `count` are those of the whole text.

    Tokenising takes tens of bytes of memory a character, so a huge text's middle is dropped first.
    """
    size = END_CHARACTERS
    while (dropped := (len(text) - 2 * size) // _CUT_MULTIPLE * _CUT_MULTIPLE) > 0:
        if min(len(encode(text[:size])), len(encode(text[-size:]))) >= count + _SPARE_TOKENS:
            return encode(text[:size] + text[size + dropped :])
        size *= 4
    return encode(text)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """How one task's texts become examples.

    Attributes:
      form: `running_text` and `documents` (each ended by EOS) make a stream, kept in `source`;
        `pieces` are documents for a decoder, split where they are too long; `text` and `label`
        are sources with that kind of target; `chat` is a conversation for a decoder, whose
        `source` holds a 1 for each target that is part of a reply; `completion` is a prompt and
        its answer for a decoder, marked in the same way.
      keep_end: whether a long source loses its start, as a dialogue should, or its end.
      labelled: whether the documents say which of their ids are scored. Each then stands alone,
        in pieces, and is kept as a chat is.
    """

    form: Literal["running_text", "documents", "pieces", "text", "label", "chat", "completion"]
    tokenizer: Tokenizer
    limits: Shape
    prefix: str = ""
    keep_end: bool = False
    labels: tuple[str, ...] = ()
    labelled: bool = False

    @property
    def is_stream(self) -> bool:
        return self.form in ("running_text", "documents") and not self.labelled

    @property
    def identity(self) -> str:
        settings = () if self.is_stream else (self.limits, self.prefix, self.keep_end, self.labels)
        return json.dumps([self.form, self.labelled, self.tokenizer.to_json(), settings])

    def __call__(self, texts: Sequence[Text]) -> Encoded:
        if self.form in ("text", "label"):
            return self._pairs(texts)
        if self.form == "chat":
            return self._conversations([cast(Tokenised, source) for source, _ in texts])
        if self.form == "completion":
            return self._completions(texts)
        if self.form == "running_text":
            return Encoded([Pair(self._ids(text), NO_TOKENS) for text, _ in texts])
        if self.labelled:
            return Encoded([piece for text, _ in texts for piece in self._labelled_pieces(text)])
        documents = [self._document(text) for text, _ in texts]
        if self.form == "documents":
            # If BOS and EOS are the same token, one copy between two documents is enough.
            skipped = int(self.tokenizer.bos_id == self.tokenizer.eos_id)
            return Encoded([Pair(ids[skipped:], NO_TOKENS) for ids in documents])
        pieces = (piece for ids in documents for piece in self._pieces(self._alone(ids)))
        return Encoded([Pair(NO_TOKENS, piece) for piece in pieces])

    def source(self, ids: np.ndarray) -> np.ndarray:
        """The ids of a prefixed source, cut to the limit and framed as the model expects."""
        tokenizer, room = self.tokenizer, self.limits.source - 1
        ids = tokenizer.begin(tokenizer.without_end(ids))
        if self.keep_end and len(ids) > room:
            kept = min(len(tokenizer.begin(tokenizer.encode(self.prefix.rstrip()))), room)
            ids = np.concatenate([ids[:kept], ids[len(ids) - room + kept :]])
        return np.append(ids[:room], [tokenizer.eos_id])

    def _ids(self, text: str) -> np.ndarray:
        return text.ids if isinstance(text, Tokenised) else self.tokenizer.encode(text)

    def _document(self, text: str) -> np.ndarray:
        tokenizer, ids = self.tokenizer, self._ids(text)
        is_ended = isinstance(text, Tokenised) and ids[-1] == tokenizer.eos_id
        ids = ids[:-1] if is_ended else tokenizer.without_end(ids)
        return np.append(tokenizer.begin(ids), [tokenizer.eos_id])

    def _alone(self, ids: np.ndarray) -> np.ndarray:
        """With no start token, a packed document starts with the end token."""
        needs_start = self.form == "pieces" and self.tokenizer.bos_id is None
        return np.insert(ids, 0, self.tokenizer.eos_id) if needs_start else ids

    def _pieces(self, ids: np.ndarray) -> list[np.ndarray]:
        size = self.limits.target
        return [ids[start : start + size + 1] for start in range(0, len(ids) - 1, size)]

    def _labelled_pieces(self, text: str) -> list[Pair]:
        """A row with labels is scored exactly as they say, so no end token is added to it."""
        if isinstance(text, Tokenised) and text.scored is not None:
            ids = self._alone(self.tokenizer.begin(text.ids))
            scored = np.pad(text.scored, (len(ids) - len(text.ids), 0))
        else:
            scored = np.ones(len(ids := self._alone(self._document(text))), bool)
        pieces = zip(self._pieces(scored), self._pieces(ids), strict=True)
        return [Pair(marks[1:], piece) for marks, piece in pieces if marks[1:].any()]

    def _pairs(self, texts: Sequence[Text]) -> Encoded:
        tokenizer, limits, pairs, truncated = self.tokenizer, self.limits, [], 0
        classes = {label: number for number, label in enumerate(self.labels)}
        for source, target in texts:
            ids = encode_ends(tokenizer.encode, self.prefix + source, limits.source)
            if self.form == "label":
                decoder = np.array([0] if target is None else [0, classes[target]])
            elif target is None:
                decoder = np.array([tokenizer.start_id])
            else:
                written = tokenizer.without_end(
                    encode_ends(tokenizer.encode, target, limits.target)
                )
                decoder = np.concatenate([[tokenizer.start_id], written, [tokenizer.eos_id]])
            length = len(tokenizer.begin(tokenizer.without_end(ids)))
            truncated += length >= limits.source or len(decoder) > limits.target + 1
            pairs.append(Pair(self.source(ids), decoder[: limits.target + 1]))
        return Encoded(pairs, truncated)

    def _completions(self, texts: Sequence[Text]) -> Encoded:
        """A long prompt loses its start, down to half of the row. Then the answer loses its end."""
        tokenizer, room, pairs, truncated = self.tokenizer, self.limits.target + 1, [], 0
        for source, target in texts:
            # The two are tokenised apart, because `generate` sees the prompt alone.
            prompt = tokenizer.begin(encode_ends(tokenizer.encode, self.prefix + source, room))
            prompt = prompt if len(prompt) else np.array([tokenizer.eos_id])
            answer = tokenizer.without_end(encode_ends(tokenizer.encode, target or "", room))
            answer = np.append(answer, [tokenizer.eos_id])
            truncated += len(prompt) + len(answer) > room
            prompt = prompt[-max(room - len(answer), room // 2) :]
            ids = np.concatenate([prompt, answer])[:room]
            is_answer = (np.arange(1, len(ids)) >= len(prompt)) & (target is not None)
            pairs.append(Pair(is_answer, ids))
        return Encoded(pairs, truncated)

    def _conversations(self, texts: Sequence[Tokenised]) -> Encoded:
        """A conversation that is cut before its first reply has no targets, and is left out."""
        stop = self.limits.target + 1
        pairs = [Pair(np.asarray(text.scored)[1:stop], text.ids[:stop]) for text in texts]
        truncated = sum(len(text.ids) > stop for text in texts)
        return Encoded([pair for pair in pairs if pair.source.any()], truncated)
