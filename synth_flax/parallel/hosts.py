"""Starts JAX: joins the other hosts, and turns the compilation cache on."""

import os

import jax

from synth_flax import files
from synth_flax.errors import UserError
from synth_flax.parallel.config import ParallelConfig


def start_runtime(config: ParallelConfig) -> None:
    """Must come before anything else touches a device."""
    cache = config.compilation_cache or jax.config.values["jax_compilation_cache_dir"]
    if cache != "off":
        cache = files.absolute(cache or files.cache_root() / "compiled")
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache))
    if jax.distributed.is_initialized():
        return
    if config.detect_cluster or config.coordinator:
        _join_hosts(config)
    elif jax.process_count() > 1:
        raise UserError("this host is one of a pod's; set parallel.detect_cluster=true on each")


def _join_hosts(config: ParallelConfig) -> None:
    address = config.coordinator
    on_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]:"))
    jax.distributed.initialize(
        address,
        config.num_processes,
        config.process_id,
        # JAX would probe for a cluster even when given an address, and bind every interface.
        cluster_detection_method=None if config.detect_cluster else "deactivate",
        coordinator_bind_address=address if on_loopback else None,
    )


def is_lead_host() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0
