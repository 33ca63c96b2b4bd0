"""What training changes, and how it is created and restored straight into its shards."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh

from synth_flax.checkpoints.store import Checkpoint
from synth_flax.data.batching import collate
from synth_flax.data.encoding import Shape
from synth_flax.layers.layer_groups import is_stacked, regroup_layers
from synth_flax.models.network import Network, Variables
from synth_flax.models.parameters import Path, map_parameters, tensor_axis
from synth_flax.parallel.mesh import replicated, weight_sharding
from synth_flax.training.optimizer import Optimizer


@struct.dataclass
class TrainState:
    step: jax.Array
    variables: Variables
    optimizer: Any


def abstract_variables(network: Network, mesh: Mesh) -> Variables:
    """Shapes with their shardings. Nothing is allocated."""

    def place(path: Path, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return _placed(leaf, weight_sharding(mesh, leaf.shape, tensor_axis(path), is_stacked(path)))

    return map_parameters(place, jax.eval_shape(lambda: _initial_variables(network, 0)))


def abstract_state(network: Network, optimizer: Optimizer, mesh: Mesh) -> TrainState:
    def place(param: jax.ShapeDtypeStruct, state: Any) -> Any:
        def follow(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return _placed(leaf, param.sharding if leaf.shape == param.shape else replicated(mesh))

        return jax.tree.map(follow, state)

    variables = abstract_variables(network, mesh)
    params = variables["params"]
    step: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated(mesh))
    return TrainState(
        step, variables, jax.tree.map(place, params, jax.eval_shape(optimizer.init, params))
    )


def shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)


def create_state(
    network: Network, optimizer: Optimizer, seed: int, abstract: TrainState
) -> TrainState:
    create = functools.partial(_initial_variables, network, seed)
    return state_from(
        jax.jit(create, out_shardings=shardings(abstract.variables))(), optimizer, abstract
    )


def state_from(variables: Variables, optimizer: Optimizer, abstract: TrainState) -> TrainState:
    """The state at step 0, with a new optimizer."""
    step, optimizer_state = jax.jit(
        lambda params: (jnp.int32(0), optimizer.init(params)),
        out_shardings=shardings((abstract.step, abstract.optimizer)),
    )(variables["params"])
    return TrainState(step, variables, optimizer_state)


def restore_variables(checkpoint: Checkpoint, network: Network, mesh: Mesh) -> Variables:
    saved = abstract_variables(_as_saved(network, checkpoint), mesh)
    return _regrouped(checkpoint.restore("variables", saved), abstract_variables(network, mesh))


def restore_state(
    checkpoint: Checkpoint, network: Network, optimizer: Optimizer, mesh: Mesh
) -> TrainState:
    saved = abstract_state(_as_saved(network, checkpoint), optimizer, mesh).optimizer
    wanted = abstract_state(network, optimizer, mesh).optimizer
    step = jax.jit(lambda: jnp.int32(checkpoint.step), out_shardings=replicated(mesh))()
    optimizer_state = _regrouped(checkpoint.restore("optimizer", saved), wanted)
    return TrainState(step, restore_variables(checkpoint, network, mesh), optimizer_state)


def _initial_variables(network: Network, seed: int) -> Variables:
    return network.init(jax.random.key(seed), jax.tree.map(jnp.asarray, collate([[]], Shape(1, 1))))


def _placed(leaf: jax.ShapeDtypeStruct, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def _as_saved(network: Network, checkpoint: Checkpoint) -> Network:
    scan = checkpoint.record["config"]["model"]["scan"]
    return network.clone(config=dataclasses.replace(network.config, scan=scan))


def _regrouped(tree: Any, wanted: Any) -> Any:
    structure: object = jax.tree.structure(tree)
    if structure == jax.tree.structure(wanted):
        return tree
    return jax.jit(lambda tree: regroup_layers(tree, wanted), out_shardings=shardings(wanted))(tree)
