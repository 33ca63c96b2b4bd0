"""Lays described logits onto the tokens of one batch, ready for any kernel."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from synth_flax import mesh_axes
from synth_flax.attention.logits import Local, Logits, Terms, by_position, offsets_within

Sides = tuple[tuple[jax.Array, ...], ...]


class Operands(NamedTuple):
    """The arrays that logits are made from.

    Attributes:
        queries, keys: by term and factor, `[B, H, L, F]`; B is 1 where the batch shares them.
        table: `[H, L, L]`, by position.
        offsets: `[1, H, 1, 2L - 1]`, by distance. Only a tile of them is ever spelled out.
        local: what the local parts describe. A tile takes it with its dot products multiplied out.
    """

    queries: Sides
    keys: Sides
    table: jax.Array | None = None
    offsets: jax.Array | None = None
    local: Local | None = None

    @property
    def num_heads(self) -> int:
        return max(array.shape[-3] for array in jax.tree.leaves(self))

    @property
    def has_only_features(self) -> bool:
        return self.table is None and self.offsets is None and self.local is None


def matmul(subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """Multiplies in the operands' precision and accumulates in float32."""
    if mesh_axes.target_platform() == "cpu":
        # Widening is exact, and XLA's CPU runtime lacks bf16 × bf16 = f32 for some layouts.
        first, second = first.astype(jnp.float32), second.astype(jnp.float32)
    return jnp.einsum(subscripts, first, second, preferred_element_type=jnp.float32)


def sum_over_queries(tile_BxHxQxK: jax.Array, rows_BxHxQxF: jax.Array) -> jax.Array:
    """`tile.T @ rows`, as the gradients of keys and values are."""
    if mesh_axes.target_platform() != "cpu":
        return matmul("bhqk,bhqf->bhkf", tile_BxHxQxK, rows_BxHxQxF)
    # A CPU would transpose the tile, which is much larger than the rows and the result.
    hold = jax.lax.optimization_barrier
    product = matmul("bhfq,bhqk->bhfk", hold(rows_BxHxQxF.swapaxes(2, 3)), tile_BxHxQxK)
    return hold(product).swapaxes(2, 3)


def feature_logits(queries: Sides, keys: Sides) -> jax.Array:
    """Multiplies the terms out, to a float32 array that broadcasts to `[B, H, Q, K]`."""

    def factor(query: jax.Array, key: jax.Array) -> jax.Array:
        if key.shape[1] < query.shape[1]:
            grouped = factor(by_group(query, key.shape[1]), key)
            return grouped.reshape(len(grouped), *query.shape[1:3], -1)
        if key.shape[:2] == (1, 1):  # As one plain product, which needs no transposing.
            rows = matmul("mf,kf->mk", query.reshape(-1, query.shape[-1]), key[0, 0])
            return rows.reshape(*query.shape[:3], -1)
        if query.shape[0] == 1 < key.shape[0]:
            return matmul("hqf,bhkf->bhqk", query[0], key)
        if key.shape[0] == 1:
            return matmul("bhqf,hkf->bhqk", query, key[0])
        return matmul("bhqf,bhkf->bhqk", query, key)

    terms = [functools.reduce(operator.mul, term) for term in jax.tree.map(factor, queries, keys)]
    return functools.reduce(operator.add, terms) if terms else jnp.zeros((1, 1, 1, 1), jnp.float32)


def by_group(array_BxHxQxF: jax.Array, groups: int) -> jax.Array:
    """Treats the heads of a group as more queries, so that its keys need not be copied."""
    return array_BxHxQxF.reshape(len(array_BxHxQxF), groups, -1, array_BxHxQxF.shape[-1])


def mix_values(weights_BxHxQxK: jax.Array, values_BxGxKxD: jax.Array) -> jax.Array:
    batch, groups, _, size = values_BxGxKxD.shape
    weights = jnp.broadcast_to(weights_BxHxQxK, (batch, *weights_BxHxQxK.shape[1:]))
    grouped = by_group(weights, groups).astype(values_BxGxKxD.dtype)
    mixed = matmul("bgqk,bgkd->bgqd", grouped, values_BxGxKxD)
    return mixed.reshape(*weights.shape[:3], size).astype(values_BxGxKxD.dtype)


def for_each_head(grouped_BxGxLxF: jax.Array, heads: int) -> jax.Array:
    groups = grouped_BxGxLxF.shape[1]
    return grouped_BxGxLxF if groups == heads else jnp.repeat(grouped_BxGxLxF, heads // groups, 1)


def at_positions(side: jax.Array, positions_BxL: jax.Array) -> jax.Array:
    return side[:, positions_BxL].swapaxes(0, 1) if by_position(side) else side


def at_indices(side: jax.Array, length: int) -> jax.Array:
    return side[None, :, :length] if by_position(side) else side


def place_terms(
    terms: Terms,
    place_query: Callable[[jax.Array], jax.Array],
    place_key: Callable[[jax.Array], jax.Array],
) -> tuple[Sides, Sides]:
    return (
        tuple(tuple(place_query(factor.query) for factor in term) for term in terms),
        tuple(tuple(place_key(factor.key) for factor in term) for term in terms),
    )


def place(logits: Logits, length: int, positions_BxL: jax.Array | None) -> Operands:
    """Cuts parameters to `length`, and joins all plain dot products into one."""

    def place_side(side: jax.Array) -> jax.Array:
        if positions_BxL is None:
            return at_indices(side, length)
        return at_positions(side, positions_BxL)

    queries, keys = place_terms(logits.terms, place_side, place_side)
    queries, keys = _join_plain_terms(queries), _join_plain_terms(keys)
    table = None if logits.table is None else logits.table[:, :length, :length]
    offsets = None if logits.offsets is None else offsets_within(logits.offsets, length)
    if offsets is None:
        return Operands(queries, keys, table, None, logits.local)
    if table is None:
        return Operands(queries, keys, None, offsets[None, :, None], logits.local)
    return Operands(queries, keys, table + toeplitz(offsets[:, None], length), None, logits.local)


def _join_plain_terms(sides: Sides) -> Sides:
    plain = [term[0] for term in sides if len(term) == 1]
    if len(plain) < 2:
        return sides
    batch, heads = (max(side.shape[axis] for side in plain) for axis in (0, 1))
    plain = [for_each_head(side, heads) for side in plain]
    joined = jnp.concatenate([jnp.broadcast_to(s, (batch, *s.shape[1:])) for s in plain], axis=-1)
    return ((joined,), *(term for term in sides if len(term) > 1))


def skew(rows_QxS: jax.Array) -> jax.Array:
    """Moves row q right by q, to `[..., Q, Q + S - 1]` with zeros around.

    It pads and reshapes, since a gather's gradient would be a slow scatter.
    """
    *outer, count, size = rows_QxS.shape
    flat = pad_axis(rows_QxS, -1, 0, count).reshape(*outer, -1)
    return flat[..., :-count].reshape(*outer, count, count + size - 1)


def unskew(block_QxK: jax.Array) -> jax.Array:
    """The inverse of `skew`: the `K - Q + 1` entries of each row from its diagonal on."""
    *outer, count, size = block_QxK.shape
    flat = pad_axis(block_QxK.reshape(*outer, -1), -1, 0, count)
    return flat.reshape(*outer, count, size + 1)[..., : size - count + 1]


def toeplitz(offsets_1xS: jax.Array, queries: int) -> jax.Array:
    """`[..., Q, S - Q + 1]`, whose entry for query q and key k is offset `k - q + Q - 1`."""
    *outer, _, size = offsets_1xS.shape
    return skew(jnp.broadcast_to(offsets_1xS, (*outer, queries, size)))[..., queries - 1 : size]


def pad_axis(array: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """Pads with zeros. A negative amount crops."""
    amounts = [(0, 0, 0)] * array.ndim
    amounts[axis] = (before, after, 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), amounts)
