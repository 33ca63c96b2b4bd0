"""An NNX model that learns to reverse its input, which a Random Synthesizer's table can do alone.

python examples/nnx_model.py [STEPS]
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

from synth_flax.nnx import SynthesizerAttention

BATCH, LENGTH, SYMBOLS, WIDTH = 64, 12, 10, 32


class Reverser(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(SYMBOLS, WIDTH, rngs=rngs)
        self.attention = SynthesizerAttention(
            "random", num_heads=2, max_length=LENGTH, in_features=WIDTH, dropout_rate=0.1, rngs=rngs
        )
        self.head = nnx.Linear(WIDTH, SYMBOLS, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.head(self.attention(self.embedding(ids)))


@nnx.jit
def step(model: Reverser, optimizer: nnx.Optimizer, ids: jax.Array) -> None:
    def loss_of(model: Reverser) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(ids), ids[:, ::-1]).mean()

    optimizer.update(model, nnx.grad(loss_of)(model))


def main(steps: int = 200) -> float:
    model, rng = Reverser(nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
    for _ in range(steps):
        step(model, optimizer, rng.integers(SYMBOLS, size=(BATCH, LENGTH)))

    model.eval()  # Turns dropout off.
    ids = rng.integers(SYMBOLS, size=(BATCH, LENGTH))
    written = np.argmax(nnx.jit(Reverser.__call__)(model, ids), axis=-1)
    accuracy = float((written == ids[:, ::-1]).mean())
    print(f"{ids[0]} becomes {written[0]}; {accuracy:.1%} of the symbols are right")
    return accuracy


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
