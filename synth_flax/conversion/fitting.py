"""Finds the weights of one layer's new logits, from the teacher's attention in that layer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict

from synth_flax.inference.attention_maps import LayerInput, LayerMaps
from synth_flax.models.parameters import Path
from synth_flax.synthesizers.registry import Options
from synth_flax.transfer.weights import Flat, inherited_parts, part_weights, scale_parts

# An entry that fewer examples reach is made up to this many from others at its distance.
ENOUGH_EXAMPLES = 4
LEAST_WEIGHT = 1e-9
LEARNING_RATE = 0.05
_ADAM = optax.scale_by_adam(b2=0.99)


def log_mean_attention(sums_HxLxL: np.ndarray, counts_LxL: np.ndarray) -> np.ndarray:
    """From each pair's summed weight, and the number of examples in which both were real."""
    missing = np.maximum(ENOUGH_EXAMPLES - counts_LxL, 0)
    means = (sums_HxLxL + missing * _by_distance(sums_HxLxL, counts_LxL)) / (counts_LxL + missing)
    return np.log(np.maximum(means, LEAST_WEIGHT))


def _by_distance(sums_HxLxL: np.ndarray, counts_LxL: np.ndarray) -> np.ndarray:
    """Each entry as the mean of its diagonal. The first key, where heads park, is kept apart.

    A causal table's hidden pairs, which no example reaches, mirror the visible ones.
    """
    queries, keys = np.indices(counts_LxL.shape)
    is_causal = not np.triu(counts_LxL, 1).any()
    distances = np.abs(keys - queries) if is_causal else keys - queries + len(counts_LxL)
    groups = np.where(keys == 0, 0, distances + 1)

    def totals(array: np.ndarray) -> np.ndarray:
        return np.bincount(groups.ravel(), array.ravel())[groups]

    return np.stack([totals(head) for head in sums_HxLxL]) / np.maximum(totals(counts_LxL), 1)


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
        """`start` has the parts that the layer keeps as they were, and the others as drawn."""
        mixture = self.student.mixture
        parts, kept = mixture.parts, inherited_parts(self.teacher.mixture, mixture)
        new = [name for name in parts if name not in kept]
        tables = {name for name, part in parts.items() if part.holds_any_table}
        own = scale_parts(
            mixture, start.own, {name: 0.0 for name in new if parts[name].linear_in()}
        )
        if tables >= kept.keys():
            own |= self._at_mean(self._mean_logits(taught, inputs) - start.bias, own)
        # A layer that only narrows its window keeps its weights as they are.
        only_narrows = not new and len(parts) == len(self.teacher.mixture.parts)
        if tables != parts.keys() and not only_narrows:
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
        own, moments = start.own, _ADAM.init(_trained(start.own))
        for step in range(self.steps):
            batch, rate = inputs[step % len(inputs)], LEARNING_RATE * (1 - step / self.steps)
            now = Weights(own, start.bias)
            own, moments = _descent_step(self, taught, now, moments, batch, rate)
        return own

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


@functools.partial(jax.jit, static_argnums=0)
def _summed_weights(
    maps: LayerMaps, weights: Weights, batch: LayerInput
) -> tuple[jax.Array, jax.Array]:
    return maps.weights(*weights, batch).sum(0), maps.pairs(batch.valid).sum((0, 1))


@functools.partial(jax.jit, static_argnums=0)
def _descent_step(
    fit: LayerFit, taught: Weights, now: Weights, moments: Any, batch: LayerInput, rate: float
) -> tuple[Flat, Any]:
    """One step of Adam on the cross-entropy from the teacher's attention to the student's."""
    wanted = fit.teacher.weights(*taught, batch)

    def cross_entropy(trained: Flat) -> jax.Array:
        own = now.own | trained
        return -(wanted * fit.student.log_weights(own, now.bias, batch)).sum() / batch.valid.sum()

    def move(path: Path, array: jax.Array, direction: jax.Array) -> jax.Array:
        # Every input of a matrix moves its output, so a matrix takes smaller steps.
        part = fit.student.mixture.parts.get(path[1])
        inputs = part.fan_in("/".join(path[2:]), array) if part else 1
        return array - rate * direction * inputs**-0.5

    directions, moments = _ADAM.update(jax.grad(cross_entropy)(_trained(now.own)), moments)
    return now.own | {
        path: move(path, now.own[path], directions[path]) for path in directions
    }, moments


def _trained(own: Flat) -> Flat:
    return {path: array for path, array in own.items() if path[0] == "params"}
