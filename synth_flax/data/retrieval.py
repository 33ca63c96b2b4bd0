"""Retrieval rows: a language model's own text, with facts that are told early and asked far later.

Plain text seldom needs a distant token, so a loss on it alone lets a model forget how to find one.
The forms here differ from the pass keys of `probe`, which must stay an independent test.
"""

import dataclasses
import re
import string
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from synth_flax.data.encoding import Pair
from synth_flax.data.examples import Examples
from synth_flax.data.tokenizers.base import Tokenizer

# The text before a value where it is told, and where it is asked. The last four need no English.
FORMS = (
    ("\nThe code for {} is", "\nThe code for {} is"),
    ("\nWe filed {} under", "\nAs we said, we filed {} under"),
    ("\nThe label on the {} box reads", "\nWhat is on the {} box? The label on the {} box reads"),
    ("\n{} =", "\n{} ="),
    ("\n- {}:", "\n- {}:"),
    ("\n[{}] ->", "\n[{}] ->"),
    ("\n| {} |", "\n| {} |"),
)
# A row has up to this many facts, one of which is never asked for, and a passage to repeat.
MOST_FACTS = 6
SHORTEST_PASSAGE, LONGEST_PASSAGE = 2, 16
# The scripts from Hebrew to Khmer write vowels as marks, which `\w` does not match.
_MARKS = "".join(c for c in map(chr, range(0x590, 0x1800)) if unicodedata.category(c)[0] == "M")
# In a script without spaces, this cuts the text into pieces of a word's size.
_WORD = re.compile(rf"[\w{_MARKS}]{{4,9}}")


class Fact(NamedTuple):
    """`told` has the answer in it. A distractor has no question and no answer."""

    told: np.ndarray
    question: np.ndarray
    answer: np.ndarray

    @property
    def size(self) -> int:
        return sum(map(len, self))


@dataclasses.dataclass(frozen=True)
class WithRetrieval:
    """Turns a `share` of the examples into retrieval rows of the same length.

    A row depends only on the seed and its draw, so a run resumes with the same batches.
    """

    examples: Examples
    tokenizer: Tokenizer
    share: float
    window: int
    seed: int

    def __len__(self) -> int:
        return len(self.examples)

    def lengths(self, draws: np.ndarray) -> np.ndarray:
        return self.examples.lengths(draws)

    def read(self, draws: np.ndarray) -> list[Pair]:
        rngs = (np.random.default_rng([self.seed, draw]) for draw in draws.tolist())
        return [
            retrieval_row(pair, self.tokenizer, self.window, rng)
            if rng.random() < self.share
            else pair
            for pair, rng in zip(self.examples.read(draws), rngs, strict=True)
        ]


def retrieval_row(pair: Pair, tokenizer: Tokenizer, window: int, rng: np.random.Generator) -> Pair:
    """Facts take up to a third of the row, and push the end of its text out.

    Each is asked more than `window` tokens after it is told, or half a row after if that is less.
    `scored` has numbers: together, the answers weigh as much as all of the text.
    """
    length = len(pair.decoder)
    if pair.targets is not None or length // 3 < 2 * SHORTEST_PASSAGE:
        return pair
    facts = [_passage(pair.decoder, rng)]
    for fact in _named_facts(pair.decoder, tokenizer, rng):
        if sum(each.size for each in facts) + fact.size <= length // 3:
            facts.append(fact)
    if len(facts) > 2:
        told, question, answer = facts[-1]
        facts[-1] = Fact(told, question[:0], answer[:0])

    kept = length - sum(fact.size for fact in facts)
    scored = np.ones(length - 1) if pair.scored is None else pair.scored
    weights = np.insert(scored, 0, 0)[:kept].astype(np.float32)
    answer_weight = max(weights.sum() / sum(len(fact.answer) for fact in facts), 1)
    gap, places, tokens, added = min(window, length // 2), [], [], []
    for told, question, answer in facts:
        # The first token is an attention sink, which a local layer sees from any distance.
        first = rng.integers(1, (kept - gap) // 2, endpoint=True)
        second = rng.integers(first + gap, kept, endpoint=True)
        places += [first] * len(told) + [second] * (len(question) + len(answer))
        tokens += [*told, *question, *answer]
        added += [0] * (len(told) + len(question)) + [answer_weight] * len(answer)
    decoder = np.insert(pair.decoder[:kept], places, tokens)
    return Pair(pair.source, decoder, np.insert(weights, places, added)[1:])


def _passage(ids: np.ndarray, rng: np.random.Generator) -> Fact:
    """The end of the text, in order or shuffled. Its first tokens ask for the others."""
    size = min(max(len(ids) // 16, SHORTEST_PASSAGE), LONGEST_PASSAGE)
    passage = rng.permutation(ids[-size:]) if rng.random() < 0.5 else ids[-size:]
    return Fact(passage, *np.split(passage, [max(size // 4, 1)]))


def _named_facts(ids: np.ndarray, tokenizer: Tokenizer, rng: np.random.Generator) -> list[Fact]:
    """They have one form and one kind of value, so that only its name tells a fact apart."""
    words = list(dict.fromkeys(_WORD.findall(tokenizer.decode(ids))))
    telling, asking = FORMS[rng.integers(len(FORMS))]
    # A value is a number, a code, or two words of the text.
    kinds: list[tuple[Sequence[str], str, int]] = [
        (string.digits, "", int(rng.integers(3, 8))),
        (string.digits + string.ascii_uppercase, "", int(rng.integers(4, 7))),
        (words, " ", 2),
    ]
    symbols, between, count = kinds[rng.integers(len(kinds))]
    facts = []
    for name in rng.permutation(words)[:MOST_FACTS]:
        value = " " + between.join(rng.choice(list(symbols), count))
        # The pieces are tokenised apart, so that a value has the same tokens in both places.
        pieces = [telling.replace("{}", name), asking.replace("{}", name), value, "\n"]
        start, question, answer, end = tokenizer.encode(pieces)
        # A value that the vocabulary cannot spell could be answered without looking back.
        if tokenizer.unknown_id not in answer.tolist():
            facts.append(Fact(np.concatenate([start, answer, end]), question, answer))
    return facts
