"""How good a model is, for the report: the task's own scores, and `probe`'s pass keys."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from synth_flax.config.run import Config
from synth_flax.data.examples import in_turn
from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.inference.evaluation import evaluate
from synth_flax.inference.predictor import Predictor
from synth_flax.inference.probes import distant_pass_keys
from synth_flax.models.networks import Decoder, Network, Variables
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.task import Metrics

PROMPTS, KEYS_IN_A_PROMPT = 8, 8
# A prompt has this many tokens or four windows, whichever is more, if the context has room.
PROMPT_LENGTH = 1280
# The text between the keys and the questions comes from this many evaluation examples.
FILLER_EXAMPLES = 64
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """`config` is the student's, and `context` is a length that both models take.

    Without evaluation data, `sets` is empty and so are the scores.
    """

    config: Config
    context: int
    mesh: Mesh
    tokenizer: Tokenizer
    labels: Sequence[str]
    sets: Sequence[EvaluationSet]

    def __call__(
        self, network: Network, variables: Variables, known: Metrics | None = None
    ) -> Metrics:
        """`known` are the task's scores, if the recovery has just measured them."""
        if not self.sets:
            return {}
        config = self.config
        predictor = Predictor(network, self.tokenizer, self.mesh, config.train.rows_at_once)
        scores = (
            known or evaluate(predictor, variables, self.sets, self.labels, config.decode).metrics
        )
        if config.architecture is not Decoder:
            return scores
        examples = itertools.islice(in_turn([each.examples for each in self.sets]), FILLER_EXAMPLES)
        text = np.concatenate([pair.decoder[1:] for pair in examples])
        wanted = max(PROMPT_LENGTH, 4 * max(config.model.windows("decoder")))
        length = min(wanted, self.context)
        found = distant_pass_keys(predictor, variables, text, PROMPTS, KEYS_IN_A_PROMPT, length)
        if found is None:
            return scores
        return scores | {
            "pass_keys": found["mean"],
            "pass_keys_standard_error": found["standard_error"],
            "pass_keys_distance": found["distance"],
        }


def warn_of_lost_keys(unrecovered: Metrics, after: Metrics) -> None:
    was, now = (float(scores.get("pass_keys", "nan")) for scores in (unrecovered, after))
    if now < was:
        log.warning(
            f"the student found {was:.0f}% of the pass keys before its recovery, and finds "
            f"{now:.0f}% after it. `synth-flax probe` measures that on more keys"
        )
