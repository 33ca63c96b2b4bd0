"""Scores of labels and ratings."""

import statistics
from collections.abc import Collection, Iterable, Sequence


def percent(scores: Iterable[float]) -> float:
    """The mean of scores that run from 0 to 1."""
    return 100 * statistics.fmean(list(scores) or [0])


def accuracy(predictions: Sequence[str], targets: Sequence[str]) -> float:
    return percent(guess == target for guess, target in zip(predictions, targets, strict=True))


def macro_f1(
    predictions: Sequence[str], targets: Sequence[str], labels: Collection[str] | None = None
) -> float:
    """The mean F1 of the labels that occur. A prediction outside `labels` is only a miss."""
    from sklearn.metrics import f1_score

    if not targets:
        return 0.0
    seen = sorted(label for label in {*predictions, *targets} if labels is None or label in labels)
    return 100 * float(f1_score(targets, predictions, labels=seen, average="macro"))


def binary_f1(predictions: Sequence[str], targets: Sequence[str], positive: str) -> float:
    from sklearn.metrics import f1_score

    if positive not in targets:
        return 0.0
    guesses, truths = _as_booleans(predictions, targets, positive)
    return 100 * float(f1_score(truths, guesses))


def matthews(predictions: Sequence[str], targets: Sequence[str], positive: str) -> float:
    from sklearn.metrics import matthews_corrcoef

    guesses, truths = _as_booleans(predictions, targets, positive)
    if _constant(guesses) or _constant(truths):
        return 0.0
    return 100 * float(matthews_corrcoef(truths, guesses))


def pearson(predictions: Sequence[float], targets: Sequence[float]) -> float:
    from scipy.stats import pearsonr

    if _constant(predictions) or _constant(targets):
        return 0.0
    return 100 * float(pearsonr(predictions, targets).statistic)


def spearman(predictions: Sequence[float], targets: Sequence[float]) -> float:
    from scipy.stats import rankdata

    return pearson(rankdata(predictions).tolist(), rankdata(targets).tolist())


def _as_booleans(
    predictions: Sequence[str], targets: Sequence[str], positive: str
) -> tuple[list[bool], list[bool]]:
    """Whatever is not the target, even outside the label set, counts as the other label."""
    truths = [target == positive for target in targets]
    guesses = [
        (guess == target) == truth
        for guess, target, truth in zip(predictions, targets, truths, strict=True)
    ]
    return guesses, truths


def _constant(numbers: Sequence[float]) -> bool:
    return len(set(numbers)) < 2
