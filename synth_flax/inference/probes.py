"""How far back a language model can look: pass keys by distance, and loss by position."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from synth_flax.data.encoding import NO_TOKENS, Pair
from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.errors import UserError
from synth_flax.inference.predictor import Continuation, Predictor
from synth_flax.inference.token_ids import LONGER_CONTEXT
from synth_flax.inference.trained_model import TrainedModel
from synth_flax.models.networks import Variables
from synth_flax.runtime.records import saved_config
from synth_flax.tasks.datasets import TaskSources, Vocabulary
from synth_flax.tasks.general import LanguageModeling

NAMES = (
    *("Alice", "Bob", "Carol", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jack"),
    *("Karen", "Louis", "Maria", "Nick", "Olivia", "Peter", "Rachel", "Simon", "Tina", "Victor"),
)
DEFAULT_TEXT = "builtin:python_manual"
Row = dict[str, Any]

log = logging.getLogger(__name__)


def probe(
    model: TrainedModel,
    *,
    rows: int = 16,
    keys: int = 4,
    distractors: int = 4,
    distances: Sequence[int] = (),
) -> dict[str, Any]:
    """Runs both probes on the model's evaluation text, out to its `model.max_length`."""
    if not isinstance(model, TrainedModel) or model.network.sides != ("decoder",):
        raise UserError("probe needs a language model, as synth_flax.load returns one")
    if rows < 2:
        raise UserError(f"a standard error needs at least 2 rows, not {rows}")
    length, (source, text) = model.limits.target, _read_text(model, rows)
    if len(text) <= 2 * length:
        raise UserError(
            f"{source} has {len(text):,} tokens, and two rows need {2 * length + 1:,}; give a "
            "longer text as data.eval, or lower model.max_length"
        )
    return {
        **{"text": source, "length": length, "keys": keys, "distractors": distractors},
        "pass_keys": pass_keys(model, text, rows, keys, distractors, distances),
        "loss": loss_by_position(model, text, min(rows, (len(text) - 1) // length)),
    }


def pass_keys(
    model: TrainedModel,
    text: np.ndarray,
    rows: int,
    keys: int,
    distractors: int,
    distances: Sequence[int] = (),
) -> list[Row]:
    """The percentage of keys that the model repeats, with each `distance` of `text` in between.

    By default, the distance doubles until the prompt fills the model's length.
    """
    if keys < 1 or not 0 <= distractors <= len(NAMES) - keys:
        raise UserError(f"a prompt takes 1 key or more, and {len(NAMES)} with its distractors")
    prompts = [_Prompt.draw(model.tokenizer, row, keys, distractors) for row in range(rows)]
    length = model.limits.target
    frame = max(len(prompt.told) + len(prompt.asked) for prompt in prompts)
    if wrong := [distance for distance in distances if not 0 <= distance <= length - frame]:
        raise UserError(
            f"a distance of {wrong[0]:,} does not fit: the keys take {frame} of the model's "
            f"{length:,} tokens. {LONGER_CONTEXT}"
        )
    if frame > length:
        log.warning(f"pass keys are left out: they take {frame} tokens, and the model {length}")
        return []
    filler = _without_special_tokens(text, model.tokenizer)
    return [
        _found(model.predictor, model.variables, prompts, filler, distance)
        for distance in sorted(set(distances or [0, *_doublings(32, length - frame)]))
    ]


def distant_pass_keys(
    predictor: Predictor, variables: Variables, text: np.ndarray, rows: int, keys: int, length: int
) -> Row | None:
    """`pass_keys` at the one distance that fills `length`, which is at least half of it.

    A short prompt has fewer keys. The result is None if it has no room for one.
    """
    filler = _without_special_tokens(text, predictor.tokenizer)
    for count in range(keys if len(filler) else 0, 0, -1):
        prompts = [_Prompt.draw(predictor.tokenizer, row, count, 0) for row in range(rows)]
        frame = max(len(prompt.told) + len(prompt.asked) for prompt in prompts)
        if 2 * frame <= length:
            return _found(predictor, variables, prompts, filler, length - frame)
    return None


def _without_special_tokens(text: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """An end token would tell the model that the keys belong to another document."""
    return text[~np.isin(text, list(tokenizer.special_ids))]


def _found(
    predictor: Predictor,
    variables: Variables,
    prompts: Sequence["_Prompt"],
    filler: np.ndarray,
    distance: int,
) -> Row:
    starts = np.arange(len(prompts)) * len(filler) // len(prompts)
    between = filler.take(starts[:, None] + np.arange(distance), mode="wrap")
    scores = predictor.token_scores(variables, list(map(_Prompt.around, prompts, between)))
    found = [p.percent_found(s.is_greedy) for p, s in zip(prompts, scores, strict=True)]
    return {"distance": distance, **_estimate(found)}


def loss_by_position(model: TrainedModel, text: np.ndarray, rows: int) -> list[Row]:
    """The loss of the targets that have from `first` to `last` tokens before them."""
    length = model.limits.target
    chunks = [text[row * length :][: length + 1] for row in range(rows)]
    pairs = [Pair(NO_TOKENS, model.tokenizer.begin(ids)[: length + 1]) for ids in chunks]
    scored = [Continuation(pair, length) for pair in pairs]
    scores = model.predictor.token_scores(model.variables, scored)
    losses = -np.array([each.log_probs for each in scores], float)
    return [
        {"first": start + 1, "last": stop, **_estimate(losses[:, start:stop].mean(1).tolist())}
        for start, stop in itertools.pairwise([0, *_doublings(1, length)])
    ]


@dataclasses.dataclass(frozen=True)
class _Prompt:
    """`told` states every key, and `asked` repeats some. `answers` are their spans in `asked`."""

    told: np.ndarray
    asked: np.ndarray
    answers: np.ndarray

    @classmethod
    def draw(cls, tokenizer: Tokenizer, seed: int, keys: int, distractors: int) -> "_Prompt":
        rng, count = np.random.default_rng(seed), keys + distractors
        names, numbers = rng.permutation(NAMES)[:count], rng.integers(10_000, 100_000, count)
        # The pieces are tokenised apart, so that a key has the same tokens in both places.
        facts = [
            tokenizer.encode([f"\n{name}'s pass key is", f" {number}", ". Remember it."])
            for name, number in zip(names, numbers, strict=True)
        ]
        told = np.concatenate([*itertools.chain(*facts), tokenizer.encode("\n")])
        asked = [piece for number in rng.permutation(count)[:keys] for piece in facts[number][:2]]
        answers = np.cumsum([len(piece) for piece in asked]).reshape(-1, 2)
        return cls(tokenizer.begin(told), np.concatenate(asked), answers)

    def around(self, filler: np.ndarray) -> Continuation:
        ids = np.concatenate([self.told, filler, self.asked])
        return Continuation(Pair(NO_TOKENS, ids), len(self.asked))

    def percent_found(self, is_greedy: np.ndarray) -> float:
        return 100 * float(np.mean([is_greedy[start:stop].all() for start, stop in self.answers]))


def _estimate(by_row: list[float]) -> Row:
    """The keys or tokens of one row are not independent, so each row counts as one sample."""
    error = np.std(by_row, ddof=1) / np.sqrt(len(by_row))
    return {"mean": float(np.mean(by_row)), "standard_error": float(error), "by_row": by_row}


def _doublings(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(last.bit_length()) if first << n < last), last]


def _read_text(model: TrainedModel, rows: int) -> tuple[str, np.ndarray]:
    """The name and first tokens of `data.eval`, or of the run's held-out text, or of a default."""
    config = model.config
    train = config.data.train if config.task == LanguageModeling.name else None
    source = config.data.eval
    is_runs_own = source == saved_config(model._saved).data.eval
    if is_runs_own and "language_modeling" not in config.objectives:  # It holds chats or pairs.
        source = None
    source = source or (None if train else DEFAULT_TEXT)
    if source is None:
        model.check_held_out()
    data = dataclasses.replace(
        config.data, eval=source, tasks={}, packing=False, eval_limit=rows + 1
    )
    sources = TaskSources(LanguageModeling(data), data)
    examples = sources.evaluation_set(Vocabulary(model.tokenizer), model.limits).examples
    ids = np.concatenate([pair.decoder[1:] for pair in examples.read(np.arange(len(examples)))])
    return source or f"the held-out tenth of {train}", ids
