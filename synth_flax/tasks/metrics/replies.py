"""Dialogue metrics, by the conventions of the COCO caption scorer and nlg-eval.

Words are split at spaces, and keep their case and punctuation.
"""

import collections
import math
import types
from collections.abc import Sequence

from synth_flax.tasks.metrics import words
from synth_flax.tasks.metrics.labels import percent

Ngram = tuple[str, ...]

_RECALL_WEIGHT = 1.2**2
_CIDER_ORDERS = (1, 2, 3, 4)
_CIDER_LENGTH_SPREAD = 6.0


def bleu(predictions: Sequence[str], targets: Sequence[str], order: int) -> float:
    """Unsmoothed corpus BLEU over n-grams up to `order` words long."""
    from sacrebleu.metrics import BLEU

    if not targets:
        return 0.0
    metric = BLEU(tokenize="none", smooth_method="none", max_ngram_order=order, force=True)
    guesses = [" ".join(words.split(text)) for text in predictions]
    references = [" ".join(words.split(text)) for text in targets]
    return min(metric.corpus_score(guesses, [references]).score, 100.0)


def rouge_l(predictions: Sequence[str], targets: Sequence[str]) -> float:
    """The mean F-measure of the longest common subsequence, with β = 1.2."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=types.SimpleNamespace(tokenize=words.split))

    def f_measure(prediction: str, target: str) -> float:
        precision, recall, _ = scorer.score(target, prediction)["rougeL"]
        if not precision:
            return 0.0
        return (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision)

    return percent(f_measure(*pair) for pair in zip(predictions, targets, strict=True))


def cider(predictions: Sequence[str], targets: Sequence[str]) -> float:
    """CIDEr-D (Vedantam et al., 2015) on the scale that papers print, where 1,000 is perfect."""
    guesses = [words.split(text) for text in predictions]
    references = [words.split(text) for text in targets]
    occurrences = collections.Counter(
        ngram for tokens in references for n in _CIDER_ORDERS for ngram in _ngrams(tokens, n)
    )

    def tf_idf(tokens: list[str], order: int) -> dict[Ngram, float]:
        return {
            ngram: count * math.log(len(references) / max(occurrences[ngram], 1))
            for ngram, count in _ngrams(tokens, order).items()
        }

    def similarity(guess: list[str], reference: list[str]) -> float:
        cosines = [_clipped_cosine(tf_idf(guess, n), tf_idf(reference, n)) for n in _CIDER_ORDERS]
        gap = (len(guess) - len(reference)) / _CIDER_LENGTH_SPREAD
        return math.exp(-(gap**2) / 2) * sum(cosines) / len(cosines)

    return 10 * percent(similarity(*pair) for pair in zip(guesses, references, strict=True))


def _ngrams(tokens: list[str], order: int) -> collections.Counter[Ngram]:
    starts = range(len(tokens) - order + 1)
    return collections.Counter(tuple(tokens[start : start + order]) for start in starts)


def _clipped_cosine(guess: dict[Ngram, float], reference: dict[Ngram, float]) -> float:
    """Clipped, so that repeating a rare word earns nothing."""
    norms = math.hypot(*guess.values()) * math.hypot(*reference.values())
    shared = sum(min(guess.get(ngram, 0.0), weight) * weight for ngram, weight in reference.items())
    return shared / norms if norms else 0.0
