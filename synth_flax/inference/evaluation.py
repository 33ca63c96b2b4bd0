"""Scores a network on evaluation sets, counting every example and every token once."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from synth_flax.data.encoding import Pair
from synth_flax.data.examples import Examples, PairList, slices
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.inference.predictor import Predictor
from synth_flax.models.networks import Variables
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.registry import benchmark_averages
from synth_flax.tasks.task import Example, Metrics, Task

# Scoring plans all its batches at once, so a large set goes in slices.
SLICE_EXAMPLES = 2**16

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    """`predictions` are by task, in the order of its examples."""

    metrics: Metrics
    predictions: dict[str, list[str]]


def evaluate(
    predictor: Predictor,
    variables: Variables,
    sets: Sequence[EvaluationSet],
    labels: Sequence[str],
    decode: DecodeConfig | None,
) -> Evaluation:
    """Without `decode`, nothing is generated, and the metrics that need it are left out."""
    scores, predictions = {}, {}
    for data in sets:
        name, nats, tokens, answers = data.task.name, 0.0, 0, []
        if data.texts and not labels and decode and decode.temperature and decode.beam_size == 1:
            log.warning(f"{name}: scoring samples, as decode.temperature is not 0")
        for examples in slices(data.examples, SLICE_EXAMPLES):
            losses, choices = predictor.score(variables, examples)
            nats, tokens = nats + losses.sum(dtype=float), tokens + _target_tokens(examples)
            if labels:
                answers += [labels[choice] for choice in choices]
            elif data.texts and decode is not None:
                sources = [pair.source for pair in examples.read(np.arange(len(examples)))]
                answers += transduce(predictor, variables, sources, decode)
        words = data.count_words() if data.count_words else 0
        scores[name] = _loss_metrics(data, nats, tokens, words)
        if data.is_unlabelled:
            log.warning(f"{name}: nothing is scored, as the data has no {data.task.target_field}")
        if answers:
            predictions[name] = answers
            scores[name] |= _task_metrics(data.task, answers, data.texts)
    return Evaluation(_combine(scores, averaged=decode is not None), predictions)


def metric_names(sets: Sequence[EvaluationSet]) -> list[str]:
    """The scores that `evaluate` will give, found without a network."""
    scores = {}
    for data in sets:
        texts = list(itertools.islice(data.texts, 100))
        perfect = _task_metrics(data.task, [text.target or "" for text in texts], texts)
        tokens, words = int(not data.is_unlabelled), int(data.count_words is not None)
        scores[data.task.name] = _loss_metrics(data, 0.0, tokens, words) | perfect
    return [name for name, value in _combine(scores, True).items() if not isinstance(value, str)]


def transduce(
    predictor: Predictor, variables: Variables, sources: Sequence[np.ndarray], decode: DecodeConfig
) -> list[str]:
    """What an encoder-decoder writes for each source."""
    start = np.full(2, predictor.tokenizer.start_id)
    prompts = PairList([Pair(source, start) for source in sources])
    outputs = predictor.generate(variables, prompts, decode)
    return [predictor.tokenizer.decode(ids).strip() for ids in outputs]


def _task_metrics(task: Task, predictions: Sequence[str], texts: Sequence[Example]) -> Metrics:
    labelled = [text.target is not None for text in texts]
    if not any(labelled):
        return {}
    if not all(labelled):
        predictions = list(itertools.compress(predictions, labelled))
        texts = list(itertools.compress(texts, labelled))
    metrics = task.metrics(predictions, texts)
    # A user's own task may return NumPy's numbers, which JSON refuses.
    return {name: np.asarray(value).item() for name, value in metrics.items()}


def _target_tokens(examples: Examples) -> int:
    return int(examples.lengths(np.arange(len(examples)))[:, 1].sum())


def _loss_metrics(data: EvaluationSet, nats: float, tokens: int, words: int) -> Metrics:
    metrics: Metrics = {"examples": len(data.examples), "tokens": tokens}
    if data.texts:
        metrics["truncated"] = data.truncated
    if data.task.data.skip_bad_rows:
        metrics["skipped"] = data.skipped
    if tokens:
        metrics["loss"] = float(nats) / tokens
    if tokens and data.task.objective != "classification":
        metrics["perplexity"] = _perplexity(nats, tokens)
    if words:
        metrics["word_perplexity"] = _perplexity(nats, words)
    return metrics


def _perplexity(nats: float, count: int) -> float:
    return math.inf if nats / count > 700 else math.exp(nats / count)


def _combine(scores: dict[str, Metrics], averaged: bool) -> Metrics:
    if len(scores) == 1:
        return next(iter(scores.values()))
    tasks = scores.values()
    combined: Metrics = {
        key: sum(int(task[key]) for task in tasks) for key in ("examples", "tokens")
    }
    if combined["tokens"]:
        nats = sum(float(task.get("loss", 0)) * int(task["tokens"]) for task in tasks)
        combined["loss"] = nats / int(combined["tokens"])
    for name, task in scores.items():
        combined |= {f"{name}/{key}": value for key, value in task.items()}
    return combined | (benchmark_averages(scores) if averaged else {})
