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
from synth_flax.synthesizers.base import TABLE
from synth_flax.synthesizers.factorized_dense import factor_sizes
from synth_flax.synthesizers.random import CONSTANTS
from synth_flax.transfer.lengths import resize
from synth_flax.transfer.weights import Flat, Recipe, scale_parts

# An entry that fewer examples reach is made up to this many from others at its distance.
ENOUGH_EXAMPLES = 4
LEAST_WEIGHT = 1e-9
LEARNING_RATE = 0.05
WHOLE_TABLES = {"random": "params", "fixed_random": CONSTANTS}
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
        before, after = (
            Recipe.of(maps.mixture.variant, maps.mixture.mixing)
            for maps in (self.teacher, self.student)
        )
        new = [part for part in after.parts if part not in before.parts]
        own = scale_parts(start.own, dict.fromkeys(new, 0.0))
        if WHOLE_TABLES.keys() >= set(after.parts).difference(new):
            own |= self._tables(self._mean_logits(taught, inputs) - start.bias, after, own)
        if not WHOLE_TABLES.keys() >= set(after.parts):
            own = self._descend(taught, Weights(own, start.bias), inputs)
            own |= self._grown_past(inputs[0].x, {k: own[k] for k in own if k[1] in new})
        return jax.device_get(own)

    def _mean_logits(self, taught: Weights, inputs: Sequence[LayerInput]) -> np.ndarray:
        sums: Any = (0.0, 0.0)
        for batch in inputs:
            sums = optax.tree.add(sums, _summed_weights(self.teacher, taught, batch))
        return log_mean_attention(*jax.device_get(sums))

    def _tables(self, logits_HxLxL: Any, recipe: Recipe, own: Flat) -> Flat:
        """Puts the logits into the first part that can hold them, if there is one."""
        spec, weights = self.student.mixture.spec, recipe.weights(own)
        if whole := [part for part in WHOLE_TABLES if part in recipe.parts]:
            shape = (spec.num_heads, spec.max_length, spec.max_length)
            paths = [(WHOLE_TABLES[part], part, TABLE) for part in whole]
            table = resize(jnp.asarray(logits_HxLxL, jnp.float32), shape) / weights[whole[0]]
            return dict.fromkeys(paths, jnp.zeros(shape)) | {paths[0]: table}
        if "factorized_random" not in recipe.parts:
            return {}
        # A row's level means nothing to the softmax, and would use up a rank.
        centred = np.asarray(logits_HxLxL - logits_HxLxL.mean(-1, keepdims=True))
        left, strengths, right = np.linalg.svd(centred / float(weights["factorized_random"]))
        roots = np.sqrt(strengths)[:, None]
        tables: Flat = {}
        for name, factor in ("query", left * roots), ("key", right.swapaxes(1, 2) * roots):
            path = ("params", "factorized_random", f"{name}_{TABLE}")
            factor = factor[..., : spec.rank]
            tables[path] = jnp.asarray(own[path]).at[*map(slice, factor.shape)].set(factor)
        return tables

    def _descend(self, taught: Weights, start: Weights, inputs: Sequence[LayerInput]) -> Flat:
        own, moments = start.own, _ADAM.init(start.own)
        for step in range(self.steps):
            batch, rate = inputs[step % len(inputs)], LEARNING_RATE * (1 - step / self.steps)
            now = Weights(own, start.bias)
            own, moments = _descent_step(self, taught, now, moments, batch, rate)
        return own

    def _grown_past(self, x_BxLxW: jax.Array, own: Flat) -> Flat:
        """Fills the positions that the text never reached, as if the layer had been extended."""
        mixture, spec = self.student.mixture, self.student.mixture.spec
        _, size = factor_sizes(spec.max_length, spec.factor_size)
        reached = dataclasses.replace(spec, max_length=x_BxLxW.shape[1], factor_size=size)
        init = mixture.clone(spec=reached).init
        shapes = flatten_dict(jax.eval_shape(init, jax.random.key(0), x_BxLxW))
        return {
            path: resize(resize(array, shapes[path].shape), array.shape)
            for path, array in own.items()
            if path in shapes
        }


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

    def cross_entropy(own: Flat) -> jax.Array:
        return -(wanted * fit.student.log_weights(own, now.bias, batch)).sum() / batch.valid.sum()

    def move(path: Path, array: jax.Array, direction: jax.Array) -> jax.Array:
        # Every input of a matrix moves its output, so a matrix takes smaller steps.
        spec = fit.student.mixture.spec
        inputs = spec.width if path[-2] in ("hidden", "query", "key") else spec.head_dim
        return array - rate * direction * (inputs**-0.5 if path[-1] == "kernel" else 1)

    directions, moments = _ADAM.update(jax.grad(cross_entropy)(now.own), moments)
    return {path: move(path, now.own[path], directions[path]) for path in now.own}, moments
