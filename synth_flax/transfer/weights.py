"""Moves variables from one network to another, and fails on any that it cannot explain."""

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from synth_flax.errors import UserError
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Network, Variables
from synth_flax.models.parameters import LayerAddress, Path, layer_addresses
from synth_flax.models.shapes import unscanned, variable_shapes
from synth_flax.synthesizers.factorized_dense import factor_sizes
from synth_flax.synthesizers.registry import VARIANTS, Mixing, parse_variant
from synth_flax.transfer.lengths import resize

# One layer's `Mixture`, by paths such as `("params", "random", "table")`.
Flat = dict[Path, jax.Array]

MIXING = ("params", "mixing")
# What a change of variant, position bias or head may add or drop.
_REPLACEABLE = {"logits", "position_bias", "head"}


class Recipe(NamedTuple):
    parts: tuple[str, ...]
    mixing: Mixing

    @classmethod
    def of(cls, variant: str, mixing: Mixing) -> "Recipe":
        parts = parse_variant(variant)
        return cls(parts, mixing if len(parts) > 1 else "sum")

    def keeps_all_of(self, before: "Recipe") -> bool:
        return set(before.parts) <= set(self.parts)

    def weights(self, variables: Flat) -> dict[str, jax.Array | float]:
        """Each part's α."""
        if self.mixing == "sum":
            return dict.fromkeys(self.parts, 1.0)
        return dict(zip(self.parts, jax.nn.softmax(variables[MIXING]), strict=True))


def scale_parts(variables: Flat, factors: Mapping[str, jax.Array | float]) -> Flat:
    """Multiplies the logits of each named part by its factor."""

    def scale(path: Path, array: jax.Array) -> jax.Array:
        _, part, *inside = path
        is_scaled = part in factors and inside[0] in VARIANTS[part].linear_in
        return array * factors[part] if is_scaled else array

    return {path: scale(path, array) for path, array in variables.items()}


def remix(old: Flat, new: Flat, before: Recipe, after: Recipe) -> Flat:
    """`new` has the kept parts' weights already. If all are kept, the others start at zero."""
    was, now = before.weights(old), after.weights(new)
    factors = {part: was[part] / now[part] for part in after.parts if part in was}
    silenced = dict.fromkeys(after.parts, 0.0) if after.keeps_all_of(before) else {}
    return scale_parts(new, {**silenced, **factors})


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Making one checks it, from shapes alone. `new_head` is for a classifier with other labels."""

    before: Network
    after: Network
    new_head: bool = False

    def __post_init__(self) -> None:
        for layer in layer_addresses(self.after):
            if self._source_layer(layer) not in layer_addresses(self.before):
                raise UserError(f"the saved model has no layer {layer}")
            self._check_factors(layer)
        for path in self.new:
            if not _REPLACEABLE & set(path):
                raise UserError(f"the saved model has no {_name(path)}")
        for path in self.dropped:
            # A classifier has no use for a decoder, or for an output matrix.
            headless = self.after.num_classes and (path[1] == "decoder" or path[-1] == "outputs")
            if not (headless or _REPLACEABLE & set(path)):
                raise UserError(f"the new model has no place for {_name(path)}")
        for path in self.resized:
            if not {"logits", "positions"} & set(path):
                was, now = self._old[self._sources[path]], self._new[path]
                raise UserError(f"{_name(path)} was {was} and is now {now}")

    @property
    def new(self) -> list[Path]:
        return [path for path in self._new if path not in self._sources]

    @property
    def dropped(self) -> list[Path]:
        return sorted(self._old.keys() - self._sources.values())

    @property
    def resized(self) -> list[Path]:
        return [path for path, old in self._sources.items() if self._old[old] != self._new[path]]

    @property
    def remixed(self) -> list[LayerAddress]:
        return [x for x in layer_addresses(self.after) if len(set(self.recipes(x))) > 1]

    @property
    def changes_nothing(self) -> bool:
        return self._old == self._new and not (self.new or self.remixed)

    def recipes(self, layer: LayerAddress) -> tuple[Recipe, Recipe]:
        """How a layer of the new network made its logits before, and how it does now."""
        before, after = self.before.config, self.after.config
        return (
            Recipe.of(self._source_layer(layer).variant(before), before.mixing),
            Recipe.of(layer.variant(after), after.mixing),
        )

    def __call__(self, old: Variables, fresh: Variables) -> Variables:
        """Takes what `old` lacks from `fresh`, the new network's. Gives the layers unstacked."""
        was, now = flatten_dict(unstack_layers(old)), flatten_dict(unstack_layers(fresh))
        now |= {
            path: resize(was[source], now[path].shape) for path, source in self._sources.items()
        }
        for layer in self.remixed:
            own_before, own = self._source_layer(layer).select(was), layer.select(now)
            now |= layer.place(remix(own_before, own, *self.recipes(layer)))
        return unflatten_dict(now)

    def report(self) -> Iterator[str]:
        yield f"loaded {len(self._sources)} arrays"
        lists = {"resized": self.resized, "new": self.new, "dropped": self.dropped}
        yield from (f"{label}: {summarise(paths)}" for label, paths in lists.items() if paths)

    @functools.cached_property
    def _old(self) -> dict[Path, tuple[int, ...]]:
        return _shapes(self.before)

    @functools.cached_property
    def _new(self) -> dict[Path, tuple[int, ...]]:
        return _shapes(self.after)

    @functools.cached_property
    def _sources(self) -> dict[Path, Path]:
        """For each new path that is loaded, its old one."""
        stale = {(*layer.logits_path("params"), "mixing") for layer in self.remixed}
        sources = {path: (path[0], self._source_side(path[1]), *path[2:]) for path in self._new}
        return {
            path: source
            for path, source in sources.items()
            if source in self._old and path not in stale and not (self.new_head and "head" in path)
        }

    def _source_side(self, name: str) -> str:
        """A language model's stack becomes a classifier's encoder."""
        return "decoder" if name == "encoder" and "encoder" not in self.before.sides else name

    def _source_layer(self, layer: LayerAddress) -> LayerAddress:
        return layer if layer.side in self.before.sides else layer._replace(side="decoder")

    def _check_factors(self, layer: LayerAddress) -> None:
        """Factors of another size would be cropped like positions, and mean something else."""
        before = self.before.config.layer_spec(self._source_layer(layer).side)
        after = self.after.config.layer_spec(layer.side)
        kept = set.intersection(*(set(recipe.parts) for recipe in self.recipes(layer)))
        was, now = (factor_sizes(spec.max_length, spec.factor_size)[1] for spec in (before, after))
        if "factorized_dense" in kept and was != now:
            raise UserError(f"the factor size of {layer} was {was} and is now {now}")
        if "factorized_random" in kept and before.rank != after.rank:
            raise UserError(f"model.rank was {before.rank} and is now {after.rank}")


def summarise(paths: Collection[Path]) -> str:
    """Each name once, with the layers that have it: `decoder/layer_{0,1}/norm/scale`."""
    layers: dict[str, list[int]] = collections.defaultdict(list)
    for name in map(_name, paths):
        number = re.search(r"(?<=/layer_)\d+", name)
        layers[re.sub(r"(?<=/layer_)\d+", "#", name)] += [int(number[0])] if number else []
    return ", ".join(
        name.replace("#", "{" + ",".join(map(str, sorted(numbers))) + "}")
        for name, numbers in layers.items()
    )


def _shapes(network: Network) -> dict[Path, tuple[int, ...]]:
    shapes = variable_shapes(unscanned(network))
    return {path: leaf.shape for path, leaf in flatten_dict(shapes).items()}


def _name(path: Path) -> str:
    return "/".join(path[1:])
