"""The self-attention layer, for any variant."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from synth_flax.attention.attend import Kernel
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.errors import UserError, require_known
from synth_flax.layers.attention_inputs import check_input, for_pairs, from_first_token, shifted
from synth_flax.layers.explicit_mesh import on_any_mesh
from synth_flax.layers.head_groups import (
    Attended,
    GroupAttention,
    LayerCache,
    caches_in,
    joined,
    take_heads,
)
from synth_flax.layers.positions import LEAST_REACH, PositionBias, PositionBiasKind, Rotary
from synth_flax.mesh_axes import Axes, Names
from synth_flax.synthesizers.base import LayerSpec
from synth_flax.synthesizers.linear import dot_general
from synth_flax.synthesizers.local import DEFAULT_WINDOW
from synth_flax.synthesizers.registry import (
    HeadGroup,
    Mixing,
    Mixture,
    Options,
    gather_options,
    head_groups,
    is_tied_to_length,
)

_LEAST = dict.fromkeys(["num_heads", "max_length", "head_dim", "num_kv_heads"], 1)
_LEAST |= {"rank": 1, "factor_size": 1, "window": 1, "sinks": 0}


class SynthesizerAttention(nn.Module):
    """Multi-head self-attention whose logits come from a Synthesizer (Tay et al., 2020).

    Attributes:
      variant: `dot_product`, `dense`, `factorized_dense`, `random`, `fixed_random`,
        `factorized_random`, `local_random`, `local_dense`, `local_gated`, `local_dot_product`, one
        that you have registered, or several joined by `+`. Names joined by `|` give each head of
        keys and values its own variant, and a short list repeats.
      num_heads: the number of heads.
      max_length: the longest input. Only variants with weights for each position need it.
      causal: whether later tokens are hidden.
      head_dim: the size of a head; by default, the input's width over `num_heads`.
      mixing: `learned` weights that sum to 1, or a plain `sum`.
      rank: the rank of `factorized_random`.
      position_bias: `none`, `recency`, or T5's `relative`.
      dropout_rate: dropout of attention weights, with one pattern for the whole batch.
      use_bias: whether the query, key, value and output projections have biases.
      scale_logits: whether `dot_product` divides by √head_dim, which T5 does not.
      dtype: what to compute in; by default, the input's. The softmax is float32.
      kernel: `auto`, `xla` for no flash kernel, or `pallas` or `cudnn` wherever it fits.
      factor_size: the `b` of `factorized_dense`; by default, near √max_length.
      window: a local variant sees the keys that are less than this far away.
      sinks: how many tokens at the start of a segment a local variant sees from any distance.
      num_kv_heads: the heads of keys and values, each of which serves a group of query heads.
      rotary: whether queries and keys are rotated by their positions.
      query_key_norm: whether each head's queries and keys go through an RMS norm.
      norm_epsilon: that norm's epsilon.
      query_key_value_bias: as `use_bias`, but not for the output projection.
      options: values for the fields of a variant of your own.
      batch_axes, head_axes, sequence_axes: the mesh axes that split the batch, the heads and the
        length. On explicit axes they follow the input and the weights.
      param_dtype: the type of the weights.
      kernel_init: draws the matrices, as in Flax's layers. Tables and biases are not affected.
    """

    variant: str
    num_heads: int
    max_length: int | None = None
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
    window: int = DEFAULT_WINDOW
    sinks: int = 0
    num_kv_heads: int | None = None
    rotary: bool | Rotary = False
    query_key_norm: bool = False
    norm_epsilon: float = 1e-6
    query_key_value_bias: bool = False
    options: Mapping[str, Any] = Options()
    batch_axes: Names | None = None
    head_axes: Names | None = None
    sequence_axes: Names | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None

    def __post_init__(self) -> None:
        if is_tied_to_length(self.variant) and self.max_length is None:
            raise UserError(f"'{self.variant}' has weights by position, so it needs max_length")
        require_known("mixing", self.mixing, get_args(Mixing))
        require_known("position bias", self.position_bias, get_args(PositionBiasKind))
        require_known("kernel", self.kernel, get_args(Kernel))
        object.__setattr__(self, "options", Options(self.options))
        for name in ("batch_axes", "head_axes", "sequence_axes"):
            if (axes := getattr(self, name)) is not None:
                object.__setattr__(self, name, (axes,) if isinstance(axes, str) else tuple(axes))
        gather_options(self)
        for name, least in _LEAST.items():
            if (size := getattr(self, name)) is not None and size < least:
                raise UserError(f"{name} must be at least {least}, not {size}")
        if self.num_heads % (self.num_kv_heads or 1):
            raise UserError(
                f"num_kv_heads {self.num_kv_heads} must divide the {self.num_heads} heads"
            )
        head_groups(self.variant, self.num_heads, self.num_kv_heads)
        if not 0 <= self.dropout_rate < 1:
            raise UserError(f"dropout_rate must be in [0, 1), not {self.dropout_rate}")
        super().__post_init__()

    @on_any_mesh
    def __call__(
        self,
        x: jax.Array,
        valid: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        deterministic: bool | None = None,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        return_weights: bool = False,
    ) -> Any:
        """Attends over `x`, `[batch, length, width]`, and returns the same shape.

        The last three arguments take the slow path, which spells the logits out.

        Args:
          x: the input.
          valid: `[batch, length]`, false at padding, which hides those keys. Positions start at
            the first real token.
          segment_ids: `[batch, length]`, for packed rows: 1, 2, … by example, and 0 at padding.
          deterministic: turns dropout off. By default it is on if a `dropout` rng is given.
          mask: broadcasts to `[batch, heads, length, length]`, and hides a key where it is false.
          bias: broadcasts likewise, and is added to the logits.
          return_weights: also returns the weights in that shape, as they were before dropout.
        """
        check_input(x, valid=valid, segment_ids=segment_ids)
        if deterministic is None:
            deterministic = not self.has_rng("dropout")
        lead, mixtures = None, self.mixtures(x.shape[2], x.dtype).values()
        if segment_ids is None and any(mixture.counts_positions for mixture in mixtures):
            if valid is not None and self._axes.dividing(1, 1, x.shape[1])[2]:
                segment_ids = jnp.ones(x.shape[:2], int)  # Moving a split row would gather it.
            else:
                valid, lead = from_first_token(valid)
        allowed, added = None, Logits()
        if mask is not None:
            allowed = shifted(
                for_pairs("mask", jnp.asarray(mask, bool), x, self.num_heads), lead, 2, 3
            )
        if bias is not None:
            bias = for_pairs("bias", jnp.asarray(bias, jnp.float32), x, self.num_heads)
            added = Logits(whole=shifted(bias, lead, 2, 3))
        context = Mask.create(self.causal, valid, segment_ids)
        output, _, weights = self.attend(
            x,
            context,
            deterministic,
            added,
            lead=lead,
            allowed=allowed,
            keep_weights=return_weights,
        )
        return (output, weights) if return_weights else output

    @on_any_mesh
    def prefill(
        self, x: jax.Array, valid: jax.Array | None = None, slots: int | None = None
    ) -> tuple[jax.Array, LayerCache | None]:
        """Attends over padded prompts, and also returns the cache that `decode` takes.

        The cache holds `slots` tokens, by default `max_length`. A local layer's never fills. If
        the heads have several variants, it is a tuple with a cache for each.
        """
        check_input(x, valid=valid)
        if not self.causal:
            raise UserError("cached decoding needs causal=True")
        valid, lead = from_first_token(valid)
        return self.attend(x, Mask(self.causal, valid), lead=lead, slots=slots or 0)[:2]

    @on_any_mesh
    def decode(self, x: jax.Array, cache: LayerCache) -> tuple[jax.Array, LayerCache | None]:
        """Attends from each row's next token, `[batch, 1, width]`; NaN once the cache is full."""
        if x.shape[:-1] != (len(caches_in(cache)[0].lengths), 1):
            raise UserError(f"decode takes one token for each row of the cache, not {x.shape}")
        return self.attend(x, cache)[:2]

    @on_any_mesh
    def extend(
        self, x: jax.Array, cache: LayerCache, valid: jax.Array | None = None
    ) -> tuple[jax.Array, LayerCache | None]:
        """`decode` for several padded tokens at once, such as a chunk of a long prompt."""
        check_input(x, valid=valid)
        if len(x) != len(caches_in(cache)[0].lengths):
            raise UserError(f"extend takes as many rows as the cache has, not {x.shape}")
        valid, lead = from_first_token(valid)
        return self.attend(x, cache, valid=valid, lead=lead)[:2]

    @nn.compact
    def attend(
        self,
        x: jax.Array,
        context: Mask | LayerCache,
        deterministic: bool = True,
        added: Logits | None = None,
        *,
        valid: jax.Array | None = None,
        lead: jax.Array | None = None,
        slots: int | None = None,
        allowed: jax.Array | None = None,
        keep_weights: bool = False,
    ) -> Attended:
        """What the other methods and this package's blocks run. Not public.

        A full pass also fills a cache of `slots`, if given. `valid` goes with a cache. Each row of
        `x` is moved left by its `lead`, as the masks already are, and the results are moved back.
        """
        _, length, width = x.shape
        if length > (self.max_length or length):
            raise UserError(f"the input's length {length} exceeds max_length {self.max_length}")
        self._axes.check()
        x, back = shifted(x, lead, 1), None if lead is None else -lead
        spec = self._spec(width, self.dtype or jnp.result_type(x, float))
        mixtures = self._bound_mixtures(spec)
        if not isinstance(context, Mask) and len(caches_in(context)) != len(mixtures):
            raise UserError(
                f"'{self.variant}' needs a cache for each of its {len(mixtures)} groups of heads, "
                f"not {len(caches_in(context))}; pass the cache as this layer's prefill returned it"
            )
        reach = max(self.max_length or length, self.window, LEAST_REACH)
        bias = PositionBias(
            self.position_bias, spec.num_heads, reach, self.causal, name="position_bias"
        )
        added = bias() + (added or Logits())
        values = spec.head_projection(spec.groups, "value")(x)

        rotary = Rotary() if self.rotary is True else self.rotary or None
        dropout, results = functools.partial(self._dropout_pattern, deterministic), []
        for number, (group, mixture) in enumerate(mixtures.items()):
            own_heads = functools.partial(take_heads, heads=group.heads)
            own_added, own_allowed = jax.tree.map(own_heads, (added, allowed))
            own = GroupAttention(mixture, take_heads(values, group.kv_heads), own_added, rotary)
            if isinstance(context, Mask):
                result = own.full_pass(
                    x, context, dropout, self.kernel, self._axes, slots, own_allowed, keep_weights
                )
            else:
                result = own.after(caches_in(context)[number], x, valid)
            results.append(result)
        mixed, cache, weights = joined(results, [group.heads for group in mixtures])
        output = nn.DenseGeneral(
            width,
            axis=(-2, -1),
            use_bias=self.use_bias,
            dtype=spec.dtype,
            kernel_init=self.kernel_init or nn.linear.default_kernel_init,
            dot_general=dot_general,
            name="output",
        )(shifted(mixed.swapaxes(1, 2), back, 1))
        if self.is_initializing():  # Casting here also covers the weights of a user's variant.
            for name, drawn in self.variables["params"].items():
                cast = jax.tree.map(lambda weight: weight.astype(self.param_dtype), drawn)
                self.put_variable("params", name, cast)
        return Attended(output, cache, None if weights is None else shifted(weights, back, 2, 3))

    @property
    def _axes(self) -> Axes:
        return Axes(self.batch_axes, self.head_axes, self.sequence_axes)

    @nn.nowrap
    def mixtures(self, width: int, dtype: DTypeLike) -> dict[HeadGroup, Mixture]:
        """For each group of heads, the module that describes its logits, unbound. Not public."""
        spec = self._spec(width, dtype)
        return {group: self._mixture(group, spec, parent=None) for group in self._groups}

    @nn.nowrap
    def mixture(self, width: int, dtype: DTypeLike) -> Mixture:
        """`mixtures`, for a layer whose heads all have one variant. Not public."""
        mixture, *others = self.mixtures(width, dtype).values()
        if others:
            raise UserError(
                f"this needs one variant for all of a layer's heads, not '{self.variant}'"
            )
        return mixture

    @property
    def _groups(self) -> tuple[HeadGroup, ...]:
        return head_groups(self.variant, self.num_heads, self.num_kv_heads)

    @nn.nowrap
    def _bound_mixtures(self, spec: LayerSpec) -> dict[HeadGroup, Mixture]:
        """All groups keep their weights in `logits`, each under the name of its variant."""
        first, *others = self._groups
        mixtures = {first: self._mixture(first, spec, name="logits")}
        for group in others:
            mixtures[group] = self._mixture(group, spec)
            nn.share_scope(mixtures[group], mixtures[first])
        return mixtures

    @nn.nowrap
    def _mixture(self, group: HeadGroup, spec: LayerSpec, **placement: Any) -> Mixture:
        kv_heads = spec.num_kv_heads and len(group.kv_heads)
        own = dataclasses.replace(spec, num_heads=len(group.heads), num_kv_heads=kv_heads)
        return Mixture(group.variant, self.mixing, own, gather_options(self), **placement)

    @nn.nowrap
    def _spec(self, width: int, dtype: DTypeLike) -> LayerSpec:
        if self.head_dim is None and width % self.num_heads:
            raise UserError(f"num_heads {self.num_heads} does not divide the width {width}")
        return LayerSpec(
            width,
            self.num_heads,
            self.head_dim or width // self.num_heads,
            self.max_length,
            causal=self.causal,
            num_kv_heads=self.num_kv_heads,
            scale_logits=self.scale_logits,
            use_bias=self.use_bias or self.query_key_value_bias,
            query_key_norm=self.query_key_norm,
            norm_epsilon=self.norm_epsilon,
            dtype=dtype,
            kernel_init=self.kernel_init,
        )

    def _dropout_pattern(self, deterministic: bool, shape: tuple[int, ...]) -> jax.Array | None:
        if deterministic or self.dropout_rate == 0:
            return None
        keep = 1 - self.dropout_rate
        return jax.random.bernoulli(self.make_rng("dropout"), keep, shape) / jnp.float32(keep)
