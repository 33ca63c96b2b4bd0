"""BLEU for translations and ROUGE for summaries."""

import functools
import re
import types
from collections.abc import Sequence

from synth_flax.tasks.metrics import words
from synth_flax.tasks.metrics.labels import percent

_ROUGE_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=。)")


def sacre_bleu(predictions: Sequence[str], targets: Sequence[str]) -> tuple[float, str]:
    """Corpus BLEU with sacreBLEU's defaults, and the signature that says so."""
    from sacrebleu.metrics import BLEU

    if not targets:
        return 0.0, ""
    # The default would take a whole Chinese or Japanese sentence for one word.
    tokenizer = "char" if words.mostly_unspaced(" ".join(targets)) else "13a"
    metric = BLEU(tokenize=tokenizer, force=True)  # `force` only silences a warning.
    score = metric.corpus_score(list(predictions), [list(targets)]).score
    return min(score, 100.0), str(metric.get_signature())


def rouge(predictions: Sequence[str], targets: Sequence[str]) -> dict[str, float]:
    """Mean F-measures. On ASCII text they are rouge-score's with `use_stemmer=True`."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    stem = functools.cache(DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(text: str) -> list[str]:
        # The library's own tokenizer drops every letter outside ASCII.
        return [
            token
            for word in words.without_punctuation(text.lower())
            for token in (stem(word) if word.isascii() else [word])
        ]

    scorer = RougeScorer(_ROUGE_KINDS, tokenizer=types.SimpleNamespace(tokenize=tokenize))
    scores = [
        scorer.score(_sentence_a_line(target), _sentence_a_line(prediction))
        for prediction, target in zip(predictions, targets, strict=True)
    ]
    return {kind: percent(score[kind].fmeasure for score in scores) for kind in _ROUGE_KINDS}


def _sentence_a_line(text: str) -> str:
    """ROUGE-Lsum finds sentences by line breaks, which most vocabularies cannot write."""
    return _SENTENCE_END.sub("\n", text)
