"""What every variant is given, what it must provide, and what it may choose to do itself."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from synth_flax.attention.logits import LOWEST_LOGIT, Features, Logits
from synth_flax.errors import UserError
from synth_flax.mesh_axes import target_platform
from synth_flax.synthesizers.linear import linear

# The optimizer gives parameters whose names end like this the tables' learning rate.
TABLE = "table"
TABLE_STDDEV = 0.02

# A variant's arrays by their paths within it, such as `hidden/kernel`.
Weights = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The sizes and settings of the layer that a variant serves."""

    width: int
    num_heads: int
    head_dim: int
    length_limit: int | None
    causal: bool = False
    num_kv_heads: int | None = None
    scale_logits: bool = True
    use_bias: bool = False
    query_key_norm: bool = False
    norm_epsilon: float = 1e-6
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None

    @property
    def max_length(self) -> int:
        if self.length_limit is None:
            raise UserError("this variant has weights for each position, so it needs max_length")
        return self.length_limit

    @property
    def groups(self) -> int:
        """How many heads of keys and values there are."""
        return self.num_kv_heads or self.num_heads

    def head_projection(self, heads: int, name: str) -> "HeadProjection":
        """What makes queries, keys or values."""
        return HeadProjection(
            heads, self.head_dim, self.use_bias, self.dtype, self.kernel_init, name=name
        )


@dataclasses.dataclass(frozen=True)
class Cost:
    """Multiply-adds that one head spends on its logits, in the forward pass."""

    per_token: float = 0
    per_pair: int = 0
    per_pair_of_positions: int = 0  # Paid once for the whole batch.


class Synthesizer(nn.Module):
    """A way to make attention logits. A subclass needs only `__call__`.

    Its own dataclass fields are its options, which need defaults. A parameter is split across
    devices along its first axis, which should be the head.

    Attributes:
      spec: the layer's `width`, `num_heads`, `head_dim`, `max_length`, `causal` and `dtype`.
      tied_to_length: false if it never reads `spec.max_length`, and so takes any length.
      position_axes: for each weight that has an entry for each position, the axes that do.
      leaner: a variant to suggest when this one's weights do not fit in memory.
      holds_any_table: whether `from_mean_attention` is exact, so that no fitting need follow.
      takes_weights_of: the variants whose trained weights also serve this one.
    """

    spec: LayerSpec

    tied_to_length: ClassVar[bool] = True
    position_axes: ClassVar[dict[str, tuple[int, ...]]] = {}
    leaner: ClassVar[str | None] = None
    holds_any_table: ClassVar[bool] = False
    takes_weights_of: ClassVar[tuple[str, ...]] = ()

    def __call__(self, x_BxLxW: jax.Array) -> Logits | Features | jax.Array:
        """Describes the logits of `x`, or gives them whole as `[batch, heads, length, length]`."""
        raise NotImplementedError

    @nn.nowrap
    def project(
        self,
        name: str,
        x: jax.Array,
        features: int,
        use_bias: bool = True,
        kernel_init: Initializer | None = None,
    ) -> jax.Array:
        """A linear map for each head, which gives `[batch, heads, length, features]`."""
        spec, draw = self.spec, kernel_init or self.spec.kernel_init
        return HeadProjection(spec.num_heads, features, use_bias, spec.dtype, draw, name=name)(x)

    @nn.nowrap
    def by_key(self, scores_BxHxLx1: jax.Array) -> Logits:
        """A logit for each token as a key, which is the same for every query."""
        ones = jnp.ones_like(scores_BxHxLx1[..., :1])
        return Logits(terms=((Features(ones, jnp.maximum(scores_BxHxLx1, LOWEST_LOGIT)),),))

    @nn.nowrap
    def cost(self) -> Cost:
        """For the FLOPs that the log and the benchmarks report. By default none are counted."""
        return Cost()

    @nn.nowrap
    def linear_in(self) -> tuple[str, ...]:
        """The weights, or submodules, that the logits are proportional to.

        Scaling them lets a trained mixture gain or lose a part with no change to the others. Name
        only one factor of a product, so that it still learns when it starts at zero.
        """
        return ()

    @nn.nowrap
    def fixed_options(self) -> dict[str, Any]:
        """The options that trained weights depend on, with the values that they have here."""
        return {name: getattr(self, name) for name in option_names(type(self))}

    @nn.nowrap
    def resize(self, name: str, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A trained weight, for another `max_length`. What both lengths share must not change."""
        axes = self.position_axes.get(name, ())
        changed = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
        # An axis with more entries than there are positions is by something else, such as offset.
        if any(axis not in axes or shape[axis] > self.spec.max_length for axis in changed):
            raise UserError(
                f"{type(self).__name__} cannot change its length: its {name} would go from "
                f"{array.shape} to {shape}. Give it position_axes if that weight has one entry "
                "for each position, or else a method resize"
            )
        if len(axes) == 2:
            return resize_table(array, axes, shape[axes[0]])
        return resize_rows(array, axes[0], shape[axes[0]]) if axes else array

    @nn.nowrap
    def from_mean_attention(self, logits_HxLxL: jax.Array, weights: Weights) -> Weights | None:
        """Replaces some `weights` so as to start at a teacher's mean attention, given as logits.

        By default it cannot, and `convert` then fits the weights by gradient descent alone.
        """
        return None

    @nn.nowrap
    def fan_in(self, name: str, array: jax.Array) -> float:
        """How many inputs each output of a weight adds up. Fitting scales its steps by that."""
        return array.shape[-2] if name.endswith("kernel") else 1


def option_names(variant: type[Synthesizer]) -> list[str]:
    inherited = {field.name for field in dataclasses.fields(Synthesizer)}
    return [field.name for field in dataclasses.fields(variant) if field.name not in inherited]


def resize_table(table: jax.Array, axes: tuple[int, ...], length: int) -> jax.Array:
    """A new entry copies the last trained one at its distance, or else at the longest distance."""
    table = jnp.moveaxis(table, axes, (-2, -1))
    last = table.shape[-1] - 1
    if length <= last + 1:
        return jnp.moveaxis(table[..., :length, :length], (-2, -1), axes)
    queries, keys = jnp.indices((length, length))
    beyond = jnp.maximum(jnp.maximum(queries, keys) - last, 0)
    # Heads park attention on the first key, so its column goes straight on and is copied nowhere.
    first_key = jnp.minimum(keys, min(last, 1))
    grown = table[..., jnp.maximum(queries - beyond, 0), jnp.maximum(keys - beyond, first_key)]
    return jnp.moveaxis(grown, (-2, -1), axes)


def resize_rows(array: jax.Array, axis: int, length: int) -> jax.Array:
    """Crops, or repeats the later half, which keeps neighbours apart and the start unique."""
    trained, positions = array.shape[axis], jnp.arange(length)
    if length <= trained:
        return jax.lax.slice_in_dim(array, 0, length, axis=axis)
    half = trained // 2
    repeated = half + (positions - half) % (trained - half)
    return jnp.take(array, jnp.where(positions < trained, positions, repeated), axis)


def per_head(kernel_init: Initializer | None) -> Initializer:
    """Draws `[heads, inputs, outputs]`. Like Flax, it gives `kernel_init` one matrix to draw."""
    if kernel_init is None:
        return nn.initializers.lecun_normal(batch_axis=(0,))

    def draw(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
        heads, inputs, outputs = shape
        matrix = kernel_init(key, (inputs, heads * outputs), dtype)
        if isinstance(matrix, nn.meta.AxisMetadata):
            raise UserError("kernel_init cannot carry a partitioning; give the layer head_axes")
        return matrix.reshape(inputs, heads, outputs).swapaxes(0, 1)

    return draw  # type: ignore[return-value]


class HeadProjection(nn.Module):
    """A linear map for each head, from `[B, L, W]` or `[B, H, L, W]` to `[B, H, L, features]`."""

    num_heads: int
    features: int
    use_bias: bool
    dtype: DTypeLike
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        initializer, dtype = per_head(self.kernel_init), self.dtype
        kernel = self.param("kernel", initializer, (self.num_heads, x.shape[-1], self.features))
        x, kernel = x.astype(dtype), kernel.astype(dtype)
        if x.ndim == 3:
            matrix = kernel.swapaxes(0, 1).reshape(x.shape[-1], -1)
            y = linear(x, matrix).reshape(*x.shape[:2], self.num_heads, -1)
        else:  # With the kernel first, the product keeps the features last and needs no transpose.
            if target_platform() == "gpu" and self.features > 1:
                # XLA would merge the gradients of two maps of `x`, and copy their operands for it.
                x = jax.lax.optimization_barrier(x.swapaxes(1, 2)).swapaxes(1, 2)
            y = jnp.einsum("hwf,bhlw->blhf", kernel, x)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.num_heads, self.features))
            y += bias.astype(dtype)
        return y.swapaxes(1, 2)
