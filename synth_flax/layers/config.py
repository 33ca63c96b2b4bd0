"""The shape of a model's blocks: the `model` section of a config."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import jax

from synth_flax.attention.attend import Kernel
from synth_flax.errors import UserError, require_known
from synth_flax.layers.positions import PositionBiasKind, Rotary
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.ranges import Count, Natural, Positive, Rate
from synth_flax.roles import Role
from synth_flax.synthesizers.local import DEFAULT_WINDOW
from synth_flax.synthesizers.registry import (
    NAMED_OPTIONS,
    HeadGroup,
    Mixing,
    Mixture,
    Options,
    gather_options,
    head_groups,
    is_tied_to_length,
    parse_variant,
    variants_by_head,
)

Side = Literal["encoder", "decoder"]
Item = TypeVar("Item")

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
    num_kv_heads: Count | None = None
    head_dim: Count = 0
    feed_forward_width: Count = 0
    max_length: Annotated[Count, Role.ADAPTABLE] = 128
    max_target_length: Annotated[Count, Role.ADAPTABLE] = 0
    # What the weights are made for, if that is more than the lengths that training cuts text to.
    context_length: Annotated[Count | None, Role.ADAPTABLE] = None
    target_context_length: Annotated[Count | None, Role.ADAPTABLE] = None

    attention: Annotated[tuple[str, ...], Role.ADAPTABLE] = ("random",)
    encoder_attention: Annotated[tuple[str, ...], Role.ADAPTABLE] = ()
    decoder_attention: Annotated[tuple[str, ...], Role.ADAPTABLE] = ()
    mixing: Annotated[Mixing, Role.ADAPTABLE] = "learned"
    rank: Annotated[Count, Role.ADAPTABLE] = 8
    factor_size: Annotated[Count | None, Role.ADAPTABLE] = None
    window: Annotated[Count | tuple[Count, ...], Role.ADAPTABLE] = DEFAULT_WINDOW
    sinks: Annotated[Natural, Role.ADAPTABLE] = 0
    options: Annotated[dict[str, str], Role.ADAPTABLE] = dataclasses.field(default_factory=Options)
    query_key_norm: bool = False
    position_bias: Annotated[PositionBiasKind, Role.ADAPTABLE] = "none"
    scale_logits: bool = True
    causal_encoder: bool = False

    position_embedding: Literal["learned", "sinusoidal", "rotary", "none"] = "learned"
    rope_theta: Positive = Rotary.theta
    rope_factor: Positive = Rotary.factor
    rope_original_length: Count | None = None
    rope_low_frequency_factor: Positive = Rotary.low_frequency_factor
    rope_high_frequency_factor: Positive = Rotary.high_frequency_factor

    embedding_scale: Literal["none", "input", "output"] = "input"
    tie_embeddings: bool = True
    embedding_rows: Count | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["before", "after"] = "before"
    norm_epsilon: Positive = 1e-6
    feed_forward: Literal["plain", "gated", "convolutional"] = "plain"
    activation: Literal["relu", "gelu", "gelu_exact", "silu"] = "gelu"
    use_bias: bool = False
    query_key_value_bias: bool = False

    # These are for networks that are an encoder with a head, such as BERT.
    token_types: Natural = 0
    separator_id: Natural | None = None
    pooling: Annotated[Literal["mean", "first"], Role.ADAPTABLE] = "mean"
    pooler: Annotated[Literal["none", "tanh", "relu"], Role.ADAPTABLE] = "none"
    output_transform: bool = False

    dropout: Annotated[Rate, Role.NUMERICS] = 0.0
    attention_dropout: Annotated[Rate, Role.NUMERICS] = 0.0
    dtype: Annotated[Literal["float32", "bfloat16"], Role.NUMERICS] = "float32"
    param_dtype: Annotated[Literal["float32", "bfloat16"], Role.NUMERICS] = "float32"
    precision: Annotated[Literal["default", "high", "highest"], Role.NUMERICS] = "default"
    kernel: Annotated[Kernel, Role.MACHINE] = "auto"
    remat: Annotated[bool, Role.USAGE] = False
    scan: Annotated[bool, Role.USAGE] = False

    # These are for an encoder-decoder. The ratio is of source tokens to target tokens.
    cross_attention: Annotated[tuple[str, ...], Role.ADAPTABLE] = ("dot_product",)
    length_ratio: Annotated[Positive | None, Role.ADAPTABLE] = None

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
        if not self.cross_attention:
            raise UserError("model.cross_attention must name a variant, or none")
        for variant in self.cross_attention:
            parse_variant(variant, cross=True)
        object.__setattr__(self, "options", Options(self.options))
        gather_options(self, "model.")
        if self.num_heads % (self.num_kv_heads or 1):
            raise UserError(
                f"model.num_kv_heads {self.num_kv_heads} does not divide "
                f"model.num_heads {self.num_heads}"
            )
        self._simplify_lists()
        if self.kernel == "pallas" and self.precision != "default":
            raise UserError(
                "model.kernel=pallas has only model.precision=default; set model.kernel=auto"
            )
        if self.separator_id is not None and self.token_types < 2:
            raise UserError("model.separator_id needs model.token_types of at least 2")
        if self.rope_low_frequency_factor >= self.rope_high_frequency_factor:
            raise UserError(
                "model.rope_low_frequency_factor must be below .rope_high_frequency_factor"
            )

    def _simplify_lists(self) -> None:
        """Checks the variants, and gives equal layers one spelling so that they compare equal."""
        for key in ("attention", "encoder_attention", "decoder_attention"):
            for variant in getattr(self, key):
                head_groups(variant, self.num_heads, self.num_kv_heads)
            simplest = tuple("|".join(variants_by_head(name)) for name in getattr(self, key))
            object.__setattr__(self, key, simplest)
        if isinstance(self.window, Sequence):
            windows = tuple(self.window)
            if not windows:
                raise UserError("model.window needs a value")
            object.__setattr__(self, "window", windows if len(set(windows)) > 1 else windows[0])

    def ignores_attention(self, sides: Sequence[Side]) -> bool:
        """Whether each side has a list of its own, so that `attention` reaches no layer."""
        return all(getattr(self, f"{side}_attention") for side in sides)

    def is_causal(self, side: Side) -> bool:
        return side == "decoder" or self.causal_encoder

    def training_length(self, side: Side) -> int:
        return self.max_target_length if side == "decoder" else self.max_length

    def length(self, side: Side) -> int:
        """The number of positions that the weights are made for."""
        own = self.target_context_length if side == "decoder" else None
        return max(self.training_length(side), own or self.context_length or 0)

    def context(self, side: Side) -> int | None:
        """The most tokens that the model reads at once, or None if it takes any number."""
        return None if self.is_length_free(side) and self.is_windowed(side) else self.length(side)

    def is_length_free(self, side: Side) -> bool:
        """Whether no weight is tied to a position, so that an input may have any length."""
        is_tied = any(map(is_tied_to_length, self.variants(side)))
        return self.position_embedding != "learned" and not is_tied

    def is_windowed(self, side: Side) -> bool:
        """Whether every head is local, so that the cache never fills."""
        return all(mixture.local_part for mixture in self.mixtures(side))

    @property
    def rotary(self) -> Rotary | None:
        if self.position_embedding != "rotary":
            return None
        factors = (self.rope_low_frequency_factor, self.rope_high_frequency_factor)
        return Rotary(self.rope_theta, self.rope_factor, self.rope_original_length, *factors)

    def matmul_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Sets `precision` for what is traced inside. `default` leaves the caller's own setting."""
        if self.precision == "default":
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.precision)

    def attention_arguments(self, side: Side, window: int) -> dict[str, Any]:
        """The arguments of `SynthesizerAttention` for a layer with this window, but its variant."""
        alike = (
            *("num_heads", "num_kv_heads", "head_dim", "mixing", "options", *NAMED_OPTIONS),
            *("use_bias", "query_key_value_bias", "query_key_norm", "norm_epsilon"),
            *("scale_logits", "dtype", "kernel"),
        )
        return {name: getattr(self, name) for name in alike} | {
            "max_length": None if self.is_length_free(side) else self.length(side),
            "window": window,
            "causal": self.is_causal(side),
            "rotary": self.rotary or False,
            "dropout_rate": self.attention_dropout,
        }

    def mixture(self, side: Side, variant: str, window: int) -> Mixture:
        """The module that makes the logits of a layer whose heads all have this variant."""
        return self._layer(side, variant, window).mixture(self.width, self.dtype)

    def group_mixtures(self, side: Side, variant: str, window: int) -> dict[HeadGroup, Mixture]:
        """For each group of heads in such a layer, the module that makes its logits."""
        return self._layer(side, variant, window).mixtures(self.width, self.dtype)

    def mixtures(self, side: Side) -> list[Mixture]:
        """Those of every group of heads in the stack. Equal layers count once."""
        kinds = dict.fromkeys(zip(self.variants(side), self.windows(side), strict=True))
        return [each for kind in kinds for each in self.group_mixtures(side, *kind).values()]

    def _layer(self, side: Side, variant: str, window: int) -> SynthesizerAttention:
        return SynthesizerAttention(variant, **self.attention_arguments(side, window), parent=None)

    def with_options_fixed(self, sides: Sequence[Side]) -> "ModelConfig":
        """Spells out the options whose defaults would otherwise follow a change of length."""
        fixed: dict[str, Any] = {}
        for side in reversed(sides):
            for mixture in self.mixtures(side):
                fixed |= mixture.fixed_options
        fixed.pop("window", None)  # It never follows the length, and may differ by layer.
        return dataclasses.replace(self, **{k: v for k, v in fixed.items() if k in NAMED_OPTIONS})

    def variants(self, side: Side) -> tuple[str, ...]:
        """The variant of each layer. A list shorter than the stack repeats."""
        own = self.encoder_attention if side == "encoder" else self.decoder_attention
        key = f"model.{side}_attention" if own else "model.attention"
        return self._for_each_layer(side, key, own or self.attention, "variants")

    def windows(self, side: Side) -> tuple[int, ...]:
        """The window of each layer, which only its local heads use. A short list repeats."""
        listed = self.window if isinstance(self.window, tuple) else (self.window,)
        return self._for_each_layer(side, "model.window", listed, "windows")

    def cross_variants(self) -> tuple[str, ...]:
        """The cross-attention of each decoder layer. A list shorter than the stack repeats."""
        key = "model.cross_attention"
        return self._for_each_layer("decoder", key, self.cross_attention, "variants")

    def layer_kinds(self, side: Side) -> list[tuple[str, int, str]]:
        """Each layer's variant, window and cross-attention. Equal neighbours can be scanned."""
        variants = self.variants(side)
        crossing = self.cross_variants() if side == "decoder" else ("none",) * len(variants)
        return list(zip(variants, self.windows(side), crossing, strict=True))

    def _for_each_layer(
        self, side: Side, key: str, items: tuple[Item, ...], noun: str
    ) -> tuple[Item, ...]:
        depth = self.num_layers if side == "encoder" else self.num_decoder_layers
        if depth % len(items):
            stack = "an encoder" if side == "encoder" else "a decoder"
            raise UserError(f"{key} lists {len(items)} {noun} for {stack} of {depth} layers")
        return items * (depth // len(items))

    @property
    def cross_parts(self) -> set[str]:
        """The parts that any layer's cross-attention has."""
        return {part for name in self.cross_attention for part in parse_variant(name, cross=True)}

    @property
    def lacks_length_ratio(self) -> bool:
        """Whether a layer needs the ratio, and it has yet to be measured."""
        return self.length_ratio is None and bool(self.cross_parts - {"dot_product"})
