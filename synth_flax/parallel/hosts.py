"""Starts JAX: joins the other hosts, tunes a CPU's allocator, and caches compiled programs."""

import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from synth_flax import files
from synth_flax.errors import UserError
from synth_flax.parallel.hardware import keep_freed_memory
from synth_flax.parallel.mesh import ParallelConfig

Item = TypeVar("Item")


def start_runtime(config: ParallelConfig) -> None:
    """Must come before anything else touches a device."""
    keep_freed_memory()
    if not jax.distributed.is_initialized():
        if config.detect_cluster or config.coordinator:
            _join_hosts(config)
        elif jax.process_count() > 1:
            raise UserError("this host is one of a pod's; set parallel.detect_cluster=true on each")
    # Only the lead host writes the cache, so on a pod it must be a folder that all of them see.
    default = files.cache_root() / "compiled" if jax.process_count() == 1 else "off"
    cache = config.compilation_cache or jax.config.values["jax_compilation_cache_dir"] or default
    if cache != "off":
        jax.config.update("jax_compilation_cache_dir", os.fspath(files.absolute(cache)))


def is_lead_host() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def with_progress(items: Sequence[Item], label: str) -> Iterable[Item]:
    """Shows a bar on the lead host, once the wait is long enough to notice."""
    return tqdm(items, label, delay=3, leave=False, disable=not is_lead_host())


def from_every_host(number: int) -> list[int]:
    """Each host's number, the lead's first. All of them must call it."""
    if jax.process_count() == 1:
        return [number]
    return multihost_utils.process_allgather(np.int32(number)).tolist()


def _join_hosts(config: ParallelConfig) -> None:
    address = config.coordinator
    on_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            address,
            config.num_processes,
            config.process_id,
            # JAX would probe for a cluster even when given an address, and bind every interface.
            cluster_detection_method=None if config.detect_cluster else "deactivate",
            coordinator_bind_address=address if on_loopback else None,
        )
    except ValueError as error:
        raise UserError(
            f"found no cluster to join ({error}); set parallel.coordinator, .num_processes and "
            ".process_id"
        ) from error
