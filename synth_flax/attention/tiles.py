"""A rectangle of the logits (some examples, heads, queries and keys), and a plain softmax on it."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from synth_flax.attention.logits import Local
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import (
    Operands,
    Sides,
    feature_logits,
    mix_values,
    pad_axis,
    skew,
    toeplitz,
)

# Finite, so that a query with no visible key never computes inf - inf.
HIDDEN = float(jnp.finfo(jnp.float32).min)
Tree = TypeVar("Tree")


def cap_hidden(logits: jax.Array, visible: jax.Array, hidden: float) -> jax.Array:
    # A ceiling made once for all heads vectorises on a CPU; a select on the mask does not.
    ceiling = jax.lax.optimization_barrier(jnp.where(visible, jnp.inf, hidden))
    return jnp.minimum(logits, ceiling)


def exponentials(logits: jax.Array) -> jax.Array:
    """`exp(logits - row maximum)`."""
    return _exp_below_peak(logits, logits.max(-1, keepdims=True))


def _exp_below_peak(logits: jax.Array, peak: jax.Array) -> jax.Array:
    # The compiler may round a huge logit differently where it recomputes it. The largest logit
    # then passes its own peak by enough to overflow.
    return jnp.exp(jnp.minimum(logits - peak, 0))


@jax.custom_jvp
def masked_softmax(logits: jax.Array, visible: jax.Array) -> jax.Array:
    """A softmax over the visible keys, and zeros where there are none."""
    logits = cap_hidden(logits, visible, -jnp.inf)
    exponentials = _exp_below_peak(logits, logits.max(-1, keepdims=True, initial=HIDDEN))
    total = exponentials.sum(-1, keepdims=True)
    return exponentials / jnp.where(total == 0, 1, total)


@masked_softmax.defjvp
def _masked_softmax_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    weights, d_logits = masked_softmax(*primals), tangents[0]
    return weights, weights * (d_logits - (weights * d_logits).sum(-1, keepdims=True))


class Span(NamedTuple):
    start: jax.Array | int
    size: int

    @property
    def indices(self) -> jax.Array:
        return self.start + jnp.arange(self.size)

    def read(self, tree: Tree, axis: int = 2) -> Tree:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, *self, axis), tree)

    def write(self, tree: Tree, parts: Tree, axis: int = 2) -> Tree:
        def write(array: jax.Array, part: jax.Array) -> jax.Array:
            part = part.astype(array.dtype)
            return jax.lax.dynamic_update_slice_in_dim(array, part, self.start, axis)

        return jax.tree.map(write, tree, parts)


class Tile(NamedTuple):
    """By default it has every head. Features must hold only its own."""

    rows: Span
    queries: Span
    keys: Span
    mask: Mask
    heads: Span | None = None

    def visible(self) -> jax.Array:
        return self.mask.visible(self.rows.indices, self.queries.indices, self.keys.indices)

    def hide(self, logits: jax.Array) -> jax.Array:
        """Lowers hidden logits to `HIDDEN`, a condition at a time, as each is a small array."""
        indices = (self.rows.indices, self.queries.indices, self.keys.indices)
        for condition in self.mask.conditions(*indices):
            logits = cap_hidden(logits, condition, HIDDEN)
        return logits

    def sees_a_key(self) -> jax.Array:
        """Booleans that broadcast to `[rows, heads, queries, 1]`."""
        sees = self.mask.sees_a_key()
        if sees is None:
            return jnp.ones((1, 1, 1, 1), bool)
        return self.rows.read(self.queries.read(sees, 1), 0)[:, None, :, None]

    def at_queries(self, array_BxLxHxD: jax.Array) -> jax.Array:
        return self._at(self.queries, array_BxLxHxD)

    def at_keys(self, array_BxLxHxD: jax.Array) -> jax.Array:
        return self._at(self.keys, array_BxLxHxD)

    def features(self, operands: Operands) -> tuple[Sides, Sides]:
        def own_rows(side: jax.Array) -> jax.Array:
            return side if len(side) == 1 else self.rows.read(side, 0)

        sides = self.queries.read(operands.queries), self.keys.read(operands.keys)
        return jax.tree.map(own_rows, sides)

    def crop(self, array_HxLxL: jax.Array) -> jax.Array:
        return _block(array_HxLxL, self._heads(len(array_HxLxL)), self.queries, self.keys)

    def with_table(self, logits: jax.Array, table: jax.Array | None) -> jax.Array:
        if table is None:
            return logits
        if self.mask.positions is None:
            return logits + self.crop(table)
        return logits + table[self._entries(table, self.mask.positions)]

    def write_table(self, table: jax.Array, part_BxHxQxK: jax.Array) -> jax.Array:
        """Puts the sum over the examples into a table that starts at zero."""
        if self.mask.positions is not None:
            return table.at[self._entries(table, self.mask.positions)].add(part_BxHxQxK)
        corner = (self._heads(len(table)).start, self.queries.start, self.keys.start)
        return jax.lax.dynamic_update_slice(table, part_BxHxQxK.sum(0, table.dtype), corner)

    def by_distance(self, offsets: jax.Array | None, local: Local | None) -> jax.Array:
        """The logits that depend on distance, which packing does not change within a segment."""
        queries, keys, logits = self.queries, self.keys, jnp.zeros((1, 1, 1, 1), jnp.float32)
        if offsets is not None:
            first = offsets.shape[-1] // 2 + keys.start - (queries.start + queries.size - 1)
            reached = Span(first, queries.size + keys.size - 1).read(self._own(offsets), 3)
            logits += toeplitz(reached, queries.size)
        if local is None or local.band is None:
            return logits
        band = self._own(local.band)
        band = skew(jnp.broadcast_to(band, (*band.shape[:2], queries.size, band.shape[3])))
        first = keys.size + local.window - 1 + keys.start - queries.start
        logits += Span(first, keys.size).read(pad_axis(band, 3, keys.size, keys.size), 3)
        if local.at_sinks is None:
            return logits
        positions = keys.indices[None]
        if self.mask.positions is not None:
            positions = self.rows.read(keys.read(self.mask.positions, 1), 0)
        is_sink = jax.nn.one_hot(positions, local.sinks)[:, None]
        at_sinks = (self._own(local.at_sinks)[:, :, :, None] * is_sink[:, :, None]).sum(-1)
        return logits + at_sinks * (abs(keys.indices - queries.indices[:, None]) >= local.window)

    def logits(self, operands: Operands) -> jax.Array:
        logits = self.with_table(feature_logits(*self.features(operands)), operands.table)
        return logits + self.by_distance(operands.offsets, operands.local)

    def _own(self, array_BxHxLxS: jax.Array) -> jax.Array:
        """The tile's rows, heads and queries, along each axis that is not broadcast."""
        spans = (self.rows, self._heads(array_BxHxLxS.shape[1]), self.queries)
        for axis, span in enumerate(spans):
            if array_BxHxLxS.shape[axis] > 1:
                array_BxHxLxS = span.read(array_BxHxLxS, axis)
        return array_BxHxLxS

    def _heads(self, count: int) -> Span:
        return self.heads or Span(0, count)

    def _at(self, tokens: Span, array: jax.Array) -> jax.Array:
        _, _, heads, size = array.shape
        return _block(array, self.rows, tokens, self._heads(heads), Span(0, size)).swapaxes(1, 2)

    def _entries(self, table: jax.Array, positions_BxL: jax.Array) -> tuple[jax.Array, ...]:
        positions = self.rows.read(positions_BxL, 0)[:, None]
        heads = self._heads(len(table)).indices[:, None, None]
        return heads, self.queries.read(positions)[..., None], self.keys.read(positions)[:, :, None]


def _block(array: jax.Array, *spans: Span) -> jax.Array:
    return jax.lax.dynamic_slice(array, *zip(*spans, strict=True))


def attend_whole(
    operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> jax.Array:
    """Computes one tile of everything, which is quickest for short inputs."""
    batch, _, length, _ = values.shape
    tile = Tile(Span(0, batch), Span(0, length), Span(0, length), mask)
    weights = masked_softmax(tile.logits(operands), tile.visible())
    return mix_values(weights if dropout is None else weights * dropout, values)
