"""Moves variables from one network to another, and fails on any that it cannot explain."""

import collections
import dataclasses
import functools
import operator
import re
from collections.abc import Collection, Iterator

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from synth_flax.errors import UserError
from synth_flax.layers.cross_attention import cross_mixture
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Network, Variables
from synth_flax.models.parameters import LayerAddress, Path, layer_addresses, place, select
from synth_flax.models.shapes import unscanned, variable_shapes
from synth_flax.synthesizers.base import resize_rows
from synth_flax.synthesizers.registry import Mixture, option_key
from synth_flax.transfer.heads import Overlap, overlaps, weights_by_head
from synth_flax.transfer.mixtures import (
    at_own_length,
    inherited_parts,
    inherited_paths,
    regroup,
    remix,
)

# What a change of variant, position bias or head may add or drop.
_REPLACEABLE = {"logits", "position_bias", "head", "cross_attention", "cross_attention_norm"}


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Checked when made, from shapes alone. `new_head` is for a classifier with other labels."""

    before: Network
    after: Network
    new_head: bool = False

    def __post_init__(self) -> None:
        for layer in layer_addresses(self.after):
            if self._source_layer(layer) not in layer_addresses(self.before):
                raise UserError(f"the saved model has no layer {layer}")
        for layer in layer_addresses(self.after):
            self._check_options(layer)
        for path in self.new:
            if not _REPLACEABLE & set(path):
                raise UserError(f"the saved model has no {_name(path)}")
        for path in self.dropped:
            # A classifier has no use for a decoder, or for an output matrix.
            headless = self.after.num_classes and (path[1] == "decoder" or path[-1] == "outputs")
            if not (headless or _REPLACEABLE & set(path)):
                raise UserError(f"the new model has no place for {_name(path)}")
        for path, was in self._resized.items():
            if not {"logits", "positions"} & set(path):
                raise UserError(f"{_name(path)} was {was} and is now {self._new[path]}")
            # A variant that cannot be resized says so now.
            jax.eval_shape(functools.partial(self._resize, path), jax.ShapeDtypeStruct(was, "f"))

    @property
    def new(self) -> list[Path]:
        """The arrays that start afresh, in all of their heads or in some."""
        return [path for path in self._new if None in self._origins[path]]

    @property
    def dropped(self) -> list[Path]:
        used = set().union(*self._origins.values())
        return sorted(path for path in self._old if path not in used)

    @property
    def resized(self) -> list[Path]:
        return list(self._resized)

    @property
    def untrained(self) -> list[Path]:
        """The arrays that are new, or that have grown new positions."""
        sizes = {path: (was, self._new[path]) for path, was in self._resized.items()}
        return self.new + [path for path in sizes if any(map(operator.lt, *sizes[path]))]

    @property
    def changes_nothing(self) -> bool:
        return self._old == self._new and not (self.new or self._remixed or self._regrouped)

    def mixtures(self, layer: LayerAddress) -> tuple[Mixture, Mixture]:
        """How a layer with one group of heads made its logits before, and how it does now."""
        before = self._source_layer(layer).mixture(self.before.config)
        return before, layer.mixture(self.after.config)

    def __call__(self, old: Variables, fresh: Variables) -> Variables:
        """Takes what `old` lacks from `fresh`, the new network's. Gives the layers unstacked."""
        was, now = flatten_dict(unstack_layers(old)), flatten_dict(unstack_layers(fresh))
        now |= {path: self._resize(path, was[source]) for path, source in self._sources.items()}
        for root, mixtures in self._remixed.items():
            own_before = select((self._source_side(root[0]), *root[1:]), was)
            now |= place(root, remix(own_before, select(root, now), *mixtures))
        for layer, pieces in self._regrouped.items():
            own_before = self._source_layer(layer).select(was)
            now |= layer.place(regroup(own_before, layer.select(now), pieces))
        return unflatten_dict(now)

    def report(self) -> Iterator[str]:
        yield f"loaded {len(self._new) - len(self.new)} arrays"
        lists = {"resized": self.resized, "new": self.new, "dropped": self.dropped}
        yield from (f"{label}: {summarise(paths)}" for label, paths in lists.items() if paths)

    @functools.cached_property
    def _old(self) -> dict[Path, tuple[int, ...]]:
        return _shapes(self.before)

    @functools.cached_property
    def _new(self) -> dict[Path, tuple[int, ...]]:
        return _shapes(self.after)

    @functools.cached_property
    def _overlaps(self) -> dict[LayerAddress, list[Overlap]]:
        before, after = self.before.config, self.after.config
        return {
            layer: overlaps(self._source_layer(layer).mixtures(before), layer.mixtures(after))
            for layer in layer_addresses(self.after)
        }

    @functools.cached_property
    def _regrouped(self) -> dict[LayerAddress, list[Overlap]]:
        """The layers that change, and that have several groups of heads before or after."""
        return {
            layer: pieces
            for layer, pieces in self._overlaps.items()
            if len(pieces) > 1 and any(piece.old != piece.new for piece in pieces)
        }

    @functools.cached_property
    def _remixed(self) -> dict[Path, tuple[Mixture, Mixture]]:
        """Each mixture whose parts or mixing change, before and after, by its module's path."""
        whole = (layer for layer, pieces in self._overlaps.items() if len(pieces) == 1)
        found = {layer.logits_path: self.mixtures(layer) for layer in whole}
        before, after = self.before.config, self.after.config
        crossing = after.cross_variants() if len(self.after.sides) == 2 else ()
        for number, variant in enumerate(crossing):
            was = cross_mixture(before, before.cross_variants()[number])
            root = ("decoder", f"layer_{number}", "cross_attention")
            found[root] = was, cross_mixture(after, variant)
        return {
            root: (was, now)
            for root, (was, now) in found.items()
            if (was.names, was.learns_weights) != (now.names, now.learns_weights)
        }

    @functools.cached_property
    def _sources(self) -> dict[Path, Path]:
        """For each new path that is loaded with all its heads in place, its old one."""
        stale = {("params", *root, "mixing") for root in self._remixed}
        stale |= {path for x in self._regrouped for path in x.place(x.select(self._new))}
        sources = {path: (path[0], self._source_side(path[1]), *path[2:]) for path in self._new}
        for root, mixtures in self._remixed.items():
            inherited, at = inherited_parts(*mixtures), 1 + len(root)
            for path in place(root, select(root, self._new)):
                part = inherited.get(path[at], path[at])
                sources[path] = (*sources[path][:at], part, *path[at + 1 :])
        return {
            path: source
            for path, source in sources.items()
            if source in self._old
            and path not in stale
            and not (self.new_head and path[1] == "head")
        }

    @functools.cached_property
    def _origins(self) -> dict[Path, set[Path | None]]:
        """For each new path, the old ones that its heads come from. None is for fresh heads."""
        moved: dict[Path, set[Path | None]] = collections.defaultdict(set)
        for layer, pieces in self._regrouped.items():
            root = self._source_layer(layer).logits_path
            for piece in pieces:
                inherited = inherited_paths(piece.before, piece.after)
                for path, own in layer.place({x: x for x in weights_by_head(piece.after)}).items():
                    source = inherited.get(own)
                    moved[path].add(source and (source[0], *root, *source[1:]))
        return {path: moved.get(path, {self._sources.get(path)}) for path in self._new}

    @functools.cached_property
    def _resized(self) -> dict[Path, tuple[int, ...]]:
        """The old shape of each array whose shape changes, other than by regrouping its heads."""
        shapes = {}
        for path, origins in self._origins.items():
            for source in filter(None, origins):
                was = self._old[source]
                shapes[path] = was if path in self._sources else (*self._new[path][:1], *was[1:])
        return {path: was for path, was in shapes.items() if was != self._new[path]}

    def _source_side(self, name: str) -> str:
        """A language model's stack becomes a classifier's encoder."""
        return "decoder" if name == "encoder" and "encoder" not in self.before.sides else name

    def _source_layer(self, layer: LayerAddress) -> LayerAddress:
        return layer if layer.side in self.before.sides else layer._replace(side="decoder")

    def _resize(self, path: Path, array: jax.Array) -> jax.Array:
        shape = self._new[path]
        if array.shape == shape:
            return array
        if path[-1] == "positions" and "logits" not in path:
            return resize_rows(array, 0, shape[0])
        layer = next(layer for layer in layer_addresses(self.after) if layer.select({path: None}))
        mixtures = layer.mixtures(self.after.config).values()
        mixture = next(each for each in mixtures if path[5] in each.names)
        return at_own_length(mixture, (path[0], *path[5:]), array, shape)

    def _check_options(self, layer: LayerAddress) -> None:
        """Refuses a changed option that trained weights depend on, even if their shapes fit."""
        for piece in self._overlaps[layer]:
            before, after = piece.before.parts, piece.after.parts
            for name in before.keys() & after.keys():
                was, now = before[name].fixed_options(), after[name].fixed_options()
                for option in (option for option in was if was[option] != now[option]):
                    key = f"model.{option_key(type(after[name]), option)}"
                    raise UserError(f"in {layer}, {key} was {was[option]} and is now {now[option]}")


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
