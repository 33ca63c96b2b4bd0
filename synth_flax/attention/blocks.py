"""Exact attention a tile at a time, in plain XLA.

The softmax is accumulated across tiles, and the backward pass recomputes each one, so memory is
linear in the length. Tiles above the diagonal or in the padding are skipped.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands, feature_logits, matmul
from synth_flax.attention.tiles import HIDDEN, Span, Tile, Window, exp_below_peak, hide

Carry = TypeVar("Carry")


class Tiling(NamedTuple):
    """A tile holds `examples` examples, and at most `tokens` queries and keys."""

    examples: int
    tokens: int


class _Softmax(NamedTuple):
    """For each query: its weighted values, its largest logit, and `sum(exp(logit - peak))`."""

    output: jax.Array
    peak: jax.Array
    total: jax.Array


def attend_in_blocks(
    operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None, tiling: Tiling
) -> jax.Array:
    batch, _, length, _ = values.shape
    blocks = -(-length // tiling.tokens)
    tokens = -(-length // blocks)
    extra = blocks * tokens - length

    def pad(tree: Carry, *axes: int) -> Carry:
        def pad_array(array: jax.Array) -> jax.Array:
            return jnp.pad(array, [(0, extra * (axis in axes)) for axis in range(array.ndim)])

        return jax.tree.map(pad_array, tree)

    if extra:
        valid = jnp.ones((batch, length), bool) if mask.valid is None else mask.valid
        mask = pad(Mask(mask.causal, valid, mask.starts), 1)
        queries, keys, values = pad((operands.queries, operands.keys, values), 2)
        table, dropout = pad((operands.table, dropout), 1, 2)
        operands = Operands(queries, keys, table)
    return _attend(Tiling(tiling.examples, tokens), operands, values, mask, dropout)[:, :, :length]


def _fold_queries(
    tiling: Tiling, values: jax.Array, visit: Callable[[Window, Carry], Carry], carry: Carry
) -> Carry:
    groups, blocks = values.shape[0] // tiling.examples, values.shape[2] // tiling.tokens

    def body(index: jax.Array, carry: Carry) -> Carry:
        rows = Span(index // blocks * tiling.examples, tiling.examples)
        return visit(Window(rows, Span(index % blocks * tiling.tokens, tiling.tokens)), carry)

    return jax.lax.fori_loop(0, groups * blocks, body, carry)


def _fold_keys(
    window: Window, mask: Mask, length: int, visit: Callable[[Tile, Carry], Carry], carry: Carry
) -> Carry:
    start, size = window.tokens

    def body(index: jax.Array, carry: Carry) -> Carry:
        return visit(Tile(window.rows, window.tokens, Span(index * size, size), mask), carry)

    stop = start + size if mask.causal else length
    if mask.valid is not None:
        seen = mask.valid[window.rows.indices].any(0)
        stop = jnp.minimum(stop, jnp.where(seen, jnp.arange(length) + 1, 0).max())
    return jax.lax.fori_loop(0, -(-stop // size), body, carry)


def _dropped(weights: jax.Array, tile: Tile, dropout: jax.Array | None) -> jax.Array:
    return weights if dropout is None else weights * tile.crop(dropout)


def _softmax(
    tiling: Tiling, operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> _Softmax:
    def empty(shape: tuple[int, ...], dtype: jnp.dtype) -> _Softmax:
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return _Softmax(jnp.zeros(shape, dtype), column + HIDDEN, column)

    def add_tile(tile: Tile, seen: _Softmax) -> _Softmax:
        logits = hide(tile.logits(operands), tile.visible())
        peak = jnp.maximum(seen.peak, logits.max(-1, keepdims=True))
        exponentials, decay = exp_below_peak(logits, peak), jnp.exp(seen.peak - peak)
        weights = _dropped(exponentials, tile, dropout).astype(values.dtype)
        output = matmul("bhqk,bhkd->bhqd", weights, tile.key_window.read(values))
        total = exponentials.sum(-1, keepdims=True)
        return _Softmax(seen.output * decay + output, peak, seen.total * decay + total)

    def add_queries(window: Window, result: _Softmax) -> _Softmax:
        start = empty(window.read(values).shape, jnp.dtype(jnp.float32))
        seen = _fold_keys(window, mask, values.shape[2], add_tile, start)
        total = jnp.where(seen.total == 0, 1, seen.total)
        return jax.tree.map(window.write, result, _Softmax(seen.output / total, seen.peak, total))

    return _fold_queries(tiling, values, add_queries, empty(values.shape, values.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    tiling: Tiling, operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> jax.Array:
    return _softmax(tiling, operands, values, mask, dropout).output


_Saved = tuple[Operands, jax.Array, Mask, jax.Array | None, _Softmax]
_Gradients = tuple[Operands, jax.Array]


def _forward(
    tiling: Tiling, operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> tuple[jax.Array, _Saved]:
    softmax = _softmax(tiling, operands, values, mask, dropout)
    return softmax.output, (operands, values, mask, dropout, softmax)


def _backward(
    tiling: Tiling, saved: _Saved, d_output: jax.Array
) -> tuple[Operands, jax.Array, None, None]:
    operands, values, mask, dropout, softmax = saved

    def add_queries(window: Window, gradients: _Gradients) -> _Gradients:
        output, peak, total = jax.tree.map(window.read, softmax)
        d_block = window.read(d_output)
        d_mean = (d_block.astype(jnp.float32) * output).sum(-1, keepdims=True)

        def add_tile(tile: Tile, gradients: _Gradients) -> _Gradients:
            (d_queries, d_keys, d_table), d_values = gradients
            features, pull_back = jax.vjp(feature_logits, *tile.features(operands))
            logits = hide(tile.with_table(features, operands.table), tile.visible())
            weights = exp_below_peak(logits, peak) * (1 / total)
            kept = _dropped(weights, tile, dropout).astype(values.dtype)
            d_weights = matmul("bhqd,bhkd->bhqk", d_block, tile.key_window.read(values))
            d_logits = weights * (_dropped(d_weights, tile, dropout) - d_mean)
            d_query, d_key = pull_back(_sum_to(d_logits, features.shape))
            d_operands = Operands(
                jax.tree.map(tile.query_window.add, d_queries, d_query),
                jax.tree.map(tile.key_window.add, d_keys, d_key),
                None if d_table is None else tile.add_to_table(d_table, d_logits),
            )
            d_value = matmul("bhqk,bhqd->bhkd", kept, d_block)
            return d_operands, tile.key_window.add(d_values, d_value)

        return _fold_keys(window, mask, values.shape[2], add_tile, gradients)

    inputs = (operands, values)
    zeros = jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), inputs)
    sums = _fold_queries(tiling, values, add_queries, zeros)
    d_operands, d_values = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, inputs)
    return d_operands, d_values, None, None


def _sum_to(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return array.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


_attend.defvjp(_forward, _backward)
