"""Makes a student's first variables from its teacher's, and finds the cheapest layers to change."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from synth_flax.conversion.fitting import LayerFit, Weights
from synth_flax.conversion.request import Request
from synth_flax.data.batching import Rows, collate
from synth_flax.data.encoding import Pair, Shape
from synth_flax.data.examples import Examples, PairList
from synth_flax.experiment import parts
from synth_flax.experiment.restoring import transferred
from synth_flax.inference.attention_maps import LayerInput, LayerMaps, layer_inputs
from synth_flax.inference.predictor import Predictor
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Batch, Network, Variables
from synth_flax.models.parameters import LayerAddress, Path
from synth_flax.parallel.agreement import failing_together, gather, require_same
from synth_flax.parallel.hosts import with_progress
from synth_flax.parallel.mesh import replicated
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.transfer.weights import Transfer, keeps_all_parts

LEAST_EXAMPLES = 4
BATCH_TOKENS = 512
# The share of `convert.tokens` that is drawn anew, to measure each layer's cost on.
MEASURED_SHARE = 0.25
log = logging.getLogger(__name__)


def draw_examples(tasks: Sequence[Examples], seed: int) -> Iterator[Pair]:
    """Without end, and from each task in turn."""
    rng = np.random.default_rng(seed)
    for examples in itertools.cycle(tasks):
        yield from examples.read(rng.integers(len(examples), size=1))


def take_tokens(examples: Iterator[Pair], tokens: int) -> list[Pair]:
    pairs: list[Pair] = []
    while tokens > 0 or len(pairs) < LEAST_EXAMPLES:
        pairs.append(next(examples))
        tokens -= sum(pairs[-1].shape)
    return pairs


def batches_of(pairs: Sequence[Pair]) -> list[Rows]:
    """In one shape, to compile once, and small, since their attention is spelled out."""
    shape = Shape(*np.max([pair.shape for pair in pairs], axis=0).tolist())
    size = min(max(BATCH_TOKENS // max(shape), 1), len(pairs))
    rows = [[pair] for pair in pairs] + [[]] * (-len(pairs) % size)
    return [collate(rows[start : start + size], shape) for start in range(0, len(rows), size)]


class Surgery:
    """Reads the training text only if a layer loses a part, or if there is a choice to make."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        teacher: Network,
        variables: Variables,
        mesh: Mesh,
    ) -> None:
        self._request, self._vocabulary, self._mesh = request, vocabulary, mesh
        self._teacher, self._variables = teacher, variables
        self._candidates = request.candidates(teacher)
        self.read_text = False

    def chosen_layers(self) -> list[LayerAddress]:
        count = self._request.options.count or len(self._candidates)
        if count == len(self._candidates):
            return self._candidates
        examples = PairList(self._samples[1])
        unchanged = self._loss([], examples)
        costs = {layer: self._loss([layer], examples) - unchanged for layer in self._candidates}
        for layer, cost in costs.items():
            log.info(f"converting {layer} alone changes the loss by {cost:+.4f}")
        # Hosts may round differently, so all of them take the lead's order.
        order = gather(np.argsort(list(costs.values()), kind="stable").tolist())[0]
        return [self._candidates[index] for index in sorted(order[:count])]

    def student(self, layers: Sequence[LayerAddress]) -> tuple[Network, Variables]:
        transfer = self._transfer(layers)
        fitted = {k: v for layer in layers for k, v in self._fitted.get(layer, {}).items()}
        seed = self._request.config.seed
        return transfer.after, transferred(transfer, self._variables, self._mesh, seed, fitted)

    def _transfer(self, layers: Sequence[LayerAddress]) -> Transfer:
        config = self._request.with_layers(layers).model
        return Transfer(self._teacher, self._teacher.clone(config=config))

    def _loss(self, layers: Sequence[LayerAddress], examples: PairList) -> float:
        network, variables = self.student(layers)
        rows = self._request.config.train.rows_at_once
        predictor = Predictor(network, self._vocabulary.tokenizer, self._mesh, rows)
        scores = predictor.score(variables, examples)
        return float(scores.losses.sum() / scores.targets.sum())

    @functools.cached_property
    def _samples(self) -> tuple[list[Pair], list[Pair]]:
        """To fit on, and to measure on."""
        config, tokens = self._request.config, self._request.options.tokens
        self.read_text = True
        with failing_together():
            sets = parts.training_sets(config, self._vocabulary)
            require_same({"the training data": parts.data_record(sets)})
        examples = draw_examples([data.examples for data in sets], config.seed)
        fitted = take_tokens(examples, tokens)
        return fitted, take_tokens(examples, round(MEASURED_SHARE * tokens))

    @functools.cached_property
    def _fitted(self) -> dict[LayerAddress, dict[Path, Any]]:
        """A layer that keeps all of its parts needs no fitting: it gives the same outputs."""
        transfer = self._transfer(self._candidates)
        layers = [
            each for each in self._candidates if not keeps_all_parts(*transfer.mixtures(each))
        ]
        if not layers:
            return {}
        with self._request.config.model.matmul_precision():
            fitted = dict(self._fit(transfer, layers))
        # Every host has fitted the whole sample, but an accelerator's sums may differ in rounding.
        return multihost_utils.broadcast_one_to_all(fitted) if jax.process_count() > 1 else fitted

    def _fit(
        self, transfer: Transfer, layers: list[LayerAddress]
    ) -> Iterator[tuple[LayerAddress, dict[Path, Any]]]:
        def inputs_of(variables: Variables, batch: Batch) -> dict[LayerAddress, LayerInput]:
            inputs = layer_inputs(self._teacher, variables, batch)
            return {layer: inputs[layer] for layer in layers}

        read = jax.jit(inputs_of, out_shardings=replicated(self._mesh))
        batches = with_progress(batches_of(self._samples[0]), "reading attention")
        with jax.set_mesh(self._mesh):
            inputs = [jax.device_get(read(self._variables, batch)) for batch in batches]
        drawn = transferred(transfer, self._variables, self._mesh, self._request.config.seed)
        for layer in with_progress(layers, "fitting layers"):
            own_inputs = [batch[layer] for batch in inputs]
            teacher = LayerMaps.of(transfer.before.config, layer)
            student = LayerMaps.of(transfer.after.config, layer)
            taught = self._weights(teacher, layer, self._variables, own_inputs[0])
            start = self._weights(student, layer, drawn, own_inputs[0])
            fit = LayerFit(teacher, student, self._request.options.fit_steps)
            yield layer, layer.place(fit(taught, start, own_inputs))

    def _weights(
        self, maps: LayerMaps, layer: LayerAddress, variables: Variables, batch: LayerInput
    ) -> Weights:
        def select(variables: Variables) -> Weights:
            own = layer.select(flatten_dict(unstack_layers(variables)))
            bias = maps.position_bias(variables["params"][layer.side], batch.x.shape[1])
            return Weights(own, bias)

        return jax.device_get(jax.jit(select, out_shardings=replicated(self._mesh))(variables))
