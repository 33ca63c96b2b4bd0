"""Compiles the real train step with the real TPU compiler, for a pod that is not there."""

import dataclasses
import math
import os
import re
import time
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from synth_flax.config.run import Config
from synth_flax.data.batching import collate
from synth_flax.errors import UserError
from synth_flax.experiment import parts
from synth_flax.models.flops import training_flops
from synth_flax.models.networks import Classifier, Network
from synth_flax.models.parameters import count_parameters
from synth_flax.parallel.hardware import CHIPS, GIB
from synth_flax.parallel.mesh import MeshMode, build_mesh, by_rows
from synth_flax.training.step import TrainState, abstract_state, shardings

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def plan_training(config: Config, topology: str) -> dict[str, Any]:
    """Reads no data: the batch has its longest shape, and the vocabulary its largest size."""
    devices = absent_devices(topology)
    # `pmap` needs real devices. It runs the program of a mesh that has only the data axis.
    mesh = build_mesh(config.parallel, devices)
    started = time.perf_counter()
    network, state, lowered = lower_train_step(config, mesh)
    state_bytes = sum(map(_bytes_per_device, jax.tree.leaves(state)))
    memory = _compile(lowered, state_bytes)
    flops = training_flops(network, config.train.batch_size, *config.limits)
    kind = devices[0].device_kind
    chip = CHIPS[kind]
    return {
        "chips": len(devices),
        "chip": kind,
        "mesh": ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items()),
        "parameters": count_parameters(state.variables["params"]),
        "flash_kernel": "tpu_custom_call" in lowered.as_text(),
        "teraflops_per_step": flops / 1e12,
        "seconds_per_step_at_peak": flops / (chip.peak_flops * len(devices)),
        "state_gib_per_chip": state_bytes / GIB,
        "memory_gib_per_chip": memory.needed / GIB,
        "chip_memory_gib": chip.memory // GIB,
        "fits": memory.compiled and memory.needed <= chip.memory,
        "compile_seconds": time.perf_counter() - started,
    }


def lower_train_step(config: Config, mesh: Mesh) -> tuple[Network, TrainState, jax.stages.Lowered]:
    """Allocates nothing, so the mesh's devices need not be there."""
    parts.check_mesh(config, mesh)
    classes = 2 if config.architecture is Classifier else 0
    step = parts.build_step(config, parts.largest_vocabulary(config), classes)
    state = abstract_state(step.network, step.optimizer, mesh)
    batch = {
        name: jax.ShapeDtypeStruct(
            (config.train.batch_size, row.shape[1]), row.dtype, sharding=by_rows(mesh)
        )
        for name, row in collate([[]], config.limits, config.data.packing).items()
    }
    with jax.set_mesh(mesh):
        lowered = MeshMode(step, mesh, shardings(state)).jitted.lower(state, batch)
    return step.network, state, lowered


@dataclasses.dataclass(frozen=True)
class _Memory:
    needed: float
    compiled: bool


def _compile(lowered: jax.stages.Lowered, state_bytes: int) -> _Memory:
    try:
        stats: Any = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        # The compiler refuses a program that does not fit, and says what it would have taken.
        used = re.search(r"(Used |temporaries \()([\d.]+)([KMGT])\b", str(error))
        if used and "hbm" in str(error).lower():
            held = 0 if used[1] == "Used " else state_bytes
            return _Memory(held + float(used[2]) * _UNITS[used[3]], compiled=False)
        if "RESOURCE_EXHAUSTED" in str(error):
            raise UserError(f"the step does not fit: {str(error).splitlines()[0][:300]}") from error
        raise
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return _Memory(held + stats.temp_size_in_bytes + stats.generated_code_size_in_bytes, True)


def _bytes_per_device(leaf: jax.ShapeDtypeStruct) -> int:
    return math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize


def absent_devices(topology: str) -> list[Any]:
    if find_spec("libtpu") is None:
        raise UserError('plan needs the TPU compiler: pip install ".[tpu]"')
    # Otherwise the TPU library asks the cloud's metadata server what machine this is.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    # Nor is a real TPU claimed, and several plans may run at once.
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    jax.config.update("jax_platforms", "cpu")
    try:
        devices: list[Any] = topologies.get_topology_desc(
            topology_name=topology, platform="tpu"
        ).devices
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"no TPU topology {topology!r} ({cause}); try v5e:4x4 or v5p:2x2x4"
        ) from error
    if devices[0].device_kind not in CHIPS:
        raise UserError(f"plan knows TPU v4, v5e, v5p and v6e, not {devices[0].device_kind}")
    return devices
