"""The self-attention layer for Flax NNX. It holds the variables, and the Linen layer computes."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from synth_flax.errors import UserError
from synth_flax.layers import self_attention
from synth_flax.layers.head_groups import LayerCache
from synth_flax.synthesizers.random import CONSTANTS

__all__ = ["SynthesizerAttention"]

_init = jax.jit(self_attention.SynthesizerAttention.init, static_argnums=0)


class SynthesizerAttention(nnx.Module):
    """`synth_flax.SynthesizerAttention` as an NNX module. It takes all of that layer's arguments.

    Args:
      in_features: the width of the input, and so of the output.
      rngs: its `params` stream draws the weights, and its `dropout` stream is forked for dropout.
      deterministic: turns dropout off. `eval()` sets it, and `train()` clears it.

    Attributes:
      linen: the Linen layer, which has the other arguments as attributes.
      params: the Linen layer's tree of parameters, each an `nnx.Param`.
      constants: what is never trained, such as Fixed Random's table, each an `nnx.Variable`.
    """

    def __init__(
        self,
        variant: str,
        num_heads: int,
        max_length: int | None = None,
        *,
        in_features: int,
        rngs: nnx.Rngs,
        deterministic: bool = False,
        **arguments: Any,
    ) -> None:
        self.linen = self_attention.SynthesizerAttention(
            variant, num_heads, max_length, **arguments, parent=None
        )
        self.in_features, self.deterministic = in_features, deterministic
        variables = _init(self.linen, rngs.params(), jnp.zeros((1, 1, in_features)))
        self.params = nnx.data(jax.tree.map(nnx.Param, variables["params"]))
        self.constants = nnx.data(jax.tree.map(nnx.Variable, variables.get(CONSTANTS, {})))
        self.rngs = nnx.data(rngs.dropout.fork() if self.linen.dropout_rate else None)

    def __call__(
        self,
        x: jax.Array,
        valid: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        return_weights: bool = False,
    ) -> Any:
        """As the Linen layer. `deterministic` and `rngs` replace the module's own for this call."""
        stream = self.rngs if rngs is None else rngs.dropout
        is_off = self.deterministic if deterministic is None else deterministic
        keys = {} if is_off or stream is None else {"dropout": stream()}
        slow = {"mask": mask, "bias": bias, "return_weights": return_weights}
        return self._apply("__call__", x, valid, segment_ids, rngs=keys, **slow)

    def prefill(
        self, x: jax.Array, valid: jax.Array | None = None, slots: int | None = None
    ) -> tuple[jax.Array, LayerCache]:
        """Attends over padded prompts, and also returns the cache that `decode` takes."""
        return self._apply("prefill", x, valid, slots)

    def decode(self, x: jax.Array, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        """Attends from each row's next token, `[batch, 1, width]`."""
        return self._apply("decode", x, cache)

    def extend(
        self, x: jax.Array, cache: LayerCache, valid: jax.Array | None = None
    ) -> tuple[jax.Array, LayerCache]:
        """`decode` for several padded tokens at once."""
        return self._apply("extend", x, cache, valid)

    def set_view(self, deterministic: bool | None = None) -> None:
        """What `nnx.view` calls.

        Args:
          deterministic: if True, turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _apply(self, method: str, x: jax.Array, *arguments: Any, **keywords: Any) -> Any:
        if x.shape[-1:] != (self.in_features,):
            raise UserError(f"in_features is {self.in_features}, but the input is {x.shape}")
        variables = jax.tree.map(
            lambda variable: variable[...],
            {"params": self.params, CONSTANTS: self.constants},
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )
        return self.linen.apply(variables, x, *arguments, method=method, **keywords)
