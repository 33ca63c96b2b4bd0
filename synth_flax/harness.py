"""A language model as EleutherAI's `lm-eval` sees one. It needs the extra `harness`."""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from synth_flax.data.encoding import NO_TOKENS, Pair
from synth_flax.data.examples import PairList
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.errors import UserError, require_known
from synth_flax.experiment.trained_model import TrainedModel
from synth_flax.inference.predictor import Continuation, require_finite
from synth_flax.inference.prompt_encoder import first_id, unscored
from synth_flax.tasks.task import Metrics

# lm-eval's default of 100,000 takes minutes on one core, for a standard error's third digit.
BOOTSTRAP_SAMPLES = 1000
# A task's generation settings, and the keys of `decode` that they set.
_DECODE_KEYS = {
    "max_gen_toks": "max_new_tokens",
    "num_beams": "beam_size",
    **{key: key for key in ("temperature", "top_k", "top_p", "repetition_penalty")},
}

log = logging.getLogger(__name__)


class HarnessModel(TemplateLM):
    """Wraps what `synth_flax.load` returns, for `lm_eval.simple_evaluate`.

    It cuts, splits and stops texts by the rules of lm-eval's own `transformers` back end.
    """

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        if model.network.sides != ("decoder",):
            raise UserError(f"lm-eval needs a language model, and this is for {model.config.task}")
        self.model, self.max_length = model, model.limits.target

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return first_id(self.model.tokenizer)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        tokenizer = self.model.tokenizer
        ids = tokenizer.encode(string)
        return (ids if add_special_tokens is False else tokenizer.begin(ids)).tolist()

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for number, (log_prob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += log_prob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            groups.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        answers: dict[int, str] = {}
        for settings, numbers in groups.items():
            contexts = [requests[number].args[0] for number in numbers]
            answers.update(
                zip(numbers, self._generate(contexts, json.loads(settings)), strict=True)
            )
        return [answers[number] for number in range(len(requests))]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        if (longest := max((len(ids) for *_, ids in requests), default=0)) > self.max_length:
            raise UserError(
                f"a continuation has {longest} tokens, and the model takes {self.max_length}"
            )
        # A context of nothing but white space has given all of it to its continuation.
        wholes = [(context or [self.prefix_token_id]) + ids for _, context, ids in requests]
        scored = [
            Continuation(Pair(NO_TOKENS, kept), len(ids))
            for kept, (*_, ids) in zip(_ends(wholes, self.max_length + 1), requests, strict=True)
        ]
        scores = self.model.predictor.token_scores(self.model.variables, scored)
        return [(float(each.log_probs.sum()), bool(each.is_greedy.all())) for each in scores]

    def _generate(self, contexts: Sequence[str], settings: dict[str, Any]) -> list[str]:
        model, settings = self.model, normalize_gen_kwargs(settings)
        stops = [stop for stop in settings.pop("until") if stop]
        options, new_tokens = self._decode_options(settings), settings["max_gen_toks"]
        if new_tokens >= self.max_length:
            raise UserError(
                f"the task's max_gen_toks of {new_tokens} leaves no room for a prompt, "
                f"as the model takes {self.max_length} tokens"
            )

        def has_a_stop(ids: np.ndarray) -> bool:
            text = model.tokenizer.decode(ids)
            return any(stop in text for stop in stops)

        encoded = [self.tok_encode(context) or [self.prefix_token_id] for context in contexts]
        starts = [unscored(NO_TOKENS, ids) for ids in _ends(encoded, self.max_length - new_tokens)]
        written = model.predictor.generate(model.variables, PairList(starts), options, has_a_stop)
        return [
            postprocess_generated_text(model.tokenizer.decode(ids), stops, None) for ids in written
        ]

    def _decode_options(self, settings: dict[str, Any]) -> DecodeConfig:
        """The task says how to decode. Of the model's own settings, only the seed stays."""
        changes = dataclasses.asdict(DecodeConfig(seed=self.model.config.decode.seed))
        changes["temperature"] = float(settings["do_sample"])
        for key in settings.keys() - {"do_sample"}:
            require_known("generation setting of a task", key, _DECODE_KEYS)
            changes[_DECODE_KEYS[key]] = settings[key]
        return self.model.decode_options(changes)


def _ends(sequences: Sequence[list[int]], limit: int) -> list[np.ndarray]:
    if cut := sum(len(ids) > limit for ids in sequences):
        log.warning(f"{cut} of {len(sequences)} contexts were too long, and lost their start")
    return [np.array(ids[-limit:], np.int32) for ids in sequences]


def find_tasks(names: Sequence[str], folder: str | os.PathLike[str] | None) -> TaskManager:
    """An index that has all the named tasks. Those in `folder` come before lm-eval's own."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    # Reading lm-eval's thousands of task files takes a while, so that is done only if needed.
    if not set(names) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            raise UserError(f"unknown task {name!r}; `lm-eval ls tasks` lists the built-in ones")
    return manager


def run_tasks(
    model: TrainedModel,
    names: Sequence[str],
    manager: TaskManager,
    limit: int | None = None,
    shots: int | None = None,
) -> tuple[Metrics, list[dict[str, Any]]]:
    """The scores, named `task/metric`, and lm-eval's record of each row."""
    results = simple_evaluate(
        HarnessModel(model),
        tasks=list(names),
        task_manager=manager,
        limit=limit,
        num_fewshot=shots,
        bootstrap_iters=BOOTSTRAP_SAMPLES,
        torch_random_seed=None,
    )
    scores: Metrics = {}
    for task, found in results["results"].items():
        if task in results["n-samples"]:
            scores[f"{task}/examples"] = results["n-samples"][task]["effective"]
        # A score's key is "metric,filter". Where it has no standard error, that is a text.
        for key, value in found.items():
            if "," in key and not isinstance(value, str):
                require_finite(f"{task}'s {key}", value)
                scores[f"{task}/{key.removesuffix(',none')}"] = float(value)
    rows = [{"task": task, **row} for task, own in results["samples"].items() for row in own]
    return scores, rows
