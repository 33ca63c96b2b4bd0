"""The shape of a model's blocks: the `model` section of a config."""

import dataclasses
from typing import Literal

from synth_flax.attention.attend import Kernel
from synth_flax.errors import UserError, require_known
from synth_flax.layers.positions import PositionBiasKind
from synth_flax.ranges import Count, Positive, Rate
from synth_flax.synthesizers.base import LayerSpec
from synth_flax.synthesizers.registry import Mixing, parse_variant

Side = Literal["encoder", "decoder"]

SIZES = {
    "micro": {"width": 64, "num_layers": 2, "num_heads": 4},
    "tiny": {"width": 128, "num_layers": 4, "num_heads": 4},
    "small": {"width": 256, "num_layers": 2, "num_heads": 4},
    "base": {"width": 512, "num_layers": 6, "num_heads": 8},
    "large": {"width": 768, "num_layers": 12, "num_heads": 12},
    "xl": {"width": 2048, "num_layers": 20, "num_heads": 32},
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A size that is left at 0 follows from `size` and from the others."""

    size: str = "tiny"
    width: Count = 0
    num_layers: Count = 0
    num_decoder_layers: Count = 0
    num_heads: Count = 0
    head_dim: Count = 0
    feed_forward_width: Count = 0
    max_length: Count = 128
    max_target_length: Count = 0

    attention: tuple[str, ...] = ("random",)
    encoder_attention: tuple[str, ...] = ()
    decoder_attention: tuple[str, ...] = ()
    mixing: Mixing = "learned"
    rank: Count = 8
    factor_size: Count | None = None
    position_bias: PositionBiasKind = "none"
    scale_logits: bool = True
    causal_encoder: bool = False

    position_embedding: Literal["learned", "sinusoidal", "none"] = "learned"
    embedding_scale: Literal["none", "input", "output"] = "input"
    tie_embeddings: bool = True
    embedding_rows: Count | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: Positive = 1e-6
    feed_forward: Literal["plain", "gated", "convolutional"] = "plain"
    activation: Literal["relu", "gelu"] = "gelu"
    use_bias: bool = False

    dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    kernel: Kernel = "auto"
    remat: bool = False
    scan: bool = False

    def __post_init__(self) -> None:
        def default(name: str, value: int) -> None:
            if not getattr(self, name):
                object.__setattr__(self, name, value)

        require_known("model.size", self.size, SIZES)
        for name, value in SIZES[self.size].items():
            default(name, value)
        if not self.head_dim and self.width % self.num_heads:
            raise UserError(
                f"model.num_heads {self.num_heads} does not divide model.width {self.width}; "
                "change one, or set model.head_dim"
            )
        default("head_dim", self.width // self.num_heads)
        default("num_decoder_layers", self.num_layers)
        default("feed_forward_width", 4 * self.width)
        default("max_target_length", self.max_length)
        if not self.attention:
            raise UserError("model.attention must name a variant")
        for variant in self.attention + self.encoder_attention + self.decoder_attention:
            parse_variant(variant)

    def is_causal(self, side: Side) -> bool:
        return side == "decoder" or self.causal_encoder

    def length(self, side: Side) -> int:
        return self.max_target_length if side == "decoder" else self.max_length

    def layer_spec(self, side: Side) -> LayerSpec:
        sizes = (self.width, self.num_heads, self.head_dim, self.length(side), self.rank)
        return LayerSpec(*sizes, self.scale_logits, self.use_bias, self.dtype, self.factor_size)

    def variants(self, side: Side) -> tuple[str, ...]:
        """The variant of each layer. A list shorter than the stack repeats."""
        own = self.encoder_attention if side == "encoder" else self.decoder_attention
        depth = self.num_layers if side == "encoder" else self.num_decoder_layers
        names = own or self.attention
        if depth % len(names):
            key = f"model.{side}_attention" if own else "model.attention"
            raise UserError(f"{key} lists {len(names)} variants for a {side} of {depth} layers")
        return names * (depth // len(names))
