"""What one group of heads does, and how a layer's arrays are split among its groups and joined."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from synth_flax.attention.attend import Kernel, attend
from synth_flax.attention.cache import Cache, attend_to_cache
from synth_flax.attention.explicit import attention_weights, spell_out
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import mix_values
from synth_flax.errors import UserError
from synth_flax.layers.positions import Rotary, positions_in
from synth_flax.mesh_axes import Axes
from synth_flax.synthesizers.registry import Mixture

# A layer with several groups of heads has a cache for each.
LayerCache = Cache | tuple[Cache, ...]


class Attended(NamedTuple):
    """`cache` is there if it was asked for, and `weights` if the slow path made them."""

    output: jax.Array
    cache: LayerCache | None = None
    weights: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class GroupAttention:
    """Attention by the heads that share a variant. Each output is `[B, H, L, D]`.

    `values`, and the logits that are `added` to the variant's, have only those heads.
    """

    mixture: Mixture
    values: jax.Array
    added: Logits
    rotary: Rotary | None

    def full_pass(
        self,
        x: jax.Array,
        mask: Mask,
        draw_dropout: Callable[[tuple[int, ...]], jax.Array | None],
        kernel: Kernel,
        axes: Axes,
        slots: int | None,
        allowed: jax.Array | None,
        keep_weights: bool,
    ) -> Attended:
        """Also fills a cache of `slots`, if given."""
        mixture, (batch, length, _) = self.mixture, x.shape
        mask, x = mixture.windowed(mask), mixture.checked_input(x, mask)
        logits = self._logits(x, mask) + self.added
        is_slow = logits.whole is not None or allowed is not None or keep_weights
        local = None if is_slow else mixture.local_part
        dropout = draw_dropout((mixture.spec.num_heads, length, local.entries if local else length))
        weights = None
        if is_slow:
            weights = attention_weights(logits, mask, batch, length, allowed)
            mixed = mix_values(weights if dropout is None else weights * dropout, self.values)
        else:
            # A prompt is padded on the right, where causality already hides it.
            seen = mask if slots is None else dataclasses.replace(mask, valid=None)
            mixed = attend(logits, self.values, seen, dropout, kernel, axes)
        cache = None if slots is None else self._first_cache(logits, x, mask, slots)
        return Attended(_gated(mixed, logits), cache, weights)

    def after(self, cache: Cache, x: jax.Array, valid: jax.Array | None) -> Attended:
        """Attends from the tokens that follow those in the cache."""
        logits, cache = self._next_logits(x, cache, valid)
        mixed, cache = attend_to_cache(logits + self.added, self.values, cache, valid)
        return Attended(_gated(mixed, logits), cache)

    def _logits(self, x: jax.Array, context: Mask | Cache) -> Logits:
        logits = self.mixture(x)
        return self.rotary(logits, positions_in(context, x.shape[1])) if self.rotary else logits

    def _next_logits(
        self, x: jax.Array, cache: Cache, valid: jax.Array | None
    ) -> tuple[Logits, Cache]:
        if cache.inputs is None:
            return self._logits(x, cache), cache
        # This variant's tokens depend on one another, so it goes over all of them again.
        cache, mask = cache.with_inputs(x, valid), Mask(causal=True)
        assert cache.inputs is not None
        logits = self._logits(cache.inputs[:, 0], mask)
        spelled = Logits(whole=spell_out(logits, mask, cache.slots), gate=logits.gate)
        rows = cache.positions_of(x.shape[1])[:, None, :, None]
        return jax.tree.map(lambda y: jnp.take_along_axis(y, rows, 2, mode="clip"), spelled), cache

    def _first_cache(self, logits: Logits, x: jax.Array, mask: Mask, slots: int) -> Cache:
        mixture, max_length = self.mixture, self.mixture.spec.length_limit
        if mask.window is None:
            slots = slots or max_length or 0
        if mask.window is None and slots < x.shape[1]:
            raise UserError(
                f"a cache for {x.shape[1]} tokens needs at least as many slots; "
                "give the layer max_length, or give prefill slots"
            )
        if mask.window is None and slots > (max_length or slots):
            raise UserError(f"a cache of {slots} slots exceeds max_length {max_length}")
        if mixture.is_tokenwise:
            return Cache.of_prompt(logits.token_keys, self.values, mask, slots)
        if mask.window is not None:
            raise UserError(
                f"'{mixture.variant}' cannot decode: its logits depend on other tokens, which a "
                "local layer's cache does not keep"
            )
        return Cache.of_prompt((), self.values, mask, slots, inputs=x[:, None])


def _gated(mixed: jax.Array, logits: Logits) -> jax.Array:
    return mixed if logits.gate is None else mixed * logits.gate


def caches_in(cache: LayerCache) -> tuple[Cache, ...]:
    return cache if isinstance(cache, tuple) else (cache,)


def take_heads(array: jax.Array, heads: Sequence[int]) -> jax.Array:
    """These heads of `[B, H, ...]` with four axes, or else of `[H, ...]`. One head is broadcast."""
    axis = int(array.ndim == 4)
    if array.shape[axis] in (1, len(heads)):
        return array
    # The compiler fuses slices with their neighbours, and a gather's gradient would be a scatter.
    runs = itertools.groupby(enumerate(heads), lambda pair: pair[1] - pair[0])
    spans = ([head for _, head in run] for _, run in runs)
    slices = [jax.lax.slice_in_dim(array, span[0], span[-1] + 1, axis=axis) for span in spans]
    return jnp.concatenate(slices, axis)


def in_head_order(arrays: Sequence[jax.Array], heads: Sequence[Sequence[int]]) -> jax.Array:
    """Joins the groups' arrays, `[B, H, L, ...]` each, given the heads that each one has."""
    if len(arrays) == 1:
        return arrays[0]
    by_head = {
        head: array[:, place : place + 1]
        for array, own in zip(arrays, heads, strict=True)
        for place, head in enumerate(own)
    }
    return jnp.concatenate([by_head[head] for head in sorted(by_head)], axis=1)


def joined(results: Sequence[Attended], heads: Sequence[Sequence[int]]) -> Attended:
    """The whole layer's result, from those of its groups."""
    if len(results) == 1:
        return results[0]
    outputs, caches, weights = zip(*results, strict=True)
    return Attended(
        in_head_order(outputs, heads),
        None if caches[0] is None else caches,
        None if any(own is None for own in weights) else in_head_order(weights, heads),
    )
