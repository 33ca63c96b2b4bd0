"""One attention layer, forward and backward, beside its peers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from synth_flax.attention.attend import Kernel
from synth_flax.benchmark.devices import check_fit, platform
from synth_flax.benchmark.sweep import Entry, Masks, Point
from synth_flax.benchmark.timing import MIB, Case
from synth_flax.errors import UserError
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.mesh_axes import BATCH, SEQUENCE
from synth_flax.models.flops import attention_flops
from synth_flax.models.parameters import Path, map_parameters, tensor_axis
from synth_flax.models.shapes import size_in_bytes
from synth_flax.parallel.mesh import by_rows, weight_sharding
from synth_flax.synthesizers.local import DEFAULT_WINDOW
from synth_flax.synthesizers.registry import is_tied_to_length

Apply = Callable[[Any, jax.Array, Masks], Any]
# What cuDNN takes on every GPU that it supports.
CUDNN_LARGEST_HEAD = 128


@dataclasses.dataclass(frozen=True)
class LayerBenchmark:
    variants: Sequence[str]
    peers: Sequence[str]
    mesh: Mesh
    width: int
    heads: int
    causal: bool
    padded: bool
    packed: bool
    kernel: Kernel
    window: int = DEFAULT_WINDOW
    sinks: int = 0

    def entries(self, point: Point) -> dict[str, Entry]:
        if self.width % self.heads:
            raise UserError(f"--heads {self.heads} does not divide --width {self.width}")
        check_fit(self.mesh, point.batch, self.heads, self.kernel)
        if (count := self.mesh.shape[SEQUENCE]) > 1:
            if point.length % count:
                raise UserError(f"--sequence {count} does not divide the length {point.length}")
            if tied := next(filter(is_tied_to_length, self.variants), None):
                raise UserError(f"--sequence cannot split '{tied}', whose weights are by position")
        peers: dict[str, Callable[[Point], Entry]]
        peers = {"flax": self._flax, "jax": self._jax, "torch": self._torch}
        peers["projections"] = self._projections
        peers["jax_window"] = functools.partial(self._jax, window=self.window)
        peers["torch_window"] = functools.partial(self._torch, window=self.window)
        entries = {name: peers[name](point) for name in self.peers}
        return entries | {name: self._synthesizer(name, point) for name in self.variants}

    def _layer(self, variant: str, point: Point) -> SynthesizerAttention:
        options: dict[str, Any] = {
            "kernel": self.kernel,
            "window": self.window,
            "sinks": self.sinks,
        }
        return SynthesizerAttention(variant, self.heads, point.length, self.causal, **options)

    def _synthesizer(self, variant: str, point: Point) -> Entry:
        layer = self._layer(variant, point)
        facts = {}
        if self.causal:
            x = jax.ShapeDtypeStruct((point.batch, point.length, self.width), point.dtype)
            prefill = functools.partial(layer.init_with_output, method="prefill")
            (_, cache), _ = jax.eval_shape(prefill, jax.random.key(0), x)
            facts["cache_mib"] = size_in_bytes(cache) / MIB
        case = self._case(
            point,
            layer,
            lambda variables, x, masks: layer.apply(variables, x, *masks),
            lambda path: tensor_axis(("attention", *path)),
        )
        return self._entry(case, variant, point, **facts)

    def _projections(self, point: Point) -> Entry:
        """Only the value and output projections, which every variant has."""
        dense = functools.partial(nn.Dense, self.width, use_bias=False, dtype=point.dtype)
        layer = nn.Sequential([dense(), dense()])
        case = self._case(
            point,
            layer,
            lambda variables, x, _: layer.apply(variables, x),
            lambda path: 1 if "layers_0" in path else 0,
        )
        tokens = point.batch * point.length
        return Entry(case, tokens, 3 * 2 * 2 * tokens * self.width**2)

    def _flax(self, point: Point) -> Entry:
        layer = nn.MultiHeadDotProductAttention(self.heads, dtype=point.dtype, use_bias=False)

        def apply(variables: Any, x: jax.Array, masks: Masks) -> Any:
            causal = nn.make_causal_mask(x[:1, :, 0]) if self.causal else None
            mask = nn.combine_masks(masks.visible(causal=False), causal, dtype=bool)
            return layer.apply(variables, x, mask=mask)

        return self._entry(self._case(point, layer, apply, _flax_heads), "dot_product", point)

    def _jax(self, point: Point, window: int | None = None) -> Entry:
        """Flax's projections around `jax.nn.dot_product_attention`."""
        size, on_gpu = self.width // self.heads, platform(self.mesh) == "gpu"
        fits = point.dtype == "bfloat16" and size % 8 == 0 and size <= CUDNN_LARGEST_HEAD
        cudnn = on_gpu and fits

        def apply(variables: Any, x: jax.Array, masks: Masks) -> Any:
            # cuDNN would expand a mask of padding into a bias, but takes lengths as they are.
            by_lengths = masks.segments is None and masks.valid is not None and not self.causal

            def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
                return jax.nn.dot_product_attention(
                    *(query, key, value),
                    mask=None if by_lengths else masks.visible(self.causal),
                    key_value_seq_lengths=masks.valid.sum(1, "int32") if by_lengths else None,
                    is_causal=self.causal,
                    local_window_size=(window - 1, 0 if self.causal else window - 1)
                    if window
                    else None,
                    implementation="cudnn" if cudnn else "xla",
                )

            return layer.clone(attention_fn=attend).apply(variables, x)

        layer = nn.MultiHeadDotProductAttention(self.heads, dtype=point.dtype, use_bias=False)
        note = "cuDNN, a path that is untested on a GPU" if cudnn else "XLA, as cuDNN does not fit"
        case = self._case(point, layer, apply, _flax_heads)
        return self._entry(case, _peer_variant(window), point, **({"note": note} if on_gpu else {}))

    def _torch(self, point: Point, window: int | None = None) -> Entry:
        from synth_flax.benchmark.pytorch import layer_program

        sizes = (self.width, self.heads, self.causal)
        program = layer_program(point, *sizes, self._masks(point), platform(self.mesh), window)
        return self._entry(program, _peer_variant(window), point)

    def _entry(self, case: Any, variant: str, point: Point, **facts: Any) -> Entry:
        mixtures = self._layer(variant, point).mixtures(self.width, point.dtype).values()
        flops = sum(attention_flops(mixture, point.batch, point.length) for mixture in mixtures)
        return Entry(case, point.batch * point.length, flops, facts=facts)

    def _case(
        self, point: Point, layer: nn.Module, apply: Apply, heads: Callable[[Path], int | None]
    ) -> Case:
        """`heads` gives the axis of a parameter that tensor parallelism splits."""

        def sharding(path: Path, weight: jax.Array) -> Any:
            return weight_sharding(self.mesh, weight.shape, heads(path), stacked=False)

        def place(path: Path, weight: jax.Array) -> Any:
            return jax.lax.with_sharding_constraint(weight, sharding(path, weight))

        def arguments() -> tuple[Any, ...]:
            shape = (2, point.batch, point.length, self.width)
            x, d_y = jax.random.normal(jax.random.key(1), shape, point.dtype)
            return layer.init(jax.random.key(0), x), x, self._masks(point), d_y

        def forward_and_backward(variables: Any, x: jax.Array, masks: Masks, d_y: jax.Array) -> Any:
            def forward(params: Any, x: jax.Array) -> Any:
                return apply(variables | {"params": params}, x, masks)

            y, pull_back = jax.vjp(forward, variables["params"], x)
            d_params, d_x = pull_back(d_y)
            return y, map_parameters(place, {"params": d_params}), d_x

        with jax.set_mesh(self.mesh):
            weights = map_parameters(sharding, jax.eval_shape(arguments)[0])
        by_tokens = NamedSharding(self.mesh, PartitionSpec(BATCH, SEQUENCE))
        shardings = weights, by_tokens, by_rows(self.mesh), by_tokens
        return Case(forward_and_backward, arguments, self.mesh, shardings=shardings)

    def _masks(self, point: Point) -> Masks:
        return Masks.create(point.batch, point.length, self.padded, self.packed)


def _flax_heads(path: Path) -> int:
    return 0 if "out" in path else 1


def _peer_variant(window: int | None) -> str:
    """Our variant that does the same useful work as the peer."""
    return "local_dot_product" if window else "dot_product"
