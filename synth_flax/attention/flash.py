"""The stock flash kernels, for logits that are one plain dot product of features."""

from typing import Literal

import jax
import jax.numpy as jnp

from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands

TPU_LANES = 128
CUDNN_MAX_FEATURES = 128


def is_plain_dot_product(operands: Operands, dropout: jax.Array | None) -> bool:
    """A table would be expanded to every example, and neither kernel takes our dropout."""
    single_factor = [len(term) for term in operands.queries] == [1]
    return single_factor and operands.table is None and dropout is None


def fits_cudnn(operands: Operands, values: jax.Array, mask: Mask) -> bool:
    half_precision = values.dtype in (jnp.bfloat16, jnp.float16)
    narrow = _feature_count(operands, values) <= CUDNN_MAX_FEATURES
    return half_precision and narrow and mask.starts is None


def attend_with_pallas(operands: Operands, values: jax.Array, mask: Mask) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import flash_attention as kernel  # Slow to import.

    batch, _, length, size = values.shape
    features = _feature_count(operands, values)
    features = features if features <= TPU_LANES else _round_up(features, TPU_LANES)
    padded_length = _round_up(length, TPU_LANES)
    segments = None
    if mask.valid is not None or padded_length > length:
        starts = jnp.zeros((batch, length), jnp.int32) if mask.starts is None else mask.starts
        # A hidden key joins a segment that no query is in.
        of_keys = starts if mask.valid is None else jnp.where(mask.valid, starts, -1)
        padding = ((0, 0), (0, padded_length - length))
        segments = kernel.SegmentIds(
            q=jnp.pad(starts, padding), kv=jnp.pad(of_keys, padding, constant_values=-1)
        )
    block = max(block for block in (128, 256, 512) if padded_length % block == 0)
    block_sizes = kernel.BlockSizes(
        block_b=1,
        block_q=block,
        block_k=block,
        block_k_major=block,
        block_q_dkv=block,
        block_k_dkv=block,
        block_q_major_dkv=block,
        block_k_major_dkv=block,
        block_q_dq=block,
        block_k_dq=block,
        block_k_major_dq=block,
    )
    output = kernel.flash_attention(
        *_equalise(operands, values, padded_length, features),
        segment_ids=segments,
        causal=mask.causal,
        block_sizes=block_sizes,
    )
    return _zero_unseeing(output[:, :, :length, :size], mask)


def attend_with_cudnn(
    operands: Operands,
    values: jax.Array,
    mask: Mask,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """Needs the padding on the right: given a mask, cuDNN would expand it into a bias."""
    _, _, length, size = values.shape
    features = _round_up(_feature_count(operands, values), 8)
    query, key, value = (x.swapaxes(1, 2) for x in _equalise(operands, values, length, features))
    lengths = None if mask.valid is None else jnp.maximum(mask.valid.sum(1, dtype=jnp.int32), 1)
    output = jax.nn.dot_product_attention(
        query,
        key,
        value,
        scale=1.0,
        is_causal=mask.causal,
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )
    return _zero_unseeing(output.swapaxes(1, 2)[..., :size], mask)


def _feature_count(operands: Operands, values: jax.Array) -> int:
    return max(operands.queries[0][0].shape[-1], values.shape[-1])


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _equalise(operands: Operands, values: jax.Array, length: int, features: int) -> list[jax.Array]:
    """Queries, keys and values in the one shape that the kernels want, filled with zeros."""

    def fill(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, length - x.shape[2]), (0, features - x.shape[3])))
        return jnp.broadcast_to(x, (values.shape[0], *x.shape[1:]))

    return [fill(x) for x in (operands.queries[0][0], operands.keys[0][0], values)]


def _zero_unseeing(output: jax.Array, mask: Mask) -> jax.Array:
    sees_a_key = mask.sees_a_key()
    return output if sees_a_key is None else jnp.where(sees_a_key[:, None, :, None], output, 0)
