"""Holds the attention kernels to spelled-out attention on the hardware at hand, and times them."""

import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from synth_flax import mesh_axes
from synth_flax.attention import attend as kernels
from synth_flax.attention.explicit import attention_weights
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.config.run import Config
from synth_flax.layers.config import ModelConfig
from synth_flax.parallel.agreement import gather
from synth_flax.synthesizers.registry import Mixture

FLASH_KERNELS: dict[str, kernels.Kernel] = {"tpu": "pallas", "gpu": "cudnn"}
MASKS = ("causal", "padded", "packed")
ROWS = 2
TIMED_RUNS = 3
# Errors are relative to the reference's norm. Rounding to bfloat16 leaves about 0.005, and an
# accelerator rounds the operands of float32 products too.
FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 1e-4, 0.03
log = logging.getLogger(__name__)


class KernelResult(NamedTuple):
    """The errors are the largest under any mask. `seconds` is of a forward and backward pass."""

    variant: str
    kernel: str
    fault: str | None
    value_error: float | None = None
    gradient_error: float | None = None
    seconds: float | None = None


def with_checked_kernel(config: Config) -> Config:
    """Settles `model.kernel=auto` on an accelerator, by trying its flash kernel on every host."""
    model, flash = config.model, FLASH_KERNELS.get(mesh_axes.target_platform())
    if model.kernel != "auto" or not flash or (flash == "cudnn" and model.dtype == "float32"):
        return config
    variants = {variant for side in config.architecture.sides for variant in model.variants(side)}
    if config.distill.teacher:
        variants.add("dot_product")
    results = check_kernels(model, sorted(variants), [flash])
    if fault := next((result for result in results if result.fault), None):
        log.warning(
            f"the {flash} kernel failed its check for {fault.variant} ({fault.fault}), so XLA's "
            "slower attention is used; synth-flax check shows more"
        )
        return dataclasses.replace(config, model=dataclasses.replace(model, kernel="xla"))
    if flash == "pallas" or not results:
        return config  # On a TPU, `auto` itself takes Pallas for inputs that are long enough.
    log.info(f"the {flash} kernel passed its check, and is used wherever it fits")
    return dataclasses.replace(config, model=dataclasses.replace(model, kernel=flash))


def check_kernels(
    model: ModelConfig, variants: Sequence[str], names: Sequence[kernels.Kernel]
) -> list[KernelResult]:
    """A result for each variant and each kernel that takes it. All hosts get the same results."""
    results = []
    with ThreadPoolExecutor() as pool:  # Compiling takes most of the time, and frees the GIL.
        trials = {v: [_Trial(model, v, mask) for mask in MASKS] for v in variants}
        programs = {
            (variant, name): [pool.submit(trial.compile, name) for trial in trials[variant]]
            for variant, name in itertools.product(variants, names)
        }
    for (variant, name), compiled in programs.items():
        try:
            results.append(_judge(name, trials[variant], compiled))
        except Exception as error:  # A kernel can fail in any way on hardware that is new to it.
            cause = str(error).strip().partition("\n")[0][:200]
            results.append(KernelResult(variant, name, f"{type(error).__name__}: {cause}"))
    return [worst for each in zip(*gather(results), strict=True) if (worst := _worst(each))]


def trial_length() -> int:
    """Odd, and more than one block, so that padding and the seams between blocks are tried."""
    on_cpu = mesh_axes.target_platform() == "cpu"
    return (kernels.CPU_BLOCK if on_cpu else kernels.ACCELERATOR_BLOCK) + 33


@dataclasses.dataclass(frozen=True)
class _Trial:
    """Random logits in the form that a variant describes, under one kind of mask."""

    model: ModelConfig
    variant: str
    masking: str

    def dtype(self, kernel: kernels.Kernel) -> str:
        return "bfloat16" if kernel == "cudnn" else self.model.dtype

    def compile(self, kernel: kernels.Kernel) -> tuple[Any, Any] | None:
        """The kernel's program and the reference's, or None if `attend` passes the kernel over."""

        def lowered(name: kernels.Kernel) -> jax.stages.Lowered:
            return self._lower(functools.partial(kernels.attend, kernel=name), self.dtype(kernel))

        if self._shapes(self.model.dtype)[0].whole is not None:
            return None  # The layer spells such logits out, as the reference does.
        if kernel == "xla":
            with self.model.matmul_precision():
                program = lowered(kernel)
        elif (program := lowered(kernel)).as_text() == lowered("xla").as_text():
            return None
        with jax.default_matmul_precision("highest"):
            reference = self._lower(_spelled_out, "float32")
        return program.compile(), reference.compile()

    def arguments(self, dtype: str) -> tuple[Any, ...]:
        """The same numbers in every type, as bfloat16 holds them exactly."""
        rng = np.random.default_rng(0)

        def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            # Features are scaled so that their dot products, like a table's entries, are near 1.
            scale = leaf.shape[-1] ** -0.25 if "terms" in jax.tree_util.keystr(path) else 1
            numbers = scale * rng.standard_normal(leaf.shape, np.float32)
            return numbers.astype(jnp.bfloat16).astype(leaf.dtype)

        return (*jax.tree.map_with_path(draw, self._shapes(dtype)), *self._valid_and_segments())

    def _lower(self, attend: Callable[..., jax.Array], dtype: str) -> jax.stages.Lowered:
        def both_passes(logits: Logits, values: jax.Array, cotangent: jax.Array, *rows: Any) -> Any:
            mixture = self._mixture(dtype)
            mask = mixture.windowed(Mask.create(mixture.spec.causal, *rows))
            output, pull_back = jax.vjp(lambda *inputs: attend(*inputs, mask), logits, values)
            return output, pull_back(cotangent.astype(output.dtype))

        return jax.jit(both_passes).lower(*self._shapes(dtype), *self._valid_and_segments())

    def _mixture(self, dtype: str) -> Mixture:
        mixture, causal = self.model.mixture("decoder", self.variant), self.masking != "padded"
        spec = dataclasses.replace(
            mixture.spec, length_limit=trial_length(), causal=causal, dtype=dtype
        )
        return mixture.clone(spec=spec)

    def _shapes(self, dtype: str) -> tuple[Any, ...]:
        """Of the logits, the values and the output."""
        mixture = self._mixture(dtype)
        spec = mixture.spec
        x = jax.ShapeDtypeStruct((ROWS, spec.max_length, spec.width), dtype)
        logits, _ = jax.eval_shape(lambda x: mixture.init_with_output(jax.random.key(0), x), x)
        values, output = (
            jax.ShapeDtypeStruct((ROWS, heads, spec.max_length, spec.head_dim), dtype)
            for heads in (spec.groups, spec.num_heads)
        )
        return logits, values, output

    def _valid_and_segments(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        length = trial_length()
        index = np.arange(length)
        valid = index < np.array([[length], [length // 3]])
        if self.masking == "packed":
            return None, valid * (1 + (index >= 7) + (index >= length // 2))
        return valid if self.masking == "padded" else None, None


def _spelled_out(logits: Logits, values: jax.Array, mask: Mask) -> jax.Array:
    batch, groups, length, _ = values.shape
    weights = attention_weights(logits, mask, batch, length)
    return weights @ jnp.repeat(values, weights.shape[1] // groups, axis=1)


def _judge(
    kernel: kernels.Kernel, trials: Sequence[_Trial], compiled: Sequence[Future[Any]]
) -> KernelResult | None:
    """None if the kernel takes the variant under no mask."""
    dtype, errors, times, fault = trials[0].dtype(kernel), [], [], None
    is_exact = dtype == "float32" and mesh_axes.target_platform() == "cpu"
    tolerance = FLOAT32_TOLERANCE if is_exact else ROUNDED_TOLERANCE
    for trial, programs in zip(trials, compiled, strict=True):
        if programs.result() is None:
            continue
        program, reference = programs.result()
        arguments = jax.device_put(trial.arguments(dtype))
        found, expected = program(*arguments), reference(*trial.arguments("float32"))
        errors.append([_error(*pair) for pair in zip(found, expected, strict=True)])
        for name, error in zip(("values", "gradients"), errors[-1], strict=True):
            if error > tolerance:
                fault = fault or f"wrong {name} for {trial.masking} rows"
        times.append(min(_seconds(program, arguments) for _ in range(TIMED_RUNS)))
    if not errors:
        return None
    value_error, gradient_error = np.max(errors, 0).tolist()
    return KernelResult(trials[0].variant, kernel, fault, value_error, gradient_error, times[0])


def _error(found: Any, expected: Any) -> float:
    """The largest relative error of any array, which is infinite if a number is not finite."""

    def relative(ours: jax.Array, theirs: jax.Array) -> float:
        difference = np.asarray(ours, np.float32) - np.asarray(theirs)
        error = float(np.linalg.norm(difference)) / max(float(np.linalg.norm(theirs)), 1)
        return error if np.isfinite(error) else np.inf

    return max(jax.tree.leaves(jax.tree.map(relative, found, expected)))


def _seconds(program: Any, arguments: Sequence[Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(program(*arguments))
    return time.perf_counter() - started


def _worst(by_host: Sequence[Any]) -> KernelResult | None:
    """The first fault on any host, or else the lead's result. JSON has made lists of them."""
    results = [fields and KernelResult(*fields) for fields in by_host]
    for host, result in enumerate(results):
        if result and result.fault:
            return result._replace(fault=result.fault + f" on host {host}" * (len(results) > 1))
    return results[0]
