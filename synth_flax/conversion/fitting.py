"""Finds one layer's new weights: from the teacher's attention, and then from its heads' outputs.

The inputs may be spread over the current mesh by rows. The weights are on every device.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import PartitionSpec

from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.inference.attention_maps import LayerInput, LayerMaps
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.models.parameters import Path
from synth_flax.synthesizers.base import Synthesizer
from synth_flax.synthesizers.local import LocalSynthesizer
from synth_flax.synthesizers.registry import Mixture, Options
from synth_flax.transfer.heads import Flat
from synth_flax.transfer.mixtures import (
    inherited_parts,
    keeps_all_parts,
    part_weights,
    scale_parts,
)

# A pair of positions with fewer examples than this is blended with others at the same distance.
ENOUGH_EXAMPLES = 4
LEAST_WEIGHT = 1e-9
LEARNING_RATE = 0.05
# Matching moves each array by at most this share of its size in a step.
MATCHING_RATE = 0.05
# A language model turns its first token into the sink of every head, and a small error there can
# undo that. So the error on first tokens counts this many times as much as that on the text.
OPENINGS_WEIGHT = 4
# A first token's output rests on the teacher's values and output projection, which then move less.
PROJECTIONS_RATE = 0.01
SHORTEST_PIECE = 128
OUTPUT_KERNEL = ("params", "output", "kernel")
_ADAM = optax.scale_by_adam(b2=0.99)


def needs_fitting(before: Mixture, after: Mixture) -> bool:
    """A layer that keeps all of its parts, or only gains a window, takes the teacher's weights."""
    only_narrows = len(before.parts) == len(inherited_parts(before, after)) == len(after.parts)
    return not (keeps_all_parts(before, after) or only_narrows)


def log_mean_attention(sums_HxLxL: np.ndarray, counts_LxL: np.ndarray) -> np.ndarray:
    """Takes each pair's summed weight, and the number of examples in which neither was padding."""
    missing = np.maximum(ENOUGH_EXAMPLES - counts_LxL, 0)
    means = (sums_HxLxL + missing * _by_distance(sums_HxLxL, counts_LxL)) / (counts_LxL + missing)
    return np.log(np.maximum(means, LEAST_WEIGHT))


def _by_distance(sums_HxLxL: np.ndarray, counts_LxL: np.ndarray) -> np.ndarray:
    """Each entry as the mean of its diagonal. The first key, an attention sink, has its own.

    A causal table's hidden pairs, which no example reaches, mirror the visible ones.
    """
    queries, keys = np.indices(counts_LxL.shape)
    is_causal = not np.triu(counts_LxL, 1).any()
    distances = np.abs(keys - queries) if is_causal else keys - queries + len(counts_LxL)
    groups = np.where(keys == 0, 0, distances + 1)

    def totals(array: np.ndarray) -> np.ndarray:
        return np.bincount(groups.ravel(), array.ravel())[groups]

    return np.stack([totals(head) for head in sums_HxLxL]) / np.maximum(totals(counts_LxL), 1)


class Descent(NamedTuple):
    own: Flat
    moments: Any

    def stepped(
        self, loss: Callable[[Flat], jax.Array], step_size: Callable[[Path, jax.Array], Any]
    ) -> "Descent":
        gradients = jax.grad(lambda trained: loss(self.own | trained))(_trained(self.own))
        directions, moments = _ADAM.update(gradients, self.moments)
        moved = {
            path: self.own[path] - step_size(path, self.own[path]) * direction
            for path, direction in directions.items()
        }
        return _on_every_device(Descent(self.own | moved, moments))


def _run_adam(step: Callable[..., Descent], own: Flat, batches: Sequence[Any], steps: int) -> Flat:
    """The rate falls in a straight line from 1 to 0."""
    now = Descent(own, _ADAM.init(_trained(own)))
    for number in range(steps):
        now = step(now, batches[number % len(batches)], 1 - number / steps)
    return now.own


class Weights(NamedTuple):
    """A layer's own variables, and the position bias that is added to their logits."""

    own: Flat
    bias: jax.Array


@dataclasses.dataclass(frozen=True)
class LayerFit:
    teacher: LayerMaps
    student: LayerMaps
    steps: int

    def __call__(self, taught: Weights, start: Weights, inputs: Sequence[LayerInput]) -> Flat:
        """In `start`, the parts that stay have their old weights, and the others are random."""
        mixture = self.student.mixture
        parts, kept = mixture.parts, inherited_parts(self.teacher.mixture, mixture)
        new = [name for name in parts if name not in kept]
        tables = {name for name, part in parts.items() if part.holds_any_table}
        own = scale_parts(
            mixture, start.own, {name: 0.0 for name in new if parts[name].linear_in()}
        )
        if tables >= kept.keys():
            own |= self._at_mean(self._mean_logits(taught, inputs) - start.bias, own)
        if tables != parts.keys():
            own = self._descend(taught, Weights(own, start.bias), inputs)
            own |= self._grown_past(inputs[0].x, {k: own[k] for k in own if k[1] in new})
        return jax.device_get(own)

    def _mean_logits(self, taught: Weights, inputs: Sequence[LayerInput]) -> np.ndarray:
        sums: Any = (0.0, 0.0)
        for batch in inputs:
            sums = optax.tree.add(sums, _summed_weights(self.teacher, taught, batch))
        return log_mean_attention(*jax.device_get(sums))

    def _at_mean(self, logits_HxLxL: Any, own: Flat) -> Flat:
        """Puts the logits into the part that holds them best, and empties any other table."""
        mixture = self.student.mixture
        parts, alpha = mixture.parts, part_weights(mixture, own)
        tables = [name for name, part in parts.items() if part.holds_any_table]
        # A table that is trained comes before one that is fixed.
        trained = {path[1] for path in own if path[0] == "params"}
        for name in sorted(tables, key=lambda name: name not in trained) or parts:
            paths = {"/".join(path[2:]): path for path in own if path[1] == name}
            logits = jnp.asarray(logits_HxLxL / alpha[name], jnp.float32)
            found = parts[name].from_mean_attention(logits, {k: own[paths[k]] for k in paths})
            if found is not None:
                emptied = scale_parts(mixture, own, dict.fromkeys(set(tables) - {name}, 0.0))
                return emptied | {paths[key]: array for key, array in found.items()}
        return {}

    def _descend(self, taught: Weights, start: Weights, inputs: Sequence[LayerInput]) -> Flat:
        step = functools.partial(_descent_step, self, taught, start.bias)
        return _run_adam(step, start.own, inputs, self.steps)

    def _grown_past(self, x_BxLxW: jax.Array, own: Flat) -> Flat:
        """Fills the positions that the text never reached, as if the layer had been extended."""
        mixture = self.student.mixture
        options = Options(mixture.options, **mixture.fixed_options)
        reached = dataclasses.replace(mixture.spec, length_limit=x_BxLxW.shape[1])
        init = mixture.clone(spec=reached, options=options).init
        shapes = flatten_dict(jax.eval_shape(init, jax.random.key(0), x_BxLxW))

        def regrow(path: Path, array: jax.Array) -> jax.Array:
            part, name = mixture.parts[path[1]], "/".join(path[2:])
            if name not in part.position_axes:
                return array
            return part.resize(name, part.resize(name, array, shapes[path].shape), array.shape)

        return {path: regrow(path, array) for path, array in own.items() if path in shapes}


def piece_length(student: LayerMaps, length: int) -> int:
    """A local layer is fitted on short pieces of each row, as the cost grows with the square."""
    local = student.mixture.local_part
    return min(max(4 * local.window + local.sinks, SHORTEST_PIECE), length) if local else length


@functools.partial(jax.jit, static_argnums=0)
def in_pieces(student: LayerMaps, batch: LayerInput) -> LayerInput:
    """Each piece begins with its row's sinks. A last piece that would be short is left out."""
    length, local = batch.x.shape[1], student.mixture.local_part
    size = piece_length(student, length)
    places = np.arange(length // size * size).reshape(-1, size)
    sinks = min(local.sinks, size) if local else 0
    places[:, :sinks] = np.arange(sinks)
    x, valid = batch.x[:, places], batch.valid[:, places]
    return LayerInput(x.reshape(-1, size, x.shape[-1]), valid.reshape(-1, size))


@functools.partial(jax.jit, static_argnums=0)
def _summed_weights(
    maps: LayerMaps, weights: Weights, batch: LayerInput
) -> tuple[jax.Array, jax.Array]:
    sums = maps.weights(*weights, batch).sum(0), maps.pairs(batch.valid).sum((0, 1))
    return _on_every_device(sums)


@functools.partial(jax.jit, static_argnums=0)
def _descent_step(
    fit: LayerFit, taught: Weights, bias: jax.Array, now: Descent, batch: LayerInput, rate: float
) -> Descent:
    """Takes a step on the cross-entropy from the teacher's attention to the student's."""
    wanted, local = fit.teacher.weights(*taught, batch), fit.student.mixture.local_part
    if local and local.sinks:
        # The weight of keys beyond the window goes to the sink, which adds little to the output.
        # Shared out within the window, it would make the output too large.
        lost = wanted.sum(-1, keepdims=True, where=~fit.student.pairs(batch.valid))
        wanted += lost * (jnp.arange(wanted.shape[-1]) == 0)

    def cross_entropy(own: Flat) -> jax.Array:
        return -(wanted * fit.student.log_weights(own, bias, batch)).sum() / batch.valid.sum()

    def step_size(path: Path, array: jax.Array) -> float:
        # Every input of a matrix moves its output, so a matrix takes smaller steps.
        part = fit.student.mixture.parts.get(path[1])
        inputs = part.fan_in("/".join(path[2:]), array) if part else 1
        return rate * LEARNING_RATE * inputs**-0.5

    return now.stepped(cross_entropy, step_size)


class Example(NamedTuple):
    """A layer's input and mask, the student's position bias, and the teacher's `head_outputs`."""

    input: LayerInput
    mask: Mask
    bias: Logits
    wanted: jax.Array


@functools.partial(jax.jit, static_argnums=0)
def head_outputs(
    layer: SynthesizerAttention, own: Flat, bias: Logits, x: jax.Array, mask: Mask
) -> jax.Array:
    """`[B, L, H, D]`: what the heads give to the output projection."""

    def skip_projection(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        is_projection = (context.module.path, context.method_name) == (("output",), "__call__")
        return arguments[0] if is_projection else call(*arguments, **keywords)

    with nn.intercept_methods(skip_projection):
        found: Any = layer.apply(unflatten_dict(own), x, mask, True, bias, method="attend")
    return found.output


@dataclasses.dataclass(frozen=True)
class Matching:
    """Trains a layer, with its values and output projection, to give the teacher's output.

    The heads are split into `groups`, and each matches its own part of the output. No group then
    makes up for another's error, so any of them can be put beside the teacher's other heads.
    """

    layer: SynthesizerAttention
    groups: int
    steps: int

    def __call__(
        self, own: Flat, text: Sequence[Example], openings: Sequence[Example] = ()
    ) -> Flat:
        """`own` starts with the teacher's output projection. `openings` have rows of one token."""
        step = functools.partial(_matching_step, self, own[OUTPUT_KERNEL])
        batches = list(zip(text, itertools.cycle(openings or [None])))
        return jax.device_get(_run_adam(step, own, batches, self.steps))

    def parts_of_output(self, heads_BxLxHxD: jax.Array, kernel_HxDxW: jax.Array) -> jax.Array:
        grouped = heads_BxLxHxD.reshape(*heads_BxLxHxD.shape[:2], self.groups, -1)
        kernel = kernel_HxDxW.reshape(self.groups, -1, kernel_HxDxW.shape[-1])
        return jnp.einsum("blgf,gfw->gblw", grouped.astype(jnp.float32), kernel)


@functools.partial(jax.jit, static_argnums=0)
def _matching_step(
    matching: Matching,
    teachers_kernel: jax.Array,
    now: Descent,
    batch: tuple[Example, Example | None],
    rate: float,
) -> Descent:
    layer, (text, openings) = matching.layer, batch

    def relative_error(own: Flat, example: Example) -> jax.Array:
        x, valid = example.input
        wanted = matching.parts_of_output(example.wanted, teachers_kernel)
        heads = head_outputs(layer, own, example.bias, x, example.mask)
        found = matching.parts_of_output(heads, own[OUTPUT_KERNEL])
        error, size = (jnp.square(y).sum(where=valid[..., None]) for y in (found - wanted, wanted))
        return error / jnp.where(size == 0, 1, size)

    def loss(own: Flat) -> jax.Array:
        error = relative_error(own, text)
        return error + OPENINGS_WEIGHT * relative_error(own, openings) if openings else error

    def step_size(path: Path, array: jax.Array) -> jax.Array:
        size = jnp.maximum(jnp.sqrt(jnp.square(array).mean()), _least_size(parts, path, array))
        share = PROJECTIONS_RATE if openings and path[1] != "logits" else MATCHING_RATE
        return rate * size * share

    parts = layer.mixture(text.input.x.shape[2], text.input.x.dtype).parts
    return now.stepped(loss, step_size)


def _least_size(parts: dict[str, Synthesizer], path: Path, array: jax.Array) -> float:
    """The scale on which an array matters, however small it is now. A gate starts at zero."""
    if path[1] == "logits" and path[-1] != "kernel":
        return 1.0
    part = parts.get(path[2]) if path[1] == "logits" else None
    if isinstance(part, LocalSynthesizer) and not part.takes_weights_of:
        return 3 * part.fan_in("/".join(path[3:]), array) ** -0.5
    return 1e-2


def _on_every_device(tree: Any) -> Any:
    if jax.sharding.get_abstract_mesh().empty:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())


def _trained(own: Flat) -> Flat:
    return {path: array for path, array in own.items() if path[0] == "params"}
