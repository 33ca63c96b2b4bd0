"""Picks the cheapest exact way to apply described logits."""

import functools
from typing import Literal

import jax
from jax.sharding import PartitionSpec

from synth_flax import mesh_axes
from synth_flax.attention import flash
from synth_flax.attention.bands import Tiling, attend_in_bands
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands, place
from synth_flax.attention.tile_softmax import PerExampleSoftmax, SharedSoftmax
from synth_flax.attention.tiles import attend_whole

Kernel = Literal["auto", "xla", "pallas", "cudnn"]

# The queries of a tile, and the logits that its heads may add up to. A CPU wants tiles that stay
# in its cache, and an accelerator wants large ones.
CPU_BLOCK, CPU_TILE = 128, 2**20
ACCELERATOR_BLOCK, ACCELERATOR_TILE = 512, 2**25
CPU_LONG = 1024
# More bands skip more of the work above the diagonal, but take longer to compile.
MAX_BANDS = 4


def attend(
    logits: Logits,
    values_BxHxLxD: jax.Array,
    mask: Mask,
    dropout_HxLxL: jax.Array | None = None,
    kernel: Kernel = "auto",
) -> jax.Array:
    """Returns `(softmax(logits) * dropout) @ values`, and zeros for a query that sees no key."""
    batch, heads, length, _ = values_BxHxLxD.shape
    platform = mesh_axes.target_platform()
    if kernel == "auto":
        kernel = flash.default_kernel(length)
    if logits.ignores_input and mask.starts is None:
        run = functools.partial(_attend_shared, on_cpu=platform == "cpu")
    else:
        run = functools.partial(_attend_per_example, kernel=kernel, on_cpu=platform == "cpu")
    arguments = (place(logits, length, mask.positions), values_BxHxLxD, mask, dropout_HxLxL)

    batch_axes = mesh_axes.usable_axes(mesh_axes.BATCH, batch)
    head_axes = mesh_axes.usable_axes((mesh_axes.TENSOR,), heads)
    # Pallas must be inside `shard_map` even if no axis divides the work, which all then repeat.
    needs_shard_map = kernel == "pallas" and jax.sharding.get_abstract_mesh().auto_axes
    if batch_axes is None and head_axes is None and not needs_shard_map:
        return run(*arguments)

    def spec(array: jax.Array) -> PartitionSpec:
        rows = batch_axes if array.shape[0] == batch else None
        by_rank = {2: (rows,), 3: (head_axes,), 4: (rows, head_axes)}
        return PartitionSpec(*by_rank[array.ndim])

    # The compiler can partition neither a flash kernel nor a loop over examples, so each device
    # is handed its own examples and heads.
    in_specs, out_specs = jax.tree.map(spec, (arguments, values_BxHxLxD))
    return jax.shard_map(run, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*arguments)


def _attend_shared(
    operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None, *, on_cpu: bool
) -> jax.Array:
    tiling = _tiling(values, mask, on_cpu)
    return attend_in_bands(operands, values, mask, dropout, SharedSoftmax, tiling)


def _attend_per_example(
    operands: Operands,
    values: jax.Array,
    mask: Mask,
    dropout: jax.Array | None,
    *,
    kernel: Kernel,
    on_cpu: bool,
) -> jax.Array:
    def with_xla() -> jax.Array:
        if values.shape[2] <= (CPU_BLOCK if on_cpu else ACCELERATOR_BLOCK):
            return attend_whole(operands, values, mask, dropout)
        tiling = _tiling(values, mask, on_cpu)
        return attend_in_bands(operands, values, mask, dropout, PerExampleSoftmax, tiling)

    if kernel == "xla" or not flash.is_plain_dot_product(operands, dropout):
        return with_xla()
    if kernel == "pallas":
        return flash.attend_with_pallas(operands, values, mask)
    if not flash.fits_cudnn(operands, values, mask):
        return with_xla()
    with_cudnn = functools.partial(flash.attend_with_cudnn, operands, values, mask)
    if mask.valid is None:
        return with_cudnn()
    padded_on_the_right = (mask.valid[:, :-1] >= mask.valid[:, 1:]).all()
    return jax.lax.cond(padded_on_the_right, with_cudnn, jax.checkpoint(with_xla))


def _tiling(values: jax.Array, mask: Mask, on_cpu: bool) -> Tiling:
    batch, heads, length, _ = values.shape
    queries, budget = (CPU_BLOCK, CPU_TILE) if on_cpu else (ACCELERATOR_BLOCK, ACCELERATOR_TILE)
    if on_cpu and length >= CPU_LONG:
        queries *= 2  # Fewer passes over the keys.
    fitting = max(budget // (batch * min(queries, length) * length), 1)
    together = max(count for count in range(1, min(heads, fitting) + 1) if heads % count == 0)
    return Tiling(together, queries, MAX_BANDS if mask.causal else 1)
