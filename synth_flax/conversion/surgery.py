"""Makes a student's first variables from its teacher's, and finds the cheapest heads to change.

Every network here refers to the teacher's own arrays, except where its weights differ.
"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from synth_flax.conversion import fitting
from synth_flax.conversion.fitting import Example, LayerFit, Matching, Weights
from synth_flax.conversion.gates import Gated, Remembered, learn_gates
from synth_flax.conversion.layerwise import Layerwise, Pass
from synth_flax.conversion.ranking import Caches, Ranking, rank
from synth_flax.conversion.request import Request, Unit
from synth_flax.conversion.sample import (
    DEVICE_TOKENS,
    batches_of,
    draw_examples,
    openings_of,
    take_tokens,
)
from synth_flax.data.encoding import Pair
from synth_flax.inference.attention_maps import LayerInput, LayerMaps, real_tokens
from synth_flax.models.networks import Batch, Decoder, Network, Variables
from synth_flax.models.parameters import LayerAddress, place, select
from synth_flax.models.shapes import cache_bytes_by_layer, initial_variables, unscanned
from synth_flax.parallel.agreement import digest_of_json, failing_together, require_same
from synth_flax.parallel.hosts import with_progress
from synth_flax.parallel.mesh import batch_shards, replicated
from synth_flax.runtime.data import Data
from synth_flax.runtime.restoring import abstract_variables, rearranged
from synth_flax.transfer.heads import Flat, join_heads
from synth_flax.transfer.weights import Transfer

# `convert.perplexity_rise` is measured on this many tokens.
MEASURED_TOKENS = 2048
log = logging.getLogger(__name__)


class Surgery:
    """Reads the training text only if a layer is fitted or matched, or if there is a choice.

    The teacher's `variables` must have their layers unstacked.
    """

    def __init__(
        self,
        request: Request,
        data: Data,
        teacher: Network,
        variables: Variables,
        mesh: Mesh,
        remembered: Remembered,
    ) -> None:
        self._request, self._data, self._mesh = request, data, mesh
        self._teacher, self._variables, self._remembered = teacher, variables, remembered
        self._taught, self._candidates = Layerwise(teacher, variables), request.candidates()
        # How many units each layer that may change has.
        self._layers = collections.Counter(unit.layer for unit in self._candidates)
        self.read_text = False

    def choose(self) -> tuple[list[Unit], Ranking | None]:
        request, units = self._request, self._candidates
        options, config = request.options, request.config
        if not options.leaves_a_choice(len(units)):
            return units, None
        caches = self._caches()
        if options.cache_share:
            caches.require_reachable(options.cache_share, request.report_length)
        unchanged = Layerwise(self._network([]), self._unchanged)
        gated = Gated(self._taught, unchanged, self._converted, units, self._mesh)

        # There are few steps, so every row has questions, unless the user wants none.
        examples = self._draw("gates", retrieval_share=float(config.data.retrieval_share > 0))
        rows = options.gate_steps * batch_shards(self._mesh)
        # A batch is sized by the longer side of its rows, so this fills one for each step.
        pairs = take_tokens(examples, rows * DEVICE_TOKENS, rows, size=max)
        longest = max(max(pair.shape) for pair in pairs)
        if longest <= request.least_window < config.model.max_length:
            log.warning(
                f"the longest row that the gates learn on has {longest} tokens, which fit within "
                f"model.window {request.least_window}, so they cannot tell what looks further "
                "back; give longer texts, or a smaller window"
            )
        batches = batches_of(pairs, self._mesh)
        name = f"gates-{digest_of_json([units, rows, batches[0]['places'].shape])}"
        gates = learn_gates(
            gated,
            batches[: options.gate_steps],
            any(map(request.fits, self._layers)),
            lambda step, *rest: self._remembered(f"{name}-{step}", *rest),
        )

        def perplexity(converted: Sequence[Unit]) -> float:
            kept = np.array([unit not in converted for unit in units], np.float32)
            return gated.perplexity(kept if converted else None, self._plain_text)

        variant = ",".join(dict.fromkeys(layer.variant(config.model) for layer in self._layers))
        by_unit = dict(zip(units, gates.tolist(), strict=True))
        return rank(by_unit, options, caches, perplexity, variant)

    def student(self, units: Sequence[Unit]) -> Variables:
        """The variables of the student in which these are converted. Other heads are unchanged."""
        network, flat = self._network(units), flatten_dict(self._unchanged)
        unchanged = Layerwise(self._network([]), self._unchanged)
        for layer in dict.fromkeys(unit.layer for unit in units):
            wholes = {
                layer.variant(model.network.config): model.attention_weights(layer)
                for model in (unchanged, self._converted)
            }
            own = wholes.get(layer.variant(network.config))
            for path in place(layer.logits_path[:-1], unchanged.attention_weights(layer)):
                del flat[path]
            flat |= place(layer.logits_path[:-1], own or join_heads(network.config, layer, wholes))
        wanted = abstract_variables(network, self._mesh)
        return optax.tree.cast_like(rearranged(unflatten_dict(flat), wanted), wanted)

    def _network(self, units: Sequence[Unit]) -> Network:
        return self._teacher.clone(config=self._request.with_units(units).model)

    def _transferred(self, network: Network) -> Variables:
        """Only new weights are drawn under `jit`, which would copy any that it passed through."""
        transfer, seed = Transfer(self._teacher, network), self._request.config.seed
        shapes = flatten_dict(abstract_variables(unscanned(network), self._mesh))

        def draw() -> Flat:
            drawn = flatten_dict(initial_variables(unscanned(network), seed))
            return {path: drawn[path] for path in transfer.new}

        shardings = {path: shapes[path].sharding for path in transfer.new}
        new = jax.jit(draw, out_shardings=shardings)() if shardings else {}
        return transfer(self._variables, unflatten_dict(new))

    @functools.cached_property
    def _unchanged(self) -> Variables:
        """With no head converted, the student may still differ in its length or position bias."""
        return self._transferred(self._network([]))

    def _caches(self) -> Caches:
        networks = self._teacher, self._network(self._candidates)
        before, after = (cache_bytes_by_layer(n, self._request.report_length) for n in networks)
        saved = {
            unit: (before[unit.number] - after[unit.number]) / self._layers[unit.layer]
            for unit in self._candidates
            if unit.side == "decoder"
        }
        return Caches(sum(before), saved)

    def _draw(self, purpose: str, retrieval_share: float) -> Iterator[Pair]:
        """Each purpose gets random examples of its own."""
        config, self.read_text = self._request.config, True
        with failing_together():
            require_same({"the training data": self._data.record})
        data = dataclasses.replace(config.data, retrieval_share=retrieval_share)
        tasks = self._data.examples(dataclasses.replace(config, data=data))
        return draw_examples(tasks, [config.seed, *purpose.encode()])

    @functools.cached_property
    def _plain_text(self) -> list[Batch]:
        return batches_of(take_tokens(self._draw("perplexity", 0), MEASURED_TOKENS), self._mesh)

    @functools.cached_property
    def _converted(self) -> Layerwise:
        """The network with every candidate converted, fitted and matched."""
        request, network = self._request, self._network(self._candidates)
        config, options = request.config, request.options
        student = Layerwise(network, self._transferred(network))
        if not (layers := [x for x in self._layers if request.fits(x) or request.matches(x)]):
            return student
        pairs = take_tokens(self._draw("fitting", config.data.retrieval_share), options.tokens)
        text = batches_of(pairs, self._mesh)
        has_openings = config.architecture is Decoder and options.match_steps
        openings = openings_of(pairs, self._mesh)[: len(text)] if has_openings else []
        inputs = [_Inputs(self._taught, batches) for batches in (text, openings)]
        for layer in with_progress(layers, "fitting layers"):
            own = self._on_host(student.attention_weights(layer))
            fit = functools.partial(self._fit, student, layer, own, inputs)
            name = f"{layer.side}-{layer.number}-{self._layers[layer]}"
            student.set_attention_weights(layer, self._remembered(name, own, fit))
        return student

    def _fit(
        self, model: Layerwise, layer: LayerAddress, own: Flat, inputs: Sequence["_Inputs"]
    ) -> Flat:
        config, options = model.network.config, self._request.options
        teacher, student = LayerMaps.of(self._teacher.config, layer), LayerMaps.of(config, layer)
        with jax.set_mesh(self._mesh), config.matmul_precision():
            examples, openings = (each.examples(layer, model) for each in inputs)
        if fitting.needs_fitting(teacher.mixture, student.mixture):
            length = fitting.piece_length(student, examples[0].input.x.shape[1])
            taught = self._logit_weights(self._taught, teacher, layer, length)
            start = self._logit_weights(model, student, layer, length)
            # More batches than steps would only be copied, and never used.
            used = examples[: options.fit_steps] if student.mixture.local_part else examples
            with jax.set_mesh(self._mesh), config.matmul_precision():
                pieces = [fitting.in_pieces(student, example.input) for example in used]
                found = LayerFit(teacher, student, options.fit_steps)(taught, start, pieces)
            own = own | place(("logits",), found)
        matching = Matching(model.attention(layer), self._layers[layer], options.match_steps)
        with jax.set_mesh(self._mesh), config.matmul_precision():
            return matching(own, examples, openings)

    def _logit_weights(
        self, model: Layerwise, maps: LayerMaps, layer: LayerAddress, length: int
    ) -> Weights:
        own = select(("logits",), model.attention_weights(layer))
        stack = self._on_host(model.outside["params"].get(layer.side, {}).get("position_bias", {}))
        bias = maps.position_bias({"position_bias": stack}, length)
        return Weights(self._on_host(own), jax.device_get(bias))

    def _on_host(self, tree: Any) -> Any:
        """Returns float32, as the steps of fitting are too small for bfloat16 to hold."""
        whole = jax.jit(_as_it_is, out_shardings=replicated(self._mesh))(tree)
        return jax.tree.map(lambda array: np.asarray(array, np.float32), whole)


class _Inputs:
    """Takes a sample through the teacher only as far as is asked, and holds one layer's inputs."""

    def __init__(self, teacher: Layerwise, batches: Sequence[Batch]) -> None:
        self._teacher, self._ahead = teacher, iter(teacher.layers)
        self._passes = [Pass(batch) for batch in batches]

    def examples(self, layer: LayerAddress, student: Layerwise) -> list[Example]:
        """Layers must be asked for in the network's order."""
        teacher, passes, examples = self._teacher, self._passes, []
        if not passes:
            return []
        # The student's position bias may not be the teacher's.
        entered = student.entered(layer, Pass(passes[0].batch)).shared
        while (earlier := next(self._ahead)) != layer:
            for number in range(len(passes)):
                passes[number], _ = teacher.through(earlier, passes[number])
        attention, own = teacher.attention(layer), teacher.attention_weights(layer)
        for number in range(len(passes)):
            passes[number], (x, _) = teacher.through(layer, passes[number])
            batch, _, shared = passes[number]
            assert shared is not None and entered is not None
            heads = fitting.head_outputs(attention, own, shared.position_bias, x, shared.mask)
            given = LayerInput(x, real_tokens(batch, layer.side))
            examples.append(Example(given, shared.mask, entered.position_bias, heads))
        return examples


def _as_it_is(tree: Any) -> Any:
    return tree
