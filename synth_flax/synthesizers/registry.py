"""The variants by name, their options, and their mixtures: `Σ α_n S_n(X)`."""

import dataclasses
import functools
import operator
import re
import typing
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from synth_flax.attention.mask import Mask
from synth_flax.errors import UserError, require_known
from synth_flax.synthesizers import probing
from synth_flax.synthesizers.base import LayerSpec, Synthesizer, option_names
from synth_flax.synthesizers.cross import CrossSynthesizer
from synth_flax.synthesizers.cross_dense import CrossDense
from synth_flax.synthesizers.cross_dot_product import CrossDotProduct
from synth_flax.synthesizers.cross_random import CrossRandom
from synth_flax.synthesizers.dense import Dense
from synth_flax.synthesizers.dot_product import DotProduct
from synth_flax.synthesizers.factorized_dense import FactorizedDense
from synth_flax.synthesizers.factorized_random import FactorizedRandom
from synth_flax.synthesizers.local import LocalDense, LocalDotProduct, LocalRandom, LocalSynthesizer
from synth_flax.synthesizers.local_gated import LocalGated
from synth_flax.synthesizers.random import FixedRandom, Random

Mixing = Literal["learned", "sum"]

VARIANTS: dict[str, type[Synthesizer]] = {
    "dot_product": DotProduct,
    "dense": Dense,
    "factorized_dense": FactorizedDense,
    "random": Random,
    "fixed_random": FixedRandom,
    "factorized_random": FactorizedRandom,
    "local_random": LocalRandom,
    "local_dense": LocalDense,
    "local_gated": LocalGated,
    "local_dot_product": LocalDotProduct,
}
CROSS_VARIANTS: dict[str, type[Synthesizer]] = {
    "dot_product": CrossDotProduct,
    "random": CrossRandom,
    "dense": CrossDense,
}
BUILT_IN = tuple(VARIANTS.values())
# The built-in variants' options, each of which is an argument of the layer and a key of its own.
_NAMED_DEFAULTS = {name: getattr(each, name) for each in BUILT_IN for name in option_names(each)}
NAMED_OPTIONS = tuple(_NAMED_DEFAULTS)


class Options(dict[str, Any]):
    """Variants' options by name. It is never changed, so it can be hashed with its module."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def register_variant(name: str, variant: type[Synthesizer]) -> None:
    """Lets the layer and configs use your subclass of `Synthesizer` under this name.

    A class of the same name may replace it, as when a notebook's cell is run again.
    """
    if not (isinstance(variant, type) and issubclass(variant, Synthesizer)):
        raise UserError(f"register_variant takes a subclass of Synthesizer, not {variant!r}")
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or name == "mixing":
        raise UserError(f"a variant's name has letters, digits, '_' and '-'; it cannot be {name!r}")
    if variant.__call__ is Synthesizer.__call__:
        raise UserError(f"{variant.__name__} needs a method __call__(self, x)")
    earlier = VARIANTS.get(name, variant)
    if earlier is not variant and (earlier in BUILT_IN or earlier.__name__ != variant.__name__):
        raise UserError(f"{variant.__name__} needs a name of its own; {name!r} is taken")
    for field in dataclasses.fields(variant):
        if field.name != "spec" and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{variant.__name__}'s option {field.name} needs a default")
    VARIANTS[name] = variant
    if earlier is not variant:
        jax.clear_caches()  # Compiled programs know a variant only by its name.


def parse_variant(variant: str, cross: bool = False) -> tuple[str, ...]:
    """The parts of a name such as `random+dot_product`. Cross-attention's `none` has no parts."""
    kind = "variant in model.cross_attention" if cross else "attention variant"
    parts = tuple(part.strip() for part in variant.split("+"))
    for part in parts:
        require_known(kind, part, [*CROSS_VARIANTS, "none"] if cross else VARIANTS)
        if parts.count(part) > 1:
            raise UserError(f"the {kind} '{variant}' names '{part}' twice")
    if not (cross and "none" in parts):
        return parts
    if len(parts) > 1:
        raise UserError(f"model.cross_attention '{variant}' mixes 'none' with a variant")
    return ()


def variants_by_head(variant: str) -> tuple[str, ...]:
    """The shortest list that repeats to give a name such as `dot_product|local_gated`."""
    names = tuple(name.strip() for name in variant.split("|"))
    for name in names:
        if len(parse_variant(name)) > 1 and len(set(names)) > 1:
            raise UserError(
                f"the attention variant '{variant}' gives some heads the mixture '{name}', but "
                "only a whole layer can be a mixture"
            )
    pieces = (names[:size] for size in range(1, len(names) + 1))
    return next(piece for piece in pieces if piece * (len(names) // len(piece)) == names)


def variant_parts(variant: str) -> tuple[str, ...]:
    """Each registered name in a layer's variant, whether they are joined by `+` or by `|`."""
    names = dict.fromkeys(variants_by_head(variant))
    return tuple(part for name in names for part in parse_variant(name))


def is_tied_to_length(variant: str) -> bool:
    return any(VARIANTS[part].tied_to_length for part in variant_parts(variant))


class HeadGroup(NamedTuple):
    """The heads of a layer that share a variant: those of queries, and those of keys and values."""

    variant: str
    heads: tuple[int, ...]
    kv_heads: tuple[int, ...]


def head_groups(variant: str, num_heads: int, num_kv_heads: int | None) -> tuple[HeadGroup, ...]:
    """A layer's groups, in the order of their first heads. A plain variant has one."""
    names, count = variants_by_head(variant), num_kv_heads or num_heads
    listed = variant.count("|") + 1
    if count % listed:
        raise UserError(
            f"the attention variant '{variant}' lists {listed} variants, which does not divide a "
            f"layer's {count} heads of keys and values"
        )

    def group(name: str) -> HeadGroup:
        kv_heads = tuple(head for head in range(count) if names[head % len(names)] == name)
        heads = tuple(head for head in range(num_heads) if head * count // num_heads in kv_heads)
        return HeadGroup(name, heads, kv_heads)

    return tuple(map(group, dict.fromkeys(names)))


def gather_options(owner: Any, prefix: str = "") -> Options:
    """Those of a layer or a config: its `options`, and the built-in ones that it has by name."""
    known = registered_options()
    for name in owner.options:
        if name in NAMED_OPTIONS and name not in known:
            raise UserError(f"set {prefix}{name} itself, and not in {prefix}options")
        require_known(f"option in {prefix}options", name, sorted(known or NAMED_OPTIONS))
        if not isinstance(owner.options[name], Hashable):
            raise UserError(f"option {name} must be hashable: a number, a string or a tuple")
    named = {name: getattr(owner, name) for name in NAMED_OPTIONS}
    return Options(named | {f"options.{name}": value for name, value in owner.options.items()})


def registered_options() -> set[str]:
    """The names that `options` may hold."""
    return {name for variant in VARIANTS.values() for name in _own_options(variant)}


def _own_options(variant: type[Synthesizer]) -> list[str]:
    """A field with a built-in option's name and default takes that option, and is left out."""
    defaults = {field.name: field.default for field in dataclasses.fields(variant)}
    follows = [
        name for name, default in _NAMED_DEFAULTS.items() if defaults.get(name, ...) == default
    ]
    return [name for name in option_names(variant) if name not in follows]


def option_key(variant: type[Synthesizer], name: str) -> str:
    """What sets a variant's option: an argument of the layer, or a key under `model`."""
    return f"options.{name}" if name in _own_options(variant) else name


class Mixture(nn.Module):
    """Adds its parts' logits. Learned weights are a softmax, so they always sum to 1."""

    variant: str
    mixing: Mixing
    spec: LayerSpec
    options: Mapping[str, Any] = Options()
    cross: bool = False

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> Any:
        """From a layer's input to `Logits`, or from that and the source to `CrossLogits`."""
        parts = [self._part(name, name=name) for name in self.names]
        for name, part in zip(self.names, parts, strict=True):
            if not self.path_of(name):
                nn.share_scope(self, part)
        if not self.learns_weights:
            return functools.reduce(operator.add, (_describe(part, *inputs) for part in parts))
        alpha = jax.nn.softmax(self.param("mixing", nn.initializers.zeros, (len(parts),)))
        weighted = (_weighted(*pair, *inputs) for pair in zip(parts, alpha, strict=True))
        return functools.reduce(operator.add, weighted)

    @property
    def names(self) -> tuple[str, ...]:
        return parse_variant(self.variant, self.cross)

    @nn.nowrap
    def path_of(self, part: str) -> tuple[str, ...]:
        """Where a part's weights are. Saved models have cross-attention's `query` at the top."""
        return () if self.cross and part == "dot_product" else (part,)

    @property
    def learns_weights(self) -> bool:
        return self.mixing == "learned" and len(self.names) > 1

    @property
    def parts(self) -> dict[str, Synthesizer]:
        """Each variant with its options and no weights, to be asked about itself."""
        return {name: self._part(name, parent=None) for name in self.names}

    @property
    def local_part(self) -> LocalSynthesizer | None:
        """If every part is local, one of them, whose window and sinks the layer's mask takes."""
        local = [part for part in self.parts.values() if isinstance(part, LocalSynthesizer)]
        return local[0] if local and len(local) == len(self.parts) else None

    @property
    def fixed_options(self) -> dict[str, Any]:
        """What its parts' trained weights depend on, by the keys of `options`."""
        parts = self.parts.values()
        return {
            option_key(type(p), name): value
            for p in parts
            for name, value in p.fixed_options().items()
        }

    @property
    def counts_positions(self) -> bool:
        """Whether its logits may depend on where an example starts, and not on distances alone."""
        return any(
            part.tied_to_length or getattr(part, "sinks", 0) or type(part) not in BUILT_IN
            for part in self.parts.values()
        )

    @property
    def is_tokenwise(self) -> bool:
        """Whether decoding can describe each new token's logits from that token alone."""
        return all(traits.tokenwise for traits in self._traits().values())

    @nn.nowrap
    def windowed(self, mask: Mask) -> Mask:
        local = self.local_part
        return dataclasses.replace(mask, window=local.window, sinks=local.sinks) if local else mask

    @nn.nowrap
    def checked_input(self, x_BxLxW: jax.Array, mask: Mask) -> jax.Array:
        """Refuses a part that would see past the mask, and zeroes padding that it could read."""
        for name, traits in self._traits().items():
            traits.require_fit(name, mask)
        if self.is_tokenwise or mask.valid is None:
            return x_BxLxW
        return jnp.where(mask.valid[..., None], x_BxLxW, 0)

    @nn.nowrap
    def _traits(self) -> dict[str, probing.Traits]:
        """Only users' variants are probed. The tests probe the others."""
        parts = self.parts.items()
        return {name: probing.traits(part) for name, part in parts if type(part) not in BUILT_IN}

    @nn.nowrap
    def _part(self, part: str, **placement: Any) -> Synthesizer:
        variant = (CROSS_VARIANTS if self.cross else VARIANTS)[part]
        keys = {name: option_key(variant, name) for name in option_names(variant)}
        given = {name: self.options[key] for name, key in keys.items() if key in self.options}
        own = {name: _typed(variant, name, value) for name, value in given.items()}
        return variant(self.spec, **own, **placement)


def _describe(part: Synthesizer, *inputs: jax.Array) -> Any:
    if isinstance(part, CrossSynthesizer):
        return part.describe(*inputs)
    return (probing.normalised if type(part) in BUILT_IN else probing.guarded)(part, *inputs)


def _weighted(part: Synthesizer, alpha: jax.Array, *inputs: jax.Array) -> Any:
    """Multiplies a part's logits by α. Scaling its weights is cheaper, where that is possible."""
    if (
        type(part) not in BUILT_IN
        or part.is_initializing()
        or not part.has_variable("params", part.linear_in()[0])
    ):
        return _describe(part, *inputs).scaled(alpha)

    def scale(variables: Any) -> Any:
        params = variables["params"]
        linear = {name: params[name] for name in part.linear_in()}
        return {"params": {**params, **jax.tree.map(lambda weight: alpha * weight, linear)}}

    return nn.map_variables(_describe, "params", scale)(part, *inputs)


def _typed(variant: type[Synthesizer], name: str, value: Any) -> Any:
    """A config's options are text, so this converts one to the type of the variant's field."""
    if not isinstance(value, str):
        return value
    import pydantic  # The layer alone does without it.

    kind = next(field.type for field in dataclasses.fields(variant) if field.name == name)
    if isinstance(kind, str):
        kind = typing.get_type_hints(variant)[name]
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise UserError(f"option {name} of {variant.__name__} is {value!r}: {problem}") from None
