"""Runs a network one block at a time.

Blocks of one variant share a compiled program, so a deep network compiles as fast as a shallow one.
Call it under the mesh that the variables are on.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from synth_flax.layers.block import SOWN, Attention, Block, SharedInputs
from synth_flax.layers.config import Side
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.layers.stack import SKIPPED
from synth_flax.models.networks import Batch, Classifier, Network, Variables
from synth_flax.models.parameters import LayerAddress, Path, layer_addresses
from synth_flax.models.shapes import unscanned
from synth_flax.transfer.heads import Flat


class Pass(NamedTuple):
    """A batch on its way through a network.

    Attributes:
      streams: for each stack that has been entered, the output of its latest block.
      shared: what the blocks of the present stack are given.
    """

    batch: Batch
    streams: Mapping[Side, jax.Array] = {}
    shared: SharedInputs | None = None


class Layerwise:
    """It refers to the arrays of `variables`, whose layers must be unstacked, and copies none."""

    def __init__(self, network: Network, variables: Variables) -> None:
        self.network, self.layers = unscanned(network), layer_addresses(network)
        names = {(layer.side, f"layer_{layer.number}"): layer for layer in self.layers}
        self._blocks: dict[LayerAddress, Flat] = {layer: {} for layer in self.layers}
        outside = {}
        for path, array in flatten_dict(variables).items():
            if path[1:3] in names:
                self._blocks[names[path[1:3]]][path[0], *path[3:]] = array
            else:
                outside[path] = array
        self.outside = unflatten_dict(outside)

    def block(self, layer: LayerAddress) -> tuple[Block, Flat]:
        config = self.network.config
        variant, window, crossing = config.layer_kinds(layer.side)[layer.number]
        block = Block(config, layer.side, variant, window, cross_variant=crossing, parent=None)
        return block, self._blocks[layer]

    def attention(self, layer: LayerAddress) -> SynthesizerAttention:
        config = self.network.config
        arguments = config.attention_arguments(layer.side, layer.window(config))
        return SynthesizerAttention(layer.variant(config), **arguments, parent=None)

    def attention_weights(self, layer: LayerAddress) -> Flat:
        """By paths such as `("params", "value", "kernel")`."""
        block = self._blocks[layer]
        return {(path[0], *path[2:]): block[path] for path in block if path[1] == "attention"}

    def set_attention_weights(self, layer: LayerAddress, weights: Mapping[Path, Any]) -> None:
        """From the host. Each is spread over the devices as the one that it replaces is."""
        block = self._blocks[layer]
        for (collection, *inside), array in weights.items():
            old = block[collection, "attention", *inside]
            block[collection, "attention", *inside] = jax.make_array_from_callback(
                old.shape, old.sharding, array.astype(old.dtype).__getitem__
            )

    def entered(self, layer: LayerAddress, before: Pass) -> Pass:
        """A stack's first layer needs the tokens embedded, and a decoder's needs its memory."""
        if layer.side in before.streams:
            return before
        x, shared = _enter(self.network, layer.side, self.outside, before.batch, before.streams)
        return Pass(before.batch, {**before.streams, layer.side: x}, shared)

    def through(self, layer: LayerAddress, before: Pass) -> tuple[Pass, Attention]:
        batch, streams, shared = self.entered(layer, before)
        x, attention = _run_block(*self.block(layer), streams[layer.side], shared)
        return Pass(batch, {**streams, layer.side: x}, shared), attention

    def whole(self, batch: Batch) -> jax.Array:
        """`log_probs` after every layer."""
        now = Pass(batch)
        for layer in self.layers:
            now, _ = self.through(layer, now)
        return self.log_probs(now)

    def log_probs(self, ended: Pass) -> jax.Array:
        """`[B, P, V]`, at the batch's `places`, after the last block."""
        return _log_probs(self.network, self.outside, ended.batch, ended.streams)


def _around_blocks(network: Network, outside: Variables, ends: Mapping[Side, Any]) -> Variables:
    """With these variables, the network runs all but its blocks, whose results are `ends`."""
    return {**outside, SKIPPED: {side: {"result": ends.get(side)} for side in network.sides}}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _enter(
    network: Network, side: Side, outside: Variables, batch: Batch, ends: Mapping[Side, jax.Array]
) -> tuple[jax.Array, SharedInputs]:
    variables = _around_blocks(network, outside, ends)
    _, sown = network.apply(variables, batch, method="hidden", mutable=SOWN)
    return sown[SOWN][side]["entered"][0]


@functools.partial(jax.jit, static_argnums=0)
def _run_block(
    block: Block, weights: Flat, x: jax.Array, shared: SharedInputs
) -> tuple[jax.Array, Attention]:
    with block.config.matmul_precision():
        (x, _), sown = block.apply(unflatten_dict(weights), x, shared, mutable=SOWN)
    return x, sown[SOWN]["attended"][0]


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(
    network: Network, outside: Variables, batch: Batch, ends: Mapping[Side, jax.Array]
) -> jax.Array:
    variables = _around_blocks(network, outside, ends)
    with network.config.matmul_precision():
        if isinstance(network, Classifier):
            logits: Any = network.apply(variables, batch)
        else:
            readout: Any = network.apply(variables, batch, method="readout")
            x_BxPxW = jnp.take_along_axis(readout.x_BxLxW, batch["places"][..., None], axis=1)
            logits = readout._replace(x_BxLxW=x_BxPxW).logits()
    return jax.nn.log_softmax(logits)
