"""The mesh axes that layers know. Without such a mesh, nothing here has any effect."""

import math

import jax
from jax.sharding import PartitionSpec

DATA, FSDP, TENSOR = "data", "fsdp", "tensor"
BATCH = (DATA, FSDP)


def usable_axes(names: tuple[str, ...], size: int) -> tuple[str, ...] | None:
    """Those of `names` that the current mesh has, if together they divide `size`."""
    mesh = jax.sharding.get_abstract_mesh()
    present = tuple(name for name in names if name in mesh.auto_axes and mesh.shape[name] > 1)
    if present and size % math.prod(mesh.shape[name] for name in present) == 0:
        return present
    return None


def shard_activations(x_BxLxD: jax.Array, *, split_width: bool = False) -> jax.Array:
    """Pins activations to the batch axes, so that the compiler moves weights and not them."""
    batch = usable_axes(BATCH, x_BxLxD.shape[0])
    width = usable_axes((TENSOR,), x_BxLxD.shape[-1]) if split_width else None
    if batch is None and width is None:
        return x_BxLxD
    return jax.lax.with_sharding_constraint(x_BxLxD, PartitionSpec(batch, None, width))


def target_platform() -> str:
    """The platform being compiled for, which under `plan` is not this machine's."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    platform = jax.default_backend() if device is None else device.platform
    return "gpu" if platform in ("cuda", "rocm") else platform


def devices_are_known() -> bool:
    """Whether a layer can hand each device its share of the work, as a Pallas kernel needs.

    Without a mesh, a program that is being traced may yet be spread over several devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.device_count() == 1
    return mesh.are_all_axes_auto or mesh.are_all_axes_manual
