"""`check`: tries the hosts, the plan, the workdir and the kernels, before a run depends on them."""

import contextlib
import dataclasses
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from synth_flax import mesh_axes
from synth_flax.config.run import Config
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.errors import UserError, explain
from synth_flax.parallel.agreement import failing_together, gather
from synth_flax.parallel.hosts import is_lead_host
from synth_flax.parallel.mesh import build_mesh, replicated
from synth_flax.runtime.devices import checked_mesh, require_same_config
from synth_flax.runtime.kernel_check import FLASH_KERNELS, KernelResult, check_kernels
from synth_flax.runtime.kernel_trials import ROWS, Trial, trials_for
from synth_flax.runtime.process import join_hosts
from synth_flax.runtime.records import model_record
from synth_flax.storage import files
from synth_flax.storage.checkpoints import CheckpointWriter, latest_checkpoint
from synth_flax.storage.folder import claimed
from synth_flax.synthesizers.local import DEFAULT_WINDOW
from synth_flax.synthesizers.registry import VARIANTS
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.training.plan import make_plan

NUMBERS_A_DEVICE = 1024
log = logging.getLogger(__name__)


class Finding(NamedTuple):
    subject: str
    passed: bool
    seconds: float | None
    detail: str


def check(config: Config, with_plan: bool) -> list[Finding]:
    """A fault is a finding and not an error, so that one command shows all of them."""
    join_hosts(config.parallel)
    findings = [_timed("hosts", lambda: _check_hosts(config))]
    if jax.process_count() > 1 and not findings[0].passed:
        return findings  # Hosts that disagree might not make the same calls from here on.
    if with_plan and findings[0].passed:
        findings.append(_timed("plan", lambda: _check_plan(config)))
    findings.append(_timed("workdir", lambda: _check_workdir(config)))

    model, flash = config.model, FLASH_KERNELS.get(mesh_axes.target_platform())
    own = trials_for(config)
    log.info(
        f"trying {ROWS} rows at a time with {model.num_heads} heads of {model.head_dim}, in "
        f"{model.dtype}: {'; '.join(dict.fromkeys(map(str, own)))}"
    )
    trials = own + _other_variants(config, {trial.variant for trial in own})
    results = check_kernels(trials, ["xla", flash] if flash else ["xla"])
    return findings + [_finding_of(result) for result in results]


def _other_variants(config: Config, used: set[str]) -> list[Trial]:
    """One trial for each variant that the config lacks, with a window that suits any of them."""
    window = min(*config.model.windows(config.architecture.sides[0]), DEFAULT_WINDOW)
    first = trials_for(config.with_model(window=window))[0]
    return [dataclasses.replace(first, variant=name) for name in VARIANTS if name not in used]


def _timed(subject: str, action: Callable[[], str]) -> Finding:
    started = time.perf_counter()
    try:
        with failing_together():
            detail = action()
    except Exception as error:  # The libraries below raise errors of many kinds.
        return Finding(subject, False, None, explain(error) or repr(error))
    return Finding(subject, True, time.perf_counter() - started, detail)


def _check_hosts(config: Config) -> str:
    require_same_config(config)
    mesh = build_mesh(config.parallel)
    numbers, expected = _numbers_on_every_device(mesh)
    total = jax.jit(jnp.sum, out_shardings=replicated(mesh))(numbers)
    if any(int(shard.data) != expected.sum() for shard in total.addressable_shards):
        raise UserError("a sum over all devices came out wrong")
    hosts = f"{jax.process_count()} host" + "s" * (jax.process_count() > 1)
    axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    return f"{mesh.size} × {mesh.devices.flat[0].device_kind} on {hosts}; {axes}"


def _check_plan(config: Config) -> str:
    """Only the data could tell the vocabulary's size, so the embedding has a single row."""
    make_plan(config, checked_mesh(config, training=True), vocab_size=1)
    return "the config can be trained on these devices"


def _check_workdir(config: Config) -> str:
    """Saves and restores a checkpoint as a run does, but in a new folder inside the workdir."""
    workdir, record = config.workdir, model_record(config, Vocabulary(ByteTokenizer(), ()), {})
    numbers, expected = _numbers_on_every_device(Mesh(jax.devices(), "devices"))
    with _scratch_folder(files.absolute(workdir)) as folder, claimed(os.fspath(folder), None):
        # A host that may not write says so here. In Orbax, it would leave the others waiting.
        with failing_together():
            (folder / f"host_{jax.process_index()}").write_bytes(b"written")
        with contextlib.closing(CheckpointWriter(folder, keep=1)) as writer:
            writer.save(1, record, variables={"numbers": numbers})
        if (saved := latest_checkpoint(folder)) is None:
            raise UserError(f"a checkpoint that was saved in {workdir} is not listed there")
        wanted = jax.ShapeDtypeStruct(numbers.shape, numbers.dtype, sharding=numbers.sharding)
        shards = saved.restore("variables", {"numbers": wanted})["numbers"].addressable_shards
        if not all(gather(all(np.array_equal(s.data, expected[s.index]) for s in shards))):
            raise UserError(f"a checkpoint that was saved in {workdir} came back changed")
    return f"saved and restored a checkpoint in {workdir}"


@contextlib.contextmanager
def _scratch_folder(workdir: files.Path) -> Iterator[files.Path]:
    """The folder is deleted afterwards, along with any parents that were made for it."""
    folder = workdir / gather(f"check-{secrets.token_hex(4)}")[0]
    made = folder.missing_parents()
    gather(None)  # Every host has looked before any makes a folder.
    try:
        yield folder
    finally:
        if is_lead_host():
            if folder.exists():
                folder.rmtree()
            for parent in made:
                with contextlib.suppress(OSError):  # A run may have started there meanwhile.
                    os.rmdir(parent)


def _numbers_on_every_device(mesh: Mesh) -> tuple[jax.Array, np.ndarray]:
    numbers = np.random.default_rng(0).integers(100, size=mesh.size * NUMBERS_A_DEVICE, dtype="i4")
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_callback(numbers.shape, sharding, numbers.__getitem__), numbers


def _finding_of(result: KernelResult) -> Finding:
    details = [result.fault] if result.fault else []
    if result.value_error is not None:
        details.append(
            f"error {result.value_error:.0e} in values, {result.gradient_error:.0e} in gradients"
        )
    subject = f"{result.variant}, {result.kernel}"
    return Finding(subject, not result.fault, result.seconds, "; ".join(details))
