"""Parameters by their paths: how each is sharded and trained, and how to select some of them."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from flax.traverse_util import flatten_dict

from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.layers.layer_groups import is_stacked, unstacked_paths
from synth_flax.models.networks import Network
from synth_flax.synthesizers.base import TABLE
from synth_flax.synthesizers.registry import HeadGroup, Mixture

Path = tuple[str, ...]
Leaf = TypeVar("Leaf")


def map_parameters(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """`jax.tree.map`, with each leaf's path of names as the first argument."""

    def apply(path: jax.tree_util.KeyPath, *leaves: Any) -> Any:
        return function(tuple(entry.key for entry in path), *leaves)

    return jax.tree.map_with_path(apply, tree, *rest)


def count_parameters(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def is_table(path: Path) -> bool:
    """Whether the parameter holds attention logits, or factors of them."""
    return path[-1].endswith(TABLE)


def is_decayed(path: Path) -> bool:
    """Weight decay is for matrices: not for biases, norms, mixture weights or tables."""
    return not is_table(path) and path[-1] not in ("bias", "scale", "mixing")


def tensor_axis(path: Path) -> int | None:
    """The axis that tensor parallelism splits: heads, hidden units or the vocabulary."""
    # A variant's weights have the heads first, even if it calls one of its modules `gate`.
    module, name = "logits" if "logits" in path else path[-2], path[-1]
    axis: int | None
    if module in ("up", "gate"):
        axis = 1 if name == "kernel" else 0
    elif module in ("down", "output"):
        axis = 0 if name == "kernel" else None
    elif module == "embedding" or {"attention", "cross_attention", "position_bias"} & set(path):
        axis = None if name in ("mixing", "scale") else 0
    else:
        axis = None
    return None if axis is None else axis + is_stacked(path)


def matches(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase("/".join(path), pattern) for pattern in patterns)


def require_whole_stacks(key: str, patterns: Sequence[str], params: Any) -> None:
    """Scanning renames layers, which must not hide them from a pattern."""
    for path in flatten_dict(params):
        if not matches(path, patterns):
            for hidden in unstacked_paths(path):
                if matches(hidden, patterns):
                    raise UserError(
                        f"{key} matches {'/'.join(hidden)}, which model.scan stacks into "
                        f"{'/'.join(path)}; match that, or set model.scan=false"
                    )


class LayerAddress(NamedTuple):
    side: Side
    number: int

    def __str__(self) -> str:
        return f"{self.side}:{self.number}"

    def variant(self, config: ModelConfig) -> str:
        return config.variants(self.side)[self.number]

    def window(self, config: ModelConfig) -> int:
        return config.windows(self.side)[self.number]

    def mixtures(self, config: ModelConfig) -> dict[HeadGroup, Mixture]:
        return config.group_mixtures(self.side, self.variant(config), self.window(config))

    def mixture(self, config: ModelConfig) -> Mixture:
        """For a layer whose heads all have one variant."""
        return config.mixture(self.side, self.variant(config), self.window(config))

    @property
    def logits_path(self) -> Path:
        return (self.side, f"layer_{self.number}", "attention", "logits")

    def select(self, flat: Mapping[Path, Leaf]) -> dict[Path, Leaf]:
        """From a network's flat, unstacked variables, those of this layer's mixtures."""
        return select(self.logits_path, flat)

    def place(self, own: Mapping[Path, Leaf]) -> dict[Path, Leaf]:
        return place(self.logits_path, own)


def select(module: Path, flat: Mapping[Path, Leaf]) -> dict[Path, Leaf]:
    """A module's own variables. Each path still starts with its collection, such as `params`."""
    end = 1 + len(module)
    return {(path[0], *path[end:]): leaf for path, leaf in flat.items() if path[1:end] == module}


def place(module: Path, own: Mapping[Path, Leaf]) -> dict[Path, Leaf]:
    """The inverse of `select`."""
    return {(path[0], *module, *path[1:]): leaf for path, leaf in own.items()}


def layer_addresses(network: Network) -> list[LayerAddress]:
    return [
        LayerAddress(side, number)
        for side in network.sides
        for number in range(len(network.config.variants(side)))
    ]
