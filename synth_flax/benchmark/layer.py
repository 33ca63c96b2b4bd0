"""One attention layer, forward and backward, beside Flax's own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.attend import Kernel
from synth_flax.benchmark.timing import Case, time_interleaved
from synth_flax.layers.self_attention import SynthesizerAttention

FLAX = "flax"


@dataclasses.dataclass(frozen=True)
class LayerBenchmark:
    batch: int
    length: int
    width: int
    heads: int
    causal: bool
    padded: bool
    dtype: str
    kernel: Kernel

    def run(self, variants: Sequence[str], repeats: int) -> list[dict[str, Any]]:
        cases = {name: self._synthesizer(name) for name in variants}
        timings = time_interleaved({FLAX: self._flax(), **cases}, repeats)
        return [
            {
                "variant": name,
                "median_ms": 1000 * timing.median,
                "min_ms": 1000 * min(timing.seconds),
                "max_ms": 1000 * max(timing.seconds),
                "speedup_over_flax": timings[FLAX].median / timing.median,
                "scratch_mib": timing.scratch_bytes / 2**20,
                "compile_s": timing.compile_seconds,
            }
            for name, timing in timings.items()
        ]

    def _synthesizer(self, variant: str) -> Case:
        layer = SynthesizerAttention(
            variant, self.heads, self.length, self.causal, kernel=self.kernel
        )
        return self._case(layer, layer.apply)

    def _flax(self) -> Case:
        layer = nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype, use_bias=False)

        def apply(variables: Any, x: jax.Array, valid: jax.Array | None) -> Any:
            mask = nn.combine_masks(
                None if valid is None else valid[:, None, None],
                nn.make_causal_mask(x[:1, :, 0]) if self.causal else None,
                dtype=bool,
            )
            return layer.apply(variables, x, mask=mask)

        return self._case(layer, apply)

    def _case(self, layer: nn.Module, apply: Callable[..., Any]) -> Case:
        def forward_and_backward(variables: Any, x: jax.Array, valid: Any, d_y: jax.Array) -> Any:
            y, pull_back = jax.vjp(lambda variables, x: apply(variables, x, valid), variables, x)
            return y, pull_back(d_y)

        x, valid, d_y = self._inputs
        return Case(
            forward_and_backward, (jax.jit(layer.init)(jax.random.key(0), x), x, valid, d_y)
        )

    @functools.cached_property
    def _inputs(self) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        shape = (2, self.batch, self.length, self.width)
        x, d_y = jax.random.normal(jax.random.key(1), shape, self.dtype)
        lengths = jnp.linspace(self.length, self.length / 2, self.batch)
        return x, jnp.arange(self.length) < lengths[:, None] if self.padded else None, d_y
