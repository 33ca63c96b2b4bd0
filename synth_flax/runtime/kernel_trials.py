"""The inputs that a config gives the attention kernels, and a plain reference for them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from synth_flax import mesh_axes
from synth_flax.attention import attend as kernels
from synth_flax.attention.explicit import logits_at
from synth_flax.attention.flash import TPU_BLOCKS
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.config.run import Config
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.positions import LEAST_REACH, PositionBias
from synth_flax.synthesizers.registry import Mixture

Rows = Literal["full", "padded", "packed"]
ROWS = 2
# The reference spells out no more logits than this, by taking only some of the queries.
MOST_LOGITS = 2**25
FEWEST_QUERIES = 16


def trials_for(config: Config) -> list["Trial"]:
    """For each of the config's variants, the inputs that it will meet."""
    model, trials = config.model, []
    for side in config.architecture.sides:
        teacher = model.mixture(side, "dot_product", model.windows(side)[0])
        teachers = [teacher] if config.distill.teacher else []
        for mixture in [*model.mixtures(side), *teachers]:
            local = mixture.local_part
            length = _shortened(model.training_length(side), local.window if local else 0)
            # A decoder needs no mask for padding on the right, except in a prompt.
            inputs: list[tuple[Rows, int]] = [("packed", length)] if config.data.packing else []
            inputs.append(("full" if side == "decoder" else "padded", length))
            inputs += [("padded", shorter) for shorter in _shorter_lengths(model.length(side))]
            # A group of heads meets the kernels as a layer with only those heads would.
            own = dataclasses.replace(
                model,
                attention=(mixture.variant,),
                encoder_attention=(),
                decoder_attention=(),
                num_heads=mixture.spec.num_heads,
                num_kv_heads=mixture.spec.num_kv_heads,
                window=mixture.options["window"],
            )
            trials += [Trial(own, side, mixture.variant, *each) for each in inputs]
    return list(dict.fromkeys(trials))


def _shortened(length: int, window: int) -> int:
    """Shortens a trial by whole blocks, so that the kernel keeps its block size and its padding.

    At least two blocks remain, to test the boundary between blocks, and more than the window.
    """
    block = TPU_BLOCKS[-1]
    least = max(2 * block, block + window if window < length else 0)
    return min(length, least + (length - least) % block)


def _shorter_lengths(limit: int) -> list[int]:
    """Prompts and buckets have any length, and on a TPU the length decides the block."""
    blocks = TPU_BLOCKS if mesh_axes.target_platform() == "tpu" else TPU_BLOCKS[:1]
    return [next(n for n in (3 * block - 1, block, limit) if n <= limit) for block in blocks]


@dataclasses.dataclass(frozen=True)
class Trial:
    """Random logits in the form that a layer describes, for one kind and length of rows."""

    model: ModelConfig
    side: Side
    variant: str
    rows: Rows
    length: int

    @property
    def window(self) -> int:
        return self.model.windows(self.side)[0]

    def __str__(self) -> str:
        return f"{self.rows} rows of {self.length:,} tokens"

    def lower(self, kernel: kernels.Kernel) -> jax.stages.Lowered:
        """Lowers a program that returns the output at the compared queries, and its gradients."""

        def attend(logits: Logits, values: jax.Array, mask: Mask) -> jax.Array:
            output = kernels.attend(logits, values, mask, kernel=kernel)
            # Adding zero times the sum reveals a NaN at a query that is not compared.
            return output[:, :, self._queries] + 0 * jax.lax.stop_gradient(output).sum()

        with self.model.matmul_precision():
            return self._lower(attend, self.model.dtype)

    def lower_reference(self) -> jax.stages.Lowered:
        with jax.default_matmul_precision("highest"):
            return self._lower(functools.partial(_spelled_out, self._queries), "float32")

    def arguments(self, dtype: str) -> tuple[Any, ...]:
        """The numbers are rounded to bfloat16, so that they are the same in every type."""
        rng = np.random.default_rng(0)

        def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            # Features are scaled so that their dot products, like a table's entries, are near 1.
            is_feature = jax.tree_util.keystr(path).endswith((".query", ".key"))
            scale = leaf.shape[-1] ** -0.25 if is_feature else 1
            numbers = scale * rng.standard_normal(leaf.shape, np.float32)
            return numbers.astype(jnp.bfloat16).astype(leaf.dtype)

        return (*jax.tree.map_with_path(draw, self._shapes(dtype)), *self._valid_and_segments())

    @property
    def is_spelled_out(self) -> bool:
        """Whether the layer takes the slow path, which has no kernel."""
        return self._shapes(self.model.dtype)[0].whole is not None

    @property
    def _queries(self) -> np.ndarray:
        count = max(MOST_LOGITS // (ROWS * self.model.num_heads * self.length), FEWEST_QUERIES)
        return np.linspace(0, self.length - 1, min(count, self.length)).round().astype(int)

    def _lower(self, attend: Callable[..., jax.Array], dtype: str) -> jax.stages.Lowered:
        def both_passes(logits: Logits, values: jax.Array, cotangent: jax.Array, *rows: Any) -> Any:
            mixture = self._mixture(dtype)
            mask = mixture.windowed(Mask.create(mixture.spec.causal, *rows))
            output, pull_back = jax.vjp(lambda *inputs: attend(*inputs, mask), logits, values)
            return output, pull_back(cotangent.astype(output.dtype))

        # `auto` reads the kind of chip from the mesh, so we set one, as a run does.
        with jax.set_mesh(Mesh(jax.local_devices()[:1], mesh_axes.DATA, (AxisType.Auto,))):
            return jax.jit(both_passes).lower(*self._shapes(dtype), *self._valid_and_segments())

    def _mixture(self, dtype: str) -> Mixture:
        mixture = self.model.mixture(self.side, self.variant, self.window)
        spec = dataclasses.replace(mixture.spec, length_limit=self.length, dtype=dtype)
        return mixture.clone(spec=spec)

    def _shapes(self, dtype: str) -> tuple[Any, ...]:
        """The shapes of the logits, the values and the output."""
        mixture = self._mixture(dtype)
        spec, reach = mixture.spec, max(self.length, self.window, LEAST_REACH)
        bias = PositionBias(self.model.position_bias, spec.num_heads, reach, spec.causal)

        def logits(x: jax.Array) -> Any:
            key = jax.random.key(0)
            return mixture.init_with_output(key, x)[0] + bias.init_with_output(key)[0]

        x = jax.ShapeDtypeStruct((ROWS, self.length, spec.width), dtype)
        return (
            jax.eval_shape(logits, x),
            jax.ShapeDtypeStruct((ROWS, spec.groups, self.length, spec.head_dim), dtype),
            jax.ShapeDtypeStruct((ROWS, spec.num_heads, len(self._queries), spec.head_dim), dtype),
        )

    def _valid_and_segments(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        index = np.arange(self.length)
        valid = index <= np.array([[self.length], [self.length // 3]])
        segments = valid * (1 + (index >= 7) + (index >= self.length // 2))
        is_masked = self.rows == "padded" or self.side == "encoder"
        return valid if is_masked else None, segments if self.rows == "packed" else None


def _spelled_out(queries: np.ndarray, logits: Logits, values: jax.Array, mask: Mask) -> jax.Array:
    """Plain attention, computed only at these queries."""
    batch, groups, length, _ = values.shape
    keys = jnp.arange(length)
    positions = keys[None] if mask.positions is None else mask.positions
    spelled = logits_at(logits.at_queries(queries), positions[:, queries], positions)
    visible = mask.visible(jnp.arange(batch), jnp.asarray(queries), keys)
    weights = visible * jax.nn.softmax(jnp.where(visible, spelled, jnp.finfo(jnp.float32).min))
    return weights @ jnp.repeat(values, weights.shape[1] // groups, axis=1)
