"""A variant of your own, checked and then trained against two built-in ones.

    python examples/own_variant.py [STEPS]

The file is also a plugin:

    synth-flax train demo model.attention=fading --plugin examples/own_variant.py
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp

import synth_flax

RIVALS = ("random", "dot_product")


class Fading(synth_flax.Synthesizer):
    """Each token chooses how fast its attention fades with distance."""

    steepness: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> synth_flax.Features:
        rates = self.steepness * nn.softplus(self.project("rate", x, features=1))
        # To the softmax, -rate * (i - j) is the same as rate * j, which is a query times a key.
        positions = jnp.arange(self.spec.max_length)[:, None]
        return synth_flax.Features(query=rates, key=positions)


synth_flax.register_variant("fading", Fading)


def main(steps: int = 300, rivals: tuple[str, ...] = RIVALS) -> dict[str, float]:
    synth_flax.testing.check_variant("fading", causal=True)
    keys = ["model.size=micro", "model.num_layers=1", "model.position_bias=none"]
    keys += [f"train.steps={steps}", "data.eval_limit=96", "workdir=runs/own_variant"]
    results = synth_flax.compare("demo", keys, over={"model.attention": ["fading", *rivals]})
    losses = {result.point["model.attention"]: result.quality["loss"] for result in results}
    for variant, loss in losses.items():
        print(f"{variant}: held-out loss {loss:.3f}")
    return losses


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
