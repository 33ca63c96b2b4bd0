"""Moves the weights of some heads between a layer's groups of heads."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.models.parameters import LayerAddress, Path
from synth_flax.synthesizers.registry import HeadGroup, Mixture

# One module's variables, by paths such as `("params", "random", "table")`.
Flat = dict[Path, jax.Array]

_OUTPUT_BIAS = ("output", "bias")


def weights_by_head(mixture: Mixture) -> dict[Path, bool]:
    """For each of its weights, whether the first axis is by head. All heads share the others."""
    # JAX caches the traces, and forgets them when a variant is registered anew.
    shapes = jax.jit(_initial_weights, static_argnums=0).eval_shape
    own, larger = shapes(mixture), shapes(_with_kv_heads(mixture, 2 * mixture.spec.groups))
    for path in larger:
        if path not in own or own[path].shape[1:] != larger[path].shape[1:]:
            raise UserError(
                f"the heads of '{mixture.variant}' cannot be regrouped, as {'/'.join(path[1:])} "
                "does not have them on its first axis alone"
            )
    return {path: own[path].shape != larger[path].shape for path in own}


def _initial_weights(mixture: Mixture) -> Flat:
    return flatten_dict(mixture.init(jax.random.key(0), jnp.zeros((1, 1, mixture.spec.width))))


def _with_kv_heads(mixture: Mixture, count: int) -> Mixture:
    spec = mixture.spec
    heads = spec.num_heads // spec.groups * count
    return mixture.clone(spec=dataclasses.replace(spec, num_heads=heads, num_kv_heads=count))


def rows_of(array: jax.Array, held: Sequence[int], wanted: Sequence[int]) -> np.ndarray:
    """Where the `wanted` heads of keys and values are in a weight that has those in `held`.

    A weight of the queries has several rows for each.
    """
    rows = np.arange(len(array)).reshape(len(held), -1)
    return rows[[held.index(head) for head in wanted]].ravel()


class Overlap(NamedTuple):
    """The heads that were in a layer's group `old`, and are now in its group `new`.

    `before` and `after` describe the logits of those heads alone.
    """

    kv_heads: tuple[int, ...]
    old: HeadGroup
    new: HeadGroup
    before: Mixture
    after: Mixture

    def take(self, old: Flat, new: Flat) -> tuple[Flat, Flat]:
        """The weights of `before` and `after`, from the layer's old and new `logits`."""
        return self._take(self.before, self.old, old), self._take(self.after, self.new, new)

    def _take(self, mixture: Mixture, group: HeadGroup, flat: Flat) -> Flat:
        def own_heads(array: jax.Array) -> jax.Array:
            return array[rows_of(array, group.kv_heads, self.kv_heads)]

        by_head = weights_by_head(mixture)
        return {path: own_heads(flat[path]) if by_head[path] else flat[path] for path in by_head}


def overlaps(old: Mapping[HeadGroup, Mixture], new: Mapping[HeadGroup, Mixture]) -> list[Overlap]:
    found = []
    for was, now in itertools.product(old, new):
        if shared := tuple(head for head in was.kv_heads if head in now.kv_heads):
            before, after = (_with_kv_heads(each, len(shared)) for each in (old[was], new[now]))
            found.append(Overlap(shared, was, now, before, after))
    return found


def join_heads(config: ModelConfig, layer: LayerAddress, wholes: Mapping[str, Flat]) -> Flat:
    """The attention weights of a layer whose heads differ, from a whole layer of each variant.

    Paths start inside the attention, as in `("params", "value", "kernel")`. Each group takes its
    heads of `logits`, `value` and `output`. The output's bias is that of the first group.
    """
    every_head = range(config.num_kv_heads or config.num_heads)
    joined: Flat = {}
    for group, mixture in layer.mixtures(config).items():
        by_head = weights_by_head(mixture)
        for path, array in wholes[group.variant].items():
            is_logits = path[1] == "logits"
            is_shared = not by_head[path[0], *path[2:]] if is_logits else path[1:] == _OUTPUT_BIAS
            if is_shared:
                joined.setdefault(path, array)
                continue
            rows = rows_of(array, every_head, group.kv_heads)
            if is_logits:
                joined[path] = array[rows]
            else:
                joined[path] = jnp.asarray(joined.get(path, array)).at[rows].set(array[rows])
    return joined
