"""Products with a banded matrix, which is stored as its band, `[B, H, L, S]`.

The sequence is cut into blocks of about a window. A block of queries then meets two blocks of keys,
or three if it also looks ahead, and padding and reshaping turn its rows of the band into a matrix.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from synth_flax import mesh_axes
from synth_flax.attention.operands import matmul, pad_axis, skew, unskew

BLOCK_MULTIPLE = 8
# Up to this many keys a query, a CPU adds up shifted values faster than it multiplies blocks.
MOST_SHIFTS = 64


class Reach(NamedTuple):
    """How many keys before and after itself a query's window holds."""

    back: int
    ahead: int

    @classmethod
    def of(cls, window: int, length: int, causal: bool) -> "Reach":
        back = min(window, length) - 1
        return cls(back, 0 if causal else back)

    @property
    def span(self) -> int:
        return self.back + 1 + self.ahead

    @property
    def block(self) -> int:
        return -(-(self.back + 1) // BLOCK_MULTIPLE) * BLOCK_MULTIPLE

    @property
    def blocks_met(self) -> int:
        return 3 if self.ahead else 2

    def crop(self, band: jax.Array, window: int) -> jax.Array:
        """Our part of the band of a window that may be wider."""
        return band[..., window - 1 - self.back : window + self.ahead]


def band_dot(reach: Reach, plainly: bool, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """The band of `queries @ keys.T`, in float32, with zeros past the ends of the sequence."""
    return (_dot_on_cpu if _shifts(reach, plainly) else _dot)(reach, queries, keys)


def band_mix(reach: Reach, plainly: bool, band: jax.Array, values: jax.Array) -> jax.Array:
    """The banded matrix times the values, in float32."""
    band = jnp.broadcast_to(band, (*values.shape[:3], reach.span))
    if _shifts(reach, plainly):
        return _mix_on_cpu(reach, band, values.astype(jnp.float32))
    matrices = _as_matrices(reach, _blocks(reach, band.astype(values.dtype)))
    mixed = matmul("bhnqk,bhnkd->bhnqd", matrices, _stretches(reach, values))
    return _unblocked(mixed, values.shape[2])


def shared_band_mix(reach: Reach, row_HxS: jax.Array, values: jax.Array) -> jax.Array:
    """`band_mix` for a band whose rows are alike: one product a head, with every block in it."""
    rows = jnp.broadcast_to(row_HxS[:, None], (len(row_HxS), reach.block, reach.span))
    matrix = _as_matrices(reach, rows.astype(values.dtype))
    mixed = matmul("hqk,bhnkd->bhnqd", matrix, _stretches(reach, values))
    return _unblocked(mixed, values.shape[2])


def neighbours(reach: Reach, array_BxL: jax.Array) -> jax.Array:
    """`[B, L, S]`, the entries in each token's window, with zeros past the ends."""
    stretches = _stretches(reach, array_BxL[:, None, :, None]).swapaxes(3, 4)
    *outer, _, keys = stretches.shape
    matrices = jnp.broadcast_to(stretches, (*outer, reach.block, keys))
    return _as_band(reach, matrices, array_BxL.shape[1])[:, 0]


def _dot(reach: Reach, queries: jax.Array, keys: jax.Array) -> jax.Array:
    matrices = matmul("bhnqd,bhnkd->bhnqk", _blocks(reach, queries), _stretches(reach, keys))
    return _as_band(reach, matrices, queries.shape[2])


def _blocks(reach: Reach, array_BxHxLxD: jax.Array) -> jax.Array:
    padded = pad_axis(array_BxHxLxD, 2, 0, -array_BxHxLxD.shape[2] % reach.block)
    return padded.reshape(*padded.shape[:2], -1, reach.block, padded.shape[3])


def _unblocked(blocks: jax.Array, length: int) -> jax.Array:
    return blocks.reshape(*blocks.shape[:2], -1, blocks.shape[4])[:, :, :length]


def _with_margins(reach: Reach, array_BxHxLxD: jax.Array) -> jax.Array:
    """Whole blocks, with one of zeros before them and, if queries look ahead, one after them."""
    after = -array_BxHxLxD.shape[2] % reach.block + (reach.blocks_met - 2) * reach.block
    return pad_axis(array_BxHxLxD, 2, reach.block, after)


def _blocks_met(reach: Reach, with_margins: jax.Array) -> list[jax.Array]:
    blocks = _blocks(reach, with_margins)
    count = blocks.shape[2] - reach.blocks_met + 1
    return [blocks[:, :, first : first + count] for first in range(reach.blocks_met)]


def _stretches(reach: Reach, array_BxHxLxD: jax.Array) -> jax.Array:
    """For each block of queries, the keys that it meets."""
    return jnp.concatenate(_blocks_met(reach, _with_margins(reach, array_BxHxLxD)), axis=3)


def _as_matrices(reach: Reach, rows_QxS: jax.Array) -> jax.Array:
    after = (reach.blocks_met - 2) * reach.block - reach.ahead
    return skew(pad_axis(rows_QxS, -1, reach.block - reach.back, after))


def _as_band(reach: Reach, matrices: jax.Array, length: int) -> jax.Array:
    return _unblocked(reach.crop(unskew(matrices), reach.block + 1), length)


def _shifts(reach: Reach, plainly: bool) -> bool:
    return not plainly and mesh_axes.target_platform() == "cpu" and reach.span <= MOST_SHIFTS


def _fused_dot(reach: Reach, queries: jax.Array, keys: jax.Array) -> jax.Array:
    blocks, keys = _blocks(reach, queries), _held(_with_margins(reach, keys))
    products = [matmul("bhnqd,bhnkd->bhnqk", blocks, met) for met in _blocks_met(reach, keys)]
    # This changes no number. A CPU runs small products on one core unless a reduction follows.
    products = [jnp.minimum(each, each.max(-1, keepdims=True)) for each in products]
    return _as_band(reach, jnp.concatenate(products, axis=-1), queries.shape[2])


def _shifted_sum(reach: Reach, band: jax.Array, values: jax.Array) -> jax.Array:
    length, first = values.shape[2], reach.block - reach.back
    band, padded = _held(band), _held(_with_margins(reach, values))
    terms = (
        band[..., entry, None] * padded[:, :, first + entry : first + entry + length]
        for entry in range(reach.span)
    )
    return _held(functools.reduce(jnp.add, terms))


def _transposed_shifted_sum(reach: Reach, band: jax.Array, values: jax.Array) -> jax.Array:
    """Each key adds up the queries that have it in their window."""
    length = values.shape[2]
    band, values = (_held(pad_axis(x, 2, reach.ahead, reach.back)) for x in (band, values))
    terms = (
        band[:, :, shift : shift + length, -1 - shift, None] * values[:, :, shift : shift + length]
        for shift in range(reach.span)
    )
    return _held(functools.reduce(jnp.add, terms))


def _held(array: jax.Array) -> jax.Array:
    """Keeps the compiler from fusing a copy into a loop, which would repeat it for every shift."""
    return jax.lax.optimization_barrier(array)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix_on_cpu(reach: Reach, band: jax.Array, values: jax.Array) -> jax.Array:
    return _shifted_sum(reach, band, values)


def _mix_backward(reach: Reach, saved: tuple, d_output: jax.Array) -> tuple[jax.Array, jax.Array]:
    band, values = saved
    return _fused_dot(reach, d_output, values), _transposed_shifted_sum(reach, band, d_output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dot_on_cpu(reach: Reach, queries: jax.Array, keys: jax.Array) -> jax.Array:
    return _fused_dot(reach, queries, keys)


def _dot_backward(reach: Reach, saved: tuple, d_band: jax.Array) -> tuple[jax.Array, jax.Array]:
    queries, keys = saved
    d_queries = _shifted_sum(reach, d_band, keys).astype(queries.dtype)
    return d_queries, _transposed_shifted_sum(reach, d_band, queries).astype(keys.dtype)


_mix_on_cpu.defvjp(lambda reach, *arrays: (_shifted_sum(reach, *arrays), arrays), _mix_backward)
_dot_on_cpu.defvjp(lambda reach, *arrays: (_fused_dot(reach, *arrays), arrays), _dot_backward)
