"""Makes a student's first variables from its teacher's, and finds the cheapest layers to change."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from synth_flax.attention.logits import Logits
from synth_flax.conversion import fitting
from synth_flax.conversion.fitting import Example, LayerFit, Weights
from synth_flax.conversion.layerwise import Layerwise, Pass
from synth_flax.conversion.ranking import Caches, Ranking, Remembered, Trials, rank
from synth_flax.conversion.request import Request
from synth_flax.conversion.sample import (
    batches_of,
    copying_probe,
    draw_examples,
    recalled_words,
    take_tokens,
)
from synth_flax.data.encoding import Pair
from synth_flax.inference.attention_maps import LayerInput, LayerMaps, real_tokens
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.models.networks import Decoder, Network, Variables
from synth_flax.models.parameters import LayerAddress
from synth_flax.models.shapes import cache_bytes_by_layer
from synth_flax.parallel.agreement import failing_together, require_same
from synth_flax.parallel.hosts import with_progress
from synth_flax.parallel.mesh import replicated
from synth_flax.runtime.data import Data
from synth_flax.training.start import transferred
from synth_flax.transfer.heads import Flat
from synth_flax.transfer.mixtures import keeps_all_parts
from synth_flax.transfer.weights import Transfer

# Layers are ranked on new text, of this share of `convert.tokens` and at most so many tokens.
MEASURED_SHARE, MOST_MEASURED = 0.25, 2048
PROBE_ROWS = 2


class Surgery:
    """Reads the training text only if a layer loses a part, or if there is a choice to make."""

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
        self._candidates = request.candidates(teacher)
        self.read_text = False

    def choose(self) -> tuple[list[LayerAddress], Ranking | None]:
        options, candidates = self._request.options, self._candidates
        if not options.leaves_a_choice(len(candidates)):
            return candidates, None
        caches, config = self._caches(), self._request.config
        if options.cache_share:
            caches.require_reachable(options.cache_share, candidates, self._request.report_length)
        for layer, weights in self._fitted.items():
            self._converted.set_attention_weights(layer, weights)
        text, tokenizer = self._samples[1], self._data.vocabulary.tokenizer
        probe = copying_probe(self._teacher, tokenizer, text, PROBE_ROWS, config.seed)
        recalled = recalled_words([*self._samples[0], *text], config.model.window)
        trials = Trials(
            self._taught,
            Layerwise(*self.student([]), self._mesh),
            self._converted,
            batches_of(text, self._mesh, recalled if type(self._teacher) is Decoder else None),
            batches_of(probe, self._mesh) if probe else [],
            self._remembered,
        )
        variants = dict.fromkeys(layer.variant(config.model) for layer in candidates)
        return rank(trials, candidates, options, caches, ",".join(variants))

    def student(self, layers: Sequence[LayerAddress]) -> tuple[Network, Variables]:
        transfer, dtype = self._transfer(layers), self._request.config.model.param_dtype
        fitted = {
            (collection, layer.side, f"layer_{layer.number}", "attention", *inside): (
                array.astype(dtype) if collection == "params" else array
            )
            for layer in layers
            for (collection, *inside), array in self._fitted.get(layer, {}).items()
        }
        seed = self._request.config.seed
        return transfer.after, transferred(transfer, self._variables, self._mesh, seed, fitted)

    def _transfer(self, layers: Sequence[LayerAddress]) -> Transfer:
        config = self._request.with_layers(layers).model
        return Transfer(self._teacher, self._teacher.clone(config=config))

    @functools.cached_property
    def _to_all(self) -> Transfer:
        return self._transfer(self._candidates)

    def _caches(self) -> Caches:
        networks = self._teacher, self._to_all.after
        before, after = (cache_bytes_by_layer(n, self._request.report_length) for n in networks)
        saved = np.subtract(before, after).tolist()
        return Caches(sum(before), {LayerAddress("decoder", n): x for n, x in enumerate(saved)})

    @functools.cached_property
    def _taught(self) -> Layerwise:
        return Layerwise(self._teacher, self._variables, self._mesh)

    @functools.cached_property
    def _converted(self) -> Layerwise:
        """The model with every candidate converted. Its new weights are random until set."""
        transfer, seed = self._to_all, self._request.config.seed
        drawn = transferred(transfer, self._variables, self._mesh, seed)
        return Layerwise(transfer.after, drawn, self._mesh)

    @functools.cached_property
    def _samples(self) -> tuple[list[Pair], list[Pair]]:
        """The examples that layers are fitted on, and those that they are ranked on."""
        config, tokens = self._request.config, self._request.options.tokens
        self.read_text = True
        with failing_together():
            require_same({"the training data": self._data.record})
        examples = draw_examples([each.examples for each in self._data.training], config.seed)
        fitted = take_tokens(examples, tokens)
        return fitted, take_tokens(examples, min(round(MEASURED_SHARE * tokens), MOST_MEASURED))

    @functools.cached_property
    def _fitted(self) -> dict[LayerAddress, Flat]:
        """Takes the sample through the teacher, and holds only one layer's inputs at a time.

        A layer that keeps all of its parts needs no fitting: it gives the same outputs.
        """
        transfer, fitted = self._to_all, {}
        wanted = [x for x in self._candidates if not keeps_all_parts(*transfer.mixtures(x))]
        if not wanted:
            return {}
        passes = [Pass(batch) for batch in batches_of(self._samples[0], self._mesh)]
        layers = self._taught.layers
        for layer in with_progress(layers[: layers.index(wanted[-1]) + 1], "fitting layers"):
            if layer.number == 0:  # The student's position bias may not be the teacher's.
                shared = self._converted.entered(layer, passes[0]).shared
                bias = shared.position_bias if shared else Logits()
            examples = [self._advance(layer, passes, number) for number in range(len(passes))]
            if layer in wanted:
                own = self._on_host(self._converted.attention_weights(layer))
                fit = functools.partial(self._fit, layer, own, bias, examples)
                fitted[layer] = self._remembered(f"{layer.side}-{layer.number}", own, fit)
            examples.clear()  # This frees them before the next layer's are made.
        return fitted

    def _advance(self, layer: LayerAddress, passes: list[Pass], number: int) -> Example:
        passes[number], (x, output) = self._taught.through(layer, passes[number])
        batch, _, shared = passes[number]
        assert shared is not None
        return Example(LayerInput(x, real_tokens(batch, layer.side)), shared.mask, output)

    def _fit(
        self, layer: LayerAddress, own: Flat, bias: Logits, examples: Sequence[Example]
    ) -> Flat:
        config, options = self._converted.network.config, self._request.options
        teacher, student = LayerMaps.of(self._teacher.config, layer), LayerMaps.of(config, layer)
        length = fitting.piece_length(student, examples[0].input.x.shape[1])
        taught = self._logit_weights(self._taught, teacher, layer, length)
        start = self._logit_weights(self._converted, student, layer, length)
        with jax.set_mesh(self._mesh), config.matmul_precision():
            # More batches than steps would only be copied, and never used.
            used = examples[: options.fit_steps] if student.mixture.local_part else examples
            inputs = [fitting.in_pieces(student, example.input) for example in used]
            found = LayerFit(teacher, student, options.fit_steps)(taught, start, inputs)
            own = own | {(path[0], "logits", *path[1:]): found[path] for path in found}
            arguments = config.attention_arguments(layer.side, layer.window(config))
            attention = SynthesizerAttention(layer.variant(config), **arguments, parent=None)
            return fitting.match_output(attention, own, bias, examples, options.match_steps)

    def _logit_weights(
        self, model: Layerwise, maps: LayerMaps, layer: LayerAddress, length: int
    ) -> Weights:
        weights = model.attention_weights(layer)
        own = {(path[0], *path[2:]): weights[path] for path in weights if path[1] == "logits"}
        stack = self._on_host(model.outside["params"].get(layer.side, {}).get("position_bias", {}))
        bias = maps.position_bias({"position_bias": stack}, length)
        return Weights(self._on_host(own), jax.device_get(bias))

    def _on_host(self, tree: Any) -> Any:
        """Returns float32, as the steps of fitting are too small for bfloat16 to hold."""
        whole = jax.jit(_as_it_is, out_shardings=replicated(self._mesh))(tree)
        return jax.tree.map(lambda array: np.asarray(array, np.float32), whole)


def _as_it_is(tree: Any) -> Any:
    return tree
