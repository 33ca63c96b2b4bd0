"""Scores a network on evaluation sets, counting every example and every token once."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from synth_flax.data.encoding import Pair
from synth_flax.data.examples import PairList
from synth_flax.decoding.config import DecodeConfig
from synth_flax.inference.predictor import Predictor
from synth_flax.models.network import Variables
from synth_flax.tasks.datasets import EvaluationSet
from synth_flax.tasks.registry import benchmark_averages
from synth_flax.tasks.task import Metrics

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
        name = data.task.name
        losses, choices = predictor.score(variables, data.examples)
        scores[name] = _loss_metrics(data, losses.sum(dtype=float))
        if labels:
            predictions[name] = [labels[choice] for choice in choices]
        elif data.texts and decode is not None:
            pairs = data.examples.read(np.arange(len(data.examples)))
            sources = [pair.source for pair in pairs]
            if decode.temperature and decode.beam_size == 1:
                log.warning(f"{name}: scoring samples, as decode.temperature is not 0")
            predictions[name] = transduce(predictor, variables, sources, decode)
        if data.is_unlabelled:
            log.warning(f"{name}: nothing is scored, as the data has no {data.task.target_field}")
        if name in predictions:
            scores[name] |= _task_metrics(data, predictions[name])
    return Evaluation(_combine(scores, averaged=decode is not None), predictions)


def metric_names(sets: Sequence[EvaluationSet]) -> list[str]:
    """The scores that `evaluate` will give, found without a network."""
    scores = {}
    for data in sets:
        perfect = [text.target or "" for text in data.texts[:100]]
        scores[data.task.name] = _loss_metrics(data, 0.0) | _task_metrics(data, perfect)
    return [name for name, value in _combine(scores, True).items() if not isinstance(value, str)]


def transduce(
    predictor: Predictor, variables: Variables, sources: Sequence[np.ndarray], decode: DecodeConfig
) -> list[str]:
    """What an encoder-decoder writes for each source."""
    start = np.full(2, predictor.tokenizer.start_id)
    prompts = PairList([Pair(source, start) for source in sources])
    outputs = predictor.generate(variables, prompts, decode)
    return [predictor.tokenizer.decode(ids).strip() for ids in outputs]


def _task_metrics(data: EvaluationSet, predictions: Sequence[str]) -> Metrics:
    labelled = [i for i in range(len(predictions)) if data.texts[i].target is not None]
    if not labelled:
        return {}
    metrics = data.task.metrics(
        [predictions[i] for i in labelled], [data.texts[i] for i in labelled]
    )
    # A user's own task may return NumPy's numbers, which JSON refuses.
    return {name: np.asarray(value).item() for name, value in metrics.items()}


def _loss_metrics(data: EvaluationSet, nats: float) -> Metrics:
    tokens = int(data.examples.lengths(np.arange(len(data.examples)))[:, 1].sum())
    metrics: Metrics = {"examples": len(data.examples), "tokens": tokens}
    if data.texts:
        metrics["truncated"] = data.truncated
    if tokens:
        metrics["loss"] = float(nats) / tokens
    if tokens and data.task.objective != "classification":
        metrics["perplexity"] = _perplexity(nats, tokens)
    if data.words:
        metrics["word_perplexity"] = _perplexity(nats, data.words)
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
