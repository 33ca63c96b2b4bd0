"""A small vision transformer with Synthesizer attention, on scikit-learn's 8 × 8 digits.

python examples/digits.py [STEPS]
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import synth_flax

BATCH, PATCHES, WIDTH, LAYERS = 64, 16, 32, 2


class VisionTransformer(nn.Module):
    variant: str = "random+dense"

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(WIDTH, (2, 2), strides=2)(images[..., None]).reshape(-1, PATCHES, WIDTH)
        x += self.param("positions", nn.initializers.normal(0.5), (PATCHES, WIDTH))
        for _ in range(LAYERS):
            attention = synth_flax.SynthesizerAttention(self.variant, 4, max_length=PATCHES)
            x += attention(nn.LayerNorm()(x))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x.mean(axis=1)))


def main(steps: int = 600) -> float:
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images / 8 - 1, digits.target, random_state=0
    )
    model, rng = VisionTransformer(), np.random.default_rng(0)
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, steps))

    def loss_of(variables: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits: Any = model.apply(variables, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(variables: Any, state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        gradients = jax.grad(loss_of)(variables, images, labels)
        updates, state = optimizer.update(gradients, state, variables)
        return optax.apply_updates(variables, updates), state

    variables = jax.jit(model.init)(jax.random.key(0), images[:1])
    state = optimizer.init(variables)
    for _ in range(steps):
        rows = rng.integers(len(images), size=BATCH)
        variables, state = step(variables, state, images[rows], labels[rows])

    guesses = np.argmax(jax.jit(model.apply)(variables, test_images), axis=-1)
    accuracy = float((guesses == test_labels).mean())
    print(f"{accuracy:.1%} of {len(test_labels)} held-out digits are right")
    return accuracy


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
