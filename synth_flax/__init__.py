"""Synthesizer attention (Tay et al., 2020) in JAX and Flax."""

from synth_flax.layers.self_attention import SynthesizerAttention

__all__ = ["SynthesizerAttention"]
