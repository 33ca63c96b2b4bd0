"""Scores a network on evaluation sets, counting every example and every token once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from synth_flax.data.encoding import Pair
from synth_flax.data.examples import Examples, PairList
from synth_flax.data.tokenizers import Tokenizer
from synth_flax.decoding.config import DecodeConfig
from synth_flax.inference.predictor import Predictor
from synth_flax.models.network import Variables
from synth_flax.tasks.datasets import EvaluationSet
from synth_flax.tasks.registry import benchmark_averages
from synth_flax.tasks.task import Metrics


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
        scores[name] = _loss_metrics(data, losses.sum(dtype=float), predictor.tokenizer)
        if labels:
            predictions[name] = [labels[choice] for choice in choices]
        elif data.texts and decode is not None:
            pairs = data.examples.read(np.arange(len(data.examples)))
            sources = [pair.source for pair in pairs]
            predictions[name] = transduce(predictor, variables, sources, decode)
        labelled = [i for i, text in enumerate(data.texts) if text.target is not None]
        if name in predictions and labelled:
            answers = [predictions[name][i] for i in labelled]
            scores[name] |= data.task.metrics(answers, [data.texts[i] for i in labelled])
    return Evaluation(_combine(scores, averaged=decode is not None), predictions)


def transduce(
    predictor: Predictor, variables: Variables, sources: Sequence[np.ndarray], decode: DecodeConfig
) -> list[str]:
    """What an encoder-decoder writes for each source."""
    start = np.full(2, predictor.tokenizer.start_id)
    prompts = PairList([Pair(source, start) for source in sources])
    outputs = predictor.generate(variables, prompts, decode)
    return [predictor.tokenizer.decode(ids).strip() for ids in outputs]


def _loss_metrics(data: EvaluationSet, nats: float, tokenizer: Tokenizer) -> Metrics:
    tokens = int(data.examples.lengths(np.arange(len(data.examples)))[:, 1].sum())
    metrics: Metrics = {"examples": len(data.examples), "tokens": tokens}
    if data.texts:
        metrics["truncated"] = data.truncated
    if tokens:
        metrics["loss"] = float(nats) / tokens
    if tokens and data.task.objective != "classification":
        metrics["perplexity"] = _perplexity(nats, tokens)
    if data.task.objective == "language_modeling" and (words := _words(data.examples, tokenizer)):
        metrics["word_perplexity"] = _perplexity(nats, words)
    return metrics


def _perplexity(nats: float, count: int) -> float:
    return math.inf if nats / count > 700 else math.exp(nats / count)


def _words(examples: Examples, tokenizer: Tokenizer) -> int:
    """The words, split at white space and at EOS, that begin among the targets."""

    def count(ids: np.ndarray) -> int:
        documents = np.split(ids, np.flatnonzero(ids == tokenizer.eos_id))
        return sum(len(tokenizer.decode(document).split()) for document in documents)

    windows = (examples.read(np.array([i]))[0].decoder for i in range(len(examples)))
    return sum(count(ids) - count(ids[:1]) for ids in windows)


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
