"""How layers are named in a tree of variables.

A layer is `layer_3`. Scanning stacks equal neighbours along a new first axis, under a
name such as `layers_0_to_5`. Any tree that mirrors the variables can be regrouped.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_NAME = re.compile(r"layer_(\d+)|layers_(\d+)_to_(\d+)")


def group_layers(kinds: Sequence[object], scan: bool) -> list[range]:
    if not scan:
        return [range(index, index + 1) for index in range(len(kinds))]
    stops = list(itertools.accumulate(len(list(run)) for _, run in itertools.groupby(kinds)))
    return [range(start, stop) for start, stop in itertools.pairwise([0, *stops])]


def group_name(layers: range) -> str:
    return f"layer_{layers[0]}" if len(layers) == 1 else f"layers_{layers[0]}_to_{layers[-1]}"


def is_stacked(path: Sequence[str]) -> bool:
    return any(len(_layers_in(name)) > 1 for name in path)


def unstacked_paths(path: Sequence[str]) -> list[tuple[str, ...]]:
    """The path of each layer that a stacked path holds."""
    choices = ([f"layer_{index}" for index in _layers_in(name)] or [name] for name in path)
    return list(itertools.product(*choices))


def unstack_layers(tree: Any) -> Any:
    """Gives every layer of the tree an entry of its own."""
    if not isinstance(tree, Mapping):
        return tree
    result = {}
    for name, child in tree.items():
        layers = _layers_in(name)
        if len(layers) <= 1:
            result[name] = unstack_layers(child)
            continue
        for offset, index in enumerate(layers):
            result[f"layer_{index}"] = jax.tree.map(lambda x, offset=offset: x[offset], child)
    return result


def regroup_layers(tree: Any, like: Any) -> Any:
    """Groups the layers of `tree` as those of `like` are grouped."""

    def stack(tree: Any, like: Any) -> Any:
        if not isinstance(like, Mapping):
            return tree
        result = {}
        for name, child in like.items():
            layers = _layers_in(name)
            if len(layers) <= 1:
                result[name] = stack(tree[name], child)
            else:
                members = [tree[f"layer_{index}"] for index in layers]
                result[name] = jax.tree.map(lambda *arrays: jnp.stack(arrays), *members)
        return result

    return stack(unstack_layers(tree), like)


def _layers_in(name: str) -> range:
    match = _NAME.fullmatch(name)
    if match is None:
        return range(0)
    return range(int(match[1] or match[2]), int(match[1] or match[3]) + 1)
