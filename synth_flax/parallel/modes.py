"""Runs one pure step function under `jit` over a mesh, or under `pmap`.

A step is `step(state, batch, axis_name) -> (state, metrics)`. Under `pmap` it sees one device's
rows, and must add up over `axis_name`; under `jit` it sees all of them, and `axis_name` is None.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from synth_flax.parallel.mesh import by_rows, global_batch, replicated

Step = Callable[..., tuple[Any, Any]]


class MeshMode:
    def __init__(self, step: Step, mesh: Mesh, state_shardings: Any) -> None:
        self.mesh = mesh
        self.jitted = jax.jit(
            step,
            in_shardings=(state_shardings, by_rows(mesh)),
            out_shardings=(state_shardings, replicated(mesh)),
            donate_argnums=0,
        )

    def put_batch(self, rows: Mapping[str, np.ndarray], batch_size: int) -> Any:
        return global_batch(self.mesh, rows, batch_size)

    def step(self, state: Any, batch: Any) -> tuple[Any, Any]:
        with jax.set_mesh(self.mesh):
            return self.jitted(state, batch)


class PmapMode:
    """Between steps the state is global, as on a mesh, so saving and scoring are the same."""

    def __init__(self, step: Step, mesh: Mesh, state_shardings: Any) -> None:
        self.mesh = mesh
        self.local_devices = mesh.local_mesh.size
        self.pmapped = jax.pmap(
            functools.partial(step, axis_name="devices"),
            "devices",
            in_axes=(None, 0),
            out_axes=None,
            donate_argnums=0,
        )

    def put_batch(self, rows: Mapping[str, np.ndarray], batch_size: int) -> Any:
        return {name: x.reshape(self.local_devices, -1, *x.shape[1:]) for name, x in rows.items()}

    def step(self, state: Any, batch: Any) -> tuple[Any, Any]:
        state, metrics = self.pmapped(_view(state, self.mesh.local_mesh), batch)
        return _view(state, self.mesh), metrics


def _view(tree: Any, mesh: Mesh) -> Any:
    """The same replicated buffers, as arrays on this host's devices or on everyone's."""
    sharding = replicated(mesh)

    def view(x: jax.Array) -> jax.Array:
        buffers = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, sharding, buffers)

    return jax.tree.map(view, tree)


MODES: dict[str, type[MeshMode] | type[PmapMode]] = {"mesh": MeshMode, "pmap": PmapMode}
