"""The stock flash kernels, for logits that are one plain dot product of features.

Keys and values may have fewer heads than queries: query head `h` then uses group `h // (H / G)`.
No kernel here copies a group for each of its heads.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from synth_flax import mesh_axes
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands

TPU_LANES = 128
TPU_BLOCKS = (128, 256, 512)
CUDNN_MAX_FEATURES = 128


def default_kernel(length: int) -> Literal["pallas", "xla"]:
    """What `auto` means. It means cuDNN only once `kernel_check.checked_kernel` has tried that."""
    on_tpu = mesh_axes.target_platform() == "tpu" and length >= TPU_LANES
    # Pallas refuses the precision `high`, so XLA runs whatever asks for more than the default.
    as_precise = jax.default_matmul_precision.value in (None, "default", "bfloat16")
    return "pallas" if on_tpu and as_precise and mesh_axes.devices_are_known() else "xla"


def is_plain_dot_product(operands: Operands, dropout: jax.Array | None) -> bool:
    """A table would be expanded to every example, and no kernel takes our dropout."""
    single_factor = [len(term) for term in operands.queries] == [1]
    return single_factor and operands.table is None and dropout is None


def fits_cudnn(operands: Operands, values: jax.Array, mask: Mask) -> bool:
    half_precision = values.dtype in (jnp.bfloat16, jnp.float16)
    narrow = _feature_count(operands, values) <= CUDNN_MAX_FEATURES
    return half_precision and narrow and mask.starts is None


def fits_splash(mask: Mask) -> bool:
    """The kernel's mask is fixed when it compiles, but the sinks of packed rows can be anywhere."""
    return not mask.sinks or mask.starts is None


def attend_with_pallas(operands: Operands, values: jax.Array, mask: Mask) -> jax.Array:
    """For a mask with no window. Groups go to the splash kernel, as this one takes none."""
    from jax.experimental.pallas.ops.tpu import flash_attention as flash  # Slow to import.

    if operands.keys[0][0].shape[1] < operands.queries[0][0].shape[1]:
        return attend_with_splash(operands, values, mask)
    features = _feature_count(operands, values)
    features = features if features <= TPU_LANES else _round_up(features, TPU_LANES)
    length = _round_up(values.shape[2], TPU_LANES)
    segments = _segments(mask, values, length)
    block = _block(length, TPU_BLOCKS[-1])
    kernel = functools.partial(
        flash.flash_attention,
        segment_ids=segments and flash.SegmentIds(*segments),
        causal=mask.causal,
        block_sizes=flash.BlockSizes(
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
        ),
    )
    return _run(kernel, operands, values, mask, length, features)


def attend_with_splash(operands: Operands, values: jax.Array, mask: Mask) -> jax.Array:
    """Skips the blocks that lie outside the mask's window and sinks. Needs `fits_splash`."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    features = _round_up(_feature_count(operands, values), TPU_LANES // 2)
    length = _round_up(values.shape[2], TPU_LANES)
    segments = _segments(mask, values, length)
    # A block that is much wider than the window is mostly masked.
    block = _block(length, max(mask.window or length, TPU_BLOCKS[1]))
    block_sizes = splash.BlockSizes(
        block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    seen = _splash_mask(length, mask.causal, mask.window, mask.sinks)

    def kernel(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        for_one_row = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([seen] * query.shape[1]), block_sizes=block_sizes
        )
        return jax.vmap(for_one_row)(query, key, value, segments and splash.SegmentIds(*segments))

    return _run(kernel, operands, values, mask, length, features)


def attend_with_cudnn(
    operands: Operands,
    values: jax.Array,
    mask: Mask,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """Needs the padding on the right: given a mask, cuDNN would expand it into a bias."""
    batch, _, length, _ = values.shape
    features = _round_up(_feature_count(operands, values), 8)
    even_length = _round_up(length, 2)  # The backward pass refuses an odd one.
    lengths = None
    if mask.valid is not None:
        lengths = jnp.maximum(mask.valid.sum(1, dtype=jnp.int32), 1)
    elif even_length > length and not mask.causal:
        lengths = jnp.full(batch, length, jnp.int32)

    def kernel(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(
            query.swapaxes(1, 2),
            key.swapaxes(1, 2),
            value.swapaxes(1, 2),
            scale=1.0,
            is_causal=mask.causal,
            key_value_seq_lengths=lengths,
            implementation=implementation,
        ).swapaxes(1, 2)

    return _run(kernel, operands, values, mask, even_length, features)


def _run(
    kernel: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    operands: Operands,
    values: jax.Array,
    mask: Mask,
    padded_length: int,
    features: int,
) -> jax.Array:
    """Pads queries, keys and values with zeros to the shape that a kernel wants, and runs it."""
    batch, groups, length, size = values.shape

    def pad(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, padded_length - length), (0, features - x.shape[3])))
        return jnp.broadcast_to(x, (batch, *x.shape[1:]))

    query, key, value = map(pad, (operands.queries[0][0], operands.keys[0][0], values))
    if key.shape[1] == groups:
        output = kernel(query, key, value)
    else:
        # Dense has keys for every head, and a kernel wants as many as there are values. So it
        # runs on the first head of every group, then on the second, and so on.
        sides = [
            jnp.moveaxis(x.reshape(batch, groups, -1, *x.shape[2:]), 2, 0) for x in (query, key)
        ]
        outputs = jax.lax.map(lambda pair: kernel(pair[0], pair[1], value), sides)
        output = jnp.moveaxis(outputs, 0, 2).reshape(query.shape)
    output, sees_a_key = output[:, :, :length, :size], mask.sees_a_key()
    return output if sees_a_key is None else jnp.where(sees_a_key[:, None, :, None], output, 0)


def _segments(
    mask: Mask, values: jax.Array, padded_length: int
) -> tuple[jax.Array, jax.Array] | None:
    """The segments of queries and of keys. A hidden key joins one that no query is in."""
    batch, _, length, _ = values.shape
    if mask.valid is None and padded_length == length:
        return None
    starts = jnp.zeros((batch, length), jnp.int32) if mask.starts is None else mask.starts
    of_keys = starts if mask.valid is None else jnp.where(mask.valid, starts, -1)
    padding = ((0, 0), (0, padded_length - length))
    return jnp.pad(starts, padding), jnp.pad(of_keys, padding, constant_values=-1)


@functools.cache  # Splash works out which blocks to skip once for each mask that it is given.
def _splash_mask(length: int, causal: bool, window: int | None, sinks: int) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    class WithSinks(splash.LocalMask):
        """Being a class of its own, it never equals a mask with other sinks."""

        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            in_window = self.mask_function

            def is_seen(queries: Any, keys: Any) -> Any:
                is_sink = (keys < sinks) & (keys <= queries) if causal else keys < sinks
                return in_window(queries, keys) | is_sink

            self.mask_function = is_seen

    shape = (length, length)
    if window is None:
        return splash.CausalMask(shape) if causal else splash.FullMask(shape)
    reach = (window - 1, 0 if causal else window - 1)
    return (WithSinks if sinks else splash.LocalMask)(shape, reach, 0)


def _block(length: int, at_most: int) -> int:
    return max(block for block in TPU_BLOCKS if length % block == 0 and block <= at_most)


def _feature_count(operands: Operands, values: jax.Array) -> int:
    return max(operands.queries[0][0].shape[-1], values.shape[-1])


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
