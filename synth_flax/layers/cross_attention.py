"""Attention from a decoder to its source, by dot products or with synthesized logits.

A decoder does not know its final length, so target position i is expected to align with source
position `i × model.length_ratio`, rounded. `random` and `dense` make a row of logits for a query,
with an entry for each offset of a key from that position. Two more entries are added to the
logits of the source's first and last tokens. No weight is tied to a length.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from synth_flax.attention.operands import matmul
from synth_flax.attention.tiles import masked_softmax
from synth_flax.layers.config import ModelConfig, parse_cross_variant
from synth_flax.mesh_axes import target_platform
from synth_flax.synthesizers.base import TABLE, HeadProjection
from synth_flax.synthesizers.linear import dot_general

# There are keys only if the variant has a dot product.
KeysAndValues = tuple[jax.Array | None, jax.Array]

# Offsets of up to NEAR have an entry each. Farther ones share entries, which double in width.
NEAR, FAR_ENTRIES = 16, 7
CENTRE = NEAR + FAR_ENTRIES
OFFSET_ENTRIES = 2 * CENTRE + 1
ENTRIES = OFFSET_ENTRIES + 2
# Patterns of the weights that each part's logits are proportional to.
LINEAR_IN = {
    "dot_product": ("query/*",),
    "random": (f"random/{TABLE}",),
    "dense": ("dense/kernel", f"dense/{TABLE}"),
}


@struct.dataclass
class Memory:
    """The encoder's output, `[B, K, W]`, and which of it each query sees, `[B, Q or 1, K]`."""

    encoded: jax.Array
    visible: jax.Array


def peak_at_alignment(_: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Logits that fall away from the expected position, steeply in the first head."""
    slopes = 2.0 ** (-4 * np.arange(shape[0]) / shape[0])
    by_offset = -slopes[:, None] * abs(np.arange(OFFSET_ENTRIES) - CENTRE)
    return jnp.asarray(np.pad(by_offset, ((0, 0), (0, ENTRIES - OFFSET_ENTRIES))), jnp.float32)


class RandomRows(nn.Module):
    """One trained row a head, `[H, 1, 1, ENTRIES]`."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x_BxQxW: jax.Array) -> jax.Array:
        table = self.param(TABLE, peak_at_alignment, (self.config.num_heads, ENTRIES))
        return table[:, None, None].astype(jnp.float32)


class DenseRows(nn.Module):
    """Each token predicts its own row, `W2 · relu(W1 x + b1) + b2`, as `[H, B, Q, ENTRIES]`."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x_BxQxW: jax.Array) -> jax.Array:
        heads, size = self.config.num_heads, self.config.head_dim
        project = HeadProjection(heads, size, True, self.config.dtype, name="hidden")
        hidden = nn.relu(project(x_BxQxW))
        initializer = nn.initializers.lecun_normal(batch_axis=(0,))
        kernel = self.param("kernel", initializer, (heads, size, ENTRIES))
        # b2 holds logits, so it starts and learns as Random's table does.
        table = self.param(TABLE, peak_at_alignment, (heads, ENTRIES))
        # Held to one plain product a head, as a CPU's compiler would otherwise transpose the rows.
        hold = jax.lax.optimization_barrier if target_platform() == "cpu" else jnp.asarray
        tokens = hold(hidden.swapaxes(0, 1).reshape(heads, -1, size))
        rows = hold(matmul("hnd,hde->hne", tokens, kernel.astype(tokens.dtype))) + table[:, None]
        return rows.reshape(heads, *x_BxQxW.shape[:2], ENTRIES)


_ROWS = {"random": RandomRows, "dense": DenseRows}


def logits_of_rows(
    rows_HxBxQxE: jax.Array, positions_BxQ: jax.Array, visible_BxQxK: jax.Array, ratio: float
) -> jax.Array:
    """Lays the rows onto the keys, as `[B, H, Q, K]`. Any B or Q that is given may be 1."""
    indices = jnp.arange(visible_BxQxK.shape[-1])
    keys = indices[None, None]
    if visible_BxQxK.shape[1] > 1:  # In packed rows, a source starts at the first key that is seen.
        keys -= visible_BxQxK.argmax(-1, keepdims=True)
    is_last = indices == jnp.where(visible_BxQxK, indices, 0).max(-1, keepdims=True)
    # Only one operation is inexact, so every compiled program rounds a tie the same way.
    halves = jnp.minimum(positions_BxQ * jnp.float32(2 * ratio), 2**30).astype(jnp.int32)
    offsets = keys - (halves[..., None] + 1) // 2
    far = sum(abs(offsets) > NEAR * 2**doublings for doublings in range(FAR_ENTRIES))
    entries = CENTRE + offsets.clip(-NEAR, NEAR) + jnp.sign(offsets) * far

    ends = jnp.broadcast_to(jnp.arange(OFFSET_ENTRIES, ENTRIES), (*entries.shape[:2], 2))
    found = _look_up(rows_HxBxQxE, jnp.concatenate([entries, ends], axis=-1))
    by_offset, first, last = jnp.split(found, [len(indices), len(indices) + 1], axis=-1)
    return by_offset + first * (keys == 0)[:, None] + last * is_last[:, None]


def _look_up(rows_HxBxQxE: jax.Array, entries_BxQxK: jax.Array) -> jax.Array:
    if target_platform() == "cpu":
        found = jnp.take_along_axis(rows_HxBxQxE, entries_BxQxK[None], axis=-1, mode="clip")
        return found.swapaxes(0, 1)
    # An accelerator is slow to gather, and slower to scatter the gradient.
    chosen = jax.nn.one_hot(entries_BxQxK, ENTRIES, dtype=jnp.float32)
    return jnp.einsum("hbqe,bqke->bhqk", rows_HxBxQxE, chosen, precision="highest")


class CrossAttention(nn.Module):
    config: ModelConfig
    variant: str = "dot_product"

    @nn.compact
    def __call__(
        self,
        x_BxLxW: jax.Array,
        memory: Memory,
        projected: KeysAndValues | None,
        deterministic: bool,
        positions_BxL: jax.Array | None = None,
    ) -> tuple[jax.Array, KeysAndValues]:
        """Also returns the memory's keys and values, so that decoding projects it only once.

        The positions are those of the tokens in their targets, by default their indices.
        """
        config, parts = self.config, parse_cross_variant(self.variant)
        if projected is None:
            keys = self._project("key", memory.encoded) if "dot_product" in parts else None
            projected = keys, self._project("value", memory.encoded)
        keys, values = projected
        # The beams of one example are queries of one memory, which is so never copied.
        x = x_BxLxW.reshape(len(values), -1, config.width)
        positions = jnp.arange(x_BxLxW.shape[1])[None] if positions_BxL is None else positions_BxL
        logits = self._logits(x, keys, positions.reshape(-1, x.shape[1]), memory.visible)
        weights = masked_softmax(logits, memory.visible[:, None])
        weights = nn.Dropout(config.attention_dropout, broadcast_dims=(0,))(weights, deterministic)
        mixed = matmul("bhqk,bhkd->bhqd", weights.astype(values.dtype), values)
        output = nn.DenseGeneral(
            config.width,
            (-2, -1),
            use_bias=config.use_bias,
            dtype=config.dtype,
            dot_general=dot_general,
            name="output",
        )
        return output(mixed.swapaxes(1, 2)).reshape(x_BxLxW.shape), projected

    @nn.nowrap
    def _logits(
        self, x: jax.Array, keys: jax.Array | None, positions: jax.Array, visible: jax.Array
    ) -> jax.Array:
        config, names = self.config, parse_cross_variant(self.variant)
        parts = {name: _ROWS[name](config, name=name)(x) for name in names if name in _ROWS}
        if keys is not None:
            queries = self._project("query", x)
            if config.scale_logits:
                queries *= config.head_dim**-0.5
            parts["dot_product"] = matmul("bhqd,bhkd->bhqk", queries, keys)
        if config.mixing == "learned" and len(names) > 1:
            alpha = jax.nn.softmax(self.param("mixing", nn.initializers.zeros, (len(names),)))
            parts = {name: parts[name] * weight for name, weight in zip(names, alpha, strict=True)}
        products = parts.pop("dot_product", None)
        if not parts:
            assert products is not None
            return products
        # A network that is only planned or timed has no data to measure the ratio from.
        rows, ratio = jnp.asarray(sum(parts.values())), config.length_ratio or 1.0
        synthesized = logits_of_rows(rows, positions, visible, ratio)
        return synthesized if products is None else synthesized + products

    @nn.nowrap
    def _project(self, name: str, x: jax.Array) -> jax.Array:
        config = self.config
        heads, size = config.num_heads, config.head_dim
        return HeadProjection(heads, size, config.use_bias, config.dtype, name=name)(x)
