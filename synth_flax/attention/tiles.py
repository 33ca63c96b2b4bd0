"""A rectangle of the logits: some examples, some queries and some keys, for every head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands, Sides, feature_logits, matmul

# Finite, so that a query with no visible key never computes inf - inf.
HIDDEN = float(jnp.finfo(jnp.float32).min)


class Span(NamedTuple):
    start: jax.Array | int
    size: int

    @property
    def indices(self) -> jax.Array:
        return self.start + jnp.arange(self.size)


class Window(NamedTuple):
    """Some examples and some of their tokens, in arrays `[B or 1, H, L, F]`."""

    rows: Span
    tokens: Span

    def _corner(self, array: jax.Array) -> tuple[jax.Array | int, ...]:
        return (self.rows.start if array.shape[0] > 1 else 0, 0, self.tokens.start, 0)

    def read(self, array: jax.Array) -> jax.Array:
        batch, heads, _, features = array.shape
        shape = (min(batch, self.rows.size), heads, self.tokens.size, features)
        return jax.lax.dynamic_slice(array, self._corner(array), shape)

    def write(self, array: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(array, part.astype(array.dtype), self._corner(array))

    def add(self, array: jax.Array, part: jax.Array) -> jax.Array:
        return self.write(array, self.read(array) + part)


class Tile(NamedTuple):
    rows: Span
    queries: Span
    keys: Span
    mask: Mask

    @property
    def query_window(self) -> Window:
        return Window(self.rows, self.queries)

    @property
    def key_window(self) -> Window:
        return Window(self.rows, self.keys)

    def visible(self) -> jax.Array:
        return self.mask.visible(self.rows.indices, self.queries.indices, self.keys.indices)

    def features(self, operands: Operands) -> tuple[Sides, Sides]:
        return (
            jax.tree.map(self.query_window.read, operands.queries),
            jax.tree.map(self.key_window.read, operands.keys),
        )

    def crop(self, array_HxLxL: jax.Array) -> jax.Array:
        shape = (array_HxLxL.shape[0], self.queries.size, self.keys.size)
        return jax.lax.dynamic_slice(array_HxLxL, (0, self.queries.start, self.keys.start), shape)

    def with_table(self, logits: jax.Array, table: jax.Array | None) -> jax.Array:
        if table is None:
            return logits
        positions = self._table_positions()
        if positions is None:
            return logits + self.crop(table)
        return logits + table[:, *positions].swapaxes(0, 1)

    def add_to_table(self, table: jax.Array, part_BxHxQxK: jax.Array) -> jax.Array:
        positions = self._table_positions()
        if positions is not None:
            return table.at[:, *positions].add(part_BxHxQxK.swapaxes(0, 1))
        corner = (0, self.queries.start, self.keys.start)
        return jax.lax.dynamic_update_slice(table, self.crop(table) + part_BxHxQxK.sum(0), corner)

    def logits(self, operands: Operands) -> jax.Array:
        return self.with_table(feature_logits(*self.features(operands)), operands.table)

    def _table_positions(self) -> tuple[jax.Array, jax.Array] | None:
        if self.mask.positions is None:
            return None
        positions = self.mask.positions[self.rows.indices]
        return positions[:, self.queries.indices, None], positions[:, None, self.keys.indices]


def hide(logits: jax.Array, visible: jax.Array) -> jax.Array:
    # A ceiling made once for all heads vectorises on a CPU; a select on the mask does not.
    ceiling = jax.lax.optimization_barrier(jnp.where(visible, jnp.inf, -jnp.inf))
    return jnp.minimum(logits, ceiling)


def exp_below_peak(logits: jax.Array, peak: jax.Array) -> jax.Array:
    # The compiler may round a huge logit differently where it recomputes it. The largest logit
    # then passes its own peak by enough to overflow.
    return jnp.exp(jnp.minimum(logits - peak, 0))


@jax.custom_jvp
def masked_softmax(logits: jax.Array, visible: jax.Array) -> jax.Array:
    """A softmax over the visible keys, and zeros where there are none."""
    logits = hide(logits, visible)
    exponentials = exp_below_peak(logits, logits.max(-1, keepdims=True, initial=HIDDEN))
    total = exponentials.sum(-1, keepdims=True)
    return exponentials / jnp.where(total == 0, 1, total)


@masked_softmax.defjvp
def _masked_softmax_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    weights, d_logits = masked_softmax(*primals), tangents[0]
    return weights, weights * (d_logits - (weights * d_logits).sum(-1, keepdims=True))


def attend_whole(
    operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> jax.Array:
    """Computes one tile of everything, which is quickest for short inputs."""
    batch, heads, length, _ = values.shape
    tile = Tile(Span(0, batch), Span(0, length), Span(0, length), mask)
    weights = masked_softmax(tile.logits(operands), tile.visible())
    if dropout is not None:
        weights *= dropout
    weights = jnp.broadcast_to(weights, (batch, heads, length, length)).astype(values.dtype)
    return matmul("bhqk,bhkd->bhqd", weights, values).astype(values.dtype)
