"""Scores of a short answer against several right ones, as SQuAD defines them."""

import collections
import re
import string
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def exact_match(prediction: str, answers: Sequence[str]) -> bool:
    return _tokens(prediction) in map(_tokens, answers)


def token_f1(prediction: str, answers: Sequence[str]) -> float:
    """From 0 to 1, against the answer that the prediction is nearest to."""
    guess = collections.Counter(_tokens(prediction))

    def f1(answer: str) -> float:
        truth = collections.Counter(_tokens(answer))
        shared = (guess & truth).total()
        return 2 * shared / (guess.total() + truth.total()) if shared else 0.0

    return max(map(f1, answers))


def _tokens(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)).split()
