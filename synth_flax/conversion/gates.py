"""Learns how much each head needs its old attention, as in DuoAttention (Xiao et al., 2024).

A head with the gate g gives `g · old + (1 − g) · new`, and only the gates train. They learn
together, because of two heads that do the same work, either may go but not both.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, PartitionSpec

from synth_flax.conversion.fitting import OUTPUT_KERNEL
from synth_flax.conversion.layerwise import Layerwise, Pass
from synth_flax.conversion.request import Unit
from synth_flax.inference.predictor import require_finite
from synth_flax.layers.block import Block, SharedInputs
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.models.networks import Batch
from synth_flax.models.parameters import LayerAddress
from synth_flax.parallel.agreement import gather
from synth_flax.parallel.hosts import with_progress
from synth_flax.transfer.heads import Flat

FIRST_GATE, LEARNING_RATE = 0.8, 0.06
# What it costs to leave every gate open, in nats a target. The gates tell most when they end about
# half closed, and that takes a higher price if the new heads were fitted, as those lose more.
PENALTY, FITTED_PENALTY = 0.12, 0.35

# Takes a name, a tree shaped like the result, and a function to call if no result was saved.
Remembered = Callable[[str, Any, Callable[[], Any]], Any]
Gates = Mapping[LayerAddress, Any]


@dataclasses.dataclass(frozen=True)
class Gated:
    """The `unchanged` network, in which each of the `units` is mixed with its `converted` self.

    Gates are given as one array, with an entry for each unit.
    """

    teacher: Layerwise
    unchanged: Layerwise
    converted: Layerwise
    units: Sequence[Unit]
    mesh: Mesh

    def gradient(self, gates: np.ndarray, batch: Batch) -> np.ndarray:
        """Of the divergence from the teacher's predictions, as a weighted mean over the targets."""

        def divergence(by_layer: Gates) -> jax.Array:
            return _divergence(wanted, self._log_probs(by_layer, batch), batch)

        with jax.set_mesh(self.mesh):
            wanted = self.teacher.whole(batch)
            found = jax.device_get(jax.grad(divergence)(self._by_layer(gates)))
        return np.array([found[unit.layer][unit.head or 0] for unit in self.units])

    def perplexity(self, gates: np.ndarray | None, batches: Sequence[Batch]) -> float:
        """Without gates, it is the teacher's."""
        model = self.teacher.whole
        if gates is not None:
            model = functools.partial(self._log_probs, self._by_layer(gates))
        with jax.set_mesh(self.mesh):
            sums = jax.device_get([_loss_and_weight(model(batch), batch) for batch in batches])
        loss, weight = gather(np.sum(sums, 0).tolist())[0]
        require_finite("a converted model's loss", loss)
        return math.exp(min(loss / max(weight, 1), 80))

    def _by_layer(self, gates: np.ndarray) -> Gates:
        by_layer: dict[LayerAddress, list[float]] = {}
        for unit, gate in zip(self.units, gates, strict=True):
            by_layer.setdefault(unit.layer, []).append(gate)
        return {layer: np.array(own, np.float32) for layer, own in by_layer.items()}

    def _log_probs(self, gates: Gates, batch: Batch) -> jax.Array:
        old, new, now = self.unchanged, self.converted, Pass(batch)
        for layer in old.layers:
            if layer not in gates:
                now, _ = old.through(layer, now)
                continue
            now, (block, weights) = old.entered(layer, now), old.block(layer)
            arrays = weights, new.attention_weights(layer), gates[layer], now.streams[layer.side]
            x = _run_gated_block(block, new.attention(layer), *arrays, now.shared)
            now = now._replace(streams={**now.streams, layer.side: x})
        return old.log_probs(now)


def learn_gates(
    gated: Gated, batches: Sequence[Batch], is_fitted: bool, remembered: Remembered
) -> np.ndarray:
    """Takes a step on each batch, and returns each gate's mean over the steps.

    Later steps count for more. The mean still tells apart the gates that end at 0, or at 1.
    """
    model = gated.unchanged.network.config
    heads = model.num_kv_heads or model.num_heads
    sizes = np.array([heads if unit.head is None else 1 for unit in gated.units])
    prices = (FITTED_PENALTY if is_fitted else PENALTY) * sizes / sizes.sum()
    gates, adam = np.full(len(sizes), FIRST_GATE, np.float32), optax.adam(LEARNING_RATE)
    moments, history = adam.init(gates), []
    for number, batch in enumerate(with_progress(batches, "learning gates")):
        gradient = remembered(str(number), gates, functools.partial(gated.gradient, gates, batch))
        # Hosts may round differently, so all of them take the lead's figures.
        gradient = np.array(gather(gradient.tolist())[0])
        require_finite("the gradient of a gate", gradient)
        update, moments = adam.update(gradient + prices, moments)
        gates = np.clip(gates + np.asarray(update), 0, 1)
        history.append(gates)
    return np.average(history, axis=0, weights=np.arange(1, len(history) + 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(
    # The backward pass keeps only the results of matrix products, and so no copy of a weight.
    jax.checkpoint,
    static_argnums=(0, 1),
    policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
)
def _run_gated_block(
    block: Block,
    attention: SynthesizerAttention,
    old: Flat,
    new: Flat,
    gates: jax.Array,
    x: jax.Array,
    shared: SharedInputs,
) -> jax.Array:
    """The gates scale each head's rows of the two output projections, whose results are added."""
    gates = jax.lax.with_sharding_constraint(gates, PartitionSpec())
    gates_Hx1x1 = jnp.repeat(gates, attention.num_heads // len(gates))[:, None, None]
    old_kernel, bias = ("params", "attention", "output", "kernel"), ("params", "output", "bias")
    old = old | {old_kernel: gates_Hx1x1 * old[old_kernel]}
    new = new | {OUTPUT_KERNEL: (1 - gates_Hx1x1) * new[OUTPUT_KERNEL]}
    if bias in new:  # Both have the teacher's, which must count once.
        new[bias] = jnp.zeros_like(new[bias])

    def add_new_heads(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        found = call(*arguments, **keywords)
        if (context.module.name, context.method_name) != ("attention", "attend"):
            return found
        added: Any = attention.apply(unflatten_dict(new), *arguments, **keywords, method="attend")
        return found._replace(output=found.output + added.output)

    with block.config.matmul_precision(), nn.intercept_methods(add_new_heads):
        result: Any = block.apply(unflatten_dict(old), x, shared)
    return result[0]


@jax.jit
def _divergence(wanted_BxPxV: jax.Array, found_BxPxV: jax.Array, batch: Batch) -> jax.Array:
    each = (jnp.exp(wanted_BxPxV) * (wanted_BxPxV - found_BxPxV)).sum(-1)
    return (each * batch["compared"]).sum() / jnp.maximum(batch["compared"].sum(), 1)


@jax.jit
def _loss_and_weight(log_probs_BxPxV: jax.Array, batch: Batch) -> jax.Array:
    targets_BxP = jnp.take_along_axis(batch["targets"], batch["places"], axis=1)
    # A comparison, unlike a gather, is local where the vocabulary is sharded.
    is_target = targets_BxP[..., None] == jnp.arange(log_probs_BxPxV.shape[-1])
    losses, weights = -log_probs_BxPxV.sum(-1, where=is_target), batch["compared"]
    sums = jnp.stack([(losses * weights).sum(), weights.sum()])
    return jax.lax.with_sharding_constraint(sums, PartitionSpec())
