"""Attention within a window, in time and memory that are linear in the length.

Logits, masks and weights all stay bands, `[B, H, L, S]`: a row for each query, with an entry for
each of the S keys in its window, followed by one for each sink.
"""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp

from synth_flax import mesh_axes
from synth_flax.attention.explicit import offsets_at
from synth_flax.attention.logits import Features, Local, offsets_within
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import for_each_head, matmul, pad_axis
from synth_flax.attention.tiles import masked_softmax
from synth_flax.attention.windows import Reach, band_dot, band_mix, neighbours, shared_band_mix

# Logits that are closer together than this can share one exponential without underflow.
SHAREABLE_SPREAD = 30


def attend_locally(
    local: Local,
    offsets: jax.Array | None,
    values_BxGxLxD: jax.Array,
    mask: Mask,
    dropout_HxLxS: jax.Array | None,
    plainly: bool = False,
) -> jax.Array:
    """`offsets` is a position bias, `[1, H, 1, 2N - 1]`. `plainly` avoids our own gradients."""
    length = values_BxGxLxD.shape[2]
    logits = _joined(as_band(local, mask, length, plainly))
    reach, sinks = Reach.of(local.window, length, mask.causal), min(local.sinks, length)
    if offsets is not None:
        logits += _position_bias(offsets[0, :, 0], mask, reach, sinks, length)
    values = for_each_head(values_BxGxLxD, logits.shape[1])
    visible = _visible(mask, reach, sinks, length)

    def add_sinks(output: jax.Array, weights: jax.Array) -> jax.Array:
        if sinks:
            output += (weights[..., reach.span :, None] * _of_sinks(values, mask, sinks)).sum(3)
        return output

    def query_by_query() -> jax.Array:
        weights = masked_softmax(logits, visible[:, None])
        if dropout_HxLxS is not None:
            near, far = jnp.split(dropout_HxLxS, [dropout_HxLxS.shape[2] - local.sinks], 2)
            weights *= jnp.concatenate([reach.crop(near, local.window), far[..., :sinks]], 2)
        return add_sinks(band_mix(reach, plainly, weights[..., : reach.span], values), weights)

    def all_alike() -> jax.Array:
        """Weighs every window with one matrix, and divides by the weights of the visible keys."""
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        totals = matmul("hs,bls->bhl", weights[0, :, 0], visible.astype(jnp.float32))[..., None]
        seen = values if mask.valid is None else jnp.where(mask.valid[:, None, :, None], values, 0)
        sums = shared_band_mix(reach, weights[0, :, 0, : reach.span], seen)
        return add_sinks(sums, weights * visible[:, None]) / jnp.where(totals == 0, 1, totals)

    # On a CPU, a row of weights for every query costs less than the copies that sharing needs.
    shareable = logits.shape[::2] == (1, 1) and mask.starts is None and dropout_HxLxS is None
    if plainly or not shareable or mesh_axes.target_platform() == "cpu":
        return query_by_query().astype(values.dtype)
    is_safe = jnp.ptp(logits, axis=-1).max() < SHAREABLE_SPREAD
    return jax.lax.cond(is_safe, all_alike, jax.checkpoint(query_by_query)).astype(values.dtype)


def as_band(local: Local, mask: Mask, length: int, plainly: bool) -> Local:
    """Multiplies the dot products out, and cuts the window and the sinks to the input's length."""
    reach, sinks = Reach.of(local.window, length, mask.causal), min(local.sinks, length)

    def factor(features: Features) -> jax.Array:
        query = features.query
        key = for_each_head(features.key, query.shape[1])
        near = band_dot(reach, plainly, query, key)
        if not sinks:
            return near
        far = (query[:, :, :, None].astype(jnp.float32) * _of_sinks(key, mask, sinks)).sum(
            -1, jnp.float32
        )
        return jnp.concatenate([near, far], axis=-1)

    parts = [functools.reduce(operator.mul, map(factor, term)) for term in local.terms]
    if local.band is not None:
        far = None if local.at_sinks is None else local.at_sinks[..., :sinks]
        cut = dataclasses.replace(local, band=reach.crop(local.band, local.window), at_sinks=far)
        parts.append(_joined(cut).astype(jnp.float32))
    band, far = jnp.split(functools.reduce(operator.add, parts), [reach.span], axis=-1)
    return Local(reach.back + 1, sinks, band, far if sinks else None)


def _joined(local: Local) -> jax.Array:
    return jnp.concatenate(jax.tree.leaves((local.band, local.at_sinks)), axis=-1)


def _visible(mask: Mask, reach: Reach, sinks: int, length: int) -> jax.Array:
    """`[B or 1, L, S]`. Segments are numbered from 1, so that 0 can mark a hidden or absent key."""
    segments = jnp.ones((1, length), jnp.int32) if mask.starts is None else mask.starts + 1
    of_keys = segments if mask.valid is None else jnp.where(mask.valid, segments, 0)
    near = neighbours(reach, of_keys) == segments[..., None]
    if not sinks:
        return near
    far = _of_sinks(of_keys[:, None, :, None], mask, sinks)[:, 0, :, :, 0] == segments[..., None]
    offsets = _sink_offsets(mask, sinks, length)
    is_outside = (offsets < -reach.back) | ((offsets > reach.ahead) & (not mask.causal))
    return jnp.concatenate([near, far & is_outside], axis=-1)


def _sink_offsets(mask: Mask, sinks: int, length: int) -> jax.Array:
    positions = jnp.arange(length)[None] if mask.positions is None else mask.positions
    return jnp.arange(sinks) - positions[..., None]


def _position_bias(
    offsets: jax.Array, mask: Mask, reach: Reach, sinks: int, length: int
) -> jax.Array:
    near = offsets_within(offsets, reach.back + 1)[None, :, None, : reach.span]
    if not sinks:
        return near
    far = offsets_at(offsets, _sink_offsets(mask, sinks, length))
    return jnp.concatenate([jnp.broadcast_to(near, (*far.shape[:3], reach.span)), far], axis=-1)


def _of_sinks(array_BxHxLxF: jax.Array, mask: Mask, sinks: int) -> jax.Array:
    """`[B, H, L or 1, sinks, F]`: for each query, the entries of its segment's first tokens."""
    if mask.positions is None:
        return array_BxHxLxF[:, :, None, :sinks]
    following = jnp.stack([pad_axis(array_BxHxLxF, 2, -sink, sink) for sink in range(sinks)], 3)

    # Each segment's start hands its entries on to the later tokens, which needs no gather.
    def hand_on(earlier: tuple, later: tuple) -> tuple:
        return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1])

    is_start = (mask.positions == 0)[:, None, :, None, None]
    return jax.lax.associative_scan(hand_on, (is_start, following), axis=2)[1]
