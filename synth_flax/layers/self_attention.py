"""The self-attention layer, for any variant."""

from typing import get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from synth_flax.attention.attend import Kernel, attend
from synth_flax.attention.cache import Cache, attend_to_cache
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.errors import UserError, require_known
from synth_flax.layers.positions import PositionBias, PositionBiasKind
from synth_flax.synthesizers.base import HeadProjection, LayerSpec
from synth_flax.synthesizers.linear import dot_general
from synth_flax.synthesizers.registry import Mixing, Mixture, parse_variant


class SynthesizerAttention(nn.Module):
    """Multi-head self-attention whose logits come from a Synthesizer (Tay et al., 2020).

    Attributes:
      variant: `dot_product`, `dense`, `factorized_dense`, `random`, `fixed_random`,
        `factorized_random`, or several joined by `+`.
      num_heads: the number of heads.
      max_length: the longest input; parameters exist for this many positions.
      causal: whether later tokens are hidden.
      head_dim: the size of a head; by default, the input's width over `num_heads`.
      mixing: `learned` weights that sum to 1, or a plain `sum`.
      rank: the rank of `factorized_random`.
      position_bias: `none`, `recency`, or T5's `relative`.
      dropout_rate: dropout of attention weights, with one pattern for the whole batch.
      use_bias: whether the query, key, value and output projections have biases.
      scale_logits: whether `dot_product` divides by √head_dim, which T5 does not.
      dtype: what to compute in; by default, the input's. Weights and the softmax are float32.
      kernel: `auto`, `xla` for no flash kernel, or `pallas` or `cudnn` wherever it fits.
      factor_size: the `b` of `factorized_dense`; by default, near √max_length.
    """

    variant: str
    num_heads: int
    max_length: int
    causal: bool = False
    head_dim: int | None = None
    mixing: Mixing = "learned"
    rank: int = 8
    position_bias: PositionBiasKind = "none"
    dropout_rate: float = 0.0
    use_bias: bool = False
    scale_logits: bool = True
    dtype: DTypeLike | None = None
    kernel: Kernel = "auto"
    factor_size: int | None = None

    def __post_init__(self) -> None:
        parse_variant(self.variant)
        require_known("mixing", self.mixing, get_args(Mixing))
        require_known("position bias", self.position_bias, get_args(PositionBiasKind))
        require_known("kernel", self.kernel, get_args(Kernel))
        for name in ("num_heads", "max_length", "head_dim", "rank", "factor_size"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise UserError(f"{name} must be at least 1, not {size}")
        if not 0 <= self.dropout_rate < 1:
            raise UserError(f"dropout_rate must be in [0, 1), not {self.dropout_rate}")
        super().__post_init__()

    def __call__(
        self,
        x: jax.Array,
        valid: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        deterministic: bool | None = None,
    ) -> jax.Array:
        """Attends over `x`, `[batch, length, width]`, and returns the same shape.

        Args:
          x: the input.
          valid: `[batch, length]`, false at padding. It hides keys and moves no position, so
            padding goes on the right.
          segment_ids: `[batch, length]`, for packed rows: 1, 2, … by example, and 0 at padding.
          deterministic: turns dropout off. By default it is on if a `dropout` rng is given.
        """
        _check_input(x, valid=valid, segment_ids=segment_ids)
        if deterministic is None:
            deterministic = not self.has_rng("dropout")
        return self.attend(x, Mask.create(self.causal, valid, segment_ids), deterministic)[0]

    def prefill(self, x: jax.Array, valid: jax.Array | None = None) -> tuple[jax.Array, Cache]:
        """Attends over right-padded prompts, and also returns the cache that `decode` takes."""
        _check_input(x, valid=valid)
        if not self.causal:
            raise UserError("cached decoding needs causal=True")
        return self.attend(x, Mask.create(self.causal, valid))

    def decode(self, x: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """Attends from each row's next token, `[batch, 1, width]`; NaN past `max_length`."""
        if x.shape[:-1] != (cache.lengths.shape[0], 1):
            raise UserError(f"decode takes one token for each row of the cache, not {x.shape}")
        return self.attend(x, cache)

    @nn.compact
    def attend(
        self,
        x: jax.Array,
        context: Mask | Cache,
        deterministic: bool = True,
        shared_bias: Logits | None = None,
    ) -> tuple[jax.Array, Cache]:
        """What the other methods and this package's blocks run. Not public."""
        _, length, width = x.shape
        if length > self.max_length:
            raise UserError(f"the input's length {length} exceeds max_length {self.max_length}")
        if self.head_dim is None and width % self.num_heads:
            raise UserError(f"num_heads {self.num_heads} does not divide the width {width}")
        heads, size = self.num_heads, self.head_dim or width // self.num_heads
        dtype = self.dtype or jnp.result_type(x, float)

        spec = LayerSpec(
            width,
            heads,
            size,
            self.max_length,
            self.rank,
            self.scale_logits,
            self.use_bias,
            dtype,
            self.factor_size,
        )
        mixture = Mixture(self.variant, self.mixing, spec, name="logits")
        bias = PositionBias(
            self.position_bias, heads, self.max_length, self.causal, name="position_bias"
        )
        logits = mixture(x) + bias() + (shared_bias or Logits())
        values = HeadProjection(heads, size, self.use_bias, dtype, name="value")(x)
        if isinstance(context, Cache):
            mixed, cache = attend_to_cache(logits, values, context)
        else:
            dropout = None if deterministic else self._dropout_pattern(length)
            mixed = attend(logits, values, context, dropout, self.kernel)
            cache = Cache.of_prompt(logits, values, context.valid, self.max_length)
        output = nn.DenseGeneral(
            width,
            axis=(-2, -1),
            use_bias=self.use_bias,
            dtype=dtype,
            dot_general=dot_general,
            name="output",
        )
        return output(mixed.swapaxes(1, 2)), cache

    def _dropout_pattern(self, length: int) -> jax.Array | None:
        if self.dropout_rate == 0:
            return None
        keep, shape = 1 - self.dropout_rate, (self.num_heads, length, length)
        return jax.random.bernoulli(self.make_rng("dropout"), keep, shape) / jnp.float32(keep)


def _check_input(x: jax.Array, **masks: jax.Array | None) -> None:
    if x.ndim != 3 or 0 in x.shape:
        raise UserError(f"the input must be a non-empty [batch, length, width], not {x.shape}")
    for name, mask in masks.items():
        if mask is not None and mask.shape != x.shape[:2]:
            raise UserError(f"{name} must be [batch, length] = {x.shape[:2]}, not {mask.shape}")
