"""Attention whose logits are the same for the whole batch.

One softmax serves every example, and one matrix product a head applies it, with the batch folded
into the columns. Padding keeps that shape: with `E = exp(logits - row maximum)`, the output is
`E @ (valid * V) / (E @ valid)`. Where a hidden key leads by so much that the divisor underflows,
that example and head alone are redone in blocks.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from synth_flax.attention.blocks import Tiling, attend_in_blocks
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands, feature_logits, matmul

Carry = TypeVar("Carry")

# Causal queries go in bands, each of which stops at its last key. More bands skip more work,
# but copy more and take longer to compile.
MAX_BANDS = 4
MIN_BAND = 128


def attend_shared(
    operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> jax.Array:
    table = feature_logits(operands.queries, operands.keys)[0]
    if operands.table is not None:
        table += operands.table
    if mask.valid is not None:
        values = jnp.where(mask.valid[:, None, :, None], values, 0)

    def attend_head(head: tuple[jax.Array, jax.Array, jax.Array | None]) -> jax.Array:
        return _attend(head[0], head[1], mask, head[2])

    # Head by head, the scratch arrays are those of one head.
    output = jax.lax.map(attend_head, (table, values.transpose(1, 2, 0, 3), dropout))
    return output.transpose(2, 0, 1, 3)


class _Saved(NamedTuple):
    table: jax.Array
    values_KxBxD: jax.Array
    mask: Mask
    dropout: jax.Array | None
    output_QxBxD: jax.Array
    scales_QxB: jax.Array
    underflowed_B: jax.Array | None


@jax.custom_vjp
def _attend(
    table: jax.Array, values_KxBxD: jax.Array, mask: Mask, dropout: jax.Array | None
) -> jax.Array:
    return _forward(table, values_KxBxD, mask, dropout)[0]


def _forward(
    table: jax.Array, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> tuple[jax.Array, _Saved]:
    exponentials = _exponentials(table, mask.causal)
    scales, underflowed = _scales(exponentials.astype(values.dtype), mask)
    weights = (exponentials if dropout is None else exponentials * dropout).astype(values.dtype)
    sums = [
        matmul("qk,kbd->qbd", weights[band, : band.stop], values[: band.stop])
        for band in _bands(len(table), mask.causal)
    ]
    output = (jnp.concatenate(sums) * scales[..., None]).astype(values.dtype)

    def redo(row: jax.Array, output: jax.Array) -> jax.Array:
        return output.at[:, row].set(_one_example(mask, row, dropout, table, values[:, row]))

    output = _for_each(underflowed, redo, output)
    return output, _Saved(table, values, mask, dropout, output, scales, underflowed)


def _backward(saved: _Saved, d_output: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    table, values, mask, dropout, output, scales, underflowed = saved
    length = len(table)
    exponentials = _exponentials(table, mask.causal)
    weights = (exponentials if dropout is None else exponentials * dropout).astype(values.dtype)
    d_sums = (d_output * scales[..., None]).astype(values.dtype)
    d_weights, d_values = [], []
    for band in _bands(length, mask.causal):
        part = matmul("qbd,kbd->qk", d_sums[band], values[: band.stop])
        d_weights.append(jnp.pad(part, ((0, 0), (0, length - band.stop))))
        later = slice(band.start, length)
        d_values.append(matmul("qk,qbd->kbd", weights[later, band], d_sums[later]))
    d_exponentials = jnp.concatenate(d_weights) * (1 if dropout is None else dropout)
    d_totals_QxB = -(d_sums.astype(jnp.float32) * output).sum(-1)
    if mask.valid is None:
        d_exponentials += d_totals_QxB.sum(-1, keepdims=True)
    else:
        d_exponentials += matmul("qb,bk->qk", d_totals_QxB, mask.valid.astype(jnp.float32))

    def redo(row: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        attend_row = functools.partial(_one_example, mask, row, dropout)
        d_table, d_row = jax.vjp(attend_row, table, values[:, row])[1](d_output[:, row])
        return sums[0] + d_table, sums[1].at[:, row].set(d_row)

    sums = (d_exponentials * exponentials, jnp.concatenate(d_values).astype(values.dtype))
    return *_for_each(underflowed, redo, sums), None, None


_attend.defvjp(_forward, _backward)


def _bands(length: int, causal: bool) -> list[slice]:
    size = max(MIN_BAND, -(-length // MAX_BANDS)) if causal else length
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _exponentials(table: jax.Array, causal: bool) -> jax.Array:
    if causal:
        table = jnp.where(jnp.tri(len(table), dtype=bool), table, -jnp.inf)
    return jnp.exp(table - table.max(-1, keepdims=True))


def _scales(exponentials: jax.Array, mask: Mask) -> tuple[jax.Array, jax.Array | None]:
    """One over each divisor, `[Q, B or 1]`; and the examples left at zero, to be redone."""
    sees_a_key = mask.sees_a_key()
    if mask.valid is None or sees_a_key is None:
        return 1 / exponentials.sum(-1, keepdims=True, dtype=jnp.float32), None
    totals = matmul("qk,bk->qb", exponentials, mask.valid.astype(exponentials.dtype))
    # Well above the smallest number, so that the smaller terms of the sum are exact too.
    too_small = totals < float(jnp.finfo(exponentials.dtype).tiny) ** (1 / 3)
    underflowed = (too_small & sees_a_key.T).any(axis=0)
    return jnp.where(too_small | underflowed, 0, 1 / totals), underflowed


def _for_each(
    chosen_B: jax.Array | None, visit: Callable[[jax.Array, Carry], Carry], carry: Carry
) -> Carry:
    """A loop, which unlike a branch costs no copy of `carry` when no example is chosen."""
    if chosen_B is None:
        return carry
    (rows,) = jnp.nonzero(chosen_B, size=chosen_B.size)
    return jax.lax.fori_loop(0, chosen_B.sum(), lambda i, carry: visit(rows[i], carry), carry)


def _one_example(
    mask: Mask, row: jax.Array, dropout: jax.Array | None, table: jax.Array, values: jax.Array
) -> jax.Array:
    own_mask = jax.tree.map(lambda array: array[row][None], mask)
    operands, tiling = Operands((), (), table[None]), Tiling(examples=1, tokens=MIN_BAND)
    dropout = None if dropout is None else dropout[None]
    return attend_in_blocks(operands, values[None, None], own_mask, dropout, tiling)[0, 0]
