"""Picks the cheapest exact way to apply described logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.sharding import PartitionSpec

from synth_flax import mesh_axes
from synth_flax.attention import flash
from synth_flax.attention.bands import Softmax, Tiling, attend_in_bands
from synth_flax.attention.derivatives import differentiable
from synth_flax.attention.local import as_band, attend_locally
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands, for_each_head, place, place_terms
from synth_flax.attention.tile_softmax import PerExampleSoftmax, SharedSoftmax
from synth_flax.attention.tiles import attend_whole

Kernel = Literal["auto", "xla", "pallas", "cudnn"]
# (operands, values, mask, dropout) -> output
Path = Callable[[Operands, jax.Array, Mask, Any], jax.Array]

# The queries of a tile, and the logits that its heads may add up to. A CPU wants tiles that stay
# in its cache, and an accelerator wants large ones.
CPU_BLOCK, CPU_TILE = 128, 2**20
ACCELERATOR_BLOCK, ACCELERATOR_TILE = 512, 2**25
CPU_LONG = 1024
# More bands skip more of the work above the diagonal, but take longer to compile.
MAX_BANDS = 4


def attend(
    logits: Logits,
    values_BxGxLxD: jax.Array,
    mask: Mask,
    dropout: jax.Array | None = None,
    kernel: Kernel = "auto",
) -> jax.Array:
    """Returns `(softmax(logits) * dropout) @ values`, and zeros for a query that sees no key.

    `dropout` is `[H, L, L]` or, if the mask has a window, a band with the sinks after it.
    """
    batch, groups, length, _ = values_BxGxLxD.shape
    if kernel == "auto":
        kernel = flash.default_kernel(length)
    local = logits.local
    if local and local.band is None and length <= (mask.window or 0) and dropout is None:
        # This window hides nothing, and the global paths hold only a tile at a time.
        logits = dataclasses.replace(logits, terms=local.terms, local=None)
        mask = dataclasses.replace(mask, window=None, sinks=0)
    is_shared = logits.ignores_input and mask.starts is None

    def run(
        operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
    ) -> jax.Array:
        fast = _fast_path(operands, values, mask, dropout, kernel, is_shared)
        if fast is None:
            return _attend_plainly(operands, values, mask, dropout)
        return differentiable(fast, _attend_plainly, (operands, values), (mask, dropout))

    arguments = (place(logits, length, mask.positions), values_BxGxLxD, mask, dropout)
    batch_axes = mesh_axes.usable_axes(mesh_axes.BATCH, batch)
    head_axes = mesh_axes.usable_axes((mesh_axes.TENSOR,), groups)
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
    in_specs, out_specs = jax.tree.map(spec, (arguments, values_BxGxLxD))
    return jax.shard_map(run, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*arguments)


def _fast_path(
    operands: Operands,
    values: jax.Array,
    mask: Mask,
    dropout: jax.Array | None,
    kernel: Kernel,
    is_shared: bool,
) -> Path | None:
    """None where the plain softmax of a short input is the quickest."""
    if mask.window is not None:
        product = _local_product(operands)
        fits = product and flash.is_plain_dot_product(product, dropout) and flash.fits_splash(mask)
        return _attend_with_splash if kernel == "pallas" and fits else _attend_in_windows
    tiling = _tiling(len(values), operands.num_heads, values.shape[2], mask.causal)
    if is_shared:
        return functools.partial(_attend_in_bands, SharedSoftmax, tiling)
    if operands.has_only_features and flash.is_plain_dot_product(operands, dropout):
        if kernel == "pallas":
            return lambda operands, values, mask, _: flash.attend_with_pallas(
                operands, values, mask
            )
        if kernel == "cudnn" and flash.fits_cudnn(operands, values, mask):
            return _attend_with_cudnn
    if values.shape[2] <= (CPU_BLOCK if _on_cpu() else ACCELERATOR_BLOCK):
        return None
    return functools.partial(_attend_in_bands, PerExampleSoftmax, tiling)


def _attend_plainly(
    operands: Operands, values: jax.Array, mask: Mask, dropout: jax.Array | None
) -> jax.Array:
    if mask.window is not None:
        return _attend_in_windows(operands, values, mask, dropout, plainly=True)
    return attend_whole(_with_band(operands, mask, values, plainly=True), values, mask, dropout)


def _attend_in_windows(
    operands: Operands,
    values: jax.Array,
    mask: Mask,
    dropout: jax.Array | None,
    plainly: bool = False,
) -> jax.Array:
    assert operands.local is not None
    return attend_locally(operands.local, operands.offsets, values, mask, dropout, plainly)


def _attend_in_bands(
    softmax: Softmax,
    tiling: Tiling,
    operands: Operands,
    values: jax.Array,
    mask: Mask,
    dropout: jax.Array | None,
) -> jax.Array:
    operands = _with_band(operands, mask, values, plainly=False)
    heads = operands.num_heads
    keys, values = jax.tree.map(lambda x: for_each_head(x, heads), (operands.keys, values))
    return attend_in_bands(operands._replace(keys=keys), values, mask, dropout, softmax, tiling)


def _attend_with_splash(operands: Operands, values: jax.Array, mask: Mask, _: None) -> jax.Array:
    product = _local_product(operands)
    assert product is not None
    return flash.attend_with_splash(product, values, mask)


def _attend_with_cudnn(operands: Operands, values: jax.Array, mask: Mask, _: None) -> jax.Array:
    with_cudnn = functools.partial(flash.attend_with_cudnn, operands, values, mask)
    if mask.valid is None:
        return with_cudnn()
    path = _fast_path(operands, values, mask, None, "xla", is_shared=False) or _attend_plainly
    with_xla = jax.checkpoint(lambda: path(operands, values, mask, None))
    padded_on_the_right = (mask.valid[:, :-1] >= mask.valid[:, 1:]).all()
    return jax.lax.cond(padded_on_the_right, with_cudnn, with_xla)


def _local_product(operands: Operands) -> Operands | None:
    """The features of windowed logits that consist of nothing else."""
    local = operands.local
    if local is None or local.band is not None or operands.offsets is not None:
        return None
    return Operands(*place_terms(local.terms, lambda query: query, lambda key: key))


def _with_band(operands: Operands, mask: Mask, values: jax.Array, plainly: bool) -> Operands:
    if operands.local is None:
        return operands
    return operands._replace(local=as_band(operands.local, mask, values.shape[2], plainly))


def _on_cpu() -> bool:
    return mesh_axes.target_platform() == "cpu"


def _tiling(batch: int, heads: int, length: int, causal: bool) -> Tiling:
    on_cpu = _on_cpu()
    queries, budget = (CPU_BLOCK, CPU_TILE) if on_cpu else (ACCELERATOR_BLOCK, ACCELERATOR_TILE)
    if on_cpu and length >= CPU_LONG:
        queries *= 2  # Fewer passes over the keys.
    fitting = max(budget // (batch * min(queries, length) * length), 1)
    together = max(count for count in range(1, min(heads, fitting) + 1) if heads % count == 0)
    return Tiling(together, queries, MAX_BANDS if causal else 1)
