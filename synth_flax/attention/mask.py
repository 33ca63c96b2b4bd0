"""Which keys a query sees, kept as structure so that shared logits stay shared."""

import functools

import jax
import jax.numpy as jnp
from flax import struct


@struct.dataclass
class Mask:
    """Which keys a query may see.

    Attributes:
        causal: whether later keys are hidden.
        valid: `[B, L]`, false at hidden keys.
        starts: in packed rows, `[B, L]`, the index at which each token's segment starts.
        window: if set, keys this far from the query or farther are hidden, unless they are sinks.
        sinks: how many tokens at the start of a segment no window hides.
    """

    causal: bool = struct.field(pytree_node=False)
    valid: jax.Array | None = None
    starts: jax.Array | None = None
    window: int | None = struct.field(pytree_node=False, default=None)
    sinks: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def create(
        cls, causal: bool, valid: jax.Array | None = None, segment_ids: jax.Array | None = None
    ) -> "Mask":
        valid = None if valid is None else jnp.asarray(valid, bool)
        if segment_ids is None:
            return cls(causal, valid)
        ids = jnp.asarray(segment_ids)
        begins = ids != jnp.roll(ids, 1, axis=1)
        starts = jax.lax.cummax(jnp.where(begins, jnp.arange(ids.shape[1]), 0), axis=1)
        return cls(causal, ids != 0 if valid is None else valid & (ids != 0), starts)

    @property
    def positions(self) -> jax.Array | None:
        """`[B, L]` in packed rows; otherwise None, for a position is then the index."""
        return None if self.starts is None else jnp.arange(self.starts.shape[1]) - self.starts

    def visible(self, rows: jax.Array, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """For the given indices, booleans that broadcast to `[rows, heads, queries, keys]`."""
        everything = jnp.ones((1, 1, 1, 1), bool)
        return functools.reduce(jnp.logical_and, self.conditions(rows, queries, keys), everything)

    def conditions(self, rows: jax.Array, queries: jax.Array, keys: jax.Array) -> list[jax.Array]:
        """The parts of `visible`, each no larger than it must be."""
        conditions = []
        if self.causal:
            conditions.append((keys <= queries[:, None])[None])
        if self.valid is not None:
            conditions.append(self.valid[rows[:, None], keys][:, None])
        if self.starts is not None:
            starts = self.starts[rows]
            conditions.append(starts[:, queries, None] == starts[:, None, keys])
        if self.window is not None:
            positions = keys[None] if self.starts is None else keys - self.starts[rows][:, keys]
            near = abs(keys - queries[:, None]) < self.window
            conditions.append(near | (positions < self.sinks)[:, None])
        return [condition[:, None] for condition in conditions]

    def sees_a_key(self) -> jax.Array | None:
        """`[B, L]`, false for queries whose every key is hidden; None if there can be none."""
        if self.valid is None:
            return None
        length = self.valid.shape[1]
        index, window = jnp.arange(length), self.window or length
        starts = jnp.zeros(self.valid.shape, int) if self.starts is None else self.starts

        def nearest_is_seen(keys: jax.Array, reach: int) -> jax.Array:
            before = jax.lax.cummax(jnp.where(keys, index, -1), axis=1)
            seen = (before >= starts) & (index - before < reach)
            if self.causal:
                return seen
            after = jax.lax.cummin(jnp.where(keys, index, length), 1, reverse=True)
            its_start = jax.lax.cummin(jnp.where(keys, starts, length), 1, reverse=True)
            return seen | ((its_start == starts) & (after - index < reach))

        sees = nearest_is_seen(self.valid, window)
        if self.sinks:
            sees |= nearest_is_seen(self.valid & (index - starts < self.sinks), length)
        return sees
