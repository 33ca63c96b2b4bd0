"""LoRA (Hu et al., 2021): a frozen matrix gains `alpha / rank × down @ up`, which is trained.

The adapters are the subtree `lora` of the parameters, and mirror the paths of their matrices.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from synth_flax.errors import UserError
from synth_flax.layers.layer_groups import is_stacked
from synth_flax.models.networks import Variables
from synth_flax.models.parameters import Path, matches
from synth_flax.ranges import Natural, Positive

ADAPTERS = "lora"
_PROJECTIONS = ("query", "key", "value", "output", "hidden", "up", "gate", "down")


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    rank: Natural = 0
    alpha: Positive = 16.0
    targets: tuple[str, ...] = ("*attention/*",)
    also_train: tuple[str, ...] = ("head/*",)

    def freezes(self, path: Path) -> bool:
        return bool(self.rank) and path[0] != ADAPTERS and not matches(path, self.also_train)

    def add_adapters(self, variables: Variables, key: jax.Array) -> Variables:
        """`up` starts at zero, so the model starts as it was."""
        if not self.rank:
            return variables
        kernels = {
            path[:-1]: kernel
            for path, kernel in flatten_dict(variables["params"]).items()
            if path[-1] == "kernel" and path[-2] in _PROJECTIONS and matches(path, self.targets)
        }
        for pattern in self.targets or ["(none)"]:
            if not any(matches((*path, "kernel"), [pattern]) for path in kernels):
                raise UserError(f"lora.targets {pattern} matches no projection's kernel")
        for pattern in set(self.also_train).difference(LoraConfig.also_train):
            if not any(matches(path, [pattern]) for path in flatten_dict(variables["params"])):
                raise UserError(f"lora.also_train {pattern} matches no parameter")
        adapters = {
            path: self._adapter(path, kernel.shape, jax.random.fold_in(key, number))
            for number, (path, kernel) in enumerate(sorted(kernels.items()))
        }
        return {**variables, "params": {**variables["params"], ADAPTERS: unflatten_dict(adapters)}}

    def merged(self, variables: Variables) -> Variables:
        """The variables of the plain network, with the adapters added into their matrices."""
        if not self.rank:
            return variables
        params = dict(variables["params"])
        adapters, flat = flatten_dict(params.pop(ADAPTERS)), flatten_dict(params)
        for path in {path[:-1] for path in adapters}:
            product: Any = jax.vmap(jnp.matmul) if is_stacked(path) else jnp.matmul
            update = product(adapters[*path, "down"], adapters[*path, "up"])
            flat[*path, "kernel"] += self.alpha / self.rank * update
        return {**variables, "params": unflatten_dict(flat)}

    def _adapter(self, path: Path, shape: tuple[int, ...], key: jax.Array) -> dict[str, jax.Array]:
        """The rank is that of the whole projection, and not of each head's."""
        layers, (*heads, inputs, outputs) = shape[: is_stacked(path)], shape[is_stacked(path) :]
        heads_in, heads_out = (heads, []) if path[-1] == "output" else ([], heads)
        down = jax.random.normal(key, (*layers, *heads_in, inputs, self.rank))
        return {
            "down": down / math.sqrt(math.prod(heads_in) * inputs),
            "up": jnp.zeros((*layers, *heads_out, self.rank, outputs)),
        }


NO_LORA = LoraConfig()


def weight_changed_by(path: Path) -> Path:
    """An adapter's matrix, or any other parameter itself."""
    return (*path[1:-1], "kernel") if path[0] == ADAPTERS else path
