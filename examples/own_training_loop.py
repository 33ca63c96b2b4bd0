"""A language model trained by an optax loop of your own, then saved and opened again.

python examples/own_training_loop.py [STEPS]
"""

import sys
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax

import synth_flax

BATCH, LENGTH = 16, 64


def main(steps: int = 300) -> float:
    # A run of no steps gives an untrained model. `synth_flax.load` would give a trained one.
    keys = ["model.size=micro", "model.num_layers=1", "model.attention=dense", "data.eval_limit=8"]
    model = synth_flax.train("demo", [*keys, "train.steps=0", "workdir=runs/untrained"])
    ids = model.tokenizer.encode("\n".join(topics.values()))
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, steps))

    def loss_of(params: Any, rows: jax.Array) -> jax.Array:
        logits = model.apply({**model.variables, "params": params}, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @jax.jit
    def step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, rows)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, rng = model.variables["params"], np.random.default_rng(0)
    state = optimizer.init(params)
    for number in range(steps):
        starts = rng.integers(len(ids) - LENGTH, size=(BATCH, 1))
        params, state, loss = step(params, state, ids[starts + np.arange(LENGTH + 1)])
        if number % 50 == 0:
            print(f"step {number}: loss {loss:.3f}")

    model.save("exports/own_loop", {**model.variables, "params": params}, overwrite=True)
    (scores,) = synth_flax.load("exports/own_loop").score(["the value of the expression"])
    print(f"the saved model's loss on one phrase: {-scores.mean():.3f}")
    return float(-scores.mean())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
