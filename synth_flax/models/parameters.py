"""What a parameter's path says about how to shard it and how to train it."""

from collections.abc import Callable
from typing import Any

import jax

from synth_flax.layers.layer_groups import is_stacked
from synth_flax.synthesizers.base import TABLE

Path = tuple[str, ...]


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
    *_, module, name = path
    axis: int | None
    if module in ("up", "gate"):
        axis = 1 if name == "kernel" else 0
    elif module in ("down", "output"):
        axis = 0 if name == "kernel" else None
    elif module == "embedding" or {"attention", "cross_attention", "position_bias"} & set(path):
        axis = None if name == "mixing" else 0
    else:
        axis = None
    return None if axis is None else axis + is_stacked(path)
