"""A network's initial variables, and the sizes of those and of its caches without running it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from synth_flax.layers.head_groups import caches_in
from synth_flax.models.networks import Network, Variables


def unscanned(network: Network) -> Network:
    """The same network for unstacked variables, in which each layer is a plain call."""
    return network.clone(config=dataclasses.replace(network.config, scan=False, remat=False))


def initial_variables(network: Network, seed: int) -> Variables:
    token = jnp.zeros((1, 1), jnp.int32)
    batch = {"inputs": token, "source": token, "source_valid": token > 0}
    return network.init(jax.random.key(seed), batch)


def variable_shapes(network: Network) -> Variables:
    # JAX caches the trace, and forgets it when a variant is registered anew.
    return jax.jit(initial_variables, static_argnums=(0, 1)).eval_shape(network, 0)


def cache_bytes(network: Network, length: int | None = None) -> int:
    """What self-attention keeps to decode one example, by default of the greatest length."""
    return sum(cache_bytes_by_layer(network, length))


def cache_bytes_by_layer(network: Network, length: int | None = None) -> list[int]:
    if "decoder" not in network.sides:
        return []
    network, token = unscanned(network), jnp.ones((1, 1), jnp.int32)
    prefill = functools.partial(network.apply, slots=length, method="prefill")
    _, states = jax.eval_shape(prefill, variable_shapes(network), token, token > 0)
    layers = (caches_in(state.cache.attention) for state in states)
    return [size_in_bytes([(x.values, x.keys, x.inputs) for x in caches]) for caches in layers]


def size_in_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
